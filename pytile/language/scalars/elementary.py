"""Functions of floats. Each keeps its operands' dtype, and takes an integer as float32."""

from pytile.errors import CompileError
from pytile.ir.dtypes import FLOAT32, INT32
from pytile.ir.expressions import Call
from pytile.language.core.promotion import convert
from pytile.language.core.tile_expressions import elementwise
from pytile.language.core.values import Index, Scalar, Value, float_call, floats, index


@elementwise
def exp(x: Scalar) -> Value:
    """e to the power `x`."""
    return float_call("exp", x)


@elementwise
def exp2(x: Scalar) -> Value:
    """2 to the power `x`."""
    return float_call("exp2", x)


@elementwise
def exp10(x: Scalar) -> Value:
    """10 to the power `x`."""
    return float_call("exp10", x)


@elementwise
def expm1(x: Scalar) -> Value:
    """`exp(x) - 1`, accurate near zero."""
    return float_call("expm1", x)


@elementwise
def log(x: Scalar) -> Value:
    """The natural logarithm."""
    return float_call("log", x)


@elementwise
def log2(x: Scalar) -> Value:
    """The logarithm to base 2."""
    return float_call("log2", x)


@elementwise
def log10(x: Scalar) -> Value:
    """The logarithm to base 10."""
    return float_call("log10", x)


@elementwise
def log1p(x: Scalar) -> Value:
    """`log(1 + x)`, accurate near zero."""
    return float_call("log1p", x)


@elementwise
def sqrt(x: Scalar) -> Value:
    """The square root."""
    return float_call("sqrt", x)


@elementwise
def rsqrt(x: Scalar) -> Value:
    """`1 / sqrt(x)`."""
    return float_call("rsqrt", x)


@elementwise
def sin(x: Scalar) -> Value:
    """The sine of an angle in radians."""
    return float_call("sin", x)


@elementwise
def cos(x: Scalar) -> Value:
    """The cosine of an angle in radians."""
    return float_call("cos", x)


@elementwise
def tan(x: Scalar) -> Value:
    """The tangent of an angle in radians."""
    return float_call("tan", x)


@elementwise
def asin(x: Scalar) -> Value:
    """The inverse sine."""
    return float_call("asin", x)


@elementwise
def acos(x: Scalar) -> Value:
    """The inverse cosine."""
    return float_call("acos", x)


@elementwise
def atan(x: Scalar) -> Value:
    """The inverse tangent."""
    return float_call("atan", x)


@elementwise
def sinh(x: Scalar) -> Value:
    """The hyperbolic sine."""
    return float_call("sinh", x)


@elementwise
def cosh(x: Scalar) -> Value:
    """The hyperbolic cosine."""
    return float_call("cosh", x)


@elementwise
def tanh(x: Scalar) -> Value:
    """The hyperbolic tangent."""
    return float_call("tanh", x)


@elementwise
def asinh(x: Scalar) -> Value:
    """The inverse hyperbolic sine."""
    return float_call("asinh", x)


@elementwise
def acosh(x: Scalar) -> Value:
    """The inverse hyperbolic cosine."""
    return float_call("acosh", x)


@elementwise
def atanh(x: Scalar) -> Value:
    """The inverse hyperbolic tangent."""
    return float_call("atanh", x)


@elementwise
def sigmoid(x: Scalar) -> Value:
    """`1 / (1 + exp(-x))`."""
    return float_call("sigmoid", x)


@elementwise
def erf(x: Scalar) -> Value:
    """The error function."""
    return float_call("erf", x)


@elementwise
def atan2(x1: Scalar, x2: Scalar) -> Value:
    """The angle of the point (x2, x1)."""
    return float_call("atan2", x1, x2)


@elementwise
def fmod(x: Scalar, y: Scalar) -> Value:
    """The remainder of `x / y`, with the sign of `x`."""
    return float_call("fmod", x, y)


@elementwise
def copysign(x1: Scalar, x2: Scalar) -> Value:
    """The magnitude of `x1` with the sign of `x2`."""
    return float_call("copysign", x1, x2)


@elementwise
def hypot(x1: Scalar, x2: Scalar) -> Value:
    """`sqrt(x1 * x1 + x2 * x2)`, with no overflow on the way."""
    return float_call("hypot", x1, x2)


@elementwise
def ldexp(x1: Scalar, x2: Index) -> Value:
    """`x1` times 2 to the integer power `x2`."""
    (value,) = floats(x1)
    wide = convert(value, FLOAT32) if value.dtype.bits < FLOAT32.bits else value
    result = Call("ldexp", (wide, convert(index(x2, "an exponent"), INT32)), wide.dtype)
    return Value(convert(result, value.dtype))


@elementwise
def nextafter(x1: Scalar, x2: Scalar) -> Value:
    """The neighbour of `x1` on the way to `x2`."""
    result = float_call("nextafter", x1, x2)
    if result.dtype.bits < FLOAT32.bits:
        raise CompileError(f"T.nextafter does not work on {result.dtype}", "step its bits, by way of T.reinterpret")
    return result


@elementwise
def fma(x: Scalar, y: Scalar, z: Scalar) -> Value:
    """`x * y + z`, rounded once."""
    return float_call("fma", x, y, z)
