"""Tile operations under a condition on the thread index use only the threads that it leaves."""

import pytest
import torch

import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


@pytest.mark.parametrize(("low", "high"), [(0, 32), (64, 192), (160, 256), (3, 20), (200, 201)])
def test_a_loop_is_shared_by_the_range(arch, low, high):
    @T.prim_func
    def main(Owner: T.Tensor((1024,), "int32")):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            if low <= tx < high:
                for i in T.Parallel(1024):
                    Owner[i] = tx

    owner = poisoned(1024, dtype="int32") + 1000
    arch.run(main, owner)
    assert owner.min() == low and owner.max() < high and len(owner.unique()) > (high - low) // 2


def test_each_arm_has_its_own_operations(arch):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), Out: T.Tensor((3, 64, 64))):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            rows = T.alloc_fragment((64, 64), "float32")
            sums = T.alloc_fragment((64,), "float32")
            scanned = T.alloc_shared((64, 64), "float32")
            tx = T.get_thread_binding()
            T.copy(A, a)
            if tx < 32:
                T.copy(a, scanned)
                T.cumsum(scanned, dim=1)
                T.copy(scanned, Out[0, :, :])
            elif tx < 128:
                T.copy(a, rows)
                T.reduce_sum(rows, sums, dim=0)
                for i, j in T.Parallel(64, 64):
                    Out[1, i, j] = rows[i, j] - sums[j]
            else:
                T.gemm(a, a, acc, clear_accum=True)
                T.copy(acc, Out[2, :, :])

    a, out = whole(64, 64), poisoned(3, 64, 64)
    arch.run(main, a.half(), out)
    assert_equal(out, torch.stack([a.cumsum(1), a - a.sum(0), a @ a]))


def test_regions_without_signals_run_in_order(arch):
    @T.prim_func
    def main(X: T.Tensor((4, 256)), Y: T.Tensor((256,))):
        with T.Kernel(1, threads=384):
            tile = T.alloc_shared((256,), "float32")
            total = T.alloc_fragment((256,), "float32")
            T.clear(total)
            for k in T.serial(4):
                with T.ws(0):
                    T.copy(X[k, :], tile)
                with T.ws(1, 2):
                    for i in T.Parallel(256):
                        total[i] += tile[255 - i]
            with T.ws(1, 2):
                T.copy(total, Y)

    x, y = whole(4, 256), poisoned(256)
    arch.run(main, x, y)
    assert_equal(y, x.sum(0).flip(0))


def test_two_thread_groups_each_have_their_own_copy_of_a_fragment(arch):
    @T.prim_func
    def main(A: T.Tensor((128, 32), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((128, 32))):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.fill(acc, 1)
            for group in (0, 1):
                with T.ws(group):
                    T.gemm(a[group * 64 : group * 64 + 64, :], b, acc)
                    T.copy(acc, C[group * 64, 0])

    a, b, c = whole(128, 32), whole(32, 32), poisoned(128, 32)
    arch.run(main, a.half(), b.half(), c)
    assert_equal(c, a @ b + 1)


def test_the_compilers_barriers_avoid_the_programs_ids(arch):
    @T.prim_func
    def main(X: T.Tensor((128,)), Y: T.Tensor((128,))):
        with T.Kernel(1, threads=256):
            first, second = T.alloc_shared((128,), "float32"), T.alloc_shared((128,), "float32")
            with T.ws(0):
                T.copy(X, first)
                T.sync_threads()
                for i in T.Parallel(128):
                    second[i] = first[127 - i]
                T.named_barrier_arrive(1, 256)
            with T.ws(1):
                T.sync_threads(1, 256)
                T.copy(second, Y)

    x, y = whole(128), poisoned(128)
    arch.run(main, x, y)
    assert_equal(y, x.flip(0))
    assert arch.is_amd or ("(/*barrier=*/2, /*threads=*/128)" in arch.source and "sync_block" not in arch.source)


def test_groups_apart_may_share_plain_statements(arch):
    @T.prim_func
    def main(Y: T.Tensor((384,), "int32")):
        with T.Kernel(1, threads=(32, 12)), T.ws(2, 0):
            Y[T.get_thread_binding(1) * 32 + T.get_thread_binding(0)] = 1

    y = torch.zeros(384, dtype=torch.int32)
    arch.run(main, y)
    assert_equal(y, torch.tensor([1, 0, 1]).repeat_interleave(128))


@pytest.mark.parametrize(("threads", "split"), [(256, None), (384, (24, 240)), (512, (32, 160)), (640, (32, 112))])
def test_annotated_producers_and_consumers_get_a_register_split_that_fits(hopper, threads, split):
    @T.prim_func
    def main(X: T.Tensor((2, 512)), Y: T.Tensor((2, 512))):
        with T.Kernel(1, threads=threads):
            T.no_set_max_nreg()
            if T.get_thread_binding() < 128:
                T.annotate_producer_reg_dealloc()
                T.copy(X[0, :], Y[0, :])
            else:
                T.annotate_consumer_reg_alloc()
                T.copy(X[1, :], Y[1, :])

    x, y = whole(2, 512), poisoned(2, 512)
    hopper.run(main, x, y)
    assert_equal(y, x)
    if split:
        assert f"kProducerRegisters = {split[0]};" in hopper.source
        assert f"kConsumerRegisters = {split[1]};" in hopper.source
    else:
        assert "_registers" not in hopper.source


@T.macro
def mirror(X, tile, row):
    T.copy(X[row, :], tile[row, :])
    for i in T.Parallel(256):
        X[row, i] = tile[row, 255 - i]


def test_both_arms_may_call_one_macro(arch):
    @T.prim_func
    def main(X: T.Tensor((2, 256))):
        with T.Kernel(1, threads=256):
            tile, group = T.alloc_shared((2, 256), "float32"), T.get_warp_group_idx(32)
            if group == 0:
                mirror(X, tile, group)
            else:
                mirror(X, tile, 1)

    x = whole(2, 256)
    expected = x.flip(1)
    arch.run(main, x)
    assert_equal(x, expected)


@pytest.mark.parametrize("enters_again", [False, True])
def test_a_ranges_own_barrier_orders_nothing_for_the_next_range(arch, enters_again):
    Row = T.Tensor((512,), "float32")

    @T.prim_func
    def main(X: Row, Y: Row, Z: Row):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((512,), "float32")
            with T.ws(0):
                T.copy(X, tile)
                if not enters_again:
                    for i in T.Parallel(512):
                        Y[i] = tile[511 - i]
            if enters_again:
                with T.ws(0):
                    for i in T.Parallel(512):
                        Y[i] = tile[511 - i]
            with T.ws(1):
                T.copy(tile, Z)

    x, y, z = whole(512), poisoned(512), poisoned(512)
    arch.run(main, x, y, z)
    assert_equal(y, x.flip(0))
    assert_equal(z, x)


def test_a_tile_that_another_range_reads_meanwhile_stays_in_shared_memory(arch):
    Row = T.Tensor((512,), "float32")

    @T.prim_func
    def main(X: Row, Y: Row, Z: Row):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((512,), "float32")
            if T.get_thread_binding() < 128:
                T.copy(X, tile)
                T.copy(tile, Y)
                T.named_barrier_arrive(1, 256)
            else:
                T.sync_threads(1, 256)
                T.copy(tile, Z)

    x, y, z = whole(512), poisoned(512), poisoned(512)
    arch.run(main, x, y, z)
    assert_equal(y, x)
    assert_equal(z, x)


def test_scattered_stores_need_no_barrier_in_a_range_that_can_have_none(arch):
    @T.prim_func
    def main(X: T.Tensor((512,), "float32"), Y: T.Tensor((1536,), "float32")):
        with T.Kernel(1, threads=256):
            if T.get_thread_binding() < 48:
                for i in T.Parallel(512):
                    for k in T.serial(3):
                        Y[i * 3 + k] = X[i] + k

    x, y = whole(512), poisoned(1536)
    arch.run(main, x, y)
    assert_equal(y, (x[:, None] + torch.arange(3)).flatten())
