"""Looks for layouts that cost less than the usual ones, one change at a time."""

from collections.abc import Iterator, Mapping

from pytile.analysis.uniformity import Uniformity
from pytile.ir.expressions import Buffer
from pytile.layout import Layout
from pytile.layout.fragment import replicated, size
from pytile.passes.freedom import depends_on_threads
from pytile.passes.layout.costs import LayoutCosts, misses
from pytile.passes.layout.propagation import Family, Propagation
from pytile.passes.layout.sites import Site, Spread

_MOST_TRIALS = 24  # for a family
_WORTHWHILE = 0.92  # of the usual layouts' cost: the model is too coarse to trust with less
_MOST_COPIES = 32  # registers of a fragment that is replicated to keep it out of shared memory
_FEW_REGISTERS = 96


def cheapest(family: Family, fixed: Mapping[Buffer, Layout], costs: LayoutCosts, uniformity: Uniformity) -> Propagation:
    usual = Propagation(family, fixed, {})
    if any(depends_on_threads(site.loop, site.place, uniformity) for site in family.loops):
        return usual
    if not usual.spreads and not any(misses(family, usual)):
        return usual
    search = _Search(family, costs, usual)
    usual_cost = search.cost
    search.keep_in_registers()
    for site in usual.spreads:
        search.respread(site)
    return search.best if search.cost < usual_cost * _WORTHWHILE else usual


class _Search:
    def __init__(self, family: Family, costs: LayoutCosts, usual: Propagation) -> None:
        self.best, self.cost = usual, costs.total(family, usual)
        self._family, self._costs, self._usual = family, costs, usual
        self._preferred: dict[Site, Spread] = {}
        self._trials_left = _MOST_TRIALS
        self._most_registers = max(_registers(usual) * 1.25, _FEW_REGISTERS)

    def keep_in_registers(self) -> None:
        """Gives a copy of a small fragment to each thread that reads it."""
        reads = ((site, layout, use) for site, layout, use in misses(self._family, self.best) if not use.writes)
        options = {
            (use.buffer, copies): None
            for site, layout, use in reads
            if use.buffer not in self.best.fixed
            for copies in (site.required_layout(layout, use), replicated(use.buffer.static_shape, site.place.threads))
            if copies and copies.register_count <= _MOST_COPIES
        }
        for buffer, copies in options:
            self._try({**self.best.fixed, buffer: copies}, self._preferred)

    def respread(self, site: Site) -> None:
        """Tries replicas, another axis for neighbouring lanes, fewer threads along each axis, and shorter vectors."""
        if site not in self.best.spreads:
            return
        if self._family.reductions:
            self._descend(site, iter([self.best.spreads[site]._replace(has_replicas=True)]))
        axes = {it.axis: None for other in self._family.loops if other.shape == site.shape for it in other.patterns}
        for axis in axes:
            self._descend(site, iter([self.best.spreads[site]._replace(axis=axis)]))
        if is_shaped := len(axes) > 1 or bool(self._family.reductions):
            self._limit_threads(site)
        start = self.best.spreads[site]
        self._descend(site, (start._replace(widest=it) for it in _halves(start.widest)))
        if is_shaped and self.best.spreads[site] != start:
            self._limit_threads(site)

    def _limit_threads(self, site: Site) -> None:
        for axis in reversed(range(len(site.shape))):
            start = self.best.spreads[site]
            threads = size(it for it in site.laid_out(start).threads if it.stride and it.axis == axis)
            self._descend(site, (start._replace(limits=(*start.limits, (axis, it))) for it in _halves(threads)))

    def _descend(self, site: Site, spreads: Iterator[Spread]) -> None:
        """Stops once the cost has clearly risen."""
        tried = {site.laid_out(self.best.spreads[site])}
        for spread in spreads:
            if (layout := site.laid_out(spread)) not in tried:
                tried.add(layout)
                if self._try(self.best.fixed, self._preferred | {site: spread}) * _WORTHWHILE > self.cost:
                    return

    def _try(self, fixed: Mapping[Buffer, Layout], preferred: dict[Site, Spread]) -> float:
        self._trials_left -= 1
        if self._trials_left < 0:
            return float("inf")
        trial = Propagation(self._family, fixed, preferred)
        if _registers(trial) > self._most_registers or not preferred.keys() <= trial.spreads.keys():
            return float("inf")
        if any(_idle(trial.loops[site]) > _idle(usual) for site, usual in self._usual.loops.items()):
            return float("inf")  # the costs do not show that a block then takes longer
        if (cost := self._costs.total(self._family, trial)) < self.cost:
            self.best, self.cost, self._preferred = trial, cost, preferred
        return cost


def _halves(count: int) -> list[int]:
    """The powers of two below it, largest first."""
    return [1 << bits for bits in reversed(range((count - 1).bit_length()))]


def _idle(layout: Layout) -> int:
    """How many threads have no element."""
    return int((~layout.live[:, 0]).sum())


def _registers(chosen: Propagation) -> int:
    return sum(layout.register_count for layout in chosen.fragments.values())
