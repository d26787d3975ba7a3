"""Layer norm, RMS norm of a sum, and the backward passes of both norms and of softmax."""

from typing import Any, NamedTuple

import pytile
import pytile.language as T
from pytile.ops.kernels.row_blocks import ColumnSums, RowBlock, Values, hold_columns, merge
from pytile.ops.kernels.row_tiles import RowTile
from pytile.ops.kernels.tensors import rows

STAGES = 2  # of the backward pass, if its tile is staged


class Norm(NamedTuple):
    dtype: str
    weight: str | None  # its dtype
    bias: str | None
    centred: bool  # as layer norm is
    has_residual: bool


def _deviations(block: RowBlock, x: Values, total: Any) -> Values:
    mean = block.for_each_row(lambda i: total[i] * (1.0 / block.length))
    return lambda i, j: T.if_then_else(j < block.length, x(i, j) - mean[i], 0.0)


def _gains(block: RowBlock, squares: Any, count: Any, eps: Any) -> Any:
    """Rows past the tensor's `count` get 0, and so add nothing to the sums of columns."""
    return block.for_each_row(
        lambda i: T.if_then_else(block.first + i < count, T.rsqrt(squares[i] * (1.0 / block.length) + eps), 0.0)
    )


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
            if norm.centred:
                x = _deviations(block, x, *block.sums(x))
            gain = _gains(block, block.sums(lambda i, j: x(i, j) * x(i, j))[0], M, eps)

            def result(i: Any, j: Any) -> Any:
                weighted = x(i, j) * gain[i] * (W[j] if norm.weight else 1.0)
                return weighted + Bias[j] if norm.bias else weighted

            block.store(Y, result)

    return norm_forward


@pytile.jit
def backward(norm: Norm, tile: RowTile) -> Any:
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
        assert workers > 0  # so the second kernel may be launched before the first ends
        d_weight = ColumnSums(dW, tile, workers) if norm.weight else None
        d_bias = ColumnSums(dBias, tile, workers) if norm.bias else None
        sums = [it for it in (d_weight, d_bias) if it]

        def differentiate(block: RowBlock, weights: Any) -> None:
            x, d_y = block.read(X), block.read(dY)
            d_sum = block.read(dSum) if norm.has_residual else None
            x = block.hold(x, "float32")
            weighted = block.hold(lambda i, j: d_y(i, j) * weights(j) if norm.weight else d_y(i, j), "float32")
            if norm.centred:
                x_total, d_total = block.sums(x, weighted)
                x = block.hold(_deviations(block, x, x_total), "float32")
            squares, products = block.sums(lambda i, j: x(i, j) * x(i, j), lambda i, j: x(i, j) * weighted(i, j))
            gain = _gains(block, squares, M, eps)
            slope = block.for_each_row(lambda i: -products[i] * gain[i] * (1.0 / N) * gain[i])
            shift = block.for_each_row(lambda i: -d_total[i] * (1.0 / N) * gain[i] if norm.centred else 0.0)

            def finish(i: Any, j: Any) -> None:
                y = x(i, j) * gain[i]
                d_x = y * slope[i] + (weighted(i, j) * gain[i] + shift[i])
                dX[block.first + i, j] = d_x + d_sum(i, j) if d_sum else d_x
                if d_weight:
                    d_weight.add(i, j, d_y(i, j) * y)
                if d_bias:
                    d_bias.add(i, j, d_y(i, j))

            block.visit(finish)

        with T.Kernel(workers, threads=tile.threads) as worker:
            weights = hold_columns(W, tile) if norm.weight else None
            for it in sums:
                it.begin(worker)
            turns = T.ceildiv(T.ceildiv(M, tile.rows) - worker, workers)
            for turn in T.Pipelined(turns, num_stages=STAGES if tile.staged else 0):
                differentiate(RowBlock(tile, (turn * workers + worker) * tile.rows, N), weights)
            for it in sums:
                it.end()
        if sums:
            merge(sums)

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
            (along,) = block.sums(lambda i, j: y(i, j) * d_y(i, j))
            block.store(dX, lambda i, j: y(i, j) * (d_y(i, j) - along[i]))

    return softmax_backward
