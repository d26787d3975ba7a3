"""GEMM of 16-bit matrices. Every size is read at the launch."""

from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.tensors import rows
from pytile.ops.kernels.tiling import Tiles, cover


@pytile.jit
def matmul(dtype: str, transpose_a: bool, transpose_b: bool, tiles: Tiles, cut: bool) -> Any:
    """C = A @ B, where a transposed operand is given as (K, M) or (N, K). `workers` counts only if tiles are `cut`."""
    M, N, K = T.dynamic("M, N, K")

    def as_a(m: Any, k: Any) -> tuple[Any, Any]:
        return (k, m) if transpose_a else (m, k)

    def as_b(k: Any, n: Any) -> tuple[Any, Any]:
        return (n, k) if transpose_b else (k, n)

    @T.prim_func
    def matmul(
        A: rows("A", as_a(M, K), dtype), B: rows("B", as_b(K, N), dtype), C: T.Tensor((M, N), dtype), workers: T.int32
    ) -> None:
        def accumulate(acc: Any, row: Any, column: Any, first: Any, last: Any) -> None:
            a = T.alloc_shared(as_a(tiles.rows, tiles.depth), dtype)
            b = T.alloc_shared(as_b(tiles.depth, tiles.columns), dtype)
            for k in T.Pipelined(first, last, num_stages=tiles.stages):
                T.copy(A[as_a(row, k * tiles.depth)], a)
                T.copy(B[as_b(k * tiles.depth, column)], b)
                if tiles.transposed:
                    T.gemm(b, a, acc, not transpose_b, not transpose_a)
                else:
                    T.gemm(a, b, acc, transpose_a, transpose_b)

        cover(C, tiles, T.ceildiv(K, tiles.depth), workers if cut else None, accumulate, may_overlap=True)

    return matmul


@pytile.jit
def wide_matmul(dtype: str, transpose_a: bool, adds: bool, tiles: Tiles) -> Any:
    """Stores the product in float32, or `adds` it, as for a weight's gradient over several chunks of tokens."""
    M, N, K = T.dynamic("M, N, K")

    def as_a(m: Any, k: Any) -> tuple[Any, Any]:
        return (k, m) if transpose_a else (m, k)

    @T.prim_func
    def wide_matmul(
        A: rows("A", as_a(M, K), dtype), B: rows("B", (K, N), dtype), C: T.Tensor((M, N), "float32")
    ) -> None:
        with T.Kernel(T.ceildiv(N, tiles.columns), T.ceildiv(M, tiles.rows), threads=tiles.threads) as (x, y):
            T.use_swizzle(8)  # which also lifts the grid's limit on y
            a = T.alloc_shared(as_a(tiles.rows, tiles.depth), dtype)
            b = T.alloc_shared((tiles.depth, tiles.columns), dtype)
            acc = T.alloc_fragment((tiles.rows, tiles.columns), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, tiles.depth), num_stages=tiles.stages):
                T.copy(A[as_a(y * tiles.rows, k * tiles.depth)], a)
                T.copy(B[k * tiles.depth, x * tiles.columns], b)
                T.gemm(a, b, acc, transpose_a)
            if adds:
                T.atomic_add(C[y * tiles.rows, x * tiles.columns], acc)
            else:
                T.copy(acc, C[y * tiles.rows, x * tiles.columns])

    return wide_matmul
