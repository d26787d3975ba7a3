"""A number that divides an integer expression."""

import math

from pytile.ir.arithmetic.known import Known
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.expressions import Binary, Const, Expr, Load, Select, Var


def sum_multiple(facts: Known, form: Sum) -> int:
    return math.gcd(form.constant, *(c * term_multiple(facts, term) for term, c in form.terms.items()))


def term_multiple(facts: Known, term: Expr) -> int:
    match term:
        case Var():
            return facts.multiples.get(term, 1)
        case Binary("*", left, right):
            return facts.multiple(left) * facts.multiple(right)
        case Binary("min" | "max" | "%", left, right) | Select(_, left, right):
            return math.gcd(facts.multiple(left), facts.multiple(right))
        case Binary("//", left, Const(int(divisor))) if divisor and facts.multiple(left) % divisor == 0:
            return math.lcm(facts.multiple(left) // abs(divisor), facts.multiples.get(term, 1))
        case Load(buffer) if buffer in facts.contents:
            return facts.contents[buffer].multiple
    return facts.multiples.get(term, 1)
