"""The profiler. Without a GPU the simulator runs the clock reads, on a clock that ticks once for each."""

import json
import linecache
import re
import sys
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import pytile
import pytile.language as T
from pytile.cli import app
from pytile.profiling import capture, instrumenting, log, profiling, rig


@pytest.fixture
def device(hopper, monkeypatch):
    monkeypatch.setenv("PYTILE_TARGET", "sm_90a")
    if hopper.device == "cpu":
        monkeypatch.setattr(rig, "_FLUSH_BYTES", 0)
        monkeypatch.setattr(rig.Rig, "time", lambda self, calls: [self.run(call) or [1e-3] for call in calls])
        monkeypatch.setattr(capture, "_require_gpu", lambda: None)
        monkeypatch.setattr(capture, "_gpu_of", lambda *_: torch.device("cpu"))
    with torch.device(hopper.device):
        yield hopper.device


@pytile.jit(out_idx=[2])
def matmul(n, k):
    @T.prim_func
    def main(A: T.Tensor((n, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((n, n), "float16")):
        with T.Kernel(n // 128, n // 128, threads=256) as (x, y):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 128), "float16")
            acc = T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            for step in T.Pipelined(k // 32, num_stages=2):
                T.copy(A[y * 128, step * 32], a)
                T.copy(B[step * 32, x * 128], b)
                T.gemm(a, b, acc)  # </script><b>
            T.copy(acc, C[y * 128, x * 128])

    return main


@pytile.jit
def add_row_sums():
    m, n = T.dynamic("m, n")

    @T.prim_func
    def add_row_sums(X: T.Tensor((m, n), "float32"), Sums: T.Tensor((m,), "float32")):
        with T.Kernel(m, threads=64) as row:
            x, total = T.alloc_fragment((256,), "float32"), T.alloc_fragment((1,), "float32")
            for first in range(0, n, 256):
                T.copy(X[row, first], x)
                T.reduce_sum(x, total)
                T.atomic_add(Sums[row], total[0])

    return add_row_sums


def text_of(line):
    return linecache.getline(*line[:2]).split("#")[0].strip()


def waits_of(kernel, group):
    return {(text_of(it), it.awaited) for it in kernel.costs if it.group == group and it.awaited}


def visits(kernel, run):
    return Counter(
        (text_of(site.lines[0]), site.awaited) for site in (kernel.timeline.clocked.sites[at] for at in run.sites)
    )


@pytest.fixture
def of_matmul(device):
    a, b = torch.randn(256, 160).half(), torch.randn(160, 256).half()
    with profiling() as found:
        c = matmul(256, 160)(a, b)
    torch.testing.assert_close(c, (a.float() @ b.float()).half(), atol=0.02, rtol=2e-3)
    return found


def test_each_group_has_its_own_work_and_waits(of_matmul):
    (kernel,) = of_matmul.kernels
    assert kernel.groups == ["consumer 0", "consumer 1", "producer"]
    for group in kernel.groups:
        assert sum(it.share for it in kernel.costs if it.group == group) == pytest.approx(1)
    assert {
        ("T.gemm(a, b, acc)", "WGMMA"),
        ("T.copy(A[y * 128, step * 32], a)", "the TMA load of a and b"),
    } <= waits_of(kernel, "consumer 1")
    assert ("T.gemm(a, b, acc)", "the mbarrier a_empty") in waits_of(kernel, "producer")
    assert sorted((it.block, it.track) for it in kernel.timeline.runs) == [(b, t) for b in range(4) for t in range(3)]
    assert [visits(kernel, it)["T.gemm(a, b, acc)", ""] for it in kernel.timeline.runs] == [5, 5, 0] * 4
    assert kernel.rates.teraflops == pytest.approx(2 * 256 * 256 * 160 / kernel.seconds / 1e12)
    assert kernel.rates.peak_teraflops == pytest.approx(989, rel=0.01) and kernel.rates.bound.startswith("latency")


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_the_clock_reads_change_no_other_line(target):
    kernel = pytile.compile(matmul.get_tir(256, 160), out_idx=2, target=target)
    clocked = instrumenting.instrument(kernel, kernel.program).logging.program

    def words(source):
        kept = (it for it in source.splitlines() if not re.search("log_|time_log|TL_LINE|TL_KERNEL", it))
        return "".join(kept).translate(str.maketrans("", "", " {},)"))

    assert "tl::log_time<" in clocked.source and words(clocked.source) == words(kernel.program.source)


@pytest.mark.parametrize("length", [1024, 1023], ids=["main variant", "unaligned variant"])
def test_a_kernel_that_adds_in_place_adds_once(device, length):
    x, whole = torch.randn(3, length), torch.ones(7)
    (kernel,) = pytile.profile(add_row_sums(), x, whole[4:]).kernels
    torch.testing.assert_close(whole, torch.cat([torch.ones(4), 1 + x.sum(1)]), atol=1e-4, rtol=1e-4)
    assert bool(kernel.replay.builds.plain.program.multiples) == (length == 1024)
    assert [visits(kernel, it)["T.copy(X[row, first], x)", "loads from X"] for it in kernel.timeline.runs] == [4] * 3


def test_a_long_block_gets_a_longer_log_and_a_large_grid_is_sampled(device, monkeypatch):
    monkeypatch.setattr(log, "_MOST_PAIRS", 4096)
    (kernel,) = pytile.profile(add_row_sums(), torch.randn(12, 256 * 80), torch.zeros(12)).kernels
    assert [it.block // 3 for it in kernel.timeline.runs] == [0, 1, 2, 3] and len(
        {it.block % 3 for it in kernel.timeline.runs}
    ) > 1
    assert all(visits(kernel, it)["T.copy(X[row, first], x)", "loads from X"] == 80 for it in kernel.timeline.runs)


def test_a_block_that_no_log_holds_has_lines_but_no_timeline(device, monkeypatch):
    monkeypatch.setattr(log, "_MOST_PAIRS", 256)
    found = pytile.profile(add_row_sums(), torch.randn(2, 256 * 80), torch.zeros(2))
    assert "T.reduce_sum(x, total)" in str(found) and not found.kernels[0].timeline.runs


def test_launches_are_counted_by_their_shapes(device):
    with profiling() as found:
        for rows in (1, 2, 1, 0, 3, 4, 5):
            add_row_sums()(torch.randn(rows, 256), torch.zeros(rows))
    assert [(it.shapes, it.launches) for it in found.kernels] == [
        ("1 x 256, 1", 2),
        ("2 x 256, 2", 1),
        ("3 x 256, 3", 1),
    ]
    assert "add_row_sums_kernel: 2 launches not profiled: only its first 4" in str(found)
    assert "_call" not in vars(pytile.JITKernel)


def test_a_store_through_a_pointer_is_not_repeated(device):
    @T.prim_func
    def increment(address: T.ptr):
        with T.Kernel(1, threads=32):
            X = T.make_tensor(address, (32,), "int32")
            for i in T.Parallel(32):
                X[i] += 1

    x = torch.zeros(32, dtype=torch.int32)
    found = pytile.profile(pytile.compile(increment), x)
    assert x.eq(1).all() and not found.kernels and "raw pointer" in str(found)


def test_each_kernel_of_a_function_has_its_own_figures(device):
    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float32")):
        Doubled = T.alloc_global((256,), "float32")
        with T.Kernel(2, threads=128) as block:
            for i in T.Parallel(128):
                Doubled[block * 128 + i] = X[block * 128 + i] * 2
        with T.Kernel(1, threads=256):
            T.copy(Doubled, Y)

    first, second = pytile.profile(pytile.compile(main, out_idx=1), torch.randn(256)).kernels
    assert [(it.block, it.track) for it in first.timeline.runs] == [(0, 0), (1, 0)]
    assert [(it.block, it.track) for it in second.timeline.runs] == [(0, 0), (0, 1)] and second.groups == ["threads"]


def test_the_timeline_has_a_slice_for_each_read_and_none_overlap(of_matmul, tmp_path):
    of_matmul.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = sorted((it for it in events if it["ph"] == "X"), key=lambda it: (it["tid"], it["ts"]))
    assert len(slices) == sum(len(it.sites) for it in of_matmul.kernels[0].timeline.runs)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(slices) if a["tid"] == b["tid"])
    assert {it["tid"] for it in slices} == {it["tid"] for it in events if it["name"] == "thread_name"}
    assert {it["cat"] for it in slices if "waiting for" in it["name"]} == {"wait"}


def test_clocks_may_wrap_around():
    rows = torch.zeros(1, 1, 8, 2, dtype=torch.int32)
    rows[0, 0, :6] = torch.tensor([[1, 0], [7, -10], [0, -5], [2, -1], [1, 9], [-1, 20]])
    (run,) = log.runs_of(rows)
    assert (run.sm, run.nanoseconds) == (7, 30)
    np.testing.assert_equal([run.sites, run.cycles], [[1, 0], [4, 10]])


def test_the_command_reports_what_ran_before_an_exit(device, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    script = tmp_path / "train.py"
    script.write_text(
        f"import sys, torch\nfrom {__name__} import add_row_sums\n"
        "add_row_sums()(torch.randn(int(sys.argv[2]), 256), torch.zeros(2))\nsys.exit(3)\n"
    )
    options = ["--html", str(tmp_path / "page.html"), "--trace", str(tmp_path / "trace.json")]
    result = CliRunner().invoke(app, ["profile", *options, str(script), "--rows", "2"])
    assert result.exit_code == 3 and "add_row_sums_kernel(2 x 256, 2)" in result.stdout
    assert (
        "waiting for other warps" in result.stdout and "waiting for other warps" in (tmp_path / "page.html").read_text()
    )
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_with_no_gpu_it_points_to_explain(monkeypatch):
    monkeypatch.setattr("pytile.runtime.devices.current_capability", lambda: None)
    with pytest.raises(pytile.PytileError, match=r"needs an NVIDIA GPU(?s:.*)explain"):
        pytile.profile(print)


def test_the_tuners_trials_are_left_out(device):
    @pytile.autotune(configs=[{"threads": 32}, {"threads": 64}], ref_prog=lambda x: x + 1, warmup=1, rep=1)
    @pytile.jit(out_idx=[1])
    def increment(threads):
        @T.prim_func
        def main(X: T.Tensor((64,)), Y: T.Tensor((64,))):
            with T.Kernel(1, threads=threads):
                Y[:] = X + 1

        return main

    found = pytile.profile(lambda: increment()(torch.randn(64)))
    assert [it.launches for it in found.kernels] == [1]
