"""Buffers that know which of their elements were never written, and who has touched the others."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from .numbers import DType, require


class Mode(IntEnum):
    """Several parties may use one element if they all do so in the same mode, and it is not WRITE."""

    WRITE = 1
    READ = 2
    ADD = 4
    MAX = 8
    MIN = 16
    ACCUMULATE = 32  # `+=` in a parallel loop


class Claims:
    """Finds races among parties that nothing orders: blocks, threads or parallel iterations."""

    NOBODY, SEVERAL = -1, -2

    def __init__(self, size: int) -> None:
        self.party = np.full(size, self.NOBODY, np.int32)
        self.modes = np.zeros(size, np.uint8)

    def add(self, elements: np.ndarray, parties, mode: Mode) -> None:
        before = self.party[elements]
        self.party[elements] = parties
        met = elements[(self.party[elements] != parties) | ((before != self.NOBODY) & (before != parties))]
        self.party[met] = self.SEVERAL
        self.modes[elements] |= np.uint8(mode)
        require(not met.size or (mode != Mode.WRITE and self.modes[met] == mode), "a race")


class Buffer:
    """A local buffer has one copy for each lane. NaN marks what was never written."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, scope: str, copies: int = 1) -> None:
        self.shape, self.dtype, self.scope = shape, dtype, scope
        self.size, self.copies = math.prod(shape), copies
        self.data = np.full(copies * self.size, np.nan)
        self.added = np.zeros(self.size)  # the magnitudes of all unordered additions
        self.blocks = Claims(self.size) if scope == "global" else None

    def locate(self, indices) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the elements that exist, and a mask of which those are."""
        require(len(indices) == len(self.shape), "the wrong number of indices")
        number, inside = np.zeros(1, int), np.ones(1, bool)
        for index, side in zip(indices, self.shape, strict=True):
            index = np.asarray(index, int)
            number, inside = number * side + index, inside & (index >= 0) & (index < side)
        require(self.scope == "global" or inside, "an index leaves an on-chip buffer")
        return number[inside], inside

    def claim(self, elements: np.ndarray, block: int, mode: Mode) -> None:
        if self.blocks:
            self.blocks.add(elements, block, mode)

    def read(self, elements: np.ndarray, inside: np.ndarray) -> np.ndarray:
        result = np.zeros(inside.shape)
        result[inside] = self.data[elements]
        require(~np.isnan(result), "a read of something never written")
        return result

    def update(self, elements: np.ndarray, values: np.ndarray, mode: Mode) -> None:
        require(values == np.trunc(values), "a fraction is stored")
        if mode == Mode.WRITE:
            self.data[elements] = values
            return
        require(~np.isnan(self.data[elements]), "an update of something never written")
        if mode in (Mode.MAX, Mode.MIN):
            (np.maximum if mode == Mode.MAX else np.minimum).at(self.data, elements, values)
            return
        np.add.at(self.added, elements, abs(values))
        require(abs(self.data[elements]) + self.added[elements] <= self.dtype.exact_limit, "a sum depends on order")
        np.add.at(self.data, elements, values)


@dataclass(frozen=True)
class View:
    """A box in a buffer, as one block sees it. A point walks no axes."""

    buffer: Buffer
    block: int
    origin: tuple[int, ...]
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def _locate(self, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
        steps = dict(zip(self.axes, np.indices(self.shape, sparse=True), strict=True))
        elements, inside = self.buffer.locate([at + steps.get(axis, 0) for axis, at in enumerate(self.origin)])
        self.buffer.claim(elements, self.block, mode)
        return elements, inside

    def read(self) -> np.ndarray:
        return self.buffer.read(*self._locate(Mode.READ))

    def write(self, values, mode: Mode = Mode.WRITE) -> None:
        elements, inside = self._locate(mode)
        self.buffer.update(elements, np.broadcast_to(values, inside.shape)[inside], mode)
