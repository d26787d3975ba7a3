"""Fixes how often each statement outside the parallel loops runs, before any layout is chosen.

Every thread runs it, except that one thread makes a store or an atomic that all would repeat on the same element.
"""

from enum import Flag, auto

from pytile.analysis.dependence import IN_MEMORY
from pytile.analysis.thread_sets import admitted, everyone
from pytile.analysis.uniformity import Uniformity, is_scalar
from pytile.ir.effects import written
from pytile.ir.expressions import Buffer, Load, Var, binary
from pytile.ir.function import Kernel
from pytile.ir.statements import Atomic, Block, Break, Continue, For, If, Let, Loop, Parallel, Split, Stmt, Store
from pytile.ir.walk import blocks, bound_by, jumps, loads, statements, variables
from pytile.passes.place import Place, Setting, rewrite_kernel


class _Source(Flag):
    """What a value may depend on."""

    NOTHING = 0
    THREAD = auto()
    FRAGMENT = auto()


_Variables = dict[Buffer, _Source]


def run_uniform_stores_once(kernel: Kernel, setting: Setting) -> Kernel:
    in_parallel = set(statements(tuple(it for it in statements(kernel.body) if isinstance(it, Parallel))))
    stores = (it for it in statements(kernel.body) if isinstance(it, Store | Atomic) and it not in in_parallel)
    if all(it.buffer.scope == "local" for it in stores):
        return kernel
    leaders = _Flow(kernel, setting).leaders

    def change(stmt: Stmt, place: Place) -> Block | None:
        if (leader := leaders.get(stmt)) is not None:
            return (If(binary("==", place.thread, leader), (stmt,)),)
        return (stmt,) if isinstance(stmt, Parallel) else None

    return rewrite_kernel(kernel, setting, change)


class _Flow:
    """Follows names and variables in the order of the statements, so that a variable's earlier uses do not count."""

    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self.leaders: dict[Stmt, int | None] = {}  # the one thread that runs each store or atomic, if only one does
        self._uniformity = Uniformity(kernel)
        self._names = {kernel.thread: _Source.THREAD}
        self._carried: dict[Stmt, _Variables] = {}  # into each loop's next iteration
        self._jumped: list[dict[type[Stmt], _Variables]] = []  # at the breaks and the continues of each open loop
        while True:
            before = dict(self._carried)
            self._walk(kernel.body, setting.enter(kernel), {}, everyone(kernel.threads))
            if before == self._carried:
                break

    def _walk(self, block: Block, place: Place, held: _Variables, threads: int) -> None:
        """`threads` has a bit for each that runs the block. It is 0 unless they are one unbroken range."""
        for stmt in block:
            source = self._source(stmt, held)
            match stmt:
                case Let(var) | Atomic("load", result=Var() as var):
                    self._names[var] = source
                case Store(buffer) if buffer.scope == "local":
                    is_whole = buffer.bytes == buffer.dtype.bytes and buffer is buffer.root
                    kept = _Source.NOTHING if is_whole else held.get(buffer.root, _Source.NOTHING)
                    held[buffer.root] = source | kept
                case Store() | Atomic(result=None):
                    is_once = threads and _Source.THREAD not in source and _is_for_the_block(stmt, source)
                    self.leaders[stmt] = max(place.first, (threads & -threads).bit_length() - 1) if is_once else None
                case Break() | Continue():
                    _merge(self._jumped[-1][type(stmt)], held)
                    held.clear()  # nothing flows on from here
                case _ if blocks(stmt) and not isinstance(stmt, Parallel):
                    self._walk_inside(stmt, place, held, source, threads)
                case _:
                    self._names.update(dict.fromkeys(bound_by(stmt), _Source.THREAD))
                    held.update({it: _Source.THREAD for it in written(stmt) if it.scope == "local"})
            place = place.after(stmt)

    def _walk_inside(self, stmt: Stmt, place: Place, held: _Variables, control: _Source, threads: int) -> None:
        """A variable depends on the condition or the extent, `control`, only once the statement has ended."""
        groups = [threads] * len(blocks(stmt))
        if isinstance(stmt, For | Loop):
            is_divergent = stmt in self._uniformity.divergent and jumps(*stmt.body)
            control |= _Source.THREAD if is_divergent else _Source.NOTHING
            groups = [0] if _Source.THREAD in control else groups
            _merge(held, self._carried.get(stmt, {}))
            self._jumped.append({Break: {}, Continue: {}})
        elif isinstance(stmt, Split):
            control = _Source.THREAD
        elif isinstance(stmt, If) and _Source.THREAD in control:
            condition = place.facts.expand(stmt.condition)
            taken, is_sure = admitted(condition, place.thread, place.block_threads, place.target.warp_size)
            own_threads = threads & everyone(place.threads) << place.first
            groups = [it if is_sure and _is_unbroken(it) else 0 for it in (own_threads & taken, own_threads & ~taken)]
        arms = [dict(held) for _ in groups]
        for arm, inside, own, group in zip(blocks(stmt), place.inside(stmt), arms, groups, strict=True):
            self._walk(arm, inside, own, group)
        if isinstance(stmt, If):  # every thread takes one of its arms
            held.clear()
        for own in arms:
            _merge(held, own)
        if isinstance(stmt, For | Loop):
            jumped = self._jumped.pop()
            _merge(held, jumped[Continue])
            self._carried[stmt] = dict(held)
            _merge(held, jumped[Break])
        _merge(held, {it.root: control for it in written(stmt) if it.scope == "local"})

    def _source(self, stmt: Stmt, held: _Variables) -> _Source:
        found = _Source.NOTHING
        for var in variables(stmt):
            found |= self._names.get(var, _Source.NOTHING)
        for buffer in (load.buffer.root for load in loads(stmt)):
            found |= held.get(buffer, _Source.NOTHING)
            if buffer.scope == "fragment":
                is_private = self._uniformity.varies(Load(buffer, ()))
                found |= _Source.THREAD if is_private else _Source.FRAGMENT
        return found


def _is_for_the_block(stmt: Store | Atomic, source: _Source) -> bool:
    if stmt.buffer.scope not in IN_MEMORY:
        return stmt.buffer.scope == "fragment" and not is_scalar(stmt.buffer)
    # Threads that update one element in step would all store the same value.
    updates = isinstance(stmt, Store) and any(it.buffer.root is stmt.buffer.root for it in loads(stmt))
    return updates or _Source.FRAGMENT in source or (isinstance(stmt, Atomic) and stmt.of_tile)


def _merge(held: _Variables, other: _Variables) -> None:
    held.update({buffer: source | held.get(buffer, _Source.NOTHING) for buffer, source in other.items()})


def _is_unbroken(threads: int) -> bool:
    return not threads & threads + (threads & -threads)
