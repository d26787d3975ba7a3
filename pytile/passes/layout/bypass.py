"""Keeps a shared tile's contents in registers, where each thread would only read back what it has just written.

    T.copy(X[row, 0], tile)
    T.copy(tile, fragment)

then needs no barrier and no shared memory.
"""

import math
from dataclasses import replace
from functools import cache

from pytile.analysis.dependence import is_plain
from pytile.ir.effects import exposed, own_accesses, read, written
from pytile.ir.expressions import ZERO, Buffer
from pytile.ir.function import Kernel
from pytile.ir.liveness import Liveness
from pytile.ir.statements import Block, For, Parallel, Split, Stmt
from pytile.ir.walk import map_blocks, redirect, statements
from pytile.layout import Layout
from pytile.passes.build import temporary
from pytile.passes.layout.sites import Site
from pytile.passes.place import Place, Setting, contains, visit
from pytile.passes.tma import adds, moves_a_tile_out


def bypass_shared_tiles(kernel: Kernel, setting: Setting) -> Kernel:
    # A pipelined loop may be given a producer, which also loads the tiles around it.
    if not setting.options.barriers or any(isinstance(it, For) and it.stages for it in statements(kernel.body)):
        return kernel
    liveness, shown = cache(lambda: Liveness(kernel.body)), cache(lambda: _seen_elsewhere(kernel, setting))
    layouts = dict(kernel.layouts)

    def bypassed(block: Block, place: Place) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            tile = _handed_over(result[-1], stmt) if result else None
            if tile and tile not in liveness().after[stmt] and tile.root not in shown() and not is_left_to_tma(stmt):
                fragment = temporary(tile, "fragment", tile.shape)
                pair = [redirect(it, {tile: (fragment, ())}) for it in (result[-1], stmt)]
                if layout := _common_layout(fragment, pair, place):
                    layouts[fragment], result[-1:] = layout, pair
                    continue
            result.append(stmt if isinstance(stmt, Parallel) else within(stmt, place))
            place = place.after(stmt)
        return tuple(result)

    def is_left_to_tma(loop: Stmt) -> bool:
        """One TMA reduce takes the place of every thread's atomics."""
        return setting.target.has_tma and moves_a_tile_out(loop) and adds(loop)

    def within(stmt: Stmt, place: Place) -> Stmt:
        places = iter(place.inside(stmt))
        return map_blocks(stmt, lambda inner: bypassed(inner, next(places)))

    return replace(kernel, body=bypassed(kernel.body, setting.enter(kernel)), layouts=layouts)


def _seen_elsewhere(kernel: Kernel, setting: Setting) -> set[Buffer]:
    """The buffers that liveness does not follow: through a pointer, or to a thread group that runs meanwhile."""
    found, first_users = exposed(*kernel.body), dict[Buffer, range]()
    for stmt, place in visit(kernel.body, setting.enter(kernel)) if contains(Split, kernel) else ():
        used = (it.buffer for it in own_accesses(stmt))
        found.update(it for it in used if first_users.setdefault(it, place.group) != place.group)
    return found


def _handed_over(first: Stmt, second: Stmt) -> Buffer | None:
    """The shared tile that one loop fills and the next only reads."""
    if not (isinstance(first, Parallel) and isinstance(second, Parallel) and (tile := first.overwrites)):
        return None
    if tile.scope != "shared" or tile not in read(second) or tile in read(first) | written(second):
        return None
    is_simple = all(not it.deferred and all(map(is_plain, statements(it.body))) for it in (first, second))
    return tile if is_simple else None


def _common_layout(fragment: Buffer, loops: list[Stmt], place: Place) -> Layout | None:
    """The layout under which both loops find each element in one thread, the same one."""
    found = set()
    for loop in loops:
        assert isinstance(loop, Parallel) and loop.layout
        site = Site(loop, place)
        if site.size != math.prod(fragment.static_shape) or loop.layout.replicas > 1:
            return None
        for use in (it for it in site.fragments if it.buffer is fragment):
            is_whole = site.size * fragment.dtype.bytes == fragment.bytes
            if (
                not is_whole
                or loop.layout.replicas > 1
                or not all(it in (*loop.vars, ZERO) for it in use.plain_indices)
            ):
                return None
            layout = site.required_layout(loop.layout, use)
            found.add(layout if layout and site.holds(loop.layout, use, layout) else None)
    return found.pop() if len(found) == 1 else None
