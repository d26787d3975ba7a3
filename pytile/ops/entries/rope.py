"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from pytile.ops.arguments import FLOATS, Axes, dtype_name, require, require_tensors, with_plain_rows
from pytile.ops.calls import Launch, is_direct, planned
from pytile.ops.kernels import rope as kernels


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates pairs of the features of `x`, which is (batch, position, head, feature). It has a gradient for `x`.

    `cos` and `sin` are (position, pairs) or (batch, position, pairs). Pair `j` is the features `j` and `pairs + j`, or
    if `interleaved`, `2 * j` and `2 * j + 1`. Features past the last pair stay as they are.
    """
    if is_direct(x, cos, sin):
        return _plan(x, cos, sin, interleaved, False)(x, cos, sin)  # type: ignore[no-any-return]
    require_tensors(cos=cos, sin=sin)
    is_learned = (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled()
    require(not is_learned, "cos and sin get no gradient", "detach them")
    return _rope(x, cos, sin, interleaved, False)  # type: ignore[no-any-return]


def _outputs(x: Tensor, cos: Tensor, sin: Tensor, *_: bool) -> Tensor:
    axes, table = Axes(), "position pairs" if cos.ndim == 2 else "tables position pairs"
    axes.check("x", x, "batch position heads dim", FLOATS)
    axes.check("cos", cos, table, FLOATS)
    axes.check("sin", sin, table, (cos.dtype,))
    require(cos.ndim == 2 or axes["tables"] in (1, axes["batch"]), "cos must have the batch of x, or a batch of 1")
    require(
        0 < 2 * axes["pairs"] <= axes["dim"],
        "cos must have a column for each pair of features that turns, so at most half as many as x has",
        "if its two halves are the same, as in transformers, pass the first",
    )
    return x.new_empty(x.shape)


@torch.library.custom_op("pytile::rope", mutates_args=())
def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backwards: bool) -> Tensor:
    return _plan(x, cos, sin, interleaved, backwards)(x, cos, sin)  # type: ignore[no-any-return]


@planned
def _plan(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backwards: bool) -> Launch:
    if not _outputs(x, cos, sin).numel():
        return _outputs
    kernel = kernels.rope(
        kernels.Rotation(x.shape[3], cos.shape[-1], bool(interleaved), dtype_name(x), dtype_name(cos))
    )

    def launch(x: Tensor, *tables: Tensor) -> Tensor:
        out, tables = x.new_empty(x.shape), tuple(it if it.ndim == 3 else it[None] for it in tables)
        kernel(*map(with_plain_rows, (x, *tables)), out, -1.0 if backwards else 1.0)
        return out

    return launch


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.interleaved, ctx.backwards = inputs
    ctx.save_for_backward(cos, sin)


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return _rope(d_out, *ctx.saved_tensors, ctx.interleaved, not ctx.backwards), None, None, None, None


_rope.register_fake(_outputs)
_rope.register_autograd(_differentiate, setup_context=_save)
