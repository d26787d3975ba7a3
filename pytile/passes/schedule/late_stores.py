"""Epilogue overlap: a persistent block holds a result in registers, and stores it during its next tile's mainloop.

for tile: mainloop; store     becomes     for tile: (mainloop, storing the last tile's subtiles); hold;  store
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from pytile.ir.dtypes import INT32, INT64
from pytile.ir.expressions import FALSE, Buffer, Const, Expr, Load, View, all_of, as_index, binary, cast
from pytile.ir.records import record
from pytile.ir.statements import Block, For, Gemm, Stmt, Store, TileOp
from pytile.ir.walk import jumps, statements
from pytile.passes.build import unrolled, when
from pytile.passes.place import Place

_GUESSED_SPACING = 2  # iterations from one subtile to the next, in a loop of run-time length


@record()
class Subtiles:
    """A result in registers. `send` gives the statements that store one numbered subtile of it into a view."""

    count: int
    send: Callable[[View, Expr], Block]

    def all_to(self, dst: View) -> Block:
        return unrolled("subtile", self.count, lambda number: self.send(dst, number))


class LateStores:
    """For the body of one loop over tiles."""

    def __init__(self, tiles: For) -> None:
        self._tiles = tiles
        self.after_last_tile: Block = ()

    def send(self, subtiles: Subtiles, dst: View, earlier: list[Stmt], place: Place) -> Block:
        """Changes the mainloop in `earlier`. Gives the statements that remember where this tile's result goes."""
        origin, stores = list(dst.origin), []
        for axis, start in enumerate(dst.origin):
            if not isinstance(start, Const):
                bounds = place.facts.bounds(start)
                held = Buffer(f"{dst.buffer.name}_origin{axis}", (), INT32 if bounds.fits(INT32) else INT64, "local")
                stores.append(Store(held, (), cast(start, held.dtype)))
                origin[axis] = binary("min", Load(held, ()), bounds.high)  # or a step from it might need 64 bits
        last = replace(dst, origin=tuple(origin))
        at, loop = next((at, it) for at, it in enumerate(earlier) if isinstance(it, For) and only_multiplies(it))
        earlier[at : at + 1] = self._sending(loop, subtiles, last, place)
        self.after_last_tile += when(self._tiles.extent > 0, *subtiles.all_to(last))
        return tuple(stores)

    def _sending(self, loop: For, subtiles: Subtiles, dst: View, place: Place) -> Block:
        """Subtiles leave at an even pace, since stores in a burst would wait for each other."""
        iterations = place.facts.constant(loop.extent)
        spacing = _GUESSED_SPACING if iterations is None else max(1, iterations // subtiles.count)

        def each(is_due: Callable[[Expr], Expr]) -> Block:
            def send(number: Expr) -> Block:
                return when(all_of(self._tiles.var > 0, is_due(number * spacing)), *subtiles.send(dst, number))

            return unrolled("subtile", subtiles.count, send)

        at = 1 + max(at for at, stmt in enumerate(loop.body) if isinstance(stmt, Gemm))
        body = (*loop.body[:at], *each(lambda iteration: binary("==", loop.var, iteration)), *loop.body[at:])
        may_end_early = place.facts.simplify(loop.extent <= as_index((subtiles.count - 1) * spacing)) != FALSE
        return replace(loop, body=body), *(each(lambda iteration: loop.extent <= iteration) if may_end_early else ())


def only_multiplies(loop: Stmt, loads: Collection[Stmt] = ()) -> bool:
    """Whether it is a mainloop whose threads have nothing to do, but for these loads, while the tensor cores work."""
    if not isinstance(loop, For) or not loop.stages or jumps(*loop.body):
        return False
    work = [stmt for stmt in statements(loop.body) if isinstance(stmt, TileOp) and stmt not in loads]
    return bool(work) and all(isinstance(stmt, Gemm) and stmt.is_async and stmt in loop.body for stmt in work)
