"""Scalars of every type, as u64 codes (their bits) and as long doubles, which hold any of them exactly."""

import numpy as np

from pytile.ir import dtypes

from .probe import random_below, random_bits

MANTISSA_BITS = {
    dtypes.FLOAT8_E4M3: 3,
    dtypes.FLOAT8_E5M2: 2,
    dtypes.FLOAT16: 10,
    dtypes.BFLOAT16: 7,
    dtypes.FLOAT32: 23,
    dtypes.FLOAT64: 52,
}
FLOATS = list(MANTISSA_BITS)
INTEGERS = [dtype for dtype in dtypes.DTYPES.values() if dtype.is_integer]
NAN = np.uint64(2**64 - 1)  # the code of every NaN, whose sign and payload are not promised


def _lowest_exponent(dtype):
    return 2 - 2 ** (dtype.bits - MANTISSA_BITS[dtype] - 2)


def _magnitude_codes(magnitudes, dtype):
    lowest, digits = _lowest_exponent(dtype), MANTISSA_BITS[dtype]
    exponents = np.frexp(np.maximum(magnitudes, 2.0**lowest))[1] - 1
    steps = np.rint(np.ldexp(magnitudes, digits - exponents))
    return ((exponents - lowest).astype(np.uint64) << digits) + steps.astype(np.uint64)


def largest_code(dtype):
    return _magnitude_codes(np.longdouble(dtype.largest), dtype)


def wrap(integers, dtype):
    return np.array([int(x) % 2**dtype.bits for x in np.ravel(integers)], np.uint64).reshape(np.shape(integers))


def encode(values, dtype):
    """Floats round to nearest even, and overflow to infinity unless they have 8 bits. Integers truncate and clamp."""
    values = np.asarray(values, np.longdouble)
    if dtype == dtypes.BOOL:
        return (values != 0).astype(np.uint64)
    if dtype.is_integer:
        return wrap(np.clip(np.nan_to_num(values), np.longdouble(dtype.smallest), np.longdouble(dtype.largest)), dtype)
    codes = _magnitude_codes(np.fmin(abs(values), 2 * np.longdouble(dtype.largest)), dtype)
    codes = np.minimum(codes, largest_code(dtype) + (dtype.bits > 8))
    return np.where(np.isnan(values), NAN, codes | np.signbit(values).astype(np.uint64) << dtype.bits - 1)


def decode(codes, dtype):
    codes = stored(codes, dtype)
    if not dtype.is_float:
        return codes.view(f"{'i' if dtype.kind == 'int' else 'u'}{dtype.bytes}").astype(np.longdouble)
    digits, magnitudes = MANTISSA_BITS[dtype], (codes << 1 >> 1).astype(np.int64)
    binades = np.maximum((magnitudes >> digits) - 1, 0)
    steps = (magnitudes - (binades << digits)).astype(np.longdouble)
    values = np.ldexp(steps, binades + _lowest_exponent(dtype) - digits)
    beyond = magnitudes - int(largest_code(dtype))
    values = np.where(beyond > 0, np.where((beyond == 1) & (dtype != dtypes.FLOAT8_E4M3), np.inf, np.nan), values)
    return np.copysign(values, np.where(codes >> dtype.bits - 1, -1, 1))


def stored(codes, dtype):
    """As the elements lie in memory."""
    return np.asarray(codes).astype(f"u{dtype.bytes}")


def edges(dtype):
    """The codes of the sixteen values most likely to go wrong."""
    if not dtype.is_float:
        low, high = dtype.smallest, dtype.largest
        return wrap(np.array([*range(-3, 4), 7, -7, 100, -100, low, low + 1, high // 2, high - 1, high], object), dtype)
    normal, largest = 1 << MANTISSA_BITS[dtype], int(largest_code(dtype))
    magnitudes = np.array([0, 1, normal - 1, normal, *encode([1, 2.5], dtype), largest, largest + 1], np.uint64)
    codes = np.concatenate([magnitudes, magnitudes | 1 << dtype.bits - 1])
    codes[11] = 2 ** (dtype.bits - 1) - 1  # a NaN
    return codes


def samples(dtype, seed, count):
    """Random codes. Many end in zeros, so that results tie, and most floats are near 1, so that they interact."""
    codes = random_bits(f"{seed} bits", count) >> 64 - dtype.bits
    cut = random_below(dtype.bits, f"{seed} cut", count).astype(np.uint64)
    if not dtype.is_float:
        return encode(np.ldexp(decode(codes, dtype), -cut.astype(int)), dtype)
    digits = MANTISSA_BITS[dtype]
    exponents = encode(np.ldexp(1.0, random_below(11, f"{seed} exponent", count) - 5), dtype)
    moderate = codes & (1 << dtype.bits - 1 | (1 << digits) - 1) | exponents
    codes = np.where(np.arange(count) % 4, moderate, codes)
    return np.where(cut < digits, codes >> cut << cut, codes)
