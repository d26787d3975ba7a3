import re

import pytest
import torch

from pytile import ArgumentError, JITKernel, cdiv
from pytile.ops import attention, reference
from pytile.ops.kernels.attention_block import Heads
from pytile.ops.kernels.tile_scheduler import plan_backward, plan_scheduler

from .comparison import assert_rounded, int32, randn


def inputs(queries, keys, heads=4, kv_heads=2, dim=64, value_dim=None, batch=(1,), dtype=torch.bfloat16):
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
    return [randn(*batch, *shape, dtype=dtype) for shape in shapes]


def check_forward(tensors, **options):
    (out, lse), expected = (it(*tensors, return_lse=True, **options) for it in (attention, reference.attention))
    assert_rounded(out, expected[0])
    torch.testing.assert_close(lse, expected[1], rtol=1e-4, atol=1e-4)


def check_both_ways(tensors, sinks=None, lse_tolerance=1e-4, **options):
    """Both results get a random gradient."""

    def run(function, convert):
        leaves = [convert(it).detach().requires_grad_() for it in (*tensors, *([] if sinks is None else [sinks]))]
        out, lse = function(*leaves[:3], sinks=sinks if sinks is None else leaves[3], return_lse=True, **options)
        return out, lse, *torch.autograd.grad((out, lse), leaves, (d_out.to(out.dtype), d_lse))

    q, _, v = tensors
    d_out, d_lse = randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype), torch.randn(q.shape[:-1])
    found, expected = run(attention, lambda it: it), run(reference.attention, torch.Tensor.float)
    assert_rounded(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], rtol=1e-4, atol=lse_tolerance)
    for gradient, wanted in zip(found[2:], expected[2:], strict=True):
        assert_rounded(gradient.to(q.dtype), wanted, roundings=10)


@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_is_torchs_attention(causal):
    q, k, v = (it.float() for it in inputs(37, 37, batch=(2,)))
    by_head = (it.transpose(1, 2) for it in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=True)
    torch.testing.assert_close(reference.attention(q, k, v, causal=causal), expected.transpose(1, 2))


@pytest.mark.parametrize(("queries", "keys"), [(130, 300), (1, 1), (70, 384)])
def test_full_attention(device, queries, keys):
    check_both_ways(inputs(queries, keys, 2, 2, 128))


@pytest.mark.parametrize(("queries", "keys"), [(260, 260), (33, 290), (250, 40)], ids=["square", "past", "masked rows"])
def test_causal_attention_in_groups(device, queries, keys):
    check_both_ways(inputs(queries, keys), causal=True)


@pytest.mark.parametrize(
    ("causal", "sm_count", "queries", "scheduler"),
    [(False, 4, 300, (4, 0, 1)), (True, 3, 500, (3, 1, 1)), (True, 1, 2100, (1, 1, 1)), (True, 4, 300, (9, 0, 3))],
    ids=["persistent", "in pairs", "a tile with no partner", "longest first"],
)
def test_each_kind_of_tile_schedule(on_hopper, set_sm_count, causal, sm_count, queries, scheduler, monkeypatch):
    monkeypatch.setattr("pytile.ops.entries.attending._is_short", lambda *_: False)
    heads = 3 if sm_count > 1 else 1
    assert plan_scheduler(heads, cdiv(queries, 128), causal, sm_count, may_persist=True) == scheduler
    set_sm_count(sm_count)
    check_forward(inputs(queries, 400, heads, 1, 128), causal=causal)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_peaks_that_rise_slowly_or_at_once(device, dtype):
    """Each query's logits climb at its own rate, so some rows keep an old maximum and others move it."""
    q, k, v = inputs(40, 700, dtype=dtype)
    q[..., 0], k[..., 0] = torch.linspace(-2, 30, 40)[:, None], torch.linspace(0, 20, 700)[:, None]
    check_forward((q, k, v), causal=True)


@pytest.mark.parametrize("window", [1, 70, 2**40])
def test_a_window_with_sinks(device, window):
    sinks = torch.tensor([2.0, -torch.inf])
    check_both_ways(inputs(300, 280, 2, 1, 40, dtype=torch.float16), sinks, causal=True, window=window, scale=0.2)


def test_a_very_low_sink_has_a_gradient_where_a_row_sees_nothing(on_hopper):
    tensors = inputs(9, 2, 2, 1, 40, dtype=torch.float16)
    for scale in (None, 0.1, 0.2, 0.3):
        sinks = torch.tensor([-1e9, -3e9], requires_grad=True)
        attention(*tensors, causal=True, window=70, sinks=sinks, scale=scale).sum().backward()
        assert not sinks.grad.any()


def test_a_window_on_both_sides(device):
    check_both_ways(inputs(400, 420, 1, 1, 32), window=50)


@pytest.mark.parametrize("used", [0, 1])
def test_a_result_that_is_not_used_has_no_gradient(on_hopper, used):
    tensors = inputs(70, 100)

    def gradient(function, convert):
        q, k, v = (convert(it).detach().requires_grad_() for it in tensors)
        return torch.autograd.grad(function(q, k, v, return_lse=True)[used].sum(), k)[0]

    assert_rounded(gradient(attention, lambda it: it), gradient(reference.attention, torch.Tensor.float), roundings=10)


def test_long_sequences_of_small_heads_take_larger_tiles(on_hopper, monkeypatch):
    monkeypatch.setattr("pytile.ops.entries.attending._is_short", lambda *_: False)
    check_both_ways(inputs(1030, 1030, 1, 1, batch=(1,)), causal=True)


@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (256, 256)])
def test_large_heads(device, dim, value_dim):
    check_both_ways(inputs(70, 100, 1, 1, dim, value_dim), causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_with_empty_ones_and_poisoned_padding(device, causal):
    q_offsets, k_offsets = int32([3, 203, 203, 210, 215, 280]), int32([2, 142, 150, 150, 280, 300])
    q, k, v = inputs(290, 310, 2, 1, batch=())
    q[:3] = q[280:] = k[:2] = k[300:] = v[:2] = v[300:] = torch.nan
    check_both_ways((q, k, v), causal=causal, q_offsets=q_offsets, k_offsets=k_offsets)
    check_forward([it[3:280] for it in (q, k, v)], causal=causal, q_offsets=int32([0, 1, 150, 277]))


def test_views_and_new_lengths_compile_nothing(device, compilations):
    check_both_ways(inputs(8, 8), causal=True)
    compilations.clear()
    q, k, v = inputs(45, 67, batch=(3,))
    by_head = k.transpose(1, 2).contiguous().transpose(1, 2)
    check_both_ways((q, by_head, torch.cat([k, v], -1)[..., 64:]), causal=True)
    check_forward((q, k[:1].expand_as(k), v.repeat_interleave(2, -1)[..., 1::2]), causal=True)
    check_forward((q.flatten()[1:257].view(1, 1, 4, 64), k[:1], v[:1]), causal=True)
    assert not compilations


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_inputs(on_hopper, batch, queries, keys):
    tensors = inputs(queries, keys, batch=(batch,))
    check_both_ways(tensors)
    check_both_ways(tensors, torch.randn(4))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ({"dtype": torch.float32}, {}, "q must be torch.bfloat16 or torch.float16"),
        ({"heads": 3}, {}, "3 heads, which is not a multiple of k's 2"),
        ({"dim": 20}, {}, "multiple of 8, up to 512, but is 20"),
        ({"value_dim": 520}, {}, "up to 512, but is 520"),
        ({"batch": ()}, {}, r"q must have the axes \(batch, queries, heads, dim\)"),
        ({}, {"window": 0}, "window must be at least 1"),
        ({}, {"scale": -1.0}, "scale must be positive"),
        ({}, {"sinks": torch.zeros(3)}, "sinks has heads = 3, but q has heads = 4"),
        ({}, {"k_offsets": int32([0])}, "k_offsets needs q_offsets"),
        ({"batch": ()}, {"q_offsets": torch.tensor([0, 8])}, "q_offsets must be torch.int32"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ArgumentError, match=message):
        attention(*inputs(8, 8, **shape), **options)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_soft_cap_and_alibi(device, is_packed):
    options = {"softcap": 1.5, "alibi_slopes": torch.tensor([0.3, 0.01]), "causal": not is_packed}
    if is_packed:
        options |= {"q_offsets": int32([0, 40, 150]), "k_offsets": int32([0, 170, 200])}
    check_both_ways(inputs(150, 200, 2, 1, batch=() if is_packed else (1,)), **options, lse_tolerance=2e-3)


@pytest.mark.parametrize(("sm_count", "plan"), [(1, (2, 4)), (8, (4, 8)), (132, (8, 16))])
def test_the_backward_pass_splits_a_group_of_heads_to_fill_the_gpu(on_hopper, set_sm_count, sm_count, plan):
    assert plan_backward(2, Heads(8, 2, 64, 64, "bfloat16"), 1, 300, True, sm_count) == plan
    set_sm_count(sm_count)
    check_both_ways(inputs(300, 100, 8, 2, batch=(2,)), causal=True)


def test_heads_of_512(device):
    check_both_ways(inputs(40, 70, 1, 1, 512), causal=True)


@pytest.mark.parametrize("dim", [64, 256])
def test_the_deterministic_backward_pass_has_no_atomics(device, deterministic, dim, monkeypatch):
    kernels, launch = [], JITKernel.__call__
    monkeypatch.setattr(JITKernel, "__call__", lambda self, *args: kernels.append(self) or launch(self, *args))
    offsets = int32([2, 140, 140, 200])
    q, k, v = inputs(210, 210, 2, 1, dim, batch=())
    q[200:] = k[:2] = v[200:] = torch.nan
    check_both_ways((q, k, v), causal=True, q_offsets=offsets)
    assert not re.search("atomic_add|tma_add", kernels[-1].get_kernel_source())


def test_a_plain_call_skips_the_dispatcher_and_gives_the_same(on_hopper, monkeypatch):
    tensors = inputs(20, 30)
    expected = attention(*(it.detach().requires_grad_() for it in tensors), causal=True)
    monkeypatch.setattr("pytile.ops.entries.attention._attention", None)
    for _ in range(2):
        assert torch.equal(attention(*tensors, causal=True), expected)
    shifted = torch.cat([tensors[0].flatten()[:1], tensors[0].flatten()])[1:].view_as(tensors[0])  # and so unaligned
    assert torch.equal(attention(shifted, *tensors[1:], causal=True), expected)
