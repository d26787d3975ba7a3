"""Lets loads, TMA stores, WGMMA and tcgen05 run on until the first statement that depends on them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pytile.analysis.dependence import Dependences, guards_a_stage
from pytile.analysis.graph import drains_wgmma
from pytile.ir.effects import accesses, touched, written
from pytile.ir.expressions import Buffer, Cast, View
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.statements import (
    Access,
    Arrive,
    AsyncUnit,
    Block,
    For,
    Gemm,
    If,
    Invoke,
    Loop,
    Parallel,
    Stmt,
    TmaCopy,
    Wait,
)
from pytile.ir.walk import jumps, map_blocks, statements, variables
from pytile.passes.place import Setting
from pytile.passes.tma import loaded_tile
from pytile.targets import Target

# Any wait on these ends all their work, and is idle if there is none. So it may run on into the next iteration.
_UNCOUNTED = ("tma_store", "tcgen05")


class _Queue(NamedTuple):
    """Instructions of one shape queue up on an accumulator by themselves."""

    accumulator: View
    n: int
    k: int


@record(frozen=False, eq=False)
class _Group:
    """Work that one wait can tell apart from the work before and after it."""

    unit: AsyncUnit
    origin: Stmt
    accesses: tuple[Access, ...]

    def __post_init__(self) -> None:
        self.reads = {access.buffer for access in self.accesses if not access.writes}
        self.writes = {access.buffer for access in self.accesses if access.writes}
        self.queue = _queue(self.origin)


class _Context(NamedTuple):
    target: Target
    dependences: Dependences
    loops: dict[tuple[For, bool], tuple[For, list[_Group]]]  # each as rewritten, and what runs on after it
    used_twice: set[Buffer]  # as is the tensor of a store that software pipelining has copied out of its loop


def defer_waits(kernel: Kernel, setting: Setting) -> Kernel:
    uses = Counter(it.dst.buffer for it in statements(kernel.body) if isinstance(it, TmaCopy))
    used_twice = {buffer for buffer, count in uses.items() if count > 1}
    context = _Context(setting.target, Dependences(kernel, setting.may_overlap), {}, used_twice)
    return replace(kernel, body=_Deferral(context, in_loop=False).finish(kernel.body))


class _Deferral:
    """Works through one block."""

    def __init__(self, context: _Context, in_loop: bool, flying: Sequence[_Group] = ()) -> None:
        self._context, self._in_loop, self._flying = context, in_loop, list(flying)
        self._carried = set(flying)  # from the previous iteration
        self._result: list[Stmt] = []
        self._held: list[Arrive] = []  # releases of tiles that are still being read

    def finish(self, block: Block) -> Block:
        self._add_all(block)
        self._land(self._flying, None)
        return tuple(self._result)

    def _add_all(self, block: Block) -> None:
        for stmt in block:
            if isinstance(stmt, Arrive) and stmt.releases:
                self._release(stmt)
            else:
                self._add(stmt)

    def _release(self, release: Arrive) -> None:
        """tcgen05 can free the tiles that it alone reads."""
        units = {group.unit for group in self._due(self._flying, release)}
        if units == {"tcgen05"} and all(it.by_proxy for it in accesses(*self._result) if it.buffer in release.releases):
            self._result.append(replace(release, after_gemms=True))
        else:
            (self._held if units else self._result).append(release)

    def _add(self, stmt: Stmt) -> None:
        if isinstance(stmt, Wait) and stmt.unit == "wgmma" and not stmt.pending:
            return self._drain_wgmma(stmt)
        self._land(self._due(self._flying, stmt), stmt)
        match stmt:
            case Gemm(is_async=True, by_hand=False):
                self._start("wgmma" if stmt.is_wgmma else "tcgen05", stmt)
            case TmaCopy(barrier=None, by_hand=False, leader_step=0):  # the per-warp epilogue comes with its waits
                self._start("tma_store", stmt)
            case Parallel(deferred=False) if _may_be_cp_async(stmt) and self._context.target.has_cp_async:
                overtaken: list[Stmt] = []
                while self._result and self._would_hold_up(self._result[-1], stmt):
                    overtaken.insert(0, self._result.pop())
                self._start("cp_async", replace(stmt, deferred=True))
                self._result += Invoke("cp_async_commit", location=stmt.location), *overtaken
            case Parallel():
                self._result.append(stmt)
            case For() if not jumps(*stmt.body):
                self._loop(stmt)
            case _:
                in_loop = self._in_loop or isinstance(stmt, For | Loop)
                self._result.append(map_blocks(stmt, lambda inner: _Deferral(self._context, in_loop).finish(inner)))

    def _drain_wgmma(self, wait: Wait) -> None:
        """The gemms read their tiles until the wait returns, so the releases of those tiles come after it."""
        gemms = [group for group in self._flying if group.unit == "wgmma"]
        wait = replace(wait, completes=(*wait.completes, *(it for group in gemms for it in group.accesses)))
        self._land(self._due([group for group in self._flying if group not in gemms], wait), wait)
        self._result.append(wait)
        self._flying = [group for group in self._flying if group not in gemms]
        self._land([], None)

    def _would_hold_up(self, earlier: Stmt, copy: Parallel) -> bool:
        """Whether it waits for a tile that passes through registers, and the copy might as well start before it."""
        is_load = isinstance(earlier, Parallel) and not earlier.deferred and loaded_tile(earlier)
        return bool(is_load) and self._context.dependences.may_reorder((earlier,), (copy,))

    def _loop(self, loop: For) -> None:
        if (key := (loop, self._in_loop or not loop.independent)) not in self._context.loops:
            self._context.loops[key] = self._with_waits(*key)
        rewritten, carried = self._context.loops[key]
        self._result.append(rewritten)
        self._flying += (group for group in carried if group not in self._flying)

    def _with_waits(self, loop: For, in_loop: bool) -> tuple[For, list[_Group]]:
        carried: list[_Group] = []
        for _ in range(2):
            iteration = _Deferral(self._context, in_loop, carried)
            iteration._add_all(loop.body)
            units = (*_UNCOUNTED, "wgmma") if any(map(_releases_late, loop.body)) else _UNCOUNTED
            running_on = [it for it in iteration._flying if it.unit in units]
            running_on = [it for it in running_on if not any(self._due([it], release) for release in iteration._held)]
            iteration._land([it for it in iteration._flying if it not in running_on], None)
            if not (carried := iteration._flying):
                break
        return replace(loop, body=tuple(iteration._result)), carried

    def _start(self, unit: AsyncUnit, stmt: Stmt) -> None:
        # Only a later iteration can see a TMA store's tensor, as nothing else uses it.
        is_repeated = self._in_loop or (isinstance(stmt, TmaCopy) and stmt.dst.buffer in self._context.used_twice)
        unseen = ("atomic",) if is_repeated else ("atomic", "write")
        seen = (it for it in accesses(stmt) if it.buffer.scope != "global" or it.mode not in unseen)
        kept = (replace(it, whole=False, deferred=False) for it in seen if it.buffer.scope != "local")
        self._flying.append(_Group(unit, stmt, tuple(kept)))
        self._result.append(stmt)

    def _land(self, needed: list[_Group], before: Stmt | None) -> None:
        for unit, last in {group.unit: group for group in needed}.items():
            started = [group for group in self._flying if group.unit == unit]
            landed = dict.fromkeys(started if unit in _UNCOUNTED else started[: started.index(last) + 1])
            busy = {it for group in started if group not in landed for it in group.writes if it.scope == "fragment"}
            ended = (access for group in landed for access in group.accesses if access.buffer not in busy)
            completes = tuple(dict.fromkeys(ended))
            is_written = unit == "tma_store" and any(access.writes for access in completes)
            location = (before or last.origin).location
            self._result.append(Wait(unit, len(started) - len(landed), completes, is_written, location=location))
            self._flying = [group for group in self._flying if group not in landed]
        free = [it for it in self._held if not self._due(self._flying, it)]
        self._result += free
        self._held = [it for it in self._held if it not in free]

    def _due(self, flying: list[_Group], stmt: Stmt) -> list[_Group]:
        """Those that must land before the statement."""
        if not flying or jumps(stmt) or any(map(_publishes, statements((stmt,)))):
            return flying
        ends_wgmma = drains_wgmma(stmt)
        freed = {buffer.root for it in statements((stmt,)) if isinstance(it, Arrive) for buffer in it.releases}
        changed, used = ({*it, *freed} for it in (written(stmt), touched(stmt)))
        queue = _queue(stmt)

        def is_due(group: _Group) -> bool:
            queued = {queue.accumulator.buffer} if queue and queue == group.queue else set()
            depends = self._overlap(group.reads - queued, changed) or self._overlap(group.writes - queued, used)
            return depends or (ends_wgmma and group.unit == "wgmma")

        # This iteration's gemms read another stage than the one that a late release frees.
        return [it for it in flying if is_due(it) and (it in self._carried or not _releases_late(stmt))]

    def _overlap(self, first: set[Buffer], second: set[Buffer]) -> bool:
        return any(self._context.dependences.share_bytes(a, b) for a in first for b in second)


def _may_be_cp_async(loop: Parallel) -> bool:
    return bool(loaded_tile(loop)) and not isinstance(getattr(loop.body[-1], "value", None), Cast)


def _releases_late(stmt: Stmt) -> bool:
    return isinstance(stmt, If) and any(isinstance(it, Arrive) and it.is_late for it in stmt.then)


def _queue(stmt: Stmt) -> _Queue | None:
    """An accumulator whose columns are not constant may have moved since another iteration."""
    if isinstance(stmt, Gemm) and stmt.plan and stmt.is_async and not variables(stmt.c.origin[-1]):
        return _Queue(stmt.c, stmt.plan.instruction.n, stmt.plan.instruction.k)
    return None


def _publishes(stmt: Stmt) -> bool:
    """Whether other threads may take it to mean that all before it is done. A stage's release speaks only for that."""
    ordering = stmt.ordering()
    return not guards_a_stage(stmt) and (ordering.releases or ordering.acquires)
