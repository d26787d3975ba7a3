"""Layer norm, RMS norm of a sum, and the backward passes of both norms and of softmax."""

from typing import Any, NamedTuple

import pytile
import pytile.language as T
from pytile.ops.kernels.row_blocks import ColumnSums, RowBlock, Values, hold_columns
from pytile.ops.kernels.row_tiles import RowTile
from pytile.ops.kernels.tensors import rows


class Norm(NamedTuple):
    dtype: str
    weight: str | None  # its dtype
    bias: str | None
    centred: bool  # as layer norm is
    has_residual: bool


@T.macro
def _normalised(block: RowBlock, x: Values, centred: bool, count: Any, eps: Any) -> tuple[Values, Any]:
    """The normalised values, and a fragment of what each of the tensor's `count` rows was multiplied by."""
    N, gain = block.length, T.alloc_fragment((block.tile.rows,), "float32")
    mean = T.alloc_fragment((block.tile.rows,), "float32")

    def deviation(i: Any, j: Any) -> Any:
        return T.if_then_else(j < N, x(i, j) - mean[i], 0.0) if centred else x(i, j)

    if centred:
        total = block.sum(x)
        for i in T.Parallel(block.tile.rows):
            mean[i] = total[i] / N
    squares = block.sum(lambda i, j: deviation(i, j) * deviation(i, j))
    for i in T.Parallel(block.tile.rows):
        gain[i] = T.rsqrt(squares[i] / N + eps) if block.first + i < count else 0.0
    return lambda i, j: (x(i, j) - mean[i] if centred else x(i, j)) * gain[i], gain


@pytile.jit
def forward(norm: Norm, tile: RowTile) -> Any:
    """With a residual, `Sum` gets `X + Residual`, and that is normalised."""
    (M, N), dtype = T.dynamic("M, N"), norm.dtype

    @T.prim_func
    def norm_forward(
        X: rows("X", (M, N), dtype),
        Residual: rows("Residual", (M, N), dtype),
        W: T.Tensor((N,), norm.weight or dtype),
        Bias: T.Tensor((N,), norm.bias or dtype),
        Y: T.Tensor((M, N), dtype),
        Sum: T.Tensor((M, N), dtype),
        eps: T.float32,
    ) -> None:
        with T.Kernel(T.ceildiv(M, tile.rows), threads=tile.threads) as number:
            block = RowBlock(tile, number * tile.rows, N)
            x = block.read(X)
            if norm.has_residual:
                given, residual = x, block.read(Residual)
                x = block.hold(lambda i, j: given(i, j) + residual(i, j), dtype)
                block.store(Sum, x)
            y, _ = _normalised(block, x, norm.centred, M, eps)

            def result(i: Any, j: Any) -> Any:
                weighted = y(i, j) * W[j] if norm.weight else y(i, j)
                return weighted + Bias[j] if norm.bias else weighted

            block.store(Y, result)

    return norm_forward


@pytile.jit
def backward(norm: Norm, tile: RowTile, stages: int) -> Any:
    """The statistics are computed again, which costs no traffic. With a residual, `dSum` is added to the gradient."""
    (M, N), dtype = T.dynamic("M, N"), norm.dtype

    @T.prim_func
    def norm_backward(
        X: rows("X", (M, N), dtype),
        W: T.Tensor((N,), norm.weight or dtype),
        dY: rows("dY", (M, N), dtype),
        dSum: rows("dSum", (M, N), dtype),
        dX: T.Tensor((M, N), dtype),
        dW: T.Tensor((N,), norm.weight or dtype),
        dBias: T.Tensor((N,), norm.bias or dtype),
        eps: T.float32,
        workers: T.int32,
    ) -> None:
        d_weight = ColumnSums(dW, tile, workers) if norm.weight else None
        d_bias = ColumnSums(dBias, tile, workers) if norm.bias else None
        sums = [it for it in (d_weight, d_bias) if it]

        def differentiate(block: RowBlock, weights: Any) -> None:
            x, d_y = block.read(X), block.read(dY)
            d_sum = block.read(dSum) if norm.has_residual else None
            y, gain = _normalised(block, x, norm.centred, M, eps)

            def d_normalised(i: Any, j: Any) -> Any:
                return d_y(i, j) * weights(j) if norm.weight else d_y(i, j)

            along = block.sum(lambda i, j: d_normalised(i, j) * y(i, j) * (1.0 / N))
            mean = block.sum(lambda i, j: d_normalised(i, j) * (1.0 / N)) if norm.centred else None

            def finish(i: Any, j: Any) -> None:
                rest = d_normalised(i, j) - y(i, j) * along[i]
                d_x = (rest - mean[i] if norm.centred else rest) * gain[i]
                dX[block.first + i, j] = d_x + d_sum(i, j) if d_sum else d_x
                if d_weight:
                    d_weight.add(i, j, d_y(i, j) * y(i, j))
                if d_bias:
                    d_bias.add(i, j, d_y(i, j))

            block.visit(finish)

        with T.Kernel(workers, threads=tile.threads) as worker:
            weights = hold_columns(W, tile) if norm.weight else None
            for it in sums:
                it.begin(worker)
            for turn in T.Pipelined(T.ceildiv(T.ceildiv(M, tile.rows) - worker, workers), num_stages=stages):
                differentiate(RowBlock(tile, (turn * workers + worker) * tile.rows, N), weights)
            for it in sums:
                it.end()
        for it in sums:
            it.merge()

    return norm_backward


@pytile.jit
def softmax_backward(dtype: str, tile: RowTile) -> Any:
    M, N = T.dynamic("M, N")

    @T.prim_func
    def softmax_backward(
        Y: rows("Y", (M, N), dtype), dY: rows("dY", (M, N), dtype), dX: T.Tensor((M, N), dtype)
    ) -> None:
        with T.Kernel(T.ceildiv(M, tile.rows), threads=tile.threads) as number:
            block = RowBlock(tile, number * tile.rows, N)
            y, d_y = block.read(Y), block.read(dY)
            along = block.sum(lambda i, j: y(i, j) * d_y(i, j))
            block.store(dX, lambda i, j: y(i, j) * (d_y(i, j) - along[i]))

    return softmax_backward
