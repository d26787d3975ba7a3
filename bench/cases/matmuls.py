"""GEMMs, against cuBLAS and torch's other kernels."""

from dataclasses import replace
from functools import partial

import torch
from timing import Call
from torch import Tensor

from cases.case import Case
from pytile.ops import compress_sparse, grouped_matmul, matmul, reference, scaled_matmul, sparse_matmul

# The (N, K) of each weight in a layer of Llama 3 8B.
LAYER = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}


def linear(M: int, N: int, K: int) -> Case:
    return Case(
        lambda: [torch.randn(M, K).bfloat16(), torch.randn(N, K).bfloat16().T],
        reference.matmul,
        2 * M * N * K,
        "TFLOP/s",
        pytile=lambda *tensors: partial(matmul, *tensors),
        library=lambda *tensors: partial(torch.matmul, *tensors),
        group="matmul",
    )


def scaled(M: int, N: int, K: int) -> Case:
    def inputs() -> list[Tensor]:
        a, weight = (torch.randn(rows, K).to(torch.float8_e4m3fn) for rows in (M, N))
        return [a, weight.T, torch.rand(K // 128, M).T, torch.rand(N // 128, K // 128).T]  # stored as cuBLAS needs

    return Case(
        inputs,
        reference.scaled_matmul,
        2 * M * N * K,
        "TFLOP/s",
        pytile=lambda *tensors: partial(scaled_matmul, *tensors),
        library=lambda *tensors: partial(torch._scaled_mm, *tensors, out_dtype=torch.bfloat16),
    )


def grouped(groups: int, M: int, N: int, K: int) -> Case:
    def inputs() -> list[Tensor]:
        sizes = torch.randint(groups, (M,)).bincount(minlength=groups)
        offsets = torch.cat((sizes.new_zeros(1), sizes.cumsum(0))).int()
        return [torch.randn(M, K).bfloat16(), torch.randn(groups, N, K).bfloat16().mT, offsets]

    return Case(
        inputs,
        reference.grouped_matmul,
        2 * M * N * K,
        "TFLOP/s",
        pytile=lambda *tensors: partial(grouped_matmul, *tensors),
        library=lambda a, b, offsets: partial(torch._grouped_mm, a, b, offsets[1:].clone()),
    )


def sparse(M: int, N: int, K: int) -> Case:
    def inputs() -> list[Tensor]:
        is_kept = (torch.rand(M, K // 4, 4).argsort() < 2).flatten(1)
        return [torch.randn(M, K).half() * is_kept, torch.randn(N, K).half().T]

    def cusparselt(a: Tensor, b: Tensor) -> Call:
        """With the best algorithm that its own search finds."""
        compressed = torch._cslt_compress(a)
        return partial(torch._cslt_sparse_mm, compressed, b, alg_id=torch._cslt_sparse_mm_search(compressed, b))

    return Case(
        inputs,
        reference.matmul,
        2 * M * N * K,
        "TFLOP/s",
        pytile=lambda a, b: partial(sparse_matmul, *compress_sparse(a), b),
        library=cusparselt,
    )


CASES = {
    **{f"matmul_{name}_{M}": linear(M, *shape) for M in (16, 128, 1024, 8192) for name, shape in LAYER.items()},
    "small_matmul": replace(linear(64, 256, 256), group=None),
    "scaled_matmul": scaled(8192, 8192, 8192),
    "grouped_matmul": grouped(8, 16384, 4096, 4096),
    "sparse_matmul": sparse(8192, 8192, 8192),
}
