"""Divides outside a select, so that with fast math the elements of a row share one reciprocal.

    acc[i, j] = acc[i, j] / total[i] if total[i] > 0 else 0

The device compiler keeps that division under its condition, and then repeats the reciprocal for each element.
"""

from dataclasses import replace

from pytile.ir.expressions import Binary, Expr, Select, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Let, Parallel, Stmt, Store
from pytile.ir.walk import loads, variables
from pytile.passes.freedom import cannot_fault
from pytile.passes.place import Place, Setting, rewrite_kernel


def share_reciprocals(kernel: Kernel, setting: Setting) -> Kernel:
    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, Parallel):
            return None
        match loop.body:
            case [Store(value=Select() as select) as store]:
                for arm in ("then", "otherwise"):
                    if _divides_a_row(value := getattr(select, arm), loop, place):
                        quotient = Let(Var("quotient", value.dtype), value, location=store.location)
                        body = quotient, replace(store, value=replace(select, **{arm: quotient.var}))
                        return (replace(loop, body=body),)
        return (loop,)

    return rewrite_kernel(kernel, setting, change) if setting.options.fast_math else kernel


def _divides_a_row(value: Expr, loop: Parallel, place: Place) -> bool:
    if not (isinstance(value, Binary) and value.op == "/") or variables(value.right) >= set(loop.vars):
        return False
    return all(it.buffer.scope == "fragment" for it in loads(value)) and cannot_fault(value, place.inside(loop)[0])
