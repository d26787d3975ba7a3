"""Parallel loops and thread-level code: who holds which element, and who waits for whom."""

import pytest
import torch

import pytile
import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole

Square = T.Tensor((32, 32), "float32")


@pytest.mark.parametrize(
    ("index", "stays_in_registers"),
    [
        (lambda i, j: (i, j ^ 1), True),
        (lambda i, j: ((i + 16) % 32, j), True),
        (lambda i, j: (i, (j + 1) % 32), False),
        (lambda i, j: (j, i), False),
        (lambda i, j: (i // 3, 5), False),
    ],
)
def test_reads_of_other_elements(arch, index, stays_in_registers):
    @T.prim_func
    def main(X: Square, Y: Square):
        with T.Kernel(1, threads=128):
            x, y = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((32, 32), "float32")
            T.copy(X, x)
            T.copy(x, y)
            for i, j in T.Parallel(32, 32):
                y[i, j] += 2 * x[index(i, j)]
            T.copy(y, Y)

    x, y = torch.randn(32, 32), poisoned(32, 32)
    arch.run(main, x, y)
    assert_equal(y, x + 2 * x[index(torch.arange(32)[:, None], torch.arange(32))])
    assert bool(arch.warnings) != stays_in_registers


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_shared])
@pytest.mark.parametrize("by_row", [True, False])
def test_updates_of_one_element_add_up(arch, allocate, by_row):
    @T.prim_func
    def main(X: Square, Y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_fragment((32, 32), "float32"), allocate((32,), "float32")
            T.copy(X, x)
            T.clear(total)
            for i, j in T.Parallel(32, 32):
                if x[i, j] > 0:
                    total[i if by_row else (i + j) // 2] += x[i, j]
            T.copy(total, Y)

    x, y = whole(32, 32), poisoned(32)
    arch.run(main, x, y)
    i, j = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
    assert_equal(y, torch.bincount((i if by_row else (i + j) // 2).flatten(), x.relu().flatten()))
    assert any("atomics" in warning for warning in arch.warnings) != by_row


def test_effects_of_a_replicated_loop_happen_once(arch):
    Vector = T.Tensor((32,), "float32")

    @T.prim_func
    def main(X: Square, Added: Vector, Drawn: Vector, Whole: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((32,), "float32")
            everything = T.alloc_fragment((1,), "float32")
            T.copy(X, x)
            T.reduce_sum(x, total)
            for i in T.Parallel(32):
                Added[i] += total[i]
                total[i] += T.atomic_add(Drawn[i], 1, return_prev=True)
            T.reduce_sum(total, everything, dim=0)
            T.atomic_add(Whole[0], everything[0])

    x, added, drawn, everything = whole(32, 32), torch.ones(32), torch.arange(32.0), torch.zeros(1)
    arch.run(main, x, added, drawn, everything)
    assert_equal(added, 1 + x.sum(1))
    assert_equal(drawn, torch.arange(32) + 1)
    assert_equal(everything[0], x.sum() + 31 * 16)


def test_extents_and_lengths_known_at_run_time(arch):
    n = T.dynamic("n")
    Vector = T.Tensor((n,), "float16")

    @T.prim_func
    def main(X: Vector, Y: Vector, Z: Vector, length: T.int32):
        with T.Kernel(1, threads=64):
            part = T.alloc_fragment((1024,), "float16")
            for i in T.Parallel(n):
                Y[i] = X[i] + 1
            T.copy(Y[0:length], part)
            for i in T.Parallel(1024):
                Z[i] = part[i] + X[i]

    x, y, z = whole(1003, dtype="float16"), poisoned(1003, dtype="float16"), poisoned(1003, dtype="float16")
    arch.run(main, x, y, z, 517)
    assert_equal(y, x + 1)
    assert_equal(z, x + (x + 1) * (torch.arange(1003) < 517))


def test_barriers_between_statements_of_single_threads(arch):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tx, mailbox = T.get_thread_binding(), T.alloc_shared((64,), "int32")
            mailbox[tx] = X[tx]
            for _ in T.serial(5):
                passed = mailbox[(tx + 33) % 64]
                mailbox[tx] = passed + tx
            Y[tx] = mailbox[63 - tx]

    x, y = whole(64, dtype="int32"), poisoned(64, dtype="int32")
    arch.run(main, x, y)
    for _ in range(5):
        x = x.roll(-33) + torch.arange(64)
    assert_equal(y, x.flip(0))


def test_a_threads_own_loops_take_vectorized_accesses_only_if_their_iterations_are_separate(arch):
    Rows = T.Tensor((32, 16), "float16")

    @T.prim_func
    def main(X: Rows, Y: Rows):
        with T.Kernel(1, threads=32):
            tx, row = T.get_thread_binding(), T.alloc_local((16,), "float16")
            T.copy(X[tx, :], row)
            for v in T.vectorized(16):
                Y[tx, v] = row[v] + 1
            for v in T.serial(8):
                X[tx, v + 1] = X[tx, v] + 1

    x, y = whole(32, 16, dtype="float16"), poisoned(32, 16, dtype="float16")
    before = x.clone()
    arch.run(main, x, y)
    assert_equal(y, before + 1)
    assert_equal(x, torch.cat([before[:, :1] + torch.arange(9), before[:, 9:]], 1))
    assert arch.source.count("tl::copy<8>") == 2


def test_vectorized_load_whose_last_piece_straddles_the_edge(arch):
    @T.prim_func
    def main(X: T.Tensor((16, 2, 31), "float16"), Y: T.Tensor((16, 32), "float16")):
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((16, 32), "float16")
            T.copy(X[:, 0, 0:32], x)
            T.copy(x, Y)

    x, y = whole(16, 2, 31, dtype="float16", low=1), poisoned(16, 32, dtype="float16")
    arch.run(main, x, y)
    assert_equal(y, torch.nn.functional.pad(x[:, 0], (0, 1)))


def test_threads_update_a_spread_fragment_once_or_each_their_own_element(arch):
    @T.prim_func
    def main(X: T.Tensor((32,), "float32"), Y: T.Tensor((2, 32), "float32")):
        with T.Kernel(1, threads=128):
            tx, f, g = T.get_thread_binding(), T.alloc_fragment((32,), "float32"), T.alloc_fragment((32,), "float32")
            T.copy(X, f)
            T.copy(X, g)
            f[31] = f[31] + g[3]
            if tx < 32:
                g[tx] = tx
            if g[7] == 7:
                T.copy(f, Y[0, :])
            T.copy(g, Y[1, :])

    x, y = whole(32, low=1), poisoned(2, 32)
    arch.run(main, x, y)
    assert_equal(y, torch.stack([torch.cat([x[:31], x[31:] + x[3]]), torch.arange(32)]))


def test_barriers_before_a_condition_and_within_part_of_a_warp(arch):
    @T.prim_func
    def main(X: T.Tensor((16,), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            tx, flag = T.get_thread_binding(), T.alloc_shared((1,), "int32")
            first, second = T.alloc_shared((16,), "float32"), T.alloc_shared((16,), "float32")
            if tx == 0:
                flag[0] = 3
            if flag[0] > 0:  # noqa: SIM102
                if tx < 16:
                    first[tx] = X[tx]
                    second[tx] = first[15 - tx]
            Y[tx] = second[tx % 16]

    x, y = torch.randn(16), poisoned(128)
    arch.run(main, x, y)
    assert_equal(y, x.flip(0).repeat(8))


def test_threads_that_store_an_element_together_need_no_barrier_to_read_it_back(arch):
    @T.prim_func
    def main(X: T.Tensor((4, 16), "int32"), Y: T.Tensor((4, 128), "int32"), Z: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=128):
            tx, table = T.get_thread_binding(), T.alloc_shared((64,), "int32")
            for r in T.serial(4):
                table[r * 16 + tx // 8] = X[r, tx // 8] * 2
                Y[r, tx] = table[r * 16 + tx // 8] + tx
            if tx == 2:  # noqa: SIM102
                if tx > 2:
                    table[3] = 0
            T.copy(table, Z)

    x, y, z = whole(4, 16, dtype="int32"), poisoned(4, 128, dtype="int32"), poisoned(64, dtype="int32")
    arch.run(main, x, y, z)
    assert_equal(y, 2 * x.repeat_interleave(8, 1) + torch.arange(128))
    assert_equal(z, 2 * x.flatten())
    assert "sync_" not in arch.source.partition("for (int r")[2].partition("if tx == 2")[0]


def test_sum_under_a_branch_leaves_other_rows_alone(arch):
    @T.prim_func
    def main(X: Square, Ends: T.Tensor((3,), "int32"), Y: T.Tensor((32,), "float32")):
        with T.Kernel(2, threads=128) as block:
            start, end = Ends[block], Ends[block + 1]
            for i, j in T.Parallel(32, 32):
                if start + i < end:
                    Y[start + i] += X[start + i, j]

    x, y = whole(32, 32, low=1), -torch.zeros(32)
    arch.run(main, x, torch.tensor([0, 5, 9], dtype=torch.int32), y)
    assert_equal(y[:9], x[:9].sum(1))
    assert y[9:].signbit().all()


def test_cleared_fragment_cannot_carry_a_value_between_ranges(hopper):
    @T.prim_func
    def main(X: Square, Y: Square):
        with T.Kernel(1, threads=256):
            held = T.alloc_fragment((32, 32), "float32")
            T.clear(held)
            with T.ws(0):
                T.copy(X, held)
            with T.ws(1):
                T.copy(held, Y)

    with pytest.raises(pytile.CompileError, match="held is held by threads 0 to 127, not 128 to 255"):
        hopper.compile(main)


def test_overlapping_copy_reads_before_it_writes(arch):
    @T.prim_func
    def main(X: Square):
        with T.Kernel(1, threads=64):
            x = T.alloc_shared((32, 32), "float32")
            T.copy(X, x)
            T.copy(x[:31, :], x[1:, :])
            T.copy(x, X)

    x = torch.randn(32, 32)
    expected = torch.cat([x[:1], x[:31]])
    arch.run(main, x)
    assert_equal(x, expected)


def test_tile_operation_under_a_branch_that_threads_take_differently(hopper):
    @T.prim_func
    def main(X: Square):
        with T.Kernel(1, threads=32):
            if X[0, T.get_thread_binding()] > 0:
                T.clear(X)

    with pytest.raises(pytile.CompileError, match=r"(?s)test_loops.py:\d+: all threads must reach.*T.clear\(X\)"):
        hopper.compile(main)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs 5 GB on a GPU")
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_more_than_two_billion_elements(arch, is_dynamic):
    rows, columns = 2**15 + 65, 2**16
    Huge = T.Tensor((T.dynamic("rows") if is_dynamic else rows, columns), "int8")

    @T.prim_func
    def main(X: Huge, Y: Huge):
        with T.Kernel(T.ceildiv(X.shape[0], 64), 16, threads=128) as (row, column):
            tile = T.alloc_shared((64, 128), "int8")
            for k in T.Pipelined(32, num_stages=2):
                T.copy(X[row * 64, column * 4096 + k * 128], tile)
                for i, j in T.Parallel(64, 128):
                    Y[row * 64 + i, column * 4096 + k * 128 + j] = tile[i, j] + X[row * 64 + i, 5]

    if arch.device != "cuda":
        pytest.skip("too large to simulate")
    x = torch.randint(-50, 50, (rows, columns), dtype=torch.int8, device="cuda")
    y = torch.full_like(x, 111)
    arch.compile(main)(x, y)
    assert torch.equal(y.sub_(x[:, 5:6]), x)


@pytest.mark.parametrize("column", [3, 99])
def test_an_update_under_a_condition_on_both_data_and_place(arch, column):
    @T.prim_func
    def main(A: T.Tensor((32, 32), "float16"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            a, acc = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, clear_accum=True)
            for i, j in T.Parallel(32, 32):
                if A[i, j] <= 0 and column <= j and j <= column:
                    acc[i, j] += 1
            T.copy(acc, C)

    a, c = whole(32, 32, dtype="float16"), poisoned(32, 32)
    arch.run(main, a, c)
    assert_equal(c, a.double() @ a.double() + ((a <= 0) & (torch.arange(32) == column)))
    assert not any("several iterations" in warning for warning in arch.warnings)


@pytest.mark.parametrize("is_private", [False, True])
def test_one_thread_changes_a_fragment_of_one_element(arch, is_private):
    @T.prim_func
    def main(X: T.Tensor((128,), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            tx, x, total = (
                T.get_thread_binding(),
                T.alloc_fragment((128,), "float32"),
                T.alloc_fragment((1,), "float32"),
            )
            T.copy(X, x)
            T.reduce_sum(x, total, dim=0)
            total[0] += X[tx if is_private else 0]
            if tx == 37:
                total[0] += 100
            Y[tx] = total[0]

    x, y = whole(128), poisoned(128)
    arch.run(main, x, y)
    assert_equal(y, x.sum() + (x + 100 * (torch.arange(128) == 37) if is_private else x[0].expand(128) + 100))


@pytest.mark.parametrize(
    "is_other",
    [
        lambda: (T.get_thread_binding(0) != 3) | (T.get_thread_binding(1) != 2),
        lambda: (T.get_warp_idx() != 1) | (T.get_lane_idx() != 0),
    ],
)
def test_a_single_thread_store_is_shared_however_its_thread_is_picked(arch, is_other):
    @T.prim_func
    def main(X: T.Tensor(128), Y: T.Tensor(128), Before: T.Tensor((4, 32))):
        with T.Kernel(1, threads=(32, 4)):
            x, total = T.alloc_fragment(128, "float32"), T.alloc_fragment(1, "float32")
            T.copy(X, x)
            T.reduce_sum(x, total)
            if is_other():
                Before[T.get_thread_binding(1), T.get_thread_binding(0)] = total[0]
            else:
                total[0] *= 2
            for i in T.Parallel(128):
                Y[i] = total[0]

    x, y, before = whole(128, low=1), poisoned(128), poisoned(4, 32)
    arch.run(main, x, y, before)
    assert_equal(y, 2 * x.sum().expand(128))
    assert_equal(before[~before.isnan()], x.sum().expand(127))


def test_a_parallel_loop_skips_its_stores_past_the_end_of_a_fragment(arch):
    with pytest.warns(UserWarning, match="longer than `acc`"):

        @T.prim_func
        def main(A: T.Tensor((64, 32), "float16"), Y: T.Tensor((64, 64))):
            with T.Kernel(1, threads=128):
                a, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
                T.copy(A, a)
                T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 256):
                    acc[i, j] += i
                T.copy(acc, Y)

    a, y = whole(64, 32, dtype="float16"), poisoned(64, 64)
    arch.run(main, a, y)
    assert_equal(y, a.float() @ a.float().T + torch.arange(64)[:, None])
    assert not arch.warnings


def test_all_iterations_of_a_parallel_loop_reach_a_barrier_before_any_goes_on(arch):
    @T.prim_func
    def main(X: T.Tensor((256,)), Y: T.Tensor((256,))):
        with T.Kernel(1, threads=64):
            sums = T.alloc_shared((256,), "float32")
            T.copy(X, sums)
            for step in T.serial(8):
                for i in T.Parallel(256):
                    left = i - (1 << step)
                    term = T.if_then_else(left >= 0, sums[left], 0)
                    T.sync_threads()
                    if left >= 0:
                        sums[i] += term
                    T.sync_threads()
                    Y[i] = sums[i] - term + term

    x, y = whole(256), poisoned(256)
    arch.run(main, x, y)
    assert_equal(y, x.cumsum(0))
    assert not arch.warnings


def test_a_store_that_no_thread_reaches_leaves_a_fragment_of_one_element_common(arch):
    @T.prim_func
    def main(X: T.Tensor((1,)), Y: T.Tensor((1,))):
        with T.Kernel(1, threads=64):
            value, thread = T.alloc_fragment((1,), "float32"), T.get_thread_binding()
            T.copy(X, value)
            Y[0] += value[0]
            if thread == 10:  # noqa: SIM102
                if thread < 5:
                    value[0] = 0

    x, y = torch.tensor([3.0]), torch.ones(1)
    arch.run(main, x, y)
    assert y.item() == 4
