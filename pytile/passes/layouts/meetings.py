"""Finds the iterations of a parallel loop that reach the same element, by trying them all.

Data, run-time strides and run-time offsets are trusted to keep iterations apart. Any other unknown is tried at all its
values or, if they are too many, at a spread of them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pytile.ir.arithmetic import EXACT, Bounds, Facts, Sum, evaluate
from pytile.ir.dtypes import INT64
from pytile.ir.effects import written
from pytile.ir.expressions import Binary, Buffer, Const, Expr, Var, binary, static
from pytile.ir.statements import For, Let, Parallel, Stmt
from pytile.ir.walk import bound_by, loads, operands, subexpressions, substitute, transform, variables
from pytile.layout.fragment import Table

_MOST_TRIALS = 1 << 17  # of iterations and values together, unless the iterations alone are more
_FEW = 1024  # values of a variable
_FARTHEST = 999_983  # of its samples; a prime, so that it lines up with no tile
_MOST_VARIED = 4  # unknowns, each of which at least doubles the trials
_LONGEST = 128  # nodes of a definition
_LEAST_RIGHT_OPERAND = {"//": 1, "%": 1, "truncdiv": 1, "truncmod": 1, "<<": 0, ">>": 0}


class Visit(NamedTuple):
    """One statement's way to an element."""

    at: tuple[Expr, ...]
    conditions: tuple[Expr, ...]
    facts: Facts


class _Index(NamedTuple):
    """The terms of an index, by what is known of them."""

    moving: Sum  # arithmetic that differs between iterations
    opaque: Sum  # it differs too, but is trusted
    offset: Sum  # the same in all of them


class Meetings:
    def __init__(self, loop: Parallel, facts: Facts) -> None:
        self._loop, self._facts, self._shape = loop, facts, tuple(map(static, loop.extents))
        self._counters = set(loop.vars)  # and those of the loops inside
        self._definitions: dict[Var, Expr] = {}  # unlike those of Facts, they may read what the loop leaves alone
        self._names: dict[Var, Sequence[Expr]] = {}  # that have none, each with what it depends on
        self._unknowns: dict[Expr, Var] = defaultdict(lambda: Var("unknown"))

    def follow(self, stmt: Stmt, facts: Facts) -> None:
        """Takes in what a statement of the body binds."""
        if isinstance(stmt, For):
            self._counters.add(stmt.var)
        elif not isinstance(stmt, Let) or any(load.buffer.root in self._changed for load in loads(stmt)):
            self._names.update(dict.fromkeys(bound_by(stmt), self._loop.vars))
        elif len(subexpressions(value := substitute(facts.expand(stmt.value), self._definitions))) <= _LONGEST:
            self._definitions[stmt.var] = value
        else:
            self._names[stmt.var] = self._causes(value)

    def axes(self, visits: Sequence[Visit]) -> set[int]:
        """Those to walk in order, after which no two iterations meet by way of these statements."""
        groups = defaultdict(list)
        for visit in visits:
            indices = [self._sorted(substitute(index, self._definitions)) for index in visit.at]
            trusted = [(*it.opaque.terms.items(), *self._run_time_terms(it.offset)) for it in indices]
            groups[tuple(map(frozenset, trusted))].append((visit, indices))
        return {axis for group in groups.values() for axis in self._unsafe_axes(group)}

    @cached_property
    def _changed(self) -> set[Buffer]:
        return written(self._loop)

    def _varies(self, expr: Expr) -> bool:
        return any(var in self._counters or var in self._names for var in variables(expr))

    def _is_run_time(self, expr: Expr) -> bool:
        """Whether all iterations share it, and it is data or has too many values to try."""
        return not self._varies(expr) and (bool(loads(expr)) or _count(self._facts.bounds(expr)) > _FEW)

    def _run_time_terms(self, form: Sum) -> list[tuple[Expr, int]]:
        return [(term, factor) for term, factor in form.terms.items() if self._is_run_time(term)]

    def _sorted(self, index: Expr) -> _Index:
        form = self._facts.linear(index)
        moving, opaque, offset = Sum(), Sum(), Sum({}, form.constant)
        for term, factor in form.terms.items():
            is_strided = isinstance(term, Binary) and term.op == "*" and any(map(self._is_run_time, operands(term)))
            if not self._varies(term):
                offset += Sum({term: factor})
            elif is_strided or variables(term) & self._names.keys() or any(map(self._varies, loads(term))):
                opaque += Sum({term: factor})
            elif _is_arithmetic(self._tried(term)):
                moving += Sum({term: factor})
            else:  # it cannot be worked out, so the index keeps nothing apart
                return _Index(Sum(), Sum(), Sum())
        return _Index(moving, opaque, offset)

    def _causes(self, expr: Expr) -> list[Expr]:
        """Arithmetic such that the value is the same in two iterations if all of it is."""
        if expr.dtype not in EXACT:
            return self._causes_within([expr])
        index = self._sorted(expr)
        return [index.moving.build(INT64)] * bool(index.moving.terms) + self._causes_within(index.opaque.terms)

    def _causes_within(self, terms: Iterable[Expr]) -> list[Expr]:
        found: list[Expr] = []
        for term in terms:
            found += self._names.get(term, ()) if isinstance(term, Var) else ()
            found += (cause for operand in operands(term) for cause in self._causes(operand))
        return list(dict.fromkeys(found))

    def _tried(self, expr: Expr) -> Expr:
        """With a variable for each unknown, and defined for all its values."""

        def change(part: Expr) -> Expr:
            if part.dtype in EXACT and not self._varies(part) and not _is_arithmetic(part):
                return self._unknowns[part]
            if isinstance(part, Binary) and part.op in _LEAST_RIGHT_OPERAND and not isinstance(part.right, Const):
                return replace(part, right=binary("max", part.right, _LEAST_RIGHT_OPERAND[part.op]))
            return part

        return transform(expr, change)

    def _unsafe_axes(self, group: Sequence[tuple[Visit, list[_Index]]]) -> set[int]:
        first = group[0][1]
        causes = self._causes_within(term for index in first for term in index.opaque.terms)
        places = []
        for visit, indices in group:
            sums = (it.moving + it.offset - base.offset for it, base in zip(indices, first, strict=True))
            element = [self._tried(it) for it in (*(form.build(INT64) for form in sums), *causes)]
            # A condition that all iterations share keeps none of them apart.
            guards = filter(self._varies, (substitute(it, self._definitions) for it in visit.conditions))
            places.append((visit._replace(conditions=tuple(map(self._tried, guards))), element))
        try:
            rows = np.concatenate(list(_trials(self._loop.vars, self._shape, self._counters, places)))
        except LookupError:
            return set()
        elements, positions = rows[:, 1:], np.unravel_index(rows[:, 0], self._shape)
        count = _distinct(elements)
        # An axis is safe if the element alone says where on it the iteration lies.
        axes = range(len(self._shape)) if count < len(elements) else ()
        return {axis for axis in axes if _distinct(np.c_[elements, positions[axis]]) > count}


def _trials(
    loop_vars: Sequence[Var], shape: Sequence[int], counters: set[Var], places: Sequence[tuple[Visit, list[Expr]]]
) -> Iterator[Table]:
    """For each visit, rows of an iteration's number, the unknowns that all iterations share, and an element."""
    used = [_in_order(element, loop_vars) for _, element in places]
    shared = list(dict.fromkeys(var for found in used for var in found if var not in counters))
    own = [[var for var in found if var in counters] for found in used]
    room = _MOST_TRIALS / math.prod(shape) / len(places)
    unknowns = max(1, len(shared) + max(map(len, own)))
    most = max(2 if unknowns <= _MOST_VARIED else 1, min(int(room ** (1 / unknowns)), _FEW))
    hulls = {var: [end for visit, _ in places for end in visit.facts.bounds(var)] for var in shared}
    for (visit, element), inner in zip(places, own, strict=True):
        bounds = {var: Bounds(min(ends), max(ends)) for var, ends in hulls.items()}
        bounds |= {var: visit.facts.bounds(var) for var in inner}
        samples = [_samples(known, most) for known in bounds.values()]
        numbers, *others = (it.reshape(-1) for it in np.meshgrid(np.arange(math.prod(shape)), *samples, indexing="ij"))
        values = dict(zip((*loop_vars, *bounds), (*np.unravel_index(numbers, shape), *others), strict=True))
        runs = np.ones(len(numbers), bool)
        for condition in visit.conditions:
            with suppress(LookupError):
                runs &= evaluate(condition, values) != 0
        columns = (numbers, *(values[var] for var in shared), *(evaluate(index, values) for index in element))
        yield np.stack(np.broadcast_arrays(*columns), axis=1)[runs]


def _in_order(element: Sequence[Expr], known: Sequence[Var]) -> list[Var]:
    parts = (part for index in element for part in subexpressions(index))
    return list(dict.fromkeys(part for part in parts if isinstance(part, Var) and part not in set(known)))


def _count(bounds: Bounds) -> int:
    return bounds.high - bounds.low + 1


def _samples(bounds: Bounds, most: int) -> Table:
    """Half are the first that are not negative, and the rest grow by ever longer steps."""
    if _count(bounds) <= most:
        return np.arange(bounds.low, bounds.high + 1)
    first, near = max(bounds.low, min(0, bounds.high - most)), (most + 1) // 2
    far = np.geomspace(min(bounds.high - first, _FARTHEST), near, most - near, endpoint=False)
    return first + np.append(np.arange(near), far.round().astype(np.int64))


def _is_arithmetic(expr: Expr) -> bool:
    with suppress(LookupError):
        evaluate(expr, dict.fromkeys(variables(expr), 1))
        return True
    return False


def _distinct(rows: Table) -> int:
    numbers = np.zeros(len(rows), np.int64)
    for column in rows.T:
        values, ranks = np.unique(column, return_inverse=True)
        numbers = numbers * len(values) + ranks
    return len(np.unique(numbers))
