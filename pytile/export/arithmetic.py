"""Shapes, grids and asserts as host C++. It computes what `runtime/host_values.py` has the launcher compute."""

import math

from pytile.emit.names import Names
from pytile.errors import CompileError
from pytile.ir.dtypes import BOOL, INT32, INT64, POINTER, DType
from pytile.ir.expressions import Binary, Cast, Const, Expr, Select, Unary, Var

_INFIX = {"and": "&&", "or": "||"} | {op: op for op in ("+", "-", "*", "/", "<", "<=", "==", "!=")}
_FUNCTIONS = {
    "//": "floor_divide", "%": "floor_modulo", "truncdiv": "divide", "truncmod": "modulo", "min": "least",
    "max": "greatest", "&": "bit_and", "|": "bit_or", "^": "bit_xor", "<<": "shift_left", ">>": "shift_right",
}  # fmt: skip


def host_expression(expr: Expr, names: Names) -> str:
    """Every variable and constant in it is a `tl_host::Number`, which holds any int64, uint64 or double."""

    def text(expr: Expr) -> str:
        match expr:
            case Const(value) if expr.dtype.is_float:
                return _converted(_float(value), expr.dtype)
            case Const(value):
                return f"{int(value)}.0L"
            case Var():
                return names[expr]
            case Select(condition, then, otherwise):
                return f"({text(condition)} ? {text(then)} : {text(otherwise)})"
            case Binary(op, left, right):
                a, b = text(left), text(right)
                result = f"({a} {_INFIX[op]} {b})" if op in _INFIX else f"tl_host::{_FUNCTIONS[op]}({a}, {b})"
                # Sizes do not wrap, so that one too large is refused and not mistaken for another.
                return result if expr.dtype in (INT32, INT64) else _converted(result, expr.dtype)
            case Unary("not", value):
                return f"!{text(value)}"
            case Unary("-", value):
                return text(Binary("-", Const(0, value.dtype), value))
            case Unary("~", value):
                return _converted(f"tl_host::bit_xor({text(value)}, -1)", value.dtype)
            case Cast(value):
                widens = value.dtype in (INT32, POINTER) and expr.dtype == INT64
                return text(value) if widens else _converted(text(value), expr.dtype)
        raise CompileError("outside a kernel, only arithmetic on sizes and scalar parameters can be exported")

    return text(expr)


def readable(expr: Expr, names: Names) -> str:
    """For a comment."""
    return host_expression(expr, names).replace(".0L", "").replace("tl_host::", "")


def _float(value: float) -> str:
    return repr(float(value)) if math.isfinite(value) else repr(value).replace("inf", "INFINITY").replace("nan", "NAN")


def _converted(value: str, dtype: DType) -> str:
    return f"bool({value})" if dtype == BOOL else f"tl_host::to_{dtype.kind}({value}, {dtype.bits})"
