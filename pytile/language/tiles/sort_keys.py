"""Unsigned integers that rise in the order that a sort wants, and the way back from them to the values."""

from __future__ import annotations

import math

from pytile.ir.dtypes import ALL_DTYPES, DType
from pytile.ir.records import record
from pytile.language.control.branches import if_then_else
from pytile.language.core.bits import bits_of, from_bits
from pytile.language.core.values import ElementType, Index, Value
from pytile.language.scalars import maths


def unsigned(bits: int) -> ElementType:
    """The narrowest unsigned dtype with so many bits."""
    return ElementType(ALL_DTYPES[f"uint{max(8, 1 << (bits - 1).bit_length())}"])


@record()
class Order:
    """Gives each element a key, which equal values share, and a tag, which rises with its index and so breaks ties.

    0.0 and -0.0 have one key, so a float's sign travels in the lowest bit of its tag.
    """

    dtype: DType
    length: int
    descending: bool
    nan_first: bool
    keeps_values: bool

    @property
    def tag_bits(self) -> int:
        return (self.length - 1).bit_length() + self._tags_sign

    @property
    def word(self) -> ElementType:
        """The dtype of a key in a register. Only its low `dtype.bits` are used."""
        return unsigned(max(self.dtype.bits, 32))

    def key(self, value: Value) -> Value:
        if not self.dtype.is_float:
            return (self.word(value) ^ self._flips) & self._ones
        bits, sign = self._bits(value), self.word(1 << (self.dtype.bits - 1))
        if self.descending:
            positive, negative = self._zero - bits, self._zero - sign + bits
        else:
            positive, negative = self._zero + bits, self._zero + sign - bits
        key: Value = if_then_else(maths.isnan(value), self._nan, if_then_else(bits < sign, positive, negative))
        return key

    def tag(self, value: Value, index: Index) -> Value:
        tag = unsigned(32)(index)
        return tag * 2 + unsigned(32)(self._bits(value) >> (self.dtype.bits - 1)) if self._tags_sign else tag

    def value(self, key: Value, tag: Value) -> Value:
        key, dtype = self.word(key), ElementType(self.dtype)
        if not self.dtype.is_float:
            return dtype(key ^ self._flips)
        magnitude = maths.max(key, self._zero) - maths.min(key, self._zero)
        bits = magnitude | self.word(tag & 1) << (self.dtype.bits - 1)
        value: Value = if_then_else(key == self._nan, dtype(math.nan), Value(from_bits(bits.expr, self.dtype)))
        return value

    def index(self, tag: Value) -> Value:
        return tag >> 1 if self._tags_sign else tag

    @property
    def _tags_sign(self) -> bool:
        return self.dtype.is_float and self.keeps_values

    @property
    def _ones(self) -> int:
        return (1 << self.dtype.bits) - 1

    @property
    def _flips(self) -> Value:
        """The bits in which an integer and its key differ."""
        return self.word(-int(self.dtype.smallest) ^ (self._ones if self.descending else 0))

    @property
    def _zero(self) -> Value:
        """The key of 0.0, which leaves one end of the range free for NaN."""
        return self.word(self._ones // 2 + self.nan_first)

    @property
    def _nan(self) -> Value:
        return self.word(0 if self.nan_first else self._ones)

    def _bits(self, value: Value) -> Value:
        return Value(bits_of(value.expr, self.dtype))
