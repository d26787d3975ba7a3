"""Turns an integer variable into a name for each of its values, if only the kernel's outermost statements assign it.

Facts follow a name, and a producer can compute it for itself.
"""

from dataclasses import replace

from pytile.ir.dtypes import EXACT
from pytile.ir.effects import exposed, written
from pytile.ir.expressions import Expr, Load, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import Let, Stmt, Store
from pytile.ir.walk import transform
from pytile.passes.place import Setting


def name_variables(kernel: Kernel, setting: Setting) -> Kernel:
    stores = {it for it in kernel.body if isinstance(it, Store) and it.buffer.scope == "local" and not it.indices}
    if not (candidates := {it.buffer for it in stores if it.buffer.dtype in EXACT}):
        return kernel
    candidates -= written(*(it for it in kernel.body if it not in stores)) | exposed(*kernel.body)
    names: dict[Expr, Expr] = {}
    body: list[Stmt] = []
    for stmt in kernel.body:
        stmt = transform(stmt, lambda it: names.get(it, it) if isinstance(it, Load) else it) if names else stmt
        if isinstance(stmt, Store) and stmt.buffer in candidates:
            names[Load(stmt.buffer, ())] = name = Var(stmt.buffer.name, stmt.buffer.dtype)
            stmt = Let(name, stmt.value, location=stmt.location)
        body.append(stmt)
    return replace(kernel, body=tuple(body))
