"""What the compiler decided about a gemm."""

from typing import Literal

from pytile.ir.dtypes import DType
from pytile.ir.records import record


@record()
class MatrixInstruction:
    """One shape of tensor-core instruction. float32 operands are multiplied as TF32."""

    family: Literal["mma", "wgmma"]
    m: int
    n: int
    k: int
    a: DType
    b: DType
    c: DType
    # The rest is for WGMMA alone. An operand is transposed when M or N, not K, runs along its rows.
    a_in_registers: bool = False
    transposed_a: bool = False
    transposed_b: bool = False

    @property
    def threads(self) -> int:
        return 128 if self.family == "wgmma" else 32


@record()
class GemmPlan:
    """Warps take the accumulator's rows in turns of 16, and its columns in blocks. Any left over repeat the work."""

    instruction: MatrixInstruction
    row_warps: int
    column_warps: int
