"""The choice of 32 or 64 bits, against exact arithmetic: random indices and guards, at sizes up to the largest."""

import random

import pytest

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import INT32, INT64
from pytile.ir.expressions import ONE, ZERO, Buffer, Const, Load, Select, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import If, Let, Store
from pytile.ir.walk import subexpressions
from pytile.passes.lower.widths import choose_widths
from pytile.passes.options import Options
from pytile.passes.place import Setting
from pytile.targets import TARGETS
from tests.ir.random_integers import EDGES, condition, integer, run

SIZE, SCALAR, BLOCK, THREAD, DATA = (Var(name) for name in ("size", "scalar", "block", "thread", "data"))
TENSOR, REGISTER = Buffer("tensor", (Const(2**40, INT64),), INT32, "global"), Buffer("register", (), INT32, "local")
GRID = (SIZE + 63) // 64


def widened(body, **options):
    kernel = Kernel((GRID, ONE, ONE), (BLOCK, Var("y"), Var("z")), 64, THREAD, body)
    facts = Facts().ranging(SIZE, 0, INT32.largest)
    return choose_widths(kernel, Setting(TARGETS["sm_80"], Options(**options), facts, frozenset()))


def effects(block, point, exact):
    """The index of each store to the tensor, and the value of each to the register."""
    for stmt in block:
        match stmt:
            case Let(var, Load()):
                point = {**point, var: point[DATA]}
            case Let(var, value):
                point = {**point, var: run(value, point, exact)}
            case If(test, then):
                yield from effects(then if run(test, point, exact) else (), point, exact)
            case Store(_, at, value):
                yield run(at[0] if at else value, point, exact)


def random_body(rng):
    names, name = [SIZE, SCALAR, BLOCK, BLOCK, THREAD, DATA], Var("name")
    lets = Let(DATA, Load(TENSOR, (ZERO,))), Let(name, integer(rng, names, 2))
    stores = (Store(TENSOR, (index,), ZERO) for index in (name, integer(rng, [*names, name], 3)))
    mask = Select(rng.choice((SIZE, SCALAR, BLOCK * 4096)) + THREAD * rng.choice((1, -2)) < name, ONE, ZERO)
    return *lets, If(condition(rng, [*names, name], 2), tuple(stores)), Store(REGISTER, (), mask)


def only_low_bits_count(body):
    """Then the author's own overflow is left as it is."""
    parts = [it for stmt in (*body, *body[2].then) for it in subexpressions(stmt)]
    return any(getattr(it, "op", "") in ("<<", "&") or it.dtype.kind == "uint" or it.dtype == "int8" for it in parts)


@pytest.mark.parametrize("small_sizes", [True, False])
def test_no_step_overflows_and_each_index_is_exact(small_sizes):
    compared = 0
    for seed in range(500):
        rng = random.Random(seed)
        if only_low_bits_count(body := random_body(rng)):
            continue
        kernel = widened(body, small_sizes=small_sizes)
        assert small_sizes or not kernel.size_limits
        for _ in range(40):
            size = rng.choice([n for n in EDGES if n > 0])
            point = {SIZE: size, SCALAR: rng.choice(EDGES), DATA: rng.choice(EDGES), THREAD: rng.choice((0, 63))}
            point[BLOCK] = rng.choice((0, (size - 1) // 64))
            try:
                wanted = list(effects(body, point, exact=True))
                if not all(run(limit, point, exact=True) for limit in kernel.size_limits):
                    continue
            except ArithmeticError:  # it divides by zero, or passes 64 bits
                continue
            assert list(effects(kernel.body, point, exact=False)) == wanted, seed
            compared += 1
    assert compared > 2000


def test_sizes_keep_32_bits_up_to_the_limit_and_data_does_not():
    by_size, by_data = (Store(TENSOR, (row * SCALAR + THREAD,), ZERO) for row in (BLOCK, DATA))
    kernel = widened((Let(DATA, Load(TENSOR, (ZERO,))), by_size, by_data))
    assert [stmt.indices[0].dtype for stmt in kernel.body[1:]] == [INT32, INT64]

    def is_taken(blocks, row):
        return all(run(limit, {SIZE: blocks * 64, SCALAR: row}, exact=True) for limit in kernel.size_limits)

    assert is_taken(2**20, 2048) and is_taken(2, 2**30) and not is_taken(2**20 + 1, 2048)
