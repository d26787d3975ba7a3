"""One tile of keys against one of queries, in attention's backward pass: from the scores to their gradients."""

from typing import Any

import pytile.language as T
from pytile.ops.kernels.attention_block import BY_ROW, Heads, Tiles
from pytile.ops.kernels.online_softmax import LOG2E, MASKED, at_most
from pytile.ops.kernels.scoring import Scoring
from pytile.ops.kernels.sequences import PositionMask

# The rows of a tile's statistics. A weight is 2 ** ((score - shift) * gain - offset), and nearly every shift is 0.
OFFSET, DELTA, SHIFT, HAS_SHIFTS = range(4)


class GradientBlock:
    """Load `k`, `v`, `q`, `d_out` and `stats`. `differentiate` then fills `weights` and `d_logits`, keys by queries."""

    @T.macro
    def __init__(self, heads: Heads, tiles: Tiles, softmax_scale: Any) -> None:
        bm, bn, dtype = tiles.queries, tiles.keys, heads.dtype
        # With fewer than 16 keys for each warp, warps share rows, and pass their operands through shared memory.
        alloc_operand = T.alloc_fragment if 2 * bn >= tiles.threads else T.alloc_shared
        k = T.alloc_shared((bn, heads.width), dtype)
        v = T.alloc_shared((bn, heads.value_width), dtype)
        q = T.alloc_shared((bm, heads.width), dtype)
        d_out = T.alloc_shared((bm, heads.value_width), dtype)
        stats = T.alloc_shared((4, bm), "float32")
        weights = alloc_operand((bn, bm), dtype)
        d_logits = alloc_operand((bn, bm), dtype)
        d_logits_shared = d_logits if alloc_operand is T.alloc_shared else T.alloc_shared((bn, bm), dtype)
        self.k, self.v, self.q, self.d_out, self.stats, self.gain = k, v, q, d_out, stats, softmax_scale * LOG2E
        self.weights, self.d_logits, self.d_logits_shared = weights, d_logits, d_logits_shared

    @T.macro
    def differentiate(
        self, query: Any, key: Any, mask: PositionMask, scoring: Scoring, is_partial: Any, adds_gradients: bool
    ) -> None:
        """The tiles start at `query` and `key`. With `adds_gradients`, it adds to those of the captured tensors."""
        shape, stats, mods = self.weights.shape, self.stats, scoring.mods
        scores = T.alloc_fragment(shape, "float32")
        d_scores = T.alloc_fragment(shape, "float32")
        needs_originals = adds_gradients and len(mods.load_slopes) > 0
        # What the chain rule needs of each score before its score_mod: the score itself, or just the slope there.
        kept = T.alloc_fragment(shape, "float32") if needs_originals or mods.slope is not None else None
        keys, queries = key + T.arange(shape[0])[:, None], query + T.arange(shape[1])

        T.gemm(self.k, self.q, scores, transpose_B=True, policy=BY_ROW, clear_accum=True)
        T.gemm(self.v, self.d_out, d_scores, transpose_B=True, policy=BY_ROW, clear_accum=True)
        if mods.score is not None:
            for j, i in T.Parallel(*shape):
                original = scores[j, i]
                value = scoring.at(original, query + i, key + j)
                scores[j, i] = value(mods.score)
                if kept is not None:
                    kept[j, i] = original if needs_originals else value(mods.slope)
            # Past the last query, a score_mod may have given anything.
            scores[:] = T.where(queries < mask.queries, scores, MASKED)
        if mods.mask is not None and is_partial:
            for j, i in T.Parallel(*shape):
                scores[j, i] = T.if_then_else(scoring.sees(query + i, key + j), scores[j, i], MASKED)
        scores[:] = T.where(mask.sees(queries, keys), scores, MASKED)
        if stats[HAS_SHIFTS, 0] != 0:  # a huge score may round differently here, past the row's maximum
            scores[:] = at_most(scores - stats[SHIFT, :], stats[OFFSET, :] / self.gain)
        scores[:] = T.exp2(T.fma(scores, self.gain, -stats[OFFSET, :]))
        T.copy(scores, self.weights)
        for j, i in T.Parallel(*shape):
            gradient = scores[j, i] * (d_scores[j, i] - stats[DELTA, i])
            if kept is None:
                self.d_logits[j, i] = gradient
            else:
                if needs_originals and scores[j, i] != 0:
                    scoring.add_gradients(scoring.at(kept[j, i], query + i, key + j), gradient)
                slope = scoring.slope(kept[j, i], query + i, key + j) if needs_originals else kept[j, i]
                # Where a score is masked, its slope may be NaN.
                self.d_logits[j, i] = 0.0 if scores[j, i] == 0 else gradient * slope

    def share_d_logits(self) -> None:
        """For the queries' gradient, which reads them transposed."""
        if self.d_logits_shared is not self.d_logits:
            T.copy(self.d_logits, self.d_logits_shared)
