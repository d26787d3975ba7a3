"""Where a loop only accumulates reductions into a fragment, each thread keeps its own partial results to the end.

The shuffles and barriers then run once, after the loop.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from pytile.analysis.updates import identity
from pytile.ir.dtypes import BOOL
from pytile.ir.effects import own_accesses
from pytile.ir.expressions import FALSE, TRUE, Buffer, Const, Load, View, static
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.statements import Block, For, If, Loop, Parallel, Reduce, Stmt, Store
from pytile.ir.walk import blocks, bound_by, cloned, redirect, statements, variables
from pytile.layout import Digit, Layout
from pytile.passes.build import Position, at_location, loop_nest, parallel, temporary
from pytile.passes.layout.propagation import reduced_layout
from pytile.passes.layout.reductions import fold, within_warps
from pytile.passes.normalize.operands import combined, filling
from pytile.passes.place import Place, Setting, contains, rewrite_inside, rewrite_kernel

_MOST_REGISTERS = 32  # of partial results, for each accumulation


@record()
class _Accumulation:
    """Reductions, each of the result of the one before, and the loop that folds the last result into a fragment."""

    steps: tuple[Reduce, ...]
    merge: Parallel
    target: Buffer
    around: tuple[For, ...]  # the loops that say which elements

    @property
    def op(self) -> str:
        return "max" if self.steps[-1].op == "absmax" else self.steps[-1].op


def defer_reductions(kernel: Kernel, setting: Setting) -> Kernel:
    if not contains(Reduce, kernel):
        return kernel
    layouts = dict(kernel.layouts)

    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, For | Loop):
            return (loop,) if isinstance(loop, Parallel) else None
        before: Block = ()
        after: Block = ()
        changes: dict[Stmt, Block] = {}
        for found in _deferrable(loop):
            if parts := _deferred(found, layouts, place):
                before, after = before + parts[0], after + parts[2]
                changes |= dict.fromkeys(found.steps, ()) | {found.merge: parts[1]}
        loop = rewrite_inside(loop, place, lambda stmt, _: changes.get(stmt)) if changes else loop
        return *before, rewrite_inside(loop, place, change), *after

    return replace(rewrite_kernel(kernel, setting, change), layouts=layouts)


def _deferrable(loop: For | Loop) -> list[_Accumulation]:
    """Those whose targets the loop uses for nothing else."""
    inner = {var for stmt in statements((loop,)) for var in bound_by(stmt)}
    found = []
    for it in _accumulations(loop, ()):
        names = {var for stmt in statements(it.merge.body) for var in variables(stmt)} & inner - {*it.merge.vars}
        around = tuple(outer for outer in it.around if outer.var in names and isinstance(outer.extent, Const))
        found += [replace(it, around=around)] if len(around) == len(names) else []
    merges = set(statements(tuple(it.merge for it in found)))
    others = (stmt for stmt in statements((loop,)) if stmt not in merges) if found else ()
    observed = {access.buffer for stmt in others for access in own_accesses(stmt)}
    observed |= {a.target for a in found for b in found if a.target is b.target and a.op != b.op}
    return [it for it in found if it.target not in observed]


def _accumulations(stmt: Stmt, around: tuple[For, ...]) -> Iterator[_Accumulation]:
    around += (stmt,) if isinstance(stmt, For) else ()
    for block in blocks(stmt) if isinstance(stmt, For | Loop | If) else ():
        steps: tuple[Reduce, ...] = ()
        for it in block:
            if isinstance(it, Reduce) and it.dst.internal and it.op in ("sum", "max", "min", "absmax"):
                steps = (*steps, it) if steps and it.src is steps[-1].dst and it.op == steps[-1].op else (it,)
                continue
            if steps and isinstance(it, Parallel) and (target := _target_of(it, steps[-1])):
                yield _Accumulation(steps, it, target, around)
            steps = ()
            yield from _accumulations(it, around)


def _target_of(merge: Parallel, last: Reduce) -> Buffer | None:
    match merge.body:
        case (Store(target, at, value),) | (If(_, (Store(target, at, value),), ()),):
            accumulates = value == combined(last.op, Load(target, at), Load(last.dst, merge.vars))
            return target if accumulates and target.scope == "fragment" else None
    return None


def _deferred(found: _Accumulation, layouts: dict[Buffer, Layout], place: Place) -> tuple[Block, Block, Block] | None:
    """What goes before the loop, in the place of the accumulation, and after the loop. None if nothing is gained."""
    first, counts = found.steps[0], tuple(static(loop.extent) for loop in found.around)
    own, spreads = first.src, [layouts[first.src]]
    for step in found.steps:
        spreads.append(within_warps(spreads[-1], step.axis, 1)[1])
    crosses_threads = any(spreads[-1].shape[step.axis] > 1 for step in found.steps)
    # One thread's sum of narrow floats could overflow, where the sum of all threads does not.
    if found.op == "sum" and found.target.dtype.is_float and found.target.dtype.bits < 32:
        return None
    if not crosses_threads or not 0 < math.prod(counts) * spreads[-1].register_count <= _MOST_REGISTERS:
        return None

    def fragment(role: str, layout: Layout) -> Buffer:
        layouts[made := temporary(found.target, "fragment", layout.shape, role=role)] = layout
        return made

    inside: list[Stmt] = []
    for step, source, result in zip(found.steps, spreads, spreads[1:], strict=False):
        folded = fragment("own", result)
        inside.append(fold(replace(step, src=own), folded, source, 0, place))
        own = folded
    partial, slot = fragment("partial", _stacked(spreads[-1], counts)), tuple(loop.var for loop in found.around)

    def accumulate(at: Position) -> Block:
        return (Store(partial, slot + at, combined(first.op, Load(partial, slot + at), Load(own, at))),)

    # The identity would change a NaN, or under absmax a negative number, that no iteration has touched.
    ran = temporary(found.target, "local", counts, BOOL, role="updated")
    inside += parallel(own.shape, accumulate, layouts[own]), Store(ran, slot, TRUE)
    nothing = identity(found.op, partial.dtype) if first.op != "absmax" else identity("sum", partial.dtype)
    start = parallel(partial.shape, lambda at: (Store(partial, at, nothing),), layouts[partial], overwrites=partial)
    after: list[Stmt] = []
    total = partial
    for step in found.steps:
        axis = len(counts) + step.axis
        reduced = fragment("total", reduced_layout(replace(step, axis=axis), layouts[total]))
        after.append(Reduce(step.op, total, reduced, axis))
        total = reduced
    merge = redirect(found.merge, {found.steps[-1].dst: (total, slot)})
    after += cloned(
        loop_nest(slot, [loop.extent for loop in found.around], (If(Load(ran, slot), (merge,)),), unroll=0), {}
    )
    before, within, afterwards = (
        at_location(tuple(it), first.location) for it in ([start, *filling(View.whole(ran), FALSE, 0)], inside, after)
    )
    return before, within, afterwards


def _stacked(layout: Layout, counts: tuple[int, ...]) -> Layout:
    """With leading axes that lie within each thread."""
    moved = layout.renumbered({axis: len(counts) + axis for axis in range(len(layout.shape))}, counts + layout.shape)
    leading = (Digit(count, axis, 1) for axis, count in reversed(list(enumerate(counts))))
    return replace(moved, registers=(*moved.registers, *leading))
