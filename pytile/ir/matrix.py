"""What the compiler decided about a gemm."""

from typing import Literal

from pytile.ir.dtypes import DType
from pytile.ir.records import record


@record()
class MatrixInstruction:
    """One shape of tensor-core instruction. NVIDIA's multiply float32 operands as TF32."""

    family: Literal["mma", "wgmma", "mfma", "wmma"]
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
        return {"wgmma": 128, "mfma": 64}.get(self.family, 32)

    @property
    def is_amd(self) -> bool:
        return self.family in ("mfma", "wmma")


@record()
class GemmPlan:
    """Warps take the accumulator's rows in turns of 16, and its columns in blocks. Any left over repeat the work."""

    instruction: MatrixInstruction
    row_warps: int
    column_warps: int
