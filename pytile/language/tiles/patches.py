"""Loads tiles of an image's patch matrix, which makes a convolution a gemm."""

from __future__ import annotations

from functools import reduce
from typing import Any

from pytile.errors import CompileError
from pytile.ir.expressions import as_index
from pytile.language.control import branches
from pytile.language.control.loops import Hints, distributed
from pytile.language.control.workers import held
from pytile.language.core.arrays import Array, Element, as_array, static_shape
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Value, condition, index, static_int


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
    with distributed([as_index(rows), as_index(columns)]) as counters:
        i, j = map(Value, counters)
        line, out_x = divmod(_named(first_row + i, "patch"), out_width)
        image, out_y = divmod(line, out_height)
        if isinstance(channels, int) and channels % columns == 0:  # a row of the tile is one run of one pixel
            tap, channel = first_column // channels, first_column % channels + j
        else:
            tap, channel = divmod(first_column + j, channels)
        tap, image = _named(tap, "tap"), _named(image, "image")
        y = _named(out_y * stride + tap // kernel * dilation - pad, "y")
        x = _named(out_x * stride + tap % kernel * dilation - pad, "x")
        # The tests are spelt out, as the padding must be zero even where bounds checks are turned off.
        inside = _within((image, y, x, tap), (*img.shape[:3], kernel * kernel))
        origin = map(Value, img.view.origin)
        pixel = tuple(
            index(n if img.is_whole else start + n) for start, n in zip(origin, (image, y, x, channel), strict=True)
        )
        col[i, j] = branches.Select(inside, Element(img.view.buffer, pixel), img.dtype(0))


c2d_im2col = im2col


def _tile_shape(img: Array, col: Array) -> tuple[int, ...]:
    if img.buffer.scope != "global" or len(img.buffer.shape) != 4 or len(img.shape) != 4:
        raise CompileError(
            f"the image must be a global tensor of four axes, but `{img.name}` is {img.buffer.scope} "
            f"and has shape {img.shape}",
            "pass a tensor whose axes are (image, y, x, channel)",
        )
    if col.buffer.scope not in ("shared", "fragment") or len(col.shape) != 2:
        raise CompileError(
            f"the tile must be shared or a fragment, of two axes, but `{col.name}` is {col.buffer.scope} "
            f"and has shape {col.shape}",
            "pass a T.alloc_shared((rows, columns), dtype), or a slice such as `tiles[stage, :, :]`",
        )
    return static_shape(col, "the tile")


def _named(value: Index, name: str) -> Any:
    return Value(current().let(index(value), name))


def _within(position: tuple[Value, ...], extents: tuple[Index, ...]) -> Any:
    tests = [test for n, extent in zip(position, extents, strict=True) for test in (n >= 0, n < extent)]
    open_tests = [test for test in tests if not current().facts.proves(condition(test))]
    return reduce(branches.And, open_tests) if open_tests else True
