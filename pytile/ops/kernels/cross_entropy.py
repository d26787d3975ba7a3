"""Cross-entropy of each row of logits, and its gradient, for which the row is still read only once."""

from typing import Any, Literal, NamedTuple

import pytile
import pytile.language as T
from pytile.ops.kernels.online_softmax import FAST_MATH, MASKED
from pytile.ops.kernels.row_summaries import exp, normalise, reduce_pieces, reduce_rows, softmax_of_pieces
from pytile.ops.kernels.row_tiles import Piece, RowTile
from pytile.ops.kernels.tensors import elements

_SCALED = 4096  # elements of a block


class Loss(NamedTuple):
    dtype: str
    target_dtype: str
    smoothed: bool
    capped: bool
    padded: bool  # some columns at the end are no classes
    gradient: Literal["none", "apart", "in place"]


@pytile.jit(pass_configs=FAST_MATH)
def cross_entropy(how: Loss, tile: RowTile) -> Any:
    """A row's gradient is multiplied by its element of `Scales`."""
    M, N = T.dynamic("M, N")

    @T.prim_func
    def cross_entropy(
        X: T.Tensor((M, N), how.dtype),
        dX: T.Tensor((M, N), how.dtype),
        Target: elements("Target", (M,), how.target_dtype),
        Scales: elements("Scales", (M,), "float32"),
        Losses: T.Tensor((M,), "float32"),
        classes: T.int32,
        ignored: T.int64,
        smoothing: T.float32,
        cap: T.float32,
    ) -> None:
        def capped(value: Any) -> Any:
            """Not T.tanh, whose fast form is too coarse to be multiplied by a cap."""
            return cap - 2 * cap / (exp(value * (2 / cap)) + 1) if how.capped else value

        def logit(value: Any, column: Any, otherwise: float) -> Any:
            if not (how.padded or how.capped or otherwise != MASKED):
                return value
            return T.if_then_else(T.cast(column, "uint32") < T.cast(classes, "uint32"), capped(value), otherwise)

        def summarise(piece: Piece) -> list[Any]:
            peak = reduce_rows("max", piece, lambda value, _, column: logit(value, column, MASKED))
            total = reduce_rows("sum", piece, lambda value, i, column: exp(logit(value, column, MASKED) - peak[i]))
            picked = T.alloc_fragment((tile.rows,), "float32")
            for i in T.Parallel(tile.rows):
                target = Target[piece.row + i]
                is_own = piece.start <= target < piece.start + piece.longest and target != ignored
                picked[i] = (1 - smoothing) * capped(T.float32(X[piece.row + i, target])) if is_own else 0.0
            if how.smoothed:
                logits = reduce_rows("sum", piece, lambda value, _, column: logit(value, column, 0.0))
                picked += logits * (smoothing / classes)
            return [peak, total, picked]

        def merge(summaries: Any, count: Any) -> list[Any]:
            picked = reduce_pieces("sum", count, tile, lambda n: summaries[n, 2])
            return [*softmax_of_pieces(summaries, count, tile), picked]

        def finish(piece: Piece, peak: Any, total: Any, picked: Any) -> None:
            targets = T.alloc_fragment((tile.rows,), "int32")
            scales, gains = (T.alloc_fragment((tile.rows,), "float32") for _ in range(2))
            for i in T.Parallel(tile.rows):
                target = Target[piece.row + i]
                T.device_assert(target == ignored or 0 <= target < classes, "a target is out of range")
                if piece.number == 0:
                    Losses[piece.row + i] = 0.0 if target == ignored else peak[i] - picked[i] + T.log(total[i])
                if how.gradient != "none":
                    targets[i] = -1 if target == ignored else target
                    scales[i] = Scales[piece.row + i]
                    gains[i] = scales[i] / total[i]

            def gradient(value: Any, i: Any, column: Any) -> Any:
                score, scale = capped(value), scales[i]
                hit = T.if_then_else(column == targets[i], scale - scale * smoothing, 0)
                slope = exp(score - peak[i]) * gains[i] - hit
                slope = slope - scale * (smoothing / classes) if how.smoothed else slope
                slope = slope * (1 - score * score * (1 / (cap * cap))) if how.capped else slope
                return T.if_then_else(targets[i] < 0, 0.0, slope)

            if how.gradient != "none":
                piece.store(gradient)

        normalise(X, dX if how.gradient == "apart" else X, tile, MASKED, 3, summarise, merge, finish)

    return cross_entropy


@pytile.jit
def scale(dtype: str, out_dtype: str) -> Any:
    """Multiplies by a number that only the device knows."""
    size = T.dynamic("size", "int64")

    @T.prim_func
    def scale(
        X: T.Tensor((size,), dtype), Scale: elements("Scale", (1,), "float32"), Y: T.Tensor((size,), out_dtype)
    ) -> None:
        with T.Kernel(T.ceildiv(size, _SCALED), threads=256) as block:
            for i in T.Parallel(_SCALED):
                Y[block * _SCALED + i] = X[block * _SCALED + i] * Scale[0]

    return scale
