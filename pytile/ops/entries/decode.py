"""Attention of a few new tokens to a cache, whole or by chosen blocks."""

import math
from typing import Any

import torch
from torch import Tensor

from pytile.math import cdiv
from pytile.ops.arguments import Axes, aligned_rows, dtype_name, has_aligned_rows, refuse_func_grad, require
from pytile.ops.calls import Launch, allocator, is_direct, planned
from pytile.ops.entries.blocks import check_choice, list_chosen
from pytile.ops.entries.heads import (
    HUGE_DIM,
    LARGEST_DIM,
    check_block_size,
    check_heads,
    check_softcap,
    check_splits,
    heads_of,
    in_value_parts,
    is_huge,
    is_large,
    needs_value_parts,
    plan_in_value_parts,
    scale_of,
    small_tiles,
)
from pytile.ops.hardware import count_splits, sm_count
from pytile.ops.kernels.attention_block import Heads, Tiles
from pytile.ops.kernels.caches import Layout
from pytile.ops.kernels.decode import Decoding, decode
from pytile.runtime.devices import choose_target
from pytile.targets import Target

_WARP_ROWS = 16
_RESIDENT, _RESIDENT_WARPS = 2, 4  # the blocks that an SM needs to saturate memory bandwidth
_THREE_LARGE_STAGES = 128 << 10  # bytes, with the queries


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
) -> Tensor | Any:
    """Attention of `q`, (batch, heads, dim) or (batch, tokens, heads, dim), to the first `lengths` keys of a cache.

    The cache is (batch, position, kv_heads, dim), or with `page_table` (pages, page_size, kv_heads, dim), or with
    `offsets` (position, kv_heads, dim). It already holds the new tokens, which stand last. With `score_block_size`, one
    more result gives the largest weight in each block of that many keys. An fp8 cache stands for `k * k_scale` and
    `v * v_scale`. `window` and `softcap` are as in `attention`. `key_mask`, (batch, position), hides keys where it is
    False.
    """
    others = lengths, page_table, offsets, key_mask
    options = causal, window, scale, softcap, k_scale, v_scale, splits, score_block_size
    if is_direct(q, k, v, optional=others):
        out, lse, scores = _plan(q, k, v, *others, *options, return_lse)(q, k, v, *others)
    else:
        out, lse, scores = in_value_parts(v, lambda it: _decode(q, k, it, *others, *options))
    if score_block_size is None:
        return (out, lse) if return_lse else out
    return (out, lse, scores) if return_lse else (out, scores)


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
    """`decode_attention` to chosen blocks of keys: `blocks` is (batch, kv_heads, n), a bool mask or int32 indices."""
    refuse_func_grad(q, k, v)
    return _sparse_decode(q, k, v, blocks, lengths, page_table, block_size, causal, scale, splits)  # type: ignore[no-any-return]


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    page_table: Tensor | None,
    offsets: Tensor | None,
    scale: float | None,
    splits: int | None,
    is_dense: bool,
) -> Axes:
    require(offsets is None or (lengths is None and page_table is None), "offsets excludes lengths and page_table")
    cache = "positions" if offsets is not None else "batch positions" if page_table is None else "pages page_size"
    axes = check_heads(
        q,
        k,
        v,
        "batch" if q.ndim == 3 else "batch tokens",
        cache,
        scale,
        HUGE_DIM if is_dense else LARGEST_DIM,
        is_dense,
    )
    axes.check("lengths", lengths, "batch", (torch.int32,))
    axes.check("page_table", page_table, "batch max_pages", (torch.int32,))
    axes.check("offsets", offsets, "batch+1", (torch.int32,))
    require(offsets is None or axes["batch+1"] == axes["batch"] + 1, "offsets must have batch + 1 elements")
    check_splits(splits)
    return axes


def _room(k: Tensor, page_table: Tensor | None) -> int:
    """The most keys that one sequence can have."""
    return k.shape[-3] * (1 if page_table is None else page_table.shape[1])


def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    page_table: Tensor | None,
    offsets: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    k_scale: float,
    v_scale: float,
    splits: int | None,
    score_block_size: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    axes = _check(q, k, v, lengths, page_table, offsets, scale, splits, is_dense=True)
    if key_mask is not None:
        require(offsets is None, "offsets excludes key_mask")
        axes.check("key_mask", key_mask, "batch positions", (torch.bool,))
        require(axes["positions"] == _room(k, page_table), "key_mask must cover all the pages of a sequence")
    require(window is None or window > 0, "window must be at least 1")
    check_softcap(softcap)
    require(0 < k_scale < math.inf and math.isfinite(v_scale), "k_scale must be positive, and both scales finite")
    require(k.dtype != q.dtype or k_scale == v_scale == 1, "k_scale and v_scale are only for an fp8 cache")
    blocks = 0
    if score_block_size is not None:
        check_block_size("score_block_size", score_block_size)
        blocks = (_room(k, page_table) + score_block_size - 1) // score_block_size
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return q.new_empty(*lse.shape, v.shape[-1]), lse, lse.new_empty(*lse.shape, blocks)


@torch.library.custom_op("pytile::decode_attention", mutates_args=())
def _decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    page_table: Tensor | None,
    offsets: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    k_scale: float,
    v_scale: float,
    splits: int | None,
    score_block_size: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = q, k, v, lengths, page_table, offsets, key_mask
    options = causal, window, scale, softcap, k_scale, v_scale, splits, score_block_size
    out, lse, scores = _plan(*tensors, *options, True)(*tensors)
    return out, lse, lse.new_empty(*lse.shape, 0) if scores is None else scores


@planned
def _plan(*arguments: Any) -> Launch:
    """Takes the operator's arguments, and whether the LSE is wanted. The launch takes the tensors."""
    q, k, v, lengths, page_table, offsets, key_mask, *options, has_lse = arguments
    if needs_value_parts(v):
        return plan_in_value_parts(_plan, (*options, has_lse))
    causal, window, scale, softcap, k_scale, v_scale, splits, block_size = options
    out_shape, lse_shape, scores_shape = (it.shape for it in _outputs(*arguments[:-1]))
    if not (out_shape.numel() and k.numel()):
        return lambda *tensors: _attend_to_nothing(*_outputs(*tensors, *options))
    layout, keys, is_packed = _layout(k, page_table), _room(k, page_table), offsets is not None
    reach, scale = min(window or 0, keys + q.numel(), 2**30), scale_of(q, scale_of(q, scale) * k_scale)
    if is_packed:
        layout, keys, k, v = "packed", min(keys, 2 * cdiv(keys, len(q))), k[None], v[None]
    fp8, has_lengths = None if k.dtype == q.dtype else dtype_name(k), is_packed or lengths is not None
    how = Decoding(
        layout, has_lengths, causal, 0, bool(block_size), bool(window), bool(softcap), fp8, key_mask is not None
    )
    how, new_out = how._replace(has_lse=bool(has_lse or block_size)), allocator(q, out_shape)
    tiles = _tiles(q, v, how, block_size)
    start = _plan_kernel(
        how, tiles, q, k, v, min(keys, window or keys), splits, scale, (reach, softcap or 0.0, v_scale)
    )

    def launch(q: Tensor, k: Tensor, v: Tensor, lengths: Any, page_table: Any, offsets: Any, key_mask: Any) -> Any:
        if is_packed:
            k, v, lengths = k[None], v[None], offsets
        out = new_out(q)
        lse: Any = q.new_empty(lse_shape, dtype=torch.float32) if how.has_lse else None
        if not block_size:
            start(q, k, v, lengths, page_table, key_mask, None, out, lse, None, None)
            return out, lse, None
        tile_max = lse.new_full((lse.numel(), scores_shape[-1] * block_size // tiles.keys), -torch.inf)
        norms = lse.new_empty(lse.numel(), 2)
        start(q, k, v, lengths, page_table, key_mask, None, out, lse, tile_max, norms)
        row_max, inv_sum = norms.view(*lse_shape, 2, 1).unbind(-2)
        largest = tile_max.view(*scores_shape, -1).amax(-1)
        return out, lse, largest.sub_(row_max).mul_(1.0 if softcap else scale).exp_().mul_(inv_sum)

    return launch


def _attend_to_nothing(out: Tensor, lse: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out.zero_(), lse.fill_(-torch.inf), scores.zero_()


def _sparse_output(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    lengths: Tensor | None,
    page_table: Tensor | None,
    block_size: int,
    causal: bool,
    scale: float | None,
    splits: int | None,
) -> Tensor:
    axes = _check(q, k, v, lengths, page_table, None, scale, splits, is_dense=False)
    check_choice(axes, blocks, "batch kv_heads", block_size, _room(k, page_table))
    return q.new_empty(*q.shape[:-1], v.shape[-1])


@torch.library.custom_op("pytile::block_sparse_decode", mutates_args=())
def _sparse_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    lengths: Tensor | None,
    page_table: Tensor | None,
    block_size: int,
    causal: bool,
    scale: float | None,
    splits: int | None,
) -> Tensor:
    out = _sparse_output(q, k, v, blocks, lengths, page_table, block_size, causal, scale, splits)
    if not (out.numel() and k.numel()):
        return out.zero_()
    lists = list_chosen(blocks[:, :, None], block_size, _room(k, page_table), lengths)
    how = Decoding(_layout(k, page_table), lengths is not None, causal, block_size)
    tiles, keys = _tiles(q, v, how, block_size), (lists.shape[-1] - 1) * block_size
    start = _plan_kernel(how, tiles, q, k, v, keys, splits, scale_of(q, scale))
    start(q, k, v, lengths, page_table, None, lists, out, None, None, None)
    return out


_decode.register_fake(_outputs)
_sparse_decode.register_fake(_sparse_output)


def _layout(k: Tensor, page_table: Tensor | None) -> Layout:
    return "padded" if page_table is None else k.shape[1]


def _plan_kernel(
    how: Decoding,
    tiles: Tiles,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: int,
    splits: int | None,
    scale: float,
    last_settings: tuple[int, float, float] = (0, 0.0, 1.0),
) -> Launch:
    """`keys` is a guess at the longest sequence, since the host must not wait to read the lengths."""
    heads, rows, tokens = heads_of(q, v), q.shape[:-1].numel(), q.shape[1] if q.ndim == 4 else 1
    blocks = len(q) * heads.kv_count * cdiv(tokens * heads.group, tiles.queries)
    resident = _resident_blocks(heads, choose_target(), tiles)
    splits = splits or count_splits(blocks, cdiv(keys, tiles.keys), resident * sm_count(q.device))
    kernel, has_tokens = decode(heads, how, tiles), q.ndim == 4
    is_aligned = all(map(has_aligned_rows, (q if has_tokens else q[:, None], k, v)))

    def start(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
        lengths, page_table, key_mask, lists, out, lse, tile_max, norms = rest
        if not has_tokens:
            q, out = q.unsqueeze(1), out.unsqueeze(1)
        if not is_aligned:
            q, k, v = map(aligned_rows, (q, k, v))
        outputs = out, lse if lse is None else lse.view(rows), tile_max, norms
        kernel(q, k, v, lengths, page_table, key_mask, lists, *outputs, scale, splits, *last_settings)

    return start


def _resident_blocks(heads: Heads, target: Target, tiles: Tiles) -> int:
    if not target.has_wgmma or is_huge(heads):
        return _RESIDENT
    return _RESIDENT_WARPS if tiles.queries == _WARP_ROWS else 1 if is_large(heads) else _RESIDENT


def _tiles(q: Tensor, v: Tensor, how: Decoding, block_size: int | None) -> Tiles:
    heads, target = heads_of(q, v), choose_target()
    tiles = small_tiles(heads, target, keys=block_size or 64)
    # Where blocks of a warpgroup would take several waves, those of one warp hide each other's start and end.
    is_plain = target.has_wgmma and how.layout == "padded" and not (how.fp8 or block_size or is_huge(heads))
    is_crowded = len(q) * heads.kv_count > _resident_blocks(heads, target, tiles) * sm_count(q.device)
    if is_plain and is_crowded and q.shape[1:-1].numel() <= _WARP_ROWS * heads.kv_count:
        return Tiles(_WARP_ROWS, tiles.keys // 2, 3, target.warp_size)
    has_room = target.shared_bytes >= _THREE_LARGE_STAGES
    if how.fp8 and not has_room:  # its tiles are held twice
        return tiles._replace(stages=1)
    return tiles._replace(stages=3) if target.has_tma and has_room and tiles.keys < 64 else tiles
