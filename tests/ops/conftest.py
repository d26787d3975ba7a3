"""Operators run on the GPU if it can run the target, and are otherwise simulated, with the race checker on."""

import warnings

import pytest
import torch

from pytile import PerformanceWarning
from pytile.jit import factory, programs
from pytile.ops import calls, hardware
from pytile.ops.entries import attending
from tests.conftest import CHOSEN, Architecture, all_but_one, built_by_nvrtc, given_parameters

PORTABLE = ["sm_90a", "sm_80", "gfx942"]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames and "device" not in given_parameters(metafunc):
        metafunc.parametrize("device", metafunc.config.stash[CHOSEN] or all_but_one(metafunc, PORTABLE), indirect=True)


def _use(arch, monkeypatch):
    def compile_and_build(*args, **kwargs):
        kernel = compile(*args, **kwargs)
        kernel.build()
        return kernel

    compile = factory.compile
    monkeypatch.setattr(factory, "compile", compile_and_build)
    monkeypatch.setenv("PYTILE_TARGET", arch.target)
    with torch.device(name := arch.device), warnings.catch_warnings():
        if arch.target != "sm_75":  # which has no tensor cores for bfloat16
            warnings.filterwarnings("error", "(?!.*(has no fp8 tensor cores|has none for it))", PerformanceWarning)
        yield name


@pytest.fixture
def device(request, monkeypatch):
    """Runs the test for each target, with new tensors on its device."""
    yield from _use(built_by_nvrtc(Architecture(request.param), monkeypatch), monkeypatch)


@pytest.fixture
def on_hopper(monkeypatch):
    yield from _use(built_by_nvrtc(Architecture("sm_90a"), monkeypatch), monkeypatch)


@pytest.fixture
def set_sm_count(monkeypatch):
    """Makes the operators plan for so many SMs, so that small tensors take the paths of large ones."""

    def set_to(count):
        calls.forget_plans()
        monkeypatch.setenv("PYTILE_SIMULATED_SMS", str(count))
        monkeypatch.setattr(hardware, "_gpu_sm_count", lambda device: count)

    return set_to


@pytest.fixture(autouse=True)
def poisoned_outputs(request, monkeypatch):
    """In this mode, torch.empty and its kin give NaN. Attention follows it only in tests that take `deterministic`."""
    if "deterministic" not in request.fixturenames:
        monkeypatch.setattr(attending, "is_deterministic", lambda: False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def deterministic():
    """See `poisoned_outputs`."""


@pytest.fixture(autouse=True)
def new_plans():
    """Tests replace what plans are made from."""
    yield
    calls.forget_plans()


@pytest.fixture
def compilations(monkeypatch):
    """A list that gains an item whenever a kernel, or another variant of one, is compiled."""
    found, find_program = [], programs.find_program
    monkeypatch.setattr(programs, "find_program", lambda *args: found.append(args[0].name) or find_program(*args))
    return found
