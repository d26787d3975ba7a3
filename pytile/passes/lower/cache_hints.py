"""Prefetches into L2 what a later iteration of a long, thin loop will load, such as a scan's next piece of its row.

The device compiler starts no load before a barrier that precedes it, so each iteration would wait for device memory.
A prefetch holds no register, and L2 is coherent, so it changes no result. But it costs as much to issue as a load, and
loses wherever many loads, or many blocks, hide the wait already.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache

from pytile.ir.effects import accesses, touched
from pytile.ir.expressions import Address, Binary, Buffer, Call, Const, Expr, Load, Var, is_memory, static
from pytile.ir.function import Kernel
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Block, For, If, Invoke, Let, Stmt
from pytile.ir.walk import blocks, bound_by, cloned, loads, map_blocks, operands, statements, subexpressions, variables
from pytile.passes import remarks
from pytile.passes.build import inside, when, without_unused_lets
from pytile.passes.lower.addresses import lower_addresses
from pytile.passes.lower.tidy import tidy
from pytile.passes.place import Place, Setting, rewrite_kernel

_MOST_HINTS = 2  # by each thread in an iteration
_SHORTEST_LOOP, _DISTANCE = 16, 2  # iterations


def prefetch_into_cache(kernel: Kernel, setting: Setting) -> Kernel:
    blocks_in_grid = math.prod(setting.facts.bounds(extent).high for extent in kernel.grid)
    if setting.target.is_amd or blocks_in_grid > setting.target.sm_count:
        return kernel
    # A call may pass None for a tensor whose loads are all dead.
    used = cache(lambda: touched(*tidy(lower_addresses(kernel, setting), setting).body))

    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, For) or place.facts.bounds(loop.extent).high < _SHORTEST_LOOP or not _waits(loop):
            return None
        if loop.stages or any(it.by_proxy for it in accesses(loop)):
            return None
        hints = _Slicer(loop, place, used).block(loop.body)
        if not 0 < _count(hints) <= _MOST_HINTS:
            return None
        if not place.options.cache_hints:
            remarks.declined(Optimization.CACHE_HINTS, loop.location, SWITCHED_OFF)
            return None
        remarks.applied(Optimization.CACHE_HINTS, loop.location, "what a later iteration loads is prefetched into L2")
        ahead = when(loop.var < loop.extent - _DISTANCE, *cloned(hints, {loop.var: loop.var + _DISTANCE}))
        return (replace(loop, body=(*ahead, *loop.body)),)

    return rewrite_kernel(kernel, setting, change)


class _Slicer:
    """Cuts a loop's body down to hints of what it loads, as far as the addresses move and can be computed early."""

    def __init__(self, loop: For, place: Place, used: Callable[[], Collection[Buffer]]) -> None:
        self._used = used
        self._options, self._moving, self._unknown = place.options, {loop.var}, set[Var]()

    def block(self, block: Block) -> Block:
        return without_unused_lets(tuple(hint for stmt in block for hint in self._statement(stmt)))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        for element in dict.fromkeys(_loaded(stmt)):
            if variables(element) & self._moving and self._is_known(element) and element.buffer.root in self._used():
                hint = Invoke("prefetch_l2", (element,), location=stmt.location)
                yield from when(inside(element.buffer, element.indices, self._options), hint)
        self._moving.update(bound_by(stmt) if variables(stmt) & self._moving else ())
        is_followed = isinstance(stmt, Let | If) or (isinstance(stmt, For) and isinstance(stmt.extent, Const))
        if not is_followed or not all(map(self._is_known, operands(stmt))):
            self._unknown.update(bound_by(stmt))
        elif isinstance(stmt, Let):
            yield replace(stmt, below=None)
        elif any(blocks(cut := map_blocks(stmt, self.block))):
            yield cut

    def _is_known(self, expr: Expr) -> bool:
        """It reads no memory, and cannot fault."""
        for part in subexpressions(expr):
            match part:
                case Load() | Call():
                    return False
                case Binary("//" | "%" | "truncdiv" | "truncmod", _, divisor) if not isinstance(divisor, Const):
                    return False
        return self._unknown.isdisjoint(variables(expr))


def _waits(loop: For) -> bool:
    return any(it.ordering().acquires for it in statements(loop.body))


def _loaded(stmt: Stmt) -> list[Address]:
    """The elements of tensors that the statement itself loads."""
    if not isinstance(stmt, Invoke):
        found = [Address(it.buffer, it.indices) for it in loads(stmt)]
    else:
        is_copy = stmt.name in ("copy", "copy_or_zero", "cp_async") and not stmt.imported
        found = [it for it in stmt.args[1:2] if is_copy and isinstance(it, Address)]
    return [it for it in found if it.buffer.scope == "global" and not is_memory(it.buffer)]


def _count(hints: Block) -> int:
    """How many a thread runs at most."""
    total = 0
    for stmt in hints:
        once = max(map(_count, blocks(stmt)), default=int(isinstance(stmt, Invoke)))
        total += once * static(stmt.extent) if isinstance(stmt, For) else once
    return total
