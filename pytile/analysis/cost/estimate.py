"""A whole kernel's registers, occupancy, traffic and time, from its IR once it is scheduled and synchronized.

The time is a roofline over an SM's units, with one more roof: the critical path of a block, which other blocks can
overlap but not shorten.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pytile.analysis.cost.cycles import GEMM_LATENCY, LOAD_LATENCY, SHUFFLE_LATENCY
from pytile.analysis.cost.demand import Demand, Unit, demand_of, is_unrolled, iterations, usual_iterations
from pytile.analysis.cost.registers import reported_registers
from pytile.analysis.cost.samples import FEW, MANY, UNKNOWN, USUAL_SIZE, Samples, unit_steps
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.expressions import Buffer, Call, Const, Var
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.statements import (
    Block,
    Break,
    Continue,
    For,
    Gemm,
    If,
    Let,
    Loop,
    Mode,
    Split,
    Stmt,
    Sync,
    TmaCopy,
    Wait,
)
from pytile.ir.walk import named_buffers, variables
from pytile.math import cdiv
from pytile.targets import Target
from pytile.targets.architectures import Gpu
from pytile.targets.occupancy import resident_blocks

CRITICAL_PATH = "the critical path of a block"
_SUSTAINED = 0.85  # of any unit's peak: about what the best GEMMs and copies reach
_LAUNCH_SECONDS = 2e-6
_FULL_GRID, _LARGEST_GRID = 2**10, 2**31
_L2_SHARE = 40  # bytes that all of L2 can read in a cycle, for each SM that the GPU has
_L2_EFFORT = {"read": 1, "write": 2, "atomic": 4}  # a slice reads two sectors in a cycle, writes one, or updates half
_LONE_WARP_GAP = 2  # cycles between the instructions of a warp, even if its scheduler has no other
_BARRIER_LATENCY = SHUFFLE_LATENCY  # both are a round trip to shared memory


class StatementCost(NamedTuple):
    stmt: Stmt
    runs: float  # in the average block
    demand: Demand  # of each run


Change = Callable[[StatementCost], StatementCost]


@record()
class Estimate:
    gpu: Gpu
    resident_blocks: int  # on each SM
    waves: float
    flops: float  # on the tensor cores
    sectors: float
    l2_bytes: float
    dram_bytes: float
    roofs: Mapping[str, float]  # the seconds that each Unit would take alone, and CRITICAL_PATH
    statements: tuple[StatementCost, ...]
    assumptions: tuple[str, ...]
    repriced: Callable[[Change], Mapping[str, float]]  # the roofs, with a change to each statement's cost

    def saving(self, change: Change) -> float:
        """The part of the time that a change would save."""
        return (self.roofs[self.bound] - max(self.repriced(change).values())) / self.seconds

    @property
    def bound(self) -> str:
        return max(self.roofs, key=self.roofs.__getitem__)

    @property
    def seconds(self) -> float:
        return self.roofs[self.bound] + _LAUNCH_SECONDS

    @property
    def seconds_at_peak(self) -> dict[str, float]:
        """That each unit would take alone."""
        return {unit: self.roofs[unit] * _SUSTAINED for unit in Unit}

    @property
    def flops_per_cycle(self) -> float:
        """The peak of an SM for the kernel's GEMMs, or 0 if none is on the tensor cores."""
        cycles = sum(it.runs * it.demand.cycles[Unit.TENSOR] for it in self.statements)
        return cycles and sum(it.runs * it.demand.flops for it in self.statements) / cycles


def estimate(
    kernel: Kernel,
    target: Target,
    gpu: Gpu | None = None,
    registers: int | None = None,
    sizes: Mapping[Var, int] | None = None,
) -> Estimate | None:
    """With a cold L2. `registers` is the device compiler's count. None if it needs run-time sizes beyond `sizes`."""
    if _sizes_in(kernel) - (sizes or {}).keys():
        return None
    return _estimate(kernel, target, gpu or target.gpu, registers, sizes or {}, MANY)


def rough_estimate(
    kernel: Kernel, target: Target, facts: Facts, given: Mapping[Var, int] | None = None, is_interior: bool = False
) -> Estimate:
    """From few samples, so that every compile can afford it. Run-time sizes that are not given fill the GPU.

    With `is_interior`, an edge tile costs as much as any, so it does not matter which the samples fall on.
    """
    for size in (USUAL_SIZE, USUAL_SIZE * 64):
        sizes = {var: min(max(size, (known := facts.bounds(var)).low), known.high) for var in _sizes_in(kernel)}
        sizes |= {**unit_steps(named_buffers(*kernel.body)), **(given or {})}
        samples = Samples.of_threads(kernel.thread, np.arange(1), sizes)
        if math.prod(int(samples.guess(extent)) for extent in kernel.grid) >= _FULL_GRID:
            break
    return _estimate(kernel, target, target.gpu, None, sizes, FEW, is_interior)


def _sizes_in(kernel: Kernel) -> set[Var]:
    extents = (it for buffer in named_buffers(*kernel.body) for it in (*buffer.shape, *buffer.pitches))
    return {var for it in (*kernel.grid, *extents) for var in variables(it)}


def _estimate(
    kernel: Kernel,
    target: Target,
    gpu: Gpu,
    registers: int | None,
    sizes: Mapping[Var, int],
    count: int,
    is_interior: bool = False,
) -> Estimate:
    samples = replace(
        Samples.of_threads(kernel.thread, np.arange(kernel.threads), sizes, count), is_interior=is_interior
    )
    grid = [min(max(1, int(samples.guess(extent))), _LARGEST_GRID) for extent in kernel.grid]
    limits = resident_blocks(
        target, kernel.threads, kernel.shared_bytes, registers or reported_registers(kernel, target)
    )
    resident = max(1, min(limits.values()))
    slots, tiles = resident * target.sm_count, math.prod(grid)
    if kernel.plan.persistent:
        grid = [min(tiles, slots), 1, 1]
    footprints = {
        it: math.prod(int(samples.guess(side)) for side in it.shape) * it.dtype.bytes
        for it in named_buffers(*kernel.body)
    }
    for var, extent in zip(kernel.blocks, grid, strict=True):
        samples = samples.drawing(var, extent)
    walk = _Walk(kernel, target, grid[0])
    path = walk.through(kernel.body, samples)
    costs, blocks = tuple(_flattened(path)), math.prod(grid)

    def dram_traffic(moved: _Traffic) -> dict[tuple[Buffer, Mode], float]:
        return {key: _dram_bytes(footprints[key[0]], parts, tiles / slots, gpu) for key, parts in moved.items()}

    def dram_bytes(moved: _Traffic) -> float:
        return sum(amount * (2 if mode == "atomic" else 1) for (_, mode), amount in dram_traffic(moved).items())

    def repriced(change: Change) -> dict[str, float]:
        costs = tuple(_flattened(changed := _changed(path, change)))
        moved = _traffic(costs, blocks)
        misses = {key[0]: part / sum(moved[key]) for key, part in dram_traffic(moved).items() if key[1] == "read"}
        # The busiest SM sets the time, and a last wave that is not full takes as long as a full one.
        on_busiest_sm, in_turn = (cdiv(tiles, at_once) * blocks / tiles for at_once in (target.sm_count, slots))
        clock = gpu.gigahertz * 1e9
        roofs: dict[str, float] = {
            unit: sum(it.runs * it.demand.cycles[unit] for it in costs) * on_busiest_sm / clock / _SUSTAINED
            for unit in Unit
        }
        l2_effort = sum(sum(parts) * _L2_EFFORT[mode] for (_, mode), parts in moved.items())
        roofs[Unit.L2] = max(roofs[Unit.L2], l2_effort / (_L2_SHARE * target.sm_count) / clock / _SUSTAINED)
        roofs[Unit.DRAM] = dram_bytes(moved) / (gpu.terabytes_per_second * 1e12) / _SUSTAINED
        roofs[CRITICAL_PATH] = _critical_path(changed, misses) * in_turn / clock
        return roofs

    moved = _traffic(costs, blocks)
    return Estimate(
        gpu,
        resident,
        tiles / slots,
        sum(it.runs * it.demand.flops for it in costs) * blocks,
        sum(it.runs * it.demand.sectors for it in costs) * blocks,
        sum(map(sum, moved.values())),
        dram_bytes(moved),
        repriced(lambda cost: cost),
        costs,
        tuple(sorted(walk.assumptions.union(*(it.demand.assumptions for it in costs)))),
        repriced,
    )


class _Concurrent(NamedTuple):
    """Thread groups that run side by side."""

    paths: list["Path"]


Path = list[StatementCost | _Concurrent]
_Traffic = dict[tuple[Buffer, Mode], list[float]]


def _changed(path: Path, change: Change) -> Path:
    return [
        _Concurrent([_changed(inner, change) for inner in step.paths])
        if isinstance(step, _Concurrent)
        else change(step)
        for step in path
    ]


def _flattened(path: Path) -> Iterator[StatementCost]:
    for step in path:
        if isinstance(step, _Concurrent):
            yield from (cost for inner in step.paths for cost in _flattened(inner))
        else:
            yield step


class _Walk:
    """Lists the statements that a block runs, with how often it runs each."""

    def __init__(self, kernel: Kernel, target: Target, launched: int) -> None:
        self._kernel, self._target, self._launched = kernel, target, launched
        self.assumptions = {"a compute unit works like an SM"} if target.is_amd else set()

    def through(self, block: Block, samples: Samples) -> Path:
        path: Path = []
        for stmt in block if samples.count and len(samples.threads) else ():
            match stmt:
                case For(var, extent, body) if not is_unrolled(stmt):
                    count = iterations(extent, samples, self.assumptions)
                    path += self.through(body, samples.drawing(var, count).times(count))
                case Loop(body):
                    path += self.through(body, samples.times(usual_iterations(self.assumptions)))
                case If():
                    path += self._branch(stmt, samples)
                case Split(boundary, lower, upper):
                    is_lower = (samples.threads < boundary).reshape(1, -1, 1, 1)
                    arms = [self.through(lower, samples.only(is_lower)), self.through(upper, samples.only(~is_lower))]
                    path.append(_Concurrent(arms))
                case Break() | Continue():
                    self.assumptions.add("no `break` or `continue` is taken")
                case Let(var, Call("grid_extent")):
                    samples = samples.binding(var, Const(self._launched))
                case _:
                    path.append(
                        StatementCost(stmt, samples.count, demand_of(stmt, samples, self._kernel, self._target))
                    )
                    samples = samples.binding(stmt.var, stmt.value) if isinstance(stmt, Let) else samples
        return path

    def _branch(self, branch: If, samples: Samples) -> Path:
        then, otherwise = samples.times(0.5 if branch.otherwise else 1), samples.times(0.5)
        with suppress(*UNKNOWN):
            holds = np.asarray(evaluate(branch.condition, samples.uniform), bool)
            return self.through(branch.then, samples.times(holds)) + self.through(
                branch.otherwise, samples.times(~holds)
            )
        if (by_thread := samples.by_thread(branch.condition)) is not None:
            holds = np.asarray(by_thread, bool)
            then, otherwise = samples.only(holds), samples.only(~holds)
        elif branch.otherwise:
            self.assumptions.add("a branch on data goes each way half the time")
        else:
            self.assumptions.add("an `if` on data is taken")
        return self.through(branch.then, then) + self.through(branch.otherwise, otherwise)


def _traffic(costs: tuple[StatementCost, ...], blocks: int) -> _Traffic:
    """The bytes that each statement moves through L2, in all the blocks."""
    moved = defaultdict(list)
    for cost in costs:
        for key, amount in cost.demand.moved.items():
            if amount * cost.runs > 0:
                moved[key].append(amount * cost.runs * blocks)
    return moved


def _dram_bytes(footprint: int, parts: list[float], waves: float, gpu: Gpu) -> float:
    """Blocks share what one statement moves by way of L2. Another finds it there only if a wave's share of it fits."""
    if footprint / max(waves, 1) <= gpu.cache_megabytes * 2**20:
        return min(sum(parts), footprint)
    return sum(min(part, footprint) for part in parts)


def _critical_path(path: Path, misses: Mapping[Buffer, float]) -> float:
    """The cycles of a block that has an SM to itself. `misses` is the share of each tensor's loads that reach DRAM."""
    now = 0.0
    gemms: list[float] = []  # when each asynchronous one ends
    for step in path:
        if isinstance(step, _Concurrent):
            now += max(_critical_path(inner, misses) for inner in step.paths)
            continue
        stmt, runs, demand = step
        busy = runs * max(demand.instructions * _LONE_WARP_GAP, *demand.cycles.values())
        match stmt:
            case Gemm() if stmt.is_async:
                gemms.append(max([now, *gemms]) + busy)
            case Wait("wgmma" | "tcgen05", pending) if len(gemms) > pending:
                now = max(now, gemms[-1 - pending] + runs * GEMM_LATENCY)
                gemms = gemms[len(gemms) - pending :]
            case Wait("cp_async", 0):
                now += runs * LOAD_LATENCY
            case Sync() if stmt.reach != "warp":
                now += runs * _BARRIER_LATENCY
            case TmaCopy():
                pass
            case _:
                missed = max((misses.get(it, 0) for it in demand.awaited), default=0)
                now += busy + runs * (demand.latency + missed * LOAD_LATENCY)
    return max([now, *gemms])
