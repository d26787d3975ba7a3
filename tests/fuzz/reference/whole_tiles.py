"""Whole-tile expressions, which NumPy itself indexes and broadcasts. Each is worked out in full where it is written."""

import ast
from collections.abc import Callable

import numpy as np

from .expressions import Evaluator, Value, operate, uniform
from .memory import Buffer, View
from .numbers import BOOL, DTYPES, FLOAT32, INT32, Invalid, common, converted, exactly, require
from .spellings import callee, items
from .tiles import OPERATIONS


def _is_new_axis(key: ast.expr) -> bool:
    return isinstance(key, ast.Constant) and key.value is None


def _is_rest(key: ast.expr) -> bool:
    return isinstance(key, ast.Constant) and key.value is ...


class WholeTiles:
    def __init__(self, machine: Evaluator, view: Callable[[ast.expr], View]) -> None:
        self._machine, self._view = machine, view

    def is_tile(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name):
                return name.startswith("tile") or bool(getattr(self._machine.names.get(name), "shape", ()))
            case ast.Subscript(_, key):
                return any(isinstance(it, ast.Slice) or _is_new_axis(it) or _is_rest(it) for it in items(key))
            case ast.Call() if callee(node) == "arange":
                return True
        return any(map(self.is_tile, ast.iter_child_nodes(node)))

    def is_assignment(self, stmt: ast.AST) -> bool:
        match stmt:
            case ast.Assign([ast.Name(name)]):
                return name.startswith("tile")
            case ast.Assign([target]) | ast.AugAssign(target):
                return self.is_tile(target)
        return False

    def assign(self, stmt: ast.Assign | ast.AugAssign) -> None:
        if isinstance(stmt, ast.AugAssign):
            target, value = stmt.target, self._value(ast.BinOp(stmt.target, stmt.op, stmt.value))
        elif isinstance(target := stmt.targets[0], ast.Name):
            self._machine.names[target.id] = self.held(stmt.value).buffer
            return
        else:
            value = self._value(stmt.value)
        place = self._place(target)
        require(self._broadcast(value.data.shape, place.shape) == place.shape, "the shapes do not match")
        data = exactly(value.data, place.buffer.dtype) if value.is_static else value.data
        place.write(converted(data, value.dtype, place.buffer.dtype))

    def held(self, node: ast.expr) -> View:
        """Its values, in a new fragment."""
        data, dtype, _ = self._value(node)
        view = self._fragment(data.shape, dtype)
        view.write(data)
        return view

    def _fragment(self, shape: tuple[int, ...], dtype) -> View:
        axes = tuple(range(len(shape)))
        return View(Buffer(shape, dtype, "fragment"), self._machine.block, (0,) * len(shape), axes, shape)

    def _place(self, node: ast.expr) -> View:
        buffer, keys = self._machine.buffer(node)
        keys = [it for it in keys if not _is_new_axis(it)]
        gap = next((at for at, it in enumerate(keys) if _is_rest(it)), len(keys))
        before, after = keys[:gap], keys[gap + 1 :]
        rest = [ast.Slice()] * (len(buffer.shape) - len(before) - len(after))
        return self._view(ast.Subscript(getattr(node, "value", node), ast.Tuple([*before, *rest, *after])))

    def _broadcast(self, *shapes: tuple[int, ...]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise Invalid("the shapes do not match") from None

    def _operate(self, name: str, *nodes: ast.expr) -> Value:
        values = list(map(self._value, nodes))
        self._broadcast(*(it.data.shape for it in values))
        if name in ("BitAnd", "BitOr") and all(it.dtype == BOOL for it in values):
            return Value((np.minimum if name == "BitAnd" else np.maximum)(*(it.data for it in values)), BOOL)
        return operate(name, *values)

    def _value(self, node: ast.expr) -> Value:
        if not self.is_tile(node):
            value = self._machine.value(node)
            require(value.data == value.data[0], "the threads disagree")
            return value._replace(data=value.data[:1])
        match node:
            case ast.Name() | ast.Subscript(ast.Name()):
                place = self._place(node)
                keys = items(node.slice) if isinstance(node, ast.Subscript) else []
                kept = [ast.Slice() if isinstance(it, ast.Slice) else it for it in keys if self._keeps_axis(it)]
                return Value(place.read()[self._key(kept)], place.buffer.dtype)
            case ast.Subscript(tile, key):
                data, dtype, _ = self._value(tile)
                return Value(data[self._key(items(key))], dtype)
            case ast.Attribute(tile, "T"):
                data, dtype, _ = self._value(tile)
                return Value(data.T, dtype)
            case ast.UnaryOp(op, operand):
                return self._operate(type(op).__name__, operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operate(type(op).__name__, left, right)
        return self._call(node)

    def _call(self, call: ast.Call) -> Value:
        match callee(call), call.args:
            case "arange", bounds:
                return Value(np.arange(*(uniform(self._value(it)) for it in bounds), dtype=float), INT32)
            case "where" | "if_then_else", operands:
                test, *arms = map(self._value, operands)
                self._broadcast(*(it.data.shape for it in (test, *arms)))
                dtype = common(*(it.dtype for it in arms))
                return Value(exactly(np.where(test.data, *(it.data for it in arms)), dtype), dtype)
            case "cast", [operand, ast.Constant(dtype)]:
                return self._cast(operand, dtype)
            case "astype" | "to", [ast.Constant(dtype)]:
                return self._cast(call.func.value, dtype)
            case dtype, [operand] if dtype in DTYPES:
                return self._cast(operand, dtype)
            case name, [operand] if name.startswith("reduce_"):
                source, dim = self.held(operand), ast.literal_eval(call.keywords[0].value)
                dtype = source.buffer.dtype
                if name == "reduce_sum" and dtype.bits < 32:
                    dtype = FLOAT32 if dtype.precision else INT32
                result = self._fragment(tuple(map(int, np.delete(source.shape, dim))) or (1,), dtype)
                OPERATIONS[name](source, result, dim=dim)
                return Value(result.read(), dtype)
        return self._operate(callee(call), *call.args)

    def _cast(self, node: ast.expr, dtype: str) -> Value:
        data, source, _ = self._value(node)
        return Value(converted(data, source, DTYPES[dtype]), DTYPES[dtype])

    def _keeps_axis(self, key: ast.expr) -> bool:
        return isinstance(key, ast.Slice) or _is_new_axis(key) or _is_rest(key)

    def _key(self, keys: list[ast.expr]) -> tuple:
        def bound(node: ast.expr | None) -> int | None:
            return node and uniform(self._value(node))

        return tuple(slice(bound(it.lower), bound(it.upper)) if isinstance(it, ast.Slice) else it.value for it in keys)
