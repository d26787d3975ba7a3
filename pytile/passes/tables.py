"""Index expressions as NumPy tables, for questions that enumeration answers better than algebra."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import EXACT
from pytile.ir.effects import written
from pytile.ir.expressions import Address, Buffer, Expr, Var
from pytile.ir.records import record
from pytile.ir.statements import Atomic, Block, Invoke, Store
from pytile.ir.walk import loads, subexpressions, variables
from pytile.layout.fragment import Table
from pytile.passes.place import Place, visit

MOST_ENTRIES = 1 << 22


@record(eq=False)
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

    def moves_with(self, var: Var) -> bool:
        return any(var in variables(index) for index in self.plain_indices)

    def walks_row(self, var: Var) -> bool:
        """Whether each step of the variable takes it to the next element in memory."""
        return self.walks_last_axis(var) and self.facts.constant(self.buffer.pitches[-1]) == 1

    def walks_last_axis(self, var: Var) -> bool:
        if not self.moves_with(var):
            return False
        *outer, last = self.plain_indices
        return last.dtype in EXACT and not any(var in variables(it) for it in (*outer, self.facts.simplify(last - var)))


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


def by_thread(expr: Expr, place: Place) -> Table | None:
    """Its value in each thread of the group, if it depends on nothing else."""
    threads = {place.thread: np.array(place.group)[:, None]}
    table = tabulate([place.facts.expand(expr)], threads, replace(place.facts, ranges={}))
    return None if table is None else table.reshape(-1)


def iterations(loop_vars: Sequence[Var], shape: Sequence[int]) -> dict[Var, Table]:
    """A row for each iteration of a loop."""
    return {var: steps.reshape(-1, 1) for var, steps in zip(loop_vars, np.indices(shape), strict=True)}
