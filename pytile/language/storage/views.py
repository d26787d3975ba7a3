"""The same bits in another shape, dtype or order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pytile.errors import CompileError
from pytile.ir.dtypes import INT32, INT64, DType
from pytile.ir.expressions import ZERO, Buffer, Const, Expr, Shaped, Var, cast, product
from pytile.ir.walk import substitute
from pytile.language.core.arrays import Array
from pytile.language.core.dtypes import DTypeLike, ir_dtype
from pytile.language.core.guards import require
from pytile.language.core.operands import as_array, kept
from pytile.language.core.promotion import operate
from pytile.language.core.reshaping import opened, view_of, viewed
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Shape, Value, extents, index, plain
from pytile.language.core.views import PointerView, Position, Region, Storage, offset, reindexed

_LONGEST_PERIOD = 1 << 16  # a part of an index that can pass this is taken to grow with a run-time size


def reshape(src: Tile, shape: Shape) -> Array:
    """The same elements, in row-major order, under another shape. Nothing is copied."""
    return view(src, shape)


def view(src: Tile, shape: Shape | None = None, dtype: DTypeLike | None = None, strides: Shape | None = None) -> Array:
    """The same bits under another shape or dtype, in row-major order or with `strides`. Nothing is copied."""
    buffer = as_array(kept(src), "the source of a view").as_storage()
    element, sizes = (
        buffer.dtype if dtype is None else ir_dtype(dtype),
        buffer.shape if shape is None else extents(shape),
    )
    if strides is None:
        return Array(Region.whole(view_of(buffer, sizes, element)))
    return _strided(buffer, sizes, element, extents(strides, "a stride"), ZERO)


def over_data(data: Array, shape: Shape, dtype: DTypeLike, strides: Shape | None, elem_offset: Index | None) -> Array:
    """A buffer declared over another's memory, of which it may take just a part."""
    buffer, sizes, element = as_array(data, "`data`").as_storage(), extents(shape), ir_dtype(dtype)
    start = index(0 if elem_offset is None else elem_offset)
    is_part = current().facts.proves(product(sizes) * element.width < product(buffer.shape) * buffer.dtype.width)
    if not strides and start == ZERO and not is_part:
        return view(data, shape, dtype)
    pitches = extents(strides, "a stride") if strides else Shaped("rows", sizes, element, buffer.scope).pitches
    result = _strided(buffer, sizes, element, pitches, start)
    result.elem_offset = plain(start)
    return result


def _strided(buffer: Storage, shape: Position, dtype: DType, strides: Position, start: Expr) -> Array:
    trace = current()
    if len(strides) != len(shape):
        raise CompileError(f"this view has {len(shape)} axes but {len(strides)} strides", "give one for each axis")
    start, *pitches = (trace.pin(it, "stride") for it in (start, *strides))
    is_global = buffer.scope == "global"
    last = start + offset(tuple(size - 1 for size in shape), strides, INT64)
    fits = operate("<=", (last + 1) * dtype.width, _span(buffer) * buffer.dtype.width)
    require(operate("or", operate("==", product(shape), 0), fits), f"this view reaches past the end of `{buffer.name}`")
    result: Storage
    if isinstance(buffer, PointerView):
        result = opened(buffer.address + cast(start, INT64) * dtype.width // 8, shape, dtype, tuple(pitches))
    elif isinstance(buffer, Buffer) and is_global and start == ZERO and not dtype.is_packed:
        shape, strides = (tuple(trace.at_launch(n, "the shape of a view") for n in it) for it in (shape, strides))
        result = Buffer(f"{buffer.name}_view", shape, dtype, "global", strides, trace.location, base=buffer)
    else:
        length = trace.facts.simplify(product(buffer.shape) * buffer.dtype.width // dtype.width)
        flat = view_of(buffer, (length,), dtype)
        result = reindexed(flat, shape, lambda at: (start + offset(at, tuple(pitches), INT64 if is_global else INT32),))
    trace.unnamed.add(result)
    return Array(Region.whole(result))


def _span(buffer: Storage) -> Expr:
    """The number of elements from its first to its last, with the gaps."""
    return offset(tuple(size - 1 for size in buffer.shape), buffer.pitches, INT64) + 1


def remap(array: Array, index_function: Callable[..., Index | Sequence[Index]]) -> None:
    """From now on, each element of `array` lies where `index_function` sends its indices.

    That gives an offset, or indices into the smallest row-major box that holds them all, which starts where the array
    does. It must send no two elements to one place.
    """
    buffer = array.storage
    if buffer.dtype.is_packed:
        raise CompileError(f"`{array.name}` holds {buffer.dtype}, so it cannot take a layout", "lay out its bytes")

    def image(at: Position) -> Position:
        result = index_function(*map(Value, at))
        return tuple(map(index, result if isinstance(result, Sequence) else (result,)))

    size = product(buffer.shape)
    box = (size,) if len(image(array.region.origin)) == 1 else _box(image, buffer.shape)
    require(operate("<=", product(box), size), f"this layout has gaps, so it does not fit in `{array.name}`")
    array.region = Region.whole(reindexed(viewed(buffer, box, buffer.dtype), buffer.shape, image))


def _box(image: Callable[[Position], Position], shape: Position) -> Position:
    """Along a run-time size, the function is taken to be largest at the last index."""
    facts, at = current().facts, tuple(Var("i", size.dtype) for size in shape)
    for var, size in zip(at, shape, strict=True):
        facts = facts.counting(var, size)
    last = {var: size - 1 for var, size in zip(at, shape, strict=True)}
    is_static = all(isinstance(size, Const) for size in shape)

    def extent(position: Expr) -> Expr:
        total: Expr = Const(1)
        form = facts.linear(position)
        for term, factor in form.terms.items():
            low, high = facts.bounds(term)
            grows = high >= _LONGEST_PERIOD and not is_static
            total += (substitute(term, last) if grows else Const(high if factor > 0 else low)) * factor
        return facts.simplify(total + form.constant)

    return tuple(map(extent, image(at)))
