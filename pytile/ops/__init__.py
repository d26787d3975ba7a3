"""The kernels that language models need, as PyTorch operators. `reference` has each in plain torch."""

from pytile.ops import reference
from pytile.ops.entries.attention import attention
from pytile.ops.entries.cross_entropy import cross_entropy
from pytile.ops.entries.decode import block_sparse_decode, decode_attention
from pytile.ops.entries.dequant_matmul import dequant_matmul
from pytile.ops.entries.flex import flex_attention
from pytile.ops.entries.gated_mlp import gated_mlp
from pytile.ops.entries.grouped_matmul import grouped_matmul
from pytile.ops.entries.linear_cross_entropy import linear_cross_entropy
from pytile.ops.entries.mamba import mamba_chunk_scan
from pytile.ops.entries.matmul import matmul
from pytile.ops.entries.mla_decode import mla_decode
from pytile.ops.entries.moe import experts, moe, route
from pytile.ops.entries.norms import layer_norm, rms_norm
from pytile.ops.entries.nvfp4_matmul import nvfp4_matmul
from pytile.ops.entries.rope import rope
from pytile.ops.entries.rowwise import cumsum, softmax
from pytile.ops.entries.scaled_matmul import scaled_matmul
from pytile.ops.entries.sparse_attention import block_sparse_attention, vertical_slash_attention
from pytile.ops.entries.sparse_matmul import compress_sparse, sparse_matmul
from pytile.ops.entries.sparse_mla import sparse_mla
from pytile.ops.huggingface import register_with_transformers
from pytile.ops.huggingface.accelerating import accelerate
from pytile.ops.registration import custom_op

__all__ = [
    "accelerate",
    "attention",
    "block_sparse_attention",
    "block_sparse_decode",
    "compress_sparse",
    "cross_entropy",
    "cumsum",
    "custom_op",
    "decode_attention",
    "dequant_matmul",
    "experts",
    "flex_attention",
    "gated_mlp",
    "grouped_matmul",
    "layer_norm",
    "linear_cross_entropy",
    "mamba_chunk_scan",
    "matmul",
    "mla_decode",
    "moe",
    "nvfp4_matmul",
    "reference",
    "register_with_transformers",
    "rms_norm",
    "rope",
    "route",
    "scaled_matmul",
    "softmax",
    "sparse_matmul",
    "sparse_mla",
    "vertical_slash_attention",
]
