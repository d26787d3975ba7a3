"""The least and the greatest value of an integer expression."""

from collections.abc import Iterator

from pytile.ir.arithmetic.intervals import Bounds, operator_bounds
from pytile.ir.arithmetic.known import Known
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import BOOL, EXACT, INT32, INT64
from pytile.ir.expressions import Binary, Cast, Const, Expr, Load, Select, Unary, Var
from pytile.ir.walk import subexpressions


def expression_bounds(facts: Known, expr: Expr) -> Bounds:
    return sum_bounds(facts, facts.linear(expr)).clipped(INT64) if expr.dtype in EXACT else term_bounds(facts, expr)


def sum_bounds(facts: Known, form: Sum) -> Bounds:
    low, high = found = bounds_by_terms(facts, form)
    if not facts.ceilings:
        return found
    opposite = form * -1
    if (ceiling := facts.ceilings.get(frozenset(form.terms.items()))) is not None:
        high = min(high, ceiling + form.constant)
    if (ceiling := facts.ceilings.get(frozenset(opposite.terms.items()))) is not None:
        low = max(low, form.constant - ceiling)
    # The search costs more, so it is kept for values that would otherwise need 64 bits.
    if high > INT32.largest:
        high = min([high, *_ceilings_by_parts(facts, form)])
    if low < INT32.smallest:
        low = -min([-low, *_ceilings_by_parts(facts, opposite)])
    return Bounds(low, high)


def bounds_by_terms(facts: Known, form: Sum) -> Bounds:
    low = high = form.constant
    for term, coefficient in form.terms.items():
        ends = [coefficient * end for end in term_bounds(facts, term)]
        low, high = low + min(ends), high + max(ends)
    return Bounds(low, high)


def _ceilings_by_parts(facts: Known, form: Sum) -> Iterator[int]:
    """From `i < stop - start`, for one, follows a ceiling of `start + i`."""
    for part, ceiling in facts.ceilings.items():
        for scale in {form.terms.get(term, 0) // coefficient for term, coefficient in part}:
            if scale > 0:
                yield ceiling * scale + bounds_by_terms(facts.by_ranges, form - Sum(dict(part)) * scale).high


def term_bounds(facts: Known, term: Expr) -> Bounds:
    found, is_exact = None, term.dtype in EXACT
    match term:
        case Const(value):
            found = Bounds(int(value), int(value))
        case Var():
            found = facts.ranges.get(term)
        case Load(buffer) if buffer in facts.contents:
            found = facts.contents[buffer].bounds
        case Cast(value) if not value.dtype.is_float and term.dtype != BOOL:
            found, is_exact = facts.bounds(value), False
        case Select(condition, then, otherwise):
            ends = [*_arm_bounds(facts, then, condition), *_arm_bounds(facts, otherwise, Unary("not", condition))]
            found = Bounds(min(ends), max(ends))
        case Unary("~", value) if is_exact:
            found = Bounds(~facts.bounds(value).high, ~facts.bounds(value).low)
        case Binary(op, left, right) if term.dtype != BOOL:
            a, b = facts.bounds(left), facts.bounds(right)
            found, is_exact = operator_bounds(op, a, b), is_exact and op != "<<"
            if not found and is_exact and not (a.fits(INT32) and b.fits(INT32)):
                found = Bounds.of(INT64)
    if found and found.fits(term.dtype):
        return found
    return found.clipped(INT64) if found and is_exact else Bounds.of(term.dtype)


def _arm_bounds(facts: Known, arm: Expr, taken: Expr) -> Bounds:
    """As in `i - 32 if i >= 32 else i + 32`. With other selects in it, this would take exponential time."""
    is_plain = not isinstance(arm, Const) and not any(
        isinstance(part, Select | Load) for it in (arm, facts.expand(taken)) for part in subexpressions(it)
    )
    return (facts.assuming(taken) if is_plain else facts).bounds(arm)
