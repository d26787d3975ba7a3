"""How a GEMM's tiles are assigned to blocks: one tile to a block, or split along K as in split-K and stream-K.

A kernel gives a macro `accumulate(acc, row, column, first, last)`. It adds the steps from `first` up to `last` to the
tile whose corner is at `row` and `column`.
"""

import math
from typing import Any, NamedTuple

import pytile.language as T
from pytile import PassConfigKey
from pytile.ops.kernels.splits import wait_for_previous_kernel

_MERGED = 1024  # elements that one block adds up
_CORNER_STEPS = 8, 64  # rows and columns, which keep loads on 16 bytes and stores on whole cache lines


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int  # of one step along K
    stages: int
    threads: int
    multicast: bool = False  # allows clusters of two, and pads the rows of tiles to an even count for them
    transposed: bool = False  # the accumulator is (columns, rows)
    resident: int = 1  # the resident blocks that an SM needs to stay busy

    @property
    def acc_shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)


@T.macro
def cover(C: Any, tiles: Tiles, steps: Any, workers: Any, accumulate: Any, may_overlap: bool = False) -> None:
    """Launches the kernels that fill `C`. If `workers` is None, no tile is split.

    TMA is slow to load a box that lies mostly outside its tensor. With `may_overlap`, the last tiles are moved back
    inside, so `accumulate` must take any corner that is a multiple of 8.
    """

    def start(number: Any, axis: int) -> Any:
        size, step = tiles[axis], math.gcd(tiles[axis], _CORNER_STEPS[axis])
        last = T.max(T.ceildiv(C.shape[axis], step) - size // step, 0)
        return T.min(number * (size // step), last) * step if may_overlap else number * size

    if workers is None:
        _whole_tiles(C, tiles, steps, start, accumulate)
    else:
        _equal_shares(C, tiles, steps, workers, start, accumulate)


@T.macro
def _whole_tiles(C: Any, tiles: Tiles, steps: Any, start: Any, accumulate: Any) -> None:
    """Where two tiles overlap, both store the same values."""
    M, N = C.shape
    T.annotate_pass_configs({PassConfigKey.PYTILE_DISABLE_MULTICAST: not tiles.multicast})
    cluster_size = 2 if tiles.multicast else 1
    down = T.ceildiv(M, cluster_size * tiles.rows) * cluster_size
    with T.Kernel(T.ceildiv(N, tiles.columns), down, threads=tiles.threads) as (x, y):
        T.use_swizzle(8)  # which also lifts the grid's limit on y
        row, column = start(y, 0), start(x, 1)
        acc = T.alloc_fragment(tiles.acc_shape, "float32")
        T.clear(acc)
        accumulate(acc, row, column, 0, steps)
        if tiles.transposed:
            staged = T.alloc_shared((tiles.rows, tiles.columns), C.dtype)
            _copy_untransposed(acc, staged, tiles)
            T.copy(staged, C[row, column])
        else:
            T.copy(acc, C[row, column])


@T.macro
def _equal_shares(C: Any, tiles: Tiles, steps: Any, workers: Any, start: Any, accumulate: Any) -> None:
    """The steps of all the tiles are laid end to end, and each worker takes an equal run, of at least one step.

    A worker for each SM is stream-K, and a whole number of them for each tile is split-K. A second kernel
    adds up each tile's parts in a fixed order, so the result is the same in every run.
    """
    M, N = C.shape
    down = T.ceildiv(M, tiles.rows)
    count = down * T.ceildiv(N, tiles.columns)
    # From one part to the next the worker or the tile goes up, so their sum numbers the parts.
    Parts = T.alloc_global((workers + count, tiles.rows, tiles.columns), "float32")

    def corner(tile: Any) -> tuple[Any, Any]:
        return start(tile % down, 0), tile // down * tiles.columns

    def first_step(worker: Any) -> Any:
        return T.int32(T.int64(worker) * (count * steps) // workers)

    def owner(step: Any) -> Any:
        return T.int32((T.int64(step + 1) * workers - 1) // (count * steps))

    with T.Kernel(workers, threads=tiles.threads) as worker:
        acc = T.alloc_fragment(tiles.acc_shape, "float32")
        first, last = first_step(worker), first_step(worker + 1)
        for tile in range(first // steps, T.ceildiv(last, steps)):
            row, column = corner(tile)
            T.clear(acc)
            accumulate(acc, row, column, T.max(first - tile * steps, 0), T.min(last - tile * steps, steps))
            _copy_untransposed(acc, Parts[worker + tile, :, :], tiles)

    height = max(it for it in range(1, tiles.rows + 1) if tiles.rows % it == 0 and it * tiles.columns <= _MERGED)
    with T.Kernel(count, tiles.rows // height, threads=128) as (tile, y):
        total = T.alloc_fragment((height, tiles.columns), "float32")
        row, column = corner(tile)
        first, last = owner(tile * steps), owner((tile + 1) * steps - 1)
        T.clear(total)
        wait_for_previous_kernel()
        for worker in T.unroll(first, last + 1, unroll_factor=4):
            total += Parts[worker + tile, y * height : (y + 1) * height]
        for i, j in T.Parallel(height, tiles.columns):
            if row + y * height + i >= tile % down * tiles.rows:  # the tile above may have rounded otherwise
                C[row + y * height + i, column + j] = total[i, j]


@T.macro
def _copy_untransposed(acc: Any, dst: Any, tiles: Tiles) -> None:
    for i, j in T.Parallel(*acc.shape):
        dst[(j, i) if tiles.transposed else (i, j)] = acc[i, j]
