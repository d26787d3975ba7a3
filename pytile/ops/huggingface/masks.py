"""The mask function that transformers calls once for each forward pass. It chooses the route that the layers take."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pytile.errors import ArgumentError
from pytile.ops.arguments import require
from pytile.ops.huggingface.patterns import Band, band_of
from pytile.ops.huggingface.routes import Decode, Route, Whole, packed, unpadded

ELSEWHERE = 'load this model with attn_implementation="sdpa" or "eager"'
_FEW_QUERIES = 8  # as in speculative decoding
_INNER_PADDING = "under torch.compile, pytile's attention takes a sliding window only with padding at the ends"


class _MaskIsNoTensor(ArgumentError, AttributeError):
    """An AttributeError too, for code that only asks what a mask has."""


def _refuse_use(*_: Any, **__: Any) -> NoReturn:
    raise _MaskIsNoTensor("this model computes with its attention mask, but pytile's is not a tensor", ELSEWHERE)


class Visibility:
    """Takes the place of a model's mask. With no `route`, it needs flex attention.

    `settings` are the arguments of transformers' `sdpa_mask`, which builds the dense mask if a layer needs it.
    """

    ndim = 4  # `generate` makes a static cache's mask ahead, and the model must not take that for a padding mask

    def __init__(self, route: Route | None, settings: dict[str, Any]) -> None:
        self.route, self.settings = route, settings
        self.block_masks: dict[torch.device, Any] = {}

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.settings["batch_size"], 1, self.settings["q_length"], self.settings["kv_length"]

    def __getitem__(self, index: Any) -> "Visibility":
        """Takes a range of the queries, as Gemma 4 does for its layers that share a cache."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if parts[0] is ...:
            parts = [slice(None)] * (5 - len(parts)) + parts[1:]
        if len(parts) != 4 or not all(isinstance(it, slice) and it.step is None for it in parts):
            _refuse_use()
        bounds = [it.indices(size)[:2] for it, size in zip(parts, self.shape, strict=True)]
        if any(bounds[axis] != (0, self.shape[axis]) for axis in (0, 1, 3)):
            _refuse_use()
        first, end = bounds[2]
        queries = {"q_offset": self.settings.get("q_offset", 0) + first, "q_length": end - first}
        return describe_mask(**{**self.settings, **queries})

    def to(self, device: Any = None, non_blocking: bool = False, **others: Any) -> "Visibility":
        """For a model whose layers are on several devices."""
        if others or not isinstance(device, torch.device | str | int):
            _refuse_use()
        moved = Visibility(tree_map_only(Tensor, lambda it: it.to(device), self.route), self.settings)
        moved.block_masks = self.block_masks
        return moved


_USES = "getattr setitem len neg invert add radd sub rsub mul rmul truediv and rand or ror lt le gt ge eq ne"
for _name in _USES.split():
    setattr(Visibility, f"__{_name}__", _refuse_use)
Visibility.__torch_function__ = classmethod(_refuse_use)  # type: ignore[attr-defined]


def describe_mask(**settings: Any) -> Visibility:
    padding = settings.get("attention_mask")
    if isinstance(padding, Visibility):
        return padding
    require(padding is None or padding.ndim == 2, "an attention mask must have two axes or four")
    if isinstance(first := settings.get("q_offset", 0), Tensor):
        settings["q_offset"] = first.clone()  # a static cache counts in place
    band = None if settings.get("use_vmap") else band_of(settings["mask_function"])  # vmap marks a model's own
    route = None if band is None else _route(band, settings)
    if route is None and settings["q_length"] == 1 and not torch.is_grad_enabled():
        route = Decode(False, key_mask=dense_mask(settings)[:, 0, 0])
    return Visibility(route, settings)


def dense_mask(settings: dict[str, Any]) -> Tensor:
    """A bool (batch, 1, queries, keys)."""
    from transformers.masking_utils import sdpa_mask

    mask: Tensor = sdpa_mask(**{**settings, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    return mask


def _route(band: Band, settings: dict[str, Any]) -> Route | None:
    causal, window, sequences = band
    queries, keys, first_key = settings["q_length"], settings["kv_length"], settings.get("kv_offset", 0)
    real_keys = _real_keys(settings.get("attention_mask"), first_key, keys)
    is_aligned = causal or window is not None  # the mask depends on where the queries are among the keys
    end = settings.get("q_offset", 0) + (queries - first_key) if is_aligned else keys
    is_on_device = isinstance(end, Tensor)
    if is_aligned and not causal and (is_on_device or end != keys):
        return None
    if is_aligned and not is_on_device and not queries <= end <= keys:
        return None
    if sequences is not None:
        is_plain = real_keys is None and sequences.shape == (settings["batch_size"], keys) and queries == keys
        return packed(causal, window, sequences) if is_plain else None
    cannot_read_end = is_on_device and torch.compiler.is_compiling()
    if not torch.is_grad_enabled() and (queries <= _FEW_QUERIES or cannot_read_end):
        return Decode(causal, window, _lengths(end, settings) if causal else None, real_keys)
    if cannot_read_end:
        return None
    end = int(end) if is_on_device else end
    if real_keys is None:
        return Whole(causal, window, None if end == keys else end)
    return _padded_route(causal, window, real_keys[:, :end], queries)


def _real_keys(padding: Tensor | None, first: int, count: int) -> Tensor | None:
    if padding is None:
        return None
    if first or padding.shape[1] != count:  # a negative width cuts
        padding = torch.nn.functional.pad(padding, (-first, first + count - padding.shape[1]))
    return padding if padding.dtype == torch.bool else padding.bool()


def _lengths(end: Tensor | int, settings: dict[str, Any]) -> Tensor | None:
    if isinstance(end, Tensor):
        return end.int().repeat(settings["batch_size"])
    # A static cache forbids the skip. It keeps its lengths once it is full, which spares a compiled step a variant.
    if settings.get("allow_is_causal_skip") and end == settings["kv_length"]:
        return None
    return torch.full((settings["batch_size"],), end, dtype=torch.int32, device=settings.get("device"))


def _padded_route(causal: bool, window: int | None, real_keys: Tensor, queries: int) -> Route | None:
    """The host waits at most once, to learn whether there is padding, and whether it lies between real tokens."""
    end, is_compiling = real_keys.shape[1], torch.compiler.is_compiling()
    window = None if window is None or window >= end else window
    has_padding = True
    if window is not None:  # transformers counts padding as part of a window
        runs = real_keys[:, 0] + (real_keys[:, 1:] & ~real_keys[:, :-1]).sum(1)
        if is_compiling:
            torch._assert_async((runs <= 1).all(), _INNER_PADDING)
        else:
            has_padding, has_gaps = torch.stack([~real_keys.all(), (runs > 1).any()]).tolist()
            if has_gaps:
                return None
    elif not is_compiling and (queries == end or not causal):  # SDPA's mask function waits in the same cases
        has_padding = not real_keys.all()
    if not has_padding:
        return Whole(causal, window, end if causal else None)
    is_aligned = causal or window is not None
    real_queries = real_keys[:, end - queries :] if is_aligned else real_keys.new_ones(len(real_keys), queries)
    return unpadded(causal, window, real_queries, real_keys)
