"""Steps that aim at the rules of the language that a compiler is likeliest to break.

About half of all programs take one or two of these families, among the ordinary steps.
"""

import random
from collections.abc import Callable, Sequence

from ..draft import Draft
from . import (
    counts,
    integers,
    mainloops,
    ordering,
    patches,
    python,
    ranges,
    sorting,
    sparse,
    updates,
    vectors,
    whole_tiles,
)

FAMILIES: dict[str, Callable[[Draft], None]] = {
    step.__name__: step
    for step in (
        *(ordering.atomic_phases, ordering.block_hand_off, ordering.thread_hand_off, ordering.nest, ordering.lookup),
        *(updates.scatter, updates.running_totals, updates.in_order, updates.reducer, updates.long_loop),
        *(integers.large_values, integers.large_steps, integers.huge_tensor, integers.limits),
        *(counts.replicated_loop, counts.uniform_statement, counts.single_thread_store),
        *(python.held_loads, python.containers),
        *(vectors.neighbours, vectors.offset_rows, vectors.row_copies, vectors.packed_runs, vectors.interleaved),
        ranges.range_hand_off,
        sorting.selection,
        sparse.sparse_gemm,
        mainloops.mainloop,
        patches.convolution,
        whole_tiles.tile_expressions,
    )
}
_WEIGHTS = {
    "scatter": 3,
    "mainloop": 3,
    "block_hand_off": 2,
    "lookup": 2,
    "reducer": 2,
    "in_order": 2,
    "tile_expressions": 3,
    "nest": 0.5,
}


def families_for(seed: int, among: Sequence[str] | None = None) -> list[str]:
    """If they are to be `among` some, every seed has one."""
    rng, names = random.Random(f"families {seed}"), list(FAMILIES if among is None else among)
    count = rng.choice([0, 0, 0, 1, 1, 2, 2] if among is None else [1, 1, 2])
    return list(dict.fromkeys(rng.choices(names, [_WEIGHTS.get(it, 1) for it in names], k=count))) if names else []
