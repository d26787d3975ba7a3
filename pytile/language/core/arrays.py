"""Buffers as a program sees them: whole, sliced, or one element at a time."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeGuard, overload

from pytile.errors import CompileError
from pytile.ir.dtypes import DType
from pytile.ir.expressions import ONE, ZERO, Buffer, Const, Expr
from pytile.language.core.buffers import allocate
from pytile.language.core.dtypes import DTypeLike, ir_dtype
from pytile.language.core.indexing import counts_from_end, without_shifts
from pytile.language.core.keys import Key, Span, axis_keys, span
from pytile.language.core.lanes import from_lanes, lanes_of
from pytile.language.core.moments import Moment
from pytile.language.core.promotion import common_dtype, operate, select, to_index, typed
from pytile.language.core.raw_pointers import RawPointer, pointer_to
from pytile.language.core.reshaping import view_of
from pytile.language.core.thread_copies import copy_in_each_thread, fill_in_each_thread
from pytile.language.core.tile_expressions import Tile, TileExpression, vector_length
from pytile.language.core.tile_stores import assign, view_expression
from pytile.language.core.trace import current
from pytile.language.core.values import (
    ElementType,
    Index,
    Scalar,
    Value,
    converted,
    extents,
    index,
    is_vector,
    plain,
    term,
)
from pytile.language.core.views import BufferView, Region, Storage, load, owner, reindexed, store, unpacked

_SCOPE_NAMES = {
    "shared": "shared.dyn",
    "fragment": "local.fragment",
    "tmem": "shared.tmem",
    "barrier": "shared.barrier",
}


class Element(Value):
    """One element of a buffer. As a value it is read where it is written; to a tile operation it is a place."""

    def __init__(self, buffer: Storage, indices: tuple[Expr, ...], origin: tuple[Expr, ...] | None = None) -> None:
        super().__init__(load(buffer, indices))
        self.storage, self._indices = buffer, indices
        self._origin = indices if origin is None else origin

    @property
    def position(self) -> tuple[Expr, ...]:
        return tuple(map(self._as_written, self._indices))

    @property
    def origin(self) -> tuple[Expr, ...]:
        return tuple(map(self._as_written, self._origin))

    @property
    def buffer(self) -> Array:
        return Array(Region.whole(self.storage))

    @property
    def indices(self) -> list[Index]:
        return list(map(plain, self.position))

    def store(self, value: object) -> None:
        store(self.storage, self.position, converted(value, self.storage.dtype))

    def after(self, step: int | Expr) -> Element:
        """A neighbour along the last axis."""
        return Element(self.storage, (*self.position[:-1], operate("+", self.position[-1], step)))

    def _spelling(self) -> str:
        return f"{self.storage.name}[{', '.join(repr(plain(i)) for i in self._indices)}]"


class Ref(Element):
    """A mutable scalar: assigning to a name that holds one stores into it.

    As a macro parameter's annotation, it makes the parameter an alias of the caller's variable or element.
    """

    def __init__(self, buffer: Storage, indices: tuple[Expr, ...], source: Element | None = None) -> None:
        super().__init__(buffer, indices)
        self._moment = None  # it gives what it holds now. Its indices read no memory
        self._source = source  # what it was taken from

    @property
    def is_snapshot(self) -> bool:
        return self._moment is not None

    def snapshot(self) -> Ref:
        """Its value as of now, which still names the variable as a place."""
        if self.is_snapshot:
            return self
        result = Ref(self.storage, self.position, self)
        result._moment = Moment(current())
        return result

    def variable(self) -> Ref:
        """The variable itself, of which this may be a snapshot."""
        return Ref(self.storage, self.position, self) if self.is_snapshot else self

    def store(self, value: object) -> None:
        super().store(value)
        # Whoever stores through a snapshot, as by passing it for a T.Ref, takes it for the variable.
        link: Element | None = self
        while isinstance(link, Ref):
            if link._moment and link._moment.names and link._moment.is_before_open_loop:
                raise CompileError(
                    f"this loop reads an earlier value of `{self.storage.name}`, and then stores through it",
                    "use the variable by its name, or keep the result of T.alloc_var itself in the container",
                )
            link._moment, link = None, link._source

    if TYPE_CHECKING:  # the frontend stores the result, so the name is still the variable

        def __iadd__(self, other: Scalar) -> Self: ...

        __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __iadd__
        __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __iadd__

    def __copy__(self) -> Ref:
        return self.snapshot()

    def __getitem__(self, key: Key) -> Element:
        """Indexing loads anew, as it does of any buffer."""
        if key != () and index(key) != ZERO:
            raise CompileError(
                f"`{self.storage.name}` is a scalar, so its only index is 0", "for an array, use T.alloc_local"
            )
        return Element(self.storage, self.position)

    def __setitem__(self, key: Key, value: object) -> None:
        self[key]  # checks the index
        self.store(value)

    def __iter__(self) -> NoReturn:
        raise CompileError("a scalar cannot be iterated over", "loop over T.serial(n)")


class Loaded(Value):
    """What a name or a parameter holds of an element: its value then, and where it is."""

    def __init__(self, value: Expr, element: Element) -> None:
        super().__init__(value)
        self._element, self._scope = element, current().scope

    def place(self) -> Element:
        self._scope.spare_loads.add(self.spelled)
        return self._element


class Gathered(Value):
    """The elements that a vector of indices selects, as a vector."""

    def __init__(self, elements: list[Element]) -> None:
        super().__init__(from_lanes([element.expr for element in elements]))
        self.elements = elements

    def store(self, value: object) -> None:
        whole = current().pin(converted(value, self.spelled.dtype), "vector")
        for element, lane in zip(self.elements, lanes_of(whole), strict=True):
            element.store(Value(lane))


class Array(Tile):
    """A buffer, or a slice of one. Indexing gives an element, and slicing an alias."""

    elem_offset: Index = 0  # from the start of the `data` that it was declared over
    is_result = False  # of an expression or a reduction, so the program has not allocated it

    def __init__(self, region: Region, axes: tuple[int, ...] | None = None) -> None:
        self.storage = region.buffer  # as it was declared. Accesses go through the region's, which may be a view of it
        self.region = region
        if isinstance(self.storage, Buffer) and self.storage.dtype.is_packed and self.storage.scope == "global":
            self.region = replace(region, buffer=unpacked(self.storage))
        self.is_whole = axes is None
        self.axes = tuple(range(len(region.extents))) if axes is None else axes  # those that no index has fixed

    @property
    def is_sliced(self) -> bool:
        """Whether an operation on whole buffers must be given a copy of it."""
        return not self.is_whole or isinstance(self.region.buffer, BufferView)

    @property
    def name(self) -> str:
        return self.storage.name

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(plain(self.region.extents[axis]) for axis in self.axes)

    @property
    def strides(self) -> tuple[Index, ...]:
        return tuple(plain(self.storage.pitches[axis]) for axis in self.axes)

    @property
    def dtype(self) -> ElementType:
        return ElementType(self.storage.dtype)

    @property
    def data(self) -> Array:
        """What names the storage in a call: the buffer itself."""
        return self

    @property
    def buffer(self) -> Array:
        """The whole of what it is a slice of."""
        return self if self.is_whole else Array(Region.whole(self.storage))

    def same_as(self, other: object) -> bool:
        if other is not self and isinstance(other, Array) and owner(self.storage) is owner(other.storage):
            if not (self.is_whole and other.is_whole and self.storage is other.storage):
                raise CompileError(
                    f"{self!r} and {other!r} share memory, so they are the same as data but not as buffers",
                    "compare them with `is`, or pass a static flag",
                )
            return True
        return other is self

    def get_flattened_buffer(self) -> Array:
        """A view of it with one axis."""
        return Array(Region.whole(view_of(self.as_storage(), extents(math.prod(self.shape)), self.storage.dtype)))

    def vload(self, begin: Key, dtype: DTypeLike | None = None) -> Value:
        """As many elements from `begin` on, along the last axis, as `dtype` has lanes."""
        vector = self[self._vector_at(begin, ir_dtype(dtype or self.dtype))]
        return vector if isinstance(vector, Value) else Value(typed(term(vector)))

    def vstore(self, begin: Key, value: Scalar) -> None:
        """Stores the lanes of a value from `begin` on, along the last axis."""
        self[self._vector_at(begin, typed(term(value)).dtype)] = value

    def scope(self) -> str:
        """Its kind of memory, as T.alloc_buffer names it."""
        return _SCOPE_NAMES.get(self.storage.scope, self.storage.scope)

    def access_ptr(self, access_mask: str | int = "r", *, offset: Index = 0, extent: Index | None = None) -> RawPointer:
        """T.access_ptr of the element that is `offset` places into the buffer's memory."""
        region = self.region
        if len(self.axes) != 1 and index(offset) != ZERO:
            region = self.get_flattened_buffer().region
        return pointer_to(region.buffer, region.origin, index(offset), access_mask)

    def as_storage(self) -> Storage:
        """The buffer or, for a slice, a view that has the slice's own indices."""
        region, axes = self.region, self.axes
        if region.is_whole and len(axes) == len(region.extents):
            return region.buffer
        shape = self.shape if region.buffer.scope == "global" else static_shape(self, "a slice that is viewed")
        return reindexed(region.buffer, extents(shape), lambda at: region.at(at, axes))

    def expression(self) -> TileExpression:
        return view_expression(self.region, self.axes)

    @property
    def lanes(self) -> int:
        """A slice of the last axis can, if it is as long as some vector."""
        is_run = not self.is_whole and self.region.axes == (len(self.region) - 1,)
        return vector_length(self.region.extents[-1], self.storage.dtype) if is_run else 0

    def updated(self, result: Any) -> Self:
        self[(slice(None),) * len(self.axes)] = result
        return self

    @overload
    def __getitem__(self, key: Index | tuple[Index, ...]) -> Element: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: Index | Span | tuple[Index | Span, ...]) -> Array: ...
    @overload
    def __getitem__(self, key: Key) -> Any: ...
    def __getitem__(self, key: Key) -> Any:
        keys = axis_keys(key, self)
        by_axis = dict(zip(self.axes, (item for item in keys if item is not None), strict=True))
        if len(keys) > len(by_axis):
            kept = (item and slice(None) for item in keys if item is None or isinstance(item, slice))
            return self._sliced(by_axis).expression()[tuple(kept)]
        if any(map(is_vector, keys)):
            return self._gathered(by_axis)
        return self._sliced(by_axis) if any(isinstance(item, slice) for item in keys) else self._element(by_axis)

    def __setitem__(self, key: Key, value: object) -> None:
        target = self[key]
        if isinstance(target, Element | Gathered):
            target.store(value)
        elif isinstance(target, Array):
            target._assign(value)
        else:
            target[...] = value

    def _assign(self, value: object) -> None:
        region = self.region
        if isinstance(value, Value) and is_vector(value) and self.dtype.lanes == 1:
            value = _in_registers(value)
        if not isinstance(value, Tile):
            filler = current().pin(converted(value, self.storage.dtype), "filler")
            if self._is_moved_by_each_thread(self):
                fill_in_each_thread(region, filler)
            else:
                assign(region, self.axes, TileExpression((), filler))
        elif not isinstance(value, Array) or value.region.shape != region.shape:
            assign(region, self.axes, value.expression())
        elif self._is_moved_by_each_thread(value):
            copy_in_each_thread(value.region, region)
        elif value.region != region:  # as in T.copy, axes of 1 are dropped
            assign(region, region.axes, view_expression(value.region, value.region.axes), value.region)

    def _is_moved_by_each_thread(self, source: Array) -> bool:
        """A vector in memory is, as in TileLang, so that a thread needs no barrier to read it back."""
        scopes = self.storage.scope, source.storage.scope
        return "local" in scopes or current().within("parallel") or (self.lanes > 0 and "fragment" not in scopes)

    def __eq__(self, other: object) -> Tile:  # type: ignore[override]
        return Comparison(self, other, True) if self._are_buffers(other) else super().__eq__(other)

    def __ne__(self, other: object) -> Tile:  # type: ignore[override]
        return Comparison(self, other, False) if self._are_buffers(other) else super().__ne__(other)

    def _are_buffers(self, other: object) -> TypeGuard[Array]:
        return isinstance(other, Array) and (
            other is self or all(it.is_whole and not it.is_result for it in (self, other))
        )

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        """Programs test a tensor that may be absent in this way."""
        may_be_absent = self.is_whole and not self.is_result and self.storage.scope not in ("fragment", "shared")
        return may_be_absent or super().__bool__()

    def __repr__(self) -> str:
        return f"{'the buffer' if self.is_whole else 'a slice of'} `{self.name}`"

    def _vector_at(self, begin: Any, dtype: DType) -> Key:
        *outer, first = begin if isinstance(begin, tuple | list) else (begin,)
        if dtype.lane != self.storage.dtype.lane:
            raise CompileError(f"`{self.name}` holds {self.dtype}, not {dtype}", "convert it, or T.view the buffer")
        count = dtype.lanes // self.storage.dtype.lanes
        return (*outer, slice(first, first + count) if count > 1 else first)

    def _element(self, keys: dict[int, Index | slice]) -> Element:
        facts = current().facts
        indices, origin = list(self.region.origin), list(self.region.origin)
        for axis, key in keys.items():
            position = self._position(axis, key)
            self._check_within_slice(axis, position, ONE)
            indices[axis] = origin[axis] = self._offset(axis, position)
            # An origin is never moved like this, or a halo would wrap round whenever the grid had one block.
            if counts_from_end(position, self.storage, facts):
                indices[axis] = self._offset(axis, operate("+", position, self.region.extents[axis]))
        return Element(self.region.buffer, tuple(indices), tuple(origin))

    def _gathered(self, keys: dict[int, Any]) -> Gathered:
        """As in TileLang, a negative lane counts from the end of its axis."""
        count, facts = common_dtype(*map(term, keys.values())).lanes, current().facts

        def positions(axis: int, key: Index) -> list[Index]:
            if not is_vector(key):
                return [key] * count
            lanes, size = map(to_index, lanes_of(term(key))), self.region.extents[axis]
            return [plain(facts.simplify(select(lane < 0, operate("+", lane, size), lane))) for lane in lanes]

        by_lane = zip(*(positions(axis, key) for axis, key in keys.items()), strict=True)
        return Gathered([self._element(dict(zip(keys, at, strict=True))) for at in by_lane])

    def _sliced(self, keys: dict[int, Index | slice]) -> Array:
        trace = current()
        origin, lengths = list(self.region.origin), list(self.region.extents)
        for axis, key in keys.items():
            if isinstance(key, slice):
                start, extent = span(key, self.region.extents[axis], partial(self._position, axis))
            else:
                start, extent = self._position(axis, key), ONE
                if counts_from_end(start, self.storage, trace.facts):
                    start = operate("+", start, self.region.extents[axis])
            self._check_within_slice(axis, start, extent)
            origin[axis], lengths[axis] = trace.pin(self._offset(axis, start), "start"), trace.pin(extent, "length")
        axes = tuple(axis for axis, key in keys.items() if isinstance(key, slice))
        return Array(Region(self.region.buffer, tuple(origin), tuple(lengths)), axes)

    def _check_within_slice(self, axis: int, start: Expr, extent: Expr) -> None:
        """At an end that the slice shares with its buffer, the buffer's rule holds."""
        origin, size = self.region.origin[axis], self.region.extents[axis]
        first = start if isinstance(start, Const) else ZERO
        if self.is_whole or not (isinstance(size, Const) and isinstance(extent, Const) and extent != ZERO):
            return
        is_before = first.value < 0 and origin != ZERO
        is_past = first.value + extent.value > size.value
        if is_before or (is_past and not current().facts.proves(origin + size >= self.storage.shape[axis])):
            raise CompileError(
                f"this reaches outside {self!r}, which has shape {self.shape}",
                "its indices count from its own start: keep within its shape, or index the buffer itself",
            )

    def _position(self, axis: int, key: object) -> Expr:
        position = index(key)
        if isinstance(position, Const) and position.value < 0:
            return operate("+", self.region.extents[axis], position)
        return without_shifts(position, current().facts) if self.storage.scope == "global" else position

    def _offset(self, axis: int, position: Expr) -> Expr:
        start = self.region.origin[axis]
        return position if start == ZERO else operate("+", start, position)


class Comparison(Tile):
    """`a == b` of whole buffers. Python, as when it searches a list, takes it to ask whether they are one object."""

    def __init__(self, left: Array, right: Array, is_equal: bool) -> None:
        self._sides, self._is_equal = (left, right), is_equal
        self._elements: Tile | CompileError
        try:
            self._elements = (Tile.__eq__ if is_equal else Tile.__ne__)(left, right)
        except CompileError as error:
            self._elements = error

    def expression(self) -> TileExpression:
        if isinstance(self._elements, CompileError):
            raise self._elements
        return self._elements.expression()

    def __bool__(self) -> bool:
        return (self._sides[0] is self._sides[1]) == self._is_equal

    @property
    def is_mask(self) -> bool:
        """Whether a name for it is to keep its elements."""
        return isinstance(self._elements, Tile) and any(it.storage.scope != "global" for it in self._sides)


def _in_registers(vector: Value) -> Array:
    """A local array of its lanes."""
    whole = current().let(vector.expr, "vector")
    array = Array(Region.whole(allocate((whole.dtype.lanes,), whole.dtype.lane, "local")))
    current().name(array.storage, "lanes")
    for number, lane in enumerate(lanes_of(whole)):
        array[number] = Value(lane)
    return array


def static_shape(array: Array, role: str) -> tuple[int, ...]:
    sizes = tuple(size for size in array.shape if isinstance(size, int))
    if len(sizes) != len(array.shape):
        raise CompileError(
            f"{role} has shape {array.shape}, which is not known while compiling",
            "use a slice of constant length, and pad it with a value that changes nothing",
        )
    return sizes
