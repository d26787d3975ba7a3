"""Kernels, and the functions that launch them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from pytile.errors import Location
from pytile.ir.arithmetic.intervals import Contents
from pytile.ir.expressions import Buffer, Expr, Var, all_of
from pytile.ir.plan import Plan
from pytile.ir.records import record
from pytile.ir.remarks import Remark
from pytile.ir.statements import Block
from pytile.layout import Layout, Swizzle


@record()
class Rasterization:
    """The author's block swizzle: blocks start in groups of rows or columns of the grid, to share operands in L2."""

    group_size: int
    order: Literal["row", "column"]


@record(eq=False)
class Kernel:
    grid: tuple[Expr, Expr, Expr]  # of constants, scalar parameters and run-time sizes
    blocks: tuple[Var, Var, Var]
    threads: int
    thread: Var  # threads are numbered along one axis; the frontend derives y and z from this
    body: Block
    rasterization: Rasterization | None = None
    location: Location | None = None
    name: str | None = field(default=None, kw_only=True)  # the author's, for its symbol
    internal: bool = field(default=False, kw_only=True, repr=False)  # the compiler added it to the author's kernels
    # The passes fill in the rest. Layouts and swizzles that the author fixed are kept.
    layouts: Mapping[Buffer, Layout] = field(default_factory=dict)
    swizzles: Mapping[Buffer, Swizzle] = field(default_factory=dict)
    offsets: Mapping[Buffer, int] = field(default_factory=dict)  # bytes into shared memory
    cluster: tuple[int, int, int] = field(default=(1, 1, 1), kw_only=True)
    tmem_addresses: Mapping[Buffer, Var] = field(default_factory=dict, kw_only=True)
    contents: tuple[tuple[Buffer, Contents], ...] = field(default=(), kw_only=True, repr=False)  # of integer variables
    plan: Plan = field(default=Plan(), kw_only=True, repr=False)
    remarks: tuple[Remark, ...] = field(default=(), kw_only=True, repr=False)
    size_limits: tuple[Expr, ...] = field(default=(), kw_only=True)  # what its 32-bit arithmetic needs of a launch

    @property
    def has_blocks(self) -> Expr:
        """Whether a call launches it."""
        return all_of(*(extent > 0 for extent in self.grid))

    @property
    def shared_bytes(self) -> int:
        return max((offset + buffer.bytes for buffer, offset in self.offsets.items()), default=0)


@record()
class LaunchCheck:
    """An `assert` outside the kernels, on values known at launch."""

    condition: Expr
    message: str
    location: Location | None = None


@record(eq=False)
class PrimFunc:
    """Kernels that launch in order on one stream.

    A Var in a parameter's shape or strides that is not itself a parameter is a run-time size, read from the arguments.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    kernels: tuple[Kernel, ...]
    workspaces: tuple[Buffer, ...] = ()  # global buffers that last for one call
    checks: tuple[LaunchCheck, ...] = ()
    location: Location | None = None
    preludes: tuple[str, ...] = ()  # the author's own C++, which goes before the kernels
    may_overlap: frozenset[Buffer] = frozenset()  # parameters whose sharing of memory the author answers for
    factories: tuple[str, ...] = ()  # the functions and classes that it is defined in, outermost first
