"""The typing rules of scalars: where two dtypes meet, and the IR that each operator becomes."""

from __future__ import annotations

import math

from pytile.errors import CompileError
from pytile.ir.arithmetic import evaluate
from pytile.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT64, DType
from pytile.ir.expressions import COMPARISONS, Binary, BinaryOp, Cast, Const, Expr, Select, Unary, cast

Term = Expr | int | float  # a Python number takes its dtype from where it is used

_DIVISIONS = ("//", "%", "truncdiv", "truncmod")
_SHIFTS = ("<<", ">>")
_LOGIC_OF_BITS: dict[str, BinaryOp] = {"&": "and", "|": "or", "^": "!="}


def dtype_of(term: Term) -> DType:
    if isinstance(term, Expr):
        return term.dtype
    if isinstance(term, bool | float):
        return BOOL if isinstance(term, bool) else FLOAT32
    for dtype in (INT32, INT64, UINT64):
        if _fits(term, dtype):
            return dtype
    raise CompileError(f"{term} does not fit in 64 bits", "write it as a float")


def _fits(number: float, dtype: DType) -> bool:
    return dtype.smallest <= number <= dtype.largest


def common_dtype(*terms: Term) -> DType:
    """A float beats an integer, and then the wider wins. On a tie, unsigned beats signed and fp16 beats bf16."""
    dtypes = set(map(dtype_of, terms))
    winner = max(dtypes, key=lambda d: (d.is_float, d != BOOL, d.bits, d.kind == "uint", d == FLOAT16))
    mixes_fp8 = winner.is_float and winner.bits == 8 and sum(dtype.is_float for dtype in dtypes) > 1
    return FLOAT16 if mixes_fp8 else winner


def convert(term: Term, dtype: DType) -> Expr:
    """A number becomes a constant of the dtype directly, so that it is rounded only once."""
    if isinstance(term, Const) and not term.dtype.is_float:
        term = term.value
    if isinstance(term, Expr):
        return term if term.dtype == dtype else Cast(term, dtype)
    if dtype == BOOL:
        return Const(bool(term), BOOL)
    if dtype.is_float:
        return Const(float(term), dtype)
    if isinstance(term, float):
        term = 0 if math.isnan(term) else min(max(term, dtype.smallest), dtype.largest)
    lowest = int(dtype.smallest)
    return Const((int(term) - lowest) % (1 << dtype.bits) + lowest, dtype)


def typed(term: Term) -> Expr:
    return convert(term, dtype_of(term))


def truth(term: Term) -> Expr:
    return convert(term, BOOL) if dtype_of(term) == BOOL else operate("!=", term, 0)


def negation(condition: Expr) -> Expr:
    return Const(not condition.value, BOOL) if isinstance(condition, Const) else Unary("not", condition)


def negative(term: Expr) -> Expr:
    if term.dtype == BOOL:
        term = convert(term, INT32)
    return convert(-term.value, term.dtype) if isinstance(term, Const) else Unary("-", term)


def inverse(term: Expr) -> Expr:
    if term.dtype.is_float:
        raise CompileError(f"`~` needs an integer, not {term.dtype}", "get at a float's bits with T.reinterpret")
    if term.dtype == BOOL:
        return negation(term)
    return convert(~int(term.value), term.dtype) if isinstance(term, Const) else Unary("~", term)


def select(condition: Expr, then: Term, otherwise: Term) -> Expr:
    dtype = common_dtype(then, otherwise)
    if isinstance(condition, Const):
        return convert(then if condition.value else otherwise, dtype)
    return Select(condition, convert(then, dtype), convert(otherwise, dtype))


def operate(op: BinaryOp, left: Term, right: Term) -> Expr:
    dtype = _operand_dtype(op, left, right)
    a, b = convert(left, dtype), convert(right, dtype)
    if dtype.is_float:
        return Binary(op, a, b)
    if dtype == BOOL:
        op = _LOGIC_OF_BITS.get(op, op)
    if op in _DIVISIONS and b == Const(0, dtype):
        raise CompileError("this divides by zero", "check the sizes that the divisor comes from")
    if op in _SHIFTS and isinstance(b, Const) and not 0 <= b.value < max(dtype.bits, 32):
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
    return convert(int(exact), BOOL if op in COMPARISONS else a.dtype)


def _operand_dtype(op: BinaryOp, left: Term, right: Term) -> DType:
    dtype = common_dtype(left, right)
    if op == "/" and not dtype.is_float:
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
                return value.dtype
            if dtype_of(mask).bits > max(value.dtype.bits, 32):
                raise CompileError(
                    f"{int(mask):#x} does not fit in {value.dtype}", "convert the other side to uint32 or int64 first"
                )
    stays_bool = op in (*COMPARISONS, *_LOGIC_OF_BITS, "and", "or")
    return INT32 if dtype == BOOL and not stays_bool else dtype


def to_index(term: Term, role: str = "an index") -> Expr:
    """An int32, or an int64 where that could not hold it."""
    expr = typed(term)
    if expr.dtype.is_float:
        raise CompileError(f"{role} must be an integer, not {expr.dtype}", "use `//` in place of `/`, or T.cast")
    if isinstance(expr, Const):
        return typed(int(expr.value))
    return cast(expr, INT32 if expr.dtype.largest <= INT32.largest else INT64)
