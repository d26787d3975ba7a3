"""How the work of a block varies over the grid, and the order of tiles that suits it."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from pytile.analysis.cost.samples import UNKNOWN, USUAL_SIZE
from pytile.analysis.handwritten import signals
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.effects import touched
from pytile.ir.expressions import Binary, Cast, Expr, Var
from pytile.ir.function import Kernel
from pytile.ir.plan import TileOrder
from pytile.ir.statements import Block, For, Gemm, If, Loop, NamedBarrier, Stmt, Store
from pytile.ir.walk import blocks, bound_by, is_collective, loads, statements, variables
from pytile.math import cdiv
from pytile.passes.place import Setting, find
from pytile.passes.remarks import against_crossing
from pytile.passes.schedule.arrivals import leftover_arrivals
from pytile.passes.schedule.loads import TileLoad
from pytile.passes.tma import CLUSTER_SIZE, loaded_tile

UNGROUPED = 1 << 20  # a group size that no grid reaches
_STAYS_IN_L2 = 24 << 20  # bytes
_MOST_KINDS = 8  # of tiles with unequal work, in a wave of persistent blocks
_MOST_SAMPLES = 1024


class Grid:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self._kernel, self._setting = kernel, setting

    @cached_property
    def against_reordering(self) -> str | None:
        """Blocks that do not wait for each other may run in any order."""
        if not self._setting.options.renumbering:
            return "imported C++ reads the block's index"
        if self._kernel.cluster != (1, 1, 1):
            return "the kernel has clusters of its own"
        return against_crossing(*self._kernel.body)

    @cached_property
    def against_persistence(self) -> str | None:
        if not self._setting.options.barriers:
            return "with automatic barriers off, nothing would order one tile after another"
        if any(signals(it) and not isinstance(it, NamedBarrier) for it in statements(self._kernel.body)):
            return "the phases of the author's mbarriers count from the start of the block"
        if cause := leftover_arrivals(self._kernel.body, self._setting.enter(self._kernel)):
            return cause
        if self.fits_one_wave:
            return "every tile gets an SM at once"
        if self._uneven_axes and not self.in_even_waves:
            return "the work of a loop depends on the block, so fixed shares would be uneven"
        return None

    @cached_property
    def in_even_waves(self) -> TileOrder | None:
        """Runs together the tiles that have the same work, so that every persistent block gets some of each length.

        That gives up the reuse of loads by neighbours, so L2 must hold all that the mainloops read.
        """
        facts, uneven = self._setting.facts, self._uneven_axes
        even = tuple(axis for axis in range(3) if axis not in uneven)
        if not (uneven and even and self._setting.options.block_order):
            return None
        rising = self.longest_first()
        alike = math.prod(facts.bounds(self._kernel.grid[axis]).low for axis in even)
        if alike * _MOST_KINDS < self._setting.target.sm_count and not (rising and len(uneven) == 1):
            return None
        # Lengths that are loaded may come in any order. Only along two axes are there enough of them to even out.
        scalars = (it for it in statements(self._kernel.body) if not isinstance(it, Store) and self._axes_of(it))
        if len(uneven) == 1 and any(map(loads, scalars)):
            return None
        mainloops = [it for it in statements(self._kernel.body) if isinstance(it, For) and it.stages]
        tensors = [it for it in touched(*mainloops) if it.scope == "global"]
        footprint = sum(math.prod(facts.bounds(n).high for n in it.shape) * it.dtype.bytes for it in tensors)
        if footprint > _STAYS_IN_L2:
            return None
        slow = rising.slow if rising else min(uneven)
        return TileOrder(even, slow, UNGROUPED, backwards=bool(rising), snakes=True)

    @cached_property
    def fits_one_wave(self) -> bool:
        return (
            math.prod(self._setting.facts.bounds(it).high for it in self._kernel.grid) <= self._setting.target.sm_count
        )

    @cached_property
    def fewest_blocks(self) -> int:
        return math.prod(max(self._setting.facts.bounds(it).low, 0) for it in self._kernel.grid)

    @cached_property
    def against_one_wave(self) -> str | None:
        if self.fits_one_wave:
            return None
        if self.fewest_blocks > self._setting.target.sm_count:
            return "the grid has more blocks than the GPU has SMs"
        return "the grid's size is known only at run time, so a block may not have an SM to itself"

    @cached_property
    def branching_axes(self) -> set[int]:
        """Those on which a loop or a branch around a load or a gemm depends."""
        return self._axes_of(*(it for it in statements(self._kernel.body) if _controls_work(it)))

    def shared_loads(self, among: Sequence[TileLoad], axis: int) -> list[TileLoad]:
        """The loads of a mainloop that are the same for all the blocks along an axis."""
        if self._setting.facts.constant(self._kernel.grid[axis]) == 1:
            return []
        return [it for it in among if it.mainloop and axis not in self._axes_of(*statements((it.loop,)))]

    def longest_first(self) -> TileOrder | None:
        """If a mainloop's length rises along an axis, as in causal attention. One that falls already starts long."""
        sm_count = self._setting.target.sm_count
        for loop, place in find(For, self._kernel, self._setting) if self._uneven_axes else ():
            for axis in sorted(self._uneven_axes) if loop.stages else ():
                length = place.facts.expand(loop.extent)
                trend = _trend(length, self._kernel.blocks[axis], place.facts)
                if trend == 1 or (trend is None and self._is_larger_later(length, axis)):
                    tiles = self._setting.facts.constant(self._kernel.grid[axis]) or sm_count
                    others = tuple(it for it in range(3) if it != axis)
                    return TileOrder(others, axis, cdiv(2 * sm_count, tiles), backwards=True)
        return None

    def _is_larger_later(self, length: Expr, axis: int) -> bool:
        """In the second half of an axis than in the first, as a sliding window is, both of whose ends rise."""
        indices, extent = self._kernel.blocks, self._setting.facts.expand(self._kernel.grid[axis])
        values = {it: np.int64(0 if it in indices else USUAL_SIZE) for it in variables(length) | variables(extent)}
        try:
            tiles = max(evaluate(extent, values), 0)
            early = np.linspace(0, tiles // 2, min(tiles // 2, _MOST_SAMPLES), endpoint=False, dtype=np.int64)
            first, second = (evaluate(length, values | {indices[axis]: it}) for it in (early, tiles - 1 - early))
        except UNKNOWN:
            return False
        return bool(np.sum(first) < np.sum(second))

    def in_groups(self, fast: int, shared_bytes: Sequence[int]) -> TileOrder:
        """A wave of blocks loads least when it is square in bytes."""
        if not all(shared_bytes):
            return TileOrder((fast,), 1 - fast, UNGROUPED)
        side = math.sqrt(self._setting.target.sm_count * shared_bytes[fast] / shared_bytes[1 - fast])
        return TileOrder((fast,), 1 - fast, 1 << round(math.log2(max(side, CLUSTER_SIZE))))

    @cached_property
    def _uneven_axes(self) -> set[int]:
        """Those on which the length of a loop, or a branch within one, depends."""
        return self._axes_of(*filter(_controls_work, _repeated_control(self._kernel.body, in_loop=False)))

    def _axes_of(self, *stmts: Stmt) -> set[int]:
        return {axis for stmt in stmts for var in variables(stmt) for axis in self._sources.get(var, ())}

    @cached_property
    def _sources(self) -> dict[Var, set[int]]:
        """The axes of the grid that each variable may depend on."""
        sources = {block: {axis} for axis, block in enumerate(self._kernel.blocks)}
        for stmt in statements(self._kernel.body):
            behind = {axis for var in variables(stmt) for axis in sources.get(var, ())}
            sources.update(dict.fromkeys(bound_by(stmt), behind))
        return sources


def _controls_work(stmt: Stmt) -> bool:
    if not isinstance(stmt, If | For) or not is_collective(stmt):
        return False
    return isinstance(stmt, For) or any(isinstance(it, Gemm) or loaded_tile(it) for it in statements((stmt,)))


def _repeated_control(block: Block, in_loop: bool) -> Iterator[Stmt]:
    for stmt in block:
        if in_loop or isinstance(stmt, For):
            yield stmt
        for inner in blocks(stmt):
            yield from _repeated_control(inner, in_loop or isinstance(stmt, For | Loop))


def _trend(expr: Expr, var: Var, facts: Facts) -> int | None:
    """1 if it never falls as the variable rises, -1 if it never rises, 0 if it has none of it, and otherwise None."""
    if var not in variables(expr):
        return 0
    match expr:
        case Var():
            return 1
        case Cast(inner):
            return _trend(inner, var, facts)
        case Binary("+" | "-" | "min" | "max" as op, left, right):
            first, second = _trend(left, var, facts), _trend(right, var, facts)
            if first is None or second is None:
                return None
            second = -second if op == "-" else second
            return None if first * second < 0 else first or second
        case Binary("*", left, right) if var not in variables(left):
            return _trend(Binary("*", right, left), var, facts) if var in variables(right) else None
        case Binary("*" | "//" | "truncdiv" | ">>" | "<<", left, right) if var not in variables(right):
            trend, (low, high) = _trend(left, var, facts), facts.bounds(right)
            return trend and (trend if low >= 0 else -trend if high <= 0 else None)
    return None
