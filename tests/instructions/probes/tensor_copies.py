"""Probes of TMA. Shapes and coordinates come innermost first."""

import math
from dataclasses import replace

import numpy as np

from ..probe import TRAPPED, Probe, TensorMap, poisoned
from .swizzle import swizzled


def _numbered(count, dtype):
    return (np.arange(count) % (251 if dtype.itemsize == 1 else 65521) + 1).astype(dtype)


def _copy(direction, name, shape, box, at, size=2, swizzle=0, offset=0):
    """Rows are padded in global memory, and the box lies `offset` bytes into shared memory."""
    dtype, rank = np.dtype(f"u{size}"), len(shape)
    pitch = (shape[0] * size // 16 + 2) * 16
    strides = (size, *(pitch * math.prod(shape[1:axis]) for axis in range(1, rank)))
    tensor_count, shared_count = pitch * math.prod(shape[1:]) // size, (offset + math.prod(box) * size + 256) // size

    places = np.indices(box[::-1]).reshape(rank, -1)[::-1].T + at
    # A store writes whole 16-byte chunks, even the one in which a row ends.
    row_end = shape[0] + (-shape[0] % (16 // size) if direction == "store" else 0)
    inside = ((places >= 0) & (places < (row_end, *shape[1:]))).all(axis=1)
    in_tensor = places[inside] @ strides // size
    in_shared = swizzled(offset + size * np.arange(len(places)), swizzle) // size

    coordinates = {f"at{axis}": place for axis, place in enumerate(at)}
    inputs = {"bytes": shared_count * size, "offset": offset, **coordinates}
    if direction == "load":
        data, out = _numbered(tensor_count, dtype), poisoned(shared_count, dtype=dtype)
        expected = out.copy()
        expected[in_shared] = 0
        expected[in_shared[inside]] = data[in_tensor]
        inputs |= {"map": TensorMap("data", shape, strides, box, swizzle), "box_bytes": len(places) * size}
        code = f"load_box(out, bytes, map, offset, box_bytes, {', '.join(coordinates)});"
    else:
        data, out = _numbered(shared_count, dtype), poisoned(tensor_count, dtype=dtype)
        expected = out.copy()
        expected[in_tensor] = data[in_shared[inside]]
        inputs |= {"map": TensorMap("out", shape, strides, box, swizzle)}
        code = f"store_box(data, bytes, map, offset, {', '.join(coordinates)});"
    return Probe(f"{direction}-{name}", code, out, {"data": data, **inputs}, needs=(9, 0), expected=expected)


def _copies(direction):
    for swizzle in (0, 32, 64, 128):
        inner = swizzle // 2 or 24
        for rank in range(1, 6):
            shape, box = (inner + 16, 11, 3, 3, 3)[:rank], (inner, 9, 2, 1, 2)[:rank]
            places = {"inside": (8, 1, 1, 2, 0), "past_the_end": (24, 5, 2, 1, 2)}
            if direction == "load":
                places["negative"] = (-8, -3, -1, 0, -1)
            for name, at in places.items():
                yield _copy(direction, f"rank{rank}-swizzle{swizzle}-{name}", shape, box, at[:rank], swizzle=swizzle)
        # The pattern follows the address, not the box's first row.
        yield _copy(direction, f"swizzle{swizzle}-mid_period", (inner, 9), (inner, 9), (0, 0), 2, swizzle, offset=384)
    for size in (1, 2, 4, 8):
        inner = 64 // size
        yield _copy(direction, f"size{size}", (2 * inner, 9), (inner, 8), (16 // size, 2), size, 64)
        yield _copy(direction, f"size{size}-ragged_row", (inner + 16 // size + 1, 5), (inner, 4), (inner, 2), size, 64)
    yield _copy(direction, "box_larger_than_tensor", (8, 3), (64, 16), (0, 0), swizzle=128)
    yield _copy(direction, "wholly_outside", (32, 4), (16, 4), (48, 9))
    yield _copy(direction, "largest_box", (256, 3), (256, 2), (0, 1))

    illegal = {"unaligned_coordinate": ((3, 0), 0), "unaligned_shared": ((0, 0), 64)}
    if direction == "store":
        illegal |= {"negative_column": ((-8, 0), 0), "negative_row": ((0, -1), 0)}
    for name, (at, offset) in illegal.items():
        yield replace(_copy(direction, name, (32, 8), (16, 4), at, offset=offset), expected=TRAPPED)


def probes():
    yield from _copies("load")
    yield from _copies("store")
