"""What one statement asks of an SM's units and of global memory, each time that a thread group runs it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from pytile.analysis.cost import cycles
from pytile.analysis.cost.accesses import NOWHERE, SECTOR, WAVEFRONT, WIDEST_VECTOR, Requests, shared_offsets
from pytile.analysis.cost.samples import UNKNOWN, Samples
from pytile.errors import Location
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.effects import written
from pytile.ir.expressions import Address, Binary, Buffer, Const, Expr, Load, Var, View
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.statements import (
    AsyncCopy,
    Atomic,
    Block,
    For,
    Gemm,
    If,
    Invoke,
    Let,
    Mode,
    Parallel,
    Scan,
    Stmt,
    Store,
    TmaCopy,
)
from pytile.ir.walk import blocks, operands, statements
from pytile.layout.fragment import size
from pytile.targets import Target

LONGEST_UNROLLED = 16  # iterations of a loop whose accesses are taken together
_L2_BANDWIDTH = 64  # bytes in a cycle, between L2 and one SM
_WASTEFUL = 6  # times the fewest wavefronts; the 32-byte rows of a narrow tile take 4
_SCAN_INSTRUCTIONS = 4  # for each element: a load, a store, and an addition in each of two passes


class Unit(StrEnum):
    TENSOR = "the tensor cores"
    ISSUE = "instruction issue"
    SPECIAL = "the special function units"
    SHARED = "shared memory and L1"
    L2 = "L2 bandwidth"
    DRAM = "DRAM bandwidth"


class Waste(NamedTuple):
    """What an access costs beyond its ideal, since it is not coalesced or has bank conflicts."""

    location: Location | None
    buffer: Buffer
    mode: Mode
    factor: float  # its cost, as a multiple of the ideal
    cycles: dict[Unit, float]
    moved: float = 0

    @property
    def key(self) -> tuple[object, ...]:
        return self.location, self.buffer, self.mode


@record(frozen=False)
class Demand:
    cycles: dict[Unit, float] = field(default_factory=lambda: defaultdict(float))  # without DRAM, which SMs share
    instructions: float = 0  # of each thread
    flops: float = 0  # on the tensor cores
    sectors: float = 0  # of global memory, summed over requests as Nsight Compute does
    moved: dict[tuple[Buffer, Mode], float] = field(default_factory=lambda: defaultdict(float))  # bytes, through L2
    awaited: set[Buffer] = field(default_factory=set)  # the tensors whose values its threads wait for
    latency: float = 0  # cycles of any other waiting
    assumptions: set[str] = field(default_factory=set)
    waste: list[Waste] = field(default_factory=list)

    def move(self, tensor: Buffer, mode: Mode, amount: float) -> None:
        self.moved[tensor, mode] += amount
        self.cycles[Unit.L2] += amount / _L2_BANDWIDTH


def iterations(extent: Expr, samples: Samples, assumptions: set[str]) -> Any:
    """By sample. Where threads differ, the slowest counts."""
    with suppress(*UNKNOWN):
        return np.maximum(evaluate(extent, samples.uniform), 0)
    if (by_thread := samples.by_thread(extent)) is not None:
        return max(np.max(by_thread), 0)
    return usual_iterations(assumptions)


def usual_iterations(assumptions: set[str]) -> int:
    assumptions.add(f"a loop whose length is known only at run time runs {cycles.USUAL_ITERATIONS} times")
    return cycles.USUAL_ITERATIONS


def demand_of(stmt: Stmt, samples: Samples, kernel: Kernel, target: Target) -> Demand:
    """For a statement with no other collective statement inside. Threads are taken to run both arms of its branches."""
    counter = _Counter(stmt, len(samples.threads), kernel, target)
    counter.add((stmt,), samples, {})
    return counter.finish()


Loops = Mapping[Var, float]  # those around a statement, and how many of their iterations each thread runs


class _Counter:
    def __init__(self, stmt: Stmt, threads: int, kernel: Kernel, target: Target) -> None:
        self._threads, self._kernel, self._target = threads, kernel, target
        self._demand, self._work = Demand(), cycles.Work()
        self._changing, self._location = written(stmt), stmt.location
        self._is_deferred = isinstance(stmt, Parallel) and stmt.deferred
        self._varies_with: dict[Expr, frozenset[Var]] = {}  # the loops, for each expression that has been counted
        self._sampled: set[Var] = set()  # the loops of which one iteration is traced
        self._live: Any = True  # the registers that are not padding

    def finish(self) -> Demand:
        self._demand.cycles[Unit.ISSUE] = self._work.scheduler_cycles(self._threads, self._target)
        self._demand.cycles[Unit.SPECIAL] = self._work.special_cycles(self._threads)
        self._demand.instructions = self._work.instructions
        return self._demand

    def add(self, block: Block, samples: Samples, loops: Loops) -> None:
        for stmt in block:
            self._location = stmt.location or self._location
            match stmt:
                case Parallel():
                    self._parallel(stmt, samples)
                case For():
                    self._serial(stmt, samples, loops)
                case Let(var, value):
                    self._varies_with[var] = self._compute(value, samples, loops)
                    samples = samples.binding(var, value)
                case Store(buffer, at, value):
                    self._compute(value, samples, loops)
                    self._access(buffer, at, "write", samples, loops)
                case Atomic(op, buffer, at, operand):
                    self._compute(Const(0) if operand is None else operand, samples, loops)
                    self._access(buffer, at, "read" if op == "load" else "atomic", samples, loops)
                case Gemm():
                    self._gemm(stmt)
                case TmaCopy():
                    self._tma(stmt, samples)
                case AsyncCopy(source):
                    self._is_deferred = True
                    self._access(source.buffer, source.origin, "read", samples, loops, int(_bytes(source, samples)))
                case Scan(dst=tile):
                    elements = _bytes(tile, samples) / tile.buffer.dtype.bytes
                    self._work += cycles.Work(_SCAN_INSTRUCTIONS * elements / self._threads)
                    self._demand.cycles[Unit.SHARED] += 2 * _bytes(tile, samples) / WAVEFRONT
                    self._demand.latency += math.log2(self._target.warp_size) * cycles.SHUFFLE_LATENCY
                case Invoke(template=(_, int(registers), int(results), str(lanes))) if stmt.intrinsic.reduces:
                    steps = int(lanes, 0).bit_count()
                    self._work += cycles.Work(registers + 2 * steps * results)
                    self._demand.cycles[Unit.SHARED] += steps * results * self._threads / self._target.warp_size
                    self._demand.latency += steps * cycles.SHUFFLE_LATENCY
                case _:
                    if isinstance(stmt, Invoke) and stmt.imported:
                        self._demand.assumptions.add("a call of imported C++ is one instruction")
                    self._work += cycles.Work(math.prod(loops.values()))
                    for operand in operands(stmt):
                        self._compute(operand, samples, loops)
                    for inner in blocks(stmt):
                        self.add(inner, samples, loops)

    def _parallel(self, loop: Parallel, samples: Samples) -> None:
        assert loop.layout
        held = np.arange(len(samples.threads)) % size(loop.layout.threads)
        self._live = loop.layout.live[held][None, :, :, None]
        loops = {}
        for axis, var in enumerate(loop.vars):
            samples = samples.tracing(var, loop.layout.coordinates[held][None, :, :, axis, None])
            loops[var] = size(digit for digit in loop.layout.registers if digit.axis == axis)
        self.add(loop.body, samples, loops)

    def _serial(self, loop: For, samples: Samples, loops: Loops) -> None:
        extent = iterations(loop.extent, samples, self._demand.assumptions)
        if is_unrolled(loop):
            samples = samples.tracing(loop.var, np.arange(extent).reshape(1, 1, 1, -1))
        else:
            samples = samples.drawing(loop.var, extent)
            self._sampled.add(loop.var)
        self.add(loop.body, samples, {**loops, loop.var: float(np.mean(extent))})

    def _compute(self, expr: Expr, samples: Samples, loops: Loops) -> frozenset[Var]:
        """Counts an operation once for each of its values, as a compiler would. Gives the loops that it varies with."""
        if expr in self._varies_with:
            return self._varies_with[expr]
        if isinstance(expr, Load | Address):
            varying = frozenset(loops if expr.buffer in self._changing else self._index(expr.indices, samples, loops))
            if isinstance(expr, Load):
                self._access(expr.buffer, expr.indices, "read", samples, {it: loops[it] for it in varying & {*loops}})
        else:
            parts = (self._compute(operand, samples, loops) for operand in operands(expr))
            varying = frozenset(loops.keys() & {expr}).union(*parts)
            if not _is_fused(expr):
                self._work += cycles.operation(expr) * math.prod(loops.get(it, 1) for it in varying)
        self._varies_with[expr] = varying
        return varying

    def _index(self, at: tuple[Expr, ...], samples: Samples, loops: Loops) -> set[Var]:
        """The loops that indices vary with. Their arithmetic folds into offsets, but a gather's loads do not."""
        varying: set[Var] = set()
        for index in at:
            if isinstance(index, Load | Var):
                varying |= self._compute(index, samples, loops)
            else:
                varying |= self._index(tuple(operands(index)), samples, loops)
        return varying

    def _access(
        self, buffer: Buffer, at: tuple[Expr, ...], mode: Mode, samples: Samples, loops: Loops, width: int = 0
    ) -> None:
        self._index(at, samples, loops)
        if buffer.scope not in ("global", "shared") or not len(offsets := self._offsets(buffer, at, samples)):
            return
        added = self._target.widest_atomic_add(buffer.dtype) if buffer.scope == "global" else 0
        widest = added if mode == "atomic" else WIDEST_VECTOR
        requests = Requests.of(offsets, width or buffer.dtype.bytes, widest, self._target.warp_size)
        repeats, demand = math.prod(count for var, count in loops.items() if var in self._sampled), self._demand
        wavefronts = requests.shared_wavefronts() if buffer.scope == "shared" else requests.pieces(WAVEFRONT)
        demand.cycles[Unit.SHARED] += wavefronts * repeats
        instructions, moved = 1, 0.0
        if buffer.scope == "global":
            instructions, sectors = cycles.GLOBAL_ACCESS, requests.pieces(SECTOR)
            demand.sectors += sectors * repeats
            # L1 serves a second load of a sector, but each store goes through to L2.
            moved = (requests.distinct_sectors() if mode == "read" else sectors) * SECTOR
            demand.move(buffer, mode, moved * repeats)
        self._work += cycles.Work(instructions * requests.each_thread * repeats)
        # The author can do nothing about a gather's addresses.
        if wavefronts >= _WASTEFUL * (ideal := requests.fewest(WAVEFRONT)) and not any(map(samples.is_scattered, at)):
            extra = max(0.0, moved - requests.fewest(SECTOR) * SECTOR) * repeats
            lost = {Unit.SHARED: (wavefronts - ideal) * repeats, Unit.L2: extra / _L2_BANDWIDTH}
            demand.waste.append(Waste(self._location, buffer, mode, wavefronts / ideal, lost, extra))
        if buffer.scope == "global" and mode == "read" and not self._is_deferred:
            demand.awaited.add(buffer)

    def _offsets(self, buffer: Buffer, at: tuple[Expr, ...], samples: Samples) -> Any:
        """In bytes, by [sample, thread, use], for the samples in which some thread is within the buffer."""
        indices, made = [], self._live & np.ones((1, self._threads, 1, 1), bool)
        for index, extent in zip(at, map(samples.guess, buffer.shape), strict=True):
            exact = samples.by_thread(index)
            indices.append(samples.guess(index) % max(extent, 1) if exact is None else exact)
            made = made & (indices[-1] >= 0) & ((indices[-1] < extent) | samples.is_interior)
        if buffer.scope == "shared":
            offsets = shared_offsets(buffer, indices, self._kernel.swizzles.get(buffer))
        else:
            steps = (index * samples.guess(pitch) for index, pitch in zip(indices, buffer.pitches, strict=True))
            offsets = sum(steps) * buffer.dtype.bytes
        offsets = np.where(made, offsets, NOWHERE)
        offsets = offsets.reshape(len(offsets), self._threads, -1)
        return offsets[(offsets != NOWHERE).any(axis=(1, 2))]

    def _gemm(self, gemm: Gemm) -> None:
        assert gemm.plan
        (rows, columns, depth), instruction = gemm.sizes, gemm.plan.instruction
        self._demand.flops = 2 * rows * columns * depth * (2 if instruction.is_sparse else 1)
        self._demand.cycles[Unit.TENSOR] = cycles.gemm_cycles(gemm, self._target)
        # An asynchronous instruction reads its own operands. Otherwise each warp loads those of its part, once.
        reads_of_a = math.ceil(columns / instruction.n) if gemm.is_async else gemm.plan.column_warps
        reads_of_b = math.ceil(rows / instruction.m) if gemm.is_async else gemm.plan.row_warps
        for operand, lines in ((gemm.a.buffer, rows * reads_of_a), (gemm.b.buffer, columns * reads_of_b)):
            if operand.scope == "shared":
                self._demand.cycles[Unit.SHARED] += lines * depth * operand.dtype.bytes / WAVEFRONT

    def _tma(self, copy: TmaCopy, samples: Samples) -> None:
        is_load = copy.src.buffer.scope == "global"
        tensor = copy.src if is_load else copy.dst
        copies = math.ceil(self._threads / copy.leader_step) if copy.leader_step else 1
        amount = _bytes(tensor, samples) * copies
        self._work += cycles.Work(cycles.GLOBAL_ACCESS)
        if tensor.buffer.scope == "global":
            self._demand.sectors += math.ceil(amount / SECTOR)
            self._demand.move(tensor.buffer, "read" if is_load else "atomic" if copy.adds else "write", amount)


def is_unrolled(stmt: Stmt) -> bool:
    """Whether it is a short innermost loop of a thread's own, whose accesses can be vectorized and overlapped."""
    is_short = isinstance(stmt, For) and isinstance(stmt.extent, Const) and 0 < stmt.extent.value <= LONGEST_UNROLLED
    return is_short and all(isinstance(it, Let | Store | Atomic | If) for it in statements(blocks(stmt)[0]))


def _is_fused(expr: Expr) -> bool:
    """An addition is free after a multiplication: they are one FMA or IMAD."""
    is_sum = isinstance(expr, Binary) and expr.op in ("+", "-")
    return is_sum and any(isinstance(it, Binary) and it.op == "*" for it in operands(expr))


def _bytes(view: View, samples: Samples) -> float:
    return math.prod(float(np.mean(samples.guess(extent))) for extent in view.extents) * view.buffer.dtype.bytes
