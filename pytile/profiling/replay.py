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

from pytile.emit.kernels import compile_program
from pytile.emit.program import Program
from pytile.ir.expressions import Var
from pytile.ir.function import Kernel
from pytile.jit import JITKernel
from pytile.passes import lower
from pytile.passes.history import History, recording
from pytile.passes.options import Options
from pytile.passes.place import Setting
from pytile.profiling.clocks import Clocked, with_sums, with_timeline
from pytile.profiling.log import Log, blocks_of, empty_log, mean_sums, runs_of, with_room
from pytile.profiling.rig import NotReplayableError, Rig, restoring
from pytile.profiling.timeline import Timeline

Arguments = tuple[Any, ...]

_SUMS_LENGTH, _SUMS_SAMPLES = 4, 4096
_LONGEST = 1.0  # seconds: the clock's 32 bits wrap around after about two


class Instrumented(NamedTuple):
    """It takes a log for each of its kernels, after the function's own parameters."""

    program: Program
    histories: list[History]
    kernels: list[Clocked]


class Summed(NamedTuple):
    """Of one kernel, with the clock reads that add up one site in each launch."""

    history: History
    clocked: Clocked
    plain_seconds: float
    seconds: float
    block_seconds: NDArray[np.float64]  # for each track of the average block
    shares: NDArray[np.float64]  # of those, for each site and track
    blocks: int


class Replay(NamedTuple):
    kernel: JITKernel
    program: Program  # the variant that the call runs
    summing: Program
    summed: list[Summed]
    timelines: list[Timeline]


def replay(kernel: JITKernel, arguments: Arguments, device: torch.device) -> Replay:
    with restoring(kernel, arguments) as restore:
        kernel, program = _variant_for(kernel, arguments)
        rig, site = Rig(restore, device), Var("timed_site")
        summing = instrumented(program, partial(with_sums, timed_site=site), site)
        summed = _summed(kernel, program, summing, arguments, rig)
        timelines = _timelines(kernel, instrumented(program, with_timeline), arguments, rig)
    return Replay(kernel, program, summing.program, summed, timelines)


def _summed(kernel: JITKernel, program: Program, summing: Instrumented, arguments: Arguments, rig: Rig) -> list[Summed]:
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
    columns = summing.histories, summing.kernels, plain, clocked, durations, map(np.stack, shares), map(blocks_of, logs)
    return list(map(Summed, *columns))


def _timelines(kernel: JITKernel, logging: Instrumented, arguments: Arguments, rig: Rig) -> list[Timeline]:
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


def instrumented(program: Program, insert: Callable[[Kernel, History, Log], Clocked], *scalars: Var) -> Instrumented:
    logs, histories, kernels = [Log.new() for _ in program.function.kernels], list[History](), list[Clocked]()

    def lower_and_insert(kernel: Kernel, setting: Setting) -> Kernel:
        with recording() as kept:
            kernels.append(insert(lower(kernel, setting), kept[kernel], logs[len(kernels)]))
        histories.append(kept[kernel])
        return kernels[-1].kernel

    buffers = [log.buffer for log in logs]
    function = replace(program.function, params=(*program.function.params, *buffers, *scalars))
    result = compile_program(function, program.target, Options(**program.switches), program.multiples, lower_and_insert)
    alignments = {**result.alignments, **dict.fromkeys(buffers, 8)}
    return Instrumented(
        replace(result, alignments=alignments, written=result.written.union(buffers)), histories, kernels
    )


def _prefixes(kernel: JITKernel, program: Program, arguments: Arguments) -> list[Callable[[], object]]:
    """Calls that stop after each kernel, since one may need what those before it wrote."""
    programs = (replace(program, launches=program.launches[: at + 1]) for at in range(len(program.launches)))
    return [partial(kernel.new_launcher(it), arguments) for it in programs]


def _differences(totals: list[float]) -> list[float]:
    return [max(later - earlier, 0) for earlier, later in pairwise([0, *totals])]
