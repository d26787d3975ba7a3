"""Turns a choice of blocks, by mask or by indices, into lists that a pipelined loop can walk with no branch."""

from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.tensors import elements

_CHUNK = 256  # blocks that are looked at together


@pytile.jit
def list_blocks(by_mask: bool, has_lengths: bool) -> Any:
    """Each list is a count, and then that many blocks in rising order. None is repeated, or lies past what is seen."""
    batch, heads, q_blocks, width, listed = T.dynamic("batch, heads, q_blocks, width, listed")

    @T.prim_func
    def list_blocks(
        Chosen: elements("chosen", (batch, heads, q_blocks, width), "bool" if by_mask else "int32"),
        Lengths: elements("lengths", (batch,), "int32"),
        Lists: elements("lists", (batch, heads, q_blocks, listed), "int32"),
        block_size: T.int32,
        causal_queries: T.int32,  # 0 if it is not causal
        room: T.int32,
    ) -> None:
        with T.Kernel(batch * heads * q_blocks, threads=_CHUNK) as number:
            b, head, row = T.index_to_coordinates(number, (batch, heads, q_blocks))
            wanted = T.alloc_shared((_CHUNK,), "int32")
            places = T.alloc_shared((_CHUNK,), "int32")
            count = T.alloc_var("int32", 0)
            keys = T.min(Lengths[b], room) if has_lengths else room
            seen = keys - T.max(causal_queries - (row + 1) * block_size, 0)
            blocks = T.ceildiv(seen, block_size)

            for first in T.serial(0, blocks, _CHUNK):
                for i in T.Parallel(_CHUNK):
                    wanted[i] = by_mask and first + i < blocks and Chosen[b, head, row, first + i]
                if not by_mask:
                    for i in T.Parallel(width):
                        block = Chosen[b, head, row, i]
                        if first <= block < T.min(first + _CHUNK, blocks):
                            T.atomic_max(wanted[block - first], 1)
                T.cumsum(wanted, places)
                for i in T.Parallel(_CHUNK):
                    if wanted[i] != 0:
                        Lists[b, head, row, count + places[i]] = first + i
                count += places[_CHUNK - 1]
            for _ in T.Parallel(1):
                Lists[b, head, row, 0] = count

    return list_blocks
