"""The passes that wait for asynchronous work, and order the accesses that conflict."""

import pytest

import pytile.language as T
from pytile import passes
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.expressions import Const
from pytile.ir.statements import Arrive, AwaitPhase, For, Gemm, Invoke, Let, Parallel, ProxyFence, Sync, Wait
from tests.passes.harness import every, kinds, leaves_alone, only, refusal, run_pass, threads_at


def completed(wait):
    return {access.buffer.name for access in wait.completes}


def copies_by_hand(count):
    @T.prim_func
    def main(X: T.Tensor(512)):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared(512, "float32"), T.alloc_shared(512, "float32")
            if count:
                T.async_copy(X, a)
            T.ptx_wait_group(0)
            if count > 1:
                T.async_copy(X, b)
            T.ptx_wait_group(0)

    return main


def test_complete_waits_tells_each_of_the_authors_waits_what_is_in_flight():
    before, after = run_pass(passes.complete_waits, copies_by_hand(2))
    assert list(map(completed, every(Wait, before))) == [set(), set()]
    assert list(map(completed, every(Wait, after))) == [{"a"}, {"b"}]


def test_complete_waits_sees_what_the_last_iteration_started():
    @T.prim_func
    def main(X: T.Tensor(512)):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared(512, "float32")
            for _ in T.serial(4):
                T.ptx_wait_group(0)
                T.async_copy(X, a)

    assert completed(only(Wait, run_pass(passes.complete_waits, main).after)) == {"a"}


def test_complete_waits_leaves_a_wait_for_nothing():
    assert leaves_alone(passes.complete_waits, copies_by_hand(0))


def two_gemms():
    """Each result is then scaled, in the order of the gemms, after some unrelated work."""

    @T.prim_func
    def main(X: T.Tensor(1)):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 64), "float16")
            first, second = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.gemm(a, a, first, clear_accum=True)
            T.gemm(a, a, second, clear_accum=True)
            T.clear(X)
            for i, j in T.Parallel(64, 64):
                first[i, j] *= 2
            for i, j in T.Parallel(64, 64):
                second[i, j] *= 2

    return main


def test_defer_waits_waits_for_each_wgmma_where_its_result_is_first_used():
    after = run_pass(passes.defer_waits, two_gemms(), "sm_90a").after
    assert kinds(after) == [Gemm, Gemm, Parallel, Wait, Parallel, Wait, Parallel]
    waits = [(wait.unit, wait.pending, completed(wait)) for wait in every(Wait, after)]
    assert waits == [("wgmma", 1, {"a", "first"}), ("wgmma", 0, {"a", "second"})]


def test_defer_waits_makes_a_load_cp_async_and_waits_at_its_use():
    @T.prim_func
    def main(X: T.Tensor(512), Y: T.Tensor(512), Z: T.Tensor(512)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared(512, "float32")
            T.copy(X, tile)
            T.clear(Z)
            T.copy(tile, Y)

    after = run_pass(passes.defer_waits, main).after
    assert kinds(after) == [Parallel, Invoke, Parallel, Wait, Parallel]
    load, commit, _, wait, _ = after.body
    assert load.deferred and commit.name == "cp_async_commit"
    assert (wait.unit, wait.pending) == ("cp_async", 0) and "tile" in completed(wait)


def test_defer_waits_leaves_synchronous_gemms():
    assert leaves_alone(passes.defer_waits, two_gemms(), "sm_80")


def in_tensor_memory(*columns):
    @T.prim_func
    def main(X: T.Tensor(1)):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((128, 64), "float16")
            for count in T.static_range(len(columns)):
                b, c = T.alloc_shared((64, columns[count]), "float16"), T.alloc_tmem((128, columns[count]), "float32")
                T.gemm(a, b, c, clear_accum=True)

    return main


def test_plan_tmem_allocates_a_power_of_two_of_columns_and_shares_them_out():
    after = run_pass(passes.plan_tmem, in_tensor_memory(64, 128), "sm_100a").after
    allocate, free = (only(Invoke, after, name=name) for name in ("allocate_tmem", "free_tmem"))
    assert allocate.template == free.template == (256,)
    assert threads_at(allocate, after) == threads_at(free, after) == list(range(32))
    assert isinstance(after.body[-2], Sync) and free in every(Invoke, after.body[-1])
    starts = {
        array.static_shape[1]: evaluate(only(Let, after, var=address).value, {free.args[0]: 0})
        for array, address in after.tmem_addresses.items()
    }
    assert starts == {128: 0, 64: 128}


def test_plan_tmem_waits_for_tcgen05_on_an_mbarrier():
    after = run_pass(passes.plan_tmem, in_tensor_memory(64), "sm_100a").after
    arrive, wait = only(Arrive, after, after_gemms=True), only(AwaitPhase, after)
    assert after.body.index(only(Gemm, after)) < after.body.index(arrive) < after.body.index(wait)
    assert arrive.barrier == wait.barrier
    assert only(Invoke, after, name="barrier_init").args[1] == Const(4)  # an arrival for each warp


def test_plan_tmem_refuses_more_columns_than_an_sm_has():
    assert "576 columns" in refusal(passes.plan_tmem, in_tensor_memory(256, 256, 64), "sm_100a")


def reversing(iterations, reads_tile=True):
    @T.prim_func
    def main(Y: T.Tensor((4, 128), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared(128, "int32")
            for k in T.serial(iterations) if iterations else T.static_range(1):
                for i in T.Parallel(128):
                    tile[i] = i + k
                for i in T.Parallel(128):
                    Y[k, i] = tile[127 - i] if reads_tile else i

    return main


def test_place_barriers_separates_a_write_from_other_threads_reads():
    before, after = run_pass(passes.place_barriers, reversing(iterations=None))
    assert (kinds(before), kinds(after)) == ([Parallel, Parallel], [Parallel, Sync, Parallel])


def test_place_barriers_also_separates_the_reads_from_the_next_iterations_write():
    after = run_pass(passes.place_barriers, reversing(iterations=4)).after
    assert kinds(only(For, after).body) == [Sync, Parallel, Sync, Parallel]


@pytest.mark.parametrize(
    ("source", "reaches"),
    [(lambda i, j: (i, j), []), (lambda i, j: (i, 15 - j), ["warp"]), (lambda i, j: (7 - i, j), ["group"])],
    ids=["its own element", "its own row", "another row"],
)
def test_place_barriers_reaches_only_as_far_as_the_elements_go(source, reaches):
    @T.prim_func
    def main():
        with T.Kernel(1, threads=128):
            tile, x = T.alloc_shared((8, 16), "int32"), T.alloc_fragment((8, 16), "int32")
            for i, j in T.Parallel(8, 16):
                tile[i, j] = i * j
            for i, j in T.Parallel(8, 16):
                x[i, j] = tile[source(i, j)] + tile[i, j]

    assert [it.reach for it in every(Sync, run_pass(passes.place_barriers, main).after)] == reaches


def test_place_barriers_leaves_statements_that_share_no_memory():
    assert leaves_alone(passes.place_barriers, reversing(iterations=None, reads_tile=False))


def filled_operand(fences=False):
    @T.prim_func
    def main(X: T.Tensor(1)):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.fill(a, 1)
            if fences:
                T.fence_proxy_async()
            T.gemm(a, a, c, clear_accum=True)

    return main


def test_place_fences_fences_a_threads_writes_before_the_barrier_that_hands_them_to_wgmma():
    before, after = run_pass(passes.place_fences, filled_operand(), "sm_90a")
    assert kinds(before) == [Parallel, Sync, Gemm, Wait]
    assert kinds(after) == [Parallel, ProxyFence, Sync, Gemm, Wait]


def test_place_fences_waits_for_the_last_barrier_before_wgmma():
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.fill(a, 1)
            for i, j in T.Parallel(64, 64):
                X[i, j] = a[j, i]
            T.fill(a, 2)
            T.gemm(a, a, c, clear_accum=True)

    after = run_pass(passes.place_fences, main, "sm_90a").after
    assert kinds(after) == [Parallel, Sync, Parallel, Sync, Parallel, ProxyFence, Sync, Gemm, Wait]


def test_place_fences_adds_none_after_a_wait_for_a_tile_that_wgmma_does_not_read():
    @T.prim_func
    def main(A: T.Tensor((256, 512), "float16"), S: T.Tensor(2048), Y: T.Tensor((256, 256))):
        with T.Kernel(1, threads=512):
            a, scale = T.alloc_shared((256, 64), "float16"), T.alloc_shared(256, "float32")
            c = T.alloc_fragment((256, 128), "float32")
            T.clear(c)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[0, k * 64], a, disable_tma=True)
                T.copy(S[k * 256], scale, disable_tma=True)
                T.gemm(a, a[:128, :], c, transpose_B=True)
                for i, j in T.Parallel(256, 128):
                    c[i, j] *= scale[i]
            T.copy(c, Y[:, :128])

    after = run_pass(passes.place_fences, main, "sm_90a", overlap=False).after
    assert len(every(Arrive, after, after_copies=True)) == 2 and len(every(ProxyFence, after)) == 1


def test_place_fences_adds_none_to_the_authors_own():
    assert leaves_alone(passes.place_fences, filled_operand(fences=True), "sm_90a")


def test_place_fences_leaves_a_gemm_that_reads_by_ordinary_loads():
    assert leaves_alone(passes.place_fences, filled_operand(), "sm_90a", wgmma=False)


@pytest.mark.parametrize(("target", "order"), [(1, [True, False]), (0, [False, True])])
def test_defer_waits_starts_a_copy_before_a_converting_load_of_another_tile(target, order):
    @T.prim_func
    def main(X: T.Tensor(512), H: T.Tensor(512, "float16"), Y: T.Tensor(512)):
        with T.Kernel(1, threads=128):
            tiles = T.alloc_shared(512, "float32"), T.alloc_shared(512, "float32")
            T.copy(H, tiles[0])
            T.copy(X, tiles[target])
            for i in T.Parallel(512):
                Y[i] = tiles[0][511 - i] + tiles[target][511 - i]

    assert [it.deferred for it in every(Parallel, run_pass(passes.defer_waits, main).after)[:2]] == order
