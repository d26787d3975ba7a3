"""A function's later kernels start while the earlier ones end."""

import re

import pytest
import torch

import pytile
import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


def column_sums(rows):
    """The second kernel reads what the first wrote, and the third overwrites what the second read."""

    @T.prim_func
    def main(X: T.Tensor((rows, 128)), W: T.Tensor(128), Doubled: T.Tensor((rows, 128)), Y: T.Tensor(128)):
        with T.Kernel(rows, threads=128) as row:
            for j in T.Parallel(128):
                Doubled[row, j] = 2 * X[row, j]
        with T.Kernel(1, threads=128):
            total = T.alloc_fragment(128, "float32")
            T.clear(total)
            for i in T.serial(rows):
                for j in T.Parallel(128):
                    total[j] += Doubled[i, j] * W[j]
            T.copy(total, Y)
        with T.Kernel(rows, threads=128) as row:
            for j in T.Parallel(128):
                Doubled[row, j] = X[row, j]

    return main


def test_later_kernels_wait_for_the_tensors_that_they_take_over(hopper):
    x, w, doubled, y = whole(96, 128), whole(128), poisoned(96, 128), poisoned(128)
    hopper.run(column_sums(96), x, w, doubled, y)
    assert_equal(y, 2 * x.sum(0) * w)
    assert torch.equal(doubled, x)
    assert [it.is_dependent for it in hopper.kernel.program.launches] == [False, True, True]
    kernels = hopper.source.split("TL_KERNEL(")[1:]
    assert [re.findall(r"__restrict__ (\w+)", it) for it in kernels] == [["X", "Doubled"], ["W", "Y"], ["X"]]
    assert "#pragma unroll 16" in kernels[1]  # one block must hide its own loads' latency


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        (T.dynamic("rows"), {"target": "sm_90a"}, [False, False, True]),  # the first grid may be empty
        (96, {"target": "sm_80"}, [False] * 3),
        (96, {"target": "sm_90a", "pass_configs": {"pytile.disable_dependent_launch": True}}, [False] * 3),
    ],
)
def test_other_launches_are_plain(rows, settings, expected):
    assert [it.is_dependent for it in pytile.JITKernel(column_sums(rows), **settings).program.launches] == expected
