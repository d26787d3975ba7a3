"""2:4 sparse matrices: their compression, and their matmul with a dense one."""

from typing import cast

import torch
from torch import Tensor

from pytile.errors import ArgumentError
from pytile.math import cdiv
from pytile.ops.arguments import FLOATS, HALVES, Axes, aligned_rows, dtype_name, refuse_func_grad, require
from pytile.ops.hardware import sm_count
from pytile.ops.kernels import sparse_matmul as kernels
from pytile.ops.kernels.sparse_matmul import SPAN
from pytile.ops.kernels.tiling import Tiles
from pytile.ops.matrices import as_stored
from pytile.ops.planning import Problem, choose_plan
from pytile.runtime.devices import choose_target

_COMPRESSIBLE = (*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8)
_WGMMA_TILES = (
    Tiles(64, 16, 256, 6, 128),
    Tiles(64, 64, 128, 6, 128),
    # With one more stage, these three would lack the shared memory to be persistent, and so to multicast.
    Tiles(128, 128, 64, 7, 256),
    Tiles(128, 256, 64, 4, 256),
    Tiles(256, 192, 64, 4, 256),
)
_PORTABLE_TILES = (Tiles(64, 16, 128, 4, 128), Tiles(128, 128, 64, 3, 256))


def compress_sparse(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the metadata of a matrix in which at most two of every four elements of a row are not zero.

    In float32 it is one of every two. Any other matrix is refused, so this waits for the GPU. The metadata is int64,
    stored by columns; `metadata.contiguous().view(torch.int16)` gives narrower words for T.gemm_sp.
    """
    Axes().check("matrix", matrix, "M K", _COMPRESSIBLE)
    (M, K), kept = matrix.shape, 1 if matrix.dtype == torch.float32 else 2
    require(K % (2 * kept) == 0, f"the rows must be whole groups of {2 * kept}, but have {K} elements")
    groups = matrix.detach().reshape(M, K // (2 * kept), 2 * kept)
    bits = groups.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[matrix.element_size()])
    is_used = bits << 1 != 0 if matrix.is_floating_point() else bits != 0  # -0.0 is a zero too
    if (crowded := is_used.sum(-1, dtype=torch.int8) > kept).any():
        row, group = divmod(int(crowded.flatten().byte().argmax()), crowded.shape[1])
        raise ArgumentError(
            f"the matrix is not {kept}:{2 * kept} sparse: row {row} has {int(is_used[row, group].sum())} elements that "
            f"are not zero among the {2 * kept} from column {2 * kept * group}",
            "prune it first, as by keeping the largest of each group",
        )
    places = is_used.byte().argsort(dim=-1, descending=True, stable=True)[..., :kept].sort().values
    codes = places[..., 0] + 4 * places[..., 1] if kept == 2 else 0b0100 + 0b1010 * places[..., 0]
    codes = torch.nn.functional.pad(codes.byte(), (0, -codes.shape[1] % 16), value=0b0100)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).flatten().view(torch.int64).view(M, codes.shape[1] // 16)
    return bits.gather(-1, places).flatten(1).view(matrix.dtype), words.T.contiguous().T


def sparse_matmul(values: Tensor, metadata: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in bfloat16 or float16, for `values, metadata = compress_sparse(a)` and `b` of shape (K, N).

    `b` may be stored by rows or by columns, so a linear layer is `sparse_matmul(values, metadata, x.T).T`.
    """
    refuse_func_grad(values, b)
    return cast(Tensor, _sparse_matmul(values, metadata, b))


def _outputs(values: Tensor, metadata: Tensor, b: Tensor) -> Tensor:
    axes = Axes()
    axes.check("values", values, "M kept", HALVES)
    axes.check("metadata", metadata, "M words", (torch.int64,))
    axes.check("b", b, "K N", (values.dtype,))
    require(
        axes["K"] % 4 == 0 and axes["kept"] * 2 == axes["K"] and axes["words"] == cdiv(axes["K"], SPAN),
        "values and metadata are not those of a matrix with as many columns as b has rows",
        f"compress_sparse gives them the shapes (M, K / 2) and (M, K / {SPAN}), rounded up",
    )
    return values.new_empty((axes["M"], axes["N"]))


@torch.library.custom_op("pytile::sparse_matmul", mutates_args=())
def _sparse_matmul(values: Tensor, metadata: Tensor, b: Tensor) -> Tensor:
    out = _outputs(values, metadata, b)
    problem = Problem(values.shape[0], b.shape[1], b.shape[0], a_bits=8)  # half the bytes, and half the time
    if 0 in problem:
        return out.zero_()
    b, transpose_b = as_stored(b)
    menu = _WGMMA_TILES if choose_target().has_wgmma else _PORTABLE_TILES
    tiles, workers = choose_plan(problem, menu, sm_count(b.device))
    kernel = kernels.sparse_matmul(dtype_name(b), transpose_b, tiles, workers > 0)
    kernel(aligned_rows(values), aligned_rows(metadata.T), b, out, workers)
    return out


_sparse_matmul.register_fake(_outputs)
