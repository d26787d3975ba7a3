"""The parts of Python that a device value cannot overload: laziness, membership and some built-in functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np

from pytile.errors import CompileError
from pytile.ir.dtypes import BOOL
from pytile.ir.expressions import Const, Expr, Var
from pytile.ir.statements import Let
from pytile.ir.walk import substitute
from pytile.language.control import branches, loops
from pytile.language.core import promotion
from pytile.language.core.arrays import Array, Comparison, Ref
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import current
from pytile.language.core.values import Value, condition, is_scalar, term
from pytile.language.scalars import maths

Lazy = Callable[[], Any]


def is_dynamic(value: object) -> bool:
    return isinstance(value, Value) and not isinstance(value.spelled, Const)


def no_mask(value: Any) -> Any:
    """For where Python would ask whether a tensor was given, or two buffers are one, but a mask may be meant."""
    if isinstance(value, Comparison) or (isinstance(value, Array) and not value.dtype.lane.is_float):
        raise CompileError(
            f"{value!r} may be a mask, which `and`, `or`, `not` and `if ... else` do not apply to each element",
            "use `&`, `|`, `~` and T.where. To ask which buffer it is, or whether it was given, use `is` or `is not`",
        )
    return value


def choose(test: Any, then: Lazy, otherwise: Lazy) -> Any:
    """`then if test else otherwise`."""
    if not is_dynamic(test):
        result = then() if test else otherwise()
        if isinstance(test, Array) and isinstance(result, Tile) and result is not test:
            no_mask(test)
        return result
    holds = condition(test)
    return Value(promotion.select(holds, _only_if(holds, then), _only_if(promotion.negation(holds), otherwise)))


def both(left: Any, right: Lazy) -> Any:
    """`left and right`."""
    if not is_dynamic(left):
        return left and right()
    holds = condition(left)
    other = _only_if(holds, right)
    if promotion.common_dtype(left.expr, other) == BOOL:
        return Value(promotion.operate("and", holds, other))
    return Value(promotion.select(holds, other, left.expr))


def either(left: Any, right: Lazy) -> Any:
    """`left or right`."""
    if not is_dynamic(left):
        return left or right()
    holds = condition(left)
    other = _only_if(promotion.negation(holds), right)
    if promotion.common_dtype(left.expr, other) == BOOL:
        return Value(promotion.operate("or", holds, other))
    return Value(promotion.select(holds, left.expr, other))


def negated(value: Any) -> Any:
    return branches.Not(value) if isinstance(value, Value) else not value


def inverted(value: Any) -> Any:
    """`~value`. A condition is negated whether or not it has folded, though Python's `~True` is -2."""
    return not value if isinstance(value, bool) else ~value


def identical(left: Any, right: Any) -> Any:
    """`left is right`. Of scalars, Python defines that only for bools."""
    sides = (left, right)
    if left is right or not (any(isinstance(it, Value) for it in sides) and all(map(is_scalar, sides))):
        return left is right
    are_bools = [isinstance(it, bool | np.bool_) or getattr(it, "dtype", None) == BOOL for it in sides]
    if any(are_bools):
        return all(are_bools) and left == right
    are_named = all(isinstance(it, Ref) or isinstance(getattr(it, "spelled", None), Var) for it in sides)
    if are_named and left.expr == right.expr:
        return True
    raise CompileError("`is` cannot compare numbers that are on the device", "use `==`")


def distinct(left: Any, right: Any) -> Any:
    return negated(identical(left, right))


def contains(item: Any, container: Any) -> Any:
    if isinstance(container, range) and container.step == 1 and is_dynamic(item) and not item.dtype.is_float:
        return (container.start <= item) & (item < container.stop)
    members = container if isinstance(container, list | tuple) else ()
    if is_dynamic(item) and isinstance(container, str | bytes):
        raise CompileError("a device value cannot be looked for in a string", "use a tuple of numbers")
    if is_dynamic(item) or any(isinstance(member, Value) for member in members):
        return _any([item == member for member in container])
    return item in container


def lacks(item: Any, container: Any) -> Any:
    return negated(contains(item, container))


def _only_if(holds: Expr, operand: Lazy) -> promotion.Term:
    """An operand that the device may skip. It must stay an expression, so the names that it binds are put back in."""
    trace = current()
    if trace.draft is None:
        return term(operand())
    with trace.branch(holds) as scope:
        scope.is_operand = True
        if isinstance(value := operand(), Tile) and not value.is_single:
            raise CompileError(
                f"a device condition cannot skip {value!r}", "use T.where, and combine masks with `&`, `|` and `~`"
            )
        result = term(value)
    for stmt in reversed(scope.block):
        if not isinstance(stmt, Let):
            raise CompileError(
                "an operand that the device may skip cannot hold statements, such as a macro's or an atomic",
                "write an `if` statement, and keep the result in a T.alloc_var",
            )
        if isinstance(result, Expr):
            result = substitute(result, {stmt.var: stmt.value})
            trace.budget.measure(result)
    return result


def _any(items: Iterable[Any]) -> Any:
    result: Any = False
    for item in items:
        if is_dynamic(item):
            result = branches.Or(result, item) if is_dynamic(result) else Value(condition(item))
        elif item:
            return Value(condition(True)) if isinstance(item, Value) or isinstance(result, Value) else True
        elif isinstance(item, Value) and result is False:
            result = Value(condition(False))
    return result


def _all(items: Iterable[Any]) -> Any:
    return negated(_any(map(negated, items)))


def _extremum(python: Callable[..., Any], device: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def function(*args: Any, **options: Any) -> Any:
        items = list(args[0] if len(args) == 1 else args)
        is_on_device = any(is_dynamic(it) or isinstance(it, Tile) for it in items)
        return reduce(device, items) if is_on_device and not options else python(items, **options)

    return function


def _on_device(python: Callable[..., Any], device: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: (device if any(map(is_dynamic, args)) else python)(*args, **options)


_BUILT_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    any: _any,
    all: _all,
    min: _extremum(min, maths.min),
    max: _extremum(max, maths.max),
    range: _on_device(range, loops.serial),
    bool: lambda x=False: Value(condition(x)) if isinstance(x, Value) else bool(x),
    int: _on_device(int, lambda x: +x if x.dtype.is_integer else x.astype(int)),
    float: _on_device(float, lambda x: +x if x.dtype.bits == 64 and x.dtype.is_float else x.astype(float)),
}


def callee(function: Any) -> Any:
    """The function itself, or a built-in's stand-in that takes device values too."""
    return next((stand_in for built_in, stand_in in _BUILT_INS.items() if function is built_in), function)
