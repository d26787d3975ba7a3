"""Scalars that are known only when the kernel runs, and the dtype objects that convert them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast, overload

import numpy as np

from pytile.errors import CompileError
from pytile.ir.dtypes import ALL_DTYPES, FLOAT4_E2M1, FLOAT32, DType
from pytile.ir.expressions import BinaryOp, Call, Const, Expr, Var
from pytile.language.core import promotion
from pytile.language.core.constants import stored
from pytile.language.core.dtypes import DTypeLike, dtype_name, ir_dtype, torch_dtype
from pytile.language.core.lanes import lanewise, with_lanes
from pytile.language.core.moments import Moment
from pytile.language.core.promotion import Term, convert, operate
from pytile.language.core.trace import current, is_tracing

if TYPE_CHECKING:
    import torch

_LONGEST_PRODUCT = 16  # a constant power up to this one is multiplied out
NO_RESULT = "T.sort, T.cumsum and the like return nothing: they work in place, or fill the outputs that they are given"
Converted = TypeVar("Converted", covariant=True)


class _Convertible(Protocol[Converted]):
    def astype(self, dtype: DTypeLike) -> Converted: ...


class dtype(DType):
    """An element type: a string equal to its name, with `.bits` and `.bytes`. Calling one converts a value to it.

    `T.dtype(x)` takes a name, a torch dtype, `int`, `float` or `bool`.
    """

    _text: str

    def __new__(cls, spelling: DTypeLike) -> dtype:
        return _interned(cls, dtype_name(spelling))

    @overload  # first, or Pyright takes an untyped slice for a scalar
    def __call__(self, value: _Convertible[Converted]) -> Converted: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, value: Scalar | None = None, *other_lanes: Scalar) -> Value: ...
    def __call__(self, value: Any = None, *other_lanes: Scalar) -> Any:
        if isinstance(value, BaseTile) and not other_lanes:
            return value.astype(self)
        if value is None:  # TVMScript declares a variable so, for T.let or for a run-time size
            return _Declared(current().variable("n", ir_dtype(self)) if is_tracing() else Var("n", ir_dtype(self)))
        if other_lanes:
            return Value(promotion.vector([term(lane) for lane in (value, *other_lanes)], ir_dtype(self)))
        return Value(convert(term(value), ir_dtype(self)))

    def __str__(self) -> str:
        """In Python, since torch 2.11's Dynamo cannot trace that of str."""
        return self._text

    def __reduce__(self) -> tuple[type[dtype], tuple[str]]:
        return dtype, (str(self),)

    def as_torch(self) -> torch.dtype:
        return torch_dtype(self)

    @property
    def itemsize(self) -> int:
        return self.bytes

    def with_lanes(self, lanes: int) -> dtype:
        return dtype(with_lanes(ir_dtype(self), lanes))

    def is_float4(self) -> bool:
        return ir_dtype(self).lane == FLOAT4_E2M1

    is_float4_e2m1fn = is_float4


ElementType = dtype  # for where an attribute or a parameter hides that name


@cache
def _interned(kind: type[dtype], name: str) -> dtype:
    result = str.__new__(kind, name)
    vars(result).update(vars(ALL_DTYPES[ir_dtype(name)]), _text=name)
    return result


def _operator(op: BinaryOp, swapped: bool = False) -> Callable[[Value, Scalar], Value]:
    def method(self: Value, other: Scalar) -> Value:
        if isinstance(other, BaseTile):
            return NotImplemented  # type: ignore[no-any-return]
        left, right = (term(other), self.expr) if swapped else (self.expr, term(other))
        return Value(operate(op, left, right))

    return method


class Value:
    """A device value. Python's operators work on it, and build the expression that the kernel will evaluate."""

    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to the operators below

    def __init__(self, expr: Expr) -> None:
        self.spelled = expr  # as it was written, which tells its dtype and form, but may no longer give its value
        self._moment = Moment(current()) if is_tracing() and not isinstance(expr, Const | Var) else None

    @property
    def expr(self) -> Expr:
        """What gives the value at the present place. Take it anew for each statement."""
        return self._as_written(self.spelled)

    def _as_written(self, expr: Expr) -> Expr:
        return self._moment.value_of(expr) if self._moment else expr

    @property
    def dtype(self) -> ElementType:
        return ElementType(self.spelled.dtype)

    def astype(self, dtype: DTypeLike) -> Value:
        """The value converted to another dtype."""
        return ElementType(dtype)(self)

    @property
    def value(self) -> int | float:
        """A constant's number."""
        if not isinstance(self.spelled, Const):
            raise AttributeError("only a constant has a `value`, and this is known only when the kernel runs")
        return self.spelled.value

    @property
    def name(self) -> str:
        if not isinstance(self.spelled, Var):
            raise AttributeError("only a size, a parameter or a value that has been assigned has a `name`")
        return self.spelled.name

    def equal(self, other: Scalar) -> Value:
        return self == other

    def same_as(self, other: object) -> bool:
        """Whether both are one variable or one expression, which says nothing of their values."""
        return isinstance(other, Value) and self.spelled is other.spelled

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", swapped=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swapped=True)
    __and__, __rand__ = _operator("&"), _operator("&", swapped=True)
    __or__, __ror__ = _operator("|"), _operator("|", swapped=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", swapped=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", swapped=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", swapped=True)
    __lt__, __gt__ = _operator("<"), _operator("<", swapped=True)
    __le__, __ge__ = _operator("<="), _operator("<=", swapped=True)

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return Value(operate("==", self.expr, term(other))) if is_scalar(other) else NotImplemented

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return Value(operate("!=", self.expr, term(other))) if is_scalar(other) else NotImplemented

    def __hash__(self) -> int:
        if isinstance(self.spelled, Const):
            return hash(self.spelled.value)
        if is_tracing():
            raise no_key("a value that is known only when the kernel runs")
        return id(self)  # a T.dynamic size may be an argument of a cached factory

    def __deepcopy__(self, memo: object) -> Value:
        return copy(self)

    def __pos__(self) -> Value:
        return Value(self.expr)

    def __neg__(self) -> Value:
        return Value(promotion.negative(self.expr))

    def __invert__(self) -> Value:
        return Value(promotion.inverse(self.expr))

    def __abs__(self) -> Value:
        dtype = promotion.dtype_of(self.expr)
        if dtype.lane.smallest >= 0:
            return +self
        operand = promotion.promoted(self.expr, dtype)
        return Value(promotion.nominally(Call("abs", (operand,), operand.dtype), dtype))

    def __pow__(self, exponent: Scalar) -> Value:
        return NotImplemented if isinstance(exponent, BaseTile) else _power(self, exponent)

    def __rpow__(self, base: Scalar) -> Value:
        return float_call("pow", base, self)

    def __divmod__(self, divisor: Scalar) -> tuple[Value, Value]:
        return self // divisor, self % divisor

    def __bool__(self) -> bool:
        if not isinstance(self.spelled, Const):
            raise CompileError(
                "Python cannot branch on a value that is known only when the kernel runs",
                "use T.if_then_else, T.min or T.max, or decorate the function that branches with @T.macro",
            )
        return bool(self.spelled.value)

    def __index__(self) -> int:
        return static_int(self, "a number that Python uses")

    def __float__(self) -> float:
        if not isinstance(self.spelled, Const):
            raise CompileError(
                "Python cannot compute with a value that is known only when the kernel runs",
                "use the T function, such as T.exp in place of math.exp",
            )
        return float(self.spelled.value)

    def __repr__(self) -> str:
        if isinstance(self.spelled, Const):
            return repr(self.spelled.value)
        if is_tracing():
            current().spellings += 1
        return self._spelling()

    def _spelling(self) -> str:
        return self.spelled.name if isinstance(self.spelled, Var) else f"<run-time {self.spelled.dtype}>"


class _Declared(Value):
    """A variable that has no value yet. It may be a key, as in T.Let's `where`."""

    __hash__ = object.__hash__


class Inlined(Value):
    """An expression that is evaluated at each use, even through a name."""

    def __init__(self, expr: Expr) -> None:
        self.spelled, self._moment = expr, None


def _closed(operator: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
    return lambda self, other: folded(operator(self, other))


class StaticInt(int):
    """A size, or a T function's result, that is known while tracing: a Python int that is also TVM's IntImm."""

    __slots__ = ()
    value = property(int)

    @property
    def dtype(self) -> ElementType:
        return ElementType(promotion.typed(int(self)).dtype)

    def astype(self, dtype: DTypeLike) -> Value:
        return ElementType(dtype)(self)

    __add__, __radd__, __sub__, __rsub__ = map(_closed, (int.__add__, int.__radd__, int.__sub__, int.__rsub__))
    __mul__, __rmul__, __floordiv__, __mod__ = map(_closed, (int.__mul__, int.__rmul__, int.__floordiv__, int.__mod__))


def folded(number: Any) -> Any:
    """A constant result, for the program. Host code gets a plain int, which it may store or use as a key."""
    return StaticInt(number) if type(number) is int and is_tracing() else number


class BaseTile:
    """What scalars need to know of tiles. Their operators give way to a tile's, and a short slice may be a vector."""

    @property
    def shape(self) -> tuple[Index, ...]:
        raise NotImplementedError

    @property
    def is_single(self) -> bool:
        """Whether it has one element, for which it may stand."""
        return all(isinstance(size, int) and size == 1 for size in self.shape)

    def as_value(self) -> Expr:
        raise NotImplementedError

    def astype(self, dtype: DTypeLike) -> Any:
        raise NotImplementedError


Scalar = Value | int | float
Index = Value | int
Shape = Index | Sequence[Index]


def no_key(what: str) -> CompileError:
    return CompileError(
        f"{what} cannot be a dict's key or a set's member, which Python looks up while tracing",
        "loop over T.static_range, whose variable is a Python number, or choose with `if` or T.if_then_else",
    )


def is_scalar(value: object) -> bool:
    return isinstance(value, Value | Real | np.bool_)


def is_vector(value: object) -> bool:
    return isinstance(value, Value) and value.spelled.dtype.lanes > 1


def term(value: object) -> Term:
    if isinstance(value, Value):
        return value.expr
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, BaseTile):
        return value.as_value()
    raise no_scalar(value)


def no_scalar(value: object) -> CompileError:
    hint = "give a number, a device value or one element; to work on a whole tile, assign to a slice or use T.Parallel"
    return CompileError(f"a scalar is needed here, not {value!r}", hint + f". {NO_RESULT}" * (value is None))


def converted(value: object, dtype: DType) -> Expr:
    return stored(term(value), dtype)


def condition(value: object) -> Expr:
    return promotion.truth(value.expr if isinstance(value, Value) else bool(value))


def index(value: object, role: str = "an index") -> Expr:
    return promotion.to_index(term(value), role)


def static_int(value: object, role: str) -> int:
    expr = index(value, role)
    if not isinstance(expr, Const):
        raise CompileError(
            f"{role} must be known while compiling, but {value!r} is known only when the kernel runs",
            "compute it from Python numbers; the variable of a loop over T.static_range is one",
        )
    return int(expr.value)


def extents(shape: Shape, role: str = "a size") -> tuple[Expr, ...]:
    result = tuple(index(size, role) for size in (shape if isinstance(shape, Sequence) else (shape,)))
    for size in result:
        if isinstance(size, Const) and size.value < 0:
            raise CompileError(f"{role} cannot be {size.value}", "for one that varies between calls, use T.dynamic")
    return result


def plain(expr: Expr) -> Index:
    """A size or an index, as a Python int where it is a constant."""
    return cast(int, folded(int(expr.value))) if isinstance(expr, Const) else Value(expr)


def float_call(name: str, *args: Scalar) -> Value:
    """`tl::name`, in the operands' common dtype, or in float32 for integers."""

    def call(*terms: Term) -> Expr:
        operands = _floats(*terms)
        return Call(name, operands, operands[0].dtype)

    return Value(lanewise(call, *map(term, args)))


def floats(*args: Scalar) -> tuple[Expr, ...]:
    return _floats(*map(term, args))


def _floats(*terms: Term) -> tuple[Expr, ...]:
    dtype = single_lane(promotion.common_dtype(*terms))
    return tuple(convert(item, dtype if dtype.is_float else FLOAT32) for item in terms)


def single_lane(dtype: DType) -> DType:
    if dtype.lanes > 1:
        raise CompileError(f"this function does not work on {dtype}", "take single lanes with T.extract_lane")
    return dtype


def _power(base: Value, exponent: Scalar) -> Value:
    count = term(exponent)
    if isinstance(count, Const) and count.dtype.is_integer:
        count = count.value
    if isinstance(count, Expr) or not float(count).is_integer():
        return float_call("pow", base, exponent)
    if not single_lane(base.dtype).is_float:
        if isinstance(count, float):
            base = base.astype(FLOAT32)
        elif count < 0:
            raise CompileError(f"an integer has no power {count}", "convert it to a float first, with T.cast")
    count = int(count)
    if count < 0:
        return 1 / _power(base, -count)
    if count < 2:
        return +base if count else base.dtype(1)
    if count > _LONGEST_PRODUCT and base.dtype.is_float:
        # Under fast math, pow has no result for a negative base.
        size = float_call("pow", abs(base), count)
        return float_call("copysign", size, base) if count % 2 else size

    @cache  # so that a huge power soon meets the limit on terms
    def product(factors: int) -> Value:
        return base if factors == 1 else product(factors // 2) * product(factors - factors // 2)

    return product(count)
