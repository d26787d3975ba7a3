"""Makes copies and fills parallel loops, and leaves each such loop with constant extents and independent iterations."""

from collections.abc import Callable
from dataclasses import replace

from pytile.analysis.uniformity import Uniformity
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.expressions import TRUE, Buffer, Const, Expr, Load, Select, View, all_of, cast, static
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Copy, Fill, Let, Parallel, Stmt, Store
from pytile.ir.walk import substitute, variables
from pytile.passes.alignment import WIDEST_ACCESS, alignment
from pytile.passes.build import Position, parallel, zero
from pytile.passes.freedom import runs_in_any_thread
from pytile.passes.layout.conflicts import resolve_conflicts
from pytile.passes.layout.extents import with_constant_extents
from pytile.passes.layout.widths import follow_widths
from pytile.passes.place import Place, Setting, rewrite, rewrite_kernel
from pytile.passes.tables import uses


def make_loops(kernel: Kernel, setting: Setting) -> Kernel:
    uniformity = Uniformity(kernel)

    def change(stmt: Stmt, place: Place) -> Block | None:
        match stmt:
            case Copy() | Fill():
                loop = as_loop(stmt, place.facts)
            case Parallel():
                loop = _without_named_element(stmt)
            case _:
                return None
        if any(place.facts.bounds(extent).high <= 0 for extent in loop.extents):
            return ()
        if (steps := resolve_conflicts(loop, place, uniformity)) is not None:
            return rewrite(tuple(replace(it, location=stmt.location) for it in steps), place, change)
        checks, loop = with_constant_extents(loop, place, _run_length(loop, place, uniformity))
        return (*checks, loop) if all(static(extent) > 0 for extent in loop.extents) else ()

    return follow_widths(rewrite_kernel(kernel, setting, change), setting)


def _run_length(loop: Parallel, place: Place, uniformity: Uniformity) -> int:
    """How many neighbouring iterations a thread may take at once, along a last axis of run-time length."""
    if not loop.vars or isinstance(loop.extents[-1], Const) or not runs_in_any_thread(loop, place, uniformity):
        return 1
    column, inside = loop.vars[-1], place.inside(loop)[0]
    rows = [it for it in uses(loop.body, inside) if it.moves_with(column)]
    for row in rows:
        start = tuple(substitute(it, {column: zero(column.dtype)}) for it in row.plain_indices)
        if not row.walks_row(column) or alignment(row.buffer, start, False, inside) < WIDEST_ACCESS:
            return 1
    return max([1, *(WIDEST_ACCESS // it.buffer.dtype.bytes for it in rows)])


def as_loop(stmt: Copy | Fill, facts: Facts) -> Parallel:
    return _copy_loop(stmt, facts) if isinstance(stmt, Copy) else _loop_over(stmt.dst, lambda position: stmt.value)


def _without_named_element(loop: Parallel) -> Parallel:
    """A loop that names an element only to store it in shared memory is then seen to be a copy."""
    match loop.body:
        case (*lets, Let(name, Load(Buffer(scope="global")) as element), Store(Buffer(scope="shared"), at) as store):
            if store.value is name and not any(name in variables(index) for index in at):
                return replace(loop, body=(*lets, replace(store, value=element)))
    return loop


def _loop_over(dst: View, value: Callable[[Position], Expr]) -> Parallel:
    def body(position: Position) -> Block:
        return (Store(dst.buffer, dst.at(position), cast(value(position), dst.buffer.dtype)),)

    return parallel(dst.shape, body, overwrites=dst.buffer if dst.is_whole else None)


def _copy_loop(copy: Copy, facts: Facts) -> Parallel:
    src, dst = copy.src, copy.dst

    def value(position: Position) -> Expr:
        sides = zip(position, src.shape, dst.shape, strict=True)
        present = all_of(*(at < given for at, given, wanted in sides if not facts.proves(wanted <= given)))
        load = Load(src.buffer, src.at(position))
        return load if present == TRUE else Select(present, load, zero(load.dtype))

    loop = _loop_over(dst, value)
    return replace(
        loop,
        body=tuple(replace(store, is_copy=True) for store in loop.body if isinstance(store, Store)),
        is_copy=True,
        allow_tma=copy.allow_tma,
        deferred=copy.deferred,
        by_hand=copy.by_hand,
        coalesced_width=copy.coalesced_width,
    )
