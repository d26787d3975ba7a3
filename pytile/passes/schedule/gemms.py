"""Gives each gemm its instruction, and each shared tile its swizzle."""

import math
from dataclasses import replace

from pytile.errors import CompileError, warn_slow
from pytile.ir import dtypes
from pytile.ir.effects import exposed, touched
from pytile.ir.expressions import FALSE, Binary, Buffer, Expr, Load, Scope, Select, Var, View, as_index, cast, static
from pytile.ir.function import Kernel
from pytile.ir.matrix import GemmPlan
from pytile.ir.statements import Block, Copy, For, Gemm, Invoke, Stmt, Store, TmaCopy
from pytile.ir.walk import blocks, named_buffers, statements
from pytile.layout import Swizzle
from pytile.layout.swizzle import SWIZZLE_ROWS, SWIZZLE_WIDTHS
from pytile.passes.build import Position, parallel, temporary, zero
from pytile.passes.place import Place, Setting, rewrite_kernel, visit
from pytile.passes.schedule.by_hand import registers_at_entry
from pytile.passes.schedule.tma import widest_swizzle
from pytile.targets import matrices

# Longer rows would take TMA too many panels, and are seldom walked downwards.
_LONGEST_SWIZZLED_ROW = 1024


def plan_gemms(kernel: Kernel, setting: Setting) -> Kernel:
    kernel = rewrite_kernel(kernel, setting, _prepare)
    gemms = [(stmt, place) for stmt, place in visit(kernel.body, setting.enter(kernel)) if isinstance(stmt, Gemm)]
    chained = any(gemm.a.buffer.scope == "fragment" for gemm, _ in gemms)
    # What the author can see, or has laid out, stays as it is. A width of 0 is row-major.
    fixed = dict.fromkeys(exposed(*kernel.body), 0) | {it: swizzle.width for it, swizzle in kernel.swizzles.items()}
    transfers = [(it, place) for it, place in visit(kernel.body, setting.enter(kernel)) if isinstance(it, TmaCopy)]
    limits = [widest_swizzle(*transfer) for transfer in transfers]
    fixed = {tile: 0 for tile, width in limits if not width} | fixed
    # An accumulator has one layout, so its first gemm decides for the others.
    grids = {gemm.c.buffer: _choose_grid(gemm, place, chained, fixed) for gemm, place in reversed(gemms)}
    widths: dict[Buffer, int] = {}

    def planned(stmt: Stmt, place: Place) -> Block | None:
        if not isinstance(stmt, Gemm):
            return None
        grid = grids[stmt.c.buffer]
        found = _by_warpgroups(stmt, grid, place, fixed)
        if stmt.by_hand and not found:
            raise _not_wgmma(_wgmma_obstacle(stmt, place, fixed, kernel))
        _warn_of_bank_conflicts(stmt, fixed, kernel)
        plan, most = found or (matrices.warp_plan(stmt, grid, place.target), {})
        widths.update({buffer: min(width, widths.get(buffer, width)) for buffer, width in most.items()})
        return (replace(stmt, plan=plan),)

    kernel = rewrite_kernel(kernel, setting, planned)
    operands = {view.buffer for gemm, _ in gemms for view in (gemm.a, gemm.b)}
    natural = {it: found.width for it in touched(*kernel.body) if (found := natural_swizzle(it, it in operands))}
    for tile, width in limits:
        widths[tile] = min(width, widths.get(tile, natural.get(tile, 0)))
    return replace(kernel, swizzles={it: Swizzle(width) for it, width in (natural | widths | fixed).items() if width})


def natural_swizzle(buffer: Buffer, is_operand: bool = False) -> Swizzle | None:
    if buffer.scope != "shared" or len(buffer.shape) < 2:
        return None
    rows, columns = buffer.static_shape[-2:]
    row_bytes = columns * buffer.dtype.bytes
    if rows % SWIZZLE_ROWS or (row_bytes > _LONGEST_SWIZZLED_ROW and not is_operand):
        return None
    return next((Swizzle(width) for width in SWIZZLE_WIDTHS if row_bytes % width == 0), None)


def _by_warpgroups(
    gemm: Gemm, grid: matrices.WarpGrid, place: Place, fixed: dict[Buffer, int]
) -> tuple[GemmPlan, dict[Buffer, int]] | None:
    in_groups = math.gcd(place.first, place.threads, grid[0] * matrices.WARP) % matrices.WARPGROUP == 0
    if not (place.target.has_wgmma and place.options.wgmma and in_groups):
        return None
    # A producer may yet be added, unless the author has made roles.
    threads = place.block_threads + matrices.WARPGROUP * (place.threads == place.block_threads)
    registers = registers_at_entry(min(threads, place.target.max_threads), place.target.registers)
    found = matrices.wgmma_plan(gemm, grid, place.facts, registers)
    return found if found and all(0 < fixed.get(it.root, most) <= most for it, most in found[1].items()) else None


def _wgmma_obstacle(gemm: Gemm, place: Place, fixed: dict[Buffer, int], kernel: Kernel) -> str:
    if not place.options.wgmma:
        return "it is switched off"
    if math.gcd(place.first, place.threads) % matrices.WARPGROUP:
        return f"threads {place.team[0]} to {place.team[-1]} are not whole warpgroups"
    if gemm.sizes[0] % 64:
        return f"M = {gemm.sizes[0]} is not a multiple of 64"
    if laid_out := next((it.buffer for it in (gemm.a, gemm.b) if it.buffer.root in fixed), None):
        return f"{_what_fixed(laid_out, kernel)} has fixed the layout of {laid_out.name}"
    return (
        "operands in shared memory must start on a multiple of 8 rows and 32 bytes, with K along the rows unless 16-bit"
    )


def _what_fixed(tile: Buffer, kernel: Kernel) -> str:
    causes = [("the view", it.location) for it in named_buffers(*kernel.body) if it.base and it.root is tile.root]
    for stmt in (it for it in statements(kernel.body) if not blocks(it) and tile.root in touched(it)):
        if isinstance(stmt, TmaCopy | Invoke):
            causes.append(("the copy" if isinstance(stmt, TmaCopy) else "the pointer", stmt.location))
    return next((f"{cause} at line {at.line}" for cause, at in causes if at), "an annotation")


def _warn_of_bank_conflicts(gemm: Gemm, fixed: dict[Buffer, int], kernel: Kernel) -> None:
    for tile in dict.fromkeys(view.buffer for view in (gemm.a, gemm.b)):
        if tile.scope == "shared" and fixed.get(tile.root) == 0 and static(tile.shape[-1]) * tile.dtype.bytes % 64 == 0:
            cause = f"{_what_fixed(tile, kernel)} keeps {tile.name} row-major"
            warn_slow(f"{cause}, so this gemm's loads conflict on shared-memory banks", gemm.location)


def _not_wgmma(reason: str) -> CompileError:
    return CompileError(f"this gemm cannot be WGMMA: {reason}", "change that, or use T.gemm, which takes any operands")


def _choose_grid(gemm: Gemm, place: Place, chained: bool, fixed: dict[Buffer, int]) -> matrices.WarpGrid:
    for grid in matrices.warp_grids(gemm, place.threads, place.target, chained, by_warpgroup=True):
        if _by_warpgroups(gemm, grid, place, fixed):
            return grid
    return matrices.warp_grids(gemm, place.threads, place.target, chained, by_warpgroup=False)[0]


def _prepare(gemm: Stmt, place: Place) -> Block | None:
    """Copies operands to where the instructions can take them from."""
    if not isinstance(gemm, Gemm):
        return None
    before: list[Stmt] = []

    def moved(view: View, scope: Scope, dtype: dtypes.DType | None = None) -> View:
        stand_in = View.whole(temporary(view.buffer, scope, view.extents[-2:], dtype))
        before.append(Copy(view, stand_in))
        return stand_in

    a, b, c = gemm.a, gemm.b, gemm.c
    if a.buffer.dtype.is_float and a.buffer.dtype.bits == 8 and not matrices.instruction_for(gemm, place.target):
        formats = " by ".join(dict.fromkeys((a.buffer.dtype, b.buffer.dtype)))
        lack = f"{place.target} has no fp8 tensor cores that multiply {formats}"
        warn_slow(f"{lack}, so this gemm converts to float16", gemm.location)
        a, b = moved(a, a.buffer.scope, dtypes.FLOAT16), moved(b, "shared", dtypes.FLOAT16)
    obstacle = matrices.obstacle(replace(gemm, a=a, b=b), place.threads, place.target)
    obstacle = obstacle or ("its threads are not whole warps" if place.shares_warps else None)
    if gemm.by_hand and (obstacle or not _is_matrix(c) or b.buffer.scope == "fragment"):
        raise _not_wgmma(obstacle or "B must be in shared memory, and C a whole fragment of two axes")
    if b.buffer.scope == "fragment":
        b = moved(b, "shared")
    if a.buffer.scope == "fragment":
        if obstacle or gemm.transpose_a:
            a = moved(a, "shared")
        elif not _is_matrix(a) or a.buffer is c.buffer:
            a = moved(a, "fragment")
    if obstacle:
        warn_slow(f"this gemm does not use the tensor cores: {obstacle}", gemm.location)
        return (*before, _multiply_add(replace(gemm, a=a, b=b)))
    if _is_matrix(c):
        return (*before, replace(gemm, a=a, b=b))
    held = moved(c, "fragment")
    if gemm.accumulate == FALSE:
        before.pop()
    return (*before, replace(gemm, a=a, b=b, c=held), Copy(held, c))


def _is_matrix(view: View) -> bool:
    return view.is_whole and len(view.extents) == 2


def _multiply_add(gemm: Gemm) -> Stmt:
    m, n, depth = gemm.sizes
    result = gemm.c.buffer
    dtype = dtypes.FLOAT32 if result.dtype.is_float and result.dtype.bits < 32 else result.dtype
    total, k = Buffer("total", (), dtype, "local"), Var("k")

    def entry(view: View, row: Expr, column: Expr, transposed: bool = False) -> Load:
        rank = len(view.extents)
        return Load(view.buffer, view.at((column, row) if transposed else (row, column), (rank - 2, rank - 1)))

    def body(position: Position) -> Block:
        i, j = position
        old = entry(gemm.c, i, j)
        a, b = entry(gemm.a, i, k, gemm.transpose_a), entry(gemm.b, k, j, gemm.transpose_b)
        step = Binary("+", Load(total, ()), Binary("*", cast(a, dtype), cast(b, dtype)))
        return (
            Store(total, (), Select(gemm.accumulate, cast(old, dtype), zero(dtype))),
            For(k, as_index(depth), (Store(total, (), step),)),
            Store(result, old.indices, cast(Load(total, ()), result.dtype)),
        )

    return parallel((m, n), body)
