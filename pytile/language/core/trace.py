"""The function being built: its open blocks, and the checks that every statement passes on its way in."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field, replace
from typing import Any, Literal, NamedTuple, Protocol

from pytile.analysis.thread_sets import admitted
from pytile.errors import CompileError, Location
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import DType
from pytile.ir.effects import own_accesses, touched
from pytile.ir.expressions import TRUE, Address, Buffer, Const, Expr, Lambda, Load, Shaped, Var, all_of, is_memory
from pytile.ir.function import Kernel, LaunchCheck, Rasterization
from pytile.ir.records import record
from pytile.ir.statements import (
    Assume,
    Atomic,
    Block,
    Fill,
    Gemm,
    If,
    Invoke,
    Let,
    Parallel,
    Stmt,
    Store,
    Sync,
    TileOp,
    TmemCopy,
)
from pytile.ir.walk import loads, operands, statements, subexpressions, variables
from pytile.language.core.history import History
from pytile.language.core.indexing import check_indices
from pytile.language.core.limits import Budget, check_depth
from pytile.language.core.promotion import negation
from pytile.layout import Layout, Swizzle

ScopeKind = Literal["function", "host branch", "host loop", "kernel", "branch", "loop", "grid", "parallel"]
LOOPS = ("loop", "grid", "parallel")
_ON_HOST = ("host branch", "host loop")


class LoopLayout(Protocol):
    def as_digits(self, extents: tuple[Expr, ...], threads: int) -> Layout | None:
        """Which thread has which element or iteration. None if digits cannot say it."""


@record(frozen=False, eq=False)
class Scope:
    """A device block."""

    kind: ScopeKind
    parent: Scope | None = None
    facts: Facts = field(default_factory=Facts)
    body: list[Stmt] = field(default_factory=list)
    variables: set[Var] = field(default_factory=set)
    counters: dict[Var, Expr] = field(default_factory=dict)  # those that run from 0, with their extents
    condition: Expr | None = None  # of a `with T.If`, for the arms inside it
    guard: Expr = TRUE  # of a branch
    threads: int = 0  # a bit for each thread of the block that may get here
    is_by_thread: bool = False  # whether it is a branch that the thread's number alone decides
    is_operand: bool = False  # whether it is a part of an expression that may be skipped, and no block of statements
    is_open: bool = True
    is_certain: bool = True  # whether it runs whenever its parent does, and to its end
    is_dead: bool = False  # whether it provably never runs
    jumps: set[str] = field(default_factory=set)  # the `break` and `continue` statements that belong to this loop
    inserted: dict[int, list[Let]] = field(default_factory=dict)  # afterwards, each before this position of `body`
    spare_loads: set[Expr] = field(default_factory=set)  # names of elements whose location may be all that is used
    watches: dict[object, Any] = field(default_factory=dict)  # the older Python objects that it reads, and their state
    at_end: list[Callable[[], None]] = field(default_factory=list)

    @property
    def block(self) -> Block:
        block = list(self.body)
        for position in sorted(self.inserted, reverse=True):
            block[position:position] = self.inserted[position]
        if self.spare_loads:
            unused = self.spare_loads - {var for stmt in statements(tuple(block)) for var in variables(stmt)}
            block = [stmt for stmt in block if not (isinstance(stmt, Let) and stmt.var in unused)]
        return tuple(block)

    @property
    def is_loop(self) -> bool:
        return self.kind in (*LOOPS, "host loop")

    @property
    def is_control_flow(self) -> bool:
        return self.kind not in ("function", "kernel")

    def outwards(self) -> list[Scope]:
        return [self, *self.parent.outwards()] if self.parent else [self]

    def since(self, other: Scope) -> list[Scope]:
        """The blocks that hold this one, but not `other`."""
        shared = other.outwards()
        return [scope for scope in self.outwards() if scope not in shared]


class Assignment(NamedTuple):
    """A loop that was written as an assignment to a tile."""

    threads: int  # those that may reach it
    is_update: bool  # whether it reads the shared or global memory that it writes
    is_parallel: bool = True
    shortcut: Stmt | None = None  # a copy or a fill that does the same


@record(frozen=False, eq=False)
class KernelDraft:
    grid: tuple[Expr, Expr, Expr]
    blocks: tuple[Var, Var, Var]
    thread: Var
    thread_extents: tuple[int, ...]
    cluster: tuple[int, int, int] = (1, 1, 1)
    grid_axes: int = 3  # how many extents the author gave
    thread_indices: list[Expr] = field(default_factory=list)
    prologue: list[Stmt] = field(default_factory=list)
    buffers: set[Buffer] = field(default_factory=set)
    rasterization: Rasterization | None = None
    layouts: dict[Buffer, tuple[LoopLayout, Location | None]] = field(default_factory=dict)  # the author's
    irregular_layouts: list[Location | None] = field(default_factory=list)  # of loops, which were left out
    groups: dict[Buffer, set[int]] = field(default_factory=lambda: defaultdict(set))  # whose tile operations use each
    safe_values: dict[Shaped, Expr] = field(default_factory=dict)  # what a load outside each gives, if not 0
    late_safe_values: set[Shaped] = field(default_factory=set)  # the tensors that were used before they had theirs
    needs_early_safe_value: set[Shaped] = field(default_factory=set)  # those whose loads so far could not be given one
    assignments: dict[Var, Assignment] = field(default_factory=dict)  # by the first counter of each
    single_thread_stores: set[Stmt] = field(default_factory=set)
    returns: int = 0  # how many T.thread_return have been traced
    swizzles: dict[Buffer, Swizzle] = field(default_factory=dict)
    used: set[Buffer] = field(default_factory=set)
    exposed: set[Shaped] = field(default_factory=set)  # the shared buffers that a raw pointer points into
    on_exposure: dict[Shaped, Callable[[], None]] = field(default_factory=dict)  # fixes the layout asked for each

    @property
    def threads(self) -> int:
        return math.prod(self.thread_extents)


@record(frozen=False, eq=False)
class EagerDraft:
    constants: dict[str, Any]
    is_survey: bool = False  # a first run, with symbols for the constants, to see which arguments give them
    outputs: list[Buffer] = field(default_factory=list)


class Trace:
    """What the T functions add to. Each Python thread has its own."""

    def __init__(self, eager: EagerDraft | None = None) -> None:
        self.eager = eager
        self.budget = Budget()
        self.history = History()
        self.location: Location | None = None
        self.root = self.scope = Scope("function")
        self.draft: KernelDraft | None = None
        self.kernels: list[Kernel] = []
        self.tensors: list[Buffer] = []
        self.size_parameters: set[Var] = set()  # the T.dynamic sizes that are passed as arguments
        self.workspaces: list[Buffer] = []
        self.checks: list[LaunchCheck] = []
        self.assumptions: list[Assume] = []  # checked at launch, so they hold in every kernel
        self.preludes: list[str] = []
        self.may_overlap: set[Buffer] = set()
        self.imported_callees: dict[str, str] = {}  # by the name of the adapter that calls each
        self.reducers: dict[Shaped, Any] = {}  # each takes the stores to its buffer, by whatever alias
        self.pass_configs: dict[Any, Any] = {}
        self.ignored_layouts: list[Location | None] = []  # irregular ones, which are safe to drop only with barriers
        self.compile_flags: list[str | Sequence[str]] = []
        self.matched: dict[Expr, Buffer] = {}  # the pointer parameters that T.match_buffer has made tensors
        self.unnamed: set[Var | Shaped] = set()
        self.declarations: set[Shaped] = set()  # the T.alloc_var calls of the statement being traced
        self.effect_results: set[Var] = set()  # of atomics, and of other calls that must run only where written
        self.named_values: dict[Var, Expr] = {}  # as they were written, so with loads that may be stale
        self.changed_objects: dict[object, Any] = {}  # the Python objects that a device block has changed
        self.fills: dict[tuple[int, object], Any] = {}  # the items of lists and dicts that have been assigned
        self.abandoned_blocks = 0  # how many an exception has ended
        self.spellings = 0  # how often a device value has been turned into text

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    @property
    def facts(self) -> Facts:
        return self.scope.facts

    def require_kernel(self) -> KernelDraft:
        if self.draft is None:
            raise CompileError(
                "this runs on the device, but is outside any kernel", "move it into `with T.Kernel(...):`"
            )
        return self.draft

    def _nesting(self) -> int:
        """How deep a statement here may end up. Each return puts what follows it under a branch."""
        blocks = sum(scope.is_control_flow and scope.condition is None for scope in self.scope.outwards())
        return blocks + self.require_kernel().returns

    def require_outside_parallel(self) -> None:
        if self.within("parallel"):
            raise CompileError(
                "an operation that all threads do together cannot be inside T.Parallel",
                "move it out of the loop, or make the loop T.serial",
            )

    @property
    def is_conditional(self) -> bool:
        """Whether this place is in a device branch or loop."""
        return any(scope.is_control_flow and scope.kind not in _ON_HOST for scope in self.scope.outwards())

    def within(self, kind: ScopeKind) -> bool:
        return any(scope.kind == kind for scope in self.scope.outwards())

    @contextmanager
    def block(self, kind: ScopeKind) -> Iterator[Scope]:
        if kind not in _ON_HOST:
            check_depth(self._nesting())
        outer, location = self.scope, self.location
        self.scope = scope = Scope(kind, outer, outer.facts, threads=outer.threads, is_dead=outer.is_dead)
        try:
            yield scope
            for check in scope.at_end:
                check()
        except Exception:
            self.abandoned_blocks += 1
            raise
        finally:
            scope.is_open = False
            self.scope, self.location = outer, location

    @contextmanager
    def branch(self, condition: Expr) -> Iterator[Scope]:
        with self.block("branch") as scope:
            draft = self.require_kernel()
            threads, scope.is_by_thread = admitted(scope.facts.expand(condition), draft.thread, draft.threads)
            scope.guard, scope.threads, scope.is_certain = condition, scope.threads & threads, False
            scope.is_dead |= scope.facts.proves(negation(condition))
            scope.facts = scope.facts.assuming(condition)
            yield scope

    def variable(self, default_name: str, dtype: DType) -> Var:
        """A variable that will take the first name that the program gives it."""
        var = Var(default_name, dtype)
        self.unnamed.add(var)
        return var

    def name(self, node: Expr | Shaped, name: str) -> None:
        if isinstance(node, Var | Shaped) and node in self.unnamed and name != "_":
            self.unnamed.remove(node)
            object.__setattr__(node, "name", name)  # safe, as these nodes compare by identity

    def count(self, var: Var, extent: Expr) -> Var:
        """Brings a variable that runs from 0 up to `extent` into the open block."""
        scope, extent_bounds = self.scope, self.facts.bounds(extent)
        scope.variables.add(var)
        scope.counters[var] = extent
        scope.is_certain &= extent_bounds.low > 0
        scope.is_dead |= extent_bounds.high <= 0
        scope.facts = scope.facts.counting(var, extent)
        return var

    def let(self, value: Expr, default_name: str = "value") -> Expr:
        """The expression's value as of now."""
        if isinstance(value, Const | Var) or (self.draft is None and not loads(value)):
            return value
        var = self.variable(default_name, value.dtype)
        self.emit(Let(var, value))
        self.named_values[var] = value
        return var

    def pin(self, value: Expr, default_name: str) -> Expr:
        """An equal expression that reads no memory."""
        return self.let(value, default_name) if loads(value) else value

    def emit(self, stmt: Stmt) -> None:
        kernel, scopes = self.require_kernel(), self.scope.outwards()
        self.budget.admit(stmt, self.facts, self._nesting())
        splits_loop = isinstance(stmt, Sync) and not any(scope.kind == "parallel" for scope in scopes[1:])
        if isinstance(stmt, TileOp) and not isinstance(stmt, Parallel) and not splits_loop:
            self.require_outside_parallel()
        parameters = {var for it in operands(stmt) if isinstance(it, Lambda) for var in it.params}
        self.check_variables(variables(stmt) - parameters, self.scope)
        self._check_buffers(stmt, kernel)
        if not self.scope.is_dead:
            is_certain = all(scope.is_certain for scope in scopes)
            exhaustive = {var for s in scopes for var, n in s.counters.items() if is_certain and isinstance(n, Const)}
            parallel = {var for scope in scopes if scope.kind == "parallel" for var in scope.counters}
            self._lengthen_fragment(stmt, kernel, exhaustive & parallel)
            if (fits := self._fits_in_fragment(stmt)) != TRUE:
                with self.branch(fits) as scope:
                    self.emit(stmt)
                return self.emit(If(fits, scope.block))
            check_indices(stmt, self.facts, exhaustive, parallel)
        kernel.used.update(access.buffer for access in own_accesses(stmt))
        fills_whole = isinstance(stmt, Fill) and stmt.dst.is_whole  # which any thread group can do
        if isinstance(stmt, TileOp) and not fills_whole:
            for buffer in touched(stmt):
                kernel.groups[buffer].add(self.scope.threads)
        self.scope.body.append(replace(stmt, location=self.location))
        self.history.record(stmt)
        if isinstance(stmt, Store) and self.scope.threads.bit_count() == 1:
            kernel.single_thread_stores.add(self.scope.body[-1])
        if isinstance(stmt, Let):
            self.scope.variables.add(stmt.var)
            self.scope.facts = self.facts.binding(stmt.var, stmt.value)
        elif isinstance(stmt, Assume):
            self.scope.facts = self.facts.assuming(stmt.condition)
        elif isinstance(stmt, Atomic | Invoke) and stmt.result is not None:
            self.scope.variables.add(stmt.result)
            self.effect_results.add(stmt.result)

    def insert(self, stmt: Let, scope: Scope, position: int) -> None:
        """Binds a value at an earlier place, in a block that is still open."""
        kernel = self.require_kernel()
        self.budget.admit(stmt, scope.facts, self._nesting())
        self.check_variables(variables(stmt), scope)
        self._check_buffers(stmt, kernel)
        kernel.used.update(access.buffer for access in own_accesses(stmt))
        scope.inserted.setdefault(position, []).append(stmt)
        scope.variables.add(stmt.var)

    def _lengthen_fragment(self, stmt: Stmt, kernel: KernelDraft, parallel: set[Var]) -> None:
        """TileLang gives a vector the length of the loop that first fills it, and programs rely on that."""
        match stmt:
            case Store(Buffer(shape=(Const(declared),), scope="fragment") as buffer, (Var() as var,)):
                is_new = buffer in kernel.buffers and buffer not in kernel.used and buffer not in kernel.layouts
                if is_new and var in parallel and (needed := self.facts.bounds(var).high + 1) > declared:
                    object.__setattr__(buffer, "shape", (Const(needed),))
                    warn(f"`{buffer.name}` is allocated with {declared} elements, but is given {needed}", self.location)

    def _fits_in_fragment(self, stmt: Stmt) -> Expr:
        """In TileLang a parallel loop takes its iterations from the fragment that it writes, whatever its extents."""
        # Under a branch, the author's own condition may keep the store inside.
        if not (isinstance(stmt, Store) and stmt.buffer.scope == "fragment" and self.scope.kind == "parallel"):
            return TRUE
        loops = (scope for scope in self.scope.outwards() if scope.kind == "parallel")
        counters = {var for scope in loops for var, extent in scope.counters.items() if isinstance(extent, Const)}
        tests = (at < side for at, side in zip(stmt.indices, stmt.buffer.shape, strict=True) if at in counters)
        if (fits := self.facts.simplify(all_of(*tests))) != TRUE:
            cause = f"this loop is longer than `{stmt.buffer.name}`, so the stores past its end are skipped"
            warn(cause, self.location)
        return fits

    def check_variables(self, used: set[Var], place: Scope) -> None:
        scopes = place.outwards()
        for var in used:
            if not any(var in scope.variables for scope in scopes):
                raise CompileError(
                    f"`{var.name}` has no value here",
                    "a value ends with its device block, so carry it out in a T.alloc_var; "
                    "a T.dynamic size must appear in a parameter's shape or strides",
                )

    def _check_buffers(self, stmt: Stmt, kernel: KernelDraft) -> None:
        takes_tmem = isinstance(stmt, Gemm | TmemCopy) or (isinstance(stmt, Invoke) and stmt.by_leader)
        for buffer in (access.buffer for access in own_accesses(stmt)):
            if not (buffer in kernel.buffers or buffer in (*self.tensors, *self.workspaces) or is_memory(buffer)):
                raise CompileError(
                    f"`{buffer.name}` belongs to another kernel",
                    "kernels share only global memory: pass the data through T.alloc_global",
                )
            if buffer.scope == "tmem" and not takes_tmem:
                raise CompileError(
                    f"`{buffer.name}` is in tensor memory, whose elements cannot be used one by one",
                    "T.copy it to or from a fragment",
                )

    def is_known_at_launch(self, value: Expr) -> bool:
        # An eager function may use a T.dynamic size above the annotation that gives it, so that waits for the end.
        is_early = self.eager is not None and self.draft is None and not self.kernels
        on_device = any(isinstance(part, Load | Address) for part in subexpressions(value))
        return not on_device and (is_early or variables(value) <= self.root.variables)

    def at_launch(self, value: Expr, role: str) -> Expr:
        value = self.facts.expand(value)
        if not self.is_known_at_launch(value):
            raise CompileError(
                f"{role} must be known at launch",
                "compute it from Python numbers, scalar parameters and the T.dynamic sizes of the parameters",
            )
        return value


_CURRENT: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    if (trace := _CURRENT.get(None)) is None:
        raise CompileError("this works only while a kernel is being traced", "call it from a @T.prim_func function")
    return trace


def warn(message: str, location: Location | None) -> None:
    warnings.warn_explicit(message, UserWarning, *((location.file, location.line) if location else ("<kernel>", 0)))


def is_tracing() -> bool:
    return _CURRENT.get(None) is not None
