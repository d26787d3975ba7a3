"""Declares each local buffer just before its first use, in the innermost block that holds all its uses.

A declaration sets the buffer anew. So it enters a loop only if every iteration overwrites the buffer before reading it.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import field, replace
from typing import Any

import numpy as np

from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.effects import read
from pytile.ir.expressions import Address, Buffer, Const, Load, Var
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.statements import Atomic, Block, Declare, For, Invoke, Loop, Stmt, Store
from pytile.ir.walk import blocks, jumps, map_blocks, statements, subexpressions
from pytile.passes.place import Setting


@record()
class _Step:
    """A statement on the way to a use. It is known by its position, since one statement may stand in two places."""

    block: tuple[int, ...]  # the index of each enclosing statement, and of the block within that
    index: int
    stmt: Stmt


@record(frozen=False)
class _Uses:
    first: tuple[_Step, ...]  # cut short at the innermost block that holds them all
    views: dict[Buffer, None] = field(default_factory=dict)  # the buffer, and its aliases of other shapes or dtypes
    is_async: bool = False  # an operation on it may still be running when an iteration ends

    def include(self, path: tuple[_Step, ...]) -> None:
        self.first = tuple(ours for ours, other in zip(self.first, path, strict=False) if ours.block == other.block)


def declare_locals(kernel: Kernel, setting: Setting) -> Kernel:
    declared = {stmt.buffer for stmt in statements(kernel.body) if isinstance(stmt, Declare)}
    declarations: dict[tuple[int, ...], list[Stmt]] = defaultdict(list)
    found = _find_uses(kernel.body)
    for buffer, uses in found.items():
        if buffer not in declared:
            step = _place_for(buffer, uses)
            declarations[*step.block, step.index] += (Declare(it, location=step.stmt.location) for it in uses.views)

    def inserted(block: Block, position: tuple[int, ...]) -> Iterator[Stmt]:
        for index, stmt in enumerate(block):
            yield from declarations.get((*position, index), ())
            arms = iter([tuple(inserted(arm, (*position, index, n))) for n, arm in enumerate(blocks(stmt))])
            yield map_blocks(stmt, lambda _, arms=arms: next(arms))  # type: ignore[misc]
            if isinstance(stmt, Declare) and stmt.buffer in found:
                yield from (replace(stmt, buffer=it) for it in found[stmt.buffer].views if it not in declared)

    return replace(kernel, body=tuple(inserted(kernel.body, ())))


def _paths(block: Block, position: tuple[int, ...] = (), above: tuple[_Step, ...] = ()) -> Iterator[tuple[_Step, ...]]:
    for index, stmt in enumerate(block):
        yield (path := (*above, _Step(position, index, stmt)))
        for number, inner in enumerate(blocks(stmt)):
            yield from _paths(inner, (*position, index, number), path)


def _find_uses(body: Block) -> dict[Buffer, _Uses]:
    found: dict[Buffer, _Uses] = {}
    for path in _paths(body):
        stmt = path[-1].stmt
        for part in (*subexpressions(stmt), stmt):
            if isinstance(part, Load | Address | Store | Atomic) and part.buffer.scope == "local":
                uses = found.setdefault(part.buffer.root, _Uses(path, {part.buffer.root: None}))
                # Only the tl:: functions are known to keep no pointer for later.
                escapes = isinstance(part, Address) and (not isinstance(stmt, Invoke) or stmt.imported)
                uses.include(path[:1] if escapes else path)
                uses.views[part.buffer] = None
                uses.is_async |= isinstance(part, Address) and isinstance(stmt, Invoke) and stmt.intrinsic.deferred
    return found


def _place_for(buffer: Buffer, uses: _Uses) -> _Step:
    *above, innermost = uses.first
    loop = next((step for step in above if isinstance(step.stmt, For | Loop)), None)
    return innermost if not loop or (not uses.is_async and _overwrites(innermost.stmt, buffer)) else loop


def _overwrites(stmt: Stmt, buffer: Buffer) -> bool:
    """Whether it stores every element, and reads none."""
    if buffer in read(stmt):
        return False
    if isinstance(stmt, Invoke):
        return not stmt.imported and any(it.buffer is buffer and it.whole for it in stmt.accesses())
    return set(_stored_elements(stmt, buffer, {})).issuperset(range(buffer.bytes // buffer.dtype.bytes))


def _stored_elements(stmt: Stmt, buffer: Buffer, counters: dict[Var, Any]) -> Iterator[int]:
    """Those that it is sure to store. Only under unrolled loops will the device compiler see that too."""
    match stmt:
        case Store(target, ()) if target is buffer:
            yield 0
        case Store(target, (index,)) if target is buffer:
            with suppress(LookupError):
                yield from np.ravel(evaluate(index, counters)).tolist()
        case For(var, Const(int(extent)), body, unroll=0) if extent > 0 and not jumps(*body):
            values = np.arange(extent).reshape(extent, *[1] * len(counters))  # along an axis of its own
            for inner in body:
                yield from _stored_elements(inner, buffer, {**counters, var: values})
