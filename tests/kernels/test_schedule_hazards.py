"""Kernels whose meaning a schedule could change, so that it must be declined or take special care."""

import re

import pytest
import torch

import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


def test_stages_that_cp_async_fills_are_aligned_for_a_tma_store(hopper):
    @T.prim_func
    def main(X: T.Tensor((8, 14)), Y: T.Tensor((8, 16)), Z: T.Tensor((24, 20), "float16")):
        with T.Kernel(1, threads=64):
            tile, other = T.alloc_shared((4, 16), "float32"), T.alloc_shared((24, 20), "float16")
            T.copy(Z, other)
            for k in T.Pipelined(2, num_stages=3):
                T.copy(X[k * 4, 0], tile)
                T.copy(tile, Y[k * 4, 0])
            for i, j in T.Parallel(24, 20):
                Z[i, j] = other[23 - i, j]

    hopper.run(main, x := whole(8, 14), y := poisoned(8, 16), whole(24, 20, dtype="float16"))
    assert_equal(y, torch.nn.functional.pad(x, (0, 2)))
    assert "tma_store" in hopper.source


@pytest.mark.parametrize("witness", ["none", "thread index", "variable", "atomic"])
def test_threads_are_added_only_where_nothing_can_tell(arch, witness):
    @T.prim_func
    def main(X: T.Tensor((32, 512), "float32"), Y: T.Tensor((32, 512), "float32"), Seen: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            x, peak = T.alloc_fragment((32, 512), "float32"), T.alloc_fragment((32,), "float32")
            share = T.alloc_var("int32", 0)
            T.copy(X, x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(32, 512):
                Y[i, j] = x[i, j] - peak[i]
                if witness == "variable":
                    share += 1
            for _ in T.Parallel(1):
                if witness == "variable":
                    Seen[0] = share
            if witness == "atomic":
                T.atomic_add(Seen[0], 1)
            if witness == "thread index" and T.get_thread_binding() % 64 == 32:
                Seen[0] = -1

    x, y, seen = torch.randn(32, 512), poisoned(32, 512), torch.zeros(1, dtype=torch.int32)
    arch.run(main, x, y, seen)
    assert_equal(y, x - x.amax(1, keepdim=True))
    assert seen == {"variable": 512, "atomic": 32}.get(witness, 0)
    assert arch.kernel.program.launches[0].threads == (128 if witness == "none" else 32)


def test_a_single_thread_may_count_in_memory(hopper):
    @T.prim_func
    def main(X: T.Tensor((512,), "float32"), Y: T.Tensor((512,), "float32"), Counts: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=1):
            x = T.alloc_fragment((512,), "float32")
            T.copy(X, x)
            for i in T.serial(8):
                Counts[i % 2] += 1
            T.copy(x, Y)

    x, y, counts = whole(512), poisoned(512), torch.zeros(2, dtype=torch.int32)
    hopper.run(main, x, y, counts)
    assert_equal(y, x)
    assert counts.tolist() == [4, 4]


def test_blocks_that_signal_each_other_keep_their_stages(small):
    @T.prim_func
    def main(X: T.Tensor((16, 64), "float32"), Y: T.Tensor((64,), "float32"), Ready: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            row, total = T.alloc_shared((64,), "float32"), T.alloc_fragment((64,), "float32")
            T.clear(total)
            for n in T.Pipelined(16, num_stages=2):
                T.copy(X[n, :], row)
                for i in T.Parallel(64):
                    total[i] += row[i]
            T.copy(total, Y)
            T.atomic_store(Ready[0], 1, "release")

    x, y = whole(16, 64), poisoned(64)
    small.run(main, x, y, torch.zeros(1, dtype=torch.int32))
    assert_equal(y, x.sum(0))
    assert "kStages = 2;" in small.source


def test_no_result_is_held_for_an_iteration_that_is_skipped(small):
    Rows = T.Tensor((640, 64), "float16")

    @T.prim_func
    def main(A: Rows, B: T.Tensor((256, 64), "float16"), C: T.Tensor((2, 640, 64), "float16")):
        with T.Kernel(10, threads=128) as row:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((256, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            for _ in T.Pipelined(1, num_stages=4):
                T.copy(A[row * 64, 0], a)
                T.copy(B, b)
                T.gemm(a, b[:64, :], acc, transpose_B=True, clear_accum=True)
            kept = T.alloc_shared((64, 64), "float16")
            T.copy(acc, kept)
            for part in T.vectorized(2):
                if part == 0:
                    continue
                for _ in T.Pipelined(2, num_stages=2):
                    T.gemm(kept, kept, acc, clear_accum=True)
                T.copy(acc, C[part, row * 64, 0])

    a, b = whole(640, 64, dtype="float16").sign(), torch.eye(256, 64, dtype=torch.float16)
    small.run(main, a, b, c := torch.ones(2, 640, 64, dtype=torch.float16))
    tiles = a.double().view(10, 64, 64)
    assert_equal(c, torch.stack([torch.ones(640, 64), (tiles @ tiles).view(640, 64)]))


def test_a_value_kept_for_the_next_iteration_starts_defined(hopper):
    """Otherwise ptxas takes it for this iteration's value. With the stage that a loop frees, that is a hang."""

    @T.prim_func
    def main(X: T.Tensor((32, 3), "float32"), Y: T.Tensor((32, 8), "float32"), iterations: T.int32):
        with T.Kernel(1, threads=32):
            tx, stage, last = T.get_thread_binding(), T.alloc_var("int32", 0), T.alloc_local((1,), "int32")
            for k in T.serial(iterations):
                Y[tx, k] = X[tx, stage]
                if k > 0:
                    Y[tx, k] -= X[tx, last[0]]
                last[0] = stage
                stage = 0 if stage == 2 else stage + 1

    x, y = whole(32, 3), poisoned(32, 8)
    hopper.run(main, x, y, 8)
    assert_equal(y, x[:, torch.arange(8) % 3].diff(prepend=torch.zeros(32, 1)))
    assert "last[1] TL_UNSET;" in hopper.source


def test_a_delayed_gemm_whose_load_has_a_named_address(small):
    Rows = T.Tensor((384, 32), "float16")

    @T.macro
    def load(Source, first, tile):
        T.copy(Source[first, 0], tile)

    @T.prim_func
    def main(Q: Rows, K: Rows, V: Rows, Out: T.Tensor((384, 32), "float32")):
        with T.Kernel(3, threads=256) as tile:
            q, k, v = (T.alloc_shared((rows, 32), "float16") for rows in (128, 32, 32))
            scores, weights, acc = (T.alloc_fragment((128, 32), it) for it in ("float32", "float16", "float32"))
            peak = T.alloc_fragment((128,), "float32")
            load(Q, tile * 128, q)
            T.clear(acc)
            for step in T.Pipelined(12, num_stages=2):
                n = 11 - step
                load(K, n * 32, k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                T.reduce_max(scores, peak, dim=1)
                for i, j in T.Parallel(128, 32):
                    scores[i, j] -= peak[i]
                T.copy(scores, weights)
                load(V, n * 32, v)
                T.gemm(weights, v, acc, policy=T.GemmWarpPolicy.FullRow)
            T.copy(acc, Out[tile * 128, 0])

    (q, k, v), out = whole(3, 384, 32, dtype="float16"), poisoned(384, 32)
    small.run(main, q.clone(), k.clone(), v.clone(), out)
    scores = (q.double() @ k.double().T).view(384, 12, 32)
    assert_equal(out, (scores - scores.amax(2, keepdim=True)).flatten(1) @ v.double())
    assert re.search(r"wgmma_await<1>.*tl::Max.*pin_order.*wgmma_await<0>", small.source, re.DOTALL)


def test_zeros_survive_a_break_and_a_viewed_tile_is_written(hopper):
    Square = T.Tensor((64, 64), "float16")

    @T.prim_func
    def main(A: Square, First: Square, Again: T.Tensor((4096,), "float16"), Last: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, flat = T.alloc_shared((64, 64), "float16"), T.alloc_shared((4096,), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, clear_accum=True)
            T.copy(acc, T.reshape(flat, (64, 64)))
            T.copy(T.reshape(flat, (64, 64)), First)
            T.copy(flat, Again)
            for n in T.serial(3):
                T.clear(acc)
                if n == 1:
                    break
                for _ in T.serial(2):
                    T.gemm(a, a, acc)
            T.copy(acc, Last)

    a, last = whole(64, 64, dtype="float16"), poisoned(64, 64)
    first, again = poisoned(64, 64, dtype="float16"), poisoned(4096, dtype="float16")
    hopper.run(main, a, first, again, last)
    assert_equal(torch.stack([first, again.view(64, 64)]), (a.double() @ a.double()).expand(2, -1, -1))
    assert_equal(last, torch.zeros(64, 64))


def test_mask_whose_gap_overflows(arch):
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float32"), low: T.int32):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(64, 64):
                x[i, j] = x[i, j] if i - j >= low else -5000.0
            T.copy(x, X)

    for low in (2**31 - 1, -63, -62):
        x = torch.ones(64, 64)
        arch.run(main, x, low)
        assert_equal(x, torch.where(torch.arange(64)[:, None] - torch.arange(64) >= low, 1, -5000))


def test_no_load_passes_a_wait_for_another_block(arch):
    Rows = T.Tensor((4, 512), "float32")

    @T.prim_func
    def main(X: Rows, Passed: Rows, Ready: T.Tensor((4,), "int32"), Y: T.Tensor((512,), "float32")):
        with T.Kernel(2, threads=128) as block:
            row, total = T.alloc_shared((512,), "float32"), T.alloc_fragment((512,), "float32")
            if block == 0:
                T.clear(total)
                for n in T.Pipelined(4, num_stages=2):
                    while T.atomic_load(Ready[n], "acquire") == 0:
                        pass
                    T.copy(Passed[n, :], row)
                    for i in T.Parallel(512):
                        total[i] += row[i]
                T.copy(total, Y)
            else:
                for n in T.serial(4):
                    T.copy(X[n, :], Passed[n, :])
                    T.sync_threads()
                    if T.get_thread_binding() == 0:
                        T.atomic_store(Ready[n], 1, "release")

    x, y = whole(4, 512), poisoned(512)
    arch.run(main, x, poisoned(4, 512), torch.zeros(4, dtype=torch.int32), y)
    assert_equal(y, x.sum(0))


def test_recurrence_through_a_narrow_local_array(arch):
    @T.prim_func
    def main(X: T.Tensor((32, 8), "float32"), Y: T.Tensor((32, 8), "float16")):
        with T.Kernel(1, threads=32):
            tx, sums = T.get_thread_binding(), T.alloc_local((16,), "float16")
            sums[7] = 0
            for i in T.serial(8):
                sums[i + 8] = sums[i + 7] + X[tx, i]
            T.copy(sums[8:], Y[tx, :])

    x, y = whole(32, 8), poisoned(32, 8, dtype="float16")
    arch.run(main, x, y)
    assert_equal(y, x.cumsum(1))


@pytest.mark.parametrize(("name", "expected"), [("blockIdx.y", [0, 1, 2, 3]), ("gridDim.y", 4), ("blockDim.x", 128)])
def test_foreign_code_sees_the_launch_that_its_author_wrote(small, name, expected):
    Half, prelude = T.Tensor((256, 128), "float16"), f"TL_DEVICE int look(int more) {{ return {name} + more; }}"

    @T.prim_func
    def main(A: Half, C: T.Tensor((256, 128)), Seen: T.Tensor((2, 4), "int32")):
        with T.Kernel(2, 4, threads=128, prelude=prelude) as (col, row):
            T.use_swizzle(2)
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(A[k * 64, col * 64], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[row * 64, col * 64])
            Seen[col, row] = T.call_extern("int32", "look", 0)

    a, c, seen = whole(256, 128, dtype="float16"), poisoned(256, 128), poisoned(2, 4, dtype="int32")
    small.run(main, a, c, seen)
    assert_equal(c, a.float() @ a[:128].float())
    assert_equal(seen, torch.tensor(expected).expand(2, 4))


def test_the_authors_own_barriers_need_not_order_one_tile_after_another(small):
    @T.prim_func
    def main(A: T.Tensor((512, 128), "float16"), C: T.Tensor((64, 512))):
        with T.Kernel(8, threads=128) as row:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc, staged = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(A[k * 64, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, staged)
            T.sync_threads()
            for i, j in T.Parallel(64, 64):
                C[i, row * 64 + j] = staged[j, i]

    a, c = whole(512, 128, dtype="float16"), poisoned(64, 512)
    small.run(main, a, c, pass_configs={"tl.disable_thread_storage_sync": True})
    assert_equal(c, (a.float() @ a[:128, :64].float()).T)


def test_no_gemm_is_delayed_past_the_authors_own_barriers(small):
    Long = T.Tensor((512, 64), "float16")

    @T.prim_func
    def main(Q: T.Tensor((128, 64), "float16"), K: Long, V: Long, Out: T.Tensor((128, 64))):
        with T.Kernel(1, threads=256):
            q, k, v = (T.alloc_shared((128, 64), "float16") for _ in range(3))
            scores, weights = T.alloc_fragment((128, 128), "float32"), T.alloc_shared((128, 128), "float16")
            out = T.alloc_fragment((128, 64), "float32")
            T.clear(out)
            T.copy(Q, q)
            for n in T.Pipelined(4, num_stages=2):
                T.copy(K[n * 128, 0], k)
                T.sync_threads()
                T.gemm(k, q, scores, transpose_B=True, clear_accum=True)
                T.copy(scores, weights)
                T.copy(V[n * 128, 0], v)
                T.sync_threads()
                T.gemm(weights, v, out, transpose_A=True)
            T.copy(out, Out)

    (q, k, v), out = (whole(rows, 64, dtype="float16") for rows in (128, 512, 512)), poisoned(128, 64)
    small.run(main, q, k, v, out, pass_configs={"tl.disable_thread_storage_sync": True})
    assert_equal(out, q.float() @ k.float().T @ v.float())


@pytest.mark.parametrize("window", [2**63 - 1, -(2**63), 5])
def test_a_mask_against_a_64_bit_sentinel(hopper, window):
    @T.prim_func
    def main(X: T.Tensor((32, 64)), window: T.int64):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((32, 64), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(32, 64):
                if j - i < window:
                    x[i, j] = 0
            T.copy(x, X)

    x = torch.randn(32, 64)
    expected = x.masked_fill(torch.arange(64) - torch.arange(32)[:, None] < window, 0)
    hopper.run(main, x, window)
    assert_equal(x, expected)


def test_a_store_that_leaves_its_loop_lands_before_the_next_to_the_same_elements(hopper):
    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), Last: T.Tensor((60, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            scores, acc = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            weights = T.alloc_fragment((64, 64), "float16")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[0, k * 64], a)
                T.copy(a, Last[0, 0])
                T.gemm(a, a, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    weights[i, j] = T.exp2(T.min(scores[i, j], 0) * 0)
                T.copy(A[0, k * 64], b)
                T.gemm(weights, b, acc)
            T.copy(acc, C)

    a, last, c = (
        whole(64, 256, dtype="float16"),
        torch.full((60, 64), torch.nan).half(),
        torch.full((64, 64), torch.nan),
    )
    hopper.run(main, a, last, c)
    assert_equal(last, a[:60, 192:].double())
    assert_equal(c, a.double().view(256, 64).sum(0).expand(64, 64))
    assert len(re.findall(r"tma_store\(\s*Last", hopper.source)) > 1


def test_a_load_of_a_neighbour_that_goes_unused_is_no_conflict(hopper):
    @T.prim_func
    def main(X: T.Tensor((9,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                value = X[i + 1]
                value = X[i]
                X[i] = value + 1

    hopper.run(main, x := torch.zeros(9))
    assert x.tolist() == [1] * 8 + [0]
