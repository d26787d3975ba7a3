"""Prefetches into L2 what a thread will load after a barrier, so that its waits for device memory overlap.

The device compiler starts no load before a barrier that precedes it. So a kernel that loads a row, reduces it and then
loads its weights would wait twice, and a loop with a barrier once in every iteration. A prefetch holds no register,
and L2 is coherent, so it changes no result.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pytile.ir.effects import accesses, touched
from pytile.ir.expressions import Address, Binary, Buffer, Call, Const, Expr, Lambda, Load, Var, is_memory, static
from pytile.ir.function import Kernel
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Block, For, If, Invoke, Let, Stmt
from pytile.ir.walk import blocks, bound_by, cloned, map_blocks, operands, statements, subexpressions, variables
from pytile.passes import remarks
from pytile.passes.build import inside, when, without_unused_lets, zero
from pytile.passes.place import Place, Setting

_MOST_HINTS = 32  # by each thread, at one place
_FEW_HINTS = 4  # they cost nothing to speak of, and an iteration with no more is short
_LONG_LOOP = 8


def prefetch_into_cache(kernel: Kernel, setting: Setting) -> Kernel:
    if setting.target.is_amd or not _waits(*kernel.body) or _has_gemms(kernel):
        return kernel
    return replace(kernel, body=_Prefetcher(kernel).block(kernel.body, setting.enter(kernel)))


class _Prefetcher:
    def __init__(self, kernel: Kernel) -> None:
        self._of_block = _dependents(kernel.blocks, kernel.body)
        self._cached: set[Buffer] = set()  # what earlier statements use or prefetch, which L2 is taken to hold

    def block(self, block: Block, place: Place, ahead: Block = ()) -> Block:
        """Hints go before a statement that waits for device memory, and so after the cp.async that it waits for."""
        result: list[Stmt] = []
        for at, stmt in enumerate(block):
            is_nest = bool(blocks(stmt)) and _waits(stmt)
            if is_nest or _stalls(stmt):
                result += (*ahead, *self._after_barrier(block[at:], place)) if not is_nest else ahead
                ahead = ()
            result.append(self._nest(stmt, place) if is_nest else stmt)
            self._cached.update(touched(stmt))
            place = place.after(stmt)
        return tuple(result)

    def _nest(self, stmt: Stmt, place: Place) -> Stmt:
        places = place.inside(stmt)
        ahead = self._in_later_iteration(stmt, places[0]) if isinstance(stmt, For) else ()
        return map_blocks(stmt, lambda inner: self.block(inner, places.pop(0), ahead))

    def _after_barrier(self, rest: Block, place: Place) -> Block:
        if (barrier := next((at for at, it in enumerate(rest) if _waits(it)), None)) is None:
            return ()
        soon = touched(*rest[:barrier])
        return self._hints(rest, place, lambda it: it.buffer not in soon, "what is loaded after a barrier")

    def _in_later_iteration(self, loop: For, place: Place) -> Block:
        moving = _dependents([loop.var], loop.body)
        staged = {it.buffer for it in accesses(loop) if it.deferred} if loop.stages > 1 else set()

        def is_wanted(element: Address) -> bool:
            return element.buffer not in staged and not moving.isdisjoint(variables(element))

        if not (hints := self._hints(loop.body, place, is_wanted, "what a later iteration loads")):
            return ()
        is_long = not isinstance(loop.extent, Const) or loop.extent.value > _LONG_LOOP
        distance = 2 if is_long and _count(hints) <= _FEW_HINTS else 1
        return when(loop.var < loop.extent - distance, *cloned(hints, {loop.var: loop.var + distance}))

    def _hints(self, block: Block, place: Place, is_wanted: Callable[[Address], bool], what: str) -> Block:
        kept: list[Stmt] = []
        for stmt in _Slicer(place, lambda it: it.buffer not in self._cached and is_wanted(it)).block(block):
            # What all blocks load is in L2 for all but the first of them.
            is_own = any(variables(it) & self._of_block for it in _addresses((stmt,)))
            if _count((*kept, stmt)) <= _MOST_HINTS and (is_own or _count((stmt,)) <= _FEW_HINTS):
                kept.append(stmt)
        if not (hints := cloned(without_unused_lets(tuple(kept)), {})):
            return ()
        location = next(it.location for it in statements(hints) if isinstance(it, Invoke))
        if not place.options.cache_hints:
            remarks.declined(Optimization.CACHE_HINTS, location, SWITCHED_OFF)
            return ()
        remarks.applied(Optimization.CACHE_HINTS, location, f"{what} is prefetched into L2")
        self._cached.update(it.buffer for it in _addresses(hints))
        return hints


class _Slicer:
    """Cuts statements down to hints of what they load, as far as the addresses can be computed before them."""

    def __init__(self, place: Place, is_wanted: Callable[[Address], bool]) -> None:
        self._options, self._is_wanted = place.options, is_wanted
        self._unknown: set[Var] = set()

    def block(self, block: Block) -> Iterator[Stmt]:
        for stmt in block:
            for element in dict.fromkeys(_loaded(stmt)):
                if self._is_wanted(element) and self._is_known(element):
                    hint = Invoke("prefetch_l2", (element,), location=stmt.location)
                    yield from when(inside(element.buffer, element.indices, self._options), hint)
            if not isinstance(stmt, Let | If | For) or not all(map(self._is_known, operands(stmt))):
                self._unknown.update(bound_by(stmt))
            elif isinstance(stmt, Let):
                yield replace(stmt, below=None)
            elif isinstance(stmt, For) and (_waits(stmt) or not isinstance(stmt.extent, Const)):
                if first := self._inner((Let(stmt.var, zero(stmt.var.dtype)), *stmt.body)):
                    yield If(stmt.extent > 0, first)
            elif any(blocks(cut := map_blocks(stmt, self._inner))):
                yield replace(cut, unroll=0, stages=0) if isinstance(cut, For) else cut

    def _inner(self, block: Block) -> Block:
        return without_unused_lets(tuple(self.block(block)))

    def _is_known(self, expr: Expr) -> bool:
        """It reads no memory, and cannot fault."""
        for part in subexpressions(expr):
            match part:
                case Load() | Call():
                    return False
                case Var() if part in self._unknown:
                    return False
                case Binary("//" | "%" | "truncdiv" | "truncmod", _, divisor) if not isinstance(divisor, Const):
                    return False
        return True


def _has_gemms(kernel: Kernel) -> bool:
    return any(isinstance(it, Invoke) and "Gemm" in it.name for it in statements(kernel.body))


def _waits(*block: Stmt) -> bool:
    return any(it.ordering().acquires for it in statements(block))


def _stalls(stmt: Stmt) -> bool:
    if isinstance(stmt, Invoke) and stmt.name == "cp_async_wait":
        return True
    return any(it.buffer.scope == "global" and it.mode == "read" and not it.deferred for it in accesses(stmt))


def _dependents(names: Iterable[Var], block: Block) -> set[Var]:
    found = set(names)
    for stmt in statements(block):
        found.update(bound_by(stmt) if variables(stmt) & found else ())
    return found


def _loaded(stmt: Stmt) -> list[Address]:
    """The elements of tensors that the statement itself loads."""
    parts = subexpressions(stmt)
    if any(isinstance(it, Lambda) for it in parts):
        return []
    found = [Address(it.buffer, it.indices) for it in parts if isinstance(it, Load)]
    if isinstance(stmt, Invoke) and stmt.name in ("copy", "copy_or_zero", "cp_async"):
        found += (it for it in stmt.args[1:2] if isinstance(it, Address))
    return [it for it in found if it.buffer.scope == "global" and not is_memory(it.buffer)]


def _addresses(hints: Block) -> list[Address]:
    return [it for stmt in statements(hints) for it in operands(stmt) if isinstance(it, Address)]


def _count(hints: Block) -> int:
    """How many a thread runs at most."""
    total = 0
    for stmt in hints:
        once = max(map(_count, blocks(stmt)), default=int(isinstance(stmt, Invoke)))
        total += once * static(stmt.extent) if isinstance(stmt, For) else once
    return total
