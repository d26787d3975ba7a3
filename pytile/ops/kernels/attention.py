"""Attention forward: a block takes one tile of one head's queries at a time, and loops over the keys that they see."""

from typing import Any, NamedTuple

import pytile
import pytile.language as T
from pytile.ops.kernels.attention_block import AttentionBlock, Heads, Tiles, clear_from, load
from pytile.ops.kernels.block_masks import Walk, block_lists, in_order, listed
from pytile.ops.kernels.online_softmax import FAST_MATH
from pytile.ops.kernels.scoring import Scoring, captured_tensors
from pytile.ops.kernels.sequences import Packing, PositionMask
from pytile.ops.kernels.tensors import elements, rows
from pytile.ops.kernels.tile_scheduler import TileScheduler
from pytile.ops.mods.graph import parsed


class Pattern(NamedTuple):
    causal: bool
    windowed: bool
    packed: bool
    mods: str | None = None  # the text of a score_mod and a mask_mod
    blocks: tuple[int, int] | None = None  # the queries and the keys in a block of a BlockMask
    aligns_ends: bool = True  # the mods see the last query at the last key's position, and not the first at 0

    def key_walk(self, Lists: Any, b: Any, head: Any, first: Any, tiles: Tiles, mask: PositionMask) -> Walk:
        if self.blocks:
            return listed(Lists, b, head, first // self.blocks[0], self.blocks[1], tiles.keys)
        return in_order(mask.key_tiles(first, tiles.queries, tiles.keys), tiles.keys)

    def query_walk(self, Lists: Any, b: Any, head: Any, first: Any, tiles: Tiles, mask: PositionMask) -> Walk:
        if self.blocks:
            return listed(Lists, b, head, first // self.blocks[1], self.blocks[0], tiles.queries)
        return in_order(mask.query_tiles(first, tiles.keys, tiles.queries), tiles.queries)


@pytile.jit(pass_configs=FAST_MATH)
def forward(heads: Heads, pattern: Pattern, has_sinks: bool, has_statistics: bool, tiles: Tiles) -> Any:
    """`Extra` is the lists of key blocks, if there are any, and the tensors that the mods capture."""
    batch, q_total, k_total, bounds = T.dynamic("batch, q_total, k_total, bounds")
    bm, bn, dtype = tiles.queries, tiles.keys, heads.dtype
    mods, lists = parsed(pattern.mods), block_lists("keys") if pattern.blocks else []

    @T.prim_func
    def attention(
        Q: rows("q", (batch, q_total, heads.q_count, heads.dim), dtype),
        K: rows("k", (batch, k_total, heads.kv_count, heads.dim), dtype),
        V: rows("v", (batch, k_total, heads.kv_count, heads.value_dim), dtype),
        Out: rows("out", (batch, q_total, heads.q_count, heads.value_dim), dtype),
        Lse: elements("lse", (batch, q_total, heads.q_count), "float32"),
        Norms: T.Tensor((batch, q_total, heads.q_count, 2), "float32"),
        Sinks: elements("sinks", (heads.q_count,), "float32"),
        QOffsets: elements("q_offsets", (bounds,), "int32"),
        KOffsets: elements("k_offsets", (bounds,), "int32"),
        window: T.int32,
        scale: T.float32,
        workers: T.int32,
        paired: T.int32,
        row_group: T.int32,
        *Extra: lists + captured_tensors(mods),
    ) -> None:
        q_packing = Packing(QOffsets if pattern.packed else None, q_total, bm)
        k_packing = Packing(KOffsets if pattern.packed else None, k_total, bn)
        scheduler = TileScheduler(workers, paired, row_group)

        def attend(b: Any, head: Any, tile_id: Any) -> None:
            sequence = q_packing.owner(tile_id)
            queries, keys = q_packing.span(sequence), k_packing.seen_span(sequence)
            mask = PositionMask(queries.length, keys.length, pattern.causal, window if pattern.windowed else None)
            first = (tile_id - queries.first_tile) * bm
            walk = pattern.key_walk(Extra[: len(lists)], b, head, first, tiles, mask)
            stop = walk.stop if not pattern.packed or first < queries.length else 0
            scoring = Scoring(mods, Extra[len(lists) :], scale, b, head, mask.past if pattern.aligns_ends else 0)

            block = AttentionBlock(heads, tiles, Scoring.softmax_scale(mods, scale))
            sink = Sinks[head] if has_sinks else None
            load(Q, block.q, b, queries.start + first, head)
            for step in T.Pipelined(walk.start, stop, num_stages=tiles.stages):
                key = walk.position(step)
                load(K, block.k, b, keys.start + key, head // heads.group)
                block.qk_gemm()
                if mods.score is not None:
                    block.modify(lambda score, i, j: scoring.modified(score, first + i, key + j))
                if mods.mask is not None and walk.is_partial(step):
                    block.mask(lambda i, j: scoring.sees(first + i, key + j))
                block.mask(lambda i, j: mask.sees(first + i, key + j))
                block.softmax_step()
                load(V, block.v, b, keys.start + key, head // heads.group)
                if pattern.packed:
                    clear_from(block.v, keys.length - key)
                block.pv_gemm()
            block.epilogue(
                Out, b, queries.start + first, head, queries.length - first if pattern.packed else None, sink
            )
            for i in T.Parallel(bm):
                if has_statistics and first + i < queries.length:
                    Lse[b, queries.start + first + i, head] = block.softmax.lse[i]
                    block.softmax.store_norm(Norms, (b, queries.start + first + i, head), i)

        with T.Kernel(workers, threads=tiles.threads) as worker:
            count = scheduler.iterations(worker, batch * heads.q_count, q_packing.tile_count)
            for step in T.serial(count, independent=True):
                row, tile_id = scheduler.tile_at(worker, step, q_packing.tile_count)
                attend(row // heads.q_count, row % heads.q_count, tile_id)

    return attention
