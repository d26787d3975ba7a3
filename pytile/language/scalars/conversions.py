"""Conversions between dtypes, and the rounding that they do."""

from __future__ import annotations

from typing import Any

from pytile.errors import CompileError
from pytile.ir.dtypes import FLOAT8_E8M0, FLOAT32, TFLOAT32, UINT32, DType
from pytile.ir.expressions import Call, Const, Expr
from pytile.language.core.bits import bits_of, from_bits
from pytile.language.core.dtypes import DTypeLike, ir_dtype
from pytile.language.core.lanes import from_lanes, lanes_of
from pytile.language.core.promotion import Term, check_convertible, convert, operate, reinterpreted, typed
from pytile.language.core.raw_pointers import RawPointer
from pytile.language.core.tile_expressions import elementwise
from pytile.language.core.values import Index, Scalar, Value, index, is_scalar, term

_DIRECTIONS = {"rn": "rn", "rz": "rz", "rp": "ru", "rm": "rd"}  # from PTX's names to those of tl::Rounding
_TO_WHOLE = {"rn": "round", "rz": "trunc", "rp": "ceil", "rm": "floor"}
_TFLOAT32_FORMAT = "tl::tfloat32", (2 - 2**-10) * 2.0**127  # and its largest value
_MODES = ("", *_DIRECTIONS, "rs")


@elementwise
def cast(
    value: Scalar | RawPointer, dtype: DTypeLike, round: str = "", sat: bool = True, rbits: Index | None = None
) -> Value:
    """Converts a value. Floats round to nearest even, saturate in 8 bits or fewer, and truncate to integers.

    `round` is one of PTX's modes: "rn", "rz", "rp", "rm", or "rs", which takes random bits. `sat` applies to those.
    """
    if round not in _MODES or not isinstance(sat, bool):
        raise CompileError(
            f"T.cast cannot have round={round!r} and sat={sat!r}", f"`sat` is a bool, and `round` one of {_MODES}"
        )
    if (round == "rs") != (rbits is not None):
        raise CompileError('`rbits` and round="rs" go together', "give both or neither")
    source, target = _operand(value), ir_dtype(dtype)
    if not round or (round == "rn" and target.lane.is_float and target is not TFLOAT32):
        return Value(convert(source, target))
    check_convertible(typed(source).dtype, target)
    # As in PTX, the two lanes of a pair take the two halves of the random bits.
    word = convert(0 if rbits is None else index(rbits, "`rbits`"), UINT32)
    halves = word, operate(">>", word, 16)
    lane = target if target.lanes == 1 else target.lane
    rounded = [_rounded(x, lane, round, sat, halves[n % 2]) for n, x in enumerate(lanes_of(source))]
    return Value(convert(from_lanes(rounded), target))


def _operand(value: object) -> Term:
    return value.as_integer() if isinstance(value, RawPointer) else term(value)


def _rounded(x: Expr, target: DType, mode: str, saturates: bool, random: Expr) -> Expr:
    """A float that converts to `target` exactly, or overflows."""
    if x.dtype.is_float and target.is_integer and mode in _TO_WHOLE:
        return Call(_TO_WHOLE[mode], (x,), x.dtype)
    is_narrow = target is TFLOAT32 or (target.is_float and target.bits < FLOAT32.bits)
    if not is_narrow and (x.dtype.is_float == target.is_float) and (x.dtype.bits <= target.bits or target.is_integer):
        return x
    if not is_narrow or target == FLOAT8_E8M0 or not x.dtype.is_float or x.dtype.bits > FLOAT32.bits:
        raise CompileError(
            f"{x.dtype} cannot be converted to {target} with round={mode!r}",
            "leave `round` out, or convert a float32 to a narrower float that has a mantissa",
        )
    if not saturates and (target.bits <= 8 or mode == "rs"):
        raise CompileError(f"a conversion to {target} with round={mode!r} always saturates", "leave `sat` out")
    format_name, largest = _TFLOAT32_FORMAT if target is TFLOAT32 else (target.cpp, target.largest)
    args = convert(x, FLOAT32), Const(largest, FLOAT32)
    if mode == "rs":
        return Call("round_stochastically", (*args, random), FLOAT32, (format_name,))
    template = format_name, str(saturates).lower(), f"tl::Rounding::{_DIRECTIONS[mode]}"
    return Call("round_directed", args, FLOAT32, template)


@elementwise
def Cast(dtype: DTypeLike, value: Scalar, annotations: dict[str, Any] | None = None) -> Value:
    """T.cast, with its arguments the other way round and its keywords in `annotations`."""
    result: Value = cast(value, dtype, **(annotations or {}))
    return result


@elementwise
def reinterpret(value: Any, dtype: Any) -> Value:
    """The same bits, read as another dtype of the same size. The arguments may come in either order."""
    if is_scalar(dtype) or isinstance(dtype, RawPointer):
        value, dtype = dtype, value
    source, target = typed(_operand(value)), ir_dtype(dtype)
    if {source.dtype.width, target.width} == {4, 8}:  # a 4-bit value travels in the low half of a byte
        return Value(from_bits(bits_of(source, target), target))
    if source.dtype.width != target.width:
        raise CompileError(
            f"{source.dtype} has {source.dtype.width} bits, and cannot be read as the {target.width} of {target}",
            "convert it to a dtype of the right size first, with T.cast",
        )
    return Value(reinterpreted(source, target))
