"""What each wait of a lowered kernel waits for, and which lines started that."""

from collections.abc import Iterable
from itertools import dropwhile, takewhile
from typing import NamedTuple

from pytile.ir.effects import own_accesses, written
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.ir.intrinsics import Awaited
from pytile.ir.statements import Invoke, Stmt
from pytile.ir.walk import statements


class Cause(NamedTuple):
    text: str
    starters: list[Stmt]


def is_wait(stmt: Stmt) -> bool:
    return _awaits(stmt) is not None


def causes(kernel: Kernel) -> dict[Stmt, Cause]:
    code = list(statements(kernel.body))
    return {stmt: _cause(at, code) for at, stmt in enumerate(code) if is_wait(stmt)}


def _awaits(stmt: Stmt) -> Awaited | None:
    return stmt.intrinsic.awaits if isinstance(stmt, Invoke) else None


def _cause(at: int, code: list[Stmt]) -> Cause:
    own, awaited = written(code[at]), _awaits(code[at])
    calls = [it for it in code if isinstance(it, Invoke)]
    match awaited:
        case Awaited.MBARRIER:
            return _of_mbarrier(own, code)
        case Awaited.WGMMA:
            return Cause(str(awaited), [it for it in calls if it.matrices and written(it) & own])
        case Awaited.CP_ASYNC if copies := _latest_copies(code[:at]):
            return Cause(f"{awaited} to {names_of(written(*copies))}", copies)
        case Awaited.TMA_STORE:
            return Cause(str(awaited), [it for it in calls if it.intrinsic.by_proxy and _writes(it, "global")])
    return Cause(str(awaited), [])


def _of_mbarrier(barriers: set[Buffer], code: list[Stmt]) -> Cause:
    signals = {at: it for at, it in enumerate(code) if _signalled(it) & barriers and not is_wait(it)}
    loads: list[Stmt] = [it for it in signals.values() if _writes(it, "shared")]
    by_threads = [
        load
        for at, it in signals.items()
        if it not in loads
        for load in _copies_before(at, code)
        if not _signalled(load)
    ]
    if not (loads or by_threads):
        return Cause(f"the mbarrier {names_of(barriers)}", list(signals.values()))
    tiles = names_of(written(*loads, *by_threads) - barriers)
    return Cause(f"the {'load' if by_threads else 'TMA load'} of {tiles}", loads + by_threads)


def _copies_before(at: int, code: list[Stmt]) -> list[Stmt]:
    """The stores to tiles that an arrival announces, if its thread has only loaded since it waited for their stage."""
    since = list(takewhile(lambda it: _awaits(it) is not Awaited.MBARRIER, reversed(code[:at])))
    is_loading = any(use.buffer.scope == "global" for it in since for use in own_accesses(it))
    computes = any(isinstance(it, Invoke) and it.matrices for it in since)
    return [it for it in since if _writes(it, "shared")] if is_loading and not computes else []


def _latest_copies(earlier: list[Stmt]) -> list[Stmt]:
    """The last run of cp.async that no wait divides."""
    found = (it for it in reversed(earlier) if _is_cp_async(it) or _awaits(it) is Awaited.CP_ASYNC)
    return list(takewhile(_is_cp_async, dropwhile(is_wait, found)))


def _is_cp_async(stmt: Stmt) -> bool:
    return any(it.deferred and not it.by_proxy and it.buffer.scope == "global" for it in own_accesses(stmt))


def _writes(stmt: Stmt, scope: str) -> bool:
    return any(it.writes and it.buffer.scope == scope for it in own_accesses(stmt))


def _signalled(stmt: Stmt) -> set[Buffer]:
    return {it.buffer for it in own_accesses(stmt) if it.commutes == "signal"}


def names_of(buffers: Iterable[Buffer]) -> str:
    *others, last = sorted({it.name for it in buffers})
    return f"{', '.join(others)} and {last}" if others else last
