"""Reducers: fragments that many iterations and threads may update at once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from pytile.errors import CompileError, Location
from pytile.ir.dtypes import DType
from pytile.ir.expressions import Binary, Buffer, Cast, Expr, Lambda, Load, Var
from pytile.ir.statements import FinalizeReducer, Reducer, ReducerOp, ReducerUpdate, Store
from pytile.ir.walk import loads, transform, variables
from pytile.language.core.arrays import Array, Element
from pytile.language.core.dtypes import DTypeLike
from pytile.language.core.hints import Hints, read_annotations
from pytile.language.core.limits import check_allocation
from pytile.language.core.operands import as_array, as_place
from pytile.language.core.trace import current
from pytile.language.core.values import Scalar, Shape, Value, converted
from pytile.language.core.views import Position, Region, as_buffer, owner
from pytile.language.scalars import maths
from pytile.language.storage.allocation import alloc_fragment
from pytile.language.tiles.copies import copy, fill

COMBINERS: Mapping[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add, "max": maths.max, "min": maths.min,
    "bitand": operator.and_, "bitor": operator.or_, "bitxor": operator.xor,
}  # fmt: skip
_SPELLINGS = {
    "sum": ("+", "-"), "max": ("max",), "min": ("min",),
    "bitand": ("&", "and"), "bitor": ("|", "or"), "bitxor": ("^", "!="),
}  # fmt: skip


def identity(op: str, dtype: DType) -> float:
    lowest, highest = dtype.limits
    return {"max": lowest, "min": highest, "bitand": -1}.get(op, 0)


class _ReducerArray(Array):
    """Tells a reducer's updates from its other stores. From finalising to a new start, it is a plain fragment."""

    def __init__(self, buffer: Buffer, op: ReducerOp) -> None:
        super().__init__(Region.whole(buffer))
        self.combine = COMBINERS[op]
        sides = Var("a", buffer.dtype), Var("b", buffer.dtype)
        combined = converted(self.combine(*map(Value, sides)), buffer.dtype)
        self.node = Reducer(buffer, op, converted(identity(op, buffer.dtype), buffer.dtype), Lambda(sides, combined))
        self.is_final = False
        self._has_updates = False
        self._pending: Location | None = None  # of an update that nothing has finalised yet
        self._is_changed_as_fragment = False  # since it was finalised, in a way that an update would not be
        current().reducers[buffer] = self

    def assign(self, at: Position, value: Expr) -> None:
        """In a parallel loop most updates stay plain stores, since conflicting stores become reductions anyway."""
        trace = current()
        in_loop = trace.within("parallel")
        has_atomic = not self.node.op.startswith("bit") and self.dtype.bits >= (16 if self.dtype.is_float else 32)
        is_direct = _is_constant(value) or (in_loop and not (has_atomic and _depends_on_data(at)))
        self.is_final &= not _is_constant(value)
        if is_direct or self.is_final:
            self._is_changed_as_fragment |= not is_direct
            trace.emit(Store(self.node.buffer, at, value))
            return
        if not in_loop:  # each thread will hold a partial result
            threads = trace.require_kernel().threads
            check_allocation((threads, *self.node.buffer.static_shape), self.dtype, "fragment", threads)
        trace.emit(ReducerUpdate(self.node, at, self._contribution(at, value)))
        self._has_updates, self._pending = True, trace.location

    def finalise(self) -> None:
        if self.is_final and self._is_changed_as_fragment:
            raise CompileError(
                f"the reducer `{self.name}` is finalised again, but its updates came when it was an ordinary fragment",
                "start each round with T.reducer_init, T.fill or T.copy",
            )
        if self._has_updates:
            current().emit(FinalizeReducer(self.node))
        self.is_final, self._is_changed_as_fragment, self._pending = True, False, None

    def check_finalised(self) -> None:
        if self._pending:
            raise CompileError(
                f"this update of the reducer `{self.name}` would be lost, since nothing finalises it",
                "call T.finalize_reducer after it, or work on a copy in a T.alloc_fragment",
                self._pending,
            )

    def _contribution(self, at: Position, value: Expr) -> Expr:
        """What `value` folds into the element's old value."""
        op, old = self.node.op, Load(self.node.buffer, at)
        if not _folds_into(old, value, _SPELLINGS[op]) or sum(it.buffer is old.buffer for it in loads(value)) > 1:
            raise CompileError(
                f"until it is finalised, an element of the {op} reducer `{self.name}` can only be updated",
                "write `r[i] += x`, `r[i] = T.max(r[i], x)` or T.reducer_update(r[i], x), as its `op` says",
            )
        return transform(value, lambda expr: self.node.identity if expr == old else expr)


def alloc_reducer(shape: Shape, dtype: DTypeLike, op: ReducerOp = "sum", replication: str | None = None) -> Array:
    """A fragment that gathers a "sum", "max", "min", "bitand", "bitor" or "bitxor". `replication` is a hint.

    Start it with T.fill or T.reducer_init, update its elements, and call T.finalize_reducer before reading it.
    """
    fragment = alloc_fragment(shape, dtype)
    if op not in COMBINERS or (op.startswith("bit") and fragment.dtype.is_float):
        raise CompileError(
            f"a reducer of {fragment.dtype} cannot have the op {op!r}",
            'use "sum", "max" or "min", or for integers "bitand", "bitor" or "bitxor"',
        )
    return _ReducerArray(as_buffer(fragment.storage), op)


def reducer_init(reducer: Array, init: Scalar | None = None) -> None:
    """Starts every element at `init`, which counts once, or else at the identity."""
    fill(reducer, Value(_reducer(reducer).node.identity) if init is None else init)


def reducer_update(target: Element, value: Scalar) -> None:
    """Folds a value into an element, once for each parallel iteration or, outside such a loop, for each thread."""
    target = as_place(target)
    if not isinstance(target, Element) or (reducer := current().reducers.get(owner(target.storage))) is None:
        raise CompileError(f"{target!r} is not an element of a reducer", "write T.reducer_update(reducer[i], value)")
    target.store(reducer.combine(target, target.dtype(value)))


def finalize_reducer(reducer: Array, dst: Array | None = None, batch: int = 1, annotations: Hints = None) -> None:
    """Completes the reduction, in place or into `dst`. The other options are hints."""
    read_annotations(annotations)
    _reducer(reducer).finalise()
    if dst is not None:
        copy(reducer, as_array(dst, "the output of a reducer"))


def _reducer(value: object) -> _ReducerArray:
    if not isinstance(value, _ReducerArray):
        raise CompileError(f"{value!r} is not a reducer", "allocate it with T.alloc_reducer")
    return value


def _is_constant(value: Expr) -> bool:
    return not loads(value) and not variables(value)


def _folds_into(old: Load, value: Expr, ops: tuple[str, ...]) -> bool:
    match value:
        case Cast(inner):
            return _folds_into(old, inner, ops)
        case Binary(op, left, right) if op in ops:
            return _folds_into(old, left, ops) or (op != "-" and _folds_into(old, right, ops))
    return value == old


def _depends_on_data(at: tuple[Expr, ...]) -> bool:
    """Whether the compiler cannot tell which iterations of the open parallel loop conflict on an element."""
    trace = current()
    inside = [scope for scope in trace.scope.outwards() if any(it.kind == "parallel" for it in scope.outwards())]
    computed = {var for scope in inside for var in scope.variables if var not in scope.counters}
    return any(loads(it) or variables(it) & computed for it in map(trace.facts.expand, at))
