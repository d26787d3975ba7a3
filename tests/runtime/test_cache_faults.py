"""Whole kernels through one cache, under crowds, kills and damage."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import pytile
import pytile.language as T
from pytile.jit import programs
from pytile.runtime import cache, cache_space, toolchains

FORK = multiprocessing.get_context("fork")  # a new interpreter would import torch again
CROWD = [1] * 10 + [2] * 5 + [3]

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def filler(value):
    @T.prim_func
    def main(X: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=32):
            T.fill(X, value)

    return pytile.JITKernel(main, target="sm_80")


def check(value):
    x = torch.zeros(8, dtype=torch.int32)
    filler(value)(x)
    assert x.tolist() == [value] * 8


def forked(action, *arguments):
    process = FORK.Process(target=action, args=arguments, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(300)
    return process.exitcode


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """Counts the runs of g++, in this process and its children."""
    count, gxx = FORK.Value("i", 0), toolchains.find_gxx()

    def compile(*arguments):
        with count.get_lock():
            count.value += 1
        return gxx.compile(*arguments)

    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "_IMPORTED_AT", math.inf)
    monkeypatch.setattr(toolchains, "find_gxx", lambda: replace(gxx, compile=compile))
    return count


def test_sixteen_processes_and_sixteen_threads_build_each_kernel_once(builds):
    filler(0)  # so that the children find the passes imported
    start = FORK.Barrier(2 * len(CROWD))

    def check_with_the_others(value):
        start.wait(300)
        check(value)

    processes = [forked(check_with_the_others, value) for value in CROWD]
    with ThreadPoolExecutor(len(CROWD)) as pool:
        list(pool.map(check_with_the_others, CROWD))
    assert [exit_code(process) for process in processes] == [0] * len(CROWD)
    assert builds.value == len(set(CROWD))
    assert all(file.is_entry for file in cache_space.own_files(cache.folder()))


@pytest.mark.parametrize(("owner", "step"), [(cache, "store"), (Path, "replace")], ids=["building", "writing"])
def test_a_process_that_waits_for_a_killed_one_takes_over(builds, owner, step):
    filler(1)
    is_stuck = FORK.Event()

    def get_stuck():
        setattr(owner, step, lambda *_: (is_stuck.set(), threading.Event().wait()))
        check(1)

    first = forked(get_stuck)
    assert is_stuck.wait(300)
    second = forked(check, 1)
    second.join(0.3)
    assert (second.is_alive(), builds.value) == (True, 1)
    first.kill()
    assert (exit_code(first), exit_code(second)) == (-signal.SIGKILL, 0)
    check(1)
    assert builds.value == 2


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def test_damaged_programs_and_binaries_are_made_again(builds):
    check(1)
    whole = {Path(file.path): Path(file.path).read_bytes() for file in cache_space.own_files(cache.folder())}
    assert {path.parent.name for path in whole} == {"cache", "programs"}
    damages = [lambda data: data[: len(data) // 2], lambda data: flipped(data, 40), lambda data: flipped(data, -99)]
    for count, damage in enumerate(damages, start=2):
        for path, data in whole.items():
            path.write_bytes(damage(data))
        check(1)
        assert builds.value == count
        assert all(path.read_bytes() != damage(data) for path, data in whole.items())


def test_kernels_are_right_when_every_entry_is_evicted_at_once(builds, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "0")
    check(1)
    assert not list(cache_space.own_files(cache.folder()))


WITHOUT_COMPILERS = """
import sys
from pytile.runtime import toolchains
from tests.runtime.test_cache_faults import check, filler

toolchains.find_nvrtc = lambda: None  # it comes with torch, whatever is on PATH
check(1)
print(filler(1).build().compiler, "pytile.passes" in sys.modules)
check(2)
"""


def test_a_filled_cache_needs_no_compiler_wherever_it_is_moved(tmp_path):
    check(1)
    compiler = filler(1).build().compiler
    image = cache.folder().rename(tmp_path / "an image")
    subprocess.run(["chmod", "-R", "a+rX,a-w", image], check=True)
    environment = os.environ | {"PATH": "", "PYTILE_CACHE_DIR": str(image), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", WITHOUT_COMPILERS], env=environment, capture_output=True, text=True)
    subprocess.run(["chmod", "-R", "u+w", image], check=True)
    assert done.stdout == f"{compiler} False\n", done.stderr
    assert "the simulator needs g++" in done.stderr
