"""Vectorizes accesses to a tensor that are neighbours only together, as `X[2 * j]` and `X[2 * j + 1]` are.

The lanes use an array of registers in their place, which is loaded before them, or stored after them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import NamedTuple

from pytile.analysis.dependence import is_plain
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import EXACT
from pytile.ir.effects import accesses
from pytile.ir.expressions import (
    ZERO,
    Address,
    Buffer,
    Expr,
    Load,
    Var,
    all_of,
    indices,
    is_memory,
)
from pytile.ir.statements import Block, Declare, For, If, Invoke, Let, Stmt, Store
from pytile.ir.walk import (
    bound_by,
    certain_loads,
    loads,
    map_blocks,
    statements,
    substitute,
    transform,
    variables,
)
from pytile.passes.alignment import WIDEST_ACCESS, alignment
from pytile.passes.build import inside, unrolled
from pytile.passes.lower.runs import Lanes
from pytile.passes.place import Place, rewrite

_STRIDES = (2, 4)


class _Group(NamedTuple):
    """Each lane has `stride` elements in a row, from `start` on. Those may be the whole of a short last axis."""

    buffer: Buffer
    start: tuple[Expr, ...]
    stride: int
    spans_rows: bool

    def at(self, step: Expr) -> tuple[Expr, ...]:
        if self.spans_rows:
            return *self.start[:-2], self.start[-2] + step // self.stride, step % self.stride
        return *self.start[:-1], self.start[-1] + step


_Grouping = Callable[[Load | Store, Facts], tuple[_Group, int] | None]  # gives an access's group, and its part


class _Access(NamedTuple):
    position: int  # of its statement
    node: Load | Store
    group: _Group
    part: int
    place: Place


class _Transfer(NamedTuple):
    array: Buffer
    copies: Block
    is_store: bool
    first: int  # the positions of the statements that use the array
    last: int


def deinterleaved(body: Block, lanes: Lanes, place: Place) -> tuple[Block, Block, Block]:
    """What goes before the lanes, their body, and what goes after them."""
    inner = {var for stmt in statements(body) for var in bound_by(stmt)}

    def group_of(node: Load | Store, facts: Facts) -> tuple[_Group, int] | None:
        return None if any(variables(it) & inner for it in node.indices) else _across_lanes(node, lanes.var, facts)

    body, transfers = _through_arrays(body, lanes.var, lanes.count, group_of, place)
    before = (stmt for it in transfers for stmt in (Declare(it.array), *(() if it.is_store else it.copies)))
    return tuple(before), body, tuple(stmt for it in transfers if it.is_store for stmt in it.copies)


def paired(body: Block, place: Place) -> Block:
    """The same within one iteration."""
    for stride in reversed(_STRIDES):
        body = _paired(body, stride, place)
    return body


def _paired(block: Block, stride: int, place: Place) -> Block:
    def inner(stmt: Stmt, at: Place) -> Block:
        arms = iter(at.inside(stmt))
        return (map_blocks(stmt, lambda arm: _paired(arm, stride, next(arms))) if isinstance(stmt, If) else stmt,)

    body, transfers = _through_arrays(rewrite(block, place, inner), ZERO, 1, partial(_within_lane, stride), place)
    result: list[Stmt] = []
    for position, stmt in enumerate(body):
        for transfer in (it for it in transfers if it.first == position):
            result += Declare(transfer.array), *(() if transfer.is_store else transfer.copies)
        result += stmt, *(copy for it in transfers if it.is_store and it.last == position for copy in it.copies)
    return tuple(result)


def _through_arrays(
    body: Block, lane: Expr, count: int, group_of: _Grouping, place: Place
) -> tuple[Block, list[_Transfer]]:
    groups: dict[tuple[_Group, bool], list[_Access]] = defaultdict(list)
    for access in _accesses(body, group_of, place):
        groups[access.group, isinstance(access.node, Store)].append(access)
    whole = [its for its in groups.values() if len({it.part for it in its}) == its[0].group.stride]
    whole = [its for its in whole if _width(its[0], count) > 1]
    movable, transfers, moved = [it for its in whole for it in its], [], dict[tuple[int, Load | Store], Load]()
    for its in whole:
        buffer, stride = its[0].group.buffer, its[0].group.stride
        if _may_move(buffer.root, movable, body, place):
            array = Buffer(f"{buffer.name}_vector", indices(count * stride), buffer.dtype, "local", internal=True)
            is_store, positions = isinstance(its[0].node, Store), (its[0].position, its[-1].position)
            transfers.append(_Transfer(array, _copies(its[0], array, count), is_store, *positions))
            moved |= {(it.position, it.node): Load(array, (lane * stride + it.part,)) for it in its}

    def changed(position: int, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store) and (register := moved.get((position, stmt))) is not None:
            stmt = replace(stmt, buffer=register.buffer, indices=register.indices)
        return transform(stmt, lambda it: moved.get((position, it), it) if isinstance(it, Load) else it)

    return tuple(starmap(changed, enumerate(body))) if moved else body, transfers


def _accesses(body: Block, group_of: _Grouping, place: Place) -> Iterator[_Access]:
    """Those that every lane makes, of tensors that it uses more than once."""
    counts = Counter(it.buffer for it in accesses(*body) if it.buffer.scope == "global")
    if max(counts.values(), default=0) < 2 or any(map(is_memory, counts)):  # a raw pointer may reach any tensor
        return
    if not all(is_plain(it) or _is_paired(it) for it in statements(body)):
        return
    for position, stmt in enumerate(body):
        if isinstance(stmt, Let | Store):
            nodes: list[Load | Store] = [*certain_loads(stmt.value), *([stmt] if isinstance(stmt, Store) else [])]
            for node in nodes:
                is_candidate = counts[node.buffer.root] > 1 and _is_in_a_known_row(node, place.facts)
                if is_candidate and (found := group_of(node, place.facts)):
                    yield _Access(position, node, *found, place)
        place = place.after(stmt)


def _is_in_a_known_row(node: Load | Store, facts: Facts) -> bool:
    is_known = bool(node.indices) and not any(loads(it) or it.dtype not in EXACT for it in node.indices)
    return is_known and node.buffer.dtype.bits >= 8 and facts.constant(node.buffer.pitches[-1]) == 1


def _is_paired(stmt: Stmt) -> bool:
    """Whether it may be what an earlier stride, or an inner block, has left."""
    return isinstance(stmt, Declare | For) or (isinstance(stmt, Invoke) and stmt.name == "copy" and not stmt.imported)


def _within_lane(stride: int, node: Load | Store, facts: Facts) -> tuple[_Group, int]:
    *outer, last = node.indices
    part = facts.linear(last).constant % stride
    return _Group(node.buffer, tuple(map(facts.simplify, (*outer, last - part))), stride, False), part


def _across_lanes(node: Load | Store, lane: Var, facts: Facts) -> tuple[_Group, int] | None:
    buffer, at = node.buffer, node.indices
    moving = [axis - len(at) for axis, index in enumerate(at) if lane in variables(index)]
    if moving not in ([-1], [-2]):
        return None
    form, spans_rows = facts.linear(at[moving[0]]), moving == [-2]
    if any(term is not lane and lane in variables(term) for term in form.terms):
        return None
    stride, part = form.terms.get(lane), facts.constant(at[-1]) if spans_rows else form.constant
    if spans_rows:
        length, pitch = facts.constant(buffer.shape[-1]), facts.constant(buffer.pitches[-2])
        stride = length if stride == 1 and length == pitch and part in range(length or 0) else None
    if stride not in _STRIDES or part is None:
        return None
    *outer, last = (substitute(it, {lane: ZERO}) for it in at)
    start = tuple(map(facts.simplify, (*outer, last - part % stride)))
    return _Group(buffer, start, stride, spans_rows), part % stride


def _width(first: _Access, count: int) -> int:
    buffer, start, stride, _ = first.group
    aligned = min(alignment(buffer, start, False, first.place), WIDEST_ACCESS)
    return math.gcd(max(aligned // buffer.dtype.bytes, 1), count * stride)


def _may_move(tensor: Buffer, movable: list[_Access], body: Block, place: Place) -> bool:
    """A tensor that the lanes write must have one group of stores, which follow all its loads, and no other access."""
    every = [it for it in accesses(*body) if it.buffer is tensor]
    if tensor in place.may_overlap or not any(it.writes for it in every):
        return tensor not in place.may_overlap
    own = [it for it in movable if it.group.buffer.root is tensor]
    stores = [it for it in own if isinstance(it.node, Store)]
    if len(own) != len(every) or len({it.group for it in stores}) != 1:
        return False
    return all(it.position <= stores[0].position for it in own if isinstance(it.node, Load))


def _copies(first: _Access, array: Buffer, count: int) -> Block:
    group, place, is_store = first.group, first.place, isinstance(first.node, Store)
    buffer, width = group.buffer, _width(first, count)

    def single(step: Expr) -> Block:
        element, register = Load(buffer, group.at(step)), Load(array, (step,))
        target, value = (element, register) if is_store else (register, element)
        return (Store(target.buffer, target.indices, value),)

    def piece(number: Expr) -> Block:
        step = number * width
        pointers = Address(array, (step,)), Address(buffer, group.at(step))
        copy = Invoke("copy", pointers[::-1] if is_store else pointers, (width,))
        is_inside = all_of(*(inside(buffer, group.at(step + end), place.options) for end in (0, width - 1)))
        return (If(is_inside, (copy,), unrolled("e", width, lambda e: single(step + e))),)

    return unrolled("c", count * group.stride // width, piece)
