"""Values as their bits, so that narrow ones can be packed into wider ones and taken out again."""

from __future__ import annotations

from functools import reduce

from pytile.ir.dtypes import ALL_DTYPES, UINT32, UINT64, DType
from pytile.ir.expressions import Expr
from pytile.language.core.promotion import convert, operate, reinterpreted


def bits_of(value: Expr, whole: DType) -> Expr:
    """The value's bits, in an unsigned integer that can hold those of `whole`."""
    bits = reinterpreted(value, ALL_DTYPES[f"uint{value.dtype.width}"])
    return convert(bits, UINT64 if whole.width > UINT32.width else UINT32)


def from_bits(bits: Expr, dtype: DType) -> Expr:
    return reinterpreted(convert(bits, ALL_DTYPES[f"uint{dtype.width}"]), dtype)


def joined(parts: list[Expr], dtype: DType) -> Expr:
    """The value that is made of these, the lowest first."""
    shifted = [operate("<<", bits_of(part, dtype), n * part.dtype.width) for n, part in enumerate(parts) if n]
    return from_bits(reduce(lambda a, b: operate("|", a, b), shifted, bits_of(parts[0], dtype)), dtype)
