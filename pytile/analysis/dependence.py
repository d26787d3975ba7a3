"""May two statements be reordered? Every pass that moves or orders anything asks here.

Whole buffers are compared, and what is not proved counts as a dependence. `iterations` compares elements.
"""

from collections.abc import Iterable
from functools import cached_property

from pytile.ir.effects import accesses, touched, written
from pytile.ir.expressions import Buffer, is_memory
from pytile.ir.function import Kernel
from pytile.ir.intrinsics import GRID_BARRIER, UNORDERED
from pytile.ir.records import record
from pytile.ir.statements import Access, Assume, Atomic, Block, For, If, Invoke, Let, Stmt, Store, Sync
from pytile.ir.walk import blocks, statements

IN_MEMORY = ("global", "shared")


def acquires(*block: Stmt) -> bool:
    return any(stmt.ordering().acquires for stmt in statements(block))


def releases(*block: Stmt) -> bool:
    return any(stmt.ordering().releases for stmt in statements(block))


def crosses_blocks(*block: Stmt) -> bool:
    """Whether it may wait for, or signal, another block or kernel. No load may pass it, and blocks keep their order."""
    return any(stmt.ordering().crosses_blocks for stmt in statements(block))


def waits_for_other_blocks(*block: Stmt) -> bool:
    """Whether any tensor may have changed afterwards. Even a relaxed atomic's result may end a spin."""
    orderings = (stmt.ordering() for stmt in statements(block))
    return any(it.crosses_blocks and (it.acquires or not it.releases) for it in orderings)


def writes_anywhere(*block: Stmt) -> bool:
    """Whether it stores through a raw pointer, or calls imported C++, which may have one."""
    return any(
        (isinstance(stmt, Invoke) and stmt.imported)
        or any(it.writes and is_memory(it.buffer) for it in stmt.accesses())
        for stmt in statements(block)
    )


def is_plain(stmt: Stmt) -> bool:
    """Whether it only computes, branches, loads, stores or adds to a tensor, and so needs no more than its data."""
    return isinstance(stmt, Let | Assume | Store | If) or (isinstance(stmt, Atomic) and stmt.only_adds_to_tensor)


def only_computes(*block: Stmt) -> bool:
    """Whether it has no call, atomic or jump, so that its stores are all its effects."""
    return all(isinstance(stmt, Let | Assume | Store | If | For) for stmt in statements(block))


def order_matters(first: Access, second: Access) -> bool:
    """For two accesses to the same bytes."""
    if first.commutes is not None and first.commutes == second.commutes:
        return False
    return any(it.writes and it.commutes != "load" for it in (first, second))


@record()
class Dependences:
    kernel: Kernel
    may_overlap: frozenset[Buffer]  # tensors that a call may give the same memory

    def share_bytes(self, a: Buffer, b: Buffer) -> bool:
        """Until shared memory is planned, each buffer there has bytes of its own."""
        if a is b or (a in self.may_overlap and b in self.may_overlap):
            return True
        at = self.kernel.offsets
        return a in at and b in at and at[a] < at[b] + b.bytes and at[b] < at[a] + a.bytes

    def conflict(self, first: Access, second: Access) -> bool:
        if first.buffer is second.buffer:
            return order_matters(first, second)
        return (first.writes or second.writes) and self.share_bytes(first.buffer, second.buffer)

    def with_aliases(self, buffers: Iterable[Buffer]) -> set[Buffer]:
        found = set(buffers)
        return found if found.isdisjoint(self.may_overlap) else found | self.may_overlap

    def changed_by(self, *block: Stmt) -> set[Buffer]:
        """The buffers whose loads cannot move up past these statements: those that they write, or let others write."""
        changed = written(*block)
        # The threads at a group's own barrier all run these statements, so it lets nothing else in.
        others = (it for it in statements(block) if not (isinstance(it, Sync) and it.reach in ("warp", "group")))
        changed |= self._written_in_memory if any(it.ordering().acquires for it in others) else set()
        changed |= self.tensors if waits_for_other_blocks(*block) else set()
        return self.with_aliases(changed)

    def may_reorder(self, first: Block, second: Block) -> bool:
        signals = (it for it in statements((*first, *second)) if it.ordering().acquires or it.ordering().releases)
        if not all(guards_a_stage(it) for it in signals):
            return False
        later = set(accesses(*second))
        return not any(self.conflict(a, b) for a in set(accesses(*first)) for b in later)

    @cached_property
    def tensors(self) -> frozenset[Buffer]:
        return frozenset(it for it in touched(*self.kernel.body) if it.scope == "global")

    @cached_property
    def read_only(self) -> frozenset[Buffer]:
        """The tensors that nothing writes while the kernel runs. A launch checks that they overlap no written one."""
        body = self.kernel.body
        # A barrier of the cluster or the grid lets in only this kernel's own writes.
        others = (it for it in statements(body) if isinstance(it, Atomic) or it.ordering() != GRID_BARRIER)
        if writes_anywhere(*body) or any(waits_for_other_blocks(it) for it in others if not blocks(it)):
            return frozenset()
        return frozenset(it for it in self.tensors - self.with_aliases(written(*body)) if not is_memory(it))

    @cached_property
    def unaliased(self) -> frozenset[Buffer]:
        """The tensors whose pointers may be `__restrict__`.

        That lets the device compiler move their accesses across any barrier, fence or wait. So it is for a written one
        only if the kernel has none of those.
        """
        body = self.kernel.body
        is_ordered = any(it.ordering() != UNORDERED for it in statements(body))
        is_hidden = any(it.deferred or is_memory(it.buffer) for it in accesses(*body)) or writes_anywhere(*body)
        return self.read_only if is_ordered or is_hidden else self.read_only | (self.tensors - self.may_overlap)

    @cached_property
    def _written_in_memory(self) -> set[Buffer]:
        return {it for it in written(*self.kernel.body) if it.scope in IN_MEMORY}


def guards_a_stage(stmt: Stmt) -> bool:
    """Whether it is an operation on one of the compiler's own mbarriers, which order only the tiles of a stage."""
    return any(access.buffer.scope == "barrier" and access.buffer.internal for access in stmt.accesses())
