"""Compiles, runs and checks a GEMM and an attention kernel: on the GPU if there is one, and simulated otherwise."""

import math
import sys

import torch

import pytile
import pytile.language as T


@pytile.jit(out_idx=[2])
def matmul(M: int, N: int, K: int, bm: int = 128, bn: int = 128, bk: int = 64):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=128) as (col, row):
            a = T.alloc_shared((bm, bk), "float16")
            b = T.alloc_shared((bk, bn), "float16")
            acc = T.alloc_fragment((bm, bn), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=3):
                T.copy(A[row * bm, k * bk], a)
                T.copy(B[k * bk, col * bn], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[row * bm, col * bn])

    return main


@pytile.jit(out_idx=[3], pass_configs={pytile.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def causal_attention(heads: int, length: int, dim: int, bm: int = 128, bn: int = 64):
    Heads = T.Tensor((heads, length, dim), "float16")
    scale = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def main(Q: Heads, K: Heads, V: Heads, Out: Heads):
        with T.Kernel(T.ceildiv(length, bm), heads, threads=256) as (tile, head):
            q = T.alloc_shared((bm, dim), "float16")
            k = T.alloc_shared((bn, dim), "float16")
            v = T.alloc_shared((bn, dim), "float16")
            scores = T.alloc_fragment((bm, bn), "float32")
            acc = T.alloc_fragment((bm, dim), "float32")
            row_max = T.alloc_fragment((bm,), "float32")
            correction = T.alloc_fragment((bm,), "float32")
            total = T.alloc_fragment((bm,), "float32")

            T.copy(Q[head, tile * bm, 0], q)
            T.clear(acc)
            T.clear(total)
            T.fill(row_max, -T.infinity("float32"))
            for n in T.Pipelined(T.ceildiv((tile + 1) * bm, bn), num_stages=2):
                T.copy(K[head, n * bn, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                is_visible = n * bn + T.arange(bn) <= tile * bm + T.arange(bm)[:, None]
                scores[:] = T.where(is_visible, scores * scale, -T.infinity("float32"))
                # Online softmax: when a row's maximum rises, its sum and its accumulator are rescaled.
                T.copy(row_max, correction)
                T.reduce_max(scores, row_max, dim=1, clear=False)
                correction[:] = T.exp2(correction - row_max)
                total *= correction
                scores[:] = T.exp2(scores - row_max[:, None])
                T.reduce_sum(scores, total, dim=1, clear=False)
                acc *= correction[:, None]
                T.copy(V[head, n * bn, 0], v)
                T.gemm(scores.to("float16"), v, acc)
            Out[head, tile * bm : (tile + 1) * bm] = acc / total[:, None]

    return main


def check(name: str, result: torch.Tensor, reference: torch.Tensor) -> bool:
    error = float((result.float() - reference).norm() / reference.norm())
    passed = error < 2e-3
    print(f"{name:<10} {tuple(result.shape)!s:<18} relative error {error:.1e}  {'ok' if passed else 'WRONG'}")
    return passed


def main() -> int:
    device, size = ("cuda", 2000) if torch.cuda.is_available() else ("cpu", 200)
    print(f"Running on {torch.cuda.get_device_name() if device == 'cuda' else 'the simulator'}")
    a, b = torch.randn(2, size, size, dtype=torch.float16, device=device)
    q, k, v = torch.randn(3, 2, size, 64, dtype=torch.float16, device=device)
    attended = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    results = [
        check("matmul", matmul(size, size, size)(a, b), a.float() @ b.float()),
        check("attention", causal_attention(2, size, 64)(q, k, v), attended),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
