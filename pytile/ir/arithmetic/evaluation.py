"""Computes index arithmetic, on numbers or on whole tables of them."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pytile.ir.dtypes import BOOL, EXACT
from pytile.ir.expressions import Binary, Cast, Const, Expr, Select, Unary, Var

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift,
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne,
    "and": np.logical_and, "or": np.logical_or, "min": np.minimum, "max": np.maximum,
    "truncmod": np.fmod, "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
}  # fmt: skip


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """The value of index arithmetic over integers or NumPy tables. Anything else raises LookupError."""
    match expr:
        case Const(value) if not expr.dtype.is_float:
            return value
        case Var():
            return values[expr]
        case Binary(op, left, right) if left.dtype in (*EXACT, BOOL):
            a, b = evaluate(left, values), evaluate(right, values)
            if (op in ("//", "%", "truncdiv", "truncmod") and np.any(b == 0)) or (op in ("<<", ">>") and np.any(b < 0)):
                raise LookupError(expr)
            return OPERATORS[op](a, b)
        case Unary("not", value):
            return np.logical_not(evaluate(value, values))
        case Unary(op, value) if expr.dtype in EXACT:
            return -evaluate(value, values) - (op == "~")
        case Cast(value) if expr.dtype in EXACT:
            return evaluate(value, values) + 0
        case Select(condition, then, otherwise):
            return np.where(*(evaluate(part, values) for part in (condition, then, otherwise)))
    raise LookupError(expr)
