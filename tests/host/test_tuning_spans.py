"""A parameter that sets how many elements go into each result is no tile size, whatever a comparison shows."""

import math

import pytest
import torch

import pytile
import pytile.language as T
from pytile.analysis.spans import Path, differing, spans
from pytile.autotuner import TuningError, guided, set_autotune_inputs
from pytile.runtime import cache

pytestmark = pytest.mark.usefixtures("no_winners")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name, value in {"_MOST_WORKERS": 1, "_RATINGS": 4, "_STEPS": 0, "_PATIENCE": 1}.items():
        monkeypatch.setattr(guided, name, value)


def normalized(n, width=64, m=2):
    """By the root mean square of each `width` elements, over n. In bfloat16, near misses are within the tolerances."""

    @T.prim_func
    def main(X: T.Tensor((m, n), "bfloat16"), Y: T.Tensor((m, n), "bfloat16")):
        with T.Kernel(T.ceildiv(n, width), m, threads=32) as (part, row):
            x, squares = T.alloc_fragment((width,), "float32"), T.alloc_fragment((width,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(X[row, part * width], x)
            for i in T.Parallel(width):
                squares[i] = x[i] * x[i]
            T.reduce_sum(squares, total, dim=0)
            for i in T.Parallel(width):
                Y[row, part * width + i] = x[i] * T.rsqrt(total[0] / n)

    return main


def assert_normalizes(kernel, n):
    x = torch.randn(2, n).bfloat16()
    torch.testing.assert_close(kernel(x), torch.rms_norm(x.float(), (n,)).bfloat16())


def tuned(factory, *names, **options):
    return pytile.autotune(*names, **options)(pytile.jit(factory, out_idx=-1))


def sums(tile, way):
    @T.prim_func
    def main(X: T.Tensor((256,)), Y: T.Tensor((256,))):
        Parts = T.alloc_global((256 // tile,), "float32")
        with T.Kernel(1 if way == "loop" else 256 // tile, threads=32) as block:
            x, total = T.alloc_fragment((tile,), "float32"), T.alloc_fragment((1,), "float32")
            T.clear(total)
            if way == "loop":
                for k in T.serial(256 // tile):
                    T.copy(X[k * tile], x)
                    T.reduce_sum(x, total, dim=0, clear=False)
            elif way == "serial":
                for k in T.serial(tile):
                    total[0] += X[block * tile + k]
            else:
                T.copy(X[block * tile], x)
                T.reduce_sum(x, total, dim=0)
            if way == "scan":
                T.cumsum(x, dim=0)
                T.copy(x, Y[block * tile])
            elif way == "atomic":
                T.atomic_add(Y[0], total[0])
            elif way == "kernel":
                Parts[block] = total[0]
            else:
                Y[block] = total[0]
        if way == "kernel":
            with T.Kernel(1, threads=32):
                parts, total = T.alloc_fragment((256 // tile,), "float32"), T.alloc_fragment((1,), "float32")
                T.copy(Parts, parts)
                T.reduce_sum(parts, total, dim=0)
                Y[0] = total[0]

    return main


@pytest.mark.parametrize("way", ["tile", "serial", "scan", "loop", "kernel"])
def test_a_span_is_the_count_of_inputs_that_reach_a_result(no_gpu, way):
    function, at = sums(64, way), 63 if way == "scan" else 0
    kernel, x = pytile.compile(function, out_idx=1), torch.eye(256)[::16]
    assert spans(function)[Path("Y", "X", 0)].width == 16 * sum(int(kernel(row)[at]) for row in x)


def test_atomics_and_the_depth_of_a_gemm():
    def scores(depth, steps):
        @T.prim_func
        def main(Q: T.Tensor((64, 128), "float16"), S: T.Tensor((64, 64))):
            with T.Kernel(1, threads=128):
                q, acc = T.alloc_shared((64, depth), "float16"), T.alloc_fragment((64, 64), "float32")
                for k in T.Pipelined(steps, num_stages=2) if steps > 1 else [0]:
                    T.copy(Q[0, k * depth], q)
                    T.gemm(q, q, acc, transpose_B=True, clear_accum=k == 0)
                T.copy(acc, S)

        return spans(main)

    assert differing(scores(32, 1), scores(64, 1)) == [Path("S", "Q", 1)]
    assert not differing(scores(32, 4), scores(64, 2))
    assert not differing(spans(sums(32, "atomic")), spans(sums(64, "atomic")))


@pytest.mark.parametrize("machine", ["gpu", "no_gpu"])
def test_a_bare_decorator_keeps_the_default(machine, request, caplog):
    request.getfixturevalue(machine)
    for n in (256, 32):
        assert tuned(normalized)(n, m=2).config == {}
    assert "keeps width=64, which sets how much of axis 1 of X" in caplog.text


@pytest.mark.parametrize("machine", ["gpu", "no_gpu"])
def test_a_tile_that_holds_the_row_is_trusted_over_one_that_divides_it(machine, request):
    request.getfixturevalue(machine)
    for options in {"width": [64, 256]}, {"configs": [{"width": 64}, {"width": 256}]}:
        assert_normalizes(tuned(normalized, **options)(192), 192)


def test_a_named_tile_holds_a_row_that_is_too_large_to_simulate(no_gpu):
    assert tuned(normalized, "width")(4096, m=64).config["width"] >= 4096


def test_a_winner_is_not_reused_for_a_longer_row(gpu):
    for options in {"width": None}, {"configs": [{"width": 32}, {"width": 256}]}:
        function = tuned(normalized, do_not_specialize="n", **options)
        for n in (32, 256):
            assert_normalizes(function(n), n)


def test_no_tile_is_made_up_for_a_row_of_a_run_time_length(gpu):
    with set_autotune_inputs(torch.randn(2, 64).bfloat16()):
        with pytest.raises(ValueError, match=r"(?s)width sets how much of axis 1 of X.*width=\[\.\.\.\]"):
            tuned(normalized, "width")(T.dynamic("n"))
        assert tuned(normalized, configs=[{"width": 64}, {"width": 256}])(T.dynamic("n")).config == {"width": 256}


def scaled(X, Scale, length: T.int32, block=16):
    """Right only if `block` divides 16, which only a comparison shows."""
    n = T.dynamic("n")
    X: T.Tensor((n,), "float32")
    Scale: T.Tensor((8,), "float32")
    with T.Kernel(T.ceildiv(n, block), threads=32) as tile:
        for i in T.Parallel(block):
            X[tile * block + i] *= T.if_then_else(tile * block + i < length, Scale[tile * block // 16], 0)


@pytest.mark.parametrize("first", [0, 128])
def test_a_warm_up_that_is_empty_or_all_zeros_picks_no_wrong_tile(gpu, first):
    function, x, factors = pytile.autotune(block=[8, 16, 64])(pytile.jit(scaled)), torch.randn(128), torch.randn(8)
    state, expected = torch.get_rng_state(), x * factors.repeat_interleave(16)
    function(torch.zeros(first), torch.zeros(8), first)
    function(x, factors, 128)
    assert torch.equal(x, expected) and torch.equal(torch.get_rng_state(), state)
    assert not math.isnan(function.compile(x, factors, 128).latency)


def test_results_that_are_all_zeros_are_no_evidence(gpu):
    arguments = torch.randn(128).abs(), torch.rand(8), 0
    assert pytile.autotune(pytile.jit(scaled)).compile(*arguments).config == {"block": 16}
    with pytest.raises(TuningError, match="only NaN or zeros"):
        pytile.autotune("block")(pytile.jit(scaled))(*arguments)
    assert not list(cache.folder().glob("tuned/*"))
