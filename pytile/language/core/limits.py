"""Refuses a function that would take the compiler hours or gigabytes. docs/language.md lists these limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TypeVar

from pytile.errors import CompileError
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import DType
from pytile.ir.expressions import Const, Expr, Scope
from pytile.ir.statements import Copy, Fill, For, Parallel, Stmt
from pytile.ir.walk import blocks, operands

Item = TypeVar("Item")

MOST_STEPS = 100_000
MOST_STATEMENTS = 20_000
MOST_UNROLLED_ITERATIONS = 1 << 16
MOST_ITERATIONS = 1 << 24  # a layout's table has an entry for each
MOST_TILE_ELEMENTS = 1 << 22
MOST_FRAGMENT_SHARE = 2048  # elements a thread, far past its registers
MOST_LOCAL_BYTES = 512 << 10  # what CUDA gives a thread
MOST_LEVELS = 140  # of blocks and expressions together: the passes take up to six of Python's 1,000 frames for each
MOST_NODES = 50_000

_USE_A_DEVICE_LOOP = "a device loop, such as T.serial, is traced once; end a macro's recursion on a static condition"


class Budget:
    """What one trace has used."""

    def __init__(self) -> None:
        self._steps = self._statements = 0
        # By identity, since hashing walks the whole tree. Keeping the expression keeps its identity from another.
        self._measures: dict[int, tuple[int, int, Expr]] = {}

    def step(self) -> None:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise CompileError(f"tracing has not ended after the limit of {MOST_STEPS:,} steps", _USE_A_DEVICE_LOOP)

    def expand(self, items: Iterable[Item]) -> Iterator[Item]:
        """The items of a loop that runs while tracing."""
        if isinstance(items, range):
            check_expansion(items)
        for item in items:
            self.step()
            yield item

    def admit(self, stmt: Stmt, facts: Facts, nesting: int) -> None:
        self._statements += 1
        if self._statements > MOST_STATEMENTS:
            raise CompileError(f"the function passes the limit of {MOST_STATEMENTS:,} statements", _USE_A_DEVICE_LOOP)
        check_depth(nesting, max((self.measure(operand)[0] for operand in operands(stmt)), default=0))
        match stmt:
            case Parallel():
                _check_iterations(stmt.extents, facts)
            case Copy() | Fill():
                _check_iterations(stmt.dst.shape, facts)
            case For() if (
                stmt.unroll is not None and (iterations := _unrolled_iterations(stmt)) > MOST_UNROLLED_ITERATIONS
            ):
                raise CompileError(
                    f"this unrolls {iterations:,} iterations, and the limit is {MOST_UNROLLED_ITERATIONS:,}",
                    "use T.serial, or give T.unroll a small `unroll_factor`",
                )

    def measure(self, expr: Expr, above: int = 0) -> tuple[int, int]:
        """Its levels and its nodes, where a part that is used twice counts twice. Refuses too many of either."""
        if above > MOST_LEVELS:
            raise _too_long(f"{MOST_LEVELS} levels")
        if id(expr) not in self._measures:
            parts = [self.measure(operand, above + 1) for operand in operands(expr)]
            levels, nodes = max((it[0] + 1 for it in parts), default=0), 1 + sum(it[1] for it in parts)
            if levels > MOST_LEVELS or nodes > MOST_NODES:
                raise _too_long(f"{MOST_LEVELS} levels" if levels > MOST_LEVELS else f"{MOST_NODES:,} terms")
            self._measures[id(expr)] = levels, nodes, expr
        return self._measures[id(expr)][:2]


def check_depth(nesting: int, levels: int = 0) -> None:
    """For an expression of so many levels, inside so many device branches and loops."""
    if nesting + levels <= MOST_LEVELS:
        return
    if levels > nesting:
        raise _too_long(f"{MOST_LEVELS} levels, of which the device blocks around it take {nesting}")
    raise CompileError(
        f"this is nested in {nesting} device branches and loops, and passes the limit of {MOST_LEVELS} levels",
        "each `elif` and each earlier T.thread_return is a level: use separate `if` statements, a table or a loop",
    )


def check_expansion(numbers: range) -> range:
    if numbers[MOST_STEPS:]:  # `len` overflows
        raise CompileError(
            f"{numbers} is expanded while tracing, which has a limit of {MOST_STEPS:,} steps",
            "inside T.Kernel, a `for` statement over `range` or T.serial is a device loop, of any length",
        )
    return numbers


def check_allocation(shape: tuple[int, ...], dtype: DType, scope: Scope, threads: int) -> None:
    elements, share = math.prod(shape), MOST_FRAGMENT_SHARE * max(threads, 32)
    if scope == "local" and (size := elements * dtype.bytes) > MOST_LOCAL_BYTES:
        cause = f"a local buffer of {shape} takes {size:,} bytes in each thread, and the limit is {MOST_LOCAL_BYTES:,}"
    elif elements > MOST_TILE_ELEMENTS:
        cause = f"a {scope} buffer of {shape} has {elements:,} elements, and the limit is {MOST_TILE_ELEMENTS:,}"
    elif scope == "fragment" and elements > share:
        cause = f"a fragment of {shape} has {elements:,} elements, and the limit with {threads} threads is {share:,}"
    else:
        return
    raise CompileError(cause, "work on one tile at a time, and keep the whole in a tensor or a T.alloc_global")


def _check_iterations(extents: Iterable[Expr], facts: Facts) -> None:
    known = (int(n.value) if isinstance(n, Const) else facts.constant(n) for n in extents)
    if (count := math.prod(n for n in known if n is not None)) > MOST_ITERATIONS:
        raise CompileError(
            f"this has one block share out {count:,} elements, and the limit is {MOST_ITERATIONS:,}",
            "split the work among the blocks of T.Kernel, or into tiles under a T.serial loop",
        )


def _unrolled_iterations(stmt: Stmt) -> int:
    """Of the longest nest of unrolled loops in it. A T.vectorized loop is unrolled only if it is short."""
    inside = max((_unrolled_iterations(inner) for block in blocks(stmt) for inner in block), default=1)
    if not isinstance(stmt, For) or stmt.unroll is None or stmt.independent:
        return inside
    extent = int(stmt.extent.value) if isinstance(stmt.extent, Const) else stmt.unroll
    return inside * min(extent, stmt.unroll or extent)


def _too_long(limit: str) -> CompileError:
    return CompileError(
        f"this expression passes the limit of {limit}",
        "assign its parts to names, or accumulate in a T.alloc_var; a list or a call keeps an expression whole",
    )
