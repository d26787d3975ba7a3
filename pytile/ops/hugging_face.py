"""`attention` as an attention implementation of transformers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytile.errors import ArgumentError
from pytile.ops.arguments import require
from pytile.ops.entries.attention import attention
from pytile.ops.entries.decode import decode_attention

_OTHER_MASK = "pytile's attention takes only causal masks, with or without a window, and full ones, each with padding"


class Visibility(NamedTuple):
    """Takes the place of a model's mask. `real_keys` is (batch, keys), and is None with no padding."""

    causal: bool
    window: int | None = None
    real_keys: Tensor | None = None


def register_with_transformers(name: str = "pytile") -> None:
    """After this, a model can be made or loaded with `attn_implementation=name`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(name, _describe_mask)


def _describe_mask(mask_function: Any, attention_mask: Tensor | None = None, **settings: Any) -> Visibility:
    from transformers import masking_utils

    queries, keys, first_key = settings["q_length"], settings["kv_length"], settings.get("kv_offset", 0)
    causal, window = mask_function is not masking_utils.bidirectional_mask_function, settings.get("local_size")
    if causal and (isinstance(first := settings["q_offset"], Tensor) or first + queries != first_key + keys):
        raise ArgumentError(
            "pytile's attention needs the queries to be the cache's last positions", "use a DynamicCache"
        )
    if causal and mask_function is not masking_utils.causal_mask_function:
        unskipped = settings | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        _check_band(masking_utils.sdpa_mask(mask_function=mask_function, **unskipped), window)
    if attention_mask is None or (not torch.compiler.is_compiling() and attention_mask.all()):
        return Visibility(causal, window)
    real_keys = attention_mask[:, first_key : first_key + keys].bool()
    if window is not None:  # transformers counts padding as part of a window
        runs = real_keys[:, 0] + (real_keys[:, 1:] & ~real_keys[:, :-1]).sum(1)
        _insist(
            (runs <= 1).all(),
            "with a window, pytile's attention needs padding only at the ends: pad on the left",
        )
    return Visibility(causal, window, real_keys)


def _check_band(mask: Tensor, window: int | None) -> None:
    queries, keys = mask.shape[-2:]
    band = mask.new_ones(queries, keys).tril(keys - queries).triu(keys - queries - (window or keys) + 1)
    _insist((mask == band).all(), _OTHER_MASK)


def _insist(condition: Tensor, cause: str) -> None:
    (torch._assert_async if torch.compiler.is_compiling() else require)(condition, cause)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **settings: Any,
) -> tuple[Tensor, None]:
    require(not dropout, "pytile's attention has no dropout")
    for name in ("softcap", "position_bias", "head_mask", "cu_seq_lens_q"):
        require(settings.get(name) is None, f"pytile's attention does not take {name}")
    require(attention_mask is None or isinstance(attention_mask, Visibility), _OTHER_MASK)
    if attention_mask is None:  # the model made none
        causal = settings.get("is_causal")
        attention_mask = Visibility(getattr(module, "is_causal", True) if causal is None else causal)
    causal, window, real_keys = attention_mask
    # Under autocast, the rotary embedding leaves float32, which torch's own attention would narrow too.
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind := query.device.type) else query.dtype
    q, k, v = (it.transpose(1, 2).to(dtype) for it in (query, key, value))
    options: dict[str, Any] = {"causal": causal, "window": window, "sinks": settings.get("s_aux"), "scale": scaling}
    if real_keys is not None:
        return _attend_unpadded(q, k, v, real_keys, options), None
    if q.shape[1] == 1 and window is None and options["sinks"] is None and not torch.is_grad_enabled():
        return decode_attention(q, k, v, scale=scaling), None
    return attention(q, k, v, **options), None


def _attend_unpadded(q: Tensor, k: Tensor, v: Tensor, real_keys: Tensor, options: dict[str, Any]) -> Tensor:
    """Moves all the padding behind the last sequence, where `attention` ignores it. No shape depends on the data."""
    real_queries = real_keys[:, -q.shape[1] :] if options["causal"] else real_keys.new_ones(q.shape[:2])
    (q_order, q_offsets), (k_order, k_offsets) = _real_first(real_queries), _real_first(real_keys)
    tensors = q.flatten(0, 1)[q_order], k.flatten(0, 1)[k_order], v.flatten(0, 1)[k_order]
    out: Tensor = attention(*tensors, q_offsets=q_offsets, k_offsets=k_offsets, **options)
    return out[q_order.argsort()].view(*q.shape[:3], -1)


def _real_first(is_real: Tensor) -> tuple[Tensor, Tensor]:
    offsets = torch.nn.functional.pad(is_real.sum(1).cumsum(0), (1, 0)).int()
    return is_real.flatten().byte().argsort(descending=True, stable=True), offsets
