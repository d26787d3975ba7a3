"""Lets loads, TMA stores and WGMMA run on until the first statement that depends on them."""

from dataclasses import dataclass, replace
from functools import partial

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
from pytile.ir.walk import blocks, is_collective, jumps, map_blocks, statements
from pytile.passes.place import Setting
from pytile.passes.schedule.by_hand import signals
from pytile.passes.schedule.staging import loaded_tile


@dataclass(frozen=True)
class _Group:
    """Work that one wait can tell apart from the work before and after it."""

    unit: AsyncUnit
    origin: Stmt
    accesses: tuple[Access, ...]


def defer_waits(kernel: Kernel, setting: Setting) -> Kernel:
    return replace(kernel, body=_defer(kernel.body, in_loop=False))


def _defer(block: Block, in_loop: bool) -> Block:
    result: list[Stmt] = []
    flying: list[_Group] = []

    def land(needed: list[_Group], before: Stmt | None) -> None:
        for unit, last in {group.unit: group for group in needed}.items():
            queue = [group for group in flying if group.unit == unit]
            landed = queue[: queue.index(last) + 1]
            completes = tuple(dict.fromkeys(access for group in landed for access in group.accesses))
            written = unit == "tma_store" and any(access.writes for access in completes)
            location = (before or last.origin).location
            result.append(Wait(unit, len(queue) - len(landed), completes, written, location=location))
            flying[:] = [group for group in flying if group not in landed]

    for stmt in block:
        if isinstance(stmt, Wait) and stmt.unit == "wgmma" and not stmt.pending and flying:
            ended = [group for group in flying if group.unit == "wgmma"]
            stmt = replace(stmt, completes=(*stmt.completes, *(it for group in ended for it in group.accesses)))
            flying[:] = [group for group in flying if group not in ended]
        land([group for group in flying if _must_land(group, stmt)], stmt)
        unit: AsyncUnit | None = None
        match stmt:
            case Gemm(is_wgmma=True, by_hand=False):
                unit = "wgmma"
            case TmaCopy(barrier=None, by_hand=False):
                unit = "tma_store"
            case Parallel(deferred=False) if loaded_tile(stmt):
                unit, stmt = "cp_async", replace(stmt, deferred=True)
            case Parallel():
                pass
            case _:
                stmt = map_blocks(stmt, partial(_defer, in_loop=in_loop or isinstance(stmt, For | Loop)))
        result.append(stmt)
        if unit:
            # Only a later trip can see a TMA store's tensor, as nothing else uses it.
            unseen = ("atomic",) if in_loop else ("atomic", "write")
            seen = (it for it in accesses(stmt) if it.buffer.scope != "global" or it.mode not in unseen)
            kept = (it for it in seen if unit != "cp_async" or it.buffer.scope != "local")
            flying.append(_Group(unit, stmt, tuple(replace(it, whole=False, deferred=False) for it in kept)))
            result += [Invoke("cp_async_commit", location=stmt.location)] if unit == "cp_async" else []
    land(list(flying), None)
    return tuple(result)


def _must_land(group: _Group, stmt: Stmt) -> bool:
    if jumps(stmt) or any(map(_may_publish, statements((stmt,)))):
        return True
    # ptxas serialises WGMMA that is in flight across control flow with tile work in it.
    if group.unit == "wgmma" and blocks(stmt) and not isinstance(stmt, Parallel) and is_collective(stmt):
        return True
    later = accesses(stmt)
    later += [Access(buffer, "write") for it in statements((stmt,)) if isinstance(it, Arrive) for buffer in it.releases]
    match group.origin, stmt:
        case Gemm(plan=first) as earlier, Gemm(plan=second, is_wgmma=True) if first and second and earlier.c == stmt.c:
            # WGMMAs of one shape queue up on an accumulator by themselves.
            if first.instruction.k == second.instruction.k and first.instruction.n == second.instruction.n:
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
