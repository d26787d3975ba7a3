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


class OnlineSoftmax:
    """Of `scale * scores`, for a positive scale. Make it in a kernel, then `step` and `rescale` for each tile."""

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
        part = T.alloc_fragment((self.rows,), "float32")
        T.reduce_max(scores, new_peak, dim=1)
        for i in T.Parallel(self.rows):
            new_peak[i] = T.max(new_peak[i], self.peak[i])
        for i in T.Parallel(self.rows):
            self.shrink[i] = T.exp2((self.peak[i] - new_peak[i]) * self.gain)
        T.copy(new_peak, self.peak)
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = T.exp2(scores[i, j] * self.gain - self.peak[i] * self.gain)
        T.reduce_sum(scores, part, dim=1)
        for i in T.Parallel(self.rows):
            self.total[i] = self.total[i] * self.shrink[i] + part[i]

    @T.macro
    def rescale(self, acc: Any) -> None:
        """Shrinks what was gathered before the last step, by as much as that step raised the peak."""
        for i, j in T.Parallel(*acc.shape):
            acc[i, j] *= self.shrink[i]

    @T.macro
    def normalise(self, acc: Any) -> None:
        for i in T.Parallel(self.rows):
            self.shrink[i] = self.inverse_total(i)
        self.rescale(acc)

    def inverse_total(self, row: Any) -> Any:
        """What normalises a row. A wholly masked one stays 0."""
        return T.if_then_else(self.total[row] == 0, 0.0, 1 / self.total[row])

    def log_sum_exp(self, row: Any) -> Any:
        """Of the scaled scores, in base e. That of a wholly masked row is -inf."""
        return (self.peak[row] * self.gain + T.log2(self.total[row])) * LN2
