"""The definitions of tl::mma and tl::wgmma for the shapes that a kernel uses. PTX must list every register."""

from collections.abc import Iterable

from pytile.emit.templates import render
from pytile.ir import dtypes
from pytile.ir.matrix import MatrixInstruction
from pytile.ir.records import record

_PTX_TYPES = {
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT32: "f32",
    dtypes.FLOAT8_E4M3: "e4m3",
    dtypes.FLOAT8_E5M2: "e5m2",
    dtypes.INT8: "s8",
    dtypes.UINT8: "u8",
    dtypes.INT32: "s32",
}
# By whether the operands are fp4, and the elements in a block: the kind, the scales in a step, and their type.
_SCALINGS = {
    (False, 32): ("mxf8f6f4", 1, "ue8m0"),
    (True, 32): ("mxf4", 2, "ue8m0"),
    (True, 16): ("mxf4nvf4", 4, "ue4m3"),
}


@record()
class _Wrapper:
    """An instruction in the words of PTX."""

    instruction: MatrixInstruction

    @property
    def suffix(self) -> str:
        """The shape and the types."""
        it = self.instruction
        a, b = ("tf32" if operand == dtypes.FLOAT32 else _PTX_TYPES[operand] for operand in (it.a, it.b))
        c, is_packed = _PTX_TYPES[it.c], bool(it.scale_block) and it.a == dtypes.UINT8
        shape = f"m{it.m}n{it.n}k{it.k * (2 if it.is_sparse or is_packed else 1)}"
        if it.scale_block:
            kind, count, scale = _SCALINGS[is_packed, it.scale_block]
            operands = "e2m1.e2m1" if is_packed else f"{a}.{b}"
            return f"{shape}.row.col.kind::{kind}.block_scale.scale_vec::{count}X.{c}.{operands}.{c}.{scale}"
        return f"{shape}.{c}.{a}.{b}" if it.family == "wgmma" else f"{shape}.row.col.{c}.{a}.{b}.{c}"

    @property
    def selectors(self) -> range:
        """The values that a sparse instruction's last immediate may have."""
        return range(1 if self.instruction.a.bits == 8 else 2)

    @property
    def words(self) -> int:
        """How many registers of each thread hold the accumulator."""
        it = self.instruction
        return it.m * it.n * it.c.bytes // 4 // it.threads

    @property
    def immediates(self) -> str:
        """WGMMA's last operands: floats take a sign for each side, and 16-bit floats a transposition too."""
        it = self.instruction
        values = [1, 1] if it.a.is_float else []
        if it.a.bits == 16:
            values += [it.transposed_b] if it.a_in_registers else [it.transposed_a, it.transposed_b]
        elif it.transposed_a or it.transposed_b:
            raise ValueError(f"WGMMA cannot transpose {it.a} operands")
        return "".join(f", {value:d}" for value in values)


def matrix_wrappers(instructions: Iterable[MatrixInstruction], has_ampere_mma: bool = True) -> str:
    wrappers = [_Wrapper(instruction) for instruction in dict.fromkeys(instructions) if not instruction.is_amd]
    return render("matrix.h.j2", wrappers=wrappers, has_ampere_mma=has_ampere_mma) if wrappers else ""
