"""The score_mods that models ask for by name."""

from functools import lru_cache

import torch
from torch import Tensor

from pytile.ops.mods.tracing import trace


@lru_cache(maxsize=64)
def capped_and_biased(softcap: float | None, slopes_dtype: torch.dtype | None) -> str | None:
    """The text of a soft cap followed by ALiBi, whose slopes are the one captured tensor. None if it has neither."""
    if softcap is None and slopes_dtype is None:
        return None
    slopes = torch.empty(1, dtype=slopes_dtype, device="cpu")

    def score_mod(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = score if softcap is None else softcap * torch.tanh(score * (1 / softcap))
        return score if slopes_dtype is None else score - slopes[head] * (query - key).abs()

    return trace(score_mod, None, slopes.device)[0]
