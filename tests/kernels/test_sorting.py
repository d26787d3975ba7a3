"""T.reduce_argmax, T.reduce_argmin, T.topk and T.sort, against torch's stable sort."""

import math

import pytest
import torch

import pytile
import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


def awkward(shape, dim, name):
    """Many ties, both ends of the dtype's range, and rows that hold only one of those."""
    dtype = getattr(torch, name)
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        special = [-math.inf, math.inf, math.nan, -math.nan, 0.0, -0.0, limits.min, limits.max, limits.tiny / 2]
        pool = torch.cat([torch.tensor(special, dtype=torch.float64), torch.randn(shape[dim] // 3).double()]).to(dtype)
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        steps = torch.rand(shape[dim] // 3).tolist()
        pool = torch.tensor([low, high, low + 1, high - 1, 0, *(low + int(it * high) for it in steps)], dtype=dtype)
    picks = torch.randint(len(pool), shape).movedim(dim, -1).contiguous()
    rows = picks.view(-1, shape[dim])
    rows[1:2], rows[2:3] = 0, 1
    rows[3::2] = rows[3::2].clamp(min=4)  # no NaN
    return as_bits(pool)[picks.movedim(-1, dim)].contiguous().view(dtype)


def as_bits(x):
    return x.view(getattr(torch, f"int{8 * x.element_size()}"))


def comparable(x):
    if x.dtype == torch.uint64:
        return x.view(torch.int64) ^ -(2**63)
    return x.double() if x.is_floating_point() else x.long()


def check_sorted(x, values, indices, dim, descending):
    expected = comparable(x).sort(dim=dim, descending=descending, stable=True).indices
    expected = expected.narrow(dim, 0, (indices if values is None else values).shape[dim])
    if indices is not None:
        assert_equal(indices, expected)
    if values is not None:
        is_nan = comparable(x).gather(dim, expected).isnan()
        assert torch.equal(comparable(values).isnan(), is_nan)
        assert torch.equal(as_bits(values)[~is_nan], as_bits(x).gather(dim, expected)[~is_nan])


def resized(shape, dim, length):
    return (*shape[:dim], length, *shape[dim + 1 :])


def check_all(arch, shape, dim, k, dtype, scope, descending, threads):
    allocate, short, one = getattr(T, f"alloc_{scope}"), resized(shape, dim, k), resized(shape, dim, 1)

    @T.prim_func
    def main(
        X: T.Tensor(shape, dtype),
        Sorted: T.Tensor(shape, dtype),
        Order: T.Tensor(shape, "int32"),
        Best: T.Tensor(short, dtype),
        Chosen: T.Tensor(short, "int64"),
        First: T.Tensor(one, "int32"),
    ):
        with T.Kernel(1, threads=threads):
            x, order = allocate(shape, dtype), allocate(shape, "int32")
            best, chosen, first = allocate(short, dtype), allocate(short, "int64"), allocate(one, "int32")
            T.copy(X, x)
            (T.reduce_argmax if descending else T.reduce_argmin)(x, first, dim)
            T.topk(x, best, chosen, dim, largest=descending)
            T.sort(x, x, order, dim, descending)
            for tile, tensor in [(x, Sorted), (order, Order), (best, Best), (chosen, Chosen), (first, First)]:
                T.copy(tile, tensor)

    x = awkward(shape, dim, dtype)
    outputs = [(shape, dtype), (shape, "int32"), (short, dtype), (short, "int64"), (one, "int32")]
    values, order, best, chosen, first = results = [poisoned(*size, dtype=kind) for size, kind in outputs]
    arch.run(main, x, *results)
    check_sorted(x, values, order, dim, descending)
    check_sorted(x, best, chosen, dim, descending)
    assert_equal(first, (torch.argmax if descending else torch.argmin)(comparable(x), dim, keepdim=True))
    assert not arch.warnings


@pytest.mark.parametrize(
    ("shape", "dim", "k", "dtype", "scope", "descending", "threads"),
    [
        ((8, 100), 1, 8, "float32", "fragment", True, 256),
        ((45, 6), 0, 3, "bfloat16", "shared", False, 128),
        ((2, 9, 5), 1, 9, "int64", "fragment", True, 64),
        ((1100,), 0, 140, "float64", "fragment", False, 128),
    ],
)
def test_they_agree_with_torch(arch, shape, dim, k, dtype, scope, descending, threads):
    check_all(arch, shape, dim, k, dtype, scope, descending, threads)


@pytest.mark.parametrize("arch", ["sm_90a"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "length", "descending"),
    [("float16", 33, True), ("float8_e5m2", 50, True), ("int8", 1, False), ("int32", 128, True), ("uint64", 7, False)],
)
def test_other_dtypes(arch, dtype, length, descending):
    check_all(arch, (4, length), 1, min(length, 5), dtype, "fragment", descending, 128)


def test_an_accumulator_keeps_its_values(arch):
    @T.prim_func
    def main(
        A: T.Tensor((50, 32), "float16"),
        B: T.Tensor((32, 64), "float16"),
        C: T.Tensor((50, 64)),
        Chosen: T.Tensor((50, 4), "int32"),
        Sorted: T.Tensor((50, 64)),
        Least: T.Tensor(64, "int32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            acc, first = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment(64, "int32")
            T.copy(A[0, 0], a)
            T.copy(B, b)
            T.gemm(a, b, acc, clear_accum=True)
            T.topk(acc, indices=Chosen[0:64, :])
            T.sort(acc, Sorted[0:64, :])
            T.reduce_argmin(acc, Least, dim=0)
            T.reduce_argmax(acc, first)
            for i, j in T.Parallel(64, 64):
                C[i, j] = acc[i, j] + (j == first[i])

    a, b = whole(50, 32, dtype="float16"), whole(32, 64, dtype="float16")
    c, chosen, values = poisoned(50, 64), poisoned(50, 4, dtype="int32"), poisoned(50, 64)
    arch.run(main, a, b, c, chosen, values, least := poisoned(64, dtype="int32"))
    product = a.float() @ b.float()
    check_sorted(product, None, chosen, 1, True)
    assert_equal(values, product.sort().values)
    assert_equal(least, torch.cat([product, torch.zeros(14, 64)]).argmin(0))
    assert_equal(c, product + torch.nn.functional.one_hot(product.argmax(1), 64))
    assert not arch.warnings


def test_slices_in_a_loop(arch):
    @T.prim_func
    def main(X: T.Tensor((3, 50)), Y: T.Tensor((3, 50)), First: T.Tensor(3, "int32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_shared((3, 50), "float32")
            T.copy(X, x)
            for row in T.serial(3):
                T.reduce_argmax(x[row, :], First[row])
                T.sort(x[row, 2:48], descending=True)
            T.copy(x, Y)

    x, y, first = torch.randn(3, 50), poisoned(3, 50), poisoned(3, dtype="int32")
    arch.run(main, x, y, first)
    assert_equal(first, x.argmax(1))
    assert_equal(y, torch.cat([x[:, :2], x[:, 2:48].sort(descending=True).values, x[:, 48:]], 1))


def tile(*shape, dtype="int32"):
    return T.alloc_fragment(shape, dtype)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: T.topk(x), "has no output"),
        (lambda x: T.topk(x, 8), "must be a buffer or a slice, not 8"),
        (lambda x: T.topk(x, tile(4, 301)), "from 1 to 300"),
        (lambda x: T.topk(x, tile(4, 8), tile(4, 7)), r"gives shape \(4, 8\), but .* has shape \(4, 7\)"),
        (lambda x: T.sort(x, dim=2), "no axis 2"),
        (lambda x: T.sort(x, indices=tile(4, 300, dtype="uint8")), "cannot hold indices up to 299"),
        (lambda x: T.sort(x, x, x), "overwrite each other"),
        (lambda x: T.sort(T.alloc_local(8, "int32")), "cannot use local"),
        (lambda x: T.sort(tile(8, dtype="float32x2")), "cannot order float32x2"),
        (lambda x: T.sort(tile(512, 256)), "shared memory"),
        (lambda x: T.reduce_argmax(x, tile(4, dtype="float32")), "cannot hold indices"),
        (lambda x: T.reduce_argmin(x, tile(300)), r"gives shape \(4,\)"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(pytile.CompileError, match=message):

        @T.prim_func
        def main(X: T.Tensor((4, 300), "int32")):
            with T.Kernel(1, threads=1024):
                x = tile(4, 300)
                T.copy(X, x)
                mistake(x)

        pytile.compile(main, target="sm_90a")
