"""Vectorized loads, stores and atomics, each on both sides of the condition that allows it."""

import re

import pytest
import torch
from torch.nn.functional import pad

import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole

pytestmark = pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")


def scalar_accesses(source, name):
    """Those that take no pointer."""
    return len(re.findall(rf"(?<![&\w]){name}[\[(]", re.sub("//.*", "", source)))


@pytest.mark.parametrize("part", [0, 1])
def test_accesses_to_one_buffer_keep_their_order(arch, part):
    @T.prim_func
    def main(X: T.Tensor((2, 256), "float16"), Y: T.Tensor((5, 512), "float16"), Z: T.Tensor((3, 256)), at: T.int32):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 256), "float32")
            for j in T.Parallel(256):
                Y[0, j] = X[0, j] * 2.0
                Y[0, 256 + j] = Y[0, j] + Y[1, j]  # one is forwarded, and the other is apart
                Y[2, j] = X[0, j]
                Y[2, at * 256 + j] = X[1, j]  # perhaps over the last
                Y[3, j] = 1
                if X[0, j] > 0:
                    Y[3, j] = 2
                Y[4 + at, j] = 3
                Y[3, 256 + j] = X[1, j]
            for j in T.Parallel(256):
                tile[0, j] = X[0, j]
                tile[1, j] = X[1, j]
                if j % 3 == 0:
                    Z[0, j] = tile[at, j]  # this must wait for both
                else:
                    Z[0, j] = 7
            for j in T.Parallel(256):
                Z[2 + at, j] = 5
                tile[0, j] = Z[2 + at, j]  # outside the tensor, it is zero
            T.copy(tile[0, :], Z[1, :])

    x, y, z = whole(2, 256, dtype="float16"), whole(5, 512, dtype="float16"), whole(3, 256)
    wanted_y, wanted_z = y.clone(), z.clone()
    arch.run(main, x, y, z, part)
    wanted_y[0] = torch.cat([x[0] * 2, x[0] * 2 + wanted_y[1, :256]])
    wanted_y[2, :256] = x[0]
    wanted_y[2, part * 256 :][:256] = x[1]
    wanted_y[3] = torch.cat([1 + (x[0] > 0), x[1]])
    wanted_y[4 + part :, :256] = 3
    wanted_z[0], wanted_z[1] = torch.where(torch.arange(256) % 3 == 0, x[part], 7), 5 * (1 - part)
    wanted_z[2 + part :] = 5
    assert_equal(y, wanted_y)
    assert_equal(z, wanted_z)
    assert scalar_accesses(arch.source, "Y") == scalar_accesses(arch.source, "Z") == 0


def test_lanes_move_inside_loops_and_past_assumptions(arch):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(X: T.Tensor((rows, 256)), Y: T.Tensor((4, 256)), count: T.int32):
        with T.Kernel(1, threads=32):
            total, own, me = T.alloc_var("float32"), T.alloc_local(8, "float32"), T.get_thread_binding()
            for j in T.Parallel(256):
                first = X[0, j]
                total = first
                for k in range(count):
                    total = total * 2 + X[k, j] * first
                Y[0, j] = total
            for j in T.Parallel(256):
                Y[1, j] = X[1, j + 128 if j < 128 else j - 128]
            for c in T.vectorized(8):
                T.assume(rows > 2)
                own[c] = X[2, me * 8 + c]
                Y[2, me * 8 + c] = own[c]
                Y[3, me * 8 + c] = -own[c]

    x, y = whole(3, 256), poisoned(4, 256)
    arch.run(main, x, y, 3)
    assert_equal(y, torch.stack([x[0] * (8 + 4 * x[0] + 2 * x[1] + x[2]), x[1].roll(128), x[2], -x[2]]))
    assert scalar_accesses(arch.source, "X") == scalar_accesses(arch.source, "Y") == 0


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_atomic_adds_are_vectorized_where_the_target_can(arch, dtype):
    @T.prim_func
    def main(
        X: T.Tensor((2, 8, 64)),
        Rows: T.Tensor(8, "int32"),
        Sum: T.Tensor((8, 64), dtype),
        Cut: T.StridedTensor((7, 61), (64, 1), dtype),
    ):
        with T.Kernel(2, threads=32) as part:
            tile = T.alloc_fragment((8, 64), "float32")
            T.annotate_layout({tile: T.Fragment((8, 64), forward_fn=lambda i, j: (i * 4 + j // 16, j % 16))})
            T.copy(X[part, :, :], tile)
            for i, j in T.Parallel(8, 64):
                if Rows[i] >= 0:
                    T.atomic_add(Sum[Rows[i], j], tile[i, j] * 2)
            T.atomic_add(Cut[0, 0], tile)

    x, rows = whole(2, 8, 64), torch.tensor([3, -1, 3, 0, 7, 8, 1, 1], dtype=torch.int32)
    total, cut = whole(8, 64, dtype=dtype), whole(7, 64, dtype=dtype)[:, :61]
    is_inside = (rows >= 0) & (rows < 8)
    expected = total.float().index_add(0, rows[is_inside], x.sum(0)[is_inside] * 2), cut + x.sum(0)[:7, :61]
    arch.run(main, x, rows, total, cut)
    assert_equal(total, expected[0])
    assert_equal(cut, expected[1])
    has_vectors = not arch.is_amd and (arch.kernel.target.capability >= (9, 0) or dtype == "float16")
    assert ("atomic_add_vector" in arch.source) == has_vectors
    assert not has_vectors or scalar_accesses(arch.source, "Sum") == arch.source.count("atomic_add(&Sum") == 0


def test_rows_of_any_alignment_are_peeled_or_tested(arch):
    @T.prim_func
    def main(X: T.Tensor((5, 1031)), Starts: T.Tensor(5, "int32"), Y: T.Tensor((5, 1031)), Z: T.Tensor((5, 2, 4, 64))):
        with T.Kernel(5, threads=32) as row:
            tile, held = T.alloc_shared((4, 64), "float32"), T.alloc_fragment((4, 64), "float32")
            T.annotate_layout({held: T.Fragment((4, 64), forward_fn=lambda i, j: (i * 8 + j // 8, j % 8))})
            for part in range(2):
                for j in T.Parallel(518):
                    Y[row, part * 518 + j] += X[row, part * 518 + j] + j
            for i, j in T.Parallel(4, 64):
                tile[i, j] = X[0, Starts[row] + i * 64 + j]
            T.copy(tile, Z[row, 0, :, :])
            for i, j in T.Parallel(4, 64):
                held[i, j] = X[0, Starts[i + row % 2] + j]
            T.copy(held, Z[row, 1, :, :])

    x, y, z = whole(5, 1031), whole(5, 1031), poisoned(5, 2, 4, 64)
    starts, expected = torch.tensor([8, 3, -4, 1000, 1001], dtype=torch.int32), y + x + torch.arange(1031) % 518
    arch.run(main, x, starts, y, z)
    assert_equal(y, expected)
    padded = pad(x[0], (4, 300))
    for row in range(5):
        assert_equal(z[row, 0].flatten(), padded[starts[row] + 4 :][:256])
        assert_equal(z[row, 1], torch.stack([padded[start + 4 :][:64] for start in starts[row % 2 :][:4]]))
    assert re.search(r"copy<4>\(&Y\[.*head", arch.source) and arch.source.count("& 3) == 0)") >= 2


@pytest.mark.parametrize(("dtype", "width"), [("float16", 8), ("int8", 16)])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_fragments_unaligned_row_is_stored_by_vectors(arch, dtype, width, is_loaded):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((9, 4099), dtype), Starts: T.Tensor(9, "int32"), Y: T.Tensor(n, dtype)):
        with T.Kernel(3, threads=128) as block:
            held = T.alloc_fragment(4099, dtype)
            for turn in range(3):
                row = block * 3 + turn
                start = Starts[row] if is_loaded else row * 4101 - 5
                T.copy(X[row, :], held)
                for j in T.Parallel(4099):
                    Y[start + j] = held[j] + 1

    x, y, starts = whole(9, 4099, dtype=dtype), poisoned(36000, dtype=dtype), torch.arange(9).int() * 4101 - 5
    expected = pad(y, (5, 1000))
    for row, start in zip(x, starts, strict=True):
        expected[start + 5 :][:4099] = row + 1
    arch.run(main, x, starts, y)
    assert_equal(y.nan_to_num(111), expected[5:-1000].nan_to_num(111))
    assert re.search(rf"copy<{width}>\(&Y\[.*head", arch.source)


@pytest.mark.parametrize("length", [1304, 1301])
def test_a_loop_of_run_time_length_is_vectorized(arch, length):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((2, n)), Y: T.Tensor((2, n)), short_by: T.int32):
        with T.Kernel(2, threads=32) as row:
            for j in T.Parallel(n - short_by):
                Y[row, j] += X[row, j]

    x, y = whole(2, length), whole(2, length)
    expected = y + x * (torch.arange(length) < length - 3)
    arch.run(main, x, y, 3)
    assert_equal(y, expected)
    assert "tl::copy<4>(&Y[" in arch.source


@pytest.mark.parametrize("count", [39, 3, -5])
def test_a_threads_long_loop_is_vectorized_but_for_its_last_few_iterations(arch, count):
    @T.prim_func
    def main(X: T.Tensor((32, 40)), Y: T.Tensor((32, 40)), length: T.int32):
        with T.Kernel(1, threads=32):
            total, me = T.alloc_var("float32"), T.get_thread_binding()
            for k in range(length):
                total += X[me, k]
                Y[me, k] = total

    x, y = whole(32, 40), torch.full((32, 40), 7.0)
    arch.run(main, x, y, count)
    assert_equal(y, torch.where(torch.arange(40) < count, x.cumsum(1), 7))
    assert "tl::copy<4>(&Y[" in arch.source


def test_copies_of_single_rows_are_merged_unless_they_depend_on_each_other(arch):
    @T.prim_func
    def main(X: T.Tensor((9, 32)), Rows: T.Tensor((2, 16), "int32"), Y: T.Tensor((2, 16, 32)), Z: T.Tensor((9, 32))):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((16, 32), "float32")
            for k in T.Pipelined(2, num_stages=2):
                for i in range(16):
                    T.copy(X[Rows[k, i], :], tile[i, :])
                T.copy(tile, Y[k, :, :])
            for i in range(16):
                T.copy(Y[0, 15 - i, :], Z[Rows[1, i], :])  # the last of equal rows counts

    x, rows, y, z = whole(9, 32), whole(2, 16, dtype="int32", low=0, high=9), poisoned(2, 16, 32), whole(9, 32)
    expected = z.clone()
    arch.run(main, x, rows, y, z)
    for i, row in enumerate(rows[1]):
        expected[row] = x[rows[0, 15 - i]]
    assert_equal(y, x[rows.long()])
    assert_equal(z, expected)
    assert scalar_accesses(arch.source, "X") == 0 and arch.applied & {"prefetch", "warp specialization"}


def test_a_local_array_that_the_thread_picks_from_stays_in_registers(arch):
    @T.prim_func
    def main(X: T.Tensor((32, 4, 2), "float16"), Y: T.Tensor((32, 4, 2), "float16")):
        with T.Kernel(1, threads=32):
            own, me = T.alloc_local((4, 2), "float16"), T.get_thread_binding()
            T.copy(X[me, :, :], own)
            own[me % 4, 1] = 9
            for r, c in T.grid(4, 2):
                Y[me, r, c] = own[(r + me // 4) % 4, c]

    x, y = whole(32, 4, 2, dtype="float16"), poisoned(32, 4, 2, dtype="float16")
    arch.run(main, x, y)
    me = torch.arange(32)
    x[me, me % 4, 1] = 9
    assert_equal(y, x[me[:, None], (torch.arange(4) + me[:, None] // 4) % 4])
    assert "tl::pick<4>" in arch.source and (arch.is_amd or "STL" not in arch.machine_code())


def test_an_accumulator_that_a_loop_adds_to_a_tensor_goes_by_tma(hopper):
    @T.prim_func
    def main(A: T.Tensor((2, 64, 64), "float16"), Sum: T.Tensor((100, 64)), Last: T.Tensor((64, 64), "float16")):
        with T.Kernel(2, threads=128) as block:
            a, product = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for k in range(2):
                T.copy(A[(block + k) % 2, :, :], a)
                T.gemm(a, a, product, transpose_B=True, clear_accum=True)
                T.atomic_add(Sum[k * 48, 0], product)
            T.atomic_add(Last, product)

    a, total, last = whole(2, 64, 64, dtype="float16", low=-1, high=2), whole(100, 64), whole(64, 64, dtype="float16")
    both = (a.float() @ a.float().mT).sum(0)
    expected = total + pad(both, (0, 0, 0, 36)) + pad(both[:52], (0, 0, 48, 0)), last + both
    hopper.run(main, a, total, last)
    assert_equal(total, expected[0])
    assert_equal(last, expected[1])
    assert "tl::tma_add(Sum" in hopper.source and "tl::tma_add(Last" in hopper.source


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("pairs", [64, 61])
def test_interleaved_elements_are_vectorized_together(arch, dtype, pairs):
    @T.prim_func
    def main(X: T.Tensor((30, 2 * pairs), dtype), Z: T.Tensor((30, 64, 2), dtype), Y: T.Tensor((30, 64, 4), dtype)):
        with T.Kernel(2, threads=128) as tile:
            for i, j in T.Parallel(16, 64):
                row = tile * 16 + i
                x, y = X[row, 2 * j], X[row, 2 * j + 1]
                re, im = Z[row, j, 0], Z[row, j, 1]
                Z[row, j, 1], Z[row, j, 0] = re + y, im - x
                Y[row, j, 0], Y[row, j, 1], Y[row, j, 2], Y[row, j, 3] = x, y, re, im

    x, z, y = whole(30, 2 * pairs, dtype=dtype), whole(30, 64, 2, dtype=dtype), poisoned(30, 64, 4, dtype=dtype)
    even, odd = torch.nn.functional.pad(x, (0, 128 - 2 * pairs)).view(30, 64, 2).unbind(-1)
    re, im = z.clone().unbind(-1)
    arch.run(main, x, z, y)
    assert_equal(z, torch.stack([im - even, re + odd], -1))
    assert_equal(y, torch.stack([even, odd, re, im], -1))
    assert all(f"&{name}[" in arch.source for name in "XYZ")


def test_an_interleaved_load_stays_after_a_store_to_its_tensor(arch):
    @T.prim_func
    def main(X: T.Tensor(2048)):
        with T.Kernel(1, threads=128):
            for j in T.Parallel(1024):
                X[2 * j] = X[2 * j] + X[2 * j + 1]
                X[2 * j + 1] = X[2 * j] * 2

    x = whole(2048)
    sums = x.view(-1, 2).sum(1)
    arch.run(main, x)
    assert_equal(x, torch.stack([sums, sums * 2], 1).flatten())
