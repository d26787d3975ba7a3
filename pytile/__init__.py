"""Tile kernels in Python, compiled to readable CUDA or HIP and debugged without a GPU."""

import importlib
from typing import TYPE_CHECKING

from pytile.errors import (
    ArgumentError,
    CompileError,
    PerformanceWarning,
    PytileError,
    SimulationError,
    ToolchainError,
)
from pytile.jit import JITFunction, JITKernel, PassConfigKey, compile, jit, par_compile
from pytile.math import cdiv, next_power_of_2
from pytile.version import __version__ as __version__

# These bring in torch, so they are imported when first used.
if TYPE_CHECKING:
    from pytile import autotuner as autotuner
    from pytile import language as language
    from pytile import ops as ops
    from pytile import profiler as profiler
    from pytile import profiling as profiling
    from pytile import testing as testing
    from pytile.autotuner import autotune
    from pytile.profiler import TensorSupplyType
    from pytile.profiling import profile
else:

    def __getattr__(name: str) -> object:
        if name in ("autotuner", "ops", "profiler", "profiling", "testing"):
            return importlib.import_module(f"pytile.{name}")
        if home := {"autotune": "autotuner", "profile": "profiling", "TensorSupplyType": "profiler"}.get(name):
            return getattr(__getattr__(home), name)
        raise AttributeError(f"module 'pytile' has no attribute {name!r}")


__all__ = [
    "ArgumentError",
    "CompileError",
    "JITFunction",
    "JITKernel",
    "PassConfigKey",
    "PerformanceWarning",
    "PytileError",
    "SimulationError",
    "TensorSupplyType",
    "ToolchainError",
    "autotune",
    "cdiv",
    "compile",
    "jit",
    "next_power_of_2",
    "par_compile",
    "profile",
]
