"""What each chip has."""

from collections.abc import Mapping
from dataclasses import dataclass

from pytile.errors import CompileError


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that one block may have
    processors: int  # of the largest card
    has_fp8: bool = False  # in its tensor cores
    has_stmatrix: bool = False
    has_tma: bool = False
    has_wgmma: bool = False
    warp_size: int = 32
    max_threads: int = 1024
    registers: int = 65536  # of one block

    def __str__(self) -> str:
        return self.name


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", (8, 0), 163 * 1024, 108),
        Target("sm_89", (8, 9), 99 * 1024, 128, has_fp8=True),
        Target("sm_90a", (9, 0), 227 * 1024, 132, has_fp8=True, has_stmatrix=True, has_tma=True, has_wgmma=True),
    )
}


def find_target(description: str | Mapping[str, object] | Target) -> Target:
    """Takes "sm_90a", "cuda -arch=sm_90" or {"kind": "cuda", "arch": "sm_90"}."""
    if isinstance(description, Target):
        return description
    name = str(description.get("arch")) if isinstance(description, Mapping) else description.rpartition("=")[2]
    if target := TARGETS.get(name) or TARGETS.get(name + "a"):
        return target
    raise CompileError(f"unknown target {description!r}", f"choose one of {', '.join(TARGETS)}")
