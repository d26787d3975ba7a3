"""Probes of scalar functions. Each thread takes operands a, b and c, and each expression fills a row of the output."""

import math
import operator
from typing import NamedTuple

import numpy as np

from pytile.ir import dtypes

from ..probe import Probe, poisoned, random_below
from ..scalars import FLOATS, INTEGERS, MANTISSA_BITS, NAN, decode, edges, encode, largest_code, samples, stored, wrap

THREADS = 128
UNSPECIFIED = NAN  # as a tolerance, this admits any result
COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
INEXACT = {
    **{name: getattr(np, name) for name in ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p"]},
    **{name: getattr(np, name) for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan"]},
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
}


class Row(NamedTuple):
    expression: str
    expected: np.ndarray | None
    ulps: np.ndarray | int = 0


def table(name, dtype, operands, rows, prelude="", **inputs):
    count = operands.shape[1]
    lines = [f"using T = {dtype.cpp};", "const auto [a, b, c] = own<Operands<T>>(operands);", prelude]
    lines += [f"put(out, {index} * {count}, {row.expression});" for index, row in enumerate(rows)]
    return Probe(
        f"{name}-{dtype}",
        "\n".join(lines),
        poisoned(len(rows), count),
        {"operands": stored(operands.T, dtype), **inputs},
        THREADS,
        (count // THREADS, 1, 1),
        expected=None if rows[0].expected is None else np.stack([row.expected for row in rows]),
        ulps=np.stack([np.full(count, row.ulps, np.uint64) for row in rows]),
        rows=tuple(row.expression for row in rows),
    )


def sample_operands(dtype, count):
    """Every pair of edge values, then random ones. An 8-bit `a` takes every value."""
    a, b, c = (samples(dtype, f"{dtype} {name}", count) for name in "abc")
    a[:256], b[:256] = np.repeat(edges(dtype), 16), np.tile(edges(dtype), 16)
    c[::2] = edges(dtype)[random_below(16, "addend", count // 2)]
    if dtype.bits == 8:
        a[256:512] = np.arange(256)
    return np.stack([a, b, c])


def _hard_to_convert(dtype):
    """Codes at, just below and just above the other floats' ties and the integers' limits."""
    if dtype.bits == 8:
        return np.arange(256, dtype=np.uint64) % (2 if dtype == dtypes.BOOL else 256)
    values = [np.longdouble(2) ** bits - less for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for less in (0, 0.5, 1)]
    for other in FLOATS:
        normal, largest = 1 << MANTISSA_BITS[other], int(largest_code(other))
        whole = encode([2.0**bits * 1.25 for bits in (4, 11, 24, 30, 53, 62)], other).tolist()
        for code in [0, 1, 2, normal - 1, normal, largest - 1, *whole, *(code + 1 for code in whole)]:
            values.append(decode(np.array([code, code + 1], np.uint64), other).mean())
        below, top = decode([largest - 1, largest], other)
        values.append(top + (top - below) / 2)
    codes = encode([*values, *np.negative(values)], dtype)
    near = np.concatenate([codes - 1, codes, codes + 1, edges(dtype), samples(dtype, f"{dtype} source", 128)])
    codes = np.unique(stored(near, dtype)).astype(np.uint64)
    return np.pad(codes, (0, -len(codes) % THREADS))


def _cast(codes, source, target):
    values = decode(codes, source)
    if source == target and source.is_float:
        return np.where(np.isnan(values), NAN, codes)
    if not source.is_float and target.is_integer:
        return wrap(values, target)
    if target.is_integer and 64 in (source.bits, target.bits):
        nan = 2 ** (target.bits - 1) if target.bits >= 32 or target.kind == "int" else 0
        return np.where(np.isnan(values), np.uint64(nan), encode(values, target))
    return encode(values, target)


def conversions():
    for source in dtypes.DTYPES.values():
        a = _hard_to_convert(source)
        rows = [Row(f"cast<{to.cpp}>(a)", _cast(a, source, to)) for to in dtypes.DTYPES.values()]
        if source == dtypes.FLOAT32:
            for to in [*FLOATS, dtypes.INT8]:
                rows.append(Row(f"cast_in_pair<{to.cpp}, 0>(a, b)", _cast(a, source, to)))
                rows.append(Row(f"cast_in_pair<{to.cpp}, 1>(a, b)", _cast(a[::-1], source, to)))
        yield table("cast", source, np.stack([a, a[::-1], a]), rows)


def _extremes(operands, dtype):
    """The codes of min(a, b) and max(a, b), which skip a NaN and put -0 below +0."""
    a, b, _ = decode(operands, dtype)
    a_is_lower = (a < b) | ((a == b) & np.signbit(a))
    a_is_higher = (a > b) | ((a == b) & np.signbit(b))
    codes = _cast(operands, dtype, dtype)
    return [np.where(wins | np.isnan(b), codes[0], codes[1]) for wins in (a_is_lower, a_is_higher)]


def _float_rows(operands, dtype):
    a, b, c = decode(operands, dtype).astype(float)
    for expression, values in {"a + b": a + b, "a - b": a - b, "a * b": a * b, "a / b": a / b}.items():
        yield Row(expression, encode(values, dtype))
    # The widest ranges let a long double lose a term that breaks a tie.
    yield Row("tl::fma(a, b, c)", encode(a.astype(np.longdouble) * b + c, dtype), int(dtype.largest > 1e38))
    sign, (x, y, _) = 1 << dtype.bits - 1, operands
    for expression, codes in {
        "-a": x ^ sign,
        "tl::abs(a)": x % sign,
        "tl::copysign(a, b)": x % sign | y & sign,
    }.items():
        yield Row(expression, _cast(codes, dtype, dtype))
    for symbol, name in COMPARISONS.items():
        yield Row(f"a {symbol} b", encode(getattr(operator, name)(a, b), dtypes.BOOL))
    for name in ("isnan", "isinf", "isfinite"):
        yield Row(f"tl::{name}(a)", encode(getattr(np, name)(a), dtypes.BOOL))


def _integer_rows(operands, dtype):
    a, b, _ = np.frompyfunc(int, 1, 1)(decode(operands, dtype))
    free = np.where((b == 0) | ((a == dtype.smallest) & (b == -1)), UNSPECIFIED, 0)
    b = np.where(b == 0, 1, b)
    quotient = np.sign(a * b) * (abs(a) // abs(b))
    results = {"truncdiv": quotient, "truncmod": a - quotient * b, "floordiv": a // b, "floormod": a % b}
    for name, values in results.items():
        yield Row(f"tl::{name}(a, b)", wrap(values, dtype), free)
    yield Row("tl::abs(a)", wrap(abs(a), dtype))
    yield Row("tl::popcount(a)", wrap([x.bit_count() for x in operands[0].tolist()], dtype))
    yield Row("tl::clz(a)", wrap([dtype.bits - x.bit_length() for x in operands[0].tolist()], dtype))


def arithmetic():
    for dtype in FLOATS + INTEGERS:
        operands = sample_operands(dtype, 1536 if dtype.is_float and dtype.bits <= 16 else 512)
        lower, higher = _extremes(operands, dtype)
        rows = (_float_rows if dtype.is_float else _integer_rows)(operands, dtype)
        yield table("arithmetic", dtype, operands, [*rows, Row("tl::min(a, b)", lower), Row("tl::max(a, b)", higher)])


def maths():
    """Inexact functions are held to 4 ulps in float and double, and to 1 in the narrow types."""
    for dtype in FLOATS:
        operands = sample_operands(dtype, 512)
        a, b, _ = decode(operands, dtype)
        working = dtypes.FLOAT64 if dtype.bits == 64 else dtypes.FLOAT32
        inexact = {f"{name}(a)": function(a) for name, function in INEXACT.items()}
        inexact |= {"pow(a, b)": a**b, "atan2(a, b)": np.arctan2(a, b)}
        inexact["sigmoid(a)"] = 1 / (1 + decode(encode(np.exp(-a), working), working))
        exact = {f"{name}(a)": getattr(np, name)(a.astype(float)) for name in ("sqrt", "floor", "ceil", "trunc")}
        exact |= {"round(a)": np.rint(a), "fmod(a, b)": np.fmod(a, b)}
        rows = [Row(f"tl::{call}", encode(x, dtype), 4 if dtype == working else 1) for call, x in inexact.items()]
        rows += [Row(f"tl::{call}", encode(x, dtype)) for call, x in exact.items()]
        yield table("maths", dtype, operands, rows)


def _atomic_sum(a, b, dtype, space):
    if dtype.is_integer:
        return wrap(np.frompyfunc(lambda x, y: int(x) + int(y), 2, 1)(a, b), dtype)
    lowest = np.finfo(np.float32).smallest_normal if (dtype, space) == (dtypes.FLOAT32, "global") else 0

    def flushed(x):
        return np.where(abs(x) < lowest, x * 0, x)

    return encode(flushed(flushed(a) + flushed(b)), dtype)


def atomics():
    for dtype in [dtype for dtype in FLOATS + INTEGERS if dtype.bits >= (16 if dtype.is_float else 32)]:
        operands = sample_operands(dtype, 384)
        a, b, _ = decode(operands, dtype)
        old, new, _ = _cast(operands, dtype, dtype)
        rows = []
        for space in ("global", "shared"):
            results = [_atomic_sum(a, b, dtype, space), *_extremes(operands, dtype)]
            for name, result in zip(("add", "min", "max"), results, strict=True):
                rows += [Row(f"(*{space} = a, atomic_{name}({space}, b))", old), Row(f"*{space}", result)]
            for load, store in [("relaxed", "relaxed"), ("acquire", "release"), ("seq_cst", "seq_cst")]:
                rows.append(Row(f"(atomic_store<Order::{store}>({space}, b), *{space})", new))
                rows.append(Row(f"(*{space} = a, atomic_load<Order::{load}>({space}))", old))
        prelude = "T *global = &own<T>(cells), *shared = shared_array<T>() + thread_index();"
        yield table("alone", dtype, operands, rows, prelude, cells=poisoned(384))

        values = random_below(4, f"{dtype} contended", 64, 2) + np.array([1, 0])
        totals = np.stack([values.sum(0), values.min(0), values.max(0)] * 2)
        inputs = {"values": stored(encode(values, dtype), dtype), "cells": poisoned(6)}
        code = f"contend<{dtype.cpp}>(out, values, cells);"
        yield Probe(f"contended-{dtype}", code, poisoned(6, 2), inputs, expected=encode(totals, dtype))
    inputs = {"parts": poisoned(8), "finished": np.zeros(1, np.int32)}
    code = "last_block_sums<8>(out, parts, finished);"
    yield Probe("ordered", code, poisoned(1), inputs, 1, (8, 1, 1), expected=np.array([140], np.uint64))
