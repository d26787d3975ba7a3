"""Checks a kernel against a reference, and times it."""

from pytile.profiler.inputs import TensorSupplyType
from pytile.profiler.profiler import Profiler
from pytile.profiler.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
