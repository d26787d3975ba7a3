"""Tests once that a tile lies inside its tensors, and runs it with no bounds checks if it does.

    for i in Parallel(1024): Y[b * 1024 + i] = f(X[b * 1024 + i])

becomes two copies of the loop:

    if b * 1024 + 1023 < n:  the loop, in which later passes prove every bounds check from this test
    else:                    the loop as it was

A guard costs little by itself, but it puts its access in a branch, so that a thread waits for one load before it starts
the next. The author's own conditions around an access are tested too. A thread's nest of short loops counts as a tile.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from pytile.analysis.uniformity import Uniformity
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import EXACT, INT32
from pytile.ir.effects import touched, written
from pytile.ir.expressions import FALSE, TRUE, Binary, Buffer, Const, Expr, Load, Select, Unary, all_of, indices, static
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Assume, Atomic, Block, For, If, Let, Parallel, Stmt, Store
from pytile.ir.walk import blocks, bound_by, loads, map_operands, operands, statements, subexpressions, variables
from pytile.passes import remarks
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.build import inside, without_unused_lets
from pytile.passes.lower.corners import Tile, conjuncts
from pytile.passes.lower.hoisting import MOST_HELD
from pytile.passes.place import Place, Setting, rewrite_inside, rewrite_kernel

_FEWEST_ACCESSES = 4  # by each thread, counting a vector as one; with fewer, the test costs about what it saves
_LARGEST_COPY = 8192  # nodes of expressions, once it is unrolled
_MOST_UNROLLED = 128  # iterations; the device compiler keeps a longer loop rolled
_MOST_COPIES = 8  # in one kernel, since each adds to the time of compiling


@record()
class _Access:
    buffer: Buffer
    indices: tuple[Expr, ...]
    is_load: bool
    conditions: tuple[Expr, ...]  # the author's, which hold on the way to it
    place: Place


def skip_interior_guards(kernel: Kernel, setting: Setting) -> Kernel:
    uniformity, copied = cache(lambda: Uniformity(kernel)), list[Stmt]()

    def against_copying(nest: _Nest, test: Expr) -> str | None:
        if not setting.options.interior_tiles:
            return SWITCHED_OFF
        if nest.size > _LARGEST_COPY:
            return "a second copy of the loop would make the kernel too long"
        if len(copied) == _MOST_COPIES:
            return f"{_MOST_COPIES} loops already have a second copy, and more would make the kernel too long"
        # A store to shared memory may become stmatrix, which the whole warp must reach.
        to_shared = isinstance(nest.loop, Parallel) and any(it.scope == "shared" for it in written(nest.loop))
        if to_shared and uniformity().varies(test):
            return "the loop stores to shared memory, and its threads may disagree on the test"
        return None

    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, Parallel | For):
            return None
        nest = _Nest(loop, place) if _is_plain(loop) else None
        if nest is None or (test := nest.interior_test()) is None:
            return (loop,) if isinstance(loop, Parallel) else None
        if obstacle := against_copying(nest, test):
            remarks.declined(Optimization.INTERIOR_TILES, loop.location, obstacle)
            return (loop,) if isinstance(loop, Parallel) else None
        remarks.applied(Optimization.INTERIOR_TILES, loop.location, "tiles inside their tensors have no bounds checks")
        copied.append(loop)
        interior = rewrite_inside(loop, place.knowing(place.facts.assuming(test)), _without_true_conditions)
        return (If(test, (interior,), (replace(loop, at_edge=True) if isinstance(loop, Parallel) else loop,)),)

    return rewrite_kernel(kernel, setting, change)


def _is_plain(loop: Parallel | For) -> bool:
    """It holds nothing that threads do together. cp.async is left out, since it takes its guard with no branch."""
    if loop.deferred if isinstance(loop, Parallel) else not isinstance(loop.extent, Const):
        return False
    is_by_thread = all(isinstance(it, Let | Assume | Store | Atomic | If | For) for it in statements(loop.body))
    return is_by_thread and any(it.scope == "global" for it in touched(loop))


class _Nest:
    """A loop and those of constant length inside it."""

    def __init__(self, loop: Parallel | For, place: Place) -> None:
        self.loop, self._place = loop, place
        serial = [it for it in statements((loop,)) if isinstance(it, For) and isinstance(it.extent, Const)]
        self._extents = {it.var: static(it.extent) for it in serial}
        self._counts = dict(self._extents)  # how many values each counter takes in one thread
        self._runs = {it.var: static(it.extent) for it in serial if not any(map(_is_loop, statements(it.body)))}
        if isinstance(loop, Parallel):
            assert loop.layout
            digits = loop.layout.registers
            for axis, (var, extent) in enumerate(zip(loop.vars, loop.extents, strict=True)):
                self._extents[var] = static(extent)
                self._counts[var] = math.prod(it.extent for it in digits if it.axis == axis)
            self._runs |= {loop.vars[it.axis]: it.extent for it in digits[:1] if it.stride == 1}
        self._inner = {var for stmt in statements(loop.body) for var in bound_by(stmt)} - self._extents.keys()
        self._tile = Tile(Parallel(tuple(self._extents), indices(*self._extents.values()), ()), place, ())

    @property
    def size(self) -> int:
        nodes = sum(len(subexpressions(stmt)) for stmt in statements(self.loop.body))
        return nodes * min(math.prod(self._counts.values()), _MOST_UNROLLED)

    def interior_test(self) -> Expr | None:
        """One under which enough accesses lose all their conditions on the position in the tile."""
        test: Expr = TRUE
        freed = []
        for access in _accesses((self.loop,), self._place, ()):
            if (count := self._instructions(access)) and (narrower := self._freeing(access, test)) is not None:
                test = narrower
                freed.append(count)
        is_worthwhile = sum(freed) >= _FEWEST_ACCESSES and max(freed) > 1
        if not is_worthwhile or test == TRUE:
            return None
        return all_of(*(_balanced(part, self._place.facts) for part in conjuncts(test)))

    def _instructions(self, access: _Access) -> int:
        """Roughly, in each thread. A few elements that many iterations load count for none: they get hoisted."""
        facts = access.place.facts
        at = [facts.expand(index) for index in access.indices]
        elements = math.prod(count for var, count in self._counts.items() if any(var in variables(it) for it in at))
        is_repeated = elements < math.prod(self._counts.values())
        is_hoisted = access.is_load and is_repeated and elements <= MOST_HELD // 2 and isinstance(self.loop, Parallel)
        if not at or is_hoisted or 0 in self._counts.values():
            return 0
        steps = facts.linear(at[-1]).terms if at[-1].dtype in EXACT else {}
        run = max((length for var, length in self._runs.items() if steps.get(var) == 1), default=1)
        width = min(run, max(1, WIDEST_ACCESS // access.buffer.dtype.bytes))
        # A vector that is wholly inside or outside is loaded with no branch, and a second copy would cost registers.
        is_whole = width > 1 and facts.multiple(access.buffer.shape[-1]) % width == 0
        return 0 if access.is_load and is_whole and not access.conditions else max(1, elements // width)

    def _freeing(self, access: _Access, test: Expr) -> Expr | None:
        """`test`, narrowed until the access has no condition that moves. None if it has none anyway, or keeps one."""
        facts, before = access.place.facts, self._place.facts
        guards = conjuncts(facts.simplify(inside(access.buffer, access.indices, access.place.options)))
        conditions = [part for it in access.conditions for part in conjuncts(facts.expand(it))]
        has_gained = False
        for condition in (*conditions, *guards):
            whole = facts.expand(condition)
            if loads(whole) or not self._inner.isdisjoint(variables(whole)) or not self._tile.can_test(whole):
                return None
            if not variables(whole).isdisjoint(self._extents):
                if (narrower := self._tile.narrowed(test, whole, True)) is None:
                    return None
                test, has_gained = narrower, True
            elif (known := before.assuming(test).simplify(whole)) == FALSE:
                return None
            elif known != TRUE and condition in guards:
                test = all_of(test, whole)
        return test if has_gained else None


def _balanced(test: Expr, facts: Facts) -> Expr:
    """`b * 64 + 63 < n` for `b * 64 - n + 63 < 0`, in int32: like any guard, it is widened later if it must be."""
    match test:
        case Binary("<", gap, Const(0)) if gap.dtype in EXACT:
            form = facts.linear(gap)
            left = Sum({term: c for term, c in form.terms.items() if c > 0}, max(form.constant, 0))
            largest = max(map(abs, (form.constant, *form.terms.values())))
            if largest <= INT32.largest and all(term.dtype == INT32 for term in form.terms):
                return left.build(INT32) < (left - form).build(INT32)
    return test


def _is_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, For)


def _accesses(block: Block, place: Place, conditions: tuple[Expr, ...]) -> Iterator[_Access]:
    def within(node: Expr | Stmt, given: tuple[Expr, ...]) -> Iterator[_Access]:
        if isinstance(node, Load | Store | Atomic) and node.buffer.scope == "global":
            yield _Access(node.buffer, node.indices, isinstance(node, Load), given, place)
        if isinstance(node, Select):
            yield from within(node.condition, given)
            yield from within(node.then, (*given, node.condition))
            yield from within(node.otherwise, (*given, Unary("not", node.condition)))
        else:
            for operand in operands(node):
                yield from within(operand, given)

    for stmt in without_unused_lets(block):
        yield from within(stmt, conditions)
        taken = [(stmt.condition,), (Unary("not", stmt.condition),)] if isinstance(stmt, If) else [()]
        for inner, there, condition in zip(blocks(stmt), place.inside(stmt), taken, strict=False):
            yield from _accesses(inner, there, (*conditions, *condition))
        place = place.after(stmt)


def _without_true_conditions(stmt: Stmt, place: Place) -> Block:
    """The vectorizer takes a branch on the position for one that some lanes skip."""

    def outcome(condition: Expr) -> int | None:
        return place.facts.constant(condition)

    def decided(expr: Expr) -> Expr:
        if isinstance(expr, Select) and (known := outcome(expr.condition)) is not None:
            return decided(expr.then if known else expr.otherwise)
        return map_operands(expr, decided)

    stmt = map_operands(rewrite_inside(stmt, place, _without_true_conditions), decided)
    if isinstance(stmt, If) and (known := outcome(stmt.condition)) is not None:
        return stmt.then if known else stmt.otherwise
    return (stmt,)
