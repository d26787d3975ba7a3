"""Sorting and selection along an axis, written as parallel loops and reductions. Ties go to the lower index."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import overload

from pytile.errors import CompileError
from pytile.ir.dtypes import DTYPES, FLOAT8_E4M3_FNUZ, FLOAT8_E5M2_FNUZ, INT32, UINT32
from pytile.language.control.branches import if_then_else
from pytile.language.control.loops import distributed
from pytile.language.core.arrays import Array, static_shape
from pytile.language.core.dtypes import DTypeLike
from pytile.language.core.operands import as_array, as_source, in_place, new_result
from pytile.language.core.serial_loops import counted
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Value, extents, index, static_int
from pytile.language.scalars import maths
from pytile.language.scalars.conversions import cast
from pytile.language.storage.allocation import scratch
from pytile.language.tiles.copies import fill
from pytile.language.tiles.reductions import Output, as_output, axis_of, check_reduced_shape, reduce_min
from pytile.language.tiles.sort_keys import Order, unsigned

At = tuple[Index, ...]
Ranked = Callable[[At], tuple[Value, Value]]  # the key and the tag of the element that belongs at a position

_SORTABLE = (*DTYPES, FLOAT8_E4M3_FNUZ, FLOAT8_E5M2_FNUZ)


def reduce_argmax(buffer: Tile, out: Output = None, dim: int = -1) -> Array:
    """The index of the first largest element along `dim`, or of the first NaN. `out` is as a reduction's."""
    return _first("T.reduce_argmax", buffer, out, dim, largest=True)


def reduce_argmin(buffer: Tile, out: Output = None, dim: int = -1) -> Array:
    """Like T.reduce_argmax, for the first smallest element, or the first NaN."""
    return _first("T.reduce_argmin", buffer, out, dim, largest=False)


@overload
def topk(src: Tile, *, dim: int = ..., largest: bool = ..., k: int) -> tuple[Array, Array]: ...
@overload
def topk(
    src: Tile, values: Array | None = ..., indices: Array | None = ..., dim: int = ..., largest: bool = ...
) -> None: ...
def topk(
    src: Tile,
    values: Array | None = None,
    indices: Array | None = None,
    dim: int = -1,
    largest: bool = True,
    k: int | None = None,
) -> tuple[Array, Array] | None:
    """The first k elements of T.sort(descending=largest), where k is the outputs' length along `dim`.

    Given `k` in place of outputs, it returns new fragments of the values and the indices.
    """
    rows, given = _Rows("T.topk", src, dim), indices if values is None else values
    if k is not None and given is None:
        if not 0 < (k := static_int(k, "`k`")) <= rows.length:
            raise CompileError(f"T.topk cannot take {k} of {rows.length} elements", f"pass a k from 1 to {rows.length}")
        results = (
            new_result("values", rows.with_length(k), rows.dtype),
            new_result("indices", rows.with_length(k), INT32),
        )
        rows.write_first(k, *results, bool(static_int(largest, "`largest`")))
        return results
    if k is not None or given is None or isinstance(given, int):
        raise CompileError(
            "T.topk needs either outputs or `k`, by name",
            "write `values, indices = T.topk(x, k=4)`, or pass `values`, `indices` or both, of length k along `dim`",
        )
    shape = static_shape(as_array(given, "an output of T.topk"), "an output of T.topk")
    count = shape[rows.axis] if len(shape) == len(rows.shape) else 0
    if not 0 < count <= rows.length:
        raise CompileError(
            f"T.topk along axis {rows.axis} of {rows.shape} cannot fill `{given.name}`, which has shape {shape}",
            f"give the outputs the input's shape, but with k along that axis, from 1 to {rows.length}",
        )
    rows.write_first(count, values, indices, bool(static_int(largest, "`largest`")))
    return None


def sort(
    src: Tile, values: Array | None = None, indices: Array | None = None, dim: int = -1, descending: bool = False
) -> None:
    """A stable sort along `dim`, in which NaN is the largest. With neither output, it sorts `src` in place."""
    rows = _Rows("T.sort", src, dim)
    values = in_place(src, "T.sort", "values") if values is None and indices is None else values
    rows.write_first(rows.length, values, indices, bool(static_int(descending, "`descending`")))


def _first(name: str, src: Tile, given: Output, dim: int, largest: bool) -> Array:
    rows = _Rows(name, src, dim)
    shape = rows.shape[: rows.axis] + rows.shape[rows.axis + 1 :]
    out = new_result("indices", shape or (1,), INT32) if given is None else as_output(given)
    check_reduced_shape(rows.shape, rows.axis, out)
    rows.check_output(out, is_indices=True)
    order = Order(rows.dtype, rows.length, largest, nan_first=True, keeps_values=False)
    words, least = rows.packed(order, 1)[0], rows.tile("least", 1, UINT32)
    reduce_min(words, least, rows.axis)
    with rows.each(1) as at:
        place = at if len(out.shape) == len(at) else at[: rows.axis] + at[rows.axis + 1 :]
        out[place] = least[at] & ((1 << order.tag_bits) - 1)
    return out


class _Rows:
    """A tile, as rows that run along one of its axes."""

    def __init__(self, operation: str, tile: Tile, dim: int) -> None:
        src = as_array(as_source(tile), f"the input of {operation}")
        self._operation, self._src, self.dtype = operation, src, src.storage.dtype
        self.shape, self.axis = static_shape(src, f"the input of {operation}"), axis_of(dim, src)
        self.length = self.shape[self.axis]
        self._check_scope(src)
        if current().within("parallel"):
            raise CompileError(f"{operation} cannot be inside T.Parallel", "call it once, on a tile of all the rows")
        if src.storage.dtype not in _SORTABLE:
            raise CompileError(f"{operation} cannot order {src.dtype}", "T.copy it to a tile of float32 or int32 first")

    def check_output(self, out: Array, is_indices: bool) -> None:
        self._check_scope(out)
        if is_indices and not (out.storage.dtype.is_integer and self.length - 1 <= out.storage.dtype.largest):
            raise CompileError(
                f"`{out.name}` is {out.dtype}, which cannot hold indices up to {self.length - 1}", "make it int32"
            )

    def write_first(self, count: int, values: Array | None, indices: Array | None, descending: bool) -> None:
        """Stores the first `count` elements of each sorted row. All of the input is read before that."""
        for out in (it for it in (values, indices) if it is not None):
            role, wanted = f"an output of {self._operation}", self.with_length(count)
            if (found := static_shape(as_array(out, role), role)) != wanted:
                raise CompileError(
                    f"{self._operation} along axis {self.axis} of {self.shape} gives shape {wanted}, "
                    f"but `{out.name}` has shape {found}",
                    f"check `dim`, or allocate the output with shape {wanted}",
                )
            self.check_output(out, out is indices)
        if values is not None and indices is not None and values.region == indices.region:
            raise CompileError("the values and the indices would overwrite each other", "give each its own tile")
        order = Order(self._src.storage.dtype, self.length, descending, descending, values is not None)
        merges = (self.length - 1).bit_length()
        # The merges' searches take merges * (merges + 1) / 2 steps, and each costs about two rounds of selection.
        ranked = self._selected(order, count) if count <= merges * (merges + 1) else self._sorted(order, merges)
        with self.each(count) as at:
            key, tag = ranked(at)
            tag = _named("tag", tag)
            if values is not None:
                values[at] = order.value(_named("key", key), tag)
            if indices is not None:
                indices[at] = order.index(tag)

    def packed(self, order: Order, count: int) -> tuple[Array, Array | None]:
        """A 32-bit word for each element, with its key above its tag.

        Where that has no room, the key gives way to its rank among the row's `count` least distinct keys, which orders
        the first `count` elements just as well. Those keys are then returned too, if the values will be needed.
        """
        words = self.tile("words", self.length, UINT32)
        if order.dtype.bits + order.tag_bits <= UINT32.bits:
            with self._each_element(order) as (at, key, tag):
                words[at] = key << order.tag_bits | tag
            return words, None
        keys = self.tile("keys", self.length, order.word)
        distinct = self.tile("distinct", count, order.word, "shared") if order.keeps_values else None
        with self._each_element(order) as (at, key, tag):
            keys[at], words[at] = key, tag
        with self._rising(keys, count, distinct) as least, self.each(self.length) as at:
            is_later = keys[at] > least[self._along(at, 0)]
            words[at] = if_then_else(is_later, words[at] + (1 << order.tag_bits), words[at])
        return words, distinct

    def _selected(self, order: Order, count: int) -> Ranked:
        """Takes the least word that is left, `count` times."""
        (words, distinct), chosen = self.packed(order, count), self.tile("chosen", count, UINT32, "shared")
        with self._rising(words, count, chosen):
            pass

        def ranked(at: At) -> tuple[Value, Value]:
            high, tag = chosen[at] >> order.tag_bits, chosen[at] & ((1 << order.tag_bits) - 1)
            return high if distinct is None else distinct[self._along(at, cast(high, INT32))], tag

        return ranked

    @contextmanager
    def _rising(self, keys: Array, count: int, record: Array | None) -> Iterator[Array]:
        """A loop over the `count` least distinct keys of each row. A row that has fewer repeats its last.

        No key is struck out. Subtracting a floor wraps those below it round to the top, where a minimum skips them.
        """
        gaps = self.tile("gaps", self.length, keys.dtype)
        gap, floor, least = (self.tile(name, 1, keys.dtype) for name in ("gap", "floor", "least"))
        fill(floor, 0)
        fill(least, 0)
        with counted(index(count)) as number:
            with self.each(self.length) as at:
                gaps[at] = keys[at] - floor[self._along(at, 0)]
            reduce_min(gaps, gap, self.axis)
            with self.each(1) as at:
                least[at] = maths.max(least[at], floor[at] + gap[at])
                floor[at] = least[at] + 1
            if record is not None:
                with self.each(1) as at:
                    record[self._along(at, Value(number))] = least[at]
            yield least

    def _sorted(self, order: Order, merges: int) -> Ranked:
        """A merge sort in shared memory. An element's place in a merged run comes from a binary search of the other."""
        keys = self.tile("keys", self.length, unsigned(order.dtype.bits), "shared")
        tags = self.tile("tags", self.length, unsigned(order.tag_bits), "shared")
        with self._each_element(order) as (at, key, tag):
            keys[at], tags[at] = key, tag
        own_key, own_tag = self.tile("key", self.length, order.word), self.tile("tag", self.length, UINT32)
        cursor = self.tile("cursor", self.length, INT32)
        with counted(index(merges)) as merge:
            run = 1 << Value(merge)

            def other_run(at: At, offset: Index = 0) -> Value:
                return _named("bound", maths.min(((at[self.axis] ^ run) & -run) + offset, self.length))

            with self.each(self.length) as at:
                own_key[at], own_tag[at], cursor[at] = keys[at], tags[at], other_run(at)
            with counted(index(Value(merge) + 1)) as step, self.each(self.length) as at:
                probe = _named("probe", maths.min(cursor[at] + (run >> Value(step)), other_run(at, run)))
                other = _named("other", keys[self._along(at, probe - 1)])
                precedes = if_then_else(at[self.axis] & run, other <= own_key[at], other < own_key[at])
                cursor[at] = if_then_else(precedes, probe, cursor[at])
            with self.each(self.length) as at:
                place = self._along(at, _named("place", (at[self.axis] & ~run) + cursor[at] - other_run(at)))
                keys[place], tags[place] = own_key[at], own_tag[at]
        return lambda at: (keys[at], tags[at])

    def tile(self, role: str, length: int, dtype: DTypeLike, scope: str = "local.fragment") -> Array:
        return scratch(f"{self._src.name}_{role}", self.with_length(length), dtype, scope)

    @contextmanager
    def each(self, length: int) -> Iterator[At]:
        """A parallel loop over rows of that length."""
        with distributed(extents(self.with_length(length))) as position:
            yield tuple(map(Value, position))

    @contextmanager
    def _each_element(self, order: Order) -> Iterator[tuple[At, Value, Value]]:
        with self.each(self.length) as at:
            value = _named("value", self._src[at])
            yield at, order.key(value), order.tag(value, at[self.axis])

    def with_length(self, length: int) -> tuple[int, ...]:
        return *self.shape[: self.axis], length, *self.shape[self.axis + 1 :]

    def _along(self, at: At, place: Index) -> At:
        return *at[: self.axis], place, *at[self.axis + 1 :]

    def _check_scope(self, array: Array) -> None:
        if (scope := array.storage.scope) not in ("fragment", "shared", "global"):
            raise CompileError(
                f"{self._operation} cannot use {scope} `{array.name}`", "use a fragment or a shared buffer"
            )


def _named(name: str, value: Value) -> Value:
    return Value(current().let(value.expr, name))
