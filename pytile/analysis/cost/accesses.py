"""What a warp's accesses to memory cost: requests, sectors of global memory, and wavefronts of shared memory."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pytile.ir.expressions import Buffer
from pytile.layout import Swizzle
from pytile.layout.fragment import Table
from pytile.layout.swizzle import SWIZZLE_ROWS

SECTOR = 32  # bytes that move together between DRAM, L2 and L1
WAVEFRONT = 128  # bytes that L1 and shared memory serve in a cycle: a cache line, or a word from each bank
WIDEST_VECTOR = 16
NOWHERE = -1  # the offset of an access that is not made
_BANKS, _WORD = 32, 4


class Requests(NamedTuple):
    """The load or store instructions of a thread group."""

    offsets: Table  # in bytes, by [sample, warp, instruction, lane]
    size: int  # of each lane's access

    @staticmethod
    def of(offsets: Table, size: int, widest: int, warp_size: int) -> "Requests":
        """From offsets by [sample, thread, use]. Repeats are dropped, and aligned neighbours become one vector."""
        uses = {offsets[..., use].tobytes(): use for use in np.flatnonzero((offsets != NOWHERE).any(axis=(0, 1)))}
        offsets = offsets[..., list(uses.values())]
        while size < widest and offsets.shape[-1] % 2 == 0:
            lowest = offsets.min(axis=(0, 1), where=offsets != NOWHERE, initial=offsets.max(initial=0))
            offsets = offsets[..., np.argsort(lowest, kind="stable")]
            first, second = offsets[..., ::2], offsets[..., 1::2]
            are_pairs = (first % (2 * size) == 0) & ((second == first + size) | (second == NOWHERE))  # a row may end
            if not (are_pairs | ((first == NOWHERE) & (second == NOWHERE))).all():
                break
            offsets, size = first, size * 2
        offsets = np.pad(offsets, ((0, 0), (0, -offsets.shape[1] % warp_size), (0, 0)), constant_values=NOWHERE)
        return Requests(offsets.reshape(len(offsets), -1, warp_size, offsets.shape[-1]).swapaxes(2, 3), size)

    @property
    def each_thread(self) -> int:
        return int(self.offsets.shape[2])

    def pieces(self, size: int) -> float:
        """The aligned pieces of this many bytes that each request touches, summed over the requests."""
        return _distinct(self.offsets // size) / len(self.offsets)

    def fewest(self, size: int) -> float:
        """The pieces that the requests would touch, if the lanes of each were neighbours."""
        lanes = np.count_nonzero(np.diff(np.sort(self.offsets), prepend=NOWHERE), axis=-1)
        return float(np.ceil(lanes * self.size / size).sum() / len(self.offsets))

    def distinct_sectors(self) -> float:
        return _distinct(self.offsets.reshape(len(self.offsets), -1) // SECTOR) / len(self.offsets)

    def shared_wavefronts(self) -> float:
        """The first request's bank conflicts stand for all."""
        first = self.offsets[0, 0, 0]
        ways = bank_conflicts(first, self.size, first != NOWHERE)
        least = max(1, len(set(first.tolist())) * self.size / WAVEFRONT)
        return float((self.offsets != NOWHERE).any(axis=-1).sum() / len(self.offsets) * least * ways)


def _distinct(rows: Table) -> int:
    return int(np.count_nonzero(np.diff(np.sort(rows), prepend=NOWHERE)))


def shared_offsets(buffer: Buffer, indices: Sequence[Any], swizzle: Swizzle | None) -> Any:
    """In bytes from the buffer's start."""
    *leading, (row, height), (column, width) = (0, 1), (0, 1), *zip(indices, buffer.static_shape, strict=True)
    matrix = 0
    for index, extent in leading:
        matrix = matrix * extent + index
    across, pitch = column * buffer.dtype.bytes, width * buffer.dtype.bytes
    if not swizzle:
        return (matrix * height + row) * pitch + across
    twist = row % SWIZZLE_ROWS * swizzle.width // WAVEFRONT * WIDEST_VECTOR
    within = (across // swizzle.width * height + row) * swizzle.width + (across % swizzle.width ^ twist)
    return matrix * height * pitch + within


def bank_conflicts(starts: Table, size: int, active: Any) -> int:
    """The most words that lanes which are served together want from one bank. Lanes on one word share it."""
    together = WAVEFRONT // max(size, _WORD)
    groups = (starts[at : at + together][active[at : at + together]] for at in range(0, len(starts), together))
    banks = (Counter(word % _BANKS for word in set((group // _WORD).tolist())) for group in groups)
    return max(max(it.values(), default=0) for it in banks)
