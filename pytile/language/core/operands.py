"""Turns what a program passes to an operation, or gives a name, into the buffer or the place that is needed."""

from __future__ import annotations

from typing import Any

from pytile.errors import CompileError
from pytile.ir.dtypes import DType
from pytile.ir.expressions import Scope
from pytile.language.core.arrays import Array, Comparison, Element, Gathered, Loaded
from pytile.language.core.buffers import allocate
from pytile.language.core.tile_expressions import Tile, TileExpression
from pytile.language.core.tile_stores import evaluated
from pytile.language.core.trace import current
from pytile.language.core.views import Region


class Evaluated(Array):
    """The values of a tile expression, or of a reduction."""

    is_result = True

    def __init__(self, region: Region, lanes: int = 0) -> None:
        super().__init__(region)
        self._lanes = lanes

    @property
    def lanes(self) -> int:
        return self._lanes


def new_result(name: str, shape: tuple[int, ...], dtype: DType, scope: Scope = "fragment") -> Evaluated:
    """For an operation that is given no output."""
    result = Evaluated(Region.whole(allocate(shape, dtype, scope)))
    current().name(result.storage, name)
    current().unnamed.add(result.storage)  # the author's name for it is better
    return result


def kept(value: Any) -> Any:
    """What a name holds of a tile expression: its values, unless it is a view or is computed from indices alone."""
    if isinstance(value, Comparison) and value.is_mask:
        value = value.expression()
    is_snapshot = isinstance(value, TileExpression) and value.reads_memory and not value.is_view
    return Evaluated(evaluated(value), value.lanes) if is_snapshot else value


def as_source(value: Any) -> Any:
    """For an operation that reads a buffer, which gets a tile expression's values in registers."""
    if not isinstance(value, Tile) or isinstance(value, Array):
        return value
    result = Evaluated(evaluated(value.expression()), value.lanes)
    current().name(result.storage, "operand")
    return result


def as_place(value: Any) -> Any:
    """For an operation that needs a location, to which a name for an element means the element."""
    return value.place() if isinstance(value, Loaded) else value


def first_element(place: object) -> Element:
    """For an operation that takes an address: an element itself, or the first of a buffer or a slice."""
    place = as_place(place)
    if isinstance(place, Array):
        return Element(place.region.buffer, place.region.origin)
    if isinstance(place, Gathered):
        return place.elements[0]
    if not isinstance(place, Element):
        raise CompileError(f"{place!r} has no address", "give a buffer, a slice or an element, such as `A[i]`")
    return place


def in_place(value: Tile, operation: str, output: str) -> Array:
    if not isinstance(value, Array):
        raise CompileError(f"{operation} cannot work in place on {value!r}", f"give it a buffer to fill, as `{output}`")
    return value


def as_array(value: object, role: str) -> Array:
    if not isinstance(value, Array):
        raise CompileError(
            f"{role} must be a buffer or a slice, not {value!r}",
            "pass the buffer itself, or slice it as in `A[k, :, :]`",
        )
    return value
