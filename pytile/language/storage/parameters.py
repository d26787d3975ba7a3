"""Annotations that declare a function's parameters, and the sizes that are read from its arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from pytile.errors import CompileError
from pytile.ir import expressions as ir
from pytile.ir.dtypes import POINTER
from pytile.ir.walk import loads, variables
from pytile.language.core.arrays import Array
from pytile.language.core.dtypes import DTypeLike, ir_dtype, is_dtype
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Shape, Value, dtype, extents, index, is_scalar
from pytile.language.core.views import Region, as_buffer
from pytile.language.storage.allocation import alloc_buffer
from pytile.language.storage.views import over_data, view

if TYPE_CHECKING:

    class _Anything(Any, Protocol):  # type: ignore[misc]
        # Like Any, but its brackets may hold values.

        def __class_getitem__(cls, args: Any) -> Any: ...


def _untyped(cls: type) -> type[_Anything]:
    """For Pyright. No class fits what these annotate: the caller passes a torch tensor, and the body sees a buffer."""
    return cls


@_untyped
class Tensor:
    """Declares a contiguous, row-major tensor: `T.Tensor((M, N), dtype)` or `T.Tensor[[M, N], dtype]`.

    `T.Tensor(shape, dtype, A.data)` is `T.view(A, shape, dtype)`.
    """

    def __new__(cls, *args: Any, **named: Any) -> Any:
        declaration = super().__new__(cls)
        if not args and not named:  # as by copy or pickle
            return declaration
        cls.__init__(declaration, *args, **named)
        if declaration.data is None:
            return declaration
        return over_data(
            declaration.data, declaration.shape, declaration.dtype, declaration.strides, declaration.offset
        )

    def __init__(
        self, shape: Shape, dtype: DTypeLike = "float32", data: Array | None = None, scope: str | None = None
    ) -> None:
        # Nothing is checked until `declare`, when an error can point at the parameter.
        self.shape, self.dtype, self.data = shape, dtype, data
        self.strides: Shape | None = None
        self.offset: Index | None = None

    def __class_getitem__(cls, args: Any) -> Tensor:
        has_shape_only = not isinstance(args, tuple) or all(map(is_scalar, args))
        return cls(args) if has_shape_only else cls(*args)


@_untyped
class StridedTensor(Tensor):
    """Declares a tensor whose strides, in elements, are numbers or T.dynamic sizes."""

    def __init__(
        self,
        shape: Shape,
        strides: Shape,
        dtype: DTypeLike = "float32",
        scope: str | None = None,
        *,
        data: Array | None = None,
    ) -> None:
        super().__init__(shape, dtype, data)
        self.strides = strides


class _BufferClass(type):
    """In TVM, this is also the class of what a declaration or an allocation gives."""

    def __instancecheck__(cls, instance: object) -> bool:
        if cls is Buffer:
            return isinstance(instance, Tensor) or (isinstance(instance, Array) and instance.is_whole)
        return super().__instancecheck__(instance)


@_untyped
class Buffer(Tensor, metaclass=_BufferClass):
    """T.Tensor, with TVM's further options. `elem_offset` needs `data`, and the alignments are hints."""

    def __init__(
        self,
        shape: Shape,
        dtype: DTypeLike = "float32",
        data: Array | None = None,
        strides: Shape | None = None,
        elem_offset: Index | None = None,
        scope: str | None = None,
        align: int | None = None,
        offset_factor: int | None = None,
    ) -> None:
        super().__init__(shape, dtype, data)
        self.strides, self.offset = strides or None, elem_offset


class SharedBuffer(Buffer):
    """Documents that a macro takes a shared buffer. It constrains nothing."""


class FragmentBuffer(Buffer):
    """Documents that a macro takes a fragment. It constrains nothing."""


class LocalBuffer(Buffer):
    """Documents that a macro takes a local array. It constrains nothing."""


def decl_buffer(
    shape: Shape,
    dtype: DTypeLike = "float32",
    data: Array | None = None,
    strides: Shape | None = None,
    elem_offset: Index | None = None,
    scope: str = "global",
    align: int = 0,
    offset_factor: int = 0,
) -> Array:
    """A buffer over the memory of `data` or, without it, a new one in `scope`."""
    return over_data(alloc_buffer(shape, dtype, scope) if data is None else data, shape, dtype, strides, elem_offset)


def dynamic(name: str, dtype: DTypeLike = "int32") -> Any:
    """A size that is read from the arguments at each launch. Several names, as in "m, n", give a tuple."""
    if not ir_dtype(dtype).is_integer:
        raise CompileError(f"a size must be an integer, not {dtype}", "pass a float as a scalar parameter")
    sizes = tuple(Value(ir.Var(part, ir_dtype(dtype))) for part in split_names(name))
    return sizes[0] if len(sizes) == 1 else sizes


def split_names(names: str) -> list[str]:
    return names.replace(",", " ").split()


def is_declarator(annotation: object) -> bool:
    """Whether it makes a parameter of an eager function a run-time argument. `int` and `T.dtype` do not."""
    return issubclass(annotation, Tensor) if isinstance(annotation, type) else isinstance(annotation, Tensor | dtype)


def declare(name: str, annotation: Any) -> Array | Value:
    """Adds a parameter to the function being traced."""
    trace = current()
    if isinstance(annotation, Value) and isinstance(annotation.spelled, ir.Var):
        return _size_parameter(name, annotation.spelled)
    if not isinstance(annotation, Tensor):
        if not is_dtype(annotation):
            raise CompileError(
                f"the annotation of `{name}` declares neither a tensor nor a scalar",
                "write T.Tensor(shape, dtype), or a dtype such as T.int32",
            )
        var = ir.Var(name, ir_dtype(annotation))
        trace.root.variables.add(var)
        return Value(var)

    if annotation.offset is not None and index(annotation.offset) != ir.ZERO:
        raise CompileError(f"the parameter `{name}` cannot have an `elem_offset`", "pass a slice of the tensor")
    shape = extents(annotation.shape)
    strides = None if annotation.strides is None else extents(annotation.strides, "a stride")
    if strides is not None and len(strides) != len(shape):
        raise CompileError(
            f"`{name}` has {len(shape)} axes but {len(strides)} strides", "give one stride for each axis"
        )
    for size in (*shape, *(strides or ())):
        if loads(size):
            raise CompileError(f"the shape of `{name}` reads memory", "use a T.dynamic size")
        trace.root.variables |= variables(size)
        if isinstance(size, ir.Var):
            trace.root.facts = trace.root.facts.ranging(size, 0, int(size.dtype.largest))
    buffer = ir.Buffer(name, shape, ir_dtype(annotation.dtype), "global", strides, trace.location)
    trace.tensors.append(buffer)
    return Array(Region.whole(buffer))


def _size_parameter(name: str, size: ir.Var) -> Value:
    """A T.dynamic size that annotates a parameter is that parameter."""
    trace = current()
    if size in trace.size_parameters:
        raise CompileError(f"the size `{size.name}` annotates two parameters", f"annotate `{name}` with a dtype")
    trace.size_parameters.add(size)
    trace.root.variables.add(size)
    return Value(size)


def match_buffer(
    param: Array | Value,
    shape: Shape,
    dtype: DTypeLike = "float32",
    *,
    strides: Shape | None = None,
    scope: str = "global",
    align: int = -1,
    offset_factor: int = 0,
) -> Array:
    """Makes a T.ptr parameter a tensor parameter, as if it were annotated so. Of a buffer or a slice, it is T.view."""
    trace = current()
    if isinstance(param, Array):
        return view(param, shape, dtype, strides)
    var = param.expr if isinstance(param, Value) else None
    if not isinstance(var, ir.Var) or var.dtype != POINTER or var not in trace.root.variables:
        raise CompileError(
            f"T.match_buffer takes a T.ptr parameter, once, not {param!r}", "open any other address with T.make_tensor"
        )
    if trace.draft or trace.kernels:
        raise CompileError("T.match_buffer must come before the kernels", "move it to the top of the function")
    tensor = declare(var.name, Tensor(shape, dtype) if strides is None else StridedTensor(shape, strides, dtype))
    assert isinstance(tensor, Array)
    trace.root.variables.remove(var)
    trace.matched[var] = as_buffer(tensor.storage)
    return tensor
