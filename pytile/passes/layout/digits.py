"""Splits a parallel loop's axes into digits, so that an index such as `i % 16` depends on some of them alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.expressions import Const, Expr, Var, as_index
from pytile.ir.statements import Let, Parallel, Store
from pytile.ir.walk import variables
from pytile.layout.fragment import Digits, fit_digits, places
from pytile.passes.tables import MOST_ENTRIES


def split_into_digits(loop: Parallel, store: Store, facts: Facts) -> Parallel | None:
    """An equal loop, with an axis for each digit that does not move the store. None if no axis needs splitting."""
    at = [facts.expand(index) for index in store.indices]
    axes: dict[Var, Expr] = {}
    lets = []
    for var, extent in zip(loop.vars, loop.extents, strict=True):
        digits = _digits(var, extent, at)
        if len(digits) < 2 or all(digit.stride for digit in digits):
            axes[var] = extent
            continue
        parts = [(Var(f"{var.name}_{place}", var.dtype), place, digit) for place, digit in reversed(places(digits))]
        axes |= {part: as_index(digit.extent) for part, _, digit in parts}
        first, *rest = (part * place for part, place, _ in parts)
        lets.append(Let(var, sum(rest, first), location=loop.location))
    return replace(loop, vars=tuple(axes), extents=tuple(axes.values()), body=(*lets, *loop.body)) if lets else None


def _digits(var: Var, extent: Expr, at: Sequence[Expr]) -> Digits:
    """Only a guess, made with every other variable at 0. Any split of an axis is right."""
    if not at or not isinstance(extent, Const) or not 1 < extent.value <= MOST_ENTRIES:
        return ()
    steps = np.arange(int(extent.value))
    values = {it: steps if it is var else 0 for index in at for it in variables(index)}
    try:
        table = np.stack([np.broadcast_to(evaluate(index, values), len(steps)) for index in at], axis=-1)
    except (LookupError, OverflowError):
        return ()
    return fit_digits(table - table[0]) or ()
