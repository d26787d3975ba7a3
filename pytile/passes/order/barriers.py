"""Puts a barrier between statements whose threads may meet on the same bytes, with a proxy fence where one is due."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytile.ir.effects import accesses, own_accesses
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    Access,
    Arrive,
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
from pytile.passes.schedule.by_hand import signals_by_hand
from pytile.passes.tables import keeps_to_own_elements
from pytile.passes.uniformity import Uniformity


@dataclass(frozen=True)
class _Touch:
    access: Access
    team: range
    by_tile: bool  # global memory is ordered only where a tile operation is involved
    ended: bool = False  # a wait saw it end; it started earlier
    fenced: bool = False


Pending = frozenset[_Touch]  # since the last barrier


def place_barriers(kernel: Kernel, setting: Setting) -> Kernel:
    placer = _Placer(kernel, setting)
    return replace(kernel, body=placer.place(kernel.body, setting.enter(kernel), frozenset())[0])


def _own_touches(stmt: Stmt, team: range, by_tile: bool = False, deferred: bool = False) -> Iterator[_Touch]:
    for access in own_accesses(stmt) if not isinstance(stmt, Parallel) else ():
        if access.buffer.scope in ("shared", "global", "tmem"):
            late = access.deferred or (deferred and (access.writes or access.buffer.scope == "global"))
            is_wait = isinstance(stmt, Wait)
            yield _Touch(replace(access, deferred=late, whole=False), team, by_tile or is_wait, ended=is_wait)


def _touches(stmt: Stmt, team: range, by_tile: bool = False, deferred: bool = False) -> Iterator[_Touch]:
    by_tile |= isinstance(stmt, TmaCopy) or (isinstance(stmt, TileOp) and not isinstance(stmt, Split))
    deferred |= isinstance(stmt, Parallel) and stmt.deferred
    yield from _own_touches(stmt, team, by_tile, deferred)
    teams = (
        (range(stmt.boundary, team.stop), range(team.start, stmt.boundary)) if isinstance(stmt, Split) else (team, team)
    )
    for block, inner_team in zip(blocks(stmt), teams, strict=False):
        for inner in block:
            yield from _touches(inner, inner_team, by_tile, deferred)


def _left_by(stmt: Stmt, team: range) -> Pending:
    """What is still to be ordered after a statement. What it only started is left to a wait."""
    return frozenset(touch for touch in _touches(stmt, team) if not touch.access.deferred)


def _within(touch: _Touch, team: range) -> bool:
    return touch.team[0] in team and touch.team[-1] in team


class _Placer:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self._offsets, self._may_overlap = kernel.offsets, setting.may_overlap
        self._automatic, self._by_hand = setting.options.barriers, signals_by_hand(kernel.body)
        self._divergent = Uniformity(kernel).divergent
        self._read_by_proxy = {it.buffer for it in accesses(*kernel.body) if it.by_proxy and not it.writes}

    def place(self, block: Block, place: Place, pending: Pending) -> tuple[Block, Pending]:
        result: list[Stmt] = []
        for stmt in block:
            is_open = self._is_open(stmt, place)
            needed = self._meet(pending, stmt, place.team) and not (is_open and self._has_its_own(stmt, place, pending))
            is_barrier = isinstance(stmt, Sync) or (isinstance(stmt, NamedBarrier) and stmt.count >= place.threads)
            publishes = needed or is_barrier or (isinstance(stmt, Arrive) and not stmt.releases)
            if isinstance(stmt, ProxyFence) or (publishes and self._unfenced(pending, place.team)):
                result += [] if isinstance(stmt, ProxyFence) else [ProxyFence(location=stmt.location)]
                pending = frozenset(replace(it, fenced=it.fenced or _within(it, place.team)) for it in pending)
            result += [Sync(location=stmt.location)] if needed else []
            if needed or (is_barrier and getattr(stmt, "waits", True)):
                pending = frozenset(touch for touch in pending if not _within(touch, place.team))
            if is_open:
                placed, pending = self._place_inside(stmt, place, pending)
                result.append(placed)
            else:
                result.append(stmt)
                pending |= _left_by(stmt, place.team)
            place = place.after(stmt)
        return tuple(result), pending

    def _place_inside(self, stmt: Stmt, place: Place, pending: Pending) -> tuple[Stmt, Pending]:
        pending |= set(_own_touches(stmt, place.team))
        while True:
            arms = [self.place(*arm, pending) for arm in zip(blocks(stmt), place.inside(stmt), strict=True)]
            left = frozenset().union(*(arm[1] for arm in arms))
            if isinstance(stmt, Split):
                # What one arm has ordered stays so, though the other never saw that.
                left -= {it for it in pending if not all(it in arm[1] for arm in arms)} - _left_by(stmt, place.team)
            if not isinstance(stmt, For | Loop):
                break
            left |= pending | (_left_by(stmt, place.team) if jumps(*stmt.body) else frozenset())
            # Independent trips, such as a persistent block's tiles, meet only in shared memory.
            is_apart = isinstance(stmt, For) and stmt.independent
            carried = {it for it in left if not (is_apart and it.access.buffer.scope == "global")}
            if carried <= pending:
                break
            pending |= carried
        bodies = (arm[0] for arm in arms)
        return map_blocks(stmt, lambda _: next(bodies)), left

    def _has_its_own(self, stmt: Stmt, place: Place, pending: Pending) -> bool:
        """Whether the barriers that it needs anyway also order what came before."""
        alone = map_blocks(stmt, lambda _: ())
        if any(isinstance(inner, Split) for inner in statements((stmt,))) or self._meet(pending, alone, place.team):
            return False
        placed = (self._place_inside(stmt, place, start)[0] for start in (pending, frozenset()))
        return len({sum(isinstance(it, Sync | ProxyFence) for it in statements((one,))) for one in placed}) == 1

    def _is_open(self, stmt: Stmt, place: Place) -> bool:
        """Whether barriers can go inside it, and may be needed there."""
        assert stmt not in self._divergent or not is_collective(stmt), (
            "the threads must reach a tile operation together"
        )
        if not isinstance(stmt, If | For | Loop | Split) or stmt in self._divergent:
            return False
        if is_collective(stmt) or signals_by_hand((stmt,)):
            return True
        return not (isinstance(stmt, For) and stmt.independent) and not keeps_to_own_elements((stmt,), place)

    def _meet(self, pending: Pending, stmt: Stmt, team: range) -> bool:
        earlier = [touch for touch in pending if _within(touch, team)]
        later = {touch for touch in _touches(stmt, team) if not touch.ended} if earlier else ()
        return any(self._is_for(team, a.team, b.team) and self._conflict(a, b) for a in earlier for b in later)

    def _is_for(self, team: range, first: range, second: range) -> bool:
        """Whether it falls to this team to order two of its parts. Roles that signal each other order themselves."""
        return team in (first, second) or (first != second and not self._by_hand)

    def _conflict(self, first: _Touch, second: _Touch) -> bool:
        a, b = first.access, second.access
        if a.buffer is not b.buffer and not (a.buffer in self._may_overlap and b.buffer in self._may_overlap):
            return (a.writes or b.writes) and self._overlap(a.buffer, b.buffer)
        is_ordered = a.buffer.scope == "shared" or first.by_tile or second.by_tile
        return (a.mode != b.mode or a.mode == "write") and is_ordered and (self._automatic or a.buffer.internal)

    def _overlap(self, a: Buffer, b: Buffer) -> bool:
        at = self._offsets
        return a in at and b in at and at[a] < at[b] + b.bytes and at[b] < at[a] + a.bytes

    def _unfenced(self, pending: Pending, team: range) -> bool:
        """With automatic barriers off, the fences of a hand-made schedule are the author's too."""
        stores = (it.access for it in pending if it.access.writes and not it.fenced and _within(it, team))
        tiles = (it.buffer for it in stores if not it.by_proxy and it.buffer.scope == "shared")
        return any(it in self._read_by_proxy and (self._automatic or it.internal or not self._by_hand) for it in tiles)
