"""Passes a loop's stores through shared memory, where each instruction would write only parts of sectors.

    for i in Parallel(n): for j in range(3): Y[row, i * 3 + j] = ...
    T.copy(fragment, Y[row, :])  # with rows of 8191 halves

L2 takes as long over a part of a sector as over a whole one. If the loop fills a box of its tensor, it fills a shared
tile instead, and a coalesced copy follows. An unaligned row is as far out of line there, so `align_rows` peels it.
"""

import math
from dataclasses import replace
from functools import cache

from pytile.analysis.dependence import waits_for_other_blocks
from pytile.analysis.uniformity import Uniformity
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import INT32
from pytile.ir.effects import accesses, touched
from pytile.ir.expressions import ONE, ZERO, Const, Expr, Load, Var, cast, is_memory, static
from pytile.ir.function import Kernel
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Block, For, Gemm, Let, Parallel, Stmt, Store
from pytile.ir.walk import bound_by, jumps, loads, statements, variables
from pytile.layout.fragment import coalesced
from pytile.passes import remarks
from pytile.passes.alignment import WIDEST_ACCESS, alignment, distance_to_aligned, misalignment
from pytile.passes.build import Position, parallel, temporary
from pytile.passes.freedom import keeps_its_layout
from pytile.passes.place import Place, Setting, rewrite_kernel, visit

_SHORTEST_ROW, _SMALLEST_TILE = 128, 4096  # bytes; less is not worth a barrier
_WORD = 4  # bytes; stores of as many are little slower for being out of line
_BYTES_FOR_A_THREAD = 160  # of shared memory, which leaves an SM most of its threads

Extents = dict[Var, int]


def coalesce_stores(kernel: Kernel, setting: Setting) -> Kernel:
    is_scheduled = any(isinstance(it, Gemm) or (isinstance(it, For) and it.stages) for it in statements(kernel.body))
    if is_scheduled or not setting.options.barriers:  # its shared memory is spoken for
        return kernel
    if waits_for_other_blocks(*kernel.body):  # with more shared memory, the awaited block may find no room to start
        return kernel
    room = min(kernel.threads * _BYTES_FOR_A_THREAD, setting.target.shared_bytes // 2)
    room -= sum(it.bytes for it in touched(*kernel.body) if it.scope == "shared")
    uniformity = cache(lambda: Uniformity(kernel))

    def change(loop: Stmt, place: Place) -> Block | None:
        nonlocal room
        if not isinstance(loop, Parallel):
            return None
        if place.threads < place.block_threads:  # a thread range may have no barrier to spare, or none at all
            return (loop,)
        if not (found := _last_store(loop, place)):
            return (loop,)
        store, extents, there = found
        size = math.prod(extents.values()) * store.buffer.dtype.bytes
        if not _SMALLEST_TILE <= size <= room or not (box := _box(loop, store, extents, there)):
            return (loop,)
        origin, offsets = box
        skew = _skew(loop, store, origin, offsets, place)
        if skew is None and not _is_scattered(loop, offsets[-1], extents, store.buffer.dtype.bytes):
            return (loop,)
        if any(uniformity().varies(it) for it in origin):
            return (loop,)
        if not setting.options.store_staging:
            remarks.declined(Optimization.STORE_STAGING, store.location, SWITCHED_OFF)
            return (loop,)
        remarks.applied(Optimization.STORE_STAGING, store.location, "the stores are coalesced through shared memory")
        room -= size
        return _through_tile(loop, store, origin, offsets, extents, skew, place)

    return rewrite_kernel(kernel, setting, change)


def _last_store(loop: Parallel, place: Place) -> tuple[Store, Extents, Place] | None:
    """A store that ends every iteration, and is the loop's only access to its tensor; and the loops around it."""
    extents = dict(zip(loop.vars, map(static, loop.extents), strict=True))
    store = loop.body[-1] if loop.body and not jumps(*loop.body) else None
    while isinstance(store, For) and isinstance(store.extent, Const) and len(store.body) == 1:
        extents[store.var], store = static(store.extent), store.body[0]
    if not isinstance(store, Store) or (tensor := store.buffer).scope != "global" or tensor.dtype.bits < 8:
        return None
    used = [it.buffer for it in accesses(loop) if not it.whole]
    if tensor.root in place.may_overlap or any(map(is_memory, used)) or used.count(tensor.root) != 1:
        return None
    there = next(inside for stmt, inside in visit((loop,), place) if stmt is store)
    return (store, {var: n for var, n in extents.items() if n > 1}, there) if store.indices else None


def _box(loop: Parallel, store: Store, extents: Extents, place: Place) -> tuple[Position, list[Sum]] | None:
    """The first element, and each index's distance from it, if the iterations store each element of a box once."""
    inner = {var for stmt in statements((loop,)) for var in bound_by(stmt)}
    origin, offsets = [], []
    for index in store.indices:
        form = place.facts.linear(place.facts.expand(index))
        offset = Sum({var: form.terms[var] for var in extents if var in form.terms})
        first, stride = (form - offset).build(index.dtype), 1
        if loads(first) or variables(first) & inner:
            return None
        for var, step in sorted(offset.terms.items(), key=lambda term: term[1]):
            if step != stride:
                return None
            stride *= extents[var]  # type: ignore[index]
        origin.append(first)
        offsets.append(offset)
    is_each_on_one_axis = all(sum(var in it.terms for it in offsets) == 1 for var in extents)
    return (tuple(origin), offsets) if is_each_on_one_axis else None


def _length(offset: Sum, extents: Extents) -> int:
    return math.prod(n for var, n in extents.items() if var in offset.terms)


def _is_scattered(loop: Parallel, column: Sum, extents: Extents, element_bytes: int) -> bool:
    """Whether the neighbouring elements that one thread stores are no single vector."""
    assert loop.layout
    own = {var: n for var, n in extents.items() if var not in loop.vars}
    own |= {loop.vars[it.axis]: it.extent for it in loop.layout.registers if it.stride == 1}
    run = 1
    for var, step in sorted(column.terms.items(), key=lambda term: term[1]):
        run *= own.get(var, 1) if step == run else 1  # type: ignore[call-overload]
    return WIDEST_ACCESS % (run * element_bytes) != 0 and _length(column, extents) * element_bytes >= _SHORTEST_ROW


def _skew(loop: Parallel, store: Store, origin: Position, offsets: list[Sum], place: Place) -> Expr | None:
    """How many elements the box is out of line, if it is one row and a fragment keeps the loop from being peeled."""
    tensor = store.buffer
    if not (place.options.aligned and keeps_its_layout(loop)) or any(it.terms for it in offsets[:-1]):
        return None
    if tensor.pitches[-1] != ONE or alignment(tensor, origin, False, place) >= _WORD:
        return None
    width = WIDEST_ACCESS // tensor.dtype.bytes
    rest = misalignment(tensor, origin, width, place.facts)
    return place.facts.simplify(distance_to_aligned({factors: width - c for factors, c in rest.items()}, width))


def _through_tile(
    loop: Parallel,
    store: Store,
    origin: Position,
    offsets: list[Sum],
    extents: Extents,
    skew: Expr | None,
    place: Place,
) -> Block:
    tensor, shape = store.buffer, tuple(_length(it, extents) for it in offsets)
    lets = () if skew is None else (Let(Var("skew"), skew),)
    tile = temporary(tensor, "shared", (*shape[:-1], shape[-1] + len(lets) * WIDEST_ACCESS // tensor.dtype.bytes))

    def in_tile(at: Position) -> Position:
        return (*at[:-1], at[-1] + lets[0].var) if lets else at

    def ending(block: Block) -> Block:
        if isinstance(last := block[-1], For):
            return *block[:-1], replace(last, body=ending(last.body))
        return *block[:-1], replace(store, buffer=tile, indices=in_tile(tuple(it.build(INT32) for it in offsets)))

    def in_tensor(at: Position) -> Position:
        return tuple(first + cast(it, first.dtype) for first, it in zip(origin, at, strict=True))

    copy = parallel(shape, lambda at: (replace(store, indices=in_tensor(at), value=Load(tile, in_tile(at))),))
    row = in_tensor((*copy.vars[:-1], ZERO))
    widest = alignment(tensor, row, False, place.inside(copy)[0]) // tensor.dtype.bytes
    copy = replace(copy, layout=coalesced(shape, place.threads, max(1, widest)), allow_tma=loop.allow_tma)
    return *lets, replace(loop, body=ending(loop.body), overwrites=tile, is_copy=False), copy
