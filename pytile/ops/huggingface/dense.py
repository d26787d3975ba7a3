"""Any mask and any position bias, by flex attention. It reads them from dense tensors, so one kernel serves all."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pytile.ops.arguments import require
from pytile.ops.entries.flex import flex_attention
from pytile.ops.huggingface.masks import ELSEWHERE, Visibility, dense_mask
from pytile.ops.huggingface.routes import Whole, with_sinks


class _Built(NamedTuple):
    block_mask: Any
    source: tuple[int, ...]  # the mask's version, and the lengths
    layers: set[int]  # that have used it


_BUILT: Any = WeakIdKeyDictionary()  # by mask tensor, which reaches the layers without a call of `describe_mask`


def attend_densely(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Visibility | Tensor,
    bias: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Takes tensors of (batch, head, position, feature), and gives (batch, position, head, feature)."""
    shape = *query.shape[:3], key.shape[2]
    biases = [] if bias is None else [_checked("position_bias", bias, shape)]
    if isinstance(mask, Visibility):
        block_mask = _described_block_mask(mask, shape, query.device)
    else:
        require(mask.ndim == 4, f"an attention mask must have four axes, but has shape {tuple(mask.shape)}", ELSEWHERE)
        require(mask.dtype == torch.bool or mask.is_floating_point(), f"a 4-D mask cannot be of {mask.dtype}")
        block_mask = _given_block_mask(_checked("the attention mask", mask, shape), shape, module)
        biases += [mask] if mask.is_floating_point() else []

    def modify(score: Tensor, *place: Tensor) -> Tensor:
        score = score if softcap is None else softcap * torch.tanh(score / softcap)
        for it in biases:
            score = score + _element(it, place)
        return score

    score_mod = modify if biases or softcap is not None else None
    out, lse = flex_attention(query, key, value, score_mod, block_mask, scale, enable_gqa=True, return_lse=True)
    out = out.transpose(1, 2).contiguous()
    return out if sinks is None else with_sinks(out, lse.mT, sinks)


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    fits = tensor.ndim <= 4 and all(it in (1, size) for it, size in zip(tensor.shape[::-1], shape[::-1], strict=False))
    require(fits, f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to the scores' {shape}")
    return tensor


def _element(tensor: Tensor, place: tuple[Tensor, ...]) -> Tensor:
    """Broadcasts by its indices. An expanded tensor would get a gradient of the full size."""
    return tensor[tuple(at if size > 1 else 0 for at, size in zip(place[-tensor.ndim :], tensor.shape, strict=True))]


def _described_block_mask(mask: Visibility, shape: tuple[int, ...], device: torch.device) -> Any:
    if isinstance(mask.route, Whole) and not mask.route.causal and mask.route.window is None:
        return None
    if (built := mask.block_masks.get(device)) is None or built.seq_lengths != shape[2:]:
        sees = _checked("the attention mask", dense_mask(mask.settings), shape)
        built = mask.block_masks[device] = _block_mask(sees.to(device), shape)
    return built


def _given_block_mask(mask: Tensor, shape: tuple[int, ...], module: Any) -> Any:
    """A layer that comes again starts another forward pass, before which the mask may have changed unnoticed."""
    source = 0 if mask.is_inference() else mask._version, *shape[2:]
    built, layer = _BUILT.get(mask), id(getattr(module, "stands_for", module))
    if built is None or built.source != source or layer in built.layers or _is_first_layer(module):
        sees = mask.detach() if mask.dtype == torch.bool else ~(mask <= torch.finfo(mask.dtype).min / 2)
        built = _BUILT[mask] = _Built(_block_mask(sees, shape), source, set())
    built.layers.add(layer)
    return built.block_mask


def _is_first_layer(module: Any) -> bool:
    return getattr(module, "layer_idx", None) == 0


def _block_mask(sees: Tensor, shape: tuple[int, ...]) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    sees = sees.expand(-1, -1, *shape[2:])

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees[batch if len(sees) > 1 else 0, head if sees.shape[1] > 1 else 0, query, key]

    return create_block_mask(mask_mod, sees.shape[0], sees.shape[1], shape[2], shape[3], device=sees.device)
