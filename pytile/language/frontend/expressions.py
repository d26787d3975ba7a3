"""Evaluates expressions. Python does the work, except where it would need a device value's truth."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from inspect import Parameter, Signature
from random import Random
from types import BuiltinMethodType, ModuleType
from typing import Any, Self

from pytile.errors import CompileError, Location
from pytile.ir.dtypes import INT32, INT64
from pytile.ir.expressions import Unary
from pytile.language.core.arrays import Ref
from pytile.language.core.trace import current
from pytile.language.core.values import NO_RESULT, Value, index
from pytile.language.frontend import operators, texts
from pytile.language.frontend.failures import placed
from pytile.language.frontend.holders import handed_over, keeping_holders, with_copies_loaded
from pytile.language.frontend.mutation import read_filled, watch
from pytile.language.frontend.names import Names, loaded, with_items_loaded
from pytile.language.frontend.objects import is_library
from pytile.language.frontend.source import Source

BINARY = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
}  # fmt: skip
_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.UAdd: operator.pos, ast.USub: operator.neg, ast.Invert: operators.inverted,
}  # fmt: skip
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operators.identical, ast.IsNot: operators.distinct,
    ast.In: operators.contains, ast.NotIn: operators.lacks,
}  # fmt: skip
_CONVERSIONS: dict[int, Callable[[Any], Any]] = {-1: lambda x: x, ord("s"): str, ord("r"): repr, ord("a"): ascii}
_COPIERS = (list, tuple, dict, copy)


class Evaluator:
    def __init__(self, source: Source, names: Names, caller: Location | None) -> None:
        self.source, self.names, self.caller = source, names, caller
        self.trace = current()

    def inner(self, caller: Location | None) -> Self:
        """For a nested function or a comprehension, which has names of its own."""
        return type(self)(self.source, Names(self.names), caller)

    @contextmanager
    def at(self, node: ast.stmt | ast.expr | ast.arg) -> Iterator[None]:
        """Gives the node's location to the statements and errors that arise inside."""
        outer, location = self.trace.location, self.source.locate(node, self.caller)
        self.trace.location = location
        try:
            yield
        except Exception as error:
            failure = placed(error, location)
            raise failure from failure.__cause__
        finally:
            self.trace.location = outer

    def value(self, node: ast.expr, is_test: bool = False) -> Any:
        """`is_test` says that only its truth is wanted, as by an `if`."""
        with self.at(node):
            spellings = self.trace.spellings
            result = loaded(self._value(node, is_test))
            if isinstance(result, Value):
                self.trace.budget.measure(result.spelled)
            return texts.followed(result, self.trace, spellings)

    def owner(self, node: ast.expr, attribute: str | None, only_adds: bool = False) -> Any:
        """An object of which one attribute is used, or one item."""
        if not isinstance(node, ast.Name):
            return self.value(node)
        with self.at(node):
            return loaded(self.names.read(node.id, only_adds, attribute))

    def item(self, name: str, owner: Any, key: Any) -> Any:
        """`name[key]`, which looks at no more than that item if this block has assigned it."""
        if not read_filled(name, owner, key):
            self.names.read(name)
        return owner[key]

    def lazy(self, node: ast.expr) -> operators.Lazy:
        return partial(self.value, node)

    def _value(self, node: ast.expr, is_test: bool) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                result = self.names.read(name)
                if isinstance(result, Ref) and node in handed_over(self.source.definition):
                    self.trace.declarations.add(result.storage)
                return result
            case ast.Attribute(owner, name):
                result = getattr(holder := self.owner(owner, name), name)
                if not isinstance(holder, ModuleType):
                    is_computed = isinstance(getattr(type(holder), name, None), property)
                    return with_copies_loaded(result, holder) if is_computed else result
                if not is_library(holder.__name__) or isinstance(getattr(result, "__self__", None), Random):
                    watch(name, result, self.trace.root, only_adds=False)
                return result
            case ast.Subscript(container, ast.Slice() as key):
                return with_items_loaded(self.value(container)[self.value(key)])
            case ast.Subscript(ast.Name(name) as container, key) if self.trace.fills:
                return self.item(name, self.owner(container, None, only_adds=True), self.value(key))
            case ast.Subscript(container, key):
                return self.value(container)[self.value(key)]
            case ast.Slice(start, stop, step):
                return slice(*(part and self.value(part) for part in (start, stop, step)))
            case ast.Call(function, args, keywords):
                return self._call(self.value(function), args, keywords)
            case ast.BinOp(ast.UnaryOp(ast.USub(), ast.Constant(int(number))), ast.Sub(), right):
                # As an index, `-1 - i` counts from the end. The negation marks it, and `n - 2 - i` has none.
                is_index = isinstance(value := self.value(right), Value) and value.dtype in (INT32, INT64)
                return (Value(Unary("-", index(number))) if is_index else -number) - value
            case ast.BinOp(left, op, right):
                apply = getattr(operator, f"__{BINARY[type(op)]}__")
                return with_items_loaded(apply(self.value(left), self.value(right)))
            case ast.UnaryOp(ast.Not(), operand):
                return operators.negated(self._condition(operand, is_test))
            case ast.UnaryOp(op, operand):
                return _UNARY[type(op)](self.value(operand))
            case ast.BoolOp(op, operands):
                return self._logic(operators.both if isinstance(op, ast.And) else operators.either, operands, is_test)
            case ast.Compare(left, ops, comparators):
                return self._compare(self.value(left), ops, comparators)
            case ast.IfExp(test, then, otherwise):
                return operators.choose(self.value(test, is_test=True), self.lazy(then), self.lazy(otherwise))
            case ast.NamedExpr(ast.Name(name), value):
                self.names.assign(name, self.value(value))
                return self.names.read(name)
            case ast.Lambda():
                return self._lambda(node)
        return self._literal(node)

    def _call(self, function: Any, args: Sequence[ast.expr], keywords: Sequence[ast.keyword]) -> Any:
        positional, named = self._items(args), self._keywords(keywords)
        module = str(getattr(function, "__module__", ""))
        if module.startswith("pytile.language") and not module.startswith("pytile.language.frontend"):  # a T function
            positional, named = list(map(texts.plain, positional)), {k: texts.plain(v) for k, v in named.items()}
        method = function.__name__ if isinstance(function, BuiltinMethodType) else None
        if method in ("extend", "update"):
            positional = list(map(with_items_loaded, positional))
        with keeping_holders(function, positional, named):
            result = operators.callee(function)(*positional, **named)
        if method == "copy" or any(function is it for it in _COPIERS):
            result = with_items_loaded(result)
        return with_copies_loaded(result, function, positional, named)

    def _literal(self, node: ast.expr) -> Any:
        match node:
            case ast.Tuple(items):
                return tuple(self._items(items))
            case ast.List(items):
                return self._items(items)
            case ast.Set(items):
                return set(self._items(items))
            case ast.Dict(keys, values):
                result: dict[Any, Any] = {}
                for key, value in zip(keys, values, strict=True):
                    result.update({self.value(key): self.value(value)} if key else self.value(value))
                return with_items_loaded(result)
            case ast.ListComp(item, clauses):
                return [inner.value(item) for inner in self._comprehension(clauses)]
            case ast.SetComp(item, clauses):
                return {inner.value(item) for inner in self._comprehension(clauses)}
            case ast.DictComp(key, item, clauses):
                return {inner.value(key): inner.value(item) for inner in self._comprehension(clauses)}
            case ast.GeneratorExp(item, clauses):
                return (inner.value(item) for inner in self._comprehension(clauses))
            case ast.JoinedStr(parts):
                return "".join(map(self.value, parts))
            case ast.FormattedValue(value, conversion, spec):
                return format(_CONVERSIONS[conversion](self.value(value)), self.value(spec) if spec else "")
        raise unsupported(node)

    def _logic(self, join: Callable[[Any, operators.Lazy], Any], operands: Sequence[ast.expr], is_test: bool) -> Any:
        first, *rest = operands
        if not rest:
            return self.value(first, is_test)
        return join(self._condition(first, is_test), lambda: self._logic(join, rest, is_test))

    def _condition(self, node: ast.expr, is_test: bool) -> Any:
        """What `and`, `or` or `not` takes the truth of."""
        return self.value(node, is_test) if is_test else operators.no_mask(self.value(node))

    def _compare(self, left: Any, ops: Sequence[ast.cmpop], comparators: Sequence[ast.expr]) -> Any:
        right = self.value(comparators[0])
        result = _COMPARISONS[type(ops[0])](left, right)
        return operators.both(result, lambda: self._compare(right, ops[1:], comparators[1:])) if ops[1:] else result

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            items += list(map(loaded, self.value(node.value))) if isinstance(node, ast.Starred) else [self.value(node)]
        return items

    def _keywords(self, keywords: Sequence[ast.keyword]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for keyword in keywords:
            value = self.value(keyword.value)
            result = dict(**result, **({keyword.arg: value} if keyword.arg else value))  # refuses a repeated name
            result = with_items_loaded(result)
        return result

    def _comprehension(self, clauses: Sequence[ast.comprehension]) -> Iterator[Self]:
        """As in Python, the first iterable is evaluated at once, even for a generator."""
        return self.inner(self.caller)._comprehend(self.value(clauses[0].iter), clauses)

    def _comprehend(self, items: Any, clauses: Sequence[ast.comprehension]) -> Iterator[Self]:
        first, *rest = clauses
        for item in self.trace.budget.expand(items):
            self.bind(first.target, loaded(item))
            if all(self.value(test, is_test=True) for test in first.ifs):
                yield from self._comprehend(self.value(rest[0].iter), rest) if rest else [self]

    def bind(
        self,
        target: ast.expr,
        value: Any,
        prepare: Callable[[Any, str], Any] = lambda value, _: value,
        is_counter: bool = False,
    ) -> None:
        """Binds the target of a `for` or a `with`."""
        for leaf, item in self.unpacked(target, value):
            with self.at(leaf):
                if not isinstance(leaf, ast.Name):
                    raise CompileError("only a name can be bound here", "bind a name, and assign from it")
                self.names.bind(leaf.id, prepare(item, leaf.id), is_counter)

    def unpacked(self, target: ast.expr, value: Any) -> list[tuple[ast.expr, Any]]:
        """Each single target in a pattern, with its part of the value."""
        if not isinstance(target, ast.Tuple | ast.List):
            return [(target, value)]
        with self.at(target):
            if value is None:
                raise CompileError("None cannot be unpacked", NO_RESULT)
            targets, items = list(target.elts), list(map(loaded, value)) if hasattr(value, "__iter__") else [value]
            for place, starred in enumerate(targets):
                if isinstance(starred, ast.Starred) and (stop := place + len(items) - len(targets) + 1) >= place:
                    targets[place], items[place:stop] = starred.value, [items[place:stop]]
            if len(targets) != len(items):
                raise CompileError(
                    f"{len(items)} values cannot be unpacked into {len(targets)} names",
                    "give one name to each value; a loop or a kernel has one for each extent",
                )
        return [pair for part, item in zip(targets, items, strict=True) for pair in self.unpacked(part, item)]

    def signature(self, args: ast.arguments) -> Signature:
        def parameter(arg: ast.arg, kind: Any, default: ast.expr | None = None) -> Parameter:
            return Parameter(arg.arg, kind, default=self.value(default) if default else Parameter.empty)

        positional = [*args.posonlyargs, *args.args]
        kinds = [
            Parameter.POSITIONAL_ONLY if a in args.posonlyargs else Parameter.POSITIONAL_OR_KEYWORD for a in positional
        ]
        defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults]
        parameters = list(map(parameter, positional, kinds, defaults))
        if args.vararg:
            parameters.append(parameter(args.vararg, Parameter.VAR_POSITIONAL))
        parameters += map(parameter, args.kwonlyargs, [Parameter.KEYWORD_ONLY] * len(args.kwonlyargs), args.kw_defaults)
        if args.kwarg:
            parameters.append(parameter(args.kwarg, Parameter.VAR_KEYWORD))
        return Signature(parameters)

    def _lambda(self, node: ast.Lambda) -> Callable[..., Any]:
        signature = self.signature(node.args)

        def function(*args: Any, **kwargs: Any) -> Any:
            self.trace.budget.step()
            inner = self.inner(self.trace.location)
            for name, value in arguments(signature, args, kwargs).items():
                inner.names.bind(name, value)
            return inner.value(node.body)

        vars(function)["__signature__"] = signature
        return function


def arguments(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def unsupported(node: ast.stmt | ast.expr) -> CompileError:
    keywords = {
        "ClassDef": "class",
        "TryStar": "except*",
        "YieldFrom": "yield",
        "AsyncFunctionDef": "async",
    }
    keyword = keywords.get(type(node).__name__, type(node).__name__.lower())
    return CompileError(
        f"`{keyword}` is not supported in a kernel", "move it to a plain Python function, which the kernel may call"
    )
