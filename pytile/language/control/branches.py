"""Device conditions that are written as calls, for functions that are not traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pytile.errors import CompileError
from pytile.ir import statements as ir
from pytile.ir.expressions import TRUE, Binary, Call, Const, Expr, Unary, all_of
from pytile.ir.function import LaunchCheck
from pytile.ir.walk import subexpressions, variables
from pytile.language.core import values
from pytile.language.core.promotion import negation, operate, select
from pytile.language.core.tile_expressions import elementwise
from pytile.language.core.trace import current, is_tracing
from pytile.language.core.values import Scalar, Value, term

_FORM = "write `with T.If(c):` around one `with T.Then():` and at most one `with T.Else():`"


@elementwise
def if_then_else(cond: Scalar, t: Scalar, f: Scalar) -> Any:
    """`t` where `cond` holds and `f` elsewhere, in their common dtype. Only the chosen side is evaluated."""
    _refuse_atomics(t, f)
    return Select(cond, t, f)


@elementwise
def Select(condition: Scalar, true_value: Scalar, false_value: Scalar) -> Any:
    """Like T.if_then_else, but both sides may be evaluated."""
    holds = values.condition(condition)
    if isinstance(holds, Const) and not isinstance(true_value, Value) and not isinstance(false_value, Value):
        return true_value if holds.value else false_value
    return Value(select(holds, term(true_value), term(false_value)))


def _refuse_atomics(*lazy: Scalar) -> None:
    """Python has evaluated these arguments already, so an atomic written in one would run whatever the condition."""
    used = {var for value in lazy if isinstance(value, Value) for var in variables(value.expr)}
    if is_tracing() and used & current().effect_results & current().unnamed:
        raise CompileError(
            "an atomic cannot be in an operand that may be skipped",
            "put it under an `if`, or give its result a name first",
        )


@elementwise
def And(a: Scalar, b: Scalar) -> Value:
    """Whether both hold. `b` is evaluated only where `a` holds."""
    _refuse_atomics(b)
    return Value(operate("and", values.condition(a), values.condition(b)))


@elementwise
def Or(a: Scalar, b: Scalar) -> Value:
    """Whether either holds. `b` is evaluated only where `a` does not."""
    _refuse_atomics(b)
    return Value(operate("or", values.condition(a), values.condition(b)))


@elementwise
def Not(a: Scalar) -> Value:
    """Whether `a` does not hold."""
    return Value(negation(values.condition(a)))


def assume(cond: Scalar) -> None:
    """Promises that a condition holds for the rest of the block, so that guards which it makes needless can go.

    Outside the kernels it is checked at each launch, and holds in those that follow. Inside one, the launch checks it
    if it is on sizes and scalar parameters alone, and every thread reaches it.
    """
    trace, holds = current(), values.condition(cond)
    if isinstance(holds, Const):
        if not holds.value and not trace.scope.is_dead:
            raise CompileError("this assumption is false", "check the sizes that it is computed from")
    elif trace.draft is not None:
        on_host = trace.facts.expand(holds)
        is_reached = trace.scope.kind == "kernel" and not trace.draft.returns
        if is_reached and trace.is_known_at_launch(on_host) and _is_integer_arithmetic(on_host):
            has_blocks = trace.root.facts.simplify(all_of(*(extent > 0 for extent in trace.draft.grid)))
            _check_at_launch(on_host if has_blocks == TRUE else Binary("or", Unary("not", has_blocks), on_host))
        trace.emit(ir.Assume(holds))
    else:
        holds = trace.at_launch(holds, "an assumption outside the kernels")
        _check_at_launch(holds)
        trace.assumptions.append(ir.Assume(holds, location=trace.location))
        trace.scope.facts = trace.facts.assuming(holds)


def _check_at_launch(assumption: Expr) -> None:
    location = current().location
    current().checks.append(LaunchCheck(assumption, location.text.strip() if location else "T.assume", location))


def _is_integer_arithmetic(condition: Expr) -> bool:
    """The host has no device functions, and may round floats otherwise than the kernel."""
    return not any(isinstance(part, Call) or part.dtype.is_float for part in subexpressions(condition))


@contextmanager
def If(condition: Scalar) -> Iterator[None]:
    """A device branch, whose arms are `with T.Then():` and `with T.Else():`."""
    trace = current()
    with trace.block("branch") as scope:
        scope.condition, scope.is_by_thread = values.condition(condition), True
        yield
    if len(scope.body) != 1 or not isinstance(scope.body[0], ir.If) or scope.body[0].condition is not scope.condition:
        raise CompileError("T.If holds something other than its arms", _FORM)
    trace.emit(scope.body[0])


@contextmanager
def Then() -> Iterator[None]:
    """The arm of a T.If that runs where its condition holds."""
    trace = current()
    holds = trace.scope.condition
    if holds is None or trace.scope.body:
        raise CompileError("T.Then must come first in a T.If", _FORM)
    with trace.branch(holds) as arm:
        yield
    trace.emit(ir.If(holds, arm.block))


@contextmanager
def Else() -> Iterator[None]:
    """The arm of a T.If that runs where its condition does not hold."""
    trace = current()
    body = trace.scope.body
    if trace.scope.condition is None or not body or not isinstance(first := body[-1], ir.If) or first.otherwise:
        raise CompileError("T.Else must follow T.Then in a T.If", _FORM)
    with trace.branch(negation(first.condition)) as arm:
        yield
    body[-1] = replace(first, otherwise=arm.block)
