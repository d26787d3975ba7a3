import pytest
import torch

from pytile import ArgumentError
from pytile.ops import mamba_chunk_scan, reference

from .comparison import assert_rounded, randn


def operands(batch, length, heads, dim, groups, state, dtype=torch.bfloat16):
    """x, B and C are cut from one projection, as in the model."""
    sizes = [heads * dim, groups * state, groups * state]
    x, B, C = randn(batch, length, sum(sizes), dtype=dtype).split(sizes, -1)
    B, C = (it.unflatten(-1, (groups, state)) for it in (B, C))
    return x.unflatten(-1, (heads, dim)), torch.rand(batch, length, heads) / 10, -torch.rand(heads), B, C


def check(*tensors, **options):
    y, state = mamba_chunk_scan(*tensors, **options)
    expected_y, expected_state = reference.mamba_chunk_scan(*tensors, **options)
    assert state.dtype == torch.float32
    assert_rounded(y, expected_y, roundings=4)
    assert_rounded(state.to(y.dtype), expected_state, roundings=4)


def test_one_kernel_takes_any_batch_length_and_heads(device, compilations):
    check(*operands(1, 150, 2, 64, 1, 128), D=randn(2))
    compilations.clear()
    check(*operands(2, 1, 6, 64, 3, 128))
    x, dt, A, B, C = operands(1, 64, 1, 64, 1, 128)
    check(x, dt * 1000, A - 10, B, C)  # above the diagonal, the decay overflows
    assert not compilations


def test_an_initial_state_and_ragged_features(device):
    check(*operands(2, 70, 1, 80, 1, 24, torch.float16), initial_state=randn(2, 1, 80, 24, dtype=torch.float16))


def test_the_largest_state(device):
    check(*operands(1, 70, 1, 32, 1, 256))


def test_an_empty_sequence_keeps_its_state(on_hopper):
    check(*operands(2, 0, 2, 64, 1, 16), initial_state=torch.randn(2, 2, 64, 16))
    check(*operands(2, 0, 2, 64, 1, 16))


@pytest.mark.parametrize(("groups", "state", "message"), [(2, 16, "must divide the heads"), (1, 512, "1 to 256")])
def test_refusals(groups, state, message):
    with pytest.raises(ArgumentError, match=message):
        mamba_chunk_scan(*operands(1, 4, 3, 64, groups, state))
