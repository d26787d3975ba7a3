"""Numbers the tiles in the plan's order, and gives a persistent block its loop over them."""

import math
from dataclasses import replace

from pytile.analysis.handwritten import outlasts_itself, signals
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import INT32, INT64
from pytile.ir.expressions import ONE, ZERO, Call, Expr, Select, Var, as_index, binary, cast
from pytile.ir.function import Kernel
from pytile.ir.plan import TileOrder
from pytile.ir.statements import Block, For, If, Let, Sync
from pytile.ir.walk import statements
from pytile.passes.place import Setting
from pytile.passes.schedule.tile_order import UNGROUPED
from pytile.passes.tma import CLUSTER_SIZE

_MOST_WORKERS = 1 << 20

_Indices = tuple[list[Let], dict[int, Expr]]  # some names, and from them a tile's index along each axis of the grid


def rasterize(kernel: Kernel, setting: Setting) -> Kernel:
    """Leaves one axis of blocks, whose numbers give the author's indices."""
    if not (order := kernel.plan.tile_order):
        return kernel
    facts, block, tile = setting.facts, Var("block"), Var("tile_id")
    grid = [facts.simplify(binary("max", extent, 0)) for extent in kernel.grid]
    total = facts.simplify(cast(grid[0], INT64) * grid[1] * grid[2])
    extents = [facts.simplify(cast(extent, INT32)) for extent in grid]
    lets, values = (_in_order if order.is_paired is None else _in_pairs)(facts, order, extents, tile)
    lets += [Let(var, cast(values[axis], var.dtype), below=kernel.grid[axis]) for axis, var in enumerate(kernel.blocks)]
    body = (*lets, *kernel.body)
    pipelines = kernel.plan.producer.pipelines if kernel.plan.producer else ()
    cluster = CLUSTER_SIZE if any(it.tma and it.tma.multicast for each in pipelines for it in each.loads) else 1
    if kernel.plan.persistent:
        # The compiler's barriers leave out what the author orders, and the author has ordered only one tile.
        if any(signals(it) or outlasts_itself(it) for it in statements(kernel.body)):
            body = (*body, Sync(location=kernel.location))
        body = _tile_loop(body, block, tile, facts.simplify(cast(total, INT32)), order, cluster)
    return replace(
        kernel,
        grid=(total if order.is_paired is None else total + total % CLUSTER_SIZE, ONE, ONE),
        blocks=(block if kernel.plan.persistent else tile, Var("y"), Var("z")),
        body=body,
        cluster=(cluster, 1, 1),
    )


def _in_pairs(facts: Facts, order: TileOrder, extents: list[Expr], tile: Var) -> _Indices:
    """The last row of an odd axis comes after all the pairs, so a block that works alone never shares a load again."""
    (fast,), length, is_paired = order.fast, extents[order.slow], order.is_paired
    assert is_paired is not None
    even, rest = Var("even_rows"), Var("past_pairs")
    paired = [binary("max", even, CLUSTER_SIZE) if axis == fast else it for axis, it in enumerate(extents)]
    lets, values = _in_order(facts, order, paired, tile)
    lets = [
        Let(even, extents[fast] // CLUSTER_SIZE * CLUSTER_SIZE),
        Let(rest, tile - even * length * extents[2]),
        Let(is_paired, rest < 0),
        *lets,
    ]
    alone = {fast: even, order.slow: rest % length, 2: rest // length}
    return lets, {
        axis: ZERO if extents[axis] == ONE else Select(is_paired, values[axis], alone[axis]) for axis in alone
    }


def _in_order(facts: Facts, order: TileOrder, extents: list[Expr], tile: Var) -> _Indices:
    length = extents[order.slow]
    breadth = math.prod((extents[axis] for axis in order.fast[1:]), start=extents[order.fast[0]])
    is_grouped = order.group_size < UNGROUPED
    full_size = facts.simplify(binary("min", breadth, order.group_size) if is_grouped else breadth)
    within, first, size = Var("in_group"), Var("group_start"), Var("group_size")
    # With run-time extents, each division that is left out here saves about twenty instructions.
    has_planes = any(extents[axis] != ONE for axis in range(3) if axis not in (order.slow, *order.fast))
    in_plane = tile % (breadth * length) if has_planes else tile
    is_ragged = is_grouped and facts.constant(breadth % full_size) != 0
    lets = [
        Let(first, in_plane // (full_size * length) * full_size if is_grouped else ZERO),
        Let(within, in_plane % (full_size * length) if is_grouped else in_plane),
        Let(size, binary("min", full_size, breadth - first), below=full_size + 1)
        if is_ragged
        else Let(size, full_size),
    ]
    across, along = first + within % size, within // size
    values = dict.fromkeys(range(3), tile // (breadth * length))
    values[order.slow] = length - 1 - along if order.backwards else along
    for axis in order.fast:
        values[axis], across = across if axis == order.fast[-1] else across % extents[axis], across // extents[axis]
    return lets, values


def _tile_loop(body: Block, block: Var, tile: Var, count: Expr, order: TileOrder, cluster: int) -> Block:
    """A stagger moves a block along in each wave, so that a branch that skips every nth tile idles all SMs alike."""
    wave, workers, number = Var("wave"), Var("workers"), Var("number")
    each: Block
    if order.staggered or order.snakes:
        waves, place = (count - 1) // workers + 1, (block + wave * cluster) % workers
        place = Select(binary("==", wave % 2, 0), block, workers - 1 - block) if order.snakes else place
        each = Let(number, wave * workers + place), If(number < count, (Let(tile, number, below=count), *body))
    else:
        waves, each = (count - 1 - block) // workers + 1, (Let(tile, block + wave * workers, below=count), *body)
    loop = For(wave, waves, each, unroll=1, independent=True)
    return Let(workers, Call("grid_extent", ()), below=as_index(_MOST_WORKERS)), loop
