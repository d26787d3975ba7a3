"""TileLang's `pass_configs` and `compile_flags`, as the compiler's options and the device compiler's flags."""

import difflib
import re
import shlex
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from pytile.errors import CompileError

PassConfigs = Mapping[Any, Any]  # by PassConfigKey, or by its string
Flags = str | Sequence[str] | None

_ONE_WORD = re.compile(r"[^-]|-[DI]\S(?!.* -)")
_FORCE_INCLUDE, _TILELANG_HEADERS = ("-include", "--include", "--pre-include"), "tl_templates/"


class PassConfigKey(StrEnum):
    # These change what a kernel means.
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TIR_NOALIAS = "tirx.noalias"
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"  # refused
    # These change how it runs.
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    # These are pytile's own. Each switches off one of its schedules.
    PYTILE_DISABLE_MORE_THREADS = "pytile.disable_more_threads"
    PYTILE_DISABLE_DEEPER_RINGS = "pytile.disable_deeper_rings"
    PYTILE_DISABLE_PERSISTENT = "pytile.disable_persistent"
    PYTILE_DISABLE_MULTICAST = "pytile.disable_multicast"
    PYTILE_DISABLE_STREAMED_STORES = "pytile.disable_streamed_stores"
    PYTILE_DISABLE_PADDING = "pytile.disable_padding"
    PYTILE_DISABLE_WIDE_STORES = "pytile.disable_wide_stores"
    PYTILE_DISABLE_LATE_STORES = "pytile.disable_late_stores"
    PYTILE_DISABLE_BLOCK_ORDER = "pytile.disable_block_order"
    PYTILE_DISABLE_OVERLAP = "pytile.disable_overlap"
    PYTILE_DISABLE_LATE_WAITS = "pytile.disable_late_waits"
    PYTILE_DISABLE_EDGE_MASKS = "pytile.disable_edge_masks"
    PYTILE_DISABLE_INTERIOR_TILES = "pytile.disable_interior_tiles"
    PYTILE_DISABLE_LOAD_HOISTING = "pytile.disable_load_hoisting"
    PYTILE_DISABLE_FAST_CASTS = "pytile.disable_fast_casts"
    PYTILE_DISABLE_EARLY_INDICES = "pytile.disable_early_indices"
    PYTILE_DISABLE_STORE_STAGING = "pytile.disable_store_staging"
    PYTILE_DISABLE_CACHE_HINTS = "pytile.disable_cache_hints"
    PYTILE_DISABLE_PREFETCH = "pytile.disable_prefetch"
    PYTILE_DISABLE_DEPENDENT_LAUNCH = "pytile.disable_dependent_launch"
    PYTILE_DISABLE_TENSOR_MEMORY = "pytile.disable_tensor_memory"
    # These steer parts of TileLang that pytile does not have. They are accepted, and do nothing.
    ARITH_Z3_RLIMIT = "arith.z3_rlimit"
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_CPU_PARALLEL = "tl.cpu_parallel"
    TL_CPU_PARALLEL_MIN_TRIP = "tl.cpu_parallel_min_trip"
    TL_CUDA_COMPILER = "tl.cuda_compiler"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = "tl.disable_dynamic_tail_split"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_DYNAMIC_ALIGNMENT = "tl.dynamic_alignment"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"


# The field of Options that each switches off.
_DISABLES = {
    PassConfigKey.TL_DISABLE_FAST_MATH: "fast_math",
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: "barriers",
    PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: "bounds_checks",
    PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE: "shared_reuse",
    PassConfigKey.TL_DISABLE_TMA_LOWER: "tma",
    PassConfigKey.TL_DISABLE_WGMMA: "wgmma",
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: "warp_specialization",
    **{key: key.removeprefix("pytile.disable_") for key in PassConfigKey if key.startswith("pytile.")},
    PassConfigKey.PYTILE_DISABLE_DEEPER_RINGS: "more_stages",
    PassConfigKey.PYTILE_DISABLE_STREAMED_STORES: "tma_epilogue",
}


def read_switches(configs: PassConfigs) -> dict[str, bool]:
    """The fields of Options that they set."""
    known = [_spelled(key) for key in PassConfigKey]
    for key, value in configs.items():
        if _spelled(key) == PassConfigKey.TIR_ADD_LOWER_PASS and value:
            raise CompileError(
                f"{key} adds passes over TVM's IR, which pytile cannot run", "make the change in the kernel"
            )
        if _spelled(key) not in known:
            (nearest,) = difflib.get_close_matches(str(key), known, n=1, cutoff=0)
            raise CompileError(f"unknown pass config {key!r}", f"the nearest in pytile.PassConfigKey is {nearest!r}")
    on = {key for key, value in configs.items() if value}
    fast_math = {"fast_math": True} if PassConfigKey.TL_ENABLE_FAST_MATH in on else {}
    disabled = {field: False for key, field in _DISABLES.items() if key in on}
    return fast_math | disabled | _index_switches(configs.get(PassConfigKey.TL_CONFIG_INDEX_BITWIDTH))


def allows_aliasing(configs: PassConfigs) -> bool:
    return any(_spelled(key) == PassConfigKey.TIR_NOALIAS and not value for key, value in configs.items())


def _spelled(key: object) -> str:
    return str(key).replace("tir.", "tirx.")  # older releases of TileLang spell it the first way


def _index_switches(bits: object) -> dict[str, bool]:
    if bits not in (None, 32, 64):
        raise CompileError(f"indices cannot have {bits!r} bits", "set TL_CONFIG_INDEX_BITWIDTH to 32 or 64")
    return {"small_sizes": False, "wide_integers": True} if bits == 64 else {}


def read_flags(configs: PassConfigs, *compile_flags: Flags) -> list[str]:
    groups = (configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS), *compile_flags)
    flags = _without_tilelang_headers([flag for group in groups for flag in _split(group)])
    if (level := configs.get(PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL)) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={level}")
    return flags


def _without_tilelang_headers(flags: list[str]) -> list[str]:
    """A kernel that includes one for TileLang's own generated code needs none here. One that uses it fails to build."""
    kept: list[str] = []
    for flag in flags:
        if kept and kept[-1] in _FORCE_INCLUDE and flag.startswith(_TILELANG_HEADERS):
            kept.pop()
        elif not flag.startswith(tuple(f"{it}{gap}{_TILELANG_HEADERS}" for it in _FORCE_INCLUDE for gap in ("", "="))):
            kept.append(flag)
    return kept


def _split(flags: Flags) -> list[str]:
    if isinstance(flags, str):
        return shlex.split(flags)
    # An item may hold several words, as "-Xptxas -v" does, but the spaces in one macro or one path are its own.
    return [word for item in flags or () for word in ([item] if _ONE_WORD.match(item) else shlex.split(item))]
