"""Chooses a GEMM's tile sizes, and whether to split it along K, by an estimate of the time."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from pytile.math import cdiv
from pytile.ops.kernels.tiling import Tiles

# One SM's throughput in a clock cycle, while all SMs work. These are fitted to an H100.
_MULTIPLY_ADDS = 2048  # of 16-bit operands
_L2_BYTES = 86
_MEMORY_BYTES = 11.4
_DECODED_WEIGHTS = 24
_RESULTS_BY_TMA, _OTHER_RESULTS, _TRANSPOSED_RESULTS = 17, 13, 6
# What more a load costs: of A, whose lines many SMs read at once, and of rows that do not start at a sector.
_CONTENTION, _STRADDLING = 1.8, 1.8
# In clocks.
_SECOND_KERNEL, _EACH_PART = 1700, 240
# In a cluster of two with TMA multicast, the blocks also wait for each other. Only a large GEMM repays that, or
# one whose rows straddle sectors, which even repays padding an odd count of rows of tiles.
_MULTICAST_ROWS, _MULTICAST_WAVES, _PADDED_ROWS = 16, 3, 7


class Problem(NamedTuple):
    M: int
    N: int
    K: int
    a_bits: int = 16
    b_bits: int = 16

    @property
    def straddles(self) -> bool:
        return bool(self.K * self.a_bits % 256 or self.N % 16)


class Plan(NamedTuple):
    tiles: Tiles
    workers: int  # the blocks of split-K or stream-K; 0 if no tile is split


@lru_cache(maxsize=4096)
def choose_plan(
    problem: Problem, candidates: tuple[Tiles, ...], sm_count: int, split_k: int | None = None, stream_k: bool = False
) -> Plan:
    def plans(tiles: Tiles) -> Iterator[Plan]:
        down, count, steps = _grid(problem, tiles)
        room = sm_count * tiles.resident
        if stream_k:
            choices = [room]
        elif split_k:
            choices = [count * split_k if split_k > 1 else 0]
        else:
            choices = [0, room // count * count, room]
        multicast = down >= _MULTICAST_ROWS and down % 2 == 0 and count > _MULTICAST_WAVES * sm_count
        multicast |= problem.straddles and count > sm_count and (down % 2 == 0 or down >= _PADDED_ROWS)
        for workers in choices:
            yield Plan(tiles, min(workers, count * steps)) if workers else Plan(tiles._replace(multicast=multicast), 0)

    return min((plan for tiles in candidates for plan in plans(tiles)), key=lambda it: _clocks(problem, it, sm_count))


def _grid(problem: Problem, tiles: Tiles) -> tuple[int, int, int]:
    """The rows of tiles, all the tiles, and the steps of each."""
    down = cdiv(problem.M, tiles.rows)
    return down, down * cdiv(problem.N, tiles.columns), cdiv(problem.K, tiles.depth)


def _clocks(problem: Problem, plan: Plan, sm_count: int) -> float:
    (M, N, K, a_bits, b_bits), (tiles, workers) = problem, plan
    down, count, steps = _grid(problem, tiles)
    area = tiles.rows * tiles.columns
    decoding = tiles.columns / _DECODED_WEIGHTS if b_bits < a_bits else 0
    loaded = (tiles.rows * a_bits * _CONTENTION + tiles.columns * b_bits) / 8
    loaded *= _STRADDLING if problem.straddles else 1
    step = tiles.depth * _overlapped(area * a_bits / 16 / _MULTIPLY_ADDS + decoding, loaded / _L2_BYTES)
    # Under stream-K the tiles of a column are at different steps, so each fetches B for itself.
    fetches = down if workers % count else 1
    memory = (M * a_bits + N * b_bits * fetches) * K / 8 / sm_count / _MEMORY_BYTES
    stored = _TRANSPOSED_RESULTS if tiles.transposed else _OTHER_RESULTS if tiles.columns % 64 else _RESULTS_BY_TMA
    blocks = workers or count
    busy = cdiv(blocks, sm_count) * (cdiv(count * steps, blocks) * step + cdiv(count, blocks) * area / stored)
    if not workers:
        return _overlapped(memory, busy)
    parts = workers + (count if workers % count else 0)
    merge = _SECOND_KERNEL + _EACH_PART * parts / count + parts * area * 4 / sm_count / _MEMORY_BYTES
    return _overlapped(memory, busy) + merge


def _overlapped(*times: float) -> float:
    """Work on different units takes a little longer than its longest part."""
    return float(sum(time**3.4 for time in times) ** (1 / 3.4))
