"""Lets the profiler see each launch, at no cost while it does not."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from pytile.errors import PytileError
from pytile.jit.kernel import JITKernel

Watcher = Callable[[JITKernel, tuple[Any, ...]], None]

_WATCHING = threading.Lock()
_IS_HIDDEN = ContextVar("is_hidden", default=False)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Calls `watcher` before each launch, in any thread, since autograd has its own."""

    def call(kernel: JITKernel, arguments: tuple[Any, ...]) -> Any:
        if _IS_HIDDEN.get():
            return vars(kernel)["_call"](arguments)
        with unwatched():
            watcher(kernel, arguments)
            return vars(kernel)["_call"](arguments)

    if not _WATCHING.acquire(blocking=False):
        raise PytileError("another profile is being taken", "take one at a time")
    # A property comes before each kernel's own attribute.
    hook = property(lambda kernel: partial(call, kernel), lambda kernel, launch: vars(kernel).update(_call=launch))
    JITKernel._call = hook  # type: ignore[assignment]
    try:
        yield
    finally:
        del JITKernel._call  # type: ignore[misc]
        _WATCHING.release()


@contextmanager
def unwatched() -> Iterator[None]:
    """For launches that are not the program's own, such as the tuner's trials."""
    token = _IS_HIDDEN.set(True)
    try:
        yield
    finally:
        _IS_HIDDEN.reset(token)
