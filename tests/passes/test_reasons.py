"""A declined schedule names its one cause, and a schedule with no real obstacle is not declined."""

import inspect
import re

import pytest

import pytile.language as T
from pytile.ir.remarks import Optimization
from tests.passes.test_schedule import remarks_on

pytestmark = pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")


def kernel(*traits, blocks=4, offset=None):
    """A gemm of 16 iterations. `offset` gives the row at which each iteration stores the accumulator."""
    Rows = T.Tensor((2048, 64), "float16")

    @T.prim_func
    def main(A: Rows, B: Rows, Table: T.Tensor(64, "int32"), C: T.Tensor((blocks, 2048, 64), "float16")):
        with T.Kernel(blocks, threads=128) as block:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc, rows, tx = T.alloc_fragment((64, 64), "float32"), T.alloc_shared(64, "int32"), T.get_thread_binding()
            T.copy(Table, rows)
            T.clear(acc)
            if "loads last" in traits:
                T.copy(A[0, 0], a)
            if Table[block] > 0 if "branch" in traits else True:  # around the mainloop
                for k in T.Pipelined(16, num_stages=3):  # the mainloop
                    if "gather" in traits:
                        for i, j in T.Parallel(64, 64):
                            a[i, j] = A[rows[i], j]
                    elif "loads last" not in traits:
                        T.copy(A[k * 64, 0], a)
                    T.copy(B[k * 64, 0], b)
                    T.gemm(a, b, acc)
                    if "loads last" in traits:
                        T.copy(A[k * 64 + 64, 0], a)  # the late load
                    if offset is not None:
                        loaded = Table[k]
                        T.copy(acc, C[block, offset(k, T.max(loaded, 0)), 0])
            if offset is None:
                T.copy(acc, C[block, 0, 0])
            if "signals" in traits:
                if tx >= 64:
                    for _ in T.serial(Table[0] if "by data" in traits else 1 + ("twice" in traits)):  # the arrivals
                        T.named_barrier_arrive(1, 128)
                else:
                    T.sync_threads(1, 128)

    return main


def with_line_numbers(reason):
    """Puts the number of a commented line of `kernel` in the place of <its comment>."""
    lines, first = inspect.getsourcelines(kernel)
    numbers = {line.partition("# ")[2].strip(): first + at for at, line in enumerate(lines)}
    return re.sub("<(.*?)>", lambda found: f"line {numbers[found[1]]}", reason)


@pytest.mark.parametrize(
    ("optimization", "function", "reason"),
    [
        ("LATE_STORES", kernel("branch"), "the mainloop is inside the branch at <around the mainloop>"),
        ("LATE_WAITS", kernel("loads last"), "the copy at <the late load> overwrites the operand a"),
        ("PREFETCH", kernel("loads last"), "a is still needed after the iteration that loads it"),
        ("MORE_STAGES", kernel(blocks=T.dynamic("blocks")), "the grid's size is known only at run time"),
        ("WARP_SPECIALIZATION", kernel("gather"), "it depends on rows, which is in the consumers' shared memory"),
        ("LATE_WAITS", kernel("gather"), "across the wait for cp.async at <the mainloop>"),
        ("TMA_EPILOGUE", kernel(offset=lambda k, _: k * 32), "<the mainloop> store to the same elements of C"),
        ("TMA_EPILOGUE", kernel(offset=lambda k, loaded: k * 64 + loaded), "might store to the same elements of C"),
        ("PERSISTENT", kernel("signals", "by data"), "the loop at <the arrivals> decides at run time"),
        ("PERSISTENT", kernel("signals", "twice"), "a tile leaves 64 arrivals"),
    ],
)
def test_a_refusal_names_its_cause(optimization, function, reason):
    (remark,) = (it for it in remarks_on(function, Optimization[optimization]) if not it.is_applied)
    assert with_line_numbers(reason) in remark.reason


def test_arrivals_are_counted_by_the_threads_that_a_branch_lets_through():
    (remark,) = remarks_on(kernel("signals"), Optimization.PERSISTENT)
    assert remark.is_applied
