"""Thread groups: under a condition on the thread index, tile operations use only the threads that it leaves."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache, partial
from itertools import dropwhile

import numpy as np

from pytile.analysis.uniformity import Uniformity, is_scalar
from pytile.errors import CompileError, Location
from pytile.ir.effects import own_accesses, touched
from pytile.ir.expressions import TRUE, Binary, Buffer, Call, Const, Expr, Var, all_of
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, Break, Continue, Fill, If, NamedBarrier, Parallel, Split, Stmt, Sync
from pytile.ir.walk import jumps, redirect, statements, transform
from pytile.layout.fragment import Table
from pytile.passes.normalize.branch_fission import has_only_barriers
from pytile.passes.normalize.convergence import needs_thread_group
from pytile.passes.place import Place, Setting, contains, find, rewrite, rewrite_kernel, visit
from pytile.passes.sharing import passed_between_threads
from pytile.passes.tables import by_thread
from pytile.targets import Target

ThreadGroup = range


def form_thread_groups(kernel: Kernel, setting: Setting) -> Kernel:
    def known(expr: Expr) -> Expr:
        return Const(setting.target.warp_size) if isinstance(expr, Call) and expr.name == "warp_size" else expr

    kernel = replace(kernel, body=tuple(transform(stmt, known) for stmt in kernel.body))
    kernel = rewrite_kernel(kernel, setting, partial(_split, uniformity=Uniformity(kernel)))
    _check_barrier_counts(kernel, setting)
    if setting.target.is_amd:  # lanes that spin at a barrier keep the rest of their wave from ever reaching it
        _refuse_barriers_in_divergent_waves(kernel, setting)
    if not any(isinstance(stmt, Split) for stmt in statements(kernel.body)):
        return kernel
    return _assign_fragments(kernel if setting.options.barriers else _with_block_barriers(kernel, setting), setting)


def _with_block_barriers(kernel: Kernel, setting: Setting) -> Kernel:
    """With automatic barriers off, T.sync_threads() in several thread ranges is the block's barrier, as in TileLang.

    That needs the other threads to exit. If they go on to wait for something, each range keeps a barrier of its own.
    """
    waits = [(it, at.group) for it, at in visit(kernel.body, setting.enter(kernel)) if it.ordering().acquires]
    ranged = {
        it: group
        for it, group in waits
        if isinstance(it, Sync) and it.reach == "group" and not it.internal and len(group) < kernel.threads
    }
    outside = set(range(kernel.threads)).difference(*ranged.values())
    # The barriers that the whole block passes beforehand hold up nobody.
    later = dropwhile(lambda wait: isinstance(wait[0], Sync) and len(wait[1]) == kernel.threads, waits)
    if len(set(ranged.values())) < 2 or any(not outside.isdisjoint(group) for _, group in later):
        return kernel

    def change(stmt: Stmt, place: Place) -> Block | None:
        if not isinstance(stmt, Sync) or stmt not in ranged:
            return None
        if place.shares_warps:
            cause = "with automatic barriers off, this is the block's barrier, which takes whole warps"
            raise CompileError(cause, f"bound the range by multiples of {place.target.warp_size}, or use T.sync_warp")
        return (replace(stmt, reach="block"),)

    return rewrite_kernel(kernel, setting, change)


def _conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Binary) and condition.op == "and":
        return [*_conjuncts(condition.left), *_conjuncts(condition.right)]
    return [condition]


def _edges(taken: Table, place: Place) -> list[int]:
    """The threads that take another arm than the thread before them."""
    return [place.first + 1 + int(at) for at in np.flatnonzero(np.diff(taken))]


def _split(branch: Stmt, place: Place, uniformity: Uniformity) -> Block | None:
    # No thread group can form where threads may already have diverged.
    may_diverge = uniformity.varies(branch) or any(isinstance(it, Break | Continue) for it in statements((branch,)))
    has_work = any(needs_thread_group(it) or isinstance(it, NamedBarrier) for it in statements((branch,)))
    unsplit = (branch,) if isinstance(branch, Parallel) or (may_diverge and not has_work) else None
    if not isinstance(branch, If):
        return unsplit
    tables = {part: by_thread(part, place) for part in _conjuncts(branch.condition)}
    known = [table != 0 for table in tables.values() if table is not None]
    if not known or jumps(branch):
        return unsplit
    taken, rest = np.all(known, axis=0), all_of(*(part for part, table in tables.items() if table is None))
    then = branch.then if rest == TRUE else (replace(branch, condition=rest),)
    edges = _edges(taken, place)
    if any(edge % place.target.warp_size for edge in edges):
        _refuse_named_barriers(branch, place.target)
    groups = [range(*ends) for ends in zip([place.first, *edges], [*edges, place.group.stop], strict=True)]
    arms = [(then if taken[group.start - place.first] else branch.otherwise, place.among(group)) for group in groups]
    if (
        edges
        and not any(map(needs_thread_group, statements((branch,))))
        and not _gains_barriers(branch, arms, uniformity)
    ):
        return unsplit
    working = [at for body, at in arms if any(map(needs_thread_group, statements(body)))]
    if has_only_barriers(branch) and (len(working) > 1 or not all(map(_can_have_barrier, working))):
        return (branch,)  # the whole group will take its barriers
    regions = [_region(*arm, uniformity) for arm in arms]
    _refuse_holes(branch, regions)
    body = regions[-1]
    for group, region in zip(groups[-2::-1], regions[-2::-1], strict=True):
        body = (Split(group.stop, region, body),)
    return body


def _gains_barriers(branch: If, arms: list[tuple[Block, Place]], uniformity: Uniformity) -> bool:
    """Thread-level code becomes a thread group only to get barriers."""
    if len(arms) > 3 or any(buffer.scope == "fragment" for buffer in touched(branch)):
        return False
    communicating = [place for body, place in arms if passed_between_threads(body, place, uniformity)]
    return bool(communicating) and all(map(_can_have_barrier, communicating))


def _can_have_barrier(place: Place) -> bool:
    """NVIDIA's take whole warps, or part of one."""
    return place.target.is_amd or not place.shares_warps or place.is_within_a_warp


def _region(body: Block, place: Place, uniformity: Uniformity) -> Block:
    def settled(expr: Expr) -> Expr:
        """A constant for what is the same throughout the thread group, such as the index of its warpgroup."""
        may_settle = isinstance(expr, Var) or (isinstance(expr, Binary) and expr.op in ("//", ">>", "truncdiv"))
        values = by_thread(expr, place) if may_settle and expr.dtype.is_integer else None
        return Const(int(values[0]), expr.dtype) if values is not None and (values == values[0]).all() else expr

    return rewrite(tuple(transform(stmt, settled) for stmt in body), place, partial(_split, uniformity=uniformity))


def _refuse_barriers_in_divergent_waves(kernel: Kernel, setting: Setting) -> None:
    """A range of whole waves may still be a branch here, if it had no need to become a thread group."""
    if not contains(NamedBarrier, kernel):
        return
    uniformity = Uniformity(kernel)

    def may_split_a_wave(condition: Expr, place: Place) -> bool:
        if (table := by_thread(condition, place)) is None:
            return uniformity.varies(condition)
        return any(edge % place.target.warp_size for edge in _edges(table != 0, place))

    for branch, place in visit(kernel.body, setting.enter(kernel)):
        if branch in uniformity.divergent and (
            not isinstance(branch, If) or any(may_split_a_wave(part, place) for part in _conjuncts(branch.condition))
        ):
            _refuse_named_barriers(branch, place.target)


def _refuse_named_barriers(branch: Stmt, target: Target) -> None:
    if barrier := next((stmt for stmt in statements((branch,)) if isinstance(stmt, NamedBarrier)), None):
        raise CompileError(
            f"a named barrier counts whole warps, but only part of one may reach this on {target}",
            f"move it out of the branch, or bound the threads by multiples of {target.warp_size}",
            barrier.location,
        )


def _check_barrier_counts(kernel: Kernel, setting: Setting) -> None:
    """A named barrier that counts more threads than can reach it would wait for ever."""
    barriers = find(NamedBarrier, kernel, setting)
    # The ids that each may have, and the threads that may reach it.
    reach = [(at.facts.bounds(at.facts.expand(it.number)), at.facts.bounds(at.thread)) for it, at in barriers]
    distinct = set(reach)
    for (barrier, _), (own, _) in zip(barriers, reach, strict=True):
        others = (group for (low, high), group in distinct if low <= own.high and own.low <= high)
        if (present := len({thread for first, last in others for thread in range(first, last + 1)})) < barrier.count:
            raise CompileError(
                f"this barrier counts {barrier.count} threads, but only {present} use its id, so it would hang",
                "lower the count, or have the other threads arrive with T.named_barrier_arrive",
                barrier.location,
            )


def _refuse_holes(branch: If, regions: list[Block]) -> None:
    """A tile operation must not have gone to more than one region."""

    def lines(block: Block) -> Counter[Location | None]:
        return Counter(
            stmt.location for stmt in statements(block) if needs_thread_group(stmt) and not isinstance(stmt, Split)
        )

    if repeated := lines(sum(regions, ())) - lines((branch,)):
        raise CompileError(
            "all threads must reach this operation, or one unbroken range of them, but these have gaps",
            "choose the threads by bounds, as in `if 128 <= tx < 256:` or `with T.ws(1):`",
            next(iter(repeated)),
        )


def _assign_fragments(kernel: Kernel, setting: Setting) -> Kernel:
    """A fragment lives in the registers of the thread group that uses it. Disjoint groups may each have a copy."""
    copies: dict[Buffer, dict[ThreadGroup, Buffer]] = defaultdict(dict)
    filled: dict[Buffer, list[ThreadGroup]] = defaultdict(list)
    writers: dict[Buffer, list[ThreadGroup]] = defaultdict(list)
    readers: dict[tuple[Buffer, ThreadGroup], Stmt] = {}
    unwritten: dict[tuple[Buffer, ThreadGroup], Stmt] = {}  # reads of a copy that its thread group has not written
    for stmt, place in visit(kernel.body, setting.enter(kernel)):
        for access in (it for it in own_accesses(stmt) if it.buffer.scope == "fragment"):
            fragment, known, group = access.buffer, copies[access.buffer], place.group
            writers[fragment] += [group] if access.writes else []
            if not access.writes and not is_scalar(fragment):
                readers.setdefault((fragment, group), stmt)
            if isinstance(stmt, Fill) and access.whole and not is_scalar(fragment):
                filled[fragment].append(group)
            elif group in known or (
                is_scalar(fragment) and not access.writes and any(_holds(holder, group) for holder in known)
            ):
                continue
            elif _are_apart(group, known):
                known[group] = replace(fragment) if known else fragment
                if not access.writes and not any(_holds(it, group) for it in filled[fragment]):
                    unwritten[fragment, group] = stmt
            else:
                raise _held_elsewhere(fragment, next(iter(known)), group, stmt)
    for (fragment, group), stmt in unwritten.items():
        if holder := next((it for it in copies[fragment] if it != group), None):
            raise _held_elsewhere(fragment, holder, group, stmt)
    for (fragment, group), stmt in readers.items():
        if group not in writers[fragment] and (
            holder := next((it for it in writers[fragment] if not _holds(it, group)), None)
        ):
            raise _held_elsewhere(fragment, holder, group, stmt)

    @cache
    def own_copies(group: ThreadGroup) -> dict[Buffer, tuple[Buffer, tuple[Expr, ...]]]:
        return {fragment: (known[group], ()) for fragment, known in copies.items() if group in known}

    def change(stmt: Stmt, place: Place) -> Block | None:
        if isinstance(stmt, Fill) and stmt.dst.is_whole and (known := copies.get(stmt.dst.buffer)):
            inner = {group: own for group, own in known.items() if _holds(place.group, group)}
            if not inner:
                raise CompileError(
                    f"these threads do not hold all of {stmt.dst.buffer.name}", "fill it in the range that uses it"
                )
            fills = ((group, redirect(stmt, {stmt.dst.buffer: (own, ())})) for group, own in inner.items())
            return tuple(_only(group, fill, place.group) for group, fill in fills)
        if any(isinstance(inner, Split) for inner in statements((stmt,))):
            return None
        return (redirect(stmt, own_copies(place.group)),)

    return rewrite_kernel(kernel, setting, change)


def _held_elsewhere(fragment: Buffer, holder: ThreadGroup, group: ThreadGroup, stmt: Stmt) -> CompileError:
    return CompileError(
        f"{fragment.name} is held by threads {holder[0]} to {holder[-1]}, not {group[0]} to {group[-1]}",
        "pass it between thread ranges through shared memory",
        stmt.location,
    )


def _holds(outer: ThreadGroup, inner: ThreadGroup) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def _are_apart(group: ThreadGroup, others: dict[ThreadGroup, Buffer]) -> bool:
    return all(group.stop <= other.start or other.stop <= group.start for other in others)


def _only(group: ThreadGroup, stmt: Stmt, among: ThreadGroup) -> Stmt:
    stmt = Split(group.stop, (stmt,), ()) if group.stop < among.stop else stmt
    return Split(group.start, (), (stmt,)) if group.start > among.start else stmt
