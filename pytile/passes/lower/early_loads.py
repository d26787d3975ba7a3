"""Starts loads from read-only tensors before the barriers and waits that precede them, which ptxas does not do.

The values wait in a fragment. A load that the loop would have skipped is harmless, as it gets a bounds check.
"""

from dataclasses import replace

from pytile.analysis.dependence import Dependences, only_computes
from pytile.ir.expressions import Binary, Buffer, Call, Const, Expr, Load, Var, static
from pytile.ir.function import Kernel
from pytile.ir.remarks import Optimization
from pytile.ir.statements import (
    Assume,
    AwaitPhase,
    Block,
    For,
    Let,
    Loop,
    MoveRegisters,
    Parallel,
    Split,
    Stmt,
    Store,
    Sync,
    Wait,
)
from pytile.ir.walk import (
    bound_by,
    cloned,
    jumps,
    loads,
    map_blocks,
    statements,
    subexpressions,
    substitute,
    transform,
    variables,
)
from pytile.passes import remarks
from pytile.passes.build import temporary
from pytile.passes.place import Setting

_MOST_BYTES = 80  # that a thread holds for one block of statements
_Waiting = Sync | Wait | AwaitPhase


def load_early(kernel: Kernel, setting: Setting) -> Kernel:
    if not (setting.options.load_hoisting and setting.options.bounds_checks):
        return kernel
    mover = _Mover(kernel, Dependences(kernel, setting.may_overlap).read_only)
    return replace(kernel, body=mover.block(kernel.body), layouts=mover.layouts)


class _Mover:
    def __init__(self, kernel: Kernel, read_only: frozenset[Buffer]) -> None:
        self.layouts, self._read_only = dict(kernel.layouts), read_only

    def block(self, block: Block) -> Block:
        result: list[Stmt] = []
        room, has_waited = _MOST_BYTES, False
        for stmt in block:
            count = stmt.layout.register_count if isinstance(stmt, Parallel) and stmt.layout else 1
            for load, whole in self._candidates(stmt) if has_waited else ():
                size = count * load.dtype.bytes
                if size <= room and (found := _earliest(result, whole)):
                    start, held = self._started(stmt, found[1])
                    result.insert(found[0], start)
                    stmt, room = _reading(stmt, load, held), room - size
                    remarks.applied(Optimization.LOAD_HOISTING, stmt.location, "a load starts before a barrier")
            result.append(stmt if isinstance(stmt, Parallel) else map_blocks(stmt, self.block))
            has_waited |= isinstance(stmt, _Waiting)
        return tuple(result)

    def _candidates(self, stmt: Stmt) -> list[tuple[Load, Expr]]:
        """The loads under no branch that differ in every iteration, each also without the loop's own names."""
        if isinstance(stmt, Let) and stmt.below is None:
            body, moving = tuple[Stmt, ...]([stmt]), set[Var]()
        elif isinstance(stmt, Parallel) and not stmt.deferred and only_computes(*stmt.body):
            body, moving = stmt.body, {var for var, n in zip(stmt.vars, stmt.extents, strict=True) if static(n) > 1}
        else:
            return []
        names: dict[Var, Expr] = {}
        found: dict[Load, Expr] = {}
        for inner in (it for it in body if isinstance(it, Let | Store)):
            found |= {it: substitute(it, names) for it in loads(inner) if it.buffer.root in self._read_only}
            if isinstance(inner, Let):
                names[inner.var] = substitute(inner.value, names)
        return [(load, whole) for load, whole in found.items() if moving <= variables(whole) and _is_movable(whole)]

    def _started(self, user: Stmt, load: Expr) -> tuple[Stmt, Expr]:
        """The statement that makes the load, and what its user reads instead."""
        assert isinstance(load, Load)
        if not isinstance(user, Parallel):
            name = Var(f"{load.buffer.name}_early", load.dtype)
            return Let(name, load, location=user.location), name
        assert user.layout
        held = temporary(load.buffer, "fragment", user.extents, role="early")
        self.layouts[held] = user.layout
        store = Store(held, user.vars, load, location=user.location)
        loop = Parallel(user.vars, user.extents, (store,), user.layout, overwrites=held, location=user.location)
        return cloned((loop,), {})[0], Load(held, user.vars)


def _reading(stmt: Stmt, load: Load, held: Expr) -> Stmt:
    return transform(stmt, lambda it: held if it == load else it)


def _is_movable(load: Expr) -> bool:
    """Whether its indices read no memory and cannot fault."""
    parts = subexpressions(load)
    divisors = (it.right for it in parts if isinstance(it, Binary) and it.op in ("//", "%", "truncdiv", "truncmod"))
    is_pure = loads(load) == [load] and not any(isinstance(it, Call) for it in parts)
    return is_pure and all(isinstance(it, Const) for it in divisors)


def _earliest(before: list[Stmt], load: Expr) -> tuple[int, Expr] | None:
    """The position before the first barrier or wait that the load can pass, and the load as it is spelled there."""
    found = None
    for position, stmt in reversed(list(enumerate(before))):
        if isinstance(stmt, Let) and stmt.below is None:
            load = substitute(load, {stmt.var: stmt.value})
        elif variables(load) & set(bound_by(stmt)) or jumps(stmt) or _is_long(stmt):
            break
        if not _is_movable(load):
            break
        if found or isinstance(stmt, _Waiting):
            found = position, load
    return found


def _is_long(stmt: Stmt) -> bool:
    if isinstance(stmt, Parallel):
        return False
    return any(isinstance(it, For | Loop | Split | MoveRegisters | Assume) for it in statements((stmt,)))
