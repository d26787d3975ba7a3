"""Keeps a small local array in registers though a value known only at run time picks among a few of its elements.

Registers have no addresses, so one such index would put the whole array in local memory. Here it selects instead.
"""

import math
from collections.abc import Mapping

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import INT32, UINT32, DType
from pytile.ir.expressions import Address, Buffer, Call, Const, Expr, Lambda, Load, Var, binary, cast, indices
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.statements import Block, For, If, Let, Stmt, Store
from pytile.ir.walk import loads, map_operands, named_buffers, statements, subexpressions, transform, variables
from pytile.passes.build import unrolled
from pytile.passes.place import Place, Setting, rewrite_inside, rewrite_kernel, visit

_MOST_CHOICES, _MOST_BYTES = 8, 256


@record()
class _Choice:
    """An index that is `first + number * step`, where only `number` is unknown to the device compiler."""

    first: Expr
    step: int
    count: int
    number: Expr


def select_registers(kernel: Kernel, setting: Setting) -> Kernel:
    fixed = fixed_names(kernel.body)
    picked = {it for stmt in statements(kernel.body) for it in _picked(stmt, fixed)}
    arrays = {it.buffer for it in picked if it.buffer.bytes <= _MOST_BYTES}
    arrays -= {it.root for it in named_buffers(*kernel.body) if it.base} if arrays else set()
    for stmt, place in visit(kernel.body, setting.enter(kernel)) if arrays else ():
        for element in _picked(stmt, fixed):
            if isinstance(element, Address) or element.buffer.base or not _choice(element, fixed, place.facts):
                arrays.discard(element.buffer.root)

    words = {it: viewed_as(it, UINT32) for it in arrays if it.dtype.bits in (8, 16) and it.bytes % UINT32.bytes == 0}

    def change(stmt: Stmt, place: Place) -> Block:
        def choice_of(element: Load) -> _Choice | None:
            is_picked = element.buffer in arrays and element.indices and not is_fixed(element.indices[0], fixed)
            return _choice(element, fixed, place.facts) if is_picked else None

        def selected(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or not (choice := choice_of(expr)):
                return expr
            return _selection(expr.buffer, choice, words)

        stmt = map_operands(rewrite_inside(stmt, place, change), lambda operand: transform(operand, selected))
        if isinstance(stmt, Store) and (choice := choice_of(Load(stmt.buffer, stmt.indices))):
            return _stores(stmt, choice)
        return (stmt,)

    return rewrite_kernel(kernel, setting, change) if arrays else kernel


def viewed_as(array: Buffer, dtype: DType) -> Buffer:
    shape = indices(array.bytes // dtype.bytes)
    return Buffer(f"{array.name}_packed", shape, dtype, "local", base=array, location=array.location)


def _selection(array: Buffer, choice: _Choice, words: Mapping[Buffer, Buffer]) -> Expr:
    """Narrow elements are picked with the rest of their word, so that neighbours share their selects."""
    k, dtype = Var("k"), array.dtype
    at = choice.first + k * choice.step
    if array not in words or choice.step % (count := UINT32.bytes // dtype.bytes):
        return Call("pick", (choice.number, Lambda((k,), Load(array, (at,)))), dtype, (choice.count,))
    each = Lambda((k,), Load(words[array], (binary("truncdiv", at, count),)))
    word = Call("pick", (choice.number, each), UINT32, (choice.count,))
    return Call("part_of_word", (word, binary("truncmod", choice.first, count)), dtype, (dtype.cpp,))


def _stores(store: Store, choice: _Choice) -> Block:
    number, value = Let(Var("picked"), choice.number), Let(Var("value", store.buffer.dtype), store.value)

    def each(k: Expr) -> Block:
        return (If(binary("==", number.var, k), (Store(store.buffer, (choice.first + k * choice.step,), value.var),)),)

    return number, value, *unrolled("k", choice.count, each)


def fixed_names(body: Block) -> set[Var]:
    """Those that become constants once loops are unrolled."""
    fixed: set[Var] = set()
    for stmt in statements(body):
        is_unrolled = isinstance(stmt, For) and stmt.unroll == 0 and is_fixed(stmt.extent, fixed)
        if isinstance(stmt, For | Let) and (is_unrolled or (isinstance(stmt, Let) and is_fixed(stmt.value, fixed))):
            fixed.add(stmt.var)
    return fixed


def is_fixed(expr: Expr, fixed: set[Var]) -> bool:
    return variables(expr) <= fixed and not loads(expr)


def _picked(stmt: Stmt, fixed: set[Var]) -> list[Load | Address]:
    """Its accesses to local arrays at indices that are not fixed."""
    parts = [*subexpressions(stmt), *([Load(stmt.buffer, stmt.indices)] if isinstance(stmt, Store) else [])]
    elements = [it for it in parts if isinstance(it, Load | Address) and it.buffer.scope == "local" and it.indices]
    return [it for it in elements if not is_fixed(it.indices[0], fixed)]


def _choice(element: Load, fixed: set[Var], facts: Facts) -> _Choice | None:
    form = facts.linear(cast(element.indices[0], INT32))
    unknown = Sum({term: c for term, c in form.terms.items() if not is_fixed(term, fixed)})
    step = math.gcd(*unknown.terms.values())
    if not step:
        return None
    number = unknown.split(step)[0]
    low, high = _bounds(number, facts)
    first = (form - unknown + Sum({}, low * step)).build(INT32)
    start, end = facts.bounds(first)
    if high - low >= _MOST_CHOICES or start < 0 or end + (high - low) * step >= math.prod(element.buffer.static_shape):
        return None
    return _Choice(first, step, high - low + 1, (number - Sum({}, low)).build(INT32))


def _bounds(form: Sum, facts: Facts) -> tuple[int, int]:
    """An index that the simulator checks lies within its axis."""
    low = high = form.constant
    for term, coefficient in form.terms.items():
        match term:
            case Call("in_range", (_, Const(int(extent)))):
                ends = [0, coefficient * (extent - 1)]
            case _:
                ends = [coefficient * end for end in facts.bounds(term)]
        low, high = low + min(ends), high + max(ends)
    return low, high
