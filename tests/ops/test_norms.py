"""The gradients of the norms and of softmax, layer norm, and RMS norm of a sum."""

import pytest
import torch

from pytile import ArgumentError, ops
from pytile.ops import reference

from .comparison import assert_both_ways, assert_rounded, leaves, randn


def test_rms_norm_takes_any_count_of_tokens(device, set_sm_count, compilations):
    set_sm_count(1)
    assert_both_ways("rms_norm", randn(2, 75, 256), randn(256))
    compilations.clear()
    assert_both_ways("rms_norm", randn(1, 400)[:, :200], randn(200), eps=0.0)
    assert not compilations


def test_layer_norm_of_rows_far_from_zero(device):
    assert_both_ways("layer_norm", randn(21, 200, dtype=torch.float32) + 30, randn(200), randn(200))


@pytest.mark.parametrize(("name", "vectors"), [("rms_norm", 0), ("layer_norm", 2), ("softmax", 0)])
@pytest.mark.parametrize("length", [77, 8200])
def test_rows_that_are_odd_or_too_long_for_registers(on_hopper, set_sm_count, name, vectors, length):
    set_sm_count(1)
    assert_both_ways(name, randn(5, length), *randn(vectors, length))


def test_a_residual_is_added_and_both_results_have_gradients(device):
    tensors, gradients = [randn(3, 7, 256), randn(256), randn(3, 7, 256)], randn(2, 3, 7, 256)

    def run(function, convert):
        x, weight, residual = given = leaves(tensors, convert)
        results = function(x, weight, residual=residual)
        return *results, *torch.autograd.grad(results, given, list(convert(gradients)))

    found = run(ops.rms_norm, lambda it: it)
    assert torch.equal(found[1], tensors[0] + tensors[2])
    for result, wanted in zip(found, run(reference.rms_norm, torch.Tensor.float), strict=True):
        assert_rounded(result, wanted)


@pytest.mark.parametrize(("name", "vectors"), [("rms_norm", 1), ("layer_norm", 2), ("softmax", 0)])
def test_an_empty_batch(on_hopper, name, vectors):
    assert_both_ways(name, randn(0, 256), *randn(vectors, 256))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm(randn(2, 8), residual=randn(1, 8)), "one shape"),
        (lambda: ops.rms_norm(randn(2, 8), residual=torch.randn(2, 8)), "residual must be torch.bfloat16"),
        (lambda: ops.layer_norm(randn(2, 8), None, randn(9)), "bias has length = 9"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
