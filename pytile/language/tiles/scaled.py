"""Block-scaled GEMMs, of fp8 or fp4 matrices that have a scale for each block of elements along K."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir import dtypes, tmem
from pytile.ir.dtypes import FLOAT4_E2M1, INT32, UINT32
from pytile.ir.expressions import ZERO, Expr, Lambda, Var, View, all_of, cast
from pytile.ir.statements import Gemm
from pytile.language.core.arrays import Array
from pytile.language.core.bits import bits_of
from pytile.language.core.guards import require
from pytile.language.core.operands import as_array
from pytile.language.core.promotion import operate
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Scalar, index, static_int
from pytile.language.core.views import BufferView, load
from pytile.language.tiles.matmul import GemmWarpPolicy, accumulator, checked_gemm, matrix_shape
from pytile.language.tiles.moves import units_of
from pytile.language.tiles.staging import copied, in_memory, ordinary

# From a scale array, its number of lines, one line, and the number of a scale along K, to a word that starts with it.
Reading = Callable[[Array, int, Expr, Expr], Expr]

_FLOAT8 = (dtypes.FLOAT8_E4M3, dtypes.FLOAT8_E5M2)
_STEP_BYTES = 32


def mma_gemm_blockscaled(
    A: Array,
    B: Array,
    C: Array,
    SFA: Array,
    SFB: Array,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    *,
    k_start: Index,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    sf_layout: str | None = None,
) -> None:
    """T.gemm of fp4 or fp8 tiles in shared memory, each row of A and column of B times a scale for every so many of K.

    fp4 takes e4m3 scales for each 16 (NVFP4) or e8m0 for each 32 (MXFP4), and fp8 e8m0 for each multiple of 32 (MXFP8).
    Four scales make a 32-bit word. With the layout "rowmajor", `SFA` and `SFB` have a row of words for each line, and
    the tiles start `k_start` elements along it. With "blockscaled_chunk_kmajor" they hold just the tiles' own words.
    """
    if sf_layout not in (None, "rowmajor", "blockscaled_chunk_kmajor"):
        raise CompileError(f"there is no sf_layout {sf_layout!r}", 'choose "rowmajor" or "blockscaled_chunk_kmajor"')
    is_chunked = sf_layout == "blockscaled_chunk_kmajor"
    scales = [in_memory(as_array(it, "an array of scales")) for it in (SFA, SFB)]
    with accumulator(C) as result:
        stmt = checked_scaled_gemm(A, B, result, transpose_A, transpose_B, policy, clear_accum, "fragment")
        granularities = sf_a_granularity_k, sf_b_granularity_k
        reading = _from_chunks if is_chunked else _from_rows
        current().emit(with_scales(stmt, scales, granularities, 0 if is_chunked else k_start, reading))


def checked_scaled_gemm(
    A: Array,
    B: Array,
    C: Array,
    transpose_A: bool,
    transpose_B: bool,
    policy: GemmWarpPolicy,
    clear_accum: Scalar,
    result_scope: str,
) -> Gemm:
    """The checked statement, which still lacks its scales. fp4 operands become their bytes."""
    for name, operand in (("A", A), ("B", B)):
        matrix_shape(operand, name, ("shared",))
    a, b = A.storage.dtype, B.storage.dtype
    if not (a == b == FLOAT4_E2M1 or (a in _FLOAT8 and b in _FLOAT8)) or C.storage.dtype != dtypes.FLOAT32:
        raise CompileError(
            f"a block-scaled gemm cannot multiply {a} by {b} into {C.storage.dtype}",
            "make both operands float4_e2m1fn, or both fp8, and C float32",
        )
    if a == FLOAT4_E2M1 and (transpose_A or not transpose_B):
        raise CompileError("fp4 operands must have K along their rows", "store B as N x K, and pass transpose_B=True")
    if a != FLOAT4_E2M1:
        A, B = ordinary(A), ordinary(B)
    depth = matrix_shape(A, "A", ("shared",))[0 if transpose_A else 1]
    if depth % (step := _STEP_BYTES * 8 // a.bits):
        raise CompileError(f"K = {depth} is not a multiple of {step}", "pad the tiles with zeros")
    options = transpose_A, transpose_B, policy, clear_accum
    return checked_gemm(A, B, C, *options, (result_scope,), is_scaled=True, stored=_bytes)


def _bytes(operand: Array) -> View:
    if operand.storage.dtype in _FLOAT8:
        return operand.region.in_buffer()
    units = units_of(operand.region)
    if units and units.buffer.dtype == dtypes.UINT8 and not isinstance(units.buffer, BufferView):
        return units.in_buffer()
    return _bytes(copied(operand, FLOAT4_E2M1, "shared"))


def with_scales(
    stmt: Gemm, scales: Sequence[Array], granularities: Sequence[int], k_start: Index, reading: Reading
) -> Gemm:
    is_fp4 = stmt.a.buffer.dtype == dtypes.UINT8
    spans = [static_int(it, "the granularity of scales") for it in granularities]
    depth, start = (
        _STEP_BYTES * (2 if is_fp4 else 1),
        current().pin(cast(index(k_start, "`k_start`"), INT32), "k_start"),
    )
    if not (spans in ([16, 16], [32, 32]) if is_fp4 else all(span > 0 and span % depth == 0 for span in spans)):
        raise CompileError(
            f"these operands cannot have one scale for each {spans[0]} and {spans[1]} elements",
            "fp4 takes 16 on both sides or 32 on both, and fp8 any multiples of 32",
        )
    require(operate("==", start % depth, 0), f"`k_start` must be a multiple of {depth}")
    line, step = Var("line"), Var("step")

    def reader(array: Array, lines: int, span: int) -> Lambda:
        if array.storage.dtype not in (INT32, UINT32):
            raise CompileError(f"`{array.name}` holds {array.storage.dtype}", "pack each four scales in a uint32")
        word = reading(array, lines, line, (start + step * depth) // span)
        _check_length(array, lines, span, start, stmt.sizes[2] * (2 if is_fp4 else 1))
        return Lambda((line, step), word)

    readers = tuple(map(reader, scales, stmt.sizes, spans))
    return replace(stmt, scales=readers, scale_block=spans[0] if is_fp4 else depth)


def _check_length(array: Array, lines: int, span: int, start: Expr, depth: int) -> None:
    """Past a tensor's end scales are zero, as elements are. In tensor memory, `start` counts round and round."""
    view, words = array.region, array.region.extents[-1]
    if view.buffer.scope == "tmem":
        start, words = ZERO, words // tmem.scale_columns(lines)
    if view.buffer.scope != "global" or words != view.buffer.shape[-1]:
        fits = all_of(start >= 0, start + depth <= words * (4 * span))
        require(fits, f"`{array.name}` has too few words of scales for this gemm's {depth} elements along K")


def _from_rows(array: Array, lines: int, line: Expr, number: Expr) -> Expr:
    if (rows := matrix_shape(array, "scales", ("shared", "global"))[0]) != lines:
        raise CompileError(f"`{array.name}` has scales for {rows} lines, not {lines}", "give it a row for each")
    return _from_byte(load(array.region.buffer, array.region.in_matrix(line, number // 4)), number)


def _from_chunks(array: Array, lines: int, line: Expr, number: Expr) -> Expr:
    """A word of every line, with those 32 apart side by side, and then the next."""
    rows, columns = matrix_shape(array, "scales", ("shared", "global"))
    if lines % 32 or rows != lines:
        raise CompileError(
            f"`{array.name}` has {rows} rows, and the tile {lines} lines", "make both the same multiple of 32"
        )
    place = number // 4 * lines + line % 32 * (lines // 32) + line // 32
    return _from_byte(load(array.region.buffer, array.region.in_matrix(place // columns, place % columns)), number)


def _from_byte(word: Expr, number: Expr) -> Expr:
    return operate(">>", bits_of(word, UINT32), cast(number % 4 * 8, UINT32))
