"""Attention forward: each block takes one tile of one head's queries through the keys that they see."""

from typing import Any, NamedTuple

import pytile
import pytile.language as T
from pytile.ops.kernels.attending import Attending, Heads, Tiles, clear_from, load
from pytile.ops.kernels.online_softmax import FAST_MATH
from pytile.ops.kernels.sequences import Band, Packing
from pytile.ops.kernels.tensors import elements, rows


class Pattern(NamedTuple):
    causal: bool
    windowed: bool
    packed: bool


@pytile.jit(pass_configs=FAST_MATH)
def forward(
    heads: Heads,
    pattern: Pattern,
    has_sinks: bool,
    tiles: Tiles,
    turns: int = 1,
    q_stages: int = 1,
    rotate: bool = True,
) -> Any:
    batch, q_total, k_total, bounds = T.dynamic("batch, q_total, k_total, bounds")
    bm, bn, dtype = tiles.queries, tiles.keys, heads.dtype

    @T.prim_func
    def attention(
        Q: rows("q", (batch, q_total, heads.q_count, heads.dim), dtype),
        K: rows("k", (batch, k_total, heads.kv_count, heads.dim), dtype),
        V: rows("v", (batch, k_total, heads.kv_count, heads.value_dim), dtype),
        Out: T.Tensor((batch, q_total, heads.q_count, heads.value_dim), dtype),
        Lse: elements("lse", (batch, q_total, heads.q_count), "float32"),
        Sinks: elements("sinks", (heads.q_count,), "float32"),
        QOffsets: elements("q_offsets", (bounds,), "int32"),
        KOffsets: elements("k_offsets", (bounds,), "int32"),
        window: T.int32,
        scale: T.float32,
    ) -> None:
        q_packing = Packing(QOffsets if pattern.packed else None, q_total, bm)
        k_packing = Packing(KOffsets if pattern.packed else None, k_total, bn)

        def work(slot: Any, head: Any, b: Any) -> None:
            sequence = q_packing.owner(slot)
            queries, keys = q_packing.span(sequence), k_packing.seen_span(sequence)
            band = Band(queries.length, keys.length, pattern.causal, window if pattern.windowed else None)
            first = (slot - queries.first_slot) * bm
            start, stop = band.key_tiles(first, bm, bn)
            if pattern.packed:
                stop = stop if first < queries.length else 0

            block = Attending(heads, tiles, scale)
            load(Q, block.q, b, queries.start + first, head)
            if has_sinks:
                block.softmax.begin_with(lambda _: Sinks[head])
            # Each block starts at its own diagonal, so that the others of its head find those keys in L2.
            for step in T.Pipelined(stop - start, num_stages=tiles.stages):
                n = band.order(step, first, bn, start, stop) if rotate else start + step
                load(K, block.k, b, keys.start + n * bn, head // heads.group)
                block.score()
                block.mask(lambda i, j: band.sees(first + i, n * bn + j))
                block.weigh()
                load(V, block.v, b, keys.start + n * bn, head // heads.group)
                if pattern.packed:
                    clear_from(block.v, keys.length - n * bn)
                block.gather()
            block.finish(Out, b, queries.start + first, head, queries.length - first if pattern.packed else None)
            for i in T.Parallel(bm):
                if first + i < queries.length:
                    Lse[b, queries.start + first + i, head] = block.softmax.log_sum_exp(i)

        slots = q_packing.slots
        if turns == 4:
            with T.Kernel(132, threads=tiles.threads) as w:
                pairs = slots // 2
                for turn in T.Pipelined(2 * T.ceildiv(pairs * heads.q_count * batch - w, 132), num_stages=q_stages):
                    unit = turn // 2 * 132 + w
                    x = unit % pairs
                    work(
                        slots - 1 - x if turn % 2 == 0 else x,
                        unit // pairs % heads.q_count,
                        unit // pairs // heads.q_count,
                    )
        else:
            with T.Kernel(
                T.ceildiv(slots, 2) if turns == 2 else slots, heads.q_count, batch, threads=tiles.threads
            ) as (
                x,
                head,
                b,
            ):
                if turns == 0:
                    work(x, head, b)
                elif turns == 1:
                    for _ in T.Pipelined(1, num_stages=q_stages):
                        work(x, head, b)
                else:
                    for turn in T.Pipelined(2, num_stages=q_stages):
                        work(slots - 1 - x if turn == 0 else x, head, b)

    return attention
