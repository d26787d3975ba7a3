"""Memory as one thread asks for it: loads and stores of a given width, prefetches, and tests of a whole slice."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

from pytile.errors import CompileError
from pytile.ir.dtypes import BOOL, UINT32
from pytile.ir.expressions import ONE, TRUE, ZERO, BinaryOp, Const, Expr, Scope, indices, static
from pytile.ir.expressions import all_of as conjunction
from pytile.ir.statements import Invoke
from pytile.language.core.arrays import Array, Element
from pytile.language.core.guards import branched, guarded, require
from pytile.language.core.lanes import with_lanes
from pytile.language.core.operands import as_array, as_source, first_element
from pytile.language.core.promotion import convert, operate, reinterpreted, select, truth, typed
from pytile.language.core.raw_pointers import further_on, pointer_to
from pytile.language.core.reshaping import viewed
from pytile.language.core.serial_loops import each_position
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import current
from pytile.language.core.values import Scalar, Value, condition, term
from pytile.language.core.views import Position, RecastView, Region, Storage, inside, load, store
from pytile.language.storage.allocation import scratch, scratch_var
from pytile.language.tiles.moves import WIDEST_ACCESS, by_alignment

Place = Array | Element

_MOST_TERMS = 32  # T.any_of and T.all_of test more elements than this in a loop
_EVICTION_POLICIES = (None, "evict_normal", "evict_last")


class _WideAccess:
    """Some bits from an element on. They pass through a local array, by a loop that the vectorizer makes one access."""

    def __init__(self, place: Place, bits: int, scope: Scope) -> None:
        first, trace = first_element(place), current()
        self.buffer, self.at = first.storage, tuple(trace.pin(it, "index") for it in first.position)
        self.dtype = with_lanes(UINT32, bits // UINT32.bits)
        if self.buffer.scope != scope:
            raise CompileError(
                f"this access is for {scope} memory, but `{self.buffer.name}` is a {self.buffer.scope} buffer",
                "T.ldg and T.stg take tensors, and T.lds and T.sts shared buffers",
            )
        if isinstance(self.buffer, RecastView) and self.buffer.parts > 1:  # packed elements move as their bytes
            parts = self.buffer.parts
            require(operate("==", self.at[-1] % parts, 0), f"this access must start on a byte of `{self.buffer.name}`")
            self.buffer, self.at = self.buffer.under, (*self.at[:-1], self.at[-1] // parts)
        self.count = bits // self.buffer.dtype.width
        if not self.count or self.buffer.dtype.is_packed or (self.count > 1 and not self.at):
            raise CompileError(
                f"{bits} bits are not a run of whole elements of `{self.buffer.name}`", "T.view it in another dtype"
            )
        if self.count > 1:
            require(operate("==", self.buffer.pitches[-1], 1), f"the rows of `{self.buffer.name}` must be contiguous")

    def load(self, wanted: Expr) -> Value:
        zero = convert(0, self.dtype)
        if self.count == 1:
            return Value(select(wanted, reinterpreted(load(self.buffer, self.at), self.dtype), zero))
        elements, whole = self._registers()
        if wanted != TRUE:
            store(whole, (ZERO,), zero)
        with guarded(wanted):
            self._walk(lambda buffer, at, step: store(elements, (step,), load(buffer, at)))
        return Value(current().let(load(whole, (ZERO,)), "loaded"))

    def store(self, value: Scalar | Tile, wanted: Expr) -> None:
        bits = typed(term(value))
        if self.dtype == UINT32 and not bits.dtype.is_float and bits.dtype.lanes == 1:
            bits = convert(bits, UINT32)
        if bits.dtype.width != self.dtype.width or bits.dtype.is_float:
            raise CompileError(f"this stores a {self.dtype}, not a {bits.dtype}", "get at the bits with T.reinterpret")
        with guarded(wanted):
            if self.count == 1:
                store(self.buffer, self.at, reinterpreted(bits, self.buffer.dtype))
                return
            elements, whole = self._registers()
            store(whole, (ZERO,), reinterpreted(bits, self.dtype))
            self._walk(lambda buffer, at, step: store(buffer, at, load(elements, (step,))))

    def _registers(self) -> tuple[Storage, Storage]:
        elements = scratch("staged", self.count, self.buffer.dtype, "local").storage
        return elements, viewed(elements, (ONE,), self.dtype)

    def _walk(self, move: Callable[[Storage, Position, Expr], None]) -> None:
        """An access that is not aligned, or that runs on into the next row, goes an element at a time."""
        facts, buffer, count, (*outer, column) = current().facts, self.buffer, self.count, self.at
        run = math.gcd(count, max(WIDEST_ACCESS // buffer.dtype.bytes, 1))
        carries = bool(outer) and buffer.strides is None
        in_row = (column >= 0, column + count <= buffer.shape[-1]) if carries else ()
        is_aligned = operate("==", column % run, 0)
        start = column if facts.proves(is_aligned) else column // run * run
        is_regular = facts.simplify(conjunction(is_aligned, *in_row))

        def at_once(region: Region) -> None:
            with each_position(indices(count)) as (step,):
                move(region.buffer, (*outer, start + step), step)

        def one_by_one() -> None:
            with each_position(indices(count)) as (step,):
                at = further_on(list(self.at), buffer.shape, step) if carries else (*outer, column + step)
                move(buffer, tuple(at), step)

        branched(is_regular, lambda: by_alignment(at_once, Region.whole(buffer)), one_by_one)


def _wanted(pred: Scalar | None) -> Expr:
    return TRUE if pred is None else current().pin(condition(pred), "wanted")


def _loader(bits: int, scope: Scope) -> Callable[..., Value]:
    def function(src: Place, pred: Scalar | None = None) -> Value:
        """Loads that many bits from an element on, as a uint32 or a vector of them. Where `pred` fails, it gives 0."""
        return _WideAccess(src, bits, scope).load(_wanted(pred))

    return function


def _storer(bits: int, scope: Scope) -> Callable[..., None]:
    def function(dst: Place, value: Scalar | Tile, pred: Scalar | None = None) -> None:
        """Stores that many bits from an element on, given as a uint32 or a vector, unless `pred` fails."""
        _WideAccess(dst, bits, scope).store(value, _wanted(pred))

    return function


ldg32, ldg64, ldg128, ldg256 = (_loader(bits, "global") for bits in (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = (_storer(bits, "global") for bits in (32, 64, 128, 256))
lds32, lds64, lds128 = (_loader(bits, "shared") for bits in (32, 64, 128))
sts32, sts64, sts128 = (_storer(bits, "shared") for bits in (32, 64, 128))


def __ldg(load_or_buf: Place, index: Any = None) -> Value:
    """An ordinary load of `x[i]`, or of `x` at `index`."""
    if isinstance(load_or_buf, Value):
        return +load_or_buf
    if index is None:
        raise CompileError(f"T.__ldg reads one element, not {load_or_buf!r}", "index it, as in T.__ldg(x[i])")
    return Value(as_array(load_or_buf, "the source of T.__ldg")[index].expr)


def prefetch_l1(addr: Place) -> None:
    """Fetches the cache line of an element of a tensor into L1. Outside the tensor it does nothing."""
    _prefetch("prefetch_l1", addr)


def prefetchu_l1(addr: Place) -> None:
    """Like T.prefetch_l1, into the cache for uniform loads."""
    _prefetch("prefetchu_l1", addr)


def prefetch_l2(addr: Place, eviction_policy: str | None = None) -> None:
    """Like T.prefetch_l1, into L2, where "evict_last" asks that the line be kept."""
    if eviction_policy not in _EVICTION_POLICIES:
        raise CompileError(f"a prefetch has no policy {eviction_policy!r}", f"choose from {_EVICTION_POLICIES}")
    _prefetch("prefetch_l2", addr, ("true",) if eviction_policy == "evict_last" else ())


def _prefetch(name: str, place: Place, template: tuple[str, ...] = ()) -> None:
    element = first_element(place)
    if element.storage.scope == "local":  # it is in registers, unless its address is taken
        return
    if element.storage.scope != "global":
        raise CompileError(f"`{element.storage.name}` is not behind a cache", "prefetch an element of a tensor")
    pointer = pointer_to(element.storage, element.position, ZERO, "r")
    with guarded(conjunction(pointer.inside, inside(pointer.address.buffer, pointer.address.indices))):
        current().emit(Invoke(name, (pointer.address,), template))


def any_of(buffer: Place | Tile) -> Value:
    """Whether any element of a buffer or a slice is nonzero. Each thread reads them all."""
    return _tested("or", buffer)


def all_of(buffer: Place | Tile) -> Value:
    """Whether every element of a buffer or a slice is nonzero. Each thread reads them all."""
    return _tested("and", buffer)


def _tested(op: BinaryOp, place: Place | Tile) -> Value:
    if isinstance(place, Element):
        return Value(condition(place))
    region = as_array(as_source(place), "what T.any_of or T.all_of tests").region
    identity = convert(op == "and", BOOL)

    def joined(so_far: Expr, position: Position) -> Expr:
        return operate(op, so_far, truth(load(region.buffer, region.at(position))))

    sizes = [static(size) if isinstance(size, Const) else _MOST_TERMS + 1 for size in region.shape]
    if math.prod(sizes) <= _MOST_TERMS:  # an expression may stand where the device skips it, as after `and`
        positions = (indices(*position) for position in product(*map(range, sizes)))
        return Value(current().facts.simplify(reduce(joined, positions, identity)))
    found = scratch_var("found", BOOL, Value(identity))
    with each_position(region.shape) as position:
        found.store(Value(joined(found.expr, position)))
    return Value(current().let(found.expr, "found"))
