"""What keeps the loads of a memory-bound kernel in flight, and its arithmetic short, changes no result."""

import pytest
import torch

import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


def test_tiles_that_are_only_handed_over_stay_in_registers_and_later_iterations_are_prefetched(arch):
    Rows = T.Tensor((1, 4300), "float32")

    @T.prim_func
    def main(X: Rows, Bias: T.Tensor((1, 256), "float32"), Y: T.Tensor((1, 256), "float32")):
        with T.Kernel(1, threads=64) as row:
            passing, kept = T.alloc_shared((1, 256), "float32"), T.alloc_shared((256,), "float32")
            x, total = T.alloc_fragment((1, 256), "float32"), T.alloc_fragment((1,), "float32")
            peak = T.alloc_fragment((1,), "float32")
            T.clear(total)
            for step in T.serial(17):
                T.copy(X[row, step * 256], passing)
                T.copy(passing, x)
                T.reduce_max(x, peak, dim=1)
                total[0] += peak[0]
            T.copy(Bias[row, 0], kept)
            for j in T.Parallel(256):
                Y[row, j] = kept[j] + kept[255 - j] * total[0]

    x, bias, y = whole(1, 4300), whole(1, 256), poisoned(1, 256)
    arch.run(main, x, bias, y)
    peaks = torch.nn.functional.pad(x, (0, 52)).view(1, 17, 256).amax(2)
    assert_equal(y, bias + bias.flip(1) * peaks.sum(1, keepdim=True))
    source = arch.source
    assert "> passing{" not in source and "> kept{" in source
    assert ("tl::prefetch_l2(&X[" in source) == (not arch.is_amd)


def test_a_shared_tile_bounds_a_copy_of_run_time_length_and_is_scanned_by_vectors(arch):
    @T.prim_func
    def main(X: T.Tensor((40, 32), "float32"), Ends: T.Tensor((4,), "int32"), Y: T.Tensor((3, 16, 32), "float32"),
             Line: T.Tensor((3, 135), "float32")):  # fmt: skip
        with T.Kernel(3, threads=64) as block:
            tile, line = T.alloc_shared((16, 32), "float32"), T.alloc_shared((135,), "float32")
            start, end = Ends[block], Ends[block + 1]
            T.clear(tile)
            T.copy(X[start:end, :], tile[0 : end - start, :])
            T.copy(tile, Y[block, :, :])
            T.copy(Line[block, :], line)
            T.cumsum(line)
            T.copy(line, Line[block, :])

    x, ends, y, line = whole(40, 32), [1, 17, 17, 24], poisoned(3, 16, 32), whole(3, 135)
    sums, expected = line.cumsum(1), torch.zeros(3, 16, 32)
    expected[0], expected[2, :7] = x[1:17], x[17:24]
    arch.run(main, x, torch.tensor(ends, dtype=torch.int32), y, line)
    assert_equal(y, expected)
    assert_equal(line, sums)
    assert "the 16 elements that tile has" in arch.source
    assert "/*vector=*/4" in arch.source


def test_bytes_are_copied_by_words_and_widened_in_pairs(arch):
    Bytes = T.Tensor((32, 8), "float8_e4m3fn")

    @T.prim_func
    def main(X: Bytes, Copy: Bytes, Y: T.Tensor((32, 8), "float32")):
        with T.Kernel(1, threads=32):
            t, held = T.get_thread_binding(), T.alloc_local(12, "float8_e4m3fn")
            for j in T.vectorized(8):
                held[j + 4] = X[t, j]
                Copy[t, j] = held[j + 4]
            for j in T.unroll(8):
                Y[t, j] = held[11 - j]

    x = torch.arange(256).to(torch.uint8).view(32, 8).view(torch.float8_e4m3fn)
    copy, y = torch.zeros_like(x), torch.ones(32, 8)
    arch.run(main, x, copy, y)
    assert torch.equal(copy.view(torch.uint8), x.view(torch.uint8))
    torch.testing.assert_close(y, x.float().flip(1), rtol=0, atol=0, equal_nan=True)
    assert arch.is_amd or ("tl::widen_one_of_pair" in arch.source and "tl::copy<4>(&held[" in arch.source)


def test_fields_of_words_are_converted_by_their_bits_and_bytes_are_picked_by_words(arch):
    @T.prim_func
    def main(W: T.Tensor((32,), "int32"), F: T.Tensor((2, 32, 32), "float32"), B: T.Tensor((32, 16), "int8"),
             P: T.Tensor((32, 4), "int8")):  # fmt: skip
        with T.Kernel(1, threads=32):
            t, held = T.get_thread_binding(), T.alloc_local((4, 4), "int8")
            for n in T.unroll(32):
                F[0, t, n] = T.cast(((W[t] >> n) & 255) - 128, "float32")
                F[1, t, n] = T.cast((W[t] >> n) & 5, "float32")
            for i, j in T.grid(4, 4):
                held[i, j] = B[t, i * 4 + j]
            for j in T.unroll(4):
                P[t, j] = held[t % 4, 3 - j]

    w, b = torch.randint(-(2**31), 2**31, (32,), dtype=torch.int32), torch.randint(-128, 128, (32, 16)).to(torch.int8)
    f, p = poisoned(2, 32, 32), torch.zeros(32, 4, dtype=torch.int8)
    arch.run(main, w, f, b, p)
    shifted = w[:, None] >> torch.arange(32)
    assert_equal(f, torch.stack([(shifted & 255) - 128, shifted & 5]).float())
    assert torch.equal(p, b.view(32, 4, 4)[torch.arange(32), torch.arange(32) % 4].flip(1))
    assert "tl::field_to_float<" in arch.source and "tl::part_of_word<" in arch.source


def test_a_warps_extremes_skip_nan_and_order_negative_numbers_and_zeros(arch):
    @T.prim_func
    def main(X: T.Tensor((4, 32), "float32"), Y: T.Tensor((3, 4), "float32")):
        with T.Kernel(4, threads=32) as row:
            x, y = T.alloc_fragment(32, "float32"), T.alloc_fragment(1, "float32")
            T.copy(X[row, :], x)
            T.reduce_max(x, y, dim=0)
            Y[0, row] = y[0]
            T.reduce_min(x, y, dim=0)
            Y[1, row] = y[0]
            T.reduce_absmax(x, y, dim=0)
            Y[2, row] = y[0]

    x, y = torch.randn(4, 32), poisoned(3, 4)
    x[1], x[2], x[2, 7] = -x[1].abs(), -0.0, 0.0
    x[3, 3], x[3, 9] = x[3, 0], x[3, 1]
    expected = torch.stack([x.amax(1), x.amin(1), x.abs().amax(1)])
    x[3, 3], x[3, 9] = float("nan"), -float("nan")
    arch.run(main, x, y)
    assert_equal(y, expected)
    assert y[:2, 2].signbit().tolist() == [False, True]


def test_runs_that_are_no_single_vector_are_stored_through_shared_memory(arch):
    @T.prim_func
    def main(X: T.Tensor((3, 500), "float32"), Y: T.Tensor((3, 1490), "float32")):
        with T.Kernel(2, 2, threads=128) as (part, rows):
            for i, j in T.Parallel(2, 256):
                x = X[rows * 2 + i, part * 256 + j]
                for k in T.serial(3):
                    Y[rows * 2 + i, part * 768 + j * 3 + k] = x * (k + 1)

    x, y = whole(3, 500), poisoned(3, 1490)
    arch.run(main, x, y)
    assert_equal(y, (x[..., None] * torch.arange(1, 4)).view(3, -1)[:, :1490])
    assert "Y_shared(" in arch.source


def test_hashes_take_their_remainders_and_values_are_compared_with_no_branch(arch):
    Longs = T.Tensor((256,), "int64")

    @T.prim_func
    def main(A: Longs, B: T.Tensor((256,), "int32"), Y: Longs, X: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(256):
                Y[i] = A[i] % B[i]
                x = X[i]
                X[i] = 1 if (x > -2 and x < 0) or x == 3 else 0

    a = torch.randint(-(2**63), 2**63 - 1, (256,))
    b = (torch.randint(-(2**31), 2**31, (256,)) >> torch.arange(256) % 32).int()
    b[b == 0] = 1
    a[:16] = torch.tensor([-(2**63), 2**63 - 1, 0, -1]).repeat(4)
    b[:16] = torch.tensor([-(2**31), 2**31 - 1, -1, 2]).repeat_interleave(4)
    x, y = whole(256), torch.zeros_like(a)
    expected = (x == -1) | (x == 3)
    arch.run(main, a, b, y, x)
    assert y.tolist() == [m % n for m, n in zip(a.tolist(), b.tolist(), strict=True)]
    assert_equal(x, expected)
    assert "tl::floormod_by_int" in arch.source and "&&" not in arch.source


def test_a_dead_load_that_starts_early_as_a_vector_needs_no_tensor(arch):
    Row = T.Tensor((1024,), "float32")

    @T.prim_func
    def main(X: Row, Carry: Row, Y: Row):
        with T.Kernel(1, threads=128) as chunk:
            tile = T.alloc_shared((1024,), "float32")
            T.copy(X, tile)
            for i in T.Parallel(1024):
                Y[i] = tile[1023 - i] + T.if_then_else(chunk > 0, Carry[i], 0)

    x, y = whole(1024), poisoned(1024)
    arch.run(main, x, None, y)
    assert_equal(y, x.flip(0))


def test_a_dead_load_is_not_prefetched_and_needs_no_tensor(arch):
    Rows = T.Tensor((32, 128), "float32")

    @T.prim_func
    def main(X: Rows, Carry: Rows, Y: Rows):
        with T.Kernel(1, threads=128) as chunk:
            t, tile = T.get_thread_binding(), T.alloc_shared((128,), "float32")
            for k in T.serial(32):
                tile[t] = X[k, t] + T.if_then_else(chunk > 0, Carry[k, t], 0)
                Y[k, t] = tile[127 - t]

    x, y = whole(32, 128), poisoned(32, 128)
    arch.run(main, x, None, y)
    assert_equal(y, x.flip(1))
    assert ("tl::prefetch_l2(&X[" in arch.source) == (not arch.is_amd)


@pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")
def test_an_unaligned_tensor_is_copied_an_element_at_a_time(arch):
    @T.prim_func
    def main(X: T.Tensor((32, 32)), Y: T.Tensor((32, 32))):
        with T.Kernel(1):
            tile = T.alloc_shared((32, 32), "float32")
            T.copy(X, tile)
            for i, j in T.Parallel(32, 32):
                Y[i, j] = tile[j, i]

    x, y = whole(1025)[1:].view(32, 32), poisoned(32, 32)
    arch.run(main, x, y)
    assert_equal(y, x.T)
