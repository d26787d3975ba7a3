"""Finds the results that a per-warp TMA epilogue can store."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from pytile.analysis.iterations import between_iterations
from pytile.analysis.uniformity import Uniformity
from pytile.ir.effects import read, written
from pytile.ir.expressions import ONE, ZERO, Buffer, Expr, View, indices
from pytile.ir.function import Kernel
from pytile.ir.liveness import Liveness
from pytile.ir.records import record
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Atomic, Block, Copy, For, Gemm, If, Let, Parallel, Stmt, Store, TensorMap, TmaCopy
from pytile.ir.walk import blocks, loads
from pytile.layout import Swizzle
from pytile.passes import remarks
from pytile.passes.build import loop_nest, temporary
from pytile.passes.place import Place, Setting, contains, rewrite
from pytile.passes.remarks import against_crossing, first_named, named
from pytile.passes.tma import Obstacle, against_late_stores, forbid, is_tma_addition, require, tensor_map, walked_view
from pytile.targets.matrices import WARP, WARP_ROWS, is_in_subtiles

SUBTILE_SWIZZLE = Swizzle(128)
SUBTILE_COLUMNS, SUBTILE_ELEMENTS = 64, 32  # of a subtile, and of each lane's part of one


@record(frozen=False, eq=False)
class Result:
    loop: Parallel  # which stores it, from registers
    tile_store: TmaCopy | None  # which follows, if the loop only stages it in a shared tile
    destination: View
    map: TensorMap
    warps: int
    enclosing: Block  # the loops and branches around it, outermost first

    @property
    def is_repeated(self) -> bool:
        return any(isinstance(it, For) for it in self.enclosing)

    @property
    def subtiles(self) -> int:
        """Of each warp."""
        assert self.loop.layout
        return self.loop.layout.register_count // SUBTILE_ELEMENTS

    @property
    def registers(self) -> int:
        """That it takes in the tensor's dtype."""
        return self.subtiles * SUBTILE_ELEMENTS * self.destination.buffer.dtype.bytes // 4

    def staging(self, depth: int) -> Buffer:
        return _staging(self.destination, self.warps, depth)


def _staging(destination: View, warps: int, depth: int) -> Buffer:
    return temporary(destination.buffer, "shared", (warps, depth, WARP_ROWS, SUBTILE_COLUMNS))


def subtile_copy(staging: Buffer, warp: Expr, stage: Expr, destination: View, origin: tuple[Expr, ...]) -> Copy:
    sides = dict(zip(destination.axes, indices(WARP_ROWS, SUBTILE_COLUMNS), strict=True))
    source = View(staging, (warp, stage, ZERO, ZERO), indices(1, 1, WARP_ROWS, SUBTILE_COLUMNS))
    return Copy(source, View(destination.buffer, origin, tuple(sides.get(it, ONE) for it in range(len(origin)))))


def results(kernel: Kernel, setting: Setting, liveness: Liveness) -> list[Result]:
    if not (setting.target.has_stmatrix and contains(Gemm, kernel)):
        return []
    return list(_Search(kernel, setting, liveness).within(kernel.body, setting.enter(kernel), {}))


class _Search:
    def __init__(self, kernel: Kernel, setting: Setting, liveness: Liveness) -> None:
        self._kernel, self._setting, self._liveness = kernel, setting, liveness

    @cached_property
    def _against_late_stores(self) -> dict[Buffer, str]:
        return against_late_stores(self._kernel, self._setting)

    @cached_property
    def _uniformity(self) -> Uniformity:
        return Uniformity(self._kernel)

    def within(self, block: Block, place: Place, enclosing: Mapping[Stmt, Place]) -> Iterator[Result]:
        for at, stmt in enumerate(block):
            if isinstance(stmt, Parallel):
                try:
                    if found := self._destination(stmt, block[at + 1 : at + 2], place, enclosing):
                        yield Result(stmt, *found, place.threads // WARP, tuple(enclosing))
                except Obstacle as obstacle:
                    remarks.declined(Optimization.TMA_EPILOGUE, stmt.location, str(obstacle))
            elif isinstance(stmt, If | For):
                for inner, inside in zip(blocks(stmt), place.inside(stmt), strict=True):
                    yield from self.within(inner, inside, {**enclosing, stmt: inside})
            place = place.after(stmt)

    def _destination(
        self, loop: Parallel, following: Block, place: Place, enclosing: Mapping[Stmt, Place]
    ) -> tuple[TmaCopy | None, View, TensorMap] | None:
        """None if the loop stores no matrix from registers to a tensor, by itself or by way of a tile."""
        tile_store = next(
            (it for it in following if isinstance(it, TmaCopy) and it.src.buffer is loop.overwrites), None
        )
        is_result = len(loop.vars) == 2 and any(it.scope == "fragment" and len(it.shape) == 2 for it in read(loop))
        if not is_result or not (tile_store or any(it.scope == "global" for it in written(loop))):
            return None
        assert loop.layout
        *lets, store = loop.body
        require(self._setting.options.tma_epilogue, SWITCHED_OFF)
        adds = is_tma_addition(store) or bool(tile_store and tile_store.adds)
        if not isinstance(store, Store | Atomic):
            raise Obstacle(f"the loop ends in {named(store)}, and not in a plain store")
        if other := first_named(tuple(lets), lambda it: not isinstance(it, Let)):
            raise Obstacle(f"the loop has {other} beside its last store")
        require(isinstance(store, Store) or is_tma_addition(store), "the atomic is not a plain addition of floats")
        loops = {it: inside for it, inside in enclosing.items() if isinstance(it, For)}
        bits = store.buffer.dtype.bits
        require(bits in (16, 32), f"the result has {bits} bits, and a subtile takes 16 bits or 32")
        is_direct = bits == 32 and not tile_store and not (adds and loops)
        require(not is_direct, "a 32-bit result already fills whole sectors as it goes straight from registers")
        in_subtiles = is_in_subtiles(loop.layout, SUBTILE_COLUMNS)
        require(in_subtiles, f"it must be laid out as an accumulator, in multiples of {SUBTILE_COLUMNS} columns")
        if tile_store:
            destination = self._through_tile(loop, store, tile_store)
        else:
            forbid(self._against_late_stores.get(store.buffer.root))
            destination = walked_view(store.buffer, store.indices, loop, place, self._uniformity)
        for outer, inside in loops.items():
            if not adds and not outer.independent:
                self._require_apart(loop, destination, outer, inside)
        first = subtile_copy(_staging(destination, 1, 1), ZERO, ZERO, destination, destination.origin)
        return tile_store, destination, tensor_map(first, SUBTILE_SWIZZLE, place)

    def _require_apart(self, loop: Parallel, destination: View, outer: For, inside: Place) -> None:
        """TMA stores land in any order, so no two iterations of a loop around them may reach one element."""
        forbid(against_crossing(outer))
        tensor = destination.buffer
        # The analysis leaves tile operations out, so it is given serial loops that make the same stores.
        stores = loop_nest(loop.vars, loop.extents, (Store(tensor, destination.at(loop.vars), ZERO),))
        body = rewrite(outer.body, inside, lambda stmt, _: (*stores, stmt) if stmt is loop else None)
        for conflict in between_iterations(body, [outer.var], inside.facts, self._uniformity, [tensor.root], True):
            verb = "store" if conflict.certain else "might store"
            raise Obstacle(f"two iterations of {named(outer)} {verb} to the same elements of {tensor.name}")

    def _through_tile(self, loop: Parallel, store: Store | Atomic, tile_store: TmaCopy) -> View:
        tile = store.buffer
        require(not tile_store.by_hand, "the tile is stored by the author's own TMA copy")
        require(tile_store.src == View.whole(tile) and store.indices == loop.vars, f"it must store all of {tile.name}")
        is_used = tile.root in self._liveness.after[tile_store] or tile.root in read(loop)
        require(
            not is_used and all(it.buffer.root is not tile.root for it in loads(tile_store)),
            f"{tile.name} has another use",
        )
        return tile_store.dst
