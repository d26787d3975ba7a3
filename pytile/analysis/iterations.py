"""Can two iterations of a loop, or two threads, reach the same element while one of them writes it?

The answer is no only by a proof: algebra, or else a full list of the accesses. It is yes if a conflict can be derived,
or if pure arithmetic is too much to list. Otherwise it depends on run-time values, and is unknown.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from pytile.analysis.enumeration import Enumeration
from pytile.analysis.equations import Equations
from pytile.analysis.references import Reference, References
from pytile.analysis.uniformity import Uniformity
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.expressions import Buffer, Expr, Var, binary
from pytile.ir.records import record
from pytile.ir.statements import Atomic, Block, Store
from pytile.ir.walk import loads, statements

_FEW_WRITES = 4  # each read is compared with these one by one


@record()
class Conflict:
    """Along which axes the accesses to one buffer conflict. Those that differ along no `possible` axis never do."""

    buffer: Buffer
    references: Sequence[Reference]
    certain: frozenset[Var]  # yes
    possible: frozenset[Var]  # yes or unknown
    repeated: frozenset[Var] = frozenset()  # those of the possible ones along which two writes may conflict


def between_iterations(
    body: Block,
    axes: Sequence[Var],
    facts: Facts,
    uniformity: Uniformity | None,
    buffers: Collection[Buffer],
    strictly: bool = False,
) -> Iterator[Conflict]:
    """Atomics do not conflict with each other, since the iterations have no order. Nor, unless `strictly`, do
    stores of one value.

    With no `uniformity`, one thread runs all the iterations.
    """
    axes = [axis for axis in axes if len(set(facts.bounds(axis))) > 1]
    if not (doubtful := _not_plainly_apart(body, axes, buffers)):
        return
    references = References(body, axes, facts, uniformity, doubtful)
    for buffer, found in references.by_buffer.items():
        if all(isinstance(it.stmt, Atomic) and it.stmt.buffer.root is buffer for it in found):
            continue
        values = {it.value for it in found}
        stored = values.pop() if len(values) == 1 and not strictly else None
        certain, possible = _differing(references, found, [*axes, *([] if stored is None else [stored])])
        if stored is not None:
            certain, possible = (side if stored in side else set() for side in (certain, possible))
        if doubts := [axis for axis in axes if axis in possible]:
            writes = [it for it in found if it.writes]
            reads_others = not {it.indices for it in found} <= {it.indices for it in writes}
            repeated = _differing(references, writes, [*doubts])[1] if reads_others else possible
            yield Conflict(buffer, found, *(frozenset(doubts) & it for it in (certain, possible, repeated)))


def between_threads(
    body: Block, thread: Var, facts: Facts, uniformity: Uniformity, buffers: Collection[Buffer]
) -> Iterator[Conflict]:
    """The conflicts of thread-level code that barriers between its statements could order."""
    if not (doubtful := _not_plainly_apart(body, [thread], buffers)):
        return
    references = References(body, [thread], facts, uniformity, doubtful, in_step=True)
    for buffer, found in references.by_buffer.items():
        if not any(it.writes for it in found):
            continue
        # Threads that conflict in one statement, in the same iteration, cannot be parted by a barrier.
        is_alone = len({it.stmt for it in found}) == 1
        steps = [it for it in references.counters if is_alone and it in found[0].facts.ranges]
        sides = _differing(references, found, [thread, *steps])
        certain, possible = ({thread} if thread in it and (not is_alone or len(it) > 1) else set() for it in sides)
        if possible:
            yield Conflict(buffer, found, frozenset(certain), frozenset(possible))


def _not_plainly_apart(body: Block, axes: Sequence[Var], buffers: Collection[Buffer]) -> list[Buffer]:
    """Most loops use one element of each buffer, and index it by all their variables."""
    elements: dict[Buffer, set[tuple[Buffer, tuple[Expr, ...]]]] = defaultdict(set)
    for stmt in statements(body) if axes and buffers else ():
        for load in loads(stmt):
            elements[load.buffer.root].add((load.buffer, load.indices))
        if isinstance(stmt, Store | Atomic):
            elements[stmt.buffer.root].add((stmt.buffer, stmt.indices))
        else:
            for access in stmt.accesses():
                elements[access.buffer].add((access.buffer, ()))
    return [
        buffer
        for buffer, found in elements.items()
        if buffer in buffers and (len(found) > 1 or not set(axes) <= set(next(iter(found))[1]))
    ]


def _differing(references: References, found: list[Reference], observed: list[Expr]) -> tuple[set[Expr], set[Expr]]:
    """Which of these certainly, and which possibly, differ between two accesses that conflict."""
    known = references.in_one_shape([it for it in found if it.indices is not None])
    has_pointer = len(known) < len(found)
    if len(writes := [it for it in known if it.writes]) <= _FEW_WRITES:
        known = [it for it in known if it.writes or not all(_are_apart(references, it, other) for other in writes)]
    certain, possible = set[Expr](), set[Expr]()
    if any(it.writes for it in known):
        equations = Equations(references, known)
        possible = {it for it in observed if not equations.is_same(it)}
    if possible:
        listing = Enumeration(references, known)
        unsure = [it for it in observed if it in possible]
        certain = {it for it, differs in zip(unsure, listing.differing(unsure), strict=True) if differs}
        if listing.is_full:
            possible = certain
        elif listing.is_arithmetic:
            certain = possible
    return certain, set(observed) if has_pointer else possible


def _are_apart(references: References, first: Reference, second: Reference) -> bool:
    """Whether one stays on a fixed row or column, as a pivot does, which the other's guards keep it from."""
    return any(
        not references.varies(fixed) and moving.facts.proves(binary("!=", index, fixed))
        for still, moving in ((first, second), (second, first))
        for fixed, index in zip(still.indices or (), moving.indices or (), strict=True)
    )
