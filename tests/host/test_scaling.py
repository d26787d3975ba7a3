"""A kernel ten times as long takes about ten times the work. Calls are counted, since a busy machine blurs times."""

import cProfile

import pytest

import pytile.language as T
from pytile.jit.programs import run_passes
from pytile.targets import TARGETS


def scalars(length):
    @T.prim_func
    def main(X: T.Tensor((4096,), "float32")):
        with T.Kernel(1, threads=128):
            for step in T.static_range(5 * length):
                X[T.get_thread_binding() + step] += step

    return main


def tiles(length):
    @T.prim_func
    def main(A: T.Tensor((640, 64), "float16"), C: T.Tensor((640, 64), "float32")):
        with T.Kernel(1, threads=128):
            for step in T.static_range(length):
                a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
                T.copy(A[step * 64, 0], a)
                T.gemm(a, a, acc, clear_accum=True)
                T.copy(acc, C[step * 64, 0])

    return main


@pytest.mark.parametrize("kernel", [scalars, tiles])
def test_lowering_is_linear_in_a_kernels_length(kernel):
    def calls(length):
        with cProfile.Profile(builtins=False) as profile:
            run_passes(kernel(length), TARGETS["sm_90a"], {}, {})
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # it imports the passes
    assert calls(10) < 12 * calls(1)
