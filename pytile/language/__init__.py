"""The kernel language: `import pytile.language as T`. Every public name is listed here, and nowhere else."""

# ruff: noqa: I001, RUF022
# fmt: off

from pytile.language.control.branches import And, Else, If, Not, Or, Select, Then, assume, if_then_else
from pytile.language.control.exits import thread_return
from pytile.language.control.kernels import (
    Kernel, KernelLaunchFrame, get_block_binding, get_block_bindings, get_block_extent, get_block_extents,
    get_thread_binding, get_thread_bindings, get_thread_extent, get_thread_extents, sync_threads, use_swizzle,
)
from pytile.language.control.loops import (
    Parallel, Pipelined, continue_loop, grid, loop_break, serial, static_range, unroll, vectorized,
)
from pytile.language.control.scheduler import BaseTileScheduler, PersistentTileScheduler
from pytile.language.control.settings import (
    annotate_compile_flags, annotate_pass_configs, annotate_restrict_buffers, func_attr,
)
from pytile.language.control.workers import Persistent, thread_binding
from pytile.language.core import arrays as _arrays, dtypes as _dtypes, values as _values
from pytile.language.explicit.barriers import (
    alloc_barrier, alloc_cluster_barrier, barrier_arrive, barrier_wait, cp_async_barrier_noinc, fence_proxy_async,
    mbarrier_arrive, mbarrier_arrive_expect_tx, mbarrier_expect_tx, mbarrier_wait_parity, named_barrier_arrive,
    ptx_fence_barrier_init, ptx_init_barrier_thread_count, tcgen05_mma_arrive,
)
from pytile.language.explicit.cluster_copies import copy_cluster
from pytile.language.explicit.cluster_gather import cluster_all_gather
from pytile.language.explicit.clusters import (
    block_rank_in_cluster, cluster_arrive, cluster_sync, cluster_wait, get_cluster_dims, get_cluster_extent,
    get_cluster_extents, get_cluster_id, get_cluster_ids, get_cluster_size, pdl_sync, pdl_trigger, sync_grid,
    tvm_storage_sync,
)
from pytile.language.explicit.tmem import (
    deallocate_tmem, gemm_blockscaled, tcgen05_after_thread_sync, tcgen05_before_thread_sync, tcgen05_cp_warpx4,
    tcgen05_gemm, tcgen05_gemm_blockscaled, tcgen05_sf_warp_transpose,
)
from pytile.language.explicit.transfers import (
    async_copy, ptx_commit_group, ptx_cp_async, ptx_wait_group, tma_copy, tma_gather4, tma_gather4_bytes, tma_scatter4,
    tma_store_arrive, tma_store_wait, wait_wgmma, warpgroup_arrive, warpgroup_commit_batch, warpgroup_fence_operand,
    warpgroup_wait, wgmma_gemm,
)
from pytile.language.explicit.warp_specialization import (
    annotate_consumer_reg_alloc, annotate_producer_reg_dealloc, dec_max_nreg, disable_warp_group_reg_alloc,
    inc_max_nreg, no_set_max_nreg, set_max_nreg, ws,
)
from pytile.language.explicit.ws_schedules import (
    WSID, WSOpRef, WSPipeline, WSRole, WSSchedule, WSScope, WSSync, annotate_ws_pipeline_depth, annotate_ws_schedule,
    ws_op,
)
from pytile.language.frontend.classes import meta_class
from pytile.language.frontend.eager import prim_func
from pytile.language.frontend.functions import macro
from pytile.language.scalars.conversions import Cast, cast, reinterpret
from pytile.language.scalars.elementary import (
    acos, acosh, asin, asinh, atan, atan2, atanh, copysign, cos, cosh, erf, exp, exp10, exp2, expm1, fma, fmod, hypot,
    ldexp, log, log10, log1p, log2, nextafter, rsqrt, sigmoid, sin, sinh, sqrt, tan, tanh,
)
from pytile.language.scalars.maths import (
    __ffs, __fns, abs, align_up, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, ceil, ceildiv, clamp,
    clamp_symmetric, clz, dp4a, evaluate, floor, floordiv, floormod, index_to_coordinates, infinity, isfinite, isinf,
    isnan, likely, max, max_value, min, min_value, popcount, pow, round, shift_left, shift_right, trunc, truncdiv,
    truncmod,
)
from pytile.language.scalars.precision import (
    __cos, __exp, __exp10, __log, __log10, __log2, __sin, __tan, fast_rcp, fmul, ieee_add, ieee_fdiv, ieee_fmaf,
    ieee_frcp, ieee_frsqrt, ieee_fsqrt, ieee_mul, ieee_sub,
)
from pytile.language.scalars.vectors import (
    Broadcast, Ramp, Shuffle, abs2, add2, extract_lane, fma2, max2, min2, mul2, sub2, vectorcombine, vectorhigh,
    vectorlow,
)
from pytile.language.storage.allocation import (
    alloc_buffer, alloc_fragment, alloc_global, alloc_local, alloc_shared, alloc_tmem, alloc_var,
)
from pytile.language.storage.eager import const, empty
from pytile.language.storage.layout_maps import Fragment, Layout
from pytile.language.storage.layouts import (
    annotate_l2_hit_ratio, annotate_layout, annotate_min_blocks_per_sm, annotate_safe_value,
    make_blockscaled_gemm_layout, make_full_bank_swizzled_layout, make_fully_replicated_layout_fragment,
    make_gemm_fragment_8x8, make_gemm_fragment_8x8_transposed, make_half_bank_swizzled_layout, make_linear_layout,
    make_quarter_bank_swizzled_layout, make_swizzled_layout, make_volta_swizzled_layout, make_wgmma_swizzled_layout,
)
from pytile.language.storage.parameters import Buffer, StridedTensor, Tensor, decl_buffer, dynamic, match_buffer
from pytile.language.storage import parameters as _parameters
from pytile.language.storage.pointers import handle, make_tensor, make_tensor_from_addr, ptr
from pytile.language.storage.views import reshape, view
from pytile.language.threads.accesses import (
    __ldg, all_of, any_of, ldg32, ldg64, ldg128, ldg256, lds32, lds64, lds128, prefetch_l1, prefetch_l2, prefetchu_l1,
    stg32, stg64, stg128, stg256, sts32, sts64, sts128,
)
from pytile.language.threads.addresses import (
    access_ptr, address_of, handle_add_byte_offset, isnullptr, tvm_access_ptr, type_annotation,
)
from pytile.language.threads.allreduce import (
    attr, comm_reducer, syncthreads_and, syncthreads_count, syncthreads_or, tvm_thread_allreduce,
)
from pytile.language.threads.imported import call_extern, call_pure_extern, import_source
from pytile.language.threads.mfma import tvm_mfma
from pytile.language.threads.printing import device_assert, print
from pytile.language.threads.random_numbers import rng_init, rng_rand, rng_rand_float
from pytile.language.threads.shuffles import (
    activemask, all_sync, any_sync, ballot, ballot_sync, match_all_sync, match_any_sync, shfl_down, shfl_sync, shfl_up,
    shfl_xor, sync_warp, tvm_warp_activemask, tvm_warp_shuffle, tvm_warp_shuffle_down, tvm_warp_shuffle_up,
    tvm_warp_shuffle_xor, warp_reduce_bitand, warp_reduce_bitor, warp_reduce_max, warp_reduce_min, warp_reduce_sum,
)
from pytile.language.threads.source_kernels import CUDASourceCodeKernel
from pytile.language.threads.warps import (
    get_lane_idx, get_warp_group_idx, get_warp_idx, get_warp_idx_sync, shuffle_elect,
)
from pytile.language.tiles.atomics import (
    atomic_add, atomic_addx2, atomic_addx4, atomic_load, atomic_max, atomic_min, atomic_or, atomic_store,
)
from pytile.language.tiles.copies import clear, copy, fill, transpose
from pytile.language.tiles.matmul import GemmWarpPolicy, gemm
from pytile.language.tiles.patches import c2d_im2col, im2col
from pytile.language.tiles.ranges import arange
from pytile.language.tiles.reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from pytile.language.tiles.reductions import (
    cummax, cumsum, reduce, reduce_absmax, reduce_abssum, reduce_bitand, reduce_bitor, reduce_bitxor, reduce_max,
    reduce_min, reduce_sum,
)
from pytile.language.tiles.scaled import mma_gemm_blockscaled
from pytile.language.tiles.sorting import reduce_argmax, reduce_argmin, sort, topk
from pytile.language.tiles.sparse import gemm_sp, wgmma_gemm_sp
from pytile.language.tvm.expressions import (
    EQ, GE, GT, LE, LT, NE, Add, BufferLoad, Div, FloatImm, FloorDiv, FloorMod, IntImm, Max, Min, Mod, Mul, Sub, Var,
    buffer_store, get_tvm_dtype, is_f8f6f4_family, is_float4, where,
)
from pytile.language.tvm.intrinsics import call_intrin
from pytile.language.tvm.statements import (
    Assert, Let, While, bind, env_thread, launch_thread, let, meta_var, reads, sblock, writes,
)

# Made variables, so that Pyright leaves untyped what they annotate: a T.Ref is assigned any scalar, for instance.
Ref, dtype, SharedBuffer = _arrays.Ref, _values.dtype, _parameters.SharedBuffer
FragmentBuffer, LocalBuffer = _parameters.FragmentBuffer, _parameters.LocalBuffer

bool, int4, int8, int16, int32, int64 = map(dtype, ("bool", "int4", "int8", "int16", "int32", "int64"))
uint4, uint8, uint16, uint32, uint64 = map(dtype, ("uint4", "uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, float32, float64 = map(dtype, ("float16", "bfloat16", "float32", "float64"))
tfloat32, float4_e2m1fn, float8_e8m0fnu = map(dtype, ("tfloat32", "float4_e2m1fn", "float8_e8m0fnu"))
float8_e4m3, float8_e4m3fn, float8_e5m2 = map(dtype, ("float8_e4m3", "float8_e4m3fn", "float8_e5m2"))
float8_e4m3fnuz, float8_e5m2fnuz = map(dtype, ("float8_e4m3fnuz", "float8_e5m2fnuz"))
(
    int8x2, int8x4, int8x8, int8x16, int8x32, int8x64, int16x2, int16x4, int16x8, int16x16, int16x32, int16x64, int32x2,
    int32x4, int32x8, int32x16, int32x32, int32x64, int64x2, int64x4, int64x8, int64x16, int64x32, int64x64, uint8x2,
    uint8x4, uint8x8, uint8x16, uint8x32, uint8x64, uint16x2, uint16x4, uint16x8, uint16x16, uint16x32, uint16x64,
    uint32x2, uint32x4, uint32x8, uint32x16, uint32x32, uint32x64, uint64x2, uint64x4, uint64x8, uint64x16, uint64x32,
    uint64x64, float8_e4m3fnx2, float8_e4m3fnx4, float8_e4m3fnx8, float8_e4m3fnx16, float8_e4m3fnx32, float8_e4m3fnx64,
    float8_e5m2x2, float8_e5m2x4, float8_e5m2x8, float8_e5m2x16, float8_e5m2x32, float8_e5m2x64, float16x2, float16x4,
    float16x8, float16x16, float16x32, float16x64, bfloat16x2, bfloat16x4, bfloat16x8, bfloat16x16, bfloat16x32,
    bfloat16x64, float32x2, float32x4, float32x8, float32x16, float32x32, float32x64, float64x2, float64x4, float64x8,
    float64x16, float64x32, float64x64, int4x2, int4x4, int4x8, int4x16, int4x32, int4x64, uint4x2, uint4x4, uint4x8,
    uint4x16, uint4x32, uint4x64, float4_e2m1fnx2, float4_e2m1fnx4, float4_e2m1fnx8, float4_e2m1fnx16, float4_e2m1fnx32,
    float4_e2m1fnx64, float8_e4m3fnuzx2, float8_e4m3fnuzx4, float8_e4m3fnuzx8, float8_e4m3fnuzx16, float8_e4m3fnuzx32,
    float8_e4m3fnuzx64, float8_e5m2fnuzx2, float8_e5m2fnuzx4, float8_e5m2fnuzx8, float8_e5m2fnuzx16, float8_e5m2fnuzx32,
    float8_e5m2fnuzx64, float8_e8m0fnux2, float8_e8m0fnux4, float8_e8m0fnux8, float8_e8m0fnux16, float8_e8m0fnux32,
    float8_e8m0fnux64, float4_e2m1fn_x2, float8_e4m3x2, float8_e4m3x4, float8_e4m3x8, float8_e4m3x16, float8_e4m3x32,
    float8_e4m3x64,
) = map(dtype, _dtypes.VECTOR_NAMES)

# Other spellings that programs use.
short, int, long, uint, ulong, half, float, double = int16, int32, int64, uint32, uint64, float16, float32, float64
symbolic, cdiv, nearbyint = dynamic, ceildiv, round
boolean, is_float4_e2m1fn, fabs, tvm_thread_invariant = bool, is_float4, abs, likely
ramp, broadcast, SizeVar = Ramp, Broadcast, Var
Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, serial
ClusterKernel, WarpSpecialize, inline, break_loop = Kernel, ws, macro, loop_break
wgmma_mma, tcgen05_mma, tcgen05_mma_blockscaled = wgmma_gemm, tcgen05_gemm, tcgen05_gemm_blockscaled
ptx_arrive_barrier = ptx_arrive_cluster_barrier = mbarrier_arrive
ptx_arrive_barrier_expect_tx, cluster_arrive_relaxed = mbarrier_arrive_expect_tx, cluster_arrive
make_tcgen05mma_swizzled_layout = make_wgmma_swizzled_layout

__all__ = [
    # Functions
    "prim_func", "macro", "Ref", "annotate_pass_configs", "annotate_compile_flags", "annotate_restrict_buffers",
    "func_attr", "meta_class", "inline",
    # Dtypes
    "dtype", "bool", "int4", "int8", "int16", "int32", "int64", "uint4", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "tfloat32", "float4_e2m1fn", "float8_e8m0fnu", "float8_e4m3",
    "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "short", "int", "long", "uint",
    "ulong", "half", "float", "double", "boolean", "get_tvm_dtype", "is_float4", "is_float4_e2m1fn", "is_f8f6f4_family",
    # Storage
    "alloc_buffer", "alloc_shared", "alloc_fragment", "alloc_local", "alloc_global", "alloc_var", "Tensor",
    "StridedTensor", "SharedBuffer", "FragmentBuffer", "LocalBuffer", "dynamic", "const", "empty", "ptr", "handle",
    "make_tensor", "make_tensor_from_addr", "reshape", "view", "make_linear_layout", "make_swizzled_layout",
    "make_wgmma_swizzled_layout", "make_full_bank_swizzled_layout", "make_half_bank_swizzled_layout",
    "make_quarter_bank_swizzled_layout", "make_fully_replicated_layout_fragment", "annotate_layout",
    "annotate_safe_value", "annotate_l2_hit_ratio", "annotate_min_blocks_per_sm", "Layout", "Fragment", "Buffer",
    "symbolic", "match_buffer", "make_volta_swizzled_layout", "make_blockscaled_gemm_layout", "make_gemm_fragment_8x8",
    "make_gemm_fragment_8x8_transposed", "decl_buffer", "make_tcgen05mma_swizzled_layout",
    # Launches, loops and branches
    "Kernel", "get_thread_binding", "get_block_binding", "get_thread_bindings", "get_block_bindings",
    "get_thread_extent", "get_block_extent", "use_swizzle", "sync_threads", "serial", "unroll", "vectorized",
    "static_range", "Pipelined", "grid", "Parallel", "loop_break", "if_then_else", "Select", "And", "Or", "Not",
    "assume", "If", "Then", "Else", "thread_return", "Persistent", "thread_binding", "PersistentTileScheduler",
    "Serial", "Unroll", "Vectorized", "parallel", "KernelLaunchFrame", "get_thread_extents", "get_block_extents",
    "continue_loop", "BaseTileScheduler", "CUDASourceCodeKernel", "While", "Assert", "Let", "let", "bind", "meta_var",
    "env_thread", "launch_thread", "sblock", "reads", "writes", "break_loop",
    # Tile operations
    "copy", "fill", "clear", "GemmWarpPolicy", "gemm", "reduce_sum", "reduce_max", "reduce_min", "reduce_absmax",
    "reduce_abssum", "cumsum", "cummax", "alloc_reducer", "reducer_init", "reducer_update", "finalize_reducer",
    "im2col", "c2d_im2col", "atomic_add", "atomic_max", "atomic_min", "atomic_addx2", "atomic_addx4", "atomic_load",
    "atomic_store", "atomic_or", "gemm_sp", "mma_gemm_blockscaled", "gemm_blockscaled", "transpose", "reduce",
    "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_argmax", "reduce_argmin", "topk", "sort",
    "arange",
    # Scalars
    "cast", "Cast", "reinterpret", "infinity", "max_value", "min_value", "min", "max", "floordiv", "floormod",
    "truncdiv", "truncmod", "shift_left", "shift_right", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not",
    "popcount", "clz", "dp4a", "evaluate", "ceildiv", "align_up", "index_to_coordinates", "likely", "clamp", "abs",
    "pow", "floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite", "exp", "exp2", "exp10", "expm1", "log",
    "log2", "log10", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh",
    "asinh", "acosh", "atanh", "sigmoid", "erf", "atan2", "fmod", "copysign", "hypot", "ldexp", "nextafter", "fma",
    "ieee_add", "ieee_sub", "ieee_mul", "ieee_fdiv", "ieee_fmaf", "ieee_frcp", "ieee_fsqrt", "ieee_frsqrt", "__exp",
    "__exp10", "__log", "__log2", "__log10", "__sin", "__cos", "__tan", "fast_rcp", "extract_lane", "add2", "sub2",
    "mul2", "fma2", "max2", "min2", "abs2", "cdiv", "nearbyint", "fabs", "fmul",
    "clamp_symmetric", "where", "__ffs", "__fns", "tvm_thread_invariant", "Ramp", "Broadcast", "Shuffle",
    "ramp", "broadcast", "vectorlow", "vectorhigh", "vectorcombine", "Add", "Sub", "Mul", "Div", "Mod", "FloorDiv",
    "FloorMod", "Min", "Max", "EQ", "NE", "LT", "LE", "GT", "GE", "IntImm", "FloatImm", "Var", "SizeVar", "BufferLoad",
    "buffer_store", "call_intrin",
    # One thread's accesses
    "ldg32", "ldg64", "ldg128", "ldg256", "stg32", "stg64", "stg128", "stg256", "lds32", "lds64", "lds128", "sts32",
    "sts64", "sts128", "__ldg", "prefetch_l1", "prefetchu_l1", "prefetch_l2", "any_of", "all_of", "tvm_access_ptr",
    "type_annotation", "handle_add_byte_offset", "isnullptr",
    # Threads and warps
    "get_lane_idx", "get_warp_idx", "get_warp_idx_sync", "get_warp_group_idx", "shuffle_elect", "shfl_sync", "shfl_xor",
    "shfl_up", "shfl_down", "tvm_warp_shuffle", "tvm_warp_shuffle_xor", "tvm_warp_shuffle_up", "tvm_warp_shuffle_down",
    "sync_warp", "ballot_sync", "ballot", "any_sync", "all_sync", "match_any_sync", "match_all_sync", "warp_reduce_sum",
    "warp_reduce_max", "warp_reduce_min", "warp_reduce_bitand", "warp_reduce_bitor", "comm_reducer", "attr",
    "tvm_thread_allreduce", "syncthreads_count", "syncthreads_and", "syncthreads_or", "print", "device_assert",
    "rng_init", "rng_rand", "rng_rand_float", "import_source", "address_of", "access_ptr", "call_extern",
    "call_pure_extern", "activemask", "tvm_warp_activemask", "tvm_mfma",
    # The explicit level
    "ws", "set_max_nreg", "inc_max_nreg", "dec_max_nreg", "annotate_producer_reg_dealloc",
    "annotate_consumer_reg_alloc", "no_set_max_nreg", "disable_warp_group_reg_alloc", "alloc_barrier",
    "alloc_cluster_barrier", "mbarrier_arrive", "mbarrier_wait_parity", "barrier_arrive", "barrier_wait",
    "mbarrier_expect_tx", "mbarrier_arrive_expect_tx", "cp_async_barrier_noinc", "named_barrier_arrive",
    "fence_proxy_async", "tma_copy", "tma_store_wait", "ptx_cp_async", "async_copy", "ptx_commit_group",
    "ptx_wait_group", "wgmma_gemm", "wait_wgmma", "warpgroup_wait", "warpgroup_fence_operand", "ClusterKernel",
    "block_rank_in_cluster", "cluster_sync", "sync_grid", "pdl_sync", "pdl_trigger", "wgmma_gemm_sp", "alloc_tmem",
    "deallocate_tmem", "tcgen05_gemm", "tcgen05_gemm_blockscaled", "tcgen05_mma_arrive", "tcgen05_cp_warpx4",
    "tcgen05_sf_warp_transpose", "tcgen05_before_thread_sync", "tcgen05_after_thread_sync",
    "ptx_init_barrier_thread_count", "ptx_fence_barrier_init", "copy_cluster", "get_cluster_dims", "get_cluster_size",
    "get_cluster_id", "get_cluster_ids", "get_cluster_extent", "get_cluster_extents", "cluster_arrive", "cluster_wait",
    "tvm_storage_sync", "tma_gather4", "tma_gather4_bytes", "tma_scatter4", "tma_store_arrive", "warpgroup_arrive",
    "warpgroup_commit_batch", "WSID", "WSSchedule", "WSRole", "WSPipeline", "WSScope", "WSOpRef", "WSSync",
    "annotate_ws_schedule", "annotate_ws_pipeline_depth", "ws_op", "WarpSpecialize", "wgmma_mma", "tcgen05_mma",
    "tcgen05_mma_blockscaled", "ptx_arrive_barrier", "ptx_arrive_cluster_barrier", "ptx_arrive_barrier_expect_tx",
    "cluster_arrive_relaxed", "cluster_all_gather",
]
__all__ += _dtypes.VECTOR_NAMES
