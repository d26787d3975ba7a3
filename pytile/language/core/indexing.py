"""What an index means. One that is provably outside a shared, fragment or local buffer is refused here."""

from __future__ import annotations

from collections.abc import Iterator

from pytile.errors import CompileError
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import INT32
from pytile.ir.expressions import Binary, Buffer, Const, Expr, Load, Select, Shaped, Unary, Var, View
from pytile.ir.statements import Atomic, ReducerUpdate, Stmt, Store
from pytile.ir.walk import loads, map_operands, operands, subexpressions, variables


def counts_from_end(position: Expr, buffer: Shaped, facts: Facts) -> bool:
    """Whether a run-time index counts from the end of its axis, as a negative one does in Python.

    Before a tensor's start lie zeros, which `X[t - 1]` must read even if `t` has one value. So there it must be a
    negation, such as `-i - 1`, which no size can make positive.
    """
    if isinstance(position, Const) or facts.bounds(position).high >= 0:
        return False
    whole = facts.expand(position)
    is_negation = any(isinstance(part, Unary) and part.op != "not" for part in subexpressions(whole))
    rises = any(factor > 0 and not isinstance(term, Unary) for term, factor in Facts().linear(whole).terms.items())
    return buffer.scope != "global" or (is_negation and not rises)


def without_shifts(position: Expr, facts: Facts) -> Expr:
    """A tensor's index with products in place of shifts that could wrap, as in `(block << 22) + i`."""

    def multiplied(expr: Expr) -> Expr:
        match expr:
            case Binary("<<", left, Const(int(bits))) if expr.dtype == INT32 and bits < 31:
                product = multiplied(left) * (1 << bits)
                return expr if facts.bounds(product).fits(INT32) else product
            case Binary("+" | "-" | "*" | "|"):
                return map_operands(expr, multiplied)
        return expr

    whole = facts.expand(position)
    return position if (exact := multiplied(whole)) is whole else exact


def check_indices(stmt: Stmt, facts: Facts, exhaustive: set[Var], parallel: set[Var]) -> None:
    """The statement is known to run for every combination of the `exhaustive` variables' values."""
    for buffer, indices in _elements(stmt):
        if buffer.scope == "global":
            continue
        for axis, index in enumerate(map(facts.expand, indices)):
            _check_range(buffer, axis, index, facts, exhaustive)
            if buffer.scope == "local" and not loads(index) and variables(index) & parallel:
                raise CompileError(
                    f"the local array `{buffer.name}` is indexed by a T.Parallel variable, "
                    "but each thread has its own array and runs only some of the iterations",
                    "allocate it with T.alloc_fragment, or make the loop T.serial",
                )


def _elements(stmt: Stmt) -> Iterator[tuple[Buffer, tuple[Expr, ...]]]:
    """Elements that the statement is sure to touch."""
    if isinstance(stmt, Store | Atomic):
        yield stmt.buffer, stmt.indices
    elif isinstance(stmt, ReducerUpdate):
        yield stmt.reducer.buffer, stmt.indices
    for view in vars(stmt).values():
        if isinstance(view, View) and all(isinstance(extent, Const) for extent in view.extents):
            yield view.buffer, view.origin
            yield view.buffer, tuple(start + n - 1 for start, n in zip(view.origin, view.extents, strict=True))
    for operand in operands(stmt):
        yield from ((load.buffer, load.indices) for load in _unguarded_loads(operand))


def _unguarded_loads(expr: Expr) -> Iterator[Load]:
    match expr:
        case Select(first) | Binary("and" | "or", first):
            yield from _unguarded_loads(first)
            return
        case Load():
            yield expr
    for operand in operands(expr):
        yield from _unguarded_loads(operand)


def _check_range(buffer: Buffer, axis: int, index: Expr, facts: Facts, exhaustive: set[Var]) -> None:
    size = buffer.static_shape[axis]
    low, high = facts.bounds(index)
    if low >= 0 and high < size:
        return
    reaches_its_bounds = all(term in exhaustive for term in facts.linear(index).terms)
    if low >= size or high < 0 or reaches_its_bounds:
        nearest = low if low >= size else high if high < 0 or high >= size else low
        raise CompileError(
            f"index {nearest} is outside axis {axis} of `{buffer.name}`, whose shape is {buffer.static_shape}",
            "only global tensors are guarded: enlarge the buffer, shorten the loop or slice, or test the index",
        )
