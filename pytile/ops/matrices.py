"""Tensors as the matrices that kernels take, with no copy where their strides allow."""

import math
from collections.abc import Callable

from torch import Tensor

from pytile.ops.arguments import aligned_rows, require, require_tensors


def as_matrix(tensor: Tensor) -> Tensor:
    """With all its leading axes as one."""
    return tensor if tensor.ndim == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def over_leading_axes(name: str, tensor: Tensor, operator: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies an operator that takes a matrix, and gives a row for each of its rows."""
    require_tensors(**{name: tensor})
    if tensor.ndim == 2:
        return operator(tensor)
    require(tensor.ndim > 0, f"{name} must have at least one axis")
    result = operator(as_matrix(tensor))
    return result.view(*tensor.shape[:-1], result.shape[1])


def scales_by_row(a: Tensor, a_scales: Tensor) -> Tensor:
    """With a row for each that `over_leading_axes` makes of `a`."""
    require_tensors(a=a, a_scales=a_scales)
    require(
        a.shape[:-1] == a_scales.shape[:-1] and a_scales.ndim > 0,
        "a_scales must have the axes of a, and but for the last, the same sizes",
    )
    return as_matrix(a_scales)


def is_by_columns(matrices: Tensor) -> bool:
    *_, pitch, step = matrices.stride()
    return pitch == 1 and step != 1


def as_stored(matrices: Tensor) -> tuple[Tensor, bool]:
    """With contiguous, aligned rows, and whether the last two axes were swapped for that."""
    transposed = is_by_columns(matrices)
    return aligned_rows(matrices.mT if transposed else matrices), transposed
