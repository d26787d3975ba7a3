"""Attention over whole sequences that visits only some of the keys."""

import torch
from torch import Tensor

from pytile.ops.arguments import aligned_rows, refuse_func_grad, require
from pytile.ops.entries.blocks import check_block_count, check_choice, list_chosen
from pytile.ops.entries.heads import check_heads, heads_of, is_large, is_small, large_tiles, scale_of, small_tiles
from pytile.ops.kernels.block_sparse import block_sparse
from pytile.ops.kernels.vertical_slash import vertical_slash
from pytile.runtime.devices import choose_target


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
    """`attention` in which each block of queries sees only chosen blocks of keys.

    `blocks` is (batch, heads or kv_heads or 1, query blocks, n): a bool mask over the key blocks, or int32 indices of
    them. An index that is repeated counts once, and one that is out of range, such as -1, is ignored.
    """
    refuse_func_grad(q, k, v)
    return _block_sparse(q, k, v, blocks, block_size, causal, scale)  # type: ignore[no-any-return]


def vertical_slash_attention(
    q: Tensor, k: Tensor, v: Tensor, verticals: Tensor, slashes: Tensor, *, scale: float | None = None
) -> Tensor:
    """Causal `attention` to the keys in `verticals`, and along the diagonals that lie `slashes` before each query.

    Both are int32, (batch, heads, n), in any order. Diagonals are covered by tiles of 64 by 64, and a query sees all of
    those tiles: `reference.vertical_slash_attention` gives the exact rule.
    """
    refuse_func_grad(q, k, v)
    return _vertical_slash(q, k, v, verticals, slashes, scale)  # type: ignore[no-any-return]


def _block_sparse_output(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, block_size: int, causal: bool, scale: float | None
) -> Tensor:
    axes = check_heads(q, k, v, "batch queries", "batch keys", scale)
    check_choice(axes, blocks, "batch groups query_blocks", block_size, axes["keys"])
    check_block_count(axes["query_blocks"], block_size, axes["queries"], "queries")
    require(
        axes["groups"] > 0 and axes["heads"] % axes["groups"] == 0, "the second axis of blocks must divide the heads"
    )
    return q.new_empty(*q.shape[:-1], v.shape[-1])


@torch.library.custom_op("pytile::block_sparse_attention", mutates_args=())
def _block_sparse(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, block_size: int, causal: bool, scale: float | None
) -> Tensor:
    out = _block_sparse_output(q, k, v, blocks, block_size, causal, scale)
    if not (out.numel() and k.numel()):
        return out.zero_()
    heads, target = heads_of(q, v), choose_target()
    tiles = large_tiles(heads, target) if block_size >= 128 else small_tiles(heads, target, block_size, block_size)
    lists = list_chosen(blocks, block_size, k.shape[1], None, q.shape[1] if causal else 0)
    kernel = block_sparse(heads, blocks.shape[1], causal, block_size, tiles)
    kernel(*map(aligned_rows, (q, k, v)), lists, out, scale_of(q, scale))
    return out


def _vertical_slash_output(
    q: Tensor, k: Tensor, v: Tensor, verticals: Tensor, slashes: Tensor, scale: float | None
) -> Tensor:
    axes = check_heads(q, k, v, "batch positions", "batch positions", scale)
    axes.check("verticals", verticals, "batch heads verticals", (torch.int32,))
    axes.check("slashes", slashes, "batch heads slashes", (torch.int32,))
    return q.new_empty(*q.shape[:-1], v.shape[-1])


@torch.library.custom_op("pytile::vertical_slash_attention", mutates_args=())
def _vertical_slash(q: Tensor, k: Tensor, v: Tensor, verticals: Tensor, slashes: Tensor, scale: float | None) -> Tensor:
    out = _vertical_slash_output(q, k, v, verticals, slashes, scale)
    if out.numel():
        heads, target = heads_of(q, v), choose_target()
        is_tight = is_large(heads) and target.shared_bytes <= 64 << 10  # the usual tiles alone can fill that
        tiles = small_tiles(heads, target, keys=16 if is_tight else 64)
        kernel = vertical_slash(heads, tiles._replace(stages=4) if target.has_tma and is_small(heads) else tiles)
        kernel(*map(aligned_rows, (q, k, v)), verticals, slashes, out, scale_of(q, scale))
    return out


_block_sparse.register_fake(_block_sparse_output)
_vertical_slash.register_fake(_vertical_slash_output)
