import pytest
import torch

from pytile import ArgumentError, ops
from pytile.ops import reference

from .comparison import assert_rounded, randn

NAMES = ["rms_norm", "softmax", "cumsum"]


def check(name, *tensors, **options):
    assert_rounded(getattr(ops, name)(*tensors, **options), getattr(reference, name)(*tensors, **options))


@pytest.mark.parametrize("name", NAMES)
def test_short_rows_of_one_class_share_a_kernel(device, name, compilations):
    check(name, randn(37, 256))
    compilations.clear()
    check(name, randn(2, 3, 400)[..., :136])
    check(name, randn(200, 5).T)
    check(name, randn(248))
    assert not compilations


@pytest.mark.parametrize("name", NAMES)
def test_a_vocabulary_of_odd_length(device, name):
    check(name, randn(2, 50257, dtype=torch.float32))


def test_the_widest_row_in_registers_with_a_weight(device):
    check("rms_norm", randn(2, 20000, dtype=torch.float16), randn(20000, dtype=torch.float32), eps=0.5)


def test_more_pieces_than_threads(on_hopper):
    check("cumsum", torch.randint(-2, 3, (8192 * 257 + 1,)).float())


@pytest.mark.parametrize(("length", "dtype"), [(256, torch.bfloat16), (50257, torch.float32)])
def test_softmax_of_masked_and_large_values(device, length, dtype):
    x = randn(3, length, dtype=dtype) * 30 - 1000
    x[0, : length // 2] = x[1] = -torch.inf
    found = ops.softmax(x)
    assert found[1].isnan().all()
    assert_rounded(found[::2], reference.softmax(x[::2]))


@pytest.mark.parametrize("name", NAMES)
def test_empty(on_hopper, name):
    check(name, randn(0, 8))
    check(name, randn(2, 3, 0))


def test_refusals():
    with pytest.raises(ArgumentError, match=r"x must be torch\.bfloat16 or"):
        ops.cumsum(torch.arange(8))
    with pytest.raises(ArgumentError, match="x must have at least one axis"):
        ops.softmax(randn())
    with pytest.raises(ArgumentError, match="weight has length = 4, but x has length = 8"):
        ops.rms_norm(randn(2, 8), randn(4))
    with pytest.raises(ArgumentError, match="eps must not be negative"):
        ops.rms_norm(randn(2, 8), eps=-1.0)
