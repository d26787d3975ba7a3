"""The operators along the last axis. They take bfloat16, float16 or float32, and compute in float32."""

import torch
from torch import Tensor

from pytile.math import next_power_of_2
from pytile.ops.arguments import FLOATS, Axes, aligned_rows, dtype_name, packed, require
from pytile.ops.kernels import rowwise as kernels
from pytile.ops.kernels.rowwise import RowTile
from pytile.ops.matrices import over_leading_axes

_NARROWEST = 64
_SMALLEST_TILE = 2048
_PER_THREAD = 32
_PIECE = 8192
_WIDEST_IN_REGISTERS = 32768


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis. `weight` may have another dtype than `x`."""
    return over_leading_axes("x", x, lambda rows: _rms_norm(rows, weight, eps))


def softmax(x: Tensor) -> Tensor:
    """Along the last axis. As in torch, -inf gives 0, but a row of nothing else gives NaN."""
    return over_leading_axes("x", x, _softmax)


def cumsum(x: Tensor) -> Tensor:
    """The sum of each element and those before it, along the last axis. It is the same in every run."""
    return over_leading_axes("x", x, _cumsum)


def _outputs(x: Tensor, weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    axes = Axes()
    axes.check("x", x, "rows length", FLOATS)
    axes.check("weight", weight, "length", FLOATS)
    require(eps >= 0, "eps must not be negative")
    return x.new_empty(x.shape)


def _tile(x: Tensor, widest: int) -> RowTile:
    """One for each power of two up to `widest`, and one for all longer rows."""
    if (width := max(next_power_of_2(x.shape[1]), _NARROWEST)) > widest:
        return RowTile(1, _PIECE, _PIECE // _PER_THREAD, in_pieces=True)
    return RowTile(max(_SMALLEST_TILE // width, 1), width, max(width // _PER_THREAD, 128), in_pieces=False)


@torch.library.custom_op("pytile::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    out = _outputs(x, weight, eps)
    if out.numel():
        weight, weight_dtype = (None, None) if weight is None else (packed(weight), dtype_name(weight))
        kernels.rms_norm(dtype_name(x), weight_dtype, _tile(x, _WIDEST_IN_REGISTERS))(aligned_rows(x), weight, out, eps)
    return out


@torch.library.custom_op("pytile::softmax", mutates_args=())
def _softmax(x: Tensor) -> Tensor:
    out = _outputs(x)
    if out.numel():
        kernels.softmax(dtype_name(x), _tile(x, _WIDEST_IN_REGISTERS))(aligned_rows(x), out)
    return out


@torch.library.custom_op("pytile::cumsum", mutates_args=())
def _cumsum(x: Tensor) -> Tensor:
    out = _outputs(x)
    if out.numel():
        kernels.cumsum(dtype_name(x), _tile(x, _PIECE))(aligned_rows(x), out)  # a scan works in shared memory
    return out


for _operator in (_rms_norm, _softmax, _cumsum):
    _operator.register_fake(_outputs)
