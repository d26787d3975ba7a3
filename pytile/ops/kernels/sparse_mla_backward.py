"""The gradients of sparse latent attention. A block owns those of some heads of a query, and adds to the cache's."""

from typing import Any

import pytile
import pytile.language as T
from pytile.ops.kernels.latent import Sizes
from pytile.ops.kernels.latent_keys import ChosenKeys, Gather
from pytile.ops.kernels.latent_plain import Tiles
from pytile.ops.kernels.online_softmax import FAST_MATH, INV_SUM, LOG2E, ROW_MAX, at_most
from pytile.ops.kernels.tensors import elements, rows

BY_COLUMN = T.GemmWarpPolicy.FullCol
_CHUNK = 128  # columns of the cache's gradient that are held at once


@pytile.jit(pass_configs=FAST_MATH)
def sparse_mla_backward(sizes: Sizes, tiles: Tiles) -> Any:
    """The queries of all sequences lie along one axis. `DCache` must start as zeros."""
    heads, dim, value_dim, dtype = sizes
    batch, length, queries, chosen = T.dynamic("batch, length, queries, chosen")
    head_tiles = T.ceildiv(heads, tiles.heads)
    parts = [it for it in (range(value_dim), range(value_dim, dim)) if it]  # of a row: the value, and the rest
    chunks = [part[at : at + _CHUNK] for part in parts for at in range(0, len(part), _CHUNK)]

    @T.prim_func
    def sparse_mla_backward(
        Q: rows("q", (queries, heads, dim), dtype),
        Cache: rows("cache", (batch, length, dim), dtype),
        Indices: elements("indices", (queries, chosen), "int32"),
        Out: rows("out", (queries, heads, value_dim), dtype),
        Norms: T.Tensor((queries, heads, 2), "float32"),
        DOut: rows("d_out", (queries, heads, value_dim), dtype),
        DLse: elements("d_lse", (queries, heads), "float32"),
        DQ: T.Tensor((queries, heads, dim), dtype),
        DCache: T.Tensor((batch, length, dim), "float32"),
        scale: T.float32,
    ) -> None:
        with T.Kernel(queries * head_tiles, threads=tiles.threads) as block:
            q = T.alloc_shared((tiles.heads, dim), dtype)
            d_out = T.alloc_shared((tiles.heads, value_dim), dtype)
            kv = T.alloc_shared((tiles.keys, dim), dtype)
            entries = T.alloc_shared((tiles.keys,), "int32")
            norms = T.alloc_shared((tiles.heads, 2), "float32")  # with the inverse sum as its log2
            mean = T.alloc_shared((tiles.heads,), "float32")  # of the weights' gradients, weighted
            weights = T.alloc_shared((tiles.heads, tiles.keys), dtype)
            d_scores = T.alloc_shared((tiles.heads, tiles.keys), dtype)
            scores = T.alloc_fragment((tiles.heads, tiles.keys), "float32")
            d_weights = T.alloc_fragment((tiles.heads, tiles.keys), "float32")
            d_q = [T.alloc_fragment((tiles.heads, len(part)), "float32") for part in parts]

            query, head = block // head_tiles, block % head_tiles * tiles.heads
            sequence = query // (queries // batch)
            keys = ChosenKeys(Cache, chosen, sequence, Indices[query, :])
            gather = Gather(keys, tiles.keys, tiles.threads)
            gather.look_up(0)
            gather.start(0, kv)
            T.ptx_commit_group()

            T.copy(Q[query, head, 0], q)
            T.copy(DOut[query, head, 0], d_out)
            T.reduce_sum(T.float32(d_out) * T.float32(Out[query, head : head + tiles.heads]), mean)
            for i in T.Parallel(tiles.heads):
                mean[i] -= DLse[query, head + i]
                norms[i, ROW_MAX] = Norms[query, head + i, ROW_MAX]
                norms[i, INV_SUM] = T.log2(Norms[query, head + i, INV_SUM])
            for acc in d_q:
                T.clear(acc)

            for step in T.serial(T.ceildiv(chosen, tiles.keys)):
                gather.record(entries, lambda entry: entry)
                gather.look_up(step + 1)
                T.ptx_wait_group(0)
                T.gemm(q, kv, scores, transpose_B=True, policy=BY_COLUMN, clear_accum=True)
                T.gemm(d_out, kv[:, :value_dim], d_weights, transpose_B=True, policy=BY_COLUMN, clear_accum=True)
                for i, j in T.Parallel(tiles.heads, tiles.keys):
                    exponent = (scores[i, j] - norms[i, ROW_MAX]) * (scale * LOG2E) + norms[i, INV_SUM]
                    scores[i, j] = T.if_then_else(keys.is_present(entries[j]), T.exp2(at_most(exponent, 0.0)), 0.0)
                    d_weights[i, j] = scores[i, j] * (d_weights[i, j] - mean[i]) * scale
                T.copy(scores, weights)
                T.copy(d_weights, d_scores)
                for part, acc in zip(parts, d_q, strict=True):
                    T.gemm(d_scores, kv[:, part.start : part.stop], acc, policy=BY_COLUMN)
                gather.start(step + 1, kv)
                T.ptx_commit_group()

                # Transposed, so that neighbouring threads add to neighbouring elements of a row of the cache.
                for columns in chunks:
                    d_kv = T.alloc_fragment((len(columns), tiles.keys), "float32")
                    T.gemm(q[:, columns.start : columns.stop], d_scores, d_kv, transpose_A=True, clear_accum=True)
                    if columns.start < value_dim:
                        T.gemm(d_out[:, columns.start : columns.stop], weights, d_kv, transpose_A=True)
                    for j, i in T.Parallel(len(columns), tiles.keys):
                        T.atomic_add(DCache[sequence, entries[i], columns.start + j], d_kv[j, i])

            T.ptx_wait_group(0)
            for part, acc in zip(parts, d_q, strict=True):
                T.copy(acc, q[:, part.start : part.stop])
            T.copy(q, DQ[query, head, 0])

    return sparse_mla_backward
