"""Reductions and scans."""

import pytest
import torch

import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole

ALLOCATE = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}


@pytest.mark.parametrize(
    ("shape", "axis", "threads", "dtype", "scopes"),
    [
        ((2, 384), 1, 128, "float32", "fragment fragment"),
        ((37, 19), 1, 96, "float32", "fragment shared"),
        ((37, 19), 0, 50, "int32", "shared fragment"),
        ((4, 6, 40), 1, 256, "float16", "shared shared"),
        ((1000,), 0, 64, "int64", "fragment fragment"),
    ],
)
def test_reductions(arch, shape, axis, threads, dtype, scopes):
    source, result = (ALLOCATE[scope] for scope in scopes.split())
    kept = (*shape[:axis], 1, *shape[axis + 1 :])
    Result = T.Tensor(kept, dtype)

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Sum: Result, Max: Result, Min: Result, AbsMax: Result):
        with T.Kernel(1, threads=threads):
            x, y = source(shape, dtype), result(kept, dtype)
            T.copy(X, x)
            T.fill(y, 5)
            T.reduce_sum(x, y, dim=axis, clear=False)
            T.copy(y, Sum)
            for reduce, Out in ((T.reduce_max, Max), (T.reduce_min, Min), (T.reduce_absmax, AbsMax)):
                reduce(x, y, dim=axis)
                T.copy(y, Out)

    x, outputs = whole(*shape, dtype=dtype, low=-90, high=-1), [poisoned(*kept, dtype=dtype) for _ in range(4)]
    arch.run(main, x, *outputs)
    expected = x.double().sum(axis) + 5, x.amax(axis), x.amin(axis), x.abs().amax(axis)
    for output, wanted in zip(outputs, expected, strict=True):
        assert_equal(output.squeeze(axis), wanted)


@pytest.mark.parametrize(
    ("shape", "axis", "threads", "scope"),
    [
        ((3, 300), 1, 128, "shared"),
        ((8, 64), 1, 48, "shared"),
        ((11, 72), 1, 64, "shared"),
        ((70, 3), 0, 64, "fragment"),
        ((5, 64), 0, 128, "shared"),
        ((77,), 0, 16, "fragment"),
    ],
)
def test_scans(arch, shape, axis, threads, scope):
    Array = T.Tensor(shape, "float32")

    @T.prim_func
    def main(X: Array, Sums: Array, Peaks: Array):
        with T.Kernel(1, threads=threads):
            x, y = ALLOCATE[scope](shape, "float32"), ALLOCATE[scope](shape, "float32")
            T.copy(X, x)
            T.cumsum(x, y, dim=axis)
            T.cummax(x, dim=axis, reverse=True)
            T.copy(y, Sums)
            T.copy(x, Peaks)

    x, sums, peaks = whole(*shape, low=-900, high=-1), poisoned(*shape), poisoned(*shape)
    arch.run(main, x, sums, peaks)
    assert_equal(sums, x.cumsum(axis))
    assert_equal(peaks, torch.cummax(x.flip(axis), axis).values.flip(axis))
    assert "run_auto" in arch.source


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_local])
@pytest.mark.parametrize(("source", "result"), [("int8", "int32"), ("int8", "uint8"), ("float16", "uint8")])
def test_magnitudes_are_taken_in_the_outputs_dtype(hopper, allocate, source, result):
    @T.prim_func
    def main(X: T.Tensor((2, 4), source), Y: T.Tensor((2, 2), result)):
        with T.Kernel(1, threads=1 if allocate is T.alloc_local else 32):
            x, total, most = allocate((2, 4), source), allocate((2,), result), allocate((2,), result)
            T.copy(X, x)
            T.reduce_abssum(x, total)
            T.reduce_absmax(x, most)
            T.copy(total, Y[0, :])
            T.copy(most, Y[1, :])

    x, y = whole(2, 4, dtype=source, low=-9), poisoned(2, 2, dtype=result)
    x[0, 1], x[1, 2] = -128, -1
    hopper.run(main, x, y)
    assert_equal(y, torch.stack([x.double().abs().sum(1), x.double().abs().amax(1)]))
