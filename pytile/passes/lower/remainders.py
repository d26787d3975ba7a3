"""Hides from NVIDIA's compiler that a remainder is taken of a loop's counter.

Its release 13.0 may work out `(k + 2) % 3 * 9` as `18 + u8(9 * k - 27 * ((k + 2) / 3))`, which can be 256 too large.
"""

from dataclasses import replace

from pytile.ir.effects import written
from pytile.ir.expressions import Binary, Buffer, Call, Const, Expr, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import For, Let, Loop
from pytile.ir.walk import loads, statements, transform, variables
from pytile.passes.place import Setting


def hide_counters(kernel: Kernel, setting: Setting) -> Kernel:
    if setting.target.is_amd:
        return kernel
    counters: set[Var | Buffer] = set()

    def counts(expr: Expr) -> bool:
        return not counters.isdisjoint({*variables(expr), *(load.buffer for load in loads(expr))})

    for stmt in statements(kernel.body):
        if isinstance(stmt, Loop) or (isinstance(stmt, For) and stmt.unroll != 0):
            counters.update(it for it in written(stmt) if it.scope == "local")
            counters.update([stmt.var] if isinstance(stmt, For) else [])
        elif isinstance(stmt, Let) and counts(stmt.value):
            counters.add(stmt.var)

    def change(expr: Expr) -> Expr:
        match expr:
            case Binary("%" | "truncmod", left, Const(int(divisor))) if divisor.bit_count() > 1 and counts(left):
                return replace(expr, left=Call("opaque", (left,), left.dtype))
        return expr

    return replace(kernel, body=tuple(transform(stmt, change) for stmt in kernel.body))
