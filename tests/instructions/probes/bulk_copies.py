"""Probes of copies without a map, stores that add, and arrivals that do not wait."""

import numpy as np

from pytile.ir import dtypes

from ..probe import Probe, TensorMap, poisoned, random_bits
from ..scalars import decode, edges, encode, samples, stored, wrap

HOPPER = (9, 0)
ROWS, COLUMNS = 16, 32


def _additions(dtype):
    """Every pair of edge values, then random ones."""
    a, b = (samples(dtype, f"{dtype} {name}", ROWS * COLUMNS) for name in ("sums", "terms"))
    a[:256], b[:256] = np.repeat(edges(dtype), 16), np.tile(edges(dtype), 16)
    exact = decode(a, dtype) + decode(b, dtype)
    sums = stored(encode(exact, dtype) if dtype.is_float else wrap(exact, dtype), dtype)
    before, terms = stored(a, dtype), stored(b, dtype)

    def probe(name, call, expected, **inputs):
        code = f"""
            using T = {dtype.cpp};
            add_from_shared(terms, {terms.nbytes}, [&]() TL_LAMBDA {{ {call}; }});
            unify_nans<T>(out, {terms.size});"""
        return Probe(f"{name}-{dtype}", code, before, {"terms": terms, **inputs}, needs=HOPPER, expected=expected)

    yield probe("bulk_add", f"bulk_add<T>(out, shared_array<T>(), {terms.nbytes})", sums)
    # The box reaches two rows past the tensor.
    tensor = TensorMap("out", (COLUMNS, ROWS - 2), (dtype.bytes, COLUMNS * dtype.bytes), (COLUMNS, ROWS), 0, str(dtype))
    untouched = stored(encode(decode(a, dtype), dtype), dtype)
    clipped = np.where(np.arange(sums.size) < (ROWS - 2) * COLUMNS, sums, untouched)
    yield probe("tma_add", "tma_add(map, shared_memory(), 0, 0)", clipped, map=tensor)


def probes():
    for size in (32, 4112):
        data, out = random_bits("bulk", size + 16, dtype=np.uint8), poisoned(size + 32, dtype=np.uint8)
        expected = np.concatenate([out[:16], data[size:], data[16:size], out[:16]])
        code, inputs = "copy_through_shared(out, data, bytes);", {"data": data, "bytes": size}
        yield Probe(f"bulk_copy-{size}", code, out, inputs, needs=HOPPER, expected=expected)
    for dtype in (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.INT32, dtypes.UINT32):
        yield from _additions(dtype)

    data = random_bits("copies", 128, dtype=np.uint32)
    expected = np.where(np.arange(128) // 4 == 5, 0, data)[::-1]
    code, out = "arrive_after_copies(out, data);", poisoned(128, dtype=np.uint32)
    yield Probe("arrive_after_copies", code, out, {"data": data}, threads=160, needs=HOPPER, expected=expected)
    yield Probe("arrive_threads", "take_turns(out);", poisoned(8, 32, dtype=np.uint32), threads=64)
