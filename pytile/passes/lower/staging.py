"""Rewrites one lane's statements to use arrays of registers, which vectorized accesses fill before and drain after.

The lanes are independent, so only the order within a lane matters. A load moves up if no earlier store may reach its
element. Stores move down together and keep their order, unless an access that stays behind may reach theirs.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from pytile.analysis.dependence import IN_MEMORY, Dependences
from pytile.analysis.elements import Elements
from pytile.ir.dtypes import FLOAT32
from pytile.ir.expressions import (
    TRUE,
    ZERO,
    Address,
    Binary,
    Buffer,
    Cast,
    Expr,
    Load,
    Select,
    Unary,
    Var,
    all_of,
    cast,
    indices,
    is_memory,
)
from pytile.ir.records import record
from pytile.ir.statements import Atomic, Block, Declare, If, Stmt, Store
from pytile.ir.walk import blocks, bound_by, loads, map_operands, statements, variables
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.build import inside, when, zero
from pytile.passes.lower.runs import Lanes, Run
from pytile.passes.place import Place


@record()
class Memory:
    """What is known of the kernel's buffers around a loop."""

    dependences: Dependences
    read_only: Collection[Buffer]
    owns_tiles: bool  # no other thread group writes a shared buffer while the loop uses it

    def is_harmless(self, load: Load, place: Place) -> bool:
        """A tensor that nothing writes can be read in vain, as long as reads outside it are caught."""
        buffer = load.buffer
        is_checked = buffer.scope == "global" and place.options.bounds_checks and not is_memory(buffer)
        return is_checked and buffer.root in self.read_only


@record()
class Staged:
    body: Block
    unaligned: list[Run]  # those that could be wider at another address


def staged(body: Block, lanes: Lanes, memory: Memory, place: Place) -> Staged:
    scalar: set[Stmt] = set()
    while True:
        staging = _Staging(body, lanes, memory, place, scalar)
        result = staging.result()
        if not staging.overtaken:
            return Staged(result, staging.unaligned)
        scalar = scalar | staging.overtaken


def depends(node: Expr | Stmt, varying: set[Var], changing: Collection[Buffer]) -> bool:
    return bool(variables(node) & varying) or any(load.buffer.root in changing for load in loads(node))


@record()
class _Path:
    """The conditions on the way to an access that all lanes share. It is `exact` if there are no others."""

    conditions: tuple[Expr, ...] = ()
    exact: bool = True


@record()
class _Gathered:
    """A store or an atomic add that waits in registers."""

    origin: Store | Atomic
    element: Load
    run: Run
    conditions: tuple[Expr, ...]
    first: Address  # of its registers


class _Staging:
    def __init__(self, body: Block, lanes: Lanes, memory: Memory, place: Place, scalar: set[Stmt]) -> None:
        self._body, self._lanes, self._memory, self._place, self._scalar = body, lanes, memory, place, scalar
        self._changing = memory.dependences.changed_by(*body)
        self._inner: set[Var] = set()
        self._written = Elements[_Gathered | None](memory.dependences, place.facts, self._changing)  # so far
        self._loads: dict[tuple[Run, Expr], Buffer] = {}
        self._stores: list[_Gathered] = []
        self._arrays: list[Buffer] = []  # in which stores collect their values
        self.overtaken: set[Stmt] = set()  # gathered stores that should have stayed where they were
        self.unaligned: list[Run] = []

    def result(self) -> Block:
        body, place = self._block(self._body, _Path()), self._place
        before, after = list[Stmt](), list[Stmt]()
        for (run, guard), array in self._loads.items():
            before += when(guard, *run.load(array, place.knowing(place.facts.assuming(guard))))
        for store in self._stores:
            guard, adds = all_of(*store.conditions), isinstance(store.origin, Atomic)
            after += when(guard, *store.run.store(store.first, adds, place.knowing(place.facts.assuming(guard))))
        arrays = *self._loads.values(), *self._arrays
        return *map(Declare, arrays), *before, *self._lanes.each(body), *after

    def _block(self, block: Block, path: _Path) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, If):
                condition = self._expression(stmt.condition, path)
                then, otherwise = map(self._block, blocks(stmt), self._branch(stmt.condition, path))
                result.append(replace(stmt, condition=condition, then=then, otherwise=otherwise))
            elif blocks(stmt):
                self._leave(stmt)
                result.append(stmt)
            else:
                new = map_operands(stmt, lambda operand: self._expression(operand, path))
                result += self._write(stmt, new, path)
            self._inner.update(bound_by(stmt))
        return tuple(result)

    def _branch(self, condition: Expr, path: _Path) -> tuple[_Path, _Path]:
        shared = self._lanes.shared(condition, self._place.facts)
        if shared is None or not path.exact or depends(shared, self._inner, self._changing):
            return (replace(path, exact=False),) * 2
        return _Path((*path.conditions, shared)), _Path((*path.conditions, Unary("not", shared)))

    def _expression(self, expr: Expr, path: _Path) -> Expr:
        match expr:
            case Select(condition, then, otherwise):
                arms = zip((then, otherwise), self._branch(condition, path), strict=True)
                shared = self._lanes.shared(condition, self._place.facts)
                return Select(
                    self._expression(condition if shared is None else shared, path),
                    *(self._expression(*arm) for arm in arms),
                )
            case Binary("and" | "or" as op, left, right):
                return Binary(op, self._expression(left, path), self._expression(right, replace(path, exact=False)))
            case Load() if (held := self._from_registers(expr, path)) is not None:
                return held
            case Load():
                self._overtake(expr)
        return map_operands(expr, lambda operand: self._expression(operand, path))

    def _from_registers(self, load: Load, path: _Path) -> Expr | None:
        if store := self._latest(load, path):
            value = cast(Load(store.first.buffer, (store.first.indices[0] + store.run.offset,)), load.dtype)
            exists = self._place.facts.simplify(inside(load.buffer, load.indices, self._place.options))
            return value if exists == TRUE else Select(exists, value, zero(load.dtype))
        if load.buffer.scope == "local" or not (path.exact or self._may_speculate(load)):
            return None
        if not (run := self._run(load)) or self._written.reaching(load):
            return None
        array = Buffer(f"{load.buffer.name}_vector", indices(run.count), load.dtype, "local", internal=True)
        return Load(self._loads.setdefault((run, all_of(*path.conditions)), array), (run.offset,))

    def _may_speculate(self, load: Load) -> bool:
        """Whether lanes that do not want the element may read it too."""
        if load.buffer.scope != "shared":
            return self._memory.is_harmless(load, self._place)
        if load.buffer.root in self._changing:
            return any(isinstance(it, Store) and self._target(it) == self._simple(load) for it in self._body)
        sides = zip(load.indices, load.buffer.shape, strict=True)
        return self._memory.owns_tiles and all(self._place.facts.proves(all_of(at >= 0, at < n)) for at, n in sides)

    def _write(self, stmt: Stmt, new: Stmt, path: _Path) -> Block:
        """`new` is the statement with its loads rewritten."""
        value = getattr(new, "value", None)
        if isinstance(stmt, Store | Atomic) and value is not None:
            kept = self._gather(stmt, value, path)
            if kept is not None:
                return kept
        self._stay(stmt)
        return (new,)

    def _gather(self, stmt: Store | Atomic, value: Expr, path: _Path) -> Block | None:
        element, buffer, location = self._target(stmt), stmt.buffer, stmt.location
        is_repeated = self._store_counts[element] > 1
        if isinstance(stmt, Store) and is_repeated and (earlier := self._latest(element, path)):
            return (Store(earlier.first.buffer, (earlier.run.offset,), value, location=location),)
        narrows = isinstance(value, Cast) and _narrows(value) and not is_repeated
        if stmt in self._scalar or not path.exact or not (narrows or buffer.scope != "local"):
            return None
        run = self._run(element, self._widest(stmt))
        if not run or run.count != self._lanes.count:
            return None
        value = value.value if isinstance(value, Cast) and narrows else value
        first = self._in_order(value, run, narrows) if isinstance(value, Load) and not is_repeated else None
        if first is not None:
            self._postpone(_Gathered(stmt, element, run, path.conditions, first))
            return ()
        self._arrays.append(array := Buffer(f"{buffer.name}_vector", indices(run.count), value.dtype, "local"))
        self._postpone(_Gathered(stmt, element, run, path.conditions, Address(array, (ZERO,))))
        return (Store(array, (run.offset,), value, location=location),)

    def _postpone(self, store: _Gathered) -> None:
        self._stores.append(store)
        self._written.add(self._compared(store.element), store)

    def _widest(self, stmt: Store | Atomic) -> int:
        """The bytes that one instruction can take."""
        if isinstance(stmt, Store):
            return WIDEST_ACCESS
        return self._place.target.widest_atomic_add(stmt.buffer.dtype) if stmt.only_adds_to_tensor else 0

    def _in_order(self, value: Load, run: Run, narrows: bool) -> Address | None:
        """The first lane's register, if the lanes' values already lie in registers in the order of `run`."""
        array, facts = value.buffer, self._place.facts
        if array in self._loads.values():
            return Address(array, (ZERO,)) if value.indices == (run.offset,) else None
        # A narrowing copy reads one float at a time, so it asks nothing of the array's alignment.
        if not narrows or array.scope != "local" or len(array.shape) != 1 or array.root in self._changing:
            return None
        first = facts.simplify(value.indices[0] - run.offset)
        if array in self._arrays or loads(first) or variables(first) & {self._lanes.var, *self._inner}:
            return None
        is_inside = facts.proves(all_of(first >= 0, first + run.count <= array.shape[0]))
        return Address(array, (first,)) if is_inside else None

    def _run(self, element: Load, most_bytes: int = WIDEST_ACCESS) -> Run | None:
        most = most_bytes // element.dtype.bytes
        if most < 2 or any(depends(index, self._inner, self._changing) for index in element.indices):
            return None
        if not (run := self._lanes.find_run(element.buffer, element.indices, self._place)):
            return None
        if run.width < (wanted := math.gcd(run.count, most)) and element.buffer.scope in IN_MEMORY:
            self.unaligned.append(replace(run, width=wanted))
        return replace(run, width=min(run.width, most)) if run.width > 1 else None

    def _latest(self, element: Load, path: _Path) -> _Gathered | None:
        """The gathered store that has given the element its value by now."""
        *_, store = None, *self._written.reaching(self._compared(element))
        is_same = store and isinstance(store.origin, Store) and store.element == self._simple(element)
        return store if store and is_same and set(store.conditions) <= set(path.conditions) else None

    def _leave(self, loop: Stmt) -> None:
        """An inner loop stays as it is."""
        for stmt in statements((loop,)):
            for load in loads(stmt):
                self._overtake(load)
            self._stay(stmt)

    def _stay(self, stmt: Stmt) -> None:
        """Notes the accesses, other than loads, of a statement that stays in its lane."""
        for access in stmt.accesses():
            element = self._target(stmt) if isinstance(stmt, Store | Atomic) else Load(access.buffer, ())
            self._overtake(element)
            if access.writes and access.buffer.scope != "local":
                self._written.add(element, None)

    def _overtake(self, element: Load) -> None:
        self.overtaken.update(it.origin for it in self._written.reaching(self._compared(element)) if it)

    def _compared(self, element: Load) -> Load:
        """Nothing has proved that the lanes keep to their own elements of a local array."""
        return Load(element.buffer, ()) if element.buffer.scope == "local" else element

    def _simple(self, element: Load) -> Load:
        return map_operands(element, self._place.facts.simplify)

    def _target(self, stmt: Store | Atomic) -> Load:
        return self._simple(Load(stmt.buffer, stmt.indices))

    @cached_property
    def _store_counts(self) -> Counter[Load]:
        return Counter(self._target(it) for it in statements(self._body) if isinstance(it, Store))


def _narrows(conversion: Cast) -> bool:
    return conversion.value.dtype == FLOAT32 and conversion.dtype.is_float and conversion.dtype.bits < 32
