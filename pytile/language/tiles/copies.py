"""Copies and fills, and the rules that pair the elements of two operands."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir.expressions import ONE, TRUE, ZERO, Const, Expr, all_of
from pytile.ir.statements import Stmt, Store
from pytile.ir.walk import map_blocks
from pytile.language.core.arrays import Array, Element
from pytile.language.core.guards import guarded
from pytile.language.core.hints import Hints, coalescing, read_annotations
from pytile.language.core.operands import as_array, as_place, as_source
from pytile.language.core.promotion import check_convertible, negation, operate
from pytile.language.core.serial_loops import length
from pytile.language.core.thread_copies import copy_in_each_thread, copy_steps, fill_in_each_thread, shape_mismatch
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import LoopLayout, current, warn
from pytile.language.core.values import Scalar, converted, plain
from pytile.language.core.views import Position, Region, owner, reindexed
from pytile.language.tiles.moves import copy_by_layout, copy_together, fill_together

Operand = Array | Element
Destination = Tile | Element  # a name for a tile expression holds a buffer, which a type checker cannot know

_PRIVACY = {"global": 0, "shared": 1, "tmem": 1, "fragment": 2, "local": 2}


def copy(
    src: Operand | Tile,
    dst: Destination,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: Hints = None,
    loop_layout: LoopLayout | None = None,
) -> None:
    """Copies a tile, converting as T.cast does. `loop_layout` says which thread moves each element.

    A point, such as `A[i, j]`, is the origin of a box as large as the other operand. Outside a global tensor, or past a
    slice whose length is known only at run time, loads give zero and stores are skipped.
    """
    given = read_annotations(annotations)  # they win over the keywords, as in TileLang
    loop_layout, disable_tma = given.get("parallel_loop_layout", loop_layout), given.get("disable_tma", disable_tma)
    src, dst = as_place(as_source(src)), as_place(dst)
    if isinstance(src, Element) and isinstance(dst, Element):
        dst.store(src)
        return
    src, dst, is_present = _without_masks_of_one(src, dst)
    source, target = paired(src, dst, fills_tile=True)
    check_convertible(source.buffer.dtype, target.buffer.dtype)
    if is_present != TRUE and not _source_leads(source, target):
        with guarded(negation(is_present)):
            clear(dst)
    with (
        _overwriting(target),
        _copying(),
        coalescing(given.get("coalesced_width", coalesced_width)),
        guarded(is_present),
    ):
        if "local" in (source.buffer.scope, target.buffer.scope):
            copy_in_each_thread(source, target)
        elif ZERO not in target.extents:
            for step in copy_steps(source, target, "fragment"):
                if loop_layout is None or "tmem" in (source.buffer.scope, target.buffer.scope):
                    copy_together(*step, allow_tma=not disable_tma)
                else:
                    copy_by_layout(*step, loop_layout)


def transpose(src: Tile, dst: Tile, annotations: Hints = None) -> None:
    """T.copy, with the last two axes of the source swapped: `dst[..., j, i] = src[..., i, j]`."""
    src = as_array(as_source(src), "the source of T.transpose")
    source, target = src.region, as_array(dst, "the result of T.transpose")
    if len(source.extents) < 2 or "tmem" in (source.buffer.scope, target.storage.scope):
        raise CompileError(
            f"`{src.name}` cannot be transposed into `{target.name}`", "use two or more axes, outside tensor memory"
        )

    def swapped(at: Position) -> Position:
        return (*at[:-2], at[-1], at[-2])

    view = reindexed(source.buffer, swapped(source.buffer.shape), swapped)
    region = Region(view, swapped(source.origin), swapped(source.extents))
    copy(Array(region, None if src.is_whole else region.axes), target, annotations=annotations)


@contextmanager
def _copying() -> Iterator[None]:
    """Marks the stores that are traced inside as those of a copy."""
    body = current().scope.body
    before = len(body)

    def marked(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store):
            return replace(stmt, is_copy=True)
        return map_blocks(stmt, lambda block: tuple(map(marked, block)))

    yield
    body[before:] = map(marked, body[before:])


@contextmanager
def _overwriting(target: Region) -> Iterator[None]:
    """If the target is a reducer, these stores start it, and are no updates."""
    reducers = current().reducers
    reducer = reducers.pop(owner(target.buffer), None)
    yield
    if reducer is not None:
        reducers[reducer.storage], reducer.is_final = reducer, False


def fill(buffer: Destination, value: Scalar, annotations: Hints = None) -> None:
    """Sets every element of a buffer or a slice."""
    read_annotations(annotations)
    buffer = _operand(buffer)
    if isinstance(buffer, Element):
        buffer.store(value)
        return
    filler = current().pin(converted(value, buffer.storage.dtype), "filler")
    if buffer.storage.scope == "local":
        fill_in_each_thread(buffer.region, filler)
    elif ZERO not in buffer.region.extents:
        with _overwriting(buffer.region):
            fill_together(buffer.region, filler)


def clear(buffer: Destination, annotations: Hints = None) -> None:
    """Sets every element of a buffer or a slice to zero."""
    fill(buffer, 0, annotations)


def paired(src: Operand, dst: Operand, fills_tile: bool = False) -> tuple[Region, Region]:
    """The source, and the part of the destination that is written. Their walked axes pair up in order.

    With `fills_tile`, a load goes on past the end of a constant slice that is shorter than its tile, as in TileLang.
    """
    src, dst = _operand(src), _operand(dst)
    source, target = _view(src, dst), _view(dst, src)
    if len(source.shape) != len(target.shape):
        raise shape_mismatch(source, target, "their axes do not pair up, and nothing is broadcast or flattened")
    are_whole = all(isinstance(side, Array) and side.is_whole for side in (src, dst))
    source_leads = _source_leads(source, target)
    read, written = list(source.extents), list(target.extents)
    for source_axis, target_axis in zip(source.axes, target.axes, strict=True):
        given, room = read[source_axis], written[target_axis]
        if not are_whole and source_leads and _is_cut_by_buffer(target, target_axis, given):
            # A tensor's bounds checks do what the mask would, and leave a whole tile for TMA.
            read[source_axis] = written[target_axis] = given if target.buffer.scope == "global" else room
        elif not are_whole and not source_leads and _is_cut_by_buffer(source, source_axis, room):
            read[source_axis] = room if source.buffer.scope == "global" else given
        elif isinstance(given, Const) and isinstance(room, Const) and given.value != room.value:
            if are_whole or given.value > room.value or not (source_leads or fills_tile):
                raise shape_mismatch(source, target, f"{given.value} elements do not match {room.value}")
            if source_leads:
                written[target_axis] = given
            else:
                read[source_axis] = _lengthened(source, source_axis, room)
        elif source_leads and given != room:
            written[target_axis] = length(operate("min", given, room))
        if written[target_axis] == ONE:  # no longer walked, so its partner must not be
            read[source_axis] = ONE
    return replace(source, extents=tuple(read)), replace(target, extents=tuple(written))


def _lengthened(source: Region, axis: int, wanted: Expr) -> Expr:
    """The extent of a slice that is read to a tile's length, as far as its buffer goes."""
    name = source.buffer.name
    warn(
        f"this slice of `{name}` has {plain(source.extents[axis])} elements where the tile has {plain(wanted)}, so the "
        f"rest of the tile gets those that follow in `{name}`. To copy the slice alone, slice the tile too",
        current().location,
    )
    if source.buffer.scope == "global":
        return wanted
    return length(operate("min", wanted, source.buffer.shape[axis] - source.origin[axis]))


def _source_leads(source: Region, target: Region) -> bool:
    """Whether the source's extents say how much is copied. Those of the more private side do."""
    return _PRIVACY[source.buffer.scope] >= _PRIVACY[target.buffer.scope]


def _is_cut_by_buffer(side: Region, axis: int, wanted: Expr) -> bool:
    """Whether a slice is shorter than a constant length only because its buffer ends there."""
    facts, extent = current().facts, side.extents[axis]
    if not (isinstance(wanted, Const) and isinstance(extent, Const) and extent.value < wanted.value):
        return False
    return facts.proves(side.origin[axis] + extent >= side.buffer.shape[axis])


def _without_masks_of_one(src: Operand, dst: Operand) -> tuple[Operand, Operand, Expr]:
    """Where a slice of run-time length meets an axis of one element, takes its first, if it has any."""
    if not (isinstance(src, Array) and isinstance(dst, Array)) or len(src.region.shape) == len(dst.region.shape):
        return src, dst, TRUE
    read, written, lengths = list(src.region.extents), list(dst.region.extents), []
    for source_axis, target_axis in zip(reversed(src.axes), reversed(dst.axes), strict=False):
        given, room = read[source_axis], written[target_axis]
        is_masked_load = room == ONE and not isinstance(given, Const)
        is_masked_store = given == ONE and not isinstance(room, Const) and _source_leads(src.region, dst.region)
        if is_masked_load or is_masked_store:
            lengths.append(given if is_masked_load else room)
            read[source_axis] = written[target_axis] = ONE
    if not lengths:
        return src, dst, TRUE
    source, target = replace(src.region, extents=tuple(read)), replace(dst.region, extents=tuple(written))
    is_present = current().facts.simplify(all_of(*(it > 0 for it in lengths)))
    return Array(source, src.axes), Array(target, dst.axes), is_present


def _operand(value: object) -> Operand:
    if not isinstance(value := as_place(value), Array | Element):
        raise CompileError(
            f"a buffer, a slice or a point of one is needed here, not {value!r}",
            "a point is an element, such as `A[i, j]`, with no arithmetic on its value",
        )
    return value


def _view(point: Operand, box: Operand) -> Region:
    if isinstance(point, Array):
        return point.region
    assert isinstance(box, Array)
    rank = len(point.origin)
    extents = box.region.extents if len(box.region.extents) <= rank else box.region.shape
    if len(extents) > rank:
        raise CompileError(
            f"a point of `{point.storage.name}` has {rank} axes, too few to start a box of shape {box.shape}",
            "nothing is flattened: index the elements in a T.Parallel loop",
        )
    origin = tuple(current().pin(start, "start") for start in point.origin)
    return Region(point.storage, origin, (ONE,) * (rank - len(extents)) + extents)
