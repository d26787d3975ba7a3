"""The per-warp TMA epilogue: each warp takes a result from its registers to the tensor, a subtile at a time.

No warp waits for another, the first subtile leaves while the next is being written, and few need shared memory.
"""

from dataclasses import replace

from pytile.ir.dtypes import FLOAT32
from pytile.ir.expressions import ZERO, Address, Buffer, Cast, Expr, Load, View, cast
from pytile.ir.function import Kernel
from pytile.ir.plan import Epilogue
from pytile.ir.statements import Access, Atomic, Block, For, If, Invoke, Parallel, Split, Stmt, Store, TmaCopy, Wait
from pytile.ir.walk import map_blocks, substitute
from pytile.passes.build import element, temporary
from pytile.passes.place import Place, Setting
from pytile.passes.schedule.late_stores import LateStores, Subtiles
from pytile.passes.schedule.results import SUBTILE_ELEMENTS, subtile_copy
from pytile.targets.matrices import WARP


def expand_epilogues(kernel: Kernel, setting: Setting) -> Kernel:
    if not kernel.plan.epilogues:
        return kernel
    expansion, place = _Expansion(kernel), setting.enter(kernel)
    # Each thread's last stores are awaited at its very end.
    rings = dict.fromkeys(it.staging for it in kernel.plan.epilogues.values())
    wait = Wait("tma_store", 0, tuple(Access(it, "read") for it in rings))
    if isinstance(split := kernel.body[-1], Split) and split.feeds:
        consumer = expansion.within(split.lower, place.inside(split)[1])
        body = (*kernel.body[:-1], replace(split, lower=(*consumer, wait)))
    else:
        body = (*expansion.within(kernel.body, place), wait)
    return replace(kernel, body=body, layouts=expansion.layouts)


class _Expansion:
    def __init__(self, kernel: Kernel) -> None:
        self.layouts, self._epilogues = dict(kernel.layouts), kernel.plan.epilogues

    def within(self, block: Block, place: Place, late: LateStores | None = None) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            match stmt:
                case For(independent=True):
                    trailing = LateStores(stmt)
                    result.append(replace(stmt, body=self.within(stmt.body, place.inside(stmt)[0], trailing)))
                    result += trailing.after_last_tile
                case If() | For():
                    places = iter(place.inside(stmt))
                    result.append(map_blocks(stmt, lambda arm: self.within(arm, next(places))))  # noqa: B023
                case Parallel(body=(*_, (Store(buffer=tensor) | Atomic(buffer=tensor)) as store)) if (
                    tensor in self._epilogues
                ):
                    steps = self._expanded(stmt, store, self._epilogues[tensor], place, late, result)
                    result += [replace(it, location=stmt.location) for it in steps]
                case _:
                    result.append(stmt)
            place = place.after(stmt)
        return tuple(result)

    def _expanded(
        self,
        loop: Parallel,
        store: Store | Atomic,
        plan: Epilogue,
        place: Place,
        late: LateStores | None,
        earlier: list[Stmt],
    ) -> Block:
        layout, staging = loop.layout, plan.staging
        assert layout and store.value is not None
        depth, warp = staging.static_shape[1], place.member // WARP
        # Rewrites since the plan may have renamed what the origin uses, so it is read from the store.
        first = {var: cast(ZERO, var.dtype) for var in loop.vars}
        origin = tuple(place.facts.simplify(substitute(index, first)) for index in store.indices)
        destination = View(store.buffer, origin, plan.extents)
        narrowed = temporary(store.buffer, "fragment", loop.extents)
        held = (not plan.is_overlapped and self._only_converted(loop, store)) or narrowed
        self.layouts[held] = layout

        def send(destination: View, number: Expr) -> Block:
            corner = element(layout, warp * WARP, number * SUBTILE_ELEMENTS)
            copy = subtile_copy(staging, warp, number % depth, destination, destination.at(corner))
            steps = (
                Wait("tma_store", depth - 1),
                Invoke("store_subtile", (Address(staging, copy.src.origin), Address(held, ()), number)),
                TmaCopy(copy.src, copy.dst, plan.map, leader_step=WARP, adds=isinstance(store, Atomic)),
            )
            return tuple(replace(step, location=loop.location) for step in steps)

        subtiles = Subtiles(layout.register_count // SUBTILE_ELEMENTS, send)
        is_late = late and plan.is_overlapped
        sends = late.send(subtiles, destination, earlier, place) if late and is_late else subtiles.all_to(destination)
        narrow = replace(
            loop, body=(*loop.body[:-1], Store(held, loop.vars, store.value, location=store.location)), overwrites=held
        )
        return (narrow, *sends) if held is narrowed else sends

    def _only_converted(self, loop: Parallel, store: Store | Atomic) -> Buffer | None:
        """A fragment of floats that the loop only converts. That can be done a subtile at a time."""
        match store.value:
            case Cast(Load(source, at)) | Load(source, at) if at == loop.vars and source.dtype == FLOAT32:
                return source if store.buffer.dtype.is_float and self.layouts.get(source) == loop.layout else None
        return None
