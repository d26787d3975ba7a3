"""Chooses the plan. Each optimization that is legal is priced by the cost model, and kept if the SM has room for it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from pytile.analysis.cost.cycles import Work, work_of
from pytile.analysis.dependence import crosses_blocks
from pytile.analysis.handwritten import signals_by_hand
from pytile.errors import CompileError, Location
from pytile.ir.dtypes import BOOL
from pytile.ir.expressions import Var
from pytile.ir.function import Kernel
from pytile.ir.plan import TileOrder, TmaLoad
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import For, Gemm, Stmt, TileOp
from pytile.ir.walk import statements
from pytile.passes import remarks
from pytile.passes.place import Setting, contains
from pytile.passes.remarks import against_jumps, named
from pytile.passes.schedule.adoption import adopt
from pytile.passes.schedule.choices import Choices, Model, Outcome, Staging
from pytile.passes.schedule.late_stores import only_multiplies
from pytile.passes.schedule.loads import NO_MAINLOOP, TileLoad, tile_loads
from pytile.passes.schedule.results import Result, results
from pytile.passes.schedule.tile_order import UNGROUPED, Grid
from pytile.passes.schedule.warp_specialization import against_specialization, laid_out_for
from pytile.passes.tma import CLUSTER_SIZE, Obstacle, half_of, tensor_map
from pytile.targets.matrices import WARP, WARPGROUP
from pytile.targets.occupancy import resident_blocks

_MOST_STAGES = 8  # more hide no more latency
_MOST_PREFETCHED_BYTES = 256  # in the registers of each thread
_WORTH_SHARING = 16384  # bytes that the blocks of a cluster have in common in an iteration
_L2_BOUND = 28  # bytes that an SM loads in a cycle, from which on L2's bandwidth limits a loop
_STAGING_BYTES = 4096  # for each warp's subtiles
_ENOUGH_THREADS = 2 * WARPGROUP  # on an SM, so that one warpgroup's waits leave another at work


def plan_schedule(kernel: Kernel, setting: Setting) -> Kernel:
    planner = _Planner(kernel, setting)
    # In order of worth, since each may take the room that the next needs.
    planner.choose_prefetches()
    planner.choose_epilogues()
    planner.choose_producer()
    planner.choose_neighbours()
    planner.choose_persistence()
    planner.choose_side_loads()
    order = planner.choose_tile_order()
    planner.choose_epilogue_overlap()
    planner.choose_depths()
    return planner.finish(order)


class _Planner:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self._kernel, self._setting, self._options, self._target = kernel, setting, setting.options, setting.target
        self._model, self._grid = Model(kernel, setting), Grid(kernel, setting)
        self._loads = tile_loads(kernel, setting, self._model.registers.liveness)
        self._in_mainloops = [load for load in self._loads if load.mainloop]
        self._best = self._model.price(Choices())
        self._prefetch_obstacles: dict[TileLoad, str] = {}

    @property
    def _choices(self) -> Choices:
        return self._best.choices

    def _attempt(self, choices: Choices, keeps_occupancy: bool = True) -> str | None:
        """Takes the choices, or says what they would cost."""
        new, old = self._model.price(choices), self._best
        if not new.blocks and (old.blocks or new.shared_bytes > old.shared_bytes):
            return f"it would take {new.shared_bytes:,} bytes of shared memory, of {self._model.shared_limit:,}"
        if new.spare_registers < min(0, old.spare_registers) and keeps_occupancy:
            return f"each thread would need {-new.spare_registers} more registers than it can have"
        is_crowded = new.blocks < old.blocks and new.blocks * self._kernel.threads < _ENOUGH_THREADS
        if keeps_occupancy and is_crowded and not self._grid.fits_one_wave:
            return f"the blocks that an SM holds would fall from {old.blocks} to {new.blocks}"
        self._best = new
        return None

    def _attempt_if_free(self, choices: Choices) -> bool:
        """Takes choices of small worth, if they use only memory that would lie idle."""
        new, old = self._model.price(choices), self._best
        if is_free := new.blocks >= max(old.blocks, 1) and new.is_unhurried >= old.is_unhurried:
            self._best = new
        return is_free

    def _remark(self, optimization: Optimization, location: Location | None, obstacle: str | None, gain: str) -> None:
        if obstacle:
            remarks.declined(optimization, location, obstacle)
        else:
            remarks.applied(optimization, location, gain)

    def choose_prefetches(self) -> None:
        """These are the stages that the author asked for. It is an error if those of T.copy do not fit."""
        by_loop: dict[Stmt, list[TileLoad]] = defaultdict(list)
        for load in sorted(self._in_mainloops, key=lambda it: len(it.enclosing)):
            # Groups of cp.async complete in order, so an inner loop's waits would end the outer loop's loads too.
            is_nested = any(it in by_loop for it in load.enclosing[:-1])
            obstacle = load.against_prefetch or ("an outer loop prefetches" if is_nested else None)
            if obstacle := obstacle or (None if self._options.prefetch or self._target.has_cp_async else SWITCHED_OFF):
                self._prefetch_obstacles[load] = obstacle
            else:
                by_loop[load.enclosing[-1]].append(load)
        chosen = {}
        for loads in by_loop.values():
            for load, held in zip(loads, accumulate(it.tile.bytes for it in loads), strict=True):
                if self._target.has_cp_async:
                    chosen[load] = Staging("cp.async", _stages(load))
                elif held <= _MOST_PREFETCHED_BYTES * load.place.threads:
                    chosen[load] = Staging("registers", 1)
                else:
                    self._prefetch_obstacles[load] = f"each thread would hold over {_MOST_PREFETCHED_BYTES} bytes"
        self._best = self._model.price(Choices(chosen)) if chosen else self._best
        if chosen and not self._best.blocks:
            # A schedule by hand has its own budget of shared memory.
            is_plain = not signals_by_hand(self._kernel.body)
            required = {load: staging for load, staging in chosen.items() if load.loop.is_copy and is_plain}
            self._prefetch_obstacles |= dict.fromkeys(chosen, "its stages would not fit in shared memory")
            self._best = self._model.price(Choices(required))

    def choose_epilogues(self) -> None:
        found = results(self._kernel, self._setting, self._model.registers.liveness)
        obstacle = found and self._attempt(
            replace(self._choices, epilogues={it: _depth(it, _STAGING_BYTES) for it in found}), False
        )
        for result in found:
            gain = "each warp stores its own subtiles, and waits for no other"
            self._remark(Optimization.TMA_EPILOGUE, result.loop.location, obstacle or None, gain)

    def choose_producer(self) -> None:
        if not (self._in_mainloops and self._target.has_tma):
            return
        location = self._kernel.location
        if obstacle := against_specialization(self._kernel, self._setting):
            return remarks.declined(Optimization.WARP_SPECIALIZATION, location, obstacle)
        by_tma = {load: Staging("tma", _stages(load)) for load in self._in_mainloops if load.tma}
        if by_tma and (obstacle := self._attempt(self._choices.loading(by_tma), keeps_occupancy=False)):
            return remarks.declined(Optimization.WARP_SPECIALIZATION, location, obstacle)
        others = [load for load in self._in_mainloops if load.against_tma]
        against_copying = self._choose_copying(others) if others else None
        for load in (it for it in self._in_mainloops if not it.tma):
            if load.against_tma:
                remarks.declined(Optimization.TMA, load.loop.location, load.against_tma)
            obstacle = load.against_producer or against_copying
            self._remark(
                Optimization.WARP_SPECIALIZATION, load.loop.location, obstacle, "the producer's threads copy it"
            )
        if by_tma:
            remarks.applied(Optimization.WARP_SPECIALIZATION, location, "a producer loads the mainloop's tiles by TMA")

    def _choose_copying(self, loads: Sequence[TileLoad]) -> str | None:
        """Gives gathers and narrow copies to the fewest producer threads that keep up with the consumers."""
        by_loop: dict[For, list[TileLoad]] = defaultdict(list)
        for load in loads:
            by_loop[_mainloop(load)].append(load)
        is_asynchronous = any(isinstance(it, Gemm) and it.is_async for it in statements(tuple(by_loop)))
        if not self._options.tma:
            return "TMA is switched off"
        if not (self._choices.by_producer or is_asynchronous):
            return "TMA can load nothing, and no asynchronous gemm would leave the consumers idle"
        for threads in (WARP, WARPGROUP):
            if all(self._keeps_up(loop, own, threads) for loop, own in by_loop.items()):
                choices = self._choices.loading({it: Staging("producer threads", _stages(it)) for it in loads})
                return self._attempt(replace(choices, copying_threads=threads))
        return "a producer warpgroup would take longer over the copy than the consumers over an iteration"

    def _keeps_up(self, loop: For, loads: Sequence[TileLoad], threads: int) -> bool:
        copying = work_of(tuple(laid_out_for(it.loop, it.place, threads) for it in loads), self._target)
        rest = self._consumers_work(loop)
        return copying.serial_cycles <= max(rest.tensor_cycles, rest.issue_cycles(self._kernel.threads, self._target))

    def _consumers_work(self, loop: For) -> Work:
        """In one iteration, beside its loads."""
        loads = {it.loop for it in self._loads}
        return work_of(tuple(it for it in loop.body if it not in loads), self._target)

    def choose_neighbours(self) -> None:
        """A second block hides a load as well as a second stage does, and all of a lone warpgroup's other waits too."""
        old, stages = self._best, set(self._choices.loads.values())
        if stages != {Staging("cp.async", 2)} or old.blocks * self._kernel.threads >= _ENOUGH_THREADS:
            return
        if not (self._target.has_tma and self._options.more_stages) or signals_by_hand(self._kernel.body):
            return
        new = self._model.price(replace(self._choices, loads={}))
        if new.blocks >= 2 * old.blocks > 0 and self._grid.fewest_blocks >= new.blocks * self._target.sm_count:
            cause = f"without its second stage, an SM holds {new.blocks} blocks in place of {old.blocks}"
            self._prefetch_obstacles |= dict.fromkeys(self._choices.loads, cause)
            self._best = new

    def choose_persistence(self) -> None:
        if not self._in_mainloops or not self._target.has_tma:
            return
        obstacle = (
            (None if self._options.persistent else SWITCHED_OFF)
            or (None if self._choices.by_producer else "there is no producer to load the next tile")
            or self._grid.against_reordering
            or self._grid.against_persistence
            or self._against_restarting()
            or self._attempt_with_fewer_stages(replace(self._choices, persistent=True))
        )
        gain = "the producer loads the next tile during the epilogue of the last"
        self._remark(Optimization.PERSISTENT, self._kernel.location, obstacle, gain)

    def _attempt_with_fewer_stages(self, choices: Choices) -> str | None:
        """Loads that L2 holds need few stages, so those give way to the tiles that a persistent block keeps apart."""
        if (obstacle := self._attempt(choices)) and self._grid.in_even_waves and choices.persistent:
            fewer = {load: it._replace(stages=it.stages - (it.stages > 2)) for load, it in choices.loads.items()}
            return self._attempt(choices.loading(fewer))
        return obstacle

    def _against_restarting(self) -> str | None:
        is_prefetched = len(self._choices.by_producer) < len(self._choices.loads)
        cause = "the consumers' own prefetch would restart with each tile, so the producer could not run ahead"
        return cause if is_prefetched else None

    def choose_side_loads(self) -> None:
        """A tile that is loaded again and again beside a mainloop, as attention's queries are in a persistent block."""
        loads = []
        for load in (it for it in self._loads if self._target.has_tma and not it.mainloop):
            if cause := self._against_side_load(load) or load.against_producer or load.against_tma:
                remarks.declined(Optimization.TMA, load.loop.location, cause)
            else:
                loads.append(load)
        once = self._choices.loading(dict.fromkeys(loads, Staging("tma", 1)))
        obstacle = self._attempt_with_fewer_stages(once) if loads else None
        if loads and not obstacle:
            self._attempt_if_free(self._choices.loading(dict.fromkeys(loads, Staging("tma", 2))))
        for load in loads:
            gain = "the producer loads it while the consumers finish the last tile"
            self._remark(Optimization.WARP_SPECIALIZATION, load.loop.location, obstacle, gain)

    def _against_side_load(self, load: TileLoad) -> str | None:
        if not self._choices.by_producer:
            return "only a producer loads by TMA, and there is none" if self._in_mainloops else NO_MAINLOOP
        if loops := [it for it in load.enclosing if isinstance(it, For)]:
            is_fed = any(loops[-1] in it.enclosing for it in self._choices.by_producer)
            return None if is_fed else f"{named(loops[-1])} holds no mainloop that the producer feeds"
        return None if self._choices.persistent else "the blocks are not persistent, so no work could hide this load"

    def choose_tile_order(self) -> TileOrder | None:
        hint, location, persistent = self._kernel.rasterization, self._kernel.location, self._choices.persistent
        by_tma = [load for load in self._choices.by_producer if load.tma]
        shared = [self._grid.shared_loads(by_tma, axis) for axis in (0, 1)]
        sizes = [sum(load.tile.bytes for load in loads) for loads in shared]
        obstacle = self._grid.against_reordering or (None if self._options.block_order else SWITCHED_OFF)
        order = None
        if persistent and (order := self._grid.in_even_waves):
            remarks.applied(Optimization.BLOCK_ORDER, location, "tiles with equal mainloops run together")
            remarks.declined(Optimization.MULTICAST, location, "neighbouring blocks may have unequal mainloops")
            return order
        if not obstacle and (order := self._grid.longest_first()):
            remarks.applied(Optimization.BLOCK_ORDER, location, "the tiles with the longest mainloops start first")
            remarks.declined(Optimization.MULTICAST, location, "neighbouring blocks have unequal mainloops")
        elif not obstacle and any(sizes):
            obstacles = [self._against_multicast(axis, shared[axis]) for axis in (0, 1)]
            is_even = [self._setting.facts.multiple(it) % CLUSTER_SIZE == 0 for it in self._kernel.grid]
            fast = max((0, 1), key=lambda it: (not obstacles[it], not obstacles[it] and is_even[it], sizes[it], it))
            order = self._grid.in_groups(fast, sizes)
            remarks.applied(Optimization.BLOCK_ORDER, location, "blocks that load the same tiles run together")
            gain = f"clusters of two blocks share {sizes[fast]:,} bytes of each iteration's loads"
            self._remark(Optimization.MULTICAST, location, obstacles[fast] or self._share(shared[fast]), gain)
            if self._choices.multicast and not is_even[fast]:
                order = replace(order, is_paired=Var("is_paired", BOOL))
        elif self._choices.by_producer or (hint and obstacle):
            obstacle = obstacle or "neighbouring blocks load no tile in common"
            remarks.declined(Optimization.BLOCK_ORDER, location, obstacle)
            remarks.declined(Optimization.MULTICAST, location, obstacle)
        if not order and hint and not self._grid.against_reordering:
            order = TileOrder((int(hint.order == "row"),), int(hint.order != "row"), hint.group_size)
        if persistent:
            return replace(order or TileOrder((0,), 1, UNGROUPED), staggered=bool(self._grid.branching_axes))
        return order

    def _against_multicast(self, axis: int, loads: Sequence[TileLoad]) -> str | None:
        """The two blocks wait for each other at each stage, which only large tiles and several waves repay."""
        if not self._options.multicast:
            return SWITCHED_OFF
        if not self._target.has_wgmma:
            return f"it is not known to pay on {self._target}"
        if not self._choices.persistent:
            return "it pays only for persistent blocks"
        if (shared_bytes := sum(load.tile.bytes for load in loads)) < _WORTH_SHARING:
            return f"two blocks have only {shared_bytes:,} bytes of an iteration's loads in common"
        if not any(isinstance(it, Gemm) and it.is_wgmma for it in statements(tuple(map(_mainloop, loads)))):
            return "it pays only for a mainloop of WGMMA"
        if (rate := max(map(self._load_rate, map(_mainloop, loads)))) < _L2_BOUND:
            return f"the mainloop loads only about {rate:.0f} bytes a cycle, which L2 can supply"
        return "two neighbouring blocks may take different branches" if axis in self._grid.branching_axes else None

    def _load_rate(self, loop: For) -> float:
        work = self._consumers_work(loop)
        cycles = work.tensor_cycles + work.issue_cycles(self._kernel.threads, self._target)
        return sum(load.tile.bytes for load in self._loads if load.mainloop is loop) / max(cycles, 1)

    def _share(self, loads: Sequence[TileLoad]) -> str | None:
        halves = {}
        for load in loads:
            if load.tma and (half := half_of(load.tma[0], Var("rank") % CLUSTER_SIZE)):
                with suppress(Obstacle):
                    found = tensor_map(half, self._kernel.swizzles.get(load.tile), load.place)
                    halves[load] = TmaLoad(load.tma[0].src, found, multicast=True)
        return self._attempt(replace(self._choices, multicast=halves)) if halves else "TMA cannot load half of a tile"

    def choose_epilogue_overlap(self) -> None:
        for result in self._choices.epilogues:
            obstacle = self._against_overlapping(result) or self._attempt(
                replace(self._choices, overlapped=self._choices.overlapped | {result})
            )
            gain = "the result stays in registers, and is stored during the next tile's mainloop"
            self._remark(Optimization.LATE_STORES, result.loop.location, obstacle, gain)

    def _against_overlapping(self, result: Result) -> str | None:
        if not self._options.late_stores:
            return SWITCHED_OFF
        if not self._choices.persistent:
            return "the blocks are not persistent"
        if result.destination.buffer.dtype.bits > 16:
            return "a result of 32 bits would take as many registers as its accumulator"
        if cause := self._against_hiding(result):
            return cause
        if self._grid.branching_axes:
            return "a branch depends on the block, so the tiles are staggered, and a wave may give a block no result"
        if (blocks := self._best.blocks) > 1:
            # The device compiler may take more registers, and `explain` then shows a lower occupancy.
            return f"by the registers estimated before the build, {blocks} blocks on an SM hide each other's epilogues"
        return None

    def _against_hiding(self, result: Result) -> str | None:
        """The stores go into an earlier mainloop that only multiplies. Both must run once for each tile."""
        if result.enclosing:
            return f"the result is stored inside {named(result.enclosing[-1])}"
        loaded = {load.loop for load in self._choices.by_producer}
        earlier = self._kernel.body[: self._kernel.body.index(result.loop)]
        if any(only_multiplies(it, loaded) for it in earlier):
            return None
        mainloops = {load.mainloop for load in self._in_mainloops}
        last = next((it for it in reversed(earlier) if not mainloops.isdisjoint(statements((it,)))), None)
        if last is None:
            return "no mainloop comes before it"
        if not isinstance(last, For) or last not in mainloops:
            return f"the mainloop is inside {named(last)}"
        return against_jumps(last) or _other_work(last, loaded)

    def choose_depths(self) -> None:
        """Spends the shared memory that no other block could use."""
        by_loop: dict[For, list[TileLoad]] = defaultdict(list)
        for load in (it for it in self._choices.loads if it.mainloop and self._target.has_tma):
            by_loop[_mainloop(load)].append(load)
        room = self._model.shared_limit - self._best.shared_bytes
        deeper, notes = dict[TileLoad, Staging](), dict[For, str]()
        for loop, loads in by_loop.items():
            stage_bytes = sum(load.tile.bytes for load in loads) + 16 * len(loads)  # with its barriers
            wanted = min(_MOST_STAGES, loads[0].place.facts.bounds(loop.extent).high // 2)
            if obstacle := self._against_deepening(loop, wanted, room // stage_bytes):
                remarks.declined(Optimization.MORE_STAGES, loop.location, obstacle)
                continue
            stages = min(wanted, loop.stages + room // stage_bytes)
            room -= (stages - loop.stages) * stage_bytes
            deeper |= {load: self._choices.loads[load]._replace(stages=stages) for load in loads}
            notes[loop] = f"each block has an SM to itself, with room for {stages} stages"
        obstacle = self._attempt(self._choices.loading(deeper)) if deeper else None
        for loop, gain in notes.items():
            self._remark(Optimization.MORE_STAGES, loop.location, obstacle, gain)
        if self._choices.epilogues and self._choices.by_producer and self._best.blocks == 1:
            for most in (2 * _STAGING_BYTES, 3 * _STAGING_BYTES // 2):
                if self._attempt_if_free(
                    replace(self._choices, epilogues={it: _depth(it, most) for it in self._choices.epilogues})
                ):
                    break

    def _against_deepening(self, loop: For, wanted: int, affordable: int) -> str | None:
        if not self._options.more_stages:
            return SWITCHED_OFF
        if loop.stages < 2:
            return "the loop has one stage"
        if wanted <= loop.stages:
            is_deep = loop.stages >= _MOST_STAGES
            return f"over {_MOST_STAGES} hide no more latency" if is_deep else "the loop is too short to fill more"
        if cause := self._grid.against_one_wave:
            return cause
        if crosses_blocks(*self._kernel.body):
            return "blocks that wait for each other must all fit at once, on a smaller GPU too"
        return None if affordable > 0 else "no shared memory is spare"

    def finish(self, order: TileOrder | None) -> Kernel:
        # The model's own limit leaves spare room for tensor memory's barriers, which is no cause to refuse a kernel.
        if self._best.shared_bytes > self._target.shared_bytes:
            raise _too_much_shared_memory(self._best, self._kernel, self._setting)
        for load in self._in_mainloops:
            if (staging := self._choices.loads.get(load)) is None:
                remarks.declined(Optimization.PREFETCH, load.loop.location, self._prefetch_obstacles[load])
            elif load not in self._choices.by_producer:
                manner = "into registers" if staging.loader == "registers" else "by cp.async"
                remarks.applied(Optimization.PREFETCH, load.loop.location, f"the threads load ahead, {manner}")
        blocks = self._best.blocks
        if not contains(Gemm, self._kernel):  # it is enough that a second block runs while the first waits
            blocks = min(2, *resident_blocks(self._target, self._kernel.threads, self._best.shared_bytes).values())
        plan = replace(self._best.plan, tile_order=order, blocks=0 if self._grid.fits_one_wave else blocks)
        return adopt(self._kernel, replace(self._best, plan=plan))


def _mainloop(load: TileLoad) -> For:
    assert load.mainloop
    return load.mainloop


def _other_work(loop: For, loads: Collection[Stmt]) -> str:
    """Why a mainloop does more than start asynchronous gemms."""
    for stmt in loop.body:
        if isinstance(stmt, Gemm) and not stmt.is_async:
            return f"{named(stmt)} is not asynchronous"
        work = (it for it in statements((stmt,)) if isinstance(it, TileOp) and it not in loads)
        if not isinstance(stmt, Gemm) and any(work):
            return f"the mainloop's threads are busy with {named(stmt)}"
    return "the mainloop has no gemm"


def _stages(load: TileLoad) -> int:
    return _mainloop(load).stages


def _depth(result: Result, most_bytes: int) -> int:
    """One that divides the count of subtiles, so that each result starts at the first stage."""
    most = most_bytes * result.warps // result.staging(1).bytes
    return max(n for n in range(1, most + 1) if result.subtiles % n == 0)


def _too_much_shared_memory(outcome: Outcome, kernel: Kernel, setting: Setting) -> CompileError:
    rows = [
        f"    {buffer.bytes:>9,}  {buffer.name}: {' x '.join(map(str, buffer.static_shape))} of {buffer.dtype}"
        for buffer in sorted(outcome.offsets, key=lambda buffer: -buffer.bytes)
    ]
    target = setting.target
    return CompileError(
        f"the kernel needs {outcome.shared_bytes:,} bytes of shared memory, and {target} has {target.shared_bytes:,}",
        "\n".join(["use smaller tiles or fewer stages. The bytes of each buffer, stages included:", *rows]),
        kernel.location,
    )
