"""What is particular to the targets that the usual matrices leave out."""

import re
import shutil
import subprocess

import pytest

import pytile
import pytile.language as T
from pytile.export import export_kernel
from pytile.runtime.disassembly import disassemble
from pytile.targets import TARGETS
from pytile.targets.occupancy import resident_blocks
from tests.blackwell import test_scaled_gemm as scaled
from tests.conftest import Architecture
from tests.kernels.data import assert_equal, poisoned, whole
from tests.kernels.test_gemm import matmul

SHAPE, TILE = (70, 40, 96), (64, 32, 32)


def on(*targets):
    return pytest.mark.parametrize("arch", targets, indirect=True)


def check_matmul(arch, dtype, acc="float32"):
    M, N, K = SHAPE
    a, b, c = whole(M, K, dtype=dtype), whole(N, K, dtype=dtype), poisoned(M, N, dtype=acc)
    arch.run(matmul(SHAPE, TILE, dtype, tb=True, acc=acc), a, b, c)
    assert_equal(c, a.double() @ b.double().T)


@on("sm_75")
@pytest.mark.parametrize("acc", ["float32", "float16"])
def test_turing_multiplies_float16_on_its_tensor_cores(arch, acc):
    check_matmul(arch, "float16", acc)
    assert not arch.warnings and "HMMA.1688" in arch.machine_code()
    assert any(it.reason.endswith("into registers") for it in arch.kernel.program.launches[0].remarks)


@on("sm_75")
def test_turing_multiplies_bfloat16_without_them(arch):
    check_matmul(arch, "bfloat16")
    assert any("does not use the tensor cores" in it for it in arch.warnings)


def newer_than_turing():
    @T.prim_func
    def main(A: T.Tensor((256,), "float16"), B: T.Tensor((256,), "bfloat16"), C: T.Tensor((256,), "float16")):
        with T.Kernel(1, threads=32):
            tile, wide = T.alloc_shared((256,), "float16"), T.alloc_fragment((256,), "float32")
            T.prefetch_l2(B[0], "evict_last")
            T.async_copy(A, tile)
            T.ptx_wait_group(0)
            T.sync_threads()
            for i in T.Parallel(256):
                wide[i] = T.max(tile[i], T.float16(1))
                B[i] = T.min(B[i] * B[i] + T.Cast("bfloat16", wide[i]), T.bfloat16(8))
            T.copy(wide, C)

    return main


@on("sm_75")
def test_turing_emulates_newer_instructions_on_any_gpu(arch):
    a, b, c = whole(256, dtype="float16"), whole(256, dtype="bfloat16"), poisoned(256, dtype="float16")
    expected = (b * b + a.clamp(min=1)).clamp(max=8)
    arch.run(newer_than_turing(), a, b, c)
    assert_equal(b, expected)
    assert_equal(c, a.clamp(min=1))
    on_hopper = disassemble(arch.kernel.build("sm_90"))
    assert not re.search(r"LDGSTS|BF16|HMNMX", on_hopper)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="an export needs nvcc")
def test_an_export_for_turing_builds(tmp_path):
    export_kernel(pytile.JITKernel(newer_than_turing(), target="sm_75"), "old", str(tmp_path))
    subprocess.run(["nvcc", "-std=c++17", "-arch=sm_75", "--cubin", "old.cu"], cwd=tmp_path, check=True)


@on("sm_103a", "sm_110a")
def test_only_some_tensor_memory_multiplies_integers(arch):
    check_matmul(arch, "int8", "int32")
    assert ("UTCIMMA" in arch.machine_code()) == (arch.target == "sm_110a")


@on("sm_103a", "sm_110a", "sm_121a")
def test_block_scales_on_later_blackwells(arch):
    scaled.check(arch, (128, 32, 128), (128, 32, 128), *scaled.FORMATS["nvfp4"])
    assert not arch.warnings and "OMMA" in arch.machine_code()


@pytest.mark.parametrize("target", ["gfx1101", "gfx1102", "gfx1150", "gfx1200"])
def test_each_rdna_gpu_builds_and_is_simulated(target):
    check_matmul(arch := Architecture(target), "float16")
    assert "v_wmma" in arch.machine_code()


def test_turing_reserves_no_shared_memory():
    assert resident_blocks(TARGETS["sm_75"], 128, 32768)["shared memory"] == 2
    assert min(resident_blocks(TARGETS["sm_75"], 128, 0).values()) == 8
