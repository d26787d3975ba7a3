"""What a parallel loop touches, and the layouts that would suit it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from typing import NamedTuple

from pytile.ir.expressions import Buffer, Const, has_unaligned_rows, static
from pytile.ir.records import record
from pytile.ir.statements import For, Parallel
from pytile.ir.walk import bound_by, statements, variables
from pytile.layout import Layout
from pytile.layout.fragment import coalesced
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.layout.ownership import ThreadMapping, adopted
from pytile.passes.place import Place
from pytile.passes.tables import Use, uses
from pytile.passes.tma import loaded_tile

_NARROWEST_CP_ASYNC = 4  # bytes


class AccessPattern(NamedTuple):
    """How a loop indexes an array in memory."""

    reach: int  # how many of the loop's variables index it
    axis: int  # the loop's axis that runs along its rows
    is_global: bool
    element_bytes: int


def dominant(patterns: Iterable[AccessPattern | None]) -> AccessPattern | None:
    """The pattern to coalesce for. Lookup tables and scales, which few of a loop's variables index, do not count."""
    if not (distinct := [it for it in dict.fromkeys(patterns) if it]):
        return None
    first = max(distinct, key=lambda it: (it.reach, it.is_global))
    return first._replace(element_bytes=min(it.element_bytes for it in distinct if it.reach == first.reach))


class Spread(NamedTuple):
    """A way to deal a loop's iterations out to the threads."""

    axis: int | None  # along which neighbouring lanes lie; by default the last
    widest: int  # the most neighbouring iterations that go to one thread
    limits: tuple[tuple[int, int], ...] = ()  # some axes, each with the most threads that may lie along it
    has_replicas: bool = False  # threads that would be left over get copies


@record(frozen=False, eq=False)
class Site:
    """A parallel loop, and what it touches."""

    loop: Parallel
    place: Place
    runs: float = 1  # how often a block is likely to run it

    def __post_init__(self) -> None:
        self.shape = tuple(map(static, self.loop.extents))
        self.size = math.prod(self.shape)
        used = list(uses(self.loop.body, self.place.inside(self.loop)[0]))
        self.fragments = [use for use in used if use.buffer.scope == "fragment"]
        self.memory = [use for use in used if use.buffer.scope in ("global", "shared")]
        # A search asks the same questions in trial after trial.
        self.mapping = cache(lambda layout: ThreadMapping(self.loop.vars, layout, self.place))
        self.holds = cache(lambda layout, use, held: self.mapping(layout).holds(use, held))
        self.required_layout = cache(lambda layout, use: self.mapping(layout).required_layout(use))
        self._adopted = cache(partial(adopted, self.loop))

    def adopt(self, layouts: Mapping[Buffer, Layout]) -> Layout | None:
        """A layout for the loop, from one of its fragments. Written ones come first, then the least replicated."""
        known = [use for use in self.fragments if use.buffer in layouts]
        known = [use for use in known if len(layouts[use.buffer].live) == self.place.threads]
        known.sort(key=lambda use: (not use.writes, layouts[use.buffer].replicas))
        return next(filter(None, (self._adopted(use, layouts[use.buffer]) for use in known)), None)

    def missed(self, layout: Layout, held: Mapping[Buffer, Layout]) -> list[Use]:
        """The uses of an element that the thread does not hold, and the stores that would not reach every replica."""
        return [
            use
            for use in self.fragments
            if not self.holds(layout, use, held[use.buffer])
            or (use.writes and held[use.buffer].replicas != layout.replicas)
        ]

    @cached_property
    def patterns(self) -> list[AccessPattern]:
        found = []
        for use in self.memory:
            moving = [variables(index) & set(self.loop.vars) for index in use.plain_indices]
            if moving and moving[-1]:
                reach, axis = len(set().union(*moving)), max(map(self.loop.vars.index, moving[-1]))
                found.append(AccessPattern(reach, axis, use.buffer.scope == "global", use.buffer.dtype.bytes))
        return found

    @property
    def pattern(self) -> AccessPattern | None:
        return dominant(self.patterns)

    def spread(self, others: AccessPattern | None = None) -> Spread:
        """The usual one, for the memory accesses of this loop and of others that may come to share its layout."""
        pattern = dominant([self.pattern, others])
        fastest, narrowest = (pattern.axis, pattern.element_bytes) if pattern else (None, 4)
        return Spread(fastest, min([max(WIDEST_ACCESS // narrowest, 1), *self._aligned_runs(), *self._record_runs()]))

    def _aligned_runs(self) -> Iterator[int]:
        """A tile's stores to unaligned rows cannot be peeled into line. Only neighbouring lanes fill their sectors."""
        if any(use.buffer.scope == "shared" for use in self.memory) and not self.fragments:
            for tensor in (use.buffer for use in self.memory if use.writes and use.buffer.scope == "global"):
                if has_unaligned_rows(tensor):
                    yield math.gcd(static(tensor.shape[-1]), WIDEST_ACCESS)

    def _record_runs(self) -> Iterator[int]:
        """An iteration may store a whole short row, such as a complex number. An access holds only a few of those."""
        inner = {var for stmt in statements(self.loop.body) if isinstance(stmt, For) for var in bound_by(stmt)}
        for use in (it for it in self.memory if it.writes and it.buffer.scope == "global" and len(it.indices) > 1):
            length, (*_, row, column) = use.buffer.shape[-1], use.plain_indices
            if isinstance(length, Const) and variables(column) <= inner and variables(row) & set(self.loop.vars[-1:]):
                size = static(length) * use.buffer.dtype.bytes
                yield from [WIDEST_ACCESS // size] if static(length) > 1 and WIDEST_ACCESS % size == 0 else []

    def laid_out(self, spread: Spread) -> Layout:
        order = sorted(range(len(self.shape)), key=lambda axis: axis == spread.axis)
        shape, limits = tuple(self.shape[axis] for axis in order), dict(spread.limits)
        most = tuple(limits.get(axis, self.place.threads) for axis in order)
        tile = loaded_tile(self.loop)  # a narrower load would hold up the thread's later copies
        least = _NARROWEST_CP_ASYNC // tile.dtype.bytes if tile and self.place.target.has_cp_async else 1
        layout = coalesced(shape, self.place.threads, spread.widest, most, least)
        layout = layout.with_replicas_for_padding() if spread.has_replicas else layout
        return layout.renumbered(dict(enumerate(order)), self.shape)
