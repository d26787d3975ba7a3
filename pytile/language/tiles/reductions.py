"""Reductions and scans."""

from __future__ import annotations

import math
from itertools import zip_longest
from typing import Literal, get_args

from pytile.errors import CompileError
from pytile.ir.dtypes import FLOAT32, INT32
from pytile.ir.expressions import ONE, ZERO, Const
from pytile.ir.statements import Reduce, ReduceOp, Scan
from pytile.language.control.branches import if_then_else
from pytile.language.control.loops import distributed
from pytile.language.core.arrays import Array, Element, static_shape
from pytile.language.core.guards import require
from pytile.language.core.hints import Hints, read_annotations
from pytile.language.core.operands import as_array, as_place, as_source, in_place, new_result
from pytile.language.core.promotion import operate
from pytile.language.core.serial_loops import each_position
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import current, warn
from pytile.language.core.values import Scalar, Value, index, static_int
from pytile.language.core.views import Region, as_buffer, owner
from pytile.language.scalars import maths
from pytile.language.storage.allocation import scratch
from pytile.language.tiles.copies import copy, fill
from pytile.language.tiles.reducers import COMBINERS, identity
from pytile.language.tiles.staging import copied, ordinary

_KINDS = (*get_args(ReduceOp), "abssum")
Output = Tile | Element | None


def reduce(
    buffer: Tile,
    out: Output,
    reduce_type: ReduceOp | Literal["abssum"],
    dim: int,
    clear: bool,
    batch: int = 1,
    annotations: Hints = None,
) -> Array:
    """Reduces along `dim`, in the dtype of `out`, whose shape has that axis removed or set to 1.

    Without `clear`, the old `out` is folded in too. With no `out`, it returns a new one. `batch` is a hint.
    """
    buffer, dim = as_array(as_source(buffer), "the input of a reduction"), _one_axis(dim)
    if buffer.storage.scope == "global":
        buffer = as_source(buffer.expression())
    out = whole = _new_output(buffer, reduce_type, dim, clear) if out is None else as_output(out)
    keeps_nan = bool(read_annotations(annotations).get("nan_propagate"))
    given, result = buffer.storage.dtype, out.storage.dtype
    if reduce_type not in _KINDS:
        raise CompileError(f"there is no reduction {reduce_type!r}", f"choose from {', '.join(_KINDS)}")
    if reduce_type.startswith("bit") and (given.is_float or result.is_float):
        raise CompileError(
            f"a bitwise reduction cannot go from {given} to {result}", "use integers or bools, or T.view the floats"
        )
    buffer, out = _as_counted(buffer, out, dim)
    if reduce_type == "abssum":
        _reduce("sum", _magnitudes(buffer, out), out, dim, clear)
    elif reduce_type == "absmax" and result.kind == "uint":  # converting first would lose the sign
        _reduce("max", _magnitudes(buffer, out), out, dim, clear)
    else:
        _reduce(reduce_type, buffer, out, dim, clear, keeps_nan and reduce_type in ("max", "min", "absmax"))
    return whole


def _new_output(src: Array, kind: str, dim: int, clear: bool) -> Array:
    """Sums have at least 32 bits."""
    if not clear:
        raise CompileError("`clear=False` folds in the old `out`, but there is none", "pass `out`")
    removed, kept = _results(static_shape(src, "the input of a reduction"), axis_of(dim, src))
    dtype = src.storage.dtype
    if kind.endswith("sum") and dtype.bits < INT32.bits:
        dtype = FLOAT32 if dtype.is_float else INT32
    return new_result(kind, removed or kept, dtype, "local" if src.storage.scope == "local" else "fragment")


def reduce_sum(
    buffer: Tile, out: Output = None, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Hints = None
) -> Array:
    """T.reduce, for the sum."""
    return reduce(buffer, out, "sum", dim, clear, batch, annotations)


def reduce_max(
    buffer: Tile,
    out: Output = None,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Hints = None,
) -> Array:
    """T.reduce, for the largest element. It skips NaN unless `nan_propagate`."""
    return reduce(buffer, out, "max", dim, clear, batch, {"nan_propagate": nan_propagate, **(annotations or {})})


def reduce_min(
    buffer: Tile,
    out: Output = None,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Hints = None,
) -> Array:
    """T.reduce, for the smallest element. It skips NaN unless `nan_propagate`."""
    return reduce(buffer, out, "min", dim, clear, batch, {"nan_propagate": nan_propagate, **(annotations or {})})


def reduce_absmax(
    buffer: Tile,
    out: Output = None,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Hints = None,
) -> Array:
    """T.reduce, for the largest magnitude. It skips NaN unless `nan_propagate`."""
    return reduce(buffer, out, "absmax", dim, clear, batch, {"nan_propagate": nan_propagate, **(annotations or {})})


def reduce_abssum(buffer: Tile, out: Output = None, dim: int = -1, batch: int = 1, annotations: Hints = None) -> Array:
    """T.reduce, for the sum of magnitudes."""
    return reduce(buffer, out, "abssum", dim, True, batch, annotations)


def reduce_bitand(
    buffer: Tile, out: Output = None, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Hints = None
) -> Array:
    """T.reduce, for the `&` of integers or bools."""
    return reduce(buffer, out, "bitand", dim, clear, batch, annotations)


def reduce_bitor(
    buffer: Tile, out: Output = None, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Hints = None
) -> Array:
    """T.reduce, for the `|` of integers or bools."""
    return reduce(buffer, out, "bitor", dim, clear, batch, annotations)


def reduce_bitxor(
    buffer: Tile, out: Output = None, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Hints = None
) -> Array:
    """T.reduce, for the `^` of integers or bools."""
    return reduce(buffer, out, "bitxor", dim, clear, batch, annotations)


def _as_counted(src: Array, dst: Array, dim: int) -> tuple[Array, Array]:
    """The operands, with the axes that `dim` counts.

    In `tile[stage, :, :]`, TileLang counts the indexed axis too. That reading is taken if only it fits the output.
    """
    whole_src, whole_dst = (it if it.is_whole else Array(it.region, tuple(range(len(it.region)))) for it in (src, dst))
    in_slice, in_buffer = _reduced_axis(src, dst, dim), _reduced_axis(whole_src, whole_dst, dim)
    if in_slice is None and in_buffer is not None:
        return whole_src, whole_dst
    if in_buffer not in (None, in_slice):
        warn(
            f"dim={dim} is counted among the sliced axes, so this reduces axis {in_slice} of `{src.name}`, where "
            f"TileLang reduces axis {in_buffer}. A slice such as `k : k + 1` in place of an index means one thing",
            current().location,
        )
    return src, dst


def _reduced_axis(src: Array, dst: Array, dim: int) -> int | None:
    """The buffer's axis that `dim` means, if reducing it gives the output's shape."""
    shape = static_shape(src, "the input of a reduction")
    if not -len(shape) <= dim < len(shape):
        return None
    fits = static_shape(dst, "the output of a reduction") in _results(shape, dim % len(shape))
    return src.axes[dim] if fits else None


def _results(shape: tuple[int, ...], axis: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape with that axis removed, and with it set to 1."""
    return shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :])


def _magnitudes(src: Array, dst: Array) -> Array:
    """In the output's dtype, since an integer's own cannot hold that of its least value."""
    is_local = as_array(src, "the input of a reduction").storage.scope == "local"
    shape, dtype = static_shape(src, "the input of a reduction"), as_array(dst, "the output of a reduction").dtype
    sizes = scratch("magnitudes", shape, dtype, "local" if is_local else "local.fragment")
    with (each_position if is_local else distributed)(sizes.region.extents) as position:
        at = tuple(map(Value, position))
        is_signed_integer = src.storage.dtype.kind == "int"
        sizes[at] = if_then_else(src[at] < 0, -dtype(src[at]), dtype(src[at])) if is_signed_integer else abs(src[at])
    return sizes


def _one_axis(dim: object) -> int:
    if dim is None or isinstance(dim, tuple | list):
        raise CompileError(
            f"`dim` must be one axis, not {dim}", "take one axis at a time, as in `T.reduce_sum(T.reduce_sum(tile))`"
        )
    return static_int(dim, "`dim`")


def axis_of(dim: int, array: Array) -> int:
    rank, axis = len(array.shape), _one_axis(dim)
    if not -rank <= axis < rank:
        raise CompileError(f"`{array.name}` has shape {array.shape}, so no axis {axis}", f"pass a `dim` below {rank}")
    return axis % rank


def as_output(out: Tile | Element) -> Array:
    if isinstance(out, int):
        raise CompileError(f"a reduction's second argument is its output, not {out}", f"name the axis: `dim={out}`")
    if isinstance(out := as_place(out), Element):  # such as a variable
        return Array(Region(out.storage, out.position, (ONE,) * len(out.position)), axes=())
    return as_array(out, "the output of a reduction")


def check_reduced_shape(shape: tuple[int, ...], axis: int, dst: Array) -> None:
    removed, kept = _results(shape, axis)
    if (found := static_shape(dst, "the output of a reduction")) not in (removed, kept):
        raise CompileError(
            f"reducing axis {axis} of {shape} gives shape {removed or kept}, but `{dst.name}` has shape {found}",
            f"check `dim`, or allocate the output with shape {removed or kept}",
        )


def _reduce(op: ReduceOp, src: Array, dst: Array, dim: int, clear: bool, keeps_nan: bool = False) -> None:
    axis = axis_of(dim, src)
    check_reduced_shape(static_shape(src, "the input of a reduction"), axis, dst)
    scopes = {src.storage.scope, dst.storage.scope}
    if scopes == {"local"}:
        _reduce_in_each_thread(op, src, dst, axis, clear, keeps_nan)
    elif not scopes <= {"shared", "fragment"}:
        raise CompileError(
            f"a reduction cannot go from {src.storage.scope} `{src.name}` to {dst.storage.scope} `{dst.name}`",
            "T.copy the data to a fragment or a shared buffer first",
        )
    elif keeps_nan and src.dtype.is_float and dst.dtype.is_float:
        _reduce_keeping_nan(op, src, dst, axis, clear)
    else:
        source = _staged(src, is_read=True) if src.is_sliced else src
        target = _staged(dst, is_read=not clear) if dst.is_sliced else dst
        current().emit(Reduce(op, as_buffer(source.storage), as_buffer(target.storage), axis, bool(clear)))
        if target is not dst:
            copy(target, dst)


def _staged(part: Array, is_read: bool) -> Array:
    whole = scratch(f"{part.name}_part", part.shape, part.dtype, "local.fragment")
    if is_read:
        copy(part, whole)
    return whole


def _reduce_keeping_nan(op: ReduceOp, src: Array, dst: Array, axis: int, clear: bool) -> None:
    each, found = (scratch("is_nan", side.shape, INT32, "local.fragment") for side in (src, dst))
    for flags, values in [(each, src)] if clear else [(each, src), (found, dst)]:
        with distributed(flags.region.extents) as position:
            at = tuple(map(Value, position))
            flags[at] = maths.isnan(values[at])
    _reduce("max", each, found, axis, clear)
    _reduce(op, src, dst, axis, clear)
    with distributed(found.region.extents) as position:
        at = tuple(map(Value, position))
        dst[at] = if_then_else(found[at], dst.dtype(math.nan), dst[at])


def _reduce_in_each_thread(op: ReduceOp, src: Array, dst: Array, axis: int, clear: bool, keeps_nan: bool) -> None:
    dtype = dst.dtype
    if owner(src.storage) is owner(dst.storage):  # the totals would overwrite what is yet to be read
        src = copied(src, src.storage.dtype, "local")
    if clear:
        fill(dst, identity(op, dst.storage.dtype))
    with each_position(tuple(map(index, src.shape))) as position:
        at = tuple(map(Value, position))
        total = dst[(*at[:axis], *[0] * (len(dst.shape) == len(at)), *at[axis + 1 :])]
        item = abs(dtype(src[at])) if op == "absmax" else dtype(src[at])
        folded = COMBINERS[op.removeprefix("abs")](total, item)
        if keeps_nan:
            folded = if_then_else(maths.isnan(total) | maths.isnan(item), total + item, folded)
        total.store(folded)


def cumsum(src: Tile, dst: Tile | None = None, dim: int = 0, reverse: bool = False, annotations: Hints = None) -> None:
    """Inclusive running sums along `dim` of a 1-D or 2-D shared buffer or fragment, in place without `dst`.

    With `reverse`, each element becomes the sum of itself and all that follow it.
    """
    read_annotations(annotations)
    _scan("sum", as_source(src), in_place(src, "T.cumsum", "dst") if dst is None else dst, dim, reverse)


def cummax(src: Tile, dst: Tile | None = None, dim: int = 0, reverse: bool = False, annotations: Hints = None) -> None:
    """Like T.cumsum, for the running maximum."""
    read_annotations(annotations)
    _scan("max", as_source(src), in_place(src, "T.cummax", "dst") if dst is None else dst, dim, reverse)


def _scan(op: Literal["sum", "max"], src: Array, dst: Tile, dim: int, reverse: bool) -> None:
    src, dst = (as_array(side, "an operand of a scan") for side in (src, dst))
    scopes = [side.storage.scope for side in (src, dst)]
    if scopes[0] not in ("shared", "fragment"):
        raise CompileError(
            f"a scan works in shared memory or fragments, but `{src.name}` is {scopes[0]}",
            "T.copy the data to a shared buffer first",
        )
    mismatch, is_static = f"a scan of shape {src.shape} cannot fill {dst.shape}", True
    for given, room in zip_longest(src.region.shape, dst.region.shape):
        is_static &= isinstance(given, Const) and isinstance(room, Const)
        if given is None or room is None or (is_static and given != room):
            raise CompileError(mismatch, "give both operands the same shape")
        require(operate("==", given, room), mismatch)
    if len(src.region.shape) > 2:
        raise CompileError(
            f"a scan has one or two axes, not the shape {src.shape}", "scan one slice at a time, in a loop"
        )
    # For `tile[row, :]`, the axis may be counted in the slice, as 0, or in the buffer, as 1.
    counts_in_buffer = len(src.axes) <= static_int(dim, "`dim`") < len(src.region.extents)
    axis = dim if counts_in_buffer else src.axes[axis_of(dim, src)]
    if axis not in src.region.axes or ZERO in src.region.extents:
        if src.region != dst.region:
            copy(src, dst)
        return
    if not is_static or scopes[1] not in ("shared", "fragment"):
        held = _padded(src, identity(op, src.storage.dtype), is_static)
        _scan(op, held, held, src.region.axes.index(axis), reverse)
        copy(held, dst)
        return
    target = ordinary(dst)
    source = target if src.region == dst.region else ordinary(src)
    if source.region != target.region and source.storage is target.storage:  # a copy takes care of any overlap
        copy(source, target)
        source = target
    current().emit(
        Scan(op, source.region.in_buffer(), target.region.in_buffer(), src.region.axes.index(axis), bool(reverse))
    )
    if target is not dst:
        copy(target, dst)


def _padded(part: Array, padding: Scalar, is_static: bool) -> Array:
    """A copy in shared memory, as long as the slice can be."""
    region, facts = part.region, current().facts
    sizes = [(facts.bounds(region.extents[axis]).high, region.buffer.static_shape[axis]) for axis in region.axes]
    held = scratch(f"{part.name}_held", [int(max(min(it), 2)) for it in sizes], part.dtype, "shared")
    if not is_static:
        fill(held, padding)
    copy(part, held)
    return held
