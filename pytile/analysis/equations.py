"""Proves by algebra what two accesses to one element must have in common.

Each term of an index gets an unknown: its difference between the two accesses. Equal indices make linear equations of
those, and bounds and divisibility then narrow each one, often to zero.
"""

import math
from collections.abc import Sequence

from pytile.analysis.references import Reference, References
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import EXACT, INT64
from pytile.ir.expressions import Binary, Const, Expr, Var, cast
from pytile.ir.walk import operands

_MOST_ROUNDS = 64  # stopping early only proves less


class Equations:
    def __init__(self, references: References, found: Sequence[Reference]) -> None:
        self._references, self._found, self._facts = references, found, references.facts
        self._radius: dict[Expr, int] = {}  # each term's difference lies within this, either way
        self._equations: list[dict[Expr, int]] = []  # coefficients of differences that sum to zero
        self._stated: set[Expr] = set()
        for indices in zip(*(it.indices or () for it in found), strict=True):
            self._equate([self._linear(index) for index in indices])
        for guard in set.intersection(*(_equalities(it.guards) for it in found)):
            self._equate([self._linear(guard)] * len(found))
        for _ in range(_MOST_ROUNDS):
            before = dict(self._radius), len(self._equations)
            self._narrow()
            if before == (self._radius, len(self._equations)):
                break

    def is_same(self, expr: Expr) -> bool:
        """Whether it provably has one value in any two accesses that reach the same element."""
        if not self._references.varies(expr) or expr in self._stated:
            return True
        if expr.dtype in EXACT:
            return all(map(self._is_same_term, self._linear(expr).terms))
        return self._is_same_term(expr)

    def _is_same_term(self, term: Expr) -> bool:
        if not self._references.varies(term) or not self._radius_of(term):
            return True
        if isinstance(term, Var):
            unknown = self._references.unknowns.get(term)
            return unknown is not None and all(map(self.is_same, unknown.causes))
        return all(map(self.is_same, operands(term)))

    def _linear(self, expr: Expr) -> Sum:
        return self._facts.linear(expr if expr.dtype in EXACT else cast(expr, INT64))

    def _radius_of(self, term: Expr) -> int:
        if term not in self._radius:
            ends = [end for it in self._found for end in it.facts.bounds(term)] if term.dtype.is_integer else [0, 1]
            self._radius[term] = max(ends) - min(ends)
            if isinstance(term, Binary) and term.op in ("//", "%") and isinstance(term.right, Const):
                quotient, rest = (self._linear(Binary(op, term.left, term.right)) for op in ("//", "%"))
                self._add(self._linear(term.left) - quotient * int(term.right.value) - rest)
        return self._radius[term]

    def _add(self, form: Sum, *others: tuple[Expr, int]) -> None:
        equation = {term: factor for term, factor in form.terms.items() if self._references.varies(term)}
        for term in equation:
            self._radius_of(term)
        self._equations.append(equation | dict(others))

    def _equate(self, forms: list[Sum]) -> None:
        """One index, as each reference spells it. What they do not all share becomes one more unknown."""
        common = Sum({term: c for term, c in forms[0].terms.items() if all(it.terms.get(term) == c for it in forms)})
        if self._equate_by_stride(common, forms):
            return
        rests = [form - common for form in forms]
        step = math.gcd(*(n for it in rests for n in (it.constant - rests[0].constant, *it.terms.values())))
        if not step:
            return self._add(common)
        ends = [end for it, rest in zip(self._found, rests, strict=True) for end in _bounds(rest, it)]
        self._radius[slack := Var("slack")] = (max(ends) - min(ends)) // step
        self._add(common, (slack, step))

    def _equate_by_stride(self, common: Sum, forms: list[Sum]) -> bool:
        """`row * stride + column` gives both its parts, if the column provably lies within a run-time stride."""
        varies = self._references.varies
        fixed = Sum({term: c for term, c in common.terms.items() if not varies(term)})
        for term, factor in common.terms.items():
            if not (isinstance(term, Binary) and term.op == "*" and varies(term.left) != varies(term.right)):
                continue
            row, stride = (term.left, term.right) if varies(term.left) else (term.right, term.left)
            columns = [form - fixed - Sum({term: factor}) for form in forms]
            room = self._linear(stride) * factor
            pairs = zip(columns, self._found, strict=True)
            if all(self._is_below(column, room, it) for column, it in pairs):
                self._state(row)
                self._equate(columns)
                return True
        # As in `x[j]` beside `x[n + j]`, the references may differ only by whole strides.
        moving = common - fixed
        strides = {term for form in forms for term in (form - common).terms}
        if len(strides) != 1 or len({form.constant for form in forms}) > 1 or varies(stride := strides.pop()):
            return False
        if is_within := all(self._is_below(moving, Sum({stride: 1}), it) for it in self._found):
            self._add(moving)
        return is_within

    def _is_below(self, form: Sum, end: Sum, reference: Reference) -> bool:
        return _bounds(form, reference)[0] >= 0 and _bounds(form - end, reference)[1] < 0

    def _state(self, expr: Expr) -> None:
        if expr not in self._stated:
            self._stated.add(expr)
            self._equate([self._linear(expr)] * len(self._found))

    def _narrow(self) -> None:
        radius = self._radius
        for equation in self._equations:
            for term, factor in equation.items():
                others = [(abs(c), radius[it]) for it, c in equation.items() if it is not term and radius[it]]
                step = math.gcd(*(c for c, _ in others))
                step = step // math.gcd(step, factor) or 1
                radius[term] = min(radius[term], sum(c * r for c, r in others) // abs(factor)) // step * step
        for term in list(radius):
            if radius[term] and self._references.varies(term) and self._is_same_term(term):
                radius[term] = 0
            if not radius[term]:
                self._invert(term)

    def _invert(self, term: Expr) -> None:
        """What follows for the operands of a term that is the same."""
        match term:
            case Binary("^", left, right):
                for known, other in (left, right), (right, left):
                    if self.is_same(known):
                        self._state(other)
            case Binary("//", left, right) if self.is_same(right) and self.is_same(Binary("%", left, right)):
                self._state(left)
            case Binary("%", left, right) if not self._references.varies(right):
                moving = Sum({it: c for it, c in self._linear(left).terms.items() if self._references.varies(it)})
                if all(self._is_below(moving, self._linear(right), it) for it in self._found):
                    self._state(left)


def _bounds(form: Sum, reference: Reference) -> tuple[int, int]:
    return reference.facts.bounds(form.build(INT64))


def _equalities(guards: Sequence[Expr]) -> set[Expr]:
    """What the guards hold at zero."""
    found: set[Expr] = set()
    for guard in guards:
        match guard:
            case Binary("and", left, right):
                found |= _equalities((left, right))
            case Binary("==", left, right) if left.dtype in EXACT:
                found.add(left - right)
    return found
