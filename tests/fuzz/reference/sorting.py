"""Sorts and selections, under their names in `T`."""

from functools import partial

import numpy as np

from .memory import View
from .numbers import exactly, require


def _first(find, src: View, dst: View, dim=-1) -> None:
    found = find(src.read(), dim, keepdims=True)
    require(dst.shape in (found.shape, found.squeeze(dim).shape), "the shapes do not match")
    dst.write(exactly(found.reshape(dst.shape).astype(float), dst.buffer.dtype))


def _topk(src: View, values: View, indices: View | None = None, dim=-1, largest=True) -> None:
    data = src.read()
    require(len(values.shape) == data.ndim and values.shape[dim] <= data.shape[dim], "the shapes do not match")
    order = np.argsort(-data if largest else data, dim, kind="stable").take(range(values.shape[dim]), dim)
    for dst, result in ((values, np.take_along_axis(data, order, dim)), (indices, order.astype(float))):
        if dst:
            require(dst.shape == result.shape, "the shapes do not match")
            dst.write(exactly(result, dst.buffer.dtype))


def _sort(src: View, values: View, indices: View | None = None, dim=-1, descending=False) -> None:
    require(src.shape == values.shape, "the shapes do not match")
    _topk(src, values, indices, dim, descending)


SORTS = {
    "reduce_argmax": partial(_first, np.argmax),
    "reduce_argmin": partial(_first, np.argmin),
    "topk": _topk,
    "sort": _sort,
}
