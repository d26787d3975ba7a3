"""Each operator in plain torch, with the same name and arguments. The results are float32."""

from pytile.ops.reference.attending import (
    attention,
    block_sparse_attention,
    block_sparse_decode,
    decode_attention,
    flex_attention,
    vertical_slash_attention,
)
from pytile.ops.reference.latent import mla_decode, sparse_mla
from pytile.ops.reference.layers import experts, gated_mlp, moe, rope, route
from pytile.ops.reference.losses import cross_entropy, linear_cross_entropy
from pytile.ops.reference.mamba import mamba_chunk_scan
from pytile.ops.reference.matmuls import (
    dequant_matmul,
    grouped_matmul,
    matmul,
    nvfp4_matmul,
    scaled_matmul,
    sparse_matmul,
)
from pytile.ops.reference.rows import cumsum, layer_norm, rms_norm, softmax

__all__ = [
    "attention",
    "block_sparse_attention",
    "block_sparse_decode",
    "cross_entropy",
    "cumsum",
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
    "rms_norm",
    "rope",
    "route",
    "scaled_matmul",
    "softmax",
    "sparse_matmul",
    "sparse_mla",
    "vertical_slash_attention",
]
