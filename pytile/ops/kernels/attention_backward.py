"""Attention backward: each block owns a tile of keys, and adds its part of each query's gradient to a float32 sum.

Scores are held transposed, keys by queries, so that they feed the gemms for the keys and the values from registers.
Where the result must be the same in every run, another kernel owns tiles of queries, and computes the scores again.
"""

import math
from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.attention import Pattern
from pytile.ops.kernels.attention_block import BY_ROW, Heads, Tiles, clear_from, load, store
from pytile.ops.kernels.block_masks import block_lists
from pytile.ops.kernels.gradient_block import DELTA, HAS_SHIFTS, OFFSET, SHIFT, GradientBlock
from pytile.ops.kernels.online_softmax import FAST_MATH, INV_SUM, LOG2E, MASKED, ROW_MAX
from pytile.ops.kernels.scoring import Scoring, captured_tensors
from pytile.ops.kernels.sequences import Packing, PositionMask, Span
from pytile.ops.kernels.tensors import elements, rows
from pytile.ops.mods.graph import parsed

_LARGE = 2.0**12  # past this logit, an offset would be rounded too coarsely, so the maximum is subtracted first


def _permuted(i: Any, j: Any, width: int) -> tuple[Any, Any]:
    """A row for each register of mma.sync's accumulators, and a column for each lane, which holds two of each 8 x 8."""
    return (i // 8 * (width // 8) + j // 8) * 2 + j % 2, i % 8 * 4 + j % 8 // 2


@pytile.jit(pass_configs=FAST_MATH)
def backward(heads: Heads, pattern: Pattern, tiles: Tiles, deterministic: bool, adds_by_tma: bool, is_amd: bool) -> Any:
    """`Extra` is the lists of query blocks and of key blocks, if any, and the captured tensors and their gradients.

    `dK` and `dV` have an axis of `parts` of the query heads, at least one for each head of keys. The caller adds those
    up. The blocks of `row_group` parts take their tiles of keys in step, so that the longest start first. An empty
    `dLse` stands for zeros.
    """
    batch, q_total, k_total, bounds, parts = T.dynamic("batch, q_total, k_total, bounds, parts")
    bm, bn, dtype, width, value_width = tiles.queries, tiles.keys, heads.dtype, heads.width, heads.value_width
    q_shape, out_shape = ((batch, q_total, heads.q_count, dim) for dim in (heads.dim, heads.value_dim))
    k_shape, v_shape = ((batch, k_total, heads.kv_count, dim) for dim in (heads.dim, heads.value_dim))
    mods, lists = parsed(pattern.mods), block_lists("queries") + block_lists("keys") if pattern.blocks else []
    # Without TMA, each lane adds its own elements to the sum, which coalesces only in the accumulator's order.
    is_permuted = not (adds_by_tma or is_amd)
    sum_shape = (bm * width // 32, 32) if is_permuted else (bm, width)

    @T.prim_func
    def attention_backward(
        Q: rows("q", q_shape, dtype),
        K: rows("k", k_shape, dtype),
        V: rows("v", v_shape, dtype),
        dOut: rows("d_out", out_shape, dtype),
        Out: rows("out", out_shape, dtype),
        Lse: elements("lse", q_shape[:3], "float32"),
        Norms: T.Tensor((*q_shape[:3], 2), "float32"),
        dLse: elements("d_lse", T.dynamic("d_lse_batch, d_lse_total, d_lse_heads"), "float32"),
        dQ: rows("d_q", q_shape, dtype),
        dK: rows("d_k", (batch, k_total, parts, heads.dim), dtype),
        dV: rows("d_v", (batch, k_total, parts, heads.value_dim), dtype),
        Delta: elements("delta", q_shape[:3], "float32"),
        QOffsets: elements("q_offsets", (bounds,), "int32"),
        KOffsets: elements("k_offsets", (bounds,), "int32"),
        window: T.int32,
        scale: T.float32,
        row_group: T.int32,
        *Extra: lists + captured_tensors(mods, with_gradients=True),
    ) -> None:
        q_packing = Packing(QOffsets if pattern.packed else None, q_total, bm)
        k_packing = Packing(KOffsets if pattern.packed else None, k_total, bn)
        q_grid = batch, heads.q_count, q_packing.tile_count
        Stats = T.alloc_global((*q_grid, 4, bm), "float32")
        dQSum = None if deterministic else T.alloc_global((*q_grid, *sum_shape), "float32")
        softmax_scale = Scoring.softmax_scale(mods, scale)

        def query_tile(number: Any) -> tuple[Any, Any, Any]:
            """Neighbouring blocks take the heads of the same positions, which usually lie together."""
            b, tile_id, head = T.index_to_coordinates(number, (batch, q_packing.tile_count, heads.q_count))
            return b, head, tile_id

        def masking(b: Any, head: Any, queries: Span, keys: Span) -> tuple[PositionMask, Scoring]:
            mask = PositionMask(queries.length, keys.length, pattern.causal, window if pattern.windowed else None)
            return mask, Scoring(mods, Extra[len(lists) :], scale, b, head, mask.past if pattern.aligns_ends else 0)

        def load_keys(block: GradientBlock, b: Any, kv_head: Any, keys: Span, first: Any) -> None:
            load(K, block.k, b, keys.start + first, kv_head)
            load(V, block.v, b, keys.start + first, kv_head)
            if pattern.packed:
                clear_from(block.k, keys.length - first)
                clear_from(block.v, keys.length - first)

        def load_queries(block: GradientBlock, b: Any, head: Any, queries: Span, first: Any) -> None:
            load(Q, block.q, b, queries.start + first, head)
            T.copy(Stats[b, head, queries.first_tile + first // bm, :, :], block.stats)
            load(dOut, block.d_out, b, queries.start + first, head)
            if pattern.packed:
                clear_from(block.q, queries.length - first)
                clear_from(block.d_out, queries.length - first)

        with T.Kernel(math.prod(q_grid), threads=256) as number:
            b, head, tile_id = query_tile(number)
            first, count = q_packing.positions(tile_id)
            out = T.alloc_fragment((bm, value_width), "float32")
            d_out = T.alloc_fragment((bm, value_width), "float32")
            shifts, lses, d_lses, inv_sums, row_maxes = (T.alloc_fragment((bm,), "float32") for _ in range(5))
            for i in T.Parallel(bm):  # in a loop of their own, so that all these loads are in flight together
                lses[i], d_lses[i] = Lse[b, first + i, head], dLse[b, first + i, head]
                inv_sums[i], row_maxes[i] = Norms[b, first + i, head, INV_SUM], Norms[b, first + i, head, ROW_MAX]
            load(Out, out, b, first, head)
            load(dOut, d_out, b, first, head)
            out *= d_out
            delta = T.reduce_sum(out)
            for i in T.Parallel(bm):
                whole = delta[i] - d_lses[i] if i < count and lses[i] != MASKED else 0.0
                # An inverse sum of 0 gives weights of 0 to a row that saw nothing, or is not this sequence's.
                inv_sum = inv_sums[i] if i < count else 0.0
                row_max = 0.0 if inv_sum == 0 else row_maxes[i]
                shifts[i] = row_max if T.abs(row_max * softmax_scale) > _LARGE else 0.0
                Stats[b, head, tile_id, OFFSET, i] = (row_max - shifts[i]) * (softmax_scale * LOG2E) - T.log2(inv_sum)
                Stats[b, head, tile_id, SHIFT, i] = shifts[i]
                Stats[b, head, tile_id, DELTA, i] = whole
                if i < count:
                    Delta[b, first + i, head] = whole
            Stats[b, head, tile_id, HAS_SHIFTS, :] = T.reduce_absmax(shifts)
            if not deterministic:
                T.clear(dQSum[b, head, tile_id, :, :])

        with T.Kernel(batch * parts * k_packing.tile_count, threads=tiles.threads) as number:
            group, tile_id = divmod(number // T.max(row_group, 1), k_packing.tile_count)
            b, part = divmod(group * T.max(row_group, 1) + number % T.max(row_group, 1), parts)
            each = heads.q_count // parts
            kv_head = part * each // heads.group
            block = GradientBlock(heads, tiles, softmax_scale)
            d_q = T.alloc_fragment((bm, width), "float32")
            d_k = T.alloc_fragment((bn, width), "float32")
            d_v = T.alloc_fragment((bn, value_width), "float32")

            def add_to_sum(head: Any, tile: Any) -> None:
                if is_permuted:
                    for i, j in T.Parallel(bm, width):
                        T.atomic_add(dQSum[b, head, tile, *_permuted(i, j, width)], d_q[i, j])
                elif adds_by_tma:
                    d_q_staged = T.alloc_shared((bm, width), "float32")
                    T.copy(d_q, d_q_staged)
                    T.atomic_add(dQSum[b, head, tile, :, :], d_q_staged)
                else:
                    T.atomic_add(dQSum[b, head, tile, :, :], d_q)

            sequence = k_packing.owner(tile_id)
            queries, keys = q_packing.seen_span(sequence), k_packing.span(sequence)
            first = (tile_id - keys.first_tile) * bn
            load_keys(block, b, kv_head, keys, first)
            T.clear(d_k)
            T.clear(d_v)
            for head in T.serial(part * each, (part + 1) * each):
                mask, scoring = masking(b, head, queries, keys)
                walk = pattern.query_walk(Extra[:4], b, head, first, tiles, mask)
                for step in T.Pipelined(walk.start, walk.stop, num_stages=tiles.stages):
                    query = walk.position(step)
                    load_queries(block, b, head, queries, query)
                    block.differentiate(query, first, mask, scoring, walk.is_partial(step), adds_gradients=True)
                    if not deterministic:
                        block.share_d_logits()
                    T.gemm(block.weights, block.d_out, d_v, policy=BY_ROW)
                    if not deterministic:
                        T.gemm(block.d_logits_shared, block.k, d_q, transpose_A=True, clear_accum=True)
                    T.gemm(block.d_logits, block.q, d_k, policy=BY_ROW)
                    if not deterministic:
                        add_to_sum(head, queries.first_tile + query // bm)

            d_k *= scale
            T.copy(d_k, block.k)
            T.copy(d_v, block.v)
            store(block.k, dK, b, keys.start + first, part, keys.length - first)
            store(block.v, dV, b, keys.start + first, part, keys.length - first)

        def recompute(d_q: Any, b: Any, head: Any, tile_id: Any) -> None:
            block, sequence = GradientBlock(heads, tiles, softmax_scale), q_packing.owner(tile_id)
            queries, keys = q_packing.span(sequence), k_packing.seen_span(sequence)
            first = (tile_id - queries.first_tile) * bm
            mask, scoring = masking(b, head, queries, keys)
            walk = pattern.key_walk(Extra[4:8], b, head, first, tiles, mask)
            load_queries(block, b, head, queries, first)
            T.clear(d_q)
            for step in T.Pipelined(walk.start, walk.stop, num_stages=tiles.stages):
                key = walk.position(step)
                load_keys(block, b, head // heads.group, keys, key)
                block.differentiate(first, key, mask, scoring, walk.is_partial(step), adds_gradients=False)
                block.share_d_logits()
                T.gemm(block.d_logits_shared, block.k, d_q, transpose_A=True)

        with T.Kernel(math.prod(q_grid), threads=tiles.threads if deterministic else 256) as number:
            b, head, tile_id = query_tile(number)
            first, count = q_packing.positions(tile_id)
            d_q = T.alloc_fragment((bm, width), "float32")
            if deterministic:
                recompute(d_q, b, head, tile_id)
            elif is_permuted:
                for i, j in T.Parallel(bm, width):
                    d_q[i, j] = dQSum[b, head, tile_id, *_permuted(i, j, width)]
            else:
                T.copy(dQSum[b, head, tile_id, :, :], d_q)
            d_q *= scale
            store(d_q, dQ, b, first, head, count)

    return attention_backward


@pytile.jit
def add_parts(dtype: str, dim: int) -> Any:
    """Adds up the parts of `dK` or `dV` that belong to each head."""
    batch, length, heads, each = T.dynamic("batch, length, heads, each")
    height = max(2048 // pytile.next_power_of_2(dim), 1)

    @T.prim_func
    def add_parts(
        Parts: T.Tensor((batch, length * heads, each, dim), dtype),
        Whole: rows("whole", (batch, length, heads, dim), dtype),
    ) -> None:
        across = T.ceildiv(length * heads, height)
        with T.Kernel(batch * across, threads=128) as block:
            b, first = block // across, block % across * height
            total = T.alloc_fragment((height, pytile.next_power_of_2(dim)), "float32")
            T.clear(total)
            for part in T.unroll(each, unroll_factor=2):
                total += Parts[b, first : first + height, part, : total.shape[1]]
            for i, j in T.Parallel(*total.shape):
                Whole[b, (first + i) // heads, (first + i) % heads, j] = total[i, j]

    return add_parts
