"""Latent attention in plain float32 torch."""

from typing import Any

import torch
from torch import Tensor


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
    if page_table is None:
        keys, present = cache, cache.new_ones(cache.shape[:2], dtype=torch.bool)
    else:
        pages, is_page = _take(cache[None], page_table[None])
        keys, present = pages[0].flatten(1, 2), is_page[0].repeat_interleave(cache.shape[1], dim=1)
    if lengths is not None:
        present = present & (torch.arange(keys.shape[1], device=q.device) < lengths[:, None])
    return _attend(q, keys, present, value_dim, scale, return_lse)


def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    value_dim: int = 512,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | Any:
    return _attend(q, *_take(cache.float(), indices), value_dim, scale, return_lse)


def _take(items: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`items[b, indices[b, i, j]]`, and whether there is such an item."""
    batch, count, *shape = items.shape
    inside = (indices >= 0) & (indices < count)
    padded = torch.cat([items.flatten(0, 1), items.new_zeros(1, *shape)])
    places = indices + count * torch.arange(batch, device=items.device)[:, None, None]
    return padded.index_select(0, places.where(inside, batch * count).flatten()).view(*indices.shape, *shape), inside


def _attend(
    q: Tensor, keys: Tensor, present: Tensor, value_dim: int, scale: float | None, return_lse: bool
) -> Tensor | Any:
    keys = keys.float().where(present[..., None], 0)
    scores = q.float() @ keys.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.where(present[..., None, :], -torch.inf)
    out = scores.softmax(-1).where(present[..., None, :], 0) @ keys[..., :value_dim]
    return (out, scores.logsumexp(-1)) if return_lse else out
