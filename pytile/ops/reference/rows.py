"""The operators along the last axis, in float32."""

from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    normalised = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return normalised if weight is None else normalised * weight.float()


def softmax(x: Tensor) -> Tensor:
    return x.float().softmax(-1)


def cumsum(x: Tensor) -> Tensor:
    return x.float().cumsum(-1)
