"""A gated MLP: SwiGLU or GeGLU."""

from typing import Any

import torch
from torch import Tensor

from pytile.ops.arguments import HALVES, Axes, require_tensors
from pytile.ops.calls import is_direct
from pytile.ops.entries.gating import check_activation, run_backward, run_forward
from pytile.ops.entries.matmul import matmul, matmul_like
from pytile.ops.matrices import over_leading_axes


def gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, *, activation: str = "silu"
) -> Tensor:
    """`(activation(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T`. It has a gradient.

    The weights are stored as `nn.Linear`'s are. `activation` is "silu", "gelu" or "gelu_tanh".
    """
    require_tensors(x=x, gate_weight=gate_weight, up_weight=up_weight, down_weight=down_weight)
    weights = gate_weight, up_weight, down_weight
    keeps = torch.is_grad_enabled() and any(it.requires_grad for it in (x, *weights))
    forward = _forward if is_direct(x, *weights) else _gated_mlp
    return over_leading_axes("x", x, lambda rows: forward(rows, *weights, activation, keeps)[0])


def _shapes(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, activation: str, keeps: bool
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Checks the arguments, and gives the shapes of both results."""
    axes = Axes()
    axes.check("x", x, "tokens features", HALVES)
    axes.check("gate_weight", gate_weight, "hidden features", (x.dtype,))
    axes.check("up_weight", up_weight, "hidden features", (x.dtype,))
    axes.check("down_weight", down_weight, "outputs hidden", (x.dtype,))
    check_activation(activation)
    return (axes["tokens"], axes["outputs"]), (axes["tokens"], 2 * axes["hidden"] if keeps else 0)


def _forward(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, activation: str, keeps: bool
) -> tuple[Tensor, Tensor]:
    """If it `keeps` them for the backward pass, the second result has the two products before the activation."""
    out_shape, kept_shape = _shapes(x, gate_weight, up_weight, down_weight, activation, keeps)
    if not (x.numel() and down_weight.numel()):
        return x.new_zeros(out_shape), x.new_zeros(kept_shape)
    kept = x.new_empty(kept_shape)
    hidden = run_forward(x, gate_weight[None], up_weight[None], activation, None, kept if keeps else None)
    return matmul(hidden, down_weight.detach().T), kept


_gated_mlp = torch.library.custom_op("pytile::gated_mlp", _forward, mutates_args=())


def _backward_outputs(d_out: Tensor, down_weight: Tensor, kept: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return kept.new_empty(kept.shape[0], down_weight.shape[1]), kept.new_empty(kept.shape)


@torch.library.custom_op("pytile::gated_mlp_backward", mutates_args=())
def _backward(d_out: Tensor, down_weight: Tensor, kept: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    if not (d_out.numel() and kept.numel()):
        hidden, d_kept = _backward_outputs(d_out, down_weight, kept, activation)
        return hidden.zero_(), d_kept.zero_()
    return run_backward(d_out, down_weight[None], kept, activation, None)[:2]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.activation = inputs[4]


def _differentiate(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 6
    x, gate_weight, up_weight, down_weight, kept = ctx.saved_tensors
    wants_x, wants_gate, wants_up, wants_down = ctx.needs_input_grad[:4]
    hidden, d_kept = _backward(d_out, down_weight, kept, ctx.activation)
    d_down = matmul_like(down_weight, d_out.T, hidden) if wants_down else None
    d_x = matmul(d_kept, torch.cat([gate_weight, up_weight])) if wants_x else None
    d_gate = matmul_like(gate_weight, d_kept[:, : hidden.shape[1]].T, x) if wants_gate else None
    d_up = matmul_like(up_weight, d_kept[:, hidden.shape[1] :].T, x) if wants_up else None
    return d_x, d_gate, d_up, d_down, None, None


_gated_mlp.register_fake(lambda x, *others: tuple(x.new_empty(it) for it in _shapes(x, *others)))
_backward.register_fake(_backward_outputs)
_gated_mlp.register_autograd(_differentiate, setup_context=_save)
