"""Which tiles a block visits: a range that follows from positions, or those that torch's BlockMask lists."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytile.language as T
from pytile.ops.kernels.tensors import elements


class Walk(NamedTuple):
    """A mainloop's iterations. The functions take one of those."""

    start: Any
    stop: Any
    position: Callable[[Any], Any]  # at which its tile starts
    is_partial: Callable[[Any], Any] = lambda _: True  # whether a mask_mod may hide some of its tile


def in_order(tiles: tuple[Any, Any], tile: int) -> Walk:
    return Walk(*tiles, lambda step: step * tile)


def block_lists(name: str) -> list[Any]:
    """The annotations of the partial blocks' counts and indices, and then the full blocks'. Sizes of 1 broadcast."""
    found: list[Any] = []
    for kind in (f"{name}_partial", f"{name}_full"):
        *rows, width = T.dynamic(f"{kind}_batch, {kind}_heads, {kind}_rows, {kind}_width")
        found += elements(f"{kind}_counts", rows, "int32"), elements(f"{kind}_indices", (*rows, width), "int32")
    return found


@T.macro
def listed(Lists: Sequence[Any], batch: Any, head: Any, row: Any, block: int, tile: int) -> Walk:
    """One row of the lists. Each of its blocks is `block` long, and so one or more tiles. The full ones come first."""
    PartialCounts, Partial, FullCounts, Full = Lists
    partial_at, full_at = ((T.min(batch, it.shape[0] - 1), T.min(head, it.shape[1] - 1), row) for it in (Partial, Full))
    partial = T.clamp(PartialCounts[partial_at], 0, Partial.shape[3])
    full = T.clamp(FullCounts[full_at], 0, Full.shape[3])
    parts = block // tile

    def position(step: Any) -> Any:
        n = step // parts
        return (
            T.max(T.if_then_else(n < full, Full[*full_at, n], Partial[*partial_at, n - full]), 0) * block
            + step % parts * tile
        )

    return Walk(0, (partial + full) * parts, position, lambda step: step >= full * parts)
