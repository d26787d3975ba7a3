"""Right and wrong uses, for Pyright. It reports an `ignore` comment that has no error to hide."""

from typing import assert_type

import torch

import pytile
import pytile.language as T
from pytile.language.core.arrays import Array, Element, Ref
from pytile.language.core.tile_expressions import TileExpression
from pytile.language.core.values import Value


@T.macro
def add_peak(total: T.Ref, x: T.FragmentBuffer, dtype: T.dtype):
    total = total + T.cast(T.reduce_max(T.exp(x), dim=0)[0], dtype)


@pytile.jit(out_idx=[1])
def factory(n, block=32):
    @T.prim_func
    def main(X: T.Tensor((n, n), "float32"), Y: T.Tensor[[n, n], T.float32], gain: T.float32):
        with T.Kernel(1, 1, threads=32) as (col, row):
            x, half = T.alloc_fragment((block, block), T.float32), T.alloc_shared((block, block), torch.float16)
            T.copy(X[row * block, col * block], x)
            for i, j in T.Parallel(block, block):
                x[i, j] = max(x[i, j], 0) / assert_type(i + j + 1, Value) if i < j else -abs(x[i, j])
            assert_type(x[0, 0], Element)
            assert_type(x[0, :], Array)
            assert_type(T.exp2(1 - x), TileExpression)
            half[...] = T.where(T.arange(block)[:, None] <= T.arange(block), x.T, -T.float32(X[:block, :block]))
            x *= 2
            scaled = x / T.reduce_sum(T.float32(X[:block, :block]))[:, None]
            T.gemm(x.to("float16"), half, scaled, transpose_B=True)
            T.copy(scaled, Y[0, 0])
        with T.Kernel(1, threads=32) as tile:
            total, pair, line = T.alloc_var("float32", 0), T.alloc_local(2, "float16"), T.alloc_fragment(block, "float")
            T.copy(X[tile, :block], line)
            for k in range(tile + 1):
                total += line[0] * k
            add_peak(assert_type(total, Ref), line, torch.float32)
            for k in T.static_range(pair.shape[0]):
                pair[k] = total
            for i in T.Parallel(block):
                Y[0, i] = T.extract_lane(T.add2(T.float16x2(total, line[i]), 1), 0)
            pair[0:2] = T.mul2(pair[0:2], pair[0:2])

    return main


@pytile.jit
def eager(X, Z: T.Tensor, gain: T.float32, block=32):
    N = T.const("N")
    X: T.Tensor((N,), "float32")
    Z: T.Tensor[[N], T.float32]
    Y = T.empty((N,), X.dtype)
    with T.Kernel(T.ceildiv(N, block)) as (tile,):
        for i in T.Parallel(block):
            Y[tile * block + i] = X[tile * block + i] * gain + Z[i]
    return Y


@pytile.jit(target="sm_80")
def two_outputs(n):
    Low, High = T.empty(n), T.empty(n)
    with T.Kernel(1):
        Low[:], High[:] = 0, 1
    return Low, High


def right(x: torch.Tensor):
    kernel = assert_type(factory(32, block=32), pytile.JITKernel)
    kernel(x, 2.0).sum()
    assert_type(factory.with_settings(target="sm_80").compile(32), pytile.JITKernel)
    assert_type(pytile.compile(factory.get_tir(32), out_idx=1), pytile.JITKernel)
    assert_type(eager(x, x, 2.0), torch.Tensor)
    assert_type(eager.compile(T.Tensor((8,)), N=8), pytile.JITKernel)
    assert_type(two_outputs(8), list[torch.Tensor])
    assert_type(pytile.autotune("block")(factory)(32), pytile.JITKernel)
    assert_type(pytile.autotune(eager)(x, x, 2.0), torch.Tensor)
    assert_type(pytile.profile(kernel, x, 2.0), pytile.profiling.Profile)
    assert_type(pytile.ops.softmax(x), torch.Tensor)
    pytile.ops.attention(x, x, x).float()
    _out, _lse = pytile.ops.attention(x, x, x, return_lse=True)


def wrong(x: torch.Tensor):
    a = T.alloc_shared((64, 64), "float16")
    T.gem(a, a, a)  # pyright: ignore[reportAttributeAccessIssue]
    T.gemm(a, a, a, transpose_b=True)  # pyright: ignore[reportCallIssue]
    T.gemm(a[0, 0], a, a)  # pyright: ignore[reportArgumentType]
    T.alloc_fragment((64, 64))  # pyright: ignore[reportCallIssue]
    T.float16x3(0)  # pyright: ignore[reportAttributeAccessIssue]
    (a * 2).sum()  # pyright: ignore[reportAttributeAccessIssue]
    a[0.5, 0] = 1  # pyright: ignore[reportArgumentType]
    T.Kernel(1, thread=128)  # pyright: ignore[reportCallIssue]
    with T.Kernel(1, 1) as (_x, _y, _z):  # pyright: ignore[reportAssignmentType]
        for _i, _j in T.Parallel(64):  # pyright: ignore[reportGeneralTypeIssues]
            pass
    factory(32, blok=32)  # pyright: ignore[reportCallIssue]
    factory.compile()  # pyright: ignore[reportCallIssue]
    factory(32).get_source()  # pyright: ignore[reportAttributeAccessIssue]
    eager(x, x, 2.0, blok=32)  # pyright: ignore[reportCallIssue]
    pytile.jit(out_index=[1])  # pyright: ignore[reportCallIssue]
    pytile.profile(eager, x)  # pyright: ignore[reportCallIssue]
    pytile.ops.attention(x, x, x, casual=True)  # pyright: ignore[reportCallIssue]
