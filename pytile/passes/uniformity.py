"""Which values and branches may differ between the threads of a team."""

from pytile.errors import CompileError
from pytile.ir.expressions import Buffer, Expr, Load, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import Atomic, Block, Break, Continue, For, If, Invoke, Loop, Parallel, Stmt, Store, TileOp
from pytile.ir.walk import blocks, bound_by, statements, subexpressions
from pytile.passes.place import Setting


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
            varies = self.varies(stmt) or (isinstance(stmt, Invoke) and (stmt.foreign or stmt.result is not None))
            if partial:
                self._partial.add(stmt)
            if varies and isinstance(stmt, If | For):
                self.divergent.add(stmt)
            if partial and loop and isinstance(stmt, Break | Continue):
                self.divergent.add(loop)
            if varies or isinstance(stmt, Atomic | Parallel):
                self._varying.update(bound_by(stmt))
            if varies or partial:
                # Within a parallel loop, a fragment is one array for the whole team.
                private = ("local", "fragment") if isinstance(stmt, Store) and not shared_out else ("local",)
                self._varying.update(it.buffer for it in stmt.accesses() if it.writes and it.buffer.scope in private)
            for inner in blocks(stmt):
                is_parallel = isinstance(stmt, Parallel)
                inner_partial = partial or is_parallel or stmt in self.divergent
                self._spread(
                    inner, stmt if isinstance(stmt, For | Loop) else loop, inner_partial, shared_out or is_parallel
                )


def check_convergence(kernel: Kernel, setting: Setting) -> Kernel:
    """Refuses a tile operation that only some of its threads would reach, since it would hang or lose elements."""
    divergent = Uniformity(kernel).divergent
    for branch in statements(kernel.body):
        for stmt in statements((branch,)) if branch in divergent else ():
            if isinstance(stmt, TileOp):
                where = f" at line {branch.location.line}" if branch.location else ""
                raise CompileError(
                    f"all threads must reach this operation, but they may part ways{where}",
                    "move it out of that branch or loop, or decide by a value that is the same in every thread",
                    stmt.location,
                )
    return kernel
