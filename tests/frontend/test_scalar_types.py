"""Dtypes, promotion, constants and maths."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from sequential_ir import run

import pytile.language as T
from pytile.ir.dtypes import DTYPES
from pytile.ir.expressions import Call, Const, Var
from pytile.language.core.values import Value

f16, bf16, f32, f64, e4m3, e5m2, i8, u8, i32, u32, i64, flag = (
    Value(Var("x", DTYPES[name]))
    for name in (
        *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
        *("int8", "uint8", "int32", "uint32", "int64", "bool"),
    )
)


@pytest.mark.parametrize(
    ("text", "dtype"),
    {
        "f16 + f32": "float32", "bf16 * f16": "float16", "f16 * i64": "float16", "e4m3 + bf16": "bfloat16",
        "e4m3 + e5m2": "float16", "i32 + i64": "int64", "i32 + u32": "uint32", "u8 + i8": "uint8", "u8 * i32": "int32",
        "f16 * 0.5": "float32", "T.max(bf16, 0.0)": "float32", "T.if_then_else(flag, f16, 0.0)": "float32",
        "2 * f16": "float16", "f64 + 0.1": "float64", "i64 / 2.0": "float32", "np.float32(2) * f16": "float32",
        "u8 + 1": "int32", "u8 & 15": "uint8", "15 & u8": "uint8", "u8 << 4": "uint8", "1 << u8": "int32",
        "i32 + 2**31": "int64", "u32 & 0xFFFF0000": "uint32", "flag + flag": "int32", "flag ^ flag": "bool",
        "~flag": "bool", "f16 < 1": "bool", "T.exp(bf16)": "bfloat16", "T.sqrt(i32)": "float32",
        "T.floor(i32)": "int32", "T.isnan(f16)": "bool", "i32**2": "int32", "i32**-1.0": "float32",
        "T.pow(f16, 3)": "float16", "2**f16": "float16", "T.popcount(u32)": "uint32",
    }.items(),
)  # fmt: skip
def test_promotion(text, dtype):
    assert eval(text).dtype == dtype


def test_a_dtype_is_a_string_with_many_spellings():
    assert T.float16 == "float16" and T.float == T.float32 and isinstance(T.int8, T.dtype)
    assert [T.dtype(x) for x in (torch.bfloat16, "half", int, float, bool)] == [
        "bfloat16", "float16", "int32", "float32", "bool",
    ]  # fmt: skip
    assert (T.bfloat16.bits, T.int64.bytes, T.float8_e4m3.as_torch()) == (16, 8, torch.float8_e4m3fn)
    assert pickle.loads(pickle.dumps(T.uint8)) is copy.deepcopy(T.uint8) is T.uint8


def test_integer_functions_of_python_numbers_give_python_numbers():
    results = [
        T.ceildiv(7, 2),
        T.min(3, 2),
        T.floordiv(-7, 2),
        T.truncdiv(-7, 2),
        T.truncmod(-7, 2),
        T.ceildiv(2**40, 3),
    ]
    assert results == [4, 2, -4, -3, -1, 2**40 // 3 + 1]
    assert all(type(result) is int for result in results)


def test_constants():
    assert (-T.infinity("float16")).expr == Const(-math.inf, T.float16)
    assert T.float64(0.1).expr == Const(0.1, T.float64)
    assert T.int32(T.uint8(200) + T.uint8(100)).expr == Const(300, T.int32)
    assert [T.int8(x).expr.value for x in (-2.9, 1e9, 255, math.nan)] == [-2, 127, -1, 0]
    assert (T.max_value("float16").expr.value, T.min_value("int16").expr.value) == (65504, -32768)


def test_floats_are_not_folded():
    assert not any(isinstance(x.expr, Const) for x in (f32 * 0.0, f32 - f32, f32 == f32, T.float16(0.1) + T.float16(1)))


def test_reinterpret_takes_both_orders():
    expected = Call("reinterpret", (f16.expr,), T.uint16, ("tl::u16",))
    assert T.reinterpret(f16, "uint16").expr == T.reinterpret(T.uint16, f16).expr == expected


@pytest.mark.parametrize("exponent", [0, 1, 2, 7, -1, -2, 3.0, 17, 20, -19])
def test_a_whole_power_works_for_negative_bases(exponent):
    @T.prim_func
    def main(Y: T.Tensor(3)):
        with T.Kernel(1, threads=1):
            for i in T.Parallel(3):
                Y[i] = T.pow(Y[i], exponent)

    bases = np.array([-1.5, 0.75, 2])
    np.testing.assert_allclose(run(main, bases), bases**exponent, rtol=1e-6)
