"""The two GEMMs that hold a gated MLP's activation, for `gated_mlp` and `experts` alike."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytile.math import cdiv
from pytile.ops.arguments import aligned_rows, dtype_name, require
from pytile.ops.kernels import gated as kernels
from pytile.ops.kernels.routing import clear_spare_tiles
from pytile.ops.kernels.tiling import Tiles
from pytile.runtime.devices import choose_target

# For few rows of each expert, and for many.
_WGMMA_TILES = (Tiles(64, 64, 64, 6, 128), Tiles(128, 128, 64, 4, 256))
_PORTABLE_TILES = (Tiles(64, 64, 32, 3, 128), Tiles(128, 64, 32, 3, 256))


class Routing(NamedTuple):
    """What `routing.sort` gives, with each assignment's weight."""

    experts: Tensor
    assignments: Tensor
    weights: Tensor  # (tokens, top_k), in float32

    @property
    def tile_rows(self) -> int:
        return len(self.assignments) // len(self.experts)


def check_activation(activation: str) -> None:
    require(
        activation in kernels.ACTIVATIONS, f"activation must be one of {kernels.ACTIVATIONS}, but is {activation!r}"
    )


def tile_rows(rows: int) -> int:
    """For so many rows of each expert."""
    return 64 if rows <= 64 else 128


def run_forward(
    x: Tensor, gate: Tensor, up: Tensor, activation: str, routing: Routing | None, kept: Tensor | None
) -> Tensor:
    """The weights are (experts, N, K). `kept`, of (rows, 2 * N), gets the two products before the activation."""
    how, tiles, tables = _settings(x, activation, routing)
    hidden = x.new_empty(len(routing.assignments if routing else x), gate.shape[1])
    halves = (None, None) if kept is None else kept.chunk(2, 1)
    kernels.forward(how, kept is not None, tiles)(*map(aligned_rows, (x, gate, up)), *tables, hidden, *halves)
    if routing and kept is not None:
        clear_spare_tiles(how.dtype, tiles.rows)(routing.experts, kept)
    return hidden


def run_backward(
    d_out: Tensor, down: Tensor, kept: Tensor, activation: str, routing: Routing | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The hidden activations, the gradient of `kept`, and that of the routing's weights."""
    how, tiles, tables = _settings(d_out, activation, routing)
    hidden, d_kept = kept.new_empty(len(kept), down.shape[2]), torch.empty_like(kept)
    parts = routing.weights.new_zeros(cdiv(down.shape[2], tiles.columns), routing.weights.numel()) if routing else None
    inputs = aligned_rows(d_out), aligned_rows(down), *kept.chunk(2, 1)
    kernels.backward(how, tiles)(*inputs, *tables, hidden, *d_kept.chunk(2, 1), parts)
    return hidden, d_kept, None if parts is None else parts.sum(0).view(len(d_out), -1)


def _settings(x: Tensor, activation: str, routing: Routing | None) -> tuple[kernels.Gated, Tiles, tuple[Any, ...]]:
    rows = routing.tile_rows if routing else tile_rows(len(x))
    tiles = next(it for it in (_WGMMA_TILES if choose_target().has_wgmma else _PORTABLE_TILES) if it.rows == rows)
    if not routing:
        return kernels.Gated(dtype_name(x), activation), tiles, (None, None, None)
    how = kernels.Gated(dtype_name(x), activation, routing.weights.shape[1])
    return how, tiles, (routing.experts, routing.assignments, routing.weights.reshape(-1))
