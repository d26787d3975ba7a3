"""Compiles one program, runs it, and compares every tensor, and the memory around it, with the reference."""

import dataclasses
import re
import runpy
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import pytile
from pytile.errors import CompileError, PytileError, ToolchainError
from pytile.runtime import cuda_driver, devices
from pytile.targets import TARGETS

from .outcome import DEVICE_FAULT, Outcome
from .paths import PROCESSORS, paths_taken, recorded_passes
from .program import POISON, Program, Tensor
from .reference import interpret, lines_run

_GUARD = 1024  # elements on each side of a tensor
_DEFINED_REFUSALS = {"bytes of shared memory, and": "too much shared memory", "thread-distributed": "a serial walk"}
_OUT_OF_RANGE = "is outside axis"


class _Guarded:
    """A tensor within a poisoned allocation."""

    def __init__(self, tensor: Tensor, is_unaligned: bool) -> None:
        self.shape, self.dtype = tensor.shape, getattr(torch, tensor.dtype)
        self.strides = tensor.strides or torch.empty(tensor.shape, device="meta").stride()
        self.start = _GUARD + is_unaligned
        self.places = self.start + np.tensordot(self.strides, np.indices(self.shape), 1)

    def holding(self, values: np.ndarray) -> np.ndarray:
        memory = np.full(self.places.max() + 1 + _GUARD, float(POISON))
        memory[self.places] = values
        return memory

    def place(self, values: np.ndarray, device: str) -> torch.Tensor:
        self.memory = torch.from_numpy(self.holding(values)).to(self.dtype, copy=True).to(device)
        return self.memory.as_strided(self.shape, self.strides, self.start)

    def difference(self, expected: np.ndarray) -> tuple[str, str] | None:
        found = self.memory.cpu().double().numpy()
        if (wrong := np.argwhere(found[self.places] != expected)).size:
            first = tuple(wrong[0].tolist())
            values = f"{found[self.places[first]]} for {expected[first]} at {first}"
            return "wrong result", f"{len(wrong)} of {expected.size} elements differ, first {values}"
        if (stray := np.flatnonzero(found != self.holding(expected))).size:
            return "stray write", f"{len(stray)} elements, first at offset {stray[0] - self.start}"
        return None


def attempt(source: str, build: bool = False) -> Outcome:
    """With `build`, the device compiler gets the kernel even if it is to be simulated."""
    program = Program(source)
    expected = interpret(program)
    target = dataclasses.replace(TARGETS[program.target], processors=PROCESSORS)
    with (
        tempfile.TemporaryDirectory(prefix="fuzz-") as folder,
        warnings.catch_warnings(record=True) as caught,
        recorded_passes() as history,
        mock.patch.object(cuda_driver, "_workers", return_value=PROCESSORS),
    ):
        warnings.simplefilter("always")
        (file := Path(folder, "kernel.py")).write_text(source)
        try:
            function = runpy.run_path(str(file))["main"]
            kernel = pytile.compile(function, target=target, pass_configs=program.pass_configs)
            if (launch := kernel.program.launches[0]).is_persistent and len(source) % 3:
                # A block that fills its multiprocessor gets other schedules, as one of large tiles does on a real chip.
                target = dataclasses.replace(target, shared_bytes=launch.shared_bytes)
                kernel = pytile.compile(function, target=target, pass_configs=program.pass_configs)
            if build:
                kernel.build()
            device = "cuda" if devices.architecture(kernel.target, devices.current_capability()) else "cpu"
            failure = _run(kernel, program, expected, device)
        except Exception as error:
            return _explained(error, program)
    notes = " ".join(str(warning.message) for warning in caught)
    # The variant for unaligned tensors has another source, and none of these instructions is sure to be in it.
    code = "" if "slower" in notes else kernel.get_kernel_source()
    paths = paths_taken(code, history, program.values) if code else ["the unaligned variant"]
    paths += ["layout repairs"] * ("pass through shared memory" in notes)
    paths += ["the GPU"] * (device == "cuda")
    return Outcome("failed", *failure, paths) if failure else Outcome("passed", paths=paths)


def _run(kernel, program: Program, expected: dict[str, np.ndarray], device: str) -> tuple[str, str] | None:
    tensors = {name: _Guarded(tensor, name in program.unaligned) for name, tensor in program.tensors.items()}
    kernel(
        *(
            tensors[name].place(program.contents(name), device) if name in tensors else program.values[name]
            for name in program.params
        )
    )
    if device == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            return DEVICE_FAULT, str(error)
    for name, tensor in tensors.items():
        if found := tensor.difference(expected[name]):
            return found[0], f"{name}: {found[1]}"
    return None


def _explained(error: Exception, program: Program) -> Outcome:
    if not isinstance(error, PytileError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}"
        return Outcome("failed", kind, "".join(traceback.format_exception(error, limit=-4)))
    for mark, kind in _DEFINED_REFUSALS.items():
        if isinstance(error, CompileError) and mark in error.cause:
            return Outcome("refused", kind, str(error))
    is_out_of_range = isinstance(error, CompileError) and _OUT_OF_RANGE in error.cause
    if is_out_of_range and error.location and error.location.line not in lines_run(program):
        return Outcome("refused", "an index out of range, in a line that never runs", str(error))
    lines = error.cause.splitlines()
    cause = (
        next((line for line in lines if "error" in line), lines[0]) if isinstance(error, ToolchainError) else lines[0]
    )
    general = re.sub(r"\S*/\S+|\w*\d\w*", "_", cause)  # without paths, numbers and generated names
    return Outcome("failed", f"{type(error).__name__}: {general[:140]}", str(error)[:3000])
