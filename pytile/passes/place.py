"""What a pass knows at a statement, and the traversals that keep track of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from pytile.errors import located
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.expressions import Buffer, Expr, Unary, Var, binary
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.statements import Assume, Block, Break, Continue, For, If, Let, Parallel, Split, Stmt
from pytile.ir.walk import blocks, map_blocks, statements
from pytile.passes.options import Options
from pytile.targets import Target
from pytile.targets.matrices import WARPGROUP


@record()
class Setting:
    """What holds for every kernel of a function."""

    target: Target
    options: Options
    facts: Facts  # about the run-time sizes
    may_overlap: frozenset[Buffer]

    def enter(self, kernel: Kernel) -> Place:
        facts = self.facts.holding(kernel.contents).ranging(kernel.thread, 0, kernel.threads - 1)
        for block, extent in zip(kernel.blocks, kernel.grid, strict=True):
            facts = facts.counting(block, extent)
        threads = kernel.threads
        return Place(self.target, self.options, facts, self.may_overlap, kernel.thread, 0, threads, threads)


@record()
class Place(Setting):
    """A point in a kernel. The thread group that reaches it is `threads` threads, from `first` on."""

    thread: Var
    first: int
    threads: int
    block_threads: int
    shares_warps: bool = False  # with threads outside the thread group, so it cannot use whole-warp instructions

    @property
    def group(self) -> range:
        return range(self.first, self.first + self.threads)

    @property
    def member(self) -> Expr:
        """The thread's number in its thread group."""
        return self.thread - self.first if self.first else self.thread

    @property
    def is_within_a_warp(self) -> bool:
        return self.group[0] // self.target.warp_size == self.group[-1] // self.target.warp_size

    @property
    def is_in_warpgroups(self) -> bool:
        return self.first % WARPGROUP == 0 and self.threads % WARPGROUP == 0

    @property
    def is_first(self) -> Expr:
        return binary("==", self.thread, self.first)

    def leads(self, step: int) -> Expr:
        """Whether the thread's index is a multiple of `step` or, if that is 0, the thread group's first."""
        return binary("==", self.thread % step, 0) if step else self.is_first

    def knowing(self, facts: Facts) -> Place:
        return self if facts is self.facts else replace(self, facts=facts)

    def after(self, stmt: Stmt) -> Place:
        if isinstance(stmt, Let) and stmt.below is not None:
            return self.knowing(self.facts.counting(stmt.var, stmt.below))
        if isinstance(stmt, Assume):
            return self.knowing(self.facts.assuming(stmt.condition))
        if isinstance(stmt, If) and stmt.then and isinstance(stmt.then[-1], Break | Continue):
            return self.knowing(self.facts.assuming(Unary("not", stmt.condition)))
        return self.knowing(self.facts.binding(stmt.var, stmt.value)) if isinstance(stmt, Let) else self

    def inside(self, stmt: Stmt) -> list[Place]:
        """One for each of the statement's blocks."""
        if not blocks(stmt):
            return []
        facts = self.facts
        match stmt:
            case If(condition):
                return [self.knowing(facts.assuming(known)) for known in (condition, Unary("not", condition))]
            case For(var, extent):
                facts = facts.counting(var, extent)
            case Parallel():
                for var, extent in zip(stmt.vars, stmt.extents, strict=True):
                    facts = facts.counting(var, extent)
            case Split(boundary):
                return [self.among(range(boundary, self.group.stop)), self.among(range(self.first, boundary))]
        return [self.knowing(facts)]

    def among(self, group: range) -> Place:
        facts = self.facts.ranging(self.thread, group[0], group[-1])
        shares_warps = self.shares_warps or any(
            end % self.target.warp_size for end in {group.start, group.stop} - {self.group.stop}
        )
        return replace(self, facts=facts, first=group.start, threads=len(group), shares_warps=shares_warps)


Change = Callable[[Stmt, Place], Block | None]
Kind = TypeVar("Kind", bound=Stmt)


def visit(block: Block, place: Place) -> Iterator[tuple[Stmt, Place]]:
    """Every statement, at any depth, in order."""
    for stmt in block:
        yield stmt, place
        for inner, inside in zip(blocks(stmt), place.inside(stmt), strict=True):
            yield from visit(inner, inside)
        place = place.after(stmt)


def find(kind: type[Kind], kernel: Kernel, setting: Setting) -> list[tuple[Kind, Place]]:
    """The statements of one kind, in order."""
    if not contains(kind, kernel):
        return []
    return [(stmt, place) for stmt, place in visit(kernel.body, setting.enter(kernel)) if isinstance(stmt, kind)]


def contains(kind: type[Stmt], kernel: Kernel) -> bool:
    """Far cheaper than a traversal that keeps track of places, so a pass for rare statements asks this first."""
    return any(isinstance(stmt, kind) for stmt in statements(kernel.body))


def rewrite(block: Block, place: Place, change: Change) -> Block:
    """Puts what `change` gives in each statement's stead. Where it gives None, goes on into the statement's blocks."""
    result: list[Stmt] = []
    for stmt in block:
        with located(stmt.location):
            changed = change(stmt, place)
        for new in (rewrite_inside(stmt, place, change),) if changed is None else changed:
            result.append(new if new.location or not stmt.location else replace(new, location=stmt.location))
        place = place.after(stmt)
    return tuple(result)


def rewrite_inside(stmt: Stmt, place: Place, change: Change) -> Stmt:
    places = iter(place.inside(stmt))
    return map_blocks(stmt, lambda inner: rewrite(inner, next(places), change))


def rewrite_kernel(kernel: Kernel, setting: Setting, change: Change) -> Kernel:
    return replace(kernel, body=rewrite(kernel.body, setting.enter(kernel), change))
