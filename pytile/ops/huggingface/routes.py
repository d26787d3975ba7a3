"""The ways to attend without a dense mask. One is chosen for each forward pass, and every layer calls it.

Each takes tensors of (batch, position, head, feature).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytile.ops.entries.attention import attention
from pytile.ops.entries.decode import decode_attention


class Decode(NamedTuple):
    """A few queries, with no gradient. The lengths and the padding are read only on the device."""

    causal: bool
    window: int | None = None
    lengths: Tensor | None = None
    key_mask: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: Any, softcap: Any, sinks: Tensor | None) -> Any:
        causal, window, lengths, key_mask = self
        result = decode_attention(
            q, k, v, lengths, key_mask=key_mask, causal=causal, window=window, scale=scale, softcap=softcap,
            return_lse=sinks is not None,
        )  # fmt: skip
        return result if sinks is None else with_sinks(result[0], result[1], sinks)


class Whole(NamedTuple):
    """No padding. A static cache is filled up to `end`."""

    causal: bool
    window: int | None = None
    end: int | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: Any, softcap: Any, sinks: Tensor | None) -> Any:
        if self.end is not None:
            k, v = k[:, : self.end], v[:, : self.end]
        return attention(q, k, v, causal=self.causal, window=self.window, sinks=sinks, scale=scale, softcap=softcap)


class Packed(NamedTuple):
    """The batch's rows, end to end, hold sequences that start at these offsets."""

    causal: bool
    window: int | None
    q_offsets: Tensor
    k_offsets: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: Any, softcap: Any, sinks: Tensor | None) -> Any:
        out = attention(
            q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), causal=self.causal, window=self.window, sinks=sinks,
            scale=scale, softcap=softcap, q_offsets=self.q_offsets, k_offsets=self.k_offsets,
        )  # fmt: skip
        return out.view(*q.shape[:3], v.shape[3])


class Unpadded(NamedTuple):
    """Moves all the padding behind the last sequence, where `attention` ignores it. No shape depends on the data."""

    packed: Packed
    q_order: tuple[Tensor, Tensor]  # rows of the batch, and positions
    k_order: tuple[Tensor, Tensor]
    out_order: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: Any, softcap: Any, sinks: Tensor | None) -> Any:
        out = self.packed.attend(q[self.q_order], k[self.k_order], v[self.k_order], scale, softcap, sinks)
        return out.flatten(0, 1)[self.out_order]


Route = Decode | Whole | Packed | Unpadded


def packed(causal: bool, window: int | None, sequences: Tensor) -> Packed:
    """The host waits for the number of sequences, since the kernel's grid grows with it."""
    is_last = sequences.diff(append=sequences[:, -1:] + 1).flatten() != 0
    offsets = torch.nn.functional.pad(is_last.nonzero()[:, 0] + 1, (1, 0)).int()
    return Packed(causal, window, offsets, offsets)


def unpadded(causal: bool, window: int | None, real_queries: Tensor, real_keys: Tensor) -> Unpadded:
    (q_order, q_offsets), (k_order, k_offsets) = _real_first(real_queries), _real_first(real_keys)
    queries, keys = real_queries.shape[1], real_keys.shape[1]
    orders = (q_order // queries, q_order % queries), (k_order // keys, k_order % keys)
    return Unpadded(Packed(causal, window, q_offsets, k_offsets), *orders, q_order.flatten().argsort().view_as(q_order))


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink only takes a share of the weight from the keys."""
    return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype)


def _real_first(is_real: Tensor) -> tuple[Tensor, Tensor]:
    offsets = torch.nn.functional.pad(is_real.sum(1).cumsum(0), (1, 0)).int()
    return is_real.flatten().byte().argsort(descending=True, stable=True).view(is_real.shape), offsets
