"""What each pass of the schedule phase does by itself, and the reason that the plan gives for each refusal."""

from dataclasses import replace

import pytest

import pytile
import pytile.language as T
from pytile import passes
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Arrive, AwaitPhase, For, Gemm, Invoke, Parallel, Split, TmaCopy, Wait
from pytile.jit.pass_configs import read_switches
from pytile.passes.tma import loaded_tile
from pytile.targets import TARGETS
from tests.passes.harness import every, leaves_alone, only, refusal, run_pass, runs

pytestmark = pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")

SMALL = replace(TARGETS["sm_90a"], sm_count=2)


def gemm(rows=4, columns=2, bm=128, bn=128, stages=3, threads=128, out="float16", span=lambda row: (16,)):
    Left, Right = T.Tensor((rows * bm, 1024), "float16"), T.Tensor((columns * bn, 1024), "float16")

    @T.prim_func
    def main(A: Left, B: Right, C: T.Tensor((rows * bm, columns * bn), out)):
        with T.Kernel(columns, rows, threads=threads) as (col, row):
            a, b = T.alloc_shared((bm, 64), "float16"), T.alloc_shared((bn, 64), "float16")
            acc, staged = T.alloc_fragment((bm, bn), "float32"), T.alloc_shared((bm, bn), out)
            T.clear(acc)
            for k in T.Pipelined(*span(row), num_stages=stages):
                T.copy(A[row * bm, k * 64], a)
                T.copy(B[col * bn, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, staged)
            T.copy(staged, C[row * bm, col * bn])

    return main


def chained(stages=2, has_barrier=False):
    Rows = T.Tensor((512, 64), "float16")

    @T.prim_func
    def main(Q: Rows, K: Rows, V: Rows, Out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            q, k, v = (T.alloc_shared((64, 64), "float16") for _ in "qkv")
            scores, weights, acc = (T.alloc_fragment((64, 64), it) for it in ("float32", "float16", "float32"))
            T.copy(Q[0, 0], q)
            T.clear(acc)
            for n in T.Pipelined(8, num_stages=stages):
                T.copy(K[n * 64, 0], k)
                T.copy(V[n * 64, 0], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    scores[i, j] = T.exp2(scores[i, j])
                T.copy(scores, weights)
                T.gemm(weights, v, acc)
                if has_barrier:
                    T.sync_threads()
            T.copy(acc, Out)

    return main


def remarks_on(function, optimization, target=SMALL, **settings):
    (launch,) = pytile.JITKernel(function, target=target, **settings).program.launches
    return [it for it in launch.remarks if it.optimization == optimization]


def test_add_threads_doubles_a_block_whose_fragments_would_spill():
    assert run_pass(passes.add_threads, gemm(bn=256)).after.threads == 256
    assert leaves_alone(passes.add_threads, gemm(bn=128))


def test_select_tma_stores_takes_the_copy_of_a_shared_tile():
    store = only(TmaCopy, run_pass(passes.select_tma_stores, gemm(), SMALL).after)
    assert (store.src.buffer.name, store.dst.buffer.name, store.map.box) == ("staged", "C", (128, 64))
    assert leaves_alone(passes.select_tma_stores, gemm(), "sm_80")


def test_plan_schedule_chooses_everything_for_a_large_gemm():
    plan = run_pass(passes.plan_schedule, gemm(bn=256, stages=4, threads=256), SMALL).after.plan
    (pipeline,), (epilogue,) = plan.producer.pipelines, plan.epilogues.values()
    assert [(it.tile.name, it.tma.multicast) for it in pipeline.loads] == [("a", False), ("b", True)]
    assert (pipeline.depth, plan.producer.registers, plan.persistent, epilogue.is_overlapped) == (
        4,
        (232, 40),
        True,
        True,
    )


def test_plan_schedule_gives_up_what_does_not_fit_and_says_by_how_much():
    function = gemm(bn=192, stages=5, threads=256, out="float32")
    (remark,) = remarks_on(function, Optimization.PERSISTENT)
    assert not remark.is_applied and f"{5 * 320 * 128 + 8 * 4096 + 88:,} bytes of shared memory" in remark.reason
    assert "stages included" in refusal(passes.plan_schedule, gemm(stages=8), SMALL)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_plan_schedule_fixes_the_shared_memory_and_nothing_is_lowered_twice(monkeypatch, target):
    calls, function = [], gemm(rows=512, bn=256, stages=2, threads=256, out="int8" if target == "gfx942" else "float32")
    planned = run_pass(passes.plan_schedule, function, target).after.shared_bytes

    def counted(kernel, setting):
        calls.append(kernel)
        return kernel

    monkeypatch.setattr(passes, "PASSES", (counted, *passes.PASSES))
    assert pytile.JITKernel(function, target=target).program.launches[0].shared_bytes == planned and len(calls) == 1


@pytest.mark.parametrize(
    ("span", "rises"),
    [
        pytest.param(lambda row: (16,), False, id="even"),
        pytest.param(lambda row: (2 * row + 2,), True, id="causal"),
        pytest.param(
            lambda row: (T.max(0, (row * 128 - 150) // 48), T.ceildiv(row * 128 + 128, 48)), True, id="window"
        ),
        pytest.param(lambda row: (T.if_then_else(row > 1, row - 1, 0), row + 1), True, id="window by a select"),
        pytest.param(lambda row: (T.max(0, 2 * row - 1), T.min(8, 2 * row + 6)), False, id="window mostly ahead"),
        pytest.param(lambda row: (T.max(0, 2 * row - 3), 16), False, id="window with no end"),
    ],
)
def test_rasterize_gives_each_tile_to_one_block(span, rises):
    before, after = run_pass(passes.rasterize, gemm(span=span), SMALL, persistent=False)
    first = every(Parallel, after)[0]
    tiles = [
        tuple(runs(first, replace(after, threads=1), {after.blocks[0]: block})[0][it] for it in before.blocks[:2])
        for block in range(8)
    ]
    assert sorted(tiles) == [(col, row) for col in range(2) for row in range(4)]
    assert (tiles[0][1] == 3) == rises  # the longest first


def test_specialize_warps_moves_the_loads_to_a_producer():
    after = run_pass(passes.specialize_warps, gemm(), SMALL).after
    split = only(Split, after)
    assert (split.boundary, after.threads) == (128, 160)
    assert [it.src.buffer.name for it in every(TmaCopy, split.upper)] == ["A", "B"] and not every(Gemm, split.upper)
    mainloop = only(For, split.lower, stages=3)
    assert [type(it) for it in mainloop.body if isinstance(it, AwaitPhase | Gemm | Arrive)] == [
        AwaitPhase,
        Gemm,
        Arrive,
    ]
    assert leaves_alone(passes.specialize_warps, gemm(), SMALL, warp_specialization=False)


def test_prefetch_loads_runs_all_stages_but_one_ahead():
    after = run_pass(passes.prefetch_loads, gemm(stages=4), "sm_80").after
    prologue, mainloop = every(For, after)
    assert prologue.extent.value == 3 and only(Wait, mainloop).pending == 2
    assert [loaded_tile(it).static_shape for it in every(Parallel, mainloop, deferred=True)] == [(4, 128, 64)] * 2
    assert leaves_alone(passes.prefetch_loads, gemm(stages=1), "sm_80")


def test_prefetch_loads_goes_through_registers_on_amd():
    mainloop = only(For, run_pass(passes.prefetch_loads, gemm(threads=256), "gfx942").after)
    stored = [it.body[-1].buffer for it in every(Parallel, mainloop)]
    assert [it.scope for it in stored] == ["shared", "shared", "fragment", "fragment"]


def test_pipeline_loops_delays_the_second_gemm_by_an_iteration():
    after = run_pass(passes.pipeline_loops, chained(), SMALL).after
    assert [it.c.buffer.name for it in every(Gemm, after)] == ["scores", "scores", "acc", "acc"]
    steady = only(For, after, stages=2)
    assert [type(it) for it in steady.body if isinstance(it, Gemm | Parallel)] == [Gemm, Gemm, Parallel, Parallel]


def test_pipeline_loops_releases_a_stage_an_iteration_late():
    assert only(Arrive, run_pass(passes.pipeline_loops, gemm(), SMALL).after, is_late=True).releases
    assert leaves_alone(passes.pipeline_loops, gemm(threads=256), SMALL)


def test_expand_epilogues_stores_subtiles_by_each_warp():
    after = run_pass(passes.expand_epilogues, gemm(), SMALL, persistent=False).after
    store = only(TmaCopy, after, barrier=None)
    assert store.leader_step == 32 and store.map.box == (16, 64) and only(Invoke, after, name="store_subtile")
    assert leaves_alone(passes.expand_epilogues, gemm(out="int8"), SMALL)


@pytest.mark.parametrize(
    ("optimization", "function", "reason"),
    [
        (Optimization.MORE_THREADS, gemm(bm=64, bn=512, stages=2), "no rows of a gemm"),
        (Optimization.WARP_SPECIALIZATION, gemm(bm=64, threads=64), "multiple of 128"),
        (Optimization.PREFETCH, gemm(bm=64, threads=64, stages=1), "one stage"),
        (Optimization.PERSISTENT, gemm(rows=128, span=lambda row: (2 * row + 2,)), "uneven"),
        (Optimization.MORE_STAGES, gemm(), "more blocks than"),
        (Optimization.TMA_EPILOGUE, gemm(out="int8"), "16 bits"),
        (Optimization.LATE_STORES, gemm(), "estimated before the build"),
        (Optimization.OVERLAP, chained(stages=1), "at least 2 stages"),
        (Optimization.OVERLAP, chained(has_barrier=True), "the barrier at line"),
        (Optimization.LATE_WAITS, gemm(stages=2), "at least 3 stages"),
    ],
)
def test_a_refusal_says_why(optimization, function, reason):
    (remark, *_) = remarks_on(function, optimization)
    assert not remark.is_applied and reason in remark.reason


@pytest.mark.parametrize(
    "name",
    [
        "deeper_rings",
        "persistent",
        "multicast",
        "streamed_stores",
        "late_stores",
        "block_order",
        "overlap",
        "late_waits",
    ],
)
def test_a_schedule_that_is_switched_off_says_so(name):
    configs = {f"pytile.disable_{name}": True}
    (field,) = read_switches(configs)
    (remark,) = remarks_on(gemm(), Optimization[field.upper()], pass_configs=configs)
    assert (remark.is_applied, remark.reason) == (False, SWITCHED_OFF)


def test_plan_schedule_refuses_no_kernel_that_fits_with_its_tensor_memory_barriers():
    function, settings = gemm(), {"pass_configs": {"tl.disable_warp_specialized": True}}
    needed = pytile.JITKernel(function, target="sm_100a", **settings).program.launches[0].shared_bytes
    exact = replace(TARGETS["sm_100a"], shared_bytes=3 * 2 * 128 * 64 * 2 + 32)  # the stages, and two barriers
    assert pytile.JITKernel(function, target=exact, **settings).program.launches[0].shared_bytes <= needed
