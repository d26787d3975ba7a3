"""Functions of short vectors, such as float16x2. Each works lane by lane."""

from __future__ import annotations

from pytile.errors import CompileError
from pytile.ir.expressions import Call, Expr
from pytile.language.core.promotion import common_dtype, convert, operate
from pytile.language.core.values import Index, Scalar, Value, static_int, term


def extract_lane(vector: Value, lane: Index) -> Value:
    """One lane of a vector. The first lies at the lowest address."""
    dtype, number = vector.expr.dtype, static_int(lane, "a lane's number")
    if dtype.lanes == 1 or not 0 <= number < dtype.lanes:
        raise CompileError(f"{dtype} has no lane {number}", "pass a vector, such as a float16x2, and count from 0")
    return Value(Call("extract_lane", (vector.expr,), dtype.lane, (number,)))


def _pairs(*args: Scalar) -> tuple[Expr, ...]:
    dtype = common_dtype(*map(term, args))
    if dtype.lanes != 2 or not dtype.lane.is_float:
        raise CompileError(f"this works on pairs of floats, not on {dtype}", "make one, as in T.float16x2(a, b)")
    return tuple(convert(term(arg), dtype) for arg in args)


def add2(x: Value, y: Value) -> Value:
    """`x + y`, of pairs of floats."""
    return Value(operate("+", *_pairs(x, y)))


def sub2(x: Value, y: Value) -> Value:
    """`x - y`, of pairs of floats."""
    return Value(operate("-", *_pairs(x, y)))


def mul2(x: Value, y: Value) -> Value:
    """`x * y`, of pairs of floats."""
    return Value(operate("*", *_pairs(x, y)))


def fma2(x: Value, y: Value, z: Value) -> Value:
    """`x * y + z`, of pairs of floats, rounded once."""
    operands = _pairs(x, y, z)
    return Value(Call("fma", operands, operands[0].dtype))


def max2(x: Value, y: Value) -> Value:
    """T.max of pairs of floats."""
    return Value(operate("max", *_pairs(x, y)))


def min2(x: Value, y: Value) -> Value:
    """T.min of pairs of floats."""
    return Value(operate("min", *_pairs(x, y)))


def abs2(x: Value) -> Value:
    """T.abs of a pair of floats."""
    return abs(Value(*_pairs(x)))
