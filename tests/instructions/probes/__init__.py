"""The probes, by group. Each group is one compiled file and one recording."""

import numpy as np

from . import bulk_copies, grids, matrices, numbers, rounding, tensor_copies, threads, votes

with np.errstate(all="ignore"):
    GROUPS = {
        "conversions": list(numbers.conversions()),
        "arithmetic": list(numbers.arithmetic()),
        "maths": list(numbers.maths()),
        "rounding": list(rounding.probes()),
        "atomics": list(numbers.atomics()),
        "threads": list(threads.probes()),
        "votes": list(votes.probes()),
        "mma": list(matrices.mma()),
        "wgmma": list(matrices.wgmma()),
        "tma": list(tensor_copies.probes()),
        "bulk": list(bulk_copies.probes()),
        "clusters": list(grids.clusters()),
        "grids": list(grids.grids()),
    }
