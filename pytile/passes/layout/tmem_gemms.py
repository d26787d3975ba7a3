"""Gives gemms to sm_100a's tcgen05: the author's own in tensor memory, and plain ones, whose fragments move there.

    for k: gemm(a, b, acc)     becomes     acc -> tmem;  for k: gemm(a, b, tmem);  tmem -> acc

A fragment that the loop also uses in another way moves around each gemm.
"""

from dataclasses import replace
from functools import cache, partial

from pytile.analysis.cost.tensor_memory import columns_used
from pytile.errors import CompileError
from pytile.ir import tmem
from pytile.ir.dtypes import UINT32
from pytile.ir.effects import own_accesses, touched
from pytile.ir.expressions import FALSE, Buffer, Lambda, View, binary, cast
from pytile.ir.function import Kernel
from pytile.ir.matrix import GemmPlan
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Block, For, Gemm, Loop, Split, Stmt, Store, TmemCopy
from pytile.ir.walk import jumps, statements
from pytile.math import cdiv
from pytile.passes import remarks
from pytile.passes.build import Position, applied, parallel, temporary
from pytile.passes.layout.swizzles import Swizzling, Widths
from pytile.passes.place import Place, Setting, find, rewrite_inside, rewrite_kernel
from pytile.passes.remarks import against_crossing
from pytile.targets import matrices, tcgen05


def plan_tcgen05(kernel: Kernel, setting: Setting, swizzling: Swizzling) -> Kernel:
    """All plain gemms use tcgen05 or none does, since chained gemms need the same kind of register layout."""
    if not setting.target.has_tensor_memory:
        return kernel
    gemms = dict(find(Gemm, kernel, setting))
    unwanted = _why_unwanted(kernel, setting)
    obstacles = {gemm: unwanted or _why_not_moved(gemm, place, swizzling) for gemm, place in gemms.items()}
    is_automatic = not unwanted and not any(obstacles.values())
    for gemm in () if is_automatic else (it for it in gemms if not it.is_tcgen05):
        remarks.declined(
            Optimization.TENSOR_MEMORY, gemm.location, obstacles[gemm] or "another gemm of the kernel cannot use it"
        )
    chosen = [gemm for gemm in gemms if is_automatic or gemm.is_tcgen05]

    def planned(gemm: Stmt, place: Place) -> Block | None:
        if not isinstance(gemm, Gemm) or gemm not in chosen:
            return None
        if not _widths(gemm, place, swizzling):
            cause = _obstacle(gemm, place) or swizzling.obstacle(gemm)
            raise CompileError(f"this gemm cannot be tcgen05: {cause}", "change that, or use T.gemm into a fragment")
        return (replace(gemm, plan=GemmPlan(tcgen05.instruction_for(gemm), 1, 1)),)

    result = rewrite_kernel(kernel, setting, planned)
    if is_automatic and columns_used(move_to_tmem(result, setting)) > tmem.COLUMNS:
        remarks.declined(
            Optimization.TENSOR_MEMORY, kernel.location, "the gemms' fragments do not fit in tensor memory"
        )
        return kernel
    for gemm in chosen:
        swizzling.limit(_widths(gemm, gemms[gemm], swizzling) or {})
    return result


def _why_unwanted(kernel: Kernel, setting: Setting) -> str | None:
    """A block may wait for its tensor memory until another exits, so none may wait for another block."""
    everything = list(statements(kernel.body))
    loops = tuple(stmt for stmt in everything if isinstance(stmt, For) and stmt.stages)
    pays = any(isinstance(it, Gemm) for it in statements(loops)) or any(getattr(it, "scales", ()) for it in everything)
    if not setting.options.tensor_memory:
        return SWITCHED_OFF
    if columns_used(kernel):
        return "the kernel has tensor memory of its own"
    if kernel.cluster != (1, 1, 1):
        return "the kernel has clusters"
    return against_crossing(*kernel.body) or (None if pays else "no gemm is in a pipelined loop")


def _why_not_moved(gemm: Gemm, place: Place, swizzling: Swizzling) -> str | None:
    if not place.is_in_warpgroups:
        return f"threads {place.group[0]} to {place.group[-1]} are not whole warpgroups"
    if gemm.b.buffer.scope != "shared":
        return "B is not in shared memory"
    for view in (gemm.c,) if gemm.a.buffer.scope == "shared" else (gemm.a, gemm.c):
        if not view.is_whole_matrix:
            return f"it must take all of {view.buffer.name}, as a fragment of two axes"
    if gemm.a.buffer.scope != "shared" and gemm.transpose_a:
        return "A is transposed, and not in shared memory"
    return None if _widths(gemm, place, swizzling) else _obstacle(gemm, place) or swizzling.obstacle(gemm)


def _obstacle(gemm: Gemm, place: Place) -> str | None:
    if place.shares_warps and not gemm.by_hand:
        return "its threads are not whole warps"
    return tcgen05.obstacle(gemm, place.target)


def _widths(gemm: Gemm, place: Place, swizzling: Swizzling) -> Widths | None:
    most = (
        None if _obstacle(gemm, place) else matrices.widest_swizzles(gemm, tcgen05.instruction_for(gemm), place.facts)
    )
    return most if most and swizzling.allows(most) else None


def move_to_tmem(kernel: Kernel, setting: Setting) -> Kernel:
    @cache
    def home(fragment: Buffer) -> View:
        return View.whole(temporary(fragment, "tmem", fragment.shape))

    def there(fragment: Buffer) -> Stmt:
        return TmemCopy(View.whole(fragment), home(fragment))

    def back(fragment: Buffer) -> Stmt:
        return TmemCopy(home(fragment), View.whole(fragment))

    def change(stmt: Stmt, place: Place, resident: tuple[Buffer, ...]) -> Block | None:
        if isinstance(stmt, For | Loop) and (kept := [it for it in _only_accumulated(stmt) if it not in resident]):
            loop = rewrite_inside(stmt, place, partial(change, resident=(*resident, *kept)))
            return *(there(it) for it in kept if not _starts_afresh(stmt, it, place)), loop, *map(back, kept)
        if not _is_moved(stmt):
            return None
        assert isinstance(stmt, Gemm)
        a, c = stmt.a.buffer, stmt.c.buffer
        before = [there(c)] if c not in resident and stmt.accumulate != FALSE else []
        before += [there(a)] if a.scope == "fragment" else []
        scales = [_scales_in_tmem(stmt, *side) for side in zip(stmt.scales, stmt.sizes, strict=False)]
        gemm = replace(stmt, a=home(a) if a.scope == "fragment" else stmt.a, c=home(c))
        gemm = replace(gemm, scales=tuple(moved for moved, _ in scales))
        return *before, *(it for _, steps in scales for it in steps), gemm, *([] if c in resident else [back(c)])

    is_used = any(map(_is_moved, statements(kernel.body)))
    return rewrite_kernel(kernel, setting, partial(change, resident=())) if is_used else kernel


def _is_moved(stmt: Stmt) -> bool:
    return isinstance(stmt, Gemm) and stmt.is_tcgen05 and stmt.c.buffer.scope == "fragment"


def _only_accumulated(loop: For | Loop) -> list[Buffer]:
    """The fragments that the loop's own thread group accumulates into by gemms, and uses in no other way."""
    inner = list(statements(loop.body))
    sums: dict[Stmt, Buffer] = {stmt: stmt.c.buffer for stmt in inner if isinstance(stmt, Gemm) and _is_moved(stmt)}
    others = {it.buffer for stmt in inner for it in own_accesses(stmt) if it.buffer is not sums.get(stmt)}
    others.update(touched(*(stmt for stmt in inner if isinstance(stmt, Split))))
    return [it for it in dict.fromkeys(sums.values()) if it not in others]


def _starts_afresh(loop: For | Loop, accumulator: Buffer, place: Place) -> bool:
    first = next(stmt for stmt in loop.body if accumulator in touched(stmt))
    if not isinstance(loop, For) or jumps(*loop.body) or not place.facts.proves(loop.extent > 0):
        return False
    return isinstance(first, Gemm) and first.accumulate in (FALSE, loop.var > 0)


def _scales_in_tmem(gemm: Gemm, scales: Lambda, lines: int) -> tuple[Lambda, Block]:
    """A word for each step, stored from registers."""
    steps, columns = gemm.sizes[2] // matrices.DEPTH_BYTES, tmem.scale_columns(lines)
    words = tmem.STEP_BYTES // 4
    held = temporary(gemm.c.buffer, "fragment", (tmem.LANES, cdiv(steps * columns, words) * words), UINT32)
    tile = View.whole(temporary(held, "tmem", held.shape))

    def gather(position: Position) -> Block:
        lane, column = position
        line = binary("min", column % columns * tmem.QUARTER + lane % tmem.QUARTER, lines - 1)
        return (
            Store(held, position, cast(applied(scales, line, binary("min", column // columns, steps - 1)), UINT32)),
        )

    line, step = scales.params
    moved = replace(scales, result=tmem.scales_from(tile, lines, line, step * 4))
    return moved, (parallel(held.shape, gather, overwrites=held), TmemCopy(View.whole(held), tile))
