"""Takes a `score_mod` and a `mask_mod`, which are torch functions of scalars, into the attention kernels."""
