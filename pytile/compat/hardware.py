"""TileLang's questions about the GPU. Where there is none, the answers describe the simulated target."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

import torch

import pytile.language as T
from pytile.runtime import devices

_SIMULATED_MULTIPROCESSORS = 4


class Target(str):
    """A target's spelling, with the attributes of TVM's object that programs read."""

    def __new__(cls, spelling: str | Mapping[str, object] = "cuda") -> Self:
        if isinstance(spelling, Mapping):
            spelling = " ".join(
                [str(spelling["kind"]), *(f"-{k}={spelling[k]}" for k in ("arch", "mcpu") if k in spelling)]
            )
        return super().__new__(cls, spelling)

    @property
    def kind(self) -> SimpleNamespace:
        return SimpleNamespace(name="cuda" if self.startswith(("sm_", "auto")) else self.split()[0])

    @property
    def arch(self) -> str:
        return devices.choose_target(self).name

    @property
    def attrs(self) -> dict[str, str]:
        return {"arch": self.arch}


def determine_target(target: str | Mapping[str, object] = "auto", return_object: bool = False) -> Target:
    return Target("cuda" if target == "auto" else target)


def target_is_cuda(target: str) -> bool:
    return bool(Target(target).kind.name == "cuda")


def target_is_hip(target: str) -> bool:
    return bool(Target(target).kind.name == "hip")


def target_is_gfx950(target: str) -> bool:
    return "gfx950" in Target(target)


def get_target_compute_version(target: devices.TargetLike = None) -> str:
    capability = (target is None and devices.current_capability()) or devices.choose_target(target).capability
    return "{}.{}".format(*capability)


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)


def get_current_device() -> int | str:
    return torch.cuda.current_device() if devices.current_capability() else "cpu"


def get_cuda_device_properties(device_id: int = 0) -> Any:
    return torch.cuda.get_device_properties(device_id) if devices.current_capability() else None


def get_device_name(device_id: int = 0) -> str:
    gpu = get_cuda_device_properties(device_id)
    return str(gpu.name) if gpu else f"simulated {devices.choose_target()}"


def get_num_sms(device_id: int = 0) -> int:
    gpu = get_cuda_device_properties(device_id)
    return int(gpu.multi_processor_count) if gpu else _SIMULATED_MULTIPROCESSORS


def determine_fp8_type(fp8_format: str = "e4m3") -> T.dtype:
    if fp8_format not in ("e4m3", "e5m2"):
        raise ValueError(f"the fp8 format is e4m3 or e5m2, not {fp8_format!r}")
    return T.float8_e4m3fn if fp8_format == "e4m3" else T.float8_e5m2


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> torch.dtype:
    return determine_fp8_type(fp8_format).as_torch()
