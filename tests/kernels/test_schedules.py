"""Each automatic schedule is taken where it should be, means what the plain kernel does, and has no race.

The target has two SMs, so that a persistent block takes several tiles.
"""

import re
from types import SimpleNamespace

import pytest
import torch

import pytile
import pytile.language as T
from pytile import PytileError
from pytile.explain.explanation import explain
from pytile.jit.programs import run_passes
from pytile.passes import history
from pytile.runtime import toolchains
from pytile.runtime.devices import simulated_sm_count
from pytile.runtime.usage import Usage
from pytile.targets import TARGETS
from tests.fuzz.paths import paths_taken
from tests.kernels.data import assert_equal, poisoned, whole
from tests.kernels.test_gemm import matmul


def run_for_paths(arch, function, *arguments):
    arch.run(function, *arguments)
    with history.recording() as kept:  # the run may have found its program in the cache
        run_passes(function, TARGETS[arch.target], {}, {})
    return paths_taken(arch.kernel.program, kept[function.kernels[-1]], {})


def test_the_count_of_sms_is_checked(monkeypatch):
    for text, count in (("", 132), ("2", 2)):
        monkeypatch.setenv("PYTILE_SIMULATED_SMS", text)
        assert simulated_sm_count(TARGETS["sm_90a"]) == count
    for text in ("0", "-1", "two"):
        monkeypatch.setenv("PYTILE_SIMULATED_SMS", text)
        with pytest.raises(PytileError, match="PYTILE_SIMULATED_SMS"):
            simulated_sm_count(TARGETS["sm_90a"])


@pytest.mark.parametrize(
    ("shape", "tile", "threads", "techniques"),
    [
        ((256, 384, 192), (64, 128, 64), 128, "grid_extent tma_multicast store_subtile wgmma_await<1>"),
        ((500, 200, 136), (128, 192, 64), 256, "grid_extent tma_multicast store_subtile"),
        ((130, 136, 72), (64, 48, 32), 128, "grid_extent wgmma_await<1>"),
    ],
)
def test_persistent_gemm(small, shape, tile, threads, techniques):
    (M, N, K), known = shape, ["grid_extent", "tma_multicast", "store_subtile", "wgmma_await<1>"]
    a, b, c = whole(M, K, dtype="float16"), whole(N, K, dtype="float16"), poisoned(M, N, dtype="float16")
    small.run(matmul(shape, tile, tb=True, threads=threads, stages=3, out="float16"), a, b, c)
    assert_equal(c, a.double() @ b.double().T)
    assert [name for name in known if name in small.source] == techniques.split()


def test_multicast_pairs_what_it_can_of_a_grid_of_any_size(small):
    L, M, N, f16 = T.dynamic("L"), T.dynamic("M"), T.dynamic("N"), "float16"

    @T.prim_func
    def main(A: T.Tensor((L, M, 192), f16), B: T.Tensor((L, N, 192), f16), C: T.Tensor((L, M, N), f16)):
        with T.Kernel(T.ceildiv(N, 128), T.ceildiv(M, 64), L, threads=128) as (col, row, batch):
            a, b = T.alloc_shared((64, 64), f16), T.alloc_shared((128, 64), f16)
            acc = T.alloc_fragment((64, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=3):
                T.copy(A[batch, row * 64, k * 64], a)
                T.copy(B[batch, col * 128, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[batch, row * 64, col * 128])

    for count, rows, columns in (1, 7, 8), (3, 130, 72), (2, 60, 136), (1, 100, 136):
        a, b = whole(count, rows, 192, dtype=f16), whole(count, columns, 192, dtype=f16)
        small.run(main, a, b, c := poisoned(count, rows, columns, dtype=f16))
        assert_equal(c, a.double() @ b.double().mT)
    assert "tma_multicast" in small.source and "is_paired" in small.source


def test_operands_with_odd_rows_are_padded_for_tma(small):
    M, f16 = T.dynamic("M"), "float16"

    @T.prim_func
    def main(A: T.Tensor((2, M, 131), f16), B: T.Tensor((131, 201), f16), C: T.Tensor((2, M, 201), f16)):
        with T.Kernel(4, T.ceildiv(M, 64), 2, threads=128) as (col, row, batch):
            a, b, staged = (T.alloc_shared((64, 64), f16) for _ in range(3))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[batch, row * 64, k * 64], a)
                T.copy(B[k * 64, col * 64], b)
                T.gemm(a, b, acc)
            T.copy(acc, staged)
            T.copy(staged, C[batch, row * 64, col * 64])

    a, b, c = whole(2, 70, 131, dtype=f16), whole(131, 201, dtype=f16), poisoned(2, 70, 201, dtype=f16)
    small.run(main, a, b, c)
    assert_equal(c, a.double() @ b.double())
    assert "A_padded_map" in small.source and "B_padded_map" in small.source
    assert len(explain("main", small.kernel).kernels) == 3


def test_ragged_sequences_share_persistent_blocks_and_overlap_a_mask_under_a_branch(small):
    Rows = T.Tensor((200, 3, 32), "float16")

    @T.prim_func
    def main(X: Rows, Starts: T.Tensor((3,), "int32"), Out: T.Tensor((2, 3, 192, 32), "float32")):
        with T.Kernel(3, 3, 2, threads=128) as (tile, head, batch):
            q, k, v = (T.alloc_shared((64, 32), "float16") for _ in "qkv")
            scores, weights = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            start = Starts[batch]
            length = Starts[batch + 1] - start
            T.copy(X[start + tile * 64 : start + tile * 64 + 64, head, :], q)
            T.clear(acc)
            for n in T.Pipelined(T.min(tile + 1, T.ceildiv(length, 64)), num_stages=3):
                T.copy(X[start + n * 64 : start + n * 64 + 64, head, :], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                if n == tile or n * 64 + 64 > length:
                    for i, j in T.Parallel(64, 64):
                        is_seen = n * 64 + j <= tile * 64 + i and n * 64 + j < length
                        scores[i, j] = T.if_then_else(is_seen, scores[i, j], 0)
                for i, j in T.Parallel(64, 64):
                    scores[i, j] = T.min(T.max(scores[i, j], 0), 8)
                T.copy(scores, weights)
                T.copy(X[start + n * 64 : start + n * 64 + 64, head, :], v)
                T.gemm(weights, v, acc)
            T.copy(acc, Out[batch, head, tile * 64, 0])

    x, starts, out = whole(200, 3, 32, dtype="float16"), [0, 37, 200], poisoned(2, 3, 192, 32)
    paths = run_for_paths(small, main, x, torch.tensor(starts, dtype=torch.int32), out)
    for batch, rows in enumerate(x.double().transpose(0, 1).split([37, 163], dim=1)):
        assert_equal(out[batch, :, : rows.shape[1]], (rows @ rows.mT).clamp(0, 8).tril() @ rows)
    assert {"persistent blocks of uneven work", "GEMM overlap"} <= set(paths) and "tl::opaque(" in small.source


def test_only_masks_that_repeat_a_bounds_check_give_way_to_tma(small):
    f16 = "float16"

    @T.prim_func
    def main(
        A: T.Tensor((100, 72), f16),
        B: T.Tensor((64, 72), f16),
        C: T.Tensor((2, 100, 64), f16),
        D: T.Tensor((100, 64), f16),
    ):
        with T.Kernel(2, threads=128) as row:
            a, b, acc = (
                T.alloc_shared((64, 64), f16),
                T.alloc_shared((64, 64), f16),
                T.alloc_fragment((64, 64), "float32"),
            )
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                for i, j in T.Parallel(64, 64):
                    is_inside = row * 64 + i < 100 and k * 64 + j < 72
                    a[i, j] = T.if_then_else(is_inside, A[row * 64 + i, k * 64 + j], T.cast(0, f16))
                for i, j in T.Parallel(64, 64):
                    b[i, j] = T.if_then_else(i < 63 and k * 64 + j < 72, B[i, k * 64 + j], T.cast(0, f16))
                T.gemm(a, b, acc, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                if row * 64 + i < 100:
                    C[1, row * 64 + i, j] = acc[i, j]
            for i, j in T.Parallel(64, 64):
                if row * 64 + i < 99:
                    D[row * 64 + i, j] = acc[i, j]

    a, b = whole(100, 72, dtype=f16), whole(64, 72, dtype=f16)
    c, d = torch.ones(2, 100, 64, dtype=torch.float16), torch.ones(100, 64, dtype=torch.float16)
    small.run(main, a, b, c, d)
    product = a.double() @ (b.double() * (torch.arange(64) < 63)[:, None]).T
    assert_equal(c, torch.stack([torch.ones_like(product), product]))
    assert_equal(d, torch.cat([product[:99], torch.ones(1, 64)]))
    assert [name for name in "ABCD" if f"{name}_map" in small.source] == ["A", "C"]


@pytest.mark.parametrize(("blocks", "stages"), [(2, 3), (3, 2), (6, 1)])
def test_the_grid_decides_how_far_the_threads_prefetch(small, blocks, stages):
    @T.prim_func
    def main(X: T.Tensor((6, 15000), "float32"), Y: T.Tensor((blocks, 128), "float32")):
        with T.Kernel(blocks, threads=128) as block:
            x, total = T.alloc_shared((15000,), "float32"), T.alloc_fragment((128,), "float32")
            T.clear(total)
            for k in T.Pipelined(6, num_stages=2):
                T.copy(X[k, :], x, disable_tma=True)
                for i in T.Parallel(128):
                    total[i] += x[i * 100 + block]
            T.copy(total, Y[block, :])

    small.run(main, x := whole(6, 15000), y := poisoned(blocks, 128))
    assert_equal(y, x.sum(0)[:12800].view(128, 100).T[:blocks])
    assert small.kernel.program.launches[0].shared_bytes == 60000 * stages


@pytest.mark.parametrize(("registers", "spilled", "is_limited"), [(250, 0, True), (250, 8, False), (40, 0, False)])
def test_registers_are_limited_only_to_win_back_a_block(monkeypatch, registers, spilled, is_limited):
    def has_limit(source):
        return bool(re.search(r"TL_KERNEL\(128, (?!1\))", source))

    def build(source, *_):
        usage = Usage(64, 0, spilled, spilled, ()) if has_limit(source) else Usage(registers, 0, 0, 0, ())
        return SimpleNamespace(usage={kernel.program.launches[0].symbol: usage})

    function = matmul((2048, 2048, 64), (64, 64, 32), tb=True, threads=128, stages=0, out="float32")
    kernel = pytile.compile(function, target="sm_90a")
    monkeypatch.setattr(toolchains, "build_for_gpu", build)
    assert has_limit(kernel._variant.settle(kernel.program, "sm_90a", [])[0].source) == is_limited


@pytest.mark.parametrize(("blocks", "registers", "least"), [(264, 71, 2), (264, 64, 1), (132, 71, 1)])
def test_a_kernel_with_no_gemm_wins_back_a_second_block(monkeypatch, blocks, registers, least):
    @T.prim_func
    def main(X: T.Tensor((blocks, 512))):
        with T.Kernel(blocks, threads=512) as row:
            T.clear(X[row, :])

    kernel = pytile.compile(main, target="sm_90a")
    binary = SimpleNamespace(usage={kernel.program.launches[0].symbol: Usage(registers, 0, 0, 0, ())})
    monkeypatch.setattr(toolchains, "build_for_gpu", lambda *_: binary)
    assert f"TL_KERNEL(512, {least})" in kernel._variant.settle(kernel.program, "sm_90a", [])[0].source


def test_a_producer_that_spills_gets_the_consumers_spare_registers(monkeypatch):
    def kept(source):
        return int(re.search(r"kProducerRegisters = (\d+)", source)[1])

    def build(source, *_):
        spilled = 8 * (kept(source) <= 40)
        return SimpleNamespace(usage={kernel.program.launches[0].symbol: Usage(168, 0, spilled, spilled, ())})

    kernel = pytile.compile(matmul((128, 256, 256), (128, 256, 64), tb=True, threads=256, stages=3), target="sm_90a")
    monkeypatch.setattr(toolchains, "build_for_gpu", build)
    assert kept(kernel.program.source) <= 40 < kept(kernel._variant.settle(kernel.program, "sm_90a", [])[0].source)


def test_several_results_take_turns_in_the_same_stages(small):
    tensor = T.Tensor((640, 256), "float16")

    @T.prim_func
    def main(A: T.Tensor((640, 64), "float16"), First: tensor, Second: tensor, Third: tensor):
        with T.Kernel(5, threads=256) as row:
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((256, 16), "float16")
            acc = T.alloc_fragment((128, 256), "float32")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[row * 128, k * 16], a)
                T.copy(A[0, k * 16], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, First[row * 128, 0])
            for i, j in T.Parallel(128, 256):
                Second[row * 128 + i, j] = acc[i, j] + 1
            for i, j in T.Parallel(128, 256):
                Third[row * 128 + i, j] = -acc[i, j]

    a, results = whole(640, 64, dtype="float16"), [torch.full((640, 256), torch.nan).half() for _ in range(3)]
    small.run(main, a, *results)
    product = a.double() @ a[:256].double().T
    for found, wanted in zip(results, (product, product + 1, -product), strict=True):
        assert_equal(found, wanted)
    assert len(set(re.findall(r"store_subtile\(&(\w+)", small.source))) < 3 <= small.source.count("tma_store(")


def test_scaled_products_are_unrolled_and_scattered_by_wide_stores(small):
    f16, Rows = "float16", T.Tensor((128,), "int32")

    @T.prim_func
    def main(A: T.Tensor((128, 144), f16), S: T.Tensor((128, 9)), To: Rows, C: T.Tensor((120, 56), f16)):
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, 16), f16), T.alloc_shared((64, 16), f16)
            part, acc = T.alloc_fragment((128, 64), "float32"), T.alloc_fragment((128, 64), "float32")
            total = T.alloc_fragment((128,), "float32")
            T.clear(acc)
            for k in T.Pipelined(9, num_stages=2):
                T.copy(A[64, k * 16], b)  # never used
                T.copy(A[0, k * 16], a)
                T.copy(A[0, k * 16], b)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 64):
                    acc[i, j] += part[i, j] * S[i, k]
            for i in T.Parallel(128):
                total[i] = i % 3
            for i, j in T.Parallel(128, 64):
                acc[i, j] = T.if_then_else(total[i] > 0, acc[i, j] / total[i], 7)
            for i, j in T.Parallel(128, 64):
                if To[i] % 5 != 0 and j < 51:
                    C[To[i], j] = acc[i, j]

    a, s, to, c = whole(128, 144, dtype=f16), whole(128, 9), torch.randperm(128), torch.ones(120, 56).half()
    small.run(main, a, s, to.int(), c)
    total = torch.arange(128)[:, None] % 3
    rows = torch.where(total > 0, a.double() * s.repeat_interleave(16, 1) @ a[:51].double().T / total, 7)
    expected, is_stored = torch.ones(128, 56).double(), to % 5 != 0
    expected[to[is_stored], :51] = rows[is_stored]
    assert_equal(c, expected[:120])
    assert all(it in small.source for it in ("#pragma unroll 4", "trade_pairs", "quotient"))
    assert small.source.count("tma_load(") == 2


@pytest.mark.parametrize(("threads", "depth"), [(256, 520), (256, 72), (128, 200), (256, "K")])
def test_the_epilogue_overlaps_the_next_tile(small, threads, depth):
    K, bm = T.dynamic("K") if depth == "K" else depth, threads // 2

    @T.prim_func
    def main(A: T.Tensor((300, K), "float16"), B: T.Tensor((328, K), "float16"), C: T.Tensor((300, 328), "float16")):
        with T.Kernel(2, T.ceildiv(300, bm), threads=threads) as (col, row):
            a, b = T.alloc_shared((bm, 64), "float16"), T.alloc_shared((192, 64), "float16")
            acc = T.alloc_fragment((bm, 192), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=4):
                T.copy(A[row * bm, k * 64], a)
                T.copy(B[col * 192, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            for i, j in T.Parallel(bm, 192):
                C[row * bm + i, col * 192 + j] = acc[i, j] - row

    for columns in (64, 192, 320) if depth == "K" else (depth,):
        a, b = (whole(rows, columns, dtype="float16") for rows in (300, 328))
        small.run(main, a, b, c := poisoned(300, 328, dtype="float16"))
        assert_equal(c, a.double() @ b.double().T - torch.arange(300)[:, None] // bm)
    assert small.source.index("store_subtile") < small.source.index("wgmma_await")
    assert not small.kernel.build().usage[small.kernel.program.launches[0].symbol].serialises_wgmma


@pytest.mark.parametrize(("rows", "depth", "stages"), [(128, 1024, 8), (128, 320, 5), (192, 1024, 3)])
def test_one_wave_of_blocks_gets_more_stages(small, rows, depth, stages):
    a, b, c = whole(rows, depth, dtype="float16"), whole(64, depth, dtype="float16"), poisoned(rows, 64)
    small.run(matmul((rows, 64, depth), (64, 64, 32), tb=True, threads=128, stages=3, out="float32"), a, b, c)
    assert_equal(c, a.double() @ b.double().T)
    assert f"kStages = {stages};" in small.source


def test_batches_of_run_time_rows_with_an_epilogue(small):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        A: T.Tensor((3, rows, 64), "float16"),
        B: T.Tensor((3, 128, 64), "float16"),
        Bias: T.Tensor((128,), "float32"),
        C: T.Tensor((3, rows, 128), "float16"),
    ):
        with T.Kernel(2, T.ceildiv(rows, 64), 3, threads=128) as (col, row, batch):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=3):
                T.copy(A[batch, row * 64, k * 32], a)
                T.copy(B[batch, col * 64, k * 32], b)
                T.gemm(a, b, acc, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                C[batch, row * 64 + i, col * 64 + j] = T.max(acc[i, j] + Bias[col * 64 + j], 0)

    a, b, bias = whole(3, 100, 64, dtype="float16"), whole(3, 128, 64, dtype="float16"), whole(128)
    c = poisoned(3, 100, 128, dtype="float16")
    small.run(main, a, b, bias, c)
    assert_equal(c, (a.double() @ b.double().mT + bias).relu())
    assert "grid_extent" in small.source and "store_subtile" in small.source


@pytest.mark.parametrize(
    ("stages", "mask_first", "values_first"), [(2, False, False), (2, True, True), (1, False, True)]
)
def test_causal_attention(small, stages, mask_first, values_first):
    Heads = T.Tensor((3, 200, 32), "float16")

    @T.macro
    def mask(scores, tile, n):
        for i, j in T.Parallel(64, 32):
            scores[i, j] = (
                (0 if mask_first else scores[i, j]) if n * 32 + j <= tile * 64 + i else -T.infinity("float32")
            )

    @T.prim_func
    def main(Q: Heads, K: Heads, V: Heads, Out: T.Tensor((3, 200, 32), "float32")):
        with T.Kernel(4, 3, threads=128) as (tile, head):
            q = T.alloc_shared((64, 32), "float16")
            k, v = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 32), "float16")
            scores, weights = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float16")
            acc = T.alloc_fragment((64, 32), "float32")
            T.copy(Q[head, tile * 64, 0], q)
            T.clear(acc)
            for n in T.Pipelined(tile * 2 + 1, num_stages=stages):
                if values_first:
                    T.copy(V[head, n * 32, 0], v)
                T.copy(K[head, n * 32, 0], k)
                if mask_first:
                    mask(scores, tile, n)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=not mask_first)
                if not mask_first:
                    mask(scores, tile, n)
                for i, j in T.Parallel(64, 32):
                    scores[i, j] = T.max(scores[i, j], 0)
                T.copy(scores, weights)
                if not values_first:
                    T.copy(V[head, n * 32, 0], v)
                T.gemm(weights, v, acc)
            T.copy(acc, Out[head, tile * 64, 0])

    (q, k, v), out = whole(3, 3, 200, 32, dtype="float16"), poisoned(3, 200, 32)
    assert "mask skipping" in run_for_paths(small, main, q.clone(), k.clone(), v.clone(), out)
    reached = torch.arange(200) < (torch.arange(200) // 64 * 64 + 32)[:, None]
    assert_equal(out, ((q.double() @ k.double().mT).tril().relu() * reached) @ v.double())
    assert ("GEMM overlap" in small.applied) == (stages > 1)
    assert "const int tile = 3 - " in small.source


def test_a_persistent_blocks_tiles_need_no_barrier_for_their_results(small):
    @T.prim_func
    def main(A: T.Tensor((640, 128), "float16"), B: T.Tensor((128, 64), "float16"), C: T.Tensor((640, 64), "float32")):
        with T.Kernel(5, threads=256) as tile:
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((128, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[tile * 128, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[tile * 128, 0])

    a, b, c = whole(640, 128, dtype="float16"), whole(128, 64, dtype="float16"), poisoned(640, 64)
    small.run(main, a, b, c)
    assert_equal(c, a.double() @ b.double())
    assert "grid_extent" in small.source and "sync_threads" not in small.source


@pytest.mark.parametrize(("dtype", "bits", "offset"), [("float16", 4, 8), ("float16", 10, 1024), ("bfloat16", 7, -3)])
def test_small_integers_become_floats_by_their_bits(arch, dtype, bits, offset):
    @T.prim_func
    def main(X: T.Tensor((1024,), "int32"), Y: T.Tensor((1024,), dtype)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                Y[i] = T.cast((X[i] & (2**bits - 1)) - offset, dtype)

    x, y = torch.arange(-512, 512, dtype=torch.int32), poisoned(1024, dtype=dtype)
    arch.run(main, x, y)
    assert_equal(y, (x & (2**bits - 1)) - offset)
    assert "reinterpret" in arch.source


def test_tiles_are_rasterized_with_a_ragged_last_group(small):
    shape = M, N, K = 300, 300, 72
    a, b, c = whole(M, K, dtype="float16"), whole(N, K, dtype="float16"), poisoned(M, N)
    assert "rasterized tiles" in run_for_paths(small, matmul(shape, (64, 64, 32), tb=True), a, b, c)
    assert_equal(c, a.double() @ b.double().T)


def test_a_gather_reads_its_indices_first(small):
    @T.prim_func
    def main(X: T.Tensor((50, 32), "float32"), Rows: T.Tensor((12,), "int32"), Y: T.Tensor((12, 32), "float32")):
        with T.Kernel(3, threads=32) as block:
            tile, full = T.alloc_shared((4, 32), "float32"), T.alloc_barrier(32)
            lane = T.get_thread_binding()
            for i in T.serial(4):
                row = Rows[block * 4 + i]
                T.ptx_cp_async(T.access_ptr(tile[i, lane], "w"), T.access_ptr(X[row, lane], "r"), 1)
            T.cp_async_barrier_noinc(full)
            T.barrier_wait(full, 0)
            T.copy(tile, Y[block * 4, 0])

    x, rows, y = whole(50, 32), torch.randint(50, (12,), dtype=torch.int32), poisoned(12, 32)
    assert "index hoisting" in run_for_paths(small, main, x, rows, y)
    assert_equal(y, x[rows])
