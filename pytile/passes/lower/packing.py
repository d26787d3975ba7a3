"""Keeps narrow elements packed in their registers. The device compiler would take each word apart and rebuild it."""

import math
from dataclasses import replace
from functools import cache

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import FLOAT8_E4M3, FLOAT16, UINT16
from pytile.ir.expressions import Address, Buffer, Call, Cast, Const, Expr, Load, Var, binary, cast
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, For, Invoke, Stmt, Store
from pytile.ir.walk import named_buffers, transform
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.build import unrolled
from pytile.passes.lower.picks import fixed_names, is_fixed, viewed_as
from pytile.passes.place import Place, Setting, rewrite_kernel

_WORD = 4  # bytes


def keep_packed(kernel: Kernel, setting: Setting) -> Kernel:
    arrays = [it for it in named_buffers(*kernel.body) if it.scope == "local" and it.dtype.bits == 8]
    if setting.target.is_amd or not arrays:
        return kernel
    fixed, pairs = fixed_names(kernel.body), cache(lambda array: viewed_as(array, UINT16))

    def copied(stmt: Stmt, place: Place) -> Block | None:
        return _by_words(stmt, fixed, place.facts) if isinstance(stmt, For) and stmt.unroll == 0 else None

    def widened(expr: Expr) -> Expr:
        """One instruction converts two neighbours, and the device compiler shares it between their uses."""
        match expr:
            case Cast(Load(Buffer(scope="local", base=None) as array, (at,)), dtype) if array.dtype == FLOAT8_E4M3:
                if dtype.is_float and array.bytes % 2 == 0 and is_fixed(at, fixed):
                    pair = Load(pairs(array), (binary("truncdiv", at, 2),))
                    return cast(Call("widen_one_of_pair", (pair, binary("truncmod", at, 2)), FLOAT16), dtype)
        return expr

    kernel = rewrite_kernel(kernel, setting, copied)
    return replace(kernel, body=tuple(transform(stmt, widened) for stmt in kernel.body))


def _by_words(loop: For, fixed: set[Var], facts: Facts) -> Block | None:
    """For a loop that only copies between local arrays of bytes, each from one aligned start."""
    starts: dict[Buffer, Expr] = {}
    copies = []
    for stmt in loop.body:
        if not isinstance(stmt, Store) or not isinstance(stmt.value, Load):
            return None
        for side in (stmt, stmt.value):
            if side.buffer.scope != "local" or side.buffer.base or side.buffer.dtype.bits != 8 or not side.indices:
                return None
            start = facts.simplify(side.indices[0] - loop.var)
            if not is_fixed(start, fixed - {loop.var}) or starts.setdefault(side.buffer, start) != start:
                return None
        copies.append((stmt.buffer, stmt.value.buffer))
    if not isinstance(loop.extent, Const):
        return None
    count = int(loop.extent.value)
    if (width := math.gcd(count, WIDEST_ACCESS, *map(facts.multiple, starts.values()))) < _WORD:
        return None

    def piece(number: Expr) -> Block:
        addresses = (tuple(Address(it, (starts[it] + number * width,)) for it in pair) for pair in copies)
        return tuple(Invoke("copy", it, (width,)) for it in addresses)

    return unrolled("c", count // width, piece)
