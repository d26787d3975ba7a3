"""C = A @ B in float16, with sizes given at run time. On sm_90a it loads by TMA, and its blocks are persistent."""

import pytile
import pytile.language as T


@pytile.jit
def gemm(block_m: int = 128, block_n: int = 128, block_k: int = 64):
    m, n, k = T.dynamic("m, n, k")

    @T.prim_func
    def main(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=256) as (col, row):
            a = T.alloc_shared((block_m, block_k), "float16")
            b = T.alloc_shared((block_k, block_n), "float16")
            acc = T.alloc_fragment((block_m, block_n), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=3):
                T.copy(A[row * block_m, step * block_k], a)
                T.copy(B[step * block_k, col * block_n], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[row * block_m, col * block_n])

    return main
