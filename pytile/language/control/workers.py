"""Loops that hand out work by the index of a block or a thread."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from pytile.errors import CompileError
from pytile.ir.expressions import TRUE, ZERO, Expr
from pytile.language.control import kernels
from pytile.language.control.loops import DeviceLoop, one_or_all
from pytile.language.core import values
from pytile.language.core.guards import guarded
from pytile.language.core.hints import Hints
from pytile.language.core.serial_loops import counted
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Value, condition, plain
from pytile.language.scalars import maths


def Persistent(
    domain: Sequence[Index],
    wave_size: Index,
    index: Index,
    group_size: Index = 8,
    num_stages: int = 0,
    *,
    annotations: Hints = None,
) -> DeviceLoop[Any]:
    """Worker `index` of `wave_size` takes every `wave_size`-th position of `domain`.

    The last axis is cut into groups. From slowest to fastest, the order is group, other axes, place in the group.
    `num_stages` is that of T.Pipelined.
    """

    @contextmanager
    def iteration() -> Iterator[Any]:
        trace = current()
        *outer, last, workers, worker, group = map(held, (*domain, wave_size, index, group_size))
        width = maths.max(1, maths.min(group, last))
        positions = maths.ceildiv(last, width) * math.prod(outer) * width
        stages = max(0, values.static_int(num_stages, "`num_stages`"))
        with counted(values.index(maths.ceildiv(positions - worker, workers)), stages=stages) as wave:
            trace.name(wave, "wave")
            rest = Value(trace.let((Value(wave) * workers + worker).expr, "position"))
            digits: list[Value] = []
            for extent in (width, *reversed(outer)):
                rest, digit = divmod(rest, extent)
                digits.insert(0, digit)
            digits[-1] += rest * width
            point = [Value(trace.let(digit.expr, "tile")) for digit in digits]
            has_padding = trace.facts.constant(values.index(last % width)) != 0
            with _only_where(condition(point[-1] < last if has_padding else True)):
                yield one_or_all(point)

    return DeviceLoop(iteration)


def held(value: Index) -> Any:
    """The number as of now, whatever is later stored to what it reads."""
    return plain(current().pin(values.index(value, "a number of tiles or workers"), "extent"))


def _only_where(holds: Expr) -> AbstractContextManager[None]:
    return guarded(TRUE if current().facts.proves(holds) else holds)


class Binding(Value, DeviceLoop[Value]):
    """The index of a thread or a block, which can also be written as a loop that each runs once."""

    def __init__(self, position: Value, is_covered: Expr) -> None:
        @contextmanager
        def iteration() -> Iterator[Value]:
            with _only_where(is_covered):
                yield position

        Value.__init__(self, position.expr)
        DeviceLoop.__init__(self, iteration)


def thread_binding(
    start: Index, stop: Index | None = None, thread: str | None = None, *, annotations: Hints = None
) -> Binding:
    """The index that `thread` names, such as "threadIdx.x", as a value or as a loop."""
    position, available = kernels.axis_named(thread)
    first, count = (0, start) if stop is None else (start, stop - start)
    if not current().facts.proves(condition(count <= available)):
        raise CompileError(
            f"this needs {count} values of {thread}, but the kernel has {available}", "change the extents in T.Kernel"
        )
    return Binding(position if values.index(first) == ZERO else position + first, (position < count).expr)
