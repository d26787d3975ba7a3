"""Latent attention scheduled by hand for sm_90a, in two roles around a ring of three tiles.

One warpgroup, the scorer, turns each tile of keys into weights. It holds the queries in registers, which spares
shared memory's bandwidth and leaves room for the third tile. Two more, the adders, sum the values and refill the ring.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytile.language as T
from pytile.ops.kernels.latent_keys import Gather, Keys
from pytile.ops.kernels.online_softmax import MASKED, OnlineSoftmax
from pytile.ops.kernels.splits import Splits

TILE = 64  # heads of a block, keys of a step, and columns after the values, which the step's weights replace
SLOTS, ADDERS, THREADS = 3, 256, 384
ADDER_REGISTERS, SCORER_REGISTERS = 160, 184
MOST_HELD = 496  # columns of the queries that fit in the scorer's registers
# Named barriers. The first two are each the first of one for each slot.
WEIGHED, TURN, ADDED = 1, 1 + SLOTS, 1 + 2 * SLOTS


class Ring(NamedTuple):
    tiles: Any
    present: Any  # whether each key counts
    full: Any  # mbarriers
    factors: Any  # for each head's sums


def can_take(dim: int, value_dim: int) -> bool:
    return dim == value_dim + TILE and value_dim in (128, 256, 384, 512)


@T.macro
def attend_in_roles(Q: Any, keys_of: Callable[[Any], Keys], splits: Splits, scale: Any) -> None:
    queries, heads, dim = Q.shape
    value_dim, head_tiles = splits.Out.shape[1], T.ceildiv(heads, TILE)
    with T.Kernel(queries * head_tiles, splits.count, threads=THREADS) as (block, split):
        tiles = T.alloc_shared((SLOTS, TILE, dim), Q.dtype)
        present = T.alloc_shared((SLOTS, TILE), "bool")
        factors = T.alloc_shared((SLOTS, TILE), "float32")
        full = T.alloc_barrier([ADDERS] * SLOTS + [THREADS - ADDERS])  # the last is for the queries
        ring = Ring(tiles, present, full, factors)

        query, head = block // head_tiles, block % head_tiles * TILE
        keys, row = keys_of(query), query * heads + head
        start, stop = splits.share(split, T.ceildiv(keys.count, TILE))
        steps = T.max(stop - start, 1)  # an empty share lies past the last key, so all of its step is masked

        if T.get_thread_binding() < ADDERS:
            T.set_max_nreg(ADDER_REGISTERS, False)
            acc = T.alloc_fragment((TILE, value_dim), "float32")
            add_values(ring, keys, start, steps, acc)
            splits.store_through(split, acc, tiles[0, :, :value_dim], heads - head, lambda i: row + i)
        else:
            T.set_max_nreg(SCORER_REGISTERS, True)
            softmax = OnlineSoftmax(TILE, scale)
            weigh_keys(ring, Q[query, head : head + TILE, :], steps, softmax)
            splits.store_lse(split, softmax, heads - head, lambda i: row + i)


@T.macro
def weigh_keys(ring: Ring, Queries: Any, steps: Any, softmax: OnlineSoftmax) -> None:
    tiles, value_dim = ring.tiles, Queries.shape[1] - TILE
    held = min(value_dim - 16, MOST_HELD)
    q = T.alloc_fragment((TILE, held), tiles.dtype)
    q_rest = T.alloc_shared((TILE, value_dim - held), tiles.dtype)
    q_tail = T.alloc_shared((TILE, TILE), tiles.dtype)
    scores = T.alloc_fragment((TILE, TILE), "float32")

    # The last slot gets its first keys only after the first step.
    T.tma_copy(Queries, tiles[SLOTS - 1, :, :], barrier=ring.full[SLOTS])
    T.barrier_arrive(ring.full[SLOTS])
    T.barrier_wait(ring.full[SLOTS], 0)
    T.copy(tiles[SLOTS - 1, :, held:value_dim], q_rest)
    T.copy(tiles[SLOTS - 1, :, value_dim:], q_tail)
    T.copy(tiles[SLOTS - 1, :, :held], q)
    T.fence_proxy_async()
    T.sync_threads()

    for n in T.serial(steps):
        lap, slot = divmod(n, SLOTS)
        T.barrier_wait(ring.full[slot], lap % 2)
        for i, j in T.Parallel(TILE, TILE):
            scores[i, j] = T.if_then_else(ring.present[slot, j], 0.0, MASKED)
        T.wgmma_gemm(q_tail, tiles[slot, :, value_dim:], scores, transpose_B=True)
        T.wgmma_gemm(q_rest, tiles[slot, :, held:value_dim], scores, transpose_B=True)
        T.wgmma_gemm(q, tiles[slot, :, :held], scores, transpose_B=True)
        # The last step's values were held back until now, so that they keep the tensor cores busy in the softmax.
        if n > 0:
            T.named_barrier_arrive(TURN + (n - 1) % SLOTS, THREADS)
        T.wait_wgmma(0)
        softmax.step(scores)
        T.copy(scores, tiles[slot, :, value_dim:])
        T.copy(softmax.shrink, ring.factors[slot, :])
        T.fence_proxy_async()
        T.named_barrier_arrive(WEIGHED + slot, THREADS)

    T.sync_threads(TURN + (steps - 1) % SLOTS, THREADS)  # waits too, since the factors are needed again
    softmax.end()
    T.copy(softmax.shrink, ring.factors[0, :])
    T.named_barrier_arrive(ADDED, THREADS)


@T.macro
def add_values(ring: Ring, keys: Keys, start: Any, steps: Any, acc: Any) -> None:
    tiles, value_dim = ring.tiles, acc.shape[1]
    gather = Gather(keys, TILE, ADDERS)

    def refill(n: Any) -> None:
        slot, first = n % SLOTS, (start + n) * TILE
        if n < steps:
            gather.record(ring.present[slot, :], keys.is_present)
            # TMA would bring whatever lies past the last key.
            if keys.are_adjacent(TILE) and first + TILE <= keys.count:
                outer, inner = keys.place(gather.entries[0], first)
                T.tma_copy(keys.Cache[outer, inner, 0], tiles[slot, :, :], barrier=ring.full[slot])
                T.barrier_arrive(ring.full[slot])
            else:
                gather.start(start + n, tiles[slot, :, :])
                T.cp_async_barrier_noinc(ring.full[slot])
            gather.look_up(start + n + 1)

    def rescale(slot: Any) -> None:
        for i, j in T.Parallel(TILE, value_dim):
            acc[i, j] *= ring.factors[slot, i]

    gather.look_up(start)
    for n in T.serial(SLOTS - 1):
        refill(n)
    T.clear(acc)
    for n in T.serial(steps):
        slot = n % SLOTS
        T.sync_threads(WEIGHED + slot, THREADS)  # so all have also finished with the slot before
        refill(n + SLOTS - 1)
        rescale(slot)
        T.sync_threads(TURN + slot, THREADS)
        T.wgmma_gemm(tiles[slot, :, value_dim:], tiles[slot, :, :value_dim], acc, policy=T.GemmWarpPolicy.FullCol)
        T.wait_wgmma(0)
    T.sync_threads(ADDED, THREADS)
    rescale(0)
