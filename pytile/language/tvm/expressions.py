"""TVM's names for the nodes of an expression, and for dtypes. Each is another spelling of an operator or a function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from pytile.errors import CompileError
from pytile.ir import expressions as ir
from pytile.language.control.branches import Select
from pytile.language.core.arrays import Array, Element, Gathered
from pytile.language.core.dtypes import DTypeLike, ir_dtype
from pytile.language.core.operands import as_array
from pytile.language.core.promotion import common_dtype, typed
from pytile.language.core.tile_expressions import Elementwise, elementwise
from pytile.language.core.values import ElementType, Index, Scalar, StaticInt, Value, term
from pytile.language.core.views import Range
from pytile.language.scalars import elementary, maths
from pytile.language.scalars.conversions import Cast


def _node(function: Callable[[Any, Any], Any]) -> Elementwise[[Scalar, Scalar], Value]:
    @elementwise
    def node(a: Scalar, b: Scalar) -> Value:
        """The operator of this name. Its result is a device value, even for two Python numbers."""
        left = a if isinstance(a, Value) or isinstance(b, Value) else Value(typed(term(a)))
        return Value(function(left, b).expr)

    return node


def _by_kind(of_floats: Callable[[Any, Any], Any], of_integers: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: (of_floats if common_dtype(term(a), term(b)).lane.is_float else of_integers)(a, b)


Add, Sub, Mul = map(_node, (operator.add, operator.sub, operator.mul))
Div, Mod = _node(_by_kind(operator.truediv, maths.truncdiv)), _node(_by_kind(elementary.fmod, maths.truncmod))
FloorDiv, FloorMod, Min, Max = map(_node, (maths.floordiv, maths.floormod, maths.min, maths.max))
EQ, NE, LT, LE, GT, GE = map(_node, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge))


@elementwise
def where(condition: Scalar, x: Scalar | None = None, y: Scalar | None = None) -> Any:
    """T.Select, under NumPy's name."""
    if x is None or y is None:
        raise CompileError(
            "T.where with no values is the predicate of a TVM block, which is not supported",
            "put the statements under `if`, or choose between two values with T.where(condition, x, y)",
        )
    return Select(condition, x, y)


class _Form(type):
    """Programs ask `isinstance` what they have been given, such as a symbolic size or a constant one."""

    def __instancecheck__(cls: Any, instance: object) -> bool:
        return bool(cls.describes(instance))


def _spelled(instance: object) -> ir.Expr | None:
    if isinstance(instance, StaticInt):
        return ir.as_index(instance)
    return instance.spelled if isinstance(instance, Value) else None


class PrimExpr(metaclass=_Form):
    """Any scalar that is not a plain Python number."""

    @staticmethod
    def describes(instance: object) -> bool:
        return _spelled(instance) is not None


class Var(metaclass=_Form):
    """Like T.dynamic, in any dtype."""

    def __new__(cls, name: str, dtype: DTypeLike = "int32", span: object = None) -> Any:
        return Value(ir.Var(name, ir_dtype(dtype)))

    @staticmethod
    def describes(instance: object) -> bool:
        return isinstance(_spelled(instance), ir.Var)


class _Constant(metaclass=_Form):
    _is_float: bool

    def __new__(cls, dtype: DTypeLike, value: Scalar, span: object = None) -> Any:
        return Cast(dtype, value)

    @classmethod
    def describes(cls, instance: object) -> bool:
        return isinstance(expr := _spelled(instance), ir.Const) and expr.dtype.is_float == cls._is_float


class IntImm(_Constant):
    """An integer constant of a dtype."""

    _is_float = False


class FloatImm(_Constant):
    """A float constant of a dtype."""

    _is_float = True


class BufferLoad(metaclass=_Form):
    """`buffer[indices]`."""

    def __new__(cls, buffer: Array, indices: Sequence[Index]) -> Any:
        return as_array(buffer, "the source of a load")[tuple(indices)]

    @staticmethod
    def describes(instance: object) -> bool:
        return isinstance(instance, Element | Gathered)


class BufferRegion(metaclass=_Form):
    """A slice of a buffer, from a `min` and an `extent` for each axis."""

    def __new__(cls, buffer: Array, region: Sequence[Range]) -> Any:
        return as_array(buffer, "what is sliced")[tuple(slice(it.min, it.min + it.extent) for it in region)]

    @staticmethod
    def describes(instance: object) -> bool:
        return isinstance(instance, Array) and not instance.is_whole


def buffer_store(buffer: Array, value: Scalar, indices: Sequence[Index | slice] | Index) -> None:
    """`buffer[indices] = value`."""
    as_array(buffer, "the destination of a store")[tuple(indices) if isinstance(indices, Sequence) else indices] = value


def get_tvm_dtype(value: DTypeLike) -> ElementType:
    """The same as T.dtype."""
    return ElementType(value)


def is_float4(value: DTypeLike) -> bool:
    """Whether a dtype is float4_e2m1fn, or a vector of it."""
    return ElementType(value).is_float4()


def is_f8f6f4_family(value: DTypeLike) -> bool:
    """Whether a dtype's elements are floats of 8 bits or fewer."""
    lane = ir_dtype(value).lane
    return lane.is_float and lane.bits <= 8
