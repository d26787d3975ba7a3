"""A benchmark case, which is one row of the operators' table."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from compilers import load
from torch import Tensor
from workloads import Result

# Given the inputs, it compiles and rearranges what it needs. Only the call that it returns is timed.
Implementation = Callable[..., Callable[[], Result]]
EXAMPLES_VARIABLE, SEED_VARIABLE = "TILELANG_EXAMPLES", "SHAPES_SEED"


@dataclass(frozen=True)
class Case:
    inputs: Callable[[], list[Tensor]]  # on the default device
    reference: Callable[..., Result]  # (*inputs) -> float32
    work: float  # floating-point operations, or bytes where the unit is TB/s
    unit: str
    pytile: Implementation
    library: Implementation | None = None
    tilelang: Implementation | None = None
    tolerance: float = 6e-3  # on |result - reference| / |reference|
    group: str | None = None  # rows of one group also get a geometric mean
    library_is_a_copy: bool = False  # which only shows the speed of memory, and is not checked


def example(file: str) -> ModuleType:
    """One of TileLang's own, under TileLang."""
    path = Path(os.environ[EXAMPLES_VARIABLE], file)
    sys.path.insert(0, str(path.parent))  # it may import its neighbours
    return load(path, "tilelang")
