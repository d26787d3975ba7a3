"""Chooses the tiles of the attention kernels, and launches them, for `attention` and `flex_attention` alike."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pytile.math import cdiv
from pytile.ops.arguments import aligned_rows, has_aligned_rows, packed
from pytile.ops.calls import Launch, planned
from pytile.ops.entries.heads import heads_of, is_huge, is_large, is_small, large_tiles, scale_of, small_tiles
from pytile.ops.hardware import sm_count
from pytile.ops.kernels.attention import Pattern, forward
from pytile.ops.kernels.attention_backward import add_parts, backward
from pytile.ops.kernels.attention_block import Heads, Tiles
from pytile.ops.kernels.sequences import count_tiles
from pytile.ops.kernels.tile_scheduler import plan_backward, plan_scheduler
from pytile.runtime.devices import choose_target
from pytile.targets import Target

_LONG = 1024  # queries


def plan_forward(
    pattern: Pattern,
    inputs: Sequence[Tensor],
    has_sinks: bool,
    has_statistics: bool,
    q_offsets: Tensor | None,
    window: int | None,
    scale: float | None,
) -> Launch:
    """For `q`, `k` and `v` like these, of (batch, position, head, feature), that are not empty."""
    q, k, v = inputs
    heads, target = heads_of(q, v), choose_target()
    tiles = _forward_tiles(heads, target, pattern, k.shape[1])
    rows, q_tiles = len(q) * heads.q_count, count_tiles(q_offsets, q.shape[1], tiles.queries)
    is_uneven, resident = pattern.causal or bool(pattern.blocks), _resident_blocks(heads, target, tiles)
    # The registers of a score_mod may leave room for fewer blocks than that.
    may_persist = target.has_wgmma and not pattern.packed and not (pattern.mods and resident > 1)
    settings = (
        *_settings(q, k, window, scale),
        *plan_scheduler(rows, q_tiles, is_uneven, resident * sm_count(q.device), may_persist),
    )
    kernel, is_aligned = forward(heads, pattern, has_sinks, has_statistics, tiles), all(map(has_aligned_rows, inputs))

    def launch(inputs: Sequence[Tensor], rest: Sequence[Tensor | None], extra: Sequence[Tensor]) -> None:
        """`rest` is the output, the log-sum-exp, the statistics, the sinks, and the two offsets."""
        kernel(*(inputs if is_aligned else map(aligned_rows, inputs)), *rest, *settings, *extra)

    return launch


def run_backward(
    pattern: Pattern,
    inputs: Sequence[Tensor],
    statistics: Sequence[Tensor],
    gradients: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    window: int | None,
    scale: float | None,
    extra: Sequence[Tensor],
) -> None:
    """The three groups are (q, k, v, d_out, out), (lse, norms, d_lse) and (d_q, d_k, d_v, delta)."""
    (q, k, v, *_), (lse, norms, d_lse), (d_q, d_k, d_v, delta) = inputs, statistics, gradients
    start = _plan_backward(pattern, q, k, v, offsets[1], window, scale, is_deterministic())
    start((*map(aligned_rows, inputs), lse, packed(norms), d_lse, d_q), d_k, d_v, (delta, *offsets), extra)


def given_gradients(out: Tensor, lse: Tensor, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor, Tensor]:
    """Autograd gives None for a result that was not used. That is nearly always the LSE, so no kernel fills zeros."""
    return torch.zeros_like(out) if d_out is None else d_out, lse[:0] if d_lse is None else d_lse


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()


@planned
def _plan_backward(
    pattern: Pattern,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_offsets: Tensor | None,
    window: int | None,
    scale: float | None,
    deterministic: bool,
) -> Launch:
    heads, target = heads_of(q, v), choose_target()
    length = cdiv(q.shape[1], 1 if k_offsets is None else max(len(k_offsets) - 1, 1))
    tiles = _backward_tiles(heads, target, pattern, length, deterministic)
    adds_by_tma = target.has_tma and not (target.has_wgmma and is_large(heads))  # a second stage is worth more
    kernel = backward(heads, pattern, tiles, deterministic, adds_by_tma, target.is_amd)
    k_tiles, is_uneven = count_tiles(k_offsets, k.shape[1], tiles.keys), pattern.causal or bool(pattern.blocks)
    parts, row_group = plan_backward(len(q), heads, k_tiles, length, is_uneven, sm_count(q.device))
    settings = *_settings(q, k, window, scale), row_group

    def start(
        before: Sequence[Tensor], d_k: Tensor, d_v: Tensor, after: Sequence[Tensor | None], extra: Sequence[Tensor]
    ) -> None:
        is_split = parts > heads.kv_count
        split = [it.new_empty(*it.shape[:2], parts, it.shape[3]) if is_split else it for it in (d_k, d_v)]
        kernel(*before, *split, *after, *settings, *extra)
        for whole, by_part in zip((d_k, d_v), split, strict=True) if is_split else ():
            add_parts(heads.dtype, whole.shape[3])(
                by_part.view(len(whole), -1, parts // heads.kv_count, whole.shape[3]), whole
            )

    return start


def _settings(q: Tensor, k: Tensor, window: int | None, scale: float | None) -> tuple[int, float]:
    """A window is cut to the lengths, so that positions cannot overflow."""
    return min(window or 0, max(q.shape[1], k.shape[1])), scale_of(q, scale)


def _divide(tiles: Tiles, blocks: tuple[int, int] | None) -> bool:
    return not blocks or not (blocks[0] % tiles.queries or blocks[1] % tiles.keys)


def _is_short(heads: Heads, keys: int) -> bool:
    """Large tiles waste much of a short diagonal, and no other block on the SM hides their prologue and epilogue."""
    return keys <= (3072 if is_small(heads) else 384 if is_large(heads) else 800)


def _forward_tiles(heads: Heads, target: Target, pattern: Pattern, keys: int) -> Tiles:
    if target.has_wgmma and _is_short(heads, keys) and not (is_huge(heads) or pattern.blocks):
        if pattern.causal:
            return Tiles(64, 64, 2, 128)
        if is_small(heads):
            return Tiles(64, 128, 2, 128)
    # With small heads the softmax dominates, and a third warpgroup hides it.
    choices = [Tiles(192, 128, 2, 384)] * (target.has_wgmma and is_small(heads)) + [large_tiles(heads, target)]
    fitting = small_tiles(heads, target, *(it & -it for it in pattern.blocks or ()))
    return next((it for it in choices if _divide(it, pattern.blocks)), fitting)


def _resident_blocks(heads: Heads, target: Target, tiles: Tiles) -> int:
    """How many blocks of the forward kernel an SM is known to hold."""
    if not target.has_wgmma or tiles.threads > 128 or is_large(heads):
        return 1
    return 3 if is_small(heads) and tiles.keys <= 64 else 2


def _backward_tiles(heads: Heads, target: Target, pattern: Pattern, length: int, deterministic: bool) -> Tiles:
    blocks = pattern.blocks
    if is_huge(heads):
        tiles = Tiles(32, 32, 1, 256) if target.has_wgmma else Tiles(16, 16, 1, 128)
    elif target.has_wgmma and is_small(heads) and length >= _LONG and not (pattern.mods or deterministic):
        tiles = Tiles(128, 128, 2, 256)  # which leaves no registers for a score_mod
    elif target.has_wgmma:
        tiles = Tiles(64, 64 if is_large(heads) else 128, 2, 256)
    else:
        tiles = Tiles(16, 32, 2, 128) if is_large(heads) else Tiles(32, 64, 2, 4 * target.warp_size)
        tiles = tiles._replace(stages=1) if deterministic and target.shared_bytes <= 64 << 10 else tiles
    if not blocks or _divide(tiles, blocks):
        return tiles
    queries, keys = math.gcd(tiles.queries, blocks[0], 32), math.gcd(tiles.keys, blocks[1], 64)
    return Tiles(queries, keys, tiles.stages, 2 * target.warp_size if is_small(heads) and keys <= 32 else 128)
