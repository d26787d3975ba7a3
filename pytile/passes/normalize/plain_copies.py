"""Simplifies the copies around a GEMM, so that the scheduler sees plain loads of tiles and stores of results."""

import math
from dataclasses import replace

from pytile.ir.dtypes import BOOL
from pytile.ir.effects import exposed, read, touched
from pytile.ir.expressions import TRUE, Buffer, Const, Expr, Load, Select, Var
from pytile.ir.function import Kernel
from pytile.ir.intrinsics import UNORDERED
from pytile.ir.statements import Block, Copy, Gemm, If, Let, Parallel, Split, Stmt, Store
from pytile.ir.walk import jumps, map_blocks, statements, substitute
from pytile.passes.build import inside, without_unused_lets
from pytile.passes.freedom import cannot_fault
from pytile.passes.place import Place, Setting, contains, rewrite_kernel


def drop_dead_loads(kernel: Kernel, setting: Setting) -> Kernel:
    """Those whose whole tile a later copy overwrites before any use."""

    def fills(stmt: Stmt) -> Buffer | None:
        is_load = isinstance(stmt, Copy) and (stmt.src.buffer.scope, stmt.dst.buffer.scope) == ("global", "shared")
        return (
            stmt.dst.buffer if isinstance(stmt, Copy) and is_load and stmt.dst.is_whole and not stmt.by_hand else None
        )

    def is_dead(stmt: Stmt, rest: Block) -> bool:
        if not (tile := fills(stmt)):
            return False
        for later in rest:
            if tile.root in touched(later):
                return fills(later) is tile and tile.root not in read(later) | exposed(*kernel.body)
            if jumps(later) or any(it.ordering() != UNORDERED for it in statements((later,))):
                break
        return False

    def live(block: Block) -> Block:
        return tuple(map_blocks(it, live) for at, it in enumerate(block) if not is_dead(it, block[at + 1 :]))

    is_automatic = setting.options.barriers and not contains(Split, kernel)
    return replace(kernel, body=live(kernel.body)) if is_automatic and contains(Gemm, kernel) else kernel


def unmask_copies(kernel: Kernel, setting: Setting) -> Kernel:
    """Takes out masks that only repeat a bounds check: a load outside a tensor gives zero, and a store does nothing.

    a[i, j] = A[row + i, j] if row + i < M else 0        if row + i < M: C[row + i, j] = acc[i, j]
    """
    if not (setting.target.has_tma and contains(Gemm, kernel)):
        return kernel

    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, Parallel):
            return None
        if not loop.body or not all(isinstance(it, Let) for it in loop.body[:-1]):
            return (loop,)
        (place,) = place.inside(loop)
        masks: dict[Var, Expr] = {}
        for let in (it for it in loop.body if isinstance(it, Let)):
            place = place.after(let)
            masks |= {let.var: substitute(let.value, masks)} if let.var.dtype == BOOL else {}
        store = _unmasked(loop.body[-1], masks, place)
        return (replace(loop, body=without_unused_lets((*loop.body[:-1], store))) if store else loop,)

    return rewrite_kernel(kernel, setting, change)


def _unmasked(stmt: Stmt, masks: dict[Var, Expr], place: Place) -> Store | None:
    def is_implied(mask: Expr, access: Load | Store) -> bool:
        facts = place.facts.assuming(inside(access.buffer, access.indices, place.options))
        is_tensor = access.buffer.scope == "global" and not access.buffer.base
        return is_tensor and facts.simplify(substitute(mask, masks)) == TRUE

    match stmt:
        case Store(Buffer(scope="shared"), _, Select(mask, Load() as load, Const(filler))):
            is_zero = filler == 0 and math.copysign(1, filler) > 0
            if is_zero and is_implied(mask, load) and all(cannot_fault(it, place) for it in load.indices):
                return replace(stmt, value=load)
        case If(mask, (Store() as store,), ()) if is_implied(mask, store) and cannot_fault(store, place):
            return store
    return None
