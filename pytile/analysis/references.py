"""The accesses of a loop's body, with their indices as arithmetic of its counters and of unknown values."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pytile.analysis.uniformity import Uniformity
from pytile.ir.arithmetic.facts import LARGEST_DEFINITION, Facts
from pytile.ir.dtypes import BOOL, EXACT, INT64
from pytile.ir.effects import written
from pytile.ir.expressions import Binary, Buffer, Cast, Const, Expr, Load, Select, Unary, Var, cast
from pytile.ir.records import record
from pytile.ir.statements import (
    Assume,
    Atomic,
    Block,
    Break,
    Continue,
    For,
    If,
    Let,
    Loop,
    Split,
    Stmt,
    Store,
    TileOp,
)
from pytile.ir.walk import blocks, bound_by, map_operands, operands, statements, subexpressions, variables


@record(eq=False)
class Reference:
    """One statement's way to an element."""

    stmt: Stmt
    buffer: Buffer
    indices: tuple[Expr, ...] | None  # None for a pointer, which may reach any element
    writes: bool
    guards: tuple[Expr, ...]
    facts: Facts
    value: Expr | None = None  # that a Store stores


@record()
class Unknown:
    """A value that index arithmetic cannot give. It is the same wherever its causes are."""

    causes: tuple[Expr, ...]
    is_data: bool  # else it is arithmetic of another kind, such as a count of bits


class References:
    """Those to some buffers, in a body that runs once for each value of `axes`. Tile operations are left out.

    If the instances run `in_step`, as a block's threads do, a load that is uniform gives them all one value.
    """

    def __init__(
        self,
        body: Block,
        axes: Sequence[Var],
        facts: Facts,
        uniformity: Uniformity | None,
        buffers: Collection[Buffer],
        in_step: bool = False,
    ) -> None:
        self.axes, self.facts = tuple(axes), facts
        self.by_buffer: dict[Buffer, list[Reference]] = {buffer: [] for buffer in buffers}
        self.counters: list[Var] = []  # of the loops inside
        self.unknowns: dict[Var, Unknown] = {}
        self._uniformity, self._in_step, self._changed = uniformity, in_step, written(*body)
        self._moving = set(axes)  # variables that differ between instances, or within one
        self._around: tuple[Var, ...] = ()  # the counters of the open loops
        self._names: dict[Var, Expr] = {axis: axis for axis in axes}
        self._held: dict[Load, Expr] = {}  # by the thread's variables
        self._loaded: dict[Load, Expr] = {}  # by the current statement, from memory that changes
        self._pure: dict[Expr, Var] = {}
        self._walk(body, facts, ())

    def varies(self, expr: Expr) -> bool:
        return not self._moving.isdisjoint(variables(expr))

    def _walk(self, block: Block, facts: Facts, guards: tuple[Expr, ...]) -> None:
        for stmt in block:
            if isinstance(stmt, TileOp) and not isinstance(stmt, Split):
                self._forget(stmt)
                continue
            self._loaded = {}
            self._record(stmt, facts, guards)
            match stmt:
                case Let(var, value):
                    self._names[var] = self._bounded(self._value(value, var), var)
                    facts = facts.binding(var, value) if stmt.below is None else facts.counting(var, stmt.below)
                case Assume(condition):
                    facts = facts.assuming(condition)
                case Store(buffer, at, value) if buffer.scope == "local":
                    element, stored = Load(buffer, tuple(map(self._value, at))), self._value(value)
                    self._forget(stmt)
                    self._held[element] = self._bounded(stored)
                case If(condition):
                    seen, before = self._value(condition), self._held
                    cases = (condition, seen), (Unary("not", condition), Unary("not", seen))
                    for arm, (taken, guard) in zip(blocks(stmt), cases, strict=True):
                        self._held = dict(before)
                        self._walk(arm, facts.assuming(taken), (*guards, guard))
                    for arm, (skipped, guard) in zip(blocks(stmt), cases[::-1], strict=True):
                        if arm and isinstance(arm[-1], Break | Continue):
                            facts, guards = facts.assuming(skipped), (*guards, guard)
                    self._held = before
                    self._forget(stmt)
                case For() | Loop():
                    self._walk_loop(stmt, facts, guards)
                case Split(boundary):
                    is_lower = self.axes[0] < boundary
                    for arm, taken in zip(blocks(stmt), (Unary("not", is_lower), is_lower), strict=True):
                        self._forget(stmt)
                        self._walk(arm, facts.assuming(taken), guards)
                    self._forget(stmt)
                case _:
                    self._names.update({var: self._fresh(var, var) for var in bound_by(stmt)})
                    self._forget(stmt)

    def _walk_loop(self, loop: For | Loop, facts: Facts, guards: tuple[Expr, ...]) -> None:
        counter = loop.var if isinstance(loop, For) else Var("iteration")
        if isinstance(loop, For):
            facts, guards = facts.counting(counter, loop.extent), (*guards, counter < self._value(loop.extent))
        else:
            is_once = isinstance(loop.body[-1], Break) and not any(
                isinstance(it, Continue) for it in statements(loop.body)
            )
            facts = facts.ranging(counter, 0, 0 if is_once else int(counter.dtype.largest))
        self._names[counter] = counter
        self._moving.add(counter)
        self.counters.append(counter)
        self._forget(loop)
        self._around += (counter,)
        self._walk(loop.body, facts, guards)
        self._around = self._around[:-1]
        self._forget(loop)

    def _record(self, stmt: Stmt, facts: Facts, guards: tuple[Expr, ...]) -> None:
        def add(buffer: Buffer, at: tuple[Expr, ...] | None, writes: bool, given: tuple[Expr, ...]) -> None:
            if buffer.root in self.by_buffer:
                value = self._value(stmt.value) if writes and isinstance(stmt, Store) else None
                indices = None if at is None else tuple(map(self._value, at))
                conditions = (*guards, *map(self._value, given))
                self.by_buffer[buffer.root].append(Reference(stmt, buffer, indices, writes, conditions, facts, value))

        pending: list[tuple[Expr, tuple[Expr, ...]]] = [(operand, ()) for operand in operands(stmt)]
        while pending:
            expr, given = pending.pop()
            if isinstance(expr, Load):
                add(expr.buffer, expr.indices, False, given)
            if isinstance(expr, Select):
                arms = (expr.then, (*given, expr.condition)), (expr.otherwise, (*given, Unary("not", expr.condition)))
                pending += (expr.condition, given), *arms
            else:
                pending += ((operand, given) for operand in operands(expr))
        if isinstance(stmt, Store | Atomic):
            add(stmt.buffer, stmt.indices, isinstance(stmt, Store) or stmt.op != "load", ())
            return
        for access in stmt.accesses():
            add(access.buffer, None, access.writes, ())

    def _forget(self, stmt: Stmt) -> None:
        if self._held:
            changed = written(stmt)
            self._held = {element: value for element, value in self._held.items() if element.buffer.root not in changed}

    def _value(self, expr: Expr, name: Var | None = None) -> Expr:
        """An unknown takes the `name` that it is given, about which the facts may say more."""
        match expr:
            case Const():
                return expr
            case Var() if expr in self._names:
                return self._names[expr]
            case Var() if (known := self.facts.ranges.get(expr)) and known.low == known.high:
                return Const(known.low, expr.dtype)
            case Var() if expr in self.facts.definitions:
                return self._value(self.facts.definitions[expr])
            case Var():
                return self._unknown(expr, self.axes, True, expr) if self._differs_by_thread(expr) else expr
            case Load(buffer, at):
                element = Load(buffer, tuple(map(self._value, at)))
                if buffer.root not in self._changed and not self._differs_by_thread(Load(buffer, ())):
                    return self._unknown(element, element.indices, True, name)
                table = self._held if buffer.scope == "local" else self._loaded
                if element not in table:
                    table[element] = self._fresh(expr, name)
                return table[element]
        plain = self._as_arithmetic(map_operands(expr, self._value))
        return plain if _is_arithmetic(plain) else self._unknown(plain, tuple(operands(plain)), False, name)

    def _differs_by_thread(self, expr: Expr) -> bool:
        return self._uniformity is not None and self._uniformity.varies(expr)

    def _as_arithmetic(self, expr: Expr) -> Expr:
        match expr:
            case Binary("&", left, Const(int(mask))) if expr.dtype in EXACT and mask < 1 << 30 and not mask & mask + 1:
                return left % (mask + 1) if mask >= 0 else left
            case Binary("<<", left, Const(int(bits))) if expr.dtype in EXACT and 0 <= bits < 31:
                if max(map(abs, self.facts.bounds(left))) << bits <= expr.dtype.largest:
                    return left * (1 << bits)
        return expr

    def _bounded(self, value: Expr, name: Var | None = None) -> Expr:
        if len(parts := subexpressions(value)) <= LARGEST_DEFINITION:
            return value
        return self._unknown(value, tuple(dict.fromkeys(it for it in parts if isinstance(it, Var))), False, name)

    def _fresh(self, source: Expr, name: Var | None) -> Var:
        is_shared = self._in_step and not self._differs_by_thread(source)
        var = name if name is not None else Var("unknown", source.dtype)
        return self._unknown(var, self._around if is_shared else (*self.axes, *self._around), True, var)

    def _unknown(self, expr: Expr, causes: tuple[Expr, ...], is_data: bool, name: Var | None) -> Var:
        if expr not in self._pure:
            var = self._pure[expr] = name if name is not None else Var("unknown", expr.dtype)
            inner = (self.unknowns.get(it) for cause in causes for it in variables(cause))
            self.unknowns[var] = Unknown(causes, is_data or any(it and it.is_data for it in inner))
            self._moving.update([var] if any(map(self.varies, causes)) else [])
        return self._pure[expr]

    def in_one_shape(self, found: list[Reference]) -> list[Reference]:
        """Views of one buffer are compared by their bytes."""
        if len({it.buffer for it in found}) == 1:
            return found
        result = []
        for reference in found:
            buffer, byte = reference.buffer, Var("byte", INT64)
            terms = zip(reference.indices or (), buffer.pitches, strict=False)
            offset = sum((cast(index, INT64) * pitch * buffer.dtype.bytes for index, pitch in terms), byte)
            facts = reference.facts.ranging(byte, 0, buffer.dtype.bytes - 1)
            self._moving.add(byte)
            self.counters.append(byte)
            result.append(replace(reference, indices=(offset,), facts=facts))
        return result


def _is_arithmetic(expr: Expr) -> bool:
    """Whether `evaluate` can take this step."""
    match expr:
        case Binary(op, left):
            return left.dtype in EXACT or (left.dtype == BOOL and op in ("and", "or", "==", "!="))
        case Unary(op):
            return expr.dtype in EXACT or op == "not"
        case Cast(value, dtype):
            return dtype in EXACT and value.dtype.kind in ("int", "uint", "bool")
    return isinstance(expr, Select | Var | Const) and expr.dtype in (*EXACT, BOOL)
