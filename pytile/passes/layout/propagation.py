"""Spreads layouts greedily: from a fragment to the loops that walk it, and from those to their other fragments."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import field

from pytile.ir.expressions import Buffer
from pytile.ir.records import record
from pytile.ir.statements import Reduce
from pytile.layout import Layout
from pytile.layout.fragment import coalesced
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.layout.sites import AccessPattern, Site, Spread, dominant
from pytile.passes.layout.worklist import Worklist
from pytile.passes.tables import Use

Shape = tuple[int, ...]


@record(frozen=False)
class Family:
    """Fragments whose layouts bear on each other, and the statements that use them."""

    threads: dict[Buffer, int] = field(default_factory=dict)  # how many hold each fragment
    loops: list[Site] = field(default_factory=list)
    scalars: list[Site] = field(default_factory=list)  # statements that every thread runs
    reductions: dict[Reduce, float] = field(default_factory=dict)  # with how often each runs


def reduced_layout(reduce: Reduce, source: Layout) -> Layout:
    result = source.without_axis(reduce.axis)
    return result.with_axis(reduce.axis) if len(reduce.dst.shape) == len(reduce.src.shape) else result


class Propagation:
    """A layout for each of a family's fragments and loops. A loop that has a choice follows `spreads`."""

    def __init__(self, family: Family, fixed: Mapping[Buffer, Layout], spreads: Mapping[Site, Spread]) -> None:
        self.fixed = fixed
        self.fragments: dict[Buffer, Layout] = {}
        self.loops: dict[Site, Layout] = {}
        self.spreads: dict[Site, Spread] = {}  # of the loops that had a choice
        self._threads, self._preferred = family.threads, spreads
        reductions = list(family.reductions)
        self._sites = sorted(family.loops, key=lambda site: -site.size)
        self._projections = Worklist(reductions, lambda reduce: [reduce.src])
        self._adoptions = Worklist(self._sites, lambda site: (use.buffer for use in site.fragments))
        starts = _starts(self._sites, {reduce.dst for reduce in reductions})
        self._starts = Worklist(starts, lambda pair: [pair[0].shape, *(use.buffer for use in pair[0].fragments)])
        self._largest_first = iter(sorted(self._threads, key=lambda buffer: -_size(buffer)))
        self._in_use: dict[Shape, dict[Layout, None]] = defaultdict(dict)
        # By shape: the access pattern of each loop over fragments that has no layout yet, and the dominant one.
        self._patterns: dict[Shape, dict[Site, AccessPattern | None]] = defaultdict(dict)
        for site in (it for it in self._sites if it.fragments):
            self._patterns[site.shape][site] = site.pattern
        self._dominant = {shape: dominant(patterns.values()) for shape, patterns in self._patterns.items()}
        for buffer, layout in fixed.items():
            self._assign_fragment(buffer, layout)
        self._run()

    def _run(self) -> None:
        for site in self._sites:
            if site.loop.layout:
                self._assign_loop(site, site.loop.layout)
        while self._project() or self._adopt() or self._start_from_loop() or self._start_from_fragment():
            pass
        for site in self._sites:
            if site not in self.loops:
                self._assign_loop(site, self._default(site))

    def _project(self) -> bool:
        for reduce in self._projections:
            if reduce.src in self.fragments and reduce.dst not in self.fragments:
                self._assign_fragment(reduce.dst, reduced_layout(reduce, self.fragments[reduce.src]))
                return True
        return False

    def _adopt(self) -> bool:
        for site in self._adoptions:
            if site not in self.loops and (layout := site.adopt(self.fragments)):
                self._assign_loop(site, layout)
                return True
        return False

    def _start_from_loop(self) -> bool:
        for site, use in self._starts:
            if site not in self.loops and use.buffer not in self.fragments:
                layout = self._default(site)
                if site.required_layout(layout, use):
                    self._assign_loop(site, layout)
                    return True
        return False

    def _start_from_fragment(self) -> bool:
        for buffer in self._largest_first:
            if buffer not in self.fragments:
                widest = max(WIDEST_ACCESS // buffer.dtype.bytes, 1)
                self._assign_fragment(buffer, coalesced(buffer.static_shape, self._threads[buffer], widest))
                return True
        return False

    def _default(self, site: Site) -> Layout:
        """A coalesced layout, unless one already in use leaves more of the loop's operands in the right threads."""
        usual = site.spread(self._dominant[site.shape] if site.fragments else None)
        self.spreads[site] = self._preferred.get(site, usual)
        own = site.laid_out(self.spreads[site])
        used = (it for it in self._in_use[site.shape] if len(it.live) == site.place.threads)
        known = [use for use in site.fragments if use.buffer in self.fragments]

        def misses(layout: Layout) -> int:
            return sum(not site.holds(layout, use, self.fragments[use.buffer]) for use in known)

        return min(dict.fromkeys([own, *used]), key=misses)

    def _assign_loop(self, site: Site, layout: Layout) -> None:
        self.loops[site] = layout
        if (patterns := self._patterns[site.shape]).pop(site, None):
            before, self._dominant[site.shape] = self._dominant[site.shape], dominant(patterns.values())
            if self._dominant[site.shape] != before:
                self._starts.wake(site.shape)
        for use in site.fragments:
            if use.buffer not in self.fragments and (required := site.required_layout(layout, use)):
                self._assign_fragment(use.buffer, required)

    def _assign_fragment(self, fragment: Buffer, layout: Layout) -> None:
        self.fragments[fragment] = layout
        for worklist in (self._projections, self._adoptions, self._starts):
            worklist.wake(fragment)
        if layout not in self._in_use[layout.shape]:
            self._in_use[layout.shape][layout] = None
            self._starts.wake(layout.shape)


def _starts(sites: list[Site], results: set[Buffer]) -> list[tuple[Site, Use]]:
    """The largest tile goes first. Among its loops, one that is partly serial has the least choice."""
    choices = ((site, use) for site in sites if site.size > 1 for use in site.fragments)
    return sorted(choices, key=lambda pair: (pair[1].buffer in results, -_size(pair[1].buffer), pair[0].size))


def _size(buffer: Buffer) -> int:
    return math.prod(buffer.static_shape)
