"""Grouped GEMM, for a mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from pytile.math import cdiv
from pytile.ops.arguments import HALVES, Axes, aligned_rows, dtype_name, refuse_func_grad, require
from pytile.ops.hardware import sm_count
from pytile.ops.kernels import grouped_matmul as kernels
from pytile.ops.kernels.tiling import Tiles
from pytile.ops.matrices import as_stored, is_by_columns
from pytile.runtime.devices import choose_target

# For short groups, and for long ones.
_WGMMA_TILES = (Tiles(64, 128, 64, 4, 128), Tiles(128, 256, 64, 4, 256))
_PORTABLE_TILES = (Tiles(32, 128, 64, 3, 128), Tiles(128, 128, 32, 4, 256))


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`a[offsets[g] : offsets[g + 1]] @ b[g]` for each group `g`, in those same rows of the result.

    `a` has the shape (M, K) and `b` (groups, K, N), stored by rows or by columns, in bfloat16 or float16. `offsets` is
    int32, has `groups + 1` items and must not fall. Only the device reads it. A group may be empty, and the rows of no
    group give zeros. It has a gradient.
    """
    refuse_func_grad(a, b)
    return _grouped_matmul(a, b, offsets)  # type: ignore[no-any-return]


def _outputs(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    axes = Axes()
    axes.check("a", a, "M K", HALVES)
    axes.check("b", b, "groups K N", (a.dtype,))
    axes.check("offsets", offsets, "bounds", (torch.int32,))
    require(
        axes["bounds"] == axes["groups"] + 1,
        "offsets must have one item more than b has groups",
        "give each group's first row, and then the end of the last",
    )
    return a.new_empty((axes["M"], axes["N"]))


@torch.library.custom_op("pytile::grouped_matmul", mutates_args=())
def _grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    out = _outputs(a, b, offsets)
    if not (a.numel() and b.numel()):
        return out.zero_()
    short, long = _WGMMA_TILES if choose_target().has_wgmma else _PORTABLE_TILES
    tiles = short if a.shape[0] <= short.rows * b.shape[0] else long
    b, transpose_b = as_stored(b)
    kernels.grouped_matmul(dtype_name(a), transpose_b, tiles)(aligned_rows(a), b, offsets, out)
    return out


def _weight_gradient_output(a: Tensor, b: Tensor, spans: Tensor, *_: Any) -> Tensor:
    return a.new_empty(spans.shape[0], a.shape[1], b.shape[1])


@torch.library.custom_op("pytile::grouped_weight_gradient", mutates_args=())
def weight_gradient(
    a: Tensor, b: Tensor, spans: Tensor, assignments: Tensor | None = None, a_top_k: int = 0, b_top_k: int = 0
) -> Tensor:
    """`a[start:end].T @ b[start:end]` for each row of `spans`. An operand with a `top_k` is gathered."""
    out = _weight_gradient_output(a, b, spans)
    if not (a.numel() and b.numel() and out.numel()):
        return out.zero_()
    has_wgmma, tiles = choose_target().has_wgmma, _PORTABLE_TILES[1]
    if has_wgmma:  # the gathered operand gets the narrower tile
        tiles = Tiles(256, 128, 64, 4, 256) if b_top_k else _WGMMA_TILES[1]
    count = len(out) * cdiv(a.shape[1], tiles.rows) * cdiv(b.shape[1], tiles.columns)
    workers = min(count, sm_count(a.device)) if has_wgmma else count  # persistent blocks, or one for each tile
    kernel = kernels.weight_gradient(dtype_name(a), (a_top_k, b_top_k), tiles)
    kernel(aligned_rows(a), aligned_rows(b), spans, assignments, out, workers)
    return out


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offsets = ctx.saved_tensors
    d_a = _grouped_matmul(d_out, b.mT, offsets) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return d_a, None, None
    spans = torch.stack([offsets[:-1], offsets[1:]], 1)
    # Stored as `b` is, or autograd would copy it into that order.
    return d_a, weight_gradient(d_out, a, spans).mT if is_by_columns(b) else weight_gradient(a, d_out, spans), None


_grouped_matmul.register_fake(_outputs)
weight_gradient.register_fake(_weight_gradient_output)
_grouped_matmul.register_autograd(_differentiate, setup_context=_save)
