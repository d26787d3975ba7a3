"""Chooses a layout for every fragment and parallel loop, greedily. A poor choice costs speed alone: repair follows."""

import math
from dataclasses import dataclass, replace

from pytile.ir.effects import own_accesses
from pytile.ir.expressions import Buffer, static
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Gemm, Parallel, Reduce, Stmt, TmemCopy
from pytile.ir.walk import variables
from pytile.layout import Layout
from pytile.layout.fragment import coalesced, replicated
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.layouts.ownership import Walk, adopted
from pytile.passes.place import Place, Setting, rewrite_kernel, visit
from pytile.passes.tables import Use, uses
from pytile.passes.uniformity import is_scalar
from pytile.targets.matrices import accumulator_layout, operand_layout
from pytile.targets.tcgen05 import moved_layout


def infer_layouts(kernel: Kernel, setting: Setting) -> Kernel:
    inference = _Inference(kernel, setting)
    inference.run()

    def annotate(stmt: Stmt, place: Place) -> Block | None:
        return (replace(stmt, layout=inference.loops[stmt]),) if isinstance(stmt, Parallel) else None

    return replace(rewrite_kernel(kernel, setting, annotate), layouts=inference.fragments)


def reduced_layout(reduce: Reduce, source: Layout) -> Layout:
    result = source.without_axis(reduce.axis)
    return result.with_axis(reduce.axis) if len(reduce.dst.shape) == len(source.shape) else result


@dataclass(eq=False)
class Site:
    """A parallel loop, and what it touches."""

    loop: Parallel
    place: Place

    def __post_init__(self) -> None:
        self.shape = tuple(map(static, self.loop.extents))
        self.size = math.prod(self.shape)
        everything = list(uses(self.loop.body, self.place.inside(self.loop)[0]))
        self.fragments = [use for use in everything if use.buffer.scope == "fragment"]
        self.memory = [use for use in everything if use.buffer.scope in ("global", "shared")]

    def walk(self, layout: Layout) -> Walk:
        return Walk(self.loop.vars, layout, self.place)

    def adopt(self, layouts: dict[Buffer, Layout]) -> Layout | None:
        """What it writes matters most, and then whatever is spread over the most threads."""
        known = [use for use in self.fragments if use.buffer in layouts]
        known = [use for use in known if len(layouts[use.buffer].live) == self.place.threads]
        known.sort(key=lambda use: (not use.writes, layouts[use.buffer].replicas))
        return next(filter(None, (adopted(self.loop, use, layouts[use.buffer]) for use in known)), None)

    def coalesced(self, like: list["Site"]) -> Layout:
        """For the memory accesses of this loop and of others that may come to share its layout."""
        memory = [(site, use) for site in (self, *like) for use in site.memory if site.walked_by(use) is not None]
        # Tables and scales, which few of the loop's variables index, have no say.
        most = max((site.reach(use) for site, use in memory), default=0)
        memory = [(site, use) for site, use in memory if site.reach(use) == most]
        memory.sort(key=lambda pair: pair[1].buffer.scope != "global")
        fastest = memory[0][0].walked_by(memory[0][1]) if memory else None
        order = sorted(range(len(self.shape)), key=lambda axis: axis == fastest)
        narrowest = min((use.buffer.dtype.bytes for _, use in memory), default=4)
        layout = coalesced(tuple(self.shape[axis] for axis in order), self.place.threads, WIDEST_ACCESS // narrowest)
        return layout.renumbered(dict(enumerate(order)), self.shape)

    def reach(self, use: Use) -> int:
        return len({var for index in use.plain_indices for var in variables(index)} & set(self.loop.vars))

    def walked_by(self, use: Use) -> int | None:
        """The loop's axis that runs along the rows of an array in memory."""
        moving = variables(use.plain_indices[-1]) if use.indices else set()
        return max((axis for axis, var in enumerate(self.loop.vars) if var in moving), default=None)


class _Inference:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self.fragments: dict[Buffer, Layout] = dict(kernel.layouts)
        self.loops: dict[Stmt, Layout] = {}
        self._waiting: list[Site] = []
        self._reductions: list[Reduce] = []
        self._teams: dict[Buffer, int] = {}
        for stmt, place in visit(kernel.body, setting.enter(kernel)):
            for buffer in (access.buffer for access in own_accesses(stmt) if access.buffer.scope == "fragment"):
                self._teams.setdefault(buffer, place.threads)
            match stmt:
                case TmemCopy(sides=(fragment, _)):
                    self.fragments.setdefault(fragment.buffer, moved_layout(fragment.buffer, place.threads))
                case Gemm(a=a, c=c, is_tcgen05=False):
                    self.fragments.setdefault(c.buffer, accumulator_layout(stmt, place.threads))
                    if a.buffer.scope == "fragment":
                        self.fragments.setdefault(a.buffer, operand_layout(stmt, place.threads))
                case Reduce():
                    self._reductions.append(stmt)
                case Parallel():
                    self._waiting.append(Site(stmt, place))
        self._waiting.sort(key=lambda site: -site.size)
        for buffer in filter(is_scalar, self._teams):
            self.fragments.setdefault(buffer, replicated(buffer.static_shape, self._teams[buffer]))

    def run(self) -> None:
        for site in [site for site in self._waiting if site.loop.layout]:
            self._assign(site, site.loop.layout)  # type: ignore[arg-type]
        while self._project() or self._adopt() or self._start_from_loop() or self._start_from_fragment():
            pass
        for site in list(self._waiting):
            self._assign(site, self._default(site))

    def _project(self) -> bool:
        for reduce in self._reductions:
            if reduce.src in self.fragments and reduce.dst not in self.fragments:
                self.fragments[reduce.dst] = reduced_layout(reduce, self.fragments[reduce.src])
                return True
        return False

    def _adopt(self) -> bool:
        for site in self._waiting:
            if layout := site.adopt(self.fragments):
                self._assign(site, layout)
                return True
        return False

    def _start_from_loop(self) -> bool:
        """The largest tile goes first. Among its loops, one that walks it partly in order has the least choice."""
        results = {reduce.dst for reduce in self._reductions}
        choices = [(site, use) for site in self._waiting for use in site.fragments if use.buffer not in self.fragments]
        choices.sort(key=lambda pair: (pair[1].buffer in results, -_size(pair[1].buffer), pair[0].size))
        for site, use in choices:
            layout = self._default(site)
            if site.size > 1 and site.walk(layout).pushed(use):
                self._assign(site, layout)
                return True
        return False

    def _start_from_fragment(self) -> bool:
        if buffer := max((it for it in self._teams if it not in self.fragments), key=_size, default=None):
            self.fragments[buffer] = coalesced(
                buffer.static_shape, self._teams[buffer], WIDEST_ACCESS // buffer.dtype.bytes
            )
        return buffer is not None

    def _default(self, site: Site) -> Layout:
        """Coalesced, unless a layout already in use finds the loop's operands where that one would not."""
        like = [other for other in self._waiting if site.fragments and other.fragments and other.shape == site.shape]
        used = (it for it in self.fragments.values() if it.shape == site.shape and len(it.live) == site.place.threads)
        candidates = dict.fromkeys([site.coalesced(like), *used])
        known = [use for use in site.fragments if use.buffer in self.fragments]

        def misses(layout: Layout) -> int:
            return sum(not site.walk(layout).holds(use, self.fragments[use.buffer]) for use in known)

        return min(candidates, key=misses)

    def _assign(self, site: Site, layout: Layout) -> None:
        self._waiting.remove(site)
        self.loops[site.loop] = layout
        for use in site.fragments:
            if use.buffer not in self.fragments and (pushed := site.walk(layout).pushed(use)):
                self.fragments[use.buffer] = pushed


def _size(buffer: Buffer) -> int:
    return math.prod(buffer.static_shape)
