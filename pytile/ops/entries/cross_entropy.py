"""Cross-entropy of logits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytile.ops.arguments import FLOATS, Axes, dtype_name, packed, require, require_tensors
from pytile.ops.entries.heads import check_softcap
from pytile.ops.entries.row_plans import choose_tile
from pytile.ops.kernels import cross_entropy as kernels
from pytile.ops.matrices import as_matrix

_TARGETS = (torch.int64, torch.int32)


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    softcap: float | None


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """As torch's, but the classes are the last axis of `logits`, and the result is float32. It has a gradient.

    With `softcap`, each logit first becomes `softcap * tanh(logit / softcap)`.
    """
    check_call("logits", logits, target, reduction)
    losses = _cross_entropy(as_matrix(logits), target.reshape(-1), ignore_index, label_smoothing, softcap)
    return losses.view(target.shape) if reduction == "none" else reduced(losses.sum(), target, ignore_index, reduction)


def check_call(name: str, rows: Tensor, target: Tensor, reduction: str) -> None:
    require_tensors(**{name: rows}, target=target)
    require(
        rows.ndim > 0 and rows.shape[:-1] == target.shape, f"target must have the shape of {name}, less its last axis"
    )
    require(reduction in ("mean", "sum", "none"), f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}")


def reduced(total: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """As in torch, the mean of no losses is NaN, and its gradients are zeros."""
    if reduction == "sum":
        return total
    count = (target != ignore_index).sum()
    return total / count.clamp(min=1) + torch.where(count == 0, math.nan, 0.0).float()


def check_options(axes: Axes, target: Tensor, options: Options) -> None:
    axes.check("target", target, "tokens", _TARGETS)
    require(axes["classes"] > 0, "there must be at least one class")
    require(0 <= options.smoothing <= 1, f"label_smoothing must be from 0 to 1, but is {options.smoothing}")
    check_softcap(options.softcap)


def run_kernel(
    logits: Tensor, target: Tensor, classes: int, options: Options, scales: Tensor | None, d_logits: Tensor | None
) -> Tensor:
    """Gives the losses. With `scales` it also fills `d_logits`, or else overwrites the logits with their gradient."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    if len(logits):
        flags = bool(options.smoothing), bool(options.softcap), classes < logits.shape[1]
        gradient: Any = "none" if scales is None else "in place" if d_logits is None else "apart"
        how = kernels.Loss(dtype_name(logits), dtype_name(target), *flags, gradient)
        settings = classes, options.ignore_index, options.smoothing, options.softcap or 0.0
        kernels.cross_entropy(how, choose_tile(logits))(logits, d_logits, target, scales, losses, *settings)
    return losses


def _check(logits: Tensor, target: Tensor, options: Options) -> None:
    axes = Axes()
    axes.check("logits", logits, "tokens classes", FLOATS)
    check_options(axes, target, options)


def _losses(logits: Tensor, target: Tensor, *options: Any) -> Tensor:
    _check(logits, target, Options(*options))
    return logits.new_empty(logits.shape[0], dtype=torch.float32)


@torch.library.custom_op("pytile::cross_entropy", mutates_args=())
def _cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, softcap: float | None
) -> Tensor:
    _check(logits, target, options := Options(ignore_index, smoothing, softcap))
    return run_kernel(packed(logits), target, logits.shape[1], options, None, None)


@torch.library.custom_op("pytile::cross_entropy_backward", mutates_args=())
def _cross_entropy_backward(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, softcap: float | None, d_losses: Tensor
) -> Tensor:
    d_logits = logits.new_empty(logits.shape)
    run_kernel(packed(logits), target, logits.shape[1], Options(ignore_index, smoothing, softcap), d_losses, d_logits)
    return d_logits


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-3])
    ctx.options = inputs[-3:]


def _differentiate(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
    return _cross_entropy_backward(*ctx.saved_tensors, *ctx.options, d_losses), *[None] * 4


_cross_entropy.register_fake(_losses)
_cross_entropy_backward.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
_cross_entropy.register_autograd(_differentiate, setup_context=save_inputs)
