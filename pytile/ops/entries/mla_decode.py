"""One step of decoding with multi-head latent attention."""

from typing import Any

import torch
from torch import Tensor

from pytile.ops.arguments import HALVES, Axes, aligned_rows, refuse_func_grad
from pytile.ops.entries.heads import check_splits, scale_of
from pytile.ops.entries.latent import check_sizes, choose_splits, forward_tiles, sizes_of
from pytile.ops.kernels import latent
from pytile.runtime.devices import choose_target


def mla_decode(
    q: Tensor,
    cache: Tensor,
    lengths: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    value_dim: int = 512,
    scale: float | None = None,
    splits: int | None = None,
    return_lse: bool = False,
) -> Tensor | Any:
    """Attends from one position of each sequence to its latent cache, which all the heads share.

    `q` is (batch, heads, dim) and `cache` is (batch, length, dim), both bfloat16 or float16. Each row of the cache is a
    key, and its first `value_dim` elements are also the value. The result is (batch, heads, value_dim).

    `lengths` is int32 (batch,). Nothing past a length reaches the result, and an empty sequence gives zeros.
    With `page_table`, of int32 (batch, pages of a sequence), `cache` is (pages, page_size, dim).
    `scale` multiplies the scores, and is by default `dim ** -0.5`.
    `splits` is how many blocks share the keys of a sequence. By default it is enough to fill the GPU.
    `return_lse` adds the log-sum-exp of the scaled scores, as float32 (batch, heads).
    """
    refuse_func_grad(q, cache)
    out, lse = _mla_decode(q, cache, lengths, page_table, value_dim, scale, splits)
    return (out, lse) if return_lse else out


def _outputs(
    q: Tensor,
    cache: Tensor,
    lengths: Tensor | None,
    page_table: Tensor | None,
    value_dim: int,
    scale: float | None,
    splits: int | None,
) -> tuple[Tensor, Tensor]:
    axes = Axes()
    axes.check("q", q, "batch heads dim", HALVES)
    axes.check("cache", cache, "batch length dim" if page_table is None else "pages page_size dim", [q.dtype])
    axes.check("lengths", lengths, "batch", [torch.int32])
    axes.check("page_table", page_table, "batch sequence_pages", [torch.int32])
    batch, heads, dim = q.shape
    check_sizes(heads, dim, value_dim, scale)
    check_splits(splits)
    return q.new_empty(batch, heads, value_dim), q.new_empty(batch, heads, dtype=torch.float32)


@torch.library.custom_op("pytile::mla_decode", mutates_args=())
def _mla_decode(
    q: Tensor,
    cache: Tensor,
    lengths: Tensor | None,
    page_table: Tensor | None,
    value_dim: int,
    scale: float | None,
    splits: int | None,
) -> tuple[Tensor, Tensor]:
    out, lse = _outputs(q, cache, lengths, page_table, value_dim, scale, splits)
    room = cache.shape[1] * (1 if page_table is None else page_table.shape[1])
    if not (q.numel() and cache.numel() and room):
        return out.zero_(), lse.fill_(-torch.inf)
    sizes = sizes_of(q, value_dim)
    tiles = forward_tiles(sizes, choose_target())
    kernel = latent.mla_decode(sizes, tiles, None if page_table is None else cache.shape[1], lengths is not None)
    splits = splits or choose_splits(q, tiles, room)
    kernel(aligned_rows(q), aligned_rows(cache), lengths, page_table, out, lse, scale_of(q, scale), splits)
    return out, lse


_mla_decode.register_fake(_outputs)
