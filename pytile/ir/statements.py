"""Statements. A kernel means what its statements do when run in order, each finished by all threads before the next.

Each statement declares the memory that it touches in `accesses`, and what it acquires and releases in `ordering`. Loads
inside its expressions count by themselves.
"""

from __future__ import annotations

import math
from dataclasses import field
from functools import cached_property
from typing import Literal

from pytile.errors import Location
from pytile.ir.expressions import FALSE, TRUE, Address, Buffer, Call, Const, Expr, Lambda, Patches, Var, View, static
from pytile.ir.intrinsics import ACQUIRE, BARRIER, GRID_BARRIER, INTRINSICS, RELEASE, UNORDERED, Intrinsic, Ordering
from pytile.ir.matrix import GemmPlan, MatrixInstruction
from pytile.ir.records import record
from pytile.ir.warps import NARROWEST_WARP
from pytile.layout import Layout

ReduceOp = Literal["sum", "max", "min", "absmax", "bitand", "bitor", "bitxor"]
ReducerOp = Literal["sum", "max", "min", "bitand", "bitor", "bitxor"]
AsyncUnit = Literal["cp_async", "tma_store", "wgmma", "tcgen05"]
Mode = Literal["read", "write", "atomic"]
MemoryOrder = Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"]

_LONGEST_UNROLLED = 256


@record()
class Access:
    buffer: Buffer
    mode: Mode
    whole: bool = False  # a write that replaces every element
    deferred: bool = False  # starts here, and is over only at a later wait
    by_proxy: bool = False  # made by TMA or WGMMA, which are ordered with ordinary accesses only by a proxy fence
    commutes: str | Var | None = None  # atomics that have the same mark here may happen in either order

    def __post_init__(self) -> None:
        object.__setattr__(self, "buffer", self.buffer.root)

    @property
    def writes(self) -> bool:
        return self.mode != "read"


def _signal(barrier: Buffer) -> Access:
    return Access(barrier, "atomic", commutes="signal")


@record(eq=False)
class Stmt:
    location: Location | None = field(default=None, kw_only=True, repr=False)

    def accesses(self) -> tuple[Access, ...]:
        return ()

    def ordering(self) -> Ordering:
        return UNORDERED


Block = tuple[Stmt, ...]

# What one thread does. Outside a Parallel, every thread does it.


@record(eq=False)
class Let(Stmt):
    """Binds `var` until the end of the enclosing block."""

    var: Var
    value: Expr
    below: Expr | None = None  # if given, passes know only that it counts from 0 up to this


@record(eq=False)
class Assume(Stmt):
    """The author's word that a condition holds for the rest of the enclosing block."""

    condition: Expr


@record(eq=False)
class Declare(Stmt):
    """Confines a local buffer to the rest of the enclosing block."""

    buffer: Buffer


@record(eq=False)
class Comment(Stmt):
    """Heads a part of the generated code, and does nothing."""

    text: str


@record(eq=False)
class Store(Stmt):
    """Outside a global buffer's shape, on any axis, it is dropped."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    is_copy: bool = False  # it is part of a copy, which keeps its bounds checks when all others are off

    def accesses(self) -> tuple[Access, ...]:
        return (Access(self.buffer, "write", whole=not self.indices),)


@record(eq=False)
class Atomic(Stmt):
    """Updates an element of shared or global memory, and binds `result`, as a Let would, to its old value."""

    op: Literal["add", "max", "min", "or", "load", "store"]
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr | None  # None for a load
    result: Var | None = None
    order: MemoryOrder = "relaxed"
    guard: Expr = TRUE  # where it fails, nothing happens and `result` is zero
    of_tile: bool = field(default=False, repr=False)  # so threads that have the same operands make it once in all

    @property
    def only_adds_to_tensor(self) -> bool:
        """With no result and no order, as a vectorized `red` or a TMA reduce does."""
        return (self.op, self.result, self.order, self.buffer.scope) == ("add", None, "relaxed", "global")

    def accesses(self) -> tuple[Access, ...]:
        """One that gives its old value can tell the order of others, though not of its own repeats."""
        commutes = self.op if self.op == "load" or self.result is None else self.result
        return (Access(self.buffer, "atomic", commutes=None if self.op == "store" else commutes),)

    def ordering(self) -> Ordering:
        """Any load may be the poll of a spin."""
        return Ordering(
            acquires=self.op == "load" or (self.op != "store" and self.order not in ("relaxed", "release")),
            releases=self.op != "load" and self.order not in ("relaxed", "acquire"),
            crosses_blocks=self.buffer.scope == "global" and (self.result is not None or self.order != "relaxed"),
        )


@record(eq=False)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()


@record(eq=False)
class For(Stmt):
    """Counts `var` from 0 while it is below `extent`, which reads no memory. A start and a step become a Let."""

    var: Var
    extent: Expr
    body: Block
    unroll: int | None = None  # None leaves it to the device compiler, 0 is in full, and n is by that factor
    stages: int = 0  # how many iterations' loads may be in flight: a hint
    independent: bool = False  # the author's word that its iterations may run at once
    by_author: bool = field(default=False, repr=False)  # no pass made it


def unrolling(extents: tuple[Expr, ...]) -> int | None:
    """For the loops over a local array, which stays in registers only if they are unrolled."""
    return 0 if all(isinstance(it, Const) and it.value <= _LONGEST_UNROLLED for it in extents) else None


@record(eq=False)
class Loop(Stmt):
    """Repeats until a Break."""

    body: Block


@record(eq=False)
class Break(Stmt):
    pass


@record(eq=False)
class Continue(Stmt):
    pass


# What the threads do together.


@record(eq=False)
class TileOp(Stmt):
    """An operation that the threads share. All of them must reach it."""


@record(eq=False)
class Parallel(TileOp):
    """Runs each iteration once, in no order. The body holds no TileOp, and the extents read no memory."""

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    layout: Layout | None = None  # which thread runs which iteration
    deferred: bool = False  # its stores of loaded values may be cp.async, which a Wait completes
    by_hand: bool = False  # the author's own Wait
    overwrites: Buffer | None = None  # a buffer that it is known to store every element of
    coalesced_width: int = 0  # the author's count of consecutive iterations for each thread
    is_copy: bool = False  # it was made from a Copy
    at_edge: bool = field(default=False, kw_only=True, repr=False)  # another copy of it takes the interior tiles
    allow_tma: bool = True
    patches: Patches | None = None  # all that it does is to copy these to the whole of a buffer

    def accesses(self) -> tuple[Access, ...]:
        return (Access(self.overwrites, "write", whole=True),) if self.overwrites else ()


@record(eq=False)
class Copy(TileOp):
    """Walks `dst`, converting as Cast does. Where `src` is shorter, the rest is zero.

    The walked axes of the two views pair up in order. Neither buffer is local: each thread makes such a copy with For.
    """

    src: View
    dst: View
    allow_tma: bool = True
    deferred: bool = False  # may be cp.async, which a Wait completes
    by_hand: bool = False  # the author's own Wait
    coalesced_width: int = 0  # as a Parallel's

    def accesses(self) -> tuple[Access, ...]:
        return Access(self.src.buffer, "read"), Access(self.dst.buffer, "write", self.dst.is_whole, self.deferred)


@record(eq=False)
class Fill(TileOp):
    dst: View  # not local
    value: Expr

    def accesses(self) -> tuple[Access, ...]:
        return (Access(self.dst.buffer, "write", self.dst.is_whole),)


@record(eq=False)
class Gemm(TileOp):
    """c = a b, plus the old c if `accumulate`, over the last two axes of each view. All extents are constants.

    `a` and `b` are shared or fragments, and `c` is a fragment; `a` and `c` may also be in tensor memory. With WGMMA or
    tcgen05 it only starts; a Wait completes it. A step is 32 bytes of a row of `a`.
    """

    a: View
    b: View
    c: View
    transpose_a: bool
    transpose_b: bool
    accumulate: Expr
    policy: Literal["square", "rows", "columns"] = "square"
    plan: GemmPlan | None = None
    by_hand: bool = False  # it must be WGMMA or tcgen05, and the author waits for it
    # If given, `a` holds half of each row, and this gives the nth 16 bits of a row's 2:4 metadata.
    metadata: Lambda | None = None
    # If given, these give a word for a row of `a` or a column of `b`, and a step. Its first bytes scale the step's
    # blocks of `scale_block` elements: e4m3 for 16, and e8m0 for 32. A uint8 operand is then two fp4 to a byte.
    scales: tuple[Lambda, ...] = ()
    scale_block: int = 0

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N, and K in the stored elements of `a`."""
        return static(self.c.extents[-2]), static(self.c.extents[-1]), static(self.a.extents[-1 - self.transpose_a])

    @property
    def is_wgmma(self) -> bool:
        return self.plan is not None and self.plan.instruction.family == "wgmma"

    @property
    def is_tcgen05(self) -> bool:
        return self.plan.instruction.family == "tcgen05" if self.plan else self.c.buffer.scope == "tmem"

    @property
    def is_async(self) -> bool:
        return self.is_wgmma or self.is_tcgen05

    def accesses(self) -> tuple[Access, ...]:
        reads = (self.a, self.b) if self.accumulate == FALSE else (self.a, self.b, self.c)
        return (
            *(Access(view.buffer, "read", deferred=self.is_async, by_proxy=self.is_async) for view in reads),
            Access(self.c.buffer, "write", self.c.is_whole, self.is_async, self.is_async),
        )


@record(eq=False)
class TmemCopy(TileOp):
    """Copies between a whole fragment of two axes and a matrix in tensor memory, of one shape and dtype."""

    src: View
    dst: View

    @property
    def sides(self) -> tuple[View, View]:
        """The fragment, and the matrix."""
        return (self.src, self.dst) if self.dst.buffer.scope == "tmem" else (self.dst, self.src)

    def accesses(self) -> tuple[Access, ...]:
        return Access(self.src.buffer, "read"), Access(self.dst.buffer, "write", self.dst.is_whole)


@record(eq=False)
class Reduce(TileOp):
    """Folds one axis of `src`, in the dtype of `dst`, whose shape is that of `src` with the axis removed or set to 1.

    Each is shared or a fragment. Unless `clear`, the old `dst` is folded in too.
    """

    op: ReduceOp
    src: Buffer
    dst: Buffer
    axis: int
    clear: bool = True

    def accesses(self) -> tuple[Access, ...]:
        reads = (self.src,) if self.clear else (self.src, self.dst)
        return (*(Access(buffer, "read") for buffer in reads), Access(self.dst, "write", whole=True))


@record(eq=False)
class Scan(TileOp):
    """An inclusive scan, in the dtype of `dst`, of views with equal constant shapes, in shared memory or fragments.

    The views walk at most two axes, and `axis` counts among the walked ones.
    """

    op: Literal["sum", "max"]
    src: View
    dst: View
    axis: int
    reverse: bool = False

    def accesses(self) -> tuple[Access, ...]:
        return Access(self.src.buffer, "read"), Access(self.dst.buffer, "write", self.dst.is_whole)


# Reductions whose steps depend on the width of a warp. The first passes expand them, so no other pass sees one.


@record()
class Reducer:
    """A fragment that any number of threads and parallel iterations may update at once."""

    buffer: Buffer
    op: ReducerOp
    identity: Expr = field(repr=False)
    combine: Lambda = field(repr=False)  # of two values in the buffer's dtype


@record(eq=False)
class ReducerUpdate(Stmt):
    """Contributes to an element, which gets the value at the next FinalizeReducer unless it is overwritten first."""

    reducer: Reducer
    indices: tuple[Expr, ...]
    value: Expr


@record(eq=False)
class FinalizeReducer(TileOp):
    """Folds in the pending updates."""

    reducer: Reducer

    def accesses(self) -> tuple[Access, ...]:
        return Access(self.reducer.buffer, "read"), Access(self.reducer.buffer, "write")


@record(eq=False)
class AllReduce(Stmt):
    """Folds the scalars `totals` over each set of `extent` threads that are `stride` apart, and gives all the result.

    `body` is the combiner: it folds `others`, which stand for another thread's totals, into this thread's.
    """

    totals: tuple[Buffer, ...]
    others: tuple[Var, ...]
    body: Block
    stride: int
    extent: int

    def lanes(self, warp_size: int) -> int:
        """How many threads of a set can be folded by shuffles."""
        return math.gcd(self.extent, warp_size // self.stride) if warp_size % self.stride == 0 else 1

    @property
    def may_cross_warps(self) -> bool:
        return self.lanes(NARROWEST_WARP) < self.extent

    def accesses(self) -> tuple[Access, ...]:
        return (*(Access(it, "read") for it in self.totals), *(Access(it, "write") for it in self.totals))

    def ordering(self) -> Ordering:
        return BARRIER if self.may_cross_warps else UNORDERED


# The explicit level: what an expert writes by hand, and what scheduling rewrites plain kernels into.


@record(eq=False)
class Split(TileOp):
    """Threads below `boundary` run `lower`, and the rest `upper`. Only the barriers within them order the two."""

    boundary: int
    lower: Block
    upper: Block
    feeds: bool = False  # `upper` only fills tiles for `lower`, which awaits every one


@record(eq=False)
class Sync(TileOp):
    """A barrier for the threads that reach it or, if those are the whole block, for more.

    At "block", thread groups that have each reached a barrier of their own wait for each other. At "warp",
    only the lanes of each warp do.
    """

    reach: Literal["warp", "group", "block", "cluster", "grid"] = "group"
    internal: bool = False  # part of an operation, such as an all-reduce, so it never reaches further
    threads: int = field(default=0, kw_only=True, repr=False)  # at "warp", so many of the first threads need it

    def ordering(self) -> Ordering:
        return GRID_BARRIER if self.reach in ("cluster", "grid") else BARRIER


@record(eq=False)
class NamedBarrier(Stmt):
    """Each thread arrives on one of the block's 16 barriers and, if it `waits`, stays until `count` have."""

    number: Expr
    count: int
    waits: bool = True

    def ordering(self) -> Ordering:
        return BARRIER if self.waits else RELEASE


@record(eq=False)
class MoveRegisters(TileOp):
    """Sets how many registers each thread of some warpgroups has."""

    count: int
    grows: bool


@record(eq=False)
class AsyncCopy(Stmt):
    """Each thread starts a cp.async of 4, 8 or 16 aligned bytes: zeros, unless `wanted` and inside the tensor."""

    src: View
    dst: View
    wanted: Expr = TRUE

    def accesses(self) -> tuple[Access, ...]:
        return Access(self.src.buffer, "read", deferred=True), Access(self.dst.buffer, "write", deferred=True)


@record(eq=False)
class ProxyFence(Stmt):
    """Orders ordinary accesses to shared memory before those of the async proxy that follow."""

    covers_global: bool = False


@record()
class Im2col:
    """A mode of TMA for NHWC images, in which the rows of a box are pixels, `stride` apart along x and then y.

    They stay within a bounding box, whose corners lie `lower` from an image's first pixel and `upper` from its last.
    """

    lower: int
    upper: int
    stride: int


@record()
class TensorMap:
    """A TMA descriptor, which the launcher makes from a tensor and passes by value."""

    buffer: Buffer
    box: tuple[int, ...]  # an extent for each of the buffer's axes, outermost first
    swizzle: int  # bytes, or 0
    im2col: Im2col | None = None  # then the box ends in the counts of pixels and of channels


@record(eq=False)
class TmaCopy(Stmt):
    """The first thread starts a copy. A load reports its bytes to `barrier`; a Wait completes a store.

    The author's own have no map until one is planned. One that still has none then is a bulk copy of one run of bytes.
    """

    src: View
    dst: View
    map: TensorMap | None = None
    barrier: View | None = None
    by_hand: bool = False  # a load tells the barrier of its bytes first, and the author waits for a store
    leader_step: int = 0  # if given, every thread whose number is a multiple of this starts a copy
    is_expected: bool = False  # the author has told the barrier of the load's bytes
    adds: bool = False  # a store that adds atomically
    multicast: Expr | None = None  # a load's mask of the blocks of the cluster that each get it, on their own barrier

    def accesses(self) -> tuple[Access, ...]:
        mode: Mode = "atomic" if self.adds else "write"
        return (
            Access(self.src.buffer, "read", deferred=True, by_proxy=True),
            Access(self.dst.buffer, mode, deferred=True, by_proxy=True, commutes="add" if self.adds else None),
            *([_signal(self.barrier.buffer)] if self.barrier else []),
        )


@record(eq=False)
class Arrive(Stmt):
    """Arrives on an mbarrier, once for each thread or each warp, and tells it of bytes that TMA will bring."""

    barrier: View
    by_warp: bool = False
    expected_bytes: int = 0
    releases: tuple[Buffer, ...] = ()  # others may overwrite these afterwards
    after_copies: bool = False  # not now, but when the thread's cp.async have landed
    after_gemms: bool = False  # by warp; the group's first warp arrives when the tcgen05 gemms that it started end
    block: Expr | None = None  # on the barrier of this block of the cluster
    in_cluster: Expr | None = None  # where this holds, in both blocks of a cluster of two; otherwise twice in its own
    is_late: bool = False  # it releases the stage that the loop's previous iteration used

    def accesses(self) -> tuple[Access, ...]:
        return (_signal(self.barrier.buffer),)

    def ordering(self) -> Ordering:
        return RELEASE


@record(eq=False)
class AwaitPhase(Stmt):
    """Returns once the mbarrier's phase with this parity is over."""

    barrier: View
    parity: Expr

    def accesses(self) -> tuple[Access, ...]:
        return (_signal(self.barrier.buffer),)

    def ordering(self) -> Ordering:
        return ACQUIRE


@record(eq=False)
class Wait(Stmt):
    """Returns when at most `pending` of this thread's groups are still in flight on a unit.

    A TMA store has only read its source by then, unless `written`. The passes fill in `completes` for the author.
    """

    unit: AsyncUnit
    pending: int
    completes: tuple[Access, ...] = ()
    written: bool = False

    def accesses(self) -> tuple[Access, ...]:
        return self.completes


@record(eq=False)
class Invoke(Stmt):
    """`tl::name<template...>::member(args...)`, by each thread that reaches it. It is never moved or dropped.

    It binds `result` as a Let would. Its effects are those of its row in the table of intrinsics.
    """

    name: str
    args: tuple[Expr | TensorMap, ...] = ()
    template: tuple[int | str, ...] = ()
    member: str = ""
    touches: tuple[Access, ...] = ()  # what the author says that an imported function does through its pointers
    result: Var | None = None
    imported: bool = False  # `name` is in the imported C++, not in tl::
    matrices: tuple[MatrixInstruction, ...] = ()  # the tensor-core instructions that it needs defined
    by_leader: bool = False  # only the thread group's first thread makes the call

    @cached_property
    def intrinsic(self) -> Intrinsic:
        if not self.imported:
            return INTRINSICS[self.name]
        # Imported C++ may hold any fence or barrier, unless it only computes into registers from its arguments.
        may_signal = not self.args or any(it.buffer.scope == "global" for it in self.touches)
        changed = {it.buffer.scope for it in self.touches if it.writes}
        computes = changed == {"local"} or (self.result is not None and not changed)
        return Intrinsic(ordering=GRID_BARRIER if may_signal else UNORDERED if computes else BARRIER)

    def accesses(self) -> tuple[Access, ...]:
        return self.touches if self.imported else self._accesses

    def ordering(self) -> Ordering:
        return self.intrinsic.ordering

    @cached_property
    def _accesses(self) -> tuple[Access, ...]:
        known, found = self.intrinsic, list[Access]()
        for number, buffer in enumerate(filter(None, map(_pointed_into, self.args))):
            use = known.pointers[min(number, len(known.pointers) - 1)]
            found += [_signal(buffer)] * (use == "signal")
            found += (Access(buffer, it, use == "overwrite", known.deferred, known.by_proxy) for it in _MODES[use])
        return tuple(sorted(found, key=lambda access: access.writes))


_MODES: dict[str, tuple[Mode, ...]] = {
    "read": ("read",), "write": ("write",), "overwrite": ("write",), "update": ("read", "write"),
    "signal": (), "hint": (),
}  # fmt: skip


def _pointed_into(argument: Expr | TensorMap) -> Buffer | None:
    match argument:
        case Address(buffer) | TensorMap(buffer):
            return buffer
        case Lambda(_, inner) | Call(_, (inner, *_)):
            return _pointed_into(inner)
    return None
