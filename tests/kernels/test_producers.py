"""Only a real dependence costs a kernel its producer or its persistent blocks. The target has two SMs."""

import pytest
import torch

import pytile.language as T
from pytile.ir.remarks import Optimization
from tests.kernels.data import assert_equal, poisoned, whole

M, N, K = 448, 128, 192
Left, Right = T.Tensor((M, K), "float16"), T.Tensor((N, K), "float16")
SCHEDULED = {Optimization.WARP_SPECIALIZATION, Optimization.PERSISTENT}


def operands():
    return whole(M, K, dtype="float16"), whole(N, K, dtype="float16")


@T.macro
def mainloop(A, B, acc, row):
    a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((N, 64), "float16")
    T.clear(acc)
    for k in T.Pipelined(K // 64, num_stages=2):
        T.copy(A[row * 64, k * 64], a)
        T.copy(B[0, k * 64], b)
        T.gemm(a, b, acc, transpose_B=True)


def test_named_barriers_and_thread_ranges_in_the_epilogue(small):
    @T.prim_func
    def main(A: Left, B: Right, C: T.Tensor((N, M))):
        with T.Kernel(M // 64, threads=256) as row:
            acc, staged = T.alloc_fragment((64, N), "float32"), T.alloc_shared((64, N), "float32")
            mainloop(A, B, acc, row)
            T.copy(acc, staged)
            with T.ws(0):
                for i, j in T.Parallel(64, N):
                    staged[i, j] += 1
                T.named_barrier_arrive(3, 256)
            with T.ws(1):
                T.sync_threads(3, 256)
                for i, j in T.Parallel(N, 64):
                    C[i, row * 64 + j] = staged[j, i]

    a, b = operands()
    small.run(main, a, b, c := poisoned(N, M))
    assert_equal(c, b.float() @ a.float().T + 1)
    assert small.applied >= SCHEDULED


def test_a_store_in_each_iteration_and_named_barriers_under_a_branch_on_the_thread(small):
    @T.prim_func
    def main(A: Left, B: Right, Steps: T.Tensor((K // 64, M, N), "float16"), Sums: T.Tensor(M)):
        with T.Kernel(M // 64, threads=128) as row:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((N, 64), "float16")
            acc, passed = T.alloc_fragment((64, N), "float32"), T.alloc_shared(64, "float32")
            tx = T.get_thread_binding()
            for k in T.Pipelined(K // 64, num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True, clear_accum=True)
                T.copy(acc, Steps[k, row * 64, 0])
            if tx >= 64:
                passed[tx - 64] = A[row * 64 + tx - 64, 0]
                T.named_barrier_arrive(2, 128)
            else:
                T.sync_threads(2, 128)
                Sums[row * 64 + tx] = passed[tx] + A[row * 64 + tx, 1]

    a, b = operands()
    small.run(main, a, b, steps := poisoned(K // 64, M, N, dtype="float16"), sums := poisoned(M))
    assert_equal(steps, torch.einsum("msk,nsk->smn", a.float().view(M, -1, 64), b.float().view(N, -1, 64)))
    assert_equal(sums, a[:, :2].float().sum(1))
    assert small.applied >= {*SCHEDULED, Optimization.TMA_EPILOGUE}


def test_a_branch_on_data_around_the_mainloop(small):
    @T.prim_func
    def main(A: Left, B: Right, Wanted: T.Tensor(M // 64, "int32"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(M // 64, threads=128) as row:
            acc = T.alloc_fragment((64, N), "float32")
            if Wanted[row] > 0:
                mainloop(A, B, acc, row)
                T.copy(acc, C[row * 64, 0])

    (a, b), wanted = operands(), torch.tensor([1, 0, 1, 1, 0, 0, 1], dtype=torch.int32)
    small.run(main, a, b, wanted, c := torch.full((M, N), 7.0, dtype=torch.float16))
    assert_equal(c, torch.where(wanted.repeat_interleave(64)[:, None] > 0, a.float() @ b.float().T, 7))
    assert small.applied >= {*SCHEDULED, Optimization.TMA_EPILOGUE}


def test_tiles_that_are_loaded_before_and_after_the_mainloop(small):
    Result = T.Tensor((M, N), "float32")

    @T.prim_func
    def main(A: Left, B: Right, Scale: Result, Residual: Result, C: Result):
        with T.Kernel(M // 64, threads=128) as row:
            acc = T.alloc_fragment((64, N), "float32")
            scale, residual = T.alloc_shared((64, N), "float32"), T.alloc_shared((64, N), "float32")
            T.copy(Scale[row * 64, 0], scale)
            mainloop(A, B, acc, row)
            T.copy(Residual[row * 64, 0], residual)
            for i, j in T.Parallel(64, N):
                C[row * 64 + i, j] = acc[i, j] * scale[i, j] + residual[i, j]

    (a, b), (scale, residual) = operands(), whole(2, M, N)
    small.run(main, a, b, scale.clone(), residual.clone(), c := poisoned(M, N))
    assert_equal(c, a.float() @ b.float().T * scale + residual)
    assert small.applied >= SCHEDULED and "cp_async" not in small.source


@pytest.mark.parametrize("threads", [128, 256])
@pytest.mark.parametrize("weights", ["by TMA", "gathered too"])
def test_the_producers_warps_make_a_gather(small, threads, weights):
    rows = threads // 2

    @T.prim_func
    def main(A: Left, B: T.Tensor((256, K), "float16"), Rows: T.Tensor(512, "int32"), C: T.Tensor((512, 256))):
        with T.Kernel(512 // rows, threads=threads) as row:
            a, b = T.alloc_shared((rows, 64), "float16"), T.alloc_shared((256, 64), "float16")
            acc = T.alloc_fragment((rows, 256), "float32")
            T.clear(acc)
            for k in T.Pipelined(K // 64, num_stages=2):
                for i, j in T.Parallel(rows, 64):
                    a[i, j] = A[Rows[row * rows + i], k * 64 + j]
                T.copy(B[0, k * 64], b, disable_tma=weights != "by TMA")
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[row * rows, 0])

    a, b = whole(M, K, dtype="float16"), whole(256, K, dtype="float16")
    chosen = torch.randint(-8, M, (512,), dtype=torch.int32)
    small.run(main, a, b, chosen, c := poisoned(512, 256))
    assert_equal(c, (a[chosen].float() * (chosen >= 0)[:, None]) @ b.float().T)
    if weights == "by TMA":  # beside one warpgroup, a second would take the registers of the SM's other block
        assert (small.applied >= SCHEDULED) == (Optimization.PREFETCH not in small.applied) == (threads == 256)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_producers_warp_makes_a_narrow_side_copy(small, dtype):
    """Four bytes go by cp.async, and two by an ordinary load and store."""

    @T.prim_func
    def main(A: Left, B: Right, Scales: T.Tensor((M, 3), dtype), C: T.Tensor((M, N))):
        with T.Kernel(M // 64, threads=128) as row:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((N, 64), "float16")
            scales, (part, acc) = T.alloc_shared(64, dtype), (T.alloc_fragment((64, N), "float32") for _ in "ab")
            T.clear(acc)
            for k in T.Pipelined(K // 64, num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(B[0, k * 64], b)
                T.copy(Scales[row * 64 : (row + 1) * 64, k], scales)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, N):
                    acc[i, j] += part[i, j] * scales[i]
            T.copy(acc, C[row * 64, 0])

    (a, b), scales = operands(), whole(M, 3, dtype=dtype)
    small.run(main, a, b, scales, c := poisoned(M, N))
    assert_equal(c, (a.float() * scales.repeat_interleave(64, 1)) @ b.float().T)
    assert small.applied >= SCHEDULED and Optimization.PREFETCH not in small.applied
    assert small.kernel.program.launches[0].threads == 160
