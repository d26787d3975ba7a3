"""The first try `topk_route`, with T.topk in place of its rounds of reductions."""

import pytile
import pytile.language as T


@pytile.jit(out_idx=[1, 2])
def topk_route(M, E, topk, rows, threads):
    @T.prim_func
    def main(
        Logits: T.Tensor((M, E), "float32"), Gate: T.Tensor((M, topk), "float32"), Index: T.Tensor((M, topk), "int32")
    ):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as tile:
            x = T.alloc_fragment((rows, E), "float32")
            best = T.alloc_shared((rows, topk), "float32")
            weight = T.alloc_fragment((rows, topk), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.copy(Logits[tile * rows, 0], x)
            T.topk(x, best, Index[tile * rows : (tile + 1) * rows, :])
            for i, k in T.Parallel(rows, topk):
                weight[i, k] = T.exp(best[i, k] - best[i, 0])
            T.reduce_sum(weight, total, dim=1)
            for i, k in T.Parallel(rows, topk):
                Gate[tile * rows + i, k] = weight[i, k] / total[i]

    return main
