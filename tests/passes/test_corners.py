"""The test at a tile's corners never passes a tile in which some element decides otherwise."""

import random

import numpy as np

from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.expressions import TRUE, Const, Unary, Var, binary, indices
from pytile.ir.statements import Parallel
from pytile.passes.lower.corners import Tile
from pytile.passes.options import Options
from pytile.passes.place import Place
from pytile.targets import TARGETS

ROW, COLUMN, EDGE = Var("i"), Var("j"), Var("edge")
VALUES = {EDGE: np.arange(-40, 41)[:, None, None], ROW: np.arange(4)[:, None], COLUMN: np.arange(8)}


def integer(rng, depth):
    if not depth:
        return rng.choice([ROW, COLUMN, EDGE, EDGE, Const(rng.randint(-9, 9))])
    op, left = rng.choice(["+", "+", "-", "*", "//", "truncdiv", "%", "min", "max"]), integer(rng, depth - 1)
    if op in ("*", "//", "truncdiv", "%") and rng.random() < 0.8:
        return binary(op, left, rng.choice([-3, 2, 3, 4]))
    return binary("*" if op in ("//", "truncdiv", "%") else op, left, integer(rng, rng.randrange(depth)))


def condition(rng, depth):
    if not depth:
        return binary(rng.choice(["<", "<=", "==", "!="]), integer(rng, 3), integer(rng, 1))
    op = rng.choice(["and", "or", "not"])
    inner = condition(rng, depth - 1)
    return Unary(op, inner) if op == "not" else binary(op, inner, condition(rng, depth - 1))


def test_a_tile_that_passes_has_one_outcome_for_random_conditions():
    place = Place(TARGETS["sm_80"], Options(), Facts().ranging(EDGE, -40, 40), frozenset(), Var("thread"), 0, 32, 32)
    tile, rng, passed = Tile(Parallel((ROW, COLUMN), indices(4, 8), ()), place, ()), random.Random(0), 0
    for _ in range(1000):
        mask, outcome = condition(rng, rng.randrange(3)), rng.random() < 0.5
        if (test := tile.narrowed(TRUE, mask, outcome)) is not None:
            passes = evaluate(test, {EDGE: VALUES[EDGE]})
            assert not np.any(np.logical_and(passes, evaluate(mask, VALUES) != outcome)), mask
            passed += np.any(passes)
    assert passed > 200
