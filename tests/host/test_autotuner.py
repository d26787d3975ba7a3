import math
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from host_kernels import add_in_place, scale

import pytile
import pytile.language as T
import pytile.testing
from pytile.autotuner import AutoTuner, TuningError, search, set_autotune_inputs, trials
from pytile.autotuner.winners import _Fingerprints
from pytile.runtime import cache, devices

BLOCKS = [{"block": 16}, {"block": 64}, {"block": 32}]


@pytest.fixture(autouse=True)
def no_winners():
    for path in cache.folder().glob("tuned/*"):
        path.unlink()


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "current_capability", lambda: None)


@pytest.fixture
def gpu(no_gpu, monkeypatch):
    """A make-believe GPU that runs kernels simulated. One takes a millisecond for each block, and a reference 9."""
    gpu = SimpleNamespace(name="Mock", multi_processor_count=2, timed=[], is_idle=True)

    def do_bench(run, *_, **options):
        if not isinstance(run.func, pytile.JITKernel):
            return 9
        run()
        gpu.timed.append((run.func, options))
        return getattr(run.func.program.launches[0].grid[0], "value", 1)

    monkeypatch.setattr(trials, "do_bench", do_bench)
    monkeypatch.setattr(search, "device_of", lambda *_: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(query=lambda: gpu.is_idle))
    return gpu


def tuned(configs=BLOCKS, factory=scale, out_idx=-1, **options):
    return pytile.autotune(configs=configs, **options)(pytile.jit(factory, out_idx=out_idx))


def test_the_fastest_right_one_wins_and_the_dropped_are_explained(gpu, caplog, capsys):
    configs = [{"block": 16}, {"threads": 4096}, {"block": 64, "factor": 3}, {"block": 32}]
    result = AutoTuner.from_kernel(scale, configs).set_compile_args(-1).set_profile_args(ref_prog=lambda x: 2 * x).run()
    assert (result.config, result.latency, result.ref_latency) == ({"block": 32}, 2, 9)
    assert result.kernel.config == result.config and result.kernel(torch.ones(64)).tolist() == [2] * 64
    assert [config for config, _ in result.dropped] == configs[1:3]
    assert "host_kernels.py:" in result.dropped[0][1] and "result 0 is wrong" in result.dropped[1][1]
    assert "dropped 2 of 4" in caplog.text and result.dropped[0][1] in caplog.text
    assert "the fastest of 2 is {'block': 32}" in capsys.readouterr().err


def test_a_winner_is_reused_until_something_changes(gpu):
    def searches(function, **arguments):
        gpu.timed.clear()
        function(**arguments)
        return bool(gpu.timed)

    def capturing(factor):
        return lambda block: scale(block=block, factor=factor)

    function = tuned()
    assert searches(function) and not searches(function) and not searches(tuned())
    assert (function().config, tuned()().latency) == ({"block": 64}, 1)
    assert not searches(tuned(factory=capturing(2)))
    assert searches(tuned(factory=capturing(3)))
    assert searches(tuned(BLOCKS[::-1]))
    assert searches(tuned([config | {"pass_configs": {"tl.disable_wgmma": True}} for config in BLOCKS]))
    for path in cache.folder().glob("tuned/*"):
        path.write_bytes(path.read_bytes().replace(b'"position": 1', b'"position": 0'))
    assert searches(tuned())
    gpu.name = "Another"
    assert searches(tuned())


def test_a_key_is_the_same_in_another_process():
    code = "import host_kernels as k, pytile.autotuner.winners as w; print(w._Fingerprints().of(k.scale()))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, text=True)
    assert printed.strip() == _Fingerprints().of(scale())


def test_a_kept_winner_must_agree_with_the_present_reference(gpu):
    configs = [{"block": 64, "factor": 3}, {"block": 32}]
    assert tuned(configs, ref_prog=lambda x: 3 * x)().config == configs[0]
    assert tuned(configs, ref_prog=lambda x: 2 * x)().config == configs[1]


def test_the_caller_fixes_some_parameters_or_all(gpu):
    function = tuned([{"block": 16}, {"block": 64}, {"block": 16, "threads": 64}])
    assert function(64, 16, threads=32).config is None and not gpu.timed
    assert function(threads=32).config == {"block": 64, "threads": 32}
    assert len(gpu.timed) == 2
    assert function(64, 32).config == {"block": 32}


def test_do_not_specialize_shares_the_winner_but_not_the_kernel(gpu):
    function = tuned(lambda **_: BLOCKS, do_not_specialize=["factor"])
    function(factor=2)
    assert function(factor=3)(torch.ones(64)).tolist() == [3] * 64
    assert len(gpu.timed) == 3


def test_scalar_inputs_need_real_values_whatever_is_cached(gpu):
    function, x = tuned(factory=add_in_place, out_idx=None), torch.zeros(64)
    with set_autotune_inputs(x, 1.0):
        assert function().config == {"block": 64}
    assert not x.any()
    for again in (function, tuned(factory=add_in_place, out_idx=None)):
        with pytest.raises(ValueError, match=r"(?s)scalar input amount.*set_autotune_inputs"):
            again()
    assert function(block=16).config is None
    supplied = tuned(factory=add_in_place, out_idx=None, supply_prog=lambda params: [torch.zeros(params[0].shape), 1.0])
    assert supplied().config == {"block": 64}


def test_an_eager_function_is_tuned_on_its_first_arguments(gpu):
    @pytile.autotune(configs=[{"block": 32}, {"block": 64}], ref_prog=lambda x, amount: x + amount)
    @pytile.jit
    def add(X, amount: T.float32, block):
        n = T.const("n")
        X: T.Tensor((n,), "float32")
        with T.Kernel(T.ceildiv(n, block), threads=32) as tile:
            for i in T.Parallel(block):
                X[tile * block + i] += amount

    x = torch.zeros(64)
    add(x, 1.0)
    add(x, amount=2.0)
    assert x.tolist() == [3] * 64 and len(gpu.timed) == 2
    assert add.compile(x, 1.0).config == {"block": 64}
    with pytest.raises(ValueError, match="scalar input amount"):
        add.compile(n=64)


def test_early_stop_times_the_slow_briefly(gpu):
    tuned([{"block": 64}, {"block": 16}], early_stop=True)()
    assert ["n_repeat" in options for _, options in gpu.timed] == [True, False, True]


def test_a_hang_or_a_dead_gpu_names_its_configuration(gpu, monkeypatch):
    gpu.is_idle = False
    with pytest.raises(TuningError, match=r"after {'block': 16}: it is still running after 0 s"):
        tuned(timeout=0)()

    def fail():
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(torch.cuda, "current_stream", fail)
    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    with pytest.raises(TuningError, match=r"after {'block': 16}: an illegal"):
        tuned()()


def test_without_a_gpu_the_first_that_works_is_taken(no_gpu, caplog):
    configs = [{"threads": 4096}, {"block": 64, "factor": 3}, {"block": 16}, {"block": 64}]
    kernel = tuned(configs, ref_prog=lambda x: 2 * x)()
    assert kernel.config == {"block": 16} and math.isnan(kernel.latency)
    assert "no GPU" in caplog.text and not list(cache.folder().glob("tuned/*"))
    with pytest.raises(TuningError, match=r"(?s)no configuration of scale works.*4096.*result 0 is wrong"):
        tuned(configs[:2], ref_prog=lambda x: 2 * x)()


def test_mistakes(no_gpu):
    for configs, message in (([], "one or more dicts"), ({"block": [1]}, "dicts"), ([{"blok": 1}], "'blok'")):
        with pytest.raises(ValueError, match=message):
            tuned(configs)()
    with pytest.raises(ValueError, match="run-time size n"):
        tuned()(T.dynamic("n"))
    with pytest.raises(ValueError, match=r"above @pytile\.jit"):
        pytile.autotune(configs=BLOCKS)(scale)
    with pytest.raises(ZeroDivisionError):
        tuned(ref_prog=lambda x: 1 / 0)()


@pytile.testing.requires_cuda
def test_on_a_gpu(capsys):
    configs = [{"block": 32}, {"block": 2048, "threads": 256, "factor": 3}, {"block": 1024, "threads": 256}]
    first, again = (tuned(configs, ref_prog=lambda x: 2 * x, warmup=1, rep=5)(2**24) for _ in range(2))
    assert first.config == again.config == configs[2]
    assert 0 < first.latency == again.latency < 3 * first.ref_latency
    assert capsys.readouterr().err.count("the fastest of 2") == 1
