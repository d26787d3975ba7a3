"""Attention over whole sequences, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytile.ops.arguments import FLOATS, require
from pytile.ops.calls import Launch, allocator, is_direct, planned
from pytile.ops.entries.attending import given_gradients, plan_forward, run_backward
from pytile.ops.entries.heads import (
    HUGE_DIM,
    check_heads,
    check_softcap,
    in_value_parts,
    needs_value_parts,
    plan_in_value_parts,
)
from pytile.ops.kernels.attention import Pattern
from pytile.ops.mods.common import capped_and_biased


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    q_offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | Any:
    """softmax(scale * q @ k.T) @ v, over tensors of (batch, position, head, feature). `k` and `v` may have fewer heads.

    Masks align the last query with the last key. With `window`, a query sees only keys closer to it than that.
    `sinks` gives each head one more logit, which has no value. With `q_offsets`, there is no batch axis: sequence `n`
    lies from `q_offsets[n]` up to `q_offsets[n + 1]`, and its keys likewise by `k_offsets`, by default the same.
    A scaled score becomes `softcap * tanh(score / softcap)`, and then loses its head's ALiBi slope times the distance.
    """
    others, options = (sinks, alibi_slopes, q_offsets, k_offsets), (causal, window, scale, softcap)
    if is_direct(q, k, v, optional=others):
        out, lse, _ = _plan(q, k, v, *others, *options, return_lse)(q, k, v, *others)
    else:
        is_learned = isinstance(alibi_slopes, Tensor) and alibi_slopes.requires_grad and torch.is_grad_enabled()
        require(not is_learned, "alibi_slopes gets no gradient", "detach it, or add it in flex_attention's score_mod")
        out, lse, _ = in_value_parts(v, lambda part: _attention(q, k, part, *others, *options))
    return (out, lse) if return_lse else out


def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if q_offsets is None:
        require(k_offsets is None, "k_offsets needs q_offsets")
        axes = check_heads(q, k, v, "batch queries", "batch keys", scale, HUGE_DIM)
    else:
        axes = check_heads(q, k, v, "queries", "queries" if k_offsets is None else "keys", scale, HUGE_DIM)
        axes.check("q_offsets", q_offsets, "sequences+1", (torch.int32,))
        axes.check("k_offsets", k_offsets, "sequences+1", (torch.int32,))
        require(axes["sequences+1"] > 0, "q_offsets must have one more element than there are sequences")
    axes.check("sinks", sinks, "heads", FLOATS)
    axes.check("alibi_slopes", alibi_slopes, "heads", FLOATS)
    require(window is None or window > 0, "window must be at least 1")
    check_softcap(softcap)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return q.new_empty(*lse.shape, v.shape[-1]), lse, lse.new_empty(*lse.shape, 2)


@torch.library.custom_op("pytile::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result has each row's softmax statistics, for the backward pass."""
    tensors = q, k, v, sinks, alibi_slopes, q_offsets, k_offsets
    return _plan(*tensors, causal, window, scale, softcap, True)(*tensors)  # type: ignore[no-any-return]


@planned
def _plan(*arguments: Any) -> Launch:
    """Takes the operator's arguments, and whether the last two results are wanted. The launch takes the tensors."""
    q, k, v, sinks, alibi_slopes, q_offsets, _, causal, window, scale, softcap, has_statistics = arguments
    if needs_value_parts(v):
        return plan_in_value_parts(_plan, arguments[7:])
    out_shape, lse_shape, norms_shape = (it.shape for it in _outputs(*arguments[:-1]))
    if not (out_shape.numel() and k.numel()):
        options = arguments[7:-1]
        return lambda *tensors: _attend_to_nothing(tensors[3], *_outputs(*tensors, *options))
    pattern = _pattern(alibi_slopes, q_offsets, causal, window, softcap)
    inputs = _batched(pattern, (q, k, v))
    start = plan_forward(pattern, inputs, sinks is not None, has_statistics, q_offsets, window, scale)
    new_out = allocator(q, out_shape)

    def launch(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
        sinks, alibi_slopes, q_offsets, k_offsets = others
        out, lse, norms = new_out(q), None, None
        if has_statistics:
            lse, norms = q.new_empty(lse_shape, dtype=torch.float32), q.new_empty(norms_shape, dtype=torch.float32)
        rest = sinks if sinks is None else sinks.float(), q_offsets, q_offsets if k_offsets is None else k_offsets
        start(_batched(pattern, (q, k, v)), (*_batched(pattern, (out, lse, norms)), *rest), _captured(alibi_slopes))
        return out, lse, norms

    return launch


def _attend_to_nothing(sinks: Tensor | None, out: Tensor, lse: Tensor, norms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out.zero_(), lse.fill_(-torch.inf) if sinks is None else lse.copy_(sinks), norms.zero_()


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
    alibi_slopes: Tensor | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last result is each row's `delta`: FlashAttention's D = rowsum(dO * O), less the gradient of the LSE."""
    d_q, d_k, d_v, delta = _gradients(q, k, v, out, lse)
    if not (out.numel() and k.numel()):
        return d_q.zero_(), d_k.zero_(), d_v.zero_(), delta.copy_(-d_lse) if len(d_lse) else delta.zero_()
    pattern = _pattern(alibi_slopes, q_offsets, causal, window, softcap)
    groups = (q, k, v, d_out, out), (lse, norms, d_lse), (d_q, d_k, d_v, delta)
    inputs, statistics, gradients = (_batched(pattern, it) for it in groups)
    offsets = q_offsets, q_offsets if k_offsets is None else k_offsets
    run_backward(pattern, inputs, statistics, gradients, offsets, window, scale, _captured(alibi_slopes))
    return d_q, d_k, d_v, delta


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.options = inputs[7:]


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, *others, out, lse, norms = ctx.saved_tensors
    given = given_gradients(out, lse, d_out, d_lse)
    d_q, d_k, d_v, delta = _attention_backward(q, k, v, out, lse, norms, *given, *others, *ctx.options)
    d_sinks = None
    if ctx.needs_input_grad[3]:
        weights = (sinks.float() - lse).clamp(max=0).exp().masked_fill(lse == -torch.inf, 0)
        d_sinks = -(weights * delta).flatten(0, -2).sum(0).to(sinks.dtype)
    return d_q, d_k, d_v, d_sinks, *[None] * 7


_attention.register_fake(_outputs)
_attention_backward.register_fake(_gradients)
_attention.register_autograd(_differentiate, setup_context=_save)


def _pattern(
    alibi_slopes: Tensor | None, q_offsets: Tensor | None, causal: bool, window: int | None, softcap: float | None
) -> Pattern:
    mods = capped_and_biased(softcap, None if alibi_slopes is None else alibi_slopes.dtype)
    return Pattern(bool(causal), window is not None, q_offsets is not None, mods)


def _captured(alibi_slopes: Tensor | None) -> tuple[Tensor, ...]:
    return () if alibi_slopes is None else (alibi_slopes,)


def _batched(pattern: Pattern, tensors: Sequence[Any]) -> Sequence[Any]:
    return [it if it is None else it[None] for it in tensors] if pattern.packed else tensors
