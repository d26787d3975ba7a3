"""Iterations of a parallel loop that update the same element, and those that only seem to."""

import itertools

import pytest
import torch

import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole

ROWS, COLUMNS, BLOCKS, SIZE, SCALAR = 4, 8, 3, 64, 5
# Each gives the elements that iteration (i, j) of block b updates in iteration k of its inner loop.
CONFLICTING = {
    "block in a quotient": lambda i, j, k, b, s, rows: [(b * 32 + i * 8 + j) // 24],
    "block in a remainder": lambda i, j, k, b, s, rows: [(i + b) % 4],
    "in one block only": lambda i, j, k, b, s, rows: [i * 16 + j * (2 - b)],
    "scalar in a remainder": lambda i, j, k, b, s, rows: [(i + s) % 8],
    "scalar divisor": lambda i, j, k, b, s, rows: [i * 8 + j % (s - 2)],
    "data in a quotient": lambda i, j, k, b, s, rows: [i * 8 + (j + rows[b]) // 2],
    "data for one axis": lambda i, j, k, b, s, rows: [rows[i]],
    "data for pairs": lambda i, j, k, b, s, rows: [rows[i // 2] * 8 + j],
    "a magnitude": lambda i, j, k, b, s, rows: [i * 8 + abs(j - 4)],
    "inner loop": lambda i, j, k, b, s, rows: [i * 16 + j + k],
    "two stores": lambda i, j, k, b, s, rows: [i * 16 + j, i * 16 + j + 1],
    "two stores in some blocks": lambda i, j, k, b, s, rows: [i * 16 + j, i * 16 + j + 8 - b],
    "two stores after data": lambda i, j, k, b, s, rows: [rows[i] * 16 + j, rows[i] * 16 + j + 1],
}
APART = {
    "rotated": lambda i, j, k, b, s, rows: [(i * 8 + j + s + b) % 32],
    "strided": lambda i, j, k, b, s, rows: [i * (s + 3) + j],
    "scattered": lambda i, j, k, b, s, rows: [rows[i] * 8 + j],
    "inner loop": lambda i, j, k, b, s, rows: [i * 16 + j * 2 + k],
    "two stores": lambda i, j, k, b, s, rows: [i * 16 + j, i * 16 + j + 8],
    "two stores at a run-time distance": lambda i, j, k, b, s, rows: [i * 16 + j, i * 16 + j + s + 3],
}


def check_updates(arch, scope, elements):
    @T.prim_func
    def main(X: T.Tensor((ROWS, COLUMNS)), Rows: T.Tensor(ROWS, "int32"), Y: T.Tensor((BLOCKS, SIZE)), s: T.int32):
        with T.Kernel(BLOCKS, threads=64) as b:
            allocate = {"reducer": T.alloc_reducer, "fragment": T.alloc_fragment, "shared": T.alloc_shared}[scope]
            total = allocate((SIZE,), "float32")
            T.clear(total)
            for i, j in T.Parallel(ROWS, COLUMNS):
                for k in T.serial(2):
                    for at in elements(i, j, k, b, s, Rows):
                        total[at] += X[i, j]
            if scope == "reducer":
                T.finalize_reducer(total)
            T.copy(total, Y[b, :])

    x, rows, y = whole(ROWS, COLUMNS, low=1), torch.randperm(ROWS).int(), poisoned(BLOCKS, SIZE)
    arch.run(main, x, rows, y, SCALAR)
    expected = torch.zeros(BLOCKS, SIZE)
    for b, i, j, k in itertools.product(*map(range, (BLOCKS, ROWS, COLUMNS, 2))):
        for at in elements(i, j, k, b, SCALAR, rows):
            expected[b, at] += x[i, j]
    assert_equal(y, expected)


@pytest.mark.parametrize(("name", "scope"), list(zip(CONFLICTING, itertools.cycle(["reducer", "fragment", "shared"]))))
def test_every_update_counts(hopper, name, scope):
    check_updates(hopper, scope, CONFLICTING[name])


@pytest.mark.parametrize("name", APART)
def test_iterations_that_keep_apart_stay_parallel(hopper, name):
    check_updates(hopper, "shared", APART[name])
    assert not any("several iterations" in warning for warning in hopper.warnings)


def test_a_tensor_updated_through_a_name(hopper):
    @T.prim_func
    def main(X: T.Tensor((8, 32)), Rows: T.Tensor(8, "int32"), Y: T.Tensor(8)):
        with T.Kernel(1):
            for i, j in T.Parallel(8, 32):
                row = Rows[i]
                Y[row] += X[i, j]

    x, rows, y = whole(8, 32), torch.randperm(8).int(), torch.zeros(8)
    hopper.run(main, x, rows, y)
    assert_equal(y[rows], x.sum(1))
    assert any("atomics" in warning for warning in hopper.warnings)


def test_two_updates_through_names(hopper):
    @T.prim_func
    def main(X: T.Tensor(64), Y: T.Tensor(65)):
        with T.Kernel(1):
            total = T.alloc_shared(65, "float32")
            T.clear(total)
            for i in T.Parallel(64):
                for at in (i, i + 1):
                    value = total[at] + X[i]
                    total[at] = value
            T.copy(total, Y)

    x, y = whole(64), poisoned(65)
    hopper.run(main, x, y)
    assert_equal(y, torch.nn.functional.pad(x, (0, 1)) + torch.nn.functional.pad(x, (1, 0)))


def test_guards_on_run_time_values_keep_iterations_apart(hopper):
    length = T.dynamic("length")

    @T.prim_func
    def main(Circular: T.Tensor(length), Pairs: T.Tensor(256), start: T.int32):
        with T.Kernel(1):
            for i in T.Parallel(256):
                if i < length:
                    Circular[(start + i) % length] *= 2
            distance = T.alloc_var("int32", start - 4)
            for i in T.Parallel(256):
                other = i ^ distance
                if other > i:
                    first = Pairs[i]
                    Pairs[i] = T.min(first, Pairs[other])
                    Pairs[other] = T.max(first, Pairs[other])

    circular, pairs = torch.randn(200), torch.randn(256)
    expected = 2 * circular, pairs.view(-1, 2).sort().values.flatten()
    hopper.run(main, circular, pairs, 5)
    assert_equal(torch.cat([circular, pairs]), torch.cat(expected))
    assert not hopper.warnings


def test_iterations_are_serialized_along_a_gemms_result(arch):
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16"), Y: T.Tensor((32, 32))):
        with T.Kernel(1, threads=64):
            a = T.alloc_shared((32, 32), "float16")
            acc, folded = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, clear_accum=True)
            T.clear(folded)
            for i, j in T.Parallel(32, 32):
                folded[i, j] += acc[i, j]
                folded[31 - i, j] += acc[i, j]
            T.copy(folded, Y)

    a, y = whole(32, 32, dtype="float16"), poisoned(32, 32)
    arch.run(main, a, y)
    square = a.float() @ a.float()
    assert_equal(y, square + square.flip(0))


def test_a_run_time_extent_that_wraps_after_many_rounds(hopper):
    length = T.dynamic("length")

    @T.prim_func
    def main(X: T.Tensor(length), Y: T.Tensor(1000)):
        with T.Kernel(1):
            total = T.alloc_shared(1000, "float32")
            T.clear(total)
            for j in T.Parallel(length):
                total[j % 1000] += X[j]
            T.copy(total, Y)

    x, y = whole(3000), poisoned(1000)
    hopper.run(main, x, y)
    assert_equal(y, x.view(3, 1000).sum(0))


def test_millions_of_iterations(hopper):
    @T.prim_func
    def main(X: T.Tensor((4, 2**20 + 1)), Y: T.Tensor(4)):
        with T.Kernel(1):
            for i, j in T.Parallel(4, 2**20 + 1):
                Y[i] += X[i, j]

    hopper.compile(main)
    assert any("atomics" in warning for warning in hopper.warnings)


def test_histograms(arch):
    @T.prim_func
    def main(Bin: T.Tensor(1024, "int32"), X: T.Tensor(1024), Y: T.Tensor((4, 4)), Seen: T.Tensor(4, "uint8")):
        with T.Kernel(1, threads=128):
            counts, peaks = T.alloc_shared(4, "int32"), T.alloc_fragment(4, "float32")
            old = T.alloc_var("float32")
            T.clear(counts)
            T.fill(peaks, -99)
            for i in T.Parallel(1024):
                counts[Bin[i]] += 1
                peaks[Bin[i]] = T.max(X[i], peaks[Bin[i]])
                old = Y[2, Bin[i]]
                Y[2, Bin[i]] = old - X[i] + 1
            for i in T.Parallel(1024):
                Y[3, Bin[i]] = T.if_then_else(X[i] > 0, Y[3, Bin[i]] + X[i], Y[3, Bin[i]])
            for i in T.Parallel(8):
                Seen[Bin[i]] |= 1 << i
            T.copy(counts, Y[0, :])
            T.copy(peaks, Y[1, :])

    bins, x, y = whole(1024, dtype="int32", low=0), whole(1024, high=50), torch.zeros(4, 4)
    arch.run(main, bins, x, y, seen := torch.zeros(4, dtype=torch.uint8))
    chosen = bins == torch.arange(4)[:, None]
    assert_equal(
        y, torch.stack([chosen.sum(1), (x * chosen).amax(1), ((1 - x) * chosen).sum(1), (x.relu() * chosen).sum(1)])
    )
    assert_equal(seen, (chosen[:, :8] << torch.arange(8)).sum(1))


def test_overlap_add_and_a_conflict_in_one_block_of_many(hopper):
    @T.prim_func
    def frames(X: T.Tensor((4, 256, 400)), Y: T.Tensor((4, 255 * 160 + 400))):
        with T.Kernel(1, threads=128):
            for channel, frame in T.Parallel(4, 256):
                for j in range(400):
                    Y[channel, frame * 160 + j] += X[channel, frame, j]

    @T.prim_func
    def multiples(X: T.Tensor((256, 8, 251)), Y: T.Tensor((256, 8, 251))):
        with T.Kernel(256, threads=128) as block:
            for i, j in T.Parallel(8, 251):
                Y[block, i, j * (block + 1) % 251] += X[block, i, j]

    x, y = whole(4, 256, 400), torch.zeros(4, 255 * 160 + 400)
    hopper.run(frames, x, y)
    assert_equal(y, torch.nn.functional.fold(x.mT, (1, y.shape[1]), (1, 400), stride=160).view_as(y))
    x, y = whole(256, 8, 251), torch.zeros(256, 8, 251)
    hopper.run(multiples, x, y)
    columns = (torch.arange(251) * torch.arange(1, 257).view(-1, 1, 1) % 251).expand_as(x)
    assert_equal(y, torch.zeros_like(x).scatter_add(2, columns, x))


def test_other_conflicts_that_can_be_derived_run_in_order(arch):
    @T.prim_func
    def main(X: T.Tensor(128), Sums: T.Tensor(129), Prefix: T.Tensor((2, 64)), Last: T.Tensor(16), shift: T.int32):
        with T.Kernel(1, threads=128):
            old = T.alloc_var("float32")
            for i in T.Parallel(128):
                old = Sums[i]
                Sums[i] = old + X[i]
                old = Sums[i + 1]
                Sums[i + 1] = old + X[i]
            for row, j in T.Parallel(2, 63):
                Prefix[row, j + 1] = Prefix[row, j] + X[j]
            for i in T.Parallel(128):
                Last[(i + shift) % 16] = X[i]

    x, sums, prefix, last = whole(128), torch.zeros(129), torch.zeros(2, 64), poisoned(16)
    arch.run(main, x, sums, prefix, last, 3)
    assert_equal(sums, torch.nn.functional.pad(x, (0, 1)) + torch.nn.functional.pad(x, (1, 0)))
    assert_equal(prefix[:, 1:], x[:63].cumsum(0).expand(2, 63))
    assert_equal(last, x[-16:].roll(3))
    assert sum("serialized" in warning for warning in arch.warnings) == 3


def test_sums_that_round_at_each_step_and_stores_under_a_guard_run_in_order(hopper):
    @T.prim_func
    def main(Bin: T.Tensor(64, "int32"), X: T.Tensor(64), Counts: T.Tensor(4, "int32"), Y: T.Tensor(192)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Counts[Bin[i]] += X[i] / 2
            for i in T.Parallel(64):
                if Bin[i] > 0:
                    Y[3 * i] = X[i]
                    Y[i] = -X[i]

    bins, x = whole(64, dtype="int32", low=0), whole(64, high=9)
    hopper.run(main, bins, x, counts := torch.zeros(4).int(), y := torch.zeros(192))
    expected_counts, expected = torch.zeros(4).int(), torch.zeros(192)
    for i in range(64):
        expected_counts[bins[i]] = expected_counts[bins[i]] + x[i] / 2
        if bins[i]:
            expected[3 * i], expected[i] = x[i], -x[i]
    assert_equal(torch.cat([counts, y]), torch.cat([expected_counts, expected]))


def test_axes_that_two_buffers_serialize_keep_their_order(hopper):
    @T.prim_func
    def main(X: T.Tensor((8, 12)), Doubled: T.Tensor(12), Chained: T.Tensor(12)):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(8, 12):
                Doubled[j] = Doubled[j] * 2 + X[i, j]
                Chained[j] = Chained[9] + X[i, j]

    x, expected = whole(8, 12), torch.zeros(2, 12)
    hopper.run(main, x, doubled := torch.zeros(12), chained := torch.zeros(12))
    for i, j in itertools.product(range(8), range(12)):
        expected[0, j], expected[1, j] = expected[0, j] * 2 + x[i, j], expected[1, 9] + x[i, j]
    assert_equal(torch.stack([doubled, chained]), expected)


def test_other_spellings_of_a_scatter(hopper):
    @T.prim_func
    def main(Row: T.Tensor(64, "int32"), X: T.Tensor((64, 4)), A: T.Tensor(8), B: T.Tensor(8), C: T.Tensor(8)):
        with T.Kernel(1, threads=64):
            x, held = T.alloc_fragment(64, "float32"), T.alloc_var("float32")
            for i in T.Parallel(64):
                x[i] = X[i, 0] * 2
                fused = T.fma(x[i], 3, A[Row[i]])
                A[Row[i]] = fused
            for i in T.Parallel(64):
                held = B[Row[i]]
                for k in range(4):
                    held += X[i, k]
                B[Row[i]] = held
            for i in T.Parallel(64):
                if X[i, 1] > C[Row[i]]:
                    C[Row[i]] = X[i, 1]

    rows, x, (a, b, c) = whole(64, dtype="int32", low=0, high=8), whole(64, 4), (torch.zeros(8) for _ in range(3))
    hopper.run(main, rows, x, a, b, c)
    chosen = rows == torch.arange(8)[:, None]
    expected = (chosen * x[:, 0] * 6).sum(1), (chosen * x.sum(1)).sum(1), (chosen * x[:, 1]).amax(1)
    assert_equal(torch.stack([a, b, c]), torch.stack(expected))


def test_textbook_loops_stay_parallel(hopper):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor(256), Square: T.Tensor((256, 256)), Mirror: T.Tensor((n, n)), Halves: T.Tensor(2 * n)):
        with T.Kernel(1, threads=128):
            for step in range(8):
                for i in T.Parallel(128 >> step):
                    X[i] += X[i + (128 >> step)]
            for size in range(8):
                for step in range(size + 1):
                    for i in T.Parallel(256):
                        if (other := i ^ 1 << size - step) > i:
                            X[i], X[other] = T.min(X[i], X[other]), T.max(X[i], X[other])
            for pivot in range(256):
                for i, j in T.Parallel(256, 256):
                    if i > pivot and j < pivot:
                        Square[i, j] -= Square[i, pivot] * Square[pivot, j]
            for i, j in T.Parallel(n, n):
                if j < i:
                    Mirror[j, i] = Mirror[i, j]
            for j in T.Parallel(n):
                Halves[j] += 1
                Halves[n + j] += 2

    hopper.compile(main)
    assert all("not coalesced" in it for it in hopper.warnings) and "atomic" not in hopper.source


def test_an_old_value_that_goes_elsewhere_is_kept(hopper):
    @T.prim_func
    def main(Bin: T.Tensor(64, "int32"), Counts: T.Tensor(4, "int32"), Sums: T.Tensor(5, "int32"), Rank: T.Tensor(64)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                before = Counts[Bin[i]]
                Counts[Bin[i]] = before + 1
                Rank[i] = before
            for i in T.Parallel(64):
                step = Sums[4]
                Sums[Bin[i]] += 1
                Sums[3 - Bin[i]] += step

    bins, counts, sums = whole(64, dtype="int32", low=0), torch.zeros(4).int(), torch.tensor([0, 0, 0, 0, 100]).int()
    hopper.run(main, bins, counts, sums, ranks := poisoned(64))
    assert_equal(ranks, (bins == bins[:, None]).tril(-1).sum(1))
    assert_equal(sums[:4], counts + 100 * counts.flip(0))


@pytest.mark.parametrize("allocate", [T.alloc_reducer, T.alloc_shared])
def test_several_updates_of_one_buffer_are_each_a_reduction(arch, allocate):
    @T.prim_func
    def main(X: T.Tensor((4, 200)), Y: T.Tensor((5, 3))):
        with T.Kernel(1, threads=128):
            sums = allocate((5, 3), "float32")
            T.clear(sums)
            for i, j in T.Parallel(4, 200):
                sums[i, 0] += X[i, j]
                sums[i, 1] += X[i, j] * X[i, j]
                if X[i, j] > 0:
                    sums[i + 1, 0] -= 2
                sums[4, 2] += X[i, j]
            if allocate is T.alloc_reducer:
                T.finalize_reducer(sums)
            T.copy(sums, Y)

    x, y, expected = torch.randint(-4, 5, (4, 200)).float(), torch.full((5, 3), torch.nan), torch.zeros(5, 3)
    expected[:4, 0], expected[:4, 1], expected[4, 2] = x.sum(1), x.square().sum(1), x.sum()
    expected[1:, 0] -= 2 * (x > 0).sum(1)
    arch.run(main, x, y)
    assert_equal(y, expected)
    assert "atomic" not in arch.source


def test_a_branch_that_no_iteration_takes_does_not_lengthen_the_loop(hopper):
    @T.prim_func
    def main(X: T.Tensor((3, 32)), Y: T.Tensor((3, 32))):
        with T.Kernel(1, threads=32):
            x = T.alloc_fragment((3, 32), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(2, 32):
                if i > 1:
                    x[i, j] += 1
            T.copy(x, Y)

    x, y = torch.randn(3, 32), torch.full((3, 32), torch.nan)
    hopper.run(main, x, y)
    assert_equal(y, x)
