"""Gives each load the value that it had where it was written.

An expression stays whole until a statement uses it. If by then something may have changed what it reads, it is bound
to a name back where it was written, and the statement uses that name.
"""

from __future__ import annotations

from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir import statements as ir
from pytile.ir.expressions import Cast, Const, Expr, Var
from pytile.ir.walk import loads
from pytile.language.core.trace import Trace


class Moment:
    """A position among the statements being traced, at which a load can still be bound to a name."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._scope, self._location = trace, trace.scope, trace.location
        self._position, self._time = len(trace.scope.body), trace.history.clock
        self.names: dict[Expr, Var] = {}  # of what has been bound here

    def value_of(self, expr: Expr) -> Expr:
        """What gives, at the present place, the value that `expr` had at this one."""
        if isinstance(expr, Const | Var) or not self.may_have_changed(expr):
            return expr
        if isinstance(expr, Cast):  # small integers are wider under it, until they are named
            return replace(expr, value=self.value_of(expr.value))
        if not self._scope.is_open or self._scope is self._trace.root:
            raise CompileError(
                f"this uses a load that was written outside this device block, at {self._location}, "
                "and memory may have changed since",
                "load it inside the block, or carry its value out in a T.alloc_var",
            )
        if expr not in self.names:
            self.names[expr] = var = self._trace.variable("before", expr.dtype)
            self._trace.insert(ir.Let(var, expr, location=self._location), self._scope, self._position)
        return self.names[expr]

    @property
    def is_before_open_loop(self) -> bool:
        """Whether a loop has begun since. The rest of its body, still untraced, then runs before a later use."""
        return any(scope.is_loop for scope in self._trace.scope.since(self._scope))

    def may_have_changed(self, expr: Expr) -> bool:
        trace = self._trace
        if trace.scope is self._scope and trace.history.clock == self._time:
            return False
        read = {load.buffer for load in loads(expr)}
        if read and self.is_before_open_loop:
            return True
        return any(trace.history.has_changed(buffer, self._time, trace.may_overlap) for buffer in read)
