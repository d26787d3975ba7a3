"""The rarer dtypes and scalar functions."""

from pytile.language.dtypes import dtype
from pytile.language.elementary import acosh, asinh, atanh, hypot, ldexp, nextafter
from pytile.language.maths import align_up, ceildiv, clz, index_to_coordinates, likely, round
from pytile.language.precision import (
    __cos,
    __exp,
    __exp10,
    __log,
    __log2,
    __log10,
    __sin,
    __tan,
    fast_rcp,
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_frsqrt,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
)
from pytile.language.vectors import abs2, add2, extract_lane, fma2, max2, min2, mul2, sub2

int4, uint4, ulong, tfloat32 = map(dtype, ("int4", "uint4", "ulong", "tfloat32"))
float4_e2m1fn, float4_e2m1fnx2, float4_e2m1fn_x2 = map(dtype, ("float4_e2m1fn", "float4_e2m1fnx2", "float4_e2m1fn_x2"))
float8_e4m3fnuz, float8_e5m2fnuz, float8_e8m0fnu = map(dtype, ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"))
float8_e4m3fnx2, float8_e4m3fnx4 = map(dtype, ("float8_e4m3fnx2", "float8_e4m3fnx4"))
float8_e5m2x2, float8_e5m2x4 = map(dtype, ("float8_e5m2x2", "float8_e5m2x4"))
float16x2, float16x4, float16x8 = map(dtype, ("float16x2", "float16x4", "float16x8"))
bfloat16x2, bfloat16x4, bfloat16x8 = map(dtype, ("bfloat16x2", "bfloat16x4", "bfloat16x8"))
float32x2, float32x4, float64x2 = map(dtype, ("float32x2", "float32x4", "float64x2"))
int8x2, int8x4, int16x2, int32x2, int32x4 = map(dtype, ("int8x2", "int8x4", "int16x2", "int32x2", "int32x4"))
uint8x2, uint8x4, uint16x2, uint32x2, uint32x4 = map(dtype, ("uint8x2", "uint8x4", "uint16x2", "uint32x2", "uint32x4"))
cdiv, nearbyint = ceildiv, round

__all__ = [  # noqa: RUF022
    "int4", "uint4", "ulong", "tfloat32", "float4_e2m1fn", "float4_e2m1fnx2", "float4_e2m1fn_x2", "float8_e4m3fnuz",
    "float8_e5m2fnuz", "float8_e8m0fnu", "float8_e4m3fnx2", "float8_e4m3fnx4", "float8_e5m2x2", "float8_e5m2x4",
    "float16x2", "float16x4", "float16x8", "bfloat16x2", "bfloat16x4", "bfloat16x8", "float32x2", "float32x4",
    "float64x2", "int8x2", "int8x4", "int16x2", "int32x2", "int32x4", "uint8x2", "uint8x4", "uint16x2", "uint32x2",
    "uint32x4",
    "add2", "sub2", "mul2", "fma2", "max2", "min2", "abs2", "extract_lane",
    "asinh", "acosh", "atanh", "hypot", "ldexp", "nextafter", "nearbyint", "clz", "cdiv", "align_up",
    "index_to_coordinates", "likely",
    "ieee_add", "ieee_sub", "ieee_mul", "ieee_fdiv", "ieee_fmaf", "ieee_frcp", "ieee_fsqrt", "ieee_frsqrt",
    "__exp", "__exp10", "__log", "__log2", "__log10", "__sin", "__cos", "__tan", "fast_rcp",
]  # fmt: skip
