"""The operators along the last axis, in float32."""

from typing import Any

from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, residual: Tensor | None = None) -> Any:
    if residual is not None:
        return rms_norm(total := (x + residual).float(), weight, eps=eps), total
    normalised = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return normalised if weight is None else normalised * weight.float()


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    scaled: Tensor = rms_norm(x.float() - x.float().mean(-1, keepdim=True), weight, eps=eps)
    return scaled if bias is None else scaled + bias.float()


def softmax(x: Tensor) -> Tensor:
    return x.float().softmax(-1)


def cumsum(x: Tensor) -> Tensor:
    return x.float().cumsum(-1)
