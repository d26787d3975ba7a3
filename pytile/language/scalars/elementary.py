"""Functions of floats. Each keeps its operands' dtype, and takes an integer as float32."""

from pytile.errors import CompileError
from pytile.ir.dtypes import FLOAT32, INT32
from pytile.ir.expressions import Call
from pytile.language.core.promotion import convert
from pytile.language.core.values import Index, Scalar, Value, float_call, floats, index


def exp(x: Scalar) -> Value:
    """e to the power `x`."""
    return float_call("exp", x)


def exp2(x: Scalar) -> Value:
    """2 to the power `x`."""
    return float_call("exp2", x)


def exp10(x: Scalar) -> Value:
    """10 to the power `x`."""
    return float_call("exp10", x)


def expm1(x: Scalar) -> Value:
    """`exp(x) - 1`, accurate near zero."""
    return float_call("expm1", x)


def log(x: Scalar) -> Value:
    """The natural logarithm."""
    return float_call("log", x)


def log2(x: Scalar) -> Value:
    """The logarithm to base 2."""
    return float_call("log2", x)


def log10(x: Scalar) -> Value:
    """The logarithm to base 10."""
    return float_call("log10", x)


def log1p(x: Scalar) -> Value:
    """`log(1 + x)`, accurate near zero."""
    return float_call("log1p", x)


def sqrt(x: Scalar) -> Value:
    """The square root."""
    return float_call("sqrt", x)


def rsqrt(x: Scalar) -> Value:
    """`1 / sqrt(x)`."""
    return float_call("rsqrt", x)


def sin(x: Scalar) -> Value:
    """The sine of an angle in radians."""
    return float_call("sin", x)


def cos(x: Scalar) -> Value:
    """The cosine of an angle in radians."""
    return float_call("cos", x)


def tan(x: Scalar) -> Value:
    """The tangent of an angle in radians."""
    return float_call("tan", x)


def asin(x: Scalar) -> Value:
    """The inverse sine."""
    return float_call("asin", x)


def acos(x: Scalar) -> Value:
    """The inverse cosine."""
    return float_call("acos", x)


def atan(x: Scalar) -> Value:
    """The inverse tangent."""
    return float_call("atan", x)


def sinh(x: Scalar) -> Value:
    """The hyperbolic sine."""
    return float_call("sinh", x)


def cosh(x: Scalar) -> Value:
    """The hyperbolic cosine."""
    return float_call("cosh", x)


def tanh(x: Scalar) -> Value:
    """The hyperbolic tangent."""
    return float_call("tanh", x)


def asinh(x: Scalar) -> Value:
    """The inverse hyperbolic sine."""
    return float_call("asinh", x)


def acosh(x: Scalar) -> Value:
    """The inverse hyperbolic cosine."""
    return float_call("acosh", x)


def atanh(x: Scalar) -> Value:
    """The inverse hyperbolic tangent."""
    return float_call("atanh", x)


def sigmoid(x: Scalar) -> Value:
    """`1 / (1 + exp(-x))`."""
    return float_call("sigmoid", x)


def erf(x: Scalar) -> Value:
    """The error function."""
    return float_call("erf", x)


def atan2(y: Scalar, x: Scalar) -> Value:
    """The angle of the point (x, y)."""
    return float_call("atan2", y, x)


def fmod(x: Scalar, y: Scalar) -> Value:
    """The remainder of `x / y`, with the sign of `x`."""
    return float_call("fmod", x, y)


def copysign(x: Scalar, y: Scalar) -> Value:
    """The magnitude of `x` with the sign of `y`."""
    return float_call("copysign", x, y)


def hypot(x: Scalar, y: Scalar) -> Value:
    """`sqrt(x * x + y * y)`, with no overflow on the way."""
    return float_call("hypot", x, y)


def ldexp(x: Scalar, exponent: Index) -> Value:
    """`x` times 2 to an integer power."""
    (value,) = floats(x)
    wide = convert(value, FLOAT32) if value.dtype.bits < FLOAT32.bits else value
    result = Call("ldexp", (wide, convert(index(exponent, "an exponent"), INT32)), wide.dtype)
    return Value(convert(result, value.dtype))


def nextafter(x: Scalar, y: Scalar) -> Value:
    """The neighbour of `x` on the way to `y`."""
    result = float_call("nextafter", x, y)
    if result.dtype.bits < FLOAT32.bits:
        raise CompileError(f"T.nextafter does not work on {result.dtype}", "step its bits, by way of T.reinterpret")
    return result


def fma(x: Scalar, y: Scalar, z: Scalar) -> Value:
    """`x * y + z`, rounded once."""
    return float_call("fma", x, y, z)
