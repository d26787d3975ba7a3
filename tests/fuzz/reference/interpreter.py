"""Runs a program's statements in order, block after block.

Lanes move in step. That gives the sequential result, because any race among them is refused. The exception is a
parallel loop whose conflicts the language defines: that is run again, one iteration at a time.
"""

import ast
import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from ..program import Program
from .conflicts import MOST_SERIALIZED, Conflicts
from .expressions import Evaluator, Value, number, operate, uniform
from .flags import Flags, StalledError, is_spin
from .memory import ATOMIC_MODES, Buffer, HugeTensor, Mode, RaceError, Reducer, View
from .numbers import DTYPES, Invalid, require
from .origins import Origin, Origins
from .spellings import callee, is_same, items, names_in, plain
from .tiles import ATOMICS, OPERATIONS, copy
from .transfers import Transfers
from .whole_tiles import WholeTiles

_MOST_ITERATIONS = 400
_EXTREMES = {"max": Mode.RAISE, "min": Mode.LOWER}


class Touched(NamedTuple):
    """The elements of a huge tensor that a program uses."""

    positions: np.ndarray
    values: np.ndarray


def interpret(program: Program) -> dict[str, np.ndarray | Touched]:
    """Every tensor after the call. Raises `Invalid`."""

    def result(buffer: Buffer) -> np.ndarray | Touched:
        if isinstance(buffer, HugeTensor):
            return Touched(np.array(list(buffer.places), int), buffer.data[: len(buffer.places)])
        return buffer.data.reshape(buffer.shape)

    return {name: result(_finished(program.source).names[name]) for name in program.tensors}


def lines_run(program: Program) -> set[int]:
    """Those of the statements that any thread reaches."""
    return _finished(program.source).lines_run


def tensors_written(program: Program) -> set[str]:
    names = _finished(program.source).names
    return {name for name in program.tensors if names[name].is_written}


@lru_cache(maxsize=1)  # a trial reads the program that the generator has just checked
def _finished(source: str) -> "_Interpreter":
    try:
        return _launched(Program(source), is_backwards=False)
    except StalledError:
        return _launched(Program(source), is_backwards=True)


def _launched(program: Program, is_backwards: bool) -> "_Interpreter":
    (kernel,) = program.function.body
    body = plain(kernel, {name for name, tensor in program.tensors.items() if tensor.is_huge})
    machine = _Interpreter(Origins([*program.values, *program.tensors], body))
    for name, value in program.values.items():
        machine.names[name] = number(value, DTYPES[program.params.get(name, "int32")])
    for name, tensor in program.tensors.items():
        if tensor.is_huge:
            machine.names[name] = HugeTensor(tensor.shape, DTYPES[tensor.dtype], partial(program.contents_at, name))
        else:
            machine.names[name] = Buffer(tensor.shape, DTYPES[tensor.dtype], "global")
            machine.names[name].data[:] = program.contents(name).ravel()
    machine.launch(kernel.items[0], body, is_backwards)
    for line, _ in (place for place, always in machine.always_negative.items() if always):
        raise Invalid("an index may count from the end", line)
    return machine


def _targets(node: ast.expr) -> list[str]:
    return [name.id for name in items(node)]


@lru_cache
def _assigned(body: tuple[ast.stmt, ...]) -> set[str]:
    stores = (node for stmt in body for node in ast.walk(stmt) if isinstance(node, ast.Assign))
    return {stmt.targets[0].id for stmt in stores if isinstance(stmt.targets[0], ast.Name)}


@lru_cache
def _as_update(stmt: ast.stmt) -> tuple[ast.expr, ast.expr, Mode] | None:
    """The element, and what is folded into it."""
    match stmt:
        case ast.AugAssign(target, ast.Add(), value):
            return target, value, Mode.ACCUMULATE
        case ast.AugAssign(target, ast.Sub(), value):
            return target, ast.UnaryOp(ast.USub(), value), Mode.ACCUMULATE
        case ast.Assign([target], ast.Call(ast.Attribute(_, "max" | "min" as name), [left, right])):
            if is_same(target, left) or is_same(target, right):
                return target, right if is_same(target, left) else left, _EXTREMES[name]
    return None


def _has_barriers(stmt: ast.stmt, tiles: WholeTiles) -> bool:
    """Whether all threads surely go through its inner statements together."""
    inner = list(ast.walk(stmt))
    if any(callee(node) in (*OPERATIONS, "Parallel") or tiles.is_assignment(node) for node in inner):
        return True
    is_counted = isinstance(stmt, ast.For) and all(isinstance(bound, ast.Constant) for bound in stmt.iter.args)
    return is_counted and not any(isinstance(node, ast.Break | ast.Continue) for node in inner)


@lru_cache
def _spins(body: tuple[ast.stmt, ...]) -> bool:
    return any(is_spin(node) for stmt in body for node in ast.walk(stmt))


def _persistent_order(domain: list[int], group_size: int) -> list[tuple[int, ...] | None]:
    *outer, last = domain
    width = min(group_size, last)
    places = itertools.product(range(0, last, width), *map(range, outer), range(width))
    return [(*rest, group + place) if group + place < last else None for group, *rest, place in places]


class _Interpreter(Evaluator):
    def __init__(self, origins: Origins) -> None:
        super().__init__()
        self._origins, self._flags, self._tiles = origins, Flags(self), WholeTiles(self, self._view)
        self._conflicts: Conflicts | None = None  # within T.Parallel
        self._serialized = 0  # iterations
        self.lines_run: set[int] = set()
        self._continuing: list[list[np.ndarray]] = []  # for each open loop, the lanes that wait for its next iteration
        self._barriers: dict[ast.stmt, bool] = {}

    def launch(self, kernel: ast.withitem, body: list[ast.stmt], is_backwards: bool) -> None:
        call, names = kernel.context_expr, _targets(kernel.optional_vars)
        grid, self.lanes = [uniform(self.value(extent)) for extent in call.args], call.keywords[0].value.value
        for self.block, position in sorted(enumerate(np.ndindex(*grid)), reverse=is_backwards):
            self.names.update(zip(names, map(number, position), strict=True))
            self.active, self._transfers = np.arange(self.lanes), Transfers(self)
            self._run(body)
            self._transfers.finish()

    def _run(self, body: list[ast.stmt]) -> None:
        """Leaves active the lanes that reach its end."""
        for stmt in body:
            if not len(self.active):
                return
            self.lines_run.add(stmt.lineno)
            self.line = stmt.lineno
            if stmt not in self._barriers:
                self._barriers[stmt] = _has_barriers(stmt, self._tiles) or self._is_uniform_store(stmt)
            claims = self.claims
            if claims is None and not self._barriers[stmt]:
                self.claims = {}
            try:
                self._statement(stmt, is_in_step=claims is None)
            except Invalid as error:
                error.line = error.line or stmt.lineno
                raise
            self.claims = claims

    def _is_uniform_store(self, stmt: ast.stmt) -> bool:
        """Under a branch that all threads take alike, and which it cannot affect."""
        match stmt:
            case ast.If(test, [ast.Assign([ast.Subscript(ast.Name(name))])], []):
                return Origin.THREAD not in self._origins.of(test) and name not in names_in(test)
        return False

    def _statement(self, stmt: ast.stmt, is_in_step: bool) -> None:
        match stmt:
            case _ if self._tiles.is_assignment(stmt):
                require(len(self.active) == self.lanes and self.outer_locals is None, "some threads miss an assignment")
                self._tiles.assign(stmt)
            case ast.Assign() | ast.AugAssign() if (update := _as_update(stmt)) and self._counts_all(*update):
                self._fold(*update)
            case ast.AugAssign(ast.Subscript()) | ast.Expr() if self._runs_once(stmt):
                require(len(self.active) == self.lanes, "it is not defined how often this runs")
                with self.only(self.active[:1]):
                    self._statement(stmt, is_in_step)
            case ast.Assign([ast.Name(name)], call) if (callee(call) or "").startswith("alloc_"):
                self._allocate(name, call)
            case ast.Assign([ast.Name(name)], call) if callee(call) in ATOMICS:
                self.bind(name, self.load(call.args[0]))
                self.store(call.args[0], self.value(call.args[1]), ATOMICS[callee(call)])
            case ast.Assign([ast.Name(name)], value) if not isinstance(self.names.get(name), Buffer):
                self.bind(name, self.value(value))
            case ast.Assign([target], value):
                self._assign(target, self.value(value), is_in_step)
            case ast.AugAssign(target, op, value):
                self._assign(target, operate(type(op).__name__, self.load(target), self.value(value)), is_in_step)
            case ast.Expr(call):
                self._call(call)
            case ast.If(test, then, otherwise):
                self._branch(self.holds(test), then, otherwise)
            case ast.For(target, call, body) if callee(call) == "Parallel":
                self._parallel(_targets(target), [max(0, uniform(self.value(n))) for n in call.args], body)
            case ast.For(target, call, body):
                self._loop((self._persistent if callee(call) == "Persistent" else self._count)(target, call), body)
            case ast.While() if is_spin(stmt):
                self._flags.acquire(stmt)
            case ast.While(test, body):
                self._loop((self.holds(test) for _ in itertools.count()), body)
            case ast.Break() | ast.Continue():
                self._continuing[-1] += [self.active] * isinstance(stmt, ast.Continue)
                self.active = self.active[:0]
            case _:
                require(isinstance(stmt, ast.Pass), "the reference does not know this statement")

    def _assign(self, target: ast.expr, value: Value, is_in_step: bool) -> None:
        """Threads that are in step and all store the same thing in one place do not race."""
        buffer, keys = self.buffer(target)
        operands = (value.data, *(self.value(key).data for key in keys))
        if not is_in_step or buffer.scope == "local" or any((data != data[0]).any() for data in operands):
            self.store(target, value)
            return
        if buffer.scope == "fragment":  # an update of its element counts once
            self.claims = {}
        with self.only(self.active[:1]):
            self.store(target, value._replace(data=value.data[:1]))

    def _counts_all(self, target: ast.expr, value: ast.expr, mode: Mode) -> bool:
        """Whether every lane's update of this element counts."""
        buffer = self.names.get(target.id) if isinstance(target, ast.Name) else self.buffer(target)[0]
        if self.outer_locals is None or not isinstance(buffer, Buffer):
            return isinstance(buffer, Reducer)
        return buffer.scope != "local" or (buffer in self.outer_locals and mode == Mode.ACCUMULATE)

    def _fold(self, target: ast.expr, value: ast.expr, mode: Mode) -> None:
        """The threads' variables may be summed in this way, whichever of them ran an iteration."""
        is_summed = mode in (Mode.ADD, Mode.ACCUMULATE) and isinstance(value, ast.Name)
        if is_summed and getattr(self.names[value.id], "is_partial", False):
            is_uniform = self.outer_locals is None and Origin.THREAD not in self._origins.of(target)
            self.store(target, self.load(value, is_uniform and len(self.active) == self.lanes), mode)
        else:
            self.store(target, self.value(value), mode)

    def _runs_once(self, stmt: ast.stmt) -> bool:
        """A uniform update of memory does, and so does a uniform atomic whose operand comes from a fragment."""
        if self.outer_locals is not None or len(self.active) == 1:
            return False
        match stmt:
            case ast.Expr(ast.Call(_, [target, value]) as call) if callee(call) in ATOMICS:
                is_once = not any(map(self._tiles.is_tile, call.args)) and Origin.FRAGMENT in self._origins.of(value)
            case ast.AugAssign(target, _, value):
                is_once = self.buffer(target)[0].scope in ("global", "shared")
            case _:
                return False
        return is_once and Origin.THREAD not in self._origins.of(target, value)

    def _allocate(self, name: str, call: ast.Call) -> None:
        scope = callee(call).removeprefix("alloc_")
        if scope == "var":
            self.names[name] = Buffer((), DTYPES[call.args[0].value], "local", self.lanes)
            if call.args[1:]:
                self.store(ast.Name(name), self.value(call.args[1]))
        elif scope == "reducer":
            shape, dtype = map(ast.literal_eval, call.args)
            self.names[name] = Reducer(shape, DTYPES[dtype], call.keywords[0].value.value)
        else:
            shape, dtype = map(ast.literal_eval, call.args)
            self.names[name] = Buffer(shape, DTYPES[dtype], scope, self.lanes if scope == "local" else 1)

    def _branch(self, taken: np.ndarray, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        require(self.claims is not None or taken == taken[0], "the threads part ways around a tile operation")
        arms, survivors = ((then, self.active[taken]), (otherwise, self.active[~taken])), []
        for arm, lanes in sorted(arms, key=lambda arm: self.claims is not None and _spins(tuple(arm[0]))):
            self.active = lanes
            self._run(arm)
            survivors.append(self.active)
        self.active = np.sort(np.concatenate(survivors))

    def _loop(self, iterations: Iterator[np.ndarray], body: list[ast.stmt]) -> None:
        """`iterations` says, before each, which of the active lanes take it."""
        with self.only(self.active):
            for count, taken in enumerate(iterations):
                require(count < _MOST_ITERATIONS, "a loop goes on and on")
                self.active = self.active[taken]
                self._continuing.append([])
                self._run(body)
                self.active = np.sort(np.concatenate([self.active, *self._continuing.pop()]))
                if not len(self.active):
                    break

    def _count(self, target: ast.Name, call: ast.Call) -> Iterator[np.ndarray]:
        bounds = [self.value(bound) for bound in call.args]
        require(not any(bound.dtype.precision for bound in bounds), "a bound is not an integer")
        start, stop, step = [*[number(0)] * (len(bounds) == 1), *bounds, number(1)][:3]
        position, end, step = np.zeros(self.lanes), np.zeros(self.lanes), uniform(step)
        position[self.active], end[self.active] = start.data, stop.data
        while True:
            self.names[target.id] = number(position)
            yield ((end - position) * step > 0)[self.active]
            position = position + step

    def _persistent(self, target: ast.expr, call: ast.Call) -> Iterator[np.ndarray]:
        domain = ast.literal_eval(call.args[0])
        workers, worker, group_size = (uniform(self.value(argument)) for argument in call.args[1:])
        for position in filter(None, _persistent_order(domain, group_size)[worker::workers]):
            self.names.update(zip(_targets(target), map(number, position), strict=True))
            yield np.ones(len(self.active), bool)

    def _parallel(self, names: list[str], extents: list[int], body: list[ast.stmt]) -> None:
        require(len(self.active) == self.lanes, "some threads miss a parallel loop")
        outside = self.names, self.lanes, self.active, self.claims
        self.names = {
            name: Value(held.data[:1], held.dtype) if isinstance(held, Value) else held
            for name, held in self.names.items()
        }
        self.outer_locals = {held for held in self.names.values() if isinstance(held, Buffer)}
        self.lanes = math.prod(extents)
        self.names.update(zip(names, (number(axis.ravel()) for axis in np.indices(extents)), strict=True))
        for name in _assigned(tuple(body)):
            # Each iteration may use a variable as its own, and nobody knows which was the last.
            if isinstance(outer := self.names.get(name), Buffer):
                self.names[name], outer.data[:] = Buffer((), outer.dtype, "local", self.lanes), np.nan
        self._conflicts = Conflicts()
        try:
            self._iterate(body, [np.arange(self.lanes)])
        except RaceError:
            self._serialized += self.lanes
            require(self._serialized <= MOST_SERIALIZED, "a race, in a loop too long to run in order")
            self._conflicts.rewind()
            self._iterate(body, np.arange(self.lanes)[:, None])
        self.names, self.lanes, self.active, self.claims = outside
        self.outer_locals = self._conflicts = None

    def _iterate(self, body: list[ast.stmt], groups: Iterable[np.ndarray]) -> None:
        self.claims, self._continuing, outer = {}, [[]], self._continuing
        try:
            for self.active in groups:
                self._run(body)
        finally:
            self._continuing = outer

    def locate(self, node: ast.expr, mode: Mode) -> tuple[Buffer, np.ndarray, np.ndarray]:
        found = super().locate(node, mode)
        if self._conflicts and mode != Mode.READ:
            self._conflicts.save(found[0])
        return found

    def claim(self, buffer: Buffer, keys: list[ast.expr], elements: np.ndarray, lanes: np.ndarray, mode: Mode) -> None:
        if not self._conflicts:
            super().claim(buffer, keys, elements, lanes, mode)
            return
        with self._conflicts.access(buffer, is_derived=not self._origins.of(*keys) and mode not in ATOMIC_MODES):
            super().claim(buffer, keys, elements, lanes, mode)

    def _call(self, call: ast.Call) -> None:
        name = callee(call)
        if name in ("use_swizzle", "sync_threads"):
            return
        if name.startswith("ptx_"):
            self._transfers.run(name, call)
            return
        if name.startswith("atomic_") and call.args[2:]:  # it has a memory order
            self._flags.release(call)
            return
        if name in ATOMICS and not any(map(self._tiles.is_tile, call.args)):
            self._fold(*call.args, ATOMICS[name])
            return
        require(len(self.active) == self.lanes and self.outer_locals is None, "some threads miss a tile operation")
        if name in ATOMICS:
            copy(*map(self._view, reversed(call.args)), ATOMICS[name])
            return
        options = {keyword.arg: uniform(self.value(keyword.value)) for keyword in call.keywords}
        tiles = {"fill": 1, "im2col": 2}.get(name, len(call.args))  # numbers follow them
        numbers = [uniform(self.value(argument)) for argument in call.args[tiles:]]
        OPERATIONS[name](*map(self._view, call.args[:tiles]), *numbers, **options)

    def _view(self, node: ast.expr) -> View:
        def position(key: ast.expr | None, default: int = 0) -> int:
            value = self.value(key) if key else number(default)
            require(not value.is_static or value.data >= 0, "a constant counts from the end")
            return uniform(value)

        if not isinstance(node, ast.Name | ast.Subscript):
            return self._tiles.held(node)
        buffer, keys = self.buffer(node)
        keys = keys or [ast.Slice()] * len(buffer.shape)
        origin = tuple(position(key.lower if isinstance(key, ast.Slice) else key) for key in keys)
        axes = tuple(axis for axis, key in enumerate(keys) if isinstance(key, ast.Slice))
        shape = tuple(max(0, position(keys[axis].upper, buffer.shape[axis]) - origin[axis]) for axis in axes)
        return View(buffer, self.block, origin, axes, shape)
