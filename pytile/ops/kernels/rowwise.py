"""Kernels along the last axis. `row_tiles` has how they hold rows.

Each piece of a long row is reduced to a summary, and is then finished from the summaries of all the row's pieces. The
blocks of a cluster exchange theirs, so the row is read once. Otherwise a first kernel stores them, and it is read
twice.
"""

from typing import Any, Literal

import pytile
import pytile.language as T
from pytile.ops.kernels.online_softmax import FAST_MATH, LOG2E, MASKED
from pytile.ops.kernels.row_tiles import Piece, RowTile, cut, for_each_piece, input_for
from pytile.ops.kernels.tensors import rows

_Op = Literal["sum", "max"]

# The maximum stays finite, so that a piece that is wholly masked sums to 0.
_START: dict[_Op, Any] = {"sum": 0.0, "max": T.min_value("float32")}
_COMBINE: dict[_Op, Any] = {"sum": lambda a, b: a + b, "max": T.max}


@T.macro
def _reduce_rows(op: _Op, piece: Piece, term: Any) -> Any:
    """The sum or maximum of `term(value, i)` over each row `i`."""
    result = T.alloc_reducer(piece.tile.rows, "float32", op)
    T.fill(result, _START[op])

    def update(value: Any, i: Any) -> None:
        result[i] = _COMBINE[op](result[i], term(value, i))

    piece.visit(update)
    T.finalize_reducer(result)
    return result


@T.macro
def _reduce_pieces(op: _Op, count: Any, tile: RowTile, term: Any) -> Any:
    """The same of `term(n)` for each n below `count`, as one row."""
    result = T.alloc_fragment((1,), "float32")
    T.fill(result, _START[op])
    if tile.blocks:  # so few that each thread takes them all, with no barrier
        for n in T.static_range(count):
            result[0] = _COMBINE[op](result[0], term(n))
    else:
        terms = T.alloc_fragment((1, tile.threads), "float32")
        for first in range(0, count, tile.threads):
            for i, n in T.Parallel(*terms.shape):
                terms[i, n] = term(first + n) if first + n < count else _START[op]
            T.reduce(terms, result, op, 1, False)
    return result


@T.macro
def _store_summaries(X: Any, Y: Any, tile: RowTile, padding: float, size: int, summarise: Any) -> Any:
    """Launches a kernel that gives the `size` numbers of `summarise(piece)` for each row and piece."""
    Summaries = T.alloc_global((Y.shape[0], cut(Y.shape[1], tile)[1], size), "float32")

    def body(piece: Piece) -> None:
        piece.load(padding)
        for k, part in enumerate(summarise(piece)):
            T.copy(part, Summaries[piece.row, piece.number, k])

    for_each_piece(X, Y, tile, body)
    return Summaries


@T.macro
def _gather_summaries(summary: Any) -> Any:
    own = T.alloc_shared((len(summary),), "float32")
    for k, part in enumerate(summary):
        T.copy(part, own[k])
    return T.cluster_all_gather(own)


@T.macro
def _normalise(
    X: Any, Y: Any, tile: RowTile, padding: float, size: int, summarise: Any, merge: Any, finish: Any
) -> None:
    """Launches the kernels that run `finish(piece, *summary)`, with the summary of whole rows.

    That is `summarise(piece)`, or for a row in pieces `merge(summaries, count)`. Both give `size` fragments.
    """
    Summaries = None if tile.blocks else _store_summaries(X, Y, tile, padding, size, summarise)

    def body(piece: Piece) -> None:
        piece.load(padding)
        if tile.blocks == 1:
            summary = summarise(piece)
        else:
            summaries = _gather_summaries(summarise(piece)) if tile.blocks else Summaries[piece.row, :, :]
            summary = merge(summaries, piece.count)
        finish(piece, *summary)

    for_each_piece(X, Y, tile, body)


@pytile.jit
def rms_norm(dtype: str, weight_dtype: str | None, tile: RowTile) -> Any:
    M, N = T.dynamic("M, N")

    @T.prim_func
    def rms_norm(
        X: input_for(tile, M, N, dtype),
        Y: T.Tensor((M, N), dtype),
        W: T.Tensor((N,), weight_dtype or dtype),
        eps: T.float32,
    ) -> None:
        def summarise(piece: Piece) -> list[Any]:
            return [_reduce_rows("sum", piece, lambda value, _: value * value)]

        def merge(summaries: Any, count: Any) -> list[Any]:
            return [_reduce_pieces("sum", count, tile, lambda n: summaries[n, 0])]

        def finish(piece: Piece, squares: Any) -> None:
            gain = T.alloc_fragment((tile.rows,), "float32")
            for i in T.Parallel(tile.rows):
                gain[i] = T.rsqrt(squares[i] / N + eps)
            piece.store(lambda value, i: value * gain[i], W if weight_dtype else None)

        _normalise(X, Y, tile, 0.0, 1, summarise, merge, finish)

    return rms_norm


@pytile.jit(pass_configs=FAST_MATH)
def softmax(dtype: str, tile: RowTile) -> Any:
    M, N = T.dynamic("M, N")

    def exp(x: Any) -> Any:
        return T.exp2(x * LOG2E)

    @T.prim_func
    def softmax(X: input_for(tile, M, N, dtype), Y: T.Tensor((M, N), dtype)) -> None:
        def summarise(piece: Piece) -> list[Any]:
            peak = _reduce_rows("max", piece, lambda value, _: value)
            return [peak, _reduce_rows("sum", piece, lambda value, i: exp(value - peak[i]))]

        def merge(summaries: Any, count: Any) -> list[Any]:
            peak = _reduce_pieces("max", count, tile, lambda n: summaries[n, 0])
            return [
                peak,
                _reduce_pieces("sum", count, tile, lambda n: summaries[n, 1] * exp(summaries[n, 0] - peak[0])),
            ]

        def finish(piece: Piece, peak: Any, total: Any) -> None:
            scale = T.alloc_fragment((tile.rows,), "float32")
            for i in T.Parallel(tile.rows):
                scale[i] = 1.0 / total[i]
            piece.store(lambda value, i: exp(value - peak[i]) * scale[i])

        _normalise(X, Y, tile, MASKED, 2, summarise, merge, finish)

    return softmax


@pytile.jit
def cumsum(dtype: str, tile: RowTile) -> Any:
    """It takes neither a staged tile nor a cluster."""
    M, N = T.dynamic("M, N")

    @T.prim_func
    def cumsum(X: rows("X", (M, N), dtype), Y: T.Tensor((M, N), dtype)) -> None:
        def summarise(piece: Piece) -> list[Any]:
            return [_reduce_rows("sum", piece, lambda value, _: value)]

        Sums = None if tile.blocks else _store_summaries(X, Y, tile, 0.0, 1, summarise)

        def scan(piece: Piece) -> None:
            row, start = piece.row, piece.start
            x = T.alloc_shared((tile.rows, tile.width), "float32")
            T.copy(X[row, start], x)
            before = None if tile.blocks else _reduce_pieces("sum", piece.number, tile, lambda n: Sums[row, n, 0])
            T.cumsum(x, dim=1)
            for i, j in T.Parallel(*x.shape):
                Y[row + i, start + j] = x[i, j] if tile.blocks else x[i, j] + before[i]

        for_each_piece(X, Y, tile, scan)

    return cumsum
