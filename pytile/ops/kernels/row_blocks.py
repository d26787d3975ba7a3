"""Whole rows for kernels that make several passes over several tensors. Sizes are read at the launch."""

from collections.abc import Callable, Sequence
from typing import Any

import pytile.language as T
from pytile.ops.kernels.row_tiles import RowTile

Values = Callable[[Any, Any], Any]  # the float32 at a row of the tile and a column

_SUMMED_ROWS, _SUMMED_COLUMNS = 128, 32


class RowBlock:
    """The rows from `first` on. Those that fit the tile are held on chip, and longer ones are read in each pass."""

    def __init__(self, tile: RowTile, first: Any, length: Any) -> None:
        self.tile, self.first, self.length = tile, first, length

    @T.macro
    def read(self, X: Any) -> Values:
        """A `staged` tile goes through shared memory, so that a pipelined loop can load it ahead."""
        if not self.tile.staged:
            return self.hold(lambda i, j: X[self.first + i, j], X.dtype)
        staged = T.alloc_shared((self.tile.rows, self.tile.width), X.dtype)
        T.copy(X[self.first, 0], staged)
        return lambda i, j: T.float32(staged[i, j])

    @T.macro
    def hold(self, value: Values, dtype: Any) -> Values:
        """The values, rounded to `dtype`."""
        if not self.tile.blocks:
            return lambda i, j: T.float32(T.cast(value(i, j), dtype))
        held = T.alloc_fragment((self.tile.rows, self.tile.width), dtype)
        for i, j in T.Parallel(*held.shape):
            held[i, j] = value(i, j)
        return lambda i, j: T.float32(held[i, j])

    @T.macro
    def visit(self, body: Callable[[Any, Any], None]) -> None:
        """Runs `body(i, j)` in parallel for each element, and for some past the ends, where loads give 0."""
        for start in self._starts():
            for i, j in T.Parallel(self.tile.rows, self.tile.width):
                body(i, start + j)

    def _starts(self) -> Any:
        return T.static_range(1) if self.tile.blocks else T.serial(0, self.length, self.tile.width)

    @T.macro
    def sums(self, *terms: Values) -> list[Any]:
        """For each of one or two terms, a fragment with an element for each row. Two share their barrier."""
        totals = T.alloc_reducer((len(terms), self.tile.rows), "float32", "sum")
        T.clear(totals)

        for start in self._starts():
            for n, i, j in T.Parallel(len(terms), self.tile.rows, self.tile.width):
                totals[n, i] += terms[0](i, start + j) if n == 0 else terms[-1](i, start + j)
        T.finalize_reducer(totals)
        return [self.for_each_row(lambda i: totals[n, i]) for n in T.static_range(len(terms))]

    @T.macro
    def for_each_row(self, value: Callable[[Any], Any]) -> Any:
        values = T.alloc_fragment((self.tile.rows,), "float32")
        for i in T.Parallel(self.tile.rows):
            values[i] = value(i)
        return values

    @T.macro
    def store(self, Y: Any, value: Values) -> None:
        def store_element(i: Any, j: Any) -> None:
            Y[self.first + i, j] = value(i, j)

        self.visit(store_element)


@T.macro
def hold_columns(Vector: Any, tile: RowTile) -> Callable[[Any], Any]:
    """For a block that takes many tiles."""
    if not tile.blocks:
        return lambda j: Vector[j]
    held = T.alloc_fragment((tile.width,), "float32")
    T.copy(Vector[0], held)
    return lambda j: held[j]


class ColumnSums:
    """Sums over all rows, in a fixed order. Make it before the kernel, `begin` and `end` there, and `merge` after."""

    @T.macro
    def __init__(self, Result: Any, tile: RowTile, workers: Any) -> None:
        self.Result, self.tile = Result, tile
        self.Parts = T.alloc_global((workers, Result.shape[0]), "float32")

    @T.macro
    def begin(self, worker: Any) -> None:
        self.worker = worker
        if self.tile.blocks:
            self.held = T.alloc_fragment((self.tile.rows, self.tile.width), "float32")
        T.clear(self.held if self.tile.blocks else self.Parts[worker, :])

    @T.macro
    def add(self, i: Any, j: Any, value: Any) -> None:
        if self.tile.blocks:
            self.held[i, j] += value
        else:
            self.Parts[self.worker, j] += value

    @T.macro
    def end(self) -> None:
        if self.tile.blocks:
            total = T.alloc_fragment((self.tile.width,), "float32")
            T.reduce_sum(self.held, total, dim=0)
            T.copy(total, self.Parts[self.worker, 0])


@T.macro
def merge(all_sums: Sequence[ColumnSums]) -> None:
    """Launches one kernel that adds up the workers' parts of each."""
    workers, length = all_sums[0].Parts.shape
    with T.Kernel(T.ceildiv(length, _SUMMED_COLUMNS), len(all_sums), threads=256) as (block, which):
        sums = T.alloc_fragment((_SUMMED_ROWS, _SUMMED_COLUMNS), "float32")
        columns = slice(block * _SUMMED_COLUMNS, (block + 1) * _SUMMED_COLUMNS)
        for number, it in enumerate(all_sums):
            if which == number:
                T.clear(sums)
                for first in T.unroll(0, workers, _SUMMED_ROWS, unroll_factor=3):
                    sums += it.Parts[first : first + _SUMMED_ROWS, columns]
                it.Result[columns] = T.reduce_sum(sums, dim=0)
