"""The loops that store a tile expression."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pytile.errors import CompileError
from pytile.ir.expressions import ONE, ZERO, Buffer, Const, Expr, Load, Scope, Var, static
from pytile.ir.statements import Copy, Fill, Parallel
from pytile.ir.walk import loads, variables
from pytile.language.core.buffers import allocate
from pytile.language.core.constants import stored
from pytile.language.core.promotion import check_convertible, typed
from pytile.language.core.serial_loops import each_position, loop_extent
from pytile.language.core.tile_expressions import TileExpression, is_equal, places, shown
from pytile.language.core.trace import Assignment, current
from pytile.language.core.views import BufferView, Position, Region, load, safe_value, store


def view_expression(region: Region, axes: tuple[int, ...]) -> TileExpression:
    sizes = tuple(region.extents[axis] for axis in axes)
    walked = tuple(place for place in places(sizes) if place != ZERO)
    return TileExpression(sizes, load(region.buffer, region.at(walked)), is_view=True)


def evaluated(value: TileExpression) -> Region:
    """A new buffer that holds its elements. It takes the first name that it is given."""
    if not all(isinstance(size, Const) for size in value.sizes):
        raise CompileError(
            f"the values of {value!r} must be kept in registers, but that shape is known only at run time",
            "use slices of constant length, or assign the expression straight to a buffer that it does not read",
        )
    formula = value.formula
    scope: Scope = "local" if _is_thread_level(formula) or _depends_on_thread(formula) else "fragment"
    held = Region.whole(allocate(tuple(map(static, value.sizes)), typed(formula).dtype, scope))
    assign(held, tuple(range(len(value.sizes))), value)
    return held


def assign(target: Region, axes: tuple[int, ...], value: TileExpression, source: Region | None = None) -> None:
    """All of the value is read before any of the target is written. `source` says that it is a plain copy of that."""
    sizes = tuple(target.extents[axis] for axis in axes)
    pairs = zip(reversed(value.sizes), (*reversed(sizes), *[ONE] * len(value.sizes)), strict=False)
    if not all(given == ONE or is_equal(given, room) for given, room in pairs):
        raise CompileError(
            f"a tile of shape {shown(value.sizes)} cannot fill shape {shown(sizes)} of `{target.buffer.name}`",
            "an assignment needs equal shapes, or axes of 1 on its right. `v[:, None]` makes a column of `v`",
        )
    check_convertible(value.formula.dtype, target.buffer.dtype)
    if ZERO in sizes:
        return
    overlaps = _may_overwrite_operand(target, axes, value.formula)
    is_update = overlaps or not set(loads(value.formula)).isdisjoint(loads(view_expression(target, axes).formula))
    if overlaps:
        if not all(isinstance(size, Const) for size in value.sizes):
            raise CompileError(
                f"this may read and write overlapping parts of `{target.buffer.name}`, so the values must pass through "
                f"registers, but their shape {shown(value.sizes)} is known only at run time",
                "use slices of constant length, or go by way of another buffer",
            )
        held = evaluated(value)
        current().name(held.buffer, "held")
        value, source = view_expression(held, tuple(range(len(held)))), source and held
    value = value.checked()
    with _loop(target, value, source, is_update and target.buffer.scope in ("shared", "global")) as steps:
        walked = dict(zip(target.axes, steps, strict=False))
        element = value.at(tuple(walked.get(axis, ZERO) for axis in axes))
        store(target.buffer, target.at(steps[: len(target.axes)]), stored(element, target.buffer.dtype))


def _is_thread_level(formula: Expr) -> bool:
    return current().within("parallel") or any(it.buffer.scope == "local" for it in loads(formula))


def _depends_on_thread(formula: Expr) -> bool:
    trace = current()
    thread, whole = trace.require_kernel().thread, trace.facts.expand(formula)
    return thread in variables(whole) and thread in variables(trace.facts.simplify(whole))


@contextmanager
def _loop(target: Region, value: TileExpression, source: Region | None, is_update: bool) -> Iterator[Position]:
    """A parallel loop, which the end of the kernel makes serial if the threads turn out to disagree on it."""
    trace = current()
    assignments = trace.require_kernel().assignments
    if target.buffer.scope == "local" or _is_thread_level(value.formula):
        with each_position(target.shape) as position:
            yield position
        if is_update and position and isinstance(position[0], Var):
            assignments[position[0]] = Assignment(trace.scope.threads, is_update, is_parallel=False)
        return
    extents = tuple(map(loop_extent, target.shape or (ONE,)))
    with trace.block("parallel") as scope:
        counters = tuple(trace.count(trace.variable("ijk"[axis % 3], n.dtype), n) for axis, n in enumerate(extents))
        yield counters
    trace.emit(Parallel(counters, extents, scope.block))
    shortcut = _as_one_statement(target, value, source)
    assignments[counters[0]] = Assignment(trace.scope.threads, is_update, shortcut=shortcut)


def _as_one_statement(target: Region, value: TileExpression, source: Region | None) -> Copy | Fill | None:
    if isinstance(target.buffer, BufferView):
        return None
    if not value.sizes and not value.reads_memory:
        return Fill(target.in_buffer(), value.formula)
    is_plain = source and isinstance(source.buffer, Buffer) and safe_value(source.buffer) is None
    return Copy(source.in_buffer(), target.in_buffer()) if source and is_plain else None


def _may_overwrite_operand(target: Region, axes: tuple[int, ...], formula: Expr) -> bool:
    """Whether an element may read one of the target's, other than the one that it replaces."""
    trace, own = current(), view_expression(target, axes)
    facts = trace.facts
    for place, size in zip(places(own.sizes), own.sizes, strict=True):
        facts = facts.counting(place, size) if isinstance(place, Var) else facts

    def is_harmless(read: Load, written: Load) -> bool:
        if read.buffer.root is not written.buffer.root:
            are_tensors = read.buffer.scope == written.buffer.scope == "global"
            return not (are_tensors and {read.buffer.root, written.buffer.root} & trace.may_overlap)
        if read.buffer is not target.buffer:
            return False
        sides = zip(read.indices, target.origin, target.extents, strict=True)
        is_apart = any(facts.proves(at < start) or facts.proves(at >= start + n) for at, start, n in sides)
        return is_apart or all(map(is_equal, read.indices, written.indices))

    return not all(is_harmless(read, written) for read in loads(formula) for written in loads(own.formula))
