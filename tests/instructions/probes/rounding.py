"""Probes of the rarer maths: rounding modes, approximations, and stores to part of a byte."""

import numpy as np

from pytile.ir import dtypes

from ..probe import Probe, random_bits
from ..scalars import decode, encode
from .numbers import Row, sample_operands, table

ROUNDED = {"add": "a, b", "sub": "a, b", "mul": "a, b", "div": "a, b", "sqrt": "a", "fma": "a, b, c"}
APPROXIMATE = {"exp": np.exp, "exp10": lambda x: 10**x, "log": np.log, "log2": np.log2, "log10": np.log10}
APPROXIMATE |= {"sin": np.sin, "cos": np.cos, "tan": np.tan, "rcp": np.reciprocal}


def probes():
    for dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        operands = sample_operands(dtype, 512)
        a, b, _ = decode(operands, dtype)
        native = f"f{dtype.bytes}"
        inexact = {f"a{name}(a)": getattr(np, f"arc{name}")(a) for name in ("sinh", "cosh", "tanh")}
        rows = [Row(f"tl::{call}", encode(x, dtype), 4) for call, x in inexact.items()]
        rows.append(Row("tl::hypot(a, b)", encode(np.hypot(a, b), dtype), 4))
        rows.append(Row("tl::nextafter(a, b)", encode(np.nextafter(a.astype(native), b.astype(native)), dtype)))
        rows += [Row(f"tl::ldexp(a, {n})", encode(np.ldexp(a, n), dtype)) for n in (-130, -3, 100)]
        if dtype == dtypes.FLOAT32:
            rows.append(Row("ieee_rsqrt(a)", encode(1 / np.sqrt(a), dtype)))
        yield table("rare_maths", dtype, operands, rows)
        modes = [(name, mode) for name in ROUNDED for mode in ("rn", "rz", "ru", "rd")]
        rows = [Row(f"ieee_{name}<Rounding::{mode}>({ROUNDED[name]})", None) for name, mode in modes]
        yield table("rounded", dtype, operands, rows)

    # The approximations have absolute errors, so these stay away from their zeros and poles.
    operands = np.tile(encode(np.linspace(0.25, 0.75, 128), dtypes.FLOAT32), (3, 1))
    a = decode(operands[0], dtypes.FLOAT32)
    rows = [Row(f"fast_{name}(a)", encode(function(a), dtypes.FLOAT32), 64) for name, function in APPROXIMATE.items()]
    yield table("fast_maths", dtypes.FLOAT32, operands, rows)

    before, nibbles = random_bits("bytes", 64, dtype=np.uint8), random_bits("nibbles", 128, dtype=np.uint8) % 16
    code = """
        const int t = thread_index(), shift = t % 2 * 4;
        if (t % 6) store_bits(static_cast<u8 *>(out) + t / 2, 15 << shift, static_cast<u8 *>(nibbles)[t] << shift);"""
    expected = np.where(np.arange(64) % 3, nibbles[::2], before % 16) | nibbles[1::2] << 4
    yield Probe("store_bits", code, before, {"nibbles": nibbles}, expected=expected)
