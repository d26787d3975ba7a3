"""Has the threads start the loads of a later iteration before they work on this one.

Those go by cp.async into a multistage buffer. On a GPU without it they go into registers, one iteration ahead.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from pytile.ir.effects import touched
from pytile.ir.expressions import ZERO, Buffer, Expr, Load, Var, as_index, cast
from pytile.ir.function import Kernel
from pytile.ir.statements import Access, Block, For, Gemm, If, Invoke, Let, Parallel, Stmt, Store, Wait
from pytile.ir.walk import redirect, statements
from pytile.passes.build import in_iteration, without_unused_lets
from pytile.passes.place import Place, Setting, rewrite_kernel
from pytile.passes.tma import loaded_tile

Loads = Mapping[Parallel, Buffer]  # each with its tile


def prefetch_loads(kernel: Kernel, setting: Setting) -> Kernel:
    if not (planned := kernel.plan.prefetches):
        return kernel
    layouts = dict(kernel.layouts)

    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, For):
            return None
        loads = {
            it: tile for it in loop.body if isinstance(it, Parallel) and (tile := loaded_tile(it)) and tile in planned
        }
        if not loads:
            return None
        if setting.target.has_cp_async:
            return _through_stages(loop, loads, planned)
        layouts.update({planned[tile]: load.layout for load, tile in loads.items() if load.layout})
        return _through_registers(loop, loads, planned)

    return replace(rewrite_kernel(kernel, setting, change), layouts=layouts)


def _if_there_is(loop: For, iteration: Expr, loads: Block) -> Stmt:
    """The loads of another iteration, with the names that they use."""
    lets = (it for it in loop.body if isinstance(it, Let))
    return If(iteration < loop.extent, in_iteration(loop, iteration, without_unused_lets((*lets, *loads))))


def _through_stages(loop: For, loads: Loads, stages: Mapping[Buffer, Buffer]) -> Block:
    depth = stages[next(iter(loads.values()))].static_shape[0]
    lead, stage = depth - 1, Var("stage", loop.var.dtype)

    def at(index: Expr) -> dict[Buffer, tuple[Buffer, tuple[Expr, ...]]]:
        return {tile: (stages[tile], (index,)) for tile in loads.values()}

    def start(iteration: Expr) -> Block:
        """An iteration past the end commits an empty group, so that the count of groups in flight stays the same."""
        copies = tuple(redirect(replace(load, deferred=True), at(loop.var % depth)) for load in loads)
        return _if_there_is(loop, iteration, copies), Invoke("cp_async_commit")

    arrived = tuple(Access(stages[tile], "write") for tile in loads.values())
    arrived += tuple(Access(it, "read") for it in touched(*loads) if it.scope == "global")
    # Waiting first spares a barrier. But with no gemm to fill the time, a stage more in flight counts for more.
    if any(isinstance(it, Gemm) for it in statements(loop.body)):
        exchange = Wait("cp_async", lead - 1, arrived, location=loop.location), *start(loop.var + lead)
    else:
        exchange = *start(loop.var + lead), Wait("cp_async", lead, arrived, location=loop.location)
    steady = (
        *exchange,
        Let(stage, loop.var % depth),
        *(redirect(stmt, at(stage)) for stmt in loop.body if stmt not in loads),
    )
    first = replace(loop.var)
    return For(first, cast(as_index(lead), loop.var.dtype), start(first), unroll=0), replace(loop, body=steady)


def _through_registers(loop: For, loads: Loads, fragments: Mapping[Buffer, Buffer]) -> Block:
    """Each tile is stored where it was loaded. The next iteration's load starts after the last store before its use."""
    first: list[Stmt] = []
    after: dict[int, Block] = defaultdict(tuple)
    body, places = list(loop.body), [loop.body.index(load) for load in loads]
    for (load, tile), at in zip(loads.items(), places, strict=True):
        *lets, store = load.body
        assert isinstance(store, Store)
        held = fragments[tile]
        body[at] = replace(load, body=without_unused_lets((*lets, replace(store, value=Load(held, load.vars)))))
        first.append(replace(load, body=(*lets, replace(store, buffer=held, indices=load.vars)), overwrites=held))
        use = next(it for it in range(at + 1, len(body)) if tile in touched(loop.body[it]))
        after[max(it for it in places if it < use)] += (first[-1],)
    for at in sorted(after, reverse=True):
        body.insert(at + 1, _if_there_is(loop, loop.var + 1, after[at]))
    # Unrolled, clang would load every iteration's operands before it multiplies any, and spill them.
    return _if_there_is(loop, cast(ZERO, loop.var.dtype), tuple(first)), replace(loop, body=tuple(body), unroll=1)
