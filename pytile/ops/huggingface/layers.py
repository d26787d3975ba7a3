"""The attention function that transformers calls in each layer. In decoding, its Python time is what counts."""

from typing import Any

import torch
from torch import Tensor

from pytile.errors import ArgumentError
from pytile.ops.arguments import require
from pytile.ops.huggingface.dense import attend_densely
from pytile.ops.huggingface.masks import ELSEWHERE, Visibility, describe_mask
from pytile.ops.huggingface.routes import Decode, Packed, Route, Whole

# What models hand down to every layer, and attention has no use for.
_IRRELEVANT = frozenset({
    "cache_position", "deterministic", "ignore_index", "labels", "logits_to_keep", "max_length_k", "max_length_q",
    "num_items_in_batch", "output_attentions", "output_hidden_states", "output_router_logits", "position_ids",
    "return_dict", "seq_idx", "shift_labels", "token_type_ids", "use_cache",
})  # fmt: skip


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, None]:
    if dropout or not _IRRELEVANT.issuperset(settings):
        _check_unused(dropout, settings)
    if not query.dtype == key.dtype == value.dtype != torch.float32:
        query, key, value = _autocast(query, key, value)
    mask = _implied_mask(module, query, key, is_causal, sliding_window) if attention_mask is None else attention_mask
    if isinstance(mask, Visibility):
        route, (batch, _, queries, _) = mask.route, query.shape
        if mask.shape != (shape := (batch, 1, queries, key.shape[2])):
            _check_broadcasts(mask, shape)
    else:
        route = _tensor_route(mask, query)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        require(position_bias is None, "pytile's attention does not take cu_seq_lens_q with position_bias")
        route = _with_offsets(route, query, cu_seq_lens_q, cu_seq_lens_k)
    if route is None or position_bias is not None:
        dense = attend_densely
        if torch.compiler.is_dynamo_compiling():  # one graph break, in place of several
            dense = torch.compiler.disable(attend_densely)  # type: ignore[no-untyped-call]
        return dense(module, query, key, value, mask, position_bias, scaling, softcap, s_aux), None
    return route.attend(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scaling, softcap, s_aux
    ), None


def _check_unused(dropout: float, settings: dict[str, Any]) -> None:
    require(not dropout, "pytile's attention has no dropout")
    for name, setting in settings.items():
        if not (setting is None or setting is False or name in _IRRELEVANT):
            raise ArgumentError(f"pytile's attention does not take {name}", ELSEWHERE)


def _autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Under autocast, the rotary embedding leaves float32, which torch's own attention would narrow too."""
    kind = tensors[0].device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensors[0].dtype
    return tuple(it.to(dtype) for it in tensors)


def _implied_mask(module: Any, query: Tensor, key: Tensor, is_causal: bool | None, window: int | None) -> Visibility:
    """For a model that made none."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    queries, keys = query.shape[2], key.shape[2]
    require(not window or window >= keys, "pytile's attention takes sliding_window only with its mask", ELSEWHERE)
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    function = causal_mask_function if causal else bidirectional_mask_function
    sizes = {"batch_size": len(query), "q_length": queries, "kv_length": keys, "q_offset": keys - queries}
    return describe_mask(mask_function=function, allow_is_causal_skip=True, device=query.device, **sizes)


def _check_broadcasts(mask: Visibility, shape: tuple[int, ...]) -> None:
    """A model that adds keys of its own extends only a mask that is a tensor."""
    route = mask.route
    hides_nothing = isinstance(route, Whole | Decode) and not route.causal and all(it is None for it in route[1:])
    require(hides_nothing, f"this model's mask has shape {mask.shape}, but a layer needs {shape}", ELSEWHERE)


def _tensor_route(mask: Any, query: Tensor) -> Route | None:
    require(isinstance(mask, Tensor), f"pytile's attention does not take a {type(mask).__name__} as its mask")
    if mask.dtype == torch.bool and mask.shape[:-1] == (len(query), 1, 1) and not torch.is_grad_enabled():
        return Decode(False, key_mask=mask[:, 0, 0])
    return None


def _with_offsets(route: Route | None, query: Tensor, q_offsets: Tensor | None, k_offsets: Tensor | None) -> Packed:
    if q_offsets is None or k_offsets is None:
        raise ArgumentError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    hint = "pass no attention_mask, or pack the sequences by position_ids alone"
    if not isinstance(route, Whole | Decode | Packed) or (isinstance(route, Decode) and route.key_mask is not None):
        raise ArgumentError("pytile's attention takes cu_seq_lens_q only with no padding and no special mask", hint)
    if not (route.causal or isinstance(route, Packed)):  # a vision encoder may be handed the offsets of the text
        require(q_offsets[-1] == len(query) * query.shape[2], "cu_seq_lens_q does not cover this layer's queries", hint)
    return Packed(route.causal, route.window, q_offsets.int(), k_offsets.int())
