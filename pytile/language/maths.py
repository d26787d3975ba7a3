"""Conversions and arithmetic on scalars. Integer functions of Python numbers give Python numbers."""

from __future__ import annotations

import math
from typing import Any

from pytile.errors import CompileError
from pytile.ir.dtypes import BOOL, INT8, INT32, UINT8
from pytile.ir.expressions import BinaryOp, Call, Const
from pytile.language.arrays import Element
from pytile.language.dtypes import DTypeLike, ir_dtype
from pytile.language.promotion import operate, typed
from pytile.language.values import Scalar, Value, converted, float_call, is_scalar, term


def cast(value: Scalar, dtype: DTypeLike) -> Value:
    """Converts a value. Floats round to nearest even, saturate in 8 bits, and truncate to integers."""
    return Value(converted(value, ir_dtype(dtype)))


def Cast(dtype: DTypeLike, value: Scalar) -> Value:
    """T.cast, with its arguments the other way round."""
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Value:
    """The same bits, read as another dtype of the same size. The arguments may come in either order."""
    if is_scalar(dtype):
        value, dtype = dtype, value
    source, target = typed(term(value)), ir_dtype(dtype)
    if source.dtype.bits != target.bits:
        raise CompileError(
            f"{source.dtype} has {source.dtype.bits} bits, and cannot be read as the {target.bits} of {target}",
            "convert it to a dtype of the right size first, with T.cast",
        )
    return Value(source if source.dtype == target else Call("reinterpret", (source,), target, (target.cpp,)))


def infinity(dtype: DTypeLike) -> Value:
    """Positive infinity. In a format that has none, it saturates to the largest value."""
    if not ir_dtype(dtype).is_float:
        raise CompileError(f"{dtype} has no infinity", "use T.max_value or T.min_value")
    return cast(math.inf, dtype)


def max_value(dtype: DTypeLike) -> Value:
    """The largest finite value."""
    return cast(ir_dtype(dtype).largest, dtype)


def min_value(dtype: DTypeLike) -> Value:
    """The most negative finite value."""
    return cast(ir_dtype(dtype).smallest, dtype)


def _binary(op: BinaryOp, a: Scalar, b: Scalar) -> Any:
    result = operate(op, term(a), term(b))
    is_static = not isinstance(a, Value) and not isinstance(b, Value)
    return result.value if is_static and isinstance(result, Const) else Value(result)


def _is_float(x: Scalar) -> bool:
    return typed(term(x)).dtype.is_float


def _test(name: str, x: Scalar, of_integers: bool) -> Value:
    return Value(Call(name, (typed(term(x)),), BOOL) if _is_float(x) else Const(of_integers, BOOL))


def _whole(name: str, x: Scalar) -> Any:
    return float_call(name, x) if _is_float(x) else x


def min(a: Scalar, b: Scalar) -> Any:
    """The smaller of two values. It skips a NaN."""
    return _binary("min", a, b)


def max(a: Scalar, b: Scalar) -> Any:
    """The larger of two values. It skips a NaN."""
    return _binary("max", a, b)


def floordiv(a: Scalar, b: Scalar) -> Any:
    """`a // b`, which rounds down."""
    return _binary("//", a, b)


def floormod(a: Scalar, b: Scalar) -> Any:
    """`a % b`, which has the sign of `b`."""
    return _binary("%", a, b)


def truncdiv(a: Scalar, b: Scalar) -> Any:
    """The quotient rounded towards zero, as in C."""
    return _binary("truncdiv", a, b)


def truncmod(a: Scalar, b: Scalar) -> Any:
    """The remainder with the sign of `a`, as in C."""
    return _binary("truncmod", a, b)


def shift_left(a: Scalar, b: Scalar) -> Any:
    """`a << b`."""
    return _binary("<<", a, b)


def shift_right(a: Scalar, b: Scalar) -> Any:
    """`a >> b`, which keeps the sign of a signed integer."""
    return _binary(">>", a, b)


def bitwise_and(a: Scalar, b: Scalar) -> Any:
    """`a & b`."""
    return _binary("&", a, b)


def bitwise_or(a: Scalar, b: Scalar) -> Any:
    """`a | b`."""
    return _binary("|", a, b)


def bitwise_xor(a: Scalar, b: Scalar) -> Any:
    """`a ^ b`."""
    return _binary("^", a, b)


def bitwise_not(x: Value | int) -> Any:
    """`~x`."""
    return ~x


def popcount(x: Value | int) -> Value:
    """The number of bits that are set in an integer."""
    bits = typed(term(x))
    if not bits.dtype.is_integer:
        raise CompileError(f"T.popcount needs an integer, not {bits.dtype}", "get at a float's bits with T.reinterpret")
    return Value(Call("popcount", (bits,), bits.dtype))


def dp4a(A: Element, B: Element, C: Element) -> None:
    """Adds to `C` the dot product of the four 8-bit integers that start at `A` and the four that start at `B`."""
    if not all(isinstance(x, Element) for x in (A, B, C)) or not all(x.dtype in (INT8, UINT8) for x in (A, B)):
        raise CompileError(
            "T.dp4a needs three elements, the first two of 8-bit integers", "write T.dp4a(a[k], b[k], c[0])"
        )
    C.store(sum((cast(A.after(step), INT32) * cast(B.after(step), INT32) for step in range(4)), start=+C))


def evaluate(value: object) -> None:
    """The same as writing the expression alone on its line."""


def ceildiv(a: Scalar, b: Scalar) -> Any:
    """`(a + b - 1) // b`: how many tiles of size `b` cover `a`."""
    return floordiv(a + (b - 1), b)


def clamp(x: Scalar, lo: Scalar, hi: Scalar) -> Any:
    """`min(max(x, lo), hi)`."""
    return min(max(x, lo), hi)


def abs(x: Scalar) -> Any:
    """The magnitude."""
    return x.__abs__()


def pow(x: Scalar, y: Scalar) -> Value:
    """`x ** y`. A constant whole exponent, zero or negative too, works for any sign of `x`."""
    return x**y if isinstance(x, Value) else float_call("pow", x, y)


def floor(x: Scalar) -> Any:
    """Rounds down."""
    return _whole("floor", x)


def ceil(x: Scalar) -> Any:
    """Rounds up."""
    return _whole("ceil", x)


def trunc(x: Scalar) -> Any:
    """Rounds towards zero."""
    return _whole("trunc", x)


def round(x: Scalar) -> Any:
    """Rounds to the nearest whole number, and a tie to the even one."""
    return _whole("round", x)


def isnan(x: Scalar) -> Value:
    """Whether `x` is NaN."""
    return _test("isnan", x, of_integers=False)


def isinf(x: Scalar) -> Value:
    """Whether `x` is an infinity of either sign."""
    return _test("isinf", x, of_integers=False)


def isfinite(x: Scalar) -> Value:
    """Whether `x` is neither infinite nor NaN."""
    return _test("isfinite", x, of_integers=True)
