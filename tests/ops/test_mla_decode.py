import pytest
import torch

from pytile import ArgumentError
from pytile.ops import mla_decode, reference

from .comparison import assert_rounded, int32, randn

HEADS, DIM = 16, 576


def check(q, cache, lengths=None, **options):
    out, lse = mla_decode(q, cache, lengths, return_lse=True, **options)
    expected, expected_lse = reference.mla_decode(q, cache, lengths, return_lse=True, **options)
    assert out.dtype == q.dtype
    assert_rounded(out, expected)
    torch.testing.assert_close(lse, expected_lse, rtol=1e-4, atol=1e-4)


def spoiled(cache, lengths):
    """With NaN past the lengths."""
    return cache.masked_fill_((torch.arange(cache.shape[1]) >= lengths[:, None])[..., None], torch.nan)


def paged(lengths, page_size, dim, dtype=torch.bfloat16):
    """A shuffled cache and its table, with garbage past the lengths in both."""
    batch, each = len(lengths), int(lengths.max()) // page_size + 2
    pages = spoiled(randn(batch, each * page_size, dim, dtype=dtype), lengths).view(-1, page_size, dim)
    order = torch.randperm(batch * each)
    table = order.argsort().view(batch, each).int()
    garbage = int32([2**31 - 1, -7, 0])[torch.arange(batch) % 3, None]
    return pages[order], table.where(torch.arange(each) * page_size < lengths[:, None], garbage)


@pytest.mark.parametrize("splits", [1, 2, 7, None])
def test_ragged_and_empty_sequences(device, splits):
    lengths = int32([300, 0, 128, 1])
    check(randn(4, HEADS, DIM), spoiled(randn(4, 310, DIM), lengths), lengths, splits=splits)


def test_lengths_are_held_within_the_cache(device):
    check(randn(2, HEADS, DIM), randn(2, 70, DIM), int32([1000, -3]), scale=0.1)


def test_views_and_new_sizes_compile_nothing(device, compilations):
    check(randn(1, HEADS, DIM), randn(1, 64, DIM), int32([64]))
    compilations.clear()
    lengths = int32([33, 0, 65, 0, 2, 0])[::2]
    check(randn(HEADS, 3, DIM).transpose(0, 1), randn(67, 3, DIM + 8).transpose(0, 1)[..., :DIM], lengths)
    check(randn(3, HEADS, DIM + 1)[..., 1:], randn(1, DIM, 67).mT.expand(3, -1, -1), lengths)
    assert not compilations


@pytest.mark.parametrize("splits", [1, 3])
def test_pages_of_several_tiles(device, splits):
    """The second of three splits starts in the middle of a page. The last tile of heads is not full."""
    lengths = int32([530, 0, 256])
    cache, table = paged(lengths, 128, 192, torch.float16)
    check(randn(3, 72, 192, dtype=torch.float16), cache, lengths, page_table=table, value_dim=128, splits=splits)


def test_pages_that_tiles_straddle(device):
    lengths = int32([200, 24, 0])
    cache, table = paged(lengths, 24, 192)
    table[0, 2] = -1  # a page that does not exist is masked
    for splits in (1, 2):
        check(randn(3, 5, 192), cache, lengths, page_table=table, value_dim=128, splits=splits)


def test_other_sizes_without_lengths(device):
    for splits in (1, 2):
        check(randn(2, 40, 112), randn(2, 150, 112), value_dim=80, splits=splits)


@pytest.mark.parametrize(("batch", "length"), [(0, 8), (2, 0)])
def test_empty_inputs(on_hopper, batch, length):
    check(randn(batch, HEADS, DIM), randn(batch, length, DIM))
    check(randn(batch, HEADS, DIM), randn(3, 16, DIM), page_table=torch.zeros(batch, length, dtype=torch.int32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": randn(2, HEADS, DIM).float()}, "q must be torch.bfloat16 or torch.float16"),
        ({"q": randn(2, 0, DIM)}, "at least one head"),
        ({"cache": randn(2, 8, DIM).half()}, "cache must be torch.bfloat16"),
        ({"cache": randn(2, 8, 1, DIM)}, r"cache must have the axes \(batch, length, dim\)"),
        ({"cache": randn(3, 8, DIM)}, "cache has batch = 3"),
        ({"lengths": torch.tensor([1, 2])}, "lengths must be torch.int32"),
        ({"page_table": int32([[0]])}, "page_table has batch = 1"),
        ({"q": randn(2, 1, 520), "cache": randn(2, 8, 520)}, "multiple of 16 up to 640"),
        ({"value_dim": 592}, "value_dim must be"),
        ({"scale": 0.0}, "scale must be positive"),
        ({"splits": 0}, "splits must be from 1 to 128"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ArgumentError, match=message):
        mla_decode(**{"q": randn(2, HEADS, DIM), "cache": randn(2, 8, DIM)} | changes)
