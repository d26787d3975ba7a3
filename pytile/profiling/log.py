"""The tensor that a kernel logs its clock reads in. cpp_templates/cuda/time_log.h writes it."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from pytile.ir.dtypes import UINT32
from pytile.ir.expressions import ZERO, Address, Buffer, Const, Expr, Var

_MOST_PAIRS = 1 << 24
_END = 0xFFFFFFFF


class Log(NamedTuple):
    """A kernel's extra parameter, and each thread's place in it."""

    buffer: Buffer
    samples: Var
    length: Var
    position: Buffer

    @classmethod
    def new(cls) -> Self:
        samples, tracks, length = Var("log_samples"), Var("log_tracks"), Var("log_length")
        buffer = Buffer("time_log", (samples, tracks, length, Const(2)), UINT32, "global")
        return cls(buffer, samples, length, Buffer("log_index", (), UINT32, "local"))

    @property
    def state(self) -> tuple[Expr, ...]:
        """The first arguments of each function that writes it."""
        return Address(self.position, ()), Address(self.buffer, (ZERO,)), self.length


class Run(NamedTuple):
    """What one thread of one block logged."""

    track: int
    block: int
    sm: int
    start: int  # nanoseconds, modulo 2**32
    nanoseconds: int
    sites: NDArray[np.uint32]  # from 0
    cycles: NDArray[np.uint32]


class Sums(NamedTuple):
    """For each track of the average block."""

    share: NDArray[np.float64]  # of the site that was timed
    seconds: NDArray[np.float64]


def empty_log(tracks: int, device: torch.device, samples: int = 1024, length: int = 256) -> torch.Tensor:
    samples = max(1, min(samples, _MOST_PAIRS // (tracks * length)))
    return torch.zeros(samples, tracks, length, 2, dtype=torch.int32, device=device).view(torch.uint32)


def with_room(log: torch.Tensor) -> torch.Tensor:
    """If a row has filled up, a new log with longer rows for fewer blocks, unless that would be too large."""
    samples, tracks, length, _ = log.shape
    if not _overflowed(log) or tracks * length * 4 > _MOST_PAIRS:
        return log
    return empty_log(tracks, log.device, min(samples, blocks_of(log)), length * 4)


def _overflowed(log: torch.Tensor) -> bool:
    last_sites = log.view(torch.int32)[:, :, -2, 0]
    return bool((last_sites > 0).any())


def blocks_of(log: torch.Tensor) -> int:
    """That were launched."""
    return int(log.view(torch.int32)[0, 0, 0, 0])


def mean_sums(log: torch.Tensor) -> Sums:
    rows = _words(log).reshape(*log.shape[:2], -1)
    logged = rows[rows[:, 0, 0] > 0]
    of_site, cycles, nanoseconds = logged[..., 2:5].sum(0, np.float64).T
    return Sums(of_site / np.maximum(cycles, 1), nanoseconds / max(len(logged), 1) / 1e9)


def _words(log: torch.Tensor) -> NDArray[np.uint32]:
    return log.view(torch.int32).cpu().numpy().view(np.uint32)


def runs_of(log: torch.Tensor) -> list[Run]:
    """Those that reached their end."""
    found = []
    for rows in _words(log):
        for track, row in enumerate(rows):
            if len(ends := np.flatnonzero(row[3:, 0] == _END)):
                (_, block), (sm, start), pairs = row[0].tolist(), row[1].tolist(), row[2 : 3 + ends[0]]
                nanoseconds = (int(row[3 + ends[0], 1]) - start) % 2**32
                found.append(Run(track, block, sm, start, nanoseconds, pairs[1:, 0] - 1, np.diff(pairs[:, 1])))
    return found
