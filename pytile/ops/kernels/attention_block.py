"""The steps of FlashAttention's mainloop and epilogue, for a tile of queries. The kernel loads the keys and values."""

from typing import Any, NamedTuple

import pytile.language as T
from pytile.math import cdiv
from pytile.ops.kernels.online_softmax import MASKED, OnlineSoftmax, SoftmaxInLanes
from pytile.runtime.devices import choose_target

BY_ROW = T.GemmWarpPolicy.FullRow


class Heads(NamedTuple):
    """What an attention kernel is compiled for."""

    q_count: int
    kv_count: int
    dim: int
    value_dim: int
    dtype: str

    @property
    def group(self) -> int:
        """The query heads that share one head of keys and values."""
        return self.q_count // self.kv_count

    @property
    def width(self) -> int:
        return tile_width(self.dim)

    @property
    def value_width(self) -> int:
        return tile_width(self.value_dim)


class Tiles(NamedTuple):
    queries: int
    keys: int
    stages: int
    threads: int


def tile_width(dim: int) -> int:
    """A tile may be wider than its tensor: the rest loads as zeros, and is not stored."""
    return cdiv(dim, 32) * 32


@T.macro
def load(Source: Any, tile: Any, batch: Any, first: Any, head: Any) -> None:
    """From a tensor of (batch, position, head, feature)."""
    rows, width = tile.shape
    T.copy(Source[batch, first : first + rows, head, 0:width], tile)


@T.macro
def store(tile: Any, Target: Any, batch: Any, first: Any, head: Any, rows: Any = None) -> None:
    """Stores the first `rows`, or else all that lie in the tensor."""
    count = tile.shape[0] if rows is None else rows
    T.copy(tile, Target[batch, first : first + count, head, 0 : tile.shape[1]])


@T.macro
def clear_from(tile: Any, row: Any) -> None:
    """For rows that are not this sequence's. A weight of 0 is not enough, as they may hold NaN."""
    if row < tile.shape[0]:
        for i, j in T.Parallel(*tile.shape):
            if i >= row:
                tile[i, j] = 0


class AttentionBlock:
    """Load `q`. For each `k` and `v`, call `qk_gemm`, `mask`, `softmax_step` and `pv_gemm`. Then call `epilogue`."""

    @T.macro
    def __init__(self, heads: Heads, tiles: Tiles, scale: Any) -> None:
        q = T.alloc_shared((tiles.queries, heads.width), heads.dtype)
        k = T.alloc_shared((tiles.keys, heads.width), heads.dtype)
        v = T.alloc_shared((tiles.keys, heads.value_width), heads.dtype)
        scores = T.alloc_fragment((tiles.queries, tiles.keys), "float32")
        weights = T.alloc_fragment((tiles.queries, tiles.keys), heads.dtype)
        acc = T.alloc_fragment((tiles.queries, heads.value_width), "float32")
        T.clear(acc)
        self.q, self.k, self.v, self.scores, self.weights, self.acc = q, k, v, scores, weights, acc
        self.softmax = (OnlineSoftmax if choose_target().is_amd else SoftmaxInLanes)(tiles.queries, scale)

    def qk_gemm(self) -> None:
        T.gemm(self.q, self.k, self.scores, transpose_B=True, policy=BY_ROW, clear_accum=True)

    @T.macro
    def modify(self, change: Any) -> None:
        """Each score becomes `change(score, row, column)`."""
        for i, j in T.Parallel(*self.scores.shape):
            self.scores[i, j] = change(self.scores[i, j], i, j)

    @T.macro
    def mask(self, sees: Any) -> None:
        """`sees(row, column)` is a condition. Where it is linear, the compiler skips tiles that it cannot change."""
        for i, j in T.Parallel(*self.scores.shape):
            self.scores[i, j] = T.if_then_else(sees(i, j), self.scores[i, j], MASKED)

    @T.macro
    def softmax_step(self) -> None:
        self.softmax.step(self.scores)
        T.copy(self.scores, self.weights)
        self.softmax.rescale(self.acc)

    def pv_gemm(self) -> None:
        T.gemm(self.weights, self.v, self.acc, policy=BY_ROW)

    @T.macro
    def epilogue(self, Out: Any, batch: Any, first: Any, head: Any, rows: Any = None, sink: Any = None) -> None:
        staged = T.alloc_shared(self.acc.shape, self.v.dtype)
        self.softmax.end(self.acc, sink)
        T.copy(self.acc, staged)
        store(staged, Out, batch, first, head, rows)
