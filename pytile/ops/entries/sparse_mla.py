"""Latent attention over rows of the cache that are chosen for each query, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from pytile.ops.arguments import HALVES, Axes, aligned_rows, packed, refuse_func_grad
from pytile.ops.entries.heads import scale_of
from pytile.ops.entries.latent import backward_tiles, check_sizes, choose_splits, forward_tiles, sizes_of
from pytile.ops.kernels import latent
from pytile.ops.kernels.sparse_mla_backward import sparse_mla_backward
from pytile.runtime.devices import choose_target


def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    value_dim: int = 512,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | Any:
    """Attends from each query to its chosen rows of a latent cache, which all the heads share.

    `q` is (batch, queries, heads, dim) and `cache` is (batch, length, dim), both bfloat16 or float16. Each row of the
    cache is a key, and its first `value_dim` elements are also the value. The result is (batch, queries, heads,
    value_dim), and has gradients for `q` and `cache`. The cache's is summed in no fixed order.

    `indices` is int32 (batch, queries, chosen). An index outside the cache, such as -1, is masked, and a query with
    no other gives zeros. One that is repeated counts each time. There is no causal mask but what the indices say.
    `scale` multiplies the scores, and is by default `dim ** -0.5`.
    `return_lse` adds the log-sum-exp of the scaled scores, as float32 (batch, queries, heads).
    """
    refuse_func_grad(q, cache)
    out, lse, _ = _forward(q, cache, indices, value_dim, scale)
    return (out, lse) if return_lse else out


def _check(q: Tensor, cache: Tensor, indices: Tensor) -> Axes:
    axes = Axes()
    axes.check("q", q, "batch queries heads dim", HALVES)
    axes.check("cache", cache, "batch length dim", [q.dtype])
    axes.check("indices", indices, "batch queries chosen", [torch.int32])
    return axes


def _outputs(
    q: Tensor, cache: Tensor, indices: Tensor, value_dim: int, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    axes = _check(q, cache, indices)
    check_sizes(axes["heads"], axes["dim"], value_dim, scale)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return q.new_empty(*lse.shape, value_dim), lse, lse.new_empty(*lse.shape, 2)


@torch.library.custom_op("pytile::sparse_mla", mutates_args=())
def _forward(
    q: Tensor, cache: Tensor, indices: Tensor, value_dim: int, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result has each row's softmax statistics, for the backward pass."""
    out, lse, norms = _outputs(q, cache, indices, value_dim, scale)
    if not (cache.numel() and indices.numel()):
        return out.zero_(), lse.fill_(-torch.inf), norms.zero_()
    sizes, q = sizes_of(q, value_dim), _joined_rows(q)
    tiles = forward_tiles(sizes, choose_target())
    inputs, outputs = (q, aligned_rows(cache), _joined(indices)), (_joined(out), _joined(lse), norms.view(-1, 2))
    latent.sparse_mla(sizes, tiles)(*inputs, *outputs, scale_of(q, scale), choose_splits(q, tiles, indices.shape[2]))
    return out, lse, norms


def _gradients(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    out: Tensor,
    norms: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    axes = _check(q, cache, indices)
    axes.check("out", out, "batch queries heads value_dim", [q.dtype])
    axes.check("d_out", d_out, "batch queries heads value_dim", [q.dtype])
    axes.check("norms", norms, "batch queries heads 2", [torch.float32])
    axes.check("d_lse", d_lse, "batch queries heads", [torch.float32])
    check_sizes(axes["heads"], axes["dim"], axes["value_dim"], scale)
    return q.new_empty(q.shape), cache.new_zeros(cache.shape, dtype=torch.float32)


@torch.library.custom_op("pytile::sparse_mla_backward", mutates_args=())
def _backward(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    out: Tensor,
    norms: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The cache's gradient stays in float32, as it was summed."""
    d_q, d_cache = _gradients(q, cache, indices, out, norms, d_out, d_lse, scale)
    if not (cache.numel() and indices.numel()):
        return d_q.zero_(), d_cache
    sizes = sizes_of(q, out.shape[-1])
    kernel = sparse_mla_backward(sizes, backward_tiles(sizes, choose_target()))
    inputs = _joined_rows(q), aligned_rows(cache), _joined(indices)
    outputs = _joined_rows(out), packed(_joined(norms)), _joined_rows(d_out), _joined(d_lse)
    kernel(*inputs, *outputs, _joined(d_q), d_cache, scale_of(q, scale))
    return d_q, d_cache


def _joined(tensor: Tensor) -> Tensor:
    """With the queries of all sequences along one axis."""
    return tensor.flatten(0, 1)


def _joined_rows(tensor: Tensor) -> Tensor:
    return aligned_rows(_joined(tensor))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, _, norms = output
    ctx.mark_non_differentiable(norms)
    q, cache, indices, _, ctx.scale = inputs
    ctx.save_for_backward(q, cache, indices, out, norms)


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    d_q, d_cache = _backward(*ctx.saved_tensors, d_out, d_lse, ctx.scale)
    return d_q, d_cache.to(d_q.dtype), None, None, None


_forward.register_fake(_outputs)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
