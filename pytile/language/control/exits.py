"""T.thread_return. The IR has no such jump, so what follows it is moved under a branch."""

from __future__ import annotations

from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir.dtypes import BOOL
from pytile.ir.expressions import FALSE, TRUE, Buffer, Load, Unary
from pytile.ir.records import record
from pytile.ir.statements import Block, Break, If, Stmt, Store
from pytile.ir.walk import map_blocks, statements
from pytile.language.core.promotion import negation
from pytile.language.core.trace import current


@record(eq=False)
class _Return(Stmt):
    """Stands in a kernel until its body is complete."""


def thread_return() -> None:
    """Ends the kernel for each thread that reaches it."""
    trace = current()
    if trace.within("parallel"):
        raise CompileError(
            "a thread cannot return from T.Parallel, where it would drop whichever iterations it has left",
            "use `continue` to skip this iteration",
        )
    trace.emit(_Return())
    for scope in trace.scope.since(trace.root):
        scope.is_certain = False
    trace.require_kernel().returns += 1
    leaving = trace.scope.threads
    for scope in trace.scope.outwards():
        scope.threads &= ~leaving
        if not scope.is_by_thread:
            break


def without_returns(body: Block) -> Block:
    flag = Buffer("returned", (), BOOL, "local")
    result = _moved(body, flag, is_last=True)
    is_flagged = any(isinstance(stmt, Store) and stmt.buffer is flag for stmt in statements(result))
    return (Store(flag, (), FALSE), *result) if is_flagged else result


def _moved(block: Block, flag: Buffer, is_last: bool) -> Block:
    """For statements outside any loop. `is_last` says that nothing follows them, so a return need leave no mark."""
    place = next((place for place, stmt in enumerate(block) if _may_return(stmt)), None)
    if place is None:
        return block
    before, stmt, rest = block[:place], block[place], block[place + 1 :]
    match stmt:
        case _Return():
            return before if is_last else (*before, Store(flag, (), TRUE, location=stmt.location))
        case If(_, then, otherwise) if _must_return(then) or _must_return(otherwise) or not rest:
            then, otherwise = (_moved(arm + rest, flag, is_last) for arm in (then, otherwise))
            return (*before, _branch(stmt, then, otherwise))
        case If():
            stmt = map_blocks(stmt, lambda arm: _moved(arm, flag, is_last=False))
        case _:
            stmt = map_blocks(stmt, lambda body: _in_loop(body, flag))
    remaining = If(Unary("not", Load(flag, ())), _moved(rest, flag, is_last), location=stmt.location)
    return (*before, stmt, remaining) if rest else (*before, stmt)


def _in_loop(block: Block, flag: Buffer) -> Block:
    result: list[Stmt] = []
    for stmt in block:
        leave = Break(location=stmt.location)
        if isinstance(stmt, _Return):
            return (*result, Store(flag, (), TRUE, location=stmt.location), leave)
        result.append(map_blocks(stmt, lambda inner: _in_loop(inner, flag)))
        if _may_return(stmt) and not isinstance(stmt, If):
            result.append(If(Load(flag, ()), (leave,), location=stmt.location))
    return tuple(result)


def _branch(original: If, then: Block, otherwise: Block) -> If:
    if then:
        return replace(original, then=then, otherwise=otherwise)
    return If(negation(original.condition), otherwise, location=original.location)


def _may_return(stmt: Stmt) -> bool:
    return any(isinstance(inner, _Return) for inner in statements((stmt,)))


def _must_return(block: Block) -> bool:
    return any(isinstance(stmt, _Return) for stmt in block)
