"""GEMMs with a 2:4 sparse A."""

from collections.abc import Mapping
from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir.dtypes import UINT16
from pytile.ir.expressions import Expr, Lambda, Var, cast
from pytile.ir.statements import Gemm
from pytile.language.core.arrays import Array
from pytile.language.core.bits import bits_of, joined
from pytile.language.core.hints import Hints, read_annotations
from pytile.language.core.operands import as_array
from pytile.language.core.promotion import operate
from pytile.language.core.trace import current
from pytile.language.core.values import Scalar
from pytile.language.core.views import load
from pytile.language.tiles.matmul import GemmWarpPolicy, accumulator, checked_gemm, matrix_shape
from pytile.language.tiles.staging import in_memory, ordinary


def gemm_sp(
    A_sparse: Array,
    E: Array,
    B: Array,
    C: Array,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    k_pack: int = 1,
    wg_wait: int | Hints = 0,
    annotations: Hints = None,
) -> None:
    """T.gemm for an A that keeps two of every four elements of each row, or in float32 one of every two.

    `A_sparse` holds those, and the integers of `E` four bits for each group, the lowest first: two rising places of
    two bits each. In float32 they are 0b0100 for the first element and 0b1110 for the second.
    """
    read_annotations(wg_wait if isinstance(wg_wait, Mapping) else annotations)  # its position in TileLang 0.1.16
    a, b = ordinary(as_array(A_sparse, "T.gemm_sp's A")), ordinary(as_array(B, "T.gemm_sp's B"))
    with accumulator(C) as result:
        current().emit(_sparse_gemm(a, E, b, result, transpose_A, transpose_E, transpose_B, policy, clear_accum))


def wgmma_gemm_sp(
    A_sparse: Array,
    E: Array,
    B: Array,
    C: Array,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    annotations: Hints = None,
) -> None:
    """Starts a T.gemm_sp as one group of WGMMA, which T.wait_wgmma completes."""
    read_annotations(annotations)
    stmt = _sparse_gemm(A_sparse, E, B, C, transpose_A, transpose_E, transpose_B, policy, clear_accum)
    current().emit(replace(stmt, by_hand=True))


def _sparse_gemm(
    A: Array,
    E: Array,
    B: Array,
    C: Array,
    transpose_A: bool,
    transpose_E: bool,
    transpose_B: bool,
    policy: GemmWarpPolicy,
    clear_accum: Scalar,
) -> Gemm:
    stmt = checked_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, ("fragment",), is_sparse=True)
    E = in_memory(as_array(E, "T.gemm_sp's E"))
    (m, _, k), dtype = stmt.sizes, E.storage.dtype
    rows, columns = matrix_shape(E, "E", ("shared", "global"))[:: -1 if transpose_E else 1]
    bits = k * (4 if A.storage.dtype.bits == 32 else 2)
    if not dtype.is_integer or dtype.bits < 8 or (rows, columns * dtype.bits) != (m, bits) or bits % 16:
        raise CompileError(
            f"{rows} x {columns} of {dtype} is not the metadata of this A, whose {m} rows need {bits} bits each",
            "give it integers with four bits for each group, and each row a multiple of 16 bits",
        )
    row, number = Var("row"), Var("n")

    def word(column: Expr) -> Expr:
        return load(E.region.buffer, E.region.in_matrix(row, column, transpose_E))

    if dtype.bits == 8:
        return replace(stmt, metadata=Lambda((row, number), joined([word(number * 2), word(number * 2 + 1)], UINT16)))
    count = dtype.bits // 16
    whole = bits_of(word(number // count), dtype)
    half = operate(">>", whole, cast(number % count * 16, whole.dtype))
    return replace(stmt, metadata=Lambda((row, number), cast(half, UINT16)))
