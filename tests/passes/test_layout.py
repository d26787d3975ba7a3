"""The passes that choose each gemm's instruction, and say which thread holds each element and runs each iteration."""

import numpy as np
import pytest
import torch

import pytile
import pytile.language as T
from pytile import PerformanceWarning, passes
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.effects import read, written
from pytile.ir.expressions import TRUE, Const, Select, indices
from pytile.ir.statements import Atomic, Copy, For, Gemm, Invoke, Parallel, Reduce, Store, TmemCopy
from pytile.layout import Swizzle
from tests.passes.harness import buffer, every, kinds, leaves_alone, only, refusal, run_pass


def matmul(rows=64, gemm=T.gemm, allocate_b=T.alloc_shared, depth=64):
    @T.prim_func
    def main(Y: T.Tensor((rows, 64))):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((rows, depth), "float16"), allocate_b((depth, 64), "float16")
            c = T.alloc_fragment((rows, 64), "float32")
            T.fill(a, 1)
            T.fill(b, 1)
            gemm(a, b, c, clear_accum=True)
            T.copy(c, Y)

    return main


@pytest.mark.parametrize(
    ("target", "rows", "family"),
    [("sm_90a", 64, "wgmma"), ("sm_90a", 32, "mma"), ("sm_80", 64, "mma"), ("gfx942", 64, "mfma")],
)
def test_plan_gemms_picks_the_best_instruction_that_fits(target, rows, family):
    before, after = run_pass(passes.plan_gemms, matmul(rows), target)
    plan = only(Gemm, after).plan
    assert only(Gemm, before).plan is None and plan.instruction.family == family
    assert plan.row_warps * plan.column_warps == (2 if target == "gfx942" else 4)


@pytest.mark.parametrize("depth", [16, 32, 64])
def test_plan_gemms_swizzles_an_operand_over_its_whole_rows(depth):
    after = run_pass(passes.plan_gemms, matmul(depth=depth), "sm_90a").after
    assert after.swizzles[buffer("a", after)] == Swizzle(depth * 2)


def test_plan_gemms_moves_b_from_registers_to_shared_memory():
    after = run_pass(passes.plan_gemms, matmul(allocate_b=T.alloc_fragment)).after
    gemm = only(Gemm, after)
    move = only(Copy, after.body[: after.body.index(gemm)], dst=gemm.b)
    assert move.src.buffer is buffer("b", after) and gemm.b.buffer.scope == "shared"


def test_plan_gemms_refuses_a_wgmma_of_the_authors_that_does_not_fit():
    assert "M = 32" in refusal(passes.plan_gemms, matmul(32, T.wgmma_gemm), "sm_90a")


def mainloop(start=0, rescales=False, iterations=4):
    @T.prim_func
    def main(Y: T.Tensor((128, 64)), n: T.int32):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((128, 64), "float32")
            T.fill(a, 1)
            T.fill(b, 1)
            T.fill(c, start)
            for _ in T.Pipelined(iterations or n, num_stages=2):
                T.gemm(a, b, c)
                if rescales:
                    for i, j in T.Parallel(128, 64):
                        c[i, j] *= 0.5
            T.copy(c, Y)

    return main


def test_clear_by_first_gemm_lets_iteration_zero_overwrite_the_accumulator():
    before, after = run_pass(passes.clear_by_first_gemm, mainloop(), "sm_90a")
    loop, c = only(For, after), buffer("c", after)
    assert only(Gemm, before).accumulate == TRUE
    assert [evaluate(only(Gemm, after).accumulate, {loop.var: k}) for k in range(4)] == [False, True, True, True]
    assert c not in written(*after.body[: after.body.index(loop)])


@pytest.mark.parametrize("change", [{"start": 1}, {"iterations": None}], ids=["not zero", "may be empty"])
def test_clear_by_first_gemm_keeps_a_fill_that_the_loop_may_not_replace(change):
    assert leaves_alone(passes.clear_by_first_gemm, mainloop(**change), "sm_90a")


def moves(block):
    return [(it.src.buffer.scope, it.dst.buffer.scope) for it in block if isinstance(it, TmemCopy)]


def test_move_to_tmem_keeps_an_accumulator_there_for_the_whole_loop():
    after = run_pass(passes.move_to_tmem, mainloop(start=1), "sm_100a").after
    loop, home = only(For, after), only(Gemm, after).c
    at = after.body.index(loop)
    assert home.buffer.scope == "tmem" and not every(TmemCopy, loop)
    assert only(TmemCopy, after.body[:at]).dst == home == only(TmemCopy, after.body[at:]).src


def test_move_to_tmem_moves_an_accumulator_around_each_gemm_if_the_loop_also_uses_it():
    after = run_pass(passes.move_to_tmem, mainloop(rescales=True), "sm_100a").after
    body = only(For, after).body
    assert kinds(body) == [TmemCopy, Gemm, TmemCopy, Parallel]
    assert moves(body) == [("fragment", "tmem"), ("tmem", "fragment")] and not moves(after.body)


def test_move_to_tmem_leaves_a_gemm_of_another_instruction():
    assert leaves_alone(passes.move_to_tmem, mainloop(), "sm_100a", tensor_memory=False)


def test_make_loops_turns_a_copy_into_a_loop_that_pads_with_zeros():
    @T.prim_func
    def main(X: T.Tensor(200), n: T.int32):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment(128, "float32")
            T.copy(X[8 : 8 + T.min(n, 128)], x)

    before, after = run_pass(passes.make_loops, main)
    loop, store, n = only(Parallel, after), only(Store, after), main.params[1]
    (i,), value = loop.vars, store.value
    assert every(Copy, before) and not every(Copy, after)
    assert loop.extents == indices(128) and (store.buffer.name, store.indices) == ("x", (i,))
    assert isinstance(value, Select) and value.otherwise.value == 0
    assert [evaluate(value.condition, {i: at, n: 50}) for at in (49, 50)] == [True, False]
    assert evaluate(value.then.indices[0], {i: 3}) == 11


def updating(index):
    @T.prim_func
    def main(Keys: T.Tensor(128, "int32"), Y: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                Y[index(i, Keys)] += 1

    return main


@pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")
def test_make_loops_makes_an_update_atomic_if_iterations_may_conflict():
    after = run_pass(passes.make_loops, updating(lambda i, Keys: Keys[i])).after
    atomic = only(Atomic, only(Parallel, after))
    assert (atomic.op, atomic.buffer.name, atomic.value) == ("add", "Y", Const(1)) and not every(Store, after)


def test_make_loops_leaves_independent_iterations():
    assert leaves_alone(passes.make_loops, updating(lambda i, _: 127 - i))


def test_infer_layouts_spreads_an_accumulators_layout_to_the_loops_and_fragments_that_use_it():
    @T.prim_func
    def main(Y: T.Tensor(64)):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            c, squares = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            total = T.alloc_fragment(64, "float32")
            T.gemm(a, a, c, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                squares[i, j] = c[i, j] * c[i, j]
            T.reduce_sum(squares, total, dim=1)

    before, after = run_pass(passes.infer_layouts, main, "sm_90a")
    c, squares, total = (after.layouts[buffer(name, after)] for name in ("c", "squares", "total"))
    assert not before.layouts and c == squares == only(Parallel, after).layout
    # WGMMA leaves pairs of columns of rows 17 and 25 in lane 5 of warp 1, which then holds those rows' sums.
    assert c.coordinates[37, :4].tolist() == [[17, 2], [17, 3], [25, 2], [25, 3]]
    assert total.coordinates[37].tolist() == [[17], [25]]


def loading(layout=None):
    @T.prim_func
    def main(X: T.Tensor(512)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment(512, "float32")
            if layout:
                T.annotate_layout({x: layout})
            T.copy(X, x)

    return main


def test_infer_layouts_gives_neighbouring_threads_neighbouring_16_bytes():
    after = run_pass(passes.infer_layouts, loading()).after
    assert (after.layouts[buffer("x", after)].elements == np.arange(512).reshape(128, 4)).all()


@pytest.mark.parametrize(("dtype", "run"), [("float64", 1), ("float32", 2)])
def test_infer_layouts_gives_a_thread_as_many_short_rows_as_one_store_holds(dtype, run):
    @T.prim_func
    def main(X: T.Tensor(1024, dtype), Y: T.Tensor((1024, 2), dtype)):
        with T.Kernel(1, threads=128):
            pair = T.alloc_local(2, dtype)
            for i in T.Parallel(1024):
                pair[0], pair[1] = X[i], -X[i]
                for part in T.vectorized(2):
                    Y[i, part] = pair[part]

    assert only(Parallel, run_pass(passes.infer_layouts, main).after).layout.elements[1, 0] == run


def test_infer_layouts_takes_a_copy_of_one_element_to_a_matrix():
    @T.prim_func
    def main(X: T.Tensor(4, "float32"), Y: T.Tensor((4, 1), "float32")):
        with T.Kernel(4, threads=128) as row:
            tile = T.alloc_shared(1, "float32")
            T.copy(X[row : row + 1], tile)
            T.copy(tile, Y[row, 0:1])

    x, y = torch.randn(4), torch.full((4, 1), torch.nan)
    pytile.compile(main, target="sm_80")(x, y)
    assert torch.equal(y[:, 0], x)


def test_infer_layouts_keeps_the_authors_layout():
    strided = T.Fragment((512,), forward_thread_fn=lambda i: i % 128, forward_index_fn=lambda i: i // 128)
    after = run_pass(passes.infer_layouts, loading(strided)).after
    assert (after.layouts[buffer("x", after)].elements == np.arange(512).reshape(4, 128).T).all()
    assert only(Parallel, after).layout == after.layouts[buffer("x", after)]


def symmetrizing(transposes):
    @T.prim_func
    def main(X: T.Tensor((32, 32)), Y: T.Tensor((32, 32))):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((32, 32), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(32, 32):
                Y[i, j] = x[i, j] + (x[j, i] if transposes else 1)

    return main


def test_repair_layouts_passes_elements_that_other_threads_hold_through_shared_memory():
    with pytest.warns(PerformanceWarning, match="4096 bytes"):
        after = run_pass(passes.repair_layouts, symmetrizing(transposes=True)).after
    (_, spill, use), x = every(Parallel, after), buffer("x", after)
    (tile,) = written(spill)
    assert tile.scope == "shared" and read(spill) == {x} and spill.layout == after.layouts[x]
    assert read(use) == {tile}


def test_repair_layouts_leaves_threads_that_use_their_own_elements():
    assert leaves_alone(passes.repair_layouts, symmetrizing(transposes=False))


def row_maxima(rows, columns):
    """Each thread holds four neighbours in a row."""

    @T.prim_func
    def main(X: T.Tensor((rows, columns))):
        with T.Kernel(1, threads=128):
            x, peak = T.alloc_fragment((rows, columns), "float32"), T.alloc_fragment(rows, "float32")
            T.copy(X, x)
            T.reduce_max(x, peak, dim=1)

    return main


def test_expand_reductions_only_shuffles_if_a_row_lies_within_a_warp():
    after = run_pass(passes.expand_reductions, row_maxima(16, 32)).after
    call = only(Invoke, after, name="Reduce")
    operator, registers, results, lane_bits = call.template
    assert (operator, registers, results, int(lane_bits, 0)) == ("tl::Max", 4, 1, 0b111)
    assert (read(call), written(call)) == ({buffer("x", after)}, {buffer("peak", after)})
    assert not every(Reduce, after) and all(it.scope != "shared" for it in written(*after.body))


def test_expand_reductions_combines_the_warps_results_in_shared_memory():
    after = run_pass(passes.expand_reductions, row_maxima(1, 512)).after
    _, in_warps, publish, combine = after.body
    (partial,), (tile,) = written(in_warps), written(publish)
    assert int(in_warps.template[-1], 0) == 0b11111 and read(publish) == {partial}
    assert (tile.scope, tile.static_shape) == ("shared", (1, 4))
    assert tile in read(combine) and written(combine) == {buffer("peak", after)}
    assert only(Store, only(For, combine, extent=Const(3))).value.op == "max"


def test_expand_reductions_leaves_a_kernel_with_none():
    assert leaves_alone(passes.expand_reductions, loading())


def accumulating(is_read):
    @T.prim_func
    def main(X: T.Tensor((4, 512)), Y: T.Tensor((4,))):
        with T.Kernel(1, threads=128):
            total = T.alloc_fragment((1,), "float32")
            T.clear(total)
            for k in T.serial(4):
                for i in T.Parallel(512):
                    total[0] += X[k, i]
                if is_read:
                    Y[k] = total[0]

    return main


def test_defer_reductions_crosses_threads_only_after_the_loop():
    before, after = run_pass(passes.defer_reductions, accumulating(is_read=False))
    assert every(Reduce, only(For, before)) and not every(Reduce, only(For, after))
    assert int(only(Invoke, only(For, after)).template[-1], 0) == 0
    assert only(Reduce, after).src in written(only(For, after))


def test_defer_reductions_leaves_a_total_that_the_loop_reads():
    assert leaves_alone(passes.defer_reductions, accumulating(is_read=True))


def filling_a_view(dtype):
    @T.prim_func
    def main(X: T.Tensor((16, 4, 64), dtype), Y: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(X, T.view(a, (16, 4, 64), dtype))
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, Y)

    return main


def test_resolve_reshapes_leaves_an_operand_one_shape():
    after = run_pass(passes.resolve_reshapes, filling_a_view("float16")).after
    assert only(Store, after).buffer is only(Gemm, after).a.buffer


def test_resolve_reshapes_leaves_a_view_of_another_dtype():
    assert leaves_alone(passes.resolve_reshapes, filling_a_view("int16"))


def copying_rows(width, row):
    @T.prim_func
    def main(X: T.Tensor((8, width)), Y: T.Tensor((8, width))):
        with T.Kernel(1, threads=128):
            for i in range(8):
                T.copy(X[i, :], Y[row(i), :])

    return main


def test_merge_row_loops_gives_the_threads_all_the_short_rows_at_once():
    after = run_pass(passes.merge_row_loops, copying_rows(32, lambda i: 7 - i)).after
    assert kinds(after) == [Parallel] and [it.value for it in after.body[0].extents] == [8, 32]


def test_merge_row_loops_only_marks_a_loop_over_long_rows():
    assert only(For, run_pass(passes.merge_row_loops, copying_rows(1024, lambda i: i)).after).independent


def test_merge_row_loops_leaves_rows_that_overwrite_each_other():
    assert leaves_alone(passes.merge_row_loops, copying_rows(32, lambda i: i // 2))


def handing_over(use):
    @T.prim_func
    def main(X: T.Tensor(512), Y: T.Tensor(512)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared(512, "float32")
            T.copy(X, tile)
            for j in T.Parallel(512):
                Y[j] = tile[511 - j if use == "reversed" else j] + 1
            if use == "twice":
                T.copy(tile, X)

    return main


def test_bypass_shared_tiles_gives_each_thread_its_own_elements():
    after = run_pass(passes.bypass_shared_tiles, handing_over("once")).after
    assert buffer("tile_held", after) in after.layouts and "shared" not in {it.scope for it in written(*after.body)}


@pytest.mark.parametrize("use", ["reversed", "twice"])
def test_bypass_shared_tiles_leaves_what_other_threads_or_later_statements_read(use):
    assert leaves_alone(passes.bypass_shared_tiles, handing_over(use))


@pytest.mark.parametrize(("stride", "count", "is_staged"), [(3, 3, True), (4, 3, False), (4, 4, False)])
def test_coalesce_stores_takes_only_a_whole_box_whose_runs_are_no_single_vector(stride, count, is_staged):
    @T.prim_func
    def main(X: T.Tensor(512), Y: T.Tensor(2048)):
        with T.Kernel(1, threads=512):
            for i in T.Parallel(512):
                for k in T.serial(count):
                    Y[i * stride + k] = X[i] + k

    assert leaves_alone(passes.coalesce_stores, main) != is_staged
    assert leaves_alone(passes.coalesce_stores, main, store_staging=False)
