"""Mamba-2's recurrence, one position at a time, in float32."""

import torch
from torch import Tensor


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch, length, heads, dim = x.shape
    x, dt = x.float(), dt.float()[..., None, None]
    B, C = (it.float().repeat_interleave(heads // it.shape[2], 2) for it in (B, C))
    state = x.new_zeros(batch, heads, dim, B.shape[3]) if initial_state is None else initial_state.float()
    y = torch.empty_like(x)
    for t in range(length):
        state = (dt[:, t] * A.float()[:, None, None]).exp() * state + dt[:, t] * x[:, t, :, :, None] * B[:, t, :, None]
        y[:, t] = (state * C[:, t, :, None]).sum(-1)
    return (y if D is None else y + D.float()[:, None] * x), state
