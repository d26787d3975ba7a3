"""Device loops. The body of each is traced once, with a variable in place of the count."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

from pytile.errors import CompileError
from pytile.ir import statements as ir
from pytile.ir.dtypes import INT64
from pytile.ir.effects import read, written
from pytile.ir.expressions import ONE, ZERO, Const, Expr
from pytile.ir.walk import bound_by, statements, variables
from pytile.language.control.fission import refuse_skipped_barriers, split_at_barriers
from pytile.language.control.fixed_layouts import loop_layout_of
from pytile.language.core.hints import Hints, coalescing, read_annotations
from pytile.language.core.limits import check_expansion
from pytile.language.core.promotion import negation, operate, select
from pytile.language.core.serial_loops import counted, loop_extent, nested
from pytile.language.core.trace import LOOPS, LoopLayout, current
from pytile.language.core.values import Index, Value, index, static_int

Variables = TypeVar("Variables", covariant=True)


class DeviceLoop(Generic[Variables]):
    """What a `for` statement in a traced function turns into a loop on the device."""

    def __init__(
        self, iteration: Callable[[], AbstractContextManager[Variables]], ranges: Sequence[Sequence[Index]] = ()
    ) -> None:
        self.iteration = iteration  # the body is traced inside this context, which yields the loop's variables
        self.ranges = ranges  # of a sequential loop: the arguments of `range` for each variable

    def on_host(self) -> Iterator[Any]:
        """Its variables' values, for a loop around kernels, which is expanded."""
        if not all(isinstance(index(bound), Const) for bounds in self.ranges for bound in bounds):
            raise CompileError(
                "a loop outside the kernels is expanded while compiling, but this one's length is known only at launch",
                "call the function in a Python loop, or move the loop into the kernel",
            )
        return map(one_or_all, itertools.product(*(check_expansion(range(*bounds)) for bounds in self.ranges)))

    def __enter__(self) -> Variables:
        """As in TVM, a `with` works like the `for`, and does so in a function that is not traced too."""
        self._entered = self.iteration()
        return self._entered.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._entered.__exit__(*error)

    def __iter__(self) -> Iterator[Variables]:
        raise CompileError(
            "a device loop works only in a `for` statement of a @T.prim_func or @T.macro function",
            "decorate this function with @T.macro; in a comprehension, use `range`",
        )


def one_or_all(values: Sequence[Index]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


@contextmanager
def distributed(extents: Sequence[Expr], loop_layout: LoopLayout | None = None) -> Iterator[tuple[Expr, ...]]:
    """A parallel loop."""
    trace, extents = current(), tuple(map(loop_extent, extents))
    with trace.block("parallel") as scope:
        counters = tuple(trace.count(trace.variable("ijk"[axis % 3], n.dtype), n) for axis, n in enumerate(extents))
        yield counters
    refuse_skipped_barriers(body := scope.block)
    if scope.jumps:  # `continue` has become a Break out of this
        body = (ir.Loop((*body, ir.Break(location=trace.location)), location=trace.location),)
    if ZERO not in extents:
        layout = None if loop_layout is None else loop_layout_of(loop_layout, extents)
        for part in split_at_barriers(ir.Parallel(counters, extents, body, layout)):
            trace.emit(_merged(part) if isinstance(part, ir.Parallel) else part)


def _merged(outer: ir.Parallel) -> ir.Parallel:
    inner = next((stmt for stmt in statements(outer.body) if isinstance(stmt, ir.Parallel)), None)
    if inner is None:
        return outer
    *before, last = outer.body
    outer_values = {*outer.vars, *(var for stmt in before for var in bound_by(stmt))}
    if (
        last is not inner
        or not all(isinstance(stmt, ir.Let | ir.Assume) for stmt in before)
        or read(*before) & written(inner)
    ):
        cause = "a T.Parallel loop inside another must be the whole of its body"
    elif any(variables(extent) & outer_values for extent in inner.extents):
        cause = "the extent of a T.Parallel loop cannot depend on the one around it"
    elif outer.layout or inner.layout:
        cause = "a T.Parallel loop with a `loop_layout` cannot be nested with another"
    else:
        return ir.Parallel(outer.vars + inner.vars, outer.extents + inner.extents, (*before, *inner.body))
    raise CompileError(cause, "write one loop over both axes, or make one of them T.serial", inner.location)


def _count(span: Expr, step: Expr) -> Expr:
    """An int32 step that overflows here gets 64 bits later. An int64 has no more to get."""
    if step == ONE:
        return span
    upwards, downwards = (
        (span + nudge) // step + 1 if step.dtype == INT64 else (span + operate("+", step, nudge)) // step
        for nudge in (-1, 1)
    )
    return select(operate("<", 0, step), upwards, downwards)


def _range(
    start: Index,
    stop: Index | None,
    step: Index | None,
    unroll: int | None = None,
    stages: int = 0,
    independent: bool = False,
) -> DeviceLoop[Value]:
    bounds = (0, start) if stop is None else (start, stop)
    given = (*bounds, 1 if step is None else step)
    if [index(n, "a loop's bound") for n in given][-1] == ZERO:
        raise CompileError("a loop's step cannot be zero", "for a loop with no fixed count, use `while`")

    @contextmanager
    def iteration() -> Iterator[Value]:
        trace = current()
        origin, end, pace = (
            trace.pin(index(n), name) for n, name in zip(given, ("start", "stop", "step"), strict=True)
        )
        with counted(_count(operate("-", end, origin), pace), unroll, stages, independent=independent) as count:
            offset = count if pace == ONE else count * pace
            yield Value(trace.let(offset if origin == ZERO else origin + offset, "i"))

    return DeviceLoop(iteration, [given])


def serial(
    start: Index,
    stop: Index | None = None,
    step: Index | None = None,
    *,
    independent: bool = False,
    annotations: Hints = None,
) -> DeviceLoop[Value]:
    """A sequential loop, with the arguments of `range`. Every thread runs all of it.

    `independent` promises that no iteration reads or overwrites what another stores to a tensor.
    """
    return _range(start, stop, step, independent=independent)


def unroll(
    start: Index,
    stop: Index | None = None,
    step: Index | None = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Hints = None,
) -> DeviceLoop[Value]:
    """A sequential loop that is unrolled, in full or by `unroll_factor`. Its variable is still a device value."""
    if unroll_factor is None:
        return _range(start, stop, step, unroll=0)
    if explicit:
        raise CompileError("`explicit` and `unroll_factor` exclude each other", "pass only one of them")
    return _range(start, stop, step, unroll=max(1, static_int(unroll_factor, "`unroll_factor`")))


def vectorized(start: Index, stop: Index | None = None, *, annotations: Hints = None) -> DeviceLoop[Value]:
    """A loop whose iterations must not depend on each other. If it is short, its accesses are vectorized."""
    return _range(start, stop, None, unroll=0, independent=True)


def static_range(start: Index, stop: Index | None = None, step: Index = 1) -> tuple[int, ...]:
    """Like `range`, but the body is traced once for each number, so the variable can index a Python list."""
    bounds = (0, start) if stop is None else (start, stop)
    return tuple(check_expansion(range(*(static_int(n, "a bound of T.static_range") for n in (*bounds, step)))))


def Pipelined(
    start: Index,
    stop: Index | None = None,
    num_stages: int = 0,
    order: Sequence[int] | None = None,
    stage: Sequence[int] | None = None,
    sync: Sequence[Sequence[int]] | None = None,
    group: Sequence[Sequence[int]] | None = None,
    annotations: Hints = None,
) -> DeviceLoop[Value]:
    """A sequential loop whose loads may run up to `num_stages` iterations ahead. The other options are hints."""
    if current().within("parallel"):
        raise CompileError("T.Pipelined cannot be inside T.Parallel", "use T.serial here, or swap the two loops")
    return _range(start, stop, None, stages=max(0, static_int(num_stages, "`num_stages`")))


def _several(
    name: str, extents: Sequence[Index], loop: Callable[[list[Expr]], AbstractContextManager[Any]]
) -> DeviceLoop[Any]:
    if not extents:
        raise CompileError(f"{name} needs at least one extent", f"write {name}(rows, columns)")

    @contextmanager
    def iteration() -> Iterator[Any]:
        with loop([index(extent, "a loop's extent") for extent in extents]) as counters:
            yield one_or_all([Value(counter) for counter in counters])

    return DeviceLoop(iteration, [[extent] for extent in extents] if loop is nested else ())


@overload
def grid(i: Index, /) -> DeviceLoop[Value]: ...
@overload
def grid(i: Index, j: Index, /) -> DeviceLoop[tuple[Value, Value]]: ...
@overload
def grid(*extents: Index) -> DeviceLoop[Any]: ...
def grid(*extents: Index) -> DeviceLoop[Any]:
    """Nested sequential loops, the last one fastest."""
    return _several("T.grid", extents, nested)


class _Distribution(TypedDict, total=False):
    coalesced_width: int | None
    loop_layout: LoopLayout | None
    prefer_async: bool | None
    annotations: Hints


@overload
def Parallel(i: Index, /, **options: Unpack[_Distribution]) -> DeviceLoop[Value]: ...
@overload
def Parallel(i: Index, j: Index, /, **options: Unpack[_Distribution]) -> DeviceLoop[tuple[Value, Value]]: ...
@overload
def Parallel(*extents: Index, **options: Unpack[_Distribution]) -> DeviceLoop[Any]: ...
def Parallel(
    *extents: Index,
    coalesced_width: int | None = None,
    loop_layout: LoopLayout | None = None,
    prefer_async: bool | None = None,
    annotations: Hints = None,
) -> DeviceLoop[Any]:
    """A loop whose iterations the threads share, in no order. `loop_layout` or `coalesced_width` says which."""
    given = read_annotations(annotations)
    layout, width = loop_layout or given.get("parallel_loop_layout"), coalesced_width or given.get("coalesced_width")

    @contextmanager
    def loop(sizes: list[Expr]) -> Iterator[tuple[Expr, ...]]:
        with coalescing(width), distributed(sizes, layout) as counters:
            yield counters

    return _several("T.Parallel", extents, loop)


@contextmanager
def repeated(condition: Callable[[], Expr]) -> Iterator[bool]:
    """A `while` loop. Yields whether the body can run at all."""
    trace = current()
    location = trace.location
    with trace.block("loop") as scope:
        holds = condition()
        trace.location, scope.is_certain = location, False
        if not isinstance(holds, Const):
            trace.emit(ir.If(negation(holds), (ir.Break(location=location),)))
            scope.facts = scope.facts.assuming(holds)
        can_run = not isinstance(holds, Const) or bool(holds.value)
        yield can_run
    if not can_run:
        trace.scope.body += scope.block
    elif isinstance(holds, Const) and "break" not in scope.jumps:
        raise CompileError("this loop never ends", "keep what its condition tests in a T.alloc_var, or add a `break`")
    else:
        trace.emit(ir.Loop(scope.block))


def jump(kind: Literal["break", "continue"]) -> None:
    trace = current()
    loop = next((scope for scope in trace.scope.outwards() if scope.kind in LOOPS), None)
    if loop is None:
        raise CompileError(f"`{kind}` is outside any device loop", "guard the statements after it with an `if`")
    if kind == "break" and loop.kind == "parallel":
        raise CompileError(
            "T.Parallel runs its iterations in no order, so it has no `break`", "use `continue`, or a T.serial loop"
        )
    if kind == "break" and loop.kind == "grid":
        raise CompileError("it is not clear which loop of a T.grid this `break` leaves", "nest T.serial loops instead")
    loop.jumps.add(kind)
    loop.is_certain = False
    trace.emit(ir.Continue() if kind == "continue" and loop.kind != "parallel" else ir.Break())


def continue_loop() -> None:
    """Goes to the next iteration of the innermost device loop, as `continue` does."""
    jump("continue")


def loop_break() -> None:
    """Leaves the innermost device loop, as `break` does."""
    jump("break")
