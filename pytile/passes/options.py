"""The switches of the passes, which `pass_configs` sets."""

import re
from dataclasses import dataclass, replace
from typing import Self

_SEES_WHOLE_BLOCK = re.compile(r"__syncthreads|blockDim|this_thread_block|%ntid|\bbar(rier)?\.(cta\.)?(sync|red)")
_SEES_GRID = re.compile(r"blockIdx|gridDim|this_grid|this_cluster|group_index|%n?ctaid|%n?cluster")


@dataclass(frozen=True)
class Options:
    fast_math: bool = False
    barriers: bool = True  # insert them between statements that conflict
    bounds_checks: bool = True  # on global memory
    shared_reuse: bool = True  # let buffers that are never in use together share bytes
    tma: bool = True
    wgmma: bool = True
    tensor_memory: bool = True  # on sm_100a, give plain gemms to tcgen05
    warp_specialization: bool = True  # split pipelined loops into a producer and consumers
    extra_warps: bool = True  # let the block have warps that skip the author's code, as a producer does
    more_threads: bool = True  # add threads to a block whose fragments would spill
    more_stages: bool = True  # add stages where a block has shared memory to spare
    persistent: bool = True  # each block takes many tiles, and loads the next during the epilogue of the last
    multicast: bool = True  # clusters of two blocks share their loads
    tma_epilogue: bool = True  # each warp stores its results by TMA, a subtile at a time
    wide_stores: bool = True  # lanes trade parts of any other 16-bit result, and store 16 bytes at a time
    late_stores: bool = True  # store those subtiles during the next tile's mainloop
    block_order: bool = True  # rasterization: choose which tiles start first
    renumbering: bool = True  # let a block take a tile other than its own, as those above and T.use_swizzle do
    overlap: bool = True  # reorder a mainloop so that its gemms run during its arithmetic
    late_waits: bool = True  # wait for a loop's gemms one iteration later
    edge_masks: bool = True  # skip masks where they can change nothing
    interior_tiles: bool = True  # run tiles that lie inside their tensors with no bounds checks
    load_hoisting: bool = True  # load before a rolled loop what it repeats, and before a wait for WGMMA what follows it
    fast_casts: bool = True  # convert small integers to floats by their bits
    early_indices: bool = True  # read the indices of a gather before its first copy
    cache_hints: bool = True  # prefetch into L2 what a long, thin loop will load
    store_staging: bool = True  # coalesce scattered stores through shared memory
    prefetch: bool = True  # on AMD, load a loop's next tiles into registers
    padding: bool = True  # copy a gemm's operands to workspaces with aligned rows
    dependent_launch: bool = True  # launch each of a function's kernels while the one before it ends
    free_registers: bool = True  # the device compiler may take so many that an SM holds fewer blocks than planned
    lean_producer: bool = True  # a producer keeps few registers, even if the consumers have some to spare
    small_sizes: bool = True  # a launch may check that its sizes let indices stay in 32 bits
    wide_integers: bool = False  # int32 arithmetic on data, too, takes 64 bits where it may overflow
    aligned: bool = True  # tensors start on 16 bytes; without this, only on their element size

    def beside(self, imported_text: str) -> Self:
        """Without the schedules that the author's C++ could notice. A producer would never reach its barriers."""
        return replace(
            self,
            extra_warps=self.extra_warps and not _SEES_WHOLE_BLOCK.search(imported_text),
            renumbering=self.renumbering and not _SEES_GRID.search(imported_text),
        )
