"""The names of a traced function, and the rules that keep device blocks from changing what they mean."""

from __future__ import annotations

import builtins
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import field
from functools import partial
from types import FunctionType
from typing import Any

from pytile.errors import CompileError, Location
from pytile.ir.dtypes import INT32
from pytile.ir.expressions import Const, Expr
from pytile.ir.records import record
from pytile.language.core.arrays import Array, Element, Loaded, Ref
from pytile.language.core.operands import Evaluated, kept
from pytile.language.core.tile_expressions import IN_A_LOOP, Tile, TileExpression
from pytile.language.core.trace import Scope, current
from pytile.language.core.values import Inlined, StaticInt, Value, is_scalar
from pytile.language.frontend.mutation import watch
from pytile.language.frontend.objects import MISSING, cells_of, contents
from pytile.language.frontend.operators import is_dynamic

USE_A_VARIABLE = "keep a value that changes on the device in a variable: `{} = T.alloc_var(dtype, init)`"


@record(frozen=False)
class _Binding:
    value: Any
    scope: Scope
    location: Location | None
    replaces_another: bool
    hides: list[_Binding] = field(default_factory=list)  # earlier ones of the name, which an open loop has read
    read_in: set[Scope] = field(default_factory=set)

    @property
    def repeated_reads(self) -> list[Scope]:
        """Where it has been read inside a loop that began after it, and is still open."""
        return [it for it in self.read_in if any(loop.is_loop and loop.is_open for loop in it.since(self.scope))]

    def may_be_hidden_here(self) -> bool:
        """Whether a new binding in the open block is a temporary, and no attempt to change what those reads get."""
        reads = self.repeated_reads
        around_reads = {scope for it in reads for scope in it.outwards()}
        own = [it for it in current().scope.outwards() if it not in around_reads]
        # No value leaves a parallel loop, as it has no last iteration.
        reading_loop = next(it for it in current().scope.outwards() if it.is_loop and it in around_reads)
        if any(it.kind == "parallel" for it in (*own, reading_loop)):
            return True
        return bool(own) and not any(it.is_open for it in reads)


class Names:
    """The locals of one call. What they lack comes from the enclosing traced function, or else from Python."""

    def __init__(self, outer: Names | Mapping[str, Any], local_names: tuple[str, ...] = ()) -> None:
        self._outer, self._local_names = outer, local_names
        self._bindings: dict[str, _Binding] = {}
        self.nonlocals: set[str] = set()

    def read(self, name: str, only_adds: bool = False, attribute: str | None = None) -> Any:
        """`only_adds` says that it is added to and not looked at, and `attribute` that no more of it is used."""
        if binding := self._bindings.get(name):
            if _has_ended(binding):
                raise CompileError(
                    f"`{name}` was assigned in a device block that has ended, at {binding.location}",
                    _keeping(name, binding),
                )
            if binding.value is MISSING:
                raise CompileError(f"`{name}` was deleted at {binding.location}", "assign it again, or keep it")
            binding.read_in.add(next(it for it in current().scope.outwards() if not it.is_operand))
            watch(name, binding.value, binding.scope, only_adds, attribute)
            return binding.value
        if name in self._local_names:
            raise CompileError(
                f"`{name}` is read before it is assigned", "assign it first, or pick another name for it"
            )
        if isinstance(self._outer, Names):
            return self._outer.read(name, only_adds, attribute)
        if name not in self._outer:
            raise CompileError(
                f"`{name}` is not defined", "check its spelling, and that it is assigned before this line"
            )
        watch(name, value := self._outer[name], current().root, only_adds, attribute)
        return value

    def bind(self, name: str, value: Any, is_counter: bool = False) -> None:
        """Makes the name stand for the value, whatever it held. A device loop's counter ends with that loop."""
        if name in self.nonlocals:
            self._enclosing(name).bind(name, value, is_counter)
            return
        trace, old = current(), self._bindings.get(name)
        if old and is_same(old.value, value) and old.scope.is_open:
            return
        hidden = [it for it in (old, *old.hides) if it.repeated_reads] if old else []
        replaces = old is not None and (old.replaces_another or not is_same(old.value, value))
        new = self._bindings[name] = _Binding(value, trace.scope, trace.location, replaces, hidden)
        # The code that has read a buffer could not go on with a scalar, nor the reverse.
        rivals = [it for it in hidden if not is_counter and not _is_other_kind(it.value, value)]
        if not all(it.may_be_hidden_here() for it in rivals):
            raise _lost_assignment(name, new)
        if rivals:
            trace.scope.at_end.append(partial(_require_use, name, new))

    def assign(self, name: str, value: Any) -> None:
        """`name = value`, which stores if the name holds a variable."""
        old = self._find(name) if name in self.nonlocals else self._bindings.get(name)
        if old and not _has_ended(old) and is_store(old.value, value):
            old.value.store(value)
        else:
            self.bind(name, captured(value, name))

    def delete(self, name: str) -> None:
        self.read(name, only_adds=True)
        self.bind(name, MISSING)

    def predates_control_flow(self, name: str) -> bool:
        """Whether a device branch or loop has begun since the name was bound."""
        binding, trace = self._find(name), current()
        return any(scope.is_control_flow for scope in trace.scope.since(binding.scope if binding else trace.root))

    def _find(self, name: str) -> _Binding | None:
        return self._bindings.get(name) or (self._outer._find(name) if isinstance(self._outer, Names) else None)

    def _enclosing(self, name: str) -> Names:
        if not isinstance(self._outer, Names):
            raise CompileError(
                f"`{name}` belongs to a function that is not being traced", "return the new value instead"
            )
        return self._outer if name in self._outer._bindings else self._outer._enclosing(name)


def _is_other_kind(old: object, new: object) -> bool:
    return (isinstance(old, Tile) and is_scalar(new)) or (is_scalar(old) and isinstance(new, Tile))


def _keeping(name: str, binding: _Binding) -> str:
    if isinstance(binding.value, Evaluated):
        return f"to change a tile's elements, store to it: `{name}[:] = ...`"
    return IN_A_LOOP if isinstance(binding.value, TileExpression) else USE_A_VARIABLE.format(name)


def _require_use(name: str, temporary: _Binding) -> None:
    """One that its own block does not read can only have been meant for the next iteration."""
    if not temporary.read_in:
        raise _lost_assignment(name, temporary)


def _lost_assignment(name: str, binding: _Binding) -> CompileError:
    return CompileError(
        f"`{name}` is read and then assigned in a device loop, whose body is traced once, "
        "so the next iteration would not see the new value",
        _keeping(name, binding) + "; if each iteration is to start afresh, pick a new name",
        binding.location,
    )


def _has_ended(binding: _Binding) -> bool:
    if binding.scope.is_open:
        return False
    ended = (scope for scope in binding.scope.outwards() if not scope.is_open)
    is_computed = is_dynamic(binding.value) or isinstance(binding.value, Evaluated)
    return is_computed or (binding.replaces_another and any(s.is_control_flow for s in ended))


def is_same(old: object, new: object) -> bool:
    if isinstance(old, Value) and isinstance(new, Value) and not is_dynamic(old):
        return old.spelled == new.spelled
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and repr(old) == repr(new))


def is_declaration(value: object) -> bool:
    """Whether this is a variable straight from T.alloc_var."""
    return isinstance(value, Ref) and not value.is_snapshot and value.storage in current().declarations


def is_store(old: object, new: object) -> bool:
    is_value = is_scalar(new) or isinstance(new, TileExpression | Evaluated)  # which may stand for a vector
    return isinstance(old, Ref) and not old.is_snapshot and is_value and not is_declaration(new)


def loaded(value: Any) -> Any:
    """What an expression gives: of a variable, the value that it has now."""
    return value.snapshot() if isinstance(value, Ref) and not is_declaration(value) else value


def with_items_loaded(copy: Any) -> Any:
    """A copy of a container has the values of the variables in it."""
    kind = type(copy)
    if kind not in (list, tuple, dict) or not any(
        isinstance(it, Ref) for it in (copy.values() if kind is dict else copy)
    ):
        return copy
    return {key: loaded(item) for key, item in copy.items()} if kind is dict else kind(map(loaded, copy))


def under_name(value: Value, name: Expr) -> Value:
    """The value under a name of the IR. An element keeps its location, but a variable gives only its value."""
    if isinstance(value, Loaded):
        return value
    return Loaded(name, value) if isinstance(value, Element) and not isinstance(value, Ref) else Value(name)


def captured(value: Any, name: str) -> Any:
    """What a name keeps: a device value is evaluated here, once. Whatever is still nameless takes the name."""
    trace, value = current(), kept(value)
    if isinstance(value, Value) and not isinstance(value, Inlined) and not is_declaration(value):
        expr = trace.let(value.expr)
        trace.name(expr, name)
        # A folded condition stays a device value, since Python's `~True` is -2.
        return expr.value if isinstance(expr, Const) and expr.dtype == INT32 else under_name(value, expr)
    if isinstance(value, StaticInt):  # as in TileLang
        return int(value)
    items = enumerate(value) if isinstance(value, list | tuple) else [("", value)]
    for suffix, item in items:
        if isinstance(item, Array | Ref | Value):
            trace.name(item.storage if isinstance(item, Array | Ref) else item.spelled, f"{name}{suffix}")
    return value


def python_names(function: FunctionType) -> ChainMap[str, Any]:
    """The closure, globals and built-ins that Python itself would give the function."""
    return ChainMap(_Closure(function), function.__globals__, vars(builtins))  # type: ignore[arg-type]


class _Closure(Mapping[str, Any]):
    """The cells as they are now, since a plain function may assign one in the middle of a trace."""

    def __init__(self, function: FunctionType) -> None:
        self._cells = cells_of(function)

    def __getitem__(self, name: str) -> Any:
        if (value := contents(self._cells[name])) is MISSING:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._cells if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
