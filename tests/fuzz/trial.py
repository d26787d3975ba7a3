"""Compiles one program, runs it, and compares every tensor, and the memory around it, with the reference."""

import dataclasses
import random
import re
import runpy
import tempfile
import traceback
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch

import pytile
from pytile.errors import CompileError, PytileError, ToolchainError
from pytile.jit import programs
from pytile.passes import history, padding
from pytile.passes.schedule import tile_order
from pytile.runtime import cuda_driver, devices, toolchains
from pytile.targets import TARGETS

from .outcome import DEVICE_CONTAINER, DEVICE_FAULT, Outcome
from .paths import SM_COUNT, paths_taken
from .perturbation import LAUNCHES, replicated, with_delays
from .program import Program
from .reference import Touched, interpret, lines_run, tensors_written
from .tensors import Difference, Guarded, Huge

_DEFINED_REFUSALS = {"bytes of shared memory, and": "too much shared memory", "thread-distributed": "a serial walk"}
_OUT_OF_RANGE = "is outside axis"
# Tracing may refuse these lines, if it cannot keep their meaning.
_DOUBTFUL = re.compile(r"\.get\(|\.append\(|\bsum\(|\+= \[")


def attempt(source: str, build: bool = False, perturb: bool = False) -> Outcome:
    """With `build`, the device compiler gets the kernel even if it is to be simulated. `perturb` needs a GPU."""
    program = launched = Program(source)
    target, rng = TARGETS[program.target], random.Random(source)
    with ExitStack() as stack:
        # A full GPU makes shared memory slow, and a small one gives each persistent block many iterations.
        if not perturb or rng.random() < 0.25:
            target = dataclasses.replace(target, sm_count=SM_COUNT)
            stack.enter_context(mock.patch.object(cuda_driver, "_resident_in_clusters", return_value=SM_COUNT))
        if perturb:
            launched = replicated(program, tensors_written(program), rng.choice([4, 8, 8]) * max(8, target.sm_count))
            stack.enter_context(_delayed_builds(source))
        if rng.random() < 0.5:  # the tensors are small, so take the paths of large ones too
            stack.enter_context(mock.patch.multiple(padding, _LEAST_REUSE=0, _LEAST_LOADED=0))
            stack.enter_context(mock.patch.object(tile_order, "_STAYS_IN_L2", 0))
        histories = stack.enter_context(history.recording())
        stack.enter_context(mock.patch.object(programs, "find_program", programs.run_passes))  # past the cache
        caught = stack.enter_context(warnings.catch_warnings(record=True, action="always"))
        (file := Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fuzz-")), "kernel.py")).write_text(
            launched.source
        )
        try:
            function = runpy.run_path(str(file))["main"]
            kernel = pytile.compile(function, target=target, pass_configs=program.pass_configs)
            if (launch := kernel.program.launches[-1]).is_persistent and len(source) % 3:
                # A block that fills its SM gets other schedules, as one of large tiles does on a real GPU.
                target = dataclasses.replace(target, shared_bytes=launch.shared_bytes)
                kernel = pytile.compile(function, target=target, pass_configs=program.pass_configs)
            if build:
                kernel.build()
            device = "cuda" if devices.architecture(kernel.target, devices.current_capability()) else "cpu"
            failure = _run(kernel, program, launched, device, LAUNCHES if perturb else 1)
        except Exception as error:
            return _explained(error, program, launched)
    notes = " ".join(str(warning.message) for warning in caught)
    # The variant for unaligned tensors has another source, and none of these instructions is sure to be in it.
    code = "" if "slower" in notes else kernel.get_kernel_source()
    paths = (
        paths_taken(kernel.program, next(reversed(histories.values())), program.values)
        if code
        else ["the unaligned variant"]
    )
    paths += ["layout repairs"] * ("pass through shared memory" in notes)
    paths += ["the GPU"] * (device == "cuda") + ["copies of the grid"] * (launched is not program)
    return Outcome("failed", *failure, paths) if failure else Outcome("passed", paths=paths)


def _delayed_builds(seed: str):
    build = toolchains.build_for_gpu
    return mock.patch.object(toolchains, "build_for_gpu", lambda code, *rest: build(with_delays(code, seed), *rest))


def _run(kernel, program: Program, launched: Program, device: str, launches: int) -> Difference | None:
    """`launched` is the program, or copies of it."""
    tensors = {
        name: Huge(program, name, expected, device)
        if isinstance(expected, Touched)
        else Guarded(launched, name, program.contents(name), expected, device)
        for name, expected in interpret(program).items()
    }
    written = tensors_written(program)
    for left in reversed(range(launches)):
        kernel(*(tensors[name].tensor if name in tensors else program.values[name] for name in program.params))
        if device == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                return DEVICE_FAULT, str(error)
        for name in sorted(written) if left else tensors:
            if found := tensors[name].difference():
                return found[0], f"{name}: {found[1]}"
            if left:
                tensors[name].restore()
    return None


def _explained(error: Exception, program: Program, launched: Program) -> Outcome:
    if not isinstance(error, PytileError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
        return Outcome("failed", kind, "".join(traceback.format_exception(error, limit=-4)))
    for mark, kind in _DEFINED_REFUSALS.items():
        if isinstance(error, CompileError) and mark in error.cause:
            return Outcome("refused", kind, str(error))
    lost = re.search(r"the reducer `(\w+)` would be lost", error.cause)
    if lost and f"finalize_reducer({lost[1]}" not in program.source:  # the generator struck that line out
        return Outcome("refused", "a reducer that is never finalized", str(error))
    if isinstance(error, CompileError) and error.location:
        # With copies of the grid, lines keep only their distance from the end.
        from_end = len(launched.source.splitlines()) - error.location.line
        if _OUT_OF_RANGE in error.cause and len(program.source.splitlines()) - from_end not in lines_run(program):
            return Outcome("refused", "an index out of range, in a line that never runs", str(error))
        if _DOUBTFUL.search(error.location.text):
            return Outcome("refused", DEVICE_CONTAINER, str(error))
    lines = error.cause.splitlines()
    cause = (
        next((line for line in lines if "error" in line), lines[0]) if isinstance(error, ToolchainError) else lines[0]
    )
    general = re.sub(r"\S*/\S+|\w*\d\w*", "_", cause)  # without paths, numbers and generated names
    return Outcome("failed", f"{type(error).__name__}: {general[:140]}", str(error)[:3000])
