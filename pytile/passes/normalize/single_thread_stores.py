"""A fragment of one element has a copy in each thread. What one thread alone stores there must reach the others."""

from dataclasses import replace

from pytile.analysis.uniformity import Uniformity, common_scalars
from pytile.ir.expressions import Load, View
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Copy, If, Parallel, Stmt, Store, TileOp
from pytile.ir.walk import is_collective, jumps, redirect, statements
from pytile.passes.build import temporary
from pytile.passes.normalize.reach import reaching_threads
from pytile.passes.place import Place, Setting, rewrite_kernel


def share_single_thread_stores(kernel: Kernel, setting: Setting) -> Kernel:
    """Only for a value that tile operations use. One that each thread sets for itself is a variable of its own."""
    operations = tuple(it for it in statements(kernel.body) if isinstance(it, TileOp))
    values, in_tile_operations = common_scalars(kernel.body), set(statements(operations))
    stores = {
        it for it in statements(kernel.body) if isinstance(it, Store) and it.buffer in values
    } - in_tile_operations
    if not stores or kernel.threads == 1:
        return kernel
    uniformity = Uniformity(kernel)
    reached = reaching_threads(kernel, setting)
    single = {store for store in stores if reached[store].bit_count() <= 1}
    # Judged without the single-thread stores, which would make every later use of their fragments seem to vary.
    rest = Uniformity(rewrite_kernel(kernel, setting, lambda stmt, _: () if stmt in single else None))
    private = {it for it in values if rest.varies(Load(it, ()))}

    def change(stmt: Stmt, place: Place) -> Block | None:
        if stmt not in uniformity.divergent or is_collective(stmt):
            return (stmt,) if isinstance(stmt, Parallel) else None
        found = (it.buffer for it in statements((stmt,)) if isinstance(it, Store) and it in single)
        tiles = {it: temporary(it, "shared", it.shape) for it in dict.fromkeys(found) if it not in private}
        if not tiles or jumps(stmt):
            return (stmt,)
        views = [(View.whole(fragment), View.whole(tile)) for fragment, tile in tiles.items()]
        through = redirect(stmt, {fragment: (tile, ()) for fragment, tile in tiles.items()})
        if isinstance(stmt, If) and isinstance(through, If):  # an arm that only reads keeps to its own copies
            idle = {
                arm: old for arm in ("then", "otherwise") if single.isdisjoint(statements(old := getattr(stmt, arm)))
            }
            through = replace(through, condition=stmt.condition, **idle)
        return *(Copy(held, tile) for held, tile in views), through, *(Copy(tile, held) for held, tile in views)

    return rewrite_kernel(kernel, setting, change)
