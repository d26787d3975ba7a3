from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import pytile
from pytile.autotuner import search, trials
from pytile.runtime import cache, devices


@pytest.fixture
def no_winners(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "tuning"))  # this worker's own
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
