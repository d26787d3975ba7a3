"""Layouts as an author writes them: functions of an element's indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pytile import layout as digits
from pytile.errors import CompileError
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.expressions import Expr, Var
from pytile.language.core.values import Index, Shape, Value, extents, index, plain, static_int
from pytile.layout.fragment import Table, fit, fit_digits, numbered, places, size

IndexFunction = Callable[..., Any]


class Layout:
    """Sends each element of `shape` to a place: `forward_fn(*indices)` gives one index or several."""

    def __init__(self, shape: Shape, forward_fn: IndexFunction) -> None:
        self.shape: tuple[Index, ...] = tuple(map(plain, extents(shape)))
        self._forward = forward_fn

    def __call__(self, *indices: Index) -> list[Index]:
        return _listed(self._forward(*indices))

    def map_forward_index(self, indices: Sequence[Index]) -> list[Index]:
        return self(*indices)

    def get_input_shape(self) -> list[Index]:
        return list(self.shape)

    def get_output_shape(self) -> list[int]:
        return [int(column.max()) + 1 for column in _tabulated(self, self.static_shape)]

    def repeat(self, dim: int, factor: int) -> Layout:
        """`factor` copies along an axis, which lie one after another."""
        if factor < 1 or not -len(self.shape) <= dim < len(self.shape):
            raise CompileError(
                f"a layout of shape {self.shape} cannot be repeated {factor} times along axis {dim}",
                "give one of its axes, and a positive count",
            )
        axis, size = dim % len(self.shape), self.shape[dim]

        def place(*at: Index) -> list[Index]:
            return [at[axis] // size, *self(*at[:axis], at[axis] % size, *at[axis + 1 :])]

        return self if factor == 1 else Layout((*self.shape[:axis], size * factor, *self.shape[axis + 1 :]), place)

    def expand(self, leading_shape: Shape) -> Layout:
        """With more axes in front, as for the stages of a multistage buffer."""
        leading = tuple(map(plain, extents(leading_shape)))
        return Layout((*leading, *self.shape), lambda *at: [*at[: len(leading)], *self(*at[len(leading) :])])

    def inverse(self) -> Layout:
        """Sends each place back to its element."""
        shape, sizes, offsets = self.static_shape, self.get_output_shape(), self.offsets()
        found = None
        if offsets is not None and np.array_equal(np.sort(offsets), np.arange(math.prod(sizes))):
            found = fit_digits(np.stack(np.unravel_index(np.argsort(offsets), shape), axis=-1))
        if found is None or isinstance(self, Fragment):
            raise CompileError(
                "only a T.Layout that permutes the digits of its indices, by //, %, * and +, can be inverted",
                "write the inverse as a T.Layout of its own",
            )
        steps = places(found)

        def element(*place: Index) -> list[Index]:
            number = _row_major(place, sizes)
            parts = [(digit.axis, number // value % digit.extent * digit.stride) for value, digit in steps]
            return [sum(part for along, part in parts if along == axis) for axis in range(len(shape))]

        return Layout(sizes, element)

    def is_equal(self, other: Layout) -> bool:
        """Whether both send each element to the same place."""
        if isinstance(self, Fragment) != isinstance(other, Fragment) or self.static_shape != other.static_shape:
            return False
        return np.array_equal(_tabulated(self, self.static_shape), _tabulated(other, self.static_shape))

    @property
    def static_shape(self) -> tuple[int, ...]:
        return tuple(static_int(extent, "the shape of this layout") for extent in self.shape)

    def offsets(self) -> Table | None:
        """Where each element goes, in the smallest row-major box that holds all the places. None if it is not known."""
        return _offsets(_tabulated(self, self.static_shape))


class Fragment(Layout):
    """Which thread holds each element, and in which of its registers.

    `forward_fn` gives both, or else `forward_thread_fn` and `forward_index_fn` one each. With `replicate` copies of
    each element, the function that gives the thread also takes the copy's number.
    """

    def __init__(
        self,
        shape: Shape,
        forward_fn: IndexFunction | None = None,
        forward_thread_fn: IndexFunction | None = None,
        replicate: int = 1,
        forward_index_fn: IndexFunction | None = None,
    ) -> None:
        self.replicate_size = static_int(replicate, "`replicate`")
        if self.replicate_size < 1 or not (function := forward_fn or forward_thread_fn):
            raise CompileError(
                "a T.Fragment must put each element in at least one thread",
                "give it `forward_fn` or `forward_thread_fn`, and a positive `replicate`",
            )

        def given(*at_and_copy: Index) -> Any:
            return function(*(at_and_copy if self.replicate_size > 1 else at_and_copy[:-1]))

        def register(*at: Index) -> Any:
            return given(*at, 0)[1] if forward_fn else forward_index_fn(*at) if forward_index_fn else at

        self._thread: IndexFunction = (lambda *at: given(*at)[0]) if forward_fn else given
        super().__init__(shape, register)

    def get_thread_size(self) -> int:
        return int(self._holders().max()) + 1

    def map_forward_thread(self, indices: Sequence[Index]) -> list[Index]:
        """The thread that holds the first copy of an element."""
        return [self._thread(*indices, 0)]

    def repeat(  # type: ignore[override]
        self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True
    ) -> Fragment:
        """A grid of such tiles, in further registers or threads. With `lower_dim_first`, they count row by row."""
        shape, threads, registers = self.static_shape, self.get_thread_size(), self.get_output_shape()
        if len(repeats) != len(shape):
            raise CompileError(
                f"a T.Fragment of shape {shape} cannot be repeated by {repeats}", "give each axis a count"
            )

        def place(*given: Index) -> tuple[Index, Index]:
            at, copy = given[: len(shape)], given[-1] if self.replicate_size > 1 else 0
            inner = [i % n for i, n in zip(at, shape, strict=True)]
            tiles = [i // n for i, n in zip(at, shape, strict=True)]
            order = 1 if lower_dim_first else -1
            tile, register = _row_major(tiles[::order], list(repeats)[::order]), _row_major(self(*inner), registers)
            if repeat_on_thread:
                return self._thread(*inner, copy) + tile * threads, register
            return self._thread(*inner, copy), register + tile * math.prod(registers)

        sizes = [n * count for n, count in zip(shape, repeats, strict=True)]
        return Fragment(sizes, place, replicate=self.replicate_size)

    def replicate(self, replicate: int) -> Fragment:
        """With that many sets of threads, each of which holds all of it."""
        copies, threads = self.replicate_size, self.get_thread_size()

        def holder(*at: Index) -> Index:
            within: Index = self._thread(*at[:-1], at[-1] % copies)
            return within + at[-1] // copies * threads

        return self if replicate == 1 else Fragment(self.shape, None, holder, copies * replicate, self._forward)

    def is_equal(self, other: Layout) -> bool:
        return (
            super().is_equal(other)
            and isinstance(other, Fragment)
            and np.array_equal(self._holders(), other._holders())
        )

    def as_digits(self, extents: tuple[Expr, ...], threads: int) -> digits.Layout | None:
        require_shape(self, tuple(map(plain, extents)))
        holders = self._holders()
        if holders.min() < 0 or holders.max() >= threads:
            raise CompileError(
                f"this T.Fragment uses threads {holders.min()} to {holders.max()}, but only {threads} take part",
                "change `threads` in T.Kernel, or its thread function, which in a thread range counts from the first",
            )
        elements = np.arange(len(holders)) // self.replicate_size
        wanted = np.unique(holders * len(holders) + elements)
        for layout in self._candidates(holders, elements, threads):
            held = (np.arange(threads)[:, None] * len(holders) + layout.elements)[layout.live]
            if np.array_equal(np.sort(held), wanted):
                return layout
        return None

    def _holders(self) -> Table:
        """The thread of each copy of each element."""
        return _tabulated(self._thread, (*self.static_shape, self.replicate_size)).reshape(-1)

    def _candidates(self, holders: Table, elements: Table, threads: int) -> Iterator[digits.Layout]:
        """Thread 0 shows the registers, and each thread's first element the threads. The others must be padding."""
        shape, registers = self.static_shape, _offsets(_tabulated(self, self.static_shape))
        order = np.lexsort((registers[elements], holders))
        positions = np.stack(np.unravel_index(elements[order], shape), axis=-1)
        used, firsts = np.unique(holders[order], return_index=True)
        own = positions[holders[order] == used[0]]
        found = fit(positions[firsts, None] + own, shape)
        if found is None:
            return
        *lower, top = found.threads or (digits.Digit(1),)
        if threads % len(used) == 0:
            yield replace(found, threads=(*found.threads, digits.Digit(threads // len(used), 0, shape[0])))
        elif threads % size(lower) == 0:
            yield replace(found, threads=(*lower, top._replace(extent=threads // size(lower))))


def require_shape(layout: Layout, shape: Sequence[Index]) -> None:
    if list(map(index, layout.shape)) != list(map(index, shape)):
        raise CompileError(
            f"a layout of shape {layout.shape} cannot describe the shape {tuple(shape)}", "give both the same shape"
        )


def _row_major(at: Sequence[Index], shape: Sequence[int]) -> Index:
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(at))


def _listed(result: Any) -> list[Index]:
    return list(result) if isinstance(result, Sequence) else [result]


def _tabulated(function: IndexFunction, shape: tuple[int, ...]) -> Table:
    """Each of the function's results, for each element in row-major order."""
    at = [Var("i") for _ in shape]
    grid = dict(zip(at, np.indices(shape).reshape(len(shape), -1), strict=True))
    try:
        columns = [evaluate(index(result), grid) for result in _listed(function(*map(Value, at)))]
    except LookupError:
        raise CompileError(
            "a layout must be integer arithmetic on the indices alone", "use no buffer or run-time value in it"
        ) from None
    return np.stack([np.broadcast_to(column, math.prod(shape)) for column in columns]).astype(np.int64)


def _offsets(columns: Table) -> Table:
    return numbered(columns.T, tuple(columns.max(axis=1) + 1))
