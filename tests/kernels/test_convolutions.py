"""T.im2col, by the threads and by TMA."""

import pytest
from torch.nn import functional

import pytile
import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


def convolution(image_shape, filters, geometry, tile=(64, 32, 16), spare_steps=0):
    """`geometry` is the kernel's size, the stride, the dilation and the padding."""
    (images, *sides, channels), (size, stride, dilation, pad), (rows, step, columns) = image_shape, geometry, tile
    height, width = ((side + 2 * pad - dilation * (size - 1) - 1) // stride + 1 for side in sides)
    patches, depth = images * height * width, size * size * channels

    @T.prim_func
    def main(
        X: T.Tensor(image_shape, "float16"),
        W: T.Tensor((depth + spare_steps * step, filters), "float16"),
        Y: T.Tensor((patches, filters), "float32"),
    ):
        with T.Kernel(T.ceildiv(patches, rows), filters // columns) as (row, column):
            x, w = T.alloc_shared((rows, step), "float16"), T.alloc_shared((step, columns), "float16")
            y = T.alloc_fragment((rows, columns), "float32")
            T.clear(y)
            for k in T.Pipelined(T.ceildiv(depth, step) + spare_steps, num_stages=2):
                T.im2col(X, x, row, k, *geometry)
                T.copy(W[k * step, column * columns], w)
                T.gemm(x, w, y)
            T.copy(y, Y[row * rows, column * columns])

    return main


def convolved(x, w, geometry):
    size, stride, dilation, pad = geometry
    filters = w[: size * size * x.shape[-1]].float().view(size, size, x.shape[-1], -1).permute(3, 2, 0, 1)
    padded = functional.pad(x.float().permute(0, 3, 1, 2), (pad,) * 4)
    return functional.conv2d(padded, filters, None, stride, 0, dilation).permute(0, 2, 3, 1).flatten(0, 2)


def check(arch, image_shape, filters, geometry, **settings):
    main = convolution(image_shape, filters, geometry, **settings)
    x, w = (whole(*it.static_shape, dtype="float16") for it in main.params[:2])
    arch.run(main, x, w, y := poisoned(*main.params[2].static_shape))
    assert_equal(y, convolved(x, w, geometry))


@pytest.mark.parametrize(("channels", "geometry"), [(64, (3, 1, 1, 1)), (24, (3, 2, 2, 3)), (3, (2, 1, 1, 0))])
def test_im2col_makes_a_convolution(arch, channels, geometry):
    check(arch, (2, 7, 7, channels), 16, geometry)
    assert ("tl::im2col_load" in arch.source) == (arch.kernel.target.has_tma and channels == 64)


def test_tma_steps_across_images_and_taps_and_beyond_the_matrix(hopper):
    check(hopper, (5, 9, 12, 64), 16, (3, 2, 2, 3), tile=(64, 128, 16), spare_steps=1)
    assert hopper.source.count("tl::im2col_load") == 2


def test_two_blocks_each_load_half_of_the_patches(small):
    check(small, (3, 11, 10, 64), 64, (2, 1, 1, 0), tile=(128, 64, 32))
    assert "tl::im2col_multicast" in small.source


@pytest.mark.filterwarnings("ignore:X is empty")
@pytest.mark.parametrize("height", [4, 2])
def test_tma_takes_run_time_sizes_and_is_not_given_an_image_with_no_patch(hopper, height):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(X: T.Tensor((1, rows, 3, 16), "float16"), Y: T.Tensor((9, 8, 16), "float16")):
        with T.Kernel(1):
            x = T.alloc_shared((8, 16), "float16")
            if rows >= 3:
                for k in T.Pipelined(9, num_stages=2):
                    T.im2col(X, x, 0, k, 3, 1, 1, 0)
                    T.copy(x, Y[k, :, :])

    x, y = whole(1, height, 3, 16, dtype="float16"), whole(9, 8, 16, dtype="float16")
    expected = y.clone()
    if height >= 3:
        expected[:] = 0
        expected[:, 0], expected[:, 1] = x[0, :3].flatten(0, 1), x[0, 1:].flatten(0, 1)
    hopper.run(main, x, y)
    assert "tl::im2col_load" in hopper.source
    assert_equal(y, expected)


@pytest.mark.parametrize(
    ("image_shape", "geometry", "cause"),
    [
        ((1, 20, 20, 32), (3, 9, 1, 1), "stride must be at most 8"),
        ((1, 4, 4, 32), (1, 8, 1, 128), "corners"),
        ((1, 130, 130, 32), (2, 1, 129, 0), "corners"),
        ((1, 4, 4, 32), (2, 1, 256, 128), "span"),
        ((1, 4, 4, 48), (3, 1, 1, 1), "multiple of 32"),
    ],
)
def test_threads_copy_the_patches_that_tma_cannot(hopper, image_shape, geometry, cause):
    [launch] = hopper.compile(convolution(image_shape, 16, geometry)).program.launches
    assert "tl::im2col" not in hopper.source
    assert any(cause in it.reason for it in launch.remarks)


def test_im2col_pads_a_slice_without_bounds_checks(hopper):
    @T.prim_func
    def main(X: T.Tensor((2, 5, 4, 1)), Y: T.Tensor((16, 16))):
        with T.Kernel(1):
            tile = T.alloc_fragment((16, 16), "float32")
            T.c2d_im2col(X[1:, 1:4, :, :], tile, 0, 0, 3, 1, 1, 1)
            T.copy(tile, Y)

    x, y = whole(2, 5, 4, 1, low=1), poisoned(16, 16)
    hopper.run(main, x, y, pass_configs={pytile.PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True})
    patches = functional.unfold(x[1:, 1:4].permute(0, 3, 1, 2), 3, padding=1)[0].T
    assert_equal(y, functional.pad(patches, (0, 7, 0, 4)))
