"""How candidates are fed, checked and timed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from pytile.errors import ArgumentError
from pytile.profiler.inputs import TensorSupplyType
from pytile.profiler.timing import Backend
from pytile.profiler.tolerance import Tolerance
from pytile.runtime.params import KernelParam

_AMOUNTS = "rtol", "atol", "max_mismatched_ratio", "warmup", "rep", "budget", "timeout", "early_stop_factor"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `autotune` and `AutoTuner.set_profile_args`."""

    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[[list[KernelParam]], Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    skip_check: bool = False
    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    warmup: float = 25  # milliseconds
    rep: float = 100  # milliseconds
    budget: float | None = None  # seconds, for a search with no list
    timeout: float | None = 100  # seconds, for one run
    backend: Backend = "event"
    early_stop: bool = False
    early_stop_factor: float = 2.0
    cache_input_tensors: bool = False  # accepted for TileLang's sake: inputs are reused wherever they fit

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list | tuple | range):
                hint = f"to tune a parameter of that name, write autotune({{{name!r}: [...]}})"
                raise ArgumentError(f"{name} is an option of autotune", hint)
            if name.endswith("_prog") and not (value is None or callable(value)):
                raise ArgumentError(f"{name} must be a function, not {value!r}")
            if name in _AMOUNTS and not (value is None or (isinstance(value, Real) and float(value) >= 0)):
                raise ArgumentError(f"{name} must be a number that is not negative, not {value!r}")

    @property
    def most_seconds(self) -> float:
        return math.inf if self.timeout is None else self.timeout

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance.given(self.rtol, self.atol, self.max_mismatched_ratio)

    @property
    def compares_candidates(self) -> bool:
        return not (self.skip_check or self.ref_prog)

    @property
    def reference(self) -> Callable[..., Any] | None:
        """What candidates are checked against."""
        return None if self.skip_check else self.ref_prog


OPTIONS = tuple(it.name for it in fields(Options))
