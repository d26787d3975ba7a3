"""IR to C++."""

from pytile.emit.kernels import compile_program

__all__ = ["compile_program"]
