"""The passes that settle what a kernel means, and refuse what has no meaning on the target."""

from dataclasses import replace

import pytest

import pytile.language as T
from pytile import passes
from pytile.analysis.uniformity import Uniformity
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.dtypes import UINT32, UINT64
from pytile.ir.effects import read, written
from pytile.ir.expressions import Call, Const, Load
from pytile.ir.statements import (
    AsyncCopy,
    Copy,
    Fill,
    For,
    If,
    Invoke,
    Let,
    MoveRegisters,
    Parallel,
    ProxyFence,
    Reduce,
    Scan,
    Split,
    Store,
    TmaCopy,
)
from pytile.ir.walk import transform
from tests.passes.harness import buffer, every, kinds, leaves_alone, only, parts, refusal, run_pass, runs, threads_at


def cleared_fragment(is_copied):
    @T.prim_func
    def main(Y: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment(4, "float32")
            T.clear(x)
            if is_copied:
                T.copy(x, Y[:4])
            else:
                Y[T.get_thread_binding()] = x[3]

    return main


def test_localise_fragments_gives_each_thread_an_array_that_no_tile_operation_uses():
    before, after = run_pass(passes.localise_fragments, cleared_fragment(is_copied=False))
    assert (buffer("x", before).scope, buffer("x", after).scope) == ("fragment", "local")
    clear = only(Store, after, buffer=buffer("x", after))
    assert not every(Fill, after)
    assert [evaluate(clear.indices[0], values) for values in runs(clear, after)] == [0, 1, 2, 3] * 128


def test_localise_fragments_leaves_one_that_the_threads_copy_together():
    assert leaves_alone(passes.localise_fragments, cleared_fragment(is_copied=True))


def adjusted_sum(threads):
    @T.prim_func
    def main(X: T.Tensor(128), Y: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            thread, x, total = T.get_thread_binding(), T.alloc_fragment(128, "float32"), T.alloc_fragment(1, "float32")
            T.copy(X, x)
            T.reduce_sum(x, total, dim=0)
            if thread < threads:
                total[0] += 1
            Y[thread] = total[0]

    return main


def test_share_single_thread_stores_broadcasts_through_shared_memory():
    after = run_pass(passes.share_single_thread_stores, adjusted_sum(threads=1)).after
    at = after.body.index(only(If, after))
    there, branch, back = after.body[at - 1 : at + 2]
    total, tile = buffer("total", after), only(Store, branch).buffer
    assert tile.scope == "shared" and read(branch) == {tile}
    assert (there.src.buffer, there.dst.buffer) == (total, tile) == (back.dst.buffer, back.src.buffer)


def test_share_single_thread_stores_leaves_each_of_many_threads_its_own_value():
    assert leaves_alone(passes.share_single_thread_stores, adjusted_sum(threads=2))


def shuffle(width):
    @T.prim_func
    def main(X: T.Tensor(64)):
        with T.Kernel(1, threads=64):
            thread = T.get_thread_binding()
            X[thread] = T.shfl_xor(X[thread], 1, width)

    return main


@pytest.mark.parametrize(("target", "dtype"), [("sm_80", UINT32), ("gfx942", UINT64)])
def test_settle_lanes_gives_a_full_mask_a_bit_for_each_lane(target, dtype):
    after = run_pass(passes.settle_lanes, shuffle(32), target).after
    assert only(Invoke, after, name="shfl_xor").args[-1] == Const(2**dtype.bits - 1, dtype)


def test_settle_lanes_narrows_a_warp_barrier_to_the_half_of_a_wave_that_reaches_it():
    @T.prim_func
    def main(X: T.Tensor(64)):
        with T.Kernel(1, threads=64):
            if T.get_thread_binding() < 32:
                T.sync_warp()

    after = run_pass(passes.settle_lanes, main, "gfx942").after
    ballot, branch = only(Invoke, after, name="ballot"), only(If, after)
    assert after.body.index(ballot) < after.body.index(branch) and ballot.args[0] == branch.condition
    assert only(Invoke, branch, name="sync_warp").args == (ballot.result,)
    assert leaves_alone(passes.settle_lanes, main, "sm_80")


def test_settle_lanes_refuses_a_shuffle_wider_than_the_warp():
    assert "width 64" in refusal(passes.settle_lanes, shuffle(64), "sm_80")


def copy_where(condition):
    """`condition` is a function of the thread index and a tensor."""

    @T.prim_func
    def main(X: T.Tensor(128), Y: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            if condition(T.get_thread_binding(), X):
                T.copy(X, Y)

    return main


def test_form_thread_groups_makes_a_range_of_threads_a_group():
    after = run_pass(passes.form_thread_groups, copy_where(lambda thread, _: (thread + 32) // 64 == 1)).after
    assert {split.boundary for split in every(Split, after)} == {32, 96} and not every(If, after)
    assert threads_at(only(Copy, after), after) == list(range(32, 96))


def test_form_thread_groups_leaves_a_branch_on_data():
    assert leaves_alone(passes.form_thread_groups, copy_where(lambda _, X: X[0] > 0))


def test_form_thread_groups_refuses_a_range_with_gaps():
    assert "gaps" in refusal(passes.form_thread_groups, copy_where(lambda thread, _: thread // 32 % 2 == 0))


def test_check_convergence_refuses_a_tile_operation_that_some_threads_may_miss():
    assert "all threads must reach" in refusal(passes.check_convergence, copy_where(lambda thread, X: X[thread] > 0))


def test_check_convergence_accepts_a_branch_that_all_threads_take_alike():
    assert leaves_alone(passes.check_convergence, copy_where(lambda _, X: X[0] > 0))


def increment(index, first=0):
    @T.prim_func
    def main(Y: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=128):
            thread = T.get_thread_binding()
            if thread >= first:
                Y[index(thread)] += 1

    return main


@pytest.mark.parametrize("first", [0, 64])
def test_run_uniform_stores_once_gives_an_update_of_one_element_to_the_first_thread(first):
    before, after = run_pass(passes.run_uniform_stores_once, increment(lambda _: 5, first))
    assert threads_at(only(Store, before), before) == list(range(first, 128))
    assert threads_at(only(Store, after), after) == [first]


def test_run_uniform_stores_once_leaves_each_thread_its_own_element():
    assert leaves_alone(passes.run_uniform_stores_once, increment(lambda thread: thread))


def store_and_load(flip):
    @T.prim_func
    def main(X: T.Tensor(128), Y: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            thread, tile = T.get_thread_binding(), T.alloc_shared(128, "float32")
            tile[thread] = X[thread]
            Y[thread] = tile[thread ^ 1 if flip else thread]

    return main


def test_forward_stores_keeps_in_a_register_what_a_thread_reads_back():
    before, after = run_pass(passes.forward_stores, store_and_load(flip=False))
    to_tile, to_tensor = every(Store, after)
    assert to_tile.buffer.scope == "shared" and to_tile.value is to_tensor.value
    assert only(Let, after, var=to_tile.value).value == every(Store, before)[0].value


def test_forward_stores_leaves_a_load_of_another_threads_element():
    assert leaves_alone(passes.forward_stores, store_and_load(flip=True))


def gather(changes_rows):
    @T.prim_func
    def main(X: T.Tensor((99, 128)), Rows: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=32):
            column, tile = T.get_thread_binding() * 4, T.alloc_shared((4, 128), "float32")
            for k in T.serial(4):
                row = Rows[k]
                T.ptx_cp_async(T.access_ptr(tile[k, column], "w"), T.access_ptr(X[row, column], "r"), 4)
                if changes_rows:
                    Rows[3] = 0

    return main


def test_read_indices_early_loads_all_of_a_gathers_indices_before_its_first_copy():
    after = run_pass(passes.read_indices_early, gather(changes_rows=False)).after
    (reading, copying), rows = every(For, after), buffer("Rows", after)
    held = only(Store, reading, indices=(reading.var,), value=Load(rows, (reading.var,))).buffer
    assert held.scope == "local" and reading.extent == copying.extent == Const(4)
    assert every(AsyncCopy, copying) and parts(Load, copying) == [Load(held, (copying.var,))]


def test_read_indices_early_leaves_indices_that_the_kernel_changes():
    assert leaves_alone(passes.read_indices_early, gather(changes_rows=True))


def tma_load(mask=None, blocks=1):
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float16")):
        with T.ClusterKernel(blocks, cluster_dims=blocks, threads=128):
            tile, full = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(128)
            T.tma_copy(X, tile, barrier=full, cluster_mask=mask)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)

    return main


def test_check_target_refuses_a_feature_that_the_target_lacks():
    assert "sm_80 has no TMA" in refusal(passes.check_target, tma_load(), "sm_80")
    assert leaves_alone(passes.check_target, tma_load(), "sm_90a")


def test_check_target_drops_a_fence_where_there_is_no_async_proxy():
    @T.prim_func
    def main(X: T.Tensor(1)):
        with T.Kernel(1):
            T.fence_proxy_async()

    before, after = run_pass(passes.check_target, main, "sm_80")
    assert every(ProxyFence, before) and not every(ProxyFence, after)
    assert leaves_alone(passes.check_target, main, "sm_90a")


def test_share_multicasts_lets_the_first_block_of_the_mask_load_for_the_others():
    after = run_pass(passes.share_multicasts, tma_load(mask=0b0110, blocks=4), "sm_90a").after

    def role(rank):
        body = tuple(transform(it, lambda part: Const(rank) if isinstance(part, Call) else part) for it in after.body)
        block = replace(after, body=body)
        (step,) = (
            it for it in (*every(TmaCopy, block), *every(Invoke, block, name="barrier_expect")) if runs(it, block)
        )
        if isinstance(step, TmaCopy):
            return "loads for itself" if step.multicast is None else "multicasts"
        return f"expects {evaluate(step.args[1], {})} bytes in {len(runs(step, block))} thread"

    expected = ["loads for itself", "multicasts", "expects 8192 bytes in 1 thread", "loads for itself"]
    assert list(map(role, range(4))) == expected


def test_share_multicasts_leaves_a_plain_load():
    assert leaves_alone(passes.share_multicasts, tma_load(blocks=2), "sm_90a")


def register_budgets(producer, consumers):
    """The block starts with 168 registers in each thread."""

    @T.prim_func
    def main(X: T.Tensor(1)):
        with T.Kernel(1, threads=384):
            with T.ws(0):
                T.dec_max_nreg(producer)
            with T.ws(1, 2):
                T.inc_max_nreg(consumers)

    return main


def test_check_registers_keeps_budgets_only_where_they_gain_something():
    after = run_pass(passes.check_registers, register_budgets(24, 240), "sm_90a").after
    assert {(move.count, move.grows) for move in every(MoveRegisters, after)} == {(24, False), (240, True)}
    for target, consumers in (("sm_80", 240), ("sm_90a", 168)):
        assert not every(MoveRegisters, run_pass(passes.check_registers, register_budgets(24, consumers), target).after)


def test_check_registers_refuses_to_take_more_than_the_others_give_up():
    assert "32 + 240 + 240" in refusal(passes.check_registers, register_budgets(32, 240), "sm_90a")


def row_sums(allocate):
    @T.prim_func
    def main(X: T.Tensor(1)):
        with T.Kernel(1, threads=128):
            x, total = allocate((16, 32), "float32"), allocate(16, "float32")
            T.fill(x, 1)
            T.reduce_sum(x, total, dim=1)

    return main


def test_place_operands_reduces_shared_tiles_in_fragments():
    after = run_pass(passes.place_operands, row_sums(T.alloc_shared)).after
    assert kinds(after) == [Fill, Copy, Reduce, Parallel]
    _, load, reduce, store = after.body
    assert reduce.src.scope == reduce.dst.scope == "fragment"
    assert (load.src.buffer, load.dst.buffer) == (buffer("x", after), reduce.src)
    assert (read(store), written(store)) == ({reduce.dst}, {buffer("total", after)})


def test_place_operands_scans_a_fragment_in_shared_memory():
    @T.prim_func
    def main(X: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment(128, "float32")
            T.copy(X, x)
            T.cumsum(x)

    after = run_pass(passes.place_operands, main).after
    assert kinds(after) == [Copy, Copy, Scan, Copy]
    _, there, scan, back = after.body
    assert there.dst == scan.src == scan.dst == back.src and scan.src.buffer.scope == "shared"
    assert there.src.buffer is back.dst.buffer is buffer("x", after)


def test_place_operands_leaves_a_reduction_of_fragments():
    assert leaves_alone(passes.place_operands, row_sums(T.alloc_fragment))


def test_bound_variables_follows_chains_and_loops():
    @T.prim_func
    def main(X: T.Tensor(4, "int32"), Y: T.Tensor(4, "int32")):
        with T.Kernel(5, threads=32) as block:
            tile, start, walk, data = (T.alloc_local(1, "int32") for _ in range(4))
            tile[0] = block
            start[0] = tile[0] * 48
            walk[0] = 64
            for k in range(4):
                walk[0] += 24
                data[0] = X[k] if k else 16
                Y[k] = start[0] + walk[0] + data[0]

    tile, start, walk = (known for _, known in run_pass(passes.bound_variables, main).after.contents)
    assert (tile, start, walk) == (((0, 4), 1), ((0, 192), 16), ((-(2**31), 2**31 - 1), 8))


def exchanging(is_mirrored):
    @T.prim_func
    def main(X: T.Tensor((64,)), count: T.int32):
        with T.Kernel(1, threads=64):
            tx, line = T.get_thread_binding(), T.alloc_shared((64,), "float32")
            if tx < count:
                line[tx] = X[tx]
                X[tx] = line[count - 1 - tx if is_mirrored else tx]

    return main


def test_split_branches_parts_a_store_from_another_threads_load():
    first, second = every(If, run_pass(passes.split_branches, exchanging(is_mirrored=True)).after)
    assert only(Store, first).buffer.scope == "shared" and only(Store, second).buffer.scope == "global"


def test_split_branches_leaves_threads_that_keep_to_their_own_elements():
    assert leaves_alone(passes.split_branches, exchanging(is_mirrored=False))


def picking_a_row(pick):
    @T.prim_func
    def main(X: T.Tensor((32, 64)), Y: T.Tensor((64,))):
        with T.Kernel(1, threads=32):
            T.copy(X[pick(T.get_thread_binding()), :], Y)

    return main


def test_require_agreement_gives_an_operation_the_first_threads_value():
    after = run_pass(passes.require_agreement, picking_a_row(T.warp_reduce_max)).after
    assert only(Invoke, after, name="trap") and not Uniformity(after).varies(only(Copy, after))


def test_require_agreement_leaves_what_plainly_differs_to_be_refused():
    assert leaves_alone(passes.require_agreement, picking_a_row(lambda tx: tx))


def test_name_variables_leaves_those_that_a_loop_assigns():
    @T.prim_func
    def main(X: T.Tensor(2, "int32"), Y: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=32):
            count, total = T.alloc_var("int32"), T.alloc_var("int32")
            count = X[1]
            count -= X[0]
            for step in T.serial(count):
                total += step
            Y[0] = total + count

    after = run_pass(passes.name_variables, main).after
    assert {it.buffer.name for it in every(Store, after) + parts(Load, after)} == {"X", "Y", "total"}
