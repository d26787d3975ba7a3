"""GEMM of NVFP4 matrices."""

from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.tensors import elements, rows
from pytile.ops.kernels.tiling import Tiles, cover

BLOCK, SPAN = 16, 64  # the elements of a row that one scale covers, and one word of them


@pytile.jit
def nvfp4_matmul(out_dtype: str, has_gain: bool, tiles: Tiles, cut: bool) -> Any:
    """C = A @ B.T, from their bytes and their words of scales. `Gain` is read only if it `has_gain`."""
    M, N, length, words, gains = T.dynamic("M, N, length, words, gains")

    @T.prim_func
    def nvfp4_matmul(
        A: rows("A", (M, length), "uint8"),
        B: rows("B", (N, length), "uint8"),
        AScales: rows("AScales", (M, words), "int32"),
        BScales: rows("BScales", (N, words), "int32"),
        Gain: elements("Gain", (gains,), "float32"),
        C: T.Tensor((M, N), out_dtype),
        workers: T.int32,
    ) -> None:
        def load(Bytes: Any, Scales: Any, first_line: Any, lines: int, k: Any) -> tuple[Any, Any]:
            pairs = T.alloc_shared((lines, tiles.depth // 2), "uint8")
            scales = T.alloc_shared((lines, tiles.depth // SPAN), "int32")
            T.copy(Bytes[first_line, k * (tiles.depth // 2)], pairs)
            T.copy(Scales[first_line, k * (tiles.depth // SPAN)], scales)
            return T.view(pairs, (lines, tiles.depth), "float4_e2m1fn"), scales

        def accumulate(acc: Any, row: Any, column: Any, first: Any, last: Any) -> None:
            for k in T.Pipelined(first, last, num_stages=tiles.stages):
                a, a_scales = load(A, AScales, row, tiles.rows, k)
                b, b_scales = load(B, BScales, column, tiles.columns, k)
                T.mma_gemm_blockscaled(
                    *(a, b, acc, a_scales, b_scales),
                    transpose_B=True,
                    k_start=0,
                    sf_a_granularity_k=BLOCK,
                    sf_b_granularity_k=BLOCK,
                )
            if has_gain:
                acc *= Gain[0]

        cover(C, tiles, T.ceildiv(length, tiles.depth // 2), workers if cut else None, accumulate)

    return nvfp4_matmul
