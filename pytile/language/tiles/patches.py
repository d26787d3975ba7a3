"""Loads tiles of an image's patch matrix, which makes a convolution a gemm."""

from __future__ import annotations

from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir.expressions import ZERO, Buffer, Expr, Patches, all_of
from pytile.ir.statements import Parallel
from pytile.language.control.workers import held
from pytile.language.core.arrays import Array, static_shape
from pytile.language.core.hints import Hints, read_annotations
from pytile.language.core.operands import as_array
from pytile.language.core.thread_copies import guarded_load
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Value, condition, index, static_int
from pytile.language.core.views import Position
from pytile.language.tiles.moves import store_each


def im2col(
    img: Array,
    col: Array,
    nhw_step: Index,
    c_step: Index,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    annotations: Hints = None,
) -> None:
    """Fills `col` with one tile of the patch matrix of `img`, whose axes are (image, y, x, channel).

    The matrix has a row for each (image, output y, output x), and a column for each (kernel y, kernel x, channel).
    The two steps count tiles. Padding, and what lies beyond the matrix, is zero.
    """
    read_annotations(annotations)
    rows, columns = _tile_shape(as_array(img, "the image"), as_array(col, "the tile"))
    kernel, stride, dilation, pad = (static_int(n, "a convolution's setting") for n in (kernel, stride, dilation, pad))
    if min(kernel, stride, dilation) < 1:
        raise CompileError(
            "`kernel`, `stride` and `dilation` must be at least 1", "pass them in that order, and then `pad`"
        )
    _, height, width, channels = img.shape
    out_height, out_width = ((n + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for n in (height, width))
    if any(isinstance(n, int) and n < 1 for n in (out_height, out_width)):
        raise CompileError(
            f"a kernel of {kernel} with dilation {dilation} does not fit in an image of {height} x {width}",
            "pad the image more, or shrink the kernel",
        )
    first_row, first_column = held(nhw_step * rows), held(c_step * columns)

    def patch_element(position: Position) -> Expr:
        """One guarded load, with no names bound, which a pipeline can run ahead."""
        steps = dict(zip(col.region.axes, position, strict=True))
        i, j = (Value(steps.get(axis, ZERO)) for axis in col.axes)
        line, out_x = divmod(first_row + i, out_width)
        image, out_y = divmod(line, out_height)
        if isinstance(channels, int) and channels % columns == 0:  # a row of the tile is one run of one pixel
            tap, channel = first_column // channels, first_column % channels + j
        else:
            tap, channel = divmod(first_column + j, channels)
        y = out_y * stride + tap // kernel * dilation - pad
        x = out_x * stride + tap % kernel * dilation - pad
        # The tests are spelt out, as the padding must be zero even where bounds checks are turned off.
        inside = _within((image, y, x, tap), (*img.shape[:3], kernel * kernel))
        pixel = img.region.at(tuple(map(index, (image, y, x, channel))), img.axes)
        return guarded_load(img.region.buffer, pixel, inside, col.storage.dtype)

    store_each(col.region, patch_element)
    body, images = current().scope.body, img.region.buffer
    are_whole = img.region.is_whole and col.region.is_whole_matrix and isinstance(col.region.buffer, Buffer)
    if are_whole and isinstance(images, Buffer) and isinstance(loop := body[-1], Parallel):
        origin = index(first_row), index(first_column)
        body[-1] = replace(loop, patches=Patches(images, origin, col.region.extents, kernel, stride, dilation, pad))


c2d_im2col = im2col


def _tile_shape(img: Array, col: Array) -> tuple[int, ...]:
    if img.storage.scope != "global" or len(img.storage.shape) != 4 or len(img.shape) != 4:
        raise CompileError(
            f"the image must be a global tensor of four axes, but `{img.name}` is {img.storage.scope} "
            f"and has shape {img.shape}",
            "pass a tensor whose axes are (image, y, x, channel)",
        )
    if col.storage.scope not in ("shared", "fragment") or len(col.shape) != 2:
        raise CompileError(
            f"the tile must be shared or a fragment, of two axes, but `{col.name}` is {col.storage.scope} "
            f"and has shape {col.shape}",
            "pass a T.alloc_shared((rows, columns), dtype), or a slice such as `tiles[stage, :, :]`",
        )
    return static_shape(col, "the tile")


def _within(position: tuple[Index, ...], extents: tuple[Index, ...]) -> Expr:
    tests = [condition(test) for n, extent in zip(position, extents, strict=True) for test in (n >= 0, n < extent)]
    return all_of(*(test for test in tests if not current().facts.proves(test)))
