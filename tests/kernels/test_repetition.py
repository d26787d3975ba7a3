"""How often a statement runs depends neither on a layout, nor on whether an operand has a name."""

import pytest
import torch

import pytile
import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


def test_a_variable_counts_each_iteration_once(arch):
    """Several threads hold each sum of a row, so each of them has to run its iteration."""

    @T.prim_func
    def main(X: T.Tensor((16, 64)), Rows: T.Tensor(16), Total: T.Tensor(1)):
        with T.Kernel(1, threads=128):
            x, rows = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment(16, "float32")
            part = T.alloc_var("float32", 0)
            T.copy(X, x)
            T.reduce_sum(x, rows, dim=1)
            for i in T.Parallel(16):
                rows[i] *= 2
                part += rows[i]
            T.copy(rows, Rows)
            T.atomic_add(Total[0], part)

    x, rows, total = whole(16, 64), poisoned(16), torch.zeros(1)
    arch.run(main, x, rows, total)
    assert_equal(torch.cat([rows, total]), 2 * torch.cat([x.sum(1), x.sum()[None]]))


def test_names_and_variables_change_nothing(arch):
    @T.prim_func
    def main(X: T.Tensor((1, 128)), Added: T.Tensor(4), Stored: T.Tensor(3)):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_fragment((1, 128), "float32"), T.alloc_fragment(1, "float32")
            T.copy(X, x)
            T.reduce_sum(x, total, dim=1)
            named, held = total[0], T.alloc_var("float32", total[0])
            T.atomic_add(Added[0], total[0])
            T.atomic_add(Added[1], named)
            T.atomic_add(Added[2], held)
            T.atomic_add(Added[3], 1)
            Stored[0] += total[0]
            Stored[1] += named
            old = Stored[2]
            Stored[2] = old + named

    x, added, stored = whole(1, 128, low=1), torch.zeros(4), torch.ones(3)
    arch.run(main, x, added, stored)
    assert_equal(added, torch.tensor([x.sum()] * 3 + [128]))
    assert_equal(stored, (x.sum() + 1).expand(3))


def test_a_variable_depends_on_a_branch_only_after_it(arch):
    @T.prim_func
    def main(X: T.Tensor((1, 128)), Added: T.Tensor(6)):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_fragment((1, 128), "float32"), T.alloc_fragment(1, "float32")
            by_total, by_thread = T.alloc_var("float32", 0), T.alloc_var("float32", 0)
            T.copy(X, x)
            T.reduce_sum(x, total, dim=1)
            if total[0] > 0:
                by_total = 1
                T.atomic_add(Added[0], 1)
                T.atomic_add(Added[1], by_total)
            T.atomic_add(Added[2], by_total)  # as of `1 if total[0] > 0 else 0`
            if T.get_thread_binding() < 64:
                by_thread = total[0]
                T.atomic_add(Added[3], total[0])
                T.atomic_add(Added[4], by_thread)
            T.atomic_add(Added[5], by_thread)

    x, added = whole(1, 128, low=1), torch.zeros(6)
    arch.run(main, x, added)
    assert_equal(added, torch.tensor([128, 128, 1, x.sum(), x.sum(), 64 * x.sum()]))


def test_a_variable_holds_what_any_path_leaves_in_it_and_nothing_else(arch):
    @T.prim_func
    def main(X: T.Tensor((1, 128)), Added: T.Tensor(4), n: T.int32):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_fragment((1, 128), "float32"), T.alloc_fragment(1, "float32")
            held, thread = T.alloc_var("float32", 0), T.get_thread_binding()
            T.copy(X, x)
            T.reduce_sum(x, total, dim=1)
            for k in range(n):
                held = thread
                if k == 1:
                    break
                held = total[0]
            T.atomic_add(Added[0], held)
            held = total[0]
            for k in range(n):
                if k == 1:
                    T.atomic_add(Added[1], held)
                held = thread
                if k == 0:
                    continue
                held = total[0]
            held = thread
            if n > 0:  # noqa: SIM108
                held = total[0]
            else:
                held = total[0] + 1
            T.atomic_add(Added[2], held)
            for k in range(n):
                if k == 1:
                    held = thread
                    break
                T.atomic_add(Added[3], held)

    x, added = whole(1, 128, low=1), torch.zeros(4)
    arch.run(main, x, added, 3)
    assert_equal(added, torch.tensor([sum(range(128))] * 2 + [x.sum()] * 2))


def test_a_run_time_loop_is_not_cut_to_a_fragment_that_it_wraps_round(arch):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor(n), Bias: T.Tensor(64), Y: T.Tensor(n)):
        with T.Kernel(1, threads=128):
            bias = T.alloc_fragment(64, "float32")
            T.copy(Bias, bias)
            for i in T.Parallel(n):
                row = i // 64
                Y[i] = X[i] + bias[i - row * 64]

    x, bias, y = whole(640), whole(64), poisoned(640)
    arch.run(main, x, bias, y)
    assert_equal(y, x + bias.repeat(10))


def test_a_run_time_loop_that_overruns_its_fragment_stops_the_kernel():
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor(n), Y: T.Tensor(n)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment(128, "float32")
            for i in T.Parallel(n):
                x[i] = X[i] * 2
            for i in T.Parallel(n):
                Y[i] = x[i]

    kernel, x = pytile.compile(main, [1], target="sm_80"), whole(500)
    assert_equal(kernel(x[:100]), x[:100] * 2)
    with pytest.raises(pytile.SimulationError, match="longer than the 128 elements"):
        kernel(x)


def test_earlier_uses_of_a_variable_and_thread_ranges_change_nothing(hopper):
    @T.prim_func
    def main(X: T.Tensor((1, 256)), Added: T.Tensor(3)):
        with T.Kernel(1, threads=256):
            x, total = T.alloc_fragment((1, 256), "float32"), T.alloc_fragment(1, "float32")
            held, tile = T.alloc_var("float32"), T.alloc_shared(1, "float32")
            for i in T.Parallel(256):
                held = X[0, i]
                x[0, i] = held
            T.reduce_sum(x, total, dim=1)
            held = total[0]
            T.atomic_add(Added[0], held)
            with T.ws(1):
                T.atomic_add(Added[1], total[0])
            tile[0] = total[0]
            from_memory = tile[0]
            T.atomic_add(Added[2], from_memory)

    x, added = whole(1, 256, low=1), torch.zeros(3)
    hopper.run(main, x, added)
    assert_equal(added, x.sum() * torch.tensor([1, 1, 256]))


def test_a_variable_that_one_thread_range_sets_differs_between_threads(hopper):
    @T.prim_func
    def main(X: T.Tensor((1, 256)), Added: T.Tensor(1), Y: T.Tensor(128)):
        with T.Kernel(1, threads=256):
            x, total = T.alloc_fragment((1, 256), "float32"), T.alloc_fragment(1, "float32")
            held = T.alloc_var("float32", 0)
            T.copy(X, x)
            T.reduce_sum(x, total, dim=1)
            with T.ws(1):
                held = total[0]
                T.fill(Y, 0)
            T.atomic_add(Added[0], held)

    x, added = whole(1, 256, low=1), torch.zeros(1)
    hopper.run(main, x, added, poisoned(128))
    assert_equal(added, 128 * x.sum()[None])
