"""When a copy can go by TMA, and the stores that do."""

import math
from collections import Counter

from pytile.ir.dtypes import BOOL, INT32
from pytile.ir.effects import accesses
from pytile.ir.expressions import ONE, Const, View, static
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Copy, Stmt, TensorMap, TmaCopy
from pytile.layout import Swizzle
from pytile.layout.swizzle import SWIZZLE_ROWS
from pytile.passes.place import Place, Setting, rewrite_kernel

GLOBAL_ALIGNMENT, SHARED_ALIGNMENT = 16, 128
_LONGEST_BOX, _MOST_AXES = 256, 5


def tensor_map(copy: Copy, swizzle: Swizzle | None, place: Place) -> TensorMap | None:
    """The descriptor for a copy between global and shared memory, if TMA does just what the copy means."""
    tensor, tile = (copy.src, copy.dst) if copy.src.buffer.scope == "global" else (copy.dst, copy.src)
    if not (place.target.has_tma and place.options.tma and place.options.aligned and copy.allow_tma):
        return None
    if tensor.buffer.dtype != tile.buffer.dtype or tile.buffer.dtype == BOOL or tensor.shape != tile.shape:
        return None
    if not all(isinstance(extent, Const) and extent.value > 0 for extent in tile.shape):
        return None
    if not _addressable(tensor, place) or not (sides := _box(tile, swizzle, place)):
        return None
    along = dict(zip(tensor.axes, sides, strict=True))
    box = tuple(along.get(axis, 1) for axis in range(len(tensor.extents)))
    return TensorMap(tensor.buffer, box, swizzle.width if swizzle else 0)


def _addressable(tensor: View, place: Place) -> bool:
    facts, rank = place.facts, len(tensor.extents)
    if tensor.buffer.base or rank > _MOST_AXES:
        return False
    if tensor.axes[-1:] != (rank - 1,) or facts.constant(tensor.buffer.pitches[-1]) != 1:
        return False
    pitches = tensor.buffer.pitches[:-1]
    offsets = math.gcd(*map(facts.multiple, (*pitches, tensor.origin[-1]))) * tensor.buffer.dtype.bytes
    limits = [abs(end) for value in (*tensor.origin, *tensor.buffer.shape) for end in facts.bounds(value)]
    forwards = all(facts.bounds(pitch).low >= 0 and facts.constant(pitch) != 0 for pitch in pitches)
    return offsets % GLOBAL_ALIGNMENT == 0 and max(limits) <= INT32.largest + 1 and forwards


def _box(tile: View, swizzle: Swizzle | None, place: Place) -> tuple[int, ...] | None:
    """A box must be contiguous in shared memory: whole rows, or those of one panel."""
    facts, rank, size = place.facts, len(tile.extents), tile.buffer.dtype.bytes
    shape = tuple(map(static, tile.shape))
    if tile.axes not in ((rank - 2, rank - 1), (rank - 1,)):
        return None
    if swizzle:
        panel = swizzle.width // size
        if len(shape) < 2 or math.gcd(shape[1], facts.multiple(tile.origin[-1])) % panel:
            return None
        if math.gcd(shape[0], facts.multiple(tile.origin[-2])) % SWIZZLE_ROWS:
            return None
        return max(rows for rows in range(SWIZZLE_ROWS, _LONGEST_BOX + 1, SWIZZLE_ROWS) if shape[0] % rows == 0), panel
    starts = (
        facts.multiple(index) * static(pitch) for index, pitch in zip(tile.origin, tile.buffer.pitches, strict=True)
    )
    whole_rows = tile.extents[-1] == tile.buffer.shape[-1] != ONE and shape[-1] * size % GLOBAL_ALIGNMENT == 0
    aligned = math.gcd(tile.buffer.bytes, *(start * size for start in starts)) % SHARED_ALIGNMENT == 0
    return shape if whole_rows and aligned and max(shape) <= _LONGEST_BOX else None


def store_by_tma(kernel: Kernel, setting: Setting) -> Kernel:
    """Such a store lands late, so nothing else may use its tensor, and no atomic may announce it to other blocks."""
    everything = [access for access in accesses(*kernel.body) if access.buffer.scope == "global"]
    if any(access.mode == "atomic" for access in everything):
        return kernel
    uses = Counter(access.buffer for access in everything)

    def change(stmt: Stmt, place: Place) -> Block | None:
        if not isinstance(stmt, Copy) or stmt.src.buffer.scope != "shared" or uses[stmt.dst.buffer] != 1:
            return None
        tensor, facts = stmt.dst.buffer, place.facts
        found = tensor_map(stmt, kernel.swizzles.get(stmt.src.buffer), place)
        # The chip traps on a store that starts before the tensor, and clips rows only in whole chunks.
        if not found or facts.multiple(tensor.shape[-1]) * tensor.dtype.bytes % GLOBAL_ALIGNMENT:
            return None
        return (TmaCopy(stmt.src, stmt.dst, found),) if all(facts.proves(at >= 0) for at in stmt.dst.origin) else None

    return rewrite_kernel(kernel, setting, change)
