"""Facts against direct evaluation: random expressions, checked at every point of a small grid."""

import itertools
import random

import numpy as np
import pytest

from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from pytile.ir.expressions import Binary, Call, Const, Select, Unary, Var
from pytile.ir.walk import subexpressions
from tests.ir.random_integers import EDGES, INTEGERS, X, Y, Z, condition, defined, integer, run


def situation(rng, is_large):
    """Some facts, the variables that they speak of, and points at which they hold."""
    facts, ranges = Facts(), []
    for var in (X, Y, Z):
        if is_large and rng.random() < 0.7:
            ranges.append(sorted(rng.sample(EDGES, 5)))
            facts = facts.ranging(var, ranges[-1][0], ranges[-1][-1]) if rng.random() < 0.5 else facts
            continue
        low = rng.choice((0, 0, 0, 1, -3, -9, 14))
        ranges.append(range(low, low + rng.choice((1, 2, 3, 4, 8))))
        facts = facts.ranging(var, low, ranges[-1][-1])
    names, points = [X, Y, Z], [dict(zip((X, Y, Z), p, strict=True)) for p in itertools.product(*ranges)]
    for _ in range(rng.randrange(4)):
        if (kind := rng.random()) < 0.4:
            holds = condition(rng, names, 1)
            facts, points = facts.assuming(holds), [point for point, value in defined(holds, points) if value]
            continue
        var, expr = Var("bound"), integer(rng, names, 2)
        if kind < 0.8:
            facts, points = facts.binding(var, expr), [{**p, var: value} for p, value in defined(expr, points)]
        else:
            counts = [(point, {0, n // 2, n - 1}) for point, n in defined(expr, points) if n > 0]
            facts, points = facts.counting(var, expr), [{**p, var: i} for p, each in counts for i in each]
        names = [*names, var]
    return facts, names, rng.sample(points, min(len(points), 24))


def check(seed, is_large):
    rng = random.Random(seed)
    facts, names, points = situation(rng, is_large)
    expr, holds = integer(rng, names, rng.choice((2, 3, 4)), rng.choice(INTEGERS)), condition(rng, names, 2)
    simple, (low, high), multiple = facts.simplify(expr), facts.bounds(expr), facts.multiple(expr)
    constant = facts.constant(expr)
    assert simple.dtype == expr.dtype, seed
    for point, value in defined(expr, points):
        assert run(simple, point) == value, seed  # and no step of it overflows
    for point, value in defined(expr, points, exact=True):
        assert run(simple, point, exact=True) == value, seed
        assert low <= value <= high, seed
        assert value % multiple == 0 if multiple else value == 0, seed
        assert constant in (None, value), seed
    simple, is_proved = facts.simplify(holds), facts.proves(holds)
    for point, value in defined(holds, points):
        assert run(simple, point) == value, seed
        assert value or not is_proved, seed


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "near_overflow"])
@pytest.mark.parametrize("batch", range(3))
def test_facts_agree_with_direct_evaluation(batch, is_large):
    for seed in range(batch * 250, (batch + 1) * 250):
        check(seed, is_large)


TILE = Facts().ranging(X, 0, 7).ranging(Y, 0, 63)


@pytest.mark.parametrize(
    ("expr", "simple"),
    [
        ((X * 64 + Y) // 64, X),
        ((X * 64 + Y) % 64, Y),
        ((X + 1) * 64 - X * 64, Const(64)),
        (Z // 8 * 8 + Z % 8, Z),
        (Z - Z // 8 * 8, Z % 8),
        (Z // 4 // 8, Z // 32),
        (Binary("min", X, Const(7)), X),
        (Binary("truncdiv", Y, Const(8)), Y // 8),
    ],
)
def test_the_rewrites_that_addresses_depend_on(expr, simple):
    assert TILE.simplify(expr) == simple


def test_a_guard_is_proved_through_names_and_assumptions():
    row = Var("row")
    facts = TILE.binding(row, X * 64 + Y)
    assert facts.proves(row < 512)
    assert not facts.proves(row < Z)
    assert facts.assuming(X * 64 + Y < Z).proves(row < Z)
    assert facts.multiple(X * 64 + 16) == 16


SIZES = Facts().ranging(Y, 0, INT32.largest).ranging(Z, 0, 15)
NAME, FLAG = Var("name"), Var("flag", BOOL)
WHOLE = Binary("==", Y % 16, Const(0))


@pytest.mark.parametrize(
    ("facts", "proved", "too_much"),
    [
        (SIZES.counting(X, Y // 16), X * 16 + Z < Y, X * 16 + Z + 1 < Y),
        (SIZES.counting(X, (Y + 15) // 16), X * 16 < Y, X * 16 + 1 < Y),
        (SIZES.counting(X, (Y + 15) // 16).assuming(WHOLE), X * 16 + Z < Y, X * 16 + Z + 1 < Y),
        (SIZES.counting(X, Y), X // 16 < (Y + 15) // 16, X // 16 < (Y + 14) // 16),
        (SIZES.counting(X, Binary("min", Y, Z)), X < Y, X + 1 < Y),
        (SIZES, Binary("min", X, Y - 1) < Y, Binary("max", X, Y - 1) < Y),
        (SIZES, Z - Z // 4 * 4 < 4, Z - Z // 4 * 4 < 3),
        (Facts().assuming(X < Z).assuming(Z <= Y), X < Y, X + 1 < Y),
        (SIZES.assuming(Binary("or", WHOLE, Binary("==", Y % 24, Const(0)))), Y % 8 <= 0, Y % 16 <= 0),
        (SIZES, Select(Z < 8, Z + 8, Z - 8) < 16, Select(Z < 9, Z + 8, Z - 8) < 16),
        (SIZES.binding(NAME, Y // 16), Y - NAME * 16 < 16, Y - NAME * 16 < 15),
        (SIZES.binding(FLAG, X >= Y).assuming(Unary("not", FLAG)), X < Y, X + 1 < Y),
        (SIZES, Select(X >= 0, X, Z) >= 0, Select(X >= -1, X, Z) >= 0),
    ],
)
def test_a_guard_is_proved_by_how_its_terms_relate(facts, proved, too_much):
    assert facts.proves(proved) and not facts.proves(too_much)


def test_inequalities_of_quotients_and_extremes_agree_with_direct_evaluation():
    """Random expressions seldom share terms, as a guard does with the extent that proves it."""

    def side(rng):
        part = rng.choice((X, Y, Z)) * rng.choice((1, 1, 2, 4, -1)) + rng.randint(-4, 4)
        other = rng.choice((X, Y, Z))
        forms = [part, part + other, part // rng.choice((2, 3, 4)) * rng.choice((1, 2, 4)), (part + other) // 4]
        return rng.choice([*forms, Binary(rng.choice(("min", "max")), part, other)])

    points = dict(zip((X, Y, Z), np.indices((25, 25, 25)).reshape(3, -1) - 8, strict=True))
    proofs = 0
    for rng in map(random.Random, range(120)):
        given = [side(rng) < side(rng), rng.choice([side(rng) <= side(rng), Binary("==", Y % 4, Const(0))])]
        facts = Facts().ranging(X, -8, 16).assuming(given[0]).assuming(given[1])
        holds = evaluate(given[0], points) & evaluate(given[1], points)
        sides = [part for it in given for part in (it.left, it.right)]
        for left, right in itertools.product([*sides, side(rng)], repeat=2):
            if facts.proves(goal := left < right + rng.randint(-2, 2)):
                assert np.broadcast_to(evaluate(goal, points), holds.shape)[holds].all(), (given, goal)
                proofs += 1
    assert proofs > 400


def test_a_long_chain_of_names_does_not_grow_exponentially():
    facts, value = Facts(), X
    for _ in range(40):
        name = Var("hash")
        facts, value = facts.binding(name, Binary("^", value, Binary(">>", value, Const(3)))), name
    assert len(list(subexpressions(facts.expand(value)))) < 500


def test_a_sum_of_many_terms_is_not_built_as_one_chain():
    names = [Var("x") for _ in range(400)]
    parts = [name * (n % 7 - 3 or 5) + 1 for n, name in enumerate(names)]
    while len(parts) > 1:
        parts = [*parts[2:], parts[0] - parts[1]]
    values, facts = {name: n * n % 101 for n, name in enumerate(names)}, Facts()
    assert evaluate(facts.simplify(facts.simplify(parts[0])), values) == evaluate(parts[0], values)


def test_a_count_of_tiles_over_an_unbounded_size_is_not_negative():
    assert Facts().ranging(X, 0, INT32.largest).bounds((X + 63) // 64).low == 0


def test_a_constant_shift_wraps():
    assert Facts().simplify(Binary("<<", Const(-48, INT64), Const(60, INT64))) == Const(0, INT64)


def test_constants_keep_their_bounds_in_a_branch_that_is_never_taken():
    assert Facts().ranging(X, 0, 0).assuming(X > 0).bounds(Const(64)) == (64, 64)


def test_what_is_remembered_of_an_expression_keeps_the_sign_of_a_zero():
    facts = Facts()
    for zero in (0.0, -0.0):
        bits = Call("reinterpret", (Const(zero, FLOAT32),))
        assert str(facts.simplify(bits).args[0].value) == str(zero)


def test_many_names_share_their_tables():
    names, chain = [Var("name") for _ in range(2000)], [Facts().ranging(X, 0, 7)]
    for number, name in enumerate(names):
        chain.append(chain[-1].binding(name, X + number))
    assert all(chain[-1].bounds(name) == (number, number + 7) for number, name in enumerate(names))
    assert chain[-1].ranging(names[0], 2, 3).bounds(names[0]) == (2, 3)
    assert names[1000] not in chain[1000].ranges
    layers = {id(layer): len(layer) for facts in chain for layer in getattr(facts.ranges, "maps", [facts.ranges])}
    assert sum(layers.values()) < 100 * len(names)
