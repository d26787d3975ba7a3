"""Rotary embedding, the gated MLP and the mixture of experts, in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    pairs, (cos, sin) = cos.shape[-1], (it.float().unsqueeze(-2) for it in (cos, sin))
    turning, rest = x.float().split_with_sizes([2 * pairs, x.shape[-1] - 2 * pairs], -1)
    left, right = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    turned = torch.stack([left * cos - right * sin, right * cos + left * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), rest], -1)


def gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, *, activation: str = "silu"
) -> Tensor:
    gate, up = x.float() @ gate_weight.float().T, x.float() @ up_weight.float().T
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return (
        up * (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=approximate))
    ) @ down_weight.float().T


def route(logits: Tensor, *, top_k: int, normalize: bool = True) -> tuple[Tensor, Tensor]:
    indices = logits.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    weights = logits.float().softmax(-1).gather(-1, indices)
    return weights / weights.sum(-1, keepdim=True) if normalize else weights, indices


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    rows, (indices, weights) = (
        x.float().reshape(-1, x.shape[-1]),
        (it.reshape(-1, it.shape[-1]) for it in (indices, weights)),
    )
    out = rows.new_zeros(len(rows), down_weight.shape[1])
    for expert, (gate_up, down) in enumerate(zip(gate_up_weight.unbind(), down_weight.unbind(), strict=True)):
        (tokens, choices), (gate, up) = torch.where(indices == expert), gate_up.chunk(2)
        result = gated_mlp(rows[tokens], gate, up, down, activation=activation)
        out = out.index_add(0, tokens, result * weights[tokens, choices, None].float())
    return out.view(*x.shape[:-1], out.shape[1])


def moe(
    x: Tensor,
    router_weight: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    *,
    top_k: int,
    normalize: bool = True,
    activation: str = "silu",
) -> Tensor:
    """The logits are rounded to the dtype of `x`, as they are in the operator."""
    weights, indices = route((x.float() @ router_weight.float().T).to(x.dtype), top_k=top_k, normalize=normalize)
    return experts(x, indices, weights, gate_up_weight, down_weight, activation=activation)
