"""Dense attention and decoding, against cuDNN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import randn

from cases.case import Case
from pytile import cdiv
from pytile.ops import attention, decode_attention, reference

TOKENS, HEADS, DIM = 32768, 16, 128


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    by_head = (it.transpose(1, 2) for it in (q, k, v))
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(
            *by_head, is_causal=causal, enable_gqa=q.shape[2] != k.shape[2]
        ).transpose(1, 2)


cudnn = partial(sdpa, SDPBackend.CUDNN_ATTENTION)


def in_float32(*tensors: Tensor, causal: bool) -> Tensor:
    """The plain reference would need too much memory here."""
    return sdpa(SDPBackend.EFFICIENT_ATTENTION, *(it.float() for it in tensors), causal=causal)


def forward(length: int, causal: bool) -> Case:
    return Case(
        lambda: [randn(TOKENS // length, length, HEADS, DIM) for _ in range(3)],
        partial(in_float32, causal=causal),
        (2 if causal else 4) * TOKENS * length * HEADS * DIM,
        "TFLOP/s",
        pytile=lambda *qkv: partial(attention, *qkv, causal=causal),
        library=lambda *qkv: partial(cudnn, *qkv, causal=causal),
    )


def gradients(function: Callable[..., Tensor], d_out: Tensor, *qkv: Tensor) -> Callable[[], Any]:
    leaves = [it.detach().requires_grad_() for it in qkv]
    out = function(*leaves)
    return partial(torch.autograd.grad, out, leaves, d_out.to(out.dtype), retain_graph=True)


def backward(length: int, causal: bool) -> Case:
    return Case(
        lambda: [randn(TOKENS // length, length, HEADS, DIM) for _ in range(4)],
        lambda *tensors: gradients(partial(in_float32, causal=causal), *(it.float() for it in tensors))(),
        2.5 * forward(length, causal).work,
        "TFLOP/s",
        pytile=partial(gradients, partial(attention, causal=causal)),
        library=partial(gradients, partial(cudnn, causal=causal)),
    )


def decode(batch: int, length: int = 8192, heads: int = 32, kv_heads: int = 8) -> Case:
    return Case(
        lambda: [randn(batch, 1, heads, DIM), *(randn(batch, length, kv_heads, DIM) for _ in range(2))],
        lambda *qkv: torch.cat(
            [reference.decode_attention(*one) for one in zip(*(it.split(1) for it in qkv), strict=True)]
        ),
        4 * batch * length * kv_heads * DIM,
        "TB/s",
        pytile=lambda *qkv: partial(decode_attention, *qkv),
        library=lambda *qkv: partial(cudnn, *qkv),
    )


def small(operator: Callable[..., Tensor], queries: int, heads: int) -> Case:
    """For the host's time, against a bare call of SDPA. With one query or one head, both order their results alike."""

    def library(*qkv: Tensor) -> Callable[[], Tensor]:
        return partial(F.scaled_dot_product_attention, *(it.transpose(1, 2) for it in qkv), enable_gqa=True)

    return Case(
        lambda: [randn(1, queries, heads, DIM), *(randn(1, 512, cdiv(heads, 4), DIM) for _ in range(2))],
        reference.attention,
        4 * queries * 512 * heads * DIM,
        "TFLOP/s",
        pytile=lambda *qkv: partial(operator, *qkv),
        library=library,
    )


SUFFIXES = {False: "", True: "_causal"}
CASES = {
    **{f"attention_{n}k{name}": forward(n * 1024, causal) for n in (2, 8, 16) for causal, name in SUFFIXES.items()},
    **{f"attention_backward_8k{name}": backward(8192, causal) for causal, name in SUFFIXES.items()},
    **{f"decode_attention_{batch}": decode(batch) for batch in (1, 32)},
    "small_attention": small(attention, 64, 1),
    "small_decode_attention": small(decode_attention, 1, 32),
}
