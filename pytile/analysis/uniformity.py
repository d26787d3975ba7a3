"""Which values and branches may differ between the threads of a thread group."""

from pytile.ir.effects import read, written
from pytile.ir.expressions import Buffer, Expr, Load, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    Atomic,
    Block,
    Break,
    Continue,
    Fill,
    For,
    If,
    Invoke,
    Let,
    Loop,
    Parallel,
    Stmt,
    Store,
    TileOp,
)
from pytile.ir.walk import blocks, bound_by, statements, subexpressions, variables


def is_scalar(buffer: Buffer) -> bool:
    """A fragment of one element is a variable, with a copy in each thread."""
    return buffer.scope == "fragment" and buffer.bytes == buffer.dtype.bytes


def common_scalars(body: Block) -> set[Buffer]:
    """Those that stand for one value of all the threads, since a tile operation uses them, if only through a name."""
    operations = [it for it in statements(body) if isinstance(it, TileOp)]
    found = written(*(it for it in operations if not isinstance(it, Fill))) | read(*operations)
    names = {var for it in statements(tuple(operations)) for var in variables(it)}
    for let in reversed([it for it in statements(body) if isinstance(it, Let)]):
        if let.var in names:
            names |= variables(let)
            found |= read(let)
    return set(filter(is_scalar, found))


def counters(kernel: Kernel) -> set[Var]:
    """The indices of blocks, threads and loops. They step through a range, where data and sizes may keep one value."""
    loops = (it for it in statements(kernel.body) if blocks(it) or (isinstance(it, Let) and it.below is not None))
    return {kernel.thread, *kernel.blocks, *(var for stmt in loops for var in bound_by(stmt))}


def _is_opaque(call: Invoke) -> bool:
    """Whether equal arguments may have different effects in different threads."""
    return call.imported or (call.result is not None and not call.intrinsic.shuffles)


class Uniformity:
    def __init__(self, kernel: Kernel) -> None:
        self._varying: set[Var | Buffer] = {kernel.thread}
        self.divergent: set[Stmt] = set()  # branches and loops that threads may take differently
        self._partial: set[Stmt] = set()  # statements under those
        found = None
        while found != (found := len(self._varying) + len(self.divergent)):
            self._spread(kernel.body, None, partial=False, shared_out=False)

    def varies(self, node: Expr | Stmt) -> bool:
        return any(
            (expr.buffer.root if isinstance(expr, Load) else expr) in self._varying
            for expr in subexpressions(node)
            if isinstance(expr, Var | Load)
        )

    def is_uniform(self, stmt: Stmt) -> bool:
        """Whether every thread runs it, with the same operands."""
        return stmt not in self._partial and not self.varies(stmt)

    def _spread(self, block: Block, loop: Stmt | None, partial: bool, shared_out: bool) -> None:
        for stmt in block:
            varies = self.varies(stmt) or (isinstance(stmt, Invoke) and _is_opaque(stmt))
            if partial:
                self._partial.add(stmt)
            if varies and isinstance(stmt, If | For):
                self.divergent.add(stmt)
            if partial and loop and isinstance(stmt, Break | Continue):
                self.divergent.add(loop)
            if varies or isinstance(stmt, Atomic | Parallel):
                self._varying.update(bound_by(stmt))
            if varies or partial:
                # Within a parallel loop, even a scalar fragment is one for the whole thread group.
                is_bare = isinstance(stmt, Store) and not shared_out
                changed = (access.buffer for access in stmt.accesses() if access.writes)
                self._varying.update(it for it in changed if it.scope == "local" or (is_bare and is_scalar(it)))
            for inner in blocks(stmt):
                is_parallel = isinstance(stmt, Parallel)
                inner_partial = partial or is_parallel or stmt in self.divergent
                self._spread(
                    inner, stmt if isinstance(stmt, For | Loop) else loop, inner_partial, shared_out or is_parallel
                )
