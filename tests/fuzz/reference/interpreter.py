"""Runs a program's statements in order, block after block.

Lanes move in step. That gives the sequential result, because any race among them is refused.
"""

import ast
import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ..program import Program
from .expressions import Evaluator, Value, number, operate, uniform
from .memory import Buffer, Mode, View
from .numbers import DTYPES, Invalid, require
from .tiles import ATOMICS, OPERATIONS, copy
from .transfers import Transfers

_MOST_TRIPS = 400


def interpret(program: Program) -> dict[str, np.ndarray]:
    """Every tensor after the call. Raises `Invalid`."""
    names = _finished(program.source).names
    return {name: names[name].data.reshape(tensor.shape) for name, tensor in program.tensors.items()}


def lines_run(program: Program) -> set[int]:
    """Those of the statements that any thread reaches."""
    return _finished(program.source).lines_run


@lru_cache(maxsize=1)  # a trial reads the program that the generator has just checked
def _finished(source: str) -> "_Interpreter":
    program, machine = Program(source), _Interpreter()
    for name, value in program.values.items():
        machine.names[name] = number(value, DTYPES[program.params.get(name, "int32")])
    for name, tensor in program.tensors.items():
        machine.names[name] = Buffer(tensor.shape, DTYPES[tensor.dtype], "global")
        machine.names[name].data[:] = program.contents(name).ravel()
    for kernel in program.function.body:
        machine.launch(kernel)
    for key in (key for key, always in machine.always_negative.items() if always):
        raise Invalid("an index may count from the end", key.lineno)
    return machine


def _callee(node: ast.AST) -> str | None:
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def _targets(node: ast.expr) -> list[str]:
    return [name.id for name in (node.elts if isinstance(node, ast.Tuple) else [node])]


def _has_barriers(stmt: ast.stmt) -> bool:
    """Whether all threads surely go through its inner statements together."""
    inner = list(ast.walk(stmt))
    if any(_callee(node) in (*OPERATIONS, "Parallel") for node in inner):
        return True
    is_counted = isinstance(stmt, ast.For) and all(isinstance(bound, ast.Constant) for bound in stmt.iter.args)
    return is_counted and not any(isinstance(node, ast.Break | ast.Continue) for node in inner)


def _persistent_order(domain: list[int], group_size: int) -> list[tuple[int, ...] | None]:
    *outer, last = domain
    width = min(group_size, last)
    places = itertools.product(range(0, last, width), *map(range, outer), range(width))
    return [(*rest, group + place) if group + place < last else None for group, *rest, place in places]


class _Interpreter(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        self.lines_run: set[int] = set()
        self._continuing: list[list[np.ndarray]] = []  # for each open loop, the lanes that wait for its next trip
        self._parallel_names: list[str] = []
        self._barriers: dict[ast.stmt, bool] = {}

    def launch(self, kernel: ast.With) -> None:
        call, names = kernel.items[0].context_expr, _targets(kernel.items[0].optional_vars)
        grid, self.lanes = [uniform(self.value(extent)) for extent in call.args], call.keywords[0].value.value
        for self.block, position in enumerate(np.ndindex(*grid)):
            self.names.update(zip(names, map(number, position), strict=True))
            self.active, self._transfers = np.arange(self.lanes), Transfers(self)
            self._run(kernel.body)
            self._transfers.finish()

    def _run(self, body: list[ast.stmt]) -> None:
        """Leaves active the lanes that reach its end."""
        for stmt in body:
            if not len(self.active):
                return
            self.lines_run.add(stmt.lineno)
            if stmt not in self._barriers:
                self._barriers[stmt] = _has_barriers(stmt)
            claims = self.claims
            if claims is None and not self._barriers[stmt]:
                self.claims = {}
            try:
                self._statement(stmt, is_in_step=claims is None)
            except Invalid as error:
                error.line = error.line or stmt.lineno
                raise
            self.claims = claims

    def _statement(self, stmt: ast.stmt, is_in_step: bool) -> None:
        match stmt:
            case ast.Assign([ast.Name(name)], call) if (_callee(call) or "").startswith("alloc_"):
                self._allocate(name, call)
            case ast.Assign([ast.Name(name)], call) if _callee(call) in ATOMICS:
                self.bind(name, self.load(call.args[0]))
                self.store(call.args[0], self.value(call.args[1]), ATOMICS[_callee(call)])
            case ast.Assign([ast.Name(name)], value) if not isinstance(self.names.get(name), Buffer):
                self.bind(name, self.value(value))
            case ast.Assign([target], value):
                self._assign(target, self.value(value), is_in_step)
            case ast.AugAssign(target, ast.Add(), value) if self._is_plain_element(target):
                self.store(target, self.value(value), Mode.ACCUMULATE)
            case ast.AugAssign(target, op, value):
                self._assign(target, operate(type(op).__name__, self.load(target), self.value(value)), is_in_step)
            case ast.Expr(call):
                self._call(call)
            case ast.If(test, then, otherwise):
                self._branch(self.holds(test), then, otherwise)
            case ast.For(target, call, body) if _callee(call) == "Parallel":
                self._parallel(_targets(target), [max(0, uniform(self.value(n))) for n in call.args], body)
            case ast.For(target, call, body):
                self._loop((self._persistent if _callee(call) == "Persistent" else self._count)(target, call), body)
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

    def _is_plain_element(self, target: ast.expr) -> bool:
        buffer, keys = self.buffer(target)
        return buffer.scope != "local" and all(getattr(key, "id", None) in self._parallel_names for key in keys)

    def _allocate(self, name: str, call: ast.Call) -> None:
        scope = _callee(call).removeprefix("alloc_")
        if scope == "var":
            self.names[name] = Buffer((), DTYPES[call.args[0].value], "local", self.lanes)
            self.store(ast.Name(name), self.value(call.args[1]))
        else:
            shape, dtype = map(ast.literal_eval, call.args)
            self.names[name] = Buffer(shape, DTYPES[dtype], scope, self.lanes if scope == "local" else 1)

    def _branch(self, taken: np.ndarray, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        require(self.claims is not None or taken == taken[0], "the threads part ways around a tile operation")
        arms, survivors = ((then, self.active[taken]), (otherwise, self.active[~taken])), []
        for arm, lanes in arms:
            self.active = lanes
            self._run(arm)
            survivors.append(self.active)
        self.active = np.sort(np.concatenate(survivors))

    def _loop(self, trips: Iterator[np.ndarray], body: list[ast.stmt]) -> None:
        """`trips` says, before each, which of the active lanes take it."""
        with self.only(self.active):
            for count, taken in enumerate(trips):
                require(count < _MOST_TRIPS, "a loop goes on and on")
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
        self.lanes, self.claims, self._parallel_names = math.prod(extents), {}, names
        self.active = np.arange(self.lanes)
        self.names.update(zip(names, (number(axis.ravel()) for axis in np.indices(extents)), strict=True))
        self._continuing.append([])
        self._run(body)
        self._continuing.pop()
        self.names, self.lanes, self.active, self.claims = outside
        self.outer_locals, self._parallel_names = None, []

    def _call(self, call: ast.Call) -> None:
        name = _callee(call)
        if name in ("use_swizzle", "sync_threads"):
            return
        if name.startswith("ptx_"):
            self._transfers.run(name, call)
            return
        if name in ATOMICS and not any(map(self._is_tile, call.args)):
            self.store(call.args[0], self.value(call.args[1]), ATOMICS[name])
            return
        require(len(self.active) == self.lanes and self.outer_locals is None, "some threads miss a tile operation")
        if name in ATOMICS:
            copy(*map(self._view, reversed(call.args)), ATOMICS[name])
            return
        options = {keyword.arg: uniform(self.value(keyword.value)) for keyword in call.keywords}
        if name == "fill":
            options["value"] = uniform(self.value(call.args[1]))
        OPERATIONS[name](*map(self._view, call.args[:1] if name == "fill" else call.args), **options)

    def _is_tile(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Name):
            return bool(getattr(self.names[node.id], "shape", ()))
        return any(isinstance(inner, ast.Slice) for inner in ast.walk(node))

    def _view(self, node: ast.expr) -> View:
        def position(key: ast.expr | None, default: int = 0) -> int:
            value = self.value(key) if key else number(default)
            require(not value.is_static or value.data >= 0, "a constant counts from the end")
            return uniform(value)

        buffer, keys = self.buffer(node)
        keys = keys or [ast.Slice()] * len(buffer.shape)
        origin = tuple(position(key.lower if isinstance(key, ast.Slice) else key) for key in keys)
        axes = tuple(axis for axis, key in enumerate(keys) if isinstance(key, ast.Slice))
        shape = tuple(max(0, position(keys[axis].upper, buffer.shape[axis]) - origin[axis]) for axis in axes)
        return View(buffer, self.block, origin, axes, shape)
