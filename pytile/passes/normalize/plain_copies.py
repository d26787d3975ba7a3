"""Takes out masks that only repeat a bounds check, so that TMA can load a GEMM's tiles and store its result.

    a[i, j] = A[row + i, j] if row + i < M else 0        if row + i < M: C[row + i, j] = acc[i, j]

A load outside a tensor gives zero, and a store there does nothing.
"""

import math
from dataclasses import replace

from pytile.ir.dtypes import BOOL
from pytile.ir.expressions import TRUE, Binary, Buffer, Const, Expr, Load, Select, Var, is_memory
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Gemm, If, Let, Parallel, Stmt, Store
from pytile.ir.walk import subexpressions, substitute
from pytile.passes.build import inside, without_unused_lets
from pytile.passes.place import Place, Setting, contains, rewrite_kernel


def unmask_copies(kernel: Kernel, setting: Setting) -> Kernel:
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
            if is_zero and is_implied(mask, load) and all(_cannot_fault(it, place) for it in load.indices):
                return replace(stmt, value=load)
        case If(mask, (Store() as store,), ()) if is_implied(mask, store) and _cannot_fault(store, place):
            return store
    return None


def _cannot_fault(node: Expr | Stmt, place: Place) -> bool:
    """Where the mask would have skipped it."""
    facts = place.facts

    def is_safe(part: Expr) -> bool:
        match part:
            case Load(buffer) if is_memory(buffer):
                return False
            case Load(buffer, at) if inside(buffer, at, place.options) == TRUE:  # it has no bounds check
                return all(facts.proves(i >= 0) and facts.proves(i < n) for i, n in zip(at, buffer.shape, strict=True))
            case Binary("//" | "%" | "truncdiv" | "truncmod", _, divisor) if divisor.dtype.is_integer:
                return facts.bounds(divisor).low > 0
        return True

    return all(map(is_safe, subexpressions(node)))
