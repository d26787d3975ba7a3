"""How far a traced function's indices reach: whether its tiles cover its tensors, divide them, and hold their indices.

All bounds are upper bounds, so an axis that is called short is proved to be.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.arithmetic.intervals import Bounds
from pytile.ir.expressions import ONE, Address, Buffer, Expr, Load, Patches, Unary, Var, View
from pytile.ir.function import PrimFunc
from pytile.ir.statements import Atomic, Block, For, If, Let, Parallel, Stmt, Store
from pytile.ir.walk import blocks, bound_by, loads, statements, subexpressions, variables

Sizes = Mapping[str, int]  # run-time sizes and integer arguments, by name


class Axis(NamedTuple):
    buffer: str
    number: int

    def __str__(self) -> str:
        return f"axis {self.number} of {self.buffer}"


class Reach(NamedTuple):
    extent: int
    end: int  # one past the largest index
    covered: int  # the most indices within the extent that can be used


class Coverage(NamedTuple):
    tensors: Mapping[Axis, Reach]
    overrun: frozenset[Axis]  # of buffers on the chip, which have no bounds checks: not proved to hold their indices

    @property
    def short(self) -> frozenset[Axis]:
        return frozenset(axis for axis, it in self.tensors.items() if it.covered < it.extent)

    @property
    def reaches_any(self) -> bool:
        """Whether it may access an element of some tensor."""
        missed = {axis.buffer for axis, it in self.tensors.items() if not it.covered}
        return any(axis.buffer not in missed for axis in self.tensors)

    @property
    def ragged(self) -> frozenset[Axis]:
        """Those that a tile hangs over."""
        return frozenset(axis for axis, it in self.tensors.items() if it.end > it.extent)


def coverage(function: PrimFunc, sizes: Sizes) -> Coverage:
    """An axis whose extent needs a size beyond `sizes` is left out."""
    outside, overrun = facts_at(function, sizes), set[Axis]()
    found = defaultdict(list, {axis: [Reach(extent, 0, 0)] for axis, extent in _plain_axes(function, outside)})
    for kernel in (it for it in function.kernels if _may_run(it.grid, outside)):
        inside = outside.ranging(kernel.thread, 0, kernel.threads - 1)
        for block, count in zip(kernel.blocks, kernel.grid, strict=True):
            inside = inside.counting(block, count)
        for stmt, facts in _with_facts(kernel.body, inside):
            for view in (it for it in views_of(stmt) if not isinstance(it, Patches)):
                for axis, reach in _reaches(view, facts):
                    if view.buffer.root in function.params:
                        found[axis].append(reach)
                    elif view.buffer.scope != "global" and reach.end > reach.extent:
                        overrun.add(axis)
    return Coverage({axis: _together(reaches) for axis, reaches in found.items()}, frozenset(overrun))


def bound_sizes(function: PrimFunc, sizes: Sizes) -> dict[Var, int]:
    """Each trace has variables of its own."""
    tensors = (it for it in function.params if isinstance(it, Buffer))
    named = [var for it in tensors for size in (*it.shape, *(it.strides or ())) for var in variables(size)]
    return {it: sizes[it.name] for it in (*function.params, *named) if isinstance(it, Var) and it.name in sizes}


def facts_at(function: PrimFunc, sizes: Sizes) -> Facts:
    return Facts(ranges={var: Bounds(size, size) for var, size in bound_sizes(function, sizes).items()})


def views_of(stmt: Stmt) -> Iterator[View]:
    """What it accesses, with an element as a box of one."""
    yield from (it for it in vars(stmt).values() if isinstance(it, View))
    for part in (stmt, *subexpressions(stmt)):
        if isinstance(part, Load | Address | Store | Atomic):
            yield View(part.buffer, part.indices, (ONE,) * len(part.indices))


def _plain_axes(function: PrimFunc, facts: Facts) -> Iterator[tuple[Axis, int]]:
    """Those of the tensors that are not reached by way of a view, with their extents."""
    views = (view for it in function.kernels for stmt in statements(it.body) for view in views_of(stmt))
    viewed = {it.buffer.root for it in views if it.buffer.base or isinstance(it, Patches)}
    for tensor in (it for it in function.params if isinstance(it, Buffer) and it not in viewed):
        for number, (least, extent) in enumerate(map(facts.bounds, tensor.shape)):
            if least == extent:
                yield Axis(tensor.name, number), extent


def _may_run(extents: tuple[Expr, ...], facts: Facts) -> bool:
    return all(facts.bounds(it).high > 0 for it in extents)


def _with_facts(block: Block, facts: Facts) -> Iterator[tuple[Stmt, Facts]]:
    for stmt in block:
        yield stmt, facts
        match stmt:
            case Let(var, value):
                facts = facts.binding(var, value)
            case If(condition, then, otherwise):
                yield from _with_facts(then, facts.assuming(condition))
                yield from _with_facts(otherwise, facts.assuming(Unary("not", condition)))
            case For() | Parallel():
                extents, inside = stmt.extents if isinstance(stmt, Parallel) else (stmt.extent,), facts
                for var, extent in zip(bound_by(stmt), extents, strict=True):
                    inside = inside.counting(var, extent)
                yield from _with_facts(stmt.body if _may_run(extents, facts) else (), inside)
            case _:
                for inner in blocks(stmt):
                    yield from _with_facts(inner, facts)


def _reaches(view: View, facts: Facts) -> Iterator[tuple[Axis, Reach]]:
    for number, (size, start, length) in enumerate(zip(view.buffer.shape, view.origin, view.extents, strict=True)):
        least, extent = facts.bounds(size)
        if least == extent:
            end = facts.bounds(start + length).high
            covered = min(end, _count_of_values(start, facts) * facts.bounds(length).high)
            yield Axis(view.buffer.name, number), Reach(extent, end, max(0, int(covered)))


def _count_of_values(index: Expr, facts: Facts) -> float:
    if loads(index):
        return math.inf
    return math.prod(high - low + 1 for low, high in map(facts.bounds, variables(facts.expand(index))))


def _together(reaches: list[Reach]) -> Reach:
    extent, end = reaches[0].extent, max(it.end for it in reaches)
    return Reach(extent, end, min(extent, end, sum(it.covered for it in reaches)))
