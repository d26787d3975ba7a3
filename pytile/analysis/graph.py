"""The dependence graph of a loop's body. Its nodes are the statements, and its edges have a distance in iterations."""

from collections.abc import Iterable, Mapping

from pytile.analysis.dependence import IN_MEMORY, Dependences, guards_a_stage
from pytile.ir.effects import accesses, touched
from pytile.ir.expressions import Buffer
from pytile.ir.records import record
from pytile.ir.statements import (
    Access,
    Arrive,
    Assume,
    AwaitPhase,
    Block,
    Declare,
    If,
    Invoke,
    Let,
    Parallel,
    Stmt,
    Wait,
)
from pytile.ir.walk import blocks, bound_by, is_collective, statements, variables

Edges = Mapping[Stmt, frozenset[Stmt]]  # from each statement to those that it depends on


@record()
class Graph:
    """Whole buffers are compared, so an edge at a distance of one stands for those at any greater distance too."""

    nodes: Block
    within: Edges  # at a distance of zero
    carried: Edges  # at a distance of one

    def with_dependents(self, roots: Iterable[Stmt]) -> frozenset[Stmt]:
        """These, and all that must follow them in the same iteration."""
        found = set(roots)
        for node in self.nodes:
            if not found.isdisjoint(self.within[node]):
                found.add(node)
        return frozenset(found)


def loop_graph(body: Block, dependences: Dependences, guarded: Mapping[Buffer, tuple[Buffer, ...]]) -> Graph:
    """`guarded` gives the multistage buffers of each of a producer's mbarriers.

    Each iteration has another stage of those that it acquires itself, so those carry no dependence.
    """
    acquired = (it.barrier.buffer for it in body if isinstance(it, AwaitPhase))
    staged = {buffer for barrier in acquired for buffer in guarded.get(barrier, ())}
    effects = {node: _effects(node, guarded) for node in body}
    unstaged = {node: {it for it in effects[node] if it.buffer not in staged} for node in body}
    fences = set(filter(is_fence, body))
    used = {node: {var for stmt in statements((node,)) for var in variables(stmt)} for node in body}

    def conflict(first: Stmt, second: Stmt, known: Mapping[Stmt, set[Access]]) -> bool:
        is_fenced = first in fences or second in fences
        return is_fenced or any(dependences.conflict(a, b) for a in known[first] for b in known[second])

    within = {
        node: frozenset(it for it in body[:at] if conflict(it, node, effects) or used[node].intersection(bound_by(it)))
        for at, node in enumerate(body)
    }
    carried = {node: frozenset(it for it in body if conflict(it, node, unstaged)) for node in body}
    return Graph(body, within, carried)


def _effects(node: Stmt, guarded: Mapping[Buffer, tuple[Buffer, ...]]) -> set[Access]:
    """A stage's contents change as it is acquired, and again once it is released."""
    buffers = guarded.get(node.barrier.buffer, ()) if isinstance(node, Arrive | AwaitPhase) else ()
    return {*accesses(node), *(Access(buffer, "write") for buffer in buffers)}


def drains_wgmma(stmt: Stmt) -> bool:
    """ptxas serializes WGMMA that is in flight across control flow with tile work in it, other than a mask."""
    if isinstance(stmt, If) and all(isinstance(it, Parallel | Let) for it in (*stmt.then, *stmt.otherwise)):
        return any(it.scope in IN_MEMORY for it in touched(stmt)) and is_collective(stmt)
    return bool(blocks(stmt)) and not isinstance(stmt, Parallel) and is_collective(stmt)


def is_fence(node: Stmt) -> bool:
    """Whether nothing may pass it: it synchronizes, or has an effect that is no access to a buffer."""
    return not guards_a_stage(node) and any(map(_orders_others, statements((node,))))


def _orders_others(stmt: Stmt) -> bool:
    ordering = stmt.ordering()
    is_opaque = isinstance(stmt, Invoke) and (stmt.imported or (not stmt.accesses() and stmt.result is None))
    is_marker = isinstance(stmt, Wait | Assume | Declare)
    return ordering.acquires or ordering.releases or ordering.crosses_blocks or is_opaque or is_marker
