"""Software pipelining: the threads start the loads of a later trip, with cp.async, before they work on this one."""

from dataclasses import replace

from pytile.ir.effects import touched, written
from pytile.ir.expressions import Expr, Var, as_index, cast
from pytile.ir.function import Kernel
from pytile.ir.statements import Access, Block, For, If, Invoke, Let, Stmt, Wait
from pytile.ir.walk import jumps, redirect, statements, substitute
from pytile.passes.place import Place, Setting, rewrite_kernel
from pytile.passes.schedule.by_hand import signals_by_hand
from pytile.passes.schedule.staging import Foresight, StagedLoad, Staging, meets_other_blocks


def pipeline_loops(kernel: Kernel, setting: Setting) -> Kernel:
    """Groups of copies complete in order, so within a pipelined loop no other loop is pipelined."""
    staging, swizzles = Staging(kernel.body), dict(kernel.swizzles)

    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, For) or loop.stages < 2 or jumps(*loop.body) or signals_by_hand(kernel.body):
            return None
        if any(map(meets_other_blocks, statements(loop.body))):
            return None
        foresight = Foresight(set(), written(loop))
        lets = [stmt for stmt in loop.body if foresight.follows(stmt) and isinstance(stmt, Let)]
        found = (staging.find(loop.body, index, loop.stages) for index in range(len(loop.body)))
        loads = [load for load in found if load and foresight.knows(load.copy)]
        if not loads:
            return None
        swizzles.update({load.ring: swizzles[load.tile] for load in loads if load.tile in swizzles})
        return _pipelined(loop, lets, loads)

    return replace(rewrite_kernel(kernel, setting, change), swizzles=swizzles)


def _pipelined(loop: For, lets: list[Let], loads: list[StagedLoad]) -> Block:
    lead = loop.stages - 1

    def start(trip: Expr) -> Block:
        """A trip past the end commits an empty group, so that the count of groups in flight stays the same."""
        renamed: dict[Var, Expr] = {let.var: replace(let.var) for let in lets}
        values = {**renamed, loop.var: trip}
        body: list[Stmt] = [substitute(replace(let, var=renamed[let.var]), values) for let in lets]  # type: ignore[arg-type]
        for load in loads:
            early = replace(load, copy=replace(substitute(load.copy, values), deferred=True))
            body.append(early.into(trip % loop.stages))
        return If(trip < loop.extent, tuple(body)), Invoke("cp_async_commit")

    stage = Var("stage", loop.var.dtype)
    body = list(loop.body)
    for load in loads:
        for at in range(load.first_use, load.last_use + 1):
            body[at] = redirect(body[at], {load.tile: (load.ring, (stage,))})
    early = {loop.body.index(load.copy) for load in loads}
    arrived = tuple(Access(load.ring, "write") for load in loads)
    arrived += tuple(Access(it, "read") for load in loads for it in touched(load.copy) if it.scope == "global")
    steady = (
        Wait("cp_async", lead - 1, arrived, location=loop.location),
        *start(loop.var + lead),
        Let(stage, loop.var % loop.stages),
        *(stmt for at, stmt in enumerate(body) if at not in early),
    )
    first_trips = replace(loop.var)
    prologue = For(first_trips, cast(as_index(lead), loop.var.dtype), start(first_trips), unroll=0)
    return prologue, replace(loop, body=steady, stages=0)
