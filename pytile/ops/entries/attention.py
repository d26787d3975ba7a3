"""Attention over whole sequences, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from pytile.ops.arguments import FLOATS, aligned_rows, packed, require
from pytile.ops.entries.heads import check_heads, heads_of, is_large, is_small, large_tiles, scale_of
from pytile.ops.hardware import sm_count
from pytile.ops.kernels.attention import Pattern, forward
from pytile.ops.kernels.attention_backward import backward
from pytile.ops.kernels.attention_block import Heads, Tiles
from pytile.ops.kernels.sequences import count_tiles
from pytile.ops.kernels.tile_scheduler import plan_scheduler
from pytile.runtime.devices import choose_target
from pytile.targets import Target


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    q_offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(scale * q @ k.T) @ v, over tensors of (batch, position, head, feature). `k` and `v` may have fewer heads.

    Masks align the last query with the last key. With `window`, a query sees only keys closer to it than that.
    `sinks` gives each head one more logit, which has no value. With `q_offsets`, there is no batch axis: sequence `n`
    lies from `q_offsets[n]` up to `q_offsets[n + 1]`, and its keys likewise by `k_offsets`, by default the same.
    """
    out, lse, _ = _attention(q, k, v, sinks, q_offsets, k_offsets, causal, window, scale)
    return (out, lse) if return_lse else out


def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if q_offsets is None:
        require(k_offsets is None, "k_offsets needs q_offsets")
        axes = check_heads(q, k, v, "batch queries", "batch keys", scale)
    else:
        axes = check_heads(q, k, v, "queries", "queries" if k_offsets is None else "keys", scale)
        axes.check("q_offsets", q_offsets, "sequences+1", (torch.int32,))
        axes.check("k_offsets", k_offsets, "sequences+1", (torch.int32,))
        require(axes["sequences+1"] > 0, "q_offsets must have one more element than there are sequences")
    axes.check("sinks", sinks, "heads", FLOATS)
    require(window is None or window > 0, "window must be at least 1")
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return q.new_empty(*lse.shape, v.shape[-1]), lse, lse.new_empty(*lse.shape, 2)


@torch.library.custom_op("pytile::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result has each row's softmax statistics, for the backward pass."""
    out, lse, norms = _outputs(q, k, v, sinks, q_offsets, k_offsets, causal, window, scale)
    if not (out.numel() and k.numel()):
        return out.zero_(), lse.fill_(-torch.inf) if sinks is None else lse.copy_(sinks), norms.zero_()
    heads, pattern, target = heads_of(q, v), Pattern(causal, window is not None, q_offsets is not None), choose_target()
    tiles = _forward_tiles(heads, target)
    tensors = _batched(pattern, aligned_rows(q), aligned_rows(k), aligned_rows(v), out, lse, norms)
    batch, queries = tensors[0].shape[:2]
    q_tiles, may_persist = count_tiles(q_offsets, queries, tiles.queries), target.has_wgmma and not pattern.packed
    scheduler = plan_scheduler(batch * heads.q_count, q_tiles, causal, sm_count(q.device), may_persist)
    settings = _settings(q, k, q_offsets, k_offsets, window, scale)
    kernel = forward(heads, pattern, sinks is not None, tiles)
    kernel(*tensors, sinks if sinks is None else sinks.float(), *settings, *scheduler)
    return out, lse, norms


def _gradients(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(it.new_empty(it.shape) for it in (q, k, v, lse))


@torch.library.custom_op("pytile::attention_backward", mutates_args=())
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    norms: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last result is each row's `delta`: FlashAttention's D = rowsum(dO * O), less the gradient of the LSE."""
    d_q, d_k, d_v, delta = _gradients(q, k, v, out, lse)
    if not (out.numel() and k.numel()):
        return d_q.zero_(), d_k.zero_(), d_v.zero_(), delta.copy_(-d_lse)
    heads, pattern, target = heads_of(q, v), Pattern(causal, window is not None, q_offsets is not None), choose_target()
    kernel = backward(heads, pattern, _backward_tiles(heads, target), target.has_tma, target.is_amd)
    inputs = *map(aligned_rows, (q, k, v, d_out)), packed(out), lse, packed(norms), d_lse
    tensors = _batched(pattern, *inputs, d_q, d_k, d_v, delta)
    kernel(*tensors, *_settings(q, k, q_offsets, k_offsets, window, scale))
    return d_q, d_k, d_v, delta


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, q_offsets, k_offsets, out, lse, norms = ctx.saved_tensors
    d_q, d_k, d_v, delta = _attention_backward(
        q, k, v, out, lse, norms, d_out, d_lse, q_offsets, k_offsets, *ctx.options
    )
    d_sinks = None
    if ctx.needs_input_grad[3]:
        weights = (sinks.float() - lse).clamp(max=0).exp().masked_fill(lse == -torch.inf, 0)
        d_sinks = -(weights * delta).flatten(0, -2).sum(0).to(sinks.dtype)
    return d_q, d_k, d_v, d_sinks, None, None, None, None, None


_attention.register_fake(_outputs)
_attention_backward.register_fake(_gradients)
_attention.register_autograd(_differentiate, setup_context=_save)


def _batched(pattern: Pattern, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(it[None] for it in tensors) if pattern.packed else tensors


def _settings(
    q: Tensor, k: Tensor, q_offsets: Tensor | None, k_offsets: Tensor | None, window: int | None, scale: float | None
) -> tuple[Any, ...]:
    """The last arguments of both kernels. A window is cut to the lengths, so that positions cannot overflow."""
    reach = min(window or 0, max(q.shape[-3], k.shape[-3]))
    return q_offsets, q_offsets if k_offsets is None else k_offsets, reach, scale_of(q, scale)


def _forward_tiles(heads: Heads, target: Target) -> Tiles:
    if target.has_wgmma and is_small(heads):
        return Tiles(192, 128, 2, 384)  # with small heads the softmax dominates, and a third warpgroup hides it
    return large_tiles(heads, target)


def _backward_tiles(heads: Heads, target: Target) -> Tiles:
    if target.has_wgmma:
        return Tiles(64, 64, 1, 256) if is_large(heads) else Tiles(64, 128, 2, 256)
    return Tiles(16, 32, 2, 128) if is_large(heads) else Tiles(32, 64, 2, 4 * target.warp_size)
