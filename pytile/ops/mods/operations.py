"""ATen's core operations on scalars, in the kernels' language. Their operands already have the dtype to compute in."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import pytile.language as T
from pytile.ops.arguments import require

_MOST_FACTORS = 64


def _is_float(value: Any) -> bool:
    return "float" in str(value.dtype)


def _divisor(value: Any) -> Any:
    """A position past the end of a sequence is computed too, and may load a zero."""
    return T.if_then_else(value == 0, 1, value)


def _wraps(rest: Any, b: Any) -> Any:
    return T.And(rest != 0, (rest < 0) != (b < 0))


def _remainder(a: Any, b: Any) -> Any:
    if not _is_float(a):
        return a % _divisor(b)
    rest = T.fmod(a, b)
    return T.if_then_else(_wraps(rest, b), rest + b, rest)


def _floor_divide(a: Any, b: Any) -> Any:
    """From the exact remainder, since a quotient may round up to a whole number: 1 // 0.1 is 9."""
    if not _is_float(a):
        return a // _divisor(b)
    rest = T.fmod(a, b)
    return T.if_then_else(b == 0, a / b, T.nearbyint(T.ieee_fdiv(a - rest, b)) - T.cast(_wraps(rest, b), a.dtype))


def _trunc_divide(a: Any, b: Any) -> Any:
    return T.trunc(T.ieee_fdiv(a, b)) if _is_float(a) else T.truncdiv(a, _divisor(b))


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Unlike T.max and T.min, torch's keep a NaN."""
    return lambda a, b: T.if_then_else(T.Or(T.isnan(a), T.isnan(b)), a + b, pick(a, b)) if _is_float(a) else pick(a, b)


def power(base: Any, exponent: Any, known_base: Any, known_exponent: Any) -> Any:
    """Fast math has no power of a negative number."""
    if known_exponent is not None and abs(known_exponent) <= _MOST_FACTORS and known_exponent % 1 == 0:
        product = reduce(operator.mul, [base] * abs(int(known_exponent)), T.cast(1, base.dtype))
        return product if known_exponent >= 0 else 1 / product
    if not _is_float(base):
        require(known_base in (-1, 2), "flex attention cannot translate `pow` of integers to a power that varies")
        if known_base == -1:
            return 1 - 2 * (exponent & 1)
        return T.if_then_else(exponent < 0, 0, base << T.max(exponent, 0) >> 1)
    size = T.if_then_else(exponent == 0, 1.0, T.pow(T.abs(base), exponent))
    signed = T.if_then_else(
        T.floor(exponent) != exponent, T.log(base), T.if_then_else(T.fmod(exponent, 2.0) == 0, size, -size)
    )
    return size if known_base is not None and known_base > 0 else T.if_then_else(base < 0, signed, size)


COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp2 expm1 floor hypot isinf isnan log "
    "log10 log1p log2 rsqrt sigmoid sin sinh sqrt tan tanh trunc"
)
OPERATIONS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **{name: getattr(T, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lshift", "rshift")},
    **{f"{kind}_and": operator.and_ for kind in ("bitwise", "logical")},
    **{f"{kind}_or": operator.or_ for kind in ("bitwise", "logical")},
    **{f"{kind}_xor": operator.xor for kind in ("bitwise", "logical")},
    "bitwise_not": lambda a: T.Not(a) if a.dtype == "bool" else ~a,
    "logical_not": T.Not,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "div": operator.truediv,
    "reciprocal": lambda a: 1 / a,
    "floor_divide": _floor_divide,
    "trunc_divide": _trunc_divide,
    "remainder": _remainder,
    "fmod": lambda a, b: T.fmod(a, b) if _is_float(a) else T.truncmod(a, _divisor(b)),
    "maximum": _extreme(T.max),
    "minimum": _extreme(T.min),
    "fmax": T.max,
    "fmin": T.min,
    "pow": power,
    "relu": lambda a: T.if_then_else(a < 0, 0, a),
    "round": lambda a: T.nearbyint(a) if _is_float(a) else a,
    "sign": lambda a: T.if_then_else(a > 0, 1, T.if_then_else(a < 0, -1, 0)),
    "where": T.if_then_else,
}
