"""Attention's tile scheduler: which tiles of queries each block takes, and in what order."""

import math
from typing import Any, NamedTuple

import pytile.language as T
from pytile.math import cdiv
from pytile.ops.kernels.attention_block import Heads

_MIN_UTILIZATION = 0.9  # of the SMs, for persistent blocks that take causal tiles two at a time
_FEW_WAVES = 12
# As so many queries: a backward block's start and end, summing its part of dK and dV, and launching those sums.
_BLOCK_OVERHEAD, _PART_OVERHEAD, _SUM_OVERHEAD = 128, 128, 200
_STAYS_IN_L2 = 36 << 20  # bytes of queries and of their gradients
_MISSING_L2 = 1.3  # times as long


class TileScheduler(NamedTuple):
    """Jobs go round-robin to `workers` blocks. All three fields are run-time arguments.

    A job is one tile or, if `paired` is 1, two from opposite ends, which under a causal mask makes all jobs equal.
    The longest tiles come first, in `row_group` rows at a time. A row is one head of one sequence.
    """

    workers: Any
    paired: Any
    row_group: Any

    def iterations(self, worker: Any, rows: Any, tiles: Any) -> Any:
        return T.ceildiv(rows * self._jobs(tiles) - worker, self.workers) << self.paired

    def tile_at(self, worker: Any, iteration: Any, tiles: Any) -> tuple[Any, Any]:
        """The row and the tile. If `paired`, the middle tile of an odd count is computed twice, harmlessly."""
        position, row = divmod((iteration >> self.paired) * self.workers + worker, self.row_group)
        group, job = divmod(position, self._jobs(tiles))
        tile = T.if_then_else((iteration & self.paired) == 0, tiles - 1 - job, job)
        return T.max(group * self.row_group + row, 0), T.max(tile, 0)  # a TMA store needs proof of that

    def _jobs(self, tiles: Any) -> Any:
        return (tiles + self.paired) >> self.paired


def plan_scheduler(rows: int, tiles: int, causal: bool, sm_count: int, may_persist: bool) -> TileScheduler:
    """A persistent block overlaps the next tile's loads with its epilogue, but then the jobs must be equal."""
    count, pairs = rows * tiles, rows * cdiv(tiles, 2)
    if may_persist and not causal:
        return TileScheduler(min(count, sm_count), 0, 1)
    if may_persist and count / 2 >= _MIN_UTILIZATION * cdiv(pairs, sm_count) * sm_count:
        return TileScheduler(min(pairs, sm_count), 1, 1)
    # With few waves, the longest tiles must all start first. With many, a row's tiles must find its keys in L2.
    return TileScheduler(count, 0, rows if causal and count <= _FEW_WAVES * sm_count else 1)


def plan_backward(batch: int, heads: Heads, tiles: int, length: int, is_uneven: bool, sm_count: int) -> tuple[int, int]:
    """The backward kernel's `parts` and `row_group`, for so many tiles of keys and queries in a sequence."""
    fitting = _STAYS_IN_L2 / (length * (6 * heads.dim + 2 * heads.value_dim))  # heads

    def row_group(each: int) -> int:
        most = max(fitting / each, 1) if is_uneven else 1
        return max(it for it in _divisors(batch * heads.q_count // each) if it <= most)

    def duration(each: int) -> float:
        """In queries that one block goes through. Uneven blocks take from all of a sequence's to nearly none."""
        overhead = _BLOCK_OVERHEAD + _PART_OVERHEAD * (each < heads.group)
        rows, longest = batch * heads.q_count // each, each * length + overhead
        if not is_uneven:
            return cdiv(rows * tiles, sm_count) * longest
        row = tiles / sm_count * (longest + overhead) / 2
        # Uneven blocks reach each head at different times, so all the heads of the rows in flight are in use.
        row *= _MISSING_L2 if each > 1 and min(rows, sm_count / tiles) * each > fitting else 1
        return max(rows * row + longest / 8, (rows - row_group(each)) * row + 0.7 * longest)  # the last group is late

    each = min(_divisors(heads.group), key=lambda it: duration(it) + _SUM_OVERHEAD * (it < heads.group))
    return heads.q_count // each, row_group(each)


def _divisors(number: int) -> list[int]:
    small = [it for it in range(1, math.isqrt(number) + 1) if number % it == 0]
    return [number // it for it in small] + small[::-1]
