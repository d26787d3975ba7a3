"""Lets loads, TMA stores, WGMMA and tcgen05 run on until the first statement that depends on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytile.ir.effects import accesses, conflict
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    Access,
    Arrive,
    AsyncUnit,
    Atomic,
    Block,
    For,
    Gemm,
    Invoke,
    Loop,
    Parallel,
    Stmt,
    Sync,
    TmaCopy,
    Wait,
)
from pytile.ir.walk import blocks, is_collective, jumps, map_blocks, statements, variables
from pytile.passes.place import Setting
from pytile.passes.schedule.by_hand import signals
from pytile.passes.schedule.staging import loaded_tile
from pytile.targets import Target

# Any wait on these ends all their work, and is idle if there is none. So their work may run on into a loop's next trip.
_UNCOUNTED = ("tma_store", "tcgen05")


@dataclass(frozen=True, eq=False)
class _Group:
    """Work that one wait can tell apart from the work before and after it."""

    unit: AsyncUnit
    origin: Stmt
    accesses: tuple[Access, ...]


def defer_waits(kernel: Kernel, setting: Setting) -> Kernel:
    return replace(kernel, body=_Deferral(setting.target, in_loop=False).finish(kernel.body))


class _Deferral:
    """Works through one block."""

    def __init__(self, target: Target, in_loop: bool, flying: Sequence[_Group] = ()) -> None:
        self._target, self._in_loop, self._flying = target, in_loop, list(flying)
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
        units = {group.unit for group in self._flying if _must_land(group, release)}
        uses = (access for access in accesses(*self._result) if access.buffer in release.releases)
        if units == {"tcgen05"} and all(access.by_proxy for access in uses):
            self._result.append(replace(release, after_gemms=True))
        else:
            (self._held if units else self._result).append(release)

    def _add(self, stmt: Stmt) -> None:
        if isinstance(stmt, Wait) and stmt.unit == "wgmma" and not stmt.pending:
            ended = [group for group in self._flying if group.unit == "wgmma"]
            stmt = replace(stmt, completes=(*stmt.completes, *(it for group in ended for it in group.accesses)))
            self._flying = [group for group in self._flying if group not in ended]
        self._land([group for group in self._flying if _must_land(group, stmt)], stmt)
        match stmt:
            case Gemm(is_async=True, by_hand=False):
                self._start("wgmma" if stmt.is_wgmma else "tcgen05", stmt)
            case TmaCopy(barrier=None, by_hand=False):
                self._start("tma_store", stmt)
            case Parallel(deferred=False) if loaded_tile(stmt) and not self._target.is_amd:
                self._start("cp_async", replace(stmt, deferred=True))
                self._result.append(Invoke("cp_async_commit", location=stmt.location))
            case Parallel():
                self._result.append(stmt)
            case For() if not jumps(*stmt.body):
                self._loop(stmt)
            case _:
                in_loop = self._in_loop or isinstance(stmt, For | Loop)
                self._result.append(map_blocks(stmt, lambda inner: _Deferral(self._target, in_loop).finish(inner)))

    def _loop(self, loop: For) -> None:
        in_loop = self._in_loop or not loop.independent
        carried: list[_Group] = []
        for _ in range(2):
            trip = _Deferral(self._target, in_loop, carried)
            trip._add_all(loop.body)
            running_on = [it for it in trip._flying if it.unit in _UNCOUNTED]
            running_on = [it for it in running_on if not any(_must_land(it, release) for release in trip._held)]
            trip._land([it for it in trip._flying if it not in running_on], None)
            if not (carried := trip._flying):
                break
        self._result.append(replace(loop, body=tuple(trip._result)))
        self._flying += carried

    def _start(self, unit: AsyncUnit, stmt: Stmt) -> None:
        # Only a later trip can see a TMA store's tensor, as nothing else uses it.
        unseen = ("atomic",) if self._in_loop else ("atomic", "write")
        seen = (it for it in accesses(stmt) if it.buffer.scope != "global" or it.mode not in unseen)
        kept = (replace(it, whole=False, deferred=False) for it in seen if it.buffer.scope != "local")
        self._flying.append(_Group(unit, stmt, tuple(kept)))
        self._result.append(stmt)

    def _land(self, needed: list[_Group], before: Stmt | None) -> None:
        for unit, last in {group.unit: group for group in needed}.items():
            queue = [group for group in self._flying if group.unit == unit]
            landed = queue if unit in _UNCOUNTED else queue[: queue.index(last) + 1]
            completes = tuple(dict.fromkeys(access for group in landed for access in group.accesses))
            written = unit == "tma_store" and any(access.writes for access in completes)
            location = (before or last.origin).location
            self._result.append(Wait(unit, len(queue) - len(landed), completes, written, location=location))
            self._flying = [group for group in self._flying if group not in landed]
        free = [it for it in self._held if not any(_must_land(group, it) for group in self._flying)]
        self._result += free
        self._held = [it for it in self._held if it not in free]


def _must_land(group: _Group, stmt: Stmt) -> bool:
    if jumps(stmt) or any(map(_may_publish, statements((stmt,)))):
        return True
    # ptxas serialises WGMMA that is in flight across control flow with tile work in it.
    if group.unit == "wgmma" and blocks(stmt) and not isinstance(stmt, Parallel) and is_collective(stmt):
        return True
    later = accesses(stmt)
    later += [Access(buffer, "write") for it in statements((stmt,)) if isinstance(it, Arrive) for buffer in it.releases]
    match group.origin, stmt:
        case Gemm(plan=first) as earlier, Gemm(plan=second, is_async=True) if first and second and earlier.c == stmt.c:
            # Instructions of one shape queue up on an accumulator by themselves, unless another trip has moved it.
            is_alike = first.instruction.k == second.instruction.k and first.instruction.n == second.instruction.n
            if is_alike and not variables(stmt.c.origin[-1]):
                later = [access for access in later if access.buffer is not stmt.c.buffer]
    return conflict(group.accesses, later)


def _may_publish(stmt: Stmt) -> bool:
    """Whether other threads may take it to mean that all before it is done."""
    match stmt:
        case Invoke():
            return stmt.foreign or stmt.name == "sync_warp"
        case Atomic():
            return stmt.order != "relaxed"
    return isinstance(stmt, Sync) or signals(stmt)
