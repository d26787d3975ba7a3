"""Loads each element that a loop repeats once, before the loop, and starts loads before a wait for WGMMA.

    for r in unrolled(64): acc[r] += part[r] * S[row + r // 2 % 2 * 8, k]

uses two elements, so it becomes

    for e in unrolled(2): S_held[e] = S[row + e * 8, k]
    for r in unrolled(64): acc[r] += part[r] * S_held[r // 2 % 2]

The device compiler does this only for loads that have no guard. A hoisted load may be one that the loop would have
skipped. That is harmless, as nothing writes its tensor, and it gets a bounds check for its new place.
"""

import math
from dataclasses import field, replace

from pytile.analysis.dependence import Dependences, writes_anywhere
from pytile.ir.arithmetic.facts import LARGEST_DEFINITION, Facts
from pytile.ir.dtypes import EXACT, INT32
from pytile.ir.effects import written
from pytile.ir.expressions import Binary, Buffer, Call, Cast, Const, Expr, Lambda, Load, Var, as_index, cast, static
from pytile.ir.function import Kernel
from pytile.ir.intrinsics import Awaited
from pytile.ir.records import record
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Block, For, Invoke, Let, Loop, Split, Stmt, Store
from pytile.ir.walk import (
    bound_by,
    loads,
    map_blocks,
    map_operands,
    statements,
    subexpressions,
    substitute,
    variables,
)
from pytile.passes import remarks
from pytile.passes.build import temporary
from pytile.passes.place import Place, Setting

MOST_HELD = 16  # elements for one unrolled loop
_MOST_HELD_LONG = 8  # throughout a rolled loop, or a wait


def hoist_loads(kernel: Kernel, setting: Setting) -> Kernel:
    read_only = Dependences(kernel, setting.may_overlap).read_only
    if not setting.options.bounds_checks or not _loads_from(read_only, *kernel.body):
        return kernel
    assert not writes_anywhere(*kernel.body)  # so a variable changes only where a statement says so
    return replace(kernel, body=_hoisted(kernel.body, setting.enter(kernel), read_only))


def _loads_from(tensors: frozenset[Buffer], *block: Stmt) -> bool:
    return any(load.buffer.root in tensors for stmt in statements(block) for load in loads(stmt))


def _hoisted(block: Block, place: Place, read_only: frozenset[Buffer]) -> Block:
    """Outer loops come first, so that a load leaves all the loops that it can."""
    result: list[Stmt] = []
    early, room = 0, 0  # the position before the last wait, and how many more elements may be loaded there
    for stmt in block:
        if _loads_from(read_only, stmt):
            if room:
                host = _Host(place, read_only, result[early:], stmt, room)
                stmt, result[early:early] = host.result, host.loads
                early, room = early + len(host.loads), room - host.count
            if isinstance(stmt, For | Loop):
                host = _Host(place, read_only, [], stmt, _MOST_HELD_LONG)
                stmt = host.result
                result += host.loads
            places = iter(place.inside(stmt))
            stmt = map_blocks(stmt, lambda inner, places=places: _hoisted(inner, next(places), read_only))  # type: ignore[misc]
        if _awaits_gemms(stmt) and place.options.load_hoisting:
            early, room = _before_calls(result), _MOST_HELD_LONG
        result.append(stmt)
        place = place.after(stmt)
    return tuple(result)


def _awaits_gemms(stmt: Stmt) -> bool:
    return isinstance(stmt, Invoke) and stmt.intrinsic.awaits is Awaited.WGMMA


def _before_calls(block: list[Stmt]) -> int:
    """The position before the calls that lead up to a wait, such as the gemm's own start."""
    position = len(block)
    while position and isinstance(block[position - 1], Invoke) and not _awaits_gemms(block[position - 1]):
        position -= 1
    return position


@record()
class _Path:
    """The loops between a load and the place that it may move to."""

    counters: dict[Var, int] = field(default_factory=dict)  # of the unrolled ones, with their extents
    is_rolled: bool = False  # whether there are others


class _Host:
    """One statement, whose loads move up before it and before those that it has `passed`.

    There is `room` for so many elements that stay in registers throughout a rolled loop, or a wait.
    """

    def __init__(self, place: Place, read_only: frozenset[Buffer], passed: list[Stmt], stmt: Stmt, room: int) -> None:
        self._place, self._read_only, self._is_early, self._room = place, read_only, bool(passed), room
        self._changed = written(*passed, stmt)
        self._inner = {var for it in (*passed, *statements((stmt,))) for var in bound_by(it)}
        self._names: dict[Var, Expr] = {}
        for earlier in passed:
            self._define(earlier)
        self._element = Var("e")
        self._held: dict[tuple[Expr, int], Var | Buffer] = {}  # by what is loaded, and for how many `_element`s
        self.loads: list[Stmt] = []
        self.result = self._statement(stmt, place, _Path())

    @property
    def count(self) -> int:
        return sum(count for _, count in self._held)

    def _define(self, stmt: Stmt) -> None:
        if isinstance(stmt, Let) and stmt.below is None:
            value = substitute(stmt.value, self._names)
            if len(subexpressions(value)) <= LARGEST_DEFINITION:
                self._names[stmt.var] = value

    def _statement(self, stmt: Stmt, place: Place, path: _Path) -> Stmt:
        def expression(expr: Expr) -> Expr:
            expr = expr if isinstance(expr, Lambda) else map_operands(expr, expression)
            is_candidate = isinstance(expr, Load) and expr.buffer.root in self._read_only
            return self._load(expr, stmt, place, path) if is_candidate else expr

        if isinstance(stmt, Split):  # each thread group has its own share of the registers
            return stmt
        result = map_operands(stmt, expression)
        self._define(result)
        if isinstance(stmt, For) and isinstance(stmt.extent, Const) and (stmt.unroll == 0 or stmt.extent.value <= 1):
            inner = replace(path, counters={**path.counters, stmt.var: static(stmt.extent)})
        else:
            inner = replace(path, is_rolled=True) if isinstance(stmt, For | Loop) else path
        places = iter(place.inside(stmt))
        return map_blocks(result, lambda block: self._block(block, next(places), inner))

    def _block(self, block: Block, place: Place, path: _Path) -> Block:
        result = []
        for stmt in block:
            result.append(self._statement(stmt, place, path))
            place = place.after(stmt)
        return tuple(result)

    def _load(self, load: Expr, user: Stmt, place: Place, path: _Path) -> Expr:
        whole = place.facts.simplify(substitute(load, self._names))
        if not all(self._may_run_before(part, path) for part in subexpressions(whole)):
            return load
        pattern, slot, count = _by_element(whole, path.counters, self._element, place.facts)
        if (pattern, count) not in self._held:
            is_long = self._is_early or path.is_rolled
            room = (self._room if is_long else MOST_HELD) - self.count
            if count > room or not (is_long or count < math.prod(path.counters.values())):
                return load
            if is_long and not self._may_hold_long(user):
                return load
            self._hold(pattern, count, user)
        holder = self._held[pattern, count]
        return holder if isinstance(holder, Var) else Load(holder, (slot,))

    def _may_hold_long(self, user: Stmt) -> bool:
        if not self._place.options.load_hoisting:
            remarks.declined(Optimization.LOAD_HOISTING, user.location, SWITCHED_OFF)
            return False
        where = "the wait for WGMMA" if self._is_early else "the loop that would repeat it"
        remarks.applied(Optimization.LOAD_HOISTING, user.location, f"a load starts before {where}")
        return True

    def _may_run_before(self, part: Expr, path: _Path) -> bool:
        """Whether it has the same value there, and cannot fault outside the branches that it was in."""
        match part:
            case Var():
                return part not in self._inner or part in path.counters
            case Load(buffer, at) if buffer.scope == "local":
                is_variable = buffer.root not in self._changed and all(isinstance(index, Const) for index in at)
                return is_variable or buffer in self._held.values()
            case Load(buffer):
                return buffer.root in self._read_only
            case Binary("//" | "%" | "truncdiv" | "truncmod", _, divisor):
                return divisor.dtype.is_integer and self._place.facts.bounds(divisor).low > 0
        return not isinstance(part, Call)

    def _hold(self, load: Expr, count: int, user: Stmt) -> None:
        assert isinstance(load, Load)
        holder: Var | Buffer
        if count == 1:
            holder = Var(f"{load.buffer.name}_held", load.dtype)
            self.loads.append(Let(holder, load, location=user.location))
        else:
            holder, element = temporary(load.buffer, "local", [count]), replace(self._element)
            store = Store(holder, (element,), substitute(load, {self._element: element}), location=user.location)
            self.loads.append(For(element, as_index(count), (store,), unroll=0, location=user.location))
        self._held[load, count] = holder


def _by_element(load: Expr, counters: dict[Var, int], element: Var, facts: Facts) -> tuple[Expr, Expr, int]:
    """Numbers the elements that a load reaches as the counters run.

    Gives the load in terms of that number, the number in terms of the counters, and how many there are.
    """
    digits: dict[Expr, Expr] = {}  # the parts that depend on the counters alone, such as `r // 2 % 2`
    number, count = as_index(0), 1

    def numbered(expr: Expr) -> Expr:
        nonlocal number, count
        is_linear = isinstance(expr, Cast) or (isinstance(expr, Binary) and expr.op in ("+", "-", "*"))
        used = variables(expr)
        if is_linear or expr.dtype not in EXACT or not used or not used <= counters.keys() or loads(expr):
            return map_operands(expr, numbered)
        if expr not in digits:
            low, high = facts.bounds(expr)
            digits[expr] = cast(element // count % (high - low + 1) + low if high > low else as_index(low), expr.dtype)
            number, count = number + cast(expr - low, INT32) * count, count * (high - low + 1)
        return digits[expr]

    return numbered(load), number, count
