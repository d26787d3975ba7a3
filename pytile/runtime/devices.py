"""Which target to compile for, and which GPUs can run it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from pytile.targets import TARGETS, Target, find_target

if TYPE_CHECKING:
    import torch

TargetLike = str | Mapping[str, object] | Target | None
Capability = tuple[int, int]

_OPEN_CHOICES = (None, "", "auto", "cuda", {"kind": "cuda"})


def choose_target(requested: TargetLike = None) -> Target:
    """The one requested, else PYTILE_TARGET, else the best for the GPU present, else sm_90a."""
    for choice in (requested, os.environ.get("PYTILE_TARGET")):
        if choice is not None and choice not in _OPEN_CHOICES:
            return find_target(choice)
    return _best_target(current_capability())


@cache
def _best_target(capability: Capability | None) -> Target:
    runnable = [target for target in TARGETS.values() if architecture(target, capability)]
    return max(runnable, key=lambda target: target.capability, default=TARGETS["sm_90a"])


def architecture(target: Target, capability: Capability | None) -> str | None:
    """What to compile a target's source as, for a GPU to run it. None if that GPU cannot, or there is no GPU."""
    if target.is_amd:
        return None
    if capability == target.capability:
        return target.name
    # The instructions of an "a" target exist on that one chip.
    if capability is None or capability < target.capability or target.name.endswith("a"):
        return None
    return "sm_{}{}".format(*capability)


def current_capability() -> Capability | None:
    import torch

    return capability_of(torch.cuda.current_device()) if _has_gpu() else None


@cache
def capability_of(gpu: int) -> Capability:
    import torch

    return torch.cuda.get_device_capability(gpu)


@cache
def _has_gpu() -> bool:
    import torch

    return torch.version.cuda is not None and torch.cuda.is_available()


def default_tensor(target: Target) -> torch.Tensor:
    """An empty tensor on the device of a call that passes no tensor."""
    import torch

    return torch.empty(0, device="cuda" if architecture(target, current_capability()) else "cpu")
