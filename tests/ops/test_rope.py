import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from pytile import ArgumentError
from pytile.ops import reference, rope

from .comparison import assert_both_ways, randn


def check(x, *table_shape, **options):
    angles = 10 * torch.rand(table_shape)
    assert_both_ways("rope", x, angles.cos(), angles.sin(), constant=(1, 2), roundings=1, **options)


def test_the_reference_is_that_of_transformers():
    x, angles = torch.randn(2, 5, 3, 8), torch.randn(2, 5, 4)
    expected, _ = apply_rotary_pos_emb(x, x, angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2), 2)
    torch.testing.assert_close(reference.rope(x, angles.cos(), angles.sin()), expected)


def test_one_kernel_takes_any_counts_and_strides(device, compilations):
    check(randn(2, 37, 3, 64), 37, 32)
    compilations.clear()
    check(randn(3, 2, 5, 64).transpose(1, 2), 3, 5, 32)
    check(randn(2, 1, 7, 128)[..., 64:], 1, 1, 32)
    check(randn(0, 4, 2, 64), 4, 32)
    assert not compilations


@pytest.mark.parametrize(("interleaved", "dim", "pairs"), [(True, 96, 24), (False, 80, 16), (True, 11, 5)])
def test_both_layouts_with_partial_rotation(on_hopper, interleaved, dim, pairs):
    check(randn(2, 19, 3, dim), 19, pairs, interleaved=interleaved)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (torch.ones(5, 64), "at most half as many"),
        (torch.ones(6, 32), "cos has position = 6"),
        (torch.ones(3, 5, 32), "or a batch of 1"),
        (torch.ones(5, 32, requires_grad=True), "get no gradient"),
    ],
)
def test_refusals(table, message):
    with pytest.raises(ArgumentError, match=message):
        rope(randn(2, 5, 1, 64), table, table)
