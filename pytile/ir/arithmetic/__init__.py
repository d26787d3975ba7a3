"""Integer bounds, divisibility and simplification.

Signed 32- and 64-bit arithmetic stands for its exact value, so the bounds of an int32 sum may pass int32:
`passes/lower/widths.py` gives such steps 64 bits. Other dtypes, and `<<`, wrap, and are left as written.
"""
