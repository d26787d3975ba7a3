"""Linear forms, and the expressions that compute them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from functools import partial, reduce

from pytile.ir.dtypes import INT64, DType
from pytile.ir.expressions import Binary, Const, Expr, cast
from pytile.ir.records import record

_LONGEST_CHAIN, _RUN = 140, 32  # terms; a longer sum is built in runs, as the passes recurse once for each link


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

    def build(self, dtype: DType, in_order: bool = False) -> Expr:
        """Unless `in_order`, what is subtracted comes last. Its partial sums may overflow.

        It is an int64 if `dtype` cannot hold its constant or a coefficient.
        """
        if dtype != INT64 and max(map(abs, (self.constant, *self.terms.values()))) > dtype.largest:
            return self.build(INT64, in_order)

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
        for term, coefficient in sorted(self.terms.items(), key=lambda item: item[1] < 0 and not in_order):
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
