"""Routing for a mixture of experts: the choice of experts, the sort by expert, and the sum of their results.

An assignment is one of a token's `top_k` choices, and has the number `token * top_k + choice`.
"""

from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.tensors import elements, rows

_THREADS = 128
_SUMMED = 1024  # columns of a block


@T.macro
def load_tokens(X: Any, Assignments: Any, top_k: int, row: Any, column: Any, tile: Any) -> None:
    """If there is a `top_k`, it gathers the token of each row, and zeros for a row with none."""
    if top_k:
        for i, j in T.Parallel(*tile.shape):
            tile[i, j] = X[Assignments[row + i] // top_k, column + j]
    else:
        T.copy(X[row, column], tile)


@pytile.jit
def choose(dtype: str, count: int, top_k: int) -> Any:
    """The experts with the largest logits, in falling order. Of equal ones, the lower comes first."""
    tokens, height = T.dynamic("tokens"), max(16 * _THREADS // pytile.next_power_of_2(max(count, 16)), 1)

    @T.prim_func
    def choose_experts(
        Logits: rows("Logits", (tokens, count), dtype), Indices: T.Tensor((tokens, top_k), "int64")
    ) -> None:
        with T.Kernel(T.ceildiv(tokens, height), threads=_THREADS) as block:
            start = block * height
            T.topk(Logits[start : start + height, :], indices=Indices[start : start + height, :])

    return choose_experts


@pytile.jit
def sort(dtype: str, count: int, tile_rows: int) -> Any:
    """A stable counting sort, which starts each expert's rows on a new tile. Each of `parts` blocks takes a share.

    It fills in each row's assignment, each assignment's row, each tile's expert, and each expert's first row and end.
    The rest keep what they held, as does an assignment whose index names no expert.
    """
    total, M, tile_count = T.dynamic("total, M, tile_count")
    width = T.ceildiv(count, _THREADS) * _THREADS

    @T.prim_func
    def sort_by_expert(
        Indices: elements("Indices", (total,), dtype),
        Assignments: elements("Assignments", (M,), "int32"),
        Rows: elements("Rows", (total,), "int32"),
        Experts: elements("Experts", (tile_count,), "int32"),
        Spans: T.Tensor((count, 2), "int32"),
        parts: T.int32,
    ) -> None:
        Counts, each = T.alloc_global((parts, width), "int32"), T.ceildiv(total, parts)

        def share(part: Any) -> Any:
            return T.unroll(part * each, T.min(part * each + each, total), unroll_factor=8)

        with T.Kernel(parts, threads=_THREADS) as part:
            found = T.alloc_fragment((width,), "int32")
            T.clear(found)
            for at in share(part):
                for e in T.Parallel(width):
                    found[e] += T.int32(Indices[at] == e and e < count)
            T.copy(found, Counts[part, :])

        with T.Kernel(parts, threads=_THREADS) as part:
            sizes, tiles, place = (T.alloc_fragment((width,), "int32") for _ in range(3))
            T.clear(sizes)
            T.clear(place)
            for other in T.unroll(parts, unroll_factor=16):
                for e in T.Parallel(width):
                    sizes[e] += Counts[other, e]
                    place[e] += Counts[other, e] * T.int32(other < part)
            for e in T.Parallel(width):
                tiles[e] = T.ceildiv(sizes[e], tile_rows)
            T.cumsum(tiles)
            for e in T.Parallel(width):
                first = tiles[e] - T.ceildiv(sizes[e], tile_rows)
                place[e] += first * tile_rows
                for tile in T.serial(first + part, tiles[e], parts):
                    Experts[tile] = e
                if part == 0:
                    Spans[e, 0], Spans[e, 1] = first * tile_rows, first * tile_rows + sizes[e]
            for at in share(part):
                for e in T.Parallel(width):
                    if Indices[at] == e and e < count:
                        Assignments[place[e]], Rows[at] = at, place[e]
                        place[e] += 1

    return sort_by_expert


@pytile.jit
def combine(dtype: str, top_k: int) -> Any:
    """Adds up the rows of each token's assignments, in a fixed order."""
    tokens, M, N = T.dynamic("tokens, M, N")

    @T.prim_func
    def combine(
        Y: T.Tensor((M, N), dtype), Rows: elements("Rows", (tokens, top_k), "int32"), Out: T.Tensor((tokens, N), dtype)
    ) -> None:
        across = T.ceildiv(N, _SUMMED)
        with T.Kernel(tokens * across, threads=_THREADS) as block:
            token, column = block // across, block % across * _SUMMED
            total = T.alloc_fragment((_SUMMED,), "float32")
            T.clear(total)
            for choice in T.serial(top_k):
                for j in T.Parallel(_SUMMED):
                    total[j] += Y[Rows[token, choice], column + j]
            T.copy(total, Out[token, column])

    return combine


@pytile.jit
def clear_spare_tiles(dtype: str, tile_rows: int) -> Any:
    """The host cannot know how many tiles the experts need, and no GEMM writes those that are left over."""
    M, N, tile_count = T.dynamic("M, N, tile_count")

    @T.prim_func
    def clear_spare_tiles(Experts: elements("Experts", (tile_count,), "int32"), X: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(tile_count, threads=512) as tile:
            if Experts[tile] < 0:
                for column in T.serial(0, N, 256):
                    for i, j in T.Parallel(tile_rows, 256):
                        X[tile * tile_rows + i, column + j] = 0

    return clear_spare_tiles
