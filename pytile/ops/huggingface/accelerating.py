"""Puts the operators into one transformers model. Each module that it knows gets a subclass with another `forward`."""

import copy
import functools
import gc
import inspect
import logging
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from pytile.errors import ArgumentError
from pytile.ops.huggingface import forwards, register_with_transformers
from pytile.ops.huggingface.forwards import Forward

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma2", "Gemma3")
_CLASS_NAME = re.compile(rf"({'|'.join(_FAMILIES)})(RMSNorm|MLP|Experts|TopKRouter|Attention|DecoderLayer|ForCausalLM)")


class _Part(NamedTuple):
    operator: str
    replacement: Callable[[Forward], Forward]


_PARTS = {
    "RMSNorm": _Part("rms_norm", forwards.norm),
    "MLP": _Part("gated_mlp", forwards.mlp),
    "Experts": _Part("experts", forwards.mixture),
    "TopKRouter": _Part("route", forwards.router),
    "Attention": _Part("rope", forwards.attention),
    "DecoderLayer": _Part("rms_norm with a residual", forwards.layer),
    "ForCausalLM": _Part("linear_cross_entropy", forwards.causal_lm),
}
# Gemma scales by one more than the weight, and normalises attention's result before it is added.
_GEMMA_PARTS = _PARTS | {"RMSNorm": _Part("rms_norm", forwards.gemma_norm), "DecoderLayer": None}


@dataclass(repr=False)
class Report:
    """The names of modules, by the operator that they now run, and by the reason why they were left alone."""

    replaced: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    left_alone: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def __repr__(self) -> str:
        counts = ", ".join(f"{operator} ({len(names)})" for operator, names in self.replaced.items())
        left = (
            f"left alone {len(names)}, such as {names[0] or 'the model'}: {why}"
            for why, names in self.left_alone.items()
        )
        return "\n".join([f"the model now runs {counts or 'none of the operators'}", *left])


def accelerate(model: nn.Module) -> Report:
    """Makes a Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE, Gemma 2 or Gemma 3 model run pytile's operators, in place.

    Its parameters and their names stay as they are. In training, a call with `labels` then returns no logits.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model must be a torch module, but is of type {type(model).__name__}")
    report, known = Report(), [(name, it, part) for name, it in model.named_modules() if (part := _part_of(it))]
    if not known:
        raise ArgumentError(
            f"{type(model).__name__} has no layers that pytile knows", f"it knows {', '.join(_FAMILIES)}"
        )
    _use_attention(model, {name: it for name, it, part in known if part.replacement is forwards.attention}, report)
    tables = [it for name, it in model.named_modules() if name.endswith("rotary_emb")]
    for name, module, part in known:
        if not (reason := _against_replacing(module, part, tables)):
            module.__class__ = _subclass(_original(module), part.replacement)
        reason = reason or _against_fusing(module, part)
        (report.left_alone[reason] if reason else report.replaced[part.operator]).append(name)
    logging.getLogger("pytile").info("%r", report)
    return Report(dict(report.replaced), dict(report.left_alone))


def _original(module: nn.Module) -> type:
    kind = type(module)
    return kind.__bases__[0] if "replacement" in vars(kind) else kind


def _part_of(module: nn.Module) -> _Part | None:
    """A user's subclass, or a copy of the model's code, may compute something else."""
    kind = _original(module)
    if not (kind.__module__.startswith("transformers.models.") and (match := _CLASS_NAME.fullmatch(kind.__name__))):
        return None
    return (_GEMMA_PARTS if match[1].startswith("Gemma") else _PARTS)[match[2]]


def _against_replacing(module: Any, part: _Part, tables: list[nn.Module]) -> str | None:
    kind: Any = _original(module)
    if "forward" in vars(module) or inspect.unwrap(kind.forward).__module__ != kind.__module__:
        return "something else has replaced its forward method"
    if part.replacement is forwards.attention:
        rotate = inspect.unwrap(kind.forward).__globals__["apply_rotary_pos_emb"]
        owners = (getattr(it, "__globals__", {}).get("__name__", type(it).__module__) for it in (rotate, *tables))
        if not all(it.startswith(("transformers.", "kernels.")) for it in owners):
            return "something else has replaced its rotary embedding"
    return None


def _against_fusing(module: Any, part: _Part) -> str | None:
    """The new `forward` checks these at each call, as they may change."""
    if part.replacement is forwards.mlp and not forwards.has_plain_projections(module):
        return "a projection is wrapped, quantized or hooked, or has a bias"
    if part.replacement in (forwards.mlp, forwards.mixture) and not forwards.activation_of(module):
        return f"there is no kernel for {type(module.act_fn).__name__}"
    if part.replacement is forwards.causal_lm and not forwards.is_plain_linear(module.lm_head):
        return "its head is wrapped, quantized or hooked, or has a bias"
    if part.replacement is forwards.causal_lm and not forwards.has_plain_loss(module):
        return "it has a loss function of its own"
    return None


def _use_attention(model: nn.Module, layers: dict[str, Any], report: Report) -> None:
    """The choice is kept in the configuration, which other models may share, so this one first gets its own."""
    register_with_transformers()
    copies: dict[int, Any] = {}
    for module in (it for it in model.modules() if "config" in vars(it)):
        module.config = copy.deepcopy(module.config, copies)
    if getattr(model, "base_model", None) is model:
        for outer in _models_around(model):
            outer.config = _with_copies(outer.config, copies)
    for name, layer in layers.items():
        if layer.config.attention_dropout:
            report.left_alone["pytile's attention has no dropout"].append(name)
        else:
            layer.config._attn_implementation = "pytile"
            report.replaced["attention"].append(name)


def _models_around(inner: nn.Module) -> list[Any]:
    """Those that hold it, as one with a head holds its base model. A module has no link to its parents."""
    modules = (it for it in gc.get_objects() if issubclass(type(it), nn.Module) and it is not inner)
    return [it for it in modules if {"config", "_modules"} <= vars(it).keys() and inner in it.modules()]


def _with_copies(config: Any, copies: dict[int, Any]) -> Any:
    """What takes a configuration's place. That of a model for images has the text model's as a part."""
    parts = {name: getattr(config, name, None) for name in getattr(config, "sub_configs", ())}
    if id(config) not in copies and (copied := {name: it for name, it in parts.items() if id(it) in copies}):
        copies[id(config)] = copy.copy(config)
        vars(copies[id(config)]).update({name: copies[id(it)] for name, it in copied.items()})
    return copies.get(id(config), config)


@functools.cache
def _subclass(kind: Any, replacement: Callable[[Forward], Forward]) -> type:
    """It has the name and the signature of its base, by which transformers and its trainer know a module."""

    def reduce(self: nn.Module, _: int) -> tuple[Any, ...]:
        return _restore, (kind, replacement), self.__getstate__()  # type: ignore[no-untyped-call]

    forward = functools.wraps(kind.forward)(replacement(kind.forward))
    members = {"forward": forward, "replacement": staticmethod(replacement), "__reduce_ex__": reduce}
    return type(kind)(kind.__name__, (kind,), members | {"__module__": kind.__module__, "__doc__": kind.__doc__})  # type: ignore[no-any-return]


def _restore(kind: type, replacement: Callable[[Forward], Forward]) -> object:
    register_with_transformers()
    return object.__new__(_subclass(kind, replacement))
