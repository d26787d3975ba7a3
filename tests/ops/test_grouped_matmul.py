import pytest
import torch

from pytile import ArgumentError
from pytile.ops import grouped_matmul, reference

from .comparison import assert_both_ways, assert_rounded, int32, randn


def check(*tensors):
    assert_rounded(grouped_matmul(*tensors), reference.grouped_matmul(*tensors), roundings=1)


def test_empty_groups_and_rows_of_no_group(device, compilations):
    check(randn(100, 136), randn(6, 136, 136).mT, int32([0, 0, 70, 70, 71, 100, 100]))
    compilations.clear()
    check(randn(50, 80)[:, :40], randn(3, 24, 40).mT, int32([3, 9, 9, 41]))
    check(randn(5, 40), randn(2, 24, 40).mT, int32([0, 7, 0, 7, 0])[::2])
    assert not compilations


def test_long_groups_with_b_stored_by_rows(device):
    check(randn(400, 136).half(), randn(2, 136, 264).half(), int32([0, 128, 400]))


def test_a_group_is_not_touched_by_its_neighbours(on_hopper):
    a, b = randn(20, 40), randn(2, 24, 40).mT
    a[7:], b[1] = torch.nan, torch.nan
    assert_rounded(grouped_matmul(a, b, int32([0, 7, 20]))[:7], reference.matmul(a[:7], b[0]))


def test_empty(on_hopper):
    check(randn(0, 8), randn(2, 8, 8), int32([0, 0, 0]))
    check(randn(4, 8), randn(0, 8, 8), int32([0]))


@pytest.mark.parametrize(
    ("offsets", "message"), [(int32([2, 4]), "one item more"), (torch.tensor([0, 2, 4]), "offsets must be torch.int32")]
)
def test_refusals(offsets, message):
    with pytest.raises(ArgumentError, match=message):
        grouped_matmul(randn(4, 8), randn(2, 8, 8), offsets)


@pytest.mark.parametrize("by_columns", [False, True])
def test_gradients_with_an_empty_group_and_rows_of_none(device, by_columns):
    b = randn(3, 24, 40).mT if by_columns else randn(3, 40, 24)
    assert_both_ways("grouped_matmul", randn(150, 40), b, int32([3, 80, 80, 141]))
