"""Probes of clusters, grid barriers and dependent launch."""

import numpy as np

from ..probe import Probe, TensorMap, poisoned, random_bits

HOPPER = (9, 0)


def _words(*shape):
    return poisoned(*shape, dtype=np.uint32)


def clusters():
    code = "static_cast<u32 *>(out)[(block_index<2>() * 4 + block_index<1>()) * 4 + block_index<0>()] = cluster_rank();"
    z, y, x = np.indices((2, 4, 4), np.uint32)
    shape = {"threads": 1, "grid": (4, 4, 2), "cluster": (2, 2, 2)}
    yield Probe("cluster_rank", code, _words(2, 4, 4), **shape, needs=HOPPER, expected=x % 2 + y % 2 * 2 + z * 4)

    data = random_bits("tiles", 512, dtype=np.uint32)
    loads = {
        "bulk_multicast": "bulk_multicast(to, static_cast<u32 *>(data) + first, 256, full, 3)",
        "tma_multicast": "tma_multicast(to, map, full, 3, first)",
    }
    inputs = {"data": data, "map": TensorMap("data", (512,), (4,), (64,), 0)}
    for name, load in loads.items():
        code = f"share_tiles(out, [&](u32 *to, u64 *full, int first) TL_LAMBDA {{ {load}; }});"
        shape = {"grid": (4, 1, 1), "cluster": (2, 1, 1)}
        yield Probe(name, code, _words(2048), inputs, **shape, needs=HOPPER, expected=np.tile(data, 4))

    code, shape = "sync_cluster_after_exits(out, posted);", {"grid": (4, 1, 1), "cluster": (4, 1, 1)}
    yield Probe("sync_cluster_after_exits", code, _words(4, 128), {"posted": _words(4)}, **shape, needs=HOPPER)


def grids():
    for columns, rows, cluster in [(1, 1, None), (11, 12, None), (4, 3, (2, 1, 1))]:
        blocks = columns * rows
        expected = np.arange(blocks * 64, dtype=np.uint32).reshape(blocks, 64)
        for _ in range(5):
            expected = 3 * np.roll(expected, -7, axis=0)[:, ::-1] + 1
        code = f"pass_round_the_grid(out, block_index<1>() * {columns} + block_index<0>(), {blocks});"
        shape = {"threads": 64, "grid": (columns, rows, 1), "cluster": cluster, "cooperative": True}
        needs = HOPPER if cluster else (8, 0)
        yield Probe(f"sync_grid-{blocks}", code, _words(blocks, 64), **shape, needs=needs, expected=expected)
    code = "pdl_trigger(), pdl_sync();\nstatic_cast<u32 *>(out)[thread_index()] = 1;"
    yield Probe("pdl_with_no_kernel_before", code, _words(128), needs=HOPPER, expected=np.ones(128, np.uint32))
