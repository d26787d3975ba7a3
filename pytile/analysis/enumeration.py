"""Finds the accesses that reach one element by listing them all, where algebra could not keep them apart.

Only a full list of pure arithmetic proves that there are none. Otherwise each run-time value is taken to be as kind as
it can be: a large stride or offset, or data that never repeats. A loop's run-time extent is tried both large and small.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from pytile.analysis.references import Reference, References
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.intervals import Bounds
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import EXACT, INT64
from pytile.ir.expressions import Binary, Expr, Var, cast
from pytile.ir.walk import subexpressions, variables
from pytile.layout.fragment import Table

_MOST_ROWS, _FEW_ROWS = 1 << 23, 1 << 16  # of a full list, and of one that can prove nothing anyway
_FEW_VALUES = 4  # such a list keeps at least these of each variable, and the most of those that it asks about
_MOST_VALUES = 1 << 20  # a variable with more counts as a run-time value
_LARGE, _SPACING = 1_000_003, 104_729  # primes, which line up with no tile
_SMALL = 61  # a size with which a list reaches the end of a loop
_MIXER = 0x2545F4914F6CDD1D


class Enumeration:
    """`is_arithmetic` says that no run-time value takes part, and `is_full` that the list is exact."""

    def __init__(self, references: References, found: Sequence[Reference]) -> None:
        self._references, self._found = references, found
        self._own = {*references.axes, *references.counters}
        by_axis = [self._moving_parts(it) for it in zip(*(it.indices or () for it in found), strict=True)]
        self._forms = [[forms[number] for forms in by_axis] for number in range(len(found))]
        leaves = self._leaves(term for forms in self._forms for form in forms for term in form.terms)
        self._shared = [it for it in leaves if it not in self._own and not self._is_run_time(it)]
        limits = [Sum(dict(form)).build(INT64) <= most for form, most in references.facts.ceilings.items()]
        self._guards = [[*limits, *(part for guard in it.guards for part in _conjuncts(guard))] for it in found]
        # The run-time extents of the axes that the indices use.
        walked = leaves.keys() & references.axes
        self._extents = [it for it in limits if not walked.isdisjoint(variables(it)) and self._has_run_time(it)]
        self._sizes = list(filter(self._is_run_time, self._leaves(self._extents)))
        # As in `if x[i, j] == peak[i]: where[i] = j`, kind data lets one iteration along j through to a single store.
        data = (it for it in self._leaves(self._guards[0]) if it in references.unknowns and self._is_run_time(it))
        picked = self._leaves(data).keys() - leaves.keys() if len(found) == 1 else ()
        self._trusted = [it for it in references.axes if it in picked]
        is_unbounded = any(_count(self._bounds(it)) > _MOST_VALUES for it in leaves if it in self._own)
        self.is_arithmetic = not (self._trusted or is_unbounded or any(map(self._is_run_time, leaves)))
        self.is_full = self.is_arithmetic and references.unknowns.keys().isdisjoint(leaves)
        self._salts: dict[Expr, int] = {}
        self._small: dict[Var, int] = {}
        self._listable: dict[Expr, bool] = {}

    def differing(self, observed: Sequence[Expr]) -> list[bool]:
        """For each, whether it differs between two accesses that reach one element, which one of them writes."""
        answers = self._differing(observed)
        if self._sizes and not self.is_arithmetic and not all(answers):
            self._small = {it: _SMALL + 6 * number for number, it in enumerate(self._sizes)}
            answers = list(map(max, answers, self._differing(observed)))
        return answers

    def _differing(self, observed: Sequence[Expr]) -> list[bool]:
        room = (_MOST_ROWS if self.is_full else _FEW_ROWS) // len(self._found)
        idle, references = self._idle_axes(observed), zip(self._found, self._forms, self._guards, strict=True)
        try:
            parts = [self._rows(*it, observed, idle, room) for it in references]
        except LookupError:  # too many rows, or a division by zero that a guard which was left out may prevent
            self.is_full = False
            return [False] * len(observed)
        keys, values = (np.concatenate(side, axis=1) for side in zip(*parts, strict=True))
        writes = np.repeat([it.writes for it in self._found], [part[0].shape[1] for part in parts])
        _, first, element = np.unique(reduce(_numbered, keys), return_index=True, return_inverse=True)
        is_written = np.bincount(element, writes)[element] > 0
        return [bool(((value != value[first][element]) & is_written).any()) for value in values]

    def _moving_parts(self, indices: Sequence[Expr]) -> list[Sum]:
        """One index of each reference, less the offset that all of them share."""
        forms = [self._references.facts.linear(cast(index, INT64)) for index in indices]
        fixed = (it for it in forms[0].terms.items() if not self._references.varies(it[0]))
        offset = Sum({term: c for term, c in fixed if all(form.terms.get(term) == c for form in forms)})
        return [form - offset for form in forms]

    def _leaves(self, exprs: Iterable[Expr]) -> dict[Var, None]:
        """The variables, and those behind each unknown, in order."""
        found: dict[Var, None] = {}
        pending = list(exprs)
        while pending:
            for part in subexpressions(pending.pop()):
                if isinstance(part, Var) and part not in found:
                    found[part] = None
                    pending += self._references.unknowns[part].causes if part in self._references.unknowns else ()
        return found

    def _is_run_time(self, var: Var) -> bool:
        if unknown := self._references.unknowns.get(var):
            return unknown.is_data or not self._references.varies(var)
        return var not in self._own and (not var.dtype.is_integer or _count(self._bounds(var)) > _MOST_VALUES)

    def _has_run_time(self, expr: Expr) -> bool:
        return any(map(self._is_run_time, self._leaves([expr])))

    def _can_list(self, guard: Expr) -> bool:
        if guard not in self._listable:  # nested branches give most references the same guards
            leaves = self._leaves([guard]).keys()
            is_known = self._references.unknowns.keys().isdisjoint(leaves)
            self._listable[guard] = is_known and leaves <= {*self._own, *self._shared}
        return self._listable[guard]

    def _bounds(self, var: Var) -> Bounds:
        ends = [end for it in self._found for end in it.facts.bounds(var)]
        return Bounds(min(ends), max(ends))

    def _rows(
        self,
        reference: Reference,
        forms: Sequence[Sum],
        guards: list[Expr],
        observed: Sequence[Expr],
        idle: set[Var],
        room: int,
    ) -> tuple[Table, Table]:
        """The columns that make up the element, and those of the observed values, for each access."""
        guards = list(filter(self._can_list, guards))
        shared = [it for it in self._shared if it not in self._references.unknowns]
        deciding = self._leaves([*(term for form in forms for term in form.terms), *guards, *self._trusted])
        listed = [it for it in self._leaves([*deciding, *observed]) if it in self._own]
        ranges = {it: reference.facts.bounds(it) for it in listed} | {it: self._bounds(it) for it in shared}
        counts = {var: _count(ends) for var, ends in ranges.items()}
        # Of an axis that is observed only as itself, two values show all that more would.
        needed = self._leaves([*deciding, *shared, *(it for it in observed if it not in self._own)])
        counts.update({var: min(2, count) for var, count in counts.items() if var not in needed})
        counts.update(dict.fromkeys(idle & counts.keys(), 1))
        while math.prod(counts.values()) > max(room, 1):
            if self.is_arithmetic:
                raise LookupError  # part of such a list would decide nothing
            longest = max(counts, key=lambda var: (var not in observed and counts[var] > _FEW_VALUES, counts[var]))
            counts[longest] = (counts[longest] + 1) // 2
        steps = np.indices(list(counts.values())).reshape(len(counts), math.prod(counts.values()))
        values = {var: ranges[var].low + step for var, step in zip(counts, steps, strict=True)}
        zeros = np.zeros(steps.shape[1], np.int64)
        for guard in (*guards, *(self._extents if self._small else ())):
            runs = self._column(guard, values, zeros) != 0
            values, zeros = {var: column[runs] for var, column in values.items()}, zeros[runs]
        terms = ([self._column(term, values, zeros) * c for term, c in form.terms.items()] for form in forms)
        element = [sum(columns, zeros + form.constant) for columns, form in zip(terms, forms, strict=True)]
        keys = [zeros, *element, *(values[it] for it in (*shared, *self._trusted))]
        return np.stack(keys), np.stack([self._column(it, values, zeros, is_exact=True) for it in observed])

    def _idle_axes(self, observed: Sequence[Expr]) -> set[Var]:
        """Those that are one index of every reference and nothing more, so that each value goes the same way."""
        columns = list(zip(*self._forms, strict=True))
        bare = [it for it in columns if len(it[0].terms) == 1 and all(form == it[0] for form in it)]
        candidates = [term for column in bare for term in column[0].terms if isinstance(term, Var)]
        others = (term for column in columns if column not in bare for form in column for term in form.terms)
        nested = (term for column in bare for term in column[0].terms if not isinstance(term, Var))
        guards = (guard for found in self._guards for guard in found if self._can_list(guard))
        busy = self._leaves([*others, *nested, *guards, *observed])
        return {axis for axis in self._references.axes if axis in candidates and axis not in busy}

    def _column(self, expr: Expr, values: dict[Var, Table], zeros: Table, is_exact: bool = False) -> Table:
        """What cannot be worked out gets a number of its own for each value of its causes."""
        references = self._references
        inner = list(dict.fromkeys(it for it in subexpressions(expr) if isinstance(it, Var)))
        missing = [it for it in inner if it not in values]
        if not any(is_exact or references.varies(it) for it in missing):
            return np.asarray(zeros + evaluate(expr, values | {it: zeros + self._kind_value(it) for it in missing}))
        mixed = zeros + self._salt(expr)
        for cause in filter(references.varies, references.unknowns[expr].causes if isinstance(expr, Var) else inner):
            mixed = (mixed * _MIXER >> 17 ^ self._column(cause, values, zeros, is_exact)) * _MIXER >> 23
        return mixed

    def _salt(self, expr: Expr) -> int:
        return self._salts.setdefault(expr, _LARGE + len(self._salts) ** 2 * _SPACING)

    def _kind_value(self, var: Var) -> int:
        low, high = self._bounds(var) if var.dtype in EXACT else (0, 1)
        return min(max(self._small.get(var) or self._salt(var), low), high)


def _count(bounds: Bounds) -> int:
    return bounds.high - bounds.low + 1


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Binary) and condition.op == "and":
        yield from _conjuncts(condition.left)
        yield from _conjuncts(condition.right)
    else:
        yield condition


def _numbered(numbers: Table, column: Table) -> Table:
    """A number for each distinct pair."""
    if not len(column):
        return numbers
    span = int(column.max()) - int(column.min()) + 1
    if span * (int(numbers.max()) + 1) < 1 << 62:
        return numbers * span + (column - int(column.min()))
    ranks = [np.unique(it, return_inverse=True)[1] for it in (numbers, column)]
    return np.asarray(ranks[0] * len(column) + ranks[1])
