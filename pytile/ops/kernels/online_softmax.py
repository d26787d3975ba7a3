"""Online softmax: the rows arrive one tile of columns at a time. Every attention kernel here uses it."""

import math
from typing import Any

import pytile
import pytile.language as T

LOG2E = math.log2(math.e)
FAST_MATH = {pytile.PassConfigKey.TL_ENABLE_FAST_MATH: True}
MASKED = -math.inf
# The running maximum starts finite, so that a wholly masked row gets weights of 0, not NaN, with no test in the loop.
INITIAL_MAX = -float.fromhex("0x1.fffffep127")
ROW_MAX, INV_SUM = 0, 1  # a row's statistics, from which its weights can be recomputed
# Conditional rescaling: the maximum is updated only when a weight would pass 2 ** this. Weights still fit 16 bits.
_HEADROOM = 8
# Past this offset, a residue could push weights out of 16 bits. Scores are then so coarse that any below the maximum
# has next to no weight, so a gain that is only roughly right will do.
_HUGE = 2.0**27


def at_most(value: Any, limit: Any) -> Any:
    """Unlike T.min, it keeps a NaN."""
    return T.if_then_else(value > limit, limit, value)


class OnlineSoftmax:
    """Of `scale * scores`, for a positive scale. Make it in a kernel, `step` and `rescale` for each tile, and `end`.

    A weight takes one FMA: `2 ** (score * gain - offset)`, where the offset is `row_max * gain`, rounded. What the
    rounding leaves, the `residue`, scales all of a row's weights alike, and is taken out at the end.
    """

    @T.macro
    def __init__(self, rows: int, scale: Any) -> None:
        row_max, residue, total, correction = (T.alloc_fragment((rows,), "float32") for _ in range(4))
        T.clear(residue)
        T.clear(total)
        gain = scale * LOG2E
        # A power of two near the gain, which leaves no residue, and overflows only if the scaled score does.
        exponent_bits = T.reinterpret(T.float32(scale), "int32") & 0x7F800000
        round_gain = T.reinterpret(exponent_bits, "float32") * (2.0 if scale < 1 else 1.0)
        T.fill(row_max, INITIAL_MAX / T.max(round_gain, 1.0))
        self.rows, self.scale, self.gain, self.round_gain = rows, scale, gain, round_gain
        self.row_max, self.residue, self.total, self.correction = row_max, residue, total, correction

    @T.macro
    def step(self, scores: Any) -> None:
        """Turns scores into weights, relative to each row's running maximum."""
        gain, offset = (T.alloc_fragment((self.rows,), "float32") for _ in range(2))
        tile_max = T.reduce_max(scores)
        for i in T.Parallel(self.rows):
            row_max = tile_max[i] if (tile_max[i] - self.row_max[i]) * self.gain > _HEADROOM else self.row_max[i]
            gain[i] = self.round_gain if T.abs(row_max * self.gain) > _HUGE else self.gain
            offset[i] = T.ieee_mul(row_max, gain[i])
            residue = T.fma(row_max, gain[i], -offset[i])
            self.correction[i] = T.exp2((self.row_max[i] - row_max) * self.gain + (residue - self.residue[i]))
            self.row_max[i], self.residue[i] = row_max, residue
        scores[:] = T.exp2(T.fma(scores, gain[:, None], -offset[:, None]))
        self._add_up(scores)

    @T.macro
    def rescale(self, acc: Any) -> None:
        """Corrects the accumulator for the change of maximum in the last step."""
        for i, j in T.Parallel(*acc.shape):
            if self.correction[i] != 1:
                acc[i, j] *= self.correction[i]

    @T.macro
    def end(self, acc: Any = None, sink: Any = None) -> None:
        """Leaves in `correction` what normalises each row, and applies it to `acc`. A wholly masked row stays 0.

        `lse` then has the log-sum-exp of the scaled scores, in base e. A `sink` is one more logit, with no value.
        """
        lse = T.alloc_fragment((self.rows,), "float32")
        for i in T.Parallel(self.rows):
            undone = T.exp2(-self.residue[i])
            top, total, kept = self.row_max[i] * self.scale, self.total[i] * undone, 1.0
            if sink is not None:
                lead = MASKED if total == 0 and not T.isnan(sink) else top - sink
                kept = 1.0 if lead > 0 else T.exp(lead)
                top, total = top if lead > 0 else sink, total * kept + (T.exp(-lead) if lead > 0 else 1.0)
            self.correction[i] = 0.0 if total == 0 else kept * undone / total
            lse[i] = top + T.log(total)
        self.lse = lse
        if acc is not None:
            acc *= self.correction[:, None]

    def store_norm(self, Norms: Any, place: tuple[Any, ...], row: Any) -> None:
        """After `end`. A weight is `exp((score - row_max) * scale) * inv_sum`. A large `lse` would be too coarse."""
        Norms[*place, ROW_MAX] = self.row_max[row]
        Norms[*place, INV_SUM] = self.correction[row] * T.exp2(self.residue[row])

    @T.macro
    def _add_up(self, weights: Any) -> None:
        self.total[:] = self.total * self.correction + T.reduce_sum(weights)


class SoftmaxInLanes(OnlineSoftmax):
    """Where one of NVIDIA's warps holds whole rows, a lane has every eighth column. It sums its own until the end."""

    @T.macro
    def __init__(self, rows: int, scale: Any) -> None:
        OnlineSoftmax.__init__(self, rows, scale)
        sums = T.alloc_fragment((rows, 8), "float32")
        T.clear(sums)
        self.sums = sums

    @T.macro
    def end(self, acc: Any = None, sink: Any = None) -> None:
        T.reduce_sum(self.sums, self.total, dim=1)
        OnlineSoftmax.end(self, acc, sink)

    @T.macro
    def _add_up(self, weights: Any) -> None:
        for i, j in T.Parallel(*self.sums.shape):
            self.sums[i, j] *= self.correction[i]
            for first in T.static_range(0, weights.shape[1], 8):
                self.sums[i, j] += weights[i, first + j]
