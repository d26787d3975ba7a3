"""Views of a buffer, which exist only while tracing. Each access to one becomes accesses to the buffer under it.

A view is no Buffer, so the type checker keeps it out of the IR. An operation that takes only buffers calls `as_buffer`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from pytile.errors import CompileError
from pytile.ir.dtypes import INT64, UINT8, DType
from pytile.ir.expressions import (
    ONE,
    TRUE,
    Address,
    Box,
    Buffer,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Shaped,
    View,
    all_of,
    cast,
    memory_of,
)
from pytile.ir.records import record
from pytile.ir.statements import Invoke, Store
from pytile.ir.walk import variables
from pytile.language.core.bits import bits_of, from_bits, joined
from pytile.language.core.guards import guarded
from pytile.language.core.promotion import convert, operate, reinterpreted, select
from pytile.language.core.trace import LOOPS, current
from pytile.language.core.values import Index, plain

Position = tuple[Expr, ...]
Storage: TypeAlias = "Buffer | ReindexedView | RecastView"


@record(eq=False, kw_only=True)
class BufferView(Shaped):
    under: Storage


@record(eq=False, kw_only=True)
class ReindexedView(BufferView):
    """The same elements at other indices. A global one is guarded by its own shape."""

    place: Callable[[Position], Position]


@record(eq=False, kw_only=True)
class PointerView(ReindexedView):
    """A tensor at an address."""

    address: Expr


@record(eq=False, kw_only=True)
class RecastView(BufferView):
    """The same bits as another dtype, the lowest first. Only the length of the last axis changes."""

    @property
    def parts(self) -> int:
        """How many of its elements fit in one of the buffer under it; 0 if its own are the wider."""
        return self.under.dtype.width // self.dtype.width


class Range(NamedTuple):
    min: Index
    extent: Index


@record()
class Region(Box[Storage]):
    """A box of a buffer or of a view. To a program it is a slice's `region`, which holds a Range for each axis."""

    def __getitem__(self, axis: int) -> Range:
        return Range(plain(self.origin[axis]), plain(self.extents[axis]))

    def __len__(self) -> int:
        return len(self.extents)

    def in_buffer(self) -> View:
        """As an operand of a statement."""
        return View(as_buffer(self.buffer), self.origin, self.extents)


def as_buffer(storage: Storage) -> Buffer:
    if isinstance(storage, Buffer):
        return storage
    raise CompileError(
        f"`{storage.name}` is a view, a packed array or a tensor opened from a pointer, which this cannot take",
        "use its elements, or T.copy it to an ordinary buffer",
    )


def reindexed(under: Storage, shape: Position, place: Callable[[Position], Position]) -> ReindexedView:
    return ReindexedView(under.name, shape, under.dtype, under.scope, location=under.location, under=under, place=place)


def recast(under: Storage, shape: Position, dtype: DType) -> RecastView:
    return RecastView(under.name, shape, dtype, under.scope, location=under.location, under=under)


def at_address(address: Expr, shape: Position, dtype: DType, strides: Position | None, alignment: int) -> PointerView:
    """`alignment` is a number of bytes that is known to divide the address."""
    first = address // alignment * (alignment // dtype.bytes)

    def place(at: Position) -> Position:
        return (first + offset(at, tensor.pitches, INT64),)

    tensor = PointerView(
        "tensor", shape, dtype, "global", strides, under=memory_of(dtype), place=place, address=address
    )
    return tensor


def in_bytes(shape: Position, strides: Position | None) -> tuple[Position, Position | None]:
    """The shape and strides of the bytes that hold a tensor of 4-bit elements."""
    counts = (*shape[-1:], *(strides or ())[:-1])
    if not shape or any(isinstance(n, Const) and n.value % 2 for n in counts) or (strides and strides[-1] != ONE):
        raise CompileError(
            "4-bit elements lie two to a byte, so their rows must be contiguous, and whole bytes long",
            "make the last axis and the other strides even, and the last stride 1",
        )
    halved = None if strides is None else (*(operate("//", n, 2) for n in strides[:-1]), ONE)
    return (*shape[:-1], operate("//", shape[-1], 2)), halved


def unpacked(tensor: Buffer) -> RecastView:
    """A tensor of 4-bit elements, reached through its bytes."""
    shape, strides = in_bytes(tensor.shape, tensor.strides)
    stored = Buffer(f"{tensor.name}_bytes", shape, UINT8, "global", strides, tensor.location, base=tensor)
    return RecastView(tensor.name, tensor.shape, tensor.dtype, "global", tensor.strides, under=stored)


def owner(buffer: Storage) -> Buffer | PointerView:
    """Two buffers share elements only if they have one owner. Tensors at two addresses are taken to be apart."""
    if isinstance(buffer, Buffer):
        return buffer.root
    return buffer if isinstance(buffer, PointerView) else owner(buffer.under)


def offset(at: Position, pitches: Position, dtype: DType) -> Expr:
    return sum((cast(i, dtype) * pitch for i, pitch in zip(at, pitches, strict=True)), Const(0, dtype))


def resolved(buffer: Storage, at: Position) -> tuple[Buffer | RecastView, Position, Expr]:
    """Where an element has been moved to, and the guard that its new place no longer implies."""
    if not isinstance(buffer, ReindexedView):
        return buffer, at, TRUE
    under, position, guard = resolved(buffer.under, tuple(map(current().facts.simplify, buffer.place(at))))
    return under, position, all_of(inside(buffer, at), guard)


def inside(buffer: Storage, at: Position) -> Expr:
    tests = [test for i, n in zip(at, buffer.shape, strict=True) for test in (i >= 0, i < n)]
    return all_of(*(test for test in tests if buffer.scope == "global" and not current().facts.proves(test)))


def safe_value(buffer: Storage) -> Expr | None:
    """What the author wants a load outside it to give."""
    draft = current().draft
    return draft.safe_values.get(owner(buffer)) if draft else None


def load(buffer: Storage, at: Position) -> Expr:
    value, safe = _load(buffer, at), safe_value(buffer)
    if isinstance(buffer, BufferView) and (draft := current().draft):  # the IR does not show the view's own bounds
        draft.needs_early_safe_value.add(owner(buffer))
    return value if safe is None else select(inside(buffer, at), value, convert(safe, value.dtype))


def _load(buffer: Storage, at: Position) -> Expr:
    buffer, at, guard = resolved(buffer, at)
    value = _load_recast(buffer, at) if isinstance(buffer, RecastView) else Load(buffer, at)
    return value if guard == TRUE else select(guard, value, convert(0, value.dtype))


def store(buffer: Storage, at: Position, value: Expr) -> None:
    buffer, at, guard = resolved(buffer, at)
    with guarded(guard):
        if isinstance(buffer, RecastView):
            _store_recast(buffer, at, value)
        elif (reducer := current().reducers.get(buffer)) is not None:
            reducer.assign(at, value)
        elif buffer.scope == "local" and (choice := _choice_to_keep(Load(buffer, at), value)) is not None:
            # A compaction's cursor lies past the end of a full array, where C++ forbids even a store of what is there.
            with guarded(choice.condition):
                current().emit(Store(buffer, at, cast(choice.then, buffer.dtype)))
        else:
            current().emit(Store(buffer, at, value))


def _choice_to_keep(old: Load, value: Expr) -> Select | None:
    """The choice, if the value is a new one or else `old`. A narrow integer may have been widened on the way."""
    if isinstance(value, Cast) and old.dtype.is_integer and value.value.dtype.is_integer:
        value = value.value if value.value.dtype.bits >= old.dtype.bits else value
    return value if isinstance(value, Select) and value.otherwise == cast(old, value.dtype) else None


def _holder(buffer: RecastView, at: Position) -> tuple[Position, Expr]:
    """The underlying element that holds a narrower one, and the first of its bits there."""
    return (*at[:-1], at[-1] // buffer.parts), at[-1] % buffer.parts * buffer.dtype.width


def _pieces(buffer: RecastView, at: Position) -> list[Position]:
    """The underlying elements that make up one that is at least as wide."""
    count = buffer.dtype.width // buffer.under.dtype.width
    return [at] if count == 1 else [(*at[:-1], at[-1] * count + n) for n in range(count)]


def _load_recast(buffer: RecastView, at: Position) -> Expr:
    under = buffer.under
    if buffer.parts == 1:
        return reinterpreted(_load(under, at), buffer.dtype)
    if not buffer.parts:
        return joined([_load(under, piece) for piece in _pieces(buffer, at)], buffer.dtype)
    holder, shift = _holder(buffer, at)
    bits = bits_of(_load(under, holder), under.dtype)
    return from_bits(operate(">>", bits, convert(shift, bits.dtype)), buffer.dtype)


def _store_recast(buffer: RecastView, at: Position, value: Expr) -> None:
    trace, under = current(), buffer.under
    at = tuple(trace.pin(index, "index") for index in at)
    if buffer.parts == 1:
        store(under, at, reinterpreted(value, under.dtype))
    elif not buffer.parts:
        bits = trace.let(bits_of(value, buffer.dtype), "bits")
        for n, piece in enumerate(_pieces(buffer, at)):
            store(under, piece, from_bits(operate(">>", bits, n * under.dtype.width), under.dtype))
    else:
        holder, shift = _holder(buffer, at)
        bits = bits_of(value, under.dtype)
        ones = convert((1 << buffer.dtype.width) - 1, bits.dtype)
        mask, bits = (operate("<<", it, convert(shift, bits.dtype)) for it in (ones, bits))
        _store_bits(under, holder, mask, bits)


def _require_known_writer(fragment: Storage, at: Position) -> None:
    """Stores to parts of one element must be serialized, which the compiler can do only if it sees the conflict."""
    trace = current()
    counters = {var for scope in trace.scope.outwards() if scope.kind in LOOPS for var in scope.counters}
    if any(not variables(trace.facts.expand(index)) <= counters for index in at):
        raise CompileError(
            f"a narrower view of the fragment `{fragment.name}` is stored to at an index that is not made of loop "
            "variables, so two threads might change one element at once",
            "view a shared buffer instead",
        )


def _store_bits(buffer: Storage, at: Position, mask: Expr, bits: Expr) -> None:
    if buffer.scope == "fragment":
        _require_known_writer(buffer, at)
    if buffer.scope in ("fragment", "local"):
        old = bits_of(load(buffer, at), buffer.dtype)
        kept = operate("&", old, operate("^", mask, convert(-1, mask.dtype)))
        store(buffer, at, from_bits(operate("|", kept, bits), buffer.dtype))
        return
    # Another thread may be storing the rest of the byte.
    buffer, at, guard = resolved(buffer, at)
    with guarded(guard if guard != TRUE else inside(buffer, at)):
        current().emit(Invoke("store_bits", (Address(as_buffer(buffer), at), mask, bits)))
