"""A differential fuzzer: random kernels, run compiled and compared with a NumPy reading of the same text.

`generator` writes a program, `reference` says what it means or that it has no one meaning, and `trial` compiles it.
Only `trial` imports pytile. See `python -m tests.fuzz --help`.
"""
