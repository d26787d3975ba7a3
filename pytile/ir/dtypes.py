"""Element types. A dtype is a string, equal to its name, that also knows its size and range."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

Kind = Literal["bool", "int", "uint", "float", "vector"]

ALL_DTYPES: dict[str, DType] = {}


class DType(str):
    kind: Kind
    bits: int  # of one lane
    cpp: str
    largest: int | float  # finite
    lanes: int = 1

    def __new__(cls, name: str, kind: Kind, bits: int, cpp: str, largest: int | float) -> DType:
        self = super().__new__(cls, name)
        self.kind, self.bits, self.cpp, self.largest = kind, bits, cpp, largest
        return self

    def __reduce__(self) -> str | tuple[Callable[[str], DType], tuple[str]]:
        return "TFLOAT32" if self is TFLOAT32 else (_named, (str(self),))

    @property
    def width(self) -> int:
        """The bits of all its lanes."""
        return self.bits * self.lanes

    @property
    def bytes(self) -> int:
        """The size of its C++ type."""
        return (self.width + 7) // 8

    @property
    def is_packed(self) -> bool:
        """Whether tensors hold two to a byte. The frontend unpacks those, so in the IR each has a byte to itself."""
        return self.width < 8

    @property
    def lane(self) -> DType:
        return ALL_DTYPES[self.removesuffix(f"x{self.lanes}")]

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def smallest(self) -> int | float:
        if self == FLOAT8_E8M0:
            return 1 / self.largest
        return {"float": -self.largest, "int": -self.largest - 1}.get(self.kind, 0)

    @property
    def limits(self) -> tuple[int | float, int | float]:
        """Where a maximum and a minimum start. In a format with no infinity, they saturate."""
        is_signed_float = self.is_float and self.smallest < 0
        return (-math.inf, math.inf) if is_signed_float else (self.smallest, self.largest)


def _named(name: str) -> DType:
    return ALL_DTYPES[name]


def _define(name: str, kind: Kind, bits: int, cpp: str, largest: float | None = None) -> DType:
    ALL_DTYPES[name] = DType(name, kind, bits, cpp, largest or 2 ** (bits - (kind == "int")) - 1)
    return ALL_DTYPES[name]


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
DTYPES = dict(ALL_DTYPES)  # the usual ones, which both a torch tensor and a scalar argument can have
EXACT = (INT32, INT64)  # arithmetic in these stands for its exact value

INT4 = _define("int4", "int", 4, "tl::i4")
UINT4 = _define("uint4", "uint", 4, "tl::u4")
POINTER = _define("handle", "int", 64, "tl::i64")  # an int64 that the launcher also takes from a tensor's address
FLOAT4_E2M1 = _define("float4_e2m1fn", "float", 4, "tl::float4_e2m1", 6.0)
FLOAT8_E4M3_FNUZ = _define("float8_e4m3fnuz", "float", 8, "tl::float8_e4m3_fnuz", 240.0)
FLOAT8_E5M2_FNUZ = _define("float8_e5m2fnuz", "float", 8, "tl::float8_e5m2_fnuz", 57344.0)
FLOAT8_E8M0 = _define("float8_e8m0fnu", "float", 8, "tl::float8_e8m0", 2.0**127)
# Equal to FLOAT32 for every purpose but one, which `is` tells apart: converting to it rounds to 10 bits of mantissa.
TFLOAT32 = DType("float32", "float", 32, "float", FLOAT32.largest)
SCALARS = tuple(ALL_DTYPES.values())
LANE_COUNTS = (2, 4, 8, 16, 32, 64)


def _define_vectors(lane: DType) -> None:
    for lanes in LANE_COUNTS:
        _define(f"{lane}x{lanes}", "vector", lane.bits, f"tl::Vector<{lane.cpp}, {lanes}>", 1).lanes = lanes


for _lane in SCALARS:
    if _lane not in (BOOL, POINTER):
        _define_vectors(_lane)
