"""Where a kernel's time goes, line by line, from clock reads that the compiler inserts."""

from pytile.profiling.capture import profile, profiling
from pytile.profiling.figures import Cost, KernelProfile
from pytile.profiling.report import Profile

__all__ = ["Cost", "KernelProfile", "Profile", "profile", "profiling"]
