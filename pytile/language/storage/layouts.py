"""Annotations that say how a buffer is laid out."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from pytile.errors import CompileError
from pytile.ir.expressions import Buffer
from pytile.language.core.arrays import Array
from pytile.language.core.intrinsics import PerKernel
from pytile.language.core.operands import as_array
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Scalar, Value, converted
from pytile.language.core.views import BufferView, Region, Storage, as_buffer, owner
from pytile.language.storage.layout_maps import Fragment, IndexFunction, Layout, require_shape
from pytile.language.storage.views import remap
from pytile.layout import Swizzle
from pytile.layout.fragment import Table
from pytile.layout.swizzle import SWIZZLE_ROWS, SWIZZLE_WIDTHS

_CHUNK_BYTES = 16


class _AnyLayout(Layout):
    """One whose places differ between compilers, so that no raw pointer may rely on them."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, lambda *at: at)

    def offsets(self) -> None:
        return None


_asked: PerKernel[dict[Storage, Layout]] = PerKernel(dict)  # of shared buffers and their views


def make_linear_layout(buffer: Array) -> Layout:
    """Row-major."""
    return Layout(as_array(buffer, "the subject of a layout").shape, lambda *at: at)


def make_swizzled_layout(buffer: Array, k_major: bool = True, allow_pad: bool = True) -> Layout:
    """A layout for a shared tile in which neither rows nor columns conflict on memory banks."""
    bits = as_array(buffer, "the subject of a layout").dtype.bits
    is_plain = bits == 16 or (k_major and bits in (8, 32))
    return _swizzled(buffer, (SWIZZLE_WIDTHS[:2] if allow_pad else SWIZZLE_WIDTHS) if is_plain else ())


def make_wgmma_swizzled_layout(buffer: Array, continuity: int | None = None, k_major: bool = True) -> Layout:
    """T.make_swizzled_layout, never padded."""
    is_whole_row = continuity in (None, as_array(buffer, "the subject of a layout").shape[-1])
    return make_swizzled_layout(buffer, k_major, allow_pad=False) if is_whole_row else _AnyLayout(buffer)


def make_volta_swizzled_layout(buffer: Array, is_a: bool = True, k_inner: bool = True) -> Layout:
    """Leaves the layout of a shared tile to the compiler."""
    return _AnyLayout(as_array(buffer, "the subject of a layout"))


def make_blockscaled_gemm_layout(C: Array, A: Array, transpose_A: bool = False) -> Layout:
    """Leaves the layout of an accumulator in tensor memory to the compiler."""
    return _AnyLayout(as_array(C, "the subject of a layout"))


def make_full_bank_swizzled_layout(buffer: Array) -> Layout:
    """The 128-byte swizzle of TMA and WGMMA."""
    return _swizzled(buffer, (128,))


def make_half_bank_swizzled_layout(buffer: Array) -> Layout:
    """The 64-byte swizzle of TMA and WGMMA."""
    return _swizzled(buffer, (64,))


def make_quarter_bank_swizzled_layout(buffer: Array) -> Layout:
    """The 32-byte swizzle of TMA and WGMMA."""
    return _swizzled(buffer, (32,))


def make_fully_replicated_layout_fragment(buffer: Array, threads: int) -> Fragment:
    """Every thread holds every element."""
    shape = as_array(buffer, "the subject of a layout").shape
    return Fragment(shape, forward_thread_fn=lambda *at: at[-1] if threads > 1 else 0, replicate=threads)


def make_gemm_fragment_8x8() -> Fragment:
    """An 8 x 8 tile as `ldmatrix` and `mma.sync` spread it over a warp: each lane has two neighbours in a row."""
    return Fragment((8, 8), lambda row, column: (row * 4 + column // 2, column % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    """The same, with two neighbours in a column."""
    return Fragment((8, 8), lambda row, column: (column * 4 + row // 2, row % 2))


def annotate_layout(layout_map: Mapping[Array, Layout | IndexFunction]) -> None:
    """Gives buffers their layouts. Indexing is unchanged.

    A global tensor's elements move in memory, and a fragment's go to the threads that its T.Fragment names. For a
    shared buffer it is a hint, unless the kernel takes a raw pointer into it.
    """
    for array, given in layout_map.items():
        buffer = as_array(array, "the subject of a layout").storage
        if not array.is_whole or not callable(given):
            raise CompileError(
                f"{array!r} cannot have the layout {given!r}", "give a whole buffer a T.Layout or a T.Fragment"
            )
        if isinstance(given, Fragment) and buffer.scope == "local":  # each thread holds all of it, whatever this says
            continue
        layout = given if isinstance(given, Layout) else Layout(array.shape, given)
        if isinstance(layout, Fragment) != (buffer.scope == "fragment") or buffer.scope == "local":
            raise CompileError(
                f"`{array.name}` is a {buffer.scope} buffer, which cannot have this {type(layout).__name__}",
                "a fragment takes a T.Fragment, and a shared or global buffer a T.Layout",
            )
        if isinstance(layout, Fragment):
            _fix(array, layout)
        elif buffer.scope == "global":
            _permute(array, layout)
        else:
            _ask(buffer, layout)


def annotate_safe_value(safe_value_map: Mapping[Array, Scalar]) -> None:
    """Says what this kernel's loads and copies give outside a global tensor, in place of 0."""
    trace, draft = current(), current().require_kernel()
    for array, value in safe_value_map.items():
        tensor = owner(as_array(array, "the subject of a safe value").storage)
        if tensor.scope != "global":
            continue
        safe = trace.pin(converted(value, array.storage.dtype), "safe")
        if tensor in draft.needs_early_safe_value or tensor in {it.root for it in draft.used}:
            safe = trace.facts.expand(safe)
            is_first = tensor not in draft.safe_values and tensor not in draft.needs_early_safe_value
            if not is_first or tensor.dtype.is_packed or not trace.is_known_at_launch(safe):
                raise CompileError(f"`{array.name}` is used before it has its safe value", "move this above the use")
            draft.late_safe_values.add(tensor)
        draft.safe_values[tensor] = safe


def annotate_l2_hit_ratio(l2_hit_ratio_map: Mapping[Array, float]) -> None:
    """A hint about the cache, which is not used."""


def annotate_min_blocks_per_sm(n: int) -> None:
    """A hint about registers, which is not used."""


def _fix(array: Array, layout: Fragment) -> None:
    draft = current().require_kernel()
    if isinstance(array.storage, BufferView):
        raise CompileError(f"`{array.name}` is a view, so it has no layout of its own", "annotate what it shows")
    draft.layouts[array.storage] = layout, current().location


def _permute(array: Array, layout: Layout) -> None:
    require_shape(layout, array.shape)
    if isinstance(layout, _AnyLayout):
        raise CompileError(f"this swizzle has no fixed meaning for the tensor `{array.name}`", "write it as a T.Layout")
    array.region = Array(Region.whole(array.storage)).region  # a later kernel may repeat the annotation
    remap(array, layout)


def _ask(shared: Storage, layout: Layout) -> None:
    draft, buffer = current().require_kernel(), as_buffer(owner(shared))
    _asked()[shared] = layout
    draft.on_exposure[buffer] = partial(_honour, buffer)
    if buffer in draft.exposed:
        _honour(buffer)


def _honour(buffer: Buffer) -> None:
    asked = {view: layout for view, layout in _asked().items() if owner(view) is buffer}
    for view, layout in asked.items():
        offsets = layout.offsets()
        if offsets is not None and np.array_equal(offsets, np.arange(len(offsets))):
            continue
        widths = SWIZZLE_WIDTHS if view is buffer and offsets is not None else ()
        width = next((it for it in widths if _is_swizzle(offsets, Array(Region.whole(buffer)), it)), None)
        if width is None:
            raise CompileError(
                f"a raw pointer shows the layout of `{buffer.name}`, which is not row-major or a standard swizzle",
                "leave the layout out or use T.make_full_bank_swizzled_layout, or compute the places in the indices",
            )
        current().require_kernel().swizzles[buffer] = Swizzle(width)


def _is_swizzle(offsets: Table | None, array: Array, width: int) -> bool:
    swizzled = _swizzled(array, (width,)).offsets()
    return offsets is not None and swizzled is not None and np.array_equal(offsets, swizzled)


def _swizzled(array: Array, widths: tuple[int, ...]) -> Layout:
    """By the first of `widths` that fits, as pytile.layout.Swizzle describes."""
    *_, rows, columns = (1, 1, *as_array(array, "the subject of a layout").shape)
    item = array.dtype.bits // 8
    if not item or isinstance(rows, Value) or isinstance(columns, Value) or rows % SWIZZLE_ROWS:
        return _AnyLayout(array)
    if (width := next((it for it in widths if columns * item % it == 0), None)) is None:
        return _AnyLayout(array)

    def place(*at: Index) -> list[Index]:
        *outer, row, column = at
        twist = row % SWIZZLE_ROWS * width // SWIZZLE_WIDTHS[0] * (_CHUNK_BYTES // item)
        return [*outer, column // (width // item), row, column % (width // item) ^ twist]

    return Layout(array.shape, place)
