"""The typing rules of scalars: how two dtypes are promoted, and the IR that each operator becomes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytile.errors import CompileError
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    POINTER,
    TFLOAT32,
    UINT64,
    DType,
)
from pytile.ir.expressions import COMPARISONS, Binary, BinaryOp, Call, Cast, Const, Expr, Select, Unary, cast
from pytile.ir.records import record

Term = Expr | int | float  # a Python number takes its dtype from where it is used

_DIVISIONS = ("//", "%", "truncdiv", "truncmod")
_SHIFTS = ("<<", ">>")
_LOGIC_OF_BITS: dict[str, BinaryOp] = {"&": "and", "|": "or", "^": "!="}
_LANEWISE = ("+", "-", "*", "/", "min", "max")
_MODULAR = ("+", "-", "*", *_LOGIC_OF_BITS, *_SHIFTS)  # an operand may wrap, as the result does
# From the first of these on, a number rounds to infinity, and up to the second, to zero.
_ROUNDING_LIMITS = {
    FLOAT16: (65520.0, 2.0**-25),
    BFLOAT16: ((2 - 2**-8) * 2.0**127, 2.0**-134),
    FLOAT32: ((2 - 2**-24) * 2.0**127, 2.0**-150),
}


@record()
class _Unwrapped(Cast):
    """An int32 that stands for a narrower integer. Operators and wider dtypes see all of it; the IR sees a Cast."""


def _is_small(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bits < INT32.bits


def _unwrapped(term: Term) -> Term:
    return term.value if isinstance(term, _Unwrapped) else term


def promoted(term: Term, dtype: DType) -> Expr:
    """An operand of arithmetic in `dtype`, which small integers do in int32."""
    if not _is_small(dtype):
        return convert(term, dtype)
    return convert(term if dtype_of(term) == dtype else convert(term, dtype), INT32)


def nominally(result: Expr, dtype: DType) -> Expr:
    """Gives the result of arithmetic in int32 its nominal dtype, without wrapping it yet."""
    if result.dtype == dtype:
        return result
    is_exact = isinstance(result, Const) and _fits(result.value, dtype)
    return convert(result, dtype) if is_exact else _Unwrapped(result, dtype)


def dtype_of(term: Term) -> DType:
    if isinstance(term, Expr):
        return INT64 if term.dtype == POINTER else FLOAT32 if term.dtype is TFLOAT32 else term.dtype
    if isinstance(term, bool):
        return BOOL
    if isinstance(term, float):
        return FLOAT64 if overflows(term, FLOAT32) or underflows(term, FLOAT32) else FLOAT32
    for dtype in (INT32, INT64, UINT64):
        if _fits(term, dtype):
            return dtype
    raise CompileError(f"{term} does not fit in 64 bits", "write it as a float")


def _fits(number: float, dtype: DType) -> bool:
    return dtype.smallest <= number <= dtype.largest


def constant_of(term: Term) -> int | float | None:
    return term.value if isinstance(term, Const) else None if isinstance(term, Expr) else term


def overflows(number: float, dtype: DType) -> bool:
    """Whether a finite number would become infinite in a float dtype, or saturate."""
    if dtype in _ROUNDING_LIMITS:
        return _ROUNDING_LIMITS[dtype][0] <= abs(number) < math.inf
    return abs(number) < math.inf and not _fits(number, dtype)


def underflows(number: float, dtype: DType) -> bool:
    return dtype in _ROUNDING_LIMITS and 0 < abs(number) <= _ROUNDING_LIMITS[dtype][1]


def common_dtype(*terms: Term) -> DType:
    """That of the operands, or a wider one if it cannot hold a constant among them."""
    dtype = _winning_dtype(*terms)
    for term in terms:
        if (number := constant_of(term)) is None or dtype_of(term) == dtype:
            continue
        if dtype.lanes > 1:
            is_lost = overflows(number, dtype.lane) if dtype.lane.is_float else abs(number) >= 1 << dtype.bits
            if is_lost:
                raise CompileError(f"{number} does not fit in a lane of {dtype}", "convert the vector to a wider dtype")
        elif dtype.is_float and dtype.bits < FLOAT32.bits and (overflows(number, dtype) or underflows(number, dtype)):
            dtype = FLOAT32
        elif dtype.is_integer and number < dtype.smallest:
            if dtype == UINT64:
                raise CompileError(f"uint64 cannot hold {number}", "convert one side with T.cast")
            dtype = INT32 if _is_small(dtype) else INT64
    return dtype


def _winning_dtype(*terms: Term) -> DType:
    """A float beats an integer, and then the wider wins. On a tie, unsigned beats signed and fp16 beats bf16."""
    dtypes = set(map(dtype_of, terms))
    if vectors := {dtype for dtype in dtypes if dtype.lanes > 1}:
        if len(vectors) > 1:
            raise CompileError(f"{' and '.join(sorted(vectors))} do not mix", "convert one to the other with T.cast")
        return vectors.pop()
    winner = max(dtypes, key=lambda d: (d.is_float, d != BOOL, d.bits, d.kind == "uint", d == FLOAT16))
    if winner.is_float and winner.bits <= 8 and sum(dtype.is_float for dtype in dtypes) > 1:
        return FLOAT32 if FLOAT8_E8M0 in dtypes else FLOAT16
    return winner


def convert(term: Term, dtype: DType) -> Expr:
    """A number becomes a constant of the dtype directly, so that it is rounded only once."""
    term = _unwrapped(term)
    if dtype is TFLOAT32:
        return cast(convert(term, FLOAT32), dtype)
    if isinstance(term, Const) and not term.dtype.is_float:
        term = term.value
    if dtype.lanes > 1 and not (isinstance(term, Expr) and term.dtype.lanes > 1):
        return Cast(convert(term, dtype.lane), dtype)
    if isinstance(term, Expr):
        check_convertible(term.dtype, dtype)
        return term if term.dtype == dtype else Cast(term, dtype)
    if dtype == BOOL:
        return Const(bool(term), BOOL)
    if dtype.is_float:
        return Const(float(term), dtype)
    if isinstance(term, float):
        term = 0 if math.isnan(term) else min(max(term, dtype.smallest), dtype.largest)
    lowest = int(dtype.smallest)
    return Const((int(term) - lowest) % (1 << dtype.bits) + lowest, dtype)


def check_convertible(source: DType, target: DType) -> None:
    if source.lanes not in (1, target.lanes):
        raise CompileError(
            f"{source} cannot be converted to {target}, which has another number of lanes",
            "take one lane with T.extract_lane, or keep the bits with T.reinterpret or T.view",
        )


def vector(lanes: Sequence[Term], dtype: DType) -> Expr:
    if len(lanes) != dtype.lanes:
        raise CompileError(f"{dtype} is not made of {len(lanes)} values", "give one value, or one for each lane")
    return Call("vector_of", tuple(convert(lane, dtype.lane) for lane in lanes), dtype)


def reinterpreted(value: Expr, dtype: DType) -> Expr:
    value = typed(value)
    if value.dtype == dtype or (value.dtype.is_integer and dtype.is_integer):
        return convert(value, dtype)
    return Call("reinterpret", (value,), dtype, (dtype.cpp,))


def typed(term: Term) -> Expr:
    return convert(term, dtype_of(term))


def truth(term: Term) -> Expr:
    return convert(term, BOOL) if dtype_of(term) == BOOL else operate("!=", term, 0)


def negation(condition: Expr) -> Expr:
    return Const(not condition.value, BOOL) if isinstance(condition, Const) else Unary("not", condition)


def negative(term: Expr) -> Expr:
    if term.dtype == BOOL:
        term = convert(term, INT32)
    if _is_small(term.dtype):
        return nominally(negative(convert(term, INT32)), term.dtype)
    return convert(-term.value, term.dtype) if isinstance(term, Const) else Unary("-", term)


def inverse(term: Expr) -> Expr:
    if term.dtype.is_float or term.dtype.lanes > 1:
        raise CompileError(f"`~` needs an integer, not {term.dtype}", "get at a float's bits with T.reinterpret")
    if term.dtype == BOOL:
        return negation(term)
    if _is_small(term.dtype):
        return nominally(inverse(convert(term, INT32)), term.dtype)
    return convert(~int(term.value), term.dtype) if isinstance(term, Const) else Unary("~", term)


def select(condition: Expr, then: Term, otherwise: Term) -> Expr:
    dtype = common_dtype(then, otherwise)
    is_wide = any(isinstance(arm, _Unwrapped) for arm in (then, otherwise))
    a, b = ((promoted if is_wide else convert)(arm, dtype) for arm in (then, otherwise))
    return nominally((a if condition.value else b) if isinstance(condition, Const) else Select(condition, a, b), dtype)


def operate(op: BinaryOp, left: Term, right: Term) -> Expr:
    dtype = _operand_dtype(op, left, right)
    if dtype.is_float and any(_may_overflow(term, dtype) for term in (left, right)):
        result = _operate(op, convert(left, FLOAT32), convert(right, FLOAT32))
        return result if op in COMPARISONS else convert(result, dtype)
    result = _operate(op, promoted(left, dtype), promoted(right, dtype))
    if dtype == INT32 and result.dtype == INT64:  # of two constants
        return result
    return result if op in COMPARISONS else nominally(result, dtype)


def _may_overflow(term: Term, dtype: DType) -> bool:
    """Whether it is an integer, such as a run-time count, that may lie outside a narrow float's range."""
    if not isinstance(term, Expr) or not term.dtype.is_integer or dtype.largest >= UINT64.largest:
        return False
    return any(overflows(end, dtype) for end in Facts().bounds(term))


def _operate(op: BinaryOp, a: Expr, b: Expr) -> Expr:
    dtype = a.dtype
    if dtype.is_float or dtype.lanes > 1:
        return Binary(op, a, b)
    if dtype == BOOL:
        op = _LOGIC_OF_BITS.get(op, op)
    if op in _DIVISIONS and b == Const(0, dtype):
        raise CompileError("this divides by zero", "check the sizes that the divisor comes from")
    if op in _SHIFTS and isinstance(b, Const) and not 0 <= b.value < dtype.bits:
        raise CompileError(f"{dtype} cannot be shifted by {b.value} bits", "convert it to a wider integer first")
    if op in ("==", "!=") and a == b:  # lets Python compare two shapes that hold one run-time size
        return Const(op == "==", BOOL)
    if isinstance(a, Const) and isinstance(b, Const):
        return _folded(op, a, b)
    return Binary(op, a, b)


def _folded(op: BinaryOp, a: Const, b: Const) -> Expr:
    if max(a.value, b.value) > INT64.largest and op in ("min", "max", "truncdiv", "truncmod"):
        return Binary(op, a, b)
    exact = evaluate(Binary(op, Const(int(a.value), INT64), Const(int(b.value), INT64)), {})
    if a.dtype == INT32 and op in ("+", "-", "*"):
        return typed(int(exact))
    return convert(int(exact), BOOL if op in COMPARISONS else a.dtype)


def _operand_dtype(op: BinaryOp, left: Term, right: Term) -> DType:
    dtype = _winning_dtype(left, right)
    if not (dtype.is_integer and op in _MODULAR):
        dtype = common_dtype(left, right)
    if dtype.lanes > 1 and op not in _LANEWISE:
        raise CompileError(f"`{op}` does not work on {dtype}", "take single lanes with T.extract_lane")
    if op == "/" and not dtype.lane.is_float:
        raise CompileError("`/` between integers is ambiguous", "use `//`, or convert one side to a float with T.cast")
    if op in _DIVISIONS and dtype.is_float:
        raise CompileError(f"`{op}` needs integers, not {dtype}", "for floats, use T.floor(a / b) or T.fmod(a, b)")
    if op in _SHIFTS or op in _LOGIC_OF_BITS:
        if dtype.is_float:
            raise CompileError(f"`{op}` needs integers, not {dtype}", "get at a float's bits with T.reinterpret")
        # A mask or a count of bits keeps the dtype of what it applies to.
        value, mask = (right, left) if op in _LOGIC_OF_BITS and isinstance(right, Expr) else (left, right)
        if isinstance(value, Expr) and value.dtype.is_integer and not isinstance(mask, Expr):
            if _fits(mask, value.dtype):
                return dtype_of(value)
            if dtype_of(mask).bits > max(value.dtype.bits, 32):
                raise CompileError(
                    f"{int(mask):#x} does not fit in {value.dtype}", "convert the other side to uint32 or int64 first"
                )
    stays_bool = op in (*COMPARISONS, *_LOGIC_OF_BITS, "and", "or")
    return INT32 if dtype == BOOL and not stays_bool else dtype


def to_index(term: Term, role: str = "an index") -> Expr:
    """An int32, or an int64 where that could not hold it."""
    expr = typed(_unwrapped(term))
    if expr.dtype.is_float or expr.dtype.lanes > 1:
        raise CompileError(f"{role} must be an integer, not {expr.dtype}", "use `//` in place of `/`, or T.cast")
    if isinstance(expr, Const):
        return typed(int(expr.value))
    return cast(expr, INT32 if expr.dtype.largest <= INT32.largest else INT64)
