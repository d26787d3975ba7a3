"""bench/compare.py, against a stand-in for TileLang whose kernels add in place and move a stand-in clock."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

BENCH = Path(__file__).parents[2] / "bench"
STAND_IN = {
    "__init__.py": "from tilelang.jit.kernel import JITKernel as compile\n__version__ = 'stand-in'",
    "language.py": """
from types import SimpleNamespace
Tensor, dynamic, float32 = tuple, str, None
def prim_func(function):
    return SimpleNamespace(attrs={"global_symbol": "main"}, block=function.__closure__[0].cell_contents)
""",
    "jit/__init__.py": "",
    "jit/kernel.py": """
import time
from types import SimpleNamespace
now = [0.0]
time.perf_counter = lambda: now[0]
class JITKernel:
    params = []
    def __init__(self, func):
        def launch(x, amount):
            now[0] += func.block * (1 + x[0].item())  # slower, unless each run starts from the same values
            x += amount
        self.prim_func, self.adapter = func, SimpleNamespace(func=launch)
        self.torch_function = self.adapter.func
    def __call__(self, *arguments):
        return self.torch_function(*arguments)
    def get_kernel_source(self):
        return str(self.prim_func.block)
""",
}


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_kernels_are_paired_across_processes_and_a_failing_run(tmp_path):
    for name, text in STAND_IN.items():
        (tmp_path / "tilelang" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "tilelang" / name).write_text(text)
    program, results = Path(__file__).with_name("programs") / "launches.py", tmp_path / "results.json"
    command = [sys.executable, BENCH / "compare.py", "--repeats=3", "--json", results, "--", sys.executable, program]
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    hidden = {"CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive the program's fork
    done = subprocess.run(command, env=os.environ | hidden | {"PYTHONPATH": path}, capture_output=True, text=True)
    found = json.loads(results.read_text())
    assert found["statuses"] == {"tilelang": 7, "pytile": 0}, done.stderr
    rows = [(it["arguments"], it["microseconds"].get("tilelang"), it["note"]) for it in found["rows"]]
    assert sorted(rows, key=str) == [
        ("float32[16]", None, "only pytile launched it"),
        ("float32[32]", 32e6, ""),
        ("float32[64]", 32e6, ""),
        ("float32[64]", 64e6, ""),
    ]
    assert all(it["microseconds"]["pytile"] > 0 and "launches.py:" in it["line"] for it in found["rows"])
    assert "Geometric mean of 3 kernels" in done.stdout and "TileLang, the command failed with status 7" in done.stdout
    assert done.returncode == 1


def test_kernels_are_not_paired_where_their_numbers_differ():
    def records(*times):
        place = {"test": "", "line": "a.py:1", "arguments": "", "kernel": "main"}
        return [place | {"number": number, "microseconds": time} for number, time in enumerate(times)]

    matched = load(BENCH / "compare.py").matched
    assert [row.ratio for row in matched({"tilelang": records(2, 9), "pytile": records(4, 3)})] == [0.5, 3]
    assert [row.ratio for row in matched({"tilelang": records(2, 9), "pytile": records(3)})] == [None] * 3


def test_each_run_on_a_gpu_follows_a_flush_and_lies_between_two_events(monkeypatch):
    timer, log, milliseconds = load(BENCH / "hook" / "_launch_timer.py"), [], iter([50, 3, 1, 2])
    event = SimpleNamespace(record=lambda: log.append("event"), synchronize=lambda: None)
    event.elapsed_time = lambda _: next(milliseconds)
    x = torch.zeros(4)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: SimpleNamespace(zero_=lambda: log.append("flush")))
    for name, stand_in in {"Event": lambda **_: event, "synchronize": lambda: None, "_sleep": lambda _: None}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    assert timer._median_microseconds(lambda: log.append(x.add_(1).sum().item()), [x], torch.device("cuda"), 3) == 2000
    assert log == ["flush", "event", 4, "event"] * 4 and not x.any()


@pytest.mark.parametrize(
    ("module", "function", "is_timed"),
    [
        ("pytile.autotuner.search", "run", False),
        ("pytile.autotuner.decorator", "__call__", True),
        ("tilelang.autotuner.tuner", "_benchmark_target", False),
        ("tilelang.autotuner.tuner", "__call__", True),
    ],
)
def test_a_tuners_trials_are_left_out_but_not_its_winner(module, function, is_timed):
    names = {"__name__": module, "launch": load(BENCH / "hook" / "_launch_timer.py")._calling_line}
    exec(f"def {function}(): return launch()", names)
    assert ("test_compare.py:" in (names[function]() or "")) == is_timed
