"""Ranges of integers, and what each operator makes of them."""

from __future__ import annotations

from typing import NamedTuple

from pytile.ir.arithmetic.evaluation import OPERATORS
from pytile.ir.dtypes import DType


class Bounds(NamedTuple):
    low: int
    high: int  # inclusive

    @classmethod
    def of(cls, dtype: DType) -> Bounds:
        return cls(int(dtype.smallest), int(dtype.largest))

    def fits(self, dtype: DType) -> bool:
        return dtype.smallest <= self.low and self.high <= dtype.largest

    def clipped(self, dtype: DType) -> Bounds:
        low, high = max(self.low, int(dtype.smallest)), min(self.high, int(dtype.largest))
        return Bounds(low, high) if low <= high else Bounds.of(dtype)


class Contents(NamedTuple):
    """What is true of every value that a buffer ever holds."""

    bounds: Bounds
    multiple: int


def operator_bounds(op: str, a: Bounds, b: Bounds) -> Bounds | None:
    if (
        op in ("+", "-", "*", "min", "max")
        or (op == "//" and b.low > 0)
        or (op in ("<<", ">>") and 0 <= b.low <= b.high < 64)
    ):
        function = {"min": min, "max": max}.get(op) or OPERATORS[op]
        corners = [function(x, y) for x in a for y in b]
        return Bounds(min(corners), max(corners))
    if op == "%" and b.low >= 0:
        return Bounds(0, max(0, min(b.high - 1, a.high) if a.low >= 0 else b.high - 1))
    if op in ("//", "truncdiv", ">>"):
        size = max(map(abs, a))
        return Bounds(min(a.low, 0), max(a.high, 0)) if b.low >= 0 or op == ">>" else Bounds(-size, size)
    if op in ("%", "truncmod"):
        size = max(1, *map(abs, b)) - 1
        return Bounds(0 if op == "truncmod" and a.low >= 0 else -size, size)
    if op == "&" and max(a.low, b.low) >= 0:
        return Bounds(0, min(side.high for side in (a, b) if side.low >= 0))
    if op in ("|", "^") and min(a.low, b.low) >= 0:
        return Bounds(0, (1 << max(a.high, b.high).bit_length()) - 1)
    return None
