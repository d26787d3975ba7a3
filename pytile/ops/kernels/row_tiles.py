"""How the kernels along the last axis cut rows into tiles, and move those. Sizes are read at the launch.

A block takes whole rows, or one piece of a long row. It holds short, aligned rows in registers. Others are staged in
shared memory, which holds more of them, is filled asynchronously, and can be indexed at run time.
"""

from typing import Any, NamedTuple

import pytile.language as T
from pytile.ops.kernels.tensors import rows

_VECTOR_BYTES = 16
_PIECE_STEP = 64  # elements: a row's pieces are all misaligned alike, and an aligned row's share no cache line


class RowTile(NamedTuple):
    rows: int
    width: int
    threads: int
    blocks: int | None = 1  # that share a row, as a cluster. With None there are as many as it takes, and no cluster
    staged: bool = False  # then `width` must leave room for a misaligned start
    skewed: bool = False  # a row of the input and of the output may be misaligned by different amounts
    lanes: int = 0  # if set, the rows move as one contiguous run, and so many threads then share each


def input_for(tile: RowTile, M: Any, N: Any, dtype: str) -> Any:
    """The annotation of the input, whose output is (M, N)."""
    return T.Tensor((M, N), dtype) if tile.lanes else rows("X", (M, T.dynamic("L") if tile.skewed else N), dtype)


def piece_length(length: Any, blocks: int) -> Any:
    """For a row that is shared evenly."""
    return length if blocks == 1 else (length + blocks * _PIECE_STEP - 1) // (blocks * _PIECE_STEP) * _PIECE_STEP


def cut(length: Any, tile: RowTile) -> tuple[Any, Any]:
    """The length of a row's pieces, and their number."""
    if tile.blocks:
        return piece_length(length, tile.blocks), tile.blocks
    longest = tile.width - _PIECE_STEP * tile.staged
    return longest, T.ceildiv(length, longest)


@T.macro
def for_each_piece(X: Any, Y: Any, tile: RowTile, body: Any) -> None:
    """Launches a kernel that runs `body(piece)`."""
    M, N = Y.shape
    with T.Kernel(T.ceildiv(M, tile.rows) * cut(N, tile)[1], threads=tile.threads, cluster_dims=tile.blocks) as block:
        body((StagedPiece if tile.staged else FlatPiece if tile.lanes else Piece)(X, Y, tile, block))


def _weighted(value: Any, W: Any, column: Any) -> Any:
    return value if W is None else value * W[column]


class Piece:
    """A block's part of X, which becomes the same part of Y. Values come as float32, and `i` is a row of the tile."""

    def __init__(self, X: Any, Y: Any, tile: RowTile, block: Any) -> None:
        self.X, self.Y, self.tile = X, Y, tile
        self.longest, self.count = cut(Y.shape[1], tile)
        self.row, self.number = block // self.count * tile.rows, block % self.count
        self.start = self.number * self.longest

    @T.macro
    def load(self, padding: float) -> None:
        self.x = T.alloc_fragment((self.tile.rows, self.tile.width), self.X.dtype)
        T.annotate_safe_value({self.X: padding})
        T.copy(self.X[self.row, self.start], self.x)

    @T.macro
    def visit(self, body: Any) -> None:
        """Runs `body(value, i, column)` in parallel for each element, and for some padding, whose column is -1."""
        for i, j in T.Parallel(*self.x.shape):
            body(T.float32(self.x[i, j]), i, self._column(j))

    @T.macro
    def store(self, result: Any, W: Any = None) -> None:
        """Stores `result(value, i, column)` for each element, times its column's weight if there are any."""
        for i, j in T.Parallel(*self.x.shape):
            column = self.start + j
            self.Y[self.row + i, column] = _weighted(result(T.float32(self.x[i, j]), i, column), W, column)

    def _column(self, at: Any) -> Any:
        return T.if_then_else(
            T.And(at >= 0, at < T.min(self.Y.shape[1] - self.start, self.longest)), self.start + at, -1
        )


class FlatPiece(Piece):
    """Short rows that are not aligned have few whole vectors, so they move as one run, through shared memory."""

    @T.macro
    def load(self, padding: float) -> None:
        tile, N = self.tile, self.Y.shape[1]
        self.run = run = T.alloc_shared((tile.rows * tile.width,), self.X.dtype)
        self.x = T.alloc_fragment((tile.rows, tile.width), self.X.dtype)
        T.annotate_layout({self.x: T.Fragment(self.x.shape, forward_fn=self._place)})
        source = T.view(self.X, (self.Y.shape[0] * N,))
        in_flight = T.alloc_fragment(run.shape, self.X.dtype)
        for at in T.Parallel(*run.shape):
            in_flight[at] = source[self.row * N + at] if at < tile.rows * N else 0
        T.copy(in_flight, run)
        for i, j in T.Parallel(*self.x.shape):
            self.x[i, j] = run[i * N + j] if j < N else padding

    @T.macro
    def store(self, result: Any, W: Any = None) -> None:
        M, N = self.Y.shape
        target = T.view(self.Y, (M * N,))
        for i, j in T.Parallel(*self.x.shape):
            if j < N:
                self.run[i * N + j] = _weighted(result(T.float32(self.x[i, j]), i, j), W, j)
        for at in T.Parallel(*self.run.shape):
            if at < self.tile.rows * N:
                target[self.row * N + at] = self.run[at]

    def _place(self, i: Any, j: Any) -> tuple[Any, Any]:
        """Neighbouring threads take neighbouring elements, which avoids bank conflicts. A thread keeps its columns."""
        lanes = self.tile.lanes
        at_once = self.tile.threads // lanes
        return i % at_once * lanes + j % lanes, i // at_once * (self.tile.width // lanes) + j // lanes


class StagedPiece(Piece):
    """Each row is seen from the aligned address before it, so it starts `lead` elements into the tile.

    All but the partial vectors at its two ends then move as 16 bytes. Loops stop where the row does, in steps of one
    vector for each thread. If X has more columns than Y, the first are skipped: that is how a misaligned X is passed.
    """

    def __init__(self, X: Any, Y: Any, tile: RowTile, block: Any) -> None:
        super().__init__(X, Y, tile, block)
        self.vector = _VECTOR_BYTES // X.dtype.bytes
        self.step = tile.threads // tile.rows * self.vector
        self.skipped = X.shape[1] - Y.shape[1]

    @T.macro
    def load(self, padding: float) -> None:
        X, tile, vector, N = self.X, self.tile, self.vector, self.Y.shape[1]
        self.x = x = T.alloc_shared((tile.rows, tile.width), X.dtype)
        self.length = T.bind(T.clamp(N - self.start, 0, self.longest))
        most_lead = vector - 1 if tile.skewed or N % vector != 0 else 0
        self.steps: Any = T.bind(T.ceildiv(self.length + most_lead, self.step))
        origin = self.skipped + self.start
        for i, v in T.Parallel(tile.rows, tile.width // vector):
            j, lead = v * vector, self._input_lead(i)
            if 0 <= j - lead <= self.length - vector:
                source = T.access_ptr(X[self.row + i, origin + j - lead], "r")
                T.ptx_cp_async(T.access_ptr(x[i, j], "w"), source, vector)
            elif j < self.steps * self.step:
                for e in T.vectorized(vector):
                    x[i, j + e] = padding
        T.ptx_commit_group()

        def load_element(i: Any, at: Any) -> None:
            x[i, at + self._input_lead(i)] = X[self.row + i, origin + at]

        self._visit_ends(self._input_lead, load_element)
        T.ptx_wait_group(0)

    @T.macro
    def visit(self, body: Any) -> None:
        for k in range(self.steps):
            for i, j in T.Parallel(self.tile.rows, self.step):
                body(T.float32(self.x[i, k * self.step + j]), i, self._column(k * self.step + j - self._input_lead(i)))

    @T.macro
    def store(self, result: Any, W: Any = None) -> None:
        Y, vector = self.Y, self.vector

        def store_element(i: Any, at: Any, weights: Any, column: Any) -> None:
            value = T.float32(self.x[i, at + self._input_lead(i)])
            Y[self.row + i, self.start + at] = _weighted(result(value, i, self.start + at), weights, column)

        for k in T.serial(self.steps, independent=True):
            for i, v in T.Parallel(self.tile.rows, self.step // vector):
                at = k * self.step + v * vector - self._output_lead(i)
                if 0 <= at <= self.length - vector:
                    T.assume(0 <= self.start + at <= Y.shape[1] - vector)
                    weights = None if W is None else self._vector_of(W, self.start + at, -self._output_lead(i) % vector)
                    for e in T.vectorized(vector):
                        store_element(i, at + e, weights, e)
        self._visit_ends(self._output_lead, lambda i, at: store_element(i, at, W, self.start + at))

    @T.macro
    def _vector_of(self, W: Any, first: Any, shift: Any) -> Any:
        """`first` is `shift` past the start of a vector. Two aligned loads and a barrel shift beat a load for each."""
        vector = self.vector
        held = T.alloc_local((2 * vector,), W.dtype)
        for half in T.static_range(2):
            for e in T.vectorized(vector):
                held[half * vector + e] = W[(first // vector + half) * vector + e]
        for bit in T.static_range(vector.bit_length() - 2, -1, -1):
            if shift & (1 << bit):
                for e in T.unroll(vector + (1 << bit) - 1):
                    held[e] = held[e + (1 << bit)]
        return held

    @T.macro
    def _visit_ends(self, lead_of: Any, body: Any) -> None:
        """Runs `body(i, at)` for the elements before the first whole vector, and after the last."""
        vector = self.vector
        for i, e in T.Parallel(self.tile.rows, 2 * vector):
            head = -lead_of(i) % vector
            tail = head + T.max(self.length - head, 0) // vector * vector
            at = e if e < vector else tail + e - vector
            if at < self.length and (e < head or e >= vector):
                body(i, at)

    def _output_lead(self, i: Any) -> Any:
        return (self.row + i) % self.vector * (self.Y.shape[1] % self.vector) % self.vector

    def _input_lead(self, i: Any) -> Any:
        if not self.tile.skewed:
            return self._output_lead(i)
        pitch = T.int32(self.X.strides[0] % self.vector)
        return ((self.row + i) % self.vector * pitch + self.skipped) % self.vector
