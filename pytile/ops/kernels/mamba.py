"""Mamba-2's scan, a chunk at a time: within a chunk it is masked attention, and a state carries what came before.

One block follows one head through its whole sequence, so the state stays in registers and each input is read once.
"""

from typing import Any

import pytile
import pytile.language as T
from pytile.math import next_power_of_2
from pytile.ops.kernels.attention_block import BY_ROW
from pytile.ops.kernels.online_softmax import FAST_MATH, INITIAL_MAX, LOG2E, at_most
from pytile.ops.kernels.tensors import elements, rows

FEATURES = 64  # of a head, that one block takes
# Halving a float32 this often leaves nothing. A larger step would only drown the others in a running sum.
_MOST_HALVINGS = 150.0


def padded_state(size: int) -> int:
    return max(next_power_of_2(size), 32)


@pytile.jit(pass_configs=FAST_MATH)
def chunk_scan(dim: int, state_size: int, dtype: str, dt_dtype: str, resumes: bool, chunk: int) -> Any:
    """Only if it `resumes` does it read `Initial`."""
    batch, length, heads, groups = T.dynamic("batch, length, heads, groups")
    width = padded_state(state_size)

    @T.prim_func
    def chunk_scan(
        X: rows("X", (batch, length, heads, dim), dtype),
        Dt: elements("Dt", (batch, length, heads), dt_dtype),
        A: elements("A", (heads,), "float32"),
        B: rows("B", (batch, length, groups, state_size), dtype),
        C: rows("C", (batch, length, groups, state_size), dtype),
        D: elements("D", (T.dynamic("skips"),), "float32"),  # if it is empty, its loads give 0
        Initial: T.Tensor((batch, heads, dim, state_size), "float32"),
        Y: T.Tensor((batch, length, heads, dim), dtype),
        Final: T.Tensor((batch, heads, dim, state_size), "float32"),
    ) -> None:
        with T.Kernel(batch * heads, T.ceildiv(dim, FEATURES), threads=128) as (block, part):
            x = T.alloc_shared((chunk, FEATURES), dtype)
            b = T.alloc_shared((chunk, width), dtype)
            c = T.alloc_shared((chunk, width), dtype)
            rounded_state = T.alloc_shared((FEATURES, width), dtype)
            faded_x = T.alloc_shared((chunk, FEATURES), dtype)
            dt = T.alloc_shared((chunk,), "float32")
            decay = T.alloc_shared((chunk,), "float32")  # log2 of the decay since the chunk's start
            next_dt = T.alloc_fragment((chunk,), dt_dtype)
            state = T.alloc_fragment((FEATURES, width), "float32")
            scores = T.alloc_fragment((chunk, chunk), "float32")
            weights = T.alloc_fragment((chunk, chunk), dtype)
            y = T.alloc_fragment((chunk, FEATURES), "float32")

            sequence, head, feature = block // heads, block % heads, part * FEATURES
            group, rate, skip = head // (heads // groups), at_most(-A[head] * LOG2E, -INITIAL_MAX), D[head]

            # Past the end dt is 0, and so those positions leave the state as it is.
            def read_dt(start: Any) -> None:
                for i in T.Parallel(chunk):
                    next_dt[i] = Dt[sequence, start + i, head]

            if resumes:
                T.copy(Initial[sequence, head, feature, 0], state)
            else:
                T.clear(state)
            read_dt(0)
            # One stage leaves room for more blocks, and they hide each other's waits.
            for n in T.Pipelined(T.ceildiv(length, chunk), num_stages=1):
                start, stop = n * chunk, (n + 1) * chunk
                T.copy(C[sequence, start:stop, group, 0:width], c)
                T.copy(B[sequence, start:stop, group, 0:width], b)
                T.copy(X[sequence, start:stop, head, feature : feature + FEATURES], x)

                T.copy(state, rounded_state)
                T.gemm(c, b, scores, transpose_B=True, policy=BY_ROW, clear_accum=True)
                T.gemm(c, rounded_state, y, transpose_B=True, policy=BY_ROW, clear_accum=True)

                for i in T.Parallel(chunk):
                    dt[i] = next_dt[i]
                    decay[i] = -at_most(next_dt[i] * rate, _MOST_HALVINGS)
                read_dt(stop)
                T.cumsum(decay)
                for i, j in T.Parallel(chunk, FEATURES):
                    faded_x[i, j] = x[i, j] * (T.exp2(decay[chunk - 1] - decay[i]) * dt[i])
                state *= T.exp2(decay[chunk - 1])
                T.gemm(faded_x, b, state, transpose_A=True, policy=BY_ROW)

                for i, j in T.Parallel(chunk, chunk):
                    weight = scores[i, j] * T.exp2(decay[i] - decay[j]) * dt[j]
                    weights[i, j] = weight if j <= i else 0.0
                y[:] = y * T.exp2(decay[:, None]) + skip * x
                T.gemm(weights, x, y, policy=BY_ROW)
                T.copy(y, Y[sequence, start:stop, head, feature : feature + FEATURES])
            T.copy(state, Final[sequence, head, feature, 0])

    return chunk_scan
