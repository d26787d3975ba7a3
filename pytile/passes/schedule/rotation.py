"""Writes out a modulo schedule as a prologue, a steady-state loop and an epilogue."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from pytile.ir.expressions import ZERO, Buffer, Load, Var, cast
from pytile.ir.statements import Arrive, Block, For, If, Let, Parallel, Stmt, Store
from pytile.ir.walk import bound_by, loads, statements, variables
from pytile.passes.build import in_iteration


def lost_binding(loop: For, delayed: Collection[Stmt]) -> Stmt | None:
    """One whose name the delayed statements take from their iteration, but can neither compute again nor carry."""
    bindings = _bindings(loop, delayed)
    return next((it for it in bindings if not isinstance(it, Let) or (loads(it) and not _is_carried(it))), None)


def rotated(loop: For, order: Block, delayed: Collection[Stmt]) -> Block:
    """Both ends are peeled, since ptxas would serialize a gemm that is in flight across a branch."""
    carry, own = _Carry(loop, delayed), set(loop.body)
    early = (*(it for it in order if it in own and it not in delayed), *carry.saves)
    late = (*carry.restores, *(it for it in order if it in delayed))
    ahead = iter(in_iteration(loop, loop.var + 1, (*(it for it in order if it not in delayed), *carry.saves)))
    behind = iter(in_iteration(loop, loop.var, late))
    step = [next(behind) for _ in carry.restores]
    step += (next(behind if it in delayed else ahead) for it in order)
    steady = replace(loop, extent=loop.extent - 1, body=(*step, *ahead))
    prologue, epilogue = (
        in_iteration(loop, cast(ZERO, loop.var.dtype), early),
        in_iteration(loop, loop.extent - 1, late),
    )
    return (If(loop.extent > 0, (*prologue, steady, *epilogue)),)


def with_late_releases(loop: For, order: Block, releases: Collection[Stmt]) -> Block:
    """A release starts no gemm, so a branch can skip it in the first iteration."""
    carry = _Carry(loop, releases)
    last = (*carry.restores, *(it for it in order if it in releases))
    previous = tuple(replace(it, is_late=True) if isinstance(it, Arrive) else it for it in last)
    body = (
        *(it for it in order if it not in releases),
        If(loop.var > 0, in_iteration(loop, loop.var - 1, previous), location=last[-1].location),
        *carry.saves,
    )
    return replace(loop, body=body), If(loop.extent > 0, in_iteration(loop, loop.extent - 1, last))


class _Carry:
    """Gives the delayed statements the names of their iteration."""

    def __init__(self, loop: For, delayed: Collection[Stmt]) -> None:
        self.saves: list[Stmt] = []  # at the end of a step
        self.restores: list[Stmt] = []
        for let in _bindings(loop, delayed):
            assert isinstance(let, Let)
            if _is_carried(let):
                held = Buffer(f"last_{let.var.name}", (), let.var.dtype, "local")
                self.saves.append(Store(held, (), let.var))
                let = replace(let, value=Load(held, ()))
            self.restores.append(let)


def _is_carried(let: Let) -> bool:
    """Nothing is known of a bare load's value, so no fact is lost by holding it in a variable."""
    return isinstance(let.value, Load)


def _bindings(loop: For, delayed: Collection[Stmt]) -> list[Stmt]:
    """The statements that are not delayed, and bind what the delayed ones use."""
    used, found = _used(delayed), []
    for stmt in reversed(loop.body):
        if stmt not in delayed and used.intersection(bound_by(stmt)) and not isinstance(stmt, For | Parallel):
            found.append(stmt)
            used |= set() if isinstance(stmt, Let) and _is_carried(stmt) else variables(stmt)
    return found[::-1]


def _used(block: Iterable[Stmt]) -> set[Var]:
    return {var for stmt in statements(tuple(block)) for var in variables(stmt)}
