"""Arithmetic on scalars. Integer functions of Python numbers give Python numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pytile.errors import CompileError
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import BOOL, INT8, INT32, UINT8, UINT32, UINT64
from pytile.ir.expressions import BinaryOp, Call, Const, Expr, Load
from pytile.ir.walk import loads, subexpressions, variables
from pytile.language.core.arrays import Array, Element
from pytile.language.core.dtypes import DTypeLike, ir_dtype
from pytile.language.core.keywords import tvm_keywords
from pytile.language.core.lanes import lanewise
from pytile.language.core.operands import first_element
from pytile.language.core.promotion import convert, operate, select, typed
from pytile.language.core.tile_expressions import elementwise
from pytile.language.core.trace import current, is_tracing
from pytile.language.core.values import Index, Scalar, Value, float_call, folded, index, single_lane, term
from pytile.language.scalars.conversions import cast


@tvm_keywords
def infinity(dtype: DTypeLike) -> Value:
    """Positive infinity. In a format that has none, it saturates to the largest value."""
    if not ir_dtype(dtype).lane.is_float:
        raise CompileError(f"{dtype} has no infinity", "use T.max_value or T.min_value")
    return cast(math.inf, dtype)


@tvm_keywords
def max_value(dtype: DTypeLike) -> Value:
    """The largest finite value."""
    return cast(ir_dtype(dtype).lane.largest, dtype)


@tvm_keywords
def min_value(dtype: DTypeLike) -> Value:
    """The most negative finite value."""
    return cast(ir_dtype(dtype).lane.smallest, dtype)


def _binary(op: BinaryOp, a: Scalar, b: Scalar) -> Any:
    result = operate(op, term(a), term(b))
    is_static = not isinstance(a, Value) and not isinstance(b, Value)
    return folded(result.value) if is_static and isinstance(result, Const) else Value(result)


def _is_float(x: Scalar) -> bool:
    return single_lane(typed(term(x)).dtype).is_float


def _test(name: str, x: Scalar, of_integers: bool) -> Value:
    return Value(Call(name, (typed(term(x)),), BOOL) if _is_float(x) else Const(of_integers, BOOL))


def _whole(name: str, x: Scalar) -> Any:
    return float_call(name, x) if typed(term(x)).dtype.lane.is_float else x


@elementwise
def min(a: Scalar, b: Scalar) -> Any:
    """The smaller of two values. It skips a NaN."""
    return _binary("min", a, b)


@elementwise
def max(a: Scalar, b: Scalar) -> Any:
    """The larger of two values. It skips a NaN."""
    return _binary("max", a, b)


@elementwise
def floordiv(a: Scalar, b: Scalar) -> Any:
    """`a // b`, which rounds down."""
    return _binary("//", a, b)


@elementwise
def floormod(a: Scalar, b: Scalar) -> Any:
    """`a % b`, which has the sign of `b`."""
    return _binary("%", a, b)


@elementwise
def truncdiv(a: Scalar, b: Scalar) -> Any:
    """The quotient rounded towards zero, as in C."""
    return _binary("truncdiv", a, b)


@elementwise
def truncmod(a: Scalar, b: Scalar) -> Any:
    """The remainder with the sign of `a`, as in C."""
    return _binary("truncmod", a, b)


@elementwise
def shift_left(x: Scalar, y: Scalar) -> Any:
    """`x << y`."""
    return _binary("<<", x, y)


@elementwise
def shift_right(x: Scalar, y: Scalar) -> Any:
    """`x >> y`, which keeps the sign of x signed integer."""
    return _binary(">>", x, y)


@elementwise
def bitwise_and(x: Scalar, y: Scalar) -> Any:
    """`x & y`."""
    return _binary("&", x, y)


@elementwise
def bitwise_or(x: Scalar, y: Scalar) -> Any:
    """`x | y`."""
    return _binary("|", x, y)


@elementwise
def bitwise_xor(x: Scalar, y: Scalar) -> Any:
    """`x ^ y`."""
    return _binary("^", x, y)


@elementwise
def bitwise_not(x: Value | int) -> Any:
    """`~x`."""
    return ~x


@elementwise
def popcount(x: Value | int) -> Value:
    """The number of bits that are set in an integer."""
    return _count("popcount", x)


@elementwise
def clz(x: Value | int) -> Value:
    """The number of zero bits above an integer's highest one."""
    return _count("clz", x)


@elementwise
def __ffs(value: Value | int) -> Value:
    """The position of an integer's lowest set bit, counted from 1, or 0 if it has none."""
    bits = cast(value, UINT64 if _integer("__ffs", value).dtype.bits > UINT32.bits else UINT32)
    return bits.dtype.bits - cast(clz(bits & -bits), INT32)


@elementwise
def __fns(mask: Value | int, base: Value | int, offset: Value | int) -> Value:
    """The position of the nth set bit of a uint32 from bit `base` on, or 0xFFFFFFFF. A negative n counts down."""
    word, first, nth = (index(it, "an argument of T.__fns") for it in (mask, base, offset))
    return Value(Call("nth_set_bit", (convert(word, UINT32), convert(first, INT32), convert(nth, INT32)), UINT32))


def _count(name: str, x: Value | int) -> Value:
    bits = _integer(name, x)
    return Value(Call(name, (bits,), bits.dtype))


def _integer(name: str, x: Value | int) -> Expr:
    bits = typed(term(x))
    if not bits.dtype.is_integer or bits.dtype.is_packed:
        raise CompileError(
            f"T.{name} needs an integer of 8 bits or more, not {bits.dtype}", "get at the bits with T.reinterpret"
        )
    return bits


def dp4a(A: Array | Element, B: Array | Element, C: Array | Element) -> None:
    """Adds to `C` the dot product of the four 8-bit integers that start at `A` and the four that start at `B`."""
    A, B, C = map(first_element, (A, B, C))
    if not all(x.dtype in (INT8, UINT8) for x in (A, B)):
        raise CompileError(
            "T.dp4a needs three elements, the first two of 8-bit integers", "write T.dp4a(a[k], b[k], c[0])"
        )
    C.store(sum((cast(A.after(step), INT32) * cast(B.after(step), INT32) for step in range(4)), start=+C))


def evaluate(value: object) -> None:
    """The same as writing the expression alone on its line."""


@elementwise
def ceildiv(lhs: Scalar, rhs: Scalar) -> Any:
    """`(lhs + rhs - 1) // rhs`: how many tiles of size `rhs` cover `lhs`."""
    a, b = lhs, rhs
    top = a + (b - 1)
    if not isinstance(top, Value) or not _may_overflow(top.expr, b):
        return floordiv(top, b)
    if top.dtype.kind == "int" and _facts().bounds(index(a)).low > top.dtype.smallest:
        return floordiv(a - 1, b) + 1
    rest = floormod(a, b)
    return floordiv(a, b) + ((rest != 0) if top.dtype.kind == "uint" else floordiv(rest - 1, b) + 1)


def _facts() -> Facts:
    return current().facts if is_tracing() else Facts()


def _may_overflow(top: Expr, divisor: Scalar) -> bool:
    """Of int32 sums, only those of data may: the compiler widens the others."""
    if isinstance(top, Const) or not top.dtype.is_integer or top.dtype.bits < INT32.bits:
        return False
    if top.dtype.kind == "uint":
        return True
    if top.dtype != INT32:
        return isinstance(divisor, Value) or divisor > INT32.largest
    if not is_tracing() or (trace := current()).draft is None:
        return bool(loads(top))
    sizes = trace.root.variables.union(*(scope.counters for scope in trace.scope.outwards()))
    whole = trace.facts.expand(top)
    is_data = not variables(whole) <= sizes or any(isinstance(it, Load | Call) for it in subexpressions(whole))
    return is_data and not (isinstance(divisor, int) and trace.facts.bounds(top).fits(INT32))


@elementwise
def align_up(x: Index, y: Index) -> Any:
    """`x` rounded up to a multiple of `y`."""
    return ceildiv(x, y) * y


def index_to_coordinates(index: Index, shape: Sequence[Index]) -> list[Index]:
    """The position of an element, from its number in row-major order."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(index % size)
        index //= size
    return coordinates[::-1]


@tvm_keywords
def likely(cond: Scalar) -> Scalar:
    """The condition itself."""
    return cond


@elementwise
def clamp(dst: Scalar, min_val: Scalar, max_val: Scalar) -> Any:
    """`min(max(dst, min_val), max_val)`."""
    return min(max(dst, min_val), max_val)


@elementwise
def clamp_symmetric(x: Scalar, limit: Scalar) -> Value:
    """`x` clamped between `-limit` and a positive `limit`, in the dtype of `x`. Unlike T.clamp, it keeps a NaN."""
    value = typed(term(x))
    if not value.dtype.lane.is_float:
        raise CompileError(f"T.clamp_symmetric needs floats, not {value.dtype}", "use T.clamp")
    bound = convert(term(limit), value.dtype)
    return Value(lanewise(lambda *pair: Call("clamp_symmetric", pair, value.dtype.lane), value, bound))


@elementwise
def abs(x: Scalar) -> Any:
    """The magnitude."""
    return x.__abs__()


@elementwise
def pow(x: Scalar, y: Scalar) -> Value:
    """`x ** y`. A constant whole exponent, zero or negative too, works for any sign of `x`."""
    return x**y if isinstance(x, Value) else float_call("pow", x, y)


@elementwise
def floor(x: Scalar) -> Any:
    """Rounds down."""
    return _whole("floor", x)


@elementwise
def ceil(x: Scalar) -> Any:
    """Rounds up."""
    return _whole("ceil", x)


@elementwise
def trunc(x: Scalar) -> Any:
    """Rounds towards zero."""
    return _whole("trunc", x)


@elementwise
def round(x: Scalar, rounding_mode: str | None = "ties-to-even") -> Any:
    """Rounds to the nearest whole number. The other mode is "ties-away-from-zero"."""
    if rounding_mode not in (None, "ties-to-even", "ties-away-from-zero"):
        raise CompileError(f"T.round has no mode {rounding_mode!r}", 'use "ties-to-even" or "ties-away-from-zero"')
    if rounding_mode != "ties-away-from-zero" or not _is_float(x):
        return _whole("round", x)
    is_tie, away = abs(x - trunc(x)) == 0.5, float_call("copysign", ceil(abs(x)), x)
    return Value(select(is_tie.expr, away.expr, round(x).expr))


@elementwise
def isnan(x: Scalar) -> Value:
    """Whether `x` is NaN."""
    return _test("isnan", x, of_integers=False)


@elementwise
def isinf(x: Scalar) -> Value:
    """Whether `x` is an infinity of either sign."""
    return _test("isinf", x, of_integers=False)


@elementwise
def isfinite(x: Scalar) -> Value:
    """Whether `x` is neither infinite nor NaN."""
    return _test("isfinite", x, of_integers=True)
