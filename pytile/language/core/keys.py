"""Reads what stands in a tile's brackets."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import EllipsisType
from typing import Any

from pytile.errors import CompileError
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.expressions import ONE, ZERO, Binary, Cast, Const, Expr, Unary, Var, as_index
from pytile.language.core.promotion import operate, select
from pytile.language.core.trace import current
from pytile.language.core.values import BaseTile, Index, index

Span = slice | EllipsisType
AxisKey = Index | Span | None
Key = AxisKey | tuple[AxisKey, ...]


def axis_keys(key: Key, tile: BaseTile) -> list[Any]:
    """An index or a slice for each axis, and None for each new one. After a slice, the last axes may be left out."""
    keys: list[Any] = list(key) if isinstance(key, tuple | list) else [key]
    if tile_key := next((repr(it) for it in keys if isinstance(it, BaseTile) and not it.is_single), None):
        raise CompileError(
            f"there is no gather, scatter or masked indexing, so {tile_key} cannot be an index",
            "index the elements in a T.Parallel loop; for a mask, write `x[:] = T.where(mask, value, x)`",
        )
    if not any(it is ... for it in keys) and any(it is None or isinstance(it, slice) for it in keys):
        keys.append(...)
    gaps = [place for place, it in enumerate(keys) if it is ...]
    rank, given = len(tile.shape), sum(it is not None and it is not ... for it in keys)
    if len(gaps) > 1 or given > rank or (given < rank and not gaps):
        raise CompileError(
            f"{tile!r} has shape {tile.shape}, so it needs {rank} indices, not {given}",
            "give each axis an index or a slice; `:` takes all of one, as in the row `X[i, :]`, and `...` the rest",
        )
    for place in gaps:
        keys[place : place + 1] = [slice(None)] * (rank - given)
    return keys


def span(key: slice, size: Expr, position: Callable[[Any], Expr]) -> tuple[Expr, Expr]:
    """A slice's start and length. `position` reads one of its bounds."""
    if key.step is not None and index(key.step) != ONE:
        raise CompileError("a slice cannot have a step", "gather the elements in a T.Parallel loop")
    start = ZERO if key.start is None else position(key.start)
    stop = size if key.stop is None else position(key.stop)
    # Before any other stop, as in `X[-pad : rows - pad]`, a negated start is that of a halo.
    if _is_negation(key.start) and (key.stop is None or _is_negation(key.stop, or_number=True)):
        start = _from_end(start, size)
    stop = _from_end(stop, size) if _is_negation(key.stop) else stop
    return start, distance(start, stop)


def _is_negation(bound: Index | None, or_number: bool = False) -> bool:
    """Whether it is written as `-w`, `-w - 1` or `-2 * w` are. With `or_number`, a negative constant counts too."""

    @cache  # names may share their parts
    def falls(expr: Expr, or_number: bool = False) -> bool:
        match expr:
            case Const(number):
                return or_number and number < 0
            case Var() if expr in (named := current().named_values):
                return falls(named[expr])
            case Cast(inner) | Binary("-" | "//" | ">>", inner):
                return falls(inner)
            case Binary("+", left, right):
                return falls(left, True) and falls(right, True)
            case Binary("*", left, right):
                return falls(left, True) != falls(right, True)
        return isinstance(expr, Unary) and expr.op == "-"

    return bound is not None and falls(index(bound), or_number)


def _from_end(bound: Expr, size: Expr) -> Expr:
    """As in Python, `-0` is the start."""
    moved = operate("+", size, bound)
    return moved if current().facts.proves(bound < 0) else select(bound < 0, moved, bound)


def distance(start: Expr, stop: Expr) -> Expr:
    # Names are looked through, but not the ranges of loops: a mask must stay one when the grid has a single block.
    extent = operate("-", stop, start)
    known = Facts().constant(current().facts.expand(extent))
    return Facts().simplify(extent) if known is None else as_index(max(known, 0))


def checked_span(key: Any, size: Expr, tile: BaseTile) -> tuple[Expr, Expr]:
    """Of an index or a slice of a tile expression, which has no buffer to guard it."""

    def position(bound: Index) -> Expr:
        at = current().pin(index(bound), "start")
        return operate("+", size, at) if isinstance(at, Const) and at.value < 0 else at

    start, extent = span(key, size, position) if isinstance(key, slice) else (position(key), ONE)
    if any(map(current().facts.proves, (start < 0, operate("+", start, extent) > size))):
        raise CompileError(f"this reaches outside {tile!r}", "only global tensors are guarded: keep within the shape")
    return start, extent
