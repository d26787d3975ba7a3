"""A time by which to compare tile choices. It adds to an estimate what the choices differ in and a roofline ignores."""

import math
from collections.abc import Iterator

from pytile.analysis.cost.cycles import LOAD_LATENCY
from pytile.analysis.cost.demand import Unit
from pytile.analysis.cost.estimate import CRITICAL_PATH, Estimate
from pytile.analysis.cost.registers import LEAST_OVERHEAD, held_registers, most_registers
from pytile.ir.effects import written
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.ir.statements import TmaCopy
from pytile.targets import Target

_NORM = 3  # of the roofs. Units overlap imperfectly, so of two kernels with one bound the other roofs decide
_SPILL = 0.03  # of the time, for each register that a thread lacks
_LINE = 128  # bytes
_REFILL_LATENCY = 2 * LOAD_LATENCY  # with the barriers at both ends, and L2 busy


def ranking_seconds(kernel: Kernel, found: Estimate, target: Target) -> float:
    roofs = {**found.roofs, CRITICAL_PATH: max([found.roofs[CRITICAL_PATH], *_paths_with_refills(kernel, found)])}
    roofs[Unit.L2] *= _for_narrow_boxes(found)
    smooth: float = sum(roof**_NORM for roof in roofs.values()) ** (1 / _NORM)
    lacking = held_registers(kernel) + LEAST_OVERHEAD - most_registers(kernel, target)
    return smooth * (1 + _SPILL * max(lacking, 0)) + found.seconds - found.roofs[found.bound]


def _for_narrow_boxes(found: Estimate) -> float:
    """TMA fetches a box a row at a time. Rows of half a line take about 1.6 times as long, and of a quarter 2.6."""
    extra = 0.0
    total = sum(it.runs * it.demand.cycles[Unit.L2] for it in found.statements)
    for stmt, runs, demand in found.statements:
        if isinstance(stmt, TmaCopy) and stmt.map and stmt.map.swizzle:
            extra += runs * demand.cycles[Unit.L2] * ((_LINE / stmt.map.swizzle) ** 0.7 - 1)
    return 1 + (extra and extra / total)


def _paths_with_refills(kernel: Kernel, found: Estimate) -> Iterator[float]:
    """A stage is either being filled or being used, so with few stages a block waits for its loads."""
    plan = kernel.plan
    in_turn = math.ceil(found.waves) / (max(found.waves, 1) if plan.persistent else 1)
    pipelines: list[tuple[set[Buffer], int]] = [
        ({load.stages for load in it.loads}, it.depth) for it in (plan.producer.pipelines if plan.producer else ())
    ]
    pipelines += [({it}, it.static_shape[0]) for it in plan.prefetches.values() if it.scope == "shared"]
    for buffers, stages in pipelines:
        loads = [it for it in found.statements if it.demand.moved and written(it.stmt) & buffers]
        cycles = max((it.runs for it in loads), default=0) * _REFILL_LATENCY
        cycles += sum(it.runs * it.demand.cycles[Unit.L2] for it in loads)
        yield (found.roofs[CRITICAL_PATH] + cycles * in_turn / (found.gpu.gigahertz * 1e9)) / stages
