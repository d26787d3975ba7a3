"""Reductions of rows that may lie in several pieces.

Each piece of a long row is reduced to a summary, and is then finished from the summaries of all the row's pieces. The
blocks of a cluster exchange theirs, so the row is read once. Otherwise a first kernel stores them, and it is read
twice.
"""

from typing import Any, Literal

import pytile.language as T
from pytile.ops.kernels.online_softmax import LOG2E
from pytile.ops.kernels.row_tiles import Piece, RowTile, cut, for_each_piece

_Op = Literal["sum", "max"]

# The maximum stays finite, so that a piece that is wholly masked sums to 0.
_START: dict[_Op, Any] = {"sum": 0.0, "max": T.min_value("float32")}
_COMBINE: dict[_Op, Any] = {"sum": lambda a, b: a + b, "max": T.max}


@T.macro
def reduce_rows(op: _Op, piece: Piece, term: Any) -> Any:
    """The sum or maximum of `term(value, i, column)` over each row `i`."""
    result = T.alloc_reducer(piece.tile.rows, "float32", op)
    T.fill(result, _START[op])

    def update(value: Any, i: Any, column: Any) -> None:
        result[i] = _COMBINE[op](result[i], term(value, i, column))

    piece.visit(update)
    T.finalize_reducer(result)
    return result


@T.macro
def reduce_pieces(op: _Op, count: Any, tile: RowTile, term: Any) -> Any:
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
def store_summaries(X: Any, Y: Any, tile: RowTile, padding: float, size: int, summarise: Any) -> Any:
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
def normalise(
    X: Any, Y: Any, tile: RowTile, padding: float, size: int, summarise: Any, merge: Any, finish: Any
) -> None:
    """Launches the kernels that run `finish(piece, *summary)`, with the summary of whole rows.

    That is `summarise(piece)`, or for a row in pieces `merge(summaries, count)`. Both give `size` fragments.
    """
    Summaries = None if tile.blocks else store_summaries(X, Y, tile, padding, size, summarise)

    def body(piece: Piece) -> None:
        piece.load(padding)
        if tile.blocks == 1:
            summary = summarise(piece)
        else:
            summaries = _gather_summaries(summarise(piece)) if tile.blocks else Summaries[piece.row, :, :]
            summary = merge(summaries, piece.count)
        finish(piece, *summary)

    for_each_piece(X, Y, tile, body)


def exp(x: Any) -> Any:
    return T.exp2(x * LOG2E)


def softmax_of_pieces(summaries: Any, count: Any, tile: RowTile) -> list[Any]:
    """Merges summaries that start with a maximum, and a sum of exponentials relative to that."""
    peak = reduce_pieces("max", count, tile, lambda n: summaries[n, 0])
    return [peak, reduce_pieces("sum", count, tile, lambda n: summaries[n, 1] * exp(summaries[n, 0] - peak[0]))]
