"""How wide an access to an element may be, and what a test at run time would have to find to allow more."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial, reduce

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import EXACT, INT32, INT64
from pytile.ir.expressions import Binary, Buffer, Cast, Const, Expr, Load, Var, all_of, as_index, binary, cast
from pytile.passes.place import Place

WIDEST_ACCESS = 16  # bytes

# An integer modulo a power of two, as the coefficient of each product of factors. Zero has no entries.
Residue = Mapping[tuple[Expr, ...], int]


def alignment(buffer: Buffer, indices: tuple[Expr, ...], swizzled: bool, place: Place) -> int:
    """A number of bytes that divides the element's address, or the size of a vector that takes several accesses."""
    size, facts = buffer.dtype.bytes, place.facts
    if size >= WIDEST_ACCESS or (buffer.scope == "global" and not place.options.aligned):
        return size
    # A swizzle moves whole chunks of the widest size.
    rest = misalignment(buffer, indices, WIDEST_ACCESS // size, facts, first_axis=-1 if swizzled else 0)
    return math.gcd(WIDEST_ACCESS, *(size * c * _multiple(factors, facts) for factors, c in rest.items()))


def misalignment(buffer: Buffer, indices: tuple[Expr, ...], width: int, facts: Facts, first_axis: int = 0) -> Residue:
    """How many elements this one lies past a multiple of `width`, from the buffer's start."""
    total = Counter[tuple[Expr, ...]]()
    for index, pitch in list(zip(indices, buffer.pitches, strict=True))[first_axis:]:
        if facts.multiple(index) * facts.multiple(pitch) % width:
            total.update(_product(index, pitch, width, facts))
    return _reduced(total, width, facts)


def divides(width: int, expr: Expr, facts: Facts) -> bool:
    """For a power of two, which allows more proofs than `Facts.multiple` makes."""
    return not _residue(expr, width, facts)


def aligning_test(rest: Residue, width: int, facts: Facts, may_test: Callable[[Expr], bool]) -> Expr | None:
    """A condition on single factors under which the misalignment is zero, if there is one."""
    tests = []
    for factors, coefficient in rest.items():
        if (at := next((at for at, it in enumerate(factors) if _is_opaque(it) and may_test(it)), None)) is None:
            return None
        others = coefficient * _multiple((*factors[:at], *factors[at + 1 :]), facts)
        tests.append(binary("==", factors[at] % (width // math.gcd(width, others)), 0))
    return all_of(*tests)


def distance_to_aligned(rest: Residue, width: int) -> Expr:
    """From 0 to `width` - 1 elements. No step of it can overflow."""
    total: Expr = as_index(-rest.get((), 0) % width)
    for factors, coefficient in rest.items():
        if factors:
            small = (cast(factor % width, INT32) for factor in factors)
            total += reduce(partial(Binary, "*"), small) * (width - coefficient)
    return total % width


def _is_opaque(factor: Expr) -> bool:
    """Facts can hold a divisor of these. That of any other term comes from its operands."""
    return isinstance(factor, Var | Load | Cast) or (isinstance(factor, Binary) and factor.op == "//")


def _residue(expr: Expr, width: int, facts: Facts) -> Residue:
    form = facts.linear(expr if expr.dtype in EXACT else cast(expr, INT64))
    total = Counter[tuple[Expr, ...]]({(): form.constant})
    for term, scale in form.terms.items():
        if scale * facts.multiple(term) % width:
            total.update({factors: c * scale for factors, c in _of_term(term, width, facts).items()})
    return _reduced(total, width, facts)


def _of_term(term: Expr, width: int, facts: Facts) -> Residue:
    match term:
        case Var() if term in facts.definitions:
            inner = _residue(facts.definitions[term], width, facts)
            # An assumption about the name may say more than its definition does.
            known = math.gcd(width, *(c * _multiple(factors, facts) for factors, c in inner.items()))
            return inner if known >= math.gcd(width, facts.multiple(term)) else {(term,): 1}
        case Binary("*", left, right):
            return _product(left, right, width, facts)
        case Binary("%" | "truncmod", left, Const(int(divisor))) if divisor and divisor % width == 0:
            return _residue(left, width, facts)
        case Binary("<<", left, Const(int(bits))) if 0 <= bits < 31:
            return _product(left, as_index(1 << bits), width, facts)
        case Binary("&", _, Const(int(mask))) if mask % width == 0:
            return {}
    return {(term,): 1}


def _product(left: Expr, right: Expr, width: int, facts: Facts) -> Residue:
    total = Counter[tuple[Expr, ...]]()
    second = _residue(right, width, facts)
    for first_factors, a in _residue(left, width, facts).items():
        for second_factors, b in second.items():
            total[*first_factors, *second_factors] += a * b
    return total


def _reduced(total: Residue, width: int, facts: Facts) -> Residue:
    return {factors: c % width for factors, c in total.items() if c * _multiple(factors, facts) % width}


def _multiple(factors: tuple[Expr, ...], facts: Facts) -> int:
    return math.prod(map(facts.multiple, factors))
