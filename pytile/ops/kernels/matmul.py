"""GEMM of 16-bit matrices. Every size is read at the launch."""

from functools import partial
from typing import Any, Literal

import pytile
import pytile.language as T
from pytile.ops.kernels.tensors import elements, rows
from pytile.ops.kernels.tiling import Tiles, cover


def stored(pair: tuple[Any, Any], is_transposed: bool) -> tuple[Any, Any]:
    """A matrix's shape, or an index into it, in the order of its axes in memory."""
    return (pair[1], pair[0]) if is_transposed else pair


@T.macro
def mainloop(
    A: Any, B: Any, transposes: tuple[bool, bool], tiles: Tiles, acc: Any, row: Any, column: Any, first: Any, last: Any
) -> None:
    """Adds the steps along K from `first` up to `last` to the tile whose corner is at `row` and `column`."""
    transpose_a, transpose_b = transposes
    a = T.alloc_shared(stored((tiles.rows, tiles.depth), transpose_a), A.dtype)
    b = T.alloc_shared(stored((tiles.depth, tiles.columns), transpose_b), B.dtype)
    for k in T.Pipelined(first, last, num_stages=tiles.stages):
        T.copy(A[stored((row, k * tiles.depth), transpose_a)], a)
        T.copy(B[stored((k * tiles.depth, column), transpose_b)], b)
        if tiles.transposed:
            T.gemm(b, a, acc, not transpose_b, not transpose_a)
        else:
            T.gemm(a, b, acc, transpose_a, transpose_b)


@pytile.jit
def matmul(dtype: str, transpose_a: bool, transpose_b: bool, tiles: Tiles, cut: bool) -> Any:
    """C = A @ B, where a transposed operand is given as (K, M) or (N, K). `workers` counts only if tiles are `cut`."""
    M, N, K = T.dynamic("M, N, K")

    @T.prim_func
    def matmul(
        A: rows("A", stored((M, K), transpose_a), dtype),
        B: rows("B", stored((K, N), transpose_b), dtype),
        C: T.Tensor((M, N), dtype),
        workers: T.int32,
    ) -> None:
        accumulate = partial(mainloop, A, B, (transpose_a, transpose_b), tiles)
        cover(C, tiles, T.ceildiv(K, tiles.depth), workers if cut else None, accumulate, may_overlap=True)

    return matmul


@pytile.jit
def gradient_matmul(dtype: str, transpose_a: bool, epilogue: Literal["store", "add", "scale"], tiles: Tiles) -> Any:
    """Stores or adds the product in float32, as for a sum over chunks of tokens, or scales it and only then rounds."""
    M, N, K = T.dynamic("M, N, K")

    @T.prim_func
    def gradient_matmul(
        A: rows("A", stored((M, K), transpose_a), dtype),
        B: rows("B", (K, N), dtype),
        Scale: elements("Scale", (1,), "float32"),
        C: T.Tensor((M, N), dtype if epilogue == "scale" else "float32"),
    ) -> None:
        with T.Kernel(T.ceildiv(N, tiles.columns), T.ceildiv(M, tiles.rows), threads=tiles.threads) as (x, y):
            T.use_swizzle(8)  # which also lifts the grid's limit on y
            row, column = y * tiles.rows, x * tiles.columns
            acc = T.alloc_fragment((tiles.rows, tiles.columns), "float32")
            T.clear(acc)
            mainloop(A, B, (transpose_a, False), tiles, acc, row, column, 0, T.ceildiv(K, tiles.depth))
            if epilogue == "scale":
                acc *= Scale[0]
            if epilogue == "add":
                T.atomic_add(C[row, column], acc)
            else:
                T.copy(acc, C[row, column])

    return gradient_matmul
