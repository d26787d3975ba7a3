"""Attention backward: each block owns a tile of keys, and adds its part of each query's gradient to a float32 sum.

Scores are held transposed, keys by queries, so that they feed the gemms for the keys and the values from registers.
"""

import math
from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.attention import Pattern
from pytile.ops.kernels.attention_block import BY_ROW, Heads, Tiles, clear_from, load, store
from pytile.ops.kernels.online_softmax import FAST_MATH, INV_SUM, LOG2E, MASKED, ROW_MAX, at_most
from pytile.ops.kernels.sequences import Packing, PositionMask
from pytile.ops.kernels.tensors import elements, rows

# The rows of a tile's statistics. A weight is 2 ** ((score - shift) * gain - offset), and nearly every shift is 0.
OFFSET, DELTA, SHIFT, HAS_SHIFTS = range(4)
_LARGE = 2.0**12  # past this logit, an offset would be rounded too coarsely, so the maximum is subtracted first


def _permuted(i: Any, j: Any, width: int) -> tuple[Any, Any]:
    """A row for each register of mma.sync's accumulators, and a column for each lane, which holds two of each 8 x 8."""
    return (i // 8 * (width // 8) + j // 8) * 2 + j % 2, i % 8 * 4 + j % 8 // 2


@pytile.jit(pass_configs=FAST_MATH)
def backward(heads: Heads, pattern: Pattern, tiles: Tiles, has_tma: bool, is_amd: bool) -> Any:
    batch, q_total, k_total, bounds = T.dynamic("batch, q_total, k_total, bounds")
    bm, bn, dtype, width, value_width = tiles.queries, tiles.keys, heads.dtype, heads.width, heads.value_width
    q_shape, out_shape = ((batch, q_total, heads.q_count, dim) for dim in (heads.dim, heads.value_dim))
    k_shape, v_shape = ((batch, k_total, heads.kv_count, dim) for dim in (heads.dim, heads.value_dim))
    # With fewer than 16 keys for each warp, warps share rows, and pass their operands through shared memory.
    by_rows = 2 * bn >= tiles.threads
    alloc_operand = T.alloc_fragment if by_rows else T.alloc_shared
    # Without TMA, each lane adds its own elements to the sum, which coalesces only in the accumulator's order.
    is_permuted = not (has_tma or is_amd)
    sum_shape = (bm * width // 32, 32) if is_permuted else (bm, width)

    @T.prim_func
    def attention_backward(
        Q: rows("q", q_shape, dtype),
        K: rows("k", k_shape, dtype),
        V: rows("v", v_shape, dtype),
        dOut: rows("d_out", out_shape, dtype),
        Out: T.Tensor(out_shape, dtype),
        Lse: elements("lse", q_shape[:3], "float32"),
        Norms: T.Tensor((*q_shape[:3], 2), "float32"),
        dLse: elements("d_lse", q_shape[:3], "float32"),
        dQ: T.Tensor(q_shape, dtype),
        dK: T.Tensor(k_shape, dtype),
        dV: T.Tensor(v_shape, dtype),
        Delta: elements("delta", q_shape[:3], "float32"),
        QOffsets: elements("q_offsets", (bounds,), "int32"),
        KOffsets: elements("k_offsets", (bounds,), "int32"),
        window: T.int32,
        scale: T.float32,
    ) -> None:
        q_packing = Packing(QOffsets if pattern.packed else None, q_total, bm)
        k_packing = Packing(KOffsets if pattern.packed else None, k_total, bn)
        q_grid, k_grid = (batch, heads.q_count, q_packing.tile_count), (batch, heads.kv_count, k_packing.tile_count)
        Stats = T.alloc_global((*q_grid, 4, bm), "float32")
        dQSum = T.alloc_global((*q_grid, *sum_shape), "float32")

        with T.Kernel(math.prod(q_grid), threads=256) as number:
            b, head, tile_id = T.index_to_coordinates(number, q_grid)
            first, count = q_packing.positions(tile_id)
            out = T.alloc_fragment((bm, value_width), "float32")
            d_out = T.alloc_fragment((bm, value_width), "float32")
            delta = T.alloc_fragment((bm,), "float32")
            shifts, largest = T.alloc_fragment((bm,), "float32"), T.alloc_fragment((1,), "float32")
            load(Out, out, b, first, head)
            load(dOut, d_out, b, first, head)
            for i, j in T.Parallel(bm, value_width):
                out[i, j] *= d_out[i, j]
            T.reduce_sum(out, delta, dim=1)
            for i in T.Parallel(bm):
                lse = Lse[b, first + i, head] if i < count else MASKED
                whole = 0.0 if lse == MASKED else delta[i] - dLse[b, first + i, head]
                # An inverse sum of 0 gives weights of 0 to a row that saw nothing, or is not this sequence's.
                inv_sum = Norms[b, first + i, head, INV_SUM] if i < count else 0.0
                row_max = 0.0 if inv_sum == 0 else Norms[b, first + i, head, ROW_MAX]
                shifts[i] = row_max if T.abs(row_max * scale) > _LARGE else 0.0
                Stats[b, head, tile_id, OFFSET, i] = (row_max - shifts[i]) * (scale * LOG2E) - T.log2(inv_sum)
                Stats[b, head, tile_id, SHIFT, i] = shifts[i]
                Stats[b, head, tile_id, DELTA, i] = whole
                if i < count:
                    Delta[b, first + i, head] = whole
            T.reduce_absmax(shifts, largest)
            for i in T.Parallel(bm):
                Stats[b, head, tile_id, HAS_SHIFTS, i] = largest[0]
            T.clear(dQSum[b, head, tile_id, :, :])

        with T.Kernel(math.prod(k_grid), threads=tiles.threads) as number:
            b, kv_head, tile_id = T.index_to_coordinates(number, k_grid)
            k = T.alloc_shared((bn, width), dtype)
            v = T.alloc_shared((bn, value_width), dtype)
            q = T.alloc_shared((bm, width), dtype)
            d_out = T.alloc_shared((bm, value_width), dtype)
            stats = T.alloc_shared((4, bm), "float32")
            scores = T.alloc_fragment((bn, bm), "float32")
            d_scores = T.alloc_fragment((bn, bm), "float32")
            weights = alloc_operand((bn, bm), dtype)
            d_logits = alloc_operand((bn, bm), dtype)
            d_logits_shared = T.alloc_shared((bn, bm), dtype) if by_rows else d_logits
            d_q = T.alloc_fragment((bm, width), "float32")
            d_q_staged = T.alloc_shared((bm, width), "float32") if has_tma else d_q
            d_k = T.alloc_fragment((bn, width), "float32")
            d_v = T.alloc_fragment((bn, value_width), "float32")

            sequence = k_packing.owner(tile_id)
            queries, keys = q_packing.seen_span(sequence), k_packing.span(sequence)
            mask = PositionMask(queries.length, keys.length, pattern.causal, window if pattern.windowed else None)
            first = (tile_id - keys.first_tile) * bn
            start, stop = mask.query_tiles(first, bn, bm)
            gain = scale * LOG2E

            load(K, k, b, keys.start + first, kv_head)
            load(V, v, b, keys.start + first, kv_head)
            if pattern.packed:
                clear_from(k, keys.length - first)
                clear_from(v, keys.length - first)
            T.clear(d_k)
            T.clear(d_v)
            for head in T.serial(kv_head * heads.group, (kv_head + 1) * heads.group):
                for m in T.Pipelined(start, stop, num_stages=tiles.stages):
                    load(Q, q, b, queries.start + m * bm, head)
                    T.copy(Stats[b, head, queries.first_tile + m, :, :], stats)
                    load(dOut, d_out, b, queries.start + m * bm, head)
                    if pattern.packed:
                        clear_from(q, queries.length - m * bm)
                        clear_from(d_out, queries.length - m * bm)
                    T.gemm(k, q, scores, transpose_B=True, policy=BY_ROW, clear_accum=True)
                    T.gemm(v, d_out, d_scores, transpose_B=True, policy=BY_ROW, clear_accum=True)
                    for j, i in T.Parallel(bn, bm):
                        scores[j, i] = scores[j, i] if mask.sees(m * bm + i, first + j) else MASKED
                    if stats[HAS_SHIFTS, 0] != 0:  # a huge score may round differently here, past the row's maximum
                        for j, i in T.Parallel(bn, bm):
                            scores[j, i] = at_most(scores[j, i] - stats[SHIFT, i], stats[OFFSET, i] / gain)
                    for j, i in T.Parallel(bn, bm):
                        scores[j, i] = T.exp2(T.fma(scores[j, i], gain, -stats[OFFSET, i]))
                    T.copy(scores, weights)
                    for j, i in T.Parallel(bn, bm):
                        d_logits[j, i] = scores[j, i] * (d_scores[j, i] - stats[DELTA, i])
                    if by_rows:
                        T.copy(d_logits, d_logits_shared)
                    T.gemm(weights, d_out, d_v, policy=BY_ROW)
                    T.gemm(d_logits_shared, k, d_q, transpose_A=True, clear_accum=True)
                    T.gemm(d_logits, q, d_k, policy=BY_ROW)
                    if has_tma:
                        T.copy(d_q, d_q_staged)
                    if is_permuted:
                        for i, j in T.Parallel(bm, width):
                            T.atomic_add(dQSum[b, head, queries.first_tile + m, *_permuted(i, j, width)], d_q[i, j])
                    else:
                        T.atomic_add(dQSum[b, head, queries.first_tile + m, :, :], d_q_staged)

            for j, feature in T.Parallel(bn, width):
                d_k[j, feature] *= scale
            T.copy(d_k, k)
            T.copy(d_v, v)
            store(k, dK, b, keys.start + first, kv_head, keys.length - first)
            store(v, dV, b, keys.start + first, kv_head, keys.length - first)

        with T.Kernel(math.prod(q_grid), threads=256) as number:
            b, head, tile_id = T.index_to_coordinates(number, q_grid)
            first, count = q_packing.positions(tile_id)
            d_q = T.alloc_fragment((bm, width), "float32")
            if is_permuted:
                for i, j in T.Parallel(bm, width):
                    d_q[i, j] = dQSum[b, head, tile_id, *_permuted(i, j, width)]
            else:
                T.copy(dQSum[b, head, tile_id, :, :], d_q)
            for i, j in T.Parallel(bm, width):
                d_q[i, j] *= scale
            store(d_q, dQ, b, first, head, count)

    return attention_backward
