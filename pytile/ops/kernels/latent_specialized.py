"""Latent attention for sm_90a, warp-specialized by hand around a three-stage buffer of keys.

One warpgroup runs the QK GEMM and the softmax. It holds Q in registers, which saves shared-memory bandwidth and leaves
room for the third stage. Two more warpgroups run the PV GEMM and load the keys.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytile.language as T
from pytile.ops.kernels.latent_keys import Gather, Keys
from pytile.ops.kernels.online_softmax import MASKED, OnlineSoftmax
from pytile.ops.kernels.splits import Splits

TILE = 64  # heads of a block, keys of a step, and columns after the values, which the step's weights replace
STAGES, PV_THREADS, THREADS = 3, 256, 384
PV_REGISTERS, QK_REGISTERS = 160, 184
MAX_HELD = 496  # columns of the queries that fit in the QK warpgroup's registers
# Named barriers. P_READY and START_PV have one for each stage.
P_READY, START_PV, DONE = 1, 1 + STAGES, 1 + 2 * STAGES


class Pipeline(NamedTuple):
    tiles: Any
    present: Any  # whether each key counts
    full: Any  # mbarriers
    factors: Any  # the softmax's correction for each head's accumulator


def can_take(dim: int, value_dim: int) -> bool:
    return dim == value_dim + TILE and value_dim in (128, 256, 384, 512)


@T.macro
def attend_specialized(Q: Any, keys_of: Callable[[Any], Keys], splits: Splits, scale: Any) -> None:
    queries, heads, dim = Q.shape
    value_dim, head_tiles = splits.Out.shape[1], T.ceildiv(heads, TILE)
    with T.Kernel(queries * head_tiles, splits.count, threads=THREADS) as (block, split):
        tiles = T.alloc_shared((STAGES, TILE, dim), Q.dtype)
        present = T.alloc_shared((STAGES, TILE), "bool")
        factors = T.alloc_shared((STAGES, TILE), "float32")
        full = T.alloc_barrier([PV_THREADS] * STAGES + [THREADS - PV_THREADS])  # the last is for the queries
        pipeline = Pipeline(tiles, present, full, factors)

        query, head = block // head_tiles, block % head_tiles * TILE
        keys, row = keys_of(query), query * heads + head
        start, stop = splits.share(split, T.ceildiv(keys.count, TILE))
        steps = T.max(stop - start, 1)  # an empty share lies past the last key, so all of its step is masked

        if T.get_thread_binding() < PV_THREADS:
            T.set_max_nreg(PV_REGISTERS, False)
            acc = T.alloc_fragment((TILE, value_dim), "float32")
            pv_and_load(pipeline, keys, start, steps, acc)
            splits.store_through(split, acc, tiles[0, :, :value_dim], heads - head, lambda i: row + i)
        else:
            T.set_max_nreg(QK_REGISTERS, True)
            softmax = OnlineSoftmax(TILE, scale)
            qk_and_softmax(pipeline, Q[query, head : head + TILE, :], steps, softmax)
            splits.store_lse(split, softmax, heads - head, lambda i: row + i)


@T.macro
def qk_and_softmax(pipeline: Pipeline, Queries: Any, steps: Any, softmax: OnlineSoftmax) -> None:
    tiles, value_dim = pipeline.tiles, Queries.shape[1] - TILE
    held = min(value_dim - 16, MAX_HELD)
    q = T.alloc_fragment((TILE, held), tiles.dtype)
    q_rest = T.alloc_shared((TILE, value_dim - held), tiles.dtype)
    q_tail = T.alloc_shared((TILE, TILE), tiles.dtype)
    scores = T.alloc_fragment((TILE, TILE), "float32")

    # The last stage gets its first keys only after the first step.
    T.tma_copy(Queries, tiles[STAGES - 1, :, :], barrier=pipeline.full[STAGES])
    T.barrier_arrive(pipeline.full[STAGES])
    T.barrier_wait(pipeline.full[STAGES], 0)
    T.copy(tiles[STAGES - 1, :, held:value_dim], q_rest)
    T.copy(tiles[STAGES - 1, :, value_dim:], q_tail)
    T.copy(tiles[STAGES - 1, :, :held], q)
    T.fence_proxy_async()
    T.sync_threads()

    for n in T.serial(steps):
        wraps, stage = divmod(n, STAGES)
        T.barrier_wait(pipeline.full[stage], wraps % 2)
        scores[:] = T.where(pipeline.present[stage, :], 0.0, MASKED)
        T.wgmma_gemm(q_tail, tiles[stage, :, value_dim:], scores, transpose_B=True)
        T.wgmma_gemm(q_rest, tiles[stage, :, held:value_dim], scores, transpose_B=True)
        T.wgmma_gemm(q, tiles[stage, :, :held], scores, transpose_B=True)
        # The previous step's PV GEMM starts only now, so that it overlaps this step's softmax.
        if n > 0:
            T.named_barrier_arrive(START_PV + (n - 1) % STAGES, THREADS)
        T.wait_wgmma(0)
        softmax.step(scores)
        T.copy(scores, tiles[stage, :, value_dim:])
        T.copy(softmax.correction, pipeline.factors[stage, :])
        T.fence_proxy_async()
        T.named_barrier_arrive(P_READY + stage, THREADS)

    T.sync_threads(START_PV + (steps - 1) % STAGES, THREADS)  # waits too, since the factors are needed again
    softmax.end()
    T.copy(softmax.correction, pipeline.factors[0, :])
    T.named_barrier_arrive(DONE, THREADS)


@T.macro
def pv_and_load(pipeline: Pipeline, keys: Keys, start: Any, steps: Any, acc: Any) -> None:
    tiles, value_dim = pipeline.tiles, acc.shape[1]
    gather = Gather(keys, TILE, PV_THREADS)

    def refill(n: Any) -> None:
        stage, first = n % STAGES, (start + n) * TILE
        if n < steps:
            gather.record(pipeline.present[stage, :], keys.is_present)
            # TMA would bring whatever lies past the last key.
            if keys.are_adjacent(TILE) and first + TILE <= keys.count:
                outer, inner = keys.place(gather.entries[0], first)
                T.tma_copy(keys.Cache[outer, inner, 0], tiles[stage, :, :], barrier=pipeline.full[stage])
                T.barrier_arrive(pipeline.full[stage])
            else:
                gather.start(start + n, tiles[stage, :, :])
                T.cp_async_barrier_noinc(pipeline.full[stage])
            gather.look_up(start + n + 1)

    def rescale(stage: Any) -> None:
        acc[:] *= pipeline.factors[stage, :, None]

    gather.look_up(start)
    for n in T.serial(STAGES - 1):
        refill(n)
    T.clear(acc)
    for n in T.serial(steps):
        stage = n % STAGES
        T.sync_threads(P_READY + stage, THREADS)  # so all are also done with the previous stage
        refill(n + STAGES - 1)
        rescale(stage)
        T.sync_threads(START_PV + stage, THREADS)
        T.wgmma_gemm(tiles[stage, :, value_dim:], tiles[stage, :, :value_dim], acc, policy=T.GemmWarpPolicy.FullCol)
        T.wait_wgmma(0)
    T.sync_threads(DONE, THREADS)
    rescale(0)
