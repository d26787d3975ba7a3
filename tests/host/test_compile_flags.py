import pytest
import torch
from host_kernels import scale

import pytile
from pytile.runtime import flags, toolchains

MIXED = [
    "-O3", "-Wno-deprecated-declarations", "-U__CUDA_NO_HALF_OPERATORS__", "--expt-relaxed-constexpr",
    "--ptxas-options=-v,--register-usage-level=10", "-Xptxas -O3", "-D", "NDEBUG", "-Xcompiler", "-fPIC",
    "-gencode arch=compute_90a,code=sm_90a", "-std=c++17", "-ffast-math", "-mllvm", "-amdgpu-early-inline-all=true",
    "-fmad=false", "-lineinfo", "--use_fast_math",
]  # fmt: skip


def test_a_value_stays_with_its_option():
    given = ["-I", "/include", "-Xcompiler", "-DHOST", "-mllvm", "-x", "-Xptxas", "-O2", "-ftz=true", "--new"]
    assert flags.for_simulator(given) == ["-I/include"]
    assert flags.for_nvcc(given) == ["-I/include", "-Xcompiler=-DHOST", "-Xptxas=-O2", "-ftz=true", "--new"]
    assert flags.for_nvrtc(flags.for_nvcc(given)) == ["-I/include", "-Xptxas=-O2", "-ftz=true", "--new"]


@pytest.mark.parametrize("find", [toolchains.find_nvcc, toolchains.find_nvrtc], ids=["nvcc", "NVRTC"])
def test_each_device_compiler_gets_what_it_knows(find, monkeypatch):
    if not find():
        pytest.skip("it is not installed")
    monkeypatch.setattr(toolchains, "find_device_compiler", lambda _: find())
    assert pytile.compile(scale(), target="sm_80", compile_flags=MIXED).build().compiler == find().version
    with pytest.raises(pytile.ToolchainError, match="no-such-option"):
        pytile.compile(scale(), compile_flags="--no-such-option").build()


def test_an_amd_compiler_gets_what_it_knows(amd):
    given = ["-mllvm", "-x", "-Xptxas", "-O2", "-ftz=true", "--offload-arch=gfx90a", "-mwavefrontsize64", "-ffast-math"]
    assert flags.for_hip(given) == ["-mllvm=-x", "-DTL_FAST_MATH"]
    assert amd.compile(scale(), compile_flags=MIXED).build().architecture == amd.target
    with pytest.raises(pytile.ToolchainError, match="no-such-option"):
        amd.compile(scale(), compile_flags="--no-such-option").build()


def test_the_simulator_gets_what_it_knows():
    assert pytile.compile(scale(), -1, compile_flags=MIXED)(torch.ones(64)).tolist() == [2] * 64
