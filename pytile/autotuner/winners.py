"""Winners on disk. The key is what every candidate traces to, so it covers helpers and captured values too."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Set
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

import pytile
from pytile.errors import Location
from pytile.runtime import cache, devices, toolchains

FORMAT = 1


@dataclass(frozen=True)
class Winner:
    position: int  # among the candidates
    latency: float  # milliseconds
    ref_latency: float | None
    dropped: list[tuple[int, str]]  # positions, with the reasons


def key(device: torch.device, *determinants: object) -> str:
    gpu = torch.cuda.get_device_properties(device)
    # The count of multiprocessors tells a slice of a GPU from the whole. AMD's name may be just "AMD Radeon Graphics",
    # but there the target, which is among the determinants, is the chip.
    subject = (FORMAT, pytile.__version__, gpu.name, gpu.multi_processor_count, determinants)
    return f"tuned/{cache.key(_Fingerprints().of(subject))}"


def load(key: str) -> Winner | None:
    entry = cache.load(key, _compiler())
    return Winner(**json.loads(entry.binary)) if entry else None


def store(key: str, winner: Winner) -> None:
    cache.store(key, cache.Entry(json.dumps(asdict(winner)).encode(), _compiler() or "", log=""))


def _compiler() -> str | None:
    toolchain = toolchains.find_device_compiler(devices.native_target().name)
    return toolchain.version if toolchain else None


class _Fingerprints:
    """Digests that are the same in every process, and wherever in a file the kernel stands."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}  # holding the node keeps its id from being reused
        self._identities = 0

    def of(self, node: object) -> str:
        if id(node) not in self._known:
            self._known[id(node)] = node, hashlib.sha256(repr(self._content(node)).encode()).hexdigest()
        return self._known[id(node)][1]

    def _content(self, node: Any) -> object:
        kind = type(node)
        if isinstance(node, Location):
            return None
        if dataclasses.is_dataclass(kind):
            parts = [kind.__name__, *(self.of(getattr(node, field.name)) for field in dataclasses.fields(kind))]
            if kind.__eq__ is object.__eq__:  # two variables of one name are still two variables
                self._identities += 1
                parts.append(str(self._identities))
            return parts
        if isinstance(node, tuple | list):
            return [self.of(item) for item in node]
        if isinstance(node, Mapping):
            return [self.of(item) for item in node.items()]
        if isinstance(node, Set):
            return sorted(self.of(item) for item in node)
        if isinstance(node, np.ndarray):
            return node.shape, node.dtype, node.tobytes()
        return node
