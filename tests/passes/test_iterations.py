"""The dependence analysis of parallel loops, held to a plain listing of every access."""

import itertools
import random
from collections import defaultdict

import pytest

from pytile.analysis.iterations import between_iterations
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import INT32
from pytile.ir.expressions import Buffer, Load, Var, as_index, binary, indices
from pytile.ir.statements import For, If, Store

ROW, COLUMN, INNER, BLOCK, SCALAR, WIDTH = map(Var, ("i", "j", "k", "block", "scalar", "width"))
TABLE, DATA = Buffer("table", indices(99, 99), INT32, "shared"), Buffer("data", indices(99), INT32, "global")
EXTENTS = {ROW: 4, COLUMN: 6, INNER: 2, BLOCK: 3}


def conflict_of(body, facts):
    found = list(between_iterations(body, (ROW, COLUMN), facts, None, {TABLE}))
    return (found[0].certain, found[0].possible) if found else (set(), set())


def random_index(rng, leaves, depth=2):
    if not depth or rng.random() < 0.2:
        return rng.choice(leaves)
    left, op = random_index(rng, leaves, depth - 1), rng.choice(["+", "+", "+", "-", "*", "//", "%", "^", "&", "min"])
    if op in ("//", "%", "&") or rng.random() < 0.3:
        return binary(op, left, rng.choice([1, 2, 3, 4, 6, 7]))
    return binary(op, left * rng.choice([1, 2, 6, 8]), random_index(rng, leaves, depth - 1))


@pytest.mark.parametrize("has_scalar", [False, True])
def test_no_is_a_proof_and_pure_arithmetic_gets_an_exact_answer(has_scalar):
    facts, leaves = Facts(), [ROW, ROW, COLUMN, COLUMN, INNER, BLOCK, *[SCALAR] * has_scalar]
    for var in (ROW, COLUMN, BLOCK):
        facts = facts.ranging(var, 0, EXTENTS[var] - 1)
    facts, answers = facts.ranging(SCALAR, -(2**21), 2**21), set()
    for seed in range(100):
        rng = random.Random(seed)
        stored = tuple(random_index(rng, leaves) for _ in range(2))
        loaded = rng.choice([stored, (stored[0], stored[1] + rng.randrange(9)), (random_index(rng, leaves), stored[1])])
        test = binary(rng.choice(["<", "=="]), random_index(rng, leaves[:5], 1), rng.randrange(5))
        guard = rng.choice([test, as_index(0) < 1])
        body = (For(INNER, as_index(2), (If(guard, (Store(TABLE, stored, Load(TABLE, loaded)),)),)),)
        users = defaultdict(list)
        for point in itertools.product(*map(range, EXTENTS.values()), [-3, 0, 1, 2, 5] if has_scalar else [0]):
            values = dict(zip((*EXTENTS, SCALAR), point, strict=True))
            for at, writes in ((stored, True), (loaded, False)) if evaluate(guard, values) else ():
                users[(*point[3:], *(int(evaluate(it, values)) for it in at))].append((writes, values))
        written = [found for found in users.values() if any(writes for writes, _ in found)]
        truth = {axis for axis in (ROW, COLUMN) if any(len({it[axis] for _, it in found}) > 1 for found in written)}
        certain, possible = conflict_of(body, facts)
        assert truth <= possible, seed
        assert has_scalar or truth == certain == possible or not written, seed
        answers.add(len(possible))
    assert answers == {0, 1, 2}


FLAT = BLOCK * 128 + ROW
# With sizes that are known only at run time: each element, its axes that certainly conflict, and those that may.
AT_RUN_TIME = {
    "flattened": ((ROW * WIDTH + COLUMN, 0), [], []),
    "unflattened": ((FLAT // SCALAR, FLAT % SCALAR * WIDTH + COLUMN), [], []),
    "swizzled": ((FLAT, binary("^", COLUMN, ROW % 8)), [], []),
    "another stride": ((ROW * SCALAR + COLUMN, 0), [], [ROW, COLUMN]),
    "scattered rows": ((Load(DATA, (ROW,)), COLUMN), [], [ROW]),
    "pairs of scattered rows": ((Load(DATA, (ROW // 2,)), COLUMN), [ROW], [ROW]),
    "wrapped": ((ROW, (COLUMN + SCALAR) % 1000), [COLUMN], [COLUMN]),
}


@pytest.mark.parametrize("name", AT_RUN_TIME)
def test_answers_with_run_time_sizes(name):
    at, certain, possible = AT_RUN_TIME[name]
    facts = Facts().ranging(WIDTH, 0, 2**31 - 1).ranging(SCALAR, 1, 2**31 - 1).ranging(BLOCK, 0, 2**23)
    facts = facts.counting(ROW, as_index(128)).counting(COLUMN, WIDTH)
    body = (Store(TABLE, indices(*at), Load(TABLE, indices(*at)) * 2),)
    assert conflict_of(body, facts) == (set(certain), set(possible))
