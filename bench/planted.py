"""Kernels with one slow line each, which ends in `# planted`. A profile should rank it first."""

from collections.abc import Callable
from typing import Any

import torch

import pytile
import pytile.language as T

Launch = tuple[pytile.JITKernel, list[torch.Tensor]]


def halves(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.randn(shape, dtype=torch.float16) for shape in shapes]


def arithmetic_in_a_mainloop(n: int) -> Launch:
    @T.prim_func
    def main(A: T.Tensor((n, n), "float16"), B: T.Tensor((n, n), "float16"), C: T.Tensor((n, n), "float16")) -> None:
        with T.Kernel(n // 128, n // 128, threads=256) as (x, y):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            acc = T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(n // 64, num_stages=3):
                T.copy(A[y * 128, k * 64], a)
                T.copy(B[k * 64, x * 128], b)
                T.gemm(a, b, acc)
                for i, j in T.Parallel(128, 128):
                    acc[i, j] = T.tanh(acc[i, j])  # planted
            T.copy(acc, C[y * 128, x * 128])

    return pytile.compile(main, out_idx=2), halves((n, n), (n, n))


def strided_operand(n: int) -> Launch:
    @T.prim_func
    def main(A: T.Tensor((n, n), "float16"), B: T.Tensor((n, n, 4), "float16"), C: T.Tensor((n, n), "float16")) -> None:
        with T.Kernel(n // 128, n // 128, threads=256) as (x, y):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            acc = T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(n // 64, num_stages=3):
                T.copy(A[y * 128, k * 64], a)
                T.copy(B[k * 64 : k * 64 + 64, x * 128 : x * 128 + 128, 0], b)  # planted
                T.gemm(a, b, acc)
            T.copy(acc, C[y * 128, x * 128])

    return pytile.compile(main, out_idx=2), halves((n, n), (n, n, 4))


def load_down_a_column(n: int) -> Launch:
    @T.prim_func
    def main(X: T.Tensor((n, n), "float32"), W: T.Tensor((n, n), "float32"), Y: T.Tensor((n, n), "float32")) -> None:
        with T.Kernel(n, threads=256) as row:
            x, w = T.alloc_fragment((n,), "float32"), T.alloc_fragment((n,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(X[row, :], x)
            T.copy(W[:, row], w)  # planted
            for j in T.Parallel(n):
                x[j] = T.exp(x[j] * w[j])
            T.reduce_sum(x, total)
            for j in T.Parallel(n):
                Y[row, j] = x[j] / total[0]

    return pytile.compile(main, out_idx=2), [torch.randn(n, n), torch.randn(n, n)]


def contended_atomics(n: int) -> Launch:
    @T.prim_func
    def main(X: T.Tensor((n, n), "float32"), Counts: T.Tensor((16,), "int32"), Y: T.Tensor((n, n), "float32")) -> None:
        with T.Kernel(n, threads=256) as row:
            x, peak = T.alloc_fragment((n,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[row, :], x)
            T.reduce_absmax(x, peak)
            for j in T.Parallel(n):
                T.atomic_add(Counts[T.int32(T.abs(x[j]) / peak[0] * 15)], 1)  # planted
            for j in T.Parallel(n):
                Y[row, j] = x[j] / peak[0]

    return pytile.compile(main, out_idx=2), [torch.randn(n, n), torch.zeros(16, dtype=torch.int32)]


def bank_conflicts(n: int) -> Launch:
    @T.prim_func
    def main(X: T.Tensor((n, n), "float32"), Y: T.Tensor((n, n), "float32")) -> None:
        with T.Kernel(n // 32, n // 256, threads=256) as (x, y):
            tile, scale = T.alloc_shared((256, 32), "float32"), T.alloc_shared((256,), "float32")
            T.copy(X[y * 256, x * 32], tile)
            for i in T.Parallel(256):
                scale[i] = sum(tile[i, j % 32] * tile[(i + j) % 256, 0] for j in range(128))  # planted
            for i, j in T.Parallel(256, 32):
                Y[y * 256 + i, x * 32 + j] = tile[i, j] * scale[i]

    return pytile.compile(main, out_idx=1), [torch.randn(n, n)]


def attention_with_a_power(n: int) -> Launch:
    shape = (n // 128, n, 64)

    @T.prim_func
    def main(Q: T.Tensor(shape, "float16"), K: T.Tensor(shape, "float16"), Out: T.Tensor(shape, "float16")) -> None:
        with T.Kernel(n // 128, shape[0], threads=256) as (tile, h):
            q, k = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 64), "float16")
            scores, acc = T.alloc_fragment((128, 64), "float32"), T.alloc_fragment((128, 64), "float32")
            weights = T.alloc_fragment((128, 64), "float16")
            T.copy(Q[h, tile * 128, 0], q)
            T.clear(acc)
            for step in T.Pipelined(n // 64, num_stages=2):
                T.copy(K[h, step * 64, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(128, 64):
                    scores[i, j] = T.pow(T.abs(scores[i, j]), 0.7)  # planted
                for i, j in T.Parallel(128, 64):
                    weights[i, j] = T.exp2(-scores[i, j])
                T.gemm(weights, k, acc, policy=T.GemmWarpPolicy.FullRow)
            T.copy(acc, Out[h, tile * 128, 0])

    return pytile.compile(main, out_idx=2), halves(shape, shape)


PLANTED: dict[str, Callable[[int], Any]] = {
    it.__name__: it
    for it in (
        arithmetic_in_a_mainloop,
        strided_operand,
        load_down_a_column,
        contended_atomics,
        bank_conflicts,
        attention_with_a_power,
    )
}
