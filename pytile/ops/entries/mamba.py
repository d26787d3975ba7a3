"""Mamba-2's selective scan."""

import torch
from torch import Tensor

from pytile.ops.arguments import FLOATS, HALVES, Axes, aligned_rows, dtype_name, packed, refuse_func_grad, require
from pytile.ops.kernels import mamba as kernels
from pytile.runtime.devices import choose_target

_LARGEST_STATE = 256


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives `y`, of the shape and dtype of `x`, and the last state, in float32. For each head, at each position:

        state = exp(dt * A) * state + dt * outer(x, B)
        y = state @ C + D * x

    | Argument | Shape | |
    |---|---|---|
    | `x` | (batch, length, heads, dim) | bfloat16 or float16 |
    | `dt` | (batch, length, heads) | after its bias and softplus |
    | `A`, `D` | (heads,) | `A` is negative |
    | `B`, `C` | (batch, length, groups, state) | of the dtype of `x`; neighbouring heads share a group |
    | `initial_state` | (batch, heads, dim, state) | zeros by default; `state` is at most 256 |
    """
    refuse_func_grad(x, dt, A, B, C, D, initial_state)
    return _chunk_scan(x, dt, A, B, C, D, initial_state)  # type: ignore[no-any-return]


def _outputs(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, initial_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    axes = Axes()
    axes.check("x", x, "batch length heads dim", HALVES)
    axes.check("dt", dt, "batch length heads", FLOATS)
    axes.check("A", A, "heads", FLOATS)
    axes.check("B", B, "batch length groups state", (x.dtype,))
    axes.check("C", C, "batch length groups state", (x.dtype,))
    axes.check("D", D, "heads", FLOATS)
    axes.check("initial_state", initial_state, "batch heads dim state", FLOATS)
    require(axes["groups"] > 0 and axes["heads"] % axes["groups"] == 0, "the groups of B and C must divide the heads")
    require(0 < axes["state"] <= _LARGEST_STATE, f"the last axis of B and C must have 1 to {_LARGEST_STATE} elements")
    state_shape = [axes[it] for it in ("batch", "heads", "dim", "state")]
    return x.new_empty(x.shape), x.new_empty(state_shape, dtype=torch.float32)


@torch.library.custom_op("pytile::mamba_chunk_scan", mutates_args=())
def _chunk_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, initial_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    y, final_state = _outputs(x, dt, A, B, C, D, initial_state)
    if not x.numel():
        return y, final_state.zero_() if initial_state is None else final_state.copy_(initial_state)
    dim, state_size = final_state.shape[2:]
    chunk = _longest_chunk(kernels.padded_state(state_size))
    kernel = kernels.chunk_scan(dim, state_size, dtype_name(x), dtype_name(dt), initial_state is not None, chunk)
    A = A.float()
    D = A[:0] if D is None else D.float()
    initial_state = None if initial_state is None else packed(initial_state.float())
    kernel(aligned_rows(x), dt, A, aligned_rows(B), aligned_rows(C), D, initial_state, y, final_state)
    return y, final_state


def _longest_chunk(width: int) -> int:
    def shared_bytes(chunk: int) -> int:
        return 2 * (2 * chunk * (width + kernels.FEATURES) + width * kernels.FEATURES)

    return next((chunk for chunk in (64, 32) if shared_bytes(chunk) < choose_target().shared_bytes), 16)


_chunk_scan.register_fake(_outputs)
