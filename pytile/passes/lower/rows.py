"""Lets a parallel loop use vectorized accesses on rows that are not proved aligned.

Long rows that are all out of line by the same amount are peeled: one loop starts at their first aligned element, and
another takes the few at either end. Otherwise, offsets that come from data or from arguments are tested at run time.
Both change which thread runs an iteration, so barriers do not count on that in these loops.
"""

import math
from dataclasses import replace
from functools import cached_property

from pytile.analysis.dependence import IN_MEMORY
from pytile.analysis.uniformity import Uniformity, counters
from pytile.ir.dtypes import EXACT
from pytile.ir.effects import written
from pytile.ir.expressions import ZERO, Expr, Load, Var, all_of, as_index, cast, is_memory, static
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, If, Let, Parallel, Stmt
from pytile.ir.walk import bound_by, cloned, loads, statements, substitute, transform, variables
from pytile.layout.fragment import coalesced
from pytile.passes.alignment import WIDEST_ACCESS, Residue, aligning_test, distance_to_aligned, misalignment
from pytile.passes.freedom import keeps_its_layout, runs_in_any_thread
from pytile.passes.place import Place, Setting, rewrite_kernel
from pytile.passes.tables import Use, uses

_FEWEST_VECTORS = 128  # in a row that is peeled: its ends cost one warp another wait for memory


def align_rows(kernel: Kernel, setting: Setting) -> Kernel:
    return rewrite_kernel(kernel, setting, _Aligner(kernel).change) if setting.options.aligned else kernel


class _Aligner:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @cached_property
    def _uniformity(self) -> Uniformity:
        return Uniformity(self._kernel)

    @cached_property
    def _counters(self) -> set[Var]:
        return counters(self._kernel)

    def change(self, loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, Parallel):
            return None
        if keeps_its_layout(loop) or not loop.vars or _Rows(loop, place).are_aligned:
            return (loop,)
        if not runs_in_any_thread(loop, place, self._uniformity):
            return (loop,)
        lets, named = _with_named_offsets(loop, place)
        for let in lets:
            place = place.after(let)
        rows = _Rows(named, place)
        changed = rows.peeled() or rows.tested(self._counters)
        return (*lets, *changed) if changed else (loop,)


class _Rows:
    """What a loop's last axis walks."""

    def __init__(self, loop: Parallel, place: Place) -> None:
        self._loop, self._place, self._column, self._length = loop, place, loop.vars[-1], static(loop.extents[-1])
        found = (it for it in uses(loop.body, place.inside(loop)[0]) if it.buffer.scope in IN_MEMORY)
        self._moving = [it for it in found if it.moves_with(self._column)]
        self._rows = [it for it in self._moving if it.walks_row(self._column)]
        self._width = max(map(_width, self._rows), default=1)

    @property
    def are_aligned(self) -> bool:
        return self._length % min(2, self._width) == 0 and not any(self._misalignment(it, ZERO) for it in self._rows)

    def peeled(self) -> Block:
        column, length, width = self._column, self._length, self._width
        if length < _FEWEST_VECTORS * width or self._rows != self._moving:
            return ()
        rest = self._misalignment(max(self._rows, key=_width), ZERO)
        factors = [it for product in rest for it in product]
        fills_tile = any(it.writes and it.buffer.scope != "global" for it in self._rows)
        if fills_tile or not all(map(self._is_known_at_entry, factors)):
            return ()
        head = Let(Var("head"), self._place.facts.simplify(distance_to_aligned(rest, width)))
        if any(self._misalignment(it, head.value) for it in self._rows):
            return ()
        vectorized = (length - self._place.inside(self._loop)[0].facts.bounds(head.value).high) // width * width
        shifted = column + cast(head.var, column.dtype)
        at_an_end = Let(replace(column), (shifted + vectorized) % length)

        def part(count: int, lets: Block, index: Expr, widest: int) -> Block:
            body = (*lets, *(substitute(it, {column: index}) for it in self._loop.body))
            loop = replace(self._loop, extents=(*self._loop.extents[:-1], as_index(count)), body=body)
            return self._laid_out(loop, widest) if count else ()

        return *part(vectorized, (head,), shifted, width), *part(
            length - vectorized, (head, at_an_end), at_an_end.var, 1
        )

    def tested(self, stepping: set[Var]) -> Block:
        def may_test(factor: Expr) -> bool:
            names = variables(factor)
            return self._is_known_at_entry(factor) and bool(names) and names.isdisjoint(stepping)

        tests = [aligning_test(self._misalignment(it, ZERO), _width(it), it.facts, may_test) for it in self._rows]
        is_long = self._length % self._width == 0 and math.prod(map(static, self._loop.extents)) > self._place.threads
        if not is_long or any(it is None for it in tests):
            return ()
        condition = all_of(*(it for it in tests if it is not None))
        return (If(condition, self._laid_out(self._loop, self._width), self._laid_out(self._loop, 1)),)

    def _laid_out(self, loop: Parallel, widest: int) -> Block:
        layout = coalesced(tuple(map(static, loop.extents)), self._place.threads, widest)
        return cloned((replace(loop, layout=layout),), {})

    def _misalignment(self, row: Use, column: Expr) -> Residue:
        at = tuple(substitute(it, {self._column: cast(column, self._column.dtype)}) for it in row.plain_indices)
        return misalignment(row.buffer, at, _width(row), self._place.inside(self._loop)[0].facts)

    def _is_known_at_entry(self, factor: Expr) -> bool:
        inner = {var for stmt in statements(self._loop.body) for var in bound_by(stmt)}
        return not loads(factor) and variables(factor).isdisjoint(inner)


def _width(row: Use) -> int:
    return max(1, WIDEST_ACCESS // row.buffer.dtype.bytes)


def _with_named_offsets(loop: Parallel, place: Place) -> tuple[Block, Parallel]:
    """Loads the integers that all iterations share before the loop, where that is safe even if none wants them."""
    own = {var for stmt in statements((loop,)) for var in bound_by(stmt)}
    changed, names = written(loop), dict[Expr, Var]()

    def named(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.dtype not in EXACT or variables(expr) & own:
            return expr
        is_checked = expr.buffer.scope == "global" and place.options.bounds_checks and not is_memory(expr.buffer)
        is_fixed = expr.buffer.root not in changed and expr.buffer.root not in place.may_overlap
        is_safe = is_fixed and loads(expr) == [expr] and (is_checked or not expr.indices)
        return names.setdefault(expr, Var("offset", expr.dtype)) if is_safe else expr

    changed_loop = transform(loop, named)
    return tuple(Let(name, load) for load, name in names.items()), changed_loop
