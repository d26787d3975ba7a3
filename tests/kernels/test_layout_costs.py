"""Kernels for which the usual layout is slow."""

import re

import pytest
import torch

import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


def count(instruction, arch):
    return len(re.findall(rf"\b{instruction}\b", arch.machine_code()))


def row_sums(rows, columns, threads, pitch):
    @T.prim_func
    def main(X: T.Tensor((3 * rows, pitch), "float16"), Y: T.Tensor((3 * rows,))):
        with T.Kernel(3, threads=threads) as block:
            x, total = T.alloc_fragment((rows, columns), "float32"), T.alloc_fragment((rows,), "float32")
            T.copy(X[block * rows, 0], x)
            T.reduce_sum(x, total, dim=1)
            T.copy(total, Y[block * rows])

    return main


@pytest.mark.parametrize(
    ("rows", "columns", "threads", "pitch", "sign"),
    [
        pytest.param(
            16, 512, 128, 512, "Reduce<tl::Sum, /*inputs=*/64, /*outputs=*/1", id="a short row stays in a warp"
        ),
        pytest.param(1, 3200, 32, 3200, "float x[100]", id="the vectors divide the row"),
        pytest.param(1, 1024, 128, 1027, "tx + r * 128", id="neighbouring lanes take an unaligned row's neighbours"),
    ],
)
def test_rows(hopper, rows, columns, threads, pitch, sign):
    x, y = whole(3 * rows, pitch, dtype="float16"), poisoned(3 * rows)
    hopper.run(row_sums(rows, columns, threads, pitch), x, y)
    assert_equal(y, x[:, :columns].float().sum(1))
    assert sign in hopper.source


def test_partial_sums_stay_in_the_thread_that_holds_their_terms(hopper):
    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), Y: T.Tensor((128, 2))):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            mine = T.alloc_fragment((128, 2), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            T.clear(mine)
            for i, j in T.Parallel(64, 64):
                mine[i // 16 * 32 + i % 8 * 4 + j // 2 % 4, j % 2] += acc[i, j]
            T.copy(mine, Y)

    a, y = whole(64, 32, dtype="float16"), poisoned(128, 2)
    hopper.run(main, a, y)
    assert_equal(y, (a.float() @ a.float().T).view(4, 2, 8, 8, 4, 2).sum((1, 3)).view(128, 2))
    assert not hopper.warnings and not count("SHFL", hopper) and not count("ATOMS", hopper)


def test_totals_cross_the_threads_once(arch):
    @T.prim_func
    def main(X: T.Tensor((5, 3, 200)), Sums: T.Tensor((3,)), Peaks: T.Tensor((3,))):
        with T.Kernel(1, threads=128):
            sums, peaks = T.alloc_reducer((3,), "float32"), T.alloc_fragment((3,), "float32")
            x = T.alloc_fragment((3, 200), "float32")
            T.fill(sums, 1)
            T.clear(peaks)
            for step in T.serial(5):
                for row in T.serial(3):
                    if row != step:
                        for i in T.Parallel(200):
                            sums[row] += X[step, row, i]
                T.copy(X[step, :, :], x)
                T.reduce_absmax(x, peaks, dim=1, clear=False)
            T.finalize_reducer(sums, Sums)
            T.copy(peaks, Peaks)

    x, sums, peaks = whole(5, 3, 200) * torch.arange(200), poisoned(3), poisoned(3)
    arch.run(main, x, sums, peaks)
    assert_equal(sums, 1 + (x.sum(2) * (1 - torch.eye(5, 3))).sum(0))
    assert_equal(peaks, x.abs().amax((0, 2)))
    loop = arch.source[arch.source.index("for (int step") :].split("\n  }\n")[0]
    assert "sync_block" not in loop and set(re.findall(r"0b[01]+", loop)) == {"0b0"}


@pytest.mark.parametrize("depth", [16, 64])
def test_a_fragment_that_other_threads_read_is_replicated_or_staged_once(hopper, depth):
    @T.prim_func
    def main(A: T.Tensor((4, depth)), B: T.Tensor((depth, depth)), Y: T.Tensor((4, depth))):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_fragment((4, depth), "float32"), T.alloc_fragment((4, depth), "float32")
            T.copy(A, a)
            T.clear(total)
            for k in T.unroll(depth):
                for i, j in T.Parallel(4, depth):
                    total[i, j] += a[i, k] * B[k, j]
            T.copy(total, Y)

    a, b, y = whole(4, depth), whole(depth, depth), poisoned(4, depth)
    hopper.run(main, a, b, y)
    assert_equal(y, a @ b)
    assert count("BAR", hopper) == len(hopper.warnings) == (depth == 64)


def test_operands_that_are_reached_through_reshapes_are_swizzled(arch):
    @T.prim_func
    def main(A: T.Tensor((3, 16, 4, 64), "float16"), B: T.Tensor((3, 4096), "float16"), Y: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((4096,), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[k, :, :, :], T.reshape(a, (16, 4, 64)))
                T.copy(B[k, :], b)
                T.gemm(a, T.reshape(b, (64, 64)), acc)
            T.copy(acc, Y)

    a, b, y = whole(3, 16, 4, 64, dtype="float16"), whole(3, 4096, dtype="float16"), poisoned(64, 64)
    arch.run(main, a, b, y)
    assert_equal(y, (a.view(3, 64, 64).float() @ b.view(3, 64, 64).float()).sum(0))
    assert not arch.warnings


@pytest.mark.parametrize(("rows", "columns"), [(32, 32), (48, 72)])
def test_a_total_over_two_axes(hopper, rows, columns):
    @T.prim_func
    def main(X: T.Tensor((3, 2, rows, columns)), Y: T.Tensor((2,))):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_fragment((rows, columns), "float32"), T.alloc_fragment((2,), "float32")
            T.annotate_layout(
                {
                    x: T.Fragment(
                        x.shape, forward_fn=lambda i, j: (i % 16 * 8 + j % 8, i // 16 * (columns // 8) + j // 8)
                    )
                }
            )
            T.clear(total)
            for step, part in T.grid(3, 2):
                T.copy(X[step, part, :, :], x)
                for i, j in T.Parallel(rows, columns):
                    total[part] += x[i, j]
            T.copy(total, Y)

    x, y = whole(3, 2, rows, columns), poisoned(2)
    hopper.run(main, x, y)
    assert_equal(y, x.sum((0, 2, 3)))
    assert "total_partial" in hopper.source


def test_only_the_last_vectors_of_a_ragged_row_are_guarded(hopper):
    x, y = whole(3, 4072, dtype="float16"), poisoned(3)
    hopper.run(row_sums(1, 4072, 128, 4072), x, y)
    assert_equal(y, x.float().sum(1))
    assert count("ISETP", hopper) < 16


@pytest.mark.parametrize(
    ("reduce", "dtype", "steps", "start"),
    [(T.reduce_max, "float32", 0, torch.nan), (T.reduce_absmax, "float32", 0, -9), (T.reduce_sum, "float16", 80, 3)],
)
def test_deferring_changes_no_untouched_total_and_adds_no_overflow(hopper, reduce, dtype, steps, start):
    @T.prim_func
    def main(X: T.Tensor((8, 64), dtype), Y: T.Tensor((8,), dtype), count: T.int32):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_fragment((8, 64), dtype), T.alloc_fragment((8,), dtype)
            T.copy(X, x)
            T.copy(Y, total)
            for _ in T.serial(count):
                reduce(x, total, dim=1, clear=False)
            T.copy(total, Y)

    x = torch.tensor([1024, -1024]).repeat_interleave(32).repeat(8, 1).to(getattr(torch, dtype))
    y = torch.full((8,), start, dtype=x.dtype)
    hopper.run(main, x, y, steps)
    torch.testing.assert_close(y, torch.full_like(y, start), rtol=0, atol=0, equal_nan=True)


def test_small_tiles_stay_in_their_warps(arch):
    @T.prim_func
    def main(X: T.Tensor((4, 8, 16)), Y: T.Tensor((4, 8, 16)), Z: T.Tensor((4, 4))):
        with T.Kernel(1, threads=128):
            rows, last = T.alloc_shared((4, 8, 16), "float32"), T.alloc_fragment((4, 16), "float32")
            corner, total = T.alloc_fragment((4, 4), "float32"), T.alloc_fragment((4,), "float32")
            T.copy(X, rows)
            for step in T.serial(1, 8):
                for g, c in T.Parallel(4, 16):
                    last[g, c] = rows[g, step - 1, 15 - c]
                for g, c in T.Parallel(4, 16):
                    rows[g, step, c] += last[g, c]
                for g, c in T.Parallel(4, 16):
                    Y[g, step, c] = last[g, c]
            T.copy(rows[:, 7, 0:4], corner)
            T.reduce_sum(corner, total, dim=0)
            for i, j in T.Parallel(4, 4):
                Z[i, j] = corner[i, j] - total[j]

    x, y, z = whole(4, 8, 16), poisoned(4, 8, 16), poisoned(4, 4)
    arch.run(main, x, y, z)
    for step in range(1, 8):
        assert_equal(y[:, step], x[:, step - 1].flip(1))
        x[:, step] += y[:, step]
    assert_equal(z, x[:, 7, :4] - x[:, 7, :4].sum(0))
    assert arch.source.count("tl::sync_block()") == 2 and "tl::sync_warp()" in arch.source


def test_loads_start_before_the_barriers(arch):
    @T.prim_func
    def main(X: T.Tensor((70, 16), "float16"), W: T.Tensor(96, "float16"), Y: T.Tensor((3, 32, 16))):
        with T.Kernel(1, threads=64):
            weights = T.alloc_shared(32, "float16")
            for step in T.serial(3):
                T.copy(W[step * 32], weights)
                first = step * 32
                for i, j in T.Parallel(32, 16):
                    row = first + i
                    Y[step, i, j] = T.if_then_else(row < 69, X[row, j], 1) * weights[31 - i]

    x, w, y = whole(70, 16, dtype="float16"), whole(96, dtype="float16"), poisoned(3, 32, 16)
    arch.run(main, x, w, y)
    padded = torch.nn.functional.pad(x[:69].float(), (0, 0, 0, 27), value=1)
    assert_equal(y, padded.view(3, 32, 16) * w.view(3, 32, 1).flip(1))
    assert "X_early" in arch.source
