"""Widens the stores of a 16-bit result that goes straight from an accumulator to a tensor, such as a scatter of rows.

A lane holds pairs of neighbours, so each store would fill half a sector. The four lanes of a row first trade their
pairs, until each holds eight neighbours.
"""

from dataclasses import replace

from pytile.analysis.dependence import Dependences
from pytile.analysis.uniformity import Uniformity
from pytile.ir.effects import read
from pytile.ir.expressions import Address, Buffer, Load
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Gemm, If, Invoke, Let, Parallel, Stmt, Store
from pytile.ir.walk import cloned, substitute
from pytile.layout import Digit, Layout
from pytile.passes.alignment import WIDEST_ACCESS, alignment
from pytile.passes.build import temporary, without_unused_lets, zero
from pytile.passes.freedom import depends_on_threads, runs_in_any_thread
from pytile.passes.place import Place, Setting, contains, rewrite_kernel
from pytile.passes.tables import uses

# The lowest digits of an accumulator's layout, and what the trade makes of them.
_PAIRS, _EIGHTS = (Digit(2, 1, 1), Digit(2, 0, 8)), (Digit(8, 1, 1), Digit(2, 0, 8))
_LANES_OF_PAIRS, _LANES_OF_EIGHTS = Digit(4, 1, 2), Digit(4, 1, 8)


def widen_stores(kernel: Kernel, setting: Setting) -> Kernel:
    if not (setting.target.has_stmatrix and setting.options.wide_stores and contains(Gemm, kernel)):
        return kernel
    layouts, uniformity = dict(kernel.layouts), Uniformity(kernel)
    dependences = Dependences(kernel, setting.may_overlap)

    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, Parallel):
            return None
        store, traded = _only_store(loop.body), _traded(loop)
        if not (store and traded and loop.layout and _fills_vectors(store, loop, place)) or place.shares_warps:
            return (loop,)
        if depends_on_threads(loop, place, uniformity) or read(loop) & dependences.with_aliases([store.buffer.root]):
            return (loop,)
        pairs, eights = (temporary(store.buffer, "fragment", loop.extents, role=it) for it in ("pairs", "eights"))
        blank = replace(store, value=zero(store.buffer.dtype))
        if not runs_in_any_thread(replace(loop, body=_ending(loop.body, blank)), place, uniformity):
            return (loop,)  # a fragment decides where it goes
        layouts.update({pairs: loop.layout, eights: traded})
        held = Store(pairs, loop.vars, store.value, location=store.location)
        narrow = _ending(loop.body, held, otherwise=(replace(held, value=blank.value),))  # the trade reads them all
        wide = _ending(loop.body, replace(store, value=Load(eights, loop.vars)))
        return (
            replace(loop, body=narrow, overwrites=pairs),
            Invoke("trade_pairs", (Address(eights, ()), Address(pairs, ())), (traded.register_count,)),
            *cloned((replace(loop, body=wide, layout=traded),), {}),
        )

    return replace(rewrite_kernel(kernel, setting, change), layouts=layouts)


def _only_store(body: Block) -> Store | None:
    """One to a tensor, after nothing but names, and under any branches that have no other arm."""
    if not body or not all(isinstance(it, Let) for it in body[:-1]):
        return None
    match body[-1]:
        case If(_, then, ()):
            return _only_store(then)
        case Store(Buffer(scope="global") as tensor) as store if tensor.dtype.bits == 16:
            return store
    return None


def _ending(body: Block, store: Store, otherwise: Block = ()) -> Block:
    """With another store in place of its own, and `otherwise` wherever a branch skips that."""
    *lets, last = body
    if isinstance(last, If):
        last = replace(last, then=_ending(last.then, store, otherwise), otherwise=tuple(map(replace, otherwise)))
    return without_unused_lets((*lets, last if isinstance(last, If) else store))


def _traded(loop: Parallel) -> Layout | None:
    layout = loop.layout
    if not layout or len(layout.shape) != 2 or layout.replicas > 1 or not layout.live.all():
        return None
    match layout.threads, layout.registers:
        case (lanes, *threads), (first, second, Digit(count, 1, 8), *registers) if count % 4 == 0:
            if (lanes, (first, second)) == (_LANES_OF_PAIRS, _PAIRS):
                registers = [*_EIGHTS, *[Digit(count // 4, 1, 32)] * (count > 4), *registers]
                return Layout(layout.shape, (_LANES_OF_EIGHTS, *threads), tuple(registers))
    return None


def _fills_vectors(store: Store, loop: Parallel, place: Place) -> bool:
    column = loop.vars[1]
    use = next(it for it in uses(loop.body, place.inside(loop)[0]) if it.writes)
    start = tuple(substitute(it, {column: zero(column.dtype)}) for it in use.plain_indices)
    return use.walks_row(column) and alignment(store.buffer, start, False, place.knowing(use.facts)) >= WIDEST_ACCESS
