"""Generic traversal. Nodes are rebuilt by copy-with-changes, so no field can be left out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeVar

from pytile.errors import Location
from pytile.ir.expressions import ONE, Address, Binary, Buffer, Const, Expr, Load, Select, Var, View
from pytile.ir.statements import (
    Access,
    AllReduce,
    Atomic,
    Block,
    Break,
    Continue,
    For,
    If,
    Invoke,
    Let,
    Loop,
    Parallel,
    Split,
    Stmt,
    TileOp,
)

Node = TypeVar("Node", bound=Expr | View | Stmt)

_LEAVES = (Const, Var)
_BLOCK_FIELDS: dict[type, tuple[str, ...]] = {
    If: ("then", "otherwise"),
    Split: ("upper", "lower"),
    For: ("body",),
    Loop: ("body",),
    Parallel: ("body",),
    AllReduce: ("body",),
}
_BINDING_FIELDS = {
    (Let, "var"),
    (For, "var"),
    (Parallel, "vars"),
    (Atomic, "result"),
    (Invoke, "result"),
    (AllReduce, "others"),
}


@cache
def _fields_of(kind: type) -> tuple[str, ...]:
    names = (field.name for field in fields(kind) if field.name != "location")
    return tuple(n for n in names if n not in _BLOCK_FIELDS.get(kind, ()) and (kind, n) not in _BINDING_FIELDS)


def _operand_fields(node: object) -> tuple[str, ...]:
    kind: type = type(node)
    return _fields_of(kind)


def blocks(stmt: Stmt) -> list[Block]:
    return [getattr(stmt, name) for name in _BLOCK_FIELDS.get(type(stmt), ())]


def map_blocks(stmt: Stmt, change: Callable[[Block], Block]) -> Stmt:
    changes: dict[str, Any] = {name: change(getattr(stmt, name)) for name in _BLOCK_FIELDS.get(type(stmt), ())}
    return replace(stmt, **changes) if changes else stmt


def statements(block: Block) -> Iterator[Stmt]:
    """Every statement, at any depth, in order."""
    for stmt in block:
        yield stmt
        for inner in blocks(stmt):
            yield from statements(inner)


def with_locations(block: Block, outer: Location | None = None) -> Iterator[tuple[Stmt, Location | None]]:
    """Every statement, with its own location or else that of the one around it."""
    for stmt in block:
        yield stmt, stmt.location or outer
        for inner in blocks(stmt):
            yield from with_locations(inner, stmt.location or outer)


def is_collective(stmt: Stmt) -> bool:
    """Whether it is, or holds, an operation that all the threads must reach."""
    return any(isinstance(inner, TileOp) for inner in statements((stmt,)))


def jumps(*block: Stmt) -> bool:
    """Whether a Break or a Continue leaves these statements."""
    return any(
        isinstance(stmt, Break | Continue) or (isinstance(stmt, If) and jumps(*stmt.then, *stmt.otherwise))
        for stmt in block
    )


def operands(node: Expr | View | Stmt) -> list[Expr]:
    """The expressions directly in a node, those of its views included."""
    found: list[Expr] = []
    for name in _operand_fields(node):
        value = getattr(node, name)
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Expr):
                found.append(item)
            elif isinstance(item, View):
                found += operands(item)
    return found


def map_operands(node: Node, change: Callable[[Expr], Expr]) -> Node:
    # Most nodes are of these kinds.
    if isinstance(node, _LEAVES):
        return node
    if isinstance(node, Binary):
        left, right = change(node.left), change(node.right)
        return node if left is node.left and right is node.right else Binary(node.op, left, right)  # type: ignore[return-value]

    def mapped(value: Any) -> Any:
        if isinstance(value, Expr):
            return change(value)
        if isinstance(value, View):
            return map_operands(value, change)
        if type(value) is tuple:
            items = tuple(map(mapped, value))
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        return value

    before = {name: getattr(node, name) for name in _operand_fields(node)}
    changes = {name: new for name, old in before.items() if (new := mapped(old)) is not old}
    return replace(node, **changes) if changes else node  # type: ignore[type-var]


def subexpressions(node: Expr | View | Stmt) -> list[Expr]:
    """Every expression in a node, parents first, but not those in its nested blocks."""
    found: list[Expr] = []
    stack = [node] if isinstance(node, Expr) else operands(node)[::-1]
    while stack:
        found.append(expr := stack.pop())
        if isinstance(expr, Binary):
            stack += expr.right, expr.left
        elif not isinstance(expr, _LEAVES):
            stack += operands(expr)[::-1]
    return found


def loads(node: Expr | View | Stmt) -> list[Load]:
    return [expr for expr in subexpressions(node) if isinstance(expr, Load)]


def certain_loads(expr: Expr) -> Iterator[Load]:
    """Those that happen whenever it is evaluated: in no arm of a select, nor on the right of `and` or `or`."""
    if isinstance(expr, Load):
        yield expr
    is_lazy = isinstance(expr, Select) or (isinstance(expr, Binary) and expr.op in ("and", "or"))
    for operand in operands(expr)[: 1 if is_lazy else None]:
        yield from certain_loads(operand)


def variables(node: Expr | View | Stmt) -> set[Var]:
    return {expr for expr in subexpressions(node) if isinstance(expr, Var)}


def named_buffers(*block: Stmt) -> dict[Buffer, None]:
    """The buffers as the statements spell them, aliases apart from their roots, in order of first use."""
    found: dict[Buffer, None] = {}
    for stmt in statements(block):
        for part in (*subexpressions(stmt), *(getattr(stmt, name) for name in _operand_fields(stmt))):
            if isinstance(buffer := getattr(part, "buffer", part), Buffer):
                found[buffer] = None
    return found


def bound_by(stmt: Stmt) -> tuple[Var, ...]:
    match stmt:
        case Let(var=var) | For(var=var) | Atomic(result=Var() as var) | Invoke(result=Var() as var):
            return (var,)
        case Parallel():
            return stmt.vars
        case AllReduce():
            return stmt.others
    return ()


def transform(node: Node, change: Callable[[Expr], Expr]) -> Node:
    """Applies `change` to every expression, leaves first, in nested blocks too."""
    result: Any = map_operands(node, lambda operand: transform(operand, change))
    if isinstance(result, Stmt):
        result = map_blocks(result, lambda block: tuple(transform(stmt, change) for stmt in block))
    return change(result) if isinstance(result, Expr) else result  # type: ignore[return-value]


def substitute(node: Node, values: Mapping[Var, Expr]) -> Node:
    return transform(node, lambda expr: values.get(expr, expr) if isinstance(expr, Var) else expr)


def cloned(block: Block, values: Mapping[Var, Expr]) -> Block:
    """A substitution that makes new statements with names of their own, so that it can stand beside the original."""
    fresh = {var: replace(var) for stmt in statements(block) for var in bound_by(stmt)}

    def rebound(stmt: Stmt) -> Stmt:
        changes: dict[str, Any] = {}
        for name in (name for kind, name in _BINDING_FIELDS if kind is type(stmt)):
            bound = getattr(stmt, name)
            changes[name] = tuple(fresh[var] for var in bound) if isinstance(bound, tuple) else fresh.get(bound)
        return map_blocks(replace(stmt, **changes), lambda inner: tuple(map(rebound, inner)))

    return tuple(substitute(rebound(stmt), {**fresh, **values}) for stmt in block)


def redirect(stmt: Stmt, targets: Mapping[Buffer, tuple[Buffer, tuple[Expr, ...]]]) -> Stmt:
    """Moves every use of some buffers to others, under leading indices such as a stage number."""

    def moved(node: Any) -> Any:
        if isinstance(node, View) and node.buffer in targets:
            buffer, leading = targets[node.buffer]
            return View(buffer, leading + node.origin, (ONE,) * len(leading) + node.extents)
        if getattr(node, "buffer", None) in targets:
            buffer, leading = targets[node.buffer]
            if isinstance(node, Access):
                return replace(node, buffer=buffer, whole=node.whole and not leading)
            return replace(node, buffer=buffer, indices=leading + node.indices)
        return node

    def rebuilt(stmt: Stmt) -> Stmt:
        changes: dict[str, Any] = {}
        for name in _operand_fields(stmt):
            match value := getattr(stmt, name):
                case View():
                    changes[name] = moved(value)
                case (Access(), *_):
                    changes[name] = tuple(map(moved, value))
                case Buffer() if name != "buffer" and value in targets:
                    changes[name], leading = targets[value]
                    assert name == "overwrites" or not leading, "an operation on whole buffers cannot take a stage"
                    changes[name] = None if leading else changes[name]
        return map_blocks(moved(replace(stmt, **changes)), lambda block: tuple(map(rebuilt, block)))

    return rebuilt(transform(stmt, lambda expr: moved(expr) if isinstance(expr, Load | Address) else expr))
