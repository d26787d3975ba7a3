"""Gathers what loops, names and conditions tell of integers, and answers questions from it."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import field, replace
from functools import cached_property, reduce, wraps
from typing import Any, TypeVar

from pytile.ir.arithmetic.bounds import expression_bounds
from pytile.ir.arithmetic.divisibility import sum_multiple
from pytile.ir.arithmetic.intervals import Bounds, Contents
from pytile.ir.arithmetic.proofs import MOST_CASES, cases_of, without_quotients
from pytile.ir.arithmetic.simplifying import linear_form, simplified
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import BOOL, EXACT
from pytile.ir.expressions import TRUE, Binary, Buffer, Cast, Const, Expr, Unary, Var
from pytile.ir.records import record
from pytile.ir.walk import loads, subexpressions, substitute, variables

LARGEST_DEFINITION = 128  # nodes; a chain of names that each use the last twice would double at every link
_LONGEST_COPIED = 64  # entries of a table of facts

Key = TypeVar("Key")
Value = TypeVar("Value")
Method = TypeVar("Method", bound=Callable[..., "Facts"])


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
    multiples: Mapping[Any, int] = field(default_factory=dict)  # of names, casts and quotients
    definitions: Mapping[Var, Expr] = field(default_factory=dict)  # in terms of variables that have none
    ceilings: Mapping[frozenset[tuple[Expr, int]], int] = field(default_factory=dict)  # of linear forms
    # Of conditions and quotients, in terms of the integers' names. Those have ranges, which their definitions lack.
    as_written: Mapping[Var, Expr] = field(default_factory=dict)
    contents: Mapping[Buffer, Contents] = field(default_factory=dict)  # of local buffers

    @_remembered
    def holding(self, contents: tuple[tuple[Buffer, Contents], ...]) -> Facts:
        return replace(self, contents=dict(contents)) if contents else self

    @_remembered
    def ranging(self, var: Var, low: int, high: int) -> Facts:
        return replace(self, ranges=_with(self.ranges, var, Bounds(low, max(low, high))))

    @_remembered
    def counting(self, var: Var, extent: Expr) -> Facts:
        """Inside a loop. A launch or a loop whose count does not fit its variable is refused."""
        facts = self.ranging(var, 0, min(self.bounds(extent).high, int(var.dtype.largest)) - 1)
        return facts if isinstance(extent, Const) else facts.assuming(var < extent)

    @_remembered
    def binding(self, var: Var, value: Expr) -> Facts:
        if var.dtype.is_float:
            return self
        facts = self.ranging(var, *self.bounds(value))
        facts = replace(facts, multiples=_with(self.multiples, var, self.multiple(value)))
        if var.dtype == BOOL:
            inlined = substitute(
                value, {it: self.as_written.get(it, it) for it in variables(value) if it.dtype == BOOL}
            )
            if len(subexpressions(inlined)) <= LARGEST_DEFINITION:
                facts = replace(facts, as_written=_with(self.as_written, var, inlined))
        elif isinstance(value, Binary) and value.op == "//" and not loads(value):
            facts = replace(facts, as_written=_with(self.as_written, var, value))
        if loads(value) or len(list(subexpressions(expanded := self.expand(value)))) > LARGEST_DEFINITION:
            return facts
        return replace(facts, definitions=_with(self.definitions, var, expanded))

    @_remembered
    def assuming(self, condition: Expr) -> Facts:
        match condition:
            case Var() if condition in self.as_written:
                return self.assuming(self.as_written[condition])
            case Unary("not", Var() as name) if name in self.as_written:
                return self.assuming(Unary("not", self.as_written[name]))
            case Binary("!=", Cast(inner), Const(0)) if inner.dtype == BOOL:
                return self.assuming(inner)
            case Binary("and", left, right):
                return self.assuming(left).assuming(right)
            case Binary("or", left, right):
                return self._either(self.assuming(left), self.assuming(right), variables(condition))
            case Unary("not", Unary("not", inner)):
                return self.assuming(inner)
            case Unary("not", Binary("!=", left, right)) if left.dtype in EXACT:
                return self.assuming(Binary("==", left, right))
            case Unary("not", Binary("or", left, right)):
                return self.assuming(Unary("not", left)).assuming(Unary("not", right))
            case Unary("not", Binary("<" | "<=" as op, left, right)) if left.dtype in EXACT:
                return self.assuming(Binary("<=" if op == "<" else "<", right, left))
            case Binary(
                "==", Binary("%" | "truncmod", Var() | Cast() | Binary("//") as term, Const(int(step))), Const(0)
            ) if step > 0 and not loads(term):
                return replace(self, multiples=_with(self.multiples, term, math.lcm(step, self.multiples.get(term, 1))))
            case Binary("==", left, right) if left.dtype in EXACT:
                return self.assuming(left <= right).assuming(right <= left)
            case Binary("<" | "<=" as op, left, right) if left.dtype in EXACT and not loads(condition):
                facts, by_name = self, self.linear(left - right)
                if len(by_name.terms) == 1 and by_name.terms.keys() <= self.definitions.keys():
                    facts = self._capping(by_name, -(op == "<"))  # the name's range serves every sum that it is in
                return facts._capping(self.linear(self.expand(left - right)), -(op == "<"))
        return self

    def _either(self, first: Facts, second: Facts, names: Collection[Var]) -> Facts:
        """What both know of these names' divisors."""
        multiples = self.multiples
        for var in names:
            if (common := math.gcd(*(it.multiples.get(var, 1) for it in (first, second)))) > multiples.get(var, 1):
                multiples = _with(multiples, var, common)
        return self if multiples is self.multiples else replace(self, multiples=multiples)

    def _capping(self, form: Sum, ceiling: int, cases: int = MOST_CASES) -> Facts:
        """Given that `form <= ceiling`. So `b < min(n // 16, m)` also gives `b < m`, and `16 * b <= n - 16`."""
        facts = self._with_ceiling(form, ceiling)
        if cases and (parts := cases_of(self, form, "max")):
            return reduce(lambda known, part: known._capping(part, ceiling, cases - 1), parts, facts)
        if relaxed := without_quotients(self, form * -1):
            return facts._with_ceiling(relaxed[0] * -1, ceiling * relaxed[1])
        return facts

    def _with_ceiling(self, form: Sum, ceiling: int) -> Facts:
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
        if expr.dtype in EXACT:
            form = self.linear(self.expand(expr))
            return None if form.terms else form.constant
        result = self.simplify(self.expand(expr))
        return int(result.value) if isinstance(result, Const) else None

    def simplify(self, expr: Expr) -> Expr:
        """An equal expression. Floats are never rearranged."""
        return simplified(self, expr)

    def proves(self, condition: Expr) -> bool:
        return self.simplify(condition) == TRUE

    def bounds(self, expr: Expr) -> Bounds:
        if (known := self._known_bounds.get(expr)) is None:
            known = self._known_bounds[expr] = expression_bounds(self, expr)
        return known

    def multiple(self, expr: Expr) -> int:
        """A number that divides the value; 0 if the value is 0."""
        return sum_multiple(self, self.linear(expr)) if expr.dtype in EXACT else 1

    def linear(self, expr: Expr) -> Sum:
        """The linear form of an int32 or int64 expression, with simplified terms."""
        if (form := self._forms.get(expr)) is None:
            form = self._forms[expr] = linear_form(self, expr)
        return form

    @cached_property
    def _derived(self) -> dict[tuple[object, ...], Facts]:
        return {}

    @cached_property
    def by_ranges(self) -> Facts:
        """For the terms of a ceiling, which may hold the very expression whose bounds are sought."""
        return replace(self, ceilings={})

    @cached_property
    def _known_bounds(self) -> dict[Expr, Bounds]:
        return {}

    @cached_property
    def _forms(self) -> dict[Expr, Sum]:
        """Each level of an expression asks about the levels below it several times."""
        return {}
