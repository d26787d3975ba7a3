"""Pure expressions, and the buffers that they read.

Every conversion is an explicit Cast: both operands of a Binary, both arms of a Select, and a stored value and its
buffer have one dtype.
"""

from __future__ import annotations

import math
from dataclasses import field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, SupportsIndex, TypeVar

from pytile.errors import Location
from pytile.ir.dtypes import BOOL, FLOAT32, INT32, INT64, TFLOAT32, UINT8, DType
from pytile.ir.records import record

# `//` and `%` round down, and with "truncdiv" and "truncmod" are for integers; `/` is for floats. "and" and "or" are
# lazy, and for bools. The right operand of a shift has the dtype of the left.
BinaryOp = Literal[
    "+", "-", "*", "/", "//", "%", "truncdiv", "truncmod", "min", "max",
    "&", "|", "^", "<<", ">>", "<", "<=", "==", "!=", "and", "or",
]  # fmt: skip
UnaryOp = Literal["-", "~", "not"]
# mbarriers lie in shared memory too. "tmem" is sm_100a's tensor memory.
Scope = Literal["global", "shared", "fragment", "local", "barrier", "tmem"]

COMPARISONS = ("<", "<=", "==", "!=")


class Expr:
    """Expressions compare by structure. The operators are shorthand for integer index arithmetic, and fold nothing."""

    if TYPE_CHECKING:

        @property
        def dtype(self) -> DType: ...

    def __add__(self, other: Expr | int) -> Expr:
        return binary("+", self, other)

    def __radd__(self, other: int) -> Expr:
        return binary("+", other, self)

    def __sub__(self, other: Expr | int) -> Expr:
        return binary("-", self, other)

    def __rsub__(self, other: int) -> Expr:
        return binary("-", other, self)

    def __mul__(self, other: Expr | int) -> Expr:
        return binary("*", self, other)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return binary("//", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return binary("%", self, other)

    def __lt__(self, other: Expr | int) -> Expr:
        return binary("<", self, other)

    def __le__(self, other: Expr | int) -> Expr:
        return binary("<=", self, other)

    def __gt__(self, other: Expr | int) -> Expr:
        return binary("<", other, self)

    def __ge__(self, other: Expr | int) -> Expr:
        return binary("<=", other, self)

    def __bool__(self) -> bool:
        raise TypeError("an IR expression has no truth value")


@record()
class Const(Expr):
    value: int | float  # an integer is within its dtype's range; a float is rounded to its dtype when emitted
    dtype: DType = INT32

    def __eq__(self, other: object) -> bool:
        """Unlike Python, it tells 0.0 from -0.0."""
        if type(other) is not Const or (self.value, self.dtype) != (other.value, other.dtype):
            return False
        return self.value != 0 or math.copysign(1, self.value) == math.copysign(1, other.value)

    def __hash__(self) -> int:
        return hash((self.value, self.dtype))


@record(eq=False)
class Var(Expr):
    """An immutable value, bound by a Let, a loop, a kernel or a parameter. Names need not be unique."""

    name: str
    dtype: DType = INT32


@record()
class Text(Expr):
    """A string literal, as an argument of a function."""

    value: str

    @property
    def dtype(self) -> DType:
        return INT64


@record()
class Binary(Expr):
    op: BinaryOp
    left: Expr
    right: Expr

    @cached_property
    def dtype(self) -> DType:
        return BOOL if self.op in COMPARISONS else self.left.dtype

    def __hash__(self) -> int:
        """Kept, since the analyses look up every part of a deep expression, and each would hash all that is below."""
        if (known := self.__dict__.get("_hash")) is None:
            known = self.__dict__["_hash"] = hash((self.op, self.left, self.right))
        return known

    def __reduce__(self) -> tuple[Any, ...]:
        """Without that hash, which another process would compute differently."""
        return Binary, (self.op, self.left, self.right)


@record()
class Unary(Expr):
    op: UnaryOp
    value: Expr

    @cached_property
    def dtype(self) -> DType:
        return self.value.dtype


@record()
class Cast(Expr):
    value: Expr
    dtype: DType = INT32


@record()
class Select(Expr):
    """Evaluates only the arm that it chooses."""

    condition: Expr
    then: Expr
    otherwise: Expr

    @cached_property
    def dtype(self) -> DType:
        return self.then.dtype


@record()
class Call(Expr):
    """`tl::name<template...>(args...)`, a function of its arguments alone, such as exp2 or reinterpret."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType = INT32
    template: tuple[int | str, ...] = ()


@record(eq=False)
class Shaped:
    """What a Buffer has in common with the views that the language puts on one. Only a Buffer may enter the IR."""

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    scope: Scope
    strides: tuple[Expr, ...] | None = None  # in elements; None is contiguous and row-major
    location: Location | None = field(default=None, repr=False)

    @property
    def static_shape(self) -> tuple[int, ...]:
        return tuple(map(static, self.shape))

    @property
    def bytes(self) -> int:
        return math.prod(self.static_shape) * self.dtype.bytes

    @property
    def pitches(self) -> tuple[Expr, ...]:
        """The strides, declared or implied."""
        if self.strides is not None:
            return self.strides
        return tuple(product(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


@record(eq=False)
class Buffer(Shaped):
    """An array. One that is not global needs no declaration: it exists throughout the kernel that uses it.

    Only global buffers may have run-time extents, or strides. A mutable scalar is a local buffer of shape ().
    """

    base: Buffer | None = None  # whose bytes it shows, from the first, in another shape or dtype; never a fragment
    internal: bool = False  # the compiler made it, so it keeps its barriers when the author turns them off

    @property
    def root(self) -> Buffer:
        """The buffer that owns the bytes."""
        return self.base.root if self.base else self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """The buffers that stand for all of memory are known by their identity."""
        if self is _ALL_MEMORY:
            return "_ALL_MEMORY"
        is_shared = self.base is _ALL_MEMORY and self is memory_of(self.dtype)
        return (memory_of, (self.dtype,)) if is_shared else super().__reduce_ex__(protocol)


@record()
class Load(Expr):
    """An element. Outside a global buffer's shape, on any axis, it is zero."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@record()
class Address(Expr):
    """A pointer to an element, as an argument of a template. Whoever takes it declares the access."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return INT64


@record()
class Lambda(Expr):
    """A function, as an argument of a template."""

    params: tuple[Var, ...]
    result: Expr

    @property
    def dtype(self) -> DType:
        return self.result.dtype


Boxed = TypeVar("Boxed", bound=Shaped)


@record()
class Box(Generic[Boxed]):
    """Part of an array, with an origin and an extent for every axis."""

    buffer: Boxed
    origin: tuple[Expr, ...]
    extents: tuple[Expr, ...]

    @classmethod
    def whole(cls, buffer: Boxed) -> Self:
        return cls(buffer, (ZERO,) * len(buffer.shape), buffer.shape)

    @property
    def is_whole(self) -> bool:
        return self == self.whole(self.buffer)

    @property
    def is_whole_matrix(self) -> bool:
        return self.is_whole and len(self.extents) == 2

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that the box walks: those whose extent is not the constant 1."""
        return tuple(axis for axis, extent in enumerate(self.extents) if extent != ONE)

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(self.extents[axis] for axis in self.axes)

    def at(self, position: tuple[Expr, ...], axes: tuple[int, ...] | None = None) -> tuple[Expr, ...]:
        """The buffer's indices for a position along `axes`, by default the walked ones."""
        steps = dict(zip(self.axes if axes is None else axes, position, strict=True))
        return tuple(
            start if axis not in steps else steps[axis] if start == ZERO else start + steps[axis]
            for axis, start in enumerate(self.origin)
        )

    def in_matrix(self, row: Expr, column: Expr, transposed: bool = False) -> tuple[Expr, ...]:
        """The buffer's indices for a position in the last two axes."""
        rank = len(self.extents)
        return self.at((column, row) if transposed else (row, column), (rank - 2, rank - 1))


@record()
class View(Box[Buffer]):
    """A box of a buffer, as an operand of a statement."""


@record()
class Patches(View):
    """A box of the patch matrix of a tensor of NHWC images. Its origin and extents count the matrix's rows and columns.

    There is a row for each (image, output y, output x), and a column for each (kernel y, kernel x, channel).
    """

    kernel: int
    stride: int
    dilation: int
    pad: int

    @property
    def reach(self) -> int:
        """From the first pixel of a patch to its last, along x or y."""
        return (self.kernel - 1) * self.dilation


ZERO, ONE = Const(0), Const(1)
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)

# All of global memory, for tensors that are opened from a pointer. An element's index is its address over its size.
_ALL_MEMORY = Buffer("memory", (Const(2**56, INT64),), UINT8, "global")


@cache
def memory_of(dtype: DType) -> Buffer:
    """Accesses to it have no guard, and may conflict with each other but with no tensor parameter."""
    return replace(_ALL_MEMORY, dtype=dtype, base=_ALL_MEMORY)


def has_unaligned_rows(tensor: Buffer) -> bool:
    """Whether it is contiguous, and its rows have a constant count of bytes that 16 does not divide."""
    is_plain = len(tensor.shape) > 1 and tensor.strides is None and not tensor.base and tensor.dtype.bits >= 8
    length = tensor.shape[-1] if is_plain else None
    return isinstance(length, Const) and static(length) * tensor.dtype.bytes % 16 != 0


def is_memory(buffer: Buffer) -> bool:
    return buffer.root is _ALL_MEMORY


def as_index(value: Expr | int) -> Expr:
    if isinstance(value, Expr):
        return value
    return Const(int(value), INT32 if INT32.smallest <= value <= INT32.largest else INT64)


def indices(*values: Expr | int) -> tuple[Expr, ...]:
    return tuple(map(as_index, values))


def static(value: Expr) -> int:
    assert isinstance(value, Const), f"{value} is not a constant"
    return int(value.value)


def cast(value: Expr, dtype: DType) -> Expr:
    if dtype is TFLOAT32 and value.dtype is not TFLOAT32:
        return Call("round_to_tf32", (cast(value, FLOAT32),), TFLOAT32)
    if value.dtype == dtype:
        return value
    if isinstance(value, Const) and not value.dtype.is_float and dtype.is_integer:
        lowest = int(dtype.smallest)
        return Const((int(value.value) - lowest) % (1 << dtype.bits) + lowest, dtype)
    if isinstance(value, Cast) and (value.value.dtype, value.dtype, dtype) == (INT32, INT64, INT32):
        return value.value
    return Cast(value, dtype)


def binary(op: BinaryOp, left: Expr | int, right: Expr | int) -> Expr:
    """Builds a Binary. Integer operands of two dtypes become int32 if it holds both, else int64."""
    left, right = as_index(left), as_index(right)
    if left.dtype != right.dtype:
        common = INT32 if max(left.dtype.largest, right.dtype.largest) <= INT32.largest else INT64
        left, right = cast(left, common), cast(right, common)
    return Binary(op, left, right)


def product(factors: tuple[Expr, ...]) -> Expr:
    """A count of elements, in 64 bits unless it is a small constant."""
    result = as_index(math.prod(static(factor) for factor in factors if isinstance(factor, Const)))
    for factor in factors:
        if not isinstance(factor, Const):
            result = cast(factor, INT64) if result == ONE else cast(factor, INT64) * result
    return result


def all_of(*conditions: Expr) -> Expr:
    result: Expr = TRUE
    for condition in dict.fromkeys(conditions):
        if condition != TRUE:
            result = condition if result == TRUE else Binary("and", result, condition)
    return result
