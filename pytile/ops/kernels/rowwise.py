"""RMS norm, softmax and cumulative sums, along the last axis."""

from functools import partial
from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.online_softmax import FAST_MATH, MASKED
from pytile.ops.kernels.row_summaries import (
    exp,
    normalise,
    reduce_pieces,
    reduce_rows,
    softmax_of_pieces,
    store_summaries,
)
from pytile.ops.kernels.row_tiles import Piece, RowTile, for_each_piece, input_for
from pytile.ops.kernels.tensors import rows


@pytile.jit
def rms_norm(dtype: str, weight_dtype: str | None, tile: RowTile) -> Any:
    M, N = T.dynamic("M, N")

    @T.prim_func
    def rms_norm(
        X: input_for(tile, M, N, dtype),
        Y: T.Tensor((M, N), dtype),
        W: T.Tensor((N,), weight_dtype or dtype),
        eps: T.float32,
    ) -> None:
        def summarise(piece: Piece) -> list[Any]:
            return [reduce_rows("sum", piece, lambda value, *_: value * value)]

        def merge(summaries: Any, count: Any) -> list[Any]:
            return [reduce_pieces("sum", count, tile, lambda n: summaries[n, 0])]

        def finish(piece: Piece, squares: Any) -> None:
            gain = T.rsqrt(squares / N + eps)
            piece.store(lambda value, i, _: value * gain[i], W if weight_dtype else None)

        normalise(X, Y, tile, 0.0, 1, summarise, merge, finish)

    return rms_norm


@pytile.jit(pass_configs=FAST_MATH)
def softmax(dtype: str, tile: RowTile) -> Any:
    M, N = T.dynamic("M, N")

    @T.prim_func
    def softmax(X: input_for(tile, M, N, dtype), Y: T.Tensor((M, N), dtype)) -> None:
        def summarise(piece: Piece) -> list[Any]:
            peak = reduce_rows("max", piece, lambda value, *_: value)
            return [peak, reduce_rows("sum", piece, lambda value, i, _: exp(value - peak[i]))]

        def finish(piece: Piece, peak: Any, total: Any) -> None:
            scale = 1.0 / total
            piece.store(lambda value, i, _: exp(value - peak[i]) * scale[i])

        normalise(X, Y, tile, MASKED, 2, summarise, partial(softmax_of_pieces, tile=tile), finish)

    return softmax


@pytile.jit
def cumsum(dtype: str, tile: RowTile) -> Any:
    """It takes neither a staged tile nor a cluster."""
    M, N = T.dynamic("M, N")

    @T.prim_func
    def cumsum(X: rows("X", (M, N), dtype), Y: T.Tensor((M, N), dtype)) -> None:
        def summarise(piece: Piece) -> list[Any]:
            return [reduce_rows("sum", piece, lambda value, *_: value)]

        Sums = None if tile.blocks else store_summaries(X, Y, tile, 0.0, 1, summarise)

        def scan(piece: Piece) -> None:
            row, start = piece.row, piece.start
            x = T.alloc_shared((tile.rows, tile.width), "float32")
            T.copy(X[row, start], x)
            before = None if tile.blocks else reduce_pieces("sum", piece.number, tile, lambda n: Sums[row, n, 0])
            T.cumsum(x, dim=1)
            for i, j in T.Parallel(*x.shape):
                Y[row + i, start + j] = x[i, j] if tile.blocks else x[i, j] + before[i]

        for_each_piece(X, Y, tile, scan)

    return cumsum
