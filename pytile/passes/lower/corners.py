"""Tests at the corners of a parallel loop's tile that a condition has one outcome for all its elements."""

from collections.abc import Collection

from pytile.analysis.uniformity import is_scalar
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import EXACT, INT32, INT64
from pytile.ir.effects import written
from pytile.ir.expressions import (
    FALSE,
    TRUE,
    Binary,
    Buffer,
    Const,
    Expr,
    Load,
    Unary,
    Var,
    all_of,
    is_memory,
    static,
)
from pytile.ir.statements import Parallel
from pytile.ir.walk import bound_by, statements, subexpressions, substitute, variables
from pytile.passes.place import Place

_RISES, _FALLS = 1, -1
_MOST_WAVERING = 256  # values of a term that does both; with more, few tiles might pass the test


class Tile:
    """The iterations of one parallel loop. `stored` is all that the kernel writes."""

    def __init__(self, loop: Parallel, place: Place, stored: Collection[Buffer]) -> None:
        self.loop, self.place, self._stored = loop, place, stored
        self._changed = written(loop)
        self._names = {var for stmt in statements(loop.body) for var in bound_by(stmt)}

    def narrowed(self, test: Expr, condition: Expr, outcome: bool) -> Expr | None:
        """`test`, and that every iteration gives the condition this outcome.

        None if the condition does not depend on the position, no test is known, or no tile can pass it.
        """
        if not self._moves(condition) or (own := self._everywhere(condition, outcome)) is None:
            return None
        for part in conjuncts(own):
            if (known := self.place.facts.assuming(test).simplify(part)) == FALSE:
                return None
            test = test if known == TRUE else all_of(test, part)
        return test

    def can_test(self, condition: Expr) -> bool:
        """Before the loop."""
        return all(map(self._may_run_before, subexpressions(condition)))

    def is_fixed(self, load: Load) -> bool:
        """Whether it gives the same value in every iteration."""
        is_inner = self._moves(load) or not self._names.isdisjoint(variables(load))
        return not is_inner and load.buffer.root not in self._changed

    def _moves(self, expr: Expr) -> bool:
        return not variables(expr).isdisjoint(self.loop.vars)

    def _everywhere(self, condition: Expr, outcome: bool) -> Expr | None:
        match condition:
            case Unary("not", inner):
                return self._everywhere(inner, not outcome)
            case Binary("and" | "or" as joint, left, right):
                a, b = self._everywhere(left, outcome), self._everywhere(right, outcome)
                if (joint == "and") != outcome:
                    return _either(a, b)
                return None if a is None or b is None else all_of(a, b)
        if not self.can_test(condition):
            return None
        match condition:
            case _ if not self._moves(condition):
                return condition if outcome else Unary("not", condition)
            case Binary("<" | "<=" as op, left, right) if left.dtype in EXACT:
                return self._negative(left - right - (op == "<=") if outcome else right - left - (op == "<"))
            case Binary("==" | "!=" as equality, left, right) if left.dtype in EXACT and (equality == "!=") == outcome:
                return _either(self._negative(left - right), self._negative(right - left))
        return None

    def _may_run_before(self, step: Expr) -> bool:
        """Whether it has the same value before the loop, and cannot fault there, outside any guard that it had."""
        match step:
            case Var():
                return step not in self._names
            case Load(buffer, at) if buffer.scope == "global":
                is_guarded = self.place.options.bounds_checks and not is_memory(buffer)
                return is_guarded and self.is_fixed(step) and buffer.root not in self._stored
            case Load(buffer, at):
                in_register = buffer.scope == "local" or is_scalar(buffer)
                return in_register and self.is_fixed(step) and all(isinstance(index, Const) for index in at)
            case Binary("//" | "%" | "truncdiv" | "truncmod", _, divisor) if not divisor.dtype.is_float:
                return self.place.facts.bounds(divisor).low > 0
        return True

    def _negative(self, gap: Expr) -> Expr | None:
        """A test that the gap is negative in every iteration. Each term is taken at the corner where it is largest."""
        facts = self.place.facts
        form = facts.linear(facts.expand(gap))
        corners = {term: self._at_corner(term, factor) for term, factor in form.terms.items()}
        moving = [corner for term, corner in corners.items() if self._moves(term)]
        if moving and all(corner is None for corner in moving):
            return None
        largest = Sum({}, form.constant)
        for term, factor in form.terms.items():
            # A term that rises and falls, such as a small remainder, is taken at its bound.
            low, high = facts.bounds(term)
            if (corner := corners[term]) is None and high - low >= _MOST_WAVERING:
                return None
            largest += Sum({}, max(low * factor, high * factor)) if corner is None else facts.linear(corner) * factor
        # The gap may overflow where neither side of the comparison does.
        size = max(map(abs, facts.bounds(largest.build(INT64))))
        if gap.dtype != INT32 and size >= INT64.largest // 2:
            return None
        return largest.build(gap.dtype if size < INT32.largest // 2 else INT64) < 0

    def _at_corner(self, term: Expr, factor: int) -> Expr | None:
        """The term where `factor * term` is largest, if it only rises or only falls along each axis."""
        corner: dict[Var, Expr] = {}
        for var, extent in zip(self.loop.vars, self.loop.extents, strict=True):
            if len(trends := self._trends(term, var, factor)) > 1:
                return None
            corner[var] = Const(static(extent) - 1 if _RISES in trends else 0, var.dtype)
        return substitute(term, corner)

    def _trends(self, term: Expr, var: Var, factor: int) -> set[int]:
        """The ways in which `factor * term` may move as `var` rises."""
        facts = self.place.facts
        match term:
            case _ if var not in variables(term):
                return set()
            case Var():
                return {_RISES if factor > 0 else _FALLS}
            case Binary("//" | "truncdiv", top, bottom) if term.dtype in EXACT and not self._moves(bottom):
                parts = [top]  # the divisor is positive, or `_may_run_before` would have refused it
            case Binary("min" | "max", left, right) if term.dtype in EXACT:
                parts = [left, right]
            case _:
                return {_RISES, _FALLS}
        terms = (item for part in parts for item in facts.linear(part).terms.items())
        return {trend for inner, scale in terms for trend in self._trends(inner, var, factor * scale)}


def _either(a: Expr | None, b: Expr | None) -> Expr | None:
    if a is None or b is None:
        return b if a is None else a
    return Binary("or", a, b)


def conjuncts(test: Expr) -> list[Expr]:
    if isinstance(test, Binary) and test.op == "and":
        return [*conjuncts(test.left), *conjuncts(test.right)]
    return [test]
