"""Conditions on a launch's sizes and scalars under which int32 steps cannot overflow."""

from dataclasses import replace

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.arithmetic.intervals import Bounds
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import EXACT, INT32, INT64
from pytile.ir.expressions import Binary, BinaryOp, Cast, Const, Expr, Select, Var
from pytile.ir.walk import subexpressions, variables

_SMALL = 1 << 10  # a constant bound up to this is as good as a formula
_MODEST_SIZE = 8  # a limit that sizes of this break would send nearly every call to the 64-bit variant
_LARGEST_FORMULA = 256  # nodes; each call with new sizes evaluates it


class SizeLimits:
    """Interval arithmetic, whose ends are formulas that the launcher evaluates exactly."""

    def __init__(self, at_launch: Facts, own: set[Var]) -> None:
        self._at_launch, self._own = at_launch, own  # the kernel binds `own`, and the launch gives all other variables
        self._sources: dict[Var, tuple[Expr, Facts, bool]] = {}
        self._of_names: dict[tuple[Var, int], Sum] = {}
        self._formulas: list[Sum] = []  # none may pass the largest int32

    @property
    def conditions(self) -> tuple[Expr, ...]:
        return tuple(replace(it, constant=0).build(INT64) <= int(INT32.largest) - it.constant for it in self._formulas)

    def bind(self, var: Var, value: Expr, facts: Facts, is_count: bool = False) -> None:
        """The variable is the value or, if that is a count, runs from 0 up to it."""
        self._sources[var] = value, facts, is_count
        for sign in (1, -1):
            self._of_names.pop((var, sign), None)

    def make_fit(self, step: Expr, facts: Facts) -> bool:
        """Adds what the step needs to fit in int32, unless that would exclude ordinary calls."""
        low, high = facts.bounds(step)
        needed = [self._ceiling(step, 1, facts)] if high > INT32.largest else []
        needed += [self._ceiling(step, -1, facts) - Sum({}, 1)] if low < INT32.smallest else []
        if not all(map(_holds_for_modest_sizes, needed)):
            return False
        for formula in needed:
            if not any(self._is_at_most(formula, it) for it in (Sum({}, int(INT32.largest)), *self._formulas)):
                self._formulas = [*(it for it in self._formulas if not self._is_at_most(it, formula)), formula]
        return True

    def _is_at_most(self, first: Sum, second: Sum) -> bool:
        return self._at_launch.bounds((first - second).build(INT64)).high <= 0

    def _ceiling(self, expr: Expr, sign: int, facts: Facts) -> Sum:
        """A formula that `sign * expr` never passes."""
        form = facts.linear(expr) * sign
        parts = (self._of_term(term, 1 if c > 0 else -1, facts) * abs(c) for term, c in form.terms.items())
        return sum(parts, Sum({}, form.constant))

    def _magnitude(self, expr: Expr, facts: Facts) -> Sum:
        upwards = self._ceiling(expr, 1, facts)
        return upwards if facts.bounds(expr).low >= 0 else self._apply("max", upwards, self._ceiling(expr, -1, facts))

    def _of_term(self, term: Expr, sign: int, facts: Facts) -> Sum:
        fixed = max(sign * end for end in facts.bounds(term))
        formula = self._formula(term, sign, facts) if fixed > _SMALL else None
        if formula is None or sum(len(subexpressions(it)) for it in formula.terms) > _LARGEST_FORMULA:
            return Sum({}, fixed)
        return formula if formula.terms else Sum({}, min(formula.constant, fixed))

    def _formula(self, term: Expr, sign: int, facts: Facts) -> Sum | None:
        match term:
            case Var() if term not in self._own:
                return Sum({term: sign})
            case Var() if term in self._sources:
                if (term, sign) not in self._of_names:
                    value, there, is_count = self._sources[term]
                    self._of_names[term, sign] = self._ceiling(value, sign, there) - Sum({}, is_count)
                return self._of_names[term, sign]
            case Cast(value) if value.dtype in EXACT:
                return self._magnitude(value, facts)
            case Select(_, then, otherwise):
                return self._apply("max", self._ceiling(then, sign, facts), self._ceiling(otherwise, sign, facts))
            case Binary("min" | "max" as op, left, right):
                sides = self._ceiling(left, sign, facts), self._ceiling(right, sign, facts)
                return self._apply("max" if (op == "max") == (sign > 0) else "min", *sides)
            case Binary("*", left, right):
                return self._apply("*", self._magnitude(left, facts), self._magnitude(right, facts))
            case Binary("//", left, Const(int(divisor))) if divisor > 0:
                top = self._ceiling(left, sign, facts) + Sum({}, (divisor - 1) * (sign < 0))
                return self._apply("//", top, Sum({}, divisor))
            case Binary("//" | "truncdiv", left, right):
                least = self._apply("max", self._floor(right, facts), Sum({}, 1))
                return self._apply("//", self._magnitude(left, facts), least) + Sum({}, 1)
            case Binary(">>", left):
                return self._magnitude(left, facts)
            case Binary("<<", left, right):
                bits = self._apply("max", self._apply("min", self._ceiling(right, 1, facts), Sum({}, 31)), Sum())
                return self._apply("<<", self._magnitude(left, facts), bits)
            case Binary("%" | "truncmod", _, right):
                return self._magnitude(right, facts)
        return None

    def _floor(self, expr: Expr, facts: Facts) -> Sum:
        """Of a divisor. Its constant bound is mostly 0, which would say nothing of the quotient."""
        whole = facts.expand(expr)
        if self._own.isdisjoint(variables(whole)) and all(map(_is_always_defined, subexpressions(whole))):
            return self._at_launch.linear(whole)
        return self._ceiling(expr, -1, facts) * -1

    def _apply(self, op: BinaryOp, left: Sum, right: Sum) -> Sum:
        return self._at_launch.linear(Binary(op, left.build(INT64), right.build(INT64)))


def _holds_for_modest_sizes(formula: Sum) -> bool:
    built = formula.build(INT64)
    modest = Facts(ranges=dict.fromkeys(variables(built), Bounds(_MODEST_SIZE, _MODEST_SIZE)))
    value = modest.constant(built)
    return value is not None and value <= INT32.largest // 2  # with room to grow


def _is_always_defined(step: Expr) -> bool:
    match step:
        case Var() | Const() | Binary("+" | "-" | "*" | "min" | "max") | Binary("//" | "truncdiv", _, Const()):
            return step.dtype in EXACT
    return False
