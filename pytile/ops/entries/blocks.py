"""A choice of blocks of keys, as a bool mask or as int32 indices."""

import torch
from torch import Tensor

from pytile.errors import ArgumentError
from pytile.math import cdiv
from pytile.ops.arguments import Axes
from pytile.ops.entries.heads import check_block_size
from pytile.ops.kernels.block_lists import list_blocks


def check_choice(axes: Axes, blocks: Tensor, leading_axes: str, block_size: int, keys: int) -> None:
    check_block_size("block_size", block_size)
    axes.check("blocks", blocks, f"{leading_axes} choices", (torch.bool, torch.int32))
    if blocks.dtype == torch.bool:
        check_block_count(axes["choices"], block_size, keys, "keys")


def check_block_count(found: int, block_size: int, length: int, of: str) -> None:
    if found != (count := (length + block_size - 1) // block_size):
        raise ArgumentError(f"{length} {of} are {count} blocks of {block_size}, but `blocks` has {found}")


def list_chosen(blocks: Tensor, block_size: int, keys: int, lengths: Tensor | None, causal_queries: int = 0) -> Tensor:
    """For each row of (batch, heads, rows, choices), a count and then the distinct blocks that it can see."""
    lists = blocks.new_empty(*blocks.shape[:3], 1 + min(blocks.shape[3], cdiv(keys, block_size)), dtype=torch.int32)
    list_blocks(blocks.dtype == torch.bool, lengths is not None)(
        blocks, lengths, lists, block_size, causal_queries, keys
    )
    return lists
