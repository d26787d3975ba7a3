"""One of AMD's MFMA instructions, on registers that the author has filled."""

from __future__ import annotations

import re

from pytile.errors import CompileError
from pytile.ir.dtypes import FLOAT8_E8M0, UINT8
from pytile.ir.expressions import Call, Expr, product
from pytile.ir.matrix import MatrixInstruction
from pytile.ir.statements import Invoke
from pytile.language.core.arrays import Array
from pytile.language.core.dtypes import DTypeLike
from pytile.language.core.operands import as_array
from pytile.language.core.raw_pointers import RawPointer
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Scalar, Value, converted, index, term
from pytile.language.threads.addresses import access_ptr

_WAVE, _SCALED_ELEMENTS, _SCALE_OF_ONE = 64, 32, 127
_SHAPE = re.compile(r"(?:scale_)?[fi]32_(\d+)x(\d+)x(\d+)_?(\w+?)(?:_1k)?")
_SPELLINGS = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "int8": "i8",
    "float8_e4m3": "fp8",
    "float8_e5m2": "bf8",
}


def tvm_mfma(
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: Array,
    a_index: Index,
    multiplicand_b: Array,
    b_index: Index,
    accumulator: Array,
    c_index: Index,
    *,
    dtype: DTypeLike | None = None,
    a_scale: Scalar | None = None,
    b_scale: Scalar | None = None,
) -> None:
    """Each wave does `c += a @ b` in the shape named, such as "f32_16x16x16f16", with AMD's own lane layouts.

    The operands are local arrays, and each index counts whole operands. The block-scaled shapes, such as
    "scale_f32_16x16x128_f8f6f4", also take each lane's scales, as float8_e8m0fnu or as its bits.
    """
    if not (sizes := _SHAPE.fullmatch(str(shape))):
        raise CompileError(f"{shape!r} is not the name of an MFMA shape", 'write one such as "f32_16x16x16f16"')
    if not {A_layout, B_layout} <= {"row", "col"}:
        raise CompileError('each layout is "row" or "col"', 'the instruction fixes both, so pass "row"')
    m, n, k = map(int, sizes.groups()[:3])
    each = m * k // _WAVE
    a = _operand(multiplicand_a, a_index, each, A_dtype, "r")
    b = _operand(multiplicand_b, b_index, each, B_dtype, "r")
    c = _operand(accumulator, c_index, m * n // _WAVE, C_dtype, "rw")
    instruction = MatrixInstruction("mfma", m, n, k, *(it.address.buffer.dtype for it in (a, b, c)))  # type: ignore[arg-type]
    spelled = [_SPELLINGS.get(re.sub("fn(uz)?$", "", it), it) for it in (instruction.a, instruction.b)]
    if sizes[4] not in ("f8f6f4" if each == _SCALED_ELEMENTS else spelled[0], "_".join(spelled)):
        raise CompileError(f"{shape} does not multiply {instruction.a} by {instruction.b}", "make the two agree")
    addresses = (c.address, a.address, b.address)
    if each == _SCALED_ELEMENTS:
        scaled = (*addresses, _scale(a_scale), _scale(b_scale))
        current().emit(Invoke("mfma_scaled", scaled, (m,), matrices=(instruction,)))
    elif a_scale is None and b_scale is None:
        current().emit(Invoke("mfma", addresses, (m, k), matrices=(instruction,)))
    else:
        raise CompileError(f"{shape} takes no scales", "scale the result, or use a block-scaled shape")


def _operand(given: Array, number: Index, elements: int, declared: str, access: str) -> RawPointer:
    array = as_array(given, "an operand of T.tvm_mfma")
    buffer, facts = array.storage, current().facts
    if buffer.scope != "local":
        raise CompileError(f"MFMA takes registers, but `{array.name}` is {buffer.scope}", "use T.alloc_local")
    if not buffer.dtype.lane.startswith(re.sub(r"x\d+$", "", str(declared))):
        raise CompileError(f"`{array.name}` holds {buffer.dtype}, not {declared}", "make the two agree")
    count = elements // buffer.dtype.lanes
    start = Value(index(number, "an operand's index")) * count
    low, high = facts.bounds(index(start))
    if facts.proves(product(array.region.extents) < low + count) or high < 0:
        raise CompileError(f"this operand of {count} elements lies outside `{array.name}`", "enlarge it")
    return access_ptr(array, access, offset=start)


def _scale(scale: Scalar | None) -> Expr:
    if isinstance(scale, Value) and scale.dtype == FLOAT8_E8M0:
        return scale.expr
    value = term(_SCALE_OF_ONE if scale is None else scale)
    if isinstance(value, float) or (isinstance(value, Expr) and not value.dtype.is_integer):
        raise CompileError("a scale is a power of two", "pass a float8_e8m0fnu, or its bits as an integer")
    bits = converted(_SCALE_OF_ONE if scale is None else scale, UINT8)
    return Call("reinterpret", (bits,), FLOAT8_E8M0, (FLOAT8_E8M0.cpp,))
