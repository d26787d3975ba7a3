"""Several iterations of a parallel loop may update one element, as in `t[i] += s[i, j]`.

Sums, maxima and minima become reductions. In any other case those iterations take turns.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pytile.errors import warn_slow
from pytile.ir.arithmetic import Facts, Sum
from pytile.ir.effects import accesses, read
from pytile.ir.expressions import ONE, TRUE, Binary, Const, Expr, Load, Unary, Var, all_of, static
from pytile.ir.statements import Block, For, If, Parallel, Reduce, ReduceOp, Stmt, Store
from pytile.ir.walk import blocks, bound_by, loads, statements, variables
from pytile.layout.fragment import Table
from pytile.passes.build import temporary, when, zero
from pytile.passes.operands import combined
from pytile.passes.place import Place, rewrite
from pytile.passes.tables import MOST_ENTRIES, iterations, tabulate

_MOST_SLOTS = 1024  # of the terms of a reduction
_REDUCTIONS: dict[str, ReduceOp] = {"+": "sum", "-": "sum", "max": "max", "min": "min"}


def separate_iterations(loop: Parallel, place: Place) -> Block:
    serial: set[int] = set()
    updated = {buffer for buffer in read(loop) if buffer.scope != "local"}
    inside = place.inside(loop)[0]
    # A name that was bound to a load, or to an atomic's result, may differ in every iteration.
    moving = {var for stmt in statements((loop,)) if not isinstance(stmt, For) for var in bound_by(stmt)}
    for store, conditions, facts in _stores(loop.body, (), inside):
        # Not by what the branches around it imply: those may pin a variable under a condition that no table can follow.
        at = tuple(map(facts.expand, store.indices))
        axes = _colliding_axes(loop, at, conditions, moving, inside.facts) if store.buffer.root in updated else set()
        if not axes:
            continue
        if reduced := _as_reduction(loop, store, axes, facts, place):
            return *separate_iterations(reduced[0], place), *reduced[1]
        serial |= axes
        cause = f"several iterations update one element of {store.buffer.name}, so they take turns"
        warn_slow(f"{cause}; T.reduce_sum or T.atomic_add would be faster", store.location)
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


def _identity(op: ReduceOp, like: Expr) -> Const:
    dtype = like.dtype
    if op == "sum":
        return zero(dtype)
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.smallest, dtype.largest)
    return Const(lowest if op == "max" else highest, dtype)


def _stores(
    block: Block, conditions: tuple[Expr, ...], place: Place
) -> Iterator[tuple[Store, tuple[Expr, ...], Facts]]:
    for stmt in block:
        if isinstance(stmt, Store):
            yield stmt, conditions, place.facts
        for arm, (inner, inside) in enumerate(zip(blocks(stmt), place.inside(stmt), strict=True)):
            taken = (Unary("not", stmt.condition) if arm else stmt.condition,) if isinstance(stmt, If) else ()
            yield from _stores(inner, (*conditions, *(place.facts.expand(it) for it in taken)), inside)
        place = place.after(stmt)


def _colliding_axes(
    loop: Parallel, at: tuple[Expr, ...], conditions: tuple[Expr, ...], moving: set[Var], facts: Facts
) -> set[int]:
    """The axes to walk in order, after which no two iterations meet. Indices that depend on data are trusted."""
    shape = tuple(map(static, loop.extents))
    if math.prod(shape) > MOST_ENTRIES:
        return set()
    grid = iterations(loop.vars, shape)
    table = tabulate([_moving_part(index, moving, facts) for index in at], grid, Facts())
    if table is None:
        return set()
    runs = np.ones(len(table), bool)
    for condition in conditions:
        if (taken := tabulate([condition], grid, Facts())) is not None:
            runs &= taken.reshape(-1) != 0
    elements, positions = table[runs, 0, 0], np.indices(shape).reshape(len(shape), len(table)).T[runs]
    count = _distinct(elements)
    # An axis is safe if the element alone says where on it the iteration lies.
    axes = range(len(shape)) if count < len(elements) else ()
    return {axis for axis in axes if _distinct(np.c_[elements, positions[:, axis]]) > count}


def _moving_part(index: Expr, moving: set[Var], facts: Facts) -> Expr:
    """Without the terms that all iterations have in common."""
    terms = facts.linear(index).terms
    return Sum({term: factor for term, factor in terms.items() if variables(term) & moving}).build(index.dtype)


def _distinct(rows: Table) -> int:
    numbers = np.zeros(len(rows), np.int64)
    for column in rows.T:
        values, ranks = np.unique(column, return_inverse=True)
        numbers = numbers * len(values) + ranks
    return len(np.unique(numbers))
