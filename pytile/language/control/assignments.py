"""Decides who runs each assignment to a tile: the threads share it if they agree on it, and else each does it all.

That is known only when the kernel is complete, since a later statement of a loop may set the threads apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pytile.analysis.uniformity import Uniformity, is_scalar
from pytile.errors import CompileError
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.effects import touched, written
from pytile.ir.expressions import Binary, Const, Expr, Load, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Fill, For, Parallel, Stmt, Store, TileOp, unrolling
from pytile.ir.walk import loads, map_blocks, redirect, statements, transform, variables
from pytile.ir.warps import NARROWEST_WARP
from pytile.language.control.exits import without_returns
from pytile.language.core.trace import KernelDraft, current
from pytile.layout.fragment import Table


def with_assignments_settled(body: Block, draft: KernelDraft) -> Block:
    if not draft.assignments:
        return body
    alone = _with_private_fragments(without_returns(_replaced(body, draft, _serial)), draft)
    groups = {it.threads for it in draft.assignments.values()}
    shared = {counter for threads in groups for counter in _agreed(alone, draft, threads)}

    def settled(loop: Parallel) -> Stmt:
        if loop.vars[0] in shared:
            return replace(draft.assignments[loop.vars[0]].shortcut or loop, location=loop.location)
        if reducer := next((it for it in written(loop) if it in current().reducers), None):
            cause = f"the threads may disagree on this assignment to the reducer `{reducer.name}`"
            raise CompileError(cause, "update its elements one by one", loop.location)
        return _serial(loop)

    return _replaced(body, draft, settled)


def _replaced(block: Block, draft: KernelDraft, change: Callable[[Parallel], Stmt]) -> Block:
    return tuple(
        change(stmt)
        if isinstance(stmt, Parallel) and stmt.vars[0] in draft.assignments
        else map_blocks(stmt, lambda inner: _replaced(inner, draft, change))
        for stmt in block
    )


def _serial(loop: Parallel) -> Stmt:
    body = loop.body
    for var, extent in zip(reversed(loop.vars), reversed(loop.extents), strict=True):
        body = (For(var, extent, body, unrolling(loop.extents), by_author=True, location=loop.location),)
    return body[0]


def _with_private_fragments(body: Block, draft: KernelDraft) -> Block:
    """Those that no tile operation but a fill uses are each thread's own."""
    operations = (it for it in statements(body) if isinstance(it, TileOp) and not isinstance(it, Fill))
    private = touched(*body).keys() - touched(*operations).keys() - draft.layouts.keys()
    arrays = {it: (replace(it, scope="local"), ()) for it in private if it.scope == "fragment" and not is_scalar(it)}
    return tuple(redirect(stmt, arrays) for stmt in body)


def _agreed(body: Block, draft: KernelDraft, threads: int) -> Iterator[Var]:
    """The first counters of the assignments that these threads run, and agree on."""
    members = np.array([number for number in range(draft.threads) if threads >> number & 1])
    if not _can_share(members, draft):
        return

    def among_them(expr: Expr) -> Expr:
        if isinstance(expr, Binary) and not expr.dtype.is_float and variables(expr) == {draft.thread}:
            with suppress(LookupError):  # it reads data
                if len(values := np.unique(evaluate(expr, {draft.thread: members}))) == 1:
                    return Const(values[0].item(), expr.dtype)
        return expr

    body = tuple(transform(stmt, among_them) for stmt in body)
    uniformity = Uniformity(Kernel(draft.grid, draft.blocks, draft.threads, draft.thread, body))

    def agrees(stmt: Stmt) -> bool:
        if isinstance(stmt, Store):
            # A scalar need not be proved uniform: threads that stored different ones in one place would race.
            return not any(map(uniformity.varies, (Load(stmt.buffer, stmt.indices), *loads(stmt))))
        return uniformity.is_uniform(stmt)

    theirs = {counter for counter, it in draft.assignments.items() if it.threads == threads}
    for loop in statements(body):
        if isinstance(loop, For) and loop.var in theirs and all(map(agrees, statements((loop,)))):
            yield loop.var


def _can_share(members: Table, draft: KernelDraft) -> bool:
    """Whether these threads are the block, or a range of whole warps."""
    is_range = len(members) > 0 and members[-1] - members[0] == len(members) - 1
    return len(members) == draft.threads or (is_range and not (members[0] | len(members)) % NARROWEST_WARP)
