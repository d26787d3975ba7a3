"""The passes that leave what one thread does."""

import itertools

import pytest

import pytile.language as T
from pytile import passes
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.dtypes import INT32, INT64
from pytile.ir.effects import read, written
from pytile.ir.expressions import Binary, Call, Const, Load, Select
from pytile.ir.statements import Comment, Declare, For, Gemm, If, Invoke, Let, Parallel, Split, Store, Wait
from pytile.ir.walk import variables
from tests.passes.harness import buffer, every, kinds, leaves_alone, only, parts, refusal, run_pass, runs, threads_at


def masking(body, columns=32, dtype="float32"):
    """`body` is a macro for one element, which lies in the column `key` of the whole matrix."""

    @T.prim_func
    def main(X: T.Tensor((32, 256), dtype), edge: T.int32):
        with T.Kernel(8, threads=128) as tile:
            x = T.alloc_fragment((32, columns), "float32")
            T.copy(X[0, tile * columns], x)
            for i, j in T.Parallel(32, columns):
                body(x, i, j, tile * columns + j, edge)

    return main


@T.macro
def window(x, i, j, key, edge):
    x[i, j] = T.exp(x[i, j]) if edge + i - 99 < key <= edge + i else 0


def test_skip_idle_masks_runs_an_unmasked_loop_in_just_the_tiles_that_the_mask_lets_through():
    function = masking(window)
    before, after = run_pass(passes.skip_idle_masks, function)
    branch = only(If, after)
    assert branch.otherwise == before.body[-1:] and not parts(Select, branch.then)
    assert only(Store, branch.then).value == only(Store, branch.otherwise).value.then
    for edge in range(0, 256):
        for tile in range(8):
            is_whole = all(edge + i - 99 < tile * 32 + j <= edge + i for i in (0, 31) for j in (0, 31))
            assert evaluate(branch.condition, {after.blocks[0]: tile, function.params[1]: edge}) == is_whole


@T.macro
def by_data(x, i, j, key, edge):
    x[i, j] = x[i, j] if key < edge and x[i, j] > 0 else 0


@T.macro
def by_remainder(x, i, j, key, edge):
    x[i, j] = x[i, j] if key % 48 < edge else 0


@T.macro
def cuts_every_tile(x, i, j, key, edge):
    x[i, j] = x[i, j] if j <= i else 0


@T.macro
def may_divide_by_zero(x, i, j, key, edge):
    if x[i, j] > 0:
        x[i, j] = x[i, j] if key < 999 // edge else 0


@T.macro
def by_a_variable_that_data_changes(x, i, j, key, edge):
    limit = T.alloc_var("int32")
    limit = edge
    if x[i, j] > 0:
        limit = 0
    x[i, j] = x[i, j] if key < limit else 0


@T.macro
def amid_much_work(x, i, j, key, edge):
    for _ in T.serial(50):
        x[i, j] = x[i, j] * x[i, j] + 1
    x[i, j] = x[i, j] if key < edge else 0


@pytest.mark.parametrize(
    "body",
    [by_data, by_remainder, cuts_every_tile, may_divide_by_zero, by_a_variable_that_data_changes, amid_much_work],
    ids=lambda body: body.__name__,
)
def test_skip_idle_masks_leaves_a_mask_that_it_cannot_test_or_that_costs_little(body):
    assert leaves_alone(passes.skip_idle_masks, masking(body))


def test_skip_idle_masks_leaves_a_few_elements_for_each_thread():
    assert leaves_alone(passes.skip_idle_masks, masking(window, columns=8))


@T.macro
def three_bounds(x, i, j, key, edge):
    x[i, j] = x[i, j] if key <= edge + i and key < 200 and i < edge else 0


def test_merge_mask_bounds_leaves_one_comparison_of_the_column():
    function = masking(three_bounds, dtype="float16")
    after = run_pass(passes.merge_mask_bounds, function).after
    loop = only(Parallel, only(If, after).otherwise)
    (i, j), test = loop.vars, only(Store, loop).value.condition
    assert test.op == "<" and j not in variables(test.right)
    for edge, tile, row, column in itertools.product((-1, 9, 190), (0, 6), (0, 8, 9), range(32)):
        key = tile * 32 + column
        values = {function.params[1]: edge, after.blocks[0]: tile, i: row, j: column}
        assert evaluate(test, values) == (key <= edge + row and key < 200 and row < edge)


def test_merge_mask_bounds_leaves_one_bound_on_each_side():
    assert leaves_alone(passes.merge_mask_bounds, masking(window, dtype="float16"))


@T.macro
def outside_window(x, i, j, key, edge):
    x[i, j] = 0 if key > edge + i or key < edge + i - 99 else x[i, j]


def test_choose_widths_tests_both_of_a_masks_bounds_with_no_branch():
    after = run_pass(passes.choose_widths, masking(outside_window), small_sizes=False).after
    (select,) = parts(Select, after)
    assert select.condition.op == "|" and sum(it.name == "opaque" for it in parts(Call, after)) == 2


def test_mark_sections_heads_the_parts_of_a_warp_specialized_gemm():
    @T.prim_func
    def main(A: T.Tensor((64, 512), "float16"), C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    after = run_pass(passes.mark_sections, main, "sm_90a", persistent=False).after
    split = only(Split, after, feeds=True)
    assert split.upper[0].text.startswith("Producer") and split.lower[0].text == "Consumers: threads 0 to 127"
    at = {it.text.split(":")[0]: index for index, it in enumerate(split.lower) if isinstance(it, Comment)}
    assert every(Gemm, only(For, split.lower[at["Mainloop"] + 1]))
    stores = [index for index, it in enumerate(split.lower) if buffer("C", after) in written(it)]
    assert at["Mainloop"] < at["Epilogue"] < stores[0]


def test_mark_sections_leaves_a_kernel_with_no_mainloop():
    assert leaves_alone(passes.mark_sections, masking(window))


def test_lower_calls_turns_a_gemm_and_its_wait_into_calls_on_the_same_buffers():
    @T.prim_func
    def main(X: T.Tensor(1)):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.gemm(a, a, c)

    before, after = run_pass(passes.lower_calls, main, "sm_90a")
    gemm, wait = every(Invoke, after)
    assert kinds(before) == [Gemm, Wait] and not every(Gemm | Wait, after)
    assert (gemm.name, wait.name, wait.template) == ("WarpgroupGemm", "wgmma_await", (0,))
    assert buffer("a", after) in read(gemm) and written(gemm) == written(wait) == {buffer("c", after)}


def barrier_for(first, stop):
    @T.prim_func
    def main(X: T.Tensor(1)):
        with T.Kernel(1, threads=128):
            if first <= T.get_thread_binding() < stop:
                T.sync_threads()
                T.clear(X)  # with no tile operation, the branch could be split at its barrier

    return main


@pytest.mark.parametrize(
    ("first", "stop", "name", "arguments"),
    [(0, 128, "sync_block", []), (32, 96, "sync_threads", [1, 64]), (40, 48, "sync_warp", [0xFF00])],
)
def test_lower_calls_gives_a_thread_group_a_barrier_of_its_size(first, stop, name, arguments):
    after = run_pass(passes.lower_calls, barrier_for(first, stop)).after
    call = only(Invoke, after, name=name)
    assert [it.value for it in call.args] == arguments and threads_at(call, after) == list(range(first, stop))


def test_lower_calls_refuses_a_barrier_for_parts_of_several_warps():
    assert "whole warps" in refusal(passes.lower_calls, barrier_for(16, 48))


def arriving(block):
    @T.prim_func
    def main(X: T.Tensor(1)):
        with T.ClusterKernel(2, cluster_dims=2, threads=32):
            barrier = T.alloc_cluster_barrier(32)
            T.mbarrier_arrive(barrier, cta_id=block)

    return main


def test_add_final_cluster_barrier_keeps_a_block_alive_that_another_may_signal():
    before, after = run_pass(passes.add_final_cluster_barrier, arriving(block=1), "sm_90a")
    assert after.body[:-1] == before.body and after.body[-1].name == "sync_cluster"


def test_add_final_cluster_barrier_leaves_blocks_that_keep_to_themselves():
    assert leaves_alone(passes.add_final_cluster_barrier, arriving(block=None), "sm_90a")


@pytest.mark.parametrize("count", [100, 256, 300])
def test_distribute_loops_runs_each_iteration_in_exactly_one_thread(count):
    @T.prim_func
    def main(Y: T.Tensor((count, 2), "int32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(count):
                Y[i, 0] = 1

    after = run_pass(passes.distribute_loops, main).after
    store = only(Store, after)
    assert not every(Parallel, after) and len(threads_at(store, after)) > 64
    assert sorted(evaluate(store.indices[0], values) for values in runs(store, after)) == list(range(count))


def loading(offset):
    @T.prim_func
    def main(X: T.Tensor(1024)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment(512, "float32")
            T.copy(X[offset : offset + 512], x)

    return main


def test_distribute_loops_loads_a_threads_registers_by_one_vectorized_access():
    after = run_pass(passes.distribute_loops, loading(offset=8)).after
    x, load = buffer("x", after), only(Invoke, after, name="copy")
    assert (x.scope, x.static_shape, load.template) == ("local", (4,), (4,))
    assert [evaluate(load.args[1].indices[0], values) for values in runs(load, after)] == list(range(8, 520, 4))


def test_distribute_loops_keeps_a_misaligned_access_scalar():
    after = run_pass(passes.distribute_loops, loading(offset=1)).after
    assert not every(Invoke, after) and buffer("X", after) in {load.buffer for load in parts(Load, after)}


def storing(rows):
    @T.prim_func
    def main(Y: T.Tensor((rows, 7), "int32")):
        with T.Kernel(1, threads=128):
            Y[T.get_thread_binding(), 3] = 1

    return main


def test_lower_addresses_guards_a_store_and_flattens_its_index():
    before, after = run_pass(passes.lower_addresses, storing(rows=100))
    store = only(Store, after)
    (offset,) = store.indices
    assert len(runs(only(Store, before), before)) == 128
    assert [evaluate(offset, values) for values in runs(store, after)] == [row * 7 + 3 for row in range(100)]


def test_lower_addresses_makes_a_load_outside_its_tensor_zero():
    @T.prim_func
    def main(X: T.Tensor(100), Y: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            Y[T.get_thread_binding()] = X[T.get_thread_binding() - 1]

    after = run_pass(passes.lower_addresses, main).after
    store = only(Store, after)
    assert isinstance(store.value.then, Load) and store.value.otherwise.value == 0
    loading = [values[after.thread] for values in runs(store, after) if evaluate(store.value.condition, values)]
    assert loading == list(range(1, 101))


def test_lower_addresses_shifts_to_divide_by_a_power_of_two_that_varies():
    @T.prim_func
    def main(Y: T.Tensor((9, 128), "int32")):
        with T.Kernel(9, threads=128) as level:
            span, number = 1 << level, T.get_thread_binding() - 50
            Y[level, T.get_thread_binding()] = number // span * 1000 + number % span

    after = run_pass(passes.lower_addresses, main).after
    store = only(Store, after)
    assert {it.op for it in parts(Binary, store.value)} >= {">>", "&"}
    for level in range(9):
        found = [evaluate(store.value, it) for it in runs(store, after, {after.blocks[0]: level})]
        assert found == [n // 2**level * 1000 + n % 2**level for n in range(-50, 78)]


def test_lower_addresses_adds_no_guard_that_it_can_prove():
    assert not every(If, run_pass(passes.lower_addresses, storing(rows=128)).after)


def test_tidy_drops_unused_names_and_then_the_loop_that_they_leave_empty():
    @T.prim_func
    def main(X: T.Tensor(128), Y: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            used = X[T.get_thread_binding()]
            for k in T.serial(4):
                unused = X[k]
                _also_unused = unused * 2
            Y[T.get_thread_binding()] = used

    before, after = run_pass(passes.tidy, main)
    assert every(For, before) and not every(For, after)
    assert only(Store, after).value in {let.var for let in every(Let, after)}
    assert len(parts(Load, after)) == 1


def counting(allocate):
    @T.prim_func
    def main(Y: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            x = allocate((5, 2), "int32")
            for k in T.serial(5):
                x[k, 0] = k
            Y[0] = x[3, 0]

    return main


def test_tidy_unrolls_a_loop_whose_counter_picks_a_register():
    before, after = run_pass(passes.tidy, counting(T.alloc_local))
    assert (only(For, before).unroll, only(For, after).unroll) == (None, 0)


def test_tidy_leaves_a_loop_over_memory_to_the_device_compiler():
    assert only(For, run_pass(passes.tidy, counting(T.alloc_shared)).after).unroll is None


def rows_of(rows, columns):
    @T.prim_func
    def main(Y: T.Tensor(rows * columns, "int8")):
        with T.Kernel(rows, threads=1) as row:
            Y[row * columns] = 1

    return main


def products(kernel):
    return {part.dtype for part in parts(Binary, kernel) if part.op == "*"}


def test_choose_widths_widens_an_index_that_passes_int32():
    before, after = run_pass(passes.choose_widths, rows_of(2**16, 2**16))
    assert (products(before), products(after)) == ({INT32}, {INT64})


def test_choose_widths_leaves_an_index_that_fits():
    assert leaves_alone(passes.choose_widths, rows_of(2**15, 2**15))


def test_choose_widths_keeps_32_bits_by_a_limit_that_the_launch_checks():
    n = T.dynamic("n")

    @T.prim_func
    def main(Y: T.Tensor(n, "int8")):
        with T.Kernel(n, threads=1) as row:
            Y[row * 8] = 1

    limited, wide = (run_pass(passes.choose_widths, main, small_sizes=may_limit).after for may_limit in (True, False))
    assert products(limited) == {INT32} and INT64 in products(wide) and not wide.size_limits
    (size,) = main.params[0].shape
    accepts = [all(evaluate(limit, {size: count}) for limit in limited.size_limits) for count in (2**20, 2**28 + 1)]
    assert accepts == [True, False]


def cycling(period):
    @T.prim_func
    def main(Y: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=128):
            for k in T.serial(99):
                Y[T.get_thread_binding()] += (k + 2) % period + T.get_thread_binding() % 5

    return main


def test_hide_counters_hides_the_dividend_of_a_counters_remainder_and_no_other():
    after = run_pass(passes.hide_counters, cycling(3)).after
    (hidden,) = (call for call in parts(Call, after) if call.name == "opaque")
    assert Binary("truncmod", hidden, Const(3)) in parts(Binary, after)
    assert evaluate(hidden.args[0], {only(For, after).var: 5}) == 7


@pytest.mark.parametrize(("period", "target"), [(4, "sm_80"), (3, "gfx942")])
def test_hide_counters_leaves_a_power_of_two_and_amds_compiler(period, target):
    assert leaves_alone(passes.hide_counters, cycling(period), target)


def updating_in_a_loop(is_reset):
    @T.prim_func
    def main(X: T.Tensor(9), Y: T.Tensor(9)):
        with T.Kernel(1, threads=1):
            Y[0] = 0
            value = T.alloc_local(1, "float32")
            for k in T.serial(9):
                value[0] = X[k] if is_reset else value[0] + X[k]
                Y[k] = value[0]

    return main


def test_declare_locals_declares_an_array_in_the_loop_whose_iterations_overwrite_it():
    before, after = run_pass(passes.declare_locals, updating_in_a_loop(is_reset=True))
    declaration, first_use = only(For, after).body[:2]
    assert not every(Declare, before) and declaration is only(Declare, after)
    assert declaration.buffer is first_use.buffer is buffer("value", after)


def test_declare_locals_keeps_outside_a_loop_what_it_carries_between_iterations():
    after = run_pass(passes.declare_locals, updating_in_a_loop(is_reset=False)).after
    assert after.body[-2:] == (only(Declare, after, buffer=buffer("value", after)), only(For, after))


def test_guard_copies_checks_only_copies_and_only_if_other_checks_are_off():
    @T.prim_func
    def main(X: T.Tensor((100,)), Y: T.Tensor((100,))):
        with T.Kernel(2, threads=64) as tile:
            x = T.alloc_fragment((64,), "float32")
            T.copy(X[tile * 64], x)
            for i in T.Parallel(64):
                x[i] += X[tile * 64 + i]
            T.copy(x, Y[tile * 64])

    assert leaves_alone(passes.guard_copies, main)
    load, add, store = every(Parallel, run_pass(passes.guard_copies, main, bounds_checks=False)[1])
    assert len(parts(Select, load.body)) == 1 and not parts(Select, add.body) and kinds(store.body) == [If]


def shifting(by):
    @T.prim_func
    def main(X: T.Tensor(2048), Y: T.Tensor(2048)):
        with T.Kernel(1, threads=128):
            for j in T.Parallel(1024):
                Y[j + 1] = X[j + by]

    return main


def test_align_rows_peels_rows_that_are_out_of_line_alike():
    loops = every(Parallel, run_pass(passes.align_rows, shifting(by=5)).after)
    assert [(it.extents[0].value, it.layout.register_count) for it in loops] == [(1020, 8), (4, 1)]


def test_align_rows_leaves_rows_that_no_one_start_aligns():
    assert leaves_alone(passes.align_rows, shifting(by=2))


@pytest.mark.parametrize(("length", "picks"), [(8, 1), (16, 0)])
def test_select_registers_takes_only_a_few_choices(length, picks):
    @T.prim_func
    def main(X: T.Tensor(length), Y: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            own, me = T.alloc_local(length, "float32"), T.get_thread_binding()
            T.copy(X, own)
            Y[me] = own[me % length]

    assert [it.name for it in parts(Call, run_pass(passes.select_registers, main).after)] == ["pick"] * picks


def test_tidy_unrolls_a_pipelined_loop_whose_loads_have_no_stages():
    @T.prim_func
    def main(X: T.Tensor((64, 128)), Y: T.Tensor((128,))):
        with T.Kernel(1, threads=128):
            total = T.alloc_var("float32", 0)
            for k in T.Pipelined(64, num_stages=2):
                total += X[k, T.get_thread_binding()]
            Y[T.get_thread_binding()] = total

    assert only(For, run_pass(passes.tidy, main).after).unroll == 4


def test_skip_idle_threads_keeps_the_warps_whose_copies_are_used():
    def reducers(is_used_by_all):
        @T.prim_func
        def main(X: T.Tensor((4, 4)), Y: T.Tensor((32, 4))):
            with T.Kernel(1, threads=128):
                x, total = T.alloc_fragment((4, 4), "float32"), T.alloc_fragment((1, 4), "float32")
                T.annotate_layout({x: T.Fragment((4, 4), lambda i, j, copy: (copy * 16 + i * 4 + j, 0), replicate=8)})
                T.copy(X, x)
                T.reduce_sum(x, total, dim=0)
                for i, j in T.Parallel(32 if is_used_by_all else 1, 4):
                    Y[i, j] = total[0, j]

        after = run_pass(passes.skip_idle_threads, main).after
        return threads_at(only(Invoke, after, name="Reduce"), after)

    assert reducers(is_used_by_all=False) == list(range(32))
    assert reducers(is_used_by_all=True) == list(range(128))


def test_skip_idle_threads_puts_no_branch_between_a_mainloops_arithmetic_and_its_mmas():
    @T.prim_func
    def main(X: T.Tensor((32, 256), "float16"), Y: T.Tensor((32, 32)), Sums: T.Tensor((32, 32))):
        with T.Kernel(1, threads=128):
            b, a = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float16")
            c, sums = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((32, 32), "float32")
            T.clear(c)
            T.clear(sums)
            for k in T.serial(8):
                T.copy(X[0, k * 32], b)
                T.copy(b, a)
                for i, j in T.Parallel(32, 32):
                    sums[i, j] += a[i, j]
                T.gemm(a, b, c)
            T.copy(c, Y)
            T.copy(sums, Sums)

    after = run_pass(passes.skip_idle_threads, main).after
    assert after.layouts[buffer("sums", after)].replicas == 2 and not every(If, only(For, after))


def test_prefetch_into_cache_reaches_later_iterations_elements_and_none_past_the_end():
    @T.prim_func
    def main(X: T.Tensor(500), Y: T.Tensor(512)):
        with T.Kernel(1, threads=32):
            for k in T.serial(16):
                at = k * 32 + T.get_thread_binding()
                Y[at] = X[at]
                T.sync_threads()

    after = run_pass(passes.prefetch_into_cache, main).after
    hint = only(Invoke, after, name="prefetch_l2")
    assert sorted(evaluate(hint.args[0].indices[0], it) for it in runs(hint, after)) == list(range(64, 500))
    assert leaves_alone(passes.prefetch_into_cache, main, cache_hints=False)


@pytest.mark.parametrize(("source", "is_packed"), [(8, True), (6, False), (4, False)])
def test_keep_packed_copies_words_only_between_aligned_starts_in_separate_arrays(source, is_packed):
    @T.prim_func
    def main(Y: T.Tensor(1, "int8")):
        with T.Kernel(1, threads=1):
            a, b = T.alloc_local(16, "int8"), T.alloc_local(16, "int8")
            other = a if source == 4 else b
            for j in T.unroll(8):
                a[j + 8] = other[j + source]
            Y[0] = a[9]

    assert leaves_alone(passes.keep_packed, main) != is_packed


def test_load_early_passes_a_barrier_only_with_a_tensor_that_stays_as_it_is():
    @T.prim_func
    def main(X: T.Tensor(128), Y: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            T.sync_threads()
            for i in T.Parallel(128):
                Y[i] += X[i]

    early, _, user = run_pass(passes.load_early, main).after.body
    assert [{it.name for it in read(loop)} for loop in (early, user)] == [{"X"}, {"X_early", "Y"}]
    assert leaves_alone(passes.load_early, main, load_hoisting=False)


@pytest.mark.parametrize(("tiles", "unroll"), [(1, 4), (8, 0)])
def test_distribute_loops_unrolls_a_long_load_if_shared_memory_leaves_few_threads(tiles, unroll):
    @T.prim_func
    def main(X: T.Tensor((64, 64), "int32")):
        with T.Kernel(1, threads=64):
            held = T.alloc_shared((tiles, 64, 64), "int32")
            for i, j in T.Parallel(64, 64):
                held[0, i, j] = X[i, j] + 1

    assert every(For, run_pass(passes.distribute_loops, main).after)[0].unroll == unroll
