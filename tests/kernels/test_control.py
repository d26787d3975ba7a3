"""Early exits, schedulers, assumptions and unrolling."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import pytile
import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


def test_threads_return_from_branches_and_loops(arch):
    @T.prim_func
    def main(X: T.Tensor((48, 3, 4), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            seen = T.alloc_shared((48,), "int32")
            if thread >= 48:
                T.thread_return()
            seen[thread] = 0
            Y[thread] = 0
            if thread % 2 == 0:
                if X[thread, 0, 0] == 0:
                    T.thread_return()
                    Y[thread] = -1
                Y[thread] = 100
            for i in range(3):
                for j in range(4):
                    if X[thread, i, j] == 1:
                        break
                    if X[thread, i, j] == 2:
                        T.thread_return()
                    seen[thread] += 1
                Y[thread] += 10
            if thread % 3 == 0:
                Y[thread] += 1000
            else:
                T.thread_return()
            Y[thread] += seen[thread]

    def one_thread(thread, x):
        if thread % 2 == 0 and x[0][0] == 0:
            return 0
        y, seen = (0 if thread % 2 else 100), 0
        for row in x:
            for value in itertools.takewhile(lambda value: value != 1, row):
                if value == 2:
                    return y
                seen += 1
            y += 10
        return y if thread % 3 else y + 1000 + seen

    x, y = whole(48, 3, 4, dtype="int32", low=0, high=9), poisoned(64, dtype="int32")
    arch.run(main, x, y)
    assert y.tolist() == [one_thread(thread, rows) for thread, rows in enumerate(x.tolist())] + [111] * 16


def test_whole_blocks_return_around_tile_operations(arch):
    @T.prim_func
    def main(X: T.Tensor((4, 3, 64)), Stop: T.Tensor((4,), "int32"), Y: T.Tensor((4, 64))):
        with T.Kernel(4, threads=64) as block:
            tile, total = T.alloc_shared((64,), "float32"), T.alloc_fragment((64,), "float32")
            if Stop[block] < 0:
                T.thread_return()
            T.clear(total)
            for k in T.Pipelined(3, num_stages=2):
                if Stop[block] == k:
                    T.thread_return()
                T.copy(X[block, k, :], tile)
                for i in T.Parallel(64):
                    total[i] += tile[63 - i]
            T.copy(total, Y[block, :])

    x, y = whole(4, 3, 64), torch.zeros(4, 64)
    arch.run(main, x, torch.tensor([-1, 5, 1, 3], dtype=torch.int32), y)
    assert_equal(y, x.sum(1).flip(1) * torch.tensor([0, 1, 0, 1])[:, None])


@pytest.mark.parametrize(("group_size", "column_major", "cluster"), [(1, True, 1), (2, True, 1), (3, False, 2)])
def test_the_scheduler_visits_each_tile_once_in_order(arch, group_size, column_major, cluster):
    @T.prim_func
    def main(Visits: T.Tensor((7, 5), "int32"), columns: T.int32):
        with T.Kernel(4, threads=1) as block:
            tiles = T.PersistentTileScheduler(7, columns, 4 // cluster, group_size, column_major, cluster)
            tiles.init(block // cluster)
            while tiles.valid():
                number = tiles.current_iter * (4 // cluster) + block // cluster
                T.atomic_add(Visits[tiles.m_idx * cluster + block % cluster, tiles.n_idx], number + 1)
                tiles.next_tile()

    def rank(tile):
        along, across = tile if column_major else reversed(tile)
        return across // group_size, along, across

    order = sorted(itertools.product(range(pytile.cdiv(7, cluster)), range(5)), key=rank)
    visits = torch.zeros(7, 5, dtype=torch.int32)
    arch.run(main, visits, 5)
    assert visits.tolist() == [[order.index((m // cluster, n)) + 1 for n in range(5)] for m in range(7)]


def test_a_scheduler_has_a_worker_for_each_sm(monkeypatch):
    def workers(blocks):
        found = []

        @T.prim_func
        def main():
            with T.Kernel(blocks):
                found.append(T.PersistentTileScheduler(9, 9).num_workers)

        return found[0]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert workers(4) == 4
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(multi_processor_count=10))
    assert workers(10) == 10
    with pytest.warns(UserWarning, match="steps by 10 blocks, but the grid has 4"):
        assert workers(4) == 10


def test_a_scheduler_with_no_state_only_decodes(hopper):
    @T.prim_func
    def main(Y: T.Tensor((2, 4), "int32")):
        tiles = T.PersistentTileScheduler(2, 4, swizzle_size=2, stateful=False)
        with T.Kernel(8, threads=1) as block:
            Y[tiles.coord(block)] = block

    hopper.run(main, y := poisoned(2, 4, dtype="int32"))
    assert y.tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_an_assumption_outside_the_kernel_is_checked_at_launch(arch):
    n = T.dynamic("n")

    @T.prim_func
    def main(Where: T.Tensor((n,), "int32"), Y: T.Tensor((8,), "int32")):
        T.assume(n >= 8)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                place = Where[i]
                T.assume(0 <= place < 8)
                Y[place] = i

    where, y = torch.randperm(8).int(), poisoned(8, dtype="int32")
    arch.run(main, where, y)
    assert_equal(y, where.argsort())
    with pytest.raises(pytile.ArgumentError, match=r"T\.assume\(n >= 8\)"):
        arch.run(main, where[:7].clone(), y)


@pytest.mark.parametrize(
    ("options", "pragma"), [({}, "unroll\n"), ({"explicit": True}, "unroll\n"), ({"unroll_factor": 2}, "unroll 2\n")]
)
def test_unrolling_keeps_the_order(arch, options, pragma):
    @T.prim_func
    def main(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            for digit in T.unroll(9, 0, -2, **options):
                Y[0] = Y[0] * 10 + digit

    arch.run(main, y := torch.zeros(1, dtype=torch.int32))
    assert y.item() == 97531 and f"#pragma {pragma}" in arch.source


def test_vectorized_loops(arch):
    @T.prim_func
    def main(X: T.Tensor((250,)), Y: T.Tensor((250,))):
        with T.Kernel(1, threads=64):
            for i in T.vectorized(4):
                place = T.get_thread_binding() * 4 + i
                Y[place] = X[place] + i

    arch.run(main, x := whole(250), y := poisoned(250))
    assert_equal(y, x + torch.arange(250) % 4)


def test_some_warps_sync_at_a_barrier_of_their_own(arch):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=128):
            thread, sums = T.get_thread_binding(), T.alloc_shared((64,), "int32")
            T.copy(X, sums)
            if thread < 64:
                for step in range(6):
                    before = sums[thread - (1 << step)] if thread >= 1 << step else 0
                    T.sync_threads(1, 64)
                    sums[thread] += before
                    T.sync_threads(1, 64)
            T.copy(sums, X)

    x = whole(64, dtype="int32")
    expected = x.cumsum(0)
    arch.run(main, x)
    assert_equal(x, expected)


def test_a_vector_takes_the_length_of_the_loop_that_first_fills_it(arch):
    def main(X: T.Tensor((64,)), Y: T.Tensor((64,))):
        with T.Kernel(1):
            short = T.alloc_fragment((8,), "float32")
            for i in T.Parallel(64):
                short[i] = X[i]
            for i in T.Parallel(64):
                Y[i] = short[i] + 1

    with pytest.warns(UserWarning, match="`short` is allocated with 8 elements, but is given 64"):
        function = T.prim_func(main)
    arch.run(function, x := whole(64), y := poisoned(64))
    assert_equal(y, x + 1)


IN_IPYTHON = '''
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell("import torch, pytile, pytile.language as T").raise_error()
for step in ("1", "2", "X"):
    outcome = shell.run_cell(f"""
%time pass
@pytile.jit
def add(X):
    N = T.const("N")
    X: T.Tensor((N,), T.int32)
    Y = T.empty(N, dtype=T.int32)
    with T.Kernel(1):
        for i in T.Parallel(N):
            Y[i] = X[i] + {step}
    return Y
await __import__("asyncio").sleep(0)
print("gave", add(torch.arange(2).int()).tolist())
""")
print("refused", outcome.error_in_exec.location.text.strip())
'''


def test_a_kernel_in_ipython(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    lines = subprocess.check_output([sys.executable, "-c", IN_IPYTHON], text=True).splitlines()
    assert {"gave [1, 2]", "gave [2, 3]", "refused Y[i] = X[i] + X"} <= set(lines)


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_a_compaction_may_keep_what_lies_past_its_full_array(arch, dtype):
    @T.prim_func
    def main(X: T.Tensor((32, 4), "int32"), Places: T.Tensor((32, 2), "int32")):
        with T.Kernel(1, threads=32):
            row, places, found = T.get_thread_binding(), T.alloc_local(2, dtype), T.alloc_var("int32")
            for i in T.unroll(4):
                places[found] = T.if_then_else(X[row, i] != 0, i, places[found])
                found += X[row, i] != 0
            T.copy(places, Places[row, :])

    x, places = (torch.rand(32, 4).argsort() < 2).int(), torch.full((32, 2), -1, dtype=torch.int32)
    arch.run(main, x, places)
    assert places.tolist() == x.nonzero()[:, 1].view(32, 2).tolist()


def test_a_loop_reuses_names_that_it_has_read_for_temporaries(arch):
    @T.prim_func
    def main(gain: T.Tensor((3, 64)), Y: T.Tensor((3, 4, 64))):
        with T.Kernel(1, threads=64):
            held = T.alloc_fragment((64,), "float32")
            shift, scale, k = gain[0, 0], gain[0, 1], 5
            for s in T.serial(3):
                T.copy(gain[s, :], held)
                doubled = scale * k
                if s < 2:
                    T.fill(Y[s, 0, :], shift)
                else:
                    shift = doubled + 1
                    T.fill(Y[s, 0, :], shift)
                for i in T.Parallel(64):
                    gain, scale = held[i] * 2, held[i] + 1
                    Y[s, 1, i] = gain * scale
                for k in range(2):
                    T.fill(Y[s, 2 + k, :], k)

    x, y = whole(3, 64), poisoned(3, 4, 64)
    arch.run(main, x, y)
    shifts = torch.stack([x[0, 0], x[0, 0], x[0, 1] * 5 + 1])[:, None].expand(3, 64)
    assert_equal(y, torch.stack([shifts, x * 2 * (x + 1), x * 0, x * 0 + 1], dim=1))
