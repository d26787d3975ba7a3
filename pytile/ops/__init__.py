"""Ready-made kernels for language models, as PyTorch operators. `pytile.ops.reference` has each in plain torch."""
