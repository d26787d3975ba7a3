"""Tuning with no list of configurations, and the agreement of candidates that have no reference."""

import inspect
import json
import linecache
import math
import os
import subprocess
import sys
import time

import pytest
import torch
from host_kernels import scale
from torch._subclasses.fake_tensor import FakeTensorMode

import pytile
import pytile.language as T
import pytile.testing
from pytile.analysis.coverage import coverage
from pytile.analysis.indexing import index_tensors
from pytile.autotuner import TuningError, guided, ranking, sandbox, set_autotune_inputs, trials
from pytile.autotuner.candidates import Call, Candidate
from pytile.autotuner.options import Options
from pytile.autotuner.roles import Role
from pytile.autotuner.surrogate import most_promising
from pytile.autotuner.survey import Survey, first_trace
from pytile.autotuner.wanted import Wanted
from pytile.jit import programs
from pytile.jit.workers import Worker, WorkerError
from pytile.runtime import cache
from pytile.targets import TARGETS

pytestmark = pytest.mark.usefixtures("no_winners")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name, value in {"_MOST_WORKERS": 1, "_RATINGS": 12, "_STEPS": 1, "_PATIENCE": 3}.items():
        monkeypatch.setattr(guided, name, value)


def tuned(factory, *names, out_idx=-1, **options):
    return pytile.autotune(*names, **options)(pytile.jit(factory, out_idx=out_idx))


def matmul(n, a, b, c, d, e, f, g):
    """The names say nothing: a and b are extents, c stages, d warps, e splits, f a flag and g a group of blocks."""
    assert c <= 8

    @T.prim_func
    def main(X: T.Tensor((n, n), "float16"), Y: T.Tensor((n, n), "float16"), Z: T.Tensor((n, n), "float32")):
        with T.Kernel(T.ceildiv(n, a), n // 64, e, threads=32 * d) as (row, col, part):
            x, y = T.alloc_shared((a, b), "float16"), T.alloc_shared((b, 64), "float16")
            acc = T.alloc_fragment((a, 64), "float32")
            T.use_swizzle(g)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(n, b * e), num_stages=c):
                T.copy(X[row * a, (k * e + part) * b], x)
                T.copy(Y[(k * e + part) * b, col * 64], y)
                T.gemm(x, y, acc, policy=T.GemmWarpPolicy.FullRow if f else T.GemmWarpPolicy.Square)
            T.atomic_add(Z[row * a, col * 64], acc)

    return main


def test_roles_come_from_the_trace_and_not_from_names():
    call = Call(matmul, {}, lambda it: Candidate(it, {}, None, lambda: matmul(4096, **it), None), None)
    wanted = Wanted(dict.fromkeys("abcdefg"))
    space = Survey(call, wanted, first_trace(call, wanted)[0], {}, TARGETS["sm_90a"], Options()).space
    a, _, _, d, e, f, _ = space.parameters
    roles = [Role.GEMM_EXTENT, Role.GEMM_EXTENT, Role.STAGES, Role.THREADS, Role.SPLITS, None, Role.OTHER]
    assert [it.role for it in space.parameters] == roles
    assert {80, 96, 192} <= {*a.values} and {4, 8, 12} <= {*d.values} and {1, 4, 264} <= {*e.values}
    assert [bool(it) for it in f.values] == [False, True]


def test_what_cannot_fit_is_not_built_and_the_compilers_choices_are_tried(gpu, monkeypatch):
    def do_bench(run, *_, **options):
        gpu.timed.append(run.func)
        return 1 if run.func.pass_configs.get("tl.disable_warp_specialized") else 2

    rated, rate = [], ranking.Ranking._add
    monkeypatch.setattr(ranking.Ranking, "_add", lambda self, *it: rated.append(it[0]) or rate(self, *it))
    monkeypatch.setattr(trials, "do_bench", do_bench)
    monkeypatch.setattr(trials.Trials, "run_first", lambda *_: None)
    function = pytile.autotune(a=[64, 2048], c=[2, 3], skip_check=True)(pytile.jit(matmul, target="sm_90a"))
    kernel = function(256, b=64, d=4, e=1, f=0, g=4)
    assert kernel.config["a"] == 64 and kernel.config["pass_configs"] == {"tl.disable_warp_specialized": True}
    assert {it.positions[0] for it in rated} == {0}
    assert not any(it.pass_configs.get("pytile.disable_multicast") for it in gpu.timed)  # it never applied


def floored(n, block):
    @T.prim_func
    def main(X: T.Tensor((n,)), Y: T.Tensor((n,))):
        with T.Kernel(n // block, threads=32) as tile:
            for i in T.Parallel(block):
                Y[tile * block + i] = 2 * X[tile * block + i]

    return main


def row_sums(n, block=16):
    @T.prim_func
    def main(X: T.Tensor((4, n)), Y: T.Tensor((4,))):
        with T.Kernel(4, threads=32) as row:
            x, total = T.alloc_fragment((block,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[row, 0:block], x)
            T.reduce_sum(x, total, dim=0)
            Y[row] = total[0]

    return main


def grouped(block, step=1):
    """Right only if `block` divides 16, which no bound on an index shows."""

    @T.prim_func
    def main(X: T.Tensor((96,)), Scale: T.Tensor((6,)), Y: T.Tensor((96,))):
        with T.Kernel(T.ceildiv(96, block), threads=32 * step) as tile:
            for i in T.Parallel(block):
                Y[tile * block + i] = X[tile * block + i] * Scale[(tile * block + i // 16 * 16) // 16]

    return main


def test_a_winner_is_stored_and_found_with_no_search(gpu, monkeypatch, capsys):
    kernel, x = tuned(floored, "block")(100), torch.randn(100)
    assert kernel.config["block"] in (25, 50, 100) and torch.equal(kernel(x), 2 * x)
    assert all(100 % it.program.launches[0].grid[0].value == 0 for it, _ in gpu.timed)
    assert "floored: timed" in capsys.readouterr().err
    (file,) = cache.folder().glob("tuned/*")
    assert json.loads(file.read_text())["config"] == kernel.config
    monkeypatch.setattr(guided, "Pool", None)
    again = tuned(floored, "block")(100)
    assert (again.config, again.latency) == (kernel.config, kernel.latency)


def test_a_fast_tile_that_is_wrong_loses_even_if_the_call_has_only_zeros(gpu):
    x, factors = torch.randn(96), torch.randn(6)
    with set_autotune_inputs(torch.zeros(96), torch.zeros(6)):
        kernel = tuned(grouped, block=[8, 16, 24])()
    assert kernel.config == {"block": 16} and torch.equal(kernel(x, factors), x * factors.repeat_interleave(16))


def test_without_a_gpu_a_named_tile_holds_its_row_whatever_the_default(no_gpu, caplog):
    kernel, x = tuned(row_sums, "block")(100), torch.randn(4, 100)
    torch.testing.assert_close(kernel(x), x.sum(1))
    assert math.isnan(kernel.latency) and "the model's first choice" in caplog.text
    assert tuned(row_sums, configs=[{"block": 64}, {"block": 128}])(100).config == {"block": 128}


def test_without_a_gpu_the_simulator_settles_who_is_right(no_gpu):
    with pytest.raises(TuningError, match=r"(?s){'factor': 3.0} and {'factor': 4.0} give different results.*`assert`"):
        tuned(scale, factor=[3.0, 4.0], block=[32])()
    assert tuned(scale, factor=[3.0, 4.0], ref_prog=lambda x: 4 * x)().config == {"factor": 4}


def test_an_eager_function_is_tuned_on_its_own_indices_but_not_on_fake_ones(gpu):
    @pytile.autotune
    @pytile.jit
    def gather(X, Index, block):
        n = T.dynamic("n")
        X: T.Tensor((32,), "float32")
        Index: T.Tensor((n,), "int32")
        Y = T.empty((n,), "float32")
        with T.Kernel(T.ceildiv(n, block), threads=32) as tile:
            for i in T.Parallel(block):
                Y[tile * block + i] = X[Index[tile * block + i]]
        return Y

    x, index = torch.randn(32), torch.randint(32, (50,), dtype=torch.int32)
    with FakeTensorMode() as mode, pytest.raises(ValueError, match="Index may hold indices"):
        gather(mode.from_tensor(x), mode.from_tensor(index))
    assert torch.equal(gather(x, index), x[index]) and torch.equal(gather(x, index[:7]), x[index[:7]])


def test_a_bare_decorator_leaves_what_is_no_tile_parameter(no_gpu):
    kernel = tuned(scale, skip_check=True)(threads=64)
    assert kernel.config.keys() == {"block"} and kernel(torch.ones(64)).tolist() == [2] * 64
    with pytest.raises(ValueError, match="floored needs n"):
        tuned(floored)()


def test_a_winner_is_not_reused_for_a_size_that_it_does_not_cover(gpu):
    function = tuned(floored, block=[16, 64], do_not_specialize=["n"])
    assert [function(n).config["block"] for n in (128, 256, 80, 128)] == [64, 64, 16, 64]
    with set_autotune_inputs(torch.ones(128)), pytest.raises(ValueError, match="depends on block and on a run-time"):
        tuned(floored, "block")(T.dynamic("n"))


def test_listed_candidates_must_agree(gpu, caplog):
    wrong = [{"block": 24, "step": 1}, {"block": 24, "step": 2}, {"block": 24, "step": 4}]
    assert tuned(grouped, configs=[*wrong, {"block": 8}, {"block": 16}])().config == {"block": 16}
    assert "its results differ from those of {'block': 8}" in caplog.text
    assert tuned(floored, configs=[{"block": 64}, {"block": 25}])(100).config == {"block": 25}
    assert tuned(scale, configs=[{"block": 64, "factor": 3}, {"block": 32}])().config == {"block": 32}  # the default
    undecided = [{"block": 64, "factor": 3}, {"block": 16}]
    assert tuned(scale, configs=undecided)().config == undecided[0]  # the author listed both
    assert "different results for {'block': 64, 'factor': 3} and {'block': 16}" in caplog.text


def test_a_bias_within_the_tolerance_tells_against_a_ragged_tile(gpu):
    def normalized(block):
        @T.prim_func
        def main(X: T.Tensor((4, 1000), "bfloat16"), Y: T.Tensor((4, 1000), "bfloat16")):
            with T.Kernel(T.ceildiv(1000, block), threads=32) as tile:
                for row, i in T.Parallel(4, block):
                    Y[row, tile * block + i] = X[row, tile * block + i] * (1000 / (T.ceildiv(1000, block) * block))

        return main

    assert tuned(normalized, configs=[{"block": 504}, {"block": 200}])().config == {"block": 200}


def noise(block):
    @T.prim_func
    def main(Y: T.Tensor((64,))):
        with T.Kernel(64 // block, threads=block) as tile:
            T.rng_init(1, seq=T.get_thread_binding())
            Y[tile * block + T.get_thread_binding()] = T.rng_rand_float()

    return main


def partial_sums(block):
    @T.prim_func
    def main(X: T.Tensor((64,)), Total: T.Tensor((1,)), Parts: T.Tensor((64 // block,))):
        with T.Kernel(64 // block, threads=32) as tile:
            x, total = T.alloc_fragment((block,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[tile * block], x)
            T.reduce_sum(x, total, dim=0)
            Parts[tile] = total[0]
            for i in T.Parallel(block):
                T.atomic_add(Total[0], x[i])

    return main


def quantized(block):
    """Some values round the other way."""

    @T.prim_func
    def main(X: T.Tensor((4096,)), Y: T.Tensor((4096,), "int32")):
        with T.Kernel(4096 // block, threads=32) as tile:
            for i in T.Parallel(block):
                Y[tile * block + i] = T.cast(X[tile * block + i] * (1e4 + block / 1e4), "int32")

    return main


def test_made_up_data_that_overflows_is_made_smaller(gpu):
    def unstable(block):
        @T.prim_func
        def main(X: T.Tensor((64,)), Y: T.Tensor((64,))):
            with T.Kernel(64 // block, threads=32) as tile:
                for i in T.Parallel(block):
                    Y[tile * block + i] = T.sqrt(1e-2 - X[0] * X[0] - X[1] * X[1]) * (2 if block == 64 else 1)

        return main

    torch.manual_seed(0)
    assert tuned(unstable, block=[16, 32, 64])().config == {"block": 32}


@pytest.mark.parametrize("factory", [noise, partial_sums, quantized])
def test_candidates_that_rightly_differ_are_kept(gpu, factory):
    assert tuned(factory, configs=[{"block": 32}, {"block": 64}])().config == {"block": 64}


def lookup(block):
    @T.prim_func
    def main(
        Index: T.Tensor((64,), "int32"),
        Length: T.Tensor((1,), "int64"),
        Kept: T.Tensor((64,), "int8"),
        Packed: T.Tensor((64,), "uint8"),
        Bias: T.Tensor((64,), "int32"),
        Table: T.Tensor((16,)),
        Y: T.Tensor((64,)),
    ):
        with T.Kernel(64 // block, threads=32) as tile:
            index = T.alloc_shared((block,), "int32")
            T.copy(Index[tile * block], index)
            for i in T.Parallel(block):
                at = tile * block + i
                Y[at] = Table[index[i]] + Table[Packed[at] >> 4] * (Packed[at] & 15) + Bias[at]
                for _ in T.serial(Length[0]):
                    Y[at] += T.if_then_else(Kept[at] > 0, 1.0, 0.0)

    return main


def test_indices_and_lengths_are_not_made_up(gpu, caplog):
    assert {it.name for it in index_tensors(lookup(32))} == {"Index", "Length", "Kept"}
    with pytest.raises(ValueError, match=r"(?s)Index may hold indices.*set_autotune_inputs"):
        tuned(lookup, "block")()
    assert tuned(lookup, configs=[{"block": 64}])().config and "Index may hold indices" in caplog.text  # as TileLang


def test_coverage_is_never_less_than_a_listing_of_the_accesses():
    for n, block in [(100, 7), (100, 25), (64, 128), (64, 16)]:
        found = coverage(floored(n, block), {})
        assert {it.covered for it in found.tensors.values()} == {len(range(n // block * block))} and not found.ragged
        assert bool(coverage(scale(n, block), {}).ragged) == bool(n % block)


def test_measurements_steer_the_ranking():
    places, estimates = [[at] for at in range(0, 40, 2)], [1 + at / 100 for at in range(20)]
    assert next(most_promising(places, estimates, {}, [])) == 0
    assert next(most_promising(places, estimates, {0: 1.5, 5: 1.5, 10: 1.5, 15: 1.0, 19: 1.5}, [])) in (14, 16)


def test_mistakes(no_gpu):
    for names, options, message in [
        (["blok"], {}, "'blok' is neither a parameter"),
        ([], {"warmpu": 3}, "'warmpu' is neither.*\n.*warmup"),
        ([], {"block": 64}, "block needs a list"),
        ([], {"block": range(1, 10**9)}, "1 to 1024 values"),
        *(([], {"budget": it}, "budget must be a number") for it in ("5", -1, math.nan)),
        ([], {"ref_prog": 3}, "must be a function"),
        (["pass_configs"], {}, "no values can be made up"),
        ([], {"rep": [1, 2]}, r"autotune\({'rep'"),
        ([[{"block": 1}]], {}, "configs="),
        (["block"], {"configs": [{}]}, "beside configs"),
        (["dtype"], {}, r"dtype=\[...\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            tuned(scale, *names, **options)()
    with pytest.raises(TuningError, match="cannot have threads=2048"):
        tuned(scale, threads=[2048, 4096])()
    with set_autotune_inputs(torch.ones(64).half()), pytest.raises(ValueError, match="X must have dtype float32"):
        tuned(scale, block=[16, 32])()
    unreadable = {"T": T}
    exec(compile(inspect.getsource(floored), "<nowhere>", "exec"), unreadable)
    with pytest.raises(pytile.errors.CompileError, match="source of `main` cannot be read"):
        tuned(unreadable["floored"], "block")(64)


def test_a_worker_that_hangs_or_dies_is_replaced():
    worker = Worker()
    with pytest.raises(WorkerError, match="stopped after"):
        worker.call(time.sleep, 60, timeout=0.1)
    with pytest.raises(WorkerError, match="ended"):
        worker.call(os._exit, 1)
    assert worker.call(os.getpid) != os.getpid()
    worker.stop()


def test_the_workers_run_the_passes_also_for_a_notebook(gpu, monkeypatch):
    text, cell = inspect.getsource(floored), {"T": T}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(text), None, text.splitlines(True), "<cell 1>"))
    exec(compile(text, "<cell 1>", "exec"), cell)
    monkeypatch.setattr(programs, "run_passes", None)
    assert tuned(cell["floored"], block=[32, 64])(64).config == {"block": 64}


def test_a_script_needs_no_main_guard(tmp_path):
    lines = "import math", "from pytile.jit.workers import Worker", "print(Worker().call(math.sqrt, 4))"
    (script := tmp_path / "script.py").write_text("\n".join(lines))
    assert subprocess.check_output([sys.executable, script], text=True, timeout=60) == "2.0\n"


def fragile(block):
    """It traps for one tile size, and never ends for another."""

    @T.prim_func
    def main(X: T.Tensor((4096,)), Y: T.Tensor((4096,))):
        with T.Kernel(4096 // block, threads=128) as tile:
            T.device_assert(block != 512 or X[0] > 9)
            while block == 1024 and T.atomic_load(X[0]) < 9:
                pass
            for i in T.Parallel(block):
                Y[tile * block + i] = 2 * X[tile * block + i]

    return main


def test_only_a_kernel_that_may_crash_or_hang_needs_a_sandbox():
    for function, is_risky in [(fragile(512), True), (fragile(1024), True), (row_sums(16), False)]:
        assert sandbox.needs_sandbox(pytile.compile(function), coverage(function, {})) == is_risky


@pytile.testing.requires_cuda
def test_a_candidate_that_crashes_or_hangs_leaves_the_gpu_usable():
    kernel, x = tuned(fragile, block=[256, 512, 1024], budget=60, timeout=3)(), torch.randn(4096, device="cuda")
    assert kernel.config == {"block": 256} and torch.equal(kernel(x), 2 * x)
