import pytest
import torch

from pytile import ArgumentError, ops
from pytile.jit.kernel import JITKernel
from pytile.ops import reference
from pytile.ops.entries import row_plans
from pytile.ops.kernels.row_tiles import piece_length

from .comparison import assert_rounded, randn

NAMES = ["rms_norm", "softmax", "cumsum"]


def check(name, x, weight=None, **options):
    tensors = [x, randn(x.shape[-1]) if weight is None else weight] if name == "rms_norm" else [x]
    assert_rounded(getattr(ops, name)(*tensors, **options), getattr(reference, name)(*tensors, **options))


def among_nans(rows, length, start, pitch, dtype=torch.bfloat16):
    """Random rows, which a kernel cannot read past unnoticed."""
    x = torch.full((start + rows * pitch,), torch.nan, dtype=dtype).as_strided((rows, length), (pitch, 1), start)
    return x.copy_(randn(rows, length, dtype=dtype))


@pytest.fixture
def launches(monkeypatch):
    """For each call of a kernel, the storage of its input and the cluster size of each launch."""
    found, call = [], JITKernel.__call__

    def record(kernel, x, *rest):
        found.append((x.untyped_storage().data_ptr(), [it.cluster[0] for it in kernel.program.launches]))
        return call(kernel, x, *rest)

    monkeypatch.setattr(JITKernel, "__call__", record)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_short_rows_of_one_class_share_a_kernel(device, name, compilations):
    check(name, randn(37, 256))
    compilations.clear()
    check(name, randn(2, 3, 400)[..., :200])
    check(name, randn(208, 5).T)
    check(name, randn(1, 224).expand(3, 224))
    check(name, randn(248))
    assert not compilations


def test_short_rows_with_every_misalignment(device, launches):
    for length in (1, 3, 9, 15, 50, 57):
        for start in range(8):
            check("softmax", x := among_nans(19, length, start, pitch=length + start % 3))
            assert launches[-1][0] == x.untyped_storage().data_ptr()


@pytest.mark.parametrize(("name", "length"), [("softmax", 1), ("softmax", 63), ("rms_norm", 83), ("rms_norm", 95)])
def test_short_contiguous_rows_move_as_one_run(device, name, length):
    check(name, x := among_nans(101, length, 8, length))
    assert row_plans.choose_tile(x).lanes


@pytest.mark.parametrize("name", NAMES)
def test_a_vocabulary_of_odd_length(device, name):
    check(name, randn(3, 50257, dtype=torch.float32))


@pytest.mark.parametrize(
    ("name", "length", "start", "pitch", "blocks"),
    [
        ("softmax", 2880, 0, 2880, 1),
        ("softmax", 50257, 0, 50257, 4),
        ("softmax", 50257, 0, 50304, 4),
        ("softmax", 262144, 0, 262144, 8),
        ("rms_norm", 333, 0, 333, 1),
        ("rms_norm", 5120, 0, 5128, 1),
        ("rms_norm", 16383, 0, 16383, 1),
        ("rms_norm", 151936, 3, 151941, 8),
    ],
)
def test_rows_are_read_once_and_in_place(on_hopper, name, length, start, pitch, blocks, launches):
    check(name, x := among_nans(3, length, start, pitch))
    assert launches == [(x.untyped_storage().data_ptr(), [blocks])]


def test_a_misaligned_row_that_no_cluster_holds(on_hopper, launches):
    check("softmax", among_nans(2, 140001, 1, 140003, torch.float32))
    assert launches[0][1] == [1, 1]


def test_a_storage_that_is_misaligned_itself(on_hopper):
    if on_hopper != "cpu":
        pytest.skip("torch aligns the storage of a GPU")
    x = torch.frombuffer(bytearray(1024), dtype=torch.bfloat16, offset=2, count=100).view(2, 50)
    check("softmax", x.copy_(randn(2, 50)))


def test_tiles_hold_their_rows_with_little_padding(on_hopper):
    tiles = set()
    for length in [*range(64, 9000), *range(9000, 262145, 61), 262143, 262144]:
        tiles.add(tile := row_plans.choose_tile(torch.empty(2, length, dtype=torch.bfloat16, device="meta")))
        needed = piece_length(length, tile.blocks) + (7 if length % 8 and not tile.lanes else 0)
        assert needed <= tile.width < max(needed * (1.25 if needed > 4096 else 1.5), needed + 64)
        assert tile.rows * tile.width % (tile.threads * 8) == 0
    assert len(tiles) < 80


def test_a_weight_of_another_dtype(device):
    check("rms_norm", randn(2, 20000, dtype=torch.float16), randn(20001, dtype=torch.float32)[1:], eps=0.5)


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
