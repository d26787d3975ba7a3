"""Short vectors, such as float16x2: making them, taking them apart, and arithmetic on pairs."""

from __future__ import annotations

from collections.abc import Sequence

from pytile.errors import CompileError
from pytile.ir.dtypes import INT32
from pytile.ir.expressions import Call, Expr
from pytile.language.core.dtypes import DTypeLike
from pytile.language.core.keywords import tvm_keywords
from pytile.language.core.lanes import from_lanes, lanes_of, with_lanes
from pytile.language.core.promotion import common_dtype, convert, operate, typed
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.values import Index, Scalar, Value, index, single_lane, static_int, term

Lanes = Scalar | Tile  # a vector, a short slice that stands for one, or a scalar for every lane


def Ramp(base: Index, stride: Index, lanes: Index) -> Value:
    """The integers `base`, `base + stride` and so on. As an index, it selects a vector of elements."""
    first, step = index(base, "a ramp's base"), index(stride, "a ramp's stride")
    return Value(from_lanes([operate("+", first, operate("*", step, n)) for n in range(_count(lanes))]))


def Broadcast(value: Scalar, lanes: Index) -> Value:
    """A vector with the value in every lane."""
    scalar = typed(term(value))
    return Value(convert(scalar, with_lanes(single_lane(scalar.dtype), _count(lanes))))


def _count(lanes: Index) -> int:
    count = static_int(lanes, "a number of lanes")
    return with_lanes(INT32, count).lanes


def Shuffle(vectors: Sequence[Lanes], indices: Sequence[Index]) -> Value:
    """The lanes that `indices` pick from those of some vectors or scalars, taken end to end."""
    lanes = [lane for vector in vectors for lane in lanes_of(term(vector))]
    picked = [static_int(number, "a lane's number") for number in indices]
    if not picked or not all(0 <= number < len(lanes) for number in picked):
        raise CompileError(f"{picked} are not among {len(lanes)} lanes", "pick at least one, and count from 0")
    return Value(from_lanes([lanes[number] for number in picked]))


def _lanes(vector: Value | Tile) -> int:
    return vector.lanes if isinstance(vector, Tile) else vector.dtype.lanes


def vectorlow(dtype: DTypeLike, vec: Value | Tile) -> Value:
    """The first half of a vector."""
    return Shuffle([vec], range(_lanes(vec) // 2)).astype(dtype)


def vectorhigh(dtype: DTypeLike, vec: Value | Tile) -> Value:
    """The second half of a vector."""
    return Shuffle([vec], range(_lanes(vec) // 2, _lanes(vec))).astype(dtype)


def vectorcombine(dtype: DTypeLike, vec1: Value | Tile, vec2: Value | Tile) -> Value:
    """Two vectors, end to end."""
    return Shuffle([vec1, vec2], range(_lanes(vec1) + _lanes(vec2))).astype(dtype)


@tvm_keywords
def extract_lane(vector: Lanes, lane: Index) -> Value:
    """One lane of a vector. The first lies at the lowest address."""
    whole = typed(term(vector))
    dtype, number = whole.dtype, static_int(lane, "a lane's number")
    if dtype.lanes == 1 or not 0 <= number < dtype.lanes:
        raise CompileError(f"{dtype} has no lane {number}", "pass a vector, such as a float16x2, and count from 0")
    return Value(Call("extract_lane", (whole,), dtype.lane, (number,)))


def _pairs(*args: Lanes) -> tuple[Expr, ...]:
    dtype = common_dtype(*map(term, args))
    if dtype.lanes != 2 or not dtype.lane.is_float:
        raise CompileError(f"this works on pairs of floats, not on {dtype}", "make one, as in T.float16x2(a, b)")
    return tuple(convert(term(arg), dtype) for arg in args)


def add2(x: Lanes, y: Lanes) -> Value:
    """`x + y`, of pairs of floats."""
    return Value(operate("+", *_pairs(x, y)))


def sub2(x: Lanes, y: Lanes) -> Value:
    """`x - y`, of pairs of floats."""
    return Value(operate("-", *_pairs(x, y)))


def mul2(x: Lanes, y: Lanes) -> Value:
    """`x * y`, of pairs of floats."""
    return Value(operate("*", *_pairs(x, y)))


def fma2(x: Lanes, y: Lanes, z: Lanes) -> Value:
    """`x * y + z`, of pairs of floats, rounded once."""
    operands = _pairs(x, y, z)
    return Value(Call("fma", operands, operands[0].dtype))


def max2(x: Lanes, y: Lanes) -> Value:
    """T.max of pairs of floats."""
    return Value(operate("max", *_pairs(x, y)))


def min2(x: Lanes, y: Lanes) -> Value:
    """T.min of pairs of floats."""
    return Value(operate("min", *_pairs(x, y)))


def abs2(x: Lanes) -> Value:
    """T.abs of a pair of floats."""
    return abs(Value(*_pairs(x)))
