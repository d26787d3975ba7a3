"""Rewrites Python's conveniences and the language's aliases into the few statements that the interpreter knows.

Macros are inlined, and containers become one name for each item, in the order in which Python would evaluate them.
"""

import ast
import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator

from .numbers import Invalid

_Keys = list[ast.expr]
_FOLDS = {"sum": "{0} += {1}", "max": "{0} = T.max({0}, {1})", "min": "{0} = T.min({0}, {1})"}


def callee(node: ast.AST) -> str | None:
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def plain(kernel: ast.With, huge_tensors: set[str]) -> list[ast.stmt]:
    """The kernel's body. Each new statement has the line of the one that it came from."""
    return _Rewriter(kernel, huge_tensors).block(kernel.body)


def _filled(template: str, *parts: object) -> ast.stmt:
    texts = (f"({ast.unparse(part)})" if isinstance(part, ast.AST) else part for part in parts)
    return ast.parse(template.format(*texts)).body[0]


def _expression(template: str, *parts: object) -> ast.expr:
    return _filled(template, *parts).value


def _mapped(node: ast.AST, change: Callable[[ast.AST], ast.AST]) -> ast.AST:
    """Changes it in place, from the leaves up."""
    for field, held in ast.iter_fields(node):
        if isinstance(held, ast.AST):
            setattr(node, field, _mapped(held, change))
        elif isinstance(held, list):
            held[:] = [_mapped(inner, change) for inner in held]
    return change(node)


def _substituted(stmt: ast.stmt, values: dict[str, ast.expr]) -> ast.stmt:
    return _mapped(stmt, lambda node: copy.deepcopy(values.get(getattr(node, "id", ""))) or node)


def _in_64_bits(node: ast.expr) -> ast.expr:
    def widen(leaf: ast.AST) -> ast.AST:
        return _expression("T.cast({}, 'int64')", leaf) if isinstance(leaf, ast.Name) and leaf.id != "T" else leaf

    return _mapped(node, widen)


class _Rewriter:
    def __init__(self, kernel: ast.With, huge_tensors: set[str]) -> None:
        self._macros: dict[str, ast.FunctionDef] = {}
        self._containers: dict[str, dict[object, ast.expr]] = {}
        self._aliases: dict[str, tuple[str, Callable[[_Keys], _Keys]]] = {}
        self._allocations: dict[str, ast.Call] = {}
        self._huge, self._huge_indices, self._grown = huge_tensors, set(), set()
        self._count = itertools.count()
        self._uses = Counter(node.id for node in ast.walk(kernel) if isinstance(node, ast.Name))
        for node in ast.walk(kernel):
            match node:
                case ast.Subscript(ast.Name(name), key) if name in huge_tensors:
                    self._huge_indices |= names_in(key)
                case ast.AugAssign(ast.Name(name), _, ast.List()) | ast.Attribute(ast.Name(name), "append"):
                    self._grown.add(name)

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        result = []
        for stmt in self._without_old_values(body):
            for new in self._statement(stmt):
                if not hasattr(new, "is_placed"):
                    new.lineno, new.is_placed = stmt.lineno, True
                result.append(new)
        return result

    def _without_old_values(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        """`old = x[i]` and then `x[i] = old + v` are one update, if nothing else uses the name."""
        for stmt, following in itertools.pairwise([*body, None]):
            match stmt, following:
                case ast.Assign([ast.Name(old)], ast.Subscript() as place), ast.Assign([target], value) if (
                    is_same(target, place) and old in names_in(value) and self._uses[old] == 2
                ):
                    _substituted(following, {old: place})
                case _:
                    yield stmt

    def _statement(self, stmt: ast.stmt) -> Iterator[ast.stmt]:
        match stmt:
            case ast.FunctionDef(name):
                self._macros[name] = stmt
            case ast.Expr(call) if callee(call) == "annotate_layout":
                pass
            case ast.With([ast.withitem(call)], body) if (
                callee(call) == "ws"
            ):  # any threads give a tile the same values
                yield from self.block(body)
            case ast.For(ast.Name(name), ast.Tuple(values), body):
                for value in (yield from self._evaluated(values)):
                    yield _filled("{} = {}", name, value)
                    yield from self.block(copy.deepcopy(body))
            case ast.While(ast.Constant(True), [ast.If(ast.UnaryOp(ast.Not(), test), [ast.Break()], [])]):
                yield ast.While(test, [], [])
            case ast.For() | ast.While() | ast.If():
                head = "iter" if isinstance(stmt, ast.For) else "test"
                setattr(stmt, head, _mapped(getattr(stmt, head), self._operand))
                stmt.body, stmt.orelse = self.block(stmt.body), self.block(stmt.orelse)
                yield stmt
            case ast.Assign([ast.Name(name)], ast.List([first])) if name in self._grown:
                yield from self._simple(_filled("{} = T.alloc_var('int32', {})", name, first))  # it is only ever summed
            case ast.AugAssign(ast.Name(name), _, ast.List([item])) | ast.Expr(
                ast.Call(ast.Attribute(ast.Name(name), "append"), [item])
            ):
                yield from self._simple(_filled("{} += {}", name, item))
            case ast.Assign([ast.Name(name)], ast.List(values) | ast.Tuple(values)):
                self._containers[name] = dict(enumerate((yield from self._evaluated(values))))
            case ast.Assign([ast.Name(name)], ast.Dict(keys, values)):
                held = yield from self._evaluated(values)
                self._containers[name] = dict(zip(map(ast.literal_eval, keys), held, strict=True))
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, value in zip(targets, (yield from self._evaluated(values)), strict=True):
                    yield from self._simple(ast.Assign([target], value))
            case ast.Assign([ast.Name(name)], ast.Subscript(ast.Name(owner), key)) if any(
                isinstance(it, ast.Slice) for it in items(key)
            ):
                self._aliases[name] = owner, lambda inner: _within(items(key), iter(inner))
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "reshape"), [ast.Name(owner), shape])):
                old, new = ast.literal_eval(self._allocations[owner].args[0]), ast.literal_eval(shape)
                self._aliases[name] = owner, lambda inner: _reshaped(inner, new, old)
            case ast.Assign(_, value) | ast.Expr(value) if self._macros.keys() & names_in(value):
                stmt.value = yield from self._lifted(value)
                if isinstance(stmt, ast.Assign):
                    yield from self._simple(stmt)
            case _:
                yield from self._simple(stmt)

    def _simple(self, stmt: ast.stmt) -> Iterator[ast.stmt]:
        match stmt := _mapped(stmt, self._operand):
            case ast.Assign([ast.Name(name)], call) if (callee(call) or "").startswith("alloc_"):
                self._allocations[name] = call
            case ast.Assign([ast.Name(name)], value) if name in self._huge_indices:
                stmt.value = _in_64_bits(value)
            case ast.Expr(ast.Call(ast.Attribute(_, "reducer_update"), [ast.Subscript(ast.Name(name)) as at, value])):
                stmt = _filled(_FOLDS[self._allocations[name].keywords[0].value.value], at, value)
            case ast.Assign([target], ast.BinOp(left, ast.Add() | ast.Sub() as op, right)) if is_same(target, left):
                stmt = ast.AugAssign(target, op, right)
            case ast.Assign([target], ast.BinOp(left, ast.Add() as op, right)) if is_same(target, right):
                stmt = ast.AugAssign(target, op, left)
        yield stmt

    def _operand(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Subscript(ast.Name(name), ast.Constant(key)) if name in self._containers:
                return self._containers[name][key]
            case ast.Call(ast.Attribute(ast.Name(name), "get"), [key, result]):
                for known, value in self._containers[name].items():
                    result = _expression("{} if {} == {} else {}", value, key, known, result)
                return result
            case ast.Call(ast.Name("sum"), [ast.Name(name) as terms]):
                held = list(self._containers[name].values()) if name in self._containers else [terms]
                return _expression(" + ".join(["{}"] * len(held)), *held)
            case ast.Call(ast.Name("range"), bounds):
                return ast.Call(_expression("T.serial"), bounds, [])
            case ast.Subscript(ast.Name(name), key) if name in self._aliases:
                owner, translate = self._aliases[name]
                return ast.Subscript(ast.Name(owner), ast.Tuple(translate(items(key))))
            case ast.Subscript(ast.Name(name), key) if name in self._huge:
                node.slice = _in_64_bits(key)  # index arithmetic is as wide as the tensor needs
        return node

    def _evaluated(self, values: list[ast.expr]) -> Iterator[ast.stmt]:
        """Yields the statements that work them out, from left to right, and returns names for them."""
        results = []
        for value in values:
            results.append((yield from self._lifted(value)))
        return results

    def _lifted(self, node: ast.expr) -> Iterator[ast.stmt]:
        match node:
            case ast.Constant():
                return node
            case ast.Call(ast.Name(name), arguments) if name in self._macros:
                return (yield from self._inlined(self._macros[name], arguments))
            case _ if not self._macros.keys() & names_in(node):
                pass
            case ast.BinOp(left, _, right):
                node.left, node.right = yield from self._evaluated([left, right])
            case ast.Call(_, arguments):
                node.args = yield from self._evaluated(arguments)
            case _:
                raise Invalid("the reference knows no macro in this place", node.lineno)
        name = f"_{next(self._count)}"
        yield from self._simple(_filled("{} = {}", name, node))
        return ast.Name(name)

    def _inlined(self, macro: ast.FunctionDef, arguments: list[ast.expr]) -> Iterator[ast.stmt]:
        bound = {}
        for param, argument in zip(macro.args.args, arguments, strict=True):
            is_array = callee(self._allocations.get(getattr(argument, "id", ""))) not in (None, "alloc_var")
            bound[param.arg] = argument if param.annotation or is_array else (yield from self._lifted(argument))
        for stmt in copy.deepcopy(macro.body):
            if isinstance(_substituted(stmt, bound), ast.Return):
                return (yield from self._lifted(stmt.value))
            yield from self._statement(stmt)
        return None


def is_same(a: ast.expr, b: ast.expr) -> bool:
    return type(a) is type(b) and ast.unparse(a) == ast.unparse(b)


def _within(box: _Keys, inner: Iterator[ast.expr]) -> _Keys:
    return [_expression("{} + {}", it.lower or 0, next(inner)) if isinstance(it, ast.Slice) else it for it in box]


def _reshaped(keys: _Keys, shape: tuple[int, ...], wanted: tuple[int, ...]) -> _Keys:
    flat = _expression(" + ".join(f"{{}} * {math.prod(shape[axis + 1 :])}" for axis in range(len(shape))), *keys)
    return [_expression("{} // {} % {}", flat, math.prod(wanted[axis + 1 :]), side) for axis, side in enumerate(wanted)]
