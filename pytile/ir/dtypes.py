"""Element types. A dtype is a string, equal to its name, that also knows its size and range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

Kind = Literal["bool", "int", "uint", "float"]

DTYPES: dict[str, DType] = {}


class DType(str):
    kind: Kind
    bits: int
    cpp: str
    largest: int | float  # finite

    def __new__(cls, name: str, kind: Kind, bits: int, cpp: str, largest: int | float) -> DType:
        self = super().__new__(cls, name)
        self.kind, self.bits, self.cpp, self.largest = kind, bits, cpp, largest
        return self

    def __reduce__(self) -> tuple[Callable[[str], DType], tuple[str]]:
        return _named, (str(self),)

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def smallest(self) -> int | float:
        return {"float": -self.largest, "int": -self.largest - 1}.get(self.kind, 0)


def _named(name: str) -> DType:
    return DTYPES[name]


def _define(name: str, kind: Kind, bits: int, cpp: str, largest: float | None = None) -> DType:
    DTYPES[name] = DType(name, kind, bits, cpp, largest or 2 ** (bits - (kind == "int")) - 1)
    return DTYPES[name]


BOOL = _define("bool", "bool", 8, "bool", 1)
INT8 = _define("int8", "int", 8, "tl::i8")
INT16 = _define("int16", "int", 16, "tl::i16")
INT32 = _define("int32", "int", 32, "int")
INT64 = _define("int64", "int", 64, "tl::i64")
UINT8 = _define("uint8", "uint", 8, "tl::u8")
UINT16 = _define("uint16", "uint", 16, "tl::u16")
UINT32 = _define("uint32", "uint", 32, "tl::u32")
UINT64 = _define("uint64", "uint", 64, "tl::u64")
FLOAT8_E4M3 = _define("float8_e4m3fn", "float", 8, "tl::float8_e4m3", 448.0)
FLOAT8_E5M2 = _define("float8_e5m2", "float", 8, "tl::float8_e5m2", 57344.0)
FLOAT16 = _define("float16", "float", 16, "tl::half", 65504.0)
BFLOAT16 = _define("bfloat16", "float", 16, "tl::bfloat16", (2 - 2**-7) * 2.0**127)
FLOAT32 = _define("float32", "float", 32, "float", (2 - 2**-23) * 2.0**127)
FLOAT64 = _define("float64", "float", 64, "double", (2 - 2**-52) * 2.0**1023)
