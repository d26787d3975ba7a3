"""The way from a traced kernel to one that the emitter can print."""

import os
from collections.abc import Callable
from dataclasses import replace

from pytile.ir.function import Kernel
from pytile.passes import history, remarks
from pytile.passes.explicit import complete_waits, share_multicasts
from pytile.passes.invariants import Watch, check_needs
from pytile.passes.layout.accumulators import clear_by_first_gemm
from pytile.passes.layout.bypass import bypass_shared_tiles
from pytile.passes.layout.deferral import defer_reductions
from pytile.passes.layout.gemms import plan_gemms
from pytile.passes.layout.inference import infer_layouts
from pytile.passes.layout.loops import make_loops
from pytile.passes.layout.merging import merge_row_loops
from pytile.passes.layout.reductions import expand_reductions
from pytile.passes.layout.repair import repair_layouts
from pytile.passes.layout.reshapes import resolve_reshapes
from pytile.passes.layout.scattered_stores import coalesce_stores
from pytile.passes.layout.tmem_gemms import move_to_tmem
from pytile.passes.lower.addresses import lower_addresses
from pytile.passes.lower.cache_hints import prefetch_into_cache
from pytile.passes.lower.calls import lower_calls
from pytile.passes.lower.clusters import add_final_cluster_barrier
from pytile.passes.lower.copy_guards import guard_copies
from pytile.passes.lower.declarations import declare_locals
from pytile.passes.lower.early_loads import load_early
from pytile.passes.lower.hoisting import hoist_loads
from pytile.passes.lower.idle import skip_idle_threads
from pytile.passes.lower.interior import skip_interior_guards
from pytile.passes.lower.load_names import name_loads
from pytile.passes.lower.mask_bounds import merge_mask_bounds
from pytile.passes.lower.masks import skip_idle_masks
from pytile.passes.lower.packing import keep_packed
from pytile.passes.lower.picks import select_registers
from pytile.passes.lower.quotients import share_reciprocals
from pytile.passes.lower.remainders import hide_counters
from pytile.passes.lower.rows import align_rows
from pytile.passes.lower.sections import mark_sections
from pytile.passes.lower.threads import distribute_loops
from pytile.passes.lower.tidy import tidy
from pytile.passes.lower.widths import choose_widths
from pytile.passes.normalize.agreement import require_agreement
from pytile.passes.normalize.all_reduce import expand_all_reduces
from pytile.passes.normalize.block_size import add_threads
from pytile.passes.normalize.branch_fission import split_branches
from pytile.passes.normalize.convergence import check_convergence
from pytile.passes.normalize.features import check_target
from pytile.passes.normalize.forwarding import forward_stores
from pytile.passes.normalize.gathers import read_indices_early
from pytile.passes.normalize.lanes import check_fixed_layouts, settle_lanes
from pytile.passes.normalize.naming import name_variables
from pytile.passes.normalize.operands import localise_fragments, place_operands
from pytile.passes.normalize.plain_copies import drop_dead_loads, unmask_copies
from pytile.passes.normalize.reducers import expand_reducers
from pytile.passes.normalize.register_moves import check_registers
from pytile.passes.normalize.repetition import run_uniform_stores_once
from pytile.passes.normalize.single_thread_stores import share_single_thread_stores
from pytile.passes.normalize.thread_groups import form_thread_groups
from pytile.passes.normalize.variables import bound_variables
from pytile.passes.place import Setting
from pytile.passes.schedule.epilogue import expand_epilogues
from pytile.passes.schedule.pipeliner import pipeline_loops
from pytile.passes.schedule.planner import plan_schedule
from pytile.passes.schedule.prefetch import prefetch_loads
from pytile.passes.schedule.rasterization import rasterize
from pytile.passes.schedule.tma_stores import select_tma_stores
from pytile.passes.schedule.warp_specialization import specialize_warps
from pytile.passes.schedule.wide_stores import widen_stores
from pytile.passes.synchronize.barriers import place_barriers
from pytile.passes.synchronize.fences import place_fences
from pytile.passes.synchronize.tmem import plan_tmem
from pytile.passes.synchronize.waits import defer_waits

Pass = Callable[[Kernel, Setting], Kernel]

PHASES: dict[str, tuple[Pass, ...]] = {
    # Settles what the kernel means, and refuses what has no meaning on the target.
    "normalize": (
        check_fixed_layouts,
        expand_reducers,
        localise_fragments,
        expand_all_reduces,
        share_single_thread_stores,
        add_threads,
        settle_lanes,
        form_thread_groups,
        split_branches,
        require_agreement,
        check_convergence,
        run_uniform_stores_once,
        forward_stores,
        drop_dead_loads,
        unmask_copies,
        read_indices_early,
        check_target,
        share_multicasts,
        check_registers,
        place_operands,
        name_variables,
        bound_variables,
    ),
    # Chooses each gemm's instruction, and says which thread holds each element and runs each iteration.
    "layout": (
        resolve_reshapes,
        plan_gemms,
        complete_waits,
        clear_by_first_gemm,
        move_to_tmem,
        make_loops,
        merge_row_loops,
        infer_layouts,
        repair_layouts,
        defer_reductions,
        expand_reductions,
        bypass_shared_tiles,
        coalesce_stores,
    ),
    # Chooses one plan, now that every buffer is known, and rewrites plain loops into the explicit level by it.
    "schedule": (
        select_tma_stores,
        plan_schedule,
        rasterize,
        specialize_warps,
        prefetch_loads,
        pipeline_loops,
        expand_epilogues,
        widen_stores,
    ),
    # Lets asynchronous work run on, and then orders all that must be ordered.
    "synchronize": (defer_waits, plan_tmem, place_barriers, place_fences),
    # Leaves what one thread does.
    "lower": (
        align_rows,
        guard_copies,
        load_early,
        skip_interior_guards,
        skip_idle_masks,
        merge_mask_bounds,
        share_reciprocals,
        mark_sections,
        skip_idle_threads,
        lower_calls,
        add_final_cluster_barrier,
        distribute_loops,
        hoist_loads,
        name_loads,
        prefetch_into_cache,
        lower_addresses,
        tidy,
        select_registers,
        keep_packed,
        choose_widths,
        hide_counters,
        declare_locals,
    ),
}
PASSES = tuple(step for phase in PHASES.values() for step in phase)
_PHASE_ENDS = {phase[-1].__name__ for phase in PHASES.values()}


def lower(kernel: Kernel, setting: Setting) -> Kernel:
    kept = history.begin(kernel, setting)
    watch = Watch(kernel, setting) if os.environ.get("PYTILE_VERIFY_IR") == "1" else None
    done: list[str] = []
    with remarks.collecting() as collected:
        for step in PASSES:
            check_needs(name := step.__name__, done)
            kernel = kept.after[name] = step(kernel, setting)
            done.append(name)
            if watch:
                watch.check(kernel, done, name in _PHASE_ENDS)
    return replace(kernel, remarks=tuple(collected))


def synchronized(kept: history.History) -> Kernel:
    """The IR that the cost model reads."""
    return kept.after[PHASES["synchronize"][-1].__name__]
