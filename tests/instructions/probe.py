"""A probe: a small kernel, its inputs, and how to judge its output."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pytile.emit.matrix_wrappers import matrix_wrappers
from pytile.ir.matrix import MatrixInstruction

PROBE_HEADERS = Path(__file__).parent / "probes"
RECORDED = Path(__file__).parent / "recorded"
POISON = 0xA5
TRAPPED = np.zeros(0, np.uint8)  # the output of a kernel that the machine stopped


@dataclass(frozen=True)
class TensorMap:
    """A tensor over the array that `over` names. Axes come innermost first, and strides count bytes."""

    over: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    dtype: str | None = None  # it matters only to a store that adds


@dataclass(frozen=True, eq=False)
class Probe:
    name: str
    code: str  # the kernel's body, which sees `out` and each input by its name
    out: np.ndarray  # as it is before the launch
    inputs: dict[str, np.ndarray | TensorMap | int] = field(default_factory=dict)
    threads: int = 128
    grid: tuple[int, int, int] = (1, 1, 1)
    needs: tuple[int, int] = (8, 0)  # the lowest compute capability
    instruction: MatrixInstruction | None = None
    expected: np.ndarray | None = None  # from NumPy, where the result has a definition of its own
    ulps: np.ndarray | int = 0
    rows: tuple[str, ...] = ()  # what each row of the output holds
    cluster: tuple[int, int, int] | None = None
    cooperative: bool = False

    @property
    def definition(self):
        """The kernel, less its name. Probes that differ only in their inputs share one."""
        types = {np.ndarray: "Pointer", TensorMap: "TL_GRID_CONSTANT TensorMap", int: "int"}
        parameters = "".join(f", {types[type(value)]} {name}" for name, value in self.inputs.items())
        return f"TL_KERNEL({self.threads}, 1) void KERNEL(Pointer out{parameters}) {{\n{self.code}\n}}"

    @property
    def symbol(self):
        return "probe_" + hashlib.sha256(self.definition.encode()).hexdigest()[:12]

    def differences(self, found, wanted):
        """A description of where two outputs differ, which is empty if they agree."""
        if found.size == 0 or wanted.size == 0:
            return "" if found.size == wanted.size else f"{self.name} {'ran' if found.size else 'trapped'}"
        places = np.argwhere(np.maximum(found, wanted) - np.minimum(found, wanted) > self.ulps)
        lines = [f"{self.name} differs in {len(places)} of {found.size} places"]
        for at in map(tuple, places[:: 1 + len(places) // 8].tolist()):
            lines.append(f"{self.rows[at[0]] if self.rows else ''} at {at}: {found[at]:#x}, not {wanted[at]:#x}")
        return "\n  ".join(lines) if len(places) else ""


def source(probes):
    kernels = {probe.symbol: probe.definition for probe in probes}
    return "\n".join(
        [
            '#include "instructions.h"',
            matrix_wrappers(probe.instruction for probe in probes if probe.instruction),
            '#include "probes.h"',
            *(f"{text.replace('void KERNEL', f'void {name}')}\nTL_EXPORT({name})\n" for name, text in kernels.items()),
        ]
    )


def poisoned(*shape, dtype=np.uint64):
    return np.full((*shape, np.dtype(dtype).itemsize), POISON, np.uint8).view(dtype).reshape(shape)


def random_bits(seed, *shape, dtype=np.uint64):
    """A hash, because NumPy's generators may change between versions and the recording cannot."""
    data = hashlib.shake_128(seed.encode()).digest(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def random_below(limit, seed, *shape):
    return (random_bits(seed, *shape, dtype=np.uint32) % limit).astype(np.int64)
