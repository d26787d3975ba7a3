"""Reducers, updated in parallel loops, by each thread, and at indices that depend on data."""

import pytest
import torch

import pytile
import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


@pytest.mark.parametrize(("rows", "columns", "threads"), [(32, 64, 128), (1, 40, 96)])
def test_matrix_times_vector(arch, rows, columns, threads):
    @T.prim_func
    def main(A: T.Tensor((rows, 3 * columns), "float16"), X: T.Tensor(3 * columns, "float16"), Y: T.Tensor(rows)):
        with T.Kernel(1, threads=threads):
            total = T.alloc_reducer(rows, "float32", replication="all")
            a = T.alloc_fragment((rows, columns), "float16")
            T.clear(total)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * columns], a)
                for i, j in T.Parallel(rows, columns):
                    total[i] += a[i, j] * X[k * columns + j]
            T.finalize_reducer(total)
            T.copy(total, Y)

    a, x, y = whole(rows, 3 * columns, dtype="float16"), whole(3 * columns, dtype="float16"), poisoned(rows)
    arch.run(main, a, x, y)
    assert_equal(y, a.float() @ x.float())
    assert not arch.warnings


@pytest.mark.parametrize("op", ["sum", "max", "bitxor"])
def test_every_kind_of_update_counts_once_in_each_round(arch, op):
    @T.prim_func
    def main(X: T.Tensor((2, 64, 5), "int32"), Z: T.Tensor((2, 64), "int32"), Y: T.Tensor((2, 5), "int32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            total, result = T.alloc_reducer(5, "int32", op), T.alloc_fragment(5, "int32")
            for turn in T.serial(2):
                T.reducer_init(total, 7)
                for j, i in T.Parallel(64, 5):
                    T.reducer_update(total[i], X[turn, j, i])
                T.reducer_update(total[tx % 5], Z[turn, tx])
                T.finalize_reducer(total, result)
                T.copy(result, Y[turn, :])

    x, z = whole(2, 64, 5, dtype="int32", low=-99, high=99), whole(2, 64, dtype="int32", low=-200, high=200)
    y = poisoned(2, 5, dtype="int32")
    arch.run(main, x, z, y)
    combine = {"sum": torch.add, "max": torch.maximum, "bitxor": torch.bitwise_xor}[op]
    expected = torch.full((2, 5), 7)
    for j in range(64):
        expected = combine(expected, x[:, j])
        expected[:, j % 5] = combine(expected[:, j % 5], z[:, j])
    assert_equal(y, expected)


def test_it_is_a_plain_fragment_between_finalising_and_refilling(arch):
    @T.prim_func
    def main(X: T.Tensor((2, 96)), Y: T.Tensor(2)):
        with T.Kernel(1, threads=96):
            total = T.alloc_reducer(1, "float32", replication="all")
            for turn in T.static_range(2):
                T.clear(total)
                total[0] += X[turn, T.get_thread_binding()]
                T.finalize_reducer(total)
                total[0] += 100
                Y[turn] = total[0]

    x, y = whole(2, 96), poisoned(2)
    arch.run(main, x, y)
    assert_equal(y, x.sum(1) + 100)


def test_histogram(arch):
    @T.prim_func
    def main(X: T.Tensor(300, "int32"), Y: T.Tensor(7, "int32")):
        with T.Kernel(1):
            counts = T.alloc_reducer(7, "int32")
            T.reducer_init(counts)
            for i in T.Parallel(300):
                bucket = X[i]
                counts[bucket] += 1
            T.finalize_reducer(counts)
            T.copy(counts, Y)

    x, y = whole(300, dtype="int32", low=0, high=7), poisoned(7, dtype="int32")
    arch.run(main, x, y)
    assert_equal(y, x.bincount())


def test_an_update_must_match_the_op():
    with pytest.raises(pytile.CompileError, match="sum reducer `total` can only be updated"):

        @T.prim_func
        def main(X: T.Tensor(128)):
            with T.Kernel(1):
                total = T.alloc_reducer(1, "float32")
                total[0] = T.max(total[0], X[T.get_thread_binding()])


def test_updates_by_way_of_an_alias_and_in_later_rounds(hopper):
    @T.macro
    def add(total: T.Ref, value):
        total += value

    @T.prim_func
    def main(Start: T.Tensor((2, 2)), X: T.Tensor(64), Y: T.Tensor((3, 2, 2))):
        with T.Kernel(1, threads=64):
            total, x = T.alloc_reducer((2, 2), "float32"), X[T.get_thread_binding()]
            own, row, flat = T.alloc_local((2, 2), "float32"), total[1, :], T.reshape(total, (4,))
            T.copy(Start, own)
            for turn, (source, target) in enumerate([(Start, total), (own, total), (T.reshape(Start, (4,)), flat)]):
                T.copy(source, target)
                total[0, 0] += x
                add(total[0, 1], x)
                T.reducer_update(row[0], x)
                flat[3] += x
                T.finalize_reducer(total, Y[turn, :, :])

    start, x, y = whole(2, 2), whole(64), poisoned(3, 2, 2)
    hopper.run(main, start, x, y)
    assert_equal(y, (start + x.sum()).expand(3, 2, 2))


@pytest.mark.parametrize(("is_started", "cause"), [(False, "finalised again"), (True, "nothing finalises it")])
def test_a_round_without_its_start_or_its_end_is_refused(is_started, cause):
    def main(Y: T.Tensor(4)):
        with T.Kernel(1):
            total = T.alloc_reducer(4, "float32")
            T.clear(total)
            T.finalize_reducer(total)
            if is_started:
                T.copy(Y, total)
            total[0] += 1
            if not is_started:
                T.finalize_reducer(total)
            T.copy(total, Y)

    with pytest.raises(pytile.CompileError, match=cause):
        pytile.compile(T.prim_func(main), target="sm_80")


def test_guarded_and_strided_updates(arch):
    @T.prim_func
    def main(X: T.Tensor((8, 64), "int32"), First: T.Tensor(1, "int32"), Y: T.Tensor(256, "int32"), hop: T.int32):
        with T.Kernel(1, threads=128):
            first, total = T.alloc_reducer(1, "int32"), T.alloc_reducer(256, "int32")
            T.clear(first)
            T.clear(total)
            for i, j in T.Parallel(8, 64):
                if i == 0:
                    first[0] += X[i, j]
                total[i * hop + j] += X[i, j]
            T.finalize_reducer(first, First)
            T.finalize_reducer(total, Y)

    x, first, y = whole(8, 64, dtype="int32"), poisoned(1, dtype="int32"), poisoned(256, dtype="int32")
    arch.run(main, x, first, y, 16)
    assert_equal(first, x[0].sum()[None])
    assert_equal(y, (torch.arange(8)[:, None] * 16 + torch.arange(64)).flatten().bincount(x.flatten(), 256))


@pytest.mark.parametrize("start", ["clear", "halves", "loop"])
def test_a_new_start_drops_the_updates_that_were_not_finalised(arch, start):
    @T.prim_func
    def main(X: T.Tensor((3, 128), "int32"), Keep: T.Tensor(3, "int32"), Y: T.Tensor((3, 8), "int32")):
        with T.Kernel(1, threads=128):
            bins = T.alloc_reducer(8, "int32")
            for row in range(3):
                if start == "loop":
                    for i in T.Parallel(8):
                        bins[i] = 0
                else:
                    for part in (bins,) if start == "clear" else (bins[:4], bins[4:]):
                        T.clear(part)
                for i in T.Parallel(128):
                    bins[X[row, i]] += 1
                bins[2] += X[row, T.get_thread_binding()]
                if Keep[row] != 0:
                    T.finalize_reducer(bins, Y[row, :])

    x, y = whole(3, 128, dtype="int32", low=0, high=8), poisoned(3, 8, dtype="int32")
    arch.run(main, x, torch.tensor([1, 0, 1]).int(), y)
    for row in (0, 2):
        assert_equal(y[row], x[row].bincount() + x[row].sum() * (torch.arange(8) == 2))


@pytest.mark.parametrize("use", ["rescale", "read", "named update"])
def test_only_updates_may_come_between_a_histogram_and_its_end(hopper, use):
    def main(X: T.Tensor((2, 128), "int32"), Y: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=128):
            bins = T.alloc_reducer(8, "int32")
            T.clear(bins)
            for row in range(2):
                for i in T.Parallel(8):
                    value = bins[i] * 2 if use == "rescale" else bins[i] + i / 1.0
                    (Y if use == "read" else bins)[i] = value
                for i in T.Parallel(128):
                    bins[X[row, i]] += 1
            T.finalize_reducer(bins, Y)

    if use != "named update":
        with pytest.raises(pytile.CompileError, match="before it is finalised"):
            hopper.compile(T.prim_func(main))
        return
    x, y = whole(2, 128, dtype="int32", low=0, high=8), poisoned(8, dtype="int32")
    hopper.run(T.prim_func(main), x, y)
    assert_equal(y, x.flatten().bincount() + 2 * torch.arange(8))


def test_a_finalizing_that_no_thread_reaches_is_not_refused(arch):
    @T.prim_func
    def main(X: T.Tensor(64), Total: T.Tensor(1)):
        with T.Kernel(1, threads=64):
            total = T.alloc_reducer(1, "float32", op="sum")
            T.clear(total)
            total[0] += X[T.get_thread_binding()]
            if T.get_thread_binding() >= 64:
                T.finalize_reducer(total)
            T.finalize_reducer(total, Total)

    x, total = whole(64), poisoned(1)
    arch.run(main, x, total)
    assert_equal(total, x.sum()[None])
