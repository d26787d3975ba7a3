"""Objects that stand for a module as the `self` of its own `forward`, and have other versions of some members."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytile.ops.entries.linear_cross_entropy import linear_cross_entropy


class _StandIn:
    def __init__(self, original: Any) -> None:
        self.stands_for = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stands_for, name)


class _UncappedConfig(_StandIn):
    final_logit_softcapping = None


class WithJoinedProjections(_StandIn):
    """For attention. One GEMM gives queries, keys and values, and so one gives the gradient of their input."""

    def __init__(self, attention: Any, x: Tensor) -> None:
        super().__init__(attention)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        bias = None if attention.q_proj.bias is None else torch.cat([it.bias for it in projections])
        joined = F.linear(x, torch.cat([it.weight for it in projections]), bias)
        self.x, self.products = x, joined.split_with_sizes([len(it.weight) for it in projections], -1)

    def q_proj(self, x: Tensor) -> Any:
        return self.products[0] if x is self.x else self.stands_for.q_proj(x)

    def k_proj(self, x: Tensor) -> Any:
        return self.products[1] if x is self.x else self.stands_for.k_proj(x)

    def v_proj(self, x: Tensor) -> Any:
        return self.products[2] if x is self.x else self.stands_for.v_proj(x)


class WithFusedLoss(_StandIn):
    """For a whole model. Its head only keeps the hidden states for the loss."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__(model)
        self.config, self.half_dtype = _UncappedConfig(model.config), dtype

    def lm_head(self, hidden_states: Tensor) -> None:
        self.hidden_states = hidden_states

    def loss_function(
        self,
        logits: None,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        weight, config = self.stands_for.lm_head.weight, self.stands_for.config
        x, weight = (it.to(weight.device, self.half_dtype) for it in (self.hidden_states, weight))
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
        loss = linear_cross_entropy(
            x.flatten(0, -2),
            weight,
            target.reshape(-1).to(x.device),
            ignore_index=ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            softcap=getattr(config, "final_logit_softcapping", None),
        )
        return loss if num_items_in_batch is None else loss / torch.as_tensor(num_items_in_batch, device=loss.device)
