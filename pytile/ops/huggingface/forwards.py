"""What `accelerate` runs in place of a module's `forward`. Each takes the original, and calls that where it must.

They repeat as little of transformers' code as they can, since its arguments and results change between releases.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytile.errors import ArgumentError
from pytile.ops.arguments import FLOATS, HALVES
from pytile.ops.entries.gated_mlp import gated_mlp
from pytile.ops.entries.moe import experts, route
from pytile.ops.entries.norms import rms_norm
from pytile.ops.entries.rope import rope
from pytile.ops.huggingface.stand_ins import WithFusedLoss, WithJoinedProjections

Forward = Callable[..., Any]

_GLOBAL_HOOKS = tuple(
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu"}
_ACTIVATIONS |= {"GELUTanh": "gelu_tanh", "NewGELUActivation": "gelu_tanh"}


def is_untouched(module: nn.Module) -> bool:
    """Whether nothing would miss a call of it: a hook, or a wrapper such as that of offloading."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return not (any(hooks) or any(_GLOBAL_HOOKS)) and "forward" not in module.__dict__


def are_plain(*tensors: Tensor) -> bool:
    """A subclass may be quantized or sharded."""
    return all(type(it) in (Tensor, nn.Parameter) and it.dtype in FLOATS for it in tensors)


def is_plain_linear(module: Any, has_bias: bool = False) -> bool:
    is_linear = type(module) is nn.Linear and (module.bias is not None) == has_bias
    return is_linear and is_untouched(module) and are_plain(module.weight)


def activation_of(module: Any) -> str | None:
    return _ACTIVATIONS.get(type(module.act_fn).__name__) if is_untouched(module.act_fn) else None


def has_plain_projections(mlp: Any) -> bool:
    return all(is_plain_linear(it) for it in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))


def has_plain_loss(model: Any) -> bool:
    """A wrapper may take a function's name, but not its code's."""
    return isinstance(model.loss_function, FunctionType) and model.loss_function.__code__.co_name == "ForCausalLMLoss"


def _half_dtype(x: Tensor, *weights: Tensor) -> torch.dtype | None:
    """That in which torch would multiply these, if the kernels take it."""
    if torch.is_autocast_enabled(x.device.type):
        return dtype if (dtype := torch.get_autocast_dtype(x.device.type)) in HALVES else None
    return x.dtype if x.dtype in HALVES and all(it.dtype == x.dtype for it in weights) else None


def norm(original: Forward) -> Forward:
    def forward(self: Any, x: Tensor) -> Any:
        if not are_plain(x, self.weight):
            return original(self, x)
        return rms_norm(x.to(torch.promote_types(x.dtype, self.weight.dtype)), self.weight, eps=self.variance_epsilon)

    return forward


def gemma_norm(original: Forward) -> Forward:
    def forward(self: Any, x: Tensor) -> Any:
        return rms_norm(x, 1 + self.weight.float(), eps=self.eps) if are_plain(x, self.weight) else original(self, x)

    return forward


def mlp(original: Forward) -> Forward:
    def forward(self: Any, x: Tensor) -> Any:
        if not (has_plain_projections(self) and (activation := activation_of(self))):
            return original(self, x)
        weights = self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight
        if not ((dtype := _half_dtype(x, *weights)) and are_plain(x)):
            return original(self, x)
        return gated_mlp(*(it.to(dtype) for it in (x, *weights)), activation=activation)

    return forward


def mixture(original: Forward) -> Forward:
    def forward(self: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        weights, activation = (self.gate_up_proj, self.down_proj), activation_of(self)
        if not (activation and are_plain(x, *weights) and (dtype := _half_dtype(x, *weights))):
            return original(self, x, top_k_index, top_k_weights)
        narrowed = (it.to(dtype) for it in weights)
        return experts(x.to(dtype), top_k_index, top_k_weights, *narrowed, activation=activation).to(x.dtype)

    return forward


def router(original: Forward) -> Forward:
    def forward(self: Any, x: Tensor) -> Any:
        if not are_plain(x, self.weight):
            return original(self, x)
        logits = F.linear(x.reshape(-1, x.shape[-1]), self.weight)
        weights, indices = route(logits, top_k=self.top_k, normalize=self.norm_topk_prob)
        return logits, weights.to(logits.dtype), indices

    return forward


def attention(original: Forward) -> Forward:
    rotating = _with_global(inspect.unwrap(original), "apply_rotary_pos_emb", _rotate)

    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        is_wide = hidden_states.dtype == torch.float32 and not torch.is_autocast_enabled(hidden_states.device.type)
        if is_wide and self.config._attn_implementation == "pytile":
            raise ArgumentError("pytile's attention does not take float32", "use torch.autocast, or model.bfloat16()")
        projections = self.q_proj, self.k_proj, self.v_proj
        has_bias = getattr(self.q_proj, "bias", None) is not None
        is_joined = torch.is_grad_enabled() and all(is_plain_linear(it, has_bias) for it in projections)
        is_joined = is_joined and all(is_untouched(it) for it in self.children())  # a hook might write to a part
        return rotating(
            WithJoinedProjections(self, hidden_states) if is_joined else self, hidden_states, *arguments, **keywords
        )

    return forward


def _with_global(function: Any, name: str, value: Any) -> Forward:
    """A copy of the function, which finds this value under that name."""
    names = {**function.__globals__, name: value}
    del names["__name__"]  # or Dynamo would look names up in that module
    copy = FunctionType(function.__code__.replace(), names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = (it[..., : it.shape[-1] // 2] for it in (cos, sin))
    return rope(q.transpose(1, 2), cos, sin).transpose(1, 2), rope(k.transpose(1, 2), cos, sin).transpose(1, 2)


def layer(original: Forward) -> Forward:
    """Adds attention's result to the residual stream within the norm that follows."""

    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        after = self.post_attention_layernorm
        is_fusable = (
            getattr(type(after), "replacement", None) is norm and is_untouched(after) and are_plain(after.weight)
        )
        if arguments or not (is_fusable and hidden_states.dtype == after.weight.dtype):
            return original(self, hidden_states, *arguments, **keywords)
        attended = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **keywords)[0]
        x, total = rms_norm(
            attended.to(hidden_states.dtype), after.weight, eps=after.variance_epsilon, residual=hidden_states
        )
        return total + self.mlp(x)

    return forward


def causal_lm(original: Forward) -> Forward:
    """In training, the head and the loss are one operator, and there are no logits."""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        is_training = self.training and keywords.get("labels") is not None
        has_names = keywords.get("return_dict", self.config.return_dict) is not False  # in a tuple, places would move
        is_fusable = is_training and has_names and is_plain_linear(self.lm_head) and has_plain_loss(self)
        if is_fusable and (dtype := _half_dtype(self.lm_head.weight)):
            return original(WithFusedLoss(self, dtype), *arguments, **keywords)
        return original(self, *arguments, **keywords)

    return forward
