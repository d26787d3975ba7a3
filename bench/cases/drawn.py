"""The operators at shapes that a seed draws, from the sizes of public models and ragged counts of tokens."""

import math
import os
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import Call, device_seconds
from torch import Tensor
from torch.nn.attention import SDPBackend
from workloads import randn

from cases.attention import gradients, sdpa
from cases.case import SEED_VARIABLE, Case
from pytile import ops


class Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    dim: int


MODELS = (
    Model(768, 3072, 12, 12, 64),  # GPT-2
    Model(2048, 8192, 32, 8, 64),  # Llama 3.2 1B
    Model(4096, 14336, 32, 8, 128),  # Llama 3 8B
    Model(8192, 28672, 64, 8, 128),  # Llama 3 70B
    Model(896, 4864, 14, 2, 64),  # Qwen2.5 0.5B
    Model(3584, 18944, 28, 4, 128),  # Qwen2.5 7B
    Model(2560, 9728, 32, 8, 128),  # Qwen3 4B
    Model(5120, 25600, 64, 8, 128),  # Qwen3 32B
    Model(3072, 8192, 32, 32, 96),  # Phi-3 mini
    Model(2880, 2880, 64, 8, 64),  # gpt-oss
    Model(3584, 14336, 16, 8, 256),  # Gemma 2 9B
    Model(2560, 10240, 8, 4, 256),  # Gemma 3 4B
)
VOCABULARIES = (32000, 50257, 128256, 151936, 201088, 262144)
_MOST_MULTIPLY_ADDS = 2**41  # of one case, which keeps the run short


def ragged(rng: random.Random, least: int, most: int) -> int:
    """Spread evenly over the orders of magnitude. One in three is a power of two."""
    exponent = rng.uniform(math.log2(least), math.log2(most))
    return round(2 ** (round(exponent) if rng.random() < 1 / 3 else exponent))


def matmul(rng: random.Random) -> tuple[str, Case]:
    hidden, wide, heads, kv_heads, dim = rng.choice(MODELS)
    qkv = (heads + 2 * kv_heads) * dim
    N, K = rng.choice([(qkv, hidden), (hidden, heads * dim), (2 * wide, hidden), (hidden, wide)])
    M, layout = ragged(rng, 1, min(32768, _MOST_MULTIPLY_ADDS // (N * K))), rng.choice(["NN", "NT", "TN", "TT"])

    def inputs() -> list[Tensor]:
        return [randn(K, M).T if layout[0] == "T" else randn(M, K), randn(N, K).T if layout[1] == "T" else randn(K, N)]

    ours, theirs = (partial(partial, it) for it in (ops.matmul, torch.matmul))
    return f"{M}x{N}x{K}_{layout}", Case(inputs, ops.reference.matmul, 2 * M * N * K, "TFLOP/s", ours, theirs)


def faster_sdpa(start: Callable[..., Call], *tensors: Tensor) -> Call:
    """`start(function, *tensors)` gives a call. This is the faster of cuDNN's and flash's, of those that run."""
    calls = []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with suppress(RuntimeError):
            (call := start(partial(sdpa, backend), *tensors))()
            calls.append(call)
    seconds = device_seconds(calls, rounds=1, rest=0, lead=2_000_000)
    return calls[seconds.index(min(seconds))]


def _against_sdpa(inputs: Any, work: float, unit: str, start: Callable[..., Call], ours: Callable[..., Tensor]) -> Case:
    """In float32 the longest would take minutes, so the reference is torch's flash attention."""

    def reference(*tensors: Tensor) -> Any:
        result = start(partial(sdpa, SDPBackend.FLASH_ATTENTION), *tensors)()
        return result.float() if isinstance(result, Tensor) else [it.float() for it in result]

    return Case(inputs, reference, work, unit, partial(start, ours), partial(faster_sdpa, start), tolerance=8e-3)


def attention(rng: random.Random, is_backward: bool = False) -> tuple[str, Case]:
    (*_, heads, kv_heads, dim), causal = rng.choice(MODELS), rng.random() < 0.7
    length = ragged(rng, 128, 32768)
    batch = ragged(rng, 1, max(16384 // length, 1))
    counts = [heads] * is_backward + [heads, kv_heads, kv_heads]

    def start(function: Callable[..., Tensor], *tensors: Tensor) -> Call:
        function = partial(function, causal=causal)
        return gradients(function, *tensors) if is_backward else partial(function, *tensors)

    work = (2 if causal else 4) * (2.5 if is_backward else 1) * batch * length**2 * heads * dim
    case = _against_sdpa(
        lambda: [randn(batch, length, it, dim) for it in counts], work, "TFLOP/s", start, ops.attention
    )
    return f"{batch}x{length}_{heads}_{kv_heads}_{dim}{'_causal' * causal}", case


def decode(rng: random.Random) -> tuple[str, Case]:
    (*_, heads, kv_heads, dim), length = rng.choice(MODELS), ragged(rng, 256, 65536)
    batch = ragged(rng, 1, min(128, 2**18 // length))

    def inputs() -> list[Tensor]:
        return [randn(batch, 1, heads, dim), *(randn(batch, length, kv_heads, dim) for _ in range(2))]

    case = _against_sdpa(inputs, 4 * batch * length * kv_heads * dim, "TB/s", partial, ops.decode_attention)
    return f"{batch}x{length}_{heads}_{kv_heads}_{dim}", case


def rows(rng: random.Random) -> tuple[str, Case]:
    name = rng.choice(["softmax", "rms_norm"])
    length = rng.choice([rng.choice(MODELS).hidden, rng.choice(VOCABULARIES), *[ragged(rng, 64, 262144)] * 2])
    count = ragged(rng, 2**25 // length, 2**27 // length)

    def inputs() -> list[Tensor]:
        return [randn(count, length), *[randn(length)] * (name == "rms_norm")]

    ours, copy = partial(partial, getattr(ops, name)), lambda x, *_: partial(torch.clone, x)
    case = Case(inputs, getattr(ops.reference, name), 4 * count * length, "TB/s", ours, copy, library_is_a_copy=True)
    return f"{name}_{count}x{length}", case


def drawn(group: str, count: int, draw: Callable[[random.Random], tuple[str, Case]]) -> Iterator[tuple[str, Case]]:
    """The groups of the forward and the backward pass get the same shapes."""
    rng = random.Random(f"{group.removesuffix('_backward')} {os.environ[SEED_VARIABLE]}")
    found: dict[str, Case] = {}
    while len(found) < count:
        found.update([draw(rng)])
    return ((f"{group}:{name}", replace(case, group=group)) for name, case in found.items())


_GROUPS = (
    ("drawn_matmul", 60, matmul),
    ("drawn_attention", 30, attention),
    ("drawn_attention_backward", 30, partial(attention, is_backward=True)),
    ("drawn_decode", 20, decode),
    ("drawn_rows", 20, rows),
)
CASES = dict(pair for group in _GROUPS if SEED_VARIABLE in os.environ for pair in drawn(*group))  # type: ignore[arg-type]
