"""A set of scheduling choices, and the shared memory, registers and occupancy that it would come to."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from pytile.analysis.cost.registers import (
    LEAST_OVERHEAD,
    USUAL_OVERHEAD,
    Registers,
    even_share,
    registers_at_entry,
)
from pytile.analysis.cost.shared_memory import ALWAYS, Lifetimes, extent, hull, pack
from pytile.ir.dtypes import UINT64
from pytile.ir.effects import touched
from pytile.ir.expressions import Buffer, as_index, indices
from pytile.ir.function import Kernel
from pytile.ir.plan import Epilogue, Pipeline, Plan, Producer, StagedLoad, TmaLoad
from pytile.ir.records import record
from pytile.ir.statements import For, Loop, Stmt, TmaCopy
from pytile.ir.walk import statements
from pytile.layout import Swizzle
from pytile.passes.build import temporary
from pytile.passes.place import Setting
from pytile.passes.schedule.loads import TileLoad
from pytile.passes.schedule.results import SUBTILE_SWIZZLE, Result
from pytile.passes.tma import SHARED_ALIGNMENT
from pytile.targets.matrices import WARP, WARPGROUP
from pytile.targets.occupancy import resident_blocks

Loader = Literal["tma", "producer threads", "cp.async", "registers"]
BY_PRODUCER: tuple[Loader, ...] = ("tma", "producer threads")

_WORTH_SHARING = 2048  # bytes; sharing them costs a barrier
_TMEM_BARRIER_BYTES = 256  # which `plan_tmem` adds
_PRODUCER_REGISTERS = (40, 24)  # enough to copy with, and enough to issue TMA
_MORE_PRODUCER_REGISTERS = (88, 72, 56)
_MOST_CONSUMER_REGISTERS = 240
_SMALL_SHARE = 8  # a tile is small beside one of this many times its bytes


class Staging(NamedTuple):
    loader: Loader
    stages: int


@record()
class Choices:
    loads: Mapping[TileLoad, Staging] = field(default_factory=dict)
    multicast: Mapping[TileLoad, TmaLoad] = field(default_factory=dict)
    copying_threads: int = 0  # of the producer
    persistent: bool = False
    epilogues: Mapping[Result, int] = field(default_factory=dict)  # the subtiles that a warp may have in flight
    overlapped: frozenset[Result] = frozenset()

    def loading(self, loads: Mapping[TileLoad, Staging]) -> "Choices":
        return replace(self, loads={**self.loads, **loads})

    @cached_property
    def by_producer(self) -> list[TileLoad]:
        return [load for load, staging in self.loads.items() if staging.loader in BY_PRODUCER]


@record()
class Outcome:
    choices: Choices
    plan: Plan
    swizzles: Mapping[Buffer, Swizzle]
    offsets: Mapping[Buffer, int]
    blocks: int  # that an SM holds at once; 0 if one does not fit
    is_unhurried: bool  # no asynchronous operation is awaited just to free its bytes
    spare_registers: int  # of each consumer, beyond the least that it needs

    @property
    def shared_bytes(self) -> int:
        return extent(self.offsets)


class Model:
    """Prices choices for one kernel, without rewriting it."""

    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self._kernel, self._target, self._options = kernel, setting.target, setting.options
        self.registers = Registers(kernel)
        self._lifetimes = Lifetimes(kernel.body, self.registers.liveness)
        self._least, self._wanted = self.registers.peak(kernel.body), self.registers.peak_with_overlap(kernel.body)
        self._by_tma = touched(*(it for it in statements(kernel.body) if isinstance(it, TmaCopy)))
        has_tmem = setting.target.has_tensor_memory and any(it.scope == "tmem" for it in touched(*kernel.body))
        self.shared_limit = setting.target.shared_bytes - _TMEM_BARRIER_BYTES * has_tmem

    def price(self, choices: Choices) -> Outcome:
        results = sum(result.registers for result in choices.overlapped)
        held = self._wanted + results
        plan, added = self._plan(choices, held)
        swizzles = {**self._kernel.swizzles, **{it.staging: SUBTILE_SWIZZLE for it in plan.epilogues.values()}}
        for load, stages in added.stages.items():
            swizzles |= {stages: swizzles[load.tile]} if load.tile in swizzles else {}
        in_place = [load for load in choices.loads if load not in added.stages]
        swizzles |= {it.own_tile: swizzles[it.tile] for it in in_place if it.tile in swizzles}
        by_tma = {*self._by_tma, *(added.stages[it] for it in choices.by_producer if it.tma)}
        by_tma |= {stages for load, stages in added.stages.items() if load.tile in self._by_tma}

        def alignment(buffer: Buffer) -> int:
            if swizzle := swizzles.get(buffer):
                return swizzle.alignment
            return SHARED_ALIGNMENT if buffer in by_tma and buffer.scope == "shared" else 16

        threads = self._kernel.threads + (plan.producer.threads if plan.producer else 0)
        at_entry = registers_at_entry(threads, self._target)
        moved = plan.producer.registers if plan.producer else None
        needed = self._least + results + LEAST_OVERHEAD
        spare = (moved[0] if moved else at_entry) - needed

        def outcome(unhurried: bool, smallest: int) -> Outcome:
            offsets = pack(self._lifetimes_under(choices, added, unhurried), alignment, smallest)
            offsets |= {it.own_tile: offsets[it.tile] for it in in_place}
            blocks = 1 if moved else self._blocks(threads, extent(offsets), min(at_entry, held + USUAL_OVERHEAD))
            blocks = max(blocks, 1) if extent(offsets) <= self.shared_limit else 0
            return Outcome(choices, plan, swizzles, offsets, blocks, unhurried, spare)

        if not self._options.shared_reuse:
            return outcome(True, ALWAYS.stop)
        best = max((outcome(True, _WORTH_SHARING), outcome(False, _WORTH_SHARING)), key=lambda it: it.blocks)
        return best if best.blocks else outcome(False, 0)

    def _blocks(self, threads: int, shared_bytes: int, registers: int) -> int:
        return min(resident_blocks(self._target, threads, shared_bytes, registers).values())

    def _plan(self, choices: Choices, held: int) -> tuple[Plan, "_Added"]:
        added = _Added()
        prefetches: dict[Buffer, Buffer] = {}
        together: dict[tuple[Stmt, Stmt, int], list[StagedLoad]] = defaultdict(list)
        for load, (loader, depth) in choices.loads.items():
            if loader == "registers":
                prefetches[load.own_tile] = temporary(load.tile, "fragment", load.loop.extents)
                continue
            stages = added.stages[load] = replace(load.tile, shape=(as_index(depth), *load.tile.shape), internal=True)
            if loader == "cp.async":
                prefetches[load.own_tile] = stages
                continue
            tma = choices.multicast.get(load, TmaLoad(load.tma[0].src, load.tma[1])) if load.tma else None
            host = self._host_of(load, choices)
            together[host.uses[0], host.uses[-1], depth].append(StagedLoad(load.own_tile, stages, tma))
        pipelines = tuple(_pipeline(loads, depth) for (*_, depth), loads in together.items())
        added.barriers += (it for pipeline in pipelines for it in (pipeline.full, pipeline.empty))
        epilogues, rings = {}, dict[object, Buffer]()
        for result, depth in choices.epilogues.items():
            # Results that are each stored whole, from the first stage on, can take turns in the same stages.
            own = result.staging(depth)
            staging = own if result in choices.overlapped else rings.setdefault((own.dtype, own.shape), own)
            added.staging[result] = staging
            epilogue = Epilogue(result.destination.extents, result.map, staging, result in choices.overlapped)
            epilogues[result.destination.buffer] = epilogue
        producer = self._producer(pipelines, choices.copying_threads, held) if pipelines else None
        return Plan(producer, prefetches, None, choices.persistent, epilogues), added

    def _host_of(self, load: TileLoad, choices: Choices) -> TileLoad:
        """A small tile rides in the pipeline of a large one that is in use all around it, and needs no barriers."""
        spans = self._lifetimes.spans

        def can_host(other: TileLoad) -> bool:
            is_alike = other.block is load.block and choices.loads[other].stages == choices.loads[load].stages
            if not is_alike or other.tile.bytes < _SMALL_SHARE * load.tile.bytes:
                return False
            times = [spans[it].start for it in (load.loop, other.uses[0], load.uses[0], load.uses[-1], other.uses[-1])]
            return times == sorted(times)

        host = next(filter(can_host, choices.by_producer), None)
        return self._host_of(host, choices) if host else load

    def _producer(self, pipelines: tuple[Pipeline, ...], copying_threads: int, held: int) -> Producer:
        """It hands registers to the consumers if an even share is too few. Only a whole warpgroup can do that."""
        consumers, wanted = self._kernel.threads, held + USUAL_OVERHEAD
        at_entry = registers_at_entry(consumers + WARPGROUP, self._target)
        if at_entry > min(wanted, _MOST_CONSUMER_REGISTERS - 1):
            return Producer(pipelines, max(WARP, copying_threads), copying_threads)
        pool = at_entry * (consumers + WARPGROUP)
        kept = _PRODUCER_REGISTERS[: 1 if copying_threads else None]
        kept = kept if self._options.lean_producer else (*_MORE_PRODUCER_REGISTERS, *kept)
        offers = [max(at_entry, even_share(pool - it * WARPGROUP, consumers)) for it in kept]
        grown = next((offer for offer in offers if offer >= wanted), offers[-1])
        shrunk = min(at_entry, even_share(pool - grown * consumers, WARPGROUP))
        return Producer(pipelines, WARPGROUP, copying_threads, (grown, shrunk) if grown > at_entry else None)

    def _lifetimes_under(self, choices: Choices, added: "_Added", unhurried: bool) -> dict[Buffer, range]:
        spans = self._lifetimes.spans
        replaced: dict[Buffer, set[Stmt]] = defaultdict(set)
        own = dict.fromkeys(added.barriers, ALWAYS)
        for load, stages in added.stages.items():
            users = list(statements((load.loop, *load.uses)))
            replaced[load.tile].update(users)
            loops = (spans[it] for it in load.enclosing if isinstance(it, For | Loop))
            span = hull(*map(spans.__getitem__, users), *loops)
            is_early = (
                choices.loads[load].loader in BY_PRODUCER
            )  # it starts with the block, and runs on to the next tile
            own[stages] = span if not is_early else ALWAYS if choices.persistent else range(span.stop)
        for result, staging in added.staging.items():
            if result.tile_store:
                replaced[result.tile_store.src.buffer].update(statements((result.loop, result.tile_store)))
            is_repeated = choices.persistent or result.is_repeated
            span = ALWAYS if is_repeated else range(spans[result.loop].start, ALWAYS.stop)
            own[staging] = hull(span, own.get(staging, span))
        found = self._lifetimes.of_buffers(replaced, unhurried)
        if unhurried and choices.persistent:  # a TMA store runs on into the next tile
            found.update({buffer: ALWAYS for buffer, span in found.items() if span.stop == ALWAYS.stop})
        return found | own


@record(frozen=False)
class _Added:
    """The buffers that a plan puts in shared memory."""

    stages: dict[TileLoad, Buffer] = field(default_factory=dict)
    staging: dict[Result, Buffer] = field(default_factory=dict)
    barriers: list[Buffer] = field(default_factory=list)


def _pipeline(loads: list[StagedLoad], depth: int) -> Pipeline:
    name = loads[0].tile.name
    full, empty = (Buffer(f"{name}_{it}", indices(depth), UINT64, "barrier", internal=True) for it in ("full", "empty"))
    return Pipeline(tuple(loads), full, empty)
