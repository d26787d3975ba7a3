"""A softmax whose rows arrive one tile of columns at a time. Every attention kernel here uses it."""

import math
from typing import Any

import pytile
import pytile.language as T

LOG2E, LN2 = math.log2(math.e), math.log(2)
FAST_MATH = {pytile.PassConfigKey.TL_ENABLE_FAST_MATH: True}
MASKED = -math.inf
# A peak starts finite, so that a wholly masked row gets weights of 0, not NaN, with no test in the loop.
NO_PEAK = -1e30
# A peak moves only when a weight would pass 2 ** this. Weights still fit 16 bits, and most steps rescale nothing.
_HEADROOM = 8


class OnlineSoftmax:
    """Of `scale * scores`, for a positive scale. Make it in a kernel, `step` and `rescale` for each tile, and `end`."""

    @T.macro
    def __init__(self, rows: int, scale: Any) -> None:
        peak = T.alloc_fragment((rows,), "float32")
        total = T.alloc_fragment((rows,), "float32")
        shrink = T.alloc_fragment((rows,), "float32")
        T.fill(peak, NO_PEAK)
        T.clear(total)
        gain = scale * LOG2E
        self.rows, self.gain, self.peak, self.total, self.shrink = rows, gain, peak, total, shrink

    @T.macro
    def begin_with(self, logit: Any) -> None:
        """Gives each row a first column, which takes weight and has no value: a sink. `logit(row)` is not scaled."""
        for i in T.Parallel(self.rows):
            self.peak[i] = T.max(logit(i) * LOG2E / self.gain, NO_PEAK)
            self.total[i] = T.if_then_else(self.peak[i] > NO_PEAK, 1.0, 0.0)

    @T.macro
    def step(self, scores: Any) -> None:
        """Turns scores into weights, relative to each row's peak so far."""
        new_peak = T.alloc_fragment((self.rows,), "float32")
        T.reduce_max(scores, new_peak, dim=1)
        for i in T.Parallel(self.rows):
            new_peak[i] = new_peak[i] if (new_peak[i] - self.peak[i]) * self.gain > _HEADROOM else self.peak[i]
        for i in T.Parallel(self.rows):
            self.shrink[i] = T.exp2((self.peak[i] - new_peak[i]) * self.gain)
        T.copy(new_peak, self.peak)
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = T.exp2(scores[i, j] * self.gain - self.peak[i] * self.gain)
        self._add_up(scores)

    @T.macro
    def rescale(self, acc: Any) -> None:
        """Shrinks what was gathered before the last step, by as much as that step raised the peak."""
        for i, j in T.Parallel(*acc.shape):
            if self.shrink[i] != 1:
                acc[i, j] *= self.shrink[i]

    @T.macro
    def end(self, acc: Any = None) -> None:
        """Leaves in `shrink` what normalises each row, and applies it to `acc`. A wholly masked row stays 0."""
        for i in T.Parallel(self.rows):
            self.shrink[i] = T.if_then_else(self.total[i] == 0, 0.0, 1 / self.total[i])
        if acc is not None:
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] *= self.shrink[i]

    def log_sum_exp(self, row: Any) -> Any:
        """After the `end`: of the scaled scores, in base e. That of a wholly masked row is -inf."""
        return (self.peak[row] * self.gain + T.log2(self.total[row])) * LN2

    @T.macro
    def _add_up(self, weights: Any) -> None:
        part = T.alloc_fragment((self.rows,), "float32")
        T.reduce_sum(weights, part, dim=1)
        for i in T.Parallel(self.rows):
            self.total[i] = self.total[i] * self.shrink[i] + part[i]


class SoftmaxInLanes(OnlineSoftmax):
    """Where one of NVIDIA's warps holds whole rows, a lane has every eighth column. It sums its own until the end."""

    @T.macro
    def __init__(self, rows: int, scale: Any) -> None:
        OnlineSoftmax.__init__(self, rows, scale)
        sums = T.alloc_fragment((rows, 8), "float32")
        T.clear(sums)
        self.sums = sums

    @T.macro
    def end(self, acc: Any = None) -> None:
        T.reduce_sum(self.sums, self.total, dim=1, clear=False)
        OnlineSoftmax.end(self, acc)

    @T.macro
    def _add_up(self, weights: Any) -> None:
        for i in T.Parallel(self.rows):
            self.total[i] *= self.shrink[i]  # a sink's weight
        for i, j in T.Parallel(*self.sums.shape):
            self.sums[i, j] *= self.shrink[i]
            for first in T.static_range(0, weights.shape[1], 8):
                self.sums[i, j] += weights[i, first + j]
