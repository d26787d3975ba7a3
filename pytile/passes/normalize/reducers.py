"""Expands reducers: updates gather in partial results, which finalising folds into the reducer's fragment.

Outside parallel loops, each thread updates a local array of its own. Inside them, updates are atomics on a shared one.
"""

from dataclasses import replace
from itertools import takewhile
from typing import Literal

from pytile.analysis.thread_sets import described
from pytile.errors import CompileError
from pytile.ir.expressions import Buffer, Const, Load, Scope, Var, View, indices
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    Assume,
    Atomic,
    Block,
    FinalizeReducer,
    Parallel,
    Reducer,
    ReducerUpdate,
    Stmt,
    Store,
    unrolling,
)
from pytile.ir.walk import statements
from pytile.layout import Digit, Layout
from pytile.passes.build import Position, applied, at_location, loop_nest, parallel
from pytile.passes.normalize.operands import filling
from pytile.passes.normalize.partial_results import refuse_early_reads, with_restarts
from pytile.passes.normalize.reach import reaching_threads
from pytile.passes.place import Place, Setting, contains, rewrite_kernel

_ATOMICS: dict[str, Literal["add", "max", "min"]] = {"sum": "add", "max": "max", "min": "min"}
_BIT_OPERATORS = {"bitand": "&", "bitor": "|", "bitxor": "^"}


def expand_reducers(kernel: Kernel, setting: Setting) -> Kernel:
    if not contains(ReducerUpdate, kernel):
        return kernel
    reached = reaching_threads(kernel, setting)
    in_parallel = set(statements(tuple(it for it in statements(kernel.body) if isinstance(it, Parallel))))
    partials: dict[Reducer, _Partials] = {}

    def change(stmt: Stmt, place: Place) -> Block | None:
        if not isinstance(stmt, ReducerUpdate | FinalizeReducer):
            return None
        own = partials.setdefault(stmt.reducer, _Partials(stmt.reducer))
        if isinstance(stmt, ReducerUpdate):
            return (own.update(stmt, "shared" if stmt in in_parallel else "local", reached[stmt]),)
        return at_location(own.finalise(reached[stmt]), stmt.location)

    body = rewrite_kernel(kernel, setting, change).body
    for own in partials.values():
        body = own.hidden(body)
    start = len(list(takewhile(lambda stmt: isinstance(stmt, Assume), body)))
    initial = (stmt for own in partials.values() for stmt in own.initial_values())
    return replace(kernel, body=(*body[:start], *initial, *body[start:]))


class _Partials:
    """The partial results of one reducer. Each holds the identity when the kernel starts, and after each finalising."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self._buffers: dict[Scope, Buffer] = {}
        self._updaters, self._finalisers = 0, -1  # the threads that make any update, and those in every finalising

    def update(self, stmt: ReducerUpdate, scope: Scope, threads: int) -> Stmt:
        self._updaters |= threads
        self._check_threads()
        fragment = self._reducer.buffer
        if scope not in self._buffers:
            name = f"{fragment.name}_partial"
            self._buffers[scope] = replace(fragment, name=name, scope=scope, location=stmt.location, internal=True)
        partial, at = self._buffers[scope], stmt.indices
        if scope == "shared":
            return Atomic(_ATOMICS[self._reducer.op], partial, at, stmt.value)
        return Store(partial, at, applied(self._reducer.combine, Load(partial, at), stmt.value))

    def finalise(self, threads: int) -> Block:
        if threads:  # a finalising that no thread reaches misses no update
            self._finalisers &= threads
        self._check_threads()
        result: list[Stmt] = []
        for partial in self._buffers.values():
            parts = partial
            if partial.scope == "local":
                parts, gather = _as_rows(partial, max(1, threads.bit_count()))
                result.append(gather)
            result += (
                self._fold(parts),
                *filling(View.whole(partial), self._reducer.identity, unrolling(partial.shape)),
            )
        return tuple(result)

    def hidden(self, body: Block) -> Block:
        """The kernel's body, in which nothing can tell that updates wait in a partial result."""
        fragment, op, identity = self._reducer.buffer, self._reducer.op, self._reducer.identity
        for partial in reversed(self._buffers.values()):
            body = with_restarts(body, fragment, partial, identity)
            refuse_early_reads(body, fragment, _BIT_OPERATORS.get(op, op), partial, identity)
        return body

    def initial_values(self) -> Block:
        fills = (
            at_location(filling(View.whole(it), self._reducer.identity), it.location) for it in self._buffers.values()
        )
        return sum(fills, ())

    def _fold(self, parts: Buffer) -> Parallel:
        """Its iterations conflict along a leading axis of threads, so a later pass makes it a reduction."""
        fragment = self._reducer.buffer

        def fold(position: Position) -> Block:
            at = position[len(position) - len(fragment.shape) :]
            return (Store(fragment, at, applied(self._reducer.combine, Load(fragment, at), Load(parts, position))),)

        return parallel(parts.shape, fold)

    def _check_threads(self) -> None:
        if missed := self._updaters & ~self._finalisers:
            name = self._reducer.buffer.name
            raise CompileError(
                f"the reducer `{name}` is updated by {described(missed)}, but is finalised without them",
                "update and finalise it in one range of threads, and give another range a reducer of its own",
            )


def _as_rows(partial: Buffer, threads: int) -> tuple[Buffer, Parallel]:
    """A fragment with a row for each thread's local array, and the loop that fills it."""
    rows = replace(partial, name=f"{partial.name}s", shape=(Const(threads), *partial.shape), scope="fragment")
    row, at = Var("row"), tuple(Var("i") for _ in partial.shape)
    body = loop_nest(at, partial.shape, (Store(rows, (row, *at), Load(partial, at)),), unrolling(partial.shape))
    return rows, Parallel((row,), indices(threads), body, Layout((threads,), (Digit(threads, 0, 1),), ()))
