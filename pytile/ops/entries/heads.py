"""What the attention operators share: the checks of q, k and v, and the tiles that suit a size of head."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pytile.errors import ArgumentError
from pytile.ops.arguments import CHUNK_BYTES, HALVES, Axes, check_scale, dtype_name
from pytile.ops.calls import Launch
from pytile.ops.kernels.attention_block import Heads, Tiles
from pytile.ops.kernels.splits import MAX_SPLITS
from pytile.targets import Target

LARGEST_DIM = 256
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
HUGE_DIM = 512  # which the dense operators take, with the values in two parts


def check_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_axes: str,
    k_axes: str,
    scale: float | None,
    largest: int = LARGEST_DIM,
    fp8: bool = False,
) -> Axes:
    """The axes given are those before the head's."""
    axes = Axes()
    axes.check("q", q, f"{q_axes} heads dim", HALVES)
    axes.check("k", k, f"{k_axes} kv_heads dim", (q.dtype, *FP8) if fp8 else (q.dtype,))
    axes.check("v", v, f"{k_axes} kv_heads value_dim", (k.dtype,))
    heads, kv_heads = axes["heads"], axes["kv_heads"]
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ArgumentError(
            f"q has {heads} heads, which is not a multiple of k's {kv_heads}",
            "heads come after positions: transpose(1, 2) costs no copy",
        )
    step = CHUNK_BYTES // k.element_size()
    for dim in (axes["dim"], axes["value_dim"]):
        if not 0 < dim <= largest or dim % step:
            raise ArgumentError(f"a head's size must be a multiple of {step}, up to {largest}, but is {dim}")
    check_scale(scale)
    return axes


def needs_value_parts(v: Any) -> bool:
    """An accumulator for values of a huge size would not fit."""
    return isinstance(v, Tensor) and v.ndim > 0 and LARGEST_DIM < v.shape[-1] <= HUGE_DIM


def plan_in_value_parts(plan: Callable[..., Launch], options: Sequence[Any]) -> Launch:
    """For a plan that takes its launch's tensors, starting with q, k and v, and then these options."""

    def launch(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
        return in_value_parts(v, lambda it: plan(q, k, it, *others, *options)(q, k, it, *others))

    return launch


def in_value_parts(v: Tensor, attend: Callable[[Tensor], Sequence[Any]]) -> Sequence[Any]:
    """`attend(v)`, whose first result is the output."""
    if not needs_value_parts(v):
        return attend(v)
    (first, *others), (second, *_) = attend(v[..., :LARGEST_DIM]), attend(v[..., LARGEST_DIM:])
    return torch.cat([first, second], -1), *others


def check_softcap(softcap: float | None) -> None:
    if softcap is not None and not 0 < softcap < math.inf:
        raise ArgumentError(f"softcap must be positive and finite, but is {softcap}")


def check_block_size(name: str, size: int) -> None:
    if not 16 <= size <= 4096 or size & (size - 1):
        raise ArgumentError(f"{name} must be a power of two from 16 to 4096, but is {size}")


def check_splits(splits: int | None) -> None:
    if splits is not None and not 1 <= splits <= MAX_SPLITS:
        raise ArgumentError(f"splits must be from 1 to {MAX_SPLITS}, but is {splits}")


def heads_of(q: Tensor, v: Tensor) -> Heads:
    return Heads(q.shape[-2], v.shape[-2], q.shape[-1], v.shape[-1], dtype_name(q))


def scale_of(q: Tensor, scale: float | None) -> float:
    """A scale that the GPU flushed to 0 would turn a masked score into NaN."""
    return q.shape[-1] ** -0.5 if scale is None else max(scale, 2.0**-126)


def is_small(heads: Heads) -> bool:
    return max(heads.dim, heads.value_dim) <= 64


def is_large(heads: Heads) -> bool:
    return max(heads.dim, heads.value_dim) > 128


def is_huge(heads: Heads) -> bool:
    return heads.dim > LARGEST_DIM


def small_tiles(heads: Heads, target: Target, queries: int = 64, keys: int = 64) -> Tiles:
    """Of at most these sizes, with a warp for each 16 queries. Several such blocks fit on an SM."""
    if is_huge(heads):
        return Tiles(16, 16, 2 if target.shared_bytes > 64 << 10 else 1, target.warp_size)
    queries, keys = min(queries, 64), min(keys, 32 if is_large(heads) else 64)
    return Tiles(queries, keys, 2, queries // 16 * target.warp_size)


def large_tiles(heads: Heads, target: Target) -> Tiles:
    if target.has_wgmma:
        return Tiles(128, 32 if is_huge(heads) else 64 if is_large(heads) else 128, 2, 256)
    return small_tiles(heads, target) if is_large(heads) else Tiles(128, 64, 2, 256)
