"""RMS norm and layer norm, with their gradients. They take bfloat16, float16 or float32, and compute in float32."""

from typing import Any

import torch
from torch import Tensor

from pytile.math import cdiv
from pytile.ops.arguments import (
    FLOATS,
    Axes,
    dtype_name,
    packed,
    refuse_func_grad,
    require,
    require_tensors,
    with_plain_rows,
)
from pytile.ops.calls import Launch, is_direct, planned
from pytile.ops.entries.row_plans import choose_block_tile, choose_centred_tile, choose_tile, plan_rows
from pytile.ops.hardware import sm_count
from pytile.ops.kernels import norms as kernels
from pytile.ops.kernels import rowwise
from pytile.ops.matrices import as_matrix, over_leading_axes
from pytile.runtime.devices import choose_target

_RESIDENT_THREADS = 256  # of the backward pass on each SM, which have room for any count of registers


def rms_norm(
    x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, residual: Tensor | None = None
) -> Tensor | Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis. `weight` may have another dtype than `x`.

    With a `residual`, it normalises `x + residual`, and returns that sum too.
    """
    if residual is None and is_direct(x, optional=[weight]):
        return _plan_rms_norm(x, weight, float(eps))(x, weight)
    if residual is None:
        return over_leading_axes("x", x, lambda rows: _rms_norm(rows, weight, eps))
    require_tensors(x=x, residual=residual)
    require(x.ndim > 0 and x.shape == residual.shape, "x and residual must have one shape, with at least one axis")
    add = _launch_sum if is_direct(x, residual, optional=[weight]) else _add_rms_norm
    out, total = add(as_matrix(x), weight, eps, as_matrix(residual))
    return out.view(x.shape), total.view(x.shape)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, along the last axis."""
    refuse_func_grad(weight, bias)
    return over_leading_axes("x", x, lambda rows: _layer_norm(rows, weight, eps, bias))


def _outputs(x: Tensor, weight: Tensor | None, eps: float, bias: Tensor | None = None) -> Tensor:
    axes = Axes()
    axes.check("x", x, "rows length", FLOATS)
    axes.check("weight", weight, "length", FLOATS)
    axes.check("bias", bias, "length", FLOATS)
    require(eps >= 0, "eps must not be negative")
    return x.new_empty(x.shape)


def _sum_outputs(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor) -> tuple[Tensor, Tensor]:
    axes = Axes()
    axes.check("x", x, "rows length", FLOATS)
    axes.check("residual", residual, "rows length", (x.dtype,))
    return _outputs(x, weight, eps), x.new_empty(x.shape)


@torch.library.custom_op("pytile::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _plan_rms_norm(x, weight, eps)(x, weight)  # type: ignore[no-any-return]


@planned
def _plan_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Launch:
    require(x.ndim > 0, "x must have at least one axis")
    _outputs(as_matrix(x), weight, eps)
    launch = plan_rows(x, choose_tile, lambda tile: rowwise.rms_norm(dtype_name(x), _dtype_of(weight), tile))
    return lambda x, weight: launch(x, _packed(weight), eps)


def _launch_sum(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor) -> tuple[Tensor, Tensor]:
    out, total = _sum_outputs(x, weight, eps, residual)
    if x.numel():
        norm = kernels.Norm(dtype_name(x), _dtype_of(weight), None, centred=False, has_residual=True)
        kernel = kernels.forward(norm, choose_block_tile(x.shape[1]))
        kernel(with_plain_rows(x), with_plain_rows(residual), _packed(weight), None, out, total, float(eps))
    return out, total


_add_rms_norm = torch.library.custom_op("pytile::add_rms_norm", _launch_sum, mutates_args=())


@torch.library.custom_op("pytile::layer_norm", mutates_args=())
def _layer_norm(x: Tensor, weight: Tensor | None, eps: float, bias: Tensor | None) -> Tensor:
    out = _outputs(x, weight, eps, bias)
    if x.numel():
        norm = kernels.Norm(dtype_name(x), _dtype_of(weight), _dtype_of(bias), centred=True, has_residual=False)
        kernel = kernels.forward(norm, choose_centred_tile(x.shape[1]))
        kernel(with_plain_rows(x), None, _packed(weight), _packed(bias), out, None, eps)
    return out


def _gradients(x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    d_weight, d_bias = (x.new_empty(0) if it is None else it.new_empty(it.shape) for it in (weight, bias))
    return x.new_empty(x.shape), d_weight, d_bias


@torch.library.custom_op("pytile::norm_backward", mutates_args=())
def _norm_backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    d_out: Tensor,
    d_sum: Tensor | None,
    eps: float,
    centred: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    d_x, d_weight, d_bias = _gradients(x, weight, bias)
    if not x.numel():
        return d_x, d_weight.zero_(), d_bias.zero_()
    norm = kernels.Norm(dtype_name(x), _dtype_of(weight), _dtype_of(bias), centred, d_sum is not None)
    tile = choose_block_tile(x.shape[1])
    resident, stage_bytes = cdiv(_RESIDENT_THREADS, tile.threads), tile.rows * tile.width * x.element_size()
    room = choose_target().shared_bytes * 7 // 8 // resident  # the rest is for the reductions
    is_staged = bool(tile.blocks) and kernels.STAGES * stage_bytes * (2 + norm.has_residual) <= room
    kernel = kernels.backward(norm, tile._replace(staged=is_staged))
    workers = min(cdiv(len(x), tile.rows), sm_count(x.device) * resident)
    given = with_plain_rows(d_out), None if d_sum is None else with_plain_rows(d_sum)
    sums = None if weight is None else d_weight, None if bias is None else d_bias
    kernel(with_plain_rows(x), _packed(weight), *given, d_x, *sums, eps, workers)
    return d_x, d_weight, d_bias


def _dtype_of(vector: Tensor | None) -> str | None:
    return None if vector is None else dtype_name(vector)


def _packed(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else packed(vector)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Only layer norm has a fourth input."""
    x, weight, ctx.eps, *bias = inputs
    ctx.save_for_backward(x, weight, *bias)


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, *bias = ctx.saved_tensors
    d_x, d_weight, d_bias = _norm_backward(x, weight, bias[0] if bias else None, d_out, None, ctx.eps, bool(bias))
    return d_x, None if weight is None else d_weight, None, *(None if it is None else d_bias for it in bias)


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, weight, ctx.eps, _ = inputs
    ctx.save_for_backward(output[1], weight)


def _differentiate_sum(ctx: Any, d_out: Tensor, d_sum: Tensor) -> tuple[Tensor | None, ...]:
    total, weight = ctx.saved_tensors
    d_x, d_weight, _ = _norm_backward(total, weight, None, d_out, d_sum, ctx.eps, False)
    return d_x, None if weight is None else d_weight, None, d_x


for _operator in (_rms_norm, _layer_norm):
    _operator.register_fake(_outputs)
    _operator.register_autograd(_differentiate, setup_context=_save)
_add_rms_norm.register_fake(_sum_outputs)
_add_rms_norm.register_autograd(_differentiate_sum, setup_context=_save_sum)
_norm_backward.register_fake(_gradients)
