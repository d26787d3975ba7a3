"""Softmax and cumulative sums along the last axis. They take bfloat16, float16 or float32, and compute in float32."""

from typing import Any

import torch
from torch import Tensor

from pytile.ops.arguments import FLOATS, Axes, dtype_name, require, with_plain_rows
from pytile.ops.calls import Launch, is_direct, planned
from pytile.ops.entries.row_plans import choose_block_tile, choose_scan_tile, choose_tile, plan_rows
from pytile.ops.kernels import norms
from pytile.ops.kernels import rowwise as kernels
from pytile.ops.matrices import as_matrix, over_leading_axes


def softmax(x: Tensor) -> Tensor:
    """Along the last axis. As in torch, -inf gives 0, but a row of nothing else gives NaN. It has a gradient."""
    if is_direct(x):
        return _plan_softmax(x)(x)  # type: ignore[no-any-return]
    return over_leading_axes("x", x, _softmax)


def cumsum(x: Tensor) -> Tensor:
    """The sum of each element and those before it, along the last axis. It is the same in every run."""
    if is_direct(x):
        return _plan_cumsum(x)(x)  # type: ignore[no-any-return]
    return over_leading_axes("x", x, _cumsum)


def _outputs(x: Tensor, *_: Tensor) -> Tensor:
    Axes().check("x", x, "rows length", FLOATS)
    return x.new_empty(x.shape)


@torch.library.custom_op("pytile::softmax", mutates_args=())
def _softmax(x: Tensor) -> Tensor:
    return _plan_softmax(x)(x)  # type: ignore[no-any-return]


@torch.library.custom_op("pytile::cumsum", mutates_args=())
def _cumsum(x: Tensor) -> Tensor:
    return _plan_cumsum(x)(x)  # type: ignore[no-any-return]


@planned
def _plan_softmax(x: Tensor) -> Launch:
    _check(x)
    return plan_rows(x, choose_tile, lambda tile: kernels.softmax(dtype_name(x), tile))


@planned
def _plan_cumsum(x: Tensor) -> Launch:
    _check(x)
    return plan_rows(x, choose_scan_tile, lambda tile: kernels.cumsum(dtype_name(x), tile))


def _check(x: Tensor) -> None:
    require(x.ndim > 0, "x must have at least one axis")
    _outputs(as_matrix(x))


@torch.library.custom_op("pytile::softmax_backward", mutates_args=())
def _softmax_backward(y: Tensor, d_y: Tensor) -> Tensor:
    d_x = _outputs(y)
    if y.numel():
        norms.softmax_backward(dtype_name(y), choose_block_tile(y.shape[1]))(
            with_plain_rows(y), with_plain_rows(d_y), d_x
        )
    return d_x


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(output)


for _operator in (_softmax, _cumsum, _softmax_backward):
    _operator.register_fake(_outputs)
_softmax.register_autograd(lambda ctx, d_y: _softmax_backward(*ctx.saved_tensors, d_y), setup_context=_save)
