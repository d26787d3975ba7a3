"""The cache in front of the passes."""

import math
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import pytile
import pytile.language as T
from pytile.emit import kernels
from pytile.jit import programs
from tests.runtime.test_variants import matmul


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    """The functions that went through the passes."""
    functions, compile_program = [], kernels.compile_program
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(programs, "_IMPORTED_AT", math.inf)
    monkeypatch.setattr(
        kernels, "compile_program", lambda *given: functions.append(given[0]) or compile_program(*given)
    )
    return functions


def fill(value=1.0, which=0, size=8):
    @T.prim_func
    def main(X: T.Tensor((size,), "float32"), Y: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=32):
            T.fill((X, Y)[which], value)

    return main


def slow_gemm():
    @T.prim_func
    def main(C: T.Tensor((3, 5), "float32")):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_shared((3, 7), "float16"), T.alloc_shared((7, 5), "float16")
            acc = T.alloc_fragment((3, 5), "float32")
            T.gemm(a, b, acc, clear_accum=True)
            T.copy(acc, C)

    return main


def test_found_program_runs_on_the_new_trace(compiles):
    first, second = (pytile.compile(matmul(), out_idx=2, target="sm_90a") for _ in range(2))
    assert len(compiles) == 1 and second.program.function is second.prim_func
    assert repr(first.program.launches) == repr(second.program.launches)
    assert (first.program.source, first.program.lines) == (second.program.source, second.program.lines)
    assert second.program.written == {second.prim_func.params[2]}
    for k in (72, 71):
        a, b = torch.randint(-3, 4, (2, 68, k)).half()
        assert torch.equal(second(a.clone(), b.clone()), a.float() @ b.float().T)


def test_key_covers_values_identities_options_target_and_the_compiler(compiles, monkeypatch):
    def compile_all():
        for function in (fill(), fill(0.0), fill(-0.0), fill(which=1), fill(size=9)):
            pytile.JITKernel(function, target="sm_90a")
        pytile.JITKernel(fill(), target="sm_80")
        pytile.JITKernel(fill(), target="sm_90a", pass_configs={"tl.enable_fast_math": True})

    compile_all()
    compile_all()
    assert len(compiles) == 7
    monkeypatch.setattr(programs, "_compiler_digest", lambda: "another release")
    compile_all()
    assert len(compiles) == 14


def test_key_covers_locations(compiles):
    function = fill()
    pytile.JITKernel(function)
    pytile.JITKernel(replace(function, location=replace(function.location, line=1)))
    assert len(compiles) == 2


def test_warnings_are_given_on_a_hit_even_if_first_ignored(compiles):
    with warnings.catch_warnings(action="ignore"):
        pytile.JITKernel(slow_gemm())
    with pytest.warns(pytile.PerformanceWarning, match="tensor cores") as caught:
        pytile.JITKernel(slow_gemm())
    assert len(compiles) == 1 and caught[0].filename == __file__


def test_threads_keep_their_warnings_apart():
    functions = [made for size in range(1, 5) for made in (slow_gemm(), fill(size=size))]
    with pytest.warns(pytile.PerformanceWarning), ThreadPoolExecutor(4) as pool:
        list(pool.map(pytile.JITKernel, functions))
    with warnings.catch_warnings(action="error"):
        for function in functions[1::2]:
            pytile.JITKernel(function)


def test_damaged_entry_is_made_again(compiles, tmp_path):
    source = pytile.JITKernel(fill()).get_kernel_source()
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert pytile.JITKernel(fill()).get_kernel_source() == source and len(compiles) == 2


def test_nothing_is_stored_once_the_compiler_has_been_edited(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "_IMPORTED_AT", -1)
    pytile.JITKernel(fill())
    assert not (tmp_path / "programs").exists()


def test_second_process_never_imports_the_passes(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, pytile, pytile.language as T\n"
        "@T.prim_func\n"
        "def main(X: T.Tensor((8,), 'float32')):\n"
        "    with T.Kernel(1, threads=32):\n"
        "        T.clear(X)\n"
        "pytile.JITKernel(main)\n"
        "print('pytile.passes' in sys.modules)\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    outputs = [subprocess.check_output([sys.executable, script], text=True, env=environment) for _ in range(2)]
    assert outputs == ["True\n", "False\n"]
