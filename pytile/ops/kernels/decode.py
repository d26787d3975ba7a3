"""Flash decoding: a few queries against a long cache, whose keys are split among blocks.

The query heads that share a head of the cache are rows of one tile, so that the cache is read once.
"""

from typing import Any, NamedTuple

import pytile
import pytile.language as T
from pytile.ops.kernels.attention_block import AttentionBlock, Heads, Tiles, clear_from
from pytile.ops.kernels.caches import CachedSequence, Layout
from pytile.ops.kernels.online_softmax import FAST_MATH
from pytile.ops.kernels.splits import Splits
from pytile.ops.kernels.tensors import elements, rows


class Decoding(NamedTuple):
    layout: Layout
    has_lengths: bool
    causal: bool
    block_size: int = 0  # if set, it visits only the listed blocks of keys, each of one or more tiles
    has_tile_max: bool = False  # it reports the largest score in each tile, and each row's softmax statistics
    windowed: bool = False
    capped: bool = False
    fp8: str | None = None  # the cache's dtype, if that is not the queries'
    has_key_mask: bool = False
    has_lse: bool = False


@pytile.jit(pass_configs=FAST_MATH)
def decode(heads: Heads, how: Decoding, tiles: Tiles) -> Any:
    batch, tokens, outer, room, all_rows = T.dynamic("batch, tokens, outer, room, all_rows")
    bounds, pages, masked, listed, blocks = T.dynamic("bounds, pages, masked, listed, blocks")
    bm, bn, dtype, group = tiles.queries, tiles.keys, heads.dtype, heads.group
    parts = how.block_size // bn

    @T.prim_func
    def decode_attention(
        Q: rows("q", (batch, tokens, heads.q_count, heads.dim), dtype),
        K: rows("k", (outer, room, heads.kv_count, heads.dim), how.fp8 or dtype),
        V: rows("v", (outer, room, heads.kv_count, heads.value_dim), how.fp8 or dtype),
        Lengths: elements("lengths", (bounds,), "int32"),
        Pages: elements("pages", (batch, pages), "int32"),
        KeyMask: elements("key_mask", (batch, masked), "bool"),
        Lists: elements("lists", (batch, heads.kv_count, 1, listed), "int32"),
        Out: T.Tensor((batch, tokens, heads.q_count, heads.value_dim), dtype),
        Lse: elements("lse", (all_rows,), "float32"),
        TileMax: elements("tile_max", (all_rows, blocks), "float32"),
        Norms: T.Tensor((all_rows, 2), "float32"),
        scale: T.float32,
        count: T.int32,
        window: T.int32,
        softcap: T.float32,
        v_scale: T.float32,
    ) -> None:
        softmax_scale = 1.0 if how.capped else scale
        Rows = T.view(Out, (batch * tokens * heads.q_count, heads.value_dim))
        splits = Splits(count, Rows, Lse if how.has_lse else None, Norms if how.has_tile_max else None)
        row_tiles = T.ceildiv(tokens * group, bm)
        with T.Kernel(count * heads.kv_count * row_tiles * batch, threads=tiles.threads) as number:
            b, split, row_tile, kv_head = T.index_to_coordinates(number, (batch, count, row_tiles, heads.kv_count))
            cached = CachedSequence(how.layout, K, Lengths if how.has_lengths else None, Pages, b)
            real_rows = tokens * group - row_tile * bm
            skipped = T.max(cached.length - (tokens - 1) - window, 0) // bn if how.windowed else 0
            steps = Lists[b, kv_head, 0, 0] * parts if parts else T.ceildiv(cached.length, bn) - skipped

            def token(i: Any) -> Any:
                return (row_tile * bm + i) // group

            def head(i: Any) -> Any:
                return kv_head * group + (row_tile * bm + i) % group

            def row(i: Any) -> Any:
                return (b * tokens + token(i)) * heads.q_count + head(i)

            def end(token: Any) -> Any:
                """Of the keys that it sees."""
                after = cached.length - (tokens - 1 - token)
                return (
                    after if how.causal else T.min(after - 1 + window, cached.length) if how.windowed else cached.length
                )

            def is_in_window(token: Any, key: Any) -> Any:
                return not how.windowed or key >= cached.length - (tokens - 1 - token) - window

            def sees(token: Any, key: Any) -> Any:
                return T.And(T.And(key < end(token), is_in_window(token, key)), cached.has_page(key))

            block = AttentionBlock(heads, tiles, softmax_scale)
            k = T.alloc_shared(block.k.shape, how.fp8) if how.fp8 else block.k
            v = T.alloc_shared(block.v.shape, how.fp8) if how.fp8 else block.v
            for i, j in T.Parallel(*block.q.shape):
                block.q[i, j] = Q[b, token(i), head(i), j]
            for step in T.Pipelined(*splits.share(split, steps), num_stages=tiles.stages):
                n = Lists[b, kv_head, 0, 1 + step // parts] * parts + step % parts if parts else skipped + step
                cached.load(K, k, n * bn, kv_head)
                cached.load(V, v, n * bn, kv_head)
                if how.fp8:
                    T.copy(k, block.k)
                    T.copy(v, block.v)
                block.qk_gemm()
                if how.capped:
                    block.modify(lambda score, i, j: softcap * T.tanh(score * (scale / softcap)))
                if (n + 1) * bn > end(0) or not is_in_window(tokens - 1, n * bn) or cached.may_lack_pages(n * bn, bn):
                    block.mask(lambda i, j: sees(token(i), n * bn + j))
                if how.has_key_mask:
                    block.mask(lambda i, j: KeyMask[b, n * bn + j])
                if how.has_tile_max:
                    tile_max = T.alloc_fragment((bm,), "float32")
                    T.reduce_max(block.scores, tile_max, dim=1)
                    for i in T.Parallel(bm):
                        if i < real_rows:
                            TileMax[row(i), n] = tile_max[i]
                block.softmax_step()
                clear_from(block.v, cached.length - n * bn)
                block.pv_gemm()
            block.softmax.end(block.acc)
            if how.fp8:
                block.acc *= v_scale
            splits.store(split, block.acc, block.softmax, real_rows, row)
        splits.merge(softmax_scale)

    return decode_attention
