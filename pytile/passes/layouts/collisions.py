"""Several iterations of a parallel loop may update one element, as in `t[i] += s[i, j]`.

Sums, maxima and minima become reductions. In any other case those iterations take turns.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from pytile.errors import warn_slow
from pytile.ir.arithmetic import Facts
from pytile.ir.effects import accesses, read
from pytile.ir.expressions import ONE, TRUE, Binary, Buffer, Const, Expr, Load, Unary, Var, all_of, static
from pytile.ir.statements import Block, For, If, Parallel, Reduce, ReduceOp, Stmt, Store
from pytile.ir.walk import blocks, bound_by, loads, statements, variables
from pytile.passes.build import temporary, when, zero
from pytile.passes.layouts.meetings import Meetings, Visit
from pytile.passes.operands import combined
from pytile.passes.place import Place, rewrite

_MOST_SLOTS = 1024  # of the terms of a reduction
_REDUCTIONS: dict[str, ReduceOp] = {"+": "sum", "-": "sum", "max": "max", "min": "min"}


def separate_iterations(loop: Parallel, place: Place) -> Block:
    serial: set[int] = set()
    updated = {buffer for buffer in read(loop) if buffer.scope != "local"}
    inside = place.inside(loop)[0]
    meetings = Meetings(loop, inside.facts)
    updates: dict[Buffer, list[tuple[Store, Visit]]] = defaultdict(list)
    held: dict[Var, set[Load]] = defaultdict(set)  # the elements that each name's value comes from

    def take_turns(store: Store, axes: set[int]) -> None:
        if axes - serial:
            cause = f"several iterations update one element of {store.buffer.name}, so they take turns"
            warn_slow(f"{cause}; T.reduce_sum or T.atomic_add would be faster", store.location)
        serial.update(axes)

    for stmt, conditions, facts in _guarded(loop.body, (), inside) if updated and loop.vars else ():
        meetings.follow(stmt, facts)
        sources = {it for it in loads(stmt) if it.buffer.root in updated}.union(*(held[it] for it in variables(stmt)))
        held.update(dict.fromkeys(bound_by(stmt), sources))
        if not isinstance(stmt, Store) or stmt.buffer.root not in updated:
            continue
        # Not by what the branches around it imply: those may pin a variable under a condition that no table can follow.
        visit = Visit(tuple(map(facts.expand, stmt.indices)), conditions, facts)
        if (axes := meetings.axes([visit])) and (reduced := _as_reduction(loop, stmt, axes, facts, place)):
            return *separate_iterations(reduced[0], place), *reduced[1]
        take_turns(stmt, axes)
        if Load(stmt.buffer, stmt.indices) in sources:
            updates[stmt.buffer].append((stmt, visit))
    for found in updates.values():
        if len({visit.at for _, visit in found}) > 1:
            take_turns(found[-1][0], meetings.axes([visit for _, visit in found]))
    body = loop.body
    for axis in sorted(serial, reverse=True):
        body = (For(loop.vars[axis], loop.extents[axis], body),)
    kept = [axis for axis in range(len(loop.vars)) if axis not in serial]
    loop_vars, extents = tuple(loop.vars[axis] for axis in kept), tuple(loop.extents[axis] for axis in kept)
    return (replace(loop, vars=loop_vars, extents=extents, body=body, layout=None) if serial else loop,)


def _as_reduction(
    loop: Parallel, store: Store, axes: set[int], facts: Facts, place: Place
) -> tuple[Parallel, Block] | None:
    """The loop with each iteration's terms kept apart, and the statements that then fold them in."""
    target, old = store.buffer, Load(store.buffer, store.indices)
    match store.value:
        case Binary(symbol, left, term) if left == old and symbol in _REDUCTIONS:
            term = Unary("-", term) if symbol == "-" else term
        case Binary("+" | "max" | "min" as symbol, term, right) if right == old:
            pass
        case _:
            return None
    gone = {loop.vars[axis] for axis in axes} | {var for stmt in statements(loop.body) for var in bound_by(stmt)}
    at = tuple(place.inside(loop)[0].facts.simplify(facts.expand(index)) for index in store.indices)
    if any(variables(index) & (gone | {place.thread}) or loads(index) for index in at):
        return None
    if sum(access.buffer is target.root for access in accesses(loop)) > 2 or target.dtype.kind == "bool":
        return None
    if math.prod(map(static, loop.extents)) > _MOST_SLOTS * place.threads:
        return None
    op, terms = _REDUCTIONS[symbol], temporary(target, "fragment", loop.extents)
    kept = replace(store, buffer=terms, indices=loop.vars, value=combined(op, Load(terms, loop.vars), term))
    body = rewrite(loop.body, place, lambda stmt, _: (kept,) if stmt is store else None)
    first = replace(loop, body=(Store(terms, loop.vars, _identity(op, store.value)), *body))
    after: list[Stmt] = []
    for axis in sorted(axes, reverse=True):
        folded = temporary(target, "fragment", (*terms.shape[:axis], ONE, *terms.shape[axis + 1 :]))
        after.append(Reduce(op, terms, folded, axis))
        terms = folded
    merge = replace(store, indices=at, value=combined(op, Load(target, at), Load(terms, loop.vars)))
    exists = all_of(*(all_of(index >= 0, index < side) for index, side in zip(at, target.shape, strict=True)))
    # An element that the loop's branches passed over may be another block's.
    counts = TRUE if target.scope == "fragment" else Binary("!=", Load(terms, loop.vars), _identity(op, term))
    return first, (*after, Parallel(loop.vars, terms.shape, when(all_of(exists, counts), merge)))


def _guarded(
    block: Block, conditions: tuple[Expr, ...], place: Place
) -> Iterator[tuple[Stmt, tuple[Expr, ...], Facts]]:
    """Each statement, with the conditions under which it runs."""
    for stmt in block:
        yield stmt, conditions, place.facts
        for arm, (inner, inside) in enumerate(zip(blocks(stmt), place.inside(stmt), strict=True)):
            taken: tuple[Expr, ...] = (stmt.var < stmt.extent,) if isinstance(stmt, For) else ()
            if isinstance(stmt, If):
                taken = (Unary("not", stmt.condition) if arm else stmt.condition,)
            yield from _guarded(inner, (*conditions, *map(place.facts.expand, taken)), inside)
        place = place.after(stmt)


def _identity(op: ReduceOp, like: Expr) -> Const:
    dtype = like.dtype
    return zero(dtype) if op == "sum" else Const(dtype.limits[op == "min"], dtype)
