"""The commands about this machine: its GPUs and compilers, and its cache."""
