"""The ways to spell a raw pointer, which imported C++ and cp.async take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytile.errors import CompileError
from pytile.ir.dtypes import INT64, POINTER, DType
from pytile.ir.expressions import ZERO, Buffer, Expr, cast, product
from pytile.language.core.arrays import Array, Element
from pytile.language.core.dtypes import DTypeLike, ir_dtype
from pytile.language.core.guards import require
from pytile.language.core.keywords import tvm_keywords
from pytile.language.core.operands import as_array, first_element
from pytile.language.core.promotion import convert, operate, to_index
from pytile.language.core.raw_pointers import RawPointer, pointer_to
from pytile.language.core.reshaping import viewed
from pytile.language.core.trace import current
from pytile.language.core.values import ElementType, Index, Value, index, static_int
from pytile.language.core.views import Storage
from pytile.language.core.views import offset as flat_offset


@tvm_keywords
def address_of(obj: Array | Element) -> RawPointer:
    """A pointer to an element, or to the start of a buffer or slice, through which imported C++ may read and write."""
    return access_ptr(obj, "rw")


def access_ptr(
    base: Array | Element,
    access_type: str | int = "r",
    *extents: Index | Sequence[Index],
    offset: Index = 0,
    extent: Index | None = None,
    ignore_last_ndim: int = 0,
) -> RawPointer:
    """Like T.address_of, `offset` elements further on, with a promise to only read ("r") or only write ("w").

    Barriers are placed by that promise, for the whole buffer, so the extents are not needed.
    """
    first = first_element(base)
    at = tuple(ZERO if axis >= len(first.position) - ignore_last_ndim else i for axis, i in enumerate(first.position))
    return pointer_to(first.storage, at, index(offset), access_type)


def type_annotation(dtype: DTypeLike) -> ElementType:
    """The dtype, as T.tvm_access_ptr takes it."""
    return ElementType(dtype)


@tvm_keywords
def tvm_access_ptr(ptype: DTypeLike, data: Array, offset: Index, extent: Index, rw_mask: Index) -> RawPointer:
    """A pointer to `ptype`, `offset` of those into a buffer's `.data`. In the mask, 1 is to read and 2 to write."""
    storage, dtype = as_array(data, "the data of T.tvm_access_ptr").as_storage(), ir_dtype(ptype)
    # A tensor is bounds-checked as a whole, since an access may run over the end of a row.
    if dtype != storage.dtype or (storage.scope == "global" and len(storage.shape) != 1) or storage.strides:
        storage = _flat(storage, dtype)
    return pointer_to(storage, (ZERO,) * len(storage.shape), index(offset), static_int(rw_mask, "`rw_mask`"))


def _flat(storage: Storage, dtype: DType) -> Storage:
    """All the memory that it spans, as one axis of `dtype`."""
    count: Expr = product(storage.shape)
    if storage.strides is not None:
        count = flat_offset(tuple(size - 1 for size in storage.shape), storage.strides, INT64) + 1
    if dtype.width != storage.dtype.width:
        count = cast(count, INT64) * storage.dtype.width // dtype.width
    shape = (to_index(current().facts.simplify(count)),)
    if not isinstance(storage, Buffer) or storage.strides is None or dtype.is_packed or storage.dtype.is_packed:
        return viewed(storage, shape, dtype)
    return Buffer(f"{storage.name}_view", shape, dtype, "global", location=current().location, base=storage)


def handle_add_byte_offset(handle: Array | RawPointer | Value, offset: Index) -> Any:
    """An address, a raw pointer or a buffer's `.data`, some bytes further on. A pointer keeps its element type."""
    if isinstance(handle, Value):
        return Value(convert(operate("+", _address(handle), convert(index(offset), INT64)), POINTER))
    pointer = handle if isinstance(handle, RawPointer) else address_of(handle)
    storage, at, bits = pointer.storage, pointer.at, operate("*", current().pin(index(offset), "offset"), 8)
    width = storage.dtype.width
    require(operate("==", bits % width, 0), f"an offset into `{storage.name}` must be of whole elements")
    if storage.strides is not None:
        at, storage = (flat_offset(at, storage.pitches, INT64),), _flat(storage, storage.dtype)
    return replace(pointer_to(storage, at, current().facts.simplify(bits // width), "r"), touches=pointer.touches)


@tvm_keywords
def isnullptr(x: Value) -> Value:
    """Whether an address is 0, as that of a T.ptr parameter is when it is given None."""
    return Value(operate("==", _address(x), 0))


def _address(value: object) -> Expr:
    if not isinstance(value, Value) or not value.dtype.is_integer or value.dtype.bits != INT64.bits:
        raise CompileError(f"an address is a T.ptr or an integer of 64 bits, not {value!r}", "declare it as T.ptr")
    return convert(value.expr, INT64)
