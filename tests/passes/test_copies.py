"""The passes that reshape a GEMM's loads and its epilogue, and what each must leave alone."""

import pytest

import pytile.language as T
from pytile import passes
from tests.passes.harness import leaves_alone

pytestmark = pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")


def gemm(between="nothing", filler=0, divisor="row", place="row", columns=64):
    f16 = "float16"

    @T.prim_func
    def main(A: T.Tensor((60, 64), f16), To: T.Tensor((64,), "int32"), C: T.Tensor((64, columns), f16)):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), f16), T.alloc_shared((64, 64), f16)
            acc, total = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(A[1, 0], b)
            for i, j in T.Parallel(64, 64):
                a[i, j] = T.if_then_else(i < 60, A[i, j], T.cast(filler, f16))
            if between == "use":
                a[0, 0] = b[0, 0]
            if between == "barrier":
                T.sync_threads()
            T.copy(A[0, 0], b)
            T.gemm(a, b, acc, clear_accum=True)
            T.reduce_sum(acc, total, dim=1)
            for i, j in T.Parallel(64, 64):
                acc[i, j] = T.if_then_else(total[i] > 0, 3 / (total[i] if divisor == "row" else acc[i, j]), 0)
            for i, j in T.Parallel(64, 64):
                C[To[i] if place == "row" else T.cast(total[i], "int32"), j] = acc[i, j]

    return main


@pytest.mark.parametrize("between", ["nothing", "use", "barrier"])
def test_drop_dead_loads_keeps_what_might_be_read(between):
    assert leaves_alone(passes.drop_dead_loads, gemm(between), "sm_90a") == (between != "nothing")


@pytest.mark.parametrize(("filler", "checks", "is_kept"), [(0, True, False), (1, True, True), (0, False, True)])
def test_unmask_copies_needs_a_bounds_check_that_does_the_same(filler, checks, is_kept):
    assert leaves_alone(passes.unmask_copies, gemm(filler=filler), "sm_90a", bounds_checks=checks) == is_kept


@pytest.mark.parametrize(("changes", "is_kept"), [({}, False), ({"place": "sum"}, True), ({"columns": 68}, True)])
def test_widen_stores_needs_aligned_places_that_any_lane_can_work_out(changes, is_kept):
    assert leaves_alone(passes.widen_stores, gemm(**changes), "sm_90a") == is_kept


@pytest.mark.parametrize(("divisor", "is_fast"), [("row", True), ("row", False), ("element", True)])
def test_share_reciprocals_needs_fast_math_and_a_common_divisor(divisor, is_fast):
    is_kept = leaves_alone(passes.share_reciprocals, gemm(divisor=divisor), "sm_90a", fast_math=is_fast)
    assert is_kept != (divisor == "row" and is_fast)
