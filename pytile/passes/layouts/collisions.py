"""Where several iterations of a parallel loop update one element, as in `t[i] += s[i, j]`, they take turns."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pytile.errors import warn_slow
from pytile.ir.arithmetic import Facts, Sum
from pytile.ir.effects import read
from pytile.ir.expressions import Expr, Unary, Var, static
from pytile.ir.statements import Block, For, If, Parallel, Store
from pytile.ir.walk import blocks, bound_by, statements, variables
from pytile.layout.fragment import Table
from pytile.passes.place import Place
from pytile.passes.tables import MOST_ENTRIES, iterations, tabulate


def take_turns(loop: Parallel, place: Place) -> Parallel:
    if math.prod(map(static, loop.extents)) > MOST_ENTRIES:
        return loop
    serial: set[int] = set()
    updated = {buffer for buffer in read(loop) if buffer.scope != "local"}
    for store, conditions, facts in _stores(loop.body, (), place.inside(loop)[0]):
        if store.buffer in updated and (axes := _colliding_axes(loop, store, conditions, facts)):
            serial |= axes
            cause = f"several iterations update one element of {store.buffer.name}, so they take turns"
            warn_slow(f"{cause}; T.reduce_sum or T.atomic_add would be faster", store.location)
    body = loop.body
    for axis in sorted(serial, reverse=True):
        body = (For(loop.vars[axis], loop.extents[axis], body),)
    kept = [axis for axis in range(len(loop.vars)) if axis not in serial]
    return replace(
        loop, vars=tuple(loop.vars[n] for n in kept), extents=tuple(loop.extents[n] for n in kept), body=body
    )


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


def _colliding_axes(loop: Parallel, store: Store, conditions: tuple[Expr, ...], facts: Facts) -> set[int]:
    """The axes to walk in order, after which no two iterations meet. Indices that depend on data are trusted."""
    shape = tuple(map(static, loop.extents))
    grid = iterations(loop.vars, shape)
    # A name that was bound to a load, or to an atomic's result, may differ in every iteration.
    bound = {var for stmt in statements(loop.body) if not isinstance(stmt, For) for var in bound_by(stmt)}
    table = tabulate([_moving_part(index, {*loop.vars, *bound}, facts) for index in store.indices], grid, Facts())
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
    terms = facts.linear(facts.expand(index)).terms
    return Sum({term: factor for term, factor in terms.items() if variables(term) & moving}).build(index.dtype)


def _distinct(rows: Table) -> int:
    numbers = np.zeros(len(rows), np.int64)
    for column in rows.T:
        values, ranks = np.unique(column, return_inverse=True)
        numbers = numbers * len(values) + ranks
    return len(np.unique(numbers))
