import math
import runpy
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from host_kernels import add_in_place, scale

import pytile
import pytile.language as T
import pytile.testing
from pytile import TensorSupplyType
from pytile.jit import KernelParam
from pytile.profiler import do_bench, timing
from pytile.profiler.inputs import generate
from pytile.runtime import devices

CPU = torch.device("cpu")


def test_params():
    n = T.dynamic("n")
    x, amount = pytile.compile(add_in_place(n)).params
    assert (x.name, repr(x.shape), x.torch_dtype(), x.is_scalar()) == ("X", "[n]", torch.float32, False)
    assert (amount.dtype, amount.shape, amount.is_scalar()) == ("float32", [], True)


def test_par_compile(caplog):
    functions = [scale(block=16), "no function", scale(block=64)]
    first, failed, last = pytile.par_compile(functions, -1, ignore_error=True, target="sm_80", num_workers=2)
    assert (first.prim_func, failed, last.prim_func, last.out_idx) == (functions[0], None, functions[2], [1])
    assert "kernel 1 did not compile" in caplog.text
    with pytest.raises(pytile.CompileError):
        pytile.par_compile(functions)


@pytest.mark.parametrize("supply", TensorSupplyType)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint32", "int64", "float8_e4m3", "bfloat16", "float64"])
def test_every_supply_makes_every_dtype(supply, dtype):
    tensor = generate(KernelParam(dtype, [50, 40]), supply, CPU, {})
    assert (tensor.shape, tensor.dtype) == ((50, 40), T.dtype(dtype).as_torch())
    values, name = tensor.double(), supply.name
    if name in ("Zero", "One"):
        assert values.unique().tolist() == [name == "One"]
    elif name == "Integer" or "float" not in dtype:
        assert values.unique().tolist() == {"bool": [0, 1], "uint": [0, 1, 2]}.get(dtype[:4], [-2, -1, 0, 1, 2])
    else:
        assert values.mean() == pytest.approx(-1 if name == "Normal" else 0, abs=0.1)
        assert (values.abs().max() <= 1) == (name in ("Uniform", "Auto"))


def test_made_up_tensors_follow_strides_and_run_time_sizes():
    n = T.dynamic("n")
    param = KernelParam("float32", [n + 1, 3], "A", strides=[8, 2])
    tensor = generate(param, TensorSupplyType.Auto, CPU, {"n": 4})
    assert (tensor.shape, tensor.stride()) == ((5, 3), (8, 2))
    with pytest.raises(ValueError, match="A depends on the run-time size n"):
        generate(param, TensorSupplyType.Auto, CPU, {})


def test_assert_allclose():
    profiler = pytile.compile(scale(), -1).get_profiler()
    profiler.assert_allclose(lambda x: x.mul_(2))
    assert profiler.run_once().shape == (64,)

    def wrong_at_five(x):
        return 2 * x + (torch.arange(64, device=x.device) == 5)

    profiler.assert_allclose(wrong_at_five, max_mismatched_ratio=0.02)
    for reference, message in (
        (wrong_at_five, r"wrong in 1 of 64 elements.*At \(5,\)"),
        (lambda x: 2 * x[None], "shape"),
        (lambda x: None, "gives 1 results, and the reference 0"),
    ):
        with pytest.raises(AssertionError, match=message):
            profiler.assert_allclose(reference)


def test_a_kernel_without_outputs_is_judged_by_what_it_writes():
    profiler, x = pytile.compile(add_in_place()).get_profiler(), torch.zeros(64)
    profiler.assert_allclose(lambda x, amount: x + amount, [x, 3.0])

    def in_place(x, amount):
        x += amount

    profiler.assert_allclose(in_place, [x, 3.0])
    with pytest.raises(AssertionError, match="wrong in 64"):
        profiler.assert_allclose(lambda x, amount: None, [x, 3.0])
    assert not x.any()
    with pytest.raises(ValueError, match="scalar amount"):
        profiler.run_once()


def test_without_a_gpu_times_are_nan(monkeypatch):
    monkeypatch.setattr(devices, "current_capability", lambda: None)
    assert math.isnan(pytile.compile(scale(), -1).get_profiler().do_bench())
    assert [math.isnan(time) for time in do_bench(lambda: None, quantiles=[0.1, 0.9])] == [True, True]
    with pytest.raises(ValueError, match="unknown backend 'clock'"):
        do_bench(lambda: None, backend="clock")


@pytest.mark.parametrize("backend", ["event", "cupti"])
def test_budgets_become_runs_and_the_flush_is_left_out(backend, monkeypatch):
    """On a make-believe GPU, where a flush takes 3 ms and the work is two kernels of 1 ms."""
    events = []

    def launch(name, microseconds):
        span = SimpleNamespace(start=now() * 1000, elapsed_us=lambda: microseconds)
        kind = torch.autograd.DeviceType.CUDA
        events.append(SimpleNamespace(name=name, time_range=span, device_type=kind, is_user_annotation=False))

    def now():
        return sum(event.time_range.elapsed_us() for event in events) / 1000

    class Event:
        def record(self):
            self.time = now()

        def elapsed_time(self, end):
            return end.time - self.time

    def profile(activities):
        start = len(events)
        return nullcontext(SimpleNamespace(events=lambda: events[start:]))

    scratch = SimpleNamespace(fill_=lambda _: launch("FillFunctor<c10::complex<float> >", 3000))
    monkeypatch.setattr(devices, "current_capability", lambda: (9, 0))
    monkeypatch.setattr(timing, "timing_event", Event)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: scratch)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.profiler, "profile", profile)
    assert do_bench(lambda: [launch("FillFunctor<float>", 1000), launch("main", 1000)], 10, 50, backend=backend) == 2
    assert sum(event.name == "main" for event in events) == 1 + 5 + 2 + 10


@pytile.testing.requires_cuda
def test_the_backends_agree_on_a_gpu():
    profiler = pytile.compile(scale(2**25, 1024, 256), -1).get_profiler()
    # The least of many, since other workers' kernels share the GPU.
    time = partial(profiler.do_bench, warmup=2, n_repeat=100, return_mode="min")
    times = [time(backend=backend) for backend in ("event", "cupti", "cudagraph")]
    assert 0.02 < min(times) <= max(times) < 1.5 * min(times)
    low, high = profiler.do_bench(n_warmup=1, n_repeat=9, quantiles=[0, 1])
    assert 0 < low <= high


def pretend_gpu(capability, monkeypatch):
    monkeypatch.setattr(devices, "current_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.version, "hip", "7.0" if isinstance(capability, str) else None)
    monkeypatch.setattr(torch.version, "cuda", None if isinstance(capability, str) else "13.0")


@pytest.mark.parametrize(
    ("capability", "runs"),
    [(None, []), ((8, 6), ["sm_80"]), ((9, 0), ["sm_80", "sm_90a"]), ((10, 0), ["sm_80"]), ("gfx90a", ["gfx90a"])],
)
def test_markers(capability, runs, monkeypatch):
    pretend_gpu(capability, monkeypatch)
    assert [name for name in ("sm_80", "sm_90a", "gfx90a") if not pytile.testing.requires_target(name).args[0]] == runs
    assert pytile.testing.requires_cuda_compute_version(9).args[0] == (capability in (None, (8, 6), "gfx90a"))
    assert pytile.testing.requires_cuda_compute_version(9, 0, "lt").args[0] == (capability != (8, 6))
    assert [pytile.testing.requires_package(name).args[0] for name in ("torch", "no_such.package")] == [False, True]


@pytest.mark.parametrize(
    ("capability", "present"),
    [((9, 0), "cuda"), ("gfx942", "rocm cdna"), ("gfx950", "rocm cdna gfx950"), ("gfx1151", "rocm rdna"), (None, "")],
)
def test_markers_of_a_family(capability, present, monkeypatch):
    pretend_gpu(capability, monkeypatch)
    markers = runpy.run_path(pytile.testing.__file__)
    families = ("cuda", "rocm", "cdna", "rdna", "gfx950")
    assert [name for name in families if not markers[f"requires_{name}"].args[0]] == present.split()


def test_assert_close_is_strict_by_default():
    pytile.testing.assert_close(torch.ones(2000).to(torch.float8_e5m2), torch.ones(2000, dtype=torch.int32))
    with pytest.raises(AssertionError, match="wrong in 1 of 2000"):
        pytile.testing.assert_close(torch.arange(2000) > 0, torch.ones(2000))
