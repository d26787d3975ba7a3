"""Against torch's own flex_attention, run eagerly in float32."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, or_masks

from pytile import ArgumentError
from pytile.ops import flex_attention, reference

from .comparison import assert_rounded, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*(flex_attention called without|return_lse is deprecated)")


@pytest.fixture(autouse=True)
def torch_differentiates_on_the_cpu(monkeypatch):
    monkeypatch.setattr(theirs, "_validate_device", lambda *_: None)
    yield
    torch._dynamo.reset()


def inputs(queries, keys, batch=1, heads=2, kv_heads=1, dim=64):
    return [randn(batch, heads, queries, dim), randn(batch, kv_heads, keys, dim), randn(batch, kv_heads, keys, dim)]


def masked(mask_mod, tensors, batch=None, heads=None, size=128):
    q, k, _ = tensors
    with torch.device("cpu"):  # which leaves torch's tracing no mode of ours to see
        return create_block_mask(mask_mod, batch, heads, q.shape[2], k.shape[2], q.device, size)


def check(tensors, score_mod=None, block_mask=None, learned=(), rival=theirs.flex_attention):
    """Both results get a random gradient, which reaches the `learned` tensors too."""

    def run(function, convert):
        leaves = [convert(it).detach().requires_grad_() for it in tensors]
        out, lse = function(*leaves, score_mod, block_mask, enable_gqa=True, return_lse=True)
        gradients = d_out.to(out.dtype), d_lse.masked_fill(lse.isinf(), 0)
        return out, lse, *torch.autograd.grad((out, lse), [*leaves, *learned], gradients)

    q = tensors[0]
    d_out, d_lse = randn(*q.shape), torch.randn(q.shape[:-1])
    found, expected = run(flex_attention, lambda it: it), run(rival, torch.Tensor.float)
    assert_rounded(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], rtol=1e-3, atol=2e-3)
    for gradient, wanted in zip(found[2:], expected[2:], strict=True):
        assert_rounded(gradient.to(q.dtype), wanted.float(), roundings=10)


def causal(b, h, query, key):
    return query >= key


def test_a_causal_mask_with_alibi_and_a_soft_cap(device):
    slopes, tensors = torch.tensor([0.2, 0.01]), inputs(300, 280)

    def score_mod(score, b, h, query, key):
        return 2 * torch.tanh(score / 2) + slopes[h] * (key - query)

    check(tensors, score_mod, masked(causal, tensors))


def test_documents_with_a_prefix_for_each_sequence_and_head(device):
    documents = torch.tensor([[0] * 150 + [1] * 20 + [2] * 130, [0] * 10 + [1] * 290])
    prefixes, tensors = torch.tensor([0, 200], dtype=torch.int32), inputs(300, 300, batch=2, dim=128)
    same = lambda b, h, query, key: documents[b, query] == documents[b][key]  # noqa: E731
    mask_mod = and_masks(same, or_masks(causal, lambda b, h, query, key: key < prefixes[h]))
    check(tensors, None, masked(mask_mod, tensors, 2, 2))


def test_captured_tensors_get_gradients(device):
    bias = torch.randn(2, 70, 150, requires_grad=True)
    by_distance = randn(150).requires_grad_()
    gain = torch.tensor(0.7, requires_grad=True)

    def score_mod(score, b, h, query, key):
        return score * gain + bias[h, query, key] + by_distance[query - key] * by_distance[0]

    tensors = inputs(70, 150, batch=2)
    block_mask = masked(lambda b, h, query, key: key <= query + 80, tensors)
    check(tensors, score_mod, block_mask, [bias, by_distance, gain], rival=reference.flex_attention)
    check(tensors, lambda score, b, h, query, key: score + bias[h, query, key], block_mask, [bias])


@pytest.mark.parametrize("size", [16, (32, 64), 256, (128, 48)], ids=str)
def test_other_sizes_of_block(device, size):
    tensors = inputs(100, 270, heads=1)
    check(tensors, None, masked(lambda b, h, query, key: (key - query - 60).abs() < 50, tensors, size=size))


def test_the_deterministic_backward_pass(device, deterministic):
    tensors = inputs(270, 200)
    check(tensors, lambda score, *_: score.sin(), masked(causal, tensors))


def test_a_captured_gradient_is_not_deterministic(on_hopper, deterministic):
    bias = torch.zeros(8, requires_grad=True)
    with pytest.warns(UserWarning, match="flex attention captures does not have a deterministic"):
        flex_attention(*inputs(8, 8, heads=1), lambda score, b, h, query, key: score + bias[key]).sum().backward()


def test_rows_that_see_nothing_and_scores_that_are_nan_where_masked(on_hopper):
    tensors = inputs(140, 140)
    block_mask = masked(lambda b, h, query, key: key < query - 9, tensors)
    leaves = [it.requires_grad_() for it in tensors]

    def gradients(attend, distance):
        out = attend(*leaves, lambda s, b, h, q, k: s * distance(q - k).log(), block_mask, enable_gqa=True)
        return out, *torch.autograd.grad(out.sum(), leaves)

    found, expected = (
        gradients(flex_attention, lambda it: it),
        gradients(reference.flex_attention, lambda it: it.clamp(1)),
    )
    for result, wanted in zip(found, expected, strict=True):
        assert_rounded(result, wanted.float(), roundings=10)


def test_only_listed_blocks_are_visited_and_full_ones_skip_the_mask(on_hopper):
    q, k, v = inputs(128, 384, heads=1)
    k[:, :, 128:256] = v[:, :, 128:256] = torch.nan
    one, block = torch.ones(1, 1, 1, dtype=torch.int32), torch.arange(3, dtype=torch.int32).view(1, 1, 1, 3)
    mask_mod = lambda b, h, query, key: key % 2 == 0  # noqa: E731
    both = BlockMask.from_kv_blocks(one, block, one, block.flip(-1), mask_mod=mask_mod)
    for block_mask, seen in (
        (both, [*range(0, 128, 2), *range(256, 384)]),
        (BlockMask.from_kv_blocks(one, block), list(range(128))),
    ):
        expected = reference.flex_attention(q, k[:, :, seen], v[:, :, seen])
        assert_rounded(flex_attention(q, k, v, block_mask=block_mask), expected)


def test_a_function_is_read_again_at_each_call(on_hopper, compilations):
    tensors, state = inputs(9, 20, heads=1), {}

    def score_mod(score, b, h, query, key):
        return score * state["gain"] + state["bias"][key]

    for step, (bias, gain) in enumerate([(torch.randn(20), 1), (torch.randn(40)[::2], 1), (torch.randn(20), 2)]):
        state |= {"bias": bias, "gain": gain}
        before = len(compilations)
        assert_rounded(flex_attention(*tensors, score_mod), reference.flex_attention(*tensors, score_mod))
        assert step != 1 or len(compilations) == before


def gated_without_a_gradient(score, query, key):
    with torch.no_grad():
        gate = score.sigmoid()
    return score * gate


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda _, score: score.round())
    backward = staticmethod(lambda _, gradient: gradient)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, score: score)
    backward = staticmethod(lambda _, gradient: -gradient)


def test_no_grad_holds_for_captured_tensors(on_hopper):
    bias = torch.randn(24, requires_grad=True)

    def score_mod(score, b, h, query, key):
        with torch.no_grad():
            frozen = bias[query]
        return score * frozen + bias[key]

    check(inputs(20, 24, heads=1, dim=16), score_mod, learned=[bias], rival=reference.flex_attention)


def test_lists_of_int64(on_hopper):
    q, k, v = inputs(16, 32, heads=1, dim=16)
    counts, indices = torch.tensor([[[1]]]), torch.tensor([[[[1, 0]]]])
    out = flex_attention(q, k, v, block_mask=BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16))
    assert_rounded(out, reference.flex_attention(q, k[:, :, 16:], v[:, :, 16:]))


TABLE = torch.tensor([3, -1, 0, 2, -4], dtype=torch.int8)
FUNCTIONS = {
    "integers": lambda s, q, k: (
        (q - k) // 3 % 4 + torch.fmod(q - k, 3) - torch.div(k - q, 2, rounding_mode="trunc") / 9
    ),
    "bits": lambda s, q, k: ((q ^ k) & 3 | (q >> 2 << 1) & ~k & 2) + 2 ** (q % 2) - (q % 3) ** 2,
    "bools": lambda s, q, k: torch.logical_xor(q > k, k % 2 == 0) * s + (~(s > 0) | torch.logical_not(q)).float(),
    "tables": lambda s, q, k: (
        TABLE.to(s.device)[(q - k) % 9 - 4] * torch.where(TABLE.to(s.device)[k % 5] < 3, s, 0) / 4
    ),
    "activations": lambda s, q, k: (
        torch.nn.functional.softplus(s) + torch.nn.functional.gelu(s) - s.sigmoid() + s.relu()
    ),
    "limits": lambda s, q, k: (
        s.clamp(-1, 0.5) + torch.maximum(s, q / 9) - torch.minimum(q, k) / 8 + s.abs().clamp(max=1)
    ),
    "powers": lambda s, q, k: s**3 / 9 + (s * s + 1) ** -0.7 + 1.5**s - torch.exp2(-(k + 1.0)) + (q + 1).rsqrt(),
    "roundings": lambda s, q, k: (
        s + (q / 4).round() - (k / 4).floor() + (q * 0.37).to(torch.bfloat16) % 2 + (k * 0.25).int()
    ),
    "constants": lambda s, q, k: (
        torch.add(s, q, alpha=0.1).masked_fill(k == 3, -math.inf) + torch.tensor(2.0) * (1 - s)
    ),
    "no_grad": gated_without_a_gradient,
    "decimals": lambda s, q, k: torch.round((q - k) / 7, decimals=1) + torch.round(k * 3.1, decimals=-1) / 20,
    "quotients of floats": lambda s, q, k: (
        (k - 9.0) // 0.1 % 2 + (q - k).float() % 0.1 * 10 + (k - 9.0) % -2.5 + (k - 9.0) // -2.5 / 4
    ),
    "signs and distances": lambda s, q, k: (
        torch.copysign(s.abs().log1p(), s) - torch.hypot(s, k / 9 + 1) + torch.fmax(s, q / 9) + (-1) ** (q - k)
    ),
    "dtypes of results": lambda s, q, k: (
        torch.where(k <= q, s * s.new_tensor(0.5), torch.finfo((s * q).dtype).min)
        + torch.tensor(2, dtype=(q + k).dtype)
    ),
    "the least float": lambda s, q, k: torch.where(k <= q, s, torch.finfo(s.dtype).min).to(s.dtype),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations_and_their_derivatives(on_hopper, name):
    score_mod = lambda score, b, h, query, key: FUNCTIONS[name](score, query, key) + score  # noqa: E731
    check(inputs(20, 24, heads=1, dim=16), score_mod, rival=reference.flex_attention)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda s, q: torch.lgamma(s), "cannot translate torch's `lgamma`"),
        (lambda s, q: s + torch.rand_like(s), "cannot translate torch's `rand"),
        (lambda s, q: s if q > 2 else 0, "Python's `if`"),
        (lambda s, q: math.exp(s), "cannot make a Python number"),
        (lambda s, q: [1, 2][q], "cannot make a Python number"),
        (lambda s, q: s.item(), "cannot translate `item`"),
        (lambda s, q: s.add_(1), "`add_`, in place"),
        (lambda s, q: s + torch.ones(8, 8)[q].sum(), "`sum` of a tensor that has axes"),
        (lambda s, q: s + torch.ones(8, 8)[:, q], "a slice"),
        (lambda s, q: s + torch.ones(8)[q, q], "more indices"),
        (lambda s, q: s + torch.ones(8)[s], "must be int32 or int64"),
        (lambda s, q: s + s.view(torch.int32), "`view` as another dtype"),
        (lambda s, q: StraightThrough.apply(s), "torch.autograd.Function"),
        (lambda s, q: Reversed.apply(s), "torch.autograd.Function"),
        (lambda s, q: s + torch.as_tensor(q), "`torch.as_tensor` of a score"),
        (lambda s, q: None, "single numbers"),
    ],
)
def test_what_cannot_be_translated_is_named(function, cause):
    with pytest.raises(ArgumentError, match=cause):
        flex_attention(*inputs(8, 8, heads=1), lambda score, b, h, query, key: function(score, query))


def test_bad_arguments_are_named():
    q, k, v = tensors = inputs(8, 8)
    for arguments, options, cause in (
        (tensors, {}, "enable_gqa"),
        ((q[0], k, v), {}, "must have the axes"),
        ((k.float(), k, v), {}, "must be torch.bfloat16"),
        ((k, k, v), {"block_mask": masked(causal, inputs(9, 8))}, "is for 9 queries"),
        ((k, k, v), {"block_mask": masked(causal, tensors, batch=3)}, "batch = 3"),
        ((k, k, v), {"block_mask": masked(causal, tensors, size=4)}, "multiples of 16"),
    ):
        with pytest.raises(ArgumentError, match=cause):
            flex_attention(*arguments, **options)


def test_results_lie_as_the_query_does_and_keys_broadcast(on_hopper):
    q, (_, k, v) = randn(2, 9, 2, 64).transpose(1, 2), inputs(9, 20, kv_heads=2)
    for query in (q, q.contiguous()):
        out = flex_attention(query, k, v)
        assert out.stride() == query.stride()
        assert_rounded(out, reference.flex_attention(query, k, v))


def test_opcheck_with_a_mask_and_a_learned_bias(on_hopper, monkeypatch):
    from pytile.ops.entries import flex

    calls, operator, tensors = [], flex._flex, [it.requires_grad_() for it in inputs(20, 20, heads=1)]
    bias = torch.randn(20, requires_grad=True)
    monkeypatch.setattr(flex, "_flex", lambda *arguments: calls.append(arguments) or operator(*arguments))
    flex_attention(*tensors, lambda score, b, h, query, key: score + bias[key], masked(causal, tensors))
    assert set(torch.library.opcheck(operator, calls[0]).values()) == {"SUCCESS"}


def test_activation_checkpointing(on_hopper):
    q, k, v = (it.requires_grad_() for it in inputs(9, 9, heads=1))
    attend = lambda q: flex_attention(q, k, v, lambda score, *_: score.cos() * 1.25)  # noqa: E731
    out = torch.utils.checkpoint.checkpoint(attend, q, use_reentrant=False)
    assert torch.equal(*(torch.autograd.grad(it.sum(), k)[0] for it in (out, attend(q))))
