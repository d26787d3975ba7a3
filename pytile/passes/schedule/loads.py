"""Finds the loads of shared tiles that may run ahead of their use, and who could make them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from pytile.analysis.dependence import Dependences, acquires, waits_for_other_blocks
from pytile.analysis.handwritten import outlasts_itself
from pytile.analysis.uniformity import Uniformity
from pytile.ir.effects import exposed, own_accesses, touched, written
from pytile.ir.expressions import Buffer, Var
from pytile.ir.function import Kernel
from pytile.ir.liveness import Liveness
from pytile.ir.records import record
from pytile.ir.statements import Block, Copy, For, Gemm, If, Let, Loop, Parallel, Stmt, TensorMap, Wait
from pytile.ir.walk import blocks, bound_by, statements, variables
from pytile.passes.place import Place, Setting, visit
from pytile.passes.remarks import against_crossing, against_jumps, first_named, named
from pytile.passes.tma import Obstacle, as_copy, loaded_tile, tensor_map

NO_MAINLOOP = "only a producer loads by TMA, and that needs a T.Pipelined loop with stages"


@record(frozen=False, eq=False)
class TileLoad:
    loop: Parallel
    tile: Buffer
    place: Place
    enclosing: Block  # the loops and branches around it, outermost first
    block: Block  # that it stands in
    uses: Block  # the statements of its block from the first that sees the result to the last
    tma: tuple[Copy, TensorMap] | None = None
    # What stands in the way of each way to load it ahead.
    against_tma: str | None = None
    against_producer: str | None = None
    against_prefetch: str | None = None

    @cached_property
    def own_tile(self) -> Buffer:
        """Takes the tile's place for this load and its uses."""
        return replace(self.tile)

    @cached_property
    def mainloop(self) -> For | None:
        """The innermost pipelined loop around it."""
        return next((it for it in reversed(self.enclosing) if isinstance(it, For) and it.stages), None)


def tile_loads(kernel: Kernel, setting: Setting, liveness: Liveness) -> list[TileLoad]:
    everything = list(statements(kernel.body))
    if not any(map(loaded_tile, everything)):
        return []
    has_mainloop = any(isinstance(it, For) and it.stages for it in everything)
    barred = None if has_mainloop else NO_MAINLOOP
    return list(_Search(kernel, setting, liveness).within(kernel.body, setting.enter(kernel), (), barred))


class _Known:
    """Tells which values can be worked out early: those that need no unknown variable and no memory that changes."""

    def __init__(self) -> None:
        self._causes: dict[Var | Buffer, str] = {}  # what each unknown depends on, in words

    def lacks(self, stmt: Stmt) -> str | None:
        """What is unknown of the statement's own operands or, for a parallel loop, of all that it reads."""
        parts = list(statements((stmt,))) if isinstance(stmt, Parallel) else [stmt]
        needs: set[Var | Buffer] = {it.buffer for part in parts for it in own_accesses(part) if not it.writes}
        needs.update(*map(variables, parts))
        return min((self._causes[it] for it in needs if it in self._causes), default=None)

    def forget(self, buffers: Iterable[Buffer], why: str) -> None:
        for buffer in buffers:
            self._causes.setdefault(buffer, f"{buffer.name}, which {why}")

    def forget_names(self, names: Iterable[Var], cause: str) -> None:
        self._causes.update(dict.fromkeys(names, cause))

    def step_over(self, stmt: Stmt) -> None:
        if blocks(stmt):
            return
        if cause := self.lacks(stmt) if isinstance(stmt, Let) else f"the result of {named(stmt)}":
            self.forget_names(bound_by(stmt), cause)


class _Search:
    def __init__(self, kernel: Kernel, setting: Setting, liveness: Liveness) -> None:
        self._kernel, self._setting, self._liveness = kernel, setting, liveness
        self._dependences, self._uniformity = Dependences(kernel, setting.may_overlap), Uniformity(kernel)
        self._exposed = exposed(*kernel.body)
        lasting = list(filter(outlasts_itself, statements(kernel.body)))
        self._handed_out = touched(*lasting)
        self._not_only_to_wgmma = touched(*(it for it in lasting if not (isinstance(it, Gemm) and it.is_wgmma)))
        self._to_producer = known = _Known()
        used, changed = touched(*kernel.body), written(*kernel.body)
        known.forget_names([kernel.thread], "the thread index")
        known.forget((it for it in used if it.scope == "shared"), "is in the consumers' shared memory")
        known.forget((it for it in used if it.scope != "global"), "only the consumers hold")
        known.forget(changed, "the kernel writes")
        known.forget(self._dependences.with_aliases(changed), "may overlap a tensor that the kernel writes")

    def within(self, block: Block, place: Place, enclosing: Block, barred: str | None) -> Iterator[TileLoad]:
        """`barred` says why a producer could not follow the control flow to here."""
        loop = enclosing[-1] if enclosing else None
        ahead = self._known_ahead(loop) if isinstance(loop, For) and loop.stages else None
        for index, stmt in enumerate(block):
            if waits_for_other_blocks(stmt):  # the producer would not wait
                self._to_producer.forget(self._dependences.tensors, f"another block may write up to {named(stmt)}")
            if isinstance(stmt, Parallel):
                if (tile := loaded_tile(stmt)) and not stmt.deferred and not tile.internal:
                    load = TileLoad(stmt, tile, place, enclosing, block, self._uses(tile, block[index:]))
                    yield self._judged(load, ahead, barred)
            elif blocks(stmt) and any(map(loaded_tile, statements((stmt,)))):
                cause = barred or self._against_following(stmt)
                for inner, inside in zip(blocks(stmt), place.inside(stmt), strict=True):
                    yield from self.within(inner, inside, (*enclosing, stmt), cause)
            for known in filter(None, (self._to_producer, ahead)):
                known.step_over(stmt)
            place = place.after(stmt)

    def _known_ahead(self, loop: For) -> _Known:
        """Where the compiler adds no barriers, one of the author's in the loop may be what publishes earlier stores."""
        publishes = acquires(loop) and not self._setting.options.barriers
        changers = self._kernel.body if publishes else (loop,)
        known = _Known()
        known.forget(self._dependences.changed_by(*changers), "may change within the loop")
        return known

    def _against_following(self, control: Stmt) -> str | None:
        if not isinstance(control, If | For):
            return f"it is inside {named(control)}"
        if isinstance(control, For) and (cause := against_jumps(control)):
            return cause
        unknown = self._to_producer.lacks(control)
        return unknown and f"{named(control)} depends on {unknown}"

    def _uses(self, tile: Buffer, rest: Block) -> Block:
        """None, unless the first statement replaces the whole tile, and its contents are dead by the block's end."""
        last = next((at for at, stmt in enumerate(rest) if tile not in self._liveness.after[stmt]), 0)
        first = next((at for at in range(1, last + 1) if tile in touched(rest[at])), None)
        return () if first is None or tile in self._liveness.before[rest[0]] else rest[first : last + 1]

    def _judged(self, load: TileLoad, ahead: _Known | None, barred: str | None) -> TileLoad:
        if cause := self._against_staging(load):
            return replace(load, against_producer=cause, against_prefetch=cause)
        if load.tile in self._handed_out and not self._is_awaited(load):
            barred = barred or f"only the author's own waits tell when {load.tile.name} is free again"
        load.against_producer = barred or _against_running_ahead(load, self._to_producer)
        load.against_prefetch = self._against_prefetch(load, ahead)
        if load.place.target.has_tma and not load.against_producer:
            try:
                copy = as_copy(load.loop, load.place, self._uniformity)
                load.tma = copy, tensor_map(copy, self._kernel.swizzles.get(load.tile), load.place)
            except Obstacle as obstacle:
                load.against_tma = str(obstacle)
        return load

    def _is_awaited(self, load: TileLoad) -> bool:
        """Whether the tile's uses end in a wait for all of the author's WGMMA, so that it is free from then on."""
        last = load.uses[-1]
        ends_gemms = isinstance(last, Wait) and (last.unit, last.pending) == ("wgmma", 0)
        return ends_gemms and load.tile not in self._not_only_to_wgmma

    def _against_staging(self, load: TileLoad) -> str | None:
        name = load.tile.name
        if load.tile.root in self._exposed:
            return f"a view or a pointer shows the address of {name}"
        if load.tile in self._liveness.before[load.loop]:
            return f"it does not provably overwrite all of {name}"
        if not load.uses and load.tile not in self._liveness.after[load.loop]:
            return f"nothing uses what it loads into {name}"
        if not load.uses:
            scope = "iteration" if load.enclosing and isinstance(load.enclosing[-1], For | Loop) else "branch"
            return f"{name} is still needed after the {scope} that loads it"
        if other := first_named(load.uses, lambda it: loaded_tile(it) is load.tile):
            return f"{other} loads into {name} while it is in use"
        if load.place.threads < self._kernel.threads and self._groups[load.tile] != {load.place.group}:
            return f"other threads use {name} too"
        return None

    def _against_prefetch(self, load: TileLoad, ahead: _Known | None) -> str | None:
        if not (ahead and load.mainloop):
            return f"it is inside {named(load.enclosing[-1])}" if load.mainloop else "it is in no pipelined loop"
        if load.mainloop.stages < 2:
            return "the loop has one stage"
        return against_jumps(load.mainloop) or against_crossing(load.mainloop) or _against_running_ahead(load, ahead)

    @cached_property
    def _groups(self) -> dict[Buffer, set[range]]:
        """The thread groups that use each buffer."""
        found = defaultdict(set)
        for stmt, place in visit(self._kernel.body, self._setting.enter(self._kernel)):
            for access in own_accesses(stmt):
                found[access.buffer].add(place.group)
        return found


def _against_running_ahead(load: TileLoad, known: _Known) -> str | None:
    unknown = known.lacks(load.loop)
    return unknown and f"it depends on {unknown}"
