"""Runs the passes, or finds in the cache what they gave for the same traced function."""

import gc
import json
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from pytile.emit.program import Program
from pytile.errors import COSTLY, Location, PerformanceWarning, SlowPath
from pytile.ir.expressions import Var
from pytile.ir.function import PrimFunc
from pytile.jit.tables import Table, UnstorableError
from pytile.resources import CODEGEN
from pytile.runtime import cache as store
from pytile.targets import Target

Switches = Mapping[str, bool]  # fields of Options, whose module would bring in every pass

_PACKAGE = Path(__file__).parents[1]
_IMPORTED_AT = time.time()
_WARNING_STATE = threading.RLock()  # the `warnings` module's is shared by all threads


def find_program(
    function: PrimFunc, target: Target, switches: Switches, multiples: Mapping[Var, int]
) -> tuple[Program, list[SlowPath]]:
    if _has_outside_passes():
        return run_passes(function, target, switches, multiples)
    table = Table()
    try:
        table.add((function, target, dict(sorted(switches.items())), multiples))
    except (UnstorableError, RecursionError):
        return run_passes(function, target, switches, multiples)
    # The generated source quotes these.
    quoted = [value.text for value in table.values if isinstance(value, Location)]
    key = "programs/" + store.key(json.dumps([table.rows, quoted]), _compiler_digest())
    if entry := store.load(key, None):
        with suppress(UnstorableError):
            slow_paths = [SlowPath(*one) for one in json.loads(entry.log)]
            return table.extended(json.loads(entry.binary))[-1], slow_paths
    program, slow_paths = run_passes(function, target, switches, multiples)
    if not _was_edited_since_import():
        with suppress(UnstorableError):
            start = len(table.rows)
            table.add(program)
            store.store(key, store.Entry(json.dumps(table.rows[start:]).encode(), "pytile", json.dumps(slow_paths)))
    return program, slow_paths


def give_warnings(slow_paths: Iterable[SlowPath], earlier: Iterable[SlowPath] = ()) -> None:
    given = {path[:3] for path in earlier if path.share >= COSTLY}
    with _WARNING_STATE:
        for path in (it for it in slow_paths if it.share >= COSTLY and it[:3] not in given):
            warnings.warn_explicit(path.message, PerformanceWarning, path.file, path.line)


@contextmanager
def _pausing_collection() -> Iterator[None]:
    """The passes make enough objects to set off a full collection, which takes 0.1 s to walk all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pausing_collection()
def run_passes(
    function: PrimFunc, target: Target, switches: Switches, multiples: Mapping[Var, int]
) -> tuple[Program, list[SlowPath]]:
    from pytile.emit.kernels import compile_program
    from pytile.jit.slow_lines import weighed
    from pytile.passes.history import recording
    from pytile.passes.options import Options

    with _holding_warnings() as slow_paths, recording() as histories:
        program = compile_program(function, target, Options(**switches), multiples)
    costly = weighed(list(dict.fromkeys(slow_paths)), [histories[it] for it in function.kernels])
    return replace(program, switches=dict(switches)), list(costly)


@contextmanager
def _holding_warnings() -> Iterator[list[SlowPath]]:
    """Collects this thread's PerformanceWarnings, whatever the filters say. Any other warning is given at the end."""
    own: list[SlowPath] = []
    others: list[tuple[str, type[Warning], str, int]] = []
    thread = threading.get_ident()

    def hold(message: Warning | str, category: type[Warning], file: str, line: int, *_: object) -> None:
        if category is PerformanceWarning and threading.get_ident() == thread:
            own.append(SlowPath(str(message), file, line))
        else:
            others.append((str(message), category, file, line))

    with _WARNING_STATE:
        try:
            with warnings.catch_warnings(action="always", category=PerformanceWarning):
                warnings.showwarning = hold  # type: ignore[assignment]
                yield own
        finally:
            for other in others:
                warnings.warn_explicit(*other)


@cache
def _compiler_files() -> list[str]:
    return store.files_under(_PACKAGE, ".py") + store.files_under(CODEGEN, ".j2")


@cache
def _compiler_digest() -> str:
    return store.digest(_compiler_files())


def _has_outside_passes() -> bool:
    """A pass that was added from outside the package is not in the digest."""
    passes = getattr(sys.modules.get("pytile.passes"), "PASSES", ())
    return not all(step.__module__.startswith("pytile.") for step in passes)


def _was_edited_since_import() -> bool:
    """If so, the code that ran may not be the code in the digest."""
    try:
        return any(_IMPORTED_AT < os.stat(file).st_mtime <= time.time() for file in _compiler_files())
    except OSError:
        return True
