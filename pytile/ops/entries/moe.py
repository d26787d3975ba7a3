"""A mixture of experts, each a gated MLP. Only the device knows how many tokens each expert has."""

from typing import Any

import torch
from torch import Tensor

from pytile.math import cdiv
from pytile.ops.arguments import FLOATS, HALVES, Axes, dtype_name, packed, require, require_tensors, with_plain_rows
from pytile.ops.entries.gating import Routing, check_activation, run_backward, run_forward, tile_rows
from pytile.ops.entries.grouped_matmul import weight_gradient
from pytile.ops.entries.matmul import matmul
from pytile.ops.kernels import gated, routing
from pytile.ops.kernels.tiling import Tiles
from pytile.ops.matrices import as_matrix, as_stored, over_leading_axes
from pytile.runtime.devices import choose_target

_MOST_EXPERTS = 2048
_SORTED_TOGETHER, _MOST_PARTS = 64, 264  # the fewest assignments of a block, and the most blocks


def moe(
    x: Tensor,
    router_weight: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    *,
    top_k: int,
    normalize: bool = True,
    activation: str = "silu",
) -> Tensor:
    """A whole layer: `route` on the logits `x @ router_weight.T`, and then `experts`."""
    require_tensors(x=x, router_weight=router_weight, gate_up_weight=gate_up_weight)
    is_alike = router_weight.ndim == 2 and router_weight.shape == gate_up_weight.shape[::2]
    require(is_alike, "router_weight must be (experts, features), as gate_up_weight is (experts, 2 * hidden, features)")
    weights, indices = route(matmul(x, router_weight.T), top_k=top_k, normalize=normalize)
    return experts(x, indices, weights, gate_up_weight, down_weight, activation=activation)


def route(logits: Tensor, *, top_k: int, normalize: bool = True) -> tuple[Tensor, Tensor]:
    """`logits.softmax(-1).topk(top_k)` in float32, with ties to the lower index. The weights have a gradient.

    With `normalize`, each token's weights are scaled to add up to 1.
    """
    require_tensors(logits=logits)
    indices = over_leading_axes("logits", logits, lambda rows: _choose(rows, top_k))
    if normalize:
        return logits.gather(-1, indices).softmax(-1, dtype=torch.float32), indices
    return logits.softmax(-1, dtype=torch.float32).gather(-1, indices), indices


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """For each token, the sum of the gated MLPs that `indices` names, times `weights`. Both are (..., top_k).

    `gate_up_weight` is (experts, 2 * hidden, features), with the gates first, and `down_weight` is (experts, outputs,
    hidden). An index that names no expert adds nothing. It has a gradient.
    """
    require_tensors(x=x, indices=indices, weights=weights, gate_up_weight=gate_up_weight, down_weight=down_weight)
    is_alike = x.ndim > 0 and indices.ndim == x.ndim and indices.shape[:-1] == x.shape[:-1]
    require(is_alike and weights.shape == indices.shape, "indices and weights must have a row for each of x")
    require(weights.is_floating_point(), f"weights must be floats, but is {weights.dtype}")
    keeps = torch.is_grad_enabled() and any(it.requires_grad for it in (x, weights, gate_up_weight, down_weight))
    rest = as_matrix(indices), as_matrix(weights).float(), gate_up_weight, down_weight, activation, keeps
    return over_leading_axes("x", x, lambda rows: _experts(rows, *rest)[0])


def _check_count(count: int) -> None:
    require(count <= _MOST_EXPERTS, f"there may be at most {_MOST_EXPERTS} experts")


def _choices(logits: Tensor, top_k: int) -> Tensor:
    axes = Axes()
    axes.check("logits", logits, "tokens experts", FLOATS)
    _check_count(axes["experts"])
    require(0 < top_k <= axes["experts"], "top_k must be at least 1, and at most the count of experts")
    return logits.new_empty(axes["tokens"], top_k, dtype=torch.int64)


@torch.library.custom_op("pytile::choose_experts", mutates_args=())
def _choose(logits: Tensor, top_k: int) -> Tensor:
    indices = _choices(logits, top_k)
    routing.choose(dtype_name(logits), logits.shape[1], top_k)(with_plain_rows(logits), indices)
    return indices


def _outputs(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    activation: str,
    keeps: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the products before the activation, and the four tables of `routing.sort`."""
    axes = Axes()
    axes.check("x", x, "tokens features", HALVES)
    axes.check("indices", indices, "tokens top_k", (torch.int64, torch.int32))
    axes.check("weights", weights, "tokens top_k", (torch.float32,))
    axes.check("gate_up_weight", gate_up_weight, "experts 2*hidden features", (x.dtype,))
    axes.check("down_weight", down_weight, "experts outputs hidden", (x.dtype,))
    require(
        axes["2*hidden"] == 2 * axes["hidden"], "gate_up_weight must have twice the rows that down_weight has columns"
    )
    require(axes["top_k"] > 0 and gate_up_weight.numel() > 0 and axes["outputs"] > 0, "only the tokens may be empty")
    _check_count(axes["experts"])
    check_activation(activation)
    total, count = indices.numel(), axes["experts"]
    rows = tile_rows(total // count)
    tiles = (total + min(total, count) * (rows - 1)) // rows
    assignments, places, tile_experts = (
        x.new_full(it, -1, dtype=torch.int32) for it in ([tiles * rows], indices.shape, [tiles])
    )
    kept = x.new_empty(tiles * rows, axes["2*hidden"] if keeps else 0)
    return (
        x.new_empty(axes["tokens"], axes["outputs"]),
        kept,
        assignments,
        places,
        tile_experts,
        places.new_zeros(count, 2),
    )


@torch.library.custom_op("pytile::experts", mutates_args=())
def _experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    activation: str,
    keeps: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    outputs = _outputs(x, indices, weights, gate_up_weight, down_weight, activation, keeps)
    out, kept, assignments, places, tile_experts, spans = outputs
    if len(x):
        tables = Routing(tile_experts, assignments, weights)
        sort = routing.sort(dtype_name(indices), len(spans), tables.tile_rows)
        parts = min(cdiv(indices.numel(), _SORTED_TOGETHER), _MOST_PARTS)
        sort(indices.reshape(-1), assignments, places.view(-1), tile_experts, spans, parts)
        gate, up = gate_up_weight.chunk(2, 1)
        hidden = run_forward(x, gate, up, activation, tables, kept if keeps else None)
        _project_and_combine(hidden, down_weight.mT, tables, places, out)
    return outputs


def _project_and_combine(a: Tensor, b: Tensor, tables: Routing, places: Tensor, out: Tensor) -> None:
    rows, (b, transpose_b) = tables.tile_rows, as_stored(b)
    tiles = Tiles(rows, 2 * rows, 64, 4, 2 * rows) if choose_target().has_wgmma else Tiles(rows, 128, 32, 3, 2 * rows)
    products = a.new_empty(len(a), out.shape[1])
    gated.project(dtype_name(a), transpose_b, tiles)(a, b, tables.experts, products)
    routing.combine(dtype_name(a), places.shape[1])(products, places, out)


def _gradients(d_out: Tensor, saved: list[Tensor], activation: str, wanted: list[bool]) -> list[Tensor]:
    """Of the four inputs that come first in `saved`. Those that are not wanted are empty."""
    return [it.new_empty(it.shape if is_wanted else 0) for it, is_wanted in zip(saved, wanted, strict=False)]


@torch.library.custom_op("pytile::experts_backward", mutates_args=())
def _backward(d_out: Tensor, saved: list[Tensor], activation: str, wanted: list[bool]) -> list[Tensor]:
    x, weights, gate_up_weight, down_weight, kept, assignments, places, tile_experts, spans = saved
    if not len(x):
        return [it.zero_() for it in _gradients(d_out, saved, activation, wanted)]
    found, top_k = _gradients(d_out, saved, activation, [wanted[0], False, False, False]), weights.shape[1]
    tables = Routing(tile_experts, packed(assignments), weights)
    hidden, d_kept, d_weights = run_backward(d_out, down_weight, packed(kept), activation, tables)
    if wanted[0]:
        _project_and_combine(d_kept, gate_up_weight, tables, places, found[0])
    if wanted[1] and d_weights is not None:
        found[1] = d_weights
    if wanted[2]:
        found[2] = weight_gradient(d_kept, x, spans, tables.assignments, 0, top_k)
    if wanted[3]:
        found[3] = weight_gradient(d_out, hidden, spans, tables.assignments, top_k, 0)
    return found


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, weights, gate_up_weight, down_weight, ctx.activation, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, weights, gate_up_weight, down_weight, *output[1:])


def _differentiate(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 7
    wanted = [ctx.needs_input_grad[at] for at in (0, 2, 3, 4)]
    found = _backward(d_out, list(ctx.saved_tensors), ctx.activation, wanted)
    d_x, *others = (it if is_wanted else None for it, is_wanted in zip(found, wanted, strict=True))
    return d_x, None, *others, None, None


_choose.register_fake(_choices)
_experts.register_fake(_outputs)
_backward.register_fake(_gradients)
_experts.register_autograd(_differentiate, setup_context=_save)
