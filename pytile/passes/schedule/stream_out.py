"""Sends a 16-bit result from registers to its tensor in panels, each warp by itself.

No warp waits for another, the first panel leaves while the next is being written, and few need shared memory.
"""

from dataclasses import replace

from pytile.ir.dtypes import FLOAT32
from pytile.ir.effects import touched
from pytile.ir.expressions import ONE, ZERO, Address, Buffer, Cast, Expr, Load, View, indices
from pytile.ir.function import Kernel
from pytile.ir.liveness import Liveness
from pytile.ir.statements import (
    Access,
    Block,
    Copy,
    For,
    Invoke,
    Let,
    Parallel,
    Split,
    Stmt,
    Store,
    TmaCopy,
    Wait,
)
from pytile.layout import Swizzle
from pytile.passes.build import element, temporary, unrolled
from pytile.passes.place import Place, Setting
from pytile.passes.schedule.tma import sole_tensors, tensor_map, walked_view
from pytile.targets.matrices import WARP, WARP_ROWS, is_in_panels

_SWIZZLE = Swizzle(128)
_SPARE_BYTES = 2048
_COLUMNS, _SLOTS = 64, 32  # of a panel, and of each lane's part of one


def stream_results_out(kernel: Kernel, setting: Setting) -> Kernel:
    if not (setting.options.streamed_stores and setting.target.has_stmatrix):
        return kernel
    streamer = _Streamer(kernel, setting.target.shared_bytes)
    body = streamer.role(kernel.body, setting.enter(kernel))
    return replace(kernel, body=body, layouts=streamer.layouts, swizzles=streamer.swizzles)


class _Streamer:
    def __init__(self, kernel: Kernel, shared_bytes: int) -> None:
        # A persistent block has its multiprocessor's memory to itself, if its rings take most of it.
        rings = sum(it.bytes for it in touched(*kernel.body) if it.scope == "shared" and it.internal)
        self._room = shared_bytes - rings - _SPARE_BYTES if kernel.persistent and 2 * rings > shared_bytes else 0
        self.layouts, self.swizzles = dict(kernel.layouts), dict(kernel.swizzles)
        self._liveness, self._sole = Liveness(kernel.body), sole_tensors(kernel)
        self._in_flight: list[Access] = []

    def role(self, block: Block, place: Place) -> Block:
        """Each thread's last stores are awaited at its very end."""
        body, in_flight, self._in_flight = self._block(block, place), tuple(self._in_flight), []
        return (*body, Wait("tma_store", 0, in_flight)) if in_flight else body

    def _block(self, block: Block, place: Place) -> Block:
        """Statements that run once for each of the author's blocks, so that no other store meets theirs."""
        result: list[Stmt] = []
        sent: set[Stmt] = set()
        for stmt, following in zip(block, (*block[1:], None), strict=False):
            match stmt:
                case Split(feeds=True):
                    result.append(replace(stmt, lower=self.role(stmt.lower, place.inside(stmt)[1])))
                case For(independent=True):
                    result.append(replace(stmt, body=self._block(stmt.body, place.inside(stmt)[0])))
                case Parallel() if streamed := self._streamed(stmt, following, place):
                    result += [replace(it, location=stmt.location) for it in streamed]
                    sent.update(
                        [following] if following and stmt.overwrites and stmt.overwrites.scope == "shared" else []
                    )
                case _ if stmt not in sent:
                    result.append(stmt)
            place = place.after(stmt)
        return tuple(result)

    def _streamed(self, loop: Parallel, following: Stmt | None, place: Place) -> Block:
        layout = loop.layout
        assert layout
        *lets, store = loop.body or (loop,)
        if not (isinstance(store, Store) and all(isinstance(it, Let) for it in lets) and store.buffer.dtype.bits == 16):
            return ()
        if not is_in_panels(layout, _COLUMNS) or not (dst := self._destination(loop, store, following, place)):
            return ()
        count = layout.slot_count // _SLOTS
        room = self._room // (place.threads // WARP * WARP_ROWS * _SWIZZLE.width)
        depth = max(n for n in range(1, max(2, min(room, 4)) + 1) if count % n == 0)
        ring = temporary(dst.buffer, "shared", (place.threads // WARP, depth, WARP_ROWS, _COLUMNS))
        source = self._plain_source(loop, store)
        held = source or temporary(dst.buffer, "fragment", loop.extents)

        def panel(number: Expr) -> Copy:
            corner = element(layout, place.member // WARP * WARP, number * _SLOTS)
            sides = dict(zip(dst.axes, indices(WARP_ROWS, _COLUMNS), strict=True))
            slot = View(ring, (place.member // WARP, number % depth, ZERO, ZERO), indices(1, 1, WARP_ROWS, _COLUMNS))
            return Copy(
                slot, View(dst.buffer, dst.at(corner), tuple(sides.get(axis, ONE) for axis in range(len(dst.origin))))
            )

        whole = replace(panel(ZERO), dst=replace(panel(ZERO).dst, origin=dst.origin))
        if not (found := tensor_map(whole, _SWIZZLE, place)):
            return ()

        def send(number: Expr) -> Block:
            copy = panel(number)
            touches = (Access(held, "read"), Access(ring, "write", deferred=True))
            return (
                Wait("tma_store", depth - 1),
                Invoke("store_panel", (Address(ring, copy.src.origin), Address(held, ()), number), touches=touches),
                TmaCopy(copy.src, copy.dst, found, by_hand=True, leader_step=WARP),
            )

        self.layouts[held], self.swizzles[ring] = layout, _SWIZZLE
        self._in_flight.append(Access(ring, "read"))
        body = (*lets, replace(store, buffer=held, indices=loop.vars))
        return *(() if source else (replace(loop, body=body, overwrites=held),)), *unrolled("panel", count, send)

    def _plain_source(self, loop: Parallel, store: Store) -> Buffer | None:
        """A fragment of floats that the loop only converts. That can be done a panel at a time."""
        match store.value:
            case Cast(Load(source, at), dtype) if at == loop.vars and source.dtype == FLOAT32 and dtype.is_float:
                return source if self.layouts.get(source) == loop.layout else None
        return None

    def _destination(self, loop: Parallel, store: Store, following: Stmt | None, place: Place) -> View | None:
        """The loop may store into the tensor, or into a tile whose only use is to be copied there."""
        if store.buffer in self._sole:
            return walked_view(store.buffer, store.indices, loop, place)
        if not isinstance(following, TmaCopy) or following.by_hand or following.adds or following.barrier:
            return None
        is_all = following.src == View.whole(store.buffer) and store.indices == loop.vars and loop.overwrites
        return following.dst if is_all and store.buffer.root not in self._liveness.after[following] else None
