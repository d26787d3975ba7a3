"""The gemm and the attention of kernels.py, as other people write them."""

import pytile
import pytile.language as T

LOG2E = 1.4426950408889634
FAST_MATH = {pytile.PassConfigKey.TL_ENABLE_FAST_MATH: True}


@pytile.jit(out_idx=[2])
def gemm_dynamic(_, N, K, dtype, bm, bn, bk, stages, threads):
    """M is known only at run time."""
    M = T.dynamic("M")

    @T.prim_func
    def main(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), "bfloat16")):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            a = T.alloc_shared((bm, bk), dtype)
            b = T.alloc_shared((bn, bk), dtype)
            staged = T.alloc_shared((bm, bn), "bfloat16")
            acc = T.alloc_fragment((bm, bn), "float32")
            T.use_swizzle(panel_size=8)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[row * bm, k * bk], a)
                T.copy(B[col * bn, k * bk], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, staged)
            T.copy(staged, C[row * bm, col * bn])

    return main


@pytile.jit(out_idx=[3])
def gemm_bias_relu(M, N, K, dtype, bm, bn, bk, stages, threads):
    @T.prim_func
    def main(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        Bias: T.Tensor((N,), "bfloat16"),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (col, row):
            a = T.alloc_shared((bm, bk), dtype)
            b = T.alloc_shared((bn, bk), dtype)
            staged = T.alloc_shared((bm, bn), "bfloat16")
            acc = T.alloc_fragment((bm, bn), "float32")
            T.use_swizzle(panel_size=8)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[row * bm, k * bk], a)
                T.copy(B[col * bn, k * bk], b)
                T.gemm(a, b, acc, transpose_B=True)
            for i, j in T.Parallel(bm, bn):
                acc[i, j] = T.max(acc[i, j] + T.cast(Bias[col * bn + j], "float32"), 0)
            T.copy(acc, staged)
            T.copy(staged, C[row * bm, col * bn])

    return main


@pytile.jit(out_idx=[2])
def gemm_batched(L, M, N, K, dtype, bm, bn, bk, stages, threads):
    @T.prim_func
    def main(A: T.Tensor((L, M, K), dtype), B: T.Tensor((L, N, K), dtype), C: T.Tensor((L, M, N), "bfloat16")):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), L, threads=threads) as (col, row, batch):
            a = T.alloc_shared((bm, bk), dtype)
            b = T.alloc_shared((bn, bk), dtype)
            staged = T.alloc_shared((bm, bn), "bfloat16")
            acc = T.alloc_fragment((bm, bn), "float32")
            T.use_swizzle(panel_size=8)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[batch, row * bm, k * bk], a)
                T.copy(B[batch, col * bn, k * bk], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, staged)
            T.copy(staged, C[batch, row * bm, col * bn])

    return main


@pytile.jit(out_idx=[3], pass_configs=FAST_MATH)
def attention(spelling, B, H, length, D, causal, bm, bn, stages, threads):
    """One thing differs from the plain kernel.

    "mask_first": the mask is written into the scores, and the gemm adds to it.
    "bshd": the axes are [batch, position, head, feature].
    "dynamic": the batch and the length are known only at run time.
    """
    B, S = (T.dynamic("B"), T.dynamic("S")) if spelling == "dynamic" else (B, length)
    shape = (B, S, H, D) if spelling == "bshd" else (B, H, S, D)
    is_masked = causal or spelling == "dynamic" or length % bn != 0
    scale = D**-0.5 * LOG2E
    by_row, hidden = T.GemmWarpPolicy.FullRow, -T.infinity("float32")

    def rows(tensor, b, h, tile, size):
        if spelling == "bshd":
            return tensor[b, tile * size : (tile + 1) * size, h, :]
        return tensor[b, h, tile * size : (tile + 1) * size, :]

    def is_visible(query, key):
        return key <= query if causal else key < S

    @T.prim_func
    def main(
        Q: T.Tensor(shape, "bfloat16"),
        K: T.Tensor(shape, "bfloat16"),
        V: T.Tensor(shape, "bfloat16"),
        Out: T.Tensor(shape, "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(S, bm), H, B, threads=threads) as (tile, h, b):
            q = T.alloc_shared((bm, D), "bfloat16")
            k = T.alloc_shared((bn, D), "bfloat16")
            v = T.alloc_shared((bn, D), "bfloat16")
            staged = T.alloc_shared((bm, D), "bfloat16")
            scores = T.alloc_fragment((bm, bn), "float32")
            weights = T.alloc_fragment((bm, bn), "bfloat16")
            acc = T.alloc_fragment((bm, D), "float32")
            peak = T.alloc_fragment((bm,), "float32")
            new_peak = T.alloc_fragment((bm,), "float32")
            total = T.alloc_fragment((bm,), "float32")
            part = T.alloc_fragment((bm,), "float32")
            shrink = T.alloc_fragment((bm,), "float32")

            T.copy(rows(Q, b, h, tile, bm), q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, hidden)
            steps = T.min(T.ceildiv(S, bn), T.ceildiv((tile + 1) * bm, bn)) if causal else T.ceildiv(S, bn)
            for n in T.Pipelined(steps, num_stages=stages):
                T.copy(rows(K, b, h, n, bn), k)
                if spelling == "mask_first":
                    for i, j in T.Parallel(bm, bn):
                        scores[i, j] = T.if_then_else(is_visible(tile * bm + i, n * bn + j), 0, hidden)
                    T.gemm(q, k, scores, transpose_B=True, policy=by_row)
                else:
                    T.gemm(q, k, scores, transpose_B=True, policy=by_row, clear_accum=True)
                    if is_masked:
                        for i, j in T.Parallel(bm, bn):
                            scores[i, j] = T.if_then_else(is_visible(tile * bm + i, n * bn + j), scores[i, j], hidden)
                T.reduce_max(scores, new_peak, dim=1)
                for i in T.Parallel(bm):
                    new_peak[i] = T.max(new_peak[i], peak[i])
                for i in T.Parallel(bm):
                    shrink[i] = T.exp2((peak[i] - new_peak[i]) * scale)
                T.copy(new_peak, peak)
                for i, j in T.Parallel(bm, bn):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(bm):
                    total[i] = total[i] * shrink[i] + part[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(bm, D):
                    acc[i, j] *= shrink[i]
                T.copy(rows(V, b, h, n, bn), v)
                T.gemm(weights, v, acc, policy=by_row)
            for i, j in T.Parallel(bm, D):
                acc[i, j] /= total[i]
            T.copy(acc, staged)
            T.copy(staged, rows(Out, b, h, tile, bm))

    return main


@pytile.jit(out_idx=[3], pass_configs=FAST_MATH)
def attention_by_tiles(B, H, S, D, causal, bm, bn, stages, threads):
    """The plain kernel, with tile expressions in place of its parallel loops."""
    shape = (B, H, S, D)
    scale = D**-0.5 * LOG2E
    by_row = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        Q: T.Tensor(shape, "bfloat16"),
        K: T.Tensor(shape, "bfloat16"),
        V: T.Tensor(shape, "bfloat16"),
        Out: T.Tensor(shape, "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(S, bm), H, B, threads=threads) as (tile, h, b):
            q = T.alloc_shared((bm, D), "bfloat16")
            k = T.alloc_shared((bn, D), "bfloat16")
            v = T.alloc_shared((bn, D), "bfloat16")
            scores = T.alloc_fragment((bm, bn), "float32")
            acc = T.alloc_fragment((bm, D), "float32")
            peak = T.alloc_fragment((bm,), "float32")
            total = T.alloc_fragment((bm,), "float32")

            q[:] = Q[b, h, tile * bm : (tile + 1) * bm]
            acc[:] = 0
            total[:] = 0
            peak[:] = -T.infinity("float32")
            steps = T.min(T.ceildiv(S, bn), T.ceildiv((tile + 1) * bm, bn)) if causal else T.ceildiv(S, bn)
            for n in T.Pipelined(steps, num_stages=stages):
                k[:] = K[b, h, n * bn : (n + 1) * bn]
                T.gemm(q, k, scores, transpose_B=True, policy=by_row, clear_accum=True)
                if causal or S % bn != 0:
                    last = tile * bm + T.arange(bm)[:, None] if causal else S - 1
                    scores[:] = T.where(n * bn + T.arange(bn) <= last, scores, -T.infinity("float32"))
                new_peak = T.max(T.reduce_max(scores), peak)
                shrink = T.exp2((peak - new_peak) * scale)
                peak[:] = new_peak
                scores[:] = T.exp2(scores * scale - peak[:, None] * scale)
                total[:] = total * shrink + T.reduce_sum(scores)
                acc *= shrink[:, None]
                v[:] = V[b, h, n * bn : (n + 1) * bn]
                T.gemm(scores.to("bfloat16"), v, acc, policy=by_row)
            acc /= total[:, None]
            Out[b, h, tile * bm : (tile + 1) * bm] = acc

    return main
