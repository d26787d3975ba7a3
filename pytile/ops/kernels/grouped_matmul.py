"""Grouped GEMM: each group of A's rows has its own B, as tokens have their expert in a mixture of experts."""

import math
from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.attention_block import clear_from
from pytile.ops.kernels.routing import load_tokens
from pytile.ops.kernels.sequences import Packing
from pytile.ops.kernels.tensors import elements, rows
from pytile.ops.kernels.tiling import Tiles

_GROUP_M = 16  # rasterization: this many rows of tiles run together, and so find each other's loads in L2


@pytile.jit
def grouped_matmul(dtype: str, transpose_b: bool, tiles: Tiles) -> Any:
    """Rows from `Offsets[g]` up to `Offsets[g + 1]` are multiplied by `B[g]`. The rows of no group give zeros."""
    M, N, K, groups = T.dynamic("M, N, K, groups")

    def as_b(k: Any, n: Any) -> tuple[Any, Any]:
        return (n, k) if transpose_b else (k, n)

    @T.prim_func
    def grouped_matmul(
        A: rows("A", (M, K), dtype),
        B: rows("B", (groups, *as_b(K, N)), dtype),
        Offsets: elements("Offsets", (groups + 1,), "int32"),
        C: T.Tensor((M, N), dtype),
    ) -> None:
        packing, across = Packing(Offsets, M, tiles.rows), T.ceildiv(N, tiles.columns)
        # The host cannot know how many tiles the groups need. It launches the most, and the spare ones end at once.
        with T.Kernel(T.ceildiv(packing.tile_count, _GROUP_M) * _GROUP_M * across, threads=tiles.threads) as block:
            a = T.alloc_shared((tiles.rows, tiles.depth), dtype)
            b = T.alloc_shared(as_b(tiles.depth, tiles.columns), dtype)
            staged = T.alloc_shared((tiles.rows, tiles.columns), dtype)
            acc = T.alloc_fragment(staged.shape, "float32")

            tile_id = block // (_GROUP_M * across) * _GROUP_M + block % _GROUP_M
            owner = packing.owner(tile_id)
            span, group = packing.span(owner), owner - 1
            row = span.start + (tile_id - span.first_tile) * tiles.rows
            column = block // _GROUP_M % across * tiles.columns
            height = T.min(span.start + span.length - row, tiles.rows)
            if height > 0:
                T.clear(acc)
                steps = T.ceildiv(K, tiles.depth) if 0 <= group < groups else 0
                for k in T.Pipelined(steps, num_stages=tiles.stages):
                    T.copy(A[row, k * tiles.depth], a)  # it may reach into the next group, whose rows are not stored
                    T.copy(B[(group, *as_b(k * tiles.depth, column))], b)
                    T.gemm(a, b, acc, transpose_B=transpose_b)
                T.copy(acc, staged)
                T.copy(staged, C[row : row + height, column : column + tiles.columns])

    return grouped_matmul


@pytile.jit
def weight_gradient(dtype: str, top_k: tuple[int, int], tiles: Tiles) -> Any:
    """`C[g] = A[rows].T @ B[rows]`, for the rows from `Spans[g, 0]` up to `Spans[g, 1]`.

    An operand with a `top_k` is gathered, as `routing.sort` laid out its rows. Those past a group's end are then zeros.
    """
    a_rows, b_rows, M, N, groups, assigned = T.dynamic("a_rows, b_rows, M, N, groups, assigned")

    @T.prim_func
    def grouped_weight_gradient(
        A: rows("A", (a_rows, M), dtype),
        B: rows("B", (b_rows, N), dtype),
        Spans: elements("Spans", (groups, 2), "int32"),
        Assignments: T.Tensor((assigned,), "int32"),
        C: T.Tensor((groups, M, N), dtype),
        workers: T.int32,
    ) -> None:
        grid, total = (
            (groups, T.ceildiv(M, tiles.rows), T.ceildiv(N, tiles.columns)),
            assigned if any(top_k) else a_rows,
        )
        with T.Kernel(workers, threads=tiles.threads) as worker:
            a = T.alloc_shared((tiles.depth, tiles.rows), dtype)
            b = T.alloc_shared((tiles.depth, tiles.columns), dtype)
            acc = T.alloc_fragment((tiles.rows, tiles.columns), "float32")
            for turn in T.serial(T.ceildiv(math.prod(grid) - worker, workers), independent=True):
                group, y, x = (T.max(it, 0) for it in T.index_to_coordinates(turn * workers + worker, grid))
                start = T.clamp(Spans[group, 0], 0, total)
                length = T.clamp(Spans[group, 1], start, total) - start
                T.clear(acc)
                for k in T.Pipelined(T.ceildiv(length, tiles.depth), num_stages=tiles.stages):
                    load_tokens(A, Assignments, top_k[0], start + k * tiles.depth, y * tiles.rows, a)
                    load_tokens(B, Assignments, top_k[1], start + k * tiles.depth, x * tiles.columns, b)
                    if not any(top_k):
                        clear_from(a, length - k * tiles.depth)
                        clear_from(b, length - k * tiles.depth)
                    T.gemm(a, b, acc, transpose_A=True)
                T.copy(acc, C[group, y * tiles.rows, x * tiles.columns])

    return grouped_weight_gradient
