"""Loads code objects through HIP's runtime, and gives the launcher that runtime's entry points."""

import ctypes
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from pytile.emit.program import Launch
from pytile.errors import PytileError, ToolchainError
from pytile.runtime import refusals
from pytile.runtime._launcher import HipRuntime, Module

try:
    from hip import hip
except ImportError:
    raise ToolchainError(
        "launching on an AMD GPU needs hip-python", "install the release of hip-python that matches ROCm's"
    ) from None

_ENTRY_POINTS = ("hipModuleLaunchKernel", "hipModuleLaunchCooperativeKernel", "hipGetDevice", "hipSetDevice")
# hip-python 7 ignores ROCM_PATH, and opens the library by its name alone.
_SEARCH_HINT = "put first on LD_LIBRARY_PATH a folder in which libamdhip64.so is torch's own, or a link to it"
_loaded_images: list[bytes] = []  # HIP does not promise to copy them


def load(image: bytes, launches: Sequence[Launch], gpu: int) -> Module:
    """It stays loaded for good, since a queued launch or a graph may outlive the kernel object."""
    runtime = HipRuntime(gpu, *_entry_points())
    limit = _checked(hip.hipDeviceGetAttribute(hip.hipDeviceAttribute_t.hipDeviceAttributeMaxSharedMemoryPerBlock, gpu))
    refusals.check_shared_memory(launches, gpu, limit)
    previous = _checked(hip.hipGetDevice())
    _checked(hip.hipSetDevice(gpu))
    try:
        module = _checked(hip.hipModuleLoadData(image))
        _loaded_images.append(image)
        functions = [_checked(hip.hipModuleGetFunction(module, launch.symbol.encode())) for launch in launches]
        loaded = list(zip(functions, launches, strict=True))
        persistent = [
            _resident_blocks(function, launch, gpu) if launch.is_persistent else 0 for function, launch in loaded
        ]
        cooperative = [_resident_blocks(function, launch, gpu) for function, launch in loaded if launch.is_cooperative]
    finally:
        hip.hipSetDevice(previous)
    make_error = partial(_launch_error, gpu, cooperative)
    handles = [int(function) for function in functions]
    return Module(handles, 0, 0, 0, make_error, resident_blocks=persistent, hip=runtime)  # with none of CUDA's entries


def _resident_blocks(function: Any, launch: Launch, gpu: int) -> int:
    occupancy = hip.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(function, launch.threads, launch.shared_bytes)
    compute_units = hip.hipDeviceGetAttribute(hip.hipDeviceAttribute_t.hipDeviceAttributeMultiprocessorCount, gpu)
    return int(_checked(occupancy) * _checked(compute_units))


def _launch_error(gpu: int, resident_blocks: Sequence[int], status: int) -> PytileError:
    error = _take_error(status)
    is_too_large = status == hip.hipError_t.hipErrorCooperativeLaunchTooLarge
    return refusals.cooperative_grid_too_large(gpu, resident_blocks) if is_too_large else error


@cache
def _entry_points() -> list[int]:
    with _preferring_torchs_runtime():
        try:
            _checked(hip.hipRuntimeGetVersion())  # hip-python opens the library at its first call
        except RuntimeError as error:
            raise ToolchainError(f"hip-python cannot open HIP's runtime: {error}", _SEARCH_HINT) from None
    # hipGetProcAddress takes other arguments in each release of hip-python.
    runtime = ctypes.CDLL(_loaded_runtimes()[0])
    return [ctypes.c_void_p.from_buffer(runtime[name]).value or 0 for name in _ENTRY_POINTS]


@contextmanager
def _preferring_torchs_runtime() -> Iterator[None]:
    """Torch may bring a copy of its own, whose streams and memory the copy in ROCM_PATH knows nothing of."""
    installed = os.environ.get("ROCM_PATH")
    os.environ["ROCM_PATH"] = str(Path(_loaded_runtimes()[0]).parents[1])
    try:
        yield
    finally:
        if installed is None:
            del os.environ["ROCM_PATH"]
        else:
            os.environ["ROCM_PATH"] = installed
    if len(copies := _loaded_runtimes()) > 1:
        raise ToolchainError(
            f"torch and hip-python must share one HIP runtime, but have loaded {' and '.join(copies)}",
            f"make no call of hip-python before the first launch, or {_SEARCH_HINT}",
        )


def _loaded_runtimes() -> list[str]:
    return sorted(set(re.findall(r"/.*/libamdhip64\.so.*", Path("/proc/self/maps").read_text())))


def _checked(result: tuple[Any, ...]) -> Any:
    """The value, if any, that follows a call's status."""
    status, *values = result
    if status != hip.hipError_t.hipSuccess:
        raise _take_error(int(status))
    return values[0] if values else None


def _take_error(status: int) -> ToolchainError:
    hip.hipGetLastError()  # or torch would report it again, after its own next launch
    code = hip.hipError_t(status)
    return ToolchainError(f"HIP reports {code.name}: {hip.hipGetErrorString(code)[1]}")
