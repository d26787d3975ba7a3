"""The attention operators. Each builds the whole mask of who sees whom, and takes one softmax."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_SLASH_TILE = 64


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
) -> Any:
    queries, keys = q.shape[-3], k.shape[-3]
    spans = [((0, queries), (0, keys))]
    if q_offsets is not None:
        bounds = (pairwise(it.tolist()) for it in (q_offsets, q_offsets if k_offsets is None else k_offsets))
        spans = list(zip(*bounds, strict=True))
    sees, behind = q.new_zeros(queries, keys, dtype=torch.bool), q.new_zeros(queries, keys, dtype=torch.int64)
    for (q_start, q_end), (k_start, k_end) in spans:
        sees[q_start:q_end, k_start:k_end] = _mask(q_end - q_start, k_end - k_start, causal, window, q.device)
        behind[q_start:q_end, k_start:k_end] = _behind(q_end - q_start, k_end - k_start, q.device)
    bias = 0 if alibi_slopes is None else -alibi_slopes.float()[:, None, None] * behind.abs()
    out, lse, _ = _attend(q, k, v, sees, scale, sinks, lambda scores: _capped(scores, softcap) + bias)
    return (out, lse) if return_lse else out


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """It calls the functions once, on indices that broadcast, and reads no list of the block mask."""
    shape = *query.shape[:3], key.shape[2]
    places = torch.meshgrid(*(torch.arange(it, device=query.device) for it in shape), indexing="ij")
    sees = query.new_ones(shape, dtype=torch.bool) & (True if block_mask is None else block_mask.mask_mod(*places))
    q, k, v = (it.transpose(1, 2) for it in (query, key, value))
    out, lse, _ = _attend(q, k, v, sees, scale, None, lambda it: it if score_mod is None else score_mod(it, *places))
    if return_aux is None:
        return (out.transpose(1, 2), lse.mT) if return_lse else out.transpose(1, 2)
    from torch.nn.attention.flex_attention import AuxOutput

    return out.transpose(1, 2), AuxOutput(lse=lse.mT if return_aux.lse else None)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    offsets: Tensor | None = None,
    key_mask: Tensor | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    splits: int | None = None,
    return_lse: bool = False,
    score_block_size: int | None = None,
) -> Any:
    k, v = k.float() * k_scale, v.float() * v_scale
    if offsets is not None:
        lengths, positions = offsets.diff(), offsets[:-1, None] + torch.arange(len(k), device=q.device)
        k, v = (it[positions.clamp(max=len(it) - 1)] for it in (k, v))
    chosen = True if key_mask is None else key_mask[:, None, None]
    out, lse, weights = _decode(q, k, v, lengths, page_table, causal, scale, chosen, window, softcap)
    results = [out, lse] if return_lse else [out]
    if score_block_size:
        results.append(torch.stack([it.amax(-1) for it in torch.split(weights, score_block_size, -1)], -1))
    return tuple(results) if len(results) > 1 else out


def block_sparse_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    lengths: Tensor | None = None,
    *,
    block_size: int = 64,
    page_table: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    splits: int | None = None,
) -> Tensor:
    room = k.shape[1] * (1 if page_table is None else page_table.shape[1])
    chosen = _chosen_keys(blocks[:, :, None], block_size, room, q.shape[-2])
    return _decode(q, k, v, lengths, page_table, causal, scale, chosen)[0]


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    *,
    block_size: int = 64,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    chosen = _chosen_keys(blocks, block_size, keys, q.shape[2]).repeat_interleave(block_size, 2)[:, :, :queries]
    return _attend(q, k, v, chosen & _mask(queries, keys, causal, None, q.device), scale)[0]


def vertical_slash_attention(
    q: Tensor, k: Tensor, v: Tensor, verticals: Tensor, slashes: Tensor, *, scale: float | None = None
) -> Tensor:
    """From the main diagonal outwards, each slash that no tile covers yet adds one, as near as it can lie."""
    batch, length, heads, _ = q.shape
    positions = torch.arange(length, device=q.device)
    behind = positions[:, None] // _SLASH_TILE * _SLASH_TILE - positions  # from a key to the start of a query's tile
    sees = q.new_zeros(batch, heads, length, length, dtype=torch.bool)
    for seen, columns, diagonals in zip(
        sees.flatten(0, 1), verticals.flatten(0, 1), slashes.flatten(0, 1), strict=True
    ):
        reach, covered = -_SLASH_TILE, torch.zeros(length + 2 * _SLASH_TILE, dtype=torch.bool, device=q.device)
        for diagonal in sorted(diagonals.tolist()):
            if max(reach, -1) < diagonal < length:
                reach = max(diagonal, reach + _SLASH_TILE)
                covered[reach + 1 : reach + 1 + _SLASH_TILE] = True
        seen |= covered[(behind + _SLASH_TILE).clamp(min=0)] | torch.isin(positions, columns)
    return _attend(q, k, v, sees.tril(), scale)[0]


def _capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def _behind(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)


def _mask(queries: int, keys: int, causal: bool, window: int | None, device: torch.device) -> Tensor:
    behind = _behind(queries, keys, device)
    return (behind.abs() < (window or queries + keys)) & ((behind >= 0) | (not causal))


def _chosen_keys(blocks: Tensor, block_size: int, keys: int, heads: int) -> Tensor:
    block_of_key = torch.arange(keys, device=blocks.device) // block_size
    if blocks.dtype != torch.bool:
        blocks = (blocks[..., None] == torch.arange(keys // block_size + 1, device=blocks.device)).any(-2)
    return blocks[..., block_of_key].repeat_interleave(heads // blocks.shape[1], 1)


def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    page_table: Tensor | None,
    causal: bool,
    scale: float | None,
    chosen: Tensor | bool = True,
    window: int | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, ...]:
    if page_table is not None:
        has_page = (page_table >= 0) & (page_table < len(k))
        chosen = has_page.repeat_interleave(k.shape[1], 1)[:, None, None] & chosen
        k, v = (it[page_table.clamp(0, len(it) - 1)].flatten(1, 2) for it in (k, v))
    tokens = q if q.ndim == 4 else q[:, None]
    room = k.shape[1]
    ends = torch.full((len(q),), room, device=q.device) if lengths is None else lengths.clamp(0, room)
    behind = _behind(tokens.shape[1], room, q.device) - (room - ends[:, None, None, None])
    sees = (behind[..., -1:, :] >= 0) & ((behind >= 0) | (not causal)) & (behind.abs() < (window or torch.inf))
    results = _attend(tokens, k, v, sees & chosen, scale, None, lambda scores: _capped(scores, softcap))
    return tuple(it if q.ndim == 4 else it[:, 0] for it in results)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sees: Tensor,
    scale: float | None,
    sinks: Tensor | None = None,
    modify: Callable[[Tensor], Tensor] = torch.positive,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, log-sum-exp and weights, by query and then head. `sees` broadcasts to (heads, queries, keys)."""
    q, k, v = (it.float().repeat_interleave(q.shape[-2] // it.shape[-2], -2).transpose(-2, -3) for it in (q, k, v))
    # What takes no part may hold anything.
    q = q.where(sees.any(-1)[..., None], 0)
    k, v = (it.where(sees.any(-2)[..., None], 0) for it in (k, v))
    logits = modify(q @ k.mT * (scale or q.shape[-1] ** -0.5)).where(sees, -torch.inf)
    sink = logits.new_full((1,), -torch.inf) if sinks is None else sinks.float()[:, None, None]
    logits = torch.cat([logits, sink.expand(*logits.shape[:-1], 1)], -1)
    is_empty = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(is_empty, 0)
    weights = logits.softmax(-1)[..., :-1].masked_fill(is_empty, 0)
    lse = logits.logsumexp(-1, keepdim=True).masked_fill(is_empty, -torch.inf)[..., 0]
    return (weights @ v).transpose(-2, -3), lse.mT, weights.transpose(-2, -3)
