"""Whether each thread of a loop holds the fragment elements that it names, and in which register."""

import math
from functools import cached_property

import numpy as np

from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.dtypes import INT32
from pytile.ir.expressions import ZERO, Expr, Var, as_index, cast, static
from pytile.ir.records import record
from pytile.ir.statements import Parallel
from pytile.ir.walk import loads, substitute, variables
from pytile.layout import Layout
from pytile.layout.fragment import Table, fit, fit_digits, in_every_axis, numbered, places, replicated, span
from pytile.passes.build import coordinates, element
from pytile.passes.place import Place
from pytile.passes.tables import Use, iterations, tabulate

_MAX_REGISTERS = 192


@record()
class ThreadMapping:
    """Which thread runs each iteration of a parallel loop. With no variables, a statement that all threads run."""

    vars: tuple[Var, ...]
    layout: Layout
    place: Place

    @classmethod
    def for_all_threads(cls, place: Place) -> "ThreadMapping":
        return cls((), replicated((), place.threads), place)

    @cached_property
    def _known(self) -> dict[Var, Table]:
        threads = self.place.first + np.arange(self.place.threads)[:, None]
        return {var: self.layout.coordinates[..., axis] for axis, var in enumerate(self.vars)} | {
            self.place.thread: threads
        }

    def holds(self, use: Use, held: Layout) -> bool:
        """Whether each thread holds the element that it uses. All must have it at one register index."""
        axes = held.spread_axes
        indices = use.plain_indices
        if not axes:
            return True
        need = tabulate([indices[axis] for axis in axes], self._known, use.facts)
        if need is None:
            return False
        found = np.broadcast_to(span(held.threads, len(held.shape))[:, None, None, axes], need.shape).copy()
        for digit in held.registers:
            if digit.axis in axes:
                column = axes.index(digit.axis)
                found[..., column] += need[:1, ..., column] // digit.stride % digit.extent * digit.stride
        inside = in_every_axis((need >= 0) & (need < np.array(held.shape)[axes]))
        return bool((in_every_axis(found == need) | ~(inside & self.layout.live[:, None])).all())

    def register(self, use: Use, held: Layout, step: Var) -> Expr:
        """The register index in `held` that `holds` found, at a thread's iteration number `step`."""
        place = self.place
        own: dict[Var, Expr] = dict(zip(self.vars, element(self.layout, place.member, step), strict=True))
        first = dict(zip(self.vars, element(self.layout, ZERO, step), strict=True)) | {
            place.thread: as_index(place.first)
        }
        spread = held.spread_axes
        at = [
            substitute(index, _typed(first if axis in spread else own)) for axis, index in enumerate(use.plain_indices)
        ]
        result: Expr = ZERO
        for place_value, digit in reversed(places(held.registers)):
            result += cast(at[digit.axis] // digit.stride % digit.extent, INT32) * place_value
        return _shortest(result, step, self.layout.register_count)

    def required_layout(self, use: Use) -> Layout | None:
        """The layout that the fragment needs for this access."""
        # Where the loop uses one index of an axis, such as a stage number, the other indices get the same layout.
        indices, facts = list(use.plain_indices), use.facts
        for axis, extent in enumerate(use.buffer.static_shape):
            if variables(indices[axis]).isdisjoint(self._known) and not loads(indices[axis]):
                indices[axis] = layer = Var("layer")
                facts = facts.ranging(layer, 0, extent - 1)
        need = tabulate(indices, self._known, facts)
        if need is None or not need.shape[-1]:
            return None
        layout = fit(need.reshape(len(need), -1, need.shape[-1]), use.buffer.static_shape)
        fewest = -(-math.prod(use.buffer.static_shape) // self.place.threads)  # of any layout
        most = max(self.layout.register_count, fewest * 3 // 2, _MAX_REGISTERS)
        return layout if layout and layout.register_count <= most else None


def _typed(values: dict[Var, Expr]) -> dict[Var, Expr]:
    return {var: cast(value, var.dtype) for var, value in values.items()}


def _shortest(formula: Expr, step: Var, count: int) -> Expr:
    """The same function of `step`, spelled in the fewest digits."""
    try:
        table = np.broadcast_to(evaluate(formula, {step: np.arange(count)}), count)
    except LookupError:
        return formula
    digits = fit_digits(table[:, None] - table[0])
    return formula if digits is None else coordinates(digits, step, 1)[0] + int(table[0])


def adopted(loop: Parallel, use: Use, held: Layout) -> Layout | None:
    """The loop layout that runs each iteration in the thread that holds its element, if no two share one."""
    shape, indices = tuple(map(static, loop.extents)), use.plain_indices
    axes = {axis: loop.vars.index(index) for axis, index in enumerate(indices) if index in loop.vars}
    others = [axis for axis in range(len(indices)) if axis not in axes]
    if (
        sorted(axes.values()) == [axis for axis, extent in enumerate(shape) if extent > 1]
        and all(shape[walked] <= held.shape[axis] for axis, walked in axes.items())
        and not any(axis in held.spread_axes or variables(indices[axis]) & set(loop.vars) for axis in others)
    ):
        return held.renumbered(axes, shape)
    # Offsets, strides and reshapes: invert the index by enumeration.
    if (table := tabulate(indices, iterations(loop.vars, shape), use.facts)) is None:
        return None
    elements = numbered(table[:, 0, 0], held.shape)
    if (elements < 0).any() or len(set(elements.tolist())) < len(elements):
        return None
    iteration_of = np.full(held.elements.max() + 2, -1)
    iteration_of[elements] = np.arange(len(elements))
    runs = iteration_of[held.elements]
    runs = runs[:, (runs >= 0).any(axis=0)]
    return fit(np.stack(np.unravel_index(runs, shape), axis=-1), shape) if shape and (runs >= 0).all() else None
