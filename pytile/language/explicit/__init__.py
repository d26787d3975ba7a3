"""The explicit level, for kernels that are scheduled by hand."""
