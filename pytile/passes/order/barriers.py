"""Puts a barrier between statements whose threads may meet on the same bytes, with a proxy fence where one is due."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pytile.ir.effects import accesses, exposed, own_accesses, touched, written
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    Access,
    Block,
    For,
    If,
    Invoke,
    Loop,
    Parallel,
    ProxyFence,
    Split,
    Stmt,
    Sync,
    TileOp,
    TmaCopy,
    Wait,
)
from pytile.ir.walk import blocks, is_collective, jumps, map_blocks, statements
from pytile.passes.place import Place, Setting
from pytile.passes.tables import rows_share, tabulate, uses
from pytile.passes.uniformity import Uniformity


@dataclass(frozen=True)
class _Touch:
    access: Access
    by_tile: bool  # global memory is ordered only where a tile operation is involved


Pending = frozenset[_Touch]  # since the last barrier


def place_barriers(kernel: Kernel, setting: Setting) -> Kernel:
    placer = _Placer(kernel, setting.options.barriers)
    return replace(kernel, body=placer.place(kernel.body, setting.enter(kernel), frozenset())[0])


def _touches(stmt: Stmt, by_tile: bool = False, deferred: bool = False) -> Iterator[_Touch]:
    """All that it starts, nested statements included. Waits only end what others started."""
    if isinstance(stmt, Wait):
        return
    is_loop = isinstance(stmt, Parallel)
    by_tile |= isinstance(stmt, TmaCopy) or (isinstance(stmt, TileOp) and not isinstance(stmt, Split))
    deferred |= isinstance(stmt, Parallel) and stmt.deferred
    for access in own_accesses(stmt) if not is_loop else ():
        if access.buffer.scope in ("shared", "global"):
            late = access.deferred or (deferred and (access.writes or access.buffer.scope == "global"))
            yield _Touch(replace(access, deferred=late, whole=False), by_tile)
    for block in blocks(stmt):
        for inner in block:
            yield from _touches(inner, by_tile, deferred)


def _left_by(stmt: Stmt) -> Pending:
    """What is still to be ordered after a statement."""
    waits = (inner for inner in statements((stmt,)) if isinstance(inner, Wait))
    landed = (_Touch(it, True) for wait in waits for it in wait.completes if it.buffer.scope in ("shared", "global"))
    return frozenset(touch for touch in _touches(stmt) if not touch.access.deferred).union(landed)


class _Placer:
    def __init__(self, kernel: Kernel, automatic: bool) -> None:
        self._offsets, self._automatic = kernel.offsets, automatic
        self._divergent = Uniformity(kernel).divergent
        self._read_by_proxy = {it.buffer for it in accesses(*kernel.body) if it.by_proxy and not it.writes}

    def place(self, block: Block, place: Place, pending: Pending) -> tuple[Block, Pending]:
        result: list[Stmt] = []
        for stmt in block:
            needed = self._automatic and self._meet(pending, stmt)
            if needed or isinstance(stmt, Sync):
                result += [ProxyFence(location=stmt.location)] if self._unfenced(pending) else []
                result += [Sync(location=stmt.location)] if needed else []
                pending = frozenset()
            if self._is_open(stmt, place):
                placed, pending = self._place_inside(stmt, place, pending)
                result.append(placed)
            else:
                result.append(stmt)
                pending |= _left_by(stmt)
            place = place.after(stmt)
        return tuple(result), pending

    def _place_inside(self, stmt: Stmt, place: Place, pending: Pending) -> tuple[Stmt, Pending]:
        pending |= {_Touch(it, False) for it in own_accesses(stmt) if it.buffer.scope in ("shared", "global")}
        while True:
            arms = [self.place(*arm, pending) for arm in zip(blocks(stmt), place.inside(stmt), strict=True)]
            left = frozenset().union(*(arm[1] for arm in arms))
            if not isinstance(stmt, For | Loop):
                break
            left |= pending | (_left_by(stmt) if jumps(*stmt.body) else frozenset())
            if left == pending:
                break
            pending = left
        bodies = (arm[0] for arm in arms)
        return map_blocks(stmt, lambda _: next(bodies)), left

    def _is_open(self, stmt: Stmt, place: Place) -> bool:
        """Whether barriers can go inside it, and may be needed there."""
        if not isinstance(stmt, If | For | Loop | Split) or stmt in self._divergent:
            return False
        vouched_for = isinstance(stmt, For) and stmt.independent
        return is_collective(stmt) or not (vouched_for or _keeps_to_own_elements(stmt, place))

    def _meet(self, pending: Pending, stmt: Stmt) -> bool:
        later = set(_touches(stmt)) if pending else ()
        return any(self._conflict(first, second) for first in pending for second in later)

    def _conflict(self, first: _Touch, second: _Touch) -> bool:
        a, b = first.access, second.access
        if a.buffer is b.buffer:
            return (a.mode != b.mode or a.mode == "write") and (
                a.buffer.scope == "shared" or first.by_tile or second.by_tile
            )
        return (a.writes or b.writes) and self._overlap(a.buffer, b.buffer)

    def _overlap(self, a: Buffer, b: Buffer) -> bool:
        at = self._offsets
        return a in at and b in at and at[a] < at[b] + b.bytes and at[b] < at[a] + a.bytes

    def _unfenced(self, pending: Pending) -> bool:
        stores = (touch.access for touch in pending if touch.access.writes and not touch.access.by_proxy)
        return any(store.buffer in self._read_by_proxy and store.buffer.scope == "shared" for store in stores)


def _keeps_to_own_elements(stmt: Stmt, place: Place) -> bool:
    """Whether each element of shared memory that thread-level code changes is used by one thread alone."""
    changed = {buffer for buffer in written(stmt) if buffer.scope == "shared"}
    by_calls = touched(*(inner for inner in statements((stmt,)) if isinstance(inner, Invoke)))
    if changed & (by_calls.keys() | exposed(stmt)):
        return False
    threads = {place.thread: place.first + np.arange(place.threads)[:, None]}
    for buffer in changed:
        found = [
            tabulate(use.plain_indices, threads, use.facts) for use in uses((stmt,), place) if use.buffer is buffer
        ]
        tables = [table for table in found if table is not None]
        if len(tables) < len(found) or rows_share(np.concatenate(tables, axis=1)):
            return False
    return True
