"""The GEMMs of a gated MLP, whose activation is in their epilogues. A mixture of experts runs the same kernels.

Its rows are then assignments of tokens to experts, which `routing.sort` has ordered by expert and padded to whole
tiles. `Experts` gives each tile's expert, and `Assignments` each row's token and choice. Both have -1 for none.
"""

import math
from typing import Any, NamedTuple

import pytile
import pytile.language as T
from pytile.ops.kernels.matmul import mainloop, stored
from pytile.ops.kernels.online_softmax import FAST_MATH
from pytile.ops.kernels.routing import load_tokens
from pytile.ops.kernels.tensors import elements, rows
from pytile.ops.kernels.tiling import Tiles

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_LINEAR, _CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


class Gated(NamedTuple):
    dtype: str
    activation: str
    top_k: int = 0  # the experts of each token, or 0 for a dense MLP


def _activate(activation: str, x: Any) -> tuple[Any, Any]:
    """The value and the slope."""
    if activation == "gelu":
        share = 0.5 + 0.5 * T.erf(x * math.sqrt(0.5))
        return x * share, share + x * T.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    inner, inner_slope = (
        (x, 1) if activation == "silu" else (x * (_LINEAR + _CUBIC * x * x), _LINEAR + 3 * _CUBIC * x * x)
    )
    share = T.sigmoid(inner)
    return x * share, share + x * share * (1 - share) * inner_slope


@T.macro
def _for_each_tile(Experts: Any, Result: Any, tiles: Tiles, body: Any) -> None:
    """Launches a kernel that runs `body(expert, row, column)`."""
    M, N = Result.shape
    with T.Kernel(T.ceildiv(N, tiles.columns), T.ceildiv(M, tiles.rows), threads=tiles.threads) as (x, y):
        T.use_swizzle(8)  # which also lifts the grid's limit on y
        expert = 0 if Experts is None else Experts[y]
        if expert >= 0:
            body(expert, y * tiles.rows, x * tiles.columns)


@pytile.jit(pass_configs=FAST_MATH)
def forward(how: Gated, keeps: bool, tiles: Tiles) -> Any:
    """`Hidden = activation(Gate) * Up`, times the assignment's weight. It stores those two if it `keeps` them."""
    tokens, M, N, K, count, choices, tile_count = T.dynamic("tokens, M, N, K, count, choices, tile_count")
    dtype, shape = how.dtype, (tiles.rows, tiles.columns)

    @T.prim_func
    def gated_forward(
        X: rows("X", (tokens, K), dtype),
        GateWeight: rows("GateWeight", (count, N, K), dtype),
        UpWeight: rows("UpWeight", (count, N, K), dtype),
        Experts: elements("Experts", (tile_count,), "int32"),
        Assignments: T.Tensor((M,), "int32"),
        Weights: elements("Weights", (choices,), "float32"),
        Hidden: T.Tensor((M, N), dtype),
        Gate: rows("Gate", (M, N), dtype),
        Up: rows("Up", (M, N), dtype),
    ) -> None:
        def compute(expert: Any, row: Any, column: Any) -> None:
            x = T.alloc_shared((tiles.rows, tiles.depth), dtype)
            gate_weight, up_weight = (T.alloc_shared((tiles.columns, tiles.depth), dtype) for _ in range(2))
            gate, up = (T.alloc_fragment(shape, "float32") for _ in range(2))
            T.clear(gate)
            T.clear(up)
            for k in T.Pipelined(T.ceildiv(K, tiles.depth), num_stages=tiles.stages):
                load_tokens(X, Assignments, how.top_k, row, k * tiles.depth, x)
                T.copy(GateWeight[expert, column, k * tiles.depth], gate_weight)
                T.copy(UpWeight[expert, column, k * tiles.depth], up_weight)
                T.gemm(x, gate_weight, gate, transpose_B=True)
                T.gemm(x, up_weight, up, transpose_B=True)
            if keeps:
                T.copy(gate, Gate[row, column])
                T.copy(up, Up[row, column])
            for i, j in T.Parallel(*shape):
                up[i, j] *= _activate(how.activation, gate[i, j])[0] * (
                    Weights[Assignments[row + i]] if how.top_k else 1
                )
            T.copy(up, Hidden[row, column])

        _for_each_tile(Experts if how.top_k else None, Hidden, tiles, compute)

    return gated_forward


@pytile.jit(pass_configs=FAST_MATH)
def backward(how: Gated, tiles: Tiles) -> Any:
    """The gradient of `Hidden` never leaves registers. `Hidden` itself is computed again, so it need not be kept.

    `dWeights` has a row for each column of tiles, which the caller adds up.
    """
    tokens, M, N, K, count, choices, tile_count = T.dynamic("tokens, M, N, K, count, choices, tile_count")
    dtype, shape = how.dtype, (tiles.rows, tiles.columns)

    @T.prim_func
    def gated_backward(
        dOut: rows("dOut", (tokens, K), dtype),
        DownWeight: rows("DownWeight", (count, K, N), dtype),
        Gate: rows("Gate", (M, N), dtype),
        Up: rows("Up", (M, N), dtype),
        Experts: elements("Experts", (tile_count,), "int32"),
        Assignments: T.Tensor((M,), "int32"),
        Weights: elements("Weights", (choices,), "float32"),
        Hidden: T.Tensor((M, N), dtype),
        dGate: rows("dGate", (M, N), dtype),
        dUp: rows("dUp", (M, N), dtype),
        dWeights: elements("dWeights", (T.ceildiv(N, tiles.columns), choices), "float32"),
    ) -> None:
        def compute(expert: Any, row: Any, column: Any) -> None:
            d_out = T.alloc_shared((tiles.rows, tiles.depth), dtype)
            down_weight = T.alloc_shared((tiles.depth, tiles.columns), dtype)
            gate, up = (T.alloc_shared(shape, dtype) for _ in range(2))
            d_hidden = T.alloc_fragment(shape, "float32")
            hidden, d_gate, d_up = (T.alloc_fragment(shape, dtype) for _ in range(3))
            T.clear(d_hidden)
            for k in T.Pipelined(T.ceildiv(K, tiles.depth), num_stages=tiles.stages):
                load_tokens(dOut, Assignments, how.top_k, row, k * tiles.depth, d_out)
                T.copy(DownWeight[expert, k * tiles.depth, column], down_weight)
                T.gemm(d_out, down_weight, d_hidden)
            T.copy(Gate[row, column], gate)
            T.copy(Up[row, column], up)
            for i, j in T.Parallel(*shape):
                weight = Weights[Assignments[row + i]] if how.top_k else 1
                value, slope = _activate(how.activation, T.float32(gate[i, j]))
                hidden[i, j] = value * up[i, j] * weight
                d_gate[i, j] = d_hidden[i, j] * weight * up[i, j] * slope
                d_up[i, j] = d_hidden[i, j] * weight * value
                if how.top_k:
                    d_hidden[i, j] *= value * up[i, j]
            T.copy(hidden, Hidden[row, column])
            T.copy(d_gate, dGate[row, column])
            T.copy(d_up, dUp[row, column])
            if how.top_k:
                d_weight = T.alloc_fragment((tiles.rows,), "float32")
                T.reduce_sum(d_hidden, d_weight, dim=1)
                for i in T.Parallel(tiles.rows):
                    dWeights[column // tiles.columns, Assignments[row + i]] = d_weight[i]

        _for_each_tile(Experts if how.top_k else None, Hidden, tiles, compute)

    return gated_backward


@pytile.jit
def project(dtype: str, transpose_b: bool, tiles: Tiles) -> Any:
    """`C = A @ B[expert]`. A dense MLP has `matmul` for this."""
    M, N, K, count, tile_count = T.dynamic("M, N, K, count, tile_count")

    @T.prim_func
    def project(
        A: rows("A", (M, K), dtype),
        B: rows("B", (count, *stored((K, N), transpose_b)), dtype),
        Experts: elements("Experts", (tile_count,), "int32"),
        C: T.Tensor((M, N), dtype),
    ) -> None:
        def compute(expert: Any, row: Any, column: Any) -> None:
            acc = T.alloc_fragment((tiles.rows, tiles.columns), "float32")
            T.clear(acc)
            mainloop(A, B[expert, :, :], (False, transpose_b), tiles, acc, row, column, 0, T.ceildiv(K, tiles.depth))
            T.copy(acc, C[row, column])

        _for_each_tile(Experts, C, tiles, compute)

    return project
