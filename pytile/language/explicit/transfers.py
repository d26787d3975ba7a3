"""Work that runs beside the threads until the author waits for it: TMA, cp.async and WGMMA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir.dtypes import INT32
from pytile.ir.expressions import ONE, TRUE, ZERO, Address, Const, View, all_of, cast, product
from pytile.ir.statements import AsyncCopy, AsyncUnit, Copy, Invoke, Parallel, Stmt, TmaCopy, Wait
from pytile.ir.walk import map_blocks
from pytile.language.core.arrays import Array, Element, static_shape
from pytile.language.core.dtypes import DTypeLike, ir_dtype
from pytile.language.core.guards import require
from pytile.language.core.hints import Hints, read_annotations
from pytile.language.core.mbarriers import Barrier, barrier_view, emit_per_thread
from pytile.language.core.operands import as_array, as_place
from pytile.language.core.promotion import convert, reinterpreted, select
from pytile.language.core.raw_pointers import RawPointer
from pytile.language.core.trace import LoopLayout, current
from pytile.language.core.values import Index, Scalar, Value, condition, static_int
from pytile.language.core.views import PointerView, Region, as_buffer, resolved
from pytile.language.explicit.clusters import get_cluster_size
from pytile.language.tiles.copies import Operand, copy, paired
from pytile.language.tiles.matmul import GemmWarpPolicy, checked_gemm

_CP_ASYNC_BYTES = (4, 8, 16)


def tma_copy(
    src: Operand,
    dst: Operand,
    *,
    barrier: Barrier | None = None,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Hints = None,
) -> None:
    """The first thread of the range starts a copy between global and shared memory, with the operands of T.copy.

    A load announces its bytes to `barrier`, but neither arrives nor waits. T.tma_store_wait completes a store.
    The blocks in `cluster_mask` share one load, which the first of them starts; any other block makes its own.
    With `leader_scope_threads`, the first of every so many threads starts a copy.
    """
    given = read_annotations(annotations, "barrier", "cluster_mask", "leader_scope_threads")
    barrier, cluster_mask = (
        given.get("barrier") if barrier is None else barrier,
        given.get("cluster_mask", cluster_mask),
    )
    leader_scope_threads = given.get("leader_scope_threads", leader_scope_threads)
    source, target = _between_memories(src, dst, "T.tma_copy")
    if (source.buffer.scope == "global") != (barrier is not None):
        raise CompileError(
            "a TMA load needs a barrier, and a store takes none",
            "pass `barrier=` and wait on it for a load, and call T.tma_store_wait after a store",
        )
    step = 0 if leader_scope_threads is None else static_int(leader_scope_threads, "`leader_scope_threads`")
    if step < 0:
        raise CompileError(f"one of {step} threads cannot be elected", "pass a count of threads, such as 32")
    mask = None if cluster_mask is None else checked_mask(cluster_mask, source)
    multicast = Const(mask) if mask and mask.bit_count() > 1 else None
    signal = None if barrier is None else barrier_view(barrier)
    if ZERO not in target.extents:
        sides = _in_memory(source), _in_memory(target)
        emit_per_thread(TmaCopy(*sides, barrier=signal, by_hand=True, leader_step=step, multicast=multicast))


def checked_mask(cluster_mask: int, source: Region) -> int:
    mask = static_int(cluster_mask, "`cluster_mask`")
    if source.buffer.scope != "global" or not 0 < mask < 1 << get_cluster_size():
        raise CompileError(
            f"this copy cannot have cluster_mask={mask:#b} in a cluster of {get_cluster_size()}",
            "only a load in a T.ClusterKernel takes one, with a bit for each block that gets the data",
        )
    return mask


def tma_gather4(
    src: Array,
    dst: Array,
    col: Index,
    rows: Sequence[Index],
    *,
    barrier: Barrier,
    swizzle: object = None,
    eviction_policy: str | None = None,
    annotations: Hints = None,
) -> None:
    """Each thread that gets here starts TMA loads of four rows of a matrix, from column `col`, into a shared tile.

    Unlike T.tma_copy, it leaves announcing the bytes to the author. They are T.tma_gather4_bytes.
    """
    read_annotations(annotations)
    signal = barrier_view(barrier)
    for row, tile_row in _four_rows(src, dst, col, rows):
        emit_per_thread(TmaCopy(row, tile_row, barrier=signal, by_hand=True, leader_step=1, is_expected=True))


def tma_scatter4(
    src: Array,
    dst: Array,
    col: Index,
    rows: Sequence[Index],
    *,
    swizzle: object = None,
    eviction_policy: str | None = None,
    annotations: Hints = None,
) -> None:
    """The reverse of T.tma_gather4, which T.tma_store_wait completes."""
    read_annotations(annotations)
    for row, tile_row in _four_rows(dst, src, col, rows):
        emit_per_thread(TmaCopy(tile_row, row, by_hand=True, leader_step=1))


def tma_gather4_bytes(K_box: int, dtype: DTypeLike) -> int:
    """The size of four rows of `K_box` elements."""
    return 4 * K_box * ir_dtype(dtype).width // 8


def _four_rows(matrix: Array, tile: Array, col: Index, rows: Sequence[Index]) -> list[tuple[View, View]]:
    scopes = as_array(matrix, "the matrix").storage.scope, as_array(tile, "the tile").storage.scope
    shape = static_shape(tile, "the tile")
    if scopes != ("global", "shared") or (len(matrix.shape), len(shape), len(rows)) != (2, 2, 4) or shape[0] != 4:
        raise CompileError(
            f"{len(rows)} rows of `{matrix.name}` cannot be paired with `{tile.name}`, of shape {shape}",
            "give four rows of a global matrix, and a shared tile of shape (4, columns)",
        )
    pairs = (paired(matrix[row, col], tile[n, :]) for n, row in enumerate(rows))
    return [(_in_memory(row), tile_row.in_buffer()) for row, tile_row in pairs]


def _between_memories(src: Operand, dst: Operand, name: str) -> tuple[Region, Region]:
    if not isinstance(src, Array) and not isinstance(dst, Array):
        raise CompileError(f"{name} cannot tell how much to copy", "make one side a buffer or a slice")
    source, target = paired(src, dst)
    if {source.buffer.scope, target.buffer.scope} != {"global", "shared"}:
        raise CompileError(
            f"{name} cannot copy from {source.buffer.scope} to {target.buffer.scope} memory",
            "one side must be global and the other shared; T.copy takes any",
        )
    return source, target


def _in_memory(view: Region) -> View:
    """A box of a tensor at an address has no descriptor, so it must be one run of bytes."""
    tensor, facts = view.buffer, current().facts
    if not isinstance(tensor, PointerView):
        return view.in_buffer()
    spans = [*(view.extents[axis] * tensor.pitches[axis] for axis in view.axes[1:]), ONE]
    if any(facts.constant(tensor.pitches[axis] - span) != 0 for axis, span in zip(view.axes, spans, strict=False)):
        raise CompileError(
            f"`{tensor.name}` is opened from a pointer, so TMA can copy only a contiguous slice of it",
            "copy whole rows, or one row at a time, or pass the tensor as a parameter",
        )
    memory, start, starts_inside = resolved(tensor, view.origin)
    ends_inside = resolved(tensor, view.at(tuple(extent - 1 for extent in view.shape)))[2]
    require(all_of(starts_inside, ends_inside), f"a bulk copy must stay within the bounds of {tensor.name}")
    return View(as_buffer(memory), start, (facts.simplify(cast(product(view.extents), INT32)),))


def tma_store_arrive() -> None:
    """Commits a group of TMA stores. Each store has committed itself, so this group is empty, but waits count it."""
    emit_per_thread(Invoke("tma_store_commit"))


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Waits until all but this thread's `count` newest stores have read their tiles or, unless `read`, have landed."""
    _wait("tma_store", count, written=not read)


def ptx_cp_async(
    dst_access_ptr: RawPointer, src_access_ptr: RawPointer, num_elems: int, predicate: Scalar | None = None
) -> None:
    """Each thread starts a copy of 4, 8 or 16 aligned bytes, counted in elements, between two T.access_ptr.

    Where the predicate fails, or outside the tensor, it writes zeros. Fewer bytes are copied at once, with no cp.async.
    """
    target, source, count = _pointer(dst_access_ptr), _pointer(src_access_ptr), static_int(num_elems, "`num_elems`")
    dtype, wanted = source.storage.dtype, TRUE if predicate is None else condition(predicate)
    if (source.storage.scope, target.storage.scope) != ("global", "shared"):
        raise CompileError("cp.async copies only from global to shared memory", "give the destination first")
    if dtype.width != target.storage.dtype.width:
        raise CompileError(f"cp.async cannot convert {dtype} to {target.storage.dtype}", "use T.copy")
    size = count * dtype.width / 8
    if size in _CP_ASYNC_BYTES:
        src, dst = (_run_at(pointer.address, int(size)) for pointer in (source, target))
        current().emit(AsyncCopy(src, dst, all_of(wanted, source.inside)))
    elif 0 < size < min(_CP_ASYNC_BYTES):  # as in the body of a T.vectorized loop
        for step in range(count):
            read, written = (Element(it.storage, it.at).after(step) for it in (source, target))
            written.store(Value(reinterpreted(select(wanted, read.expr, convert(0, dtype)), target.storage.dtype)))
    else:
        raise CompileError(f"cp.async moves 4, 8 or 16 bytes, not {count} of {dtype}", "count elements, not bytes")


def _pointer(value: object) -> RawPointer:
    if not isinstance(value, RawPointer) or not value.address.indices:
        raise CompileError(f"a pointer is needed here, not {value!r}", 'write T.access_ptr(A[i, j], "r")')
    return value


def _run_at(start: Address, size: int) -> View:
    return View(
        start.buffer, start.indices, (*[ONE] * (len(start.indices) - 1), Const(size // start.buffer.dtype.bytes))
    )


def async_copy(
    src: Operand,
    dst: Operand,
    *,
    coalesced_width: int | None = None,
    annotations: Hints = None,
    loop_layout: LoopLayout | None = None,
) -> None:
    """Starts a T.copy from global to shared memory as one group of cp.async, which T.ptx_wait_group completes."""
    src, dst = as_place(src), as_place(dst)
    is_one_element = isinstance(src, Element) and isinstance(dst, Element)  # which T.copy moves at once
    if not is_one_element and _between_memories(src, dst, "T.async_copy")[0].buffer.scope != "global":
        raise CompileError("cp.async copies only from global to shared memory", "use T.tma_copy or T.copy")
    body = current().scope.body
    before = len(body)
    copy(src, dst, coalesced_width=coalesced_width, disable_tma=True, annotations=annotations, loop_layout=loop_layout)
    body[before:] = map(_left_running, body[before:])
    ptx_commit_group()


def _left_running(stmt: Stmt) -> Stmt:
    if isinstance(stmt, Copy | Parallel):
        return replace(stmt, deferred=True, by_hand=True)
    return map_blocks(stmt, lambda block: tuple(map(_left_running, block)))


def ptx_commit_group() -> None:
    """Makes one group of the cp.async that this thread has started since the last."""
    emit_per_thread(Invoke("cp_async_commit"))


def ptx_wait_group(num: int = 0) -> None:
    """Waits until all but this thread's `num` newest groups of cp.async have landed."""
    _wait("cp_async", num)


def wgmma_gemm(
    A: Array,
    B: Array,
    C: Array,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Scalar = False,
    annotations: Hints = None,
) -> None:
    """Starts a T.gemm as one group of WGMMA. Until T.wait_wgmma, only another such call may use `C`."""
    read_annotations(annotations)
    stmt = checked_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, ("fragment",))
    current().emit(replace(stmt, by_hand=True))


def warpgroup_arrive() -> None:
    """Changes nothing: T.wgmma_gemm has its own `wgmma.fence`."""


def warpgroup_commit_batch() -> None:
    """Commits a group of WGMMA. Each T.wgmma_gemm has committed itself, so this group is empty, but waits count it."""
    emit_per_thread(Invoke("wgmma_commit"))


def wait_wgmma(id: int) -> None:
    """Waits until all but the `id` newest T.wgmma_gemm have ended."""
    _wait("wgmma", id)


def warpgroup_wait(num_mma: int) -> None:
    """The same as T.wait_wgmma."""
    wait_wgmma(num_mma)


def warpgroup_fence_operand(
    buffer_or_ptr: object, offset: object = 0, num_regs: object = None, dtype: object = None
) -> None:
    """Changes nothing: T.wgmma_gemm and T.wait_wgmma keep uses of their registers in place by themselves."""


def _wait(unit: AsyncUnit, count: int, written: bool = False) -> None:
    if (pending := static_int(count, "the number of groups left running")) < 0:
        raise CompileError(f"{pending} groups cannot be left running", "pass 0 to wait for all of them")
    emit_per_thread(Wait(unit, pending, written=written))
