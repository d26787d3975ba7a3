"""Chooses a layout for every fragment and parallel loop. A poor one is only slow: repair.py checks them."""

from collections.abc import Iterator
from dataclasses import replace

from pytile.analysis.cost.cycles import USUAL_ITERATIONS
from pytile.analysis.uniformity import Uniformity, is_scalar
from pytile.ir.effects import own_accesses
from pytile.ir.expressions import Buffer, Const
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, For, Gemm, Loop, Parallel, Reduce, Stmt, TileOp, TmemCopy
from pytile.ir.walk import blocks, map_blocks
from pytile.layout import Layout
from pytile.layout.fragment import replicated
from pytile.passes.layout.costs import LayoutCosts
from pytile.passes.layout.propagation import Family
from pytile.passes.layout.search import cheapest
from pytile.passes.layout.sites import Site
from pytile.passes.place import Place, Setting, rewrite_kernel
from pytile.targets.matrices import accumulator_layout, operand_layout
from pytile.targets.tcgen05 import moved_layout


def infer_layouts(kernel: Kernel, setting: Setting) -> Kernel:
    whole, fragments = _survey(kernel, setting)
    costs, uniformity = LayoutCosts(kernel, setting.target), Uniformity(kernel)
    loops: dict[Stmt, Layout] = {}
    for family in _families(whole):
        best = cheapest(family, {it: fragments[it] for it in family.threads if it in fragments}, costs, uniformity)
        fragments |= best.fragments
        loops |= {site.loop: layout for site, layout in best.loops.items()}

    def annotate(stmt: Stmt, place: Place) -> Block | None:
        return (replace(stmt, layout=loops[stmt]),) if isinstance(stmt, Parallel) else None

    return replace(rewrite_kernel(kernel, setting, annotate), layouts=fragments)


def _survey(kernel: Kernel, setting: Setting) -> tuple[Family, dict[Buffer, Layout]]:
    """All that uses a fragment or needs a layout, and the layouts that the author or an instruction has fixed."""
    whole, fixed = Family(), dict(kernel.layouts)
    for stmt, place, runs in _with_counts(kernel.body, setting.enter(kernel), 1):
        own = [access.buffer for access in own_accesses(stmt) if access.buffer.scope == "fragment"]
        match stmt:
            case TmemCopy(sides=(fragment, _)):
                fixed.setdefault(fragment.buffer, moved_layout(fragment.buffer, place.threads))
            case Gemm(a=a, c=c, is_tcgen05=False):
                fixed.setdefault(c.buffer, accumulator_layout(stmt, place.threads))
                if a.buffer.scope == "fragment":
                    fixed.setdefault(a.buffer, operand_layout(stmt, place.threads))
            case Reduce():
                whole.reductions[stmt] = runs
            case Parallel():
                whole.loops.append(Site(stmt, place, runs))
                own += (use.buffer for use in whole.loops[-1].fragments)
            case _ if not isinstance(stmt, TileOp) and not all(map(is_scalar, own)):
                alone = Parallel((), (), (map_blocks(stmt, lambda _: ()),), replicated((), place.threads))
                whole.scalars.append(Site(alone, place, runs))
        for buffer in own:
            whole.threads.setdefault(buffer, place.threads)
    for buffer in filter(is_scalar, whole.threads):
        fixed.setdefault(buffer, replicated(buffer.static_shape, whole.threads[buffer]))
    return whole, fixed


def _with_counts(block: Block, place: Place, runs: float) -> Iterator[tuple[Stmt, Place, float]]:
    """The statements outside the parallel loops, with a guess at how often each runs."""
    for stmt in block:
        yield stmt, place, runs
        repeats: float = USUAL_ITERATIONS if isinstance(stmt, For | Loop) else 1
        if isinstance(stmt, For) and isinstance(stmt.extent, Const):
            repeats = stmt.extent.value
        if not isinstance(stmt, Parallel):
            for inner, inside in zip(blocks(stmt), place.inside(stmt), strict=True):
                yield from _with_counts(inner, inside, runs * repeats)
        place = place.after(stmt)


def _families(whole: Family) -> list[Family]:
    """Splits it into parts that share no fragment but scalars, so that each can be searched alone."""
    uses: dict[Site | Reduce, list[Buffer]] = {it: [it.src, it.dst] for it in whole.reductions}
    uses |= {site: [use.buffer for use in site.fragments] for site in (*whole.loops, *whole.scalars)}
    parents: dict[object, object] = {}

    def root(node: object) -> object:
        while (parent := parents.get(node, node)) is not node:
            parents[node] = node = parents.get(parent, parent)
        return node

    for user, buffers in uses.items():
        for buffer in (it for it in buffers if not is_scalar(it)):
            parents[root(user)] = root(buffer)
    families = {root(node): Family() for node in (*whole.threads, *uses)}
    for buffer, threads in whole.threads.items():
        families[root(buffer)].threads[buffer] = threads
    for user, buffers in uses.items():
        families[root(user)].threads.update({it: whole.threads[it] for it in buffers})
    for site in whole.loops:
        families[root(site)].loops.append(site)
    for site in whole.scalars:
        families[root(site)].scalars.append(site)
    for reduce, runs in whole.reductions.items():
        families[root(reduce)].reductions[reduce] = runs
    return list(families.values())
