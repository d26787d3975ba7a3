import pytest
import torch

from pytile import ArgumentError
from pytile.ops import matmul, reference
from pytile.ops.arguments import aligned_rows, has_aligned_rows
from pytile.ops.entries.matmul import _HOPPER_TILES, _LINEAR_TILES, _ONE_WAVE_TILES, _WGMMA_TILES
from pytile.ops.planning import Problem, choose_plan

from .comparison import assert_rounded, randn


def check(a, b, **options):
    assert_rounded(matmul(a, b, **options), reference.matmul(a, b), roundings=1)


def test_one_kernel_takes_any_sizes(device, compilations):
    check(randn(9, 256), randn(64, 256).T, split_k=1)
    compilations.clear()
    for M, N, K in [(1, 8, 200), (16, 72, 776), (7, 200, 1288)]:
        check(randn(M, K), randn(N, K).T, split_k=1)
    check(randn(2, 3, 512)[..., :256], randn(80, 512)[::2, 256:].T, split_k=1)
    check(randn(256), randn(40, 256).T, split_k=1)
    assert not compilations


@pytest.mark.parametrize("split_k", [2, 3, 1000])
def test_split_k_that_does_not_divide(device, split_k):
    check(randn(11, 1288), randn(72, 1288).T, split_k=split_k)


@pytest.mark.parametrize("sm_count", [2, 5, 132])
def test_stream_k_with_more_or_fewer_tiles_than_sms(device, sm_count, set_sm_count):
    set_sm_count(sm_count)
    a, b = randn(11, 1288), randn(136, 1288).T
    check(a, b, stream_k=True)
    assert torch.equal(matmul(a, b, stream_k=True), matmul(a, b, stream_k=True))


def test_large_tiles_with_ragged_edges(device, set_sm_count):
    set_sm_count(2)
    check(randn(500, 328, dtype=torch.float16), randn(328, 504, dtype=torch.float16))


def test_clusters_of_two(on_hopper, set_sm_count):
    set_sm_count(4)
    check(randn(2000, 136), randn(248, 136).T)


@pytest.mark.parametrize(
    "tiles", _HOPPER_TILES + _ONE_WAVE_TILES + _LINEAR_TILES, ids=lambda it: f"{it.rows}x{it.columns}"
)
def test_each_of_hoppers_own_tiles(on_hopper, tiles, monkeypatch):
    monkeypatch.setattr("pytile.ops.entries.matmul._menu", lambda *_, **__: (tiles,))
    check(randn(200, 136), randn(264, 136).T, split_k=1 + tiles.transposed)


@pytest.mark.parametrize(
    ("M", "N", "K", "multicast"), [(384, 16384, 3072, False), (8192, 8192, 8192, True), (1100, 5000, 7000, True)]
)
def test_only_large_or_unaligned_matmuls_multicast(M, N, K, multicast):
    tiles, workers = choose_plan(Problem(M, N, K), _WGMMA_TILES + _HOPPER_TILES, 132)
    assert (tiles.multicast, workers) == (multicast, 0)


@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("by_columns", [False, True])
def test_the_last_tiles_move_back_inside_the_matrices(on_hopper, monkeypatch, split_k, by_columns):
    monkeypatch.setattr("pytile.ops.entries.matmul._menu", lambda *_: _WGMMA_TILES[2:3])
    check(randn(200, 72).T if by_columns else randn(67, 200), randn(200, 136), split_k=split_k)


def test_a_single_row_is_not_copied_for_its_stride():
    row = randn(64, 1).T
    assert has_aligned_rows(view := aligned_rows(row))
    assert view.data_ptr() == row.data_ptr() and torch.equal(view, row)


def test_rows_that_are_not_aligned(device):
    check(randn(5, 70)[:, ::2], randn(13, 36)[:, 1:].T, split_k=1)


def test_gradients(device):
    x, weight = randn(13, 40).requires_grad_(), randn(16, 40).requires_grad_()
    grad = randn(13, 16)
    found = torch.autograd.grad(matmul(x, weight.T), (x, weight), grad)
    assert_rounded(found[0], grad.float() @ weight.detach().float())
    assert_rounded(found[1], grad.float().T @ x.detach().float())
    assert found[1].is_contiguous()


@pytest.mark.parametrize(("M", "N", "K"), [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty(on_hopper, M, N, K):
    check(randn(2, M, K), randn(K, N))


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (randn(4, 8), randn(16, 8), {}, "b has K = 16, but a has K = 8"),
        (randn(4, 8).float(), randn(8, 8).float(), {}, "a must be torch.bfloat16 or torch.float16"),
        (randn(4, 8), randn(8, 8).half(), {}, "b must be torch.bfloat16"),
        (randn(4, 8), randn(2, 8, 8), {}, r"b must have the axes \(K, N\)"),
        (randn(), randn(8, 8), {}, "a must have at least one axis"),
        (randn(4, 8), randn(8, 8), {"split_k": 0}, "split_k must be at least 1"),
        (randn(4, 8), randn(8, 8), {"split_k": 2, "stream_k": True}, "exclude each other"),
    ],
)
def test_refusals(a, b, options, message):
    with pytest.raises(ArgumentError, match=message):
        matmul(a, b, **options)
