"""Finds the fastest of a kernel's configurations, and remembers it."""

from pytile.autotuner.decorator import TunedFunction, autotune
from pytile.autotuner.trials import TuningError, get_autotune_inputs, set_autotune_inputs
from pytile.autotuner.tuner import AutoTuner, AutotuneResult

__all__ = [
    "AutoTuner",
    "AutotuneResult",
    "TunedFunction",
    "TuningError",
    "autotune",
    "get_autotune_inputs",
    "set_autotune_inputs",
]
