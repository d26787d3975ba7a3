"""GEMM of fp8 matrices with block scales."""

from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.tensors import elements, rows
from pytile.ops.kernels.tiling import Tiles, cover

BLOCK = 128  # A has a scale for each 1 x BLOCK, and B for each BLOCK x BLOCK
_RUN = 16  # K steps whose scales are prefetched together, since a load takes longer than one step


@pytile.jit
def scaled_matmul(a_dtype: str, b_dtype: str, out_dtype: str, tiles: Tiles, cut: bool) -> Any:
    """C = A @ B.T. A tile lies within one block of B."""
    M, N, K = T.dynamic("M, N, K")
    steps_in_block = BLOCK // tiles.depth

    @T.prim_func
    def scaled_matmul(
        A: rows("A", (M, K), a_dtype),
        B: rows("B", (N, K), b_dtype),
        AScales: elements("AScales", (M, T.ceildiv(K, BLOCK)), "float32"),
        BScales: elements("BScales", (T.ceildiv(K, BLOCK), T.ceildiv(N, BLOCK)), "float32"),
        C: T.Tensor((M, N), out_dtype),
        workers: T.int32,
    ) -> None:
        def accumulate(acc: Any, row: Any, column: Any, first: Any, last: Any) -> None:
            a = T.alloc_shared((tiles.rows, tiles.depth), a_dtype)
            b = T.alloc_shared((tiles.columns, tiles.depth), b_dtype)
            part = T.alloc_fragment(acc.shape, "float32")
            scale = T.alloc_fragment((tiles.rows,), "float32")
            scales = T.alloc_shared((_RUN, tiles.rows), "float32")
            next_a_scales = T.alloc_fragment(scales.shape, "float32")
            next_b_scales = T.alloc_fragment((_RUN,), "float32")

            def read_scales(start: Any) -> None:
                for k, i in T.Parallel(*scales.shape):
                    next_a_scales[k, i] = AScales[row + i, (start + k) // steps_in_block]
                for k in T.Parallel(_RUN):
                    next_b_scales[k] = BScales[(start + k) // steps_in_block, column // BLOCK]

            read_scales(first)
            for start in range(first, last, _RUN):
                scales[:] = next_a_scales * next_b_scales[:, None]
                read_scales(start + _RUN)
                for k in T.Pipelined(T.min(last - start, _RUN), num_stages=tiles.stages):
                    T.copy(A[row, (start + k) * tiles.depth], a)
                    T.copy(B[column, (start + k) * tiles.depth], b)
                    T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                    T.copy(scales[k, :], scale)
                    acc += part * scale[:, None]

        cover(C, tiles, T.ceildiv(K, tiles.depth), workers if cut else None, accumulate)

    return scaled_matmul
