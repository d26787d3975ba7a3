"""Rotary position embedding. Its backward pass is the same kernel, turning the other way."""

from typing import Any, NamedTuple

import pytile
import pytile.language as T
from pytile.ops.kernels.tensors import rows

_THREADS, _ELEMENTS = 128, 4096  # of a block, roughly


class Rotation(NamedTuple):
    dim: int
    pairs: int  # features past twice this are copied
    interleaved: bool
    dtype: str
    table_dtype: str


@pytile.jit
def rope(how: Rotation) -> Any:
    batch, length, heads = T.dynamic("batch, length, heads")
    tables = T.dynamic("tables")
    height, pairs = max(_ELEMENTS // pytile.next_power_of_2(how.dim), 1), how.pairs

    @T.prim_func
    def rope(
        X: rows("X", (batch, length, heads, how.dim), how.dtype),
        Cos: rows("Cos", (tables, length, pairs), how.table_dtype),
        Sin: rows("Sin", (tables, length, pairs), how.table_dtype),
        Y: T.Tensor((batch, length, heads, how.dim), how.dtype),
        direction: T.float32,
    ) -> None:
        across = T.ceildiv(length * heads, height)
        with T.Kernel(batch * across, threads=_THREADS) as block:
            b, first = block // across, block % across * height
            table = T.min(b, tables - 1)
            for i, j in T.Parallel(height, pairs):
                position, head = divmod(first + i, heads)
                left, right = (2 * j, 2 * j + 1) if how.interleaved else (j, pairs + j)
                cos, sin = T.float32(Cos[table, position, j]), Sin[table, position, j] * direction
                x, y = X[b, position, head, left], X[b, position, head, right]
                Y[b, position, head, left] = x * cos - y * sin
                Y[b, position, head, right] = y * cos + x * sin
            if how.dim > 2 * pairs:
                for i, j in T.Parallel(height, how.dim - 2 * pairs):
                    position, head = divmod(first + i, heads)
                    Y[b, position, head, 2 * pairs + j] = X[b, position, head, 2 * pairs + j]

    return rope
