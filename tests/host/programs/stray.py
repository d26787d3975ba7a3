"""Reads past a tensor, by as far as the command line says. test_nvidia_tools.py runs it under each tool."""

import sys

import torch

import pytile
import pytile.language as T


@pytile.jit(pass_configs={pytile.PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True})
def stray():
    @T.prim_func
    def main(X: T.Tensor((128,), "float32"), Y: T.Tensor((2, 128), "float32"), first: T.int32, second: T.int32):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            Y[0, lane] = X[first * 128 + lane]  # a plain load
            Y[1, :] = X[second * 128 : second * 128 + 128] * 2  # a template's load

    return main


if __name__ == "__main__":
    x, y, far = torch.empty(128, device="cuda"), torch.empty(2, 128, device="cuda"), int(sys.argv[1])
    for rows in (far, 0), (0, far):
        stray()(x, y, *rows)
        torch.cuda.synchronize()
