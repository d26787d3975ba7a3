"""The spellings of dtypes that programs use, and what each is in the IR and in torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from pytile.errors import CompileError
from pytile.ir.dtypes import ALL_DTYPES, LANE_COUNTS, SCALARS, TFLOAT32, DType

if TYPE_CHECKING:
    import torch

DTypeLike: TypeAlias = "str | torch.dtype | type[int] | type[float]"

_ALIASES = {
    "half": "float16", "float": "float32", "double": "float64",
    "short": "int16", "int": "int32", "long": "int64", "uint": "uint32", "ulong": "uint64",
    "float4_e2m1fn_x2": "float4_e2m1fnx2",
    **{f"float8_e4m3x{lanes}": f"float8_e4m3fnx{lanes}" for lanes in LANE_COUNTS},
}  # fmt: skip
# Programs compare these names with their own spellings, so they are kept apart from the formats that they stand for.
_FORMATS = {"float8_e4m3": "float8_e4m3fn", "tfloat32": "float32"}
_IN_TORCH = {
    "handle": "int64", "int4": "int8", "uint4": "uint8",
    "float4_e2m1fn": "float4_e2m1fn_x2", "float4_e2m1fnx2": "float4_e2m1fn_x2",
}  # fmt: skip


VECTOR_NAMES = tuple(name for name in (*ALL_DTYPES, *_ALIASES) if ALL_DTYPES[_ALIASES.get(name, name)].lanes > 1)


def _name(spelling: object) -> str:
    name = spelling.__name__ if isinstance(spelling, type) else str(spelling).removeprefix("torch.")
    return "tfloat32" if spelling is TFLOAT32 else _ALIASES.get(name, name)


def is_dtype(spelling: object) -> bool:
    name = _name(spelling)
    return _FORMATS.get(name, name) in ALL_DTYPES


def dtype_name(spelling: DTypeLike) -> str:
    if not is_dtype(spelling):
        raise CompileError(
            f"{spelling!r} is not a dtype that pytile has",
            f"choose from {', '.join(SCALARS)}, or a vector of up to 64 lanes such as float16x2",
        )
    return _name(spelling)


def ir_dtype(spelling: DTypeLike) -> DType:
    name = dtype_name(spelling)
    return TFLOAT32 if name == "tfloat32" else ALL_DTYPES[_FORMATS.get(name, name)]


def torch_dtype(dtype: DType) -> torch.dtype:
    """For a 4-bit type, that of the bytes which hold two each."""
    import torch

    name = dtype_name(dtype)
    name = (_FORMATS | _IN_TORCH).get(name, name)
    if not hasattr(torch, name):
        raise CompileError(f"torch has no {dtype}", f"declare a tensor of {dtype.lane}, and T.view it as {dtype}")
    result: torch.dtype = getattr(torch, name)
    return result
