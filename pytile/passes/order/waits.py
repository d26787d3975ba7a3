"""Lets loads, TMA stores and WGMMA run on until the first statement that depends on them."""

from dataclasses import dataclass, replace
from functools import partial

from pytile.ir.effects import accesses, conflict
from pytile.ir.expressions import Load, Select
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    Access,
    Arrive,
    AsyncUnit,
    Block,
    For,
    Gemm,
    Invoke,
    Loop,
    Parallel,
    Stmt,
    Store,
    TmaCopy,
    Wait,
)
from pytile.ir.walk import blocks, is_collective, jumps, map_blocks, statements
from pytile.passes.place import Setting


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
            result.append(Wait(unit, len(queue) - len(landed), completes, location=(before or last.origin).location))
            flying[:] = [group for group in flying if group not in landed]

    for stmt in block:
        land([group for group in flying if _must_land(group, stmt)], stmt)
        unit: AsyncUnit | None = None
        match stmt:
            case Gemm(is_wgmma=True):
                unit = "wgmma"
            case TmaCopy(barrier=None):
                unit = "tma_store"
            case Parallel(deferred=False) if _is_plain_load(stmt):
                unit, stmt = "cp_async", replace(stmt, deferred=True)
            case Parallel():
                pass
            case _:
                stmt = map_blocks(stmt, partial(_defer, in_loop=in_loop or isinstance(stmt, For | Loop)))
        result.append(stmt)
        if unit:
            # Only a later trip can see a TMA store's tensor, as nothing else uses it.
            seen = (it for it in accesses(stmt) if in_loop or not (it.writes and it.buffer.scope == "global"))
            kept = (it for it in seen if unit != "cp_async" or it.buffer.scope != "local")
            flying.append(_Group(unit, stmt, tuple(replace(it, whole=False, deferred=False) for it in kept)))
            result += [Invoke("cp_async_commit", location=stmt.location)] if unit == "cp_async" else []
    land(list(flying), None)
    return tuple(result)


def _must_land(group: _Group, stmt: Stmt) -> bool:
    if jumps(stmt):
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


def _is_plain_load(loop: Parallel) -> bool:
    match loop.body:
        case (Store(tile, _, Load(tensor) | Select(_, Load(tensor), _)),):
            return tile.scope == "shared" and tensor.scope == "global"
    return False
