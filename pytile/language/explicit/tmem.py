"""sm_100a's gemms in tensor memory, which run beside the threads until the author waits on an mbarrier."""

import math
from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir import tmem
from pytile.ir.expressions import ZERO, Address, Expr, all_of, binary, static
from pytile.ir.statements import Gemm, Invoke
from pytile.language.control.loops import distributed
from pytile.language.core.arrays import Array, static_shape
from pytile.language.core.guards import require
from pytile.language.core.hints import Hints, check_wg_wait, read_annotations
from pytile.language.core.mbarriers import Barrier, emit_per_thread
from pytile.language.core.operands import as_array
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Scalar, index
from pytile.language.core.views import BufferView, Region, as_buffer, load, store
from pytile.language.explicit.barriers import refuse_two_cta, tcgen05_mma_arrive
from pytile.language.storage.views import reshape
from pytile.language.tiles.matmul import GemmWarpPolicy, checked_gemm
from pytile.language.tiles.scaled import checked_scaled_gemm, mma_gemm_blockscaled, with_scales
from pytile.language.tiles.staging import copied
from pytile.language.tiles.tmem_moves import check_matrix

_RUN, _RUN_COLUMNS = 128, 4  # the words of scales that one instruction copies, and the columns that they take


def tcgen05_gemm(
    A: Array,
    B: Array,
    C: Array,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    *,
    mbar: Barrier | None,
    use_2cta: bool = False,
    annotations: Hints = None,
) -> None:
    """The first thread of the range starts a T.gemm into tensor memory. `A` is shared, or in tensor memory too.

    `mbar` gets one arrival when it has ended, and so have all that the range started before it.
    """
    read_annotations(annotations)
    refuse_two_cta(use_2cta)
    _start(checked_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, ("tmem",)), mbar)


def tcgen05_gemm_blockscaled(
    A: Array,
    B: Array,
    C: Array,
    SFA_tmem: Array,
    SFB_tmem: Array,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: Scalar = False,
    wg_wait: int = 0,
    mbar: Barrier | None = None,
    *,
    k_start: Index,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
) -> None:
    """T.tcgen05_gemm with the operands of T.mma_gemm_blockscaled, and scales that T.tcgen05_cp_warpx4 has spread.

    An array of scales holds one or more words for each line, and `k_start` counts round and round them.
    """
    check_wg_wait(wg_wait)
    refuse_two_cta(use_2cta)
    stmt = checked_scaled_gemm(
        A, B, as_array(C, "C"), transpose_A, transpose_B, GemmWarpPolicy.Square, clear_accum, "tmem"
    )
    scales = [_scale_array(it) for it in (SFA_tmem, SFB_tmem)]
    _start(with_scales(stmt, scales, (sf_a_granularity_k, sf_b_granularity_k), k_start, _from_tmem), mbar)


def gemm_blockscaled(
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
    mbar: Barrier | None = None,
    use_2cta: bool = False,
    sf_layout: str | None = None,
    annotations: Hints = None,
) -> None:
    """T.mma_gemm_blockscaled or, if `C` is in tensor memory, a T.tcgen05_gemm_blockscaled that the compiler awaits."""
    given = read_annotations(annotations, "sf_layout")
    sf_layout = sf_layout or given.get("sf_layout")
    refuse_two_cta(use_2cta)
    options = transpose_A, transpose_B, policy, clear_accum
    a_span, b_span = sf_a_granularity_k, sf_b_granularity_k
    if as_array(C, "C").storage.scope != "tmem":
        mma_gemm_blockscaled(
            A, B, C, SFA, SFB, *options,
            k_start=k_start, sf_a_granularity_k=a_span, sf_b_granularity_k=b_span, sf_layout=sf_layout,
        )  # fmt: skip
        return
    stmt, scales = checked_scaled_gemm(A, B, C, *options, "tmem"), [_scale_array(it) for it in (SFA, SFB)]
    current().emit(with_scales(stmt, scales, (a_span, b_span), k_start, _from_tmem))
    if mbar is not None:
        tcgen05_mma_arrive(mbar)


def _start(stmt: Gemm, mbar: Barrier | None) -> None:
    current().emit(replace(stmt, by_hand=True))
    if mbar is not None:
        tcgen05_mma_arrive(mbar)


def _scale_array(given: Array) -> Array:
    array = as_array(given, "an array of scales")
    if array.storage.scope != "tmem" or array.storage.dtype.bits != 32 or array.storage.static_shape[-2] != tmem.LANES:
        raise CompileError(
            f"`{array.name}` cannot hold scales", f'allocate it as T.alloc_tmem(({tmem.LANES}, n), "uint32")'
        )
    check_matrix(array.region, 4 * _RUN_COLUMNS)
    return array


def _from_tmem(array: Array, lines: int, line: Expr, number: Expr) -> Expr:
    if (columns := static(array.region.extents[-1])) % tmem.scale_columns(lines):
        raise CompileError(
            f"`{array.name}` has {columns} columns, which is not a word for each of {lines} lines",
            f"give it a multiple of {tmem.scale_columns(lines)}",
        )
    return tmem.scales_from(array.region.in_buffer(), lines, line, number)


def tcgen05_cp_warpx4(smem_src: Array, tmem_dst: Array, tmem_col_offset: Index = 0, *, use_2cta: bool = False) -> None:
    """The first thread of the range starts to copy scales to tensor memory, in order with its T.tcgen05_gemm.

    Each run of 128 words, as T.tcgen05_sf_warp_transpose leaves it, fills four columns.
    """
    refuse_two_cta(use_2cta)
    runs, source, whole = _runs(smem_src), smem_src.region, _scale_array(tmem_dst).region.in_buffer()
    inner = slice(source.axes[0] + 1, None)
    if isinstance(source.buffer, BufferView) or source.extents[inner] != source.buffer.shape[inner]:
        raise CompileError(
            f"these scales do not lie side by side in `{smem_src.name}`", "copy whole rows of a plain array"
        )
    first = whole.origin[-1] + current().pin(index(tmem_col_offset), "column")
    target = Region(whole.buffer, (*whole.origin[:-1], first), (*whole.extents[:-1], index(runs * _RUN_COLUMNS)))
    check_matrix(target, 4 * _RUN_COLUMNS)
    fits = all_of(first >= whole.origin[-1], first + runs * _RUN_COLUMNS <= whole.origin[-1] + whole.extents[-1])
    require(fits, f"{runs * _RUN} words of scales do not fit in `{tmem_dst.name}`, at {_RUN_COLUMNS} columns to {_RUN}")
    start = sum((at * pitch for at, pitch in zip(source.origin, source.buffer.pitches, strict=True)), ZERO)
    require(binary("==", start % 4, 0), f"these scales must start on a multiple of 4 words of `{smem_src.name}`")
    addresses = Address(whole.buffer, target.origin), Address(as_buffer(source.buffer), source.origin)
    emit_per_thread(Invoke("spread_scales", addresses, (runs,), by_leader=True))


def tcgen05_sf_warp_transpose(smem_src: Array) -> None:
    """Reorders each run of 128 words in shared memory, one for each line, from 4 x 32 to 32 x 4."""
    runs = _runs(smem_src)
    held = copied(reshape(smem_src, (runs, 4, 32)), smem_src.storage.dtype, "local.fragment").region.buffer
    target = reshape(smem_src, (runs, 32, 4)).region.buffer
    with distributed(held.shape) as (run, group, line):
        store(target, (run, line, group), load(held, (run, group, line)))


def _runs(scales: Array) -> int:
    count = math.prod(static_shape(as_array(scales, "an array of scales"), "an array of scales"))
    if scales.storage.scope != "shared" or scales.storage.dtype.bits != 32 or count % _RUN or not count:
        raise CompileError(
            f"`{scales.name}` is not whole runs of {_RUN} words in shared memory", "pack each four scales in a uint32"
        )
    return count // _RUN


def deallocate_tmem(tmem: Array) -> None:
    """Changes nothing: a block keeps its tensor memory until it ends."""


def tcgen05_before_thread_sync() -> None:
    """Changes nothing: every operation on tensor memory has both of its fences."""


tcgen05_after_thread_sync = tcgen05_before_thread_sync
