"""Kernel launches, and the indices of their blocks and threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TypedDict, Unpack, overload

from pytile.analysis.thread_sets import everyone
from pytile.errors import CompileError
from pytile.ir import function
from pytile.ir.dtypes import INT32
from pytile.ir.expressions import ONE, ZERO, Const, Expr, Var
from pytile.ir.statements import Let, NamedBarrier, Sync
from pytile.ir.warps import NARROWEST_WARP
from pytile.language.control.assignments import with_assignments_settled
from pytile.language.control.exits import without_returns
from pytile.language.control.fixed_layouts import fragment_layouts
from pytile.language.control.safe_values import with_late_safe_values
from pytile.language.core.guards import require
from pytile.language.core.promotion import operate
from pytile.language.core.trace import KernelDraft, current, is_tracing
from pytile.language.core.values import Index, Value, index, plain, static_int

_MOST_THREADS, _BARRIERS, _LARGEST_CLUSTER = 1024, 16, 8


class _SingleIndex(Value):
    """Binds as `bx` or as `(bx,)`."""

    def __iter__(self) -> Iterator[Value]:
        yield Value(self.expr)


class _Launch(TypedDict, total=False):
    threads: int | Sequence[int] | None
    prelude: str | None
    cluster_dims: int | Sequence[int] | None
    name: str | None


@overload
def Kernel(x: Index, /, **launch: Unpack[_Launch]) -> AbstractContextManager[_SingleIndex]: ...
@overload
def Kernel(x: Index, y: Index, /, **launch: Unpack[_Launch]) -> AbstractContextManager[tuple[Value, Value]]: ...
@overload
def Kernel(
    x: Index, y: Index, z: Index, /, **launch: Unpack[_Launch]
) -> AbstractContextManager[tuple[Value, Value, Value]]: ...
@overload
def Kernel(*blocks: Index, **launch: Unpack[_Launch]) -> AbstractContextManager[Any]: ...
@contextmanager
def Kernel(
    *blocks: Index,
    threads: int | Sequence[int] | None = None,
    prelude: str | None = None,
    cluster_dims: int | Sequence[int] | None = None,
    name: str | None = None,
) -> Iterator[Any]:
    """Launches a grid of up to three extents, and yields a block's indices in x, y, z order.

    `threads` is 128 by default, and may be a tuple of up to three. A function's kernels run in order.
    `prelude` is C++ that goes before the kernel, and `name` is what a profiler shows. With `cluster_dims`, blocks run
    in clusters of that shape; the grid still counts blocks.
    """
    trace = current()
    if trace.draft is not None:
        raise CompileError("a kernel cannot be launched from inside another", "close the first `with T.Kernel` block")
    if trace.eager and trace.eager.is_survey:
        raise CompileError("a kernel is not traced until the constants are known")
    if len(blocks) > 3:
        raise CompileError(
            f"a grid has at most three extents, not {len(blocks)}", "fold two axes into one with // and %"
        )
    if name is not None and not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise CompileError(f"a kernel cannot have the name {name!r}", "use ASCII letters, digits and underscores")
    x, y, z = [trace.at_launch(index(n, "a grid extent"), "a grid extent") for n in blocks] + [ONE] * (3 - len(blocks))
    cluster = _cluster_extents(cluster_dims, (x, y, z))
    bx, by, bz, thread = (trace.variable(it, INT32) for it in ("bx", "by", "bz", "tx"))
    trace.draft = draft = KernelDraft((x, y, z), (bx, by, bz), thread, _thread_extents(threads), cluster, len(blocks))
    if prelude and prelude not in trace.preludes:
        trace.preludes.append(prelude)
    with trace.block("kernel") as scope:
        for var, extent in zip((*draft.blocks, thread), (*draft.grid, Const(draft.threads)), strict=True):
            trace.count(var, extent)
        scope.threads = everyone(draft.threads)
        scope.is_certain = True  # a run-time grid may be empty, but no kernel is written for that case alone
        draft.thread_indices = _thread_indices(thread, draft.thread_extents, isinstance(threads, Sequence))
        yield _SingleIndex(bx) if len(blocks) == 1 else tuple(map(Value, draft.blocks[: len(blocks)]))
    traced = with_late_safe_values(with_assignments_settled(scope.block, draft), draft)
    trace.draft = None
    for reducer in trace.reducers.values():
        reducer.check_finalised()
    body = (*trace.assumptions, *draft.prologue, *without_returns(traced))
    trace.kernels.append(
        function.Kernel(
            draft.grid,
            draft.blocks,
            draft.threads,
            thread,
            body,
            draft.rasterization,
            trace.location,
            name=name,
            cluster=cluster,
            layouts=fragment_layouts(draft, body),
            swizzles=draft.swizzles,
        )
    )


def _cluster_extents(cluster_dims: int | Sequence[int] | None, grid: tuple[Expr, ...]) -> tuple[int, int, int]:
    given = cluster_dims if isinstance(cluster_dims, Sequence) else [1 if cluster_dims is None else cluster_dims]
    extents = [static_int(extent, "`cluster_dims`") for extent in given]
    if not 1 <= len(extents) <= 3 or min(extents) < 1 or math.prod(extents) > _LARGEST_CLUSTER:
        raise CompileError(
            f"a cluster cannot have cluster_dims={cluster_dims}",
            f"give up to three counts, with a product of 1 to {_LARGEST_CLUSTER}",
        )
    for axis, count, extent in zip("xyz", grid, extents, strict=False):
        require(operate("==", count % extent, 0), f"the grid's {axis} extent must be a multiple of {extent}")
    x, y, z = (*extents, 1, 1)[:3]
    return x, y, z


def _thread_extents(threads: int | Sequence[int] | None) -> tuple[int, ...]:
    given = threads if isinstance(threads, Sequence) else [128 if threads is None else threads]
    counts = tuple(static_int(count, "the number of threads") for count in given)
    if not 1 <= len(counts) <= 3 or min(counts) < 1 or math.prod(counts) > _MOST_THREADS:
        raise CompileError(
            f"a block cannot have threads={threads}", f"give up to three counts, with a product of 1 to {_MOST_THREADS}"
        )
    return counts + (1,) * (3 - len(counts))


def _thread_indices(thread: Var, extents: tuple[int, ...], has_axes: bool) -> list[Expr]:
    """Along a given axis of one thread, the index is still no constant, or `X[ty - 1]` would count from the end."""
    trace = current()
    if not has_axes:
        return [thread, ZERO, ZERO]
    x, y, _ = extents
    if math.prod(extents) != x:
        trace.name(thread, "thread")
    found: list[Expr] = []
    for name, part in {"tx": thread % x, "ty": thread // x % y, "tz": thread // (x * y)}.items():
        if (value := trace.facts.simplify(part)) is not thread:
            trace.emit(Let(var := trace.variable(name, INT32), value))
            value = var
        found.append(value)
    return found


def _axis(dim: int) -> int:
    if static_int(dim, "`dim`") not in range(3):
        raise CompileError(f"there is no axis {dim} of blocks or threads", "use 0, 1 or 2, for x, y or z")
    return dim


def get_thread_binding(dim: int = 0) -> Value:
    """This thread's index along an axis of its block."""
    return Value(current().require_kernel().thread_indices[_axis(dim)])


def get_block_binding(dim: int = 0) -> Value:
    """This block's index along an axis of the grid."""
    return Value(current().require_kernel().blocks[_axis(dim)])


def get_thread_bindings() -> list[Value]:
    """This thread's x, y and z."""
    return [get_thread_binding(dim) for dim in range(3)]


def get_block_bindings() -> list[Value]:
    """This block's x, y and z."""
    return [get_block_binding(dim) for dim in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    """The number of threads along an axis of the block."""
    return current().require_kernel().thread_extents[_axis(dim)]


def get_block_extent(dim: int = 0) -> Index:
    """The number of blocks along an axis of the grid."""
    return plain(current().require_kernel().grid[_axis(dim)])


def get_thread_extents() -> list[int]:
    """The block's x, y and z extents."""
    return list(current().require_kernel().thread_extents)


def get_block_extents() -> list[Index]:
    """The grid's x, y and z extents."""
    return [get_block_extent(dim) for dim in range(3)]


def axis_named(tag: str | None) -> tuple[Value, Index]:
    """The index that a tag such as "threadIdx.x" names, and its extent."""
    family, _, letter = (tag or "").partition(".")
    if family not in ("threadIdx", "blockIdx") or letter not in ("x", "y", "z"):
        raise CompileError(f"there is no thread axis {tag!r}", 'pass thread="threadIdx.x", or y, z or blockIdx')
    dim = "xyz".index(letter)
    if family == "threadIdx":
        return get_thread_binding(dim), get_thread_extent(dim)
    return get_block_binding(dim), get_block_extent(dim)


class KernelLaunchFrame:
    """The queries of the kernel being traced, as methods of `T.KernelLaunchFrame.Current()`."""

    get_thread_binding, get_thread_bindings = staticmethod(get_thread_binding), staticmethod(get_thread_bindings)
    get_thread_extent, get_thread_extents = staticmethod(get_thread_extent), staticmethod(get_thread_extents)
    get_block_binding, get_block_bindings = staticmethod(get_block_binding), staticmethod(get_block_bindings)
    get_block_extent, get_block_extents = staticmethod(get_block_extent), staticmethod(get_block_extents)

    @classmethod
    def Current(cls) -> KernelLaunchFrame | None:
        return cls() if is_tracing() and current().draft else None

    def get_num_threads(self) -> int:
        return current().require_kernel().threads

    num_threads = property(get_num_threads)


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Rasterizes the grid in groups of `panel_size` rows or columns, so that neighbouring blocks share data in L2."""
    orders: dict[str, Literal["row", "column"]] = {"row": "row", "column": "column", "col": "column"}
    if order not in orders:
        raise CompileError(f"there is no block order {order!r}", 'use "row" or "column"')
    if enable and (group_size := static_int(panel_size, "`panel_size`")) > 0:
        current().require_kernel().rasterization = function.Rasterization(group_size, orders[order])


def sync_threads(barrier_id: Index | None = None, arrive_count: int | None = None) -> None:
    """Waits for all of the block's threads, or until `arrive_count` threads have reached a barrier of this id.

    The barriers that shared memory needs are placed without it, except under a branch that threads take differently.
    """
    trace, draft = current(), current().require_kernel()
    if arrive_count is None:
        trace.emit(Sync())
        return
    trace.require_outside_parallel()
    number, count = (
        index(0 if barrier_id is None else barrier_id, "`barrier_id`"),
        static_int(arrive_count, "`arrive_count`"),
    )
    if not 0 < count <= draft.threads or count % NARROWEST_WARP:
        raise CompileError(
            f"a barrier cannot wait for {count} of {draft.threads} threads",
            f"count whole warps of {NARROWEST_WARP} threads, and no more than the block has",
        )
    if isinstance(number, Const) and not 0 <= number.value < _BARRIERS:
        raise CompileError(f"there is no barrier {number.value}", f"use an id from 0 to {_BARRIERS - 1}")
    trace.emit(NamedBarrier(number, count))
