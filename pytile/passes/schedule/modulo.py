"""Finds a modulo schedule of two stages for a loop: which statements are delayed by an iteration, and their order.

As in decomposed software pipelining, the stages are chosen first. What is left is an acyclic graph, for list
scheduling. The initiation interval of each candidate comes from timing a few iterations on the cost model.
"""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

from pytile.analysis.cost.cycles import GEMM_LATENCY, LOAD_LATENCY, work_of
from pytile.analysis.dependence import guards_a_stage
from pytile.analysis.graph import Graph, drains_wgmma
from pytile.ir.effects import accesses
from pytile.ir.records import record
from pytile.ir.statements import Arrive, Block, Gemm, Invoke, Let, Scan, Stmt
from pytile.ir.walk import blocks
from pytile.passes.place import Place
from pytile.targets.matrices import WARPGROUP

_MOST_ORDERS = 32  # of the gemms, that are tried for one choice of stages
_TIMED_STEPS = 3


@record()
class Schedule:
    """One step runs the statements in `order`: those that are `delayed` for the previous iteration."""

    order: Block
    delayed: frozenset[Stmt]
    interval: float  # cycles from one step to the next
    in_flight: tuple[tuple[Stmt, ...], ...]  # the gemms, after each statement of a step


class _Cost(NamedTuple):
    issue: float  # cycles for which it holds the warps
    tensor: float
    latency: float  # from then until its results can be used


def is_gemm(node: Stmt) -> bool:
    return isinstance(node, Gemm) and node.is_wgmma


def is_release(node: Stmt) -> bool:
    return isinstance(node, Arrive) and bool(node.releases)


def is_bookkeeping(node: Stmt) -> bool:
    """It takes no time, and goes beside the work that it serves."""
    if isinstance(node, Let):
        return not _loads_from_tensors(node)
    return (not blocks(node) and guards_a_stage(node)) or (isinstance(node, Invoke) and node.intrinsic.counts_stages)


def _loads_from_tensors(node: Stmt) -> bool:
    return any(it.buffer.scope == "global" and not it.writes for it in accesses(node))


class Scheduler:
    def __init__(self, graph: Graph, place: Place) -> None:
        self._graph = graph
        self._work = [node for node in graph.nodes if not is_bookkeeping(node)]
        self._costs = {node: self._cost(node, place) for node in graph.nodes}
        self._loads = set(filter(_loads_from_tensors, self._work))
        self._draining = set(filter(drains_wgmma, self._work))
        self._predecessors = cache(self._predecessors_in_a_step)

    @staticmethod
    def _cost(node: Stmt, place: Place) -> _Cost:
        work = work_of((node,), place.target)
        if is_gemm(node):  # with several warpgroups, one's gemm fills the gap after another's
            return _Cost(0, work.tensor_cycles, GEMM_LATENCY * (place.threads == WARPGROUP))
        cycles = 0 if is_bookkeeping(node) else work.issue_cycles(place.threads, place.target) + work.tensor_cycles
        return _Cost(cycles, 0, LOAD_LATENCY * _loads_from_tensors(node))

    @cached_property
    def least_interval(self) -> float:
        """The cycles of the busier unit, which no schedule can beat."""
        costs = self._costs.values()
        return max(sum(it.tensor for it in costs), sum(it.issue for it in costs))

    def as_written(self) -> Schedule:
        return self.timed(self._graph.nodes, frozenset(), is_reordered=False)

    def candidates(self, delayed: frozenset[Stmt]) -> list[Schedule]:
        """One for each legal order of the gemms, the author's first."""
        before = self._work_before(delayed)
        orders = islice(_orders(list(filter(is_gemm, self._work)), before), _MOST_ORDERS)
        return [self.timed(self._listed(gemms, delayed, before), delayed) for gemms in orders]

    def _predecessors_in_a_step(self, delayed: frozenset[Stmt]) -> dict[Stmt, frozenset[Stmt]]:
        """Edges within a stage remain. A delayed statement now shares a step with the next iteration's others."""
        graph = self._graph
        return {
            node: graph.within[node] & delayed
            if node in delayed
            else graph.within[node] - delayed | graph.carried[node] & delayed
            for node in graph.nodes
        }

    def _work_before(self, delayed: frozenset[Stmt]) -> dict[Stmt, set[Stmt]]:
        """All the work that must come before each statement in a step."""
        predecessors, found = self._predecessors(delayed), dict[Stmt, set[Stmt]]()
        for node in sorted(self._graph.nodes, key=lambda it: it not in delayed):
            direct = predecessors[node]
            found[node] = {it for it in direct if not is_bookkeeping(it)}.union(*(found[it] for it in direct))
        return found

    def _listed(self, gemms: list[Stmt], delayed: frozenset[Stmt], before: dict[Stmt, set[Stmt]]) -> Block:
        """Takes whatever can start soonest: a gemm, then a load, what the next gemm needs, what needs no wait."""
        predecessors, timeline = self._predecessors(delayed), _Timeline(self, delayed)
        order: dict[Stmt, None] = {}

        def place(node: Stmt) -> None:
            for earlier in (it for it in self._graph.nodes if it in predecessors[node]):
                if earlier not in order:
                    place(earlier)
            order[node] = None
            timeline.run(node)

        def priority(node: Stmt) -> tuple[float, bool, bool, bool, bool]:
            is_needed = bool(gemms) and node in before[gemms[0]]
            return (
                timeline.start_of(node),
                not is_gemm(node),
                node not in self._loads,
                not is_needed,
                timeline.waits_at(node),
            )

        trailing: list[Stmt] = [
            it for it in self._graph.nodes if is_bookkeeping(it) and isinstance(it, Arrive | Invoke)
        ]
        while waiting := [it for it in self._work if it not in order and (it in gemms[:1] or not is_gemm(it))]:
            chosen = min((it for it in waiting if before[it] <= order.keys()), key=priority)
            place(chosen)
            gemms = [it for it in gemms if it is not chosen]
            for node in trailing:
                if node not in order and predecessors[node] <= order.keys():
                    place(node)
        for node in self._graph.nodes:
            if node not in order:
                place(node)
        return tuple(order)

    def timed(self, order: Block, delayed: frozenset[Stmt], is_reordered: bool = True) -> Schedule:
        timeline, ends, in_flight = _Timeline(self, delayed, is_reordered), [], []
        for _ in range(_TIMED_STEPS):
            in_flight = [timeline.run(node) for node in order]
            ends.append(timeline.end_step())
        return Schedule(order, delayed, ends[-1] - ends[-2], tuple(in_flight))


class _Timeline:
    """Times one thread group's statements. It issues them in order, and the tensor cores run its gemms in order."""

    def __init__(self, scheduler: Scheduler, delayed: frozenset[Stmt], is_reordered: bool = True) -> None:
        self._graph, self._costs, self._draining = scheduler._graph, scheduler._costs, scheduler._draining
        self._delayed, self._step, self._now, self._tensor_free = delayed, 0, 0.0, 0.0
        self._is_reordered = is_reordered
        self._has_late_releases = bool(delayed) and all(map(is_release, delayed))
        self._ready: dict[tuple[Stmt, int], float] = {}  # by statement and iteration
        self._in_flight: list[tuple[Stmt, int]] = []

    def start_of(self, node: Stmt) -> float:
        return max([self._now, *map(self._ready.__getitem__, self._awaited(node))])

    def waits_at(self, node: Stmt) -> bool:
        return not self._awaited(node).isdisjoint(self._in_flight)

    def run(self, node: Stmt) -> tuple[Stmt, ...]:
        """Gives the gemms that are then in flight."""
        cost, instance = self._costs[node], (node, self._step - (node in self._delayed))
        self._now = self.start_of(node) + cost.issue
        awaited = self._awaited(node)
        done = max((at + 1 for at, it in enumerate(self._in_flight) if it in awaited), default=0)
        del self._in_flight[:done]
        if cost.tensor:
            self._tensor_free = max(self._now, self._tensor_free) + cost.tensor
            self._in_flight.append(instance)
        self._ready[instance] = (self._tensor_free if cost.tensor else self._now) + cost.latency
        return tuple(gemm for gemm, _ in self._in_flight)

    def end_step(self) -> float:
        """Gemms run on into the next step only if that is what releases their tiles."""
        if not self._has_late_releases:
            self._now = max([self._now, *map(self._ready.__getitem__, self._in_flight)])
            self._in_flight.clear()
        self._step += 1
        return self._now

    def _awaited(self, node: Stmt) -> set[tuple[Stmt, int]]:
        iteration = self._step - (node in self._delayed)
        if node in self._draining or (self._is_reordered and isinstance(node, Scan)):
            return set(self._in_flight)
        # A release is held back until its tile's readers end. Only one that is late waits for them.
        if is_release(node) and not (self._has_late_releases and node in self._delayed):
            return set()
        edges = ((self._graph.within[node], iteration), (self._graph.carried[node], iteration - 1))
        found = {(it, at) for earlier, at in edges for it in earlier if not _queues_behind(node, it)}
        return found & self._ready.keys()


def _queues_behind(later: Stmt, earlier: Stmt) -> bool:
    """Gemms on one accumulator need no wait between them."""
    return isinstance(later, Gemm) and isinstance(earlier, Gemm) and later.c == earlier.c


def _orders(gemms: list[Stmt], before: dict[Stmt, set[Stmt]]) -> Iterator[list[Stmt]]:
    if not gemms:
        yield []
    for first in (it for it in gemms if before[it].isdisjoint(gemms)):
        for rest in _orders([it for it in gemms if it is not first], before):
            yield [first, *rest]
