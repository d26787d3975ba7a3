"""Stores shared tiles by TMA where that means the same, and gives the author's own TMA copies their descriptors."""

from dataclasses import replace
from pathlib import Path

from pytile.analysis.uniformity import Uniformity
from pytile.errors import CompileError
from pytile.ir.expressions import TRUE, Text, Unary, all_of, as_index
from pytile.ir.function import Kernel
from pytile.ir.remarks import Optimization
from pytile.ir.statements import Block, If, Invoke, Parallel, Stmt, TmaCopy
from pytile.ir.walk import statements
from pytile.layout import Swizzle
from pytile.passes import remarks
from pytile.passes.build import inside
from pytile.passes.place import Place, Setting, rewrite_kernel
from pytile.passes.tma import (
    Obstacle,
    adds,
    against_late_stores,
    as_copy,
    check_bulk,
    describe,
    forbid,
    moves_a_tile_out,
    require,
    sides,
    tensor_map,
)


def select_tma_stores(kernel: Kernel, setting: Setting) -> Kernel:
    stores = set(filter(moves_a_tile_out, statements(kernel.body)))
    if not setting.target.has_tma or not (stores or any(isinstance(it, TmaCopy) for it in statements(kernel.body))):
        return kernel
    uniformity = Uniformity(kernel)
    obstacles = against_late_stores(kernel, setting)

    def change(stmt: Stmt, place: Place) -> Block | None:
        if isinstance(stmt, TmaCopy):
            return _described(stmt, kernel.swizzles.get(sides(stmt)[1].buffer), place)
        if not isinstance(stmt, Parallel) or stmt not in stores:
            return None
        try:
            copy = as_copy(stmt, place, uniformity)
            require(stmt.is_copy or setting.options.barriers, "automatic barriers are off, and it is no T.copy")
            forbid(obstacles.get(copy.dst.buffer.root))
            found = tensor_map(copy, kernel.swizzles.get(copy.src.buffer), place)
        except Obstacle as obstacle:
            remarks.declined(Optimization.TMA, stmt.location, str(obstacle))
            return None
        return (TmaCopy(copy.src, copy.dst, found, adds=adds(stmt)),)

    return rewrite_kernel(kernel, setting, change)


def _described(copy: TmaCopy, swizzle: Swizzle | None, place: Place) -> Block:
    """The author's copy as a tiled one or, failing that, as a bulk copy with a check of its bounds."""
    try:
        return (replace(copy, map=describe(copy, swizzle, place)),)
    except Obstacle as tiled:
        try:
            check_bulk(copy, swizzle, place)
        except Obstacle as bulk:
            cause = f"TMA cannot make this copy. As a tile, {tiled}. As one run of bytes, {bulk}"
            raise CompileError(cause, "change that, or use T.copy, which takes any operands") from None
    tensor = sides(copy)[0]
    ends = (tensor.origin, tuple(at + extent - 1 for at, extent in zip(tensor.origin, tensor.extents, strict=True)))
    fits = place.facts.simplify(all_of(*(inside(tensor.buffer, end, place.options) for end in ends)))
    if fits == TRUE or not copy.location:
        return (copy,)
    report = (Text(f"this bulk copy passes the bounds of {tensor.buffer.name}"), Text(Path(copy.location.file).name))
    return If(Unary("not", fits), (Invoke("fail_assertion", (*report, as_index(copy.location.line))),)), copy
