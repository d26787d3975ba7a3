"""Builds a program twice more: with the clock reads that add up one site, and with those of a timeline."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pytile.emit.kernels import compile_program
from pytile.emit.program import Launch, Program
from pytile.ir.expressions import Var
from pytile.ir.function import Kernel
from pytile.jit import JITKernel
from pytile.passes.history import History
from pytile.passes.options import Options
from pytile.profiling.clocks import Clocked, with_sums, with_timeline
from pytile.profiling.log import Log
from pytile.runtime import devices, toolchains
from pytile.runtime.usage import Usage
from pytile.targets.occupancy import resident_blocks


class Build(NamedTuple):
    """With clock reads, the function takes a log for each of its kernels, after its own parameters."""

    program: Program
    usage: Mapping[str, Usage]
    kernels: Sequence[Clocked] = ()

    def resident(self, launch: Launch) -> int:
        """Its blocks on each SM."""
        registers = self.usage[launch.symbol].registers
        return max(
            1, min(resident_blocks(self.program.target, launch.threads, launch.shared_bytes, registers).values())
        )


class Builds(NamedTuple):
    histories: list[History]
    plain: Build
    summing: Build  # whose last parameter is the site to time
    logging: Build


def instrument(kernel: JITKernel, program: Program) -> Builds:
    """`program` is one of the kernel's variants."""
    function, plain = kernel._variant.function, Build(program, _usage(kernel, program))
    histories = [*map(kernel._variant.retrace(program)[0].__getitem__, function.kernels)]
    logs, site = [Log.new() for _ in histories], Var("timed_site")
    lowered = [_lowered(it, plain.resident(launch)) for it, launch in zip(histories, program.launches, strict=True)]

    def build(kernels: list[Clocked], scalars: tuple[Var, ...]) -> Build:
        buffers, ready = [log.buffer for log in logs], (it.kernel for it in kernels)
        with_logs = replace(function, params=(*function.params, *buffers, *scalars))
        options = Options(**{**program.switches, "free_registers": False})
        result = compile_program(with_logs, program.target, options, program.multiples, lambda *_: next(ready))
        alignments = {**result.alignments, **dict.fromkeys(buffers, 8)}
        result = replace(result, alignments=alignments, written=result.written.union(buffers))
        return Build(result, _usage(kernel, result), kernels)

    clocked = ([*map(it, lowered, histories, logs)] for it in (partial(with_sums, timed_site=site), with_timeline))
    with ThreadPoolExecutor() as pool:
        return Builds(histories, plain, *pool.map(build, clocked, [(site,), ()]))


def _lowered(history: History, resident: int) -> Kernel:
    """With launch bounds that keep as many blocks on an SM, whatever registers the reads take."""
    kernel = next(reversed(history.after.values()))
    return replace(kernel, plan=replace(kernel.plan, blocks=resident))


def _usage(kernel: JITKernel, program: Program) -> Mapping[str, Usage]:
    architecture = devices.architecture(program.target, devices.current_capability()) or program.target.name
    return toolchains.build_for_gpu(program.source_for(kernel.compile_flags), architecture, kernel.compile_flags).usage
