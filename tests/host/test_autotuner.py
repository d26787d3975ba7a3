import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from host_kernels import add_in_place, scale

import pytile
import pytile.language as T
import pytile.testing
from pytile.autotuner import AutoTuner, TuningError, keys, set_autotune_inputs
from pytile.autotuner.fingerprints import fingerprint
from pytile.runtime import cache, cache_space

pytestmark = pytest.mark.usefixtures("no_winners")

BLOCKS = [{"block": 16}, {"block": 64}, {"block": 32}]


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
    assert searches(tuned(factory=capturing(2))) and searches(tuned(factory=capturing(3)))
    assert not searches(tuned(factory=capturing(2)))
    assert searches(tuned(), n=128) and not searches(tuned())
    assert searches(tuned(BLOCKS[::-1]))
    assert searches(tuned([config | {"pass_configs": {"tl.disable_wgmma": True}} for config in BLOCKS]))
    gpu.name = "Another"
    assert searches(tuned())


def stored_kernel(n, block, dtype):
    @T.prim_func
    def main(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=block) as tile:
            for i in T.Parallel(block):
                Y[tile * block + i] = STORED.factor * X[tile * block + i]

    return main


# As a user has it on disk. Never edit the name, the text, or the kernel and the call that they belong to.
FORMAT_1_NAME = "stored_kernel-285101e3079ddbaac388458d3deaefcb.json"
FORMAT_1 = """{
  "format": 1,
  "pytile": "0.0.1",
  "fingerprint": "5d0c7a1b8e6f4d3c2b1a09f8e7d6c5b4a39281706f5e4d3c2b1a0918f7e6d5c4",
  "config": {"block": 32},
  "position": 0,
  "latency": 0.25,
  "ref_latency": null,
  "dropped": [[2, "too many threads"]]
}
"""


class STORED:
    factor = 2


def call_with_stored(text=None):
    if text is not None:
        (cache.folder() / "tuned").mkdir(parents=True, exist_ok=True)
        (cache.folder() / "tuned" / FORMAT_1_NAME).write_text(text)
    function = pytile.jit(stored_kernel, out_idx=-1, target="sm_80")
    return pytile.autotune(configs=[{"block": 32}, {"block": 64}, {"block": 4096}])(function)(128, dtype=T.float32)


def test_a_winner_of_format_1_outlives_its_release_and_the_cache(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "0")
    kernel = call_with_stored(FORMAT_1)
    assert (kernel.config, kernel.latency, kernel.ref_latency) == ({"block": 32}, 0.25, None)
    assert kernel(torch.ones(128)).tolist() == [2] * 128
    cache_space.clear(tmp_path)
    assert call_with_stored().latency == 0.25 and not gpu.timed
    assert json.loads((tmp_path / "tuned" / FORMAT_1_NAME).read_text()).keys() == json.loads(FORMAT_1).keys()


def test_a_change_that_only_the_trace_shows_tunes_again(gpu, monkeypatch):
    call_with_stored(FORMAT_1)
    monkeypatch.setattr(STORED, "factor", 3)
    assert call_with_stored().config == {"block": 64}


@pytest.mark.parametrize(
    "changes",
    [
        {"format": 2},
        {"position": 1},
        {"position": -3},
        {"position": "0"},
        {"latency": None},
        {"dropped": [[3, "no such candidate"]]},
        {"position": 2, "config": {"block": 4096}},  # whole, but it does not compile
        FORMAT_1[:100],
        "[]",
    ],
    ids=lambda changes: str(changes)[:30],
)
def test_a_stored_winner_that_cannot_be_used_is_replaced(gpu, changes):
    text = changes if isinstance(changes, str) else json.dumps(json.loads(FORMAT_1) | changes)
    assert call_with_stored(text).config == {"block": 64} and len(gpu.timed) == 2
    assert call_with_stored().config == {"block": 64} and len(gpu.timed) == 2


def test_values_are_described_alike_in_every_release():
    policy, switches = T.GemmWarpPolicy.FullRow, {pytile.PassConfigKey.TL_DISABLE_WGMMA: True}
    values = [T.float16, torch.float16, T.dynamic("n"), T.exp, T, policy, switches, {2, 1}, 0.5, torch.ones(2, 3)]
    assert json.loads(json.dumps(keys.described([*values, object()]))) == [
        *("float16", "torch.float16", None, "exp", None, "FullRow", {"tl.disable_wgmma": True}, [1, 2], "0.5"),
        *([[2, 3], [3, 1], "torch.float32"], ["object", {}]),
    ]


class Layer:
    def __init__(self, n, **notes):
        self.n, self.notes = n, notes
        self.itself, self.weights = self, torch.eye(2).to_sparse()

    def kernel(self, block):
        return stored_kernel(self.n, block, "float32")


def kernel_of(layer, block):
    return layer.kernel(block)


@pytest.mark.parametrize("spell", [lambda layer: (layer.kernel,), lambda layer: (kernel_of, layer)])
def test_an_object_counts_by_its_fields_and_not_by_what_no_trace_shows(gpu, monkeypatch, spell):
    def searches(layer):
        factory, *arguments = spell(layer)
        gpu.timed.clear()
        pytile.autotune(configs=[{"block": 32}, {"block": 64}])(pytile.jit(factory, out_idx=-1))(*arguments)
        return bool(gpu.timed)

    assert searches(Layer(128)) and searches(Layer(256))
    assert not searches(Layer(128, log="elsewhere"))
    monkeypatch.setattr(pytile.version, "__version__", "99")
    assert not searches(Layer(128)) and not searches(Layer(256)) and searches(Layer(512))


def test_a_fingerprint_is_the_same_in_another_process():
    code = "import host_kernels as k, pytile.autotuner.fingerprints as f; print(f.fingerprint(k.scale()))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, text=True)
    assert printed.strip() == fingerprint(scale())


def test_a_winner_that_was_stored_for_sm_80_serves_the_same_gpu_as_sm_86(gpu, monkeypatch):
    for target in ("sm_80", "sm_86"):
        monkeypatch.setenv("PYTILE_TARGET", target)
        gpu.timed.clear()
        assert tuned()().target.name == target
    assert not gpu.timed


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


def test_a_value_for_a_parameter_in_do_not_specialize_only_completes_the_call(gpu):
    function = tuned(do_not_specialize=["block"])
    kernel = function(block=16)
    assert kernel.config == {"block": 64} and len(gpu.timed) == 3
    assert function(block=32, __return_kernel=True) is kernel and len(gpu.timed) == 3
    assert function(128, 16).program.launches[0].grid[0].value == 2


def test_a_shared_winner_that_does_not_fit_starts_a_search_for_that_call(gpu):
    def reverse(width, rows):
        @T.prim_func
        def main(X: T.Tensor((64, width)), Y: T.Tensor((64, width))):
            with T.Kernel(64 // rows, threads=128) as tile:
                x = T.alloc_shared((rows, width), "float32")
                T.copy(X[tile * rows, 0], x)
                for i, j in T.Parallel(rows, width):
                    Y[tile * rows + i, j] = x[i, width - 1 - j]

        return main

    function = tuned([{"rows": 64}, {"rows": 4}], reverse, do_not_specialize=["width"])
    assert [function(width).config["rows"] for width in (32, 1024, 32, 1024)] == [64, 4, 64, 4]
    assert len(gpu.timed) == 3
    x = torch.randn(64, 1024)
    assert torch.equal(function(1024)(x), x.flip(1))
    with pytest.raises(TuningError, match="no configuration"):
        function(2**15)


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
    # The first loses by far more than other workers' turns on the GPU could make up.
    configs = [{"block": 1}, {"block": 2048, "threads": 256, "factor": 3}, {"block": 1024, "threads": 256}]
    first, again = (tuned(configs, ref_prog=lambda x: 2 * x, warmup=1, rep=50)(2**25) for _ in range(2))
    assert first.config == again.config == configs[2]
    assert 0 < first.latency == again.latency and first.ref_latency > 0
    assert capsys.readouterr().err.count("the fastest of 2") == 1
