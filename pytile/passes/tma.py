"""Which parallel loops are copies of tiles, and which copies TMA can make."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from pytile.analysis.uniformity import Uniformity
from pytile.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32
from pytile.ir.effects import accesses, written
from pytile.ir.expressions import (
    ONE,
    ZERO,
    Buffer,
    Cast,
    Const,
    Expr,
    Load,
    Patches,
    Select,
    Var,
    View,
    as_index,
    cast,
    is_memory,
    product,
    static,
)
from pytile.ir.function import Kernel
from pytile.ir.remarks import SWITCHED_OFF
from pytile.ir.statements import Atomic, Copy, Invoke, Let, Parallel, Stmt, Store, TensorMap, TmaCopy
from pytile.ir.walk import loads, statements, substitute, variables
from pytile.layout import Swizzle
from pytile.layout.swizzle import SWIZZLE_ROWS, SWIZZLE_WIDTHS
from pytile.passes.im2col import against_im2col, im2col_mode
from pytile.passes.place import Place, Setting
from pytile.passes.remarks import against_crossing

GLOBAL_ALIGNMENT, SHARED_ALIGNMENT = 16, 128
_LONGEST_BOX, _MOST_AXES = 256, 5
CLUSTER_SIZE = 2  # of blocks that share loads by multicast


class Obstacle(Exception):
    """Why TMA would not do just what a copy means."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Obstacle(otherwise)


def forbid(obstacle: str | None) -> None:
    if obstacle:
        raise Obstacle(obstacle)


def sides(copy: Copy | TmaCopy) -> tuple[View, View]:
    """The one in global memory, and the one in shared memory."""
    return (copy.src, copy.dst) if copy.src.buffer.scope == "global" else (copy.dst, copy.src)


def _converts(copy: Copy | TmaCopy) -> bool:
    element = Load(copy.src.buffer, ())
    return cast(element, copy.dst.buffer.dtype) is not element


def tensor_map(copy: Copy, swizzle: Swizzle | None, place: Place) -> TensorMap:
    """For a copy that the compiler would give to TMA."""
    require(place.options.tma and copy.allow_tma, SWITCHED_OFF)
    require(place.options.aligned, "this variant takes tensors at any address")
    return describe(copy, swizzle, place)


def describe(copy: Copy | TmaCopy, swizzle: Swizzle | None, place: Place) -> TensorMap:
    tensor, tile = sides(copy)
    require(not _converts(copy), "it cannot convert")
    require(tile.buffer.dtype != BOOL, "it cannot take bools")
    is_fixed = all(isinstance(extent, Const) and extent.value > 0 for extent in tile.shape)
    require(is_fixed, "the shape must be constant")
    require(tensor.shape == tile.shape, "both sides must have one shape")
    if isinstance(tensor, Patches):
        return _im2col_map(tensor, tile, swizzle, place)
    _check_tensor(tensor, place)
    if tensor is copy.dst:
        # The GPU traps on a store that starts before the tensor, and clips rows only in whole chunks.
        row = place.facts.multiple(tensor.buffer.shape[-1]) * tensor.buffer.dtype.bytes
        require(row % GLOBAL_ALIGNMENT == 0, "a store needs rows of a multiple of 16 bytes")
        is_trusted = isinstance(copy, TmaCopy)
        require(
            is_trusted or all(place.facts.proves(at >= 0) for at in tensor.origin), "it may start before the tensor"
        )
    along = dict(zip(tensor.axes, _box(tile, swizzle, place), strict=True))
    box = tuple(along.get(axis, 1) for axis in range(len(tensor.extents)))
    return TensorMap(tensor.buffer, box, swizzle.width if swizzle else 0)


def _im2col_map(patches: Patches, tile: View, swizzle: Swizzle | None, place: Place) -> TensorMap:
    require(len(tile.shape) == 2, "it must load several pixels and channels")
    _check_tensor(View.whole(patches.buffer), place)
    rows, columns = _box(tile, swizzle, place)
    if cause := against_im2col(patches, columns, place.facts):
        raise Obstacle(cause)
    return TensorMap(patches.buffer, (1, 1, rows, columns), swizzle.width if swizzle else 0, im2col_mode(patches))


def _check_tensor(tensor: View, place: Place) -> None:
    facts, buffer, rank = place.facts, tensor.buffer, len(tensor.extents)
    require(not buffer.base, f"{buffer.name} is a view, and a tiled copy needs a parameter")
    require(rank <= _MOST_AXES, f"{buffer.name} has {rank} axes, and a tiled copy takes at most five")
    require(tensor.axes[-1:] == (rank - 1,), f"it must walk the last axis of {buffer.name}")
    require(facts.constant(buffer.pitches[-1]) == 1, f"the last axis of {buffer.name} must have a stride of 1")
    pitches = buffer.pitches[:-1]
    strides, start = (math.gcd(*map(facts.multiple, it)) * buffer.dtype.bytes for it in (pitches, tensor.origin[-1:]))
    require(strides % GLOBAL_ALIGNMENT == 0, f"the strides of {buffer.name} must provably be multiples of 16 bytes")
    require(start % GLOBAL_ALIGNMENT == 0, f"its start in a row of {buffer.name} must provably be on 16 bytes")
    longest = max((facts.bounds(it).high for it in buffer.shape if it.dtype != INT32), default=0)
    require(longest <= INT32.largest, "its coordinates must fit in 32 bits")
    require(all(facts.bounds(it).low >= 0 and facts.constant(it) != 0 for it in pitches), "strides must be positive")


def _box(tile: View, swizzle: Swizzle | None, place: Place) -> tuple[int, ...]:
    """A box must be contiguous in shared memory: whole rows, those of one swizzle atom, or a stretch of one row."""
    facts, rank, size = place.facts, len(tile.extents), tile.buffer.dtype.bytes
    shape = tuple(map(static, tile.shape))
    require(tile.axes in ((rank - 2, rank - 1), (rank - 1,)), f"it must walk the last axes of {tile.buffer.name}")
    if swizzle:
        atom = swizzle.width // size
        fits = len(shape) == 2 and math.gcd(shape[1], facts.multiple(tile.origin[-1])) % atom == 0
        fits = fits and math.gcd(shape[0], facts.multiple(tile.origin[-2])) % SWIZZLE_ROWS == 0
        require(fits, f"it must take {tile.buffer.name} in multiples of {SWIZZLE_ROWS} rows and {atom} columns")
        return max(n for n in range(SWIZZLE_ROWS, _LONGEST_BOX + 1, SWIZZLE_ROWS) if shape[0] % n == 0), atom
    aligned = math.gcd(tile.buffer.bytes, _start_multiple(tile, place)) % SHARED_ALIGNMENT == 0
    require(aligned, f"{tile.buffer.name} must start on 128 bytes")
    require(shape[-1] * size % GLOBAL_ALIGNMENT == 0, f"rows of {shape[-1] * size} bytes are no multiple of 16")
    require(tile.extents[-1] == tile.buffer.shape[-1] != ONE, f"it must take whole rows of {tile.buffer.name}")
    require(max(shape) <= _LONGEST_BOX, f"a side of the box has {max(shape)} elements, and may have at most 256")
    return shape


def _start_multiple(view: View, place: Place) -> int:
    """A number of bytes that divides the view's offset."""
    terms = zip(view.origin, view.buffer.pitches, strict=True)
    elements = math.gcd(*(place.facts.multiple(at) * place.facts.multiple(by) for at, by in terms))
    return elements * view.buffer.dtype.bytes


def check_bulk(copy: TmaCopy, swizzle: Swizzle | None, place: Place) -> None:
    """A bulk copy moves one run of bytes, and needs no descriptor. It has no bounds, so it must not pass a tensor's."""
    (tensor, tile), facts = sides(copy), place.facts
    require(not _converts(copy), "it cannot convert")
    require(not swizzle and all(_is_one_run(it, place) for it in (tensor, tile)), "both sides must be contiguous")
    counts = [facts.simplify(product(view.extents)) for view in (tensor, tile)]
    size = facts.multiple(counts[0]) * tile.buffer.dtype.bytes
    require(facts.constant(counts[0] - counts[1]) == 0, "both sides must provably have one size")
    require(size % GLOBAL_ALIGNMENT == 0, "it must move a multiple of 16 bytes")
    starts = [_start_multiple(view, place) for view in (tensor, tile) if not is_memory(view.buffer)]
    require(math.gcd(*starts) % GLOBAL_ALIGNMENT == 0, "both sides must provably start on 16 bytes")


def _is_one_run(view: View, place: Place) -> bool:
    axes, facts, pitches = view.axes, place.facts, view.buffer.pitches
    spans = [view.extents[axis] * pitches[axis] for axis in axes[1:]]
    return all(facts.constant(pitches[axis] - span) == 0 for axis, span in zip(axes, [*spans, ONE], strict=False))


def widest_swizzle(copy: TmaCopy, place: Place) -> tuple[Buffer, int]:
    """The most that the author's copy allows its tile; 0 for none."""
    tile = sides(copy)[1]
    for width in SWIZZLE_WIDTHS:
        with suppress(Obstacle):
            describe(copy, Swizzle(width), place)
            return tile.buffer.root, width
    return tile.buffer.root, 0


def loaded_tile(stmt: Stmt) -> Buffer | None:
    """The shared tile that a parallel loop fills from a tensor, if it does no more than that."""
    if not isinstance(stmt, Parallel) or not stmt.body or not all(isinstance(it, Let) for it in stmt.body[:-1]):
        return None
    if not isinstance(store := stmt.body[-1], Store) or store.buffer.scope != "shared":
        return None
    match store.value.value if stmt.is_copy and isinstance(store.value, Cast) else store.value:
        case Load(tensor) | Select(_, Load(tensor), _) if tensor.scope == "global":
            return store.buffer
    return None


def as_copy(loop: Parallel, place: Place, uniformity: Uniformity) -> Copy:
    """The two boxes of a loop that ends by storing, or adding, an element that it loads."""
    last = loop.body[-1]
    assert isinstance(last, Store | Atomic)
    require(not isinstance(last.value, Cast), "it cannot convert")
    if loop.patches:
        require(not any(map(uniformity.varies, loop.patches.origin)), "its place must be the same in every thread")
        return Copy(loop.patches, View.whole(last.buffer), loop.allow_tma, location=loop.location)
    if not isinstance(last.value, Load):
        raise Obstacle("the copy is masked, so some elements do not come from its source")
    src, dst = (walked_view(it.buffer, it.indices, loop, place, uniformity) for it in (last.value, last))
    return Copy(src, dst, loop.allow_tma, location=loop.location)


def walked_view(buffer: Buffer, at: tuple[Expr, ...], loop: Parallel, place: Place, uniformity: Uniformity) -> View:
    """The box that a loop's accesses cover. It must walk it element by element, in the same order of axes."""
    ahead = [(var, extent) for var, extent in zip(loop.vars, loop.extents, strict=True) if extent != ONE]
    values: dict[Var, Expr] = {}
    for let in (it for it in loop.body if isinstance(it, Let)):
        values[let.var] = substitute(let.value, values)
    facts, origin, extents = place.inside(loop)[0].facts, [], []
    for index in (facts.simplify(substitute(it, values)) for it in at):
        var, extent = ahead.pop(0) if ahead and ahead[0][0] in variables(index) else (ZERO, ONE)
        origin.append(facts.simplify(index - var))
        extents.append(extent)
    view = View(buffer, tuple(origin), tuple(extents))
    if table := next((it.buffer for it in loads(view) if variables(it).intersection(loop.vars)), None):
        raise Obstacle(f"it indexes {buffer.name} by the elements of {table.name}, and TMA takes only boxes")
    is_box = not ahead and variables(view).isdisjoint(loop.vars)
    require(is_box, f"it must walk a box of {buffer.name}, in the order of its axes")
    if changed := next((it.buffer for it in loads(view) if it.buffer.root in written(loop)), None):
        raise Obstacle(f"its place in {buffer.name} depends on {changed.name}, which it writes")
    # The language asks all threads to give T.copy the same operands.
    is_uniform = loop.is_copy or not any(map(uniformity.varies, origin))
    require(is_uniform, f"its place in {buffer.name} may differ between threads")
    return view


def half_of(copy: Copy, rank: Expr) -> Copy | None:
    """The upper or lower rows of a copy, which one block of a cluster loads for both."""
    if len(copy.dst.shape) != 2 or static(copy.dst.shape[0]) % (CLUSTER_SIZE * SWIZZLE_ROWS):
        return None
    rows = as_index(static(copy.dst.shape[0]) // CLUSTER_SIZE)

    def part(view: View) -> View:
        extents = tuple(rows if axis == view.axes[0] else extent for axis, extent in enumerate(view.extents))
        return replace(view, origin=view.at((rank * rows, ZERO)), extents=extents)

    return replace(copy, src=part(copy.src), dst=part(copy.dst))


def is_tma_addition(stmt: Stmt) -> bool:
    """Whether a TMA reduce could stand for many of these."""
    return isinstance(stmt, Atomic) and stmt.only_adds_to_tensor and stmt.buffer.dtype in (FLOAT16, BFLOAT16, FLOAT32)


def moves_a_tile_out(loop: Stmt) -> bool:
    """Whether it only copies, or adds, elements of shared memory to a tensor."""
    if not isinstance(loop, Parallel) or not all(isinstance(it, Let) for it in loop.body[:-1]):
        return False
    match loop.body[-1:]:
        case [Store(tensor, _, Load(tile) | Cast(Load(tile)))]:
            return (tile.scope, tensor.scope) == ("shared", "global")
        case [Atomic(value=Load(tile)) as atomic]:
            return tile.scope == "shared" and is_tma_addition(atomic)
    return False


def adds(loop: Stmt) -> bool:
    return isinstance(loop, Parallel) and isinstance(loop.body[-1], Atomic)


def _sums_floats(loop: Parallel) -> bool:
    """Unlike a counter, such a sum is no signal to another block."""
    return any(map(is_tma_addition, statements(loop.body)))


def against_late_stores(kernel: Kernel, setting: Setting) -> dict[Buffer, str]:
    """By tensor. A store may reach one late if nothing else uses it, and nothing can announce it to other blocks."""
    found = [access for access in accesses(*kernel.body) if access.buffer.scope == "global"]
    uses = Counter(access.buffer for access in found)
    imported = (it for it in statements(kernel.body) if isinstance(it, Invoke) and it.imported)
    sums = sum(isinstance(it, Parallel) and _sums_floats(it) for it in statements(kernel.body))
    if sum(access.mode == "atomic" and not access.by_proxy for access in found) > sums:
        return dict.fromkeys(uses, "a global atomic of the kernel might tell other blocks that the store is done")
    if cause := against_crossing(*imported):
        return dict.fromkeys(uses, cause)
    overlapping = {it: f"{it.name} may overlap another tensor" for it in setting.may_overlap}
    return overlapping | {it: f"another statement uses {it.name}" for it, count in uses.items() if count > 1}
