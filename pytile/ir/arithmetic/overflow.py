"""Turns a linear form back into an expression, in an order that adds no overflow."""

from collections.abc import Collection

from pytile.ir.arithmetic.bounds import sum_bounds, term_bounds
from pytile.ir.arithmetic.intervals import Bounds
from pytile.ir.arithmetic.known import Known
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import EXACT
from pytile.ir.expressions import Binary, Cast, Const, Expr, Unary, cast
from pytile.ir.walk import operands

_MOST_COMPARED = 32  # steps of an expression that each step of its rewrite is compared with


def rebuilt(facts: Known, form: Sum, source: Expr) -> Expr | None:
    """The form in the dtype of `source`, if no step of it can overflow unless a step of `source` does."""
    dtype = source.dtype
    if not form.terms:
        return Const(form.constant, dtype) if dtype.smallest <= form.constant <= dtype.largest else None
    if not form.constant and list(form.terms.values()) == [1]:
        return cast(next(iter(form.terms)), dtype)
    if max(map(abs, (form.constant, *form.terms.values()))) > dtype.largest:
        return None
    size = sum(abs(c) * max(map(abs, term_bounds(facts, term))) for term, c in form.terms.items())
    if size + abs(form.constant) <= dtype.largest:
        return form.build(dtype)
    for built in (form.build(dtype, in_order) for in_order in (False, True)):
        if built == source or _follows(facts, _steps(built, form.terms), source):
            return built
    return None


def _follows(facts: Known, steps: list[Expr], source: Expr) -> bool:
    """Whether each of the steps fits, given that those of `source` do."""
    given = [(facts.linear(step), Bounds.of(step.dtype)) for step in _steps(source, ())]
    for step in steps:
        form = facts.linear(step)
        if any(form == known for known, _ in given):
            continue
        low, high = sum_bounds(facts, form)
        for known, limits in given[:_MOST_COMPARED]:
            if Bounds(low, high).fits(step.dtype):
                break
            gap = sum_bounds(facts, form - known)
            low, high = max(low, limits.low + gap.low), min(high, limits.high + gap.high)
        if not Bounds(low, high).fits(step.dtype):
            return False
    return True


def _steps(expr: Expr, terms: Collection[Expr]) -> list[Expr]:
    """The signed values that are computed whenever the expression is, outermost first, down to but without `terms`."""
    steps: list[Expr] = []
    for step in (pending := [expr]):
        if step.dtype in EXACT and not isinstance(step, Const) and step not in terms:
            steps.append(step)
            pending += operands(step) if isinstance(step, Binary | Unary | Cast) else ()
    return steps
