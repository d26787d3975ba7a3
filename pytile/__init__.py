"""Tile kernels in Python, compiled to readable CUDA and debugged without a GPU."""

from pytile.errors import (
    ArgumentError,
    CompileError,
    PerformanceWarning,
    PytileError,
    SimulationError,
    ToolchainError,
)
from pytile.jit import JITFunction, JITKernel, PassConfigKey, compile, jit
from pytile.math import cdiv, next_power_of_2

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "CompileError",
    "JITFunction",
    "JITKernel",
    "PassConfigKey",
    "PerformanceWarning",
    "PytileError",
    "SimulationError",
    "ToolchainError",
    "cdiv",
    "compile",
    "jit",
    "next_power_of_2",
]
