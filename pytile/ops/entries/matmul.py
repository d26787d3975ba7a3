"""GEMM of 16-bit matrices."""

from typing import Any

import torch
from torch import Tensor

from pytile.math import cdiv
from pytile.ops.arguments import HALVES, Axes, aligned_rows, dtype_name, has_aligned_rows, require
from pytile.ops.calls import Launch, is_direct, planned
from pytile.ops.hardware import sm_count
from pytile.ops.kernels import matmul as kernels
from pytile.ops.kernels.tiling import Tiles
from pytile.ops.matrices import as_matrix, is_by_columns, over_leading_axes
from pytile.ops.planning import Problem, choose_plan
from pytile.runtime.devices import choose_target

_WGMMA_TILES = (
    Tiles(16, 64, 256, 5, 128, transposed=True),
    Tiles(64, 64, 128, 6, 128),
    Tiles(64, 128, 64, 8, 128),
    Tiles(128, 128, 64, 6, 256),
    Tiles(128, 192, 64, 5, 256),
    Tiles(128, 256, 64, 4, 256),
)
# With more sizes, some tile nearly fills its last wave.
_HOPPER_TILES = (Tiles(192, 128, 64, 5, 384), Tiles(256, 128, 64, 4, 256))
# These are slow to go from one tile to the next. Transposed ones need an A that is contiguous along K.
_ONE_WAVE_TILES = (
    Tiles(64, 256, 64, 5, 256),
    Tiles(96, 128, 64, 7, 256, transposed=True),
    Tiles(96, 256, 64, 5, 256, transposed=True),
    Tiles(144, 256, 64, 4, 256, transposed=True),
    Tiles(160, 256, 64, 4, 256, transposed=True),
)
# These widths get the widest swizzle only if B is contiguous along K, as a linear layer's weight is.
_LINEAR_TILES = (
    Tiles(64, 96, 64, 8, 128),
    Tiles(128, 160, 64, 6, 256),
    Tiles(128, 224, 64, 5, 256),
    Tiles(192, 160, 64, 5, 384),
)
_PORTABLE_TILES = (Tiles(16, 64, 128, 4, 128), Tiles(64, 64, 64, 4, 128), Tiles(128, 128, 32, 4, 256))


def matmul(a: Tensor, b: Tensor, *, split_k: int | None = None, stream_k: bool = False) -> Tensor:
    """`a @ b`, for `a` of shape (..., K) and `b` of shape (K, N), in bfloat16 or float16. It has a gradient.

    Either may be stored by rows or by columns, so `matmul(x, linear.weight.T)` copies nothing. Sums are kept in
    float32, and are the same in every run.

    Where whole tiles would leave SMs idle, they are split along K. To overrule that choice, `split_k` gives the
    number of parts of each tile (1 for none), or `stream_k` gives each SM an equal share of the work.
    """
    if is_direct(a, b):
        return _plan(a, b, split_k, stream_k)(a, b)  # type: ignore[no-any-return]
    return over_leading_axes("a", a, lambda rows: _matmul(rows, b, split_k, stream_k))


def _outputs(a: Tensor, b: Tensor, split_k: int | None = None, stream_k: bool = False) -> Tensor:
    axes = Axes()
    axes.check("a", a, "M K", HALVES)
    axes.check("b", b, "K N", (a.dtype,))
    require(split_k is None or split_k >= 1, f"split_k must be at least 1, but is {split_k}")
    require(split_k is None or not stream_k, "split_k and stream_k exclude each other")
    return a.new_empty((axes["M"], axes["N"]))


@torch.library.custom_op("pytile::matmul", mutates_args=())
def _matmul(a: Tensor, b: Tensor, split_k: int | None = None, stream_k: bool = False) -> Tensor:
    return _plan(a, b, split_k, stream_k)(a, b)  # type: ignore[no-any-return]


@planned
def _plan(a: Tensor, b: Tensor, split_k: int | None, stream_k: bool) -> Launch:
    require(a.ndim > 0, "a must have at least one axis")
    rows, is_matrix = as_matrix(a), a.ndim == 2
    M, N = _outputs(rows, b, split_k, stream_k).shape
    problem, shape = Problem(M, N, a.shape[-1]), (*a.shape[:-1], N)
    if 0 in problem:
        return lambda a, _: a.new_zeros(shape)
    transpose_a, transpose_b = is_by_columns(rows), is_by_columns(b)
    is_aligned = all(has_aligned_rows(it.mT if is_by_columns(it) else it) for it in (rows, b))
    sms = sm_count(a.device)
    tiles, workers = choose_plan(problem, _menu(problem, sms, transpose_a, transpose_b), sms, split_k, stream_k)
    kernel = kernels.matmul(dtype_name(a), transpose_a, transpose_b, tiles, workers > 0)

    def launch(a: Tensor, b: Tensor) -> Tensor:
        a, out = a if is_matrix else a.reshape(M, -1), a.new_empty(shape)
        a, b = a.t() if transpose_a else a, b.t() if transpose_b else b
        if not is_aligned:
            a, b = aligned_rows(a), aligned_rows(b)
        kernel(a, b, out if is_matrix else out.view(M, N), workers)
        return out

    return launch


def _menu(problem: Problem, sms: int, transpose_a: bool, transpose_b: bool) -> tuple[Tiles, ...]:
    if not (target := choose_target()).has_wgmma:
        return _WGMMA_TILES if target.has_tensor_memory else _PORTABLE_TILES
    fitting = (it for it in _ONE_WAVE_TILES if cdiv(problem.M, it.rows) * cdiv(problem.N, it.columns) <= sms)
    usable = (it for it in fitting if not (it.transposed and transpose_a))
    return *_WGMMA_TILES, *_HOPPER_TILES, *usable, *_LINEAR_TILES * transpose_b


def matmul_like(tensor: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """A gradient, stored as its tensor is. Otherwise autograd would copy it into that order."""
    return matmul(right.T, left.T).T if tensor.stride(1) != 1 else matmul(left, right)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    grad_a = matmul_like(a, grad, b.T) if ctx.needs_input_grad[0] else None
    grad_b = matmul_like(b, a.T, grad) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None, None


_matmul.register_fake(_outputs)
_matmul.register_autograd(_differentiate, setup_context=_save)
