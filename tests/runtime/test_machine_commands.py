"""`pytile doctor`, on made-up machines, and `pytile cache`."""

import functools

import pytest
import torch
from typer.testing import CliRunner

from pytile import ToolchainError
from pytile.cli import app, machine
from pytile.runtime import cache, devices, toolchains


def run(*arguments):
    """The lines of the output, with single spaces."""
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return {" ".join(line.split()) for line in result.stdout.splitlines()}


@pytest.fixture
def doctor(monkeypatch):
    def doctor(gpus=(), compilers=(), cuda=None, hip=None, has_hip_python=False, driver=None, **given):
        for name in ("nvcc", "nvrtc", "hipcc", "clang", "gxx"):
            found = toolchains.Toolchain(f"{name} 99", None) if name in compilers else None
            found = given.get(name, found)
            monkeypatch.setattr(toolchains, f"find_{name}", lambda found=found: found)
        monkeypatch.setattr(toolchains, "UNUSABLE", {})
        monkeypatch.setattr(toolchains, "try_out_nvcc", lambda: None)
        monkeypatch.setattr(devices, "driver_release", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: f"Card {gpu}")
        monkeypatch.setattr(devices, "_has_gpu", lambda: False)  # or the real one would be asked for its figures
        monkeypatch.setattr(devices, "capability_of", lambda gpu: gpus[gpu])
        monkeypatch.setattr(devices, "current_capability", lambda: gpus[0] if gpus else None)
        monkeypatch.setattr(machine, "_has_hip_python", lambda: has_hip_python)
        monkeypatch.delenv("PYTILE_TARGET", raising=False)
        return run("doctor")

    return doctor


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes these scripts the only compilers."""

    def install(scripts):
        for name, text in scripts.items():
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o700)
        for variable in "PATH", "ROCM_PATH", "PYTILE_CACHE_DIR":
            monkeypatch.setenv(variable, str(tmp_path))
        for finder in "find_nvcc", "find_hipcc", "find_clang", "find_gxx":
            monkeypatch.setattr(toolchains, finder, functools.cache(getattr(toolchains, finder).__wrapped__))
        monkeypatch.setattr(toolchains, "find_nvrtc", lambda: None)
        monkeypatch.setattr(toolchains, "UNUSABLE", {})

    return install


def test_doctor_finds_this_machines_compiler():
    assert f"Simulator's compiler {toolchains.find_gxx().version}" in run("doctor")


def test_doctor_says_what_a_bare_machine_needs(doctor):
    lines = doctor()
    assert {"GPUs none found", "NVIDIA compiler not found", "sm_90a no no no", "gfx942 no no no"} <= lines
    for remedy in ("nvidia-cuda-nvrtc", "clang 22", "g++ 12", "CUDA or ROCm build of torch"):
        assert any(remedy in line for line in lines)
    assert any("check its driver" in line for line in doctor(cuda="13.0"))


def test_doctor_says_which_gpus_run_each_target(doctor):
    lines = doctor([(8, 6), (9, 0)], ["nvrtc", "clang", "gxx"], cuda="13.0")
    assert {"cuda:1 Card 1 (sm_90)", "NVIDIA compiler nvrtc 99", "Default target sm_86"} <= lines
    assert {"sm_80 yes yes cuda:0, cuda:1", "sm_90a yes yes cuda:1", "sm_100a yes yes no", "gfx942 yes yes no"} <= lines
    assert not any("install" in line for line in lines)


def test_doctor_says_why_a_compiler_is_passed_over(doctor):
    def with_nvcc(major, minor):
        known = frozenset({75, 80, 86, 87, 89, 90})
        nvcc = toolchains.Toolchain(f"nvcc {major}.{minor}", None, (major, minor), known)
        nvrtc = toolchains.Toolchain("NVRTC 12.8", None, (12, 8), known | {100, 120})
        return doctor([(9, 0)], cuda="12.8", driver=(12, 8), nvcc=nvcc, nvrtc=nvrtc)

    assert with_nvcc(12, 0) >= {
        "NVIDIA driver for CUDA 12.8",
        "NVIDIA compiler NVRTC 12.8",
        "nvcc 12.0 is older than CUDA 12.6, so NVRTC 12.8 is used instead.",
        "NVRTC 12.8 does not know sm_103a, sm_110a, sm_121a.",
        "sm_100a yes no no",
        "sm_103a no no no",
    }
    assert any("the driver has only CUDA 12.8, so NVRTC 12.8 is used" in line for line in with_nvcc(13, 0))
    assert "NVIDIA compiler nvcc 12.6" in with_nvcc(12, 6)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("#!/nonexistent/sh", "does not start (its interpreter or loader is missing)"),
        ("not a program", "does not start (Exec format error)"),
        ("#!/bin/sh\necho libz.so.1 is missing; exit 127", "does not start (libz.so.1 is missing)"),
    ],
)
def test_a_compiler_that_does_not_start_is_passed_over(install, tmp_path, script, reason):
    install(dict.fromkeys(names := ("nvcc", "hipcc", "clang-22", "g++"), script))
    assert {f"{tmp_path / name} {reason}, so it is passed over." for name in names} <= run("doctor")
    for architecture, name in ("sm_80", "nvcc"), ("gfx942", "hipcc"), (None, "g++"):
        with pytest.raises(ToolchainError) as caught:
            toolchains.build_for_gpu("", architecture) if architecture else toolchains.build_for_simulator("")
        assert f"{name} {reason}" in str(caught.value)


def test_doctor_names_compilers_that_are_too_old_to_try(install):
    nvcc = '#!/bin/sh\n[ "$1" = --version ] && echo release 10.1, V10.1.243'
    install({"nvcc": nvcc, "clang": "#!/bin/sh\necho clang version 14.0.6"})
    assert run("doctor") >= {
        "nvcc 10.1.243 is older than CUDA 12.6, so it is passed over.",
        "clang 14.0.6 is older than clang 22, so it is passed over.",
    }


@pytest.mark.parametrize(("has_hip_python", "where"), [(True, "cuda:0"), (False, "no")])
def test_doctor_knows_that_amd_needs_hip_python(doctor, has_hip_python, where):
    lines = doctor(["gfx942"], ["hipcc"], hip="7.0", has_hip_python=has_hip_python)
    assert {f"gfx942 yes no {where}", "gfx950 yes no no"} <= lines
    assert any("hip-python" in line for line in lines) != has_hip_python


def test_cache_shows_and_clears(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(folder := tmp_path / "my cache"))
    monkeypatch.setenv("PYTILE_CACHE_LIMIT_MB", "50")
    assert {f"Folder {folder}", "Total 0 entries (0.0 MB)"} <= run("cache")
    assert run("cache", "--clear") == {f"Deleted 0 entries (0.0 MB) from {folder}"}
    for key in (cache.key("a"), cache.key("b"), f"programs/{cache.key('c')}"):
        cache.store(key, cache.Entry(bytes(300_000), "", ""))
    lines = run("cache")
    assert {"Binaries 2 entries (0.6 MB)", "Programs 1 entry (0.3 MB)", "Total 3 entries (0.9 MB)"} <= lines
    assert "Limit 50.0 MB, which PYTILE_CACHE_LIMIT_MB sets" in lines
    assert run("cache", "--clear") == {f"Deleted 3 entries (0.9 MB) from {folder}"}
    assert cache.load(cache.key("a"), None) is None
