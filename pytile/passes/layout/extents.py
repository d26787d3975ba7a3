"""Gives a parallel loop the constant extents that a layout needs."""

import math
from collections.abc import Iterator
from dataclasses import replace

from pytile.ir.expressions import Const, Load, Scope, Text, Var, all_of, as_index, cast
from pytile.ir.statements import Block, For, If, Invoke, Let, Parallel, Stmt, Store
from pytile.ir.walk import blocks, bound_by, certain_loads, loads, operands, statements, variables
from pytile.passes.place import Place

_LONGEST_MASKED = 1024  # a run-time extent that may be longer is strip-mined


def with_constant_extents(loop: Parallel, place: Place, run: int = 1) -> tuple[Block, Parallel]:
    """A run-time extent becomes its upper bound and a mask. With no useful bound, the axis is strip-mined.

    A strip of the last axis has `run` iterations for each thread, so that it can be vectorized.
    Returns the run-time checks that those bounds rely on, and the new loop.
    """
    loop = _cut_to_fragment(loop, place)
    known = [place.facts.constant(extent) for extent in loop.extents]
    loop_vars, extents, body = list(loop.vars), list(known), loop.body
    checks: list[Stmt] = []
    for axis in reversed(range(len(known))):
        if known[axis] is not None:
            continue
        var, extent = loop.vars[axis], loop.extents[axis]
        unmasked, body = body, (If(var < extent, body),)
        extents[axis] = bound = place.facts.bounds(extent).high
        sides = list(_sides(loop, var, place, "fragment"))
        if not sides and bound > _LONGEST_MASKED:
            sides = [it for it in _sides(loop, var, place, "shared") if it[0] <= _LONGEST_MASKED]
        side, name = min(sides, default=(bound, ""))
        if side < bound:
            extents[axis] = side
            stop = Invoke("trap", (Text(f"this loop is longer than the {side} elements that {name} has along it"),))
            checks.append(If(all_of(extent > side, *(it > 0 for it in loop.extents if it is not extent)), (stop,)))
        elif bound > _LONGEST_MASKED and not name:
            if bound > var.dtype.largest:
                stop = Invoke("trap", (Text("this loop has 2^31 iterations or more: give it an int64 bound"),))
                checks.append(If(extent > int(var.dtype.largest), (stop,)))
            others = math.prod(n or 1 for n in extents[:axis] + extents[axis + 1 :])
            width = run if axis == len(known) - 1 else 1
            extents[axis] = step = max(1, place.threads // others) * width
            loop_vars[axis], strip = Var(f"{var.name}_first"), Var("round", extent.dtype)
            # Counted for each thread, so that no index passes the extent and overflows.
            first = loop_vars[axis] // width * width if width > 1 else loop_vars[axis]
            rounds = (extent - 1 - first) // step + 1
            index = strip * step + loop_vars[axis]
            bind = Let(var, cast(index, var.dtype), below=extent if width == 1 else None)
            body = (For(strip, rounds, (bind, *unmasked) if width == 1 else (If(index < extent, (bind, *unmasked)),)),)
    constant = tuple(as_index(n or 0) for n in extents)
    return tuple(checks), replace(loop, vars=tuple(loop_vars), extents=constant, body=body)


def _cut_to_fragment(loop: Parallel, place: Place) -> Parallel:
    """Drops the iterations past the end of a fragment, if they do nothing, so that the loop can take its layout."""
    branches = [it for it in loop.body if isinstance(it, If) and not it.otherwise]
    if not branches or not all(isinstance(it, Let) or it in branches for it in loop.body):
        return loop
    facts, extents = place.inside(loop)[0].facts, list(loop.extents)
    for axis, var in enumerate(loop.vars):
        needed = 1 + max(facts.assuming(it.condition).bounds(var).high for it in branches)
        sides = {side for it in branches for side, _ in _sides(replace(loop, body=it.then), var, place, "fragment")}
        # In a branch that is never taken, the bounds may lie past the loop's end.
        if isinstance(extent := extents[axis], Const) and needed in sides and needed < extent.value:
            extents[axis] = as_index(needed)
    return replace(loop, extents=tuple(extents))


def _sides(loop: Parallel, var: Var, place: Place, scope: Scope) -> Iterator[tuple[int, str]]:
    """The extents that bound `var`: those of the tiles that every iteration indexes by `var` plus an offset."""
    inner = {var for stmt in statements(loop.body) for var in bound_by(stmt)}
    place = place.inside(loop)[0]
    for stmt in (it for it in loop.body if not blocks(it)):
        elements = [it for operand in operands(stmt) for it in certain_loads(operand)]
        for element in [*elements, *([Load(stmt.buffer, stmt.indices)] if isinstance(stmt, Store) else [])]:
            sides = element.buffer.static_shape if element.buffer.scope == scope else ()
            for index, side in zip(element.indices, sides, strict=False):
                offset = place.facts.simplify(place.facts.expand(index) - var)
                if variables(offset).isdisjoint({var, place.thread, *inner}) and not loads(offset):
                    yield side, element.buffer.name
        place = place.after(stmt)
