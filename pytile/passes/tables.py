"""Index expressions as NumPy tables, for questions that enumeration answers better than algebra."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pytile.ir.arithmetic import Facts, evaluate
from pytile.ir.effects import accesses, exposed, written
from pytile.ir.expressions import Address, Buffer, Expr, Var
from pytile.ir.statements import Access, Atomic, Block, For, Invoke, Loop, Store
from pytile.ir.walk import bound_by, loads, statements, subexpressions, variables
from pytile.layout.fragment import Table
from pytile.passes.place import Place, visit

MOST_ENTRIES = 1 << 22


@dataclass(frozen=True, eq=False)
class Use:
    """An access to one element."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    writes: bool
    facts: Facts

    @cached_property
    def plain_indices(self) -> tuple[Expr, ...]:
        """Without the names that the author bound on the way."""
        return tuple(self.facts.simplify(self.facts.expand(index)) for index in self.indices)


def uses(block: Block, place: Place) -> Iterator[Use]:
    for stmt, inner in visit(block, place):
        for load in loads(stmt):
            yield Use(load.buffer, load.indices, False, inner.facts)
        if isinstance(stmt, Store | Atomic):
            yield Use(stmt.buffer, stmt.indices, True, inner.facts)
        for pointer in stmt.args if isinstance(stmt, Invoke) else ():
            if isinstance(pointer, Address):
                yield Use(pointer.buffer, pointer.indices, pointer.buffer.root in written(stmt), inner.facts)


def tabulate(exprs: Sequence[Expr], known: Mapping[Var, Table], facts: Facts) -> Table | None:
    """The values at [row, case, column, expression], if they are few and depend on no data.

    `known` gives some variables by [row, column]. The cases are all the values that the other variables may take.
    """
    found = dict.fromkeys(part for expr in exprs for part in subexpressions(expr) if isinstance(part, Var))
    ranges = {var: facts.ranges.get(var) for var in found if var not in known}
    counts = [bounds.high - bounds.low + 1 if bounds else MOST_ENTRIES + 1 for bounds in ranges.values()]
    rows, columns = np.broadcast_shapes((1, 1), *(table.shape for table in known.values()))
    shape = (rows, math.prod(counts), columns)
    if math.prod(shape) > MOST_ENTRIES:
        return None
    values = {var: table[:, None] for var, table in known.items()}
    for var, steps in zip(ranges, np.indices(counts), strict=True):
        values[var] = facts.ranges[var].low + steps.reshape(1, -1, 1)
    result = np.empty((*shape, len(exprs)), np.int64)
    try:
        for number, expr in enumerate(exprs):
            result[..., number] = evaluate(expr, values)
    except LookupError:
        return None
    return result


def iterations(loop_vars: Sequence[Var], shape: Sequence[int]) -> dict[Var, Table]:
    """A row for each iteration of a loop."""
    return {var: steps.reshape(-1, 1) for var, steps in zip(loop_vars, np.indices(shape), strict=True)}


def _rows_share(table: Table) -> bool:
    """Whether two rows of a [row, ..., axis] table hold the same element."""
    if not table.shape[-1]:
        return len(table) > 1
    low = table.min(axis=tuple(range(table.ndim - 1)))
    flat = (table - low).reshape(len(table), -1, table.shape[-1])
    numbers = np.zeros(flat.shape[:2], np.int64)
    for axis in range(flat.shape[-1]):
        numbers = numbers * (flat[..., axis].max() + 1) + flat[..., axis]
    numbers.sort(axis=1)
    distinct_by_row = len(table) + np.count_nonzero(np.diff(numbers, axis=1))
    return bool(len(np.unique(numbers)) < distinct_by_row)


def _stores_once(block: Block, found: list[Use], table: Table) -> bool:
    """Whether a lone store reaches each element in one trip at most. Threads that meet there do so in the same step."""
    loops = [stmt for stmt in statements(block) if isinstance(stmt, For | Loop)]
    if len(found) > 1 or any(isinstance(loop, Loop) for loop in loops):
        return False
    around = {var for loop in loops for var in bound_by(loop) if var in found[0].facts.ranges}
    return around <= set().union(*map(variables, found[0].plain_indices)) and not _rows_share(table.swapaxes(0, 1))


def keeps_to_own_elements(block: Block, place: Place) -> bool:
    """Whether each element of shared memory that thread-level code changes is used by one thread alone."""
    modes: dict[Buffer, list[Access]] = defaultdict(list)
    for access in accesses(*block):
        modes[access.buffer] += [access] if access.buffer.scope == "shared" else []
    # Atomics need no order among themselves, and the author orders what is deferred.
    changed = {
        buffer
        for buffer, found in modes.items()
        if any(it.writes for it in found) and not all(it.mode == "atomic" or it.deferred for it in found)
    }
    by_others = (it for stmt in statements(block) if not isinstance(stmt, Store | Atomic) for it in stmt.accesses())
    if changed & ({access.buffer for access in by_others} | exposed(*block)):
        return False
    threads = {place.thread: np.array(place.team)[:, None]}
    by_buffer: dict[Buffer, list[Use]] = defaultdict(list)
    for use in uses(block, place) if changed else ():
        by_buffer[use.buffer].append(use)
    for buffer in changed:
        found = by_buffer[buffer]
        tables = [table for use in found if (table := tabulate(use.plain_indices, threads, use.facts)) is not None]
        if len(tables) < len(found):
            return False
        if _rows_share(np.concatenate(tables, axis=1)) and not _stores_once(block, found, tables[0]):
            return False
    return True
