"""Makes copies and fills parallel loops, and leaves each such loop with constant extents and independent iterations."""

import math
from collections.abc import Callable
from dataclasses import replace

from pytile.ir.arithmetic import Facts
from pytile.ir.expressions import TRUE, Expr, Load, Select, Var, View, all_of, as_index, cast, static
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Copy, Fill, For, If, Let, Parallel, Stmt, Store
from pytile.ir.walk import blocks, subexpressions
from pytile.passes.build import Position, parallel, zero
from pytile.passes.layouts.collisions import separate_iterations
from pytile.passes.place import Place, Setting, rewrite_kernel
from pytile.passes.tables import uses

_LONGEST_MASKED = 1024  # a run-time extent that may be longer is walked in rounds


def make_loops(kernel: Kernel, setting: Setting) -> Kernel:
    def change(stmt: Stmt, place: Place) -> Block | None:
        match stmt:
            case Copy():
                loop = _copy_loop(stmt, place.facts)
            case Fill(dst, value):
                loop = _loop_over(dst, lambda position: value)
            case Parallel():
                loop = stmt
            case _:
                return None
        loop = _with_constant_extents(loop, place)
        if any(static(extent) <= 0 for extent in loop.extents):
            return ()
        return separate_iterations(loop, place) if isinstance(stmt, Parallel) else (loop,)

    return rewrite_kernel(kernel, setting, change)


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

    return replace(_loop_over(dst, value), deferred=copy.deferred, by_hand=copy.by_hand)


def _with_constant_extents(loop: Parallel, place: Place) -> Parallel:
    """A run-time extent becomes its bound and a mask or, where it has no useful bound, rounds of a fixed size."""
    known = [place.facts.constant(extent) for extent in loop.extents]
    loop_vars, extents, body = list(loop.vars), list(known), loop.body
    for axis in reversed(range(len(known))):
        if known[axis] is not None:
            continue
        var, extent = loop.vars[axis], loop.extents[axis]
        body = (If(var < extent, body),)
        sides = _fragment_sides(loop, var, place)
        extents[axis] = bound = min([place.facts.bounds(extent).high, *sides])
        if bound > _LONGEST_MASKED and not sides:
            extents[axis] = step = max(
                1, place.threads // math.prod(n or 1 for n in extents[:axis] + extents[axis + 1 :])
            )
            loop_vars[axis], turn = Var(f"{var.name}_first"), Var("round", extent.dtype)
            bind = Let(var, cast(turn * step + loop_vars[axis], var.dtype))
            body = (For(turn, (extent + (step - 1)) // step, (bind, *body)),)
    return replace(loop, vars=tuple(loop_vars), extents=tuple(as_index(n or 0) for n in extents), body=body)


def _fragment_sides(loop: Parallel, var: Var, place: Place) -> list[int]:
    """The sides of the fragments that a variable walks, step for step, in every iteration."""
    always = tuple(stmt for stmt in loop.body if not blocks(stmt))
    may_skip_loads = any(isinstance(expr, Select) for stmt in always for expr in subexpressions(stmt))
    return [
        side
        for use in uses(always, place.inside(loop)[0])
        if use.buffer.scope == "fragment" and (use.writes or not may_skip_loads)
        for index, side in zip(use.plain_indices, use.buffer.static_shape, strict=True)
        if use.facts.linear(index).terms.get(var) == 1
    ]
