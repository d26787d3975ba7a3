"""Puts a barrier between statements whose threads' accesses may conflict, and around an acquire or a release.

Parallel loops need none if they reach each element from the same thread, and only a warp's if from the same warp.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from pytile.analysis.dependence import IN_MEMORY, Dependences
from pytile.analysis.handwritten import signals_by_hand
from pytile.analysis.uniformity import Uniformity
from pytile.ir.effects import own_accesses
from pytile.ir.function import Kernel
from pytile.ir.intrinsics import UNORDERED, Ordering
from pytile.ir.records import record
from pytile.ir.statements import (
    Access,
    Atomic,
    Block,
    For,
    If,
    Loop,
    NamedBarrier,
    Parallel,
    ProxyFence,
    Split,
    Stmt,
    Sync,
    TileOp,
    TmaCopy,
    Wait,
)
from pytile.ir.walk import blocks, is_collective, jumps, map_blocks, statements
from pytile.passes.place import Place, Setting
from pytile.passes.sharing import passed_between_threads
from pytile.passes.synchronize.owners import ANYONE, Owner, Owners, find_owners


@record()
class _Touch:
    access: Access
    group: range
    by_tile: bool  # a tile operation makes it, so nothing is known of which thread does
    ended: bool = False  # a wait saw it end; it started earlier
    ordering: Ordering = UNORDERED  # of an atomic that hands data over
    owner: Owner = ANYONE
    is_ordered_in_warp: bool = False  # a warp's barrier has followed it
    ordered_among: range = range(0)  # a barrier of only these threads has followed it


Pending = frozenset[_Touch]  # since the last barrier


def place_barriers(kernel: Kernel, setting: Setting) -> Kernel:
    placer = _Placer(kernel, setting)
    return replace(kernel, body=placer.place(kernel.body, setting.enter(kernel), frozenset())[0])


def _is_ordered_atomic(stmt: Stmt) -> bool:
    return isinstance(stmt, Atomic) and stmt.order != "relaxed"


def _own_touches(stmt: Stmt, group: range, by_tile: bool = False, deferred: bool = False) -> Iterator[_Touch]:
    is_wait = isinstance(stmt, Wait)
    for access in own_accesses(stmt) if not isinstance(stmt, Parallel) else ():
        if access.buffer.scope in ("shared", "global", "tmem"):
            late = access.deferred or (deferred and (access.writes or access.buffer.scope == "global"))
            ordering = stmt.ordering() if access.mode == "atomic" and _is_ordered_atomic(stmt) else UNORDERED
            yield _Touch(replace(access, deferred=late, whole=False), group, by_tile or is_wait, is_wait, ordering)


def _touches(
    stmt: Stmt, group: range, owners: Owners, by_tile: bool = False, deferred: bool = False
) -> Iterator[_Touch]:
    by_tile |= isinstance(stmt, TmaCopy) or (isinstance(stmt, TileOp) and not isinstance(stmt, Split))
    deferred |= isinstance(stmt, Parallel) and stmt.deferred
    yield from _own_touches(stmt, group, by_tile, deferred)
    groups = (
        (range(stmt.boundary, group.stop), range(group.start, stmt.boundary))
        if isinstance(stmt, Split)
        else (group, group)
    )
    for block, inner_group in zip(blocks(stmt), groups, strict=False):
        for inner in block:
            for touch in _touches(inner, inner_group, owners, by_tile, deferred):
                owner = owners.get((stmt, touch.access.buffer, touch.access.writes))
                yield replace(touch, owner=owner) if owner else touch


def _within(touch: _Touch, group: range) -> bool:
    return touch.group[0] in group and touch.group[-1] in group


def _ordered_among(group: range, touches: Pending) -> Pending:
    """A thread group's barriers order its touches for nobody else."""
    return frozenset(replace(it, ordered_among=group) for it in touches if _within(it, group))


class _Placer:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self._dependences, self._uniformity = Dependences(kernel, setting.may_overlap), Uniformity(kernel)
        self._automatic, self._by_hand = setting.options.barriers, signals_by_hand(kernel.body)
        self._exchanged = passed_between_threads(kernel.body, setting.enter(kernel), self._uniformity, ("global",))
        owners = find_owners(kernel, setting)
        self._touches = cache(lambda stmt, group: frozenset(_touches(stmt, group, owners)))
        # Without these, each level of a loop nest would multiply the work.
        self._open: dict[tuple[Stmt, range], bool] = {}
        self._placed: dict[tuple[Stmt, range, Pending], tuple[Stmt, Pending]] = {}

    def place(self, block: Block, place: Place, pending: Pending) -> tuple[Block, Pending]:
        result: list[Stmt] = []
        for stmt in block:
            if (stmt, place.group) not in self._open:
                self._open[stmt, place.group] = self._is_open(stmt, place)
            is_open = self._open[stmt, place.group]
            conflicts = self._conflicts(pending, stmt, place.group)
            if conflicts and is_open and self._has_its_own(stmt, place, pending):
                conflicts = {}
            needed = not all(conflicts.values())
            if not self._automatic and result and _passes_a_tile(result[-1], stmt, place.group):
                result += [ProxyFence(False, location=stmt.location)] if isinstance(stmt, TmaCopy) else []
                needed = True
            if needed:
                result.append(Sync(location=stmt.location))
            elif conflicts:
                result.append(Sync("warp", threads=max(it.owner.threads for it in conflicts), location=stmt.location))
                pending = pending.difference(conflicts) | {replace(it, is_ordered_in_warp=True) for it in conflicts}
            is_named = isinstance(stmt, NamedBarrier) and stmt.waits and stmt.count >= place.threads
            if needed or is_named or isinstance(stmt, Sync):
                pending = frozenset(touch for touch in pending if not _within(touch, place.group))
            if is_open:
                placed, pending = self._place_inside(stmt, place, pending)
                result.append(placed)
            else:
                result.append(stmt)
                pending |= self._left_by(stmt, place.group)
            place = place.after(stmt)
        return tuple(result), pending

    def _left_by(self, stmt: Stmt, group: range) -> Pending:
        """What is still to be ordered after a statement. What it only started is left to a wait."""
        return frozenset(touch for touch in self._touches(stmt, group) if not touch.access.deferred)

    def _place_inside(self, stmt: Stmt, place: Place, pending: Pending) -> tuple[Stmt, Pending]:
        if (key := (stmt, place.group, pending)) not in self._placed:
            if pending and isinstance(stmt, For | Loop):  # what it leaves by itself is nearly always all that it will
                pending |= _carried(stmt, self._place_inside(stmt, place, frozenset())[1])
            self._placed[key] = self._settle(stmt, place, pending | set(_own_touches(stmt, place.group)))
        return self._placed[key]

    def _settle(self, stmt: Stmt, place: Place, pending: Pending) -> tuple[Stmt, Pending]:
        while True:
            arms = [self.place(*arm, pending) for arm in zip(blocks(stmt), place.inside(stmt), strict=True)]
            left = frozenset().union(*(arm[1] for arm in arms))
            if isinstance(stmt, Split):
                # What one arm has ordered stays so, though the other never saw that.
                ordered = {it for it in pending if not all(it in arm[1] for arm in arms)}
                made = self._left_by(stmt, place.group)
                left -= ordered - made
                for inner, (_, open_in_arm) in zip(place.inside(stmt), arms, strict=True):
                    left |= _ordered_among(inner.group, (pending | made) - open_in_arm)
            if not isinstance(stmt, For | Loop):
                break
            left |= pending | (self._left_by(stmt, place.group) if jumps(*stmt.body) else frozenset())
            if (carried := _carried(stmt, left)) <= pending:
                break
            pending |= carried
        bodies = (arm[0] for arm in arms)
        return map_blocks(stmt, lambda _: next(bodies)), left

    def _has_its_own(self, stmt: Stmt, place: Place, pending: Pending) -> bool:
        """Whether the barriers that it needs anyway also order what came before."""
        alone = map_blocks(stmt, lambda _: ())
        if any(isinstance(inner, Split) for inner in statements((stmt,))) or self._conflicts(
            pending, alone, place.group
        ):
            return False
        placed = self._place_inside(stmt, place, pending)[0], self._place_inside(stmt, place, frozenset())[0]
        return len({tuple(isinstance(it, Sync) and it.reach for it in statements((one,))) for one in placed}) == 1

    def _is_open(self, stmt: Stmt, place: Place) -> bool:
        """Whether barriers can go inside it, and may be needed there."""
        if not isinstance(stmt, If | For | Loop | Split) or stmt in self._uniformity.divergent:
            return False
        if is_collective(stmt) or signals_by_hand((stmt,)) or any(map(_is_ordered_atomic, statements((stmt,)))):
            return True
        is_apart = isinstance(stmt, For) and stmt.independent
        return not is_apart and bool(passed_between_threads((stmt,), place, self._uniformity))

    def _conflicts(self, pending: Pending, stmt: Stmt, group: range) -> dict[_Touch, bool]:
        """The touches that must be ordered before it, and for each, whether a warp's barrier will do."""
        earlier = [touch for touch in pending if _within(touch, group)]
        later = [touch for touch in self._touches(stmt, group) if not touch.ended] if earlier else ()
        found: dict[_Touch, bool] = {}
        for a, b in ((a, b) for a in earlier for b in later if self._needs_barrier(group, a, b)):
            is_alike = a.access.buffer is b.access.buffer and a.group == b.group == group
            owner = a.owner.common(b.owner) if is_alike else ANYONE
            if owner is ANYONE:
                return {a: False}
            if owner.thread is None and not a.is_ordered_in_warp:
                found[a] = True
        return found

    def _needs_barrier(self, group: range, first: _Touch, second: _Touch) -> bool:
        if _within(second, first.ordered_among):
            return False
        a, b = first.access, second.access
        is_own = group in (first.group, second.group)
        # Thread groups that signal each other order themselves, as do those that conflict only by atomics.
        if not is_own and (first.group == second.group or self._by_hand or a.mode == b.mode == "atomic"):
            return False
        if is_own and self._automatic and _hand_over(first, second):
            return True
        if not self._dependences.conflict(a, b):
            return False
        if a.buffer is not b.buffer and a.buffer.scope != "global":  # the compiler put them on the same bytes
            return True
        is_seen = a.buffer.scope == "shared" or first.by_tile or second.by_tile or a.buffer in self._exchanged
        return is_seen and (self._automatic or a.buffer.internal)


def _is_tile_copy(stmt: Stmt) -> bool:
    return (isinstance(stmt, Parallel) and stmt.is_copy) or (isinstance(stmt, TmaCopy) and not stmt.by_hand)


def _passes_a_tile(first: Stmt, second: Stmt, group: range) -> bool:
    """Whether a copy reads what the copy just before it stored in shared memory.

    The compiler chooses which thread copies what, so this needs a barrier even if the author places the others.
    """
    if not (_is_tile_copy(first) and _is_tile_copy(second)):
        return False
    stored = {it.access.buffer for it in _touches(first, group, {}) if it.access.writes and not it.access.deferred}
    loaded = {it.access.buffer for it in _touches(second, group, {}) if not it.access.writes}
    return any(buffer.scope == "shared" for buffer in stored & loaded)


def _hand_over(first: _Touch, second: _Touch) -> bool:
    """One thread's acquire speaks for all its group's later accesses, and its release for the earlier."""
    pairs = (first.ordering.acquires, second.access), (second.ordering.releases, first.access)
    is_other = first.access.buffer is not second.access.buffer
    return any(
        orders and data.buffer.scope in IN_MEMORY and (is_other or data.mode != "atomic") for orders, data in pairs
    )


def _carried(loop: For | Loop, left: Pending) -> Pending:
    """Independent iterations, such as a persistent block's tiles, conflict only in shared memory."""
    is_apart = isinstance(loop, For) and loop.independent
    return frozenset(it for it in left if not (is_apart and it.access.buffer.scope == "global"))
