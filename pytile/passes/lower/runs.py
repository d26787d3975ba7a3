"""Runs of neighbouring elements that one instruction can load, store or add, and the statements that do so.

A lane here is one of the iterations that are vectorized together: an element of the vector, not a thread of a warp.
"""

import math
from collections.abc import Collection
from dataclasses import field

import numpy as np

from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import EXACT, INT32, INT64
from pytile.ir.expressions import (
    TRUE,
    ZERO,
    Address,
    Binary,
    Buffer,
    Expr,
    Load,
    Select,
    Var,
    all_of,
    as_index,
    cast,
)
from pytile.ir.records import record
from pytile.ir.statements import Atomic, Block, For, If, Invoke, Stmt, Store
from pytile.ir.walk import substitute, transform, variables
from pytile.passes.alignment import alignment, divides
from pytile.passes.build import inside, unrolled, when
from pytile.passes.place import Place


@record()
class Run:
    """Neighbouring elements of a buffer that the lanes use: `count` from `start` along `axis`, `width` at a time."""

    buffer: Buffer
    start: tuple[Expr, ...]
    axis: int
    count: int
    width: int
    offset: Expr = field(compare=False)  # of each lane's element

    def at(self, step: Expr) -> tuple[Expr, ...]:
        return tuple(index + step if axis == self.axis else index for axis, index in enumerate(self.start))

    def guard(self, step: Expr, place: Place) -> tuple[Expr, bool]:
        """Whether the piece from `step` on lies in its tensor, and whether otherwise it lies wholly outside."""
        facts, options = place.facts, place.options
        if all(facts.proves(inside(self.buffer, self.at(as_index(end)), options)) for end in (0, self.count - 1)):
            return TRUE, True
        first, last = (inside(self.buffer, self.at(step + end), options) for end in (0, self.width - 1))
        is_whole = all(divides(self.width, it[self.axis], facts) for it in (self.buffer.shape, self.start))
        return (first, True) if is_whole else (all_of(first, last), False)

    def load(self, array: Buffer, place: Place) -> Block:
        def piece(number: Expr) -> Block:
            step = number * self.width
            pointers = Address(array, (step,)), Address(self.buffer, self.at(step))
            present, all_or_nothing = self.guard(step, place)
            if all_or_nothing and present != TRUE:
                return (Invoke("copy_or_zero", (*pointers, present), (self.width,)),)
            vectorized = Invoke("copy", pointers, (self.width,))
            if all_or_nothing:
                return (vectorized,)
            return (If(present, (vectorized,), unrolled("e", self.width, lambda e: (single(step + e),))),)

        def single(step: Expr) -> Stmt:
            return Store(array, (step,), Load(self.buffer, self.at(step)))

        return unrolled("c", self.count // self.width, piece)

    def store(self, first: Address, adds: bool, place: Place) -> Block:
        """From the registers that begin at `first`. If they are of another dtype, they are floats to be narrowed."""
        array, (start,) = first.buffer, first.indices

        def piece(number: Expr) -> Block:
            step = number * self.width
            pointers = Address(self.buffer, self.at(step)), Address(array, (start + step,))
            present, all_or_nothing = self.guard(step, place)
            vectorized = Invoke("atomic_add_vector" if adds else "copy", pointers, (self.width,))
            if all_or_nothing:
                return when(present, vectorized)
            return (If(present, (vectorized,), unrolled("e", self.width, lambda e: (single(step + e),))),)

        def single(step: Expr) -> Stmt:
            element = self.buffer, self.at(step), cast(Load(array, (start + step,)), self.buffer.dtype)
            return Atomic("add", *element) if adds else Store(*element)

        return unrolled("c", self.count // self.width, piece)


@record()
class Lanes:
    var: Var
    count: int
    swizzled: Collection[Buffer]

    def each(self, body: Block) -> Block:
        return (For(self.var, as_index(self.count), body, unroll=0),) if body else ()

    def shared(self, condition: Expr, facts: Facts) -> Expr | None:
        """The condition without the lane, if that changes nothing."""
        if self.var not in variables(condition):
            return condition
        match condition:
            case Binary("and" | "or" as op, left, right):
                a, b = self.shared(left, facts), self.shared(right, facts)
                return None if a is None or b is None else Binary(op, a, b)
            case Binary("<" | "<=" as op, left, right) if self._is_monotone(condition, facts):
                # gap + slope * lane < 0 can change only where it crosses a multiple of the count.
                gap = facts.linear(left - right - (op == "<="))
                slope = gap.terms.get(self.var, 0)
                lowest = gap - Sum({self.var: slope}, (self.count - 1) * (slope < 0))
                if abs(slope) <= 1 and facts.multiple(lowest.build(INT64)) % self.count == 0:
                    return substitute(condition, {self.var: ZERO})
        return None

    def everywhere(self, condition: Expr, facts: Facts) -> Expr | None:
        """That it holds in every lane, if the first and the last tell that."""
        if not self._is_monotone(condition, facts):
            return None
        return all_of(*(substitute(condition, {self.var: as_index(end)}) for end in (0, self.count - 1)))

    def _is_monotone(self, condition: Expr, facts: Facts) -> bool:
        match condition:
            case Binary("and", left, right):
                return self._is_monotone(left, facts) and self._is_monotone(right, facts)
            case Binary("<" | "<=", left, right) if left.dtype in EXACT:
                terms = facts.linear(left - right).terms
                return all(term is self.var or self.var not in variables(term) for term in terms)
        return self.var not in variables(condition)

    def find_run(self, buffer: Buffer, at: tuple[Expr, ...], place: Place) -> Run | None:
        """Its width is 1 if nothing proves it aligned."""
        facts = place.facts
        at = tuple(map(facts.simplify, at))
        moving = [axis for axis, index in enumerate(at) if self.var in variables(index)]
        if len(moving) != 1 or facts.constant(buffer.pitches[axis := moving[0]]) != 1:
            return None
        index = transform(at[axis], lambda part: self._outside_select(part, facts))
        terms = facts.linear(index).terms
        offset = Sum({term: factor for term, factor in terms.items() if self.var in variables(term)})
        try:
            steps = np.asarray(evaluate(offset.build(index.dtype), {self.var: np.arange(self.count)})).ravel()
        except LookupError:
            return None
        first, count = int(steps.min()), len(set(steps))
        if count == 1 or steps.max() - first + 1 != count:
            return None
        lowest = {self.var: as_index(int(steps.argmin()))}
        start = tuple(facts.simplify(substitute(it, lowest)) for it in (*at[:axis], index, *at[axis + 1 :]))
        width = math.gcd(alignment(buffer, start, buffer in self.swizzled, place) // buffer.dtype.bytes, count)
        return Run(buffer, start, axis, count, width, (offset - Sum({}, first)).build(INT32))

    def _outside_select(self, expr: Expr, facts: Facts) -> Expr:
        """`(c ? a : b) + lane` for `c ? a + lane : b + lane`, if all the lanes choose alike."""
        if not isinstance(expr, Select) or expr.dtype not in EXACT:
            return expr
        condition = self.shared(expr.condition, facts)
        arms = [facts.simplify(arm - self.var) for arm in (expr.then, expr.otherwise)]
        if condition is None or any(self.var in variables(arm) for arm in arms):
            return expr
        return Select(condition, *arms) + self.var


def cp_async(to: Address, source: Address, size: int, present: Expr) -> Invoke:
    """Writes `size` bytes, which are zeros unless `present`."""
    return Invoke("cp_async", (to, source) if present == TRUE else (to, source, present), (size,))
