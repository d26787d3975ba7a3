"""Integer bounds, divisibility and simplification.

Signed 32- and 64-bit arithmetic is taken not to overflow, as in C++. Other dtypes wrap, and are left as written.
"""

from __future__ import annotations

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from functools import cached_property, partial, reduce, wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pytile.ir.dtypes import BOOL, INT32, INT64, UINT64, DType
from pytile.ir.expressions import FALSE, TRUE, Binary, Cast, Const, Expr, Select, Unary, Var, cast
from pytile.ir.records import record
from pytile.ir.walk import loads, map_operands, subexpressions, substitute

EXACT = (INT32, INT64)
_LARGEST_DEFINITION = 128  # nodes; a chain of names that each use the last twice would double at every link
_LONGEST_COPIED = 64  # entries of a table of facts
_LONGEST_CHAIN, _RUN = 140, 32  # terms; a longer sum is built in runs, as the passes recurse once for each link

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift,
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne,
    "and": np.logical_and, "or": np.logical_or, "min": np.minimum, "max": np.maximum,
    "truncmod": np.fmod, "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
}  # fmt: skip

Key = TypeVar("Key")
Value = TypeVar("Value")
Method = TypeVar("Method", bound=Callable[..., "Facts"])


class Bounds(NamedTuple):
    low: int
    high: int  # inclusive


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """The value of index arithmetic over integers or NumPy tables. Anything else raises LookupError."""
    match expr:
        case Const(value) if not expr.dtype.is_float:
            return value
        case Var():
            return values[expr]
        case Binary(op, left, right) if left.dtype in (*EXACT, BOOL):
            a, b = evaluate(left, values), evaluate(right, values)
            if (op in ("//", "%", "truncdiv", "truncmod") and np.any(b == 0)) or (op in ("<<", ">>") and np.any(b < 0)):
                raise LookupError(expr)
            return _OPERATORS[op](a, b)
        case Unary("not", value):
            return np.logical_not(evaluate(value, values))
        case Unary(op, value) if expr.dtype in EXACT:
            return -evaluate(value, values) - (op == "~")
        case Cast(value) if expr.dtype in EXACT:
            return evaluate(value, values) + 0
        case Select(condition, then, otherwise):
            return np.where(*(evaluate(part, values) for part in (condition, then, otherwise)))
    raise LookupError(expr)


@record()
class Sum:
    """A linear form: constant + the sum of coefficient * term."""

    terms: Mapping[Expr, int] = field(default_factory=dict)
    constant: int = 0

    def __add__(self, other: Sum) -> Sum:
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient
        return Sum({term: c for term, c in terms.items() if c}, self.constant + other.constant)

    def __mul__(self, factor: int) -> Sum:
        return Sum({term: c * factor for term, c in self.terms.items() if factor}, self.constant * factor)

    def __sub__(self, other: Sum) -> Sum:
        return self + other * -1

    def split(self, divisor: int) -> tuple[Sum, Sum]:
        """(quotient, rest), where self = quotient * divisor + rest."""
        whole = {term: c // divisor for term, c in self.terms.items() if c % divisor == 0}
        rest = {term: c for term, c in self.terms.items() if c % divisor}
        return Sum(whole, self.constant // divisor), Sum(rest, self.constant % divisor)

    def build(self, dtype: DType) -> Expr:
        def constant(value: int) -> Expr:
            return cast(Const(value, INT64), dtype) if dtype != INT64 else Const(value, INT64)

        if len(self.terms) > _LONGEST_CHAIN:
            return self._build_in_runs(dtype)
        if self.constant > 0 and self.terms and max(self.terms.values()) < 0:
            return reduce(
                partial(Binary, "-"),
                (Sum({term: -c}).build(dtype) for term, c in self.terms.items()),
                constant(self.constant),
            )
        result: Expr | None = None
        for term, coefficient in sorted(self.terms.items(), key=lambda item: item[1] < 0):
            scale = coefficient if result is None else abs(coefficient)
            part = cast(term, dtype) if scale == 1 else Binary("*", cast(term, dtype), constant(scale))
            result = part if result is None else Binary("+" if coefficient > 0 else "-", result, part)
        if result is None:
            return constant(self.constant)
        if self.constant:
            return Binary("+" if self.constant > 0 else "-", result, constant(abs(self.constant)))
        return result

    def _build_in_runs(self, dtype: DType) -> Expr:
        if len(items := list(self.terms.items())) <= _RUN:
            return self.build(dtype)
        half = len(items) // 2
        first, second = Sum(dict(items[:half])), Sum(dict(items[half:]), self.constant)
        return Binary("+", first._build_in_runs(dtype), second._build_in_runs(dtype))


def _with(table: Mapping[Key, Value], key: Key, value: Value) -> Mapping[Key, Value]:
    """A long table shares its older entries, in layers that double in size, or each new fact would copy them all."""
    layers: list[Any] = list(table.maps) if isinstance(table, ChainMap) else [table]
    newest = {key: value}
    while layers and len(layers[0]) <= max(_LONGEST_COPIED, len(newest)):
        newest = {**layers.pop(0), **newest}
    return ChainMap(newest, *layers) if layers else newest


def _remembered(method: Method) -> Method:
    """Pass after pass adds the same facts in the same order."""

    @wraps(method)
    def remembering(self: Facts, *arguments: Any) -> Facts:
        if (facts := self._derived.get(key := (method, *arguments))) is None:
            facts = method(self, *arguments)
            if facts is not self:
                self._derived[key] = facts
        return facts

    return remembering  # type: ignore[return-value]


@record()
class Facts:
    """What is known of the variables at one place in a kernel. Adding a fact gives a new Facts."""

    ranges: Mapping[Var, Bounds] = field(default_factory=dict)
    multiples: Mapping[Var, int] = field(default_factory=dict)
    definitions: Mapping[Var, Expr] = field(default_factory=dict)  # in terms of variables that have none
    ceilings: Mapping[frozenset[tuple[Expr, int]], int] = field(default_factory=dict)  # of linear forms

    @_remembered
    def ranging(self, var: Var, low: int, high: int) -> Facts:
        return replace(self, ranges=_with(self.ranges, var, Bounds(low, max(low, high))))

    @_remembered
    def counting(self, var: Var, extent: Expr) -> Facts:
        """Inside a loop."""
        facts = self.ranging(var, 0, self.bounds(extent).high - 1)
        return facts if isinstance(extent, Const) else facts.assuming(var < extent)

    @_remembered
    def binding(self, var: Var, value: Expr) -> Facts:
        if var.dtype.is_float:
            return self
        facts = self.ranging(var, *self.bounds(value))
        facts = replace(facts, multiples=_with(self.multiples, var, self.multiple(value)))
        if loads(value) or len(list(subexpressions(expanded := self.expand(value)))) > _LARGEST_DEFINITION:
            return facts
        return replace(facts, definitions=_with(self.definitions, var, expanded))

    @_remembered
    def assuming(self, condition: Expr) -> Facts:
        match condition:
            case Var() if condition in self.definitions:
                return self.assuming(self.definitions[condition])
            case Binary("and", left, right):
                return self.assuming(left).assuming(right)
            case Unary("not", Binary("or", left, right)):
                return self.assuming(Unary("not", left)).assuming(Unary("not", right))
            case Unary("not", Binary("<" | "<=" as op, left, right)) if left.dtype in EXACT:
                return self.assuming(Binary("<=" if op == "<" else "<", right, left))
            case Binary("==", Binary("%" | "truncmod", Var() as var, Const(int(step))), Const(0)) if step > 0:
                return replace(self, multiples=_with(self.multiples, var, math.lcm(step, self.multiples.get(var, 1))))
            case Binary("==", left, right) if left.dtype in EXACT:
                return self.assuming(left <= right).assuming(right <= left)
            case Binary("<" | "<=" as op, left, right) if left.dtype in EXACT and not loads(condition):
                return self._capping(self.linear(self.expand(left - right)), -(op == "<"))
        return self

    def _capping(self, form: Sum, ceiling: int) -> Facts:
        ceiling -= form.constant
        match list(form.terms.items()):
            case []:  # in a branch that is never taken, constants are still what they are
                return self
            case [(Var() as var, coefficient)]:
                low, high = self.bounds(var)
                if coefficient > 0:
                    return self.ranging(var, low, min(high, ceiling // coefficient))
                return self.ranging(var, max(low, -(ceiling // -coefficient)), high)
        key = frozenset(form.terms.items())
        return replace(self, ceilings=_with(self.ceilings, key, min(ceiling, self.ceilings.get(key, ceiling))))

    def expand(self, expr: Expr) -> Expr:
        """With names replaced by their definitions."""
        return substitute(expr, self.definitions)

    def constant(self, expr: Expr) -> int | None:
        result = self.simplify(self.expand(expr))
        return int(result.value) if isinstance(result, Const) else None

    def proves(self, condition: Expr) -> bool:
        return self.simplify(condition) == TRUE

    def bounds(self, expr: Expr) -> Bounds:
        if (known := self._known_bounds.get(expr)) is None:
            known = self._known_bounds[expr] = self._bounds(expr)
        return known

    def _bounds(self, expr: Expr) -> Bounds:
        whole = Bounds(int(expr.dtype.smallest), int(expr.dtype.largest))
        low, high = self._sum_bounds(self.linear(expr)) if expr.dtype in EXACT else self._term_bounds(expr)
        low, high = max(low, whole.low), min(high, whole.high)  # so that `n + 1` keeps the sign of an unbounded n
        return Bounds(low, high) if low <= high else whole

    def _sum_bounds(self, form: Sum) -> Bounds:
        low = high = 0
        for term, coefficient in form.terms.items():
            ends = [coefficient * end for end in self._term_bounds(term)]
            low, high = low + min(ends), high + max(ends)
        if self.ceilings:
            high = min(high, self.ceilings.get(frozenset(form.terms.items()), high))
            low = max(low, -self.ceilings.get(frozenset((form * -1).terms.items()), -low))
        return Bounds(low + form.constant, high + form.constant)

    def _term_bounds(self, term: Expr) -> Bounds:
        whole = Bounds(int(term.dtype.smallest), int(term.dtype.largest))
        found = whole
        match term:
            case Const(value):
                found = Bounds(int(value), int(value))
            case Var():
                found = self.ranges.get(term, whole)
            case Cast(value) if not value.dtype.is_float and term.dtype != BOOL:
                found = self.bounds(value)
            case Select(_, then, otherwise):
                ends = [*self.bounds(then), *self.bounds(otherwise)]
                found = Bounds(min(ends), max(ends))
            case Binary(op, left, right) if term.dtype != BOOL:
                found = _operator_bounds(op, self.bounds(left), self.bounds(right)) or whole
        return found if whole.low <= found.low and found.high <= whole.high else whole

    def multiple(self, expr: Expr) -> int:
        """A number that divides the value; 0 if the value is 0."""
        return self._sum_multiple(self.linear(expr)) if expr.dtype in EXACT else 1

    def _sum_multiple(self, form: Sum) -> int:
        return math.gcd(form.constant, *(c * self._term_multiple(term) for term, c in form.terms.items()))

    def _term_multiple(self, term: Expr) -> int:
        match term:
            case Var():
                return self.multiples.get(term, 1)
            case Binary("*", left, right):
                return self.multiple(left) * self.multiple(right)
            case Binary("min" | "max" | "%", left, right) | Select(_, left, right):
                return math.gcd(self.multiple(left), self.multiple(right))
            case Binary("//", left, Const(int(divisor))) if divisor and self.multiple(left) % divisor == 0:
                return self.multiple(left) // abs(divisor)
        return 1

    def linear(self, expr: Expr) -> Sum:
        """The linear form of an int32 or int64 expression, with simplified terms."""
        if (form := self._forms.get(expr)) is None:
            form = self._forms[expr] = self._linear(expr)
        return form

    @cached_property
    def _derived(self) -> dict[tuple[object, ...], Facts]:
        return {}

    @cached_property
    def _known_bounds(self) -> dict[Expr, Bounds]:
        return {}

    @cached_property
    def _forms(self) -> dict[Expr, Sum]:
        """Each level of an expression asks about the levels below it several times."""
        return {}

    def _linear(self, expr: Expr) -> Sum:
        match expr:
            case Const(value):
                return Sum({}, int(value))
            case Var() if (known := self.ranges.get(expr)) and known.low == known.high:
                return Sum({}, known.low)
            case Var():
                return Sum({expr: 1})
            case Binary("+", left, right):
                return self._rejoined(self.linear(left) + self.linear(right))
            case Binary("-", left, right):
                return self.linear(left) - self.linear(right)
            case Unary("-", value):
                return self.linear(value) * -1
            case Cast(value) if value.dtype == INT32:
                return self.linear(value)
            case Binary("*" | "//" | "%" | "min" | "max" | "truncdiv" | "truncmod" as op, left, right):
                return self._combine(op, self.linear(left), self.linear(right), expr.dtype)
            case Binary(">>", left, Const(int(bits))) if 0 <= bits < 31:
                return self._divide(self.linear(left), 1 << bits, expr.dtype)[0]
        term = self._fold(map_operands(expr, self.simplify))
        return self.linear(term) if isinstance(term, Const) else Sum({term: 1})

    def _rejoined(self, form: Sum) -> Sum:
        """x // n * n + x % n is x."""
        for term, coefficient in form.terms.items():
            if isinstance(term, Binary) and term.op == "%" and isinstance(term.right, Const):
                quotient, scale = replace(term, op="//"), coefficient * int(term.right.value)
                if scale and form.terms.get(quotient) == scale:
                    return form - Sum({term: coefficient, quotient: scale}) + self.linear(term.left) * coefficient
        return form

    def _combine(self, op: Any, left: Sum, right: Sum, dtype: DType) -> Sum:
        if op == "*" and not (left.terms and right.terms):
            return left * right.constant if left.terms else right * left.constant
        if op in ("truncdiv", "truncmod") and self._sum_bounds(left).low >= 0 and self._sum_bounds(right).low > 0:
            op = "//" if op == "truncdiv" else "%"
        if op in ("//", "%") and not right.terms and right.constant > 0:
            return self._divide(left, right.constant, dtype)[op == "%"]
        if op in ("min", "max"):
            low, high = self._sum_bounds(left - right)
            if high <= 0 or low >= 0:
                return left if (high <= 0) == (op == "min") else right
        term = self._fold(Binary(op, left.build(dtype), right.build(dtype)))
        return self.linear(term) if isinstance(term, Const) else Sum({term: 1})

    def _divide(self, form: Sum, divisor: int, dtype: DType) -> tuple[Sum, Sum]:
        """The quotient and remainder by a positive constant."""
        quotient, rest = form.split(divisor)
        low, high = self._sum_bounds(rest)
        if low // divisor == high // divisor:
            return quotient + Sum({}, low // divisor), rest - Sum({}, low // divisor * divisor)
        if self._sum_multiple(rest) % divisor == 0:
            return quotient + Sum({Binary("//", rest.build(dtype), Const(divisor, dtype)): 1}), Sum()
        # With a factor f of the divisor, a part within 0..f-1 beside multiples of f never changes the quotient.
        coarse, fine = self._coarse_and_fine(rest, divisor)
        if (factor := math.gcd(divisor, coarse.constant, *coarse.terms.values())) > 1:
            inner, remainder = self._divide(coarse.split(factor)[0], divisor // factor, dtype)
            return quotient + inner, remainder * factor + fine
        top, bottom = coarse.build(dtype), Const(divisor, dtype)
        remainder = Sum({Binary("%", top, bottom): 1}) + fine
        match top:
            case Binary("//", inner_top, Const(int(first))) if 0 < first * divisor <= INT32.largest:
                top, bottom = inner_top, Const(first * divisor, dtype)
        return quotient + Sum({Binary("//", top, bottom): 1}), remainder

    def _coarse_and_fine(self, form: Sum, divisor: int) -> tuple[Sum, Sum]:
        steps = {term: abs(c) * self._term_multiple(term) for term, c in form.terms.items()}
        for factor in sorted({math.gcd(step, divisor) for step in steps.values()}, reverse=True):
            fine = Sum({term: c for term, c in form.terms.items() if steps[term] % factor}, form.constant % factor)
            low, high = self._sum_bounds(fine)
            if low >= 0 and high < factor:
                return form - fine, fine
        return form, Sum()

    def simplify(self, expr: Expr) -> Expr:
        """An equal expression. Floats are never rearranged."""
        if expr.dtype in EXACT and isinstance(expr, Binary | Unary | Cast | Var | Select):
            return self.linear(expr).build(expr.dtype)
        match expr:
            case Binary("<" | "<=" | "==" | "!=" as op, left, right) if left.dtype in EXACT:
                return self._compare(op, left, right)
        return self._fold(map_operands(expr, self.simplify))

    def _compare(self, op: Any, left: Expr, right: Expr) -> Expr:
        for gap in (left - right, self.expand(left - right)):
            low, high = self._sum_bounds(self.linear(gap))
            holds = {"<": high < 0, "<=": high <= 0, "==": low == high == 0, "!=": low > 0 or high < 0}[op]
            fails = {"<": low >= 0, "<=": low > 0, "==": low > 0 or high < 0, "!=": low == high == 0}[op]
            if holds or fails:
                return TRUE if holds else FALSE
        return Binary(op, self.simplify(left), self.simplify(right))

    def _fold(self, expr: Expr) -> Expr:
        """One step, on an expression whose operands are already simple."""
        match expr:
            case Select(Const(chosen), then, otherwise):
                return then if chosen else otherwise
            case Binary("and" | "or" as op, Const(known), other) | Binary("and" | "or" as op, other, Const(known)):
                return other if bool(known) == (op == "and") else Const(bool(known), BOOL)
            case Unary("not", Const(known)):
                return Const(not known, BOOL)
            case Cast(value, dtype):
                return cast(value, dtype)
            case Binary(_, Const(), Const()) | Unary(_, Const()) if expr.dtype in EXACT:
                try:
                    return cast(Const(int(evaluate(expr, {})) % 2**64, UINT64), expr.dtype)  # a shift may wrap
                except LookupError:
                    pass
        return expr


def _operator_bounds(op: str, a: Bounds, b: Bounds) -> Bounds | None:
    if (
        op in ("+", "-", "*", "min", "max")
        or (op == "//" and b.low > 0)
        or (op in ("<<", ">>") and 0 <= b.low <= b.high < 64)
    ):
        function = {"min": min, "max": max}.get(op) or _OPERATORS[op]
        corners = [function(x, y) for x in a for y in b]
        return Bounds(min(corners), max(corners))
    if op == "//" and min(a.low, b.low) >= 0:
        return Bounds(0, a.high)
    if op == "%" and b.low >= 0:
        return Bounds(0, max(0, min(b.high - 1, a.high) if a.low >= 0 else b.high - 1))
    if op == "&" and max(a.low, b.low) >= 0:
        return Bounds(0, min(side.high for side in (a, b) if side.low >= 0))
    if op in ("|", "^") and min(a.low, b.low) >= 0:
        return Bounds(0, (1 << max(a.high, b.high).bit_length()) - 1)
    return None
