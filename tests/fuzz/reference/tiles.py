"""The tile operations, under their names in `T`."""

from dataclasses import replace
from functools import partial

import numpy as np

from .memory import Mode, View
from .numbers import INT32, DType, converted, exactly, require
from .sorting import SORTS

_PRIVACY = {"global": 0, "shared": 1, "fragment": 2}
_LARGEST_TF32 = 2**11
# Tensor cores keep fewer bits than float32 while they add, and far fewer for fp8.
_LARGEST_PRODUCT_SUM, _LARGEST_FP8_SUM = 2**22, 2**12


def _boxed(view: View, other: View) -> View:
    """A point is the origin of a box like the other operand, along its own last axes."""
    if view.axes:
        return view
    shift = len(view.origin) - len(other.origin)
    axes = tuple(axis + shift for axis in other.axes)
    require(axes and axes[0] >= 0, "a point has too few axes")
    return replace(view, axes=axes, shape=other.shape)


def copy(src: View, dst: View, mode: Mode = Mode.WRITE, **hints) -> None:
    src, dst = _boxed(src, dst), _boxed(dst, src)
    require(len(src.shape) == len(dst.shape), "the axes do not pair up")
    overlap = tuple(map(min, src.shape, dst.shape))
    if _PRIVACY[src.buffer.scope] >= _PRIVACY[dst.buffer.scope] or mode != Mode.WRITE:
        dst = replace(dst, shape=overlap)
    values = np.zeros(dst.shape)
    values[tuple(map(slice, overlap))] = replace(src, shape=overlap).read()
    dst.write(converted(values, src.buffer.dtype, dst.buffer.dtype), mode)


def im2col(image: View, tile: View, row: int, column: int, kernel: int, stride: int, dilation: int, pad: int) -> None:
    span = dilation * (kernel - 1) + 1
    padded = np.pad(image.read(), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    require(min(padded.shape[1:3]) >= span, "the kernel does not fit")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (span, span), (1, 2))
    patches = np.moveaxis(windows[:, ::stride, ::stride, :, ::dilation, ::dilation], 3, -1)
    matrix = patches.reshape(-1, kernel * kernel * image.shape[-1])
    i, j = np.indices(tile.shape) + np.reshape([row * tile.shape[0], column * tile.shape[1]], (2, 1, 1))
    inside = (i >= 0) & (i < matrix.shape[0]) & (j >= 0) & (j < matrix.shape[1])
    tile.write(np.where(inside, matrix[i * inside, j * inside], 0))


def fill(dst: View, value: float = 0) -> None:
    require(dst.axes, "a fill of a point")
    dst.write(exactly(np.float64(value), dst.buffer.dtype))


def gemm(a: View, b: View, c: View, transpose_A=False, transpose_B=False, clear_accum=False, policy=0) -> None:
    _multiply(_matrix(a, transpose_A), _matrix(b, transpose_B), a.buffer.dtype, c, clear_accum)


def gemm_sp(a, e, b, c, transpose_A=False, transpose_E=False, transpose_B=False, clear_accum=False, policy=0) -> None:
    """Each four bits of `e` give the places of two of four elements or, in float32, of the halves of one of two."""
    kept, words = _matrix(a, transpose_A), _matrix(e, transpose_E).astype(int)
    require(words.size, "the shapes do not match")
    groups = (words[..., None] >> np.arange(0, e.buffer.dtype.bits, 4) & 15).reshape(len(words), -1)
    groups[groups == 0] = 0b0100
    first, second = groups & 3, groups >> 2
    require(first < second, "the places do not rise")
    starts = np.arange(groups.shape[1])
    if a.buffer.dtype.bits == 32:
        places = starts * 2 + first // 2
    else:
        places = np.stack([starts * 4 + first, starts * 4 + second], -1).reshape(len(words), -1)
    require(places.shape == kept.shape, "the shapes do not match")
    dense = np.zeros((len(kept), 2 * kept.shape[1]))
    np.put_along_axis(dense, places, kept, 1)
    _multiply(dense, _matrix(b, transpose_B), a.buffer.dtype, c, clear_accum)


def _matrix(view: View, is_transposed: bool) -> np.ndarray:
    return view.read().T if is_transposed else view.read()


def _multiply(left: np.ndarray, right: np.ndarray, dtype: DType, c: View, clear_accum: bool) -> None:
    require(c.shape == (left.shape[0], right.shape[1]) and left.shape[1] == right.shape[0], "the shapes do not match")
    require(max(abs(left).max(), abs(right).max()) <= _LARGEST_TF32, "an operand would be rounded")
    old = 0 if clear_accum else c.read()
    is_fp8 = dtype.bits == 8 and c.buffer.dtype != INT32
    limit = min(c.buffer.dtype.exact_limit, _LARGEST_FP8_SUM if is_fp8 else _LARGEST_PRODUCT_SUM)
    require(abs(old) + abs(left) @ abs(right) <= limit, "a sum depends on order")
    c.write(old + left @ right)


def _require_exact_sums(values: np.ndarray, dim: int, *views: View) -> None:
    require(abs(values).sum(dim) <= min(view.buffer.dtype.exact_limit for view in views), "a sum depends on order")


def _reduce(fold: np.ufunc, of_magnitudes: bool, src: View, dst: View, dim=-1, clear=True) -> None:
    values = exactly(src.read(), dst.buffer.dtype)
    values = exactly(abs(values), dst.buffer.dtype) if of_magnitudes else values
    kept = values.sum(dim, keepdims=True)
    require(dst.shape in (kept.shape, kept.squeeze(dim).shape), "the shapes do not match")
    if not clear:
        values = np.concatenate([values, dst.read().reshape(kept.shape)], dim)
    if of_magnitudes:
        require(fold.reduce(values, dim) == fold.reduce(abs(values), dim), "the old value's sign matters")
    if fold is np.add:
        _require_exact_sums(values, dim, dst)
    dst.write(exactly(fold.reduce(values, dim).reshape(dst.shape), dst.buffer.dtype))


def _scan(fold: np.ufunc, src: View, dst: View | None = None, dim=0, reverse=False) -> None:
    dst = dst or src
    require(src.shape == dst.shape, "the shapes do not match")
    values = exactly(src.read(), dst.buffer.dtype)
    if fold is np.add:
        _require_exact_sums(values, dim, src, dst)
    dst.write(np.flip(fold.accumulate(np.flip(values, dim), dim), dim) if reverse else fold.accumulate(values, dim))


def _start_reducer(reducer: View) -> None:
    reducer.write(reducer.buffer.identity)


def _finalize_reducer(reducer: View, dst: View | None = None) -> None:
    values = reducer.buffer.data
    require(abs(values) < reducer.buffer.dtype.high if reducer.buffer.identity else True, "an identity is left")
    reducer.buffer.is_final = True
    if dst:
        copy(reducer, dst)


ATOMICS = {"atomic_add": Mode.ADD, "atomic_max": Mode.MAX, "atomic_min": Mode.MIN}
OPERATIONS = {
    **SORTS,
    "copy": copy,
    "im2col": im2col,
    "fill": fill,
    "clear": fill,
    "gemm": gemm,
    "gemm_sp": gemm_sp,
    "reducer_init": _start_reducer,
    "finalize_reducer": _finalize_reducer,
    "reduce_sum": partial(_reduce, np.add, False),
    "reduce_max": partial(_reduce, np.maximum, False),
    "reduce_min": partial(_reduce, np.minimum, False),
    "reduce_abssum": partial(_reduce, np.add, True),
    "reduce_absmax": partial(_reduce, np.maximum, True),
    "cumsum": partial(_scan, np.add),
    "cummax": partial(_scan, np.maximum),
}
