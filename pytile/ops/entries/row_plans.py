"""Chooses the tiles of the kernels along the last axis."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytile.math import cdiv, next_power_of_2
from pytile.ops.arguments import CHUNK_BYTES, has_aligned_rows
from pytile.ops.calls import Launch
from pytile.ops.kernels.row_tiles import RowTile, piece_length
from pytile.ops.matrices import as_matrix
from pytile.runtime.devices import choose_target

_NARROWEST = 64
_PER_THREAD = 32  # elements, in a tile whose width is a power of two
_FEWEST_THREADS = 128
_MOST_STAGED_THREADS = 256  # or twice that, in blocks so large that an SM holds only three
_LARGE_PIECE_BYTES = 49152
_FEWEST_STAGED_LANES = 8  # threads for each row, so that they store a cache line's worth at a time
_WIDEST_FLAT, _FLAT_ELEMENTS = 96, 3072  # of unaligned rows that move as one run
_WIDEST_IN_REGISTERS = 8192  # past this, shared memory keeps more rows on an SM
_WIDEST_WITHOUT_CLUSTERS = 32768  # in registers, where the alternative is to read the row twice
_PIECE_BYTES = 32768  # a longer row is shared by a cluster
_MOST_PIECE_BYTES = 65536  # in the largest cluster. An SM must hold several, so that some load while others compute
_LARGEST_CLUSTER = 8
_TWO_KERNEL_WIDTH = 8192


def plan_rows(x: Tensor, choose: Callable[[Tensor], RowTile], make_kernel: Callable[[RowTile], Any]) -> Launch:
    """The kernel takes the rows of x, those of the output, and then the launch's other arguments."""
    if not x.numel():
        return lambda x, *_: x.new_empty(x.shape)
    rows, shape, is_matrix = as_matrix(x), x.shape, x.ndim == 2
    (M, N), has_rows = rows.shape, rows.stride(1) == 1 and rows.stride(0) > 0
    tile = choose(rows if has_rows else rows.new_empty(rows.shape))
    lead = rows.data_ptr() % CHUNK_BYTES // x.element_size()
    kernel, is_copied = make_kernel(tile), not has_rows or (lead and not tile.skewed)

    def launch(x: Tensor, *rest: Any) -> Tensor:
        x, out = x if is_matrix else x.reshape(M, N), x.new_empty(shape)
        if is_copied or (lead and x.storage_offset() < lead):
            x = x.clone(memory_format=torch.contiguous_format)
        elif lead:  # a kernel's tensors start on 16 bytes, so it gets more columns, and skips them
            x = x.as_strided((M, lead + N), x.stride(), x.storage_offset() - lead)
        kernel(x, out if is_matrix else out.view(M, N), *rest)
        return out

    return launch


def choose_tile(x: Tensor) -> RowTile:
    length, size, has_clusters = x.shape[1], x.element_size(), choose_target().has_tma
    vector = CHUNK_BYTES // size
    is_aligned = has_aligned_rows(x) and length % vector == 0
    if is_aligned and length <= (_WIDEST_IN_REGISTERS if has_clusters else _WIDEST_WITHOUT_CLUSTERS):
        return _tile_for(length)
    if length <= _WIDEST_FLAT and x.is_contiguous() and x.data_ptr() % CHUNK_BYTES == 0:
        width = cdiv(length, 32) * 32
        return RowTile(_FLAT_ELEMENTS // width, width, _FEWEST_THREADS, lanes=min(width // 4, 16))
    skewed = x.data_ptr() % CHUNK_BYTES != 0 or (x.stride(0) - length) % vector != 0
    blocks = min(next_power_of_2(cdiv(length * size, _PIECE_BYTES)), _LARGEST_CLUSTER) if has_clusters else 1
    piece = piece_length(length, blocks)
    if piece * size > (_MOST_PIECE_BYTES if has_clusters else _PIECE_BYTES):
        return _tile_for(_TWO_KERNEL_WIDTH)._replace(blocks=None, staged=not is_aligned, skewed=skewed)
    tile = _tile_for(cdiv(piece if is_aligned else piece + vector - 1, _NARROWEST) * _NARROWEST)
    rows = min(tile.rows, _FEWEST_THREADS // _FEWEST_STAGED_LANES)
    threads = min(tile.threads, _MOST_STAGED_THREADS * (2 if piece * size > _LARGE_PIECE_BYTES else 1))
    return RowTile(rows, tile.width, threads, blocks, staged=True, skewed=skewed)


def choose_scan_tile(x: Tensor) -> RowTile:
    """A scan works in shared memory, in float32, and on powers of two."""
    if x.shape[1] > _TWO_KERNEL_WIDTH:
        return _tile_for(_TWO_KERNEL_WIDTH)._replace(blocks=None)
    return _tile_for(next_power_of_2(x.shape[1]))


def choose_block_tile(length: int) -> RowTile:
    """For a `RowBlock`."""
    return _tile_for(length) if length <= _WIDEST_IN_REGISTERS else _tile_for(_TWO_KERNEL_WIDTH)._replace(blocks=None)


def choose_centred_tile(length: int) -> RowTile:
    """Layer norm waits for two reductions of a row. Small blocks that stage it keep more rows on an SM meanwhile."""
    tile = choose_block_tile(length)
    return tile._replace(threads=_FEWEST_THREADS, staged=True) if tile.rows == tile.blocks == 1 else tile


def _tile_for(length: int) -> RowTile:
    """There are two widths for each doubling of the length, and four once a row takes a whole block."""
    power = next_power_of_2(length := max(length, _NARROWEST))
    lanes = power // _PER_THREAD  # the threads that share a row
    step = power // (8 if lanes > _FEWEST_THREADS else 4)
    width = cdiv(length, step) * step
    lanes = math.gcd(lanes, width // (CHUNK_BYTES // 2))  # each takes whole vectors
    return RowTile(max(_FEWEST_THREADS // lanes, 1), width, max(lanes, _FEWEST_THREADS))
