"""Every `tl::` function that an Invoke may call, with its effects. Passes ask this table, and match no names."""

from enum import StrEnum
from typing import Literal

from pytile.ir.records import record

# "overwrite" replaces every element of the buffer, and "signal" is an operation on an mbarrier or a counter.
# A "hint" only tells a cache of the address.
PointerUse = Literal["read", "write", "overwrite", "update", "signal", "hint"]


@record()
class Ordering:
    """What a statement promises about the accesses of other threads."""

    acquires: bool = False  # what others wrote may be visible only afterwards, so no later access may move above it
    releases: bool = False  # others may take it to mean that all before it is done, so nothing may sink below it
    crosses_blocks: bool = False  # it may wait for, or signal, another block or kernel


UNORDERED, ACQUIRE, RELEASE, BARRIER = Ordering(), Ordering(True), Ordering(False, True), Ordering(True, True)
GRID_BARRIER = Ordering(True, True, crosses_blocks=True)


class Awaited(StrEnum):
    MBARRIER = "an mbarrier"
    WGMMA = "WGMMA"
    CP_ASYNC = "cp.async"
    TMA_STORE = "a TMA store"
    WARPS = "other warps, at a barrier"
    BLOCKS = "other blocks, at a barrier"
    KERNEL = "the previous kernel"


@record()
class Intrinsic:
    pointers: tuple[PointerUse, ...] = ()  # for each argument that holds a pointer; the last stands for any more
    ordering: Ordering = UNORDERED
    deferred: bool = False  # its accesses are over only at a later wait
    by_proxy: bool = False  # they go through the async proxy
    takes_mask: bool = False  # of lanes, as its last argument
    shuffles: bool = False  # it gives another lane's operand
    prints: bool = False  # so it shows how many threads run it
    reaches_cluster: bool = False  # it writes to, or signals, another block's shared memory
    is_awaited: bool = False  # that block waits for it, and so cannot have exited
    follows_layout: bool = False  # it stays within 16 aligned bytes of each pointer, so any swizzle suits it
    reduces: bool = False  # it folds a fragment, by shuffles if need be
    counts_stages: bool = False  # it only steps a thread's place in a pipeline
    awaits: Awaited | None = None  # what it stalls for
    needs: str = ""  # a feature that some targets lack


def _each(names: str, intrinsic: Intrinsic) -> dict[str, Intrinsic]:
    return dict.fromkeys(names.split(), intrinsic)


_LOAD: tuple[PointerUse, ...] = ("write", "read", "signal")
_FROM_OTHER_BLOCKS = Ordering(acquires=True, crosses_blocks=True)
_GEMM: tuple[PointerUse, ...] = ("update", "read")

INTRINSICS: dict[str, Intrinsic] = {
    # Copies
    **_each("copy copy_or_zero store_matrices", Intrinsic(("write", "read"))),
    **_each("prefetch_l1 prefetchu_l1 prefetch_l2", Intrinsic(("hint",))),
    "copy_to_block": Intrinsic(("write", "read"), reaches_cluster=True, follows_layout=True),
    "send_to_block": Intrinsic(("write", "read", "signal"), reaches_cluster=True, is_awaited=True, follows_layout=True),
    "atomic_add_vector": Intrinsic(("update", "read")),
    "store_bits": Intrinsic(("write",)),
    "trade_pairs": Intrinsic(("overwrite", "read")),
    "store_subtile": Intrinsic(("write", "read"), deferred=True),  # it fences, and the TMA store after it is awaited
    "cp_async": Intrinsic(("write", "read"), deferred=True),
    **_each("tma_load im2col_load bulk_load", Intrinsic(_LOAD, deferred=True, by_proxy=True)),
    **_each(
        "tma_multicast im2col_multicast bulk_multicast",
        Intrinsic(_LOAD, deferred=True, by_proxy=True, reaches_cluster=True),
    ),
    **_each("tma_store bulk_store spread_scales", Intrinsic(("write", "read"), deferred=True, by_proxy=True)),
    **_each("tma_add bulk_add", Intrinsic(("update", "read"), deferred=True, by_proxy=True)),
    "cp_async_commit": Intrinsic(),
    "cp_async_wait": Intrinsic(awaits=Awaited.CP_ASYNC),
    "tma_store_wait": Intrinsic(awaits=Awaited.TMA_STORE),
    "tma_store_commit": Intrinsic(needs="TMA"),
    # Gemms, reductions and scans
    **_each("WarpGemm WaveGemm mfma mfma_scaled", Intrinsic(_GEMM)),
    "WarpgroupGemm": Intrinsic(_GEMM, deferred=True, by_proxy=True),
    "TmemGemm": Intrinsic(("read",), deferred=True, by_proxy=True),  # addresses in tensor memory are integers by then
    "TmemCopy": Intrinsic(("update",)),
    "wgmma_await": Intrinsic(("update",), awaits=Awaited.WGMMA),
    "wgmma_commit": Intrinsic(needs="WGMMA"),
    "Reduce": Intrinsic(("overwrite", "read"), reduces=True),
    **_each("CumSum2D CumMax2D", Intrinsic(("read", "write"))),
    # Warps
    **_each("shfl shfl_xor shfl_up shfl_down", Intrinsic(takes_mask=True, shuffles=True)),
    **_each("ballot match_any match_all", Intrinsic(takes_mask=True)),
    "warp_reduce": Intrinsic(),
    "sync_warp": Intrinsic(ordering=BARRIER, takes_mask=True),
    # Barriers and fences
    **_each("sync_block sync_threads sync_group", Intrinsic(("signal",), BARRIER, awaits=Awaited.WARPS)),
    **_each("arrive_threads arrive_group", Intrinsic(("signal",), RELEASE)),
    **_each("sync_cluster sync_cluster_relaxed sync_grid", Intrinsic(ordering=GRID_BARRIER, awaits=Awaited.BLOCKS)),
    "cluster_arrive": Intrinsic(ordering=Ordering(releases=True, crosses_blocks=True), needs="clusters"),
    "cluster_wait": Intrinsic(ordering=_FROM_OTHER_BLOCKS, awaits=Awaited.BLOCKS, needs="clusters"),
    "cluster_fence": Intrinsic(ordering=RELEASE),
    "barrier_init": Intrinsic(("write",), needs="mbarriers of this kind"),
    "barrier_expect": Intrinsic(("signal",)),
    **_each("barrier_wait barrier_wait_in_cluster", Intrinsic(("signal",), ACQUIRE, awaits=Awaited.MBARRIER)),
    **_each("barrier_arrive barrier_arrive_expect barrier_arrive_by_warp", Intrinsic(("signal",), RELEASE)),
    **_each("barrier_arrive_after_copies barrier_arrive_after_gemms", Intrinsic(("signal",), RELEASE)),
    "barrier_arrive_by_warp_after_gemms": Intrinsic(("signal",), RELEASE),
    "barrier_arrive_in": Intrinsic(("signal",), RELEASE, reaches_cluster=True),
    "barrier_arrive_by_warp_in_cluster": Intrinsic(("signal",), RELEASE, reaches_cluster=True),
    **_each("barrier_init_fence proxy_fence proxy_fence_all pin_order", Intrinsic()),
    "pdl_sync": Intrinsic(ordering=_FROM_OTHER_BLOCKS, awaits=Awaited.KERNEL, needs="dependent launch"),
    "pdl_trigger": Intrinsic(ordering=Ordering(crosses_blocks=True), needs="dependent launch"),
    # The profiler's
    **_each("open_log start_timeline log_time end_timeline log_sums", Intrinsic(("update",))),
    **_each("start_sums add_time", Intrinsic(("update",))),
    "await_loads": Intrinsic(("read",)),
    # The rest
    "next_stage": Intrinsic(("update",), counts_stages=True),
    "Philox": Intrinsic(("update",)),
    "allocate_tmem": Intrinsic(("write",)),
    **_each("free_tmem grow_registers shrink_registers", Intrinsic()),
    **_each("print fail_assertion trap", Intrinsic(prints=True)),
}
