"""Merges a serial loop with the copies of single rows inside it, so that the threads move many rows at once.

Left alone, a short row keeps most threads idle, and each load into shared memory is awaited before the next starts.
"""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np

from pytile.analysis.dependence import Dependences
from pytile.analysis.iterations import between_iterations
from pytile.analysis.uniformity import Uniformity
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.effects import touched, written
from pytile.ir.expressions import Buffer, as_index, static
from pytile.ir.function import Kernel
from pytile.ir.statements import Assume, Block, For, If, Let, Parallel, Stmt, Store
from pytile.ir.walk import cloned, map_blocks, statements, substitute
from pytile.layout.fragment import numbered
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.build import when
from pytile.passes.freedom import runs_in_any_thread
from pytile.passes.place import Place, Setting, rewrite_inside, rewrite_kernel, visit
from pytile.passes.tables import iterations, tabulate
from pytile.passes.tma import loaded_tile

_MOST_ITERATIONS = 256  # for each thread


def merge_row_loops(kernel: Kernel, setting: Setting) -> Kernel:
    if not any(isinstance(it, For) and _only_holds_rows(it) for it in statements(kernel.body)):
        return kernel
    dependences, uniformity = Dependences(kernel, setting.may_overlap), Uniformity(kernel)

    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, For):
            return (loop,) if isinstance(loop, Parallel) else None
        loop = rewrite_inside(loop, place, change)
        assert isinstance(loop, For)
        if not _only_holds_rows(loop) or not (merged := _merged(loop, place, dependences, uniformity)):
            return (loop,)
        is_small = all(math.prod(map(static, it.extents)) <= _MOST_ITERATIONS * place.threads for it in merged)
        if not is_small or not any(_is_slow(it, place) for it in _rows(loop)):
            return (replace(loop, independent=True),)  # so that it needs no barrier for its tensors
        return tuple(new for it in merged for new in cloned((replace(it, overwrites=_overwritten(it, place)),), {}))

    return rewrite_kernel(kernel, setting, change)


def _only_holds_rows(loop: For) -> bool:
    rows = _rows(loop)
    inner = set(statements(tuple(rows)))
    others = (it for it in statements(loop.body) if it not in inner)
    is_plain = all(it.layout is None and not it.coalesced_width and not it.deferred for it in rows)
    return bool(rows) and is_plain and not loop.stages and all(isinstance(it, Let | Assume | If) for it in others)


def _rows(stmt: Stmt) -> list[Parallel]:
    return [it for it in statements((stmt,)) if isinstance(it, Parallel)]


def _merged(loop: For, place: Place, dependences: Dependences, uniformity: Uniformity) -> tuple[Parallel, ...]:
    """A parallel loop for each statement of the body, if all their iterations are independent."""
    if (count := place.facts.bounds(loop.extent).high) < 1:
        return ()
    parts = [it for it in loop.body if not isinstance(it, Let | Assume)]
    names = tuple(it for it in loop.body if it not in parts)
    groups = [names, *((it,) for it in parts)]
    if not all(dependences.may_reorder(*pair) for pair in combinations(groups, 2)):
        return ()
    result = []
    for part in parts:
        if not (rows := _rows(part)) or any(it.extents != rows[0].extents for it in rows):
            return ()
        steps = (*(it for it in loop.body[: loop.body.index(part)] if it in names), part)
        is_wanted = place.facts.ranging(loop.var, 0, count - 1).simplify(loop.var < loop.extent)
        body = when(is_wanted, *_opened(steps, rows[0]))
        extents = (as_index(count), *rows[0].extents)
        allow_tma = all(it.allow_tma for it in rows)
        merged = Parallel((loop.var, *rows[0].vars), extents, body, allow_tma=allow_tma, location=rows[0].location)
        if not runs_in_any_thread(merged, place, uniformity) or _may_conflict(merged, place):
            return ()
        result.append(merged)
    return tuple(result)


def _is_slow(row: Parallel, place: Place) -> bool:
    size = math.prod(map(static, row.extents)) * max((it.dtype.bytes for it in written(row)), default=0)
    return bool(loaded_tile(row)) or size < WIDEST_ACCESS * place.threads


def _opened(block: Block, first: Parallel) -> Block:
    """With the body of each parallel loop in its place, in terms of the first loop's variables."""
    result: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, Parallel):
            result += (substitute(it, dict(zip(stmt.vars, first.vars, strict=True))) for it in stmt.body)
        else:
            result.append(map_blocks(stmt, lambda arm: _opened(arm, first)))
    return tuple(result)


def _may_conflict(loop: Parallel, place: Place) -> bool:
    changed = written(loop)
    if len(aliased := touched(loop).keys() & place.may_overlap) > 1 and aliased & changed:
        return True
    return any(between_iterations(loop.body, loop.vars, place.inside(loop)[0].facts, None, changed, strictly=True))


def _overwritten(loop: Parallel, place: Place) -> Buffer | None:
    """A shared tile of which its last statement stores every element, so that the load can be pipelined."""
    if not isinstance(store := loop.body[-1], Store) or store.buffer.scope != "shared" or store.buffer.base:
        return None
    facts = next(at.facts for stmt, at in visit(loop.body, place.inside(loop)[0]) if stmt is store)
    at = [facts.expand(index) for index in store.indices]
    table = tabulate(at, iterations(loop.vars, [*map(static, loop.extents)]), Facts())
    if table is None or not at:
        return None
    shape = store.buffer.static_shape
    return store.buffer if np.isin(np.arange(math.prod(shape)), numbered(table, shape)).all() else None
