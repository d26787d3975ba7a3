import pytest
import torch

from pytile import ArgumentError
from pytile.ops import block_sparse_decode, decode_attention, reference

from .comparison import assert_rounded, int32, randn

LENGTHS = [330, 0, 1, 192]
ROOM = 384


def padded(dim=64, kv_heads=2):
    """What lies past each length is NaN."""
    k, v = randn(2, len(LENGTHS), ROOM, kv_heads, dim)
    for n, length in enumerate(LENGTHS):
        k[n, length:] = v[n, length:] = torch.nan
    return k, v


def paged(k, v, page_size):
    """The same in shuffled pages. The table's unused entries point nowhere."""
    order = torch.randperm(k.shape[0] * ROOM // page_size)
    table = order.argsort().view(len(k), -1).int()
    table[torch.arange(0, ROOM, page_size) >= int32(LENGTHS)[:, None]] = 2**30
    return *(it.view(-1, page_size, *it.shape[2:])[order] for it in (k, v)), table


def check(*tensors, **options):
    found, expected = (
        it(*tensors, return_lse=True, **options) for it in (decode_attention, reference.decode_attention)
    )
    assert_rounded(found[0], expected[0])
    torch.testing.assert_close(found[1:], expected[1:], rtol=1e-3, atol=1e-4)


def test_the_reference_is_attention_to_each_sequence():
    q, (k, v) = randn(4, 3, 8, 64), padded()
    found = reference.decode_attention(q, k, v, int32(LENGTHS))
    for n, length in enumerate(LENGTHS):
        expected = reference.attention(q[n, None], k[n, None, :length], v[n, None, :length], causal=True)
        torch.testing.assert_close(found[n, None], expected)


@pytest.mark.parametrize("splits", [None, 1, 4, 19])
@pytest.mark.parametrize("tokens", [(), (3,)])
def test_splits_of_uneven_sequences(device, splits, tokens):
    check(randn(4, *tokens, 8, 64), *padded(), int32(LENGTHS), splits=splits)


def test_more_rows_than_a_tile_with_causal_splits(device):
    check(randn(4, 70, 8, 64), *padded(), int32(LENGTHS), splits=3)


@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (80, 256)])
def test_a_full_cache_that_is_a_view(device, dim, value_dim):
    k, v = (randn(2, 1, 150, it).transpose(1, 2) for it in (dim, value_dim))
    check(randn(2, 2, 3, dim), k, v, causal=False, scale=0.3)


@pytest.mark.parametrize("page_size", [128, 24])
def test_splits_that_start_within_a_page(device, page_size):
    q, cache = randn(4, 2, 8, 64), padded()
    k, v, table = paged(*cache, page_size)
    check(q, k, v, int32(LENGTHS), page_table=table, splits=2)
    torch.testing.assert_close(
        *(
            reference.decode_attention(q, *it, int32(LENGTHS), page_table=pages)
            for it, pages in (((k, v), table), (cache, None))
        )
    )


@pytest.mark.parametrize("page_size", [128, 24])
def test_a_page_that_does_not_exist_is_masked(device, page_size):
    q, (k, v) = randn(1, 2, 8, 64), randn(2, 3, page_size, 2, 64)
    found = decode_attention(q, k, v, int32([5 * page_size]), page_table=int32([[2, -1, 0, 3, 1]]))
    assert_rounded(found, reference.attention(q, *(it[[2, 0, 1]].flatten(0, 1)[None] for it in (k, v)), causal=True))
    check(q, k, v, int32([4 * page_size]), page_table=int32([[2, -1, 0, -1]]))


@pytest.mark.parametrize("page_size", [None, 24])
def test_a_key_mask(device, page_size):
    q, (k, v), mask = randn(4, 2, 8, 64), padded(), (torch.rand(4, ROOM + 3) < 0.7)[:, 3:]
    mask[0, :200] = mask[2] = False
    k[~mask], mask[3, 191], k[3, 191] = torch.nan, True, 1
    alone = reference.decode_attention(q[3:, 1], *(it[3:, :192][:, mask[3, :192]] for it in (k, v)))
    k, v, table = paged(k, v, page_size) if page_size else (k, v, None)
    check(q, k, v, int32(LENGTHS), page_table=table, key_mask=mask, splits=2)
    assert_rounded(decode_attention(q, k, v, int32(LENGTHS), page_table=table, key_mask=mask)[3:, 1], alone)


def test_a_packed_cache(device):
    k, v = randn(2, 400, 2, 64)
    k[390:] = v[390:] = torch.nan
    check(randn(4, 8, 64), k, v, offsets=int32([0, 200, 200, 203, 390]))


@pytest.mark.parametrize("size", [32, 128])
def test_block_scores(device, size):
    check(randn(4, 8, 64), *padded(), int32(LENGTHS), splits=2, score_block_size=size)


@pytest.mark.parametrize("dim", [64, 256])
def test_many_sequences_take_blocks_of_one_warp(on_hopper, set_sm_count, dim):
    set_sm_count(1)
    check(randn(4, 2, 8, dim), *padded(dim), int32(LENGTHS), splits=2)


def test_new_sizes_compile_nothing(device, compilations):
    check(randn(4, 8, 64), *padded(), int32(LENGTHS), splits=1)
    compilations.clear()
    check(randn(3, 9, 8, 64), *randn(2, 3, 77, 2, 64), int32([1, 0, 2, 0, 900, 0])[::2], splits=3)
    assert not compilations


@pytest.mark.parametrize("block_size", [32, 128])
def test_chosen_blocks_of_a_paged_cache(device, block_size):
    k, v, table = paged(*padded(), 128)
    mask = torch.rand(4, 2, ROOM // block_size) < 0.6
    mask[0, 0], mask[0, 1] = True, False
    for blocks in (mask, torch.randint(-1, ROOM // block_size + 1, (4, 2, 7), dtype=torch.int32)):
        tensors = randn(4, 8, 64), k, v, blocks, int32(LENGTHS)
        options = {"block_size": block_size, "page_table": table, "splits": 2}
        assert_rounded(block_sparse_decode(*tensors, **options), reference.block_sparse_decode(*tensors, **options))


@pytest.mark.parametrize(("batch", "room"), [(0, 5), (2, 0)])
def test_empty_inputs(on_hopper, batch, room):
    check(randn(batch, 8, 64), *randn(2, batch, room, 2, 64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": int32([1])}, "lengths has batch = 1, but q has batch = 4"),
        ({"lengths": int32(LENGTHS), "offsets": int32([0])}, "offsets excludes"),
        ({"page_table": torch.zeros(4, 1)}, "page_table must be torch.int32"),
        ({"key_mask": torch.ones(4, 9, dtype=torch.bool)}, "key_mask has positions = 9, but k has positions = 384"),
        ({"splits": 129}, "splits must be from 1 to 128"),
        ({"score_block_size": 48}, "power of two from 16 to 4096, but is 48"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ArgumentError, match=message):
        decode_attention(randn(4, 8, 64), *padded(), **options)


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_and_a_soft_cap(device, causal):
    q, (k, v), lengths = randn(3, 3, 4, 64), randn(2, 3, 400, 2, 64), int32([400, 131, 2])
    k[1, 131:] = v[1, 131:] = torch.nan
    for window, splits in ((2, None), (66, 2), (2**40, 3)):
        options = {"causal": causal, "window": window, "softcap": 1.5, "splits": splits, "score_block_size": 64}
        found, expected = (it(q, k, v, lengths, **options) for it in (decode_attention, reference.decode_attention))
        assert_rounded(found[0], expected[0])
        torch.testing.assert_close(found[1], expected[1], rtol=5e-3, atol=1e-5)


@pytest.mark.parametrize(("dtype", "page_size"), [(torch.float8_e4m3fn, 64), (torch.float8_e5m2, 24)], ids=str)
def test_an_fp8_cache(device, dtype, page_size):
    q, (k, v) = randn(2, 4, 128), randn(2, 8, page_size, 1, 128, dtype=dtype)
    options = {"page_table": int32([[5, 1, 7, 0], [2, 6, -1, -1]]), "k_scale": 0.5, "v_scale": -3.0, "splits": 2}
    lengths = int32([4 * page_size - 5, page_size + 1])
    assert_rounded(*(it(q, k, v, lengths, **options) for it in (decode_attention, reference.decode_attention)))


def test_heads_of_512(device):
    q, (k, v) = randn(1, 4, 512), randn(2, 1, 70, 1, 512)
    assert_rounded(decode_attention(q, k, v), reference.decode_attention(q, k, v))
