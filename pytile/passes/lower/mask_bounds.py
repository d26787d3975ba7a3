"""Merges a mask's bounds on one side of a row, so that each element takes one comparison for each side.

    s[i, j] = x if n * 64 + j <= m * 64 + i and n * 64 + j < length else -inf

becomes `x if j < min(m * 64 + i - n * 64 + 1, length - n * 64) else -inf`. A thread takes that minimum
once for each row.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import BOOL, INT32, INT64
from pytile.ir.expressions import Binary, Const, Expr, Select, Unary, Var, all_of, cast
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Let, Parallel, Stmt
from pytile.ir.walk import loads, map_operands, substitute, transform, variables
from pytile.layout.fragment import size
from pytile.passes.freedom import cannot_fault
from pytile.passes.lower.masks import is_arithmetic_on_fragments
from pytile.passes.place import Place, Setting, rewrite, rewrite_inside, rewrite_kernel

_FEWEST_COLUMNS = 8  # that a thread holds of a row


def merge_mask_bounds(kernel: Kernel, setting: Setting) -> Kernel:
    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, Parallel):
            return None
        assert loop.layout
        digits = loop.layout.registers
        held = {var: size(it for it in digits if it.axis == axis) for axis, var in enumerate(loop.vars)}
        if max(held.values(), default=0) < _FEWEST_COLUMNS or not is_arithmetic_on_fragments(loop):
            return (loop,)
        merger = _Merger(max(held, key=held.__getitem__))
        return (replace(loop, body=rewrite(loop.body, place.inside(loop)[0], merger.change)),)

    return rewrite_kernel(kernel, setting, change) if setting.options.edge_masks else kernel


class _Merger:
    def __init__(self, column: Var) -> None:
        self._column = column
        self._moving = {column}  # the names whose values depend on it
        self._conditions: dict[Var, Expr] = {}  # those that the author has named

    def change(self, stmt: Stmt, place: Place) -> Block:
        if isinstance(stmt, Let):
            self._moving.update([stmt.var] if variables(stmt.value) & self._moving else [])
            if stmt.var.dtype == BOOL:
                self._conditions[stmt.var] = stmt.value
        stmt = rewrite_inside(stmt, place, self.change)
        return (map_operands(stmt, lambda operand: transform(operand, partial(self._select, place=place))),)

    def _select(self, select: Expr, place: Place) -> Expr:
        # A load from a tensor may need the condition as it is, to be proved in bounds.
        if not isinstance(select, Select) or any(it.buffer.scope == "global" for it in loads(select)):
            return select
        for outcome in (True, False):
            if (merged := self._merged(select.condition, outcome, place)) is not None:
                return replace(select, condition=merged if outcome else Unary("not", merged))
        return select

    def _merged(self, condition: Expr, outcome: bool, place: Place) -> Expr | None:
        """That the condition has this outcome, if that takes fewer comparisons."""
        ends: dict[int, list[Expr]] = {1: [], -1: []}  # above the column, and below it
        of_row, others = list[Expr](), list[Expr]()
        for part, wanted in self._parts(condition, outcome):
            if (gap := self._gap(part, wanted, place)) is not None:
                side = gap.terms[self._column]
                ends[side].append((Sum({self._column: 1}) - gap * side).build(INT64))
            else:
                is_fixed = variables(part).isdisjoint(self._moving) and not loads(part) and cannot_fault(part, place)
                (of_row if is_fixed else others).append(part if wanted else Unary("not", part))
        if of_row and any(ends.values()):  # a row that is masked whole ends at 0
            ends[1].append(Select(all_of(*of_row), Const(INT32.largest, INT64), Const(0, INT64)))
        if max(map(len, ends.values())) < 2:
            return None
        column = cast(self._column, INT64)
        below = [column < reduce(partial(Binary, "min"), ends[1])] if ends[1] else []
        above = [reduce(partial(Binary, "max"), ends[-1]) < column] if ends[-1] else []
        return all_of(*below, *above, *others)

    def _parts(self, condition: Expr, outcome: bool) -> Iterator[tuple[Expr, bool]]:
        """The conditions that must each have an outcome, for the whole to have this one."""
        match condition:
            case Var() if condition in self._conditions and not loads(self._conditions[condition]):
                yield from self._parts(self._conditions[condition], outcome)
            case Unary("not", inner):
                yield from self._parts(inner, not outcome)
            case Binary(op, left, right) if op in (("and", "&") if outcome else ("or", "|")) and left.dtype == BOOL:
                yield from (*self._parts(left, outcome), *self._parts(right, outcome))
            case _:
                yield condition, outcome

    def _gap(self, test: Expr, outcome: bool, place: Place) -> Sum | None:
        """A sum that is negative just if the test has this outcome, and in which the column has a factor of 1 or -1."""
        if not (isinstance(test, Binary) and test.op in ("<", "<=") and test.left.dtype == INT32):
            return None
        facts = place.facts
        test = substitute(test, {it: facts.definitions[it] for it in self._moving & facts.definitions.keys()})
        if loads(test) or not cannot_fault(test, place):
            return None
        gap = facts.linear(test.left) - facts.linear(test.right) - Sum({}, int(test.op == "<="))
        gap = gap if outcome else Sum({}, -1) - gap
        is_linear = all(term is self._column or variables(term).isdisjoint(self._moving) for term in gap.terms)
        return gap if is_linear and abs(gap.terms.get(self._column, 0)) == 1 else None
