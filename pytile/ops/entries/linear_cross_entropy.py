"""Cross-entropy of a linear layer, in memory that does not grow with tokens times classes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytile.math import cdiv
from pytile.ops.arguments import HALVES, Axes, aligned_rows, dtype_name, require, require_tensors
from pytile.ops.entries.cross_entropy import Options, check_call, check_options, reduced, run_kernel, save_inputs
from pytile.ops.entries.matmul import matmul
from pytile.ops.kernels import cross_entropy as kernels
from pytile.ops.kernels.matmul import gradient_matmul
from pytile.ops.kernels.tiling import Tiles
from pytile.ops.matrices import as_matrix
from pytile.runtime.devices import choose_target

_MOST_LOGITS, _TOKEN_STEP = 2**29, 256  # in a chunk
_CLASS_STEP = 8  # keeps the rows of a chunk aligned
_FLOAT16_GAIN = 256.0  # keeps a large vocabulary's probabilities from being subnormal


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(x @ weight.T, target)`, a chunk of tokens at a time.

    For a sum or a mean, each chunk's gradients are computed along with its loss. With no reduction, the backward pass
    computes the logits again.
    """
    check_call("x", x, target, reduction)
    require_tensors(weight=weight)
    arguments = as_matrix(x), weight, target.reshape(-1), ignore_index, label_smoothing, softcap
    if reduction == "none":
        return _linear_losses(*arguments).view(target.shape)  # type: ignore[no-any-return]
    wanted = (it.requires_grad and torch.is_grad_enabled() for it in (x, weight))
    return reduced(_linear_total(*arguments, *wanted, None)[0], target, ignore_index, reduction)


def _linear_outputs(
    x: Tensor, weight: Tensor, target: Tensor, options: Options, wants_x: bool = False
) -> tuple[Tensor, Tensor]:
    """The losses and the gradient of `x`, which is empty if it is not wanted."""
    axes = Axes()
    axes.check("x", x, "tokens hidden", HALVES)
    axes.check("weight", weight, "classes hidden", (x.dtype,))
    check_options(axes, target, options)
    require(axes["hidden"] > 0, "x must have at least one feature")
    losses = x.new_empty(axes["tokens"], dtype=torch.float32)
    d_x = (losses if x.dtype == torch.float16 else x).new_empty(x.shape if wants_x else 0)  # for its range
    return losses, d_x


def _padded(weight: Tensor) -> int:
    return cdiv(weight.shape[0], _CLASS_STEP) * _CLASS_STEP


def _gradient_bytes(x: Tensor, weight: Tensor) -> tuple[int, int]:
    """Of the logits, and of the weight in float32. The smaller gradient is kept for the backward pass.

    It is kept as bytes, so that torch.compile needs one graph for any count of tokens.
    """
    return 2 * x.shape[0] * _padded(weight), 4 * weight.numel()


def _keeps_logits(x: Tensor, weight: Tensor) -> bool:
    of_logits, of_weight = _gradient_bytes(x, weight)
    return of_logits < of_weight


def _multiply(a: Tensor, transpose_a: bool, b: Tensor, epilogue: Any, scale: Tensor | None, out: Tensor) -> None:
    tiles = Tiles(128, 256, 64, 4, 256) if choose_target().has_wgmma else Tiles(128, 128, 32, 4, 256)
    gradient_matmul(dtype_name(a), transpose_a, epilogue, tiles)(a, aligned_rows(b), scale, out)


def _in_chunks(
    x: Tensor, weight: Tensor, target: Tensor, options: Options, wants: tuple[bool, bool], scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The losses, the gradient of `x`, and the one that is kept for the weight."""
    losses, d_x = _linear_outputs(x, weight, target, options, wants[0])
    keeps_logits = wants[1] and _keeps_logits(x, weight)
    d_weight = losses.new_empty(weight.shape if wants[1] and not keeps_logits else 0)
    if not len(x):
        return losses, d_x, d_weight
    x, classes = aligned_rows(x), len(weight)
    padded = F.pad(weight, (0, 0, 0, _padded(weight) - classes)) if classes % _CLASS_STEP else weight
    count = 1 if keeps_logits else cdiv(len(x), max(_MOST_LOGITS // len(padded) // _TOKEN_STEP, 1) * _TOKEN_STEP)
    size = cdiv(len(x), count * _TOKEN_STEP) * _TOKEN_STEP
    for start in range(0, len(x), size):
        chunk = slice(start, start + size)
        logits = matmul(x[chunk], padded.T)
        losses[chunk] = run_kernel(
            logits, target[chunk], classes, options, None if scales is None else scales[chunk], None
        )
        if wants[0] and d_x.dtype == torch.float32:
            _multiply(logits[:, :classes], False, weight, "store", None, d_x[chunk])
        elif wants[0]:
            d_x[chunk] = matmul(logits[:, :classes], weight)
        if keeps_logits:
            return losses, d_x, logits
        if wants[1]:
            _multiply(logits[:, :classes], True, x[chunk], "add" if start else "store", None, d_weight)
        del logits  # so that the next chunk's take their memory
    return losses, d_x, d_weight


@torch.library.custom_op("pytile::linear_cross_entropy", mutates_args=())
def _linear_losses(
    x: Tensor, weight: Tensor, target: Tensor, ignore_index: int, smoothing: float, softcap: float | None
) -> Tensor:
    return _in_chunks(x, weight, target, Options(ignore_index, smoothing, softcap), (False, False), None)[0]


@torch.library.custom_op("pytile::linear_cross_entropy_total", mutates_args=())
def _linear_total(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    wants_x: bool,
    wants_weight: bool,
    scales: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of the losses, and the gradients of their sum with these `scales`, which by default are all `_gain`."""
    if scales is None and (wants_x or wants_weight):
        scales = x.new_full((1,), _gain(x), dtype=torch.float32).expand(x.shape[0])
    options = Options(ignore_index, smoothing, softcap)
    losses, d_x, kept = _in_chunks(x, weight, target, options, (wants_x, wants_weight), scales)
    return losses.sum(), d_x, kept.view(-1).view(torch.uint8)


def _total_outputs(x: Tensor, weight: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    losses, d_x = _linear_outputs(x, weight, target, Options(*rest[:3]), rest[3])
    kept = torch.sym_min(*_gradient_bytes(x, weight)) if rest[4] else 0  # type: ignore[no-untyped-call]
    return losses.new_empty(()), d_x, x.new_empty(kept, dtype=torch.uint8)


def _gain(x: Tensor) -> float:
    return _FLOAT16_GAIN if x.dtype == torch.float16 else 1.0


@torch.library.custom_op("pytile::scale_gradient", mutates_args=())
def _scaled(gradient: Tensor, scale: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """In one pass, and in float32, since the scale may be out of the range of float16.

    It takes the two tensors that the gradient came from, so that autograd refuses a second derivative.
    """
    out = x.new_empty(gradient.shape)
    kernels.scale(dtype_name(gradient), dtype_name(out))(gradient.view(-1), scale.view(1), out.view(-1))
    return out


@torch.library.custom_op("pytile::linear_weight_gradient", mutates_args=())
def _weight_gradient(kept: Tensor, scale: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if not len(x):
        return x.new_zeros(weight.shape)
    if not _keeps_logits(x, weight):
        return _scaled(kept.view(torch.float32).view(weight.shape), scale, x, weight)  # type: ignore[no-any-return]
    d_logits, out = kept.view(x.dtype).view(len(x), -1), x.new_empty(weight.shape)
    _multiply(d_logits[:, : len(weight)], True, x, "scale", scale.view(1), out)
    return out


def _differentiate_linear(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, target), (wants_x, wants_weight) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    _, d_x, kept = _linear_total(x, weight, target, *ctx.options, wants_x, wants_weight, d_losses)
    d_weight = _weight_gradient(kept, d_losses.new_ones(()), x, weight) if wants_weight else None
    return d_x.to(x.dtype) if wants_x else None, d_weight, *[None] * 4


def _save_total(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], *output[1:])


def _differentiate_total(ctx: Any, d_total: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_total is None:
        return (None,) * 9
    (x, weight, d_x, kept), (wants_x, wants_weight) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    rest = d_total / _gain(x), x, weight
    return (
        _scaled(d_x, *rest) if wants_x else None,
        _weight_gradient(kept, *rest) if wants_weight else None,
        *[None] * 7,
    )


_linear_losses.register_fake(lambda x, weight, target, *rest: _linear_outputs(x, weight, target, Options(*rest))[0])
_linear_total.register_fake(_total_outputs)
_scaled.register_fake(lambda gradient, scale, x, weight: x.new_empty(gradient.shape))
_weight_gradient.register_fake(lambda kept, scale, x, weight: x.new_empty(weight.shape))
_linear_losses.register_autograd(_differentiate_linear, setup_context=save_inputs)
_linear_total.register_autograd(_differentiate_total, setup_context=_save_total)
