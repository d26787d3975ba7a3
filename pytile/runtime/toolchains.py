"""Source to binaries, through the cache: nvcc or NVRTC, hipcc or clang, and g++ for the simulator."""

import glob
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pytile.errors import ToolchainError
from pytile.resources import HEADERS
from pytile.runtime import cache as binaries
from pytile.runtime import devices
from pytile.runtime.flags import for_hip, for_nvcc, for_nvrtc, for_simulator
from pytile.runtime.usage import Usage, parse_clang_remarks, parse_ptxas_report

_SOURCE, _HIP_SOURCE, _OUTPUT = "kernel.cu", "kernel.hip", "kernel.out"
# nvcc includes <functional> and <cmath>'s special functions in every file. Their guards spare it a tenth of a second.
_SKIP_UNUSED_HEADERS = ("-D_GLIBCXX_FUNCTIONAL", "-D_GLIBCXX_BITS_SPECFUN_H")
_HIP_FLAGS = (
    *("-std=c++17", "-O3", "-fno-strict-aliasing", "-Rpass-analysis=kernel-resource-usage"),
    "--no-gpu-bundle-output",  # a bare code object, which llvm-objdump can read
)
_WITHOUT_ROCM = ("-x", "hip", "--cuda-device-only", "-nogpulib", "-nogpuinc", "-mprintf-kind=buffered")
_OLDEST_CLANG = 22
_OLDEST_CUDA = (12, 6)
_TOO_OLD = "is older than CUDA {}.{}".format(*_OLDEST_CUDA)
_NVRTC_CACHES_SINCE = (12, 9)
_HOST_COMPILER_FAULT = re.compile(r"unsupported (GNU|clang) version|Failed to preprocess host compiler")
AS_PTX = "--ptx"  # the flag that stops short of a binary
HIP_COMPILER_HINT = f"install ROCm, or clang {_OLDEST_CLANG} or newer with lld (on Debian, clang-22 and lld-22)"


@dataclass(frozen=True)
class Toolchain:
    version: str
    compile: Callable[[str, Sequence[str]], tuple[bytes, str]]  # from source and flags to a binary and a log
    # Of NVIDIA's compilers:
    cuda: tuple[int, int] | None = None  # its release
    architectures: frozenset[int] = frozenset()  # as 90 for sm_90 and sm_90a


_UNFIT_FOR_HOST: set[Toolchain] = set()  # an nvcc shows only when it compiles that it cannot work with g++
UNUSABLE: dict[str, str] = {}  # why each compiler that a search has found is of no use, as the rest of a sentence


@dataclass(frozen=True)
class DeviceBinary:
    image: bytes  # a cubin, or an AMD code object
    architecture: str
    compiler: str
    usage: dict[str, Usage]  # by symbol


def build_for_gpu(source: str, architecture: str, flags: Sequence[str] = ()) -> DeviceBinary:
    toolchain = find_device_compiler(architecture)
    if _is_amd(architecture):
        options = [*_HIP_FLAGS, f"--offload-arch={architecture}", *for_hip(flags)]
        cause = f"found neither hipcc nor a clang that builds for {architecture}{_unusable('hipcc', 'clang')}"
        missing = ToolchainError(cause, HIP_COMPILER_HINT)
        entry = _build(toolchain, lambda: missing, source, options)
        return DeviceBinary(entry.binary, architecture, entry.compiler, parse_clang_remarks(entry.log))
    options = ["--std=c++17", f"--gpu-architecture={architecture}", "--ptxas-options=-v", *for_nvcc(flags)]
    try:
        entry = _build(toolchain, lambda: _no_compiler_for(architecture), source, options)
    except ToolchainError as error:
        if toolchain and toolchain not in _UNFIT_FOR_HOST and _HOST_COMPILER_FAULT.search(error.cause):
            _UNFIT_FOR_HOST.add(toolchain)
            if find_device_compiler(architecture):
                return build_for_gpu(source, architecture, flags)
        if toolchain and (reason := obstacle(toolchain, architecture)):
            raise ToolchainError(error.cause, f"{toolchain.version} {reason}: {nvidia_compiler_hint()}") from None
        raise
    return DeviceBinary(entry.binary, architecture, entry.compiler, parse_ptxas_report(entry.log))


def build_for_simulator(source: str, flags: Sequence[str] = ()) -> bytes:
    from pytile.runtime import simulator

    flags = [*simulator.flags_for(source), *for_simulator(flags)]
    gxx = find_gxx()
    cause = f"the simulator needs g++{_unusable('g++') or ', which is not on PATH'}"
    missing = ToolchainError(cause, "install g++ 12 or newer")
    return _build(gxx, lambda: missing, source, flags, platform.machine(), *simulator.LINK_FLAGS).binary


def _build(
    toolchain: Toolchain | None,
    missing: Callable[[], ToolchainError],
    source: str,
    flags: Sequence[str],
    *settings: str,
) -> binaries.Entry:
    def build() -> binaries.Entry:
        if not toolchain:
            raise missing()
        binary, log = toolchain.compile(source, [*flags, f"-I{HEADERS}"])
        return binaries.Entry(binary, toolchain.version, log)

    return binaries.fetch(binaries.key(source, *flags, *settings), toolchain.version if toolchain else None, build)


def find_device_compiler(architecture: str) -> Toolchain | None:
    """For NVIDIA, nvcc unless something stands in its way, and then NVRTC. One that is merely old is a last resort."""
    if _is_amd(architecture):
        return find_hipcc() or find_clang()
    old = []
    for toolchain in nvidia_compilers():
        if not obstacle(toolchain, architecture):
            return toolchain
        old += [] if _inability(toolchain, architecture) else [toolchain]
    return max(old, key=lambda it: it.cuda or (0, 0), default=None)


def nvidia_compilers() -> Iterator[Toolchain]:
    """Those found, in order of preference. NVRTC is a large library, so it is loaded only if it is asked for."""
    return filter(None, (find() for find in (find_nvcc, find_nvrtc)))


def obstacle(toolchain: Toolchain, architecture: str) -> str | None:
    """Why one of NVIDIA's compilers is passed over, as the rest of a sentence about it."""
    if toolchain.cuda and toolchain.cuda < _OLDEST_CUDA:
        return _TOO_OLD
    return _inability(toolchain, architecture)


def _inability(toolchain: Toolchain, architecture: str) -> str | None:
    if toolchain in _UNFIT_FOR_HOST:
        return "does not work with this machine's g++"
    # A driver loads the binaries of every release with its own major version, and of older ones.
    if toolchain.cuda and (driver := devices.driver_release()) and toolchain.cuda[0] > driver[0]:
        return f"builds for CUDA {toolchain.cuda[0]}, and the driver has only CUDA {driver[0]}.{driver[1]}"
    if toolchain.architectures and int(re.sub(r"\D", "", architecture) or 0) not in toolchain.architectures:
        return f"does not know {architecture}"
    return None


def nvidia_compiler_hint() -> str:
    if (driver := devices.driver_release()) and driver[0] == 12:
        return "put CUDA 12.9's nvcc on PATH, or install a CUDA 12 build of torch, which has nvidia-cuda-nvrtc-cu12"
    return "put a current nvcc on PATH, or install nvidia-cuda-nvrtc or a current CUDA build of torch"


def _no_compiler_for(architecture: str) -> ToolchainError:
    reasons = "; ".join(f"{it.version} {_inability(it, architecture)}" for it in nvidia_compilers())
    cause = f"no compiler here builds for {architecture}: {reasons}" if reasons else "found neither nvcc nor NVRTC"
    return ToolchainError(cause + _unusable("nvcc", "NVRTC"), nvidia_compiler_hint())


def _unusable(*kinds: str) -> str:
    """The end of a message that says that no such compiler was found."""
    return "".join(f"; {name} {reason}" for name, reason in UNUSABLE.items() if Path(name).name.startswith(kinds))


def _release_of(compiler: str, pattern: str) -> re.Match[str] | None:
    """The pattern, in what it prints as its version. None if it is of no use, which UNUSABLE then explains."""
    try:
        if release := re.search(pattern, _run([compiler, "--version"])):
            return release
        UNUSABLE[compiler] = "does not print its version"
    except ToolchainError as error:
        UNUSABLE[compiler] = f"does not start ({error.cause.splitlines()[-1].rstrip('.')})"
    return None


def try_out_nvcc() -> None:
    """Learns now what the first build would show: whether it works with g++."""
    if nvcc := find_nvcc():
        try:
            nvcc.compile("", [AS_PTX])
        except ToolchainError as error:
            _UNFIT_FOR_HOST.update([nvcc] if _HOST_COMPILER_FAULT.search(error.cause) else [])


def _is_amd(architecture: str) -> bool:
    return architecture.startswith("gfx")


@cache
def find_hipcc() -> Toolchain | None:
    for hipcc in filter(None, map(shutil.which, ["hipcc", f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/bin/hipcc"])):
        if release := _release_of(hipcc, r"HIP version: (.*)|\Z"):  # it may work without saying which
            return _hip_toolchain(f"hipcc {release[1] or ''}", hipcc, "--genco")
    return None


@cache
def find_clang() -> Toolchain | None:
    """The newest on PATH, where a distribution may have several, each named for its version."""
    numbered = {name for folder in os.get_exec_path() for name in glob.glob("clang-[0-9][0-9]", root_dir=folder)}
    for clang in filter(None, map(shutil.which, [*sorted(numbered, reverse=True), "clang"])):
        if release := _release_of(clang, r"clang version ((\d+)\S*)"):
            if int(release[2]) >= _OLDEST_CLANG:
                return _hip_toolchain(f"clang {release[1]}", clang, *_WITHOUT_ROCM)
            UNUSABLE[f"clang {release[1]}"] = f"is older than clang {_OLDEST_CLANG}"
    return None


def _hip_toolchain(version: str, *command: str) -> Toolchain:
    def compile(source: str, flags: Sequence[str]) -> tuple[bytes, str]:
        return _run_on(source, lambda file, output: [[*command, *flags, file, "-o", output]], _HIP_SOURCE)

    return Toolchain(version, compile)


@cache
def find_nvcc() -> Toolchain | None:
    def compile(source: str, flags: Sequence[str]) -> tuple[bytes, str]:
        form = () if AS_PTX in flags else ("--cubin",)

        def run(*more: str) -> tuple[bytes, str]:
            return _run_on(source, lambda file, output: [["nvcc", *form, *more, *flags, file, "-o", output]])

        if source.count("#include") == 1:  # pytile's headers alone
            with suppress(ToolchainError):
                return run(*_SKIP_UNUSED_HEADERS)
        return run()

    if not ((nvcc := shutil.which("nvcc")) and (release := _release_of(nvcc, r"release .*V((\d+)\.(\d+)\S*)"))):
        return None
    version, cuda = f"nvcc {release[1]}", (int(release[2]), int(release[3]))
    try:
        known = frozenset(map(int, re.findall(r"sm_(\d+)", _run([nvcc, "--list-gpu-code"]))))
    except ToolchainError:  # as before CUDA 11, which is too old to be even a last resort
        UNUSABLE[version] = _TOO_OLD if cuda < _OLDEST_CUDA else "fails to list its architectures"
        return None
    return Toolchain(version, compile, cuda, known)


@cache
def find_gxx() -> Toolchain | None:
    from pytile.runtime.simulator import LINK_FLAGS

    def compile(source: str, flags: Sequence[str]) -> tuple[bytes, str]:
        # Linking is a step of its own, without -fsanitize=thread: the simulator supplies that option's hooks itself.
        return _run_on(
            source,
            lambda file, output: [
                ["g++", "-c", *flags, file, "-o", f"{output}.o"],
                ["g++", f"{output}.o", *LINK_FLAGS, "-o", output],
            ],
        )

    release = _release_of(gxx, ".+") if (gxx := shutil.which("g++")) else None
    return release and Toolchain(release[0], compile)


@cache
def find_nvrtc() -> Toolchain | None:
    def compile(source: str, flags: Sequence[str]) -> tuple[bytes, str]:
        # A hit in NVRTC's own cache would skip ptxas, and so its report.
        uncached = ["--no-cache"] if (major, minor) >= _NVRTC_CACHES_SINCE else []
        as_nvcc = "-D__asm__=asm", "--device-int128"
        options = [flag.encode() for flag in (*for_nvrtc(flags), *uncached, *as_nvcc) if flag != AS_PTX]
        size_of, get = (
            (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
            if AS_PTX in flags
            else (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        )
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), _SOURCE.encode(), 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise _failure("NVRTC", log.decode(errors="replace").rstrip("\0"))
            image = bytes(size_of(program)[1])
            get(program, image)
            return image, log.decode(errors="replace").rstrip("\0")
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        if type(error).__name__ != "DynamicLibNotFoundError":  # which says only that it is not installed
            UNUSABLE["NVRTC"] = f"does not load ({' '.join(str(error).split())})"
        return None
    return Toolchain(f"NVRTC {major}.{minor}", compile, (major, minor), frozenset(nvrtc.nvrtcGetSupportedArchs()[1]))


def _run_on(source: str, commands: Callable[[str, str], list[list[str]]], name: str = _SOURCE) -> tuple[bytes, str]:
    """Runs the commands that turn a source file into an output file."""
    with tempfile.TemporaryDirectory(prefix="pytile-") as folder:
        file, output = Path(folder, name), Path(folder, _OUTPUT)
        file.write_text(source, encoding="utf-8")
        log = "".join(_run(command) for command in commands(str(file), str(output)))
        return output.read_bytes(), log


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    except OSError as error:
        is_there = isinstance(error, FileNotFoundError) and shutil.which(command[0])
        reason = "its interpreter or loader is missing" if is_there else error.strerror
        raise ToolchainError(f"{command[0]} does not start:\n{reason}", "repair it, or take it off PATH") from None
    if done.returncode:
        raise _failure(command[0], done.stdout)
    return done.stdout


def _failure(compiler: str, log: str) -> ToolchainError:
    return ToolchainError(
        f"{compiler} failed:\n{log.strip()}",
        "`pytile emit` prints the source. Unless compile_flags or the set-up are wrong, this is a bug in pytile",
    )
