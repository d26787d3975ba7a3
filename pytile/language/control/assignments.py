"""Decides who runs each assignment to a tile: the threads share it if they agree on it, and else each does it all.

That is known only when the kernel is complete, since a later statement of a loop may set the threads apart.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pytile.analysis.uniformity import Uniformity, common_scalars, is_scalar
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
    shared = _shared_assignments(without_returns(_without_broadcasts(body, draft)), draft)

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


def _without_broadcasts(body: Block, draft: KernelDraft) -> Block:
    """Less the stores that `share_single_thread_stores` sends to every thread, which so set none apart."""
    values = common_scalars(_replaced(body, draft, lambda loop: draft.assignments[loop.vars[0]].shortcut or loop))

    def kept(block: Block) -> Block:
        return tuple(
            stmt if isinstance(stmt, Parallel) else map_blocks(stmt, kept)
            for stmt in block
            if not (stmt in draft.single_thread_stores and written(stmt) <= values)
        )

    return kept(body)


def _serial(loop: Parallel) -> Stmt:
    body = loop.body
    for var, extent in zip(reversed(loop.vars), reversed(loop.extents), strict=True):
        body = (For(var, extent, body, unrolling(loop.extents), by_author=True, location=loop.location),)
    return body[0]


def _shared_assignments(body: Block, draft: KernelDraft) -> set[Var]:
    """Their first counters. Each that is not shared may make fragments private, and those set others apart."""
    serial = _replaced(body, draft, _serial)
    operations = (it for it in statements(serial) if isinstance(it, TileOp) and not isinstance(it, Fill))
    fragments = {it for it in touched(*serial) if it.scope == "fragment"}
    free = fragments - touched(*operations).keys() - draft.layouts.keys()  # only these can be each thread's own
    loops = {it.vars[0]: it for it in statements(body) if isinstance(it, Parallel) and it.vars[0] in draft.assignments}
    groups = {it.threads for it in draft.assignments.values()}
    users = Counter(
        buffer
        for threads in groups
        for buffer in touched(*(loop for at, loop in loops.items() if draft.assignments[at].threads == threads))
    )
    used_elsewhere = touched(*_replaced(body, draft, lambda loop: replace(loop, body=())))
    private = {it for it in free if is_scalar(it) or it in used_elsewhere or users[it] > 1}
    while True:
        arrays = {it: (replace(it, scope="local"), ()) for it in private if not is_scalar(it)}
        alone = tuple(redirect(stmt, arrays) for stmt in serial)
        shared = {counter for threads in groups for counter in _agreed(alone, draft, threads)}
        needy = (
            loop for counter, loop in loops.items() if counter not in shared or private.intersection(written(loop))
        )
        if (needed := free & touched(*needy).keys()) <= private:
            return shared
        private |= needed


def _agreed(body: Block, draft: KernelDraft, threads: int) -> Iterator[Var]:
    """The first counters of the assignments that these threads run, and agree on."""
    members = np.array([number for number in range(draft.threads) if threads >> number & 1])
    theirs = {counter: it for counter, it in draft.assignments.items() if it.threads == threads}
    can_share = _can_share(members, draft)
    if not can_share and not (len(members) > 1 and any(it.is_update for it in theirs.values())):
        return

    def among_them(expr: Expr) -> Expr:
        if isinstance(expr, Binary) and not expr.dtype.is_float and variables(expr) == {draft.thread}:
            with suppress(LookupError):  # it reads data
                if len(values := np.unique(evaluate(expr, {draft.thread: members}))) == 1:
                    return Const(values[0].item(), expr.dtype)
        return expr

    body = tuple(transform(stmt, among_them) for stmt in body)
    uniformity = Uniformity(Kernel(draft.grid, draft.blocks, draft.threads, draft.thread, body))

    def has_one_place(stmt: Stmt) -> bool:
        if isinstance(stmt, Store):
            return not uniformity.varies(Load(stmt.buffer, stmt.indices))
        return uniformity.is_uniform(stmt)

    for loop in statements(body):
        if not (isinstance(loop, For) and loop.var in theirs and all(map(has_one_place, statements((loop,))))):
            continue
        stores = [it for it in statements((loop,)) if isinstance(it, Store)]
        # A scalar need not be proved uniform: threads that stored different ones in one place would race.
        reads_own_data = any(uniformity.varies(read) for it in stores for read in loads(it))
        if can_share and theirs[loop.var].is_parallel and not reads_own_data:
            yield loop.var
        elif theirs[loop.var].is_update and len(members) > 1 and any(map(uniformity.varies, stores)):
            raise CompileError(
                "every thread would do all of this update, at the same place and with values of its own, so they race",
                "to add up the threads' values, use T.atomic_add on each element. If the values are equal, keep them "
                "in a fragment that is used only whole, or let one thread do the update",
                loop.location,
            )


def _can_share(members: Table, draft: KernelDraft) -> bool:
    """Whether these threads are the block, or a range of whole warps."""
    is_range = len(members) > 0 and members[-1] - members[0] == len(members) - 1
    return len(members) == draft.threads or (is_range and not (members[0] | len(members)) % NARROWEST_WARP)
