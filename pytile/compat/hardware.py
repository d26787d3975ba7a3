"""TileLang's questions about the GPU. Where there is none, the answers describe the simulated target."""

import os
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Self

import torch

import pytile.language as T
from pytile.errors import ToolchainError
from pytile.language.core.values import ElementType
from pytile.runtime import devices, toolchains
from pytile.targets import Target as Architecture

_SIMULATED_SMS = 4
_UNITS = {"bytes": 1, "kb": 2**10, "mb": 2**20}


class Target(str):
    """A target's spelling, with the attributes of TVM's object that programs read."""

    def __new__(cls, spelling: str | Mapping[str, object] = "cuda") -> Self:
        if isinstance(spelling, Mapping):
            spelling = " ".join(
                [str(spelling["kind"]), *(f"-{k}={spelling[k]}" for k in ("arch", "mcpu") if k in spelling)]
            )
        return super().__new__(cls, spelling)

    @classmethod
    def current(cls, allow_none: bool = True) -> Self:
        return cls(devices.kind_of(devices.choose_target()))

    @property
    def kind(self) -> SimpleNamespace:
        is_arch = self.startswith(("sm_", "gfx", "auto"))
        return SimpleNamespace(name=devices.kind_of(devices.choose_target(self)) if is_arch else self.split()[0])

    @property
    def arch(self) -> str:
        return devices.choose_target(self).name

    mcpu = arch

    @property
    def attrs(self) -> dict[str, object]:
        target = devices.choose_target(self)
        return {"mcpu" if target.is_amd else "arch": target.name, "thread_warp_size": target.warp_size}


def auto_detect_target() -> Target:
    return Target.current()


def determine_target(target: str | Mapping[str, object] = "auto", return_object: bool = False) -> Target:
    return Target(Target(target).kind.name if target == "auto" else target)


def target_is_cuda(target: str) -> bool:
    return bool(Target(target).kind.name == "cuda")


def nvidia_test(is_true: Callable[[Architecture], bool]) -> Callable[[str], bool]:
    """One that is false of every AMD target."""
    return lambda target: target_is_cuda(target) and is_true(devices.choose_target(target))


def target_has_stmatrix(target: str, is_m16n8: bool = False) -> bool:
    return nvidia_test(lambda it: it.capability >= ((10, 0) if is_m16n8 else (9, 0)))(target)


def target_is_hip(target: str) -> bool:
    return bool(Target(target).kind.name == "hip")


def target_is_gfx950(target: str) -> bool:
    return target_get_mcpu(target) == "gfx950"


def target_is_cdna(target: str) -> bool:
    return (target_get_mcpu(target) or "").startswith("gfx9")


def target_is_rdna(target: str) -> bool:
    return (target_get_mcpu(target) or "").startswith("gfx1")


def target_get_rdna_generation(target: str) -> int:
    return devices.choose_target(target).capability[0] if target_is_rdna(target) else 0


def target_get_mcpu(target: str) -> str | None:
    return Target(target).mcpu if target_is_hip(target) else None


def target_get_warp_size(target: str) -> int:
    return devices.choose_target(target).warp_size


def rocm_warp_size_for_arch(arch: str | None) -> int | None:
    return (64 if arch.startswith("gfx9") else 32) if arch else None


def get_target_compute_version(target: devices.TargetLike = None) -> str:
    present = devices.current_capability()
    capability = present if target is None and isinstance(present, tuple) else devices.choose_target(target).capability
    return "{}.{}".format(*capability)


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)


def since(major: int, minor: int) -> Callable[..., bool]:
    """A test of a compute capability such as "9.0", by default the GPU's."""

    def test(compute_version: str | None = None, target: devices.TargetLike = None) -> bool:
        return parse_compute_version(compute_version or get_target_compute_version(target)) >= (major, minor)

    return test


def get_target_arch(compute_version: str | tuple[int, int]) -> str:
    major, minor = parse_compute_version(compute_version) if isinstance(compute_version, str) else compute_version
    return f"{major}{minor}{'a' if major >= 9 else ''}"


def get_nvcc_version() -> tuple[int, ...]:
    """NVRTC's, where that stands in for nvcc."""
    if not (compiler := toolchains.find_device_compiler(devices.choose_target("cuda").name)):
        raise ToolchainError("found neither nvcc nor NVRTC for this GPU", toolchains.nvidia_compiler_hint())
    return tuple(map(int, compiler.version.split()[-1].split(".")))


def get_cuda_version(cuda_path: str | None = None) -> tuple[int, ...]:
    return get_nvcc_version()


def check_cuda_availability() -> bool:
    return bool(toolchains.find_nvcc() or toolchains.find_nvrtc())


def check_hip_availability() -> bool:
    return bool(torch.version.hip)


def device_synchronize(device: int | str | torch.device | None = None) -> None:
    if devices.current_capability():
        torch.cuda.synchronize(device)


def get_available_cpu_count() -> int:
    return len(os.sched_getaffinity(0))


def get_max_dynamic_shared_memory(device: int | torch.device | None = None) -> int:
    """The most that a block may ask for."""
    gpu = torch.cuda.get_device_properties(device) if devices.current_capability() else None
    return int(getattr(gpu, "shared_memory_per_block_optin", 0) or devices.choose_target().shared_bytes)


def get_shared_memory_per_block(device_id: int = 0, format: str = "bytes") -> int:
    """What a block gets without opting in to more."""
    target = devices.choose_target()
    return (target.shared_bytes if target.is_amd else 48 * 1024) // _UNITS[format]


def get_max_dynamic_shared_size_bytes(device_id: int = 0, format: str = "bytes") -> int:
    """Despite its name, that of a whole SM, with what NVIDIA's GPUs reserve for each block."""
    reserved = 0 if torch.version.hip else devices.choose_target().reserved_bytes
    return (get_max_dynamic_shared_memory(device_id) + reserved) // _UNITS[format]


def get_registers_per_block(device_id: int = 0) -> int:
    return devices.choose_target().registers


def get_current_device() -> int | str:
    return torch.cuda.current_device() if devices.current_capability() else "cpu"


def get_cuda_device_properties(device_id: int = 0) -> Any:
    return torch.cuda.get_device_properties(device_id) if devices.current_capability() else None


def get_device_name(device_id: int = 0) -> str:
    gpu = get_cuda_device_properties(device_id)
    return str(gpu.name) if gpu else f"simulated {devices.choose_target()}"


def get_num_sms(device_id: int = 0) -> int:
    gpu = get_cuda_device_properties(device_id)
    return int(gpu.multi_processor_count) if gpu else _SIMULATED_SMS


def determine_fp8_type(fp8_format: str = "e4m3") -> ElementType:
    if fp8_format not in ("e4m3", "e5m2"):
        raise ValueError(f"the fp8 format is e4m3 or e5m2, not {fp8_format!r}")
    if devices.choose_target().name == "gfx942":  # the one architecture whose matrix cores take the FNUZ formats
        return T.float8_e4m3fnuz if fp8_format == "e4m3" else T.float8_e5m2fnuz
    return T.float8_e4m3fn if fp8_format == "e4m3" else T.float8_e5m2


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> torch.dtype:
    return determine_fp8_type(fp8_format).as_torch()
