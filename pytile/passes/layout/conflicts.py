"""Makes a parallel loop's iterations independent, where they conflict as in `t[i] += s[i, j]`.

A sum, maximum or minimum into an element that is not proved distinct becomes a reduction, or else an atomic. Any other
conflict that can be derived is serialized. What remains depends on data, and the simulator reports it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple
from typing import cast as assume_type

from pytile.analysis.iterations import Conflict, between_iterations
from pytile.analysis.uniformity import Uniformity
from pytile.analysis.updates import Update, Updates, identity
from pytile.errors import warn_slow
from pytile.ir.dtypes import DType
from pytile.ir.effects import written
from pytile.ir.expressions import ONE, TRUE, Binary, Buffer, Const, Expr, Load, Var, View, all_of, static
from pytile.ir.statements import Atomic, Block, Copy, For, Parallel, Reduce, ReduceOp, Stmt, Store
from pytile.ir.walk import bound_by, loads, redirect, statements, transform, variables
from pytile.passes.build import temporary, when, zero
from pytile.passes.layout.digits import split_into_digits
from pytile.passes.layout.extents import with_constant_extents
from pytile.passes.normalize.operands import combined
from pytile.passes.place import Place, rewrite, visit

_ATOMICS: dict[str, Literal["add", "max", "min"]] = {"sum": "add", "max": "max", "min": "min"}
_MAX_TERMS = 1024  # of a reduction, for each thread


def conflicts_in(loop: Parallel, place: Place, uniformity: Uniformity) -> Iterator[Conflict]:
    changed = {buffer for buffer in written(*loop.body) if buffer.scope != "local"}
    return between_iterations(loop.body, loop.vars, place.inside(loop)[0].facts, uniformity, changed)


def resolve_conflicts(loop: Parallel, place: Place, uniformity: Uniformity) -> Block | None:
    """Removes a conflict, if there is any. The statements that take the loop's place may have others."""
    current, serial = loop, frozenset[Var]()
    while True:
        conflicts = [(it, Updates(it.buffer, current.body)) for it in conflicts_in(current, place, uniformity)]
        if not serial and (split := _with_reduced_digits(loop, conflicts, place, uniformity)):
            return (split,)
        needs = ((it, _axes_to_serialize(current, it, updates, place)) for it, updates in conflicts)
        if not (found := next((pair for pair in needs if pair[1]), None)):
            break
        _warn_of_serializing(found[0])
        # Always from the author's loop, so that the axes keep their order.
        current = _serialized(loop, serial := serial | found[1])
    for conflict, updates in (pair for pair in conflicts if pair[0].repeated and pair[1].found):
        arguments = current, conflict, updates.found, place
        return _as_reduction(*arguments) or _by_atomics(*arguments)
    return (current,) if serial else None


def _with_reduced_digits(
    loop: Parallel, conflicts: list[tuple[Conflict, Updates]], place: Place, uniformity: Uniformity
) -> Parallel | None:
    """The loop with its axes split, if that makes a reduction of an update such as `t[i % 16] += s[i]`."""
    match conflicts:
        case [(conflict, Updates(found=[update], is_observed=False))] if conflict.buffer.scope != "global":
            facts = next(at.facts for stmt, at in visit(loop.body, place.inside(loop)[0]) if stmt is update.store)
            if not (loop.layout or loop.coalesced_width) and (split := split_into_digits(loop, update.store, facts)):
                remaining = conflicts_in(split, place, uniformity)
                return split if any(_as_reduction(split, it, [update], place) for it in remaining) else None
    return None


def _axes_to_serialize(loop: Parallel, conflict: Conflict, updates: Updates, place: Place) -> frozenset[Var]:
    """Updates need no order if they all use one operator, and nothing reads the intermediate values."""
    found = updates.found
    commute = len({it.op for it in found}) == 1 and all(it.term is not None for it in found) and not updates.is_observed
    stores = {it.store for it in found}
    if conflict.certain and not (commute and all(it.stmt in stores for it in conflict.references if it.writes)):
        return conflict.certain
    is_folded = commute and (_has_atomics(found) or _as_reduction(loop, conflict, found, place))
    return conflict.repeated if found and not is_folded else frozenset()


def _has_atomics(updates: list[Update]) -> bool:
    def has_one(dtype: DType) -> bool:
        return (dtype.is_float and dtype.bits >= 16) or (dtype.is_integer and dtype.bits >= 32)

    return all(it.op in _ATOMICS and has_one(it.store.buffer.dtype) for it in updates)


def _warn_of_serializing(conflict: Conflict) -> None:
    writer = next(it.stmt for it in conflict.references if it.writes)
    verb = "use" if conflict.certain else "may use"
    cause = f"several iterations {verb} an element of {conflict.buffer.name} that one of them changes"
    warn_slow(f"{cause}, so they are serialized; a reduction or a second buffer would be faster", writer.location)


def _serialized(loop: Parallel, axes: frozenset[Var]) -> Parallel:
    pairs, body = list(zip(loop.vars, loop.extents, strict=True)), loop.body
    for var, extent in reversed(pairs):
        body = (For(var, extent, body),) if var in axes else body
    kept = [pair for pair in pairs if pair[0] not in axes]
    return replace(loop, vars=tuple(v for v, _ in kept), extents=tuple(n for _, n in kept), body=body, layout=None)


def _by_atomics(loop: Parallel, conflict: Conflict, updates: list[Update], place: Place) -> Block:
    target = conflict.buffer
    atomics: dict[Stmt, Block] = {it: (Atomic(_ATOMICS[op], it.buffer, it.indices, term),) for it, op, term in updates}
    if conflict.certain or target.scope == "fragment":
        cause = f"several iterations {'' if conflict.certain else 'may '}update one element of {target.name}"
        warn_slow(f"{cause}, so the updates are atomics; a reduction would be faster", updates[0].store.location)
    changed = replace(loop, body=_replace_updates(loop.body, target, atomics, place))
    if target.scope != "fragment":
        return (changed,)
    held, tile = View.whole(target), View.whole(temporary(target, "shared", target.shape))
    return Copy(held, tile), redirect(changed, {target: (tile.buffer, ())}), Copy(tile, held)


def _replace_updates(body: Block, target: Buffer, steps: dict[Stmt, Block], place: Place) -> Block:
    """Replaces each update by its `steps`. Nothing else needs the target's old values, so their loads are dropped."""

    def blank(expr: Expr) -> Expr:
        return zero(expr.dtype) if isinstance(expr, Load) and expr.buffer.root is target else expr

    return tuple(transform(stmt, blank) for stmt in rewrite(body, place, lambda stmt, _: steps.get(stmt)))


class _Reduction(NamedTuple):
    start: Block  # at the top of each iteration
    kept: Store  # takes the update's place
    finish: Block  # after the loop


def _as_reduction(loop: Parallel, conflict: Conflict, updates: list[Update], place: Place) -> Block | None:
    """The loop with each iteration's terms stored separately, then the statements that reduce those into the target."""
    stores = [it.store for it in updates]
    if len({it.op for it in updates}) > 1 or any(it.writes and it.stmt not in stores for it in conflict.references):
        return None
    checks, loop = with_constant_extents(original := loop, place)
    if not 0 < len(updates) * math.prod(map(static, loop.extents)) <= _MAX_TERMS * place.threads:
        return None
    conflicting = {axis for axis, var in enumerate(original.vars) if var in conflict.possible}
    found = {it.store: reduction for it in updates if (reduction := _reduction_of(it, loop, conflicting, place))}
    if len(found) < len(updates):
        return None
    body = _replace_updates(loop.body, conflict.buffer, {store: (it.kept,) for store, it in found.items()}, place)
    starts, finishes = (sum((it.start for it in found.values()), ()), sum((it.finish for it in found.values()), ()))
    return *checks, replace(loop, body=(*starts, *body)), *finishes


def _reduction_of(update: Update, loop: Parallel, conflicting: set[int], place: Place) -> _Reduction | None:
    store, name, term = update
    if term is None or name not in _ATOMICS or term.dtype.kind == "bool":
        return None
    inside = place.inside(loop)[0]
    facts = next(at.facts for stmt, at in visit(loop.body, inside) if stmt is store)
    at = tuple(inside.facts.simplify(facts.expand(index)) for index in store.indices)
    used = {var for index in at for var in variables(index)}
    axes = [axis for axis, var in enumerate(loop.vars) if var not in used]
    inner = {place.thread, *(var for stmt in statements(loop.body) for var in bound_by(stmt))}
    if conflicting.isdisjoint(axes) or used & inner or any(map(loads, at)):
        return None
    target, op = store.buffer, assume_type(ReduceOp, name)
    terms, nothing = temporary(target, "fragment", loop.extents, role="terms"), identity(op, term.dtype)
    start: Block = ()
    if store not in loop.body:  # so an iteration may have any number of terms
        start, term = (Store(terms, loop.vars, nothing),), combined(op, Load(terms, loop.vars), term)
    kept, folds = replace(store, buffer=terms, indices=loop.vars, value=term), list[Stmt]()
    for axis in (it for it in reversed(axes) if loop.extents[it] != Const(1)):
        folded = temporary(target, "fragment", (*terms.shape[:axis], ONE, *terms.shape[axis + 1 :]))
        folds.append(Reduce(op, terms, folded, axis))
        terms = folded
    merge = replace(store, indices=at, value=combined(op, Load(target, at), Load(terms, loop.vars)))
    exists = all_of(*(all_of(index >= 0, index < side) for index, side in zip(at, target.shape, strict=True)))
    # An element that no iteration updated is left untouched, since it may belong to another block.
    counts = TRUE if target.scope == "fragment" else Binary("!=", Load(terms, loop.vars), nothing)
    return _Reduction(start, kept, (*folds, Parallel(loop.vars, terms.shape, when(all_of(exists, counts), merge))))
