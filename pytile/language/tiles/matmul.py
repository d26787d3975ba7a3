"""T.gemm, and the checks that every kind of gemm shares."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import Literal

from pytile.errors import CompileError
from pytile.ir import dtypes
from pytile.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from pytile.ir.expressions import View, static
from pytile.ir.statements import Gemm
from pytile.language.core.arrays import Array, Element, static_shape
from pytile.language.core.hints import Hints, check_wg_wait, read_annotations
from pytile.language.core.mbarriers import Barrier, arrive_after_gemms
from pytile.language.core.operands import as_array, as_source
from pytile.language.core.promotion import negation
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import current
from pytile.language.core.values import Scalar, condition
from pytile.language.tiles.copies import copy
from pytile.language.tiles.staging import ordinary
from pytile.language.tiles.tmem_moves import check_matrix


class GemmWarpPolicy(IntEnum):
    """How a gemm prefers to split its result among warps. It never changes the result."""

    Square = 0
    FullRow = 1
    FullCol = 2


_SPLITS: tuple[Literal["square", "rows", "columns"], ...] = ("square", "rows", "columns")
# Each holds every value of the format that it stands in for.
_MULTIPLIED_AS = {
    dtypes.INT4: dtypes.INT8,
    dtypes.UINT4: dtypes.UINT8,
    dtypes.FLOAT4_E2M1: dtypes.FLOAT8_E4M3,
    dtypes.FLOAT8_E8M0: BFLOAT16,
}


def gemm(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    k_pack: int | Barrier | None = 1,
    wg_wait: int | Hints = 0,
    *,
    mbar: Barrier | None = None,
    annotations: Hints = None,
) -> None:
    """Adds `A @ B` to the fragment `C`, or overwrites it where `clear_accum` holds.

    `A` and `B` are shared buffers or fragments. A transpose flag says that one is stored the other way round.
    `k_pack` and `wg_wait` are hints: the result is always complete when a later statement reads it.
    `C` may also be in tensor memory, and then `A` too; `mbar` then gets one arrival.
    """
    if isinstance(k_pack, Array | Element):  # TileLang's CUDA dialect has `mbar` and `annotations` in these positions
        mbar = k_pack
    if wg_wait is None or isinstance(wg_wait, Mapping):
        annotations, wg_wait = wg_wait or annotations, 0
    read_annotations(annotations)
    check_wg_wait(wg_wait)
    operands = _widened(as_array(as_source(A), "T.gemm's A"), as_array(as_source(B), "T.gemm's B"))
    with accumulator(C) as result:
        stmt = checked_gemm(*operands, result, transpose_A, transpose_B, policy, clear_accum)
        current().emit(stmt)
    if mbar is not None:
        if not stmt.is_tcgen05:
            raise CompileError("only a gemm into tensor memory arrives on `mbar`", "leave it out, and the wait for it")
        arrive_after_gemms(mbar)


@contextmanager
def accumulator(C: Tile) -> Iterator[Array]:
    """`C` or, if it is a view, a buffer that stands in for it and is copied back."""
    result = ordinary(as_array(C, "T.gemm's C"))
    yield result
    if result is not C:
        copy(result, C)


def _widened(A: Array, B: Array) -> tuple[Array, Array]:
    a, b = (ordinary(it, _MULTIPLIED_AS.get(it.storage.dtype, it.storage.dtype)) for it in (A, B))
    return a, b


def checked_gemm(
    A: Array,
    B: Array,
    C: Array,
    transpose_A: bool,
    transpose_B: bool,
    policy: GemmWarpPolicy,
    clear_accum: Scalar,
    results: tuple[str, ...] = ("fragment", "tmem"),
    is_sparse: bool = False,
    is_scaled: bool = False,
    stored: Callable[[Array], View] = lambda operand: operand.region.in_buffer(),
) -> Gemm:
    """The checked statement, for a `C` in one of the `results` scopes. Whoever adds scales checks the dtypes.

    `stored` gives what the statement reads for `A` or `B`.
    """
    rows, columns = matrix_shape(C, "C", results)
    in_tmem = C.storage.scope == "tmem"
    m, k = matrix_shape(A, "A", ("shared", "tmem" if in_tmem else "fragment"))[:: -1 if transpose_A else 1]
    depth, n = matrix_shape(B, "B", ("shared",) if in_tmem else ("shared", "fragment"))[:: -1 if transpose_B else 1]
    if transpose_A and A.storage.scope == "tmem":
        raise CompileError(f"`{A.name}` is in tensor memory, so it cannot be transposed", "keep it in shared memory")
    k *= 2 if is_sparse else 1
    if k != depth or (m, n) != (rows, columns):
        raise CompileError(
            f"T.gemm cannot multiply {'a sparse ' * is_sparse}{m} x {k} by {depth} x {n} into {rows} x {columns}",
            "A is M x K, B is K x N and C is M x N; for a B stored as N x K, pass transpose_B=True",
        )
    if C.storage in (A.storage, B.storage):
        raise CompileError(f"`{C.name}` is both an operand and the result of T.gemm", "copy it to another buffer first")
    if not is_scaled:
        _check_dtypes(A.storage.dtype, B.storage.dtype, C.storage.dtype)
    accumulate = current().pin(negation(condition(clear_accum)), "accumulate")
    split = _SPLITS[GemmWarpPolicy(policy)]
    return Gemm(stored(A), stored(B), C.region.in_buffer(), bool(transpose_A), bool(transpose_B), accumulate, split)


def matrix_shape(operand: Array, name: str, scopes: tuple[str, ...]) -> tuple[int, ...]:
    role = f"T.gemm's {name}"
    shape = static_shape(as_array(operand, role), role)
    if operand.storage.scope not in scopes:
        raise CompileError(
            f"{role} must be a {' or '.join(scopes)} buffer, but `{operand.name}` is {operand.storage.scope}",
            f"allocate one with T.alloc_{scopes[0]}, and move the data with T.copy",
        )
    extents = tuple(map(static, operand.region.extents))
    if len(extents) < 2 or any(extent != 1 for extent in extents[:-2]) or 0 in extents:
        raise CompileError(
            f"{role} has shape {shape}, but must be a matrix in the last two axes of `{operand.name}`",
            "fix each leading axis with an index, as in `A[stage, :, :]`",
        )
    if operand.storage.scope == "tmem":
        check_matrix(operand.region)
    return extents[-2:]


def _check_dtypes(a: DType, b: DType, c: DType) -> None:
    if a != b and not (a.bits == b.bits == 8 and a.is_float and b.is_float):
        raise CompileError(
            f"T.gemm cannot multiply {a} by {b}", "convert one by copying it to a buffer of the other's dtype"
        )
    if a.is_float:
        accumulators = [a] if a.bits >= 32 else [FLOAT32] if a == BFLOAT16 else [FLOAT32, FLOAT16]
    elif a.is_integer and a.bits == 8:
        accumulators = [INT32]
    else:
        raise CompileError(f"T.gemm cannot multiply {a}", "use a float or an 8-bit integer")
    if c not in accumulators:
        raise CompileError(f"T.gemm cannot add products of {a} into {c}", f"make C {' or '.join(accumulators)}")
