"""Kernels that look like a plain mainloop, but have a dependence or a barrier that a schedule must respect."""

import pytest
import torch

import pytile.language as T
from pytile.ir.remarks import Optimization
from pytile.ir.statements import AwaitPhase, If, Split
from pytile.ir.walk import statements, variables
from pytile.jit.programs import run_passes
from pytile.passes import history
from pytile.targets import TARGETS
from tests.conftest import Architecture, built_by_nvrtc
from tests.kernels.data import assert_equal, poisoned, whole

BLOCKS = 3
M, N, K = BLOCKS * 64, 64, 192
Left, Right, Result = T.Tensor((M, K), "float16"), T.Tensor((N, K), "float16"), T.Tensor((M, N), "float32")
Rows = T.Tensor((M, 64), "float16")  # three tiles, one above another
FULL_ROW = T.GemmWarpPolicy.FullRow

on_each_loader = pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "gfx942"], indirect=True)


@pytest.fixture
def small(small, monkeypatch):
    return built_by_nvrtc(small, monkeypatch)


def halves(*shape):
    return whole(*shape, dtype="float16", low=-2, high=3)


def operands():
    a, b = halves(M, K), halves(N, K)
    return a, b, a.float() @ b.float().T


def tiles(count):
    return [T.alloc_shared((64, 64), "float16") for _ in range(count)]


def accumulator():
    return T.alloc_fragment((64, 64), "float32")


def assert_near(result, expected):
    """To within the rounding of a gemm's float16 operand."""
    torch.testing.assert_close(result.float(), expected, rtol=0, atol=0.003 * expected.abs().max().item())


@T.macro
def mainloop(A, B, acc, row):
    a, b = tiles(2)
    T.clear(acc)
    for k in T.Pipelined(K // 64, num_stages=2):
        T.copy(A[row * 64, k * 64], a)
        T.copy(B[0, k * 64], b)
        T.gemm(a, b, acc, transpose_B=True)


@on_each_loader
@pytest.mark.usefixtures("small")  # only a persistent block stages the load that precedes the loop
@pytest.mark.parametrize("is_used_after", [False, True])
def test_the_author_loads_the_next_iterations_tile(arch, is_used_after):
    @T.prim_func
    def main(A: T.Tensor((M, K + 64), "float16"), B: Right, C: Result):
        with T.Kernel(BLOCKS, threads=128) as row:
            (a, b, last), acc = tiles(3), accumulator()
            T.clear(acc)
            T.copy(A[row * 64, 0], a)
            for k in T.Pipelined(K // 64, num_stages=2):
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
                T.copy(A[row * 64, (k + 1) * 64], a)
            if is_used_after:
                T.copy(B[0, 0], last)
                T.gemm(a, last, acc, transpose_B=True)
            T.copy(acc, C[row * 64, 0])

    a, b = halves(M, K + 64), halves(N, K)
    arch.run(main, a, b, c := poisoned(M, N))
    assert_equal(c, a.float() @ torch.cat([b, b[:, :64] * is_used_after], 1).float().T)


@on_each_loader
def test_a_second_load_replaces_some_rows_of_a_tile(arch):
    @T.prim_func
    def main(A: Left, New: T.Tensor((8, K), "float16"), B: Right, C: Result):
        with T.Kernel(BLOCKS, threads=128) as row:
            (a, b), acc = tiles(2), accumulator()
            T.clear(acc)
            for k in T.Pipelined(K // 64, num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(New[:, k * 64 : (k + 1) * 64], a[56:, :])
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[row * 64, 0])

    a, new, b = halves(M, K), halves(8, K), halves(N, K)
    arch.run(main, a, new, b, c := poisoned(M, N))
    a.view(BLOCKS, 64, K)[:, 56:] = new
    assert_equal(c, a.float() @ b.float().T)


@on_each_loader
def test_a_second_load_keeps_some_elements_of_a_tile(arch):
    @T.prim_func
    def main(A: Left, B: Right, FromTop: T.Tensor(M, "int32"), C: Result):
        with T.Kernel(BLOCKS, threads=128) as row:
            (a, b), acc = tiles(2), accumulator()
            T.clear(acc)
            for k in T.Pipelined(K // 64, num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(B[0, k * 64], b)
                for i, j in T.Parallel(64, 64):
                    a[i, j] = T.if_then_else(FromTop[row * 64 + i] > 0, A[i, k * 64 + j], a[i, j])
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[row * 64, 0])

    (a, b, product), from_top = operands(), whole(M, dtype="int32")
    arch.run(main, a, b, from_top, c := poisoned(M, N))
    assert_equal(c, torch.where(from_top[:, None] > 0, product[:64].repeat(BLOCKS, 1), product))


def test_the_mainloop_rewrites_a_state_that_was_loaded_beside_it(small):
    """The delta rule of linear attention."""

    @T.prim_func
    def main(W: Rows, Keys: Rows, U: Rows, Initial: Rows, Final: Result):
        with T.Kernel(BLOCKS, threads=128) as head:
            (w, keys, u, state, delta), predicted, total = tiles(5), accumulator(), accumulator()
            T.copy(Initial[head * 64, 0], state)
            T.copy(state, total)
            for chunk in T.Pipelined(3, num_stages=2):
                T.copy(W[chunk * 64, 0], w)
                T.copy(Keys[chunk * 64, 0], keys)
                T.copy(U[chunk * 64, 0], u)
                T.gemm(w, state, predicted, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    delta[i, j] = u[i, j] - predicted[i, j]
                T.gemm(keys, delta, total, transpose_A=True)
                T.copy(total, state)
            T.copy(total, Final[head * 64, 0])

    (w, keys, u), initial = ((torch.randn(M, 64) / 10).half() for _ in range(3)), torch.randn(M, 64).half()
    small.run(main, w, keys, u, initial, final := poisoned(M, 64))
    total = initial.float().view(BLOCKS, 64, 64)
    for w_chunk, key_chunk, u_chunk in zip(*(it.float().split(64) for it in (w, keys, u)), strict=True):
        total = total + key_chunk.T @ (u_chunk - w_chunk @ total.half().float()).half().float()
    assert_near(final, total.view(M, 64))
    assert Optimization.PERSISTENT in small.applied


@T.macro
def scores(Keys, Values, step, q, k, v, s):
    T.copy(Keys[step * 64, 0], k)
    T.copy(Values[step * 64, 0], v)
    T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=FULL_ROW)


@T.macro
def add_weighted(s, v, out):
    weights = T.alloc_fragment((64, 64), "float16")
    for i, j in T.Parallel(64, 64):
        weights[i, j] = T.sigmoid(s[i, j])
    T.gemm(weights, v, out, policy=FULL_ROW)


def attention_inputs():
    """Queries, keys and values, and each step's scores and weighted values."""
    q, k, v = (torch.randn(M, 64).half() for _ in "qkv")
    steps = q.float() @ k.float().view(3, 64, 64).mT
    return (q, k, v), steps, steps.sigmoid() @ v.float().view(3, 64, 64)


def test_the_mainloop_updates_a_vector_that_was_loaded_beside_it(small):
    @T.prim_func
    def main(Q: Rows, Keys: Rows, Values: Rows, Gates: T.Tensor(M, "float32"), Out: Result):
        with T.Kernel(BLOCKS, threads=128) as row:
            (q, k, v), s, out, gates = tiles(3), accumulator(), accumulator(), T.alloc_shared(64, "float32")
            T.copy(Q[row * 64, 0], q)
            T.copy(Gates[row * 64], gates)
            T.clear(out)
            for step in T.Pipelined(3, num_stages=2):
                scores(Keys, Values, step, q, k, v, s)
                for i in T.Parallel(64):
                    gates[i] *= 0.5
                add_weighted(s, v, out)
                for i, j in T.Parallel(64, 64):
                    out[i, j] *= gates[i]
            T.copy(out, Out[row * 64, 0])

    (inputs, _, weighted), gates, expected = attention_inputs(), torch.rand(M) + 4, 0
    small.run(main, *inputs, gates, out := poisoned(M, 64))
    for step, part in enumerate(weighted):
        expected = (expected + part) * gates[:, None] / 2 ** (step + 1)
    assert_near(out, expected)
    assert Optimization.PERSISTENT in small.applied


@pytest.mark.parametrize("added", ["scores", "weighted values"])
def test_each_iteration_adds_a_tile_to_a_tensor(small, added):
    """As the backward pass of attention does for dQ."""

    @T.prim_func
    def main(Q: Rows, Keys: Rows, Values: Rows, Out: Result, Sums: Result):
        with T.Kernel(BLOCKS, threads=128) as row:
            (q, k, v), s, out, staged = tiles(3), accumulator(), accumulator(), T.alloc_shared((64, 64), "float32")
            weights = T.alloc_fragment((64, 64), "float16")
            T.copy(Q[row * 64, 0], q)
            T.clear(out)
            for step in T.Pipelined(3, num_stages=2):
                scores(Keys, Values, step, q, k, v, s)
                if added == "scores":
                    T.copy(s, staged)
                    T.atomic_add(Sums[step * 64 : (step + 1) * 64, :], staged)
                for i, j in T.Parallel(64, 64):
                    weights[i, j] = T.sigmoid(s[i, j])
                T.gemm(weights, v, out, clear_accum=added != "scores", policy=FULL_ROW)
                if added != "scores":
                    T.copy(out, staged)
                    T.atomic_add(Sums[step * 64 : (step + 1) * 64, :], staged)
            T.copy(out, Out[row * 64, 0])

    inputs, steps, weighted = attention_inputs()
    small.run(main, *inputs, out := poisoned(M, 64), sums := torch.zeros(M, 64))
    assert_near(out, weighted.sum(0) if added == "scores" else weighted[-1])
    assert_near(sums, (steps if added == "scores" else weighted).view(3, BLOCKS, 64, 64).sum(1).view(M, 64))
    assert small.applied >= {Optimization.TMA_EPILOGUE, Optimization.OVERLAP}


def test_a_shuffle_in_a_wgmma_mainloop(small):
    @T.prim_func
    def main(Q: Rows, Keys: Rows, Values: Rows, Scales: T.Tensor(3, "float32"), Out: Result):
        with T.Kernel(BLOCKS, threads=128) as row:
            (q, k, v), s, out = tiles(3), accumulator(), accumulator()
            T.copy(Q[row * 64, 0], q)
            T.clear(out)
            for step in T.Pipelined(3, num_stages=2):
                scale = T.shfl_sync(Scales[step], 0)
                scores(Keys, Values, step, q, k, v, s)
                for i, j in T.Parallel(64, 64):
                    s[i, j] *= scale
                add_weighted(s, v, out)
            T.copy(out, Out[row * 64, 0])

    ((q, k, v), steps, _), scales = attention_inputs(), torch.rand(3)
    small.run(main, q, k, v, scales, out := poisoned(M, 64))
    assert_near(out, ((steps * scales[:, None, None]).sigmoid() @ v.float().view(3, 64, 64)).sum(0))


def test_two_thread_ranges_prefetch_at_the_same_time(small):
    """Split-K over two warpgroups. Their stages must not share memory."""
    Operand = T.Tensor((64, 2 * K), "float16")

    @T.prim_func
    def main(A: Operand, B: Operand, C: T.Tensor((64, N))):
        with T.Kernel(1, threads=256):
            first, second, passed = accumulator(), accumulator(), T.alloc_shared((64, N), "float32")
            with T.ws(1):
                mainloop(A[:, K:], B[:, K:], second, 0)
                T.copy(second, passed)
                T.named_barrier_arrive(1, 256)
            with T.ws(0):
                mainloop(A[:, :K], B[:, :K], first, 0)
                T.sync_threads(1, 256)
                for i, j in T.Parallel(64, N):
                    C[i, j] = first[i, j] + passed[i, j]

    a, b = halves(64, 2 * K), halves(N, 2 * K)
    small.run(main, a, b, c := poisoned(64, N))
    assert_equal(c, a.float() @ b.float().T)
    assert Optimization.PREFETCH in small.applied


def test_no_prefetch_passes_the_authors_barrier_that_publishes_its_indices(small):
    @T.prim_func
    def main(A: Left, B: Right, Chosen: T.Tensor(64, "int32"), C: T.Tensor((64, N))):
        with T.Kernel(1, threads=128):
            (a, b), acc, rows = tiles(2), accumulator(), T.alloc_shared(64, "int32")
            for i in T.Parallel(64):
                rows[i] = Chosen[i] + 1
            T.clear(acc)
            for k in T.Pipelined(K // 64, num_stages=2):
                T.sync_threads()
                for i, j in T.Parallel(64, 64):
                    a[i, j] = A[rows[i], k * 64 + j]
                T.copy(B[0, k * 64], b)
                T.sync_threads()
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C)

    (a, b, product), chosen = operands(), whole(64, dtype="int32", low=0, high=M - 1)
    small.run(main, a, b, chosen, c := poisoned(64, N), pass_configs={"tl.disable_thread_storage_sync": True})
    assert_equal(c, product[chosen + 1])


def test_an_arrival_that_is_never_awaited_is_not_left_for_another_tile(small):
    """Two warpgroups play ping-pong on named barriers."""

    @T.prim_func
    def main(A: Left, B: Right, C: Result):
        with T.Kernel(BLOCKS, threads=256) as row:
            (a, b), acc, thread = tiles(2), accumulator(), T.get_thread_binding()
            T.clear(acc)
            if thread >= 128:
                T.named_barrier_arrive(1, 256)
            for k in T.Pipelined(K // 64, num_stages=2):
                T.copy(A[row * 64, k * 64], a)
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
                if thread < 128:
                    T.sync_threads(1, 256)
                    T.named_barrier_arrive(2, 256)
                else:
                    T.sync_threads(2, 256)
                    T.named_barrier_arrive(1, 256)
            T.copy(acc, C[row * 64, 0])

    a, b, product = operands()
    small.run(main, a, b, c := poisoned(M, N))
    assert_equal(c, product)
    assert Optimization.WARP_SPECIALIZATION in small.applied and Optimization.PERSISTENT not in small.applied


def test_the_epilogues_origin_is_read_from_a_shared_table(small):
    @T.prim_func
    def main(A: Left, B: Right, Tables: T.Tensor((BLOCKS, 32), "int32"), C: Rows):
        with T.Kernel(BLOCKS, threads=128) as row:
            acc, table = accumulator(), T.alloc_shared(32, "int32")
            T.copy(Tables[row, :], table)
            mainloop(A, B, acc, row)
            for i, j in T.Parallel(64, N):
                C[T.max(table[0], 0) * 64 + i, j] = acc[i, j]

    (a, b, product), tables = operands(), whole(BLOCKS, 32, dtype="int32")
    tables[:, 0] = torch.arange(BLOCKS).flip(0)
    small.run(main, a, b, tables, c := poisoned(M, N, dtype="float16"))
    assert_equal(c, torch.cat(product.split(64)[::-1]))
    assert small.applied >= {Optimization.PERSISTENT, Optimization.TMA_EPILOGUE}


def test_epilogue_overlap_with_two_gemms_and_a_loaded_scalar(small):
    columns, depth = 128, 512
    Weights, Output = T.Tensor((columns, depth), "float16"), T.Tensor((640, columns), "float16")

    @T.prim_func
    def main(
        A: T.Tensor((640, depth), "float16"), V: Weights, W: Weights, Resets: T.Tensor(8, "int32"), C: Output, D: Output
    ):
        with T.Kernel(10, threads=128) as row:
            (a,), (v, w) = tiles(1), (T.alloc_shared((columns, 64), "float16") for _ in "vw")
            c, d = (T.alloc_fragment((64, columns), "float32") for _ in "cd")
            T.clear(c)
            T.clear(d)
            for k in T.Pipelined(depth // 64, num_stages=4):
                T.copy(A[row * 64, k * 64], a)
                T.copy(V[0, k * 64], v)
                T.copy(W[0, k * 64], w)
                T.gemm(a, v, c, transpose_B=True)
                reset = Resets[k]
                T.gemm(a, w, d, transpose_B=True, clear_accum=reset > 0)
            T.copy(c, C[row * 64, 0])
            T.copy(d, D[row * 64, 0])

    a, v, w = halves(640, depth), halves(columns, depth), halves(columns, depth)
    c, d = (poisoned(640, columns, dtype="float16") for _ in "cd")
    small.run(main, a, v, w, (torch.arange(8) == 3).int(), c, d)
    assert_equal(c, a.float() @ v.float().T)
    assert_equal(d, a[:, 3 * 64 :].float() @ w[:, 3 * 64 :].float().T)
    assert Optimization.LATE_STORES in small.applied


@pytest.mark.parametrize(("dtype", "adds"), [("float32", False), ("float16", True)])
def test_the_per_warp_epilogue_stops_at_ragged_edges(small, dtype, adds):
    rows, columns = M - 27, N - 24

    @T.prim_func
    def main(A: Left, B: Right, C: T.Tensor((rows, columns), dtype)):
        with T.Kernel(BLOCKS, threads=128) as row:
            acc, staged = accumulator(), T.alloc_shared((64, N), dtype)
            mainloop(A, B, acc, row)
            T.copy(acc, staged)
            if adds:
                T.atomic_add(C[row * 64, 0], staged)
            else:
                T.copy(staged, C[row * 64, 0])

    (a, b, product), before = operands(), whole(rows, columns, dtype=dtype)
    small.run(main, a, b, c := before.clone())
    assert_equal(c, product[:rows, :columns] + before * adds)
    assert Optimization.TMA_EPILOGUE in small.applied


def test_a_loop_that_names_the_element_it_copies_is_staged(small):
    @T.prim_func
    def main(A: Left, B: Right, C: Result):
        with T.Kernel(BLOCKS, threads=128) as row:
            (a, b), acc = tiles(2), accumulator()
            T.clear(acc)
            for k in T.Pipelined(K // 64, num_stages=2):
                for i, j in T.Parallel(64, 64):
                    element = A[row * 64 + i, k * 64 + j]
                    a[i, j] = element
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[row * 64, 0])

    a, b, product = operands()
    small.run(main, a, b, c := poisoned(M, N))
    assert_equal(c, product)
    assert small.source.count("tl::tma_load") == 2


def test_a_kernel_with_a_named_barrier_is_not_pipelined_if_its_stages_do_not_fit():
    Tall = T.Tensor((512, 128), "float16")

    @T.prim_func
    def main(A: Tall, B: Tall, C: T.Tensor((128, 128))):
        with T.Kernel(1, threads=256):
            a, b = (T.alloc_shared((128, 128), "float16") for _ in "ab")
            acc = T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[k * 128, 0], a)
                T.copy(B[k * 128, 0], b)
                T.sync_threads(1, 256)
                T.gemm(a, b, acc, transpose_A=True)
            T.copy(acc, C)

    arch, a, b = Architecture("sm_120a"), halves(512, 128), halves(512, 128)
    arch.compile(main)(a, b, c := poisoned(128, 128))
    assert_equal(c, a.float().T @ b.float())
    assert arch.applied.isdisjoint({Optimization.PREFETCH, Optimization.WARP_SPECIALIZATION})


def test_in_a_gathering_producer_only_the_issuing_thread_waits_for_a_stage_that_tma_fills(small):
    """A warp that takes no part in filling the stage could be left a whole phase behind, and wait for ever."""
    Wide = T.Tensor((M, 128), "float16")

    @T.prim_func
    def main(Q: Wide, Keys: Wide, Values: Rows, Order: T.Tensor(M, "int32"), Out: Result):
        with T.Kernel(BLOCKS, threads=128) as row:
            q, k = (T.alloc_shared((64, 128), "float16") for _ in "qk")
            v, s, out = T.alloc_shared((64, 64), "float16"), accumulator(), accumulator()
            weights = T.alloc_fragment((64, 64), "float16")
            T.copy(Q[row * 64, 0], q)
            T.clear(out)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(Keys[step * 64, 0], k)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True, policy=FULL_ROW)
                for i, j in T.Parallel(64, 64):
                    weights[i, j] = T.sigmoid(s[i, j])
                for i, j in T.Parallel(64, 64):
                    v[i, j] = Values[Order[step * 64 + i], j]
                T.gemm(weights, v, out, policy=FULL_ROW)
            T.copy(out, Out[row * 64, 0])

    with history.recording() as kept:
        run_passes(main, TARGETS[small.target], {}, {})
    kernel = kept[main.kernels[-1]].after["specialize_warps"]
    (producer,) = (it.upper for it in kernel.body if isinstance(it, Split))
    by_thread = (it for it in statements(producer) if isinstance(it, If) and kernel.thread in variables(it.condition))
    by_one_thread = set(statements(tuple(by_thread)))
    waits = {it.barrier.buffer: it in by_one_thread for it in statements(producer) if isinstance(it, AwaitPhase)}
    assert waits == {it.empty: all(load.tma for load in it.loads) for it in kernel.plan.producer.pipelines}
    assert set(waits.values()) == {False, True}


@pytest.mark.parametrize("pending", [0, 1])
def test_a_producer_feeds_the_authors_wgmma_if_each_iteration_waits_for_it(small, pending):
    @T.prim_func
    def main(A: T.Tensor((64, 320), "float16"), B: T.Tensor((5, 320, 64), "float16"), C: T.Tensor((5, 64, 64))):
        with T.Kernel(5, threads=128) as block:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(B[block, k * 64, 0], b)
                T.wgmma_gemm(a, b, acc)
                T.wgmma_gemm(a, b, acc)
                T.wait_wgmma(pending)
            T.wait_wgmma(0)
            T.copy(acc, C[block, :, :])

    if pending:
        small.compile(main)
    else:
        a, b, c = whole(64, 320, dtype="float16"), whole(5, 320, 64, dtype="float16"), poisoned(5, 64, 64)
        small.run(main, a, b, c)
        assert_equal(c, 2 * a.float() @ b.float())
    assert ("warp specialization" in small.applied) == (pending == 0)


@pytest.mark.parametrize("arch", ["sm_90a"], indirect=True)
def test_a_scan_between_overlapped_gemms_frees_no_stage_that_is_still_read(arch):
    steps = 5

    @T.prim_func
    def main(A: T.Tensor((64, steps * 64), "float16"), B: T.Tensor((steps * 64, 64), "float16"), C: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            (a, b, values), scores, acc = tiles(3), accumulator(), accumulator()
            peak, weights = T.alloc_fragment((64,), "float32"), T.alloc_fragment((64, 64), "float16")
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, scores, clear_accum=True)
                T.reduce_max(scores, peak, dim=1)
                for i, j in T.Parallel(64, 64):
                    scores[i, j] -= peak[i]
                T.cumsum(b, dim=0)
                T.copy(scores, weights)
                T.copy(A[0, k * 64], values)
                T.gemm(weights, values, acc)
            T.copy(acc, C)

    a, b, c = halves(64, steps * 64), halves(steps * 64, 64), poisoned(64, 64)
    arch.run(main, a, b, c)
    lefts = a.float().view(64, steps, 64).transpose(0, 1)
    scores = lefts @ b.float().view(steps, 64, 64)
    assert_equal(c, ((scores - scores.amax(2, keepdim=True)) @ lefts).sum(0))
