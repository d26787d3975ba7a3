"""The operators of a training step: the large ones against `torch.compile`, and those along rows against a copy."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from timing import Call
from torch import Tensor
from workloads import randn

from cases.case import Case
from pytile import ops

TOKENS = 16384


def both_ways(function: Callable[..., Tensor], d_out: Tensor, *tensors: Tensor) -> Call:
    leaves = [it.detach().requires_grad_(it.is_floating_point()) for it in tensors]

    def call() -> list[Tensor]:
        out = function(*leaves)
        return [out, *torch.autograd.grad(out, [it for it in leaves if it.requires_grad], d_out.to(out.dtype))]

    return call


def against_compile(
    inputs: Callable[[], list[Tensor]], work: float, name: str, library: Callable[..., Tensor], **options: object
) -> Case:
    def reference(*tensors: Tensor) -> list[Tensor]:
        wide = (it.float() if it.is_floating_point() else it for it in tensors)
        return [it.detach() for it in both_ways(partial(getattr(ops.reference, name), **options), *wide)()]

    def compiled(*tensors: Tensor) -> Call:
        return both_ways(partial(torch.compile(library), **options), *tensors)

    ours = partial(both_ways, partial(getattr(ops, name), **options))
    return Case(inputs, reference, work, "TFLOP/s", ours, compiled, tolerance=1e-2)


def linear_cross_entropy(tokens: int = 4096, features: int = 4096, classes: int = 128256) -> Case:
    def inputs() -> list[Tensor]:
        weight = randn(classes, features) * features**-0.5
        return [torch.ones(()), randn(tokens, features), weight, torch.randint(classes, (tokens,))]

    def library(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), target)

    return against_compile(inputs, 6 * tokens * features * classes, "linear_cross_entropy", library)


def grouped_mm_layer(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Tensor:
    logits, indices = F.linear(x, router).topk(top_k)
    weights, (experts, order) = logits.float().softmax(-1), indices.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(router), device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, ends).chunk(2, -1)
    products = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (products[places].view(len(x), top_k, -1) * weights[..., None]).sum(1).to(x.dtype)


def moe(features: int = 2048, hidden: int = 768, count: int = 128, top_k: int = 8) -> Case:
    """The sizes are Qwen3-30B-A3B's. The router picks features, so that no rounding changes a token's experts."""

    def inputs() -> list[Tensor]:
        x = randn(TOKENS, features)
        x[:, :count] = torch.rand(TOKENS, count).argsort() / 32 - 2
        weights = randn(count, 2 * hidden, features) * features**-0.5, randn(count, features, hidden) * hidden**-0.5
        return [randn(TOKENS, features), x, torch.eye(count, features, dtype=x.dtype), *weights]

    return against_compile(inputs, 18 * TOKENS * top_k * features * hidden, "moe", grouped_mm_layer, top_k=top_k)


def in_this_thread(backward: Call) -> object:
    """Waking autograd's own thread can take longer than a small kernel runs."""
    with torch.autograd.set_multithreading_enabled(False):
        return backward()


def against_a_copy(
    name: str, shape: tuple[int, ...], others: Callable[[], list[Tensor]], learns: bool
) -> Iterator[tuple[str, Case]]:
    """The copy moves as many bytes: of two tensors forward, and of three backward if the operator reads its input."""

    def forward(function: Callable[..., Tensor], _: Tensor, *tensors: Tensor) -> Call:
        return partial(function, *tensors)

    def backward(function: Callable[..., Tensor], d_out: Tensor, *tensors: Tensor) -> Call:
        given = [it.detach().requires_grad_(learns or at == 0) for at, it in enumerate(tensors)]
        leaves = [it for it in given if it.requires_grad]
        call = partial(torch.autograd.grad, function(*given), leaves, d_out, retain_graph=True)
        return partial(in_this_thread, call)

    def case(start: Callable[..., Call], moved: int) -> Case:
        size = torch.Size(shape).numel() * moved
        return Case(
            lambda: [randn(*shape), randn(*shape), *others()],
            lambda *tensors: start(getattr(ops.reference, name), *(it.float() for it in tensors))(),
            2 * size,
            "TB/s",
            partial(start, getattr(ops, name)),
            lambda x, *_: partial(torch.clone, x.new_ones(size // 2)),
            library_is_a_copy=True,
        )

    label = f"{name}_{'x'.join(map(str, shape[1:]))}"
    yield f"training_{label}", case(forward, 2)
    yield f"training_{label}_backward", case(backward, 2 + learns)


CASES = {"training_linear_cross_entropy": linear_cross_entropy(), "training_moe": moe()}
for _length in (2048, 4096, 8192):
    for _name, _vectors in (("rms_norm", 1), ("layer_norm", 2), ("softmax", 0)):
        CASES |= against_a_copy(_name, (TOKENS, _length), lambda n=_vectors, m=_length: list(randn(n, m)), True)
for _dim in (64, 128):
    CASES |= against_a_copy("rope", (4, 4096, 32, _dim), lambda n=_dim // 2: list(randn(2, 4096, n)), False)
