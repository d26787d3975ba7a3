"""Float functions whose rounding the program chooses: exact in a given direction, or fast and approximate."""

from __future__ import annotations

from pytile.errors import CompileError
from pytile.ir.dtypes import FLOAT32, FLOAT64
from pytile.ir.expressions import Call
from pytile.language.core.lanes import lanewise
from pytile.language.core.promotion import common_dtype, convert
from pytile.language.core.tile_expressions import Elementwise, elementwise
from pytile.language.core.values import Scalar, Value, float_call, floats, term

_MODES = ("rn", "rz", "ru", "rd")


def _rounded(name: str, mode: str, *args: Scalar) -> Value:
    if mode not in _MODES:
        raise CompileError(f"there is no rounding mode {mode!r}", f"choose from {', '.join(_MODES)}")
    operands = floats(*args)
    dtype = operands[0].dtype
    if dtype.bits >= FLOAT32.bits:
        return Value(Call(f"ieee_{name}", operands, dtype, (f"tl::Rounding::{mode}",)))
    if mode != "rn":
        raise CompileError(f"{dtype} is rounded only to nearest", "compute in float32 or float64")
    if name == "fma":
        return float_call(name, *args)
    # A float32 has over twice the digits, so rounding twice gives what rounding once would.
    return _rounded(name, mode, *(Value(convert(operand, FLOAT32)) for operand in operands)).astype(dtype)


@elementwise
def ieee_add(x: Scalar, y: Scalar, rounding_mode: str = "rn") -> Value:
    """`x + y`, never fused with a product. The modes round to nearest (rn), to zero (rz), up (ru) and down (rd)."""
    return _rounded("add", rounding_mode, x, y)


@elementwise
def ieee_sub(x: Scalar, y: Scalar, rounding_mode: str = "rn") -> Value:
    """`x - y`, rounded as in T.ieee_add."""
    return _rounded("sub", rounding_mode, x, y)


@elementwise
def ieee_mul(x: Scalar, y: Scalar, rounding_mode: str = "rn") -> Value:
    """`x * y`, rounded as in T.ieee_add."""
    return _rounded("mul", rounding_mode, x, y)


@elementwise
def fmul(x: Scalar, y: Scalar) -> Value:
    """`x * y`, never fused with a sum. It takes vectors too."""
    dtype = common_dtype(term(x), term(y))
    factors = convert(term(x), dtype), convert(term(y), dtype)
    return Value(lanewise(lambda a, b: ieee_mul(Value(a), Value(b)).expr, *factors))


@elementwise
def ieee_fdiv(x: Scalar, y: Scalar, rounding_mode: str = "rn") -> Value:
    """`x / y`, rounded as in T.ieee_add."""
    return _rounded("div", rounding_mode, x, y)


@elementwise
def ieee_fmaf(x: Scalar, y: Scalar, z: Scalar, rounding_mode: str = "rn") -> Value:
    """`x * y + z`, rounded once, as in T.ieee_add."""
    return _rounded("fma", rounding_mode, x, y, z)


@elementwise
def ieee_frcp(x: Scalar, rounding_mode: str = "rn") -> Value:
    """`1 / x`, rounded as in T.ieee_add."""
    return _rounded("div", rounding_mode, 1, x)


@elementwise
def ieee_fsqrt(x: Scalar, rounding_mode: str = "rn") -> Value:
    """The square root, rounded as in T.ieee_add."""
    return _rounded("sqrt", rounding_mode, x)


@elementwise
def ieee_frsqrt(x: Scalar) -> Value:
    """`1 / sqrt(x)`, rounded to the nearest float32, and from that to a narrower dtype."""
    (operand,) = floats(x)
    if operand.dtype == FLOAT64:
        raise CompileError("T.ieee_frsqrt takes a float32, not float64", "convert it, or use T.rsqrt")
    return float_call("ieee_rsqrt", Value(convert(operand, FLOAT32))).astype(operand.dtype)


def _fast(name: str) -> Elementwise[[Scalar], Value]:
    @elementwise
    def function(x: Scalar) -> Value:
        """A fast approximation, computed in float32. Of a float64 it is the precise function."""
        (operand,) = floats(x)
        if operand.dtype == FLOAT64:
            return 1 / Value(operand) if name == "rcp" else float_call(name, x)
        return float_call(f"fast_{name}", Value(convert(operand, FLOAT32))).astype(operand.dtype)

    return function


__exp, __exp10, __log, __log2, __log10 = map(_fast, ("exp", "exp10", "log", "log2", "log10"))
__sin, __cos, __tan, fast_rcp = map(_fast, ("sin", "cos", "tan", "rcp"))
