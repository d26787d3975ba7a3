"""Distributes parallel loops: each thread runs its own iterations, and fragments become arrays of registers."""

import math
from collections import Counter
from dataclasses import replace
from functools import cached_property

from pytile.analysis.dependence import IN_MEMORY, Dependences, is_plain
from pytile.analysis.iterations import between_iterations
from pytile.analysis.uniformity import Uniformity, counters
from pytile.ir.dtypes import FLOAT32
from pytile.ir.effects import accesses, read, touched, written
from pytile.ir.expressions import (
    ZERO,
    Address,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Text,
    Var,
    all_of,
    as_index,
    binary,
    cast,
    indices,
    static,
)
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Declare, For, Invoke, Let, Parallel, Split, Stmt, Store
from pytile.ir.walk import cloned, loads, map_operands, statements, substitute, transform, variables
from pytile.layout import Layout
from pytile.layout.fragment import places
from pytile.passes.alignment import WIDEST_ACCESS, alignment
from pytile.passes.build import element, unrolled, when
from pytile.passes.layout.ownership import ThreadMapping
from pytile.passes.lower.runs import Lanes
from pytile.passes.lower.staging import Memory
from pytile.passes.lower.vectors import Vectorizer
from pytile.passes.place import Place, Setting, find, rewrite, rewrite_inside, rewrite_kernel
from pytile.passes.tables import Use, uses
from pytile.targets.matrices import is_in_subtiles
from pytile.targets.occupancy import resident_blocks

_MOST_UNROLLED = 8  # where no fragment needs more
_MOST_ASYNCHRONOUS = 48  # copies by cp.async, which hold no register
_MOST_LOADS, _FEW_THREADS = 32, 512  # an SM with so few threads has registers to spare, and needs loads in flight
_FEW_REGISTERS = 40
_FEWEST_LANES, _SHORTEST_SPLIT = 4, 32  # a loop that this many lanes do not divide is split, if it may be this long


def distribute_loops(kernel: Kernel, setting: Setting) -> Kernel:
    return rewrite_kernel(kernel, setting, _Distributor(kernel, setting).change)


class _Distributor:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self._kernel, self._setting = kernel, setting
        dependences = Dependences(kernel, setting.may_overlap)
        read_only = touched(*kernel.body).keys() - dependences.with_aliases(written(*kernel.body))
        has_groups = any(isinstance(it, Split) and not it.feeds for it in statements(kernel.body))
        self._memory = Memory(dependences, read_only, setting.options.barriers and not has_groups)
        self._registers = {
            fragment: replace(fragment, shape=indices(layout.register_count), scope="local")
            for fragment, layout in kernel.layouts.items()
        }

    def change(self, stmt: Stmt, place: Place) -> Block:
        if isinstance(stmt, Parallel):
            return self._loop(stmt, place)
        stmt = self._in_registers(
            rewrite_inside(stmt, place, self.change), place, ThreadMapping.for_all_threads(place), Var("r")
        )
        return self._vectorized(stmt, place)

    def _vectorized(self, loop: Stmt, place: Place) -> Block:
        """A thread's own innermost loop with vectorized accesses, if it has any and its iterations cannot conflict."""
        if (
            not isinstance(loop, For)
            or (width := _lane_count(loop, place)) == 1
            or not self._may_interleave(loop, place)
        ):
            return (loop,)
        run, lane = replace(loop.var), Var("v")
        count, left = (place.facts.simplify(binary(op, loop.extent, width)) for op in ("truncdiv", "truncmod"))
        place = place.knowing(place.facts.counting(run, count).ranging(lane, 0, width - 1))
        body = tuple(substitute(stmt, {loop.var: cast(run * width + lane, loop.var.dtype)}) for stmt in loop.body)

        def is_worth_testing(offset: Expr) -> bool:
            return self._is_data(offset, run) and not self._uniformity.varies(offset)

        # No barrier need part a thread's own loop from another thread's stores to other elements of its tiles.
        memory = replace(self._memory, owns_tiles=False)
        body = Vectorizer(self._lanes(lane, width), memory, False, is_worth_testing).run(body, place)
        if not any(isinstance(stmt, Invoke) for stmt in statements(body)):
            return (loop,)
        step = replace(loop.var)
        rest = replace(loop, var=step, extent=left, body=cloned(loop.body, {loop.var: count * width + step}))
        return replace(loop, var=run, extent=count, body=body), *([] if place.facts.constant(left) == 0 else [rest])

    def _may_interleave(self, loop: For, place: Place) -> bool:
        """Whether the loads of later iterations may go before the stores of earlier ones."""
        if not all(map(is_plain, statements(loop.body))):
            return False
        counts, changed = Counter(it.buffer for it in accesses(*loop.body)), written(*loop.body)
        if len(aliased := counts.keys() & place.may_overlap) > 1 and aliased & changed:
            return False
        # Stores to local arrays of narrow floats are gathered too, to be converted in pairs.
        doubtful = {it for it in changed if counts[it] > 1 and (it.scope != "local" or (it.shape and _is_narrow(it)))}
        return not any(between_iterations(loop.body, [loop.var], place.inside(loop)[0].facts, None, doubtful))

    def _lanes(self, lane: Var, width: int) -> Lanes:
        return Lanes(lane, width, self._kernel.swizzles.keys())

    def _is_data(self, offset: Expr, run: Var) -> bool:
        used = variables(offset)
        return isinstance(offset, Load) or (bool(used) and run not in used and used.isdisjoint(self._counters))

    @cached_property
    def _with_few_registers(self) -> list[range]:
        shrinks = (it for it in find(Invoke, self._kernel, self._setting) if it[0].name == "shrink_registers")
        return [place.group for call, place in shrinks if int(call.template[0]) <= _FEW_REGISTERS]

    @cached_property
    def _counters(self) -> set[Var]:
        return counters(self._kernel)

    @cached_property
    def _uniformity(self) -> Uniformity:
        return Uniformity(self._kernel)

    def _in_registers(self, stmt: Stmt, place: Place, mapping: ThreadMapping, register: Var) -> Stmt:
        """The statement with its own accesses to fragments, but not those of its blocks, made to registers."""

        def flat(buffer: Buffer, at: tuple[Expr, ...]) -> tuple[Expr]:
            number = mapping.register(Use(buffer, at, False, place.facts), self._kernel.layouts[buffer], register)
            for index, extent in zip(at, buffer.shape, strict=True):
                if not place.facts.proves(all_of(index >= 0, index < extent)):
                    number = Call("if_in_range", (number, index, extent))
            return (number,)

        def moved(expr: Expr) -> Expr:
            match expr:
                case Load(buffer, at) if buffer in self._registers:
                    return Load(self._registers[buffer], flat(buffer, at))
                case Address(buffer, at) if buffer in self._registers:
                    return Address(self._registers[buffer], flat(buffer, at) if at else ())
            return expr

        stmt = map_operands(stmt, lambda operand: transform(operand, moved))
        if isinstance(stmt, Store) and stmt.buffer in self._registers:
            return replace(stmt, buffer=self._registers[stmt.buffer], indices=flat(stmt.buffer, stmt.indices))
        return stmt

    def _loop(self, loop: Parallel, place: Place) -> Block:
        assert loop.layout
        layout, register = loop.layout, Var("r")
        mapping = ThreadMapping(loop.vars, layout, place)
        original = _is_original(layout, place)
        keeps_copies = any(buffer.scope == "fragment" for buffer in written(loop))

        def inner(stmt: Stmt, inside: Place) -> Block:
            stmt = self._in_registers(rewrite_inside(stmt, inside, inner), inside, mapping, register)
            if keeps_copies and _shows(stmt):
                return when(original, stmt)
            return (stmt,) if _walks_runs(stmt, loop, inside) else self._vectorized(stmt, inside)

        body = rewrite(loop.body, place.inside(loop)[0], inner)
        distributed = self._by_matrices(loop, body, register, place) or self._by_runs(loop, body, register, place)
        return distributed if keeps_copies else when(original, *distributed)

    def _by_runs(self, loop: Parallel, body: Block, register: Var, place: Place) -> Block:
        """A loop over runs of neighbouring elements, each of which a vectorized access can take at once."""
        assert loop.layout
        layout, run, lane = loop.layout, Var("r"), Var("v")
        width = _run_length(layout, body)
        count = layout.register_count // width
        place = place.knowing(place.facts.ranging(run, 0, count - 1).ranging(lane, 0, width - 1))
        values: dict[Var, Expr] = {register: run * width + lane}
        lets = []
        for axis, (var, start) in enumerate(zip(loop.vars, element(layout, place.member, run * width), strict=True)):
            lets.append(Let(var, place.facts.simplify(cast(start, var.dtype))))
            place = place.after(lets[-1])
            values[var] = var + lane if width > 1 and axis == layout.registers[0].axis else var
        present = all_of(*(var < extent for var, extent in zip(loop.vars, loop.extents, strict=True)))
        body = when(place.facts.simplify(substitute(present, values)), *(substitute(stmt, values) for stmt in body))
        vectorizer = Vectorizer(
            self._lanes(lane, width), self._memory, loop.deferred, lambda it: self._is_data(it, run)
        )
        body = vectorizer.run(body, place)
        return (For(run, as_index(count), (*lets, *body), self._unrolling(loop, count, width, place)),)

    def _unrolling(self, loop: Parallel, count: int, width: int, place: Place) -> int:
        """By how many of a thread's runs, or 0 for all. Loads in flight take registers."""
        most = _MOST_UNROLLED * (2 if width == 1 else 1)  # narrow loads need more in flight
        if count <= most or any(buffer.scope == "fragment" for buffer in touched(loop)):
            return 0
        if place.threads < place.block_threads:  # such as a producer
            return 2 if not loop.deferred and any(place.first in it for it in self._with_few_registers) else most // 2
        if loop.deferred:
            return 0 if count <= _MOST_ASYNCHRONOUS else most // 2
        fills_tiles = "global" in {it.scope for it in read(loop)} and {it.scope for it in written(loop)} == {"shared"}
        blocks = resident_blocks(place.target, place.threads, self._kernel.shared_bytes)["shared memory"]
        return 0 if fills_tiles and count <= _MOST_LOADS and blocks * place.threads <= _FEW_THREADS else most // 2

    def _by_matrices(self, loop: Parallel, body: Block, register: Var, place: Place) -> Block:
        """stmatrix, for a loop that only stores 16-bit values, from an accumulator's layout into shared memory."""
        assert loop.layout
        layout, store = loop.layout, body[-1] if body else None
        if (
            not (place.target.has_stmatrix and isinstance(store, Store) and is_in_subtiles(layout, 16))
            or place.shares_warps
        ):
            return ()
        tile, facts = store.buffer, place.inside(loop)[0].facts
        if tile.scope != "shared" or tile.dtype.bits != 16 or not all(isinstance(stmt, Let) for stmt in body[:-1]):
            return ()
        if tile.root in read(loop):  # lanes would store over what others have loaded
            return ()
        steps = (*(ZERO,) * (len(tile.shape) - 2), *loop.vars)
        origin = tuple(facts.simplify(index - step) for index, step in zip(store.indices, steps, strict=False))
        inner = {*loop.vars, place.thread, *(stmt.var for stmt in body if isinstance(stmt, Let))}
        if len(tile.shape) < 2 or any(variables(index) & inner or loads(index) for index in origin):
            return ()
        if (
            alignment(tile, (*origin[:-2], loop.vars[0], origin[-1]), tile in self._kernel.swizzles, place)
            < WIDEST_ACCESS
        ):
            return ()
        value = (
            store.value.value if isinstance(store.value, Cast) and store.value.value.dtype == FLOAT32 else store.value
        )
        block, lane, values = Var("r"), place.member % 32, Buffer("values", indices(8), value.dtype, "local")

        def compute(v: Expr) -> Block:
            own = zip(loop.vars, element(layout, place.member, block * 8 + v), strict=True)
            rest = (*body[:-1], Store(values, (v,), value, location=store.location))
            return *(Let(var, at) for var, at in own), *(substitute(stmt, {register: block * 8 + v}) for stmt in rest)

        row, column = element(layout, place.member // 32 * 32, block * 8)
        address = Address(tile, (*origin[:-2], origin[-2] + row + lane % 16, origin[-1] + column + lane // 16 * 8))
        gather: Block = (Declare(values), *unrolled("v", 8, compute))
        first = Address(values, ())
        if isinstance(value, Load) and value.buffer in self._registers.values() and value.indices == (register,):
            gather, first = (), Address(value.buffer, (block * 8,))
        each = (*gather, Invoke("store_matrices", (address, first)))
        return (For(block, as_index(layout.register_count // 8), each, unroll=0),)


def _lane_count(loop: For, place: Place) -> int:
    """How many iterations to take at once. A long loop may leave a few for a scalar one after it."""
    known = math.gcd(static(loop.extent), WIDEST_ACCESS) if isinstance(loop.extent, Const) else 1
    if known >= _FEWEST_LANES or place.facts.bounds(loop.extent).high < _SHORTEST_SPLIT:
        return known
    if not all(map(is_plain, statements(loop.body))):
        return 1
    rows = (it for it in uses(loop.body, place.inside(loop)[0]) if it.buffer.scope in IN_MEMORY)
    return max([known, *(WIDEST_ACCESS // it.buffer.dtype.bytes for it in rows if it.walks_row(loop.var))])


def _walks_runs(stmt: Stmt, loop: Parallel, place: Place) -> bool:
    """Whether an inner loop uses memory along the threads' runs of a parallel loop, and is better vectorized there."""
    assert loop.layout
    if not isinstance(stmt, For) or not loop.layout.registers or loop.layout.registers[0].stride != 1:
        return False
    column = loop.vars[loop.layout.registers[0].axis]
    return any(it.buffer.scope in IN_MEMORY and it.walks_row(column) for it in uses((stmt,), place))


def _shows(stmt: Stmt) -> bool:
    """Whether running it in several threads would differ from running it in one."""
    prints = isinstance(stmt, Invoke) and (stmt.intrinsic.prints or any(isinstance(arg, Text) for arg in stmt.args))
    return prints or any(access.writes and access.buffer.scope in ("global", "shared") for access in stmt.accesses())


def _is_narrow(buffer: Buffer) -> bool:
    return buffer.dtype.is_float and buffer.dtype.bits < 32


def _is_original(layout: Layout, place: Place) -> Expr:
    """Whether a thread is the first of those that run the same iterations."""
    copies = (place.member // worth % digit.extent for worth, digit in places(layout.threads) if not digit.stride)
    return place.facts.simplify(all_of(*(binary("==", copy, 0) for copy in copies)))


def _run_length(layout: Layout, body: Block) -> int:
    in_memory = any(buffer.scope != "local" for buffer in touched(*body))
    narrows = any(
        isinstance(it, Store) and isinstance(it.value, Cast) and it.value.dtype.bits < 32 for it in statements(body)
    )
    if not (layout.registers and layout.registers[0].stride == 1 and (in_memory or narrows)):
        return 1
    return math.gcd(layout.registers[0].extent, WIDEST_ACCESS)
