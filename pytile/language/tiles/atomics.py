"""Atomic operations on global and shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from pytile.errors import CompileError
from pytile.ir.expressions import ONE, TRUE, Const, Expr
from pytile.ir.statements import Atomic, MemoryOrder
from pytile.ir.walk import variables
from pytile.language.control.loops import distributed
from pytile.language.core.arrays import Array, Element
from pytile.language.core.guards import guarded
from pytile.language.core.hints import Hints, read_annotations
from pytile.language.core.lanes import from_lanes
from pytile.language.core.operands import as_place, as_source, first_element
from pytile.language.core.promotion import convert, operate
from pytile.language.core.serial_loops import counted, each_position, length
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import current
from pytile.language.core.values import Scalar, Value, converted
from pytile.language.core.views import Position, Storage, as_buffer, load, resolved
from pytile.language.storage.allocation import scratch_var
from pytile.language.tiles.copies import Operand, paired

_Update = Literal["add", "max", "min", "or"]

_ORDERS: dict[str | None, MemoryOrder] = {
    None: "relaxed", "relaxed": "relaxed", "consume": "acquire", "acquire": "acquire",
    "release": "release", "acq_rel": "acq_rel", "seq_cst": "seq_cst",
}  # fmt: skip


def atomic_add(
    dst: Operand,
    value: Scalar | Tile,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Hints = None,
) -> Any:
    """Adds to an element, once for each thread or parallel iteration; `return_prev` gives its old value.

    If either operand is a buffer or a slice, the block adds each element once, pairing them as T.copy does.
    """
    return _update("add", dst, value, _annotated(memory_order, annotations), return_prev)


def atomic_max(
    dst: Operand,
    value: Scalar | Tile,
    memory_order: str | None = None,
    return_prev: bool = False,
    annotations: Hints = None,
) -> Any:
    """Like T.atomic_add, but keeps the larger value."""
    return _update("max", dst, value, _annotated(memory_order, annotations), return_prev)


def atomic_min(
    dst: Operand,
    value: Scalar | Tile,
    memory_order: str | None = None,
    return_prev: bool = False,
    annotations: Hints = None,
) -> Any:
    """Like T.atomic_add, but keeps the smaller value."""
    return _update("min", dst, value, _annotated(memory_order, annotations), return_prev)


def atomic_or(dst: Operand, value: Scalar | Tile, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Like T.atomic_add, but sets the bits of an integer that `value` has."""
    return _update("or", dst, value, memory_order, return_prev)


def atomic_addx2(dst: Operand, value: Operand, return_prev: bool = False) -> Any:
    """Adds two adjacent elements, given the first of each pair. Each addition is atomic by itself."""
    return _add_adjacent(dst, value, 2, return_prev)


def atomic_addx4(dst: Operand, value: Operand, return_prev: bool = False) -> Any:
    """Adds four adjacent elements, given the first of each four. Each addition is atomic by itself."""
    return _add_adjacent(dst, value, 4, return_prev)


def atomic_load(src: Operand, memory_order: str = "seq_cst") -> Value:
    """Reads an element that other blocks may be writing."""
    element, order = first_element(src), _order(memory_order, ("release", "acq_rel"))
    return _old_value("load", _memory(element), element.position, None, order)


def atomic_store(dst: Operand, src: Scalar, memory_order: str = "seq_cst") -> None:
    """Writes an element that other blocks may be reading."""
    element, order = first_element(dst), _order(memory_order, ("acquire", "acq_rel"))
    _emit("store", _memory(element), element.position, converted(src, element.storage.dtype), order)


def _annotated(memory_order: str | None, annotations: Hints) -> str | None:
    """An annotation may give the order too, by its number in C++."""
    given: Any = read_annotations(annotations).get("memory_order")
    numbered = dict(enumerate(filter(None, _ORDERS)))
    return memory_order or numbered.get(given, given)


def _emit(
    op: _Update | Literal["store"],
    buffer: Storage,
    at: Position,
    value: Expr,
    order: MemoryOrder,
    of_tile: bool = False,
) -> None:
    buffer, at, guard = resolved(buffer, at)
    with guarded(guard):
        current().emit(Atomic(op, as_buffer(buffer), at, value, None, order, of_tile=of_tile))


def _old_value(
    op: _Update | Literal["load"], buffer: Storage, at: Position, value: Expr | None, order: MemoryOrder
) -> Value:
    trace = current()
    result = trace.variable("loaded" if op == "load" else "previous", buffer.dtype)
    buffer, at, guard = resolved(buffer, at)
    if guard == TRUE:
        trace.emit(Atomic(op, as_buffer(buffer), at, value, result, order))
        return Value(result)
    kept = scratch_var("found", buffer.dtype, 0)
    with guarded(guard):
        trace.emit(Atomic(op, as_buffer(buffer), at, value, result, order))
        kept.store(Value(result))
    outer = trace.let(kept.expr, result.name)
    trace.effect_results |= variables(outer)
    return Value(outer)


def _order(name: str | None, barred: tuple[MemoryOrder, ...] = ()) -> MemoryOrder:
    allowed = [key for key, order in _ORDERS.items() if order not in barred]
    if name not in allowed:
        raise CompileError(
            f"this atomic cannot have the memory order {name!r}", f"choose from {', '.join(filter(None, allowed))}"
        )
    return _ORDERS[name]


def _element(value: object) -> Element:
    if not isinstance(value, Element):
        raise CompileError(f"this atomic works on one element of a buffer, not on {value!r}", "index it, as in `A[i]`")
    return value


def _memory(target: Operand) -> Storage:
    buffer = target.region.buffer if isinstance(target, Array) else target.storage
    if buffer.dtype.is_packed or buffer.dtype.lanes > 1:
        raise CompileError(f"there is no atomic for {buffer.dtype}", "T.view the buffer in a dtype of 32 bits")
    if buffer.scope not in ("global", "shared"):
        raise CompileError(
            f"an atomic works on global or shared memory, but `{buffer.name}` is a {buffer.scope} buffer",
            "use an ordinary assignment, or allocate it with T.alloc_shared",
        )
    return buffer


def _update(
    op: _Update, dst: Operand, value: Scalar | Tile, memory_order: str | None, return_prev: bool
) -> Value | None:
    order, dst, value = _order(memory_order), as_place(dst), as_source(value)
    buffer = _memory(dst if isinstance(dst, Array) else _element(dst))
    if op == "or" and buffer.dtype.is_float:
        raise CompileError(f"there is no atomic or for {buffer.dtype}", "T.view the buffer as integers")
    if buffer.dtype.bits < (16 if buffer.dtype.is_float else 32):
        raise CompileError(f"there is no atomic {op} for {buffer.dtype}", "accumulate in a dtype of 32 bits")
    if isinstance(dst, Element) and not isinstance(value, Array):
        if return_prev:
            return _old_value(op, buffer, dst.position, converted(value, buffer.dtype), order)
        _emit(op, buffer, dst.position, converted(value, buffer.dtype), order)
        return None
    if return_prev:
        raise CompileError("an atomic on a tile has no one old value to return", "update single elements in T.Parallel")
    with _each_pair(dst, value) as (indices, operand):
        _emit(op, buffer, indices, convert(operand, buffer.dtype), order, of_tile=True)
    return None


@contextmanager
def _each_pair(dst: Operand, value: Scalar | Array) -> Iterator[tuple[tuple[Expr, ...], Expr]]:
    if isinstance(value, Array) or (isinstance(value, Element) and value.position):
        source, target = paired(value, dst)
        extents = tuple(length(operate("min", *pair)) for pair in zip(source.shape, target.shape, strict=True))
        with _walk(extents, is_shared=source.buffer.scope != "local") as position:
            yield target.at(position), load(source.buffer, source.at(position))
    else:
        assert isinstance(dst, Array)
        operand = current().pin(converted(value, dst.storage.dtype), "operand")
        with _walk(dst.region.shape, is_shared=True) as position:
            yield dst.region.at(position), operand


@contextmanager
def _walk(extents: tuple[Expr, ...], is_shared: bool) -> Iterator[tuple[Expr, ...]]:
    if is_shared and current().within("parallel"):
        raise CompileError("an atomic on a tile cannot be inside T.Parallel", "move it out, or update single elements")
    with distributed(extents or (ONE,)) if is_shared else each_position(extents) as position:
        yield position[: len(extents)]


def _add_adjacent(dst: Operand, value: Operand, count: int, return_prev: bool) -> Value | None:
    target, source = first_element(dst), first_element(value)
    if return_prev:
        old = [atomic_add(target.after(step), source.after(step), return_prev=True) for step in range(count)]
        return Value(from_lanes([it.expr for it in old]))
    with counted(Const(count), unroll=0) as step:  # a loop, which can be vectorized
        atomic_add(target.after(step), source.after(step))
    return None
