"""Small kernels for the tests of the profiler and the tuner."""

import pytile.language as T


def scale(n=64, block=32, threads=32, factor=2, dtype="float32"):
    @T.prim_func
    def main(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=threads) as tile:
            for i in T.Parallel(block):
                Y[tile * block + i] = factor * X[tile * block + i]

    return main


def add_in_place(n=64, block=32):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), amount: T.float32):
        with T.Kernel(T.ceildiv(n, block), threads=32) as tile:
            for i in T.Parallel(block):
                X[tile * block + i] += amount

    return main
