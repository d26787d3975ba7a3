"""T.cluster_all_gather: each block of a cluster gets a few values from every block."""

from __future__ import annotations

import math

from pytile.errors import CompileError
from pytile.ir.expressions import Address, indices
from pytile.ir.statements import Invoke, Sync
from pytile.language.control.loops import distributed
from pytile.language.core.arrays import Array, static_shape
from pytile.language.core.operands import as_array
from pytile.language.core.trace import current
from pytile.language.core.values import Value, index
from pytile.language.core.views import as_buffer
from pytile.language.explicit.barriers import mbarrier_wait_parity, new_barriers
from pytile.language.explicit.clusters import block_rank_in_cluster, get_cluster_size
from pytile.language.storage.allocation import scratch, scratch_var
from pytile.language.tiles.copies import copy
from pytile.language.tiles.staging import copied, ordinary

_WORD_BITS = 32
# A block may send its next values while another still reads the last. It cannot get two calls ahead.
_STAGES = 2


def cluster_all_gather(src: Array) -> Array:
    """A shared tile whose slice `[r]` is `src` of the block with rank `r`. Every block of the cluster must call it.

    It is for a few 32-bit values, such as the partial results of a reduction: each is a message of its own.
    """
    trace, blocks = current(), get_cluster_size()
    trace.require_outside_parallel()
    src = as_array(src, "the source of T.cluster_all_gather")
    shape, dtype = static_shape(src, "the source of T.cluster_all_gather"), src.storage.dtype
    if src.storage.scope not in ("shared", "fragment") or dtype.width != _WORD_BITS or not shape:
        raise CompileError(
            "T.cluster_all_gather takes a fragment or a shared tile of a 32-bit dtype",
            "T.copy the values into one, or send a large tile with T.copy_cluster",
        )
    if blocks == 1:
        copy(src, alone := scratch("gathered", (1, *shape), dtype, "shared"))
        return alone
    own = (ordinary(src) if src.storage.scope == "shared" else copied(src, dtype, "shared")).region
    gathered = scratch("gathered", (_STAGES, blocks, *shape), dtype, "shared")
    full = new_barriers([blocks * math.prod(shape)] * _STAGES, is_relaxed=True)
    trace.name(full.storage, "gathered_full")
    calls = scratch_var("gathers", "int32")  # modulo two phases of each stage
    stage, rank = trace.pin(index(calls % _STAGES), "stage"), index(block_rank_in_cluster())
    trace.emit(Sync(internal=True))  # what this block sends also tells that all its threads are done with the last
    with distributed(indices(blocks, *shape)) as (receiver, *at):
        target = Address(as_buffer(gathered.storage), (stage, rank, *at))
        source = Address(
            as_buffer(own.buffer), own.at(tuple(it for it, size in zip(at, shape, strict=True) if size > 1))
        )
        trace.emit(Invoke("send_to_block", (target, source, Address(as_buffer(full.storage), (stage,)), receiver)))
    mbarrier_wait_parity(full[Value(stage)], calls // _STAGES)
    calls.store((calls + 1) % (2 * _STAGES))
    return as_array(gathered[(Value(stage), *[slice(None)] * (1 + len(shape)))], "the gathered values")
