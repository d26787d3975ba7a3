"""Warp specialization: producer warps run ahead and load tiles, for the author's threads, which consume them.

The producer repeats the loops and branches that lead to those loads, and nothing else.
"""

from dataclasses import replace
from itertools import chain

from pytile.ir.dtypes import INT32
from pytile.ir.effects import touched
from pytile.ir.expressions import ONE, TRUE, ZERO, Address, Buffer, Call, Expr, Load, Var, View, as_index, binary
from pytile.ir.function import Kernel
from pytile.ir.plan import Pipeline, Producer, StagedLoad
from pytile.ir.records import record
from pytile.ir.remarks import SWITCHED_OFF
from pytile.ir.statements import (
    Arrive,
    Atomic,
    AwaitPhase,
    Block,
    Copy,
    For,
    If,
    Invoke,
    Let,
    MoveRegisters,
    Parallel,
    Split,
    Stmt,
    Store,
    Sync,
    TmaCopy,
    Wait,
)
from pytile.ir.walk import redirect, statements
from pytile.passes.build import barrier_init, unrolled, when, without_unused_lets
from pytile.passes.explicit import free_barriers
from pytile.passes.layout.sites import Site
from pytile.passes.place import Place, Setting
from pytile.passes.remarks import first_named
from pytile.passes.tma import CLUSTER_SIZE, half_of, loaded_tile
from pytile.targets.matrices import WARP, WARPGROUP


def against_specialization(kernel: Kernel, setting: Setting) -> str | None:
    if not setting.options.warp_specialization:
        return SWITCHED_OFF
    if not setting.options.extra_warps:
        return "imported C++ counts on the block having only the author's threads"
    if kernel.threads % WARPGROUP:
        return f"{kernel.threads} threads are not a multiple of {WARPGROUP}"
    if kernel.threads + WARPGROUP > setting.target.max_threads:
        return f"{kernel.threads} threads leave no room in the block for a producer"
    everything = list(statements(kernel.body))
    if any(isinstance(it, MoveRegisters) for it in everything):
        return "the kernel shares out its registers itself"
    if culprit := first_named(kernel.body, _needs_whole_block):
        return f"a producer would take no part in {culprit}"
    # The consumers need a named barrier of their own, as each thread range does.
    needed = 1 + 2 * sum(isinstance(it, Split) for it in everything)
    return None if len(free_barriers(kernel, setting)) >= needed else "the kernel may use nearly all the named barriers"


def _needs_whole_block(stmt: Stmt) -> bool:
    """An atomic only keeps a producer from the loads that follow it."""
    is_barrier = isinstance(stmt, Sync) and stmt.reach == "block"
    return is_barrier or (stmt.ordering().crosses_blocks and not isinstance(stmt, Atomic))


def laid_out_for(loop: Parallel, place: Place, threads: int) -> Parallel:
    """A load as some other number of threads would make it."""
    site = Site(loop, replace(place, threads=threads))
    return replace(loop, layout=site.laid_out(site.spread()))


def specialize_warps(kernel: Kernel, setting: Setting) -> Kernel:
    if not (plan := kernel.plan.producer):
        return kernel
    order = kernel.plan.tile_order
    is_paired = order.is_paired if order and order.is_paired is not None else TRUE
    consumers, pipelines = kernel.threads, [_State.of(it, plan, is_paired) for it in plan.pipelines]
    consumer, producer = _Splitter(pipelines).split(kernel.body, setting.enter(kernel))
    # The producer's counters are its own, so that the consumers' are seen to be the same in every thread.
    counters = {it: (replace(it, name=f"next_{it.name}"), ()) for each in pipelines for it in (each.index, each.phase)}
    start = tuple(Store(counter, (), ZERO) for counter in counters)
    producer = tuple(redirect(stmt, counters) for stmt in (*start, *producer))
    if plan.copying_threads:
        producer = (*producer, Invoke("cp_async_commit"), Wait("cp_async", 0))
        producer = (Split(consumers + WARP, producer, ()),) if plan.copying_threads < plan.threads else producer
    else:
        producer = (If(binary("==", kernel.thread, consumers), producer),)
    consumer = (*start, *consumer)
    if plan.registers:
        consumer = (MoveRegisters(plan.registers[0], grows=True), *consumer)
        producer = (MoveRegisters(plan.registers[1], grows=False), *producer)
    barriers = (*(stmt for it in pipelines for stmt in it.initialize(consumers)), Invoke("barrier_init_fence"))
    body = (
        If(binary("==", kernel.thread, 0), barriers),
        Sync("cluster" if any(it.is_multicast for it in pipelines) else "group"),
        Split(consumers, consumer, producer, feeds=True),
    )
    return replace(kernel, threads=consumers + plan.threads, body=body)


@record(eq=False)
class _State:
    """A pipeline, with the stage and the phase that each thread has reached in it."""

    pipeline: Pipeline
    index: Buffer
    phase: Buffer
    copying_threads: int
    is_paired: Expr  # whether the cluster's other block has a tile that shares the multicast loads

    @classmethod
    def of(cls, pipeline: Pipeline, producer: Producer, is_paired: Expr) -> "_State":
        name = pipeline.loads[0].tile.name
        index, phase = (Buffer(f"{name}_{it}", (), INT32, "local") for it in ("index", "phase"))
        return cls(pipeline, index, phase, producer.copying_threads, is_paired)

    @property
    def is_multicast(self) -> bool:
        return any(load.tma and load.tma.multicast for load in self.pipeline.loads)

    @property
    def _tma_bytes(self) -> int:
        return sum(load.tile.bytes for load in self.pipeline.loads if load.tma)

    @property
    def _has_copies(self) -> bool:
        return not all(load.tma for load in self.pipeline.loads)

    def initialize(self, consumers: int) -> Block:
        pipeline, threads = self.pipeline, self.copying_threads * self._has_copies
        fills = bool(self._tma_bytes) + threads + threads // WARP
        releases = consumers // WARP * (CLUSTER_SIZE if self.is_multicast else 1)
        return unrolled(
            "s",
            pipeline.depth,
            lambda s: (barrier_init(pipeline.full, s, fills), barrier_init(pipeline.empty, s, releases)),
        )

    def fill(self, loops: dict[Buffer, Parallel], place: Place) -> Block:
        stage, loads = self._stage(), self.pipeline.loads
        full = View(self.pipeline.full, (stage,), (ONE,))
        steps: list[Stmt] = [
            Let(stage, Load(self.index, ())),
            AwaitPhase(View(self.pipeline.empty, (stage,), (ONE,)), binary("^", Load(self.phase, ()), 1)),
        ]
        is_leader = binary("==", place.thread, place.threads)
        if self._tma_bytes:
            expect = Arrive(full, expected_bytes=self._tma_bytes)
            steps += when(is_leader, expect) if self._has_copies else (expect,)
            steps += chain(*(self._tma_copies(it, stage, full, loops[it.tile]) for it in loads if it.tma))
        if self._has_copies:
            for load in (it for it in loads if not it.tma):
                copy = replace(laid_out_for(loops[load.tile], place, self.copying_threads), deferred=True)
                steps.append(redirect(copy, {load.tile: (load.stages, (stage,))}))
            # One arrival follows the thread's cp.async, and one its ordinary stores, where those were too narrow.
            steps += Arrive(full, after_copies=True), Arrive(full, by_warp=True)
        steps.append(self._advance())
        # A warp that waited for a stage which it takes no part in filling could be left a whole phase behind.
        return when(is_leader, *steps) if self.copying_threads and not self._has_copies else tuple(steps)

    def consume(self, parts: list[Block]) -> None:
        """Rewrites the statements of a block, each of which has become one part."""
        stage, pipeline = self._stage(), self.pipeline
        targets = {load.tile: (load.stages, (stage,)) for load in pipeline.loads}
        users = [at for at, part in enumerate(parts) if not targets.keys().isdisjoint(touched(*part))]
        acquire = (
            Let(stage, Load(self.index, ())),
            AwaitPhase(View(pipeline.full, (stage,), (ONE,)), Load(self.phase, ())),
        )
        buffers, empty = tuple(load.stages for load in pipeline.loads), View(pipeline.empty, (stage,), (ONE,))
        in_cluster = self.is_paired if self.is_multicast else None
        release = Arrive(empty, by_warp=True, releases=buffers, in_cluster=in_cluster), self._advance()
        for at in users:
            parts[at] = tuple(redirect(stmt, targets) for stmt in parts[at])
        first, last = users[0], users[-1]
        parts[first] = _beside(parts[first][0], acquire) + parts[first]
        parts[last] += _beside(parts[last][-1], release)

    def _tma_copies(self, load: StagedLoad, stage: Var, full: View, loop: Parallel) -> Block:
        tma = load.tma
        assert tma
        tile = View(load.stages, (stage, *View.whole(load.tile).origin), (ONE, *load.tile.shape))
        whole = Copy(tma.source, tile)

        def start(copy: Copy | None, mask: Expr | None = None) -> Block:
            assert copy
            return (TmaCopy(copy.src, copy.dst, tma.map, full, multicast=mask, location=loop.location),)

        if not tma.multicast:
            return start(whole)
        shared = start(half_of(whole, Call("cluster_rank", ()) % CLUSTER_SIZE), as_index((1 << CLUSTER_SIZE) - 1))
        alone = unrolled("part", CLUSTER_SIZE, lambda part: start(half_of(whole, part)))
        return shared if self.is_paired == TRUE else (If(self.is_paired, shared, alone),)

    def _stage(self) -> Var:
        return Var(f"{self.pipeline.loads[0].tile.name}_stage")

    def _advance(self) -> Stmt:
        return Invoke("next_stage", (Address(self.index, ()), Address(self.phase, ())), (self.pipeline.depth,))


class _Splitter:
    def __init__(self, pipelines: list[_State]) -> None:
        self._by_tile = {load.tile: state for state in pipelines for load in state.pipeline.loads}

    def split(self, block: Block, place: Place) -> tuple[Block, Block]:
        """What the consumers do, and what the producer does."""
        consumer: list[Block] = []
        producer: list[Stmt] = []
        loops: dict[Buffer, Parallel] = {}
        fills: dict[_State, Block] = {}  # that the producer has yet to make
        filled: list[_State] = []
        for stmt in block:
            if isinstance(stmt, Parallel) and (tile := loaded_tile(stmt)) in self._by_tile:
                loops[tile], state = stmt, self._by_tile[tile]
                if all(load.tile in loops for load in state.pipeline.loads):
                    fills[state] = _beside(stmt, state.fill(loops, place))
                    filled.append(state)
            elif isinstance(stmt, If | For) and any(loaded_tile(it) in self._by_tile for it in statements((stmt,))):
                ours, theirs = self._split_control(stmt, place)
                consumer.append((ours,))
                producer += (*_in_order_of_use(fills, block), theirs)
                fills = {}
            else:
                consumer.append((stmt,))
                producer += [stmt] if isinstance(stmt, Let) else []
            place = place.after(stmt)
        producer += _in_order_of_use(fills, block)
        for state in filled:
            state.consume(consumer)
        return tuple(chain(*consumer)), without_unused_lets(tuple(producer))

    def _split_control(self, stmt: If | For, place: Place) -> tuple[Stmt, Stmt]:
        places = place.inside(stmt)
        if isinstance(stmt, If):
            then, otherwise = self.split(stmt.then, places[0]), self.split(stmt.otherwise, places[1])
            return replace(stmt, then=then[0], otherwise=otherwise[0]), replace(
                stmt, then=then[1], otherwise=otherwise[1]
            )
        ours, theirs = self.split(stmt.body, places[0])
        consumer = replace(stmt, body=ours, unroll=1 if stmt.stages else stmt.unroll)
        return consumer, replace(stmt, body=theirs, stages=0, unroll=1)


def _in_order_of_use(fills: dict[_State, Block], block: Block) -> Block:
    """A fill waits for a free stage, which must not hold up one that the consumers need sooner."""
    used = list(touched(*(it for it in block if not loaded_tile(it)))) if len(fills) > 1 else []

    def first_use(state: _State) -> int:
        return min((used.index(load.tile) for load in state.pipeline.loads if load.tile in used), default=0)

    return tuple(chain(*(fills[state] for state in sorted(fills, key=first_use))))


def _beside(origin: Stmt, block: Block) -> Block:
    return tuple(replace(stmt, location=stmt.location or origin.location) for stmt in block)
