"""Vectorizes a few independent iterations, its lanes. Arithmetic stays scalar, between the loads and the stores.

The lanes move inside the loops and branches that they take alike. What is not proved aligned may be tested at run time.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import groupby

from pytile.analysis.dependence import acquires, is_plain, releases
from pytile.analysis.iterations import between_iterations
from pytile.ir.dtypes import EXACT
from pytile.ir.effects import touched
from pytile.ir.expressions import (
    TRUE,
    ZERO,
    Address,
    Buffer,
    Const,
    Expr,
    Load,
    Select,
    Var,
    all_of,
    as_index,
    indices,
    is_memory,
)
from pytile.ir.records import record
from pytile.ir.statements import Assume, Block, For, If, Let, Stmt, Store
from pytile.ir.walk import (
    blocks,
    bound_by,
    loads,
    map_blocks,
    map_operands,
    named_buffers,
    redirect,
    statements,
    subexpressions,
    substitute,
    transform,
    variables,
)
from pytile.passes.alignment import aligning_test, misalignment
from pytile.passes.build import inside, unrolled, without_unused_lets
from pytile.passes.lower.interleaving import deinterleaved, paired
from pytile.passes.lower.runs import Lanes, Run, cp_async
from pytile.passes.lower.staging import Memory, depends, staged
from pytile.passes.place import Place, rewrite
from pytile.passes.tables import uses

_LARGEST_INLINED = 40  # nodes


@record()
class Vectorizer:
    lanes: Lanes
    memory: Memory
    deferred: bool  # a plain copy into shared memory may be cp.async
    is_worth_testing: Callable[[Expr], bool]  # whether an offset is often aligned, as data may be and a counter is not

    def run(self, body: Block, place: Place) -> Block:
        if self.lanes.count == 1:
            body = tuple(substitute(stmt, {self.lanes.var: ZERO}) for stmt in body)
            return rewrite(body, place, _element_by_cp_async) if self.deferred else paired(body, place)
        if acquires(*body) or releases(*body):  # vectorized loads would move up past it, and stores down
            return self.lanes.each(body)
        changing = self.memory.dependences.changed_by(*body)
        hoisted: list[Stmt] = []
        rest: list[Stmt] = []
        varying, inlined = set[Var](), dict[Var, Expr]()
        for stmt in without_unused_lets(body):  # a call may pass None for a tensor that only those read
            stmt = map_operands(substitute(stmt, inlined), place.facts.simplify)
            if common := self._for_all_lanes(stmt, rest, varying, changing, place):
                hoisted.append(common)
                place = place.after(common)
            elif isinstance(stmt, Let) and _is_small_index(stmt.value):
                inlined[stmt.var] = stmt.value
            else:
                rest.append(stmt)
                varying.update(bound_by(stmt))
        steps = tuple(rest)
        moved = self._inside_branch(steps, varying, changing, place) or self._inside_loops(steps, changing, place)
        return *hoisted, *(moved or self._straight(steps, changing, place))

    def _for_all_lanes(
        self, stmt: Stmt, earlier: list[Stmt], varying: set[Var], changing: set[Buffer], place: Place
    ) -> Stmt | None:
        """What can stand before the lanes in the statement's place."""
        if not isinstance(stmt, Let | Assume) or depends(stmt, varying, changing):
            return None
        if isinstance(stmt, Let):
            return None if self.lanes.var in variables(stmt) else stmt
        condition = self.lanes.everywhere(stmt.condition, place.facts)
        is_reached = all(map(is_plain, statements(tuple(earlier))))
        return replace(stmt, condition=condition) if condition is not None and is_reached else None

    def _inside_branch(self, body: Block, varying: set[Var], changing: set[Buffer], place: Place) -> Block:
        """Moves the lanes inside a branch that they all take alike, or that a test finds them all to take."""
        for at, branch in enumerate(body):
            if not isinstance(branch, If) or depends(branch, varying, changing):
                continue
            is_alone = len(body) == 1
            if (shared := self.lanes.shared(branch.condition, place.facts)) is not None:
                if is_alone:
                    places = iter(place.inside(branch := replace(branch, condition=shared)))
                    return (map_blocks(branch, lambda arm: self.run(arm, next(places))),)  # noqa: B023
            elif (everywhere := self.lanes.everywhere(branch.condition, place.facts)) is not None and (
                is_alone or (not branch.otherwise and self._has_run(branch.then, place, writes=True))
            ):
                taken = (*body[:at], *branch.then, *body[at + 1 :])
                fast = self.run(taken, place.knowing(place.facts.assuming(everywhere)))
                slow = self.lanes.each(body) if is_alone else staged(body, self.lanes, self.memory, place).body
                return (If(everywhere, fast, slow, location=branch.location),)
        return ()

    def _inside_loops(self, body: Block, changing: set[Buffer], place: Place) -> Block:
        """Unroll and jam: the lanes take each inner loop in step, and keep their own values in arrays meanwhile."""
        names = {stmt.var for stmt in body if isinstance(stmt, Let)}
        loops = [it for it in body if isinstance(it, For) and self.lanes.var not in variables(it)]
        loops = [it for it in loops if self._has_run((it,), place)]
        others = (it for it in statements(body) if not is_plain(it))
        if not loops or not all(isinstance(it, For) and not depends(it, names, ()) for it in others):
            return ()
        private = [it for it in touched(*body) if it in changing and _is_set_first(it, body)]
        carried = {it for it in changing if it.scope == "local" and it not in private and not _is_temporary(it, body)}
        if any(between_iterations(body, [self.lanes.var], place.facts, None, carried)):
            return ()
        result: list[Stmt] = []
        expanded, last_values = _with_arrays(body, private, self.lanes)
        for is_loop, pairs in groupby(zip(body, expanded, strict=True), lambda pair: pair[0] in loops):
            steps = tuple(new for _, new in pairs)
            if not is_loop:
                result += self.run(steps, place)
            for loop in steps if is_loop else ():
                result.append(map_blocks(loop, lambda inner: self.run(inner, place.inside(loop)[0])))  # noqa: B023
        return *result, *last_values

    def _has_run(self, body: Block, place: Place, writes: bool = False) -> bool:
        found = (it for it in uses(body, place) if it.buffer.scope != "local" and (it.writes or not writes))
        runs = (self.lanes.find_run(it.buffer, it.plain_indices, place.knowing(it.facts)) for it in found)
        return any(run and run.width > 1 for run in runs)

    def _straight(self, body: Block, changing: set[Buffer], place: Place) -> Block:
        if self.deferred and (direct := self._asynchronous(body, changing, place)):
            return direct
        before, body, after = deinterleaved(self._joined(body, changing, place), self.lanes, place)
        return *before, *self._tested(body, changing, place), *after

    def _tested(self, body: Block, changing: set[Buffer], place: Place) -> Block:
        slow = staged(body, self.lanes, self.memory, place)
        test = self._aligning(slow.unaligned, place)
        if test == TRUE:
            return slow.body
        # Facts hold only of names, and an offset from memory is then loaded once.
        names = {it: Var("offset", it.dtype) for it in loads(test)}

        def named(expr: Expr) -> Expr:
            return names.get(expr, expr) if isinstance(expr, Load) else expr

        lets = [Let(name, load) for load, name in names.items()]
        for let in lets:
            place = place.after(let)
        body, test = tuple(transform(it, named) for it in body), transform(test, named)
        aligned = place.knowing(place.facts.assuming(test))
        fast = replace(self, is_worth_testing=lambda _: False)._straight(body, changing, aligned)
        return *lets, If(test, fast, staged(body, self.lanes, self.memory, place).body)

    def _aligning(self, runs: list[Run], place: Place) -> Expr:
        """The condition under which more of these are aligned."""

        def may_test(factor: Expr) -> bool:
            is_safe = all(it is factor and self.memory.is_harmless(it, place) for it in loads(factor))
            return is_safe and self.is_worth_testing(factor)

        tests = []
        for run in runs:
            if run.buffer.scope == "global" and place.options.aligned:
                rest = misalignment(run.buffer, run.start, run.width, place.facts)
                tests.append(aligning_test(rest, run.width, place.facts, may_test))
        return all_of(*(it for it in tests if it is not None))

    def _joined(self, body: Block, changing: set[Buffer], place: Place) -> Block:
        """Inlines the indices inside branches, and moves a store that both arms end with to after its branch."""
        result: list[Stmt] = []
        inlined: dict[Var, Expr] = {}
        for stmt in body:
            stmt = substitute(stmt, inlined) if inlined else stmt
            if isinstance(stmt, Let) and _is_small_index(stmt.value):
                inlined[stmt.var] = stmt.value
            elif isinstance(stmt, If):
                branch = map_blocks(stmt, lambda arm: self._joined(arm, changing, place))
                result += self._after_branch(branch, changing, place)
            else:
                result.append(stmt)
        return tuple(result)

    def _after_branch(self, branch: Stmt, changing: set[Buffer], place: Place) -> Block:
        match blocks(branch):
            case [(*_, Store(buffer, at) as store), (*_, Store() as other)] if buffer.scope != "local":
                own = {var for stmt in statements((branch,)) for var in bound_by(stmt)}
                is_same = (buffer, at) == (other.buffer, other.indices)
                is_same = is_same and not any(depends(it, own, changing) for it in at)
                if is_same and (run := self.lanes.find_run(buffer, at, place)) and run.width > 1:
                    chosen = Buffer("chosen", (), buffer.dtype, "local")
                    arms = map_blocks(branch, lambda arm: (*arm[:-1], _into(chosen, arm[-1])))
                    return arms, replace(store, value=Load(chosen, ()))
        return (branch,)

    def _asynchronous(self, body: Block, changing: set[Buffer], place: Place) -> Block:
        match body:
            case (Store(tile, at, Load() as load),):
                wanted: Expr | None = TRUE
            case (Store(tile, at, Select(condition, Load() as load, Const(0) as fill)),) if (
                math.copysign(1, fill.value) > 0
            ):
                wanted = self.lanes.shared(condition, place.facts)
            case _:
                return ()
        if wanted is None or any(depends(index, set(), changing) for index in (*at, *load.indices)):
            return ()
        source, target = self.lanes.find_run(load.buffer, load.indices, place), self.lanes.find_run(tile, at, place)
        if not source or not target or source.offset != target.offset:
            return ()
        source = replace(source, width=min(source.width, target.width))
        if source.width == 1 or source.width * tile.dtype.bytes < 4 or not source.guard(ZERO, place)[1]:
            return ()

        def piece(number: Expr) -> Block:
            step = number * source.width
            addresses = Address(tile, target.at(step)), Address(source.buffer, source.at(step))
            present = all_of(wanted, source.guard(step, place)[0])
            return (cp_async(*addresses, source.width * tile.dtype.bytes, present),)

        return unrolled("c", source.count // source.width, piece)


def _element_by_cp_async(stmt: Stmt, place: Place) -> Block | None:
    match stmt:
        case Store(Buffer(scope="shared") as tile, at, Load(Buffer(scope="global") as tensor, source)):
            if tile.dtype.bytes in (4, 8) and not is_memory(tensor):
                present = place.facts.simplify(inside(tensor, source, place.options))
                return (cp_async(Address(tile, at), Address(tensor, source), tile.dtype.bytes, present),)
    return None


def _into(variable: Buffer, store: Stmt) -> Store:
    assert isinstance(store, Store)
    return replace(store, buffer=variable, indices=())


def _is_small_index(value: Expr) -> bool:
    return value.dtype in EXACT and not loads(value) and len(list(subexpressions(value))) <= _LARGEST_INLINED


def _is_set_first(buffer: Buffer, body: Block) -> bool:
    """Whether it is a variable that each iteration sets before any other use."""
    if buffer.scope != "local" or buffer.bytes != buffer.dtype.bytes:
        return False
    first = next(stmt for stmt in body if buffer in touched(stmt))
    has_views = any(it.base is buffer for it in named_buffers(*body))
    return isinstance(first, Store) and not has_views and all(it.buffer is not buffer for it in loads(first))


def _is_temporary(buffer: Buffer, body: Block) -> bool:
    """Whether it is a variable of one inner loop, which sets it anew in each of its own iterations."""
    match [stmt for stmt in body if buffer in touched(stmt)]:
        case [For(body=inner)]:
            return _is_set_first(buffer, inner) or _is_temporary(buffer, inner)
    return False


def _with_arrays(body: Block, private: Collection[Buffer], lanes: Lanes) -> tuple[Block, Block]:
    """The body with an element for each lane in place of its names and variables, and what sets those at the end."""
    count = as_index(lanes.count)
    arrays = {it: replace(it, name=f"{it.name}_lanes", shape=(count, *it.shape)) for it in private}
    values: dict[Var, Expr] = {}
    result = []
    for stmt in body:
        stmt = redirect(substitute(stmt, values), {it: (array, (lanes.var,)) for it, array in arrays.items()})
        if isinstance(stmt, Let):
            array = Buffer(f"{stmt.var.name}_lanes", (count,), stmt.var.dtype, "local", internal=True)
            values[stmt.var] = Load(array, (lanes.var,))
            stmt = Store(array, (lanes.var,), stmt.value, location=stmt.location)
        result.append(stmt)
    last = indices(lanes.count - 1)
    origins = {it: (ZERO,) * len(it.shape) for it in private}
    return tuple(result), tuple(Store(it, at, Load(arrays[it], (*last, *at))) for it, at in origins.items())
