"""Where a thread stands in its warp, and the names of all that warps do."""

from __future__ import annotations

from pytile.errors import CompileError
from pytile.ir.expressions import Call
from pytile.language.allreduce import (
    attr,
    comm_reducer,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    tvm_thread_allreduce,
)
from pytile.language.intrinsics import thread_number
from pytile.language.shuffles import (
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    match_all_sync,
    match_any_sync,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_warp,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    tvm_warp_shuffle_xor,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from pytile.language.values import Index, Value, static_int

__all__ = [  # noqa: RUF022
    "get_lane_idx", "get_warp_idx", "get_warp_idx_sync", "get_warp_group_idx", "shuffle_elect", "sync_warp",
    "shfl_sync", "shfl_xor", "shfl_up", "shfl_down",
    "tvm_warp_shuffle", "tvm_warp_shuffle_xor", "tvm_warp_shuffle_up", "tvm_warp_shuffle_down",
    "ballot", "ballot_sync", "any_sync", "all_sync", "match_any_sync", "match_all_sync",
    "warp_reduce_sum", "warp_reduce_max", "warp_reduce_min", "warp_reduce_bitand", "warp_reduce_bitor",
    "tvm_thread_allreduce", "attr", "comm_reducer", "syncthreads_count", "syncthreads_and", "syncthreads_or",
]  # fmt: skip

WARPS_PER_GROUP = 4


def get_lane_idx(warp_size: Index | None = None) -> Value:
    """This thread's place in its warp, which by default has the target's width."""
    return thread_number() % _width(warp_size)


def get_warp_idx(warp_size: Index | None = None) -> Value:
    """The number of this thread's warp in its block."""
    return thread_number() // _width(warp_size)


def get_warp_idx_sync(warp_size: Index | None = None) -> Value:
    """The same as T.get_warp_idx."""
    return get_warp_idx(warp_size)


def get_warp_group_idx(warp_size: Index | None = None, warps_per_group: Index | None = None) -> Value:
    """The number of this thread's group of warps, by default four, in its block."""
    return get_warp_idx(warp_size) // (WARPS_PER_GROUP if warps_per_group is None else warps_per_group)


def shuffle_elect(thread_extent: int) -> Value:
    """True in the first of every `thread_extent` threads, or for 0 in the block's first."""
    extent = static_int(thread_extent, "`thread_extent`")
    if extent < 0:
        raise CompileError(f"one of {extent} threads cannot be elected", "pass a count of threads, or 0 for the block")
    return (thread_number() % extent if extent else thread_number()) == 0


def _width(warp_size: Index | None) -> Index:
    return Value(Call("warp_size", ())) if warp_size is None else warp_size
