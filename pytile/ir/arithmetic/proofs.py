"""Proves inequalities that bounds alone do not settle."""

import math

from pytile.ir.arithmetic.bounds import bounds_by_terms, sum_bounds, term_bounds
from pytile.ir.arithmetic.divisibility import sum_multiple
from pytile.ir.arithmetic.known import Known
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.expressions import Binary, Const

MOST_CASES = 2  # minima and maxima, one within another, that a proof takes apart
_WIDE_RANGE = 1 << 16  # a quotient with more values than this is better known by its dividend than by its bounds


def is_at_most(facts: Known, form: Sum, limit: int, cases: int = MOST_CASES) -> bool:
    """A proof by how the terms relate to each other and to the known ceilings, where their bounds give none."""
    if _follows_from_a_ceiling(facts, form, limit):
        return True

    def holds(part: Sum, most: int) -> bool:
        return sum_bounds(facts, part).high <= most or is_at_most(facts, part, most, cases - 1)

    if cases <= 0:
        return False
    if (relaxed := without_quotients(facts, form)) and holds(relaxed[0], (limit + 1) * relaxed[1] - 1):
        return True
    if any(holds(part, limit) for part in cases_of(facts, form, "min")):
        return True
    return bool(parts := cases_of(facts, form, "max")) and all(holds(part, limit) for part in parts)


def _follows_from_a_ceiling(facts: Known, form: Sum, limit: int) -> bool:
    """From one, or from two in a chain."""
    for key, ceiling in facts.ceilings.items():
        for scale in {form.terms.get(term, 0) // coefficient for term, coefficient in key}:
            if scale > 0:
                part, plain = Sum(dict(key)), facts.by_ranges
                rest, step = form - part * scale, sum_multiple(plain, part) or 1
                room = limit - ceiling // step * step * scale
                known = facts.ceilings.get(frozenset(rest.terms.items()), math.inf) + rest.constant
                if known <= room or bounds_by_terms(plain, rest).high <= room:
                    return True
    return False


def cases_of(facts: Known, form: Sum, kind: str) -> list[Sum]:
    """Two forms of which this one is the "min", or the "max", if a term makes it so."""
    for term, coefficient in form.terms.items():
        if isinstance(term, Binary) and term.op in ("min", "max") and (term.op == kind) == (coefficient > 0):
            rest = form - Sum({term: coefficient})
            return [rest + facts.linear(side) * coefficient for side in (term.left, term.right)]
    return []


def without_quotients(facts: Known, form: Sum) -> tuple[Sum, int] | None:
    """A form that `form * scale` never passes, and that scale, with dividends in place of their quotients."""
    result, scale = form, 1
    for term in form.terms:
        match term:
            case Binary("//", top, Const(int(divisor))) if divisor > 0 and term in result.terms:
                dividend, (low, high) = facts.linear(top), term_bounds(facts, term)
                if high - low > _WIDE_RANGE or not dividend.terms.keys().isdisjoint(form.terms):
                    coefficient = result.terms[term]
                    largest_remainder = divisor - math.gcd(divisor, sum_multiple(facts, dividend))
                    slack = Sum({}, max(0, -coefficient) * largest_remainder)
                    result = (result - Sum({term: coefficient})) * divisor + dividend * coefficient + slack
                    scale *= divisor
    if result is form:
        return None
    # Ceilings are looked up by their coefficients, which should have no common factor that the scale brought.
    common = math.gcd(scale, *result.terms.values())
    return Sum({term: c // common for term, c in result.terms.items()}, result.constant // common), scale // common
