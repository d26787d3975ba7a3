"""Tiles of indices."""

from __future__ import annotations

from pytile.errors import CompileError
from pytile.language.core.dtypes import DTypeLike
from pytile.language.core.keys import distance
from pytile.language.core.promotion import operate
from pytile.language.core.tile_expressions import TileExpression, places, shifted
from pytile.language.core.trace import current
from pytile.language.core.values import Index, index, static_int


def arange(start: Index, stop: Index | None = None, step: int = 1, dtype: DTypeLike | None = None) -> TileExpression:
    """The integers of `range(start, stop, step)`, as a tile. It takes no registers, even under a name."""
    first, last = (index(it, "a bound of T.arange") for it in ((0, start) if stop is None else (start, stop)))
    if (step := static_int(step, "the step of T.arange")) == 0:
        raise CompileError("the step of T.arange cannot be 0", "assign a scalar to fill a tile with one value")
    count = distance(first, last) if step > 0 else distance(last, first)
    if abs(step) > 1:
        count = operate("//", operate("+", count, abs(step) - 1), abs(step))
    first, count = current().pin(first, "start"), current().pin(count, "length")
    (place,) = places((count,))
    numbers = TileExpression((count,), shifted(first, place if step == 1 else operate("*", place, step)))
    return numbers if dtype is None else numbers.astype(dtype)
