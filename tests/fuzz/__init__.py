"""A differential fuzzer: random kernels, run compiled and compared with a NumPy reading of the same text.

`generator` writes a program, `reference` says what it means or that it has no one meaning, and `trial` compiles it.
The reference shares no code with pytile. See `python -m tests.fuzz --help`.
"""
