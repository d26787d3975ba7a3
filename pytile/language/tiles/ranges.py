"""Tiles of indices."""

from __future__ import annotations

from pytile.ir.expressions import ZERO
from pytile.language.core.keys import span
from pytile.language.core.tile_expressions import TileExpression, places, shifted
from pytile.language.core.trace import current
from pytile.language.core.values import Index, index


def arange(start: Index, stop: Index | None = None) -> TileExpression:
    """The integers of `range(start, stop)`, as a tile. It takes no registers, even under a name."""
    bounds = slice(start) if stop is None else slice(start, stop)
    first, count = span(bounds, ZERO, lambda bound: index(bound, "a bound of T.arange"))
    first, count = current().pin(first, "start"), current().pin(count, "length")
    return TileExpression((count,), shifted(first, *places((count,))))
