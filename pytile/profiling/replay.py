"""Runs one call again and again, with and without clock reads, and leaves its tensors as they were."""

import operator
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pytile.emit.program import Program
from pytile.jit import JITKernel
from pytile.profiling.clocks import Clocked
from pytile.profiling.instrumenting import Build, Builds, instrument
from pytile.profiling.log import blocks_of, empty_log, mean_sums, runs_of, with_room
from pytile.profiling.rig import NotReplayableError, Rig, restoring
from pytile.profiling.timeline import Timeline

Arguments = tuple[Any, ...]

_SUMS_LENGTH, _SUMS_SAMPLES = 4, 4096
_LONGEST = 1.0  # seconds: the clock's 32 bits wrap around after about two


class Summed(NamedTuple):
    """Of one kernel, with the clock reads that add up one site in each launch."""

    clocked: Clocked
    plain_seconds: float
    seconds: float
    block_seconds: NDArray[np.float64]  # for each track of the average block
    shares: NDArray[np.float64]  # of those, for each site and track
    blocks: int


class Replay(NamedTuple):
    kernel: JITKernel
    builds: Builds  # of the variant that the call runs
    summed: list[Summed]
    timelines: list[Timeline]


def replay(kernel: JITKernel, arguments: Arguments, device: torch.device) -> Replay:
    with restoring(kernel, arguments) as restore:
        kernel, program = _variant_for(kernel, arguments)
        builds, rig = instrument(kernel, program), Rig(restore, device)
        summed = _summed(kernel, program, builds.summing, arguments, rig)
        return Replay(kernel, builds, summed, _timelines(kernel, builds.logging, arguments, rig))


def _summed(kernel: JITKernel, program: Program, summing: Build, arguments: Arguments, rig: Rig) -> list[Summed]:
    logs = [empty_log(len(it.tracks), rig.device, _SUMS_SAMPLES, _SUMS_LENGTH) for it in summing.kernels]
    runs = rig.time(_prefixes(kernel, program, arguments) + _prefixes(kernel, summing.program, (*arguments, *logs, 0)))
    medians = [*map(statistics.median, runs)]
    if medians[-1] > _LONGEST:
        raise NotReplayableError(f"it takes over {_LONGEST:g} s, which is too long for the GPU's 32-bit clock")
    plain, clocked = _differences(medians[: len(logs)]), _differences(medians[len(logs) :])
    # The logs are of the last run, by which the GPU may have lowered its clock.
    durations = [mean_sums(it).seconds * medians[-1] / runs[-1][-1] for it in logs]
    launch, shares = kernel.new_launcher(summing.program), [list[NDArray[np.float64]]() for _ in logs]
    for number in range(max(len(it.sites) for it in summing.kernels)):
        rig.run(partial(launch, (*arguments, *logs, number + 1)))
        for own, log in zip(shares, logs, strict=True):
            own.append(mean_sums(log).share)
    columns = summing.kernels, plain, clocked, durations, map(np.stack, shares), map(blocks_of, logs)
    return list(map(Summed, *columns))


def _timelines(kernel: JITKernel, logging: Build, arguments: Arguments, rig: Rig) -> list[Timeline]:
    launch = kernel.new_launcher(logging.program)
    logs = [empty_log(len(it.tracks), rig.device) for it in logging.kernels]
    while True:
        rig.run(partial(launch, (*arguments, *logs)))
        tried, logs = logs, [*map(with_room, logs)]
        if all(map(operator.is_, tried, logs)):
            return list(map(Timeline, logging.kernels, map(runs_of, logs)))


def _variant_for(kernel: JITKernel, arguments: Arguments) -> tuple[JITKernel, Program]:
    """Only the launcher knows which takes these sizes and addresses, so this makes the call."""
    chosen: list[Program | JITKernel] = [kernel.program]
    kernel.new_launcher(kernel.program, chosen.append)(arguments)
    last = chosen[-1]
    return (last, last.program) if isinstance(last, JITKernel) else (kernel, last)


def _prefixes(kernel: JITKernel, program: Program, arguments: Arguments) -> list[Callable[[], object]]:
    """Calls that stop after each kernel, since one may need what those before it wrote."""
    programs = (replace(program, launches=program.launches[: at + 1]) for at in range(len(program.launches)))
    return [partial(kernel.new_launcher(it), arguments) for it in programs]


def _differences(totals: list[float]) -> list[float]:
    return [max(later - earlier, 0) for earlier, later in pairwise([0, *totals])]
