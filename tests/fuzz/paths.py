"""Which of the compiler's paths a kernel took, from its source and its optimization remarks."""

import itertools
from contextlib import suppress

from pytile.emit.program import Program
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.expressions import Expr, Select, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import For, If, Let, Parallel, Store
from pytile.ir.walk import statements, subexpressions, variables
from pytile.passes.history import History

SM_COUNT = 2  # so that small grids take several waves, as large ones do on a real GPU

_BY_MARK = {
    "TMA loads and a producer": "tma_load",
    "cp.async that arrives on an mbarrier": "barrier_arrive_after_copies",
    "TMA's im2col mode": "im2col_",
    "TMA stores": "tma_store",
    "WGMMA": "WarpgroupGemm",
    "tensor memory": "allocate_tmem",
    "mma.sync": "WarpGemm",
    "MFMA or WMMA": "WaveGemm",
    "wide stores": "trade_pairs",
    "stmatrix": "store_matrices",
    "cp.async": "cp_async<",
    "vectorized atomics": "atomic_add_vector",
    "TMA reduce": "tma_add",
    "selects among registers": "pick<",
    "warp barriers": "sync_warp()",
    "bytes picked by words": "part_of_word<",
    "fields cast by bits": "field_to_float<",
    "float8 widened in pairs": "widen_one_of_pair",
    "casts by bits": "reinterpret<",
    "dependent launch": "pdl_sync",
}


def paths_taken(program: Program, passes: History, values: dict[str, int]) -> list[str]:
    taken = {name: f"tl::{mark}" in program.source for name, mark in _BY_MARK.items()}
    taken |= {str(it.optimization): True for it in program.launches[-1].remarks if it.is_applied}
    repaired, deferred = passes.after["repair_layouts"], passes.after["defer_reductions"]
    taken["deferred reductions"] = len(deferred.layouts) > len(repaired.layouts)
    reduced, bypassed = passes.after["expand_reductions"], passes.after["bypass_shared_tiles"]
    taken["shared tiles in registers"] = len(bypassed.layouts) > len(reduced.layouts)
    taken["merged copies of rows"] = _count(For, passes, "merge_row_loops") < _count(For, passes, "make_loops")
    taken["peeled or tested rows"] = _count(Parallel, passes, "align_rows") > _count(Parallel, passes, "place_fences")
    taken["staged unaligned rows"] = _count(Let, passes, "coalesce_stores") > _count(Let, passes, "bypass_shared_tiles")
    taken["idle threads"] = _count(If, passes, "skip_idle_threads") > _count(If, passes, "mark_sections")
    taken["copies without their masks"] = _masks(passes, "unmask_copies") < _masks(passes, "forward_stores")
    taken["merged bounds of masks"] = _selects(passes, "merge_mask_bounds") != _selects(passes, "skip_idle_masks")
    planned = passes.after["plan_schedule"].plan.tile_order
    taken["multicast on an odd grid"] = bool(planned) and planned.is_paired is not None
    taken["persistent blocks of uneven work"] = bool(planned) and planned.snakes
    taken["padded operands"] = any(it.name.endswith("_padded") for it in program.function.workspaces)
    order = _tile_order(passes.after["plan_schedule"], passes.after["rasterize"], values)
    is_backwards = bool(order) and any(order[0])
    taken |= {
        "several tiles for a persistent block": "persistent blocks" in taken and len(order) > SM_COUNT,
        "longest tiles first": is_backwards,
        "rasterized tiles": not is_backwards and not _goes_axis_by_axis(order),
    }
    return [name for name, is_taken in taken.items() if is_taken]


def _count(kind: type, passes: History, after: str) -> int:
    return sum(isinstance(it, kind) for it in statements(passes.after[after].body))


def _masks(passes: History, after: str) -> int:
    stored = (it.value for it in statements(passes.after[after].body) if isinstance(it, Store))
    return _count(If, passes, after) + sum(isinstance(it, Select) for it in stored)


def _selects(passes: History, after: str) -> list[Expr]:
    parts = (part for stmt in statements(passes.after[after].body) for part in subexpressions(stmt))
    return [part for part in parts if isinstance(part, Select)]


def _tile_order(before: Kernel, after: Kernel, values: dict[str, int]) -> list[tuple[int, ...]]:
    """The author's block indices in the order of their launch, if the compiler chose that."""
    if after.blocks[0] is before.blocks[0]:
        return []
    lets = [stmt for stmt in statements(after.body) if isinstance(stmt, Let)]
    lets = lets[: max(at for at, let in enumerate(lets) if let.var in set(before.blocks)) + 1]

    def value(expr: Expr, known: dict[Var, int]) -> int:
        if isinstance(expr, Select):  # the other arm may divide by zero
            return value(expr.then if value(expr.condition, known) else expr.otherwise, known)
        return evaluate(expr, {var: values.get(var.name, 0) for var in variables(expr)} | known)

    def tile(block: int) -> tuple[int, ...]:
        """That of its first tile, if it is persistent."""
        known = {after.blocks[0]: block}
        for let in lets:
            with suppress(LookupError):
                known[let.var] = value(let.value, known)
        return tuple(known[var] for var in before.blocks)

    return [tile(block) for block in range(value(after.grid[0], {}))]


def _goes_axis_by_axis(order: list[tuple[int, ...]]) -> bool:
    walks = ([[tile[axis] for axis in axes] for tile in order] for axes in itertools.permutations(range(3)))
    return any(walk == sorted(walk) for walk in walks)
