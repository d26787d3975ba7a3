"""Counts the arrivals on named barriers. A persistent block must leave none of one tile's for the next."""

from collections import Counter
from collections.abc import Iterator

from pytile.ir.statements import Block, For, If, NamedBarrier, Split, Stmt
from pytile.ir.walk import blocks, jumps, statements
from pytile.passes.place import Place
from pytile.passes.remarks import named
from pytile.passes.tables import by_thread

Runs = dict[int, int]  # how often each thread reaches a statement


class _Uncounted(Exception):
    """Why the arrivals are not known until run time."""


def leftover_arrivals(body: Block, place: Place) -> str | None:
    """None if every barrier provably completes: all its arrivals, with a wait or without, come to whole counts."""
    if all(it.waits for it in statements(body) if isinstance(it, NamedBarrier)):
        return None
    totals = Counter[tuple[int, int]]()
    try:
        for number, count, arrivals in _arrivals(body, place, dict.fromkeys(place.group, 1)):
            totals[number, count] += arrivals
    except _Uncounted as cause:
        return f"{cause}, so an arrival might be left over for the next tile"
    for (number, count), total in totals.items():
        if total % count:
            return f"named barrier {number} counts {count} threads, and a tile leaves {total % count} arrivals on it"
    return None


def _arrivals(block: Block, place: Place, runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Each barrier's number, its count, and the arrivals that one statement makes on it."""
    for stmt in block:
        if isinstance(stmt, NamedBarrier):
            if (number := place.facts.constant(stmt.number)) is None:
                raise _Uncounted(f"the id of {named(stmt)} is not a constant")
            warps = {thread // place.target.warp_size: times for thread, times in runs.items()}
            if any(runs.get(it) != warps.get(it // place.target.warp_size) for it in range(place.block_threads)):
                raise _Uncounted(f"only part of a warp reaches {named(stmt)}")
            yield number, stmt.count, sum(runs.values())
        elif any(isinstance(it, NamedBarrier) for it in statements((stmt,))):
            for inner in zip(blocks(stmt), place.inside(stmt), _runs_inside(stmt, place, runs), strict=True):
                yield from _arrivals(*inner)
        place = place.after(stmt)


def _runs_inside(control: Stmt, place: Place, runs: Runs) -> list[Runs]:
    """For each of its blocks."""
    match control:
        case Split():
            return [{it: runs[it] for it in inside.group if it in runs} for inside in place.inside(control)]
        case If(condition) if (taken := by_thread(condition, place)) is not None:
            return [{it: runs[it] for it in runs if bool(taken[it - place.first]) == arm} for arm in (True, False)]
        case For(_, extent, body) if not jumps(*body) and (count := place.facts.constant(extent)) is not None:
            return [{thread: times * max(count, 0) for thread, times in runs.items()}]
    raise _Uncounted(f"{named(control)} decides at run time how often a named barrier is reached")
