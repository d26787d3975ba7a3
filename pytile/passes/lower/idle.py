"""Lets the threads that have nothing to do in a run of statements skip it by one branch.

A thread is idle in a parallel loop if it has only padding, or only computes copies of elements that it never uses.
A guard in each loop would cost more, and would keep the device compiler from moving loads between the loops.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby

from pytile.analysis.dependence import IN_MEMORY, only_computes
from pytile.ir.effects import own_accesses, read, touched, written
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.ir.statements import Assume, Block, For, Gemm, If, Invoke, Let, Parallel, Split, Stmt, Sync
from pytile.ir.walk import blocks, map_blocks, statements
from pytile.math import cdiv
from pytile.passes.place import Place, Setting


def skip_idle_threads(kernel: Kernel, setting: Setting) -> Kernel:
    skipper = _Skipper(kernel, setting.target.warp_size)
    return replace(kernel, body=skipper.guarded(kernel.body, setting.enter(kernel), kernel.threads))


class _Skipper:
    """Its counts are of a thread group's first threads."""

    def __init__(self, kernel: Kernel, warp_size: int) -> None:
        self._all, self._warp_size = kernel.threads, warp_size
        # How many threads' elements of each fragment are used, in whole warps.
        self._users: dict[Buffer, int] = defaultdict(lambda: warp_size)
        self._users |= dict.fromkeys(kernel.layouts.keys() - read(*kernel.body), self._all)  # the author may debug them
        self._users |= dict.fromkeys(_computed_beside_mma(kernel.body), self._all)
        readers: dict[Stmt, set[Buffer]] = {}
        for stmt in _outside_parallel_loops(kernel.body):
            if isinstance(stmt, Parallel) or _is_reduction(stmt):
                readers[stmt] = {it for it in read(stmt) if it.scope == "fragment"}
            else:
                self._users |= {it.buffer: self._all for it in own_accesses(stmt)}
        self._written, before = cache(written), None
        while before != (before := dict(self._users)):
            for stmt, fragments in reversed(readers.items()):
                count = cdiv(self._busy(stmt), warp_size) * warp_size
                self._users |= {it: max(count, self._users[it]) for it in fragments}

    def guarded(self, block: Block, place: Place, present: int) -> Block:
        """Each statement is left to exactly its busy threads, since the others may lack its operands."""
        result: list[Stmt] = []
        for may_skip, group in groupby(block, lambda stmt: 0 < self._busy(stmt) < present):
            run = tuple(group)
            if may_skip and not (len(run) == 1 and self._guards_itself(run[0])):
                count = max(map(self._busy, run))
                is_busy = place.thread < place.first + count
                result.append(If(is_busy, self.guarded(run, place, count), location=run[0].location))
            else:
                result += (self._guarded_inside(stmt, place, present) for stmt in run)
        return tuple(result)

    def _guarded_inside(self, stmt: Stmt, place: Place, present: int) -> Stmt:
        if isinstance(stmt, Parallel):
            return stmt
        if isinstance(stmt, Split):
            arms = iter(place.inside(stmt))
            return map_blocks(stmt, lambda block: self.guarded(block, arm := next(arms), arm.threads))
        return map_blocks(stmt, lambda block: self.guarded(block, place, present))

    def _guards_itself(self, stmt: Stmt) -> bool:
        return isinstance(stmt, If) or (isinstance(stmt, Parallel) and self._busy(stmt) == self._runners(stmt))

    def _busy(self, stmt: Stmt) -> int:
        """How many threads must run it. For a name, that is up to the statements that use it."""
        match stmt:
            case Parallel(layout=layout) if layout and only_computes(*stmt.body):
                storers = layout.threads_in_use(with_replicas=False)
                counts = (storers if it.scope in IN_MEMORY else self._wanting(it) for it in self._written(stmt))
                return min(self._runners(stmt), max(counts, default=self._all))
            case Invoke() if _is_reduction(stmt):
                return max(map(self._wanting, self._written(stmt)))
            case Sync(reach="warp"):
                return stmt.threads
            case For() | If():
                return max((self._busy(it) for block in blocks(stmt) for it in block), default=0)
            case Let() | Assume():
                return 0
        return self._all

    def _wanting(self, buffer: Buffer) -> int:
        return self._users[buffer] if buffer.scope == "fragment" else self._all

    def _runners(self, loop: Parallel) -> int:
        """Of a loop's replicas only the first runs it, unless it writes a fragment."""
        assert loop.layout
        return loop.layout.threads_in_use(with_replicas=any(it.scope == "fragment" for it in self._written(loop)))


def _computed_beside_mma(block: Block) -> Iterator[Buffer]:
    """The fragments that a mainloop computes in registers. With no branch, that fills the latency of a warp's MMAs."""
    for loop in (it for it in statements(block) if isinstance(it, For)):
        if any(isinstance(it, Gemm) and not it.is_async for it in loop.body):
            for stmt in (it for it in loop.body if isinstance(it, Parallel | For)):
                if all(it.scope not in IN_MEMORY for it in touched(stmt)):
                    yield from (it for it in written(stmt) if it.scope == "fragment")


def _is_reduction(stmt: Stmt) -> bool:
    return isinstance(stmt, Invoke) and stmt.intrinsic.reduces


def _outside_parallel_loops(block: Block) -> Iterator[Stmt]:
    for stmt in block:
        yield stmt
        for inner in () if isinstance(stmt, Parallel) else blocks(stmt):
            yield from _outside_parallel_loops(inner)
