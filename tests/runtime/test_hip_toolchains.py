"""Building for AMD GPUs, with a plain clang and with a stand-in for hipcc."""

import os
import shlex
import shutil
from functools import cache

import pytest
from handmade import for_amd, kernel_source

import pytile
import pytile.language as T
from pytile import ToolchainError
from pytile.runtime import toolchains
from pytile.runtime.usage import Usage, parse_clang_remarks

LEAN = kernel_source("float *x", "x[tl::thread_index()] = VALUE;", "lean")
HUNGRY = kernel_source(
    "volatile float *x",
    """float held[200];
    _Pragma("unroll") for (int i = 0; i < 200; ++i) held[i] = x[i + tl::thread_index()];
    _Pragma("unroll") for (int i = 0; i < 200; ++i) x[i] = held[199 - i];""",
    "hungry",
).replace("TL_KERNEL(128)", "TL_KERNEL(1024)")

# As hipcc does, it takes the language from the file's name, and turns --genco into clang's option.
HIPCC = """#!/bin/sh
[ "$1" = --version ] && printf 'HIP version: 6.4.1-abc\\nAMD clang version 19.0.0\\n' && exit
echo "$@" > "$0.arguments"
[ "$1" = --genco ] && shift && exec {clang} --cuda-device-only -nogpulib {headers} "$@"
"""


@pytest.fixture(autouse=True)
def fresh_search(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setattr(toolchains, "UNUSABLE", {})
    for finder in ("find_hipcc", "find_clang"):
        monkeypatch.setattr(toolchains, finder, cache(getattr(toolchains, finder).__wrapped__))


@pytest.fixture
def clang(require_for_amd):
    major = require_for_amd(toolchains.find_clang(), "install clang-22 and lld-22").version.split()[1].split(".")[0]
    return shutil.which(f"clang-{major}") or shutil.which("clang")


@pytest.fixture
def install_hipcc(clang, tmp_path):
    if shutil.which("hipcc"):
        pytest.skip("the real hipcc is on PATH")
    return lambda headers: program(tmp_path / "rocm/bin/hipcc", HIPCC.format(clang=clang, headers=headers))


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("amd", ["gfx942", "gfx1100"], indirect=True)
def test_a_code_object_comes_with_its_report(amd):
    arguments = for_amd(LEAN + HUNGRY, amd.target), amd.target, ["-DVALUE=1"]
    binary = toolchains.build_for_gpu(*arguments)
    assert binary.image.startswith(b"\x7fELF") and amd.target.encode() in binary.image
    lean, hungry = binary.usage["lean"], binary.usage["hungry"]
    assert (lean.stack_bytes, lean.spill_store_bytes, lean.spill_load_bytes) == (0, 0, 0)
    assert 0 < lean.registers < hungry.registers < 200
    assert hungry.stack_bytes >= hungry.spill_store_bytes > 0
    assert toolchains.build_for_gpu(*arguments) == binary


def test_a_spill_to_accumulation_registers_is_no_spill():
    remarks = ["Function Name: a", "    VGPRs: 256", "    AGPRs: 12", "    ScratchSize [bytes/lane]: 0"]
    log = "".join(f"k.hip:2:1: remark: {it} [-Rpass-analysis=x]\n" for it in [*remarks, "    VGPRs Spill: 12"])
    assert parse_clang_remarks(log) == {"a": Usage(268, 0, 0, 0, ())}


def test_a_failure_quotes_the_compiler(clang):
    with pytest.raises(ToolchainError, match=r"(?s)failed.*kernel\.hip.*undeclared identifier 'VALUE'"):
        toolchains.build_for_gpu(for_amd(LEAN, "gfx942"), "gfx942")


def test_an_old_clang_is_no_compiler_but_the_cache_still_serves(clang, tmp_path, monkeypatch):
    source = for_amd(LEAN, "gfx942")
    binary = toolchains.build_for_gpu(source, "gfx942", ["-DVALUE=1"])
    monkeypatch.setenv("PATH", str(program(tmp_path / "bin/clang", "#!/bin/sh\necho clang version 14.0.6").parent))
    toolchains.find_clang.cache_clear()
    toolchains.find_hipcc.cache_clear()
    assert toolchains.build_for_gpu(source, "gfx942", ["-DVALUE=1"]) == binary
    with pytest.raises(ToolchainError, match=r"(?s)neither hipcc nor a clang .* clang-22 and lld-22"):
        toolchains.build_for_gpu(source, "gfx942", ["-DVALUE=2"])


def softmax_of_product():
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "bfloat16")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            scores, totals = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, scores, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                scores[i, j] = T.exp(T.tanh(scores[i, j]))
            T.reduce_sum(scores, totals, dim=1)
            for i, j in T.Parallel(64, 64):
                C[i, j] = scores[i, j] / totals[i]

    return main


def test_hipcc_is_preferred_and_gives_a_bare_code_object(install_hipcc):
    hipcc = install_hipcc("-nogpuinc")
    fast = {pytile.PassConfigKey.TL_ENABLE_FAST_MATH: True}
    kernel = pytile.compile(
        softmax_of_product(), target="gfx950", pass_configs=fast, compile_flags="-lineinfo -DMINE=1"
    )
    binary = kernel.build()
    assert (binary.compiler, binary.image[:4]) == ("hipcc 6.4.1-abc", b"\x7fELF")
    assert binary.usage[kernel.program.launches[0].symbol].registers > 0
    arguments = set(hipcc.with_suffix(".arguments").read_text().split())
    assert arguments >= {
        "--genco",
        "--offload-arch=gfx950",
        "-O3",
        "-fno-strict-aliasing",
        "-DTL_FAST_MATH",
        "-DMINE=1",
    }
    assert not arguments & {"-ffast-math", "--use_fast_math", "-lineinfo"}


@pytest.mark.parametrize("amd", ["gfx942", "gfx1201"], indirect=True)
def test_a_generated_file_compiles_beside_hips_own_headers(amd, install_hipcc, require_for_amd):
    folder = require_for_amd(os.environ.get("PYTILE_HIP_HEADERS"), "set PYTILE_HIP_HEADERS to HIP's include folder")
    included = ("__clang_hip_runtime_wrapper.h", "hip/hip_runtime.h", "hip/hip_fp16.h", "hip/hip_bf16.h")
    # Older headers expect the macro from the compiler.
    wave = f"-D__AMDGCN_WAVEFRONT_SIZE={64 if amd.target == 'gfx942' else 32}"
    install_hipcc(shlex.join(["-nogpuinc", wave, "-isystem", folder, *(f"--include={name}" for name in included)]))
    toolchains.find_hipcc.cache_clear()
    binary = amd.compile(softmax_of_product()).build()
    assert binary.compiler.startswith("hipcc") and amd.target.encode() in binary.image
