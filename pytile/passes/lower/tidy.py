"""Drops what nothing uses, and unrolls the short loops whose variable picks a register."""

from dataclasses import replace
from functools import partial

from pytile.ir.expressions import Const, Load, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, For, If, Let, Stmt, Store
from pytile.ir.walk import blocks, loads, map_blocks, variables
from pytile.passes.place import Setting

_LONGEST_UNROLLED = 128


def tidy(kernel: Kernel, setting: Setting) -> Kernel:
    return replace(kernel, body=_tidy(kernel.body, set(), set()))


def _tidy(block: Block, used: set[Var], selectors: set[Var]) -> Block:
    """Works backwards, gathering the variables that are used, and those in an index of a local array."""
    result: list[Stmt] = []
    for stmt in reversed(block):
        if isinstance(stmt, Let) and stmt.var not in used:
            continue
        inner: set[Var] = set()
        stmt = map_blocks(stmt, partial(_tidy, used=inner, selectors=selectors))
        if isinstance(stmt, If | For) and not any(blocks(stmt)):
            continue
        if isinstance(stmt, For) and stmt.unroll is None and stmt.var in selectors:
            short = isinstance(stmt.extent, Const) and stmt.extent.value <= _LONGEST_UNROLLED
            stmt = replace(stmt, unroll=0 if short else None)
        if isinstance(stmt, Let):
            used.remove(stmt.var)
            selectors |= variables(stmt) if stmt.var in selectors else set()
        elements: list[Load | Store] = [*loads(stmt), *([stmt] if isinstance(stmt, Store) else [])]
        selectors.update(*(variables(index) for it in elements if it.buffer.scope == "local" for index in it.indices))
        used |= inner | variables(stmt)
        result.append(stmt)
    return tuple(reversed(result))
