"""Writes a kernel out as C++ with a C interface, for programs that have no Python."""

from pytile.export.folder import export_kernel

__all__ = ["export_kernel"]
