"""The gated MLP, alone and in a mixture of experts."""

import pytest
import torch

from pytile import ArgumentError, ops
from pytile.ops import reference

from .comparison import assert_both_ways, assert_rounded, randn


def dense(*tokens, features=64, hidden=136):
    return randn(*tokens, features), *randn(2, hidden, features) / 8, randn(features, hidden) / 8


def routed(tokens, count=4, top_k=2, features=64, hidden=72):
    indices = torch.rand(tokens, count).argsort()[:, :top_k]
    weights = randn(count, 2 * hidden, features) / 8, randn(count, features, hidden) / 8
    return [randn(tokens, features), indices, torch.rand(tokens, top_k), *weights]


def test_swiglu(device):
    assert_both_ways("gated_mlp", *dense(2, 8), roundings=4)


@pytest.mark.parametrize(("activation", "tokens"), [("gelu", 16), ("gelu_tanh", 400)])
def test_geglu(on_hopper, set_sm_count, activation, tokens):
    set_sm_count(2)
    assert_both_ways("gated_mlp", *dense(tokens), activation=activation, roundings=4)


def test_with_no_gradient_frozen_weights_or_no_tokens(on_hopper):
    assert_rounded(ops.gated_mlp(*(tensors := dense(16))), reference.gated_mlp(*tensors))
    assert_both_ways("gated_mlp", *tensors, constant=(1, 3), roundings=4)
    assert_both_ways("gated_mlp", *dense(0))


@pytest.mark.parametrize(("count", "top_k", "normalize"), [(128, 8, True), (5, 5, False)])
def test_routing_gives_ties_to_the_lower_index(device, count, top_k, normalize):
    logits = torch.randint(-9, 9, (2, 21, count)).bfloat16() / 4
    logits[0, 0], logits[0, 1] = -torch.inf, logits[0, 1] * 0  # zeros of both signs
    found, wanted = (it.route(logits, top_k=top_k)[1] for it in (ops, reference))
    assert torch.equal(found, wanted)
    assert_both_ways("route", logits[1], top_k=top_k, normalize=normalize)


def test_experts_take_any_count_of_tokens(device, compilations):
    assert_both_ways("experts", *routed(50), roundings=4)
    compilations.clear()
    for tokens in (1, 0):
        assert_both_ways("experts", *routed(tokens), roundings=4)
    assert not compilations


def test_experts_with_no_tokens_or_with_most_and_indices_that_name_none(on_hopper, set_sm_count):
    set_sm_count(2)
    tensors = routed(200)
    tensors[1] = torch.tensor([0, 2, 2, 2, 2, 3, 4, -1])[torch.randint(8, (200, 2))]
    assert_both_ways("experts", *tensors, roundings=4)


def test_a_whole_layer_is_the_same_in_every_run(on_hopper):
    x, _, _, *weights = routed(16)
    tensors = x.sign(), torch.randint(-2, 3, (4, 64)).bfloat16() / 8, *weights  # so that the logits are exact
    assert_both_ways("moe", *tensors, top_k=2, roundings=6)
    assert torch.equal(ops.moe(*tensors, top_k=2), ops.moe(*tensors, top_k=2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.gated_mlp(*dense(2), activation="relu"), "activation must be one of"),
        (lambda: ops.gated_mlp(*(it.float() for it in dense(2))), "x must be torch.bfloat16 or torch.float16"),
        (lambda: ops.route(randn(2, 4), top_k=5), "at most the count of experts"),
        (lambda: ops.experts(*routed(2)[:4], randn(4, 64, 70)), "twice the rows"),
        (lambda: ops.experts(randn(3, 64), *routed(2)[1:]), "a row for each of x"),
        (lambda: ops.moe(randn(2, 64), randn(5, 64), *routed(2)[3:], top_k=1), "router_weight must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
