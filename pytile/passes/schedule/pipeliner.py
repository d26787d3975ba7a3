"""The software pipeliner: reorders a mainloop so that the tensor cores work during its arithmetic and its waits.

For attention, it finds FlashAttention-3's schedule, in which the PV gemm overlaps the next iteration's softmax. For a
plain GEMM on one warpgroup, it delays the release of each stage, and so the wait. `defer_waits` places the waits.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pytile.analysis.cost.cycles import work_of
from pytile.analysis.cost.registers import LEAST_OVERHEAD, Registers, most_registers
from pytile.analysis.dependence import Dependences
from pytile.analysis.graph import Graph, drains_wgmma, is_fence, loop_graph
from pytile.analysis.handwritten import outlasts_itself
from pytile.ir.effects import accesses, read, touched
from pytile.ir.expressions import ZERO, Buffer
from pytile.ir.function import Kernel
from pytile.ir.liveness import Liveness
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Arrive, AwaitPhase, Block, For, Gemm, Invoke, Parallel, Scan, Stmt, Wait
from pytile.ir.walk import blocks, statements
from pytile.passes import remarks
from pytile.passes.place import Place, Setting, rewrite_kernel
from pytile.passes.remarks import against_jumps, first_named, named
from pytile.passes.schedule.late_stores import only_multiplies
from pytile.passes.schedule.modulo import Schedule, Scheduler, is_bookkeeping, is_gemm, is_release
from pytile.passes.schedule.rotation import lost_binding, rotated, with_late_releases
from pytile.targets.matrices import WARPGROUP

_MOST_STATEMENTS = 96
_UNROLLED = (8, 4)  # the first of which a loop has at least twice the iterations
_MOST_WARPGROUPS = 2  # more than these keep the tensor cores busy among themselves
_WORTHWHILE = 0.97  # of the cycles of a simpler schedule


def pipeline_loops(kernel: Kernel, setting: Setting) -> Kernel:
    if not any(isinstance(it, Gemm) and it.is_async for it in statements(kernel.body)):
        return kernel
    pipeliner = _Pipeliner(kernel, setting)
    return rewrite_kernel(kernel, setting, pipeliner.change)


class _Pipeliner:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self._dependences, self._registers = Dependences(kernel, setting.may_overlap), Registers(kernel)
        self._available = most_registers(kernel, setting.target)
        pipelines = kernel.plan.producer.pipelines if kernel.plan.producer else ()
        self._guarded: Mapping[Buffer, tuple[Buffer, ...]] = {
            barrier: tuple(load.stages for load in it.loads) for it in pipelines for barrier in (it.full, it.empty)
        }

    def change(self, loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, For) or not loop.stages or not _has_gemms(loop.body):
            return None
        if obstacle := _obstacle(loop, place):
            remarks.declined(Optimization.OVERLAP, loop.location, obstacle)
            remarks.declined(Optimization.LATE_WAITS, loop.location, obstacle)
            return None
        graph = loop_graph(loop.body, self._dependences, self._guarded)
        scheduler = Scheduler(graph, place)
        written = scheduler.as_written()
        best = self._overlapped(loop, place, graph, scheduler, written)
        if best.delayed:
            return rotated(loop, _drained_at_scans(_pinned(best, place)), best.delayed)
        best = self._with_late_wait(loop, place, graph, scheduler, best)
        if best.delayed:
            return with_late_releases(loop, best.order, best.delayed)
        result = loop if best is written else replace(loop, body=_drained_at_scans(best.order))
        factors = (it for it in _UNROLLED if place.facts.bounds(loop.extent).high >= 2 * it)
        if _only_scales(loop, place) and (factor := next(factors, None)):
            result = replace(result, unroll=factor)
        return None if result is loop else (result,)

    def _overlapped(self, loop: For, place: Place, graph: Graph, scheduler: Scheduler, written: Schedule) -> Schedule:
        has_arithmetic = not only_multiplies(loop)
        if obstacle := _against_overlap(place) or (
            None if has_arithmetic else "the loop's only tile operations are gemms"
        ):
            remarks.declined(Optimization.OVERLAP, loop.location, obstacle)
            return written
        most = max(self._available - LEAST_OVERHEAD, self._held(loop, written))
        best, obstacle = written, "no order that the dependences allow is estimated to be faster"
        for delayed in (frozenset[Stmt](), *_delayable(graph)):
            if (bar := _WORTHWHILE * best.interval) <= scheduler.least_interval:
                break
            if cause := _against_delay(loop, delayed):
                obstacle = cause
                continue
            faster = sorted(
                (it for it in scheduler.candidates(delayed) if it.interval < bar), key=lambda it: it.interval
            )
            if fitting := next((it for it in faster if self._held(loop, it) <= most), None):
                best = fitting
            elif faster:
                needed = min(self._held(loop, it) for it in faster) + LEAST_OVERHEAD
                obstacle = f"a faster order would need {needed} registers a thread, of {self._available}"
        if best is written:
            is_bound = _WORTHWHILE * written.interval <= scheduler.least_interval
            obstacle = "as written, the loop already keeps its busiest unit at work" if is_bound else obstacle
            remarks.declined(Optimization.OVERLAP, loop.location, obstacle)
        else:
            remarks.applied(Optimization.OVERLAP, loop.location, _described(best, written))
        return best

    def _with_late_wait(self, loop: For, place: Place, graph: Graph, scheduler: Scheduler, best: Schedule) -> Schedule:
        releases = frozenset(it for it in loop.body if is_release(it) and any(map(is_gemm, graph.within[it])))
        if not (obstacle := _against_late_wait(loop, place, graph, releases)):
            late = scheduler.timed(tuple(sorted(best.order, key=releases.__contains__)), releases)
            if late.interval < _WORTHWHILE * best.interval:
                gain = "each iteration starts its gemms before it waits for those of the last"
                remarks.applied(Optimization.LATE_WAITS, loop.location, gain)
                return late
        remarks.declined(Optimization.LATE_WAITS, loop.location, obstacle or _why_no_gain(best.order))
        return best

    def _held(self, loop: For, schedule: Schedule) -> int:
        """The registers of the fragments that are live at once, or that a gemm in flight is using."""
        liveness = Liveness((For(loop.var, ZERO, schedule.order),))
        across = self._registers.liveness.after[loop].difference(touched(loop))
        steps = zip(schedule.order, schedule.in_flight, strict=True)
        return max(self._registers.of(across.union(liveness.after[node], touched(*gemms))) for node, gemms in steps)


def _only_scales(loop: For, place: Place) -> bool:
    """Whether a producer feeds one gemm, whose result one short loop then folds in, as with the block scales of fp8.

    Nothing hides the latency of the next iteration's mbarrier, unless unrolling lets ptxas test it early.
    """
    is_fed = any(isinstance(it, AwaitPhase) for it in loop.body)
    match [it for it in loop.body if not is_bookkeeping(it)]:
        case [Gemm() as gemm, Parallel() as scaling] if is_fed and gemm.c.buffer in read(scaling):
            work = work_of((scaling,), place.target)
            is_short = not work.special and all(it.buffer.scope == "fragment" for it in accesses(scaling) if it.writes)
            return is_short and place.options.overlap
    return False


def _has_gemms(block: Block) -> bool:
    """Asynchronous ones, other than those of an inner mainloop."""
    outer = (it for it in block if not (isinstance(it, For) and it.stages))
    return any((isinstance(it, Gemm) and it.is_async) or any(map(_has_gemms, blocks(it))) for it in outer)


def _obstacle(loop: For, place: Place) -> str | None:
    if not place.target.has_wgmma:
        return f"only WGMMA is software-pipelined, and {place.target} has none"
    if not any(map(is_gemm, loop.body)):
        return f"the gemms are inside {named(next(it for it in loop.body if _has_gemms((it,))))}"
    if cause := against_jumps(loop):
        return cause
    if by_hand := first_named(loop.body, outlasts_itself):
        return f"the author waits for {by_hand}, and counts on the loop's order"
    return f"the loop has over {_MOST_STATEMENTS} statements" if len(loop.body) > _MOST_STATEMENTS else None


def _against_overlap(place: Place) -> str | None:
    if not place.options.overlap:
        return SWITCHED_OFF
    if not place.options.barriers:
        return "automatic barriers are off, so the author's order stands"
    is_crowded = place.threads > _MOST_WARPGROUPS * WARPGROUP
    return f"{place.threads // WARPGROUP} warpgroups already fill each other's gaps" if is_crowded else None


def _delayable(graph: Graph) -> Iterator[frozenset[Stmt]]:
    """Each gemm, the last first, with all that must follow it and the bookkeeping that serves only those."""
    gemms = list(filter(is_gemm, graph.nodes))
    for gemm in reversed(gemms):
        delayed = graph.with_dependents([gemm])
        for node in reversed(graph.nodes):
            more = graph.with_dependents([node]) - delayed
            if (
                is_bookkeeping(node)
                and any(node in graph.within[it] for it in delayed)
                and all(map(is_bookkeeping, more))
            ):
                delayed |= more
        if not delayed.issuperset(gemms):
            yield delayed


def _against_delay(loop: For, delayed: frozenset[Stmt]) -> str | None:
    if fence := next((it for it in loop.body if it in delayed and is_fence(it)), None):
        return f"{_fence_in(fence)} would have to move into the next iteration with a gemm"
    if binding := lost_binding(loop, delayed):
        return f"a delayed gemm would need the value of {named(binding)} in the next iteration"
    return _too_few_stages(loop, delayed)


def _too_few_stages(loop: For, delayed: frozenset[Stmt]) -> str | None:
    """With one stage, the producer might wait for a delayed release before it loads what comes first in a step."""
    acquired = {it.barrier.origin for it in loop.body if isinstance(it, AwaitPhase) and it not in delayed}
    for release in (it for it in loop.body if isinstance(it, Arrive) and it.releases and it in delayed):
        # A tile that is held from one step to the next leaves the producer one stage fewer.
        needed, tile = 3 if release.barrier.origin in acquired else 2, release.releases[0]
        if tile.static_shape[0] < needed:
            return f"{tile.name} would stay in use into the next iteration, which takes at least {needed} stages"
    return None


def _against_late_wait(loop: For, place: Place, graph: Graph, releases: frozenset[Stmt]) -> str | None:
    if not place.options.late_waits:
        return SWITCHED_OFF
    if not releases:
        return "no producer loads the gemms' tiles"
    if place.threads > WARPGROUP:
        return "the warpgroups fill each other's gaps, and gain more from the stage that it would hold back"
    if any(isinstance(it, Gemm) and it.metadata is not None for it in loop.body):
        return "a sparse gemm reads its metadata from registers that the next iteration overwrites"
    if fence := next((it for it in graph.nodes if is_fence(it) or isinstance(it, Scan)), None):
        return f"no gemm may be in flight across {_fence_in(fence)}"
    return _too_few_stages(loop, releases)


def _fence_in(node: Stmt) -> str:
    """A branch or a loop is a fence for what it holds, if only the wait for a tile that it loads."""
    own = first_named((node,), lambda it: not blocks(it) and is_fence(it))
    return own or named(node) + ", which loads a tile" * bool(blocks(node))


def _why_no_gain(order: Block) -> str:
    """What waits for an iteration's last gemm before the next iteration can start its first."""
    first, last = (pick(at for at, it in enumerate(order) if is_gemm(it)) for pick in (min, max))
    results = {it.buffer for it in accesses(order[last]) if it.writes}
    for node in (it for it in (*order[last + 1 :], *order[:first]) if not is_bookkeeping(it)):
        for access in accesses(node):
            if access.buffer in results:
                return f"{named(node)} uses {access.buffer.name}, and so waits for the gemm"
            if access.writes and access.buffer in touched(order[last]):
                return f"{named(node)} overwrites the operand {access.buffer.name}, and so waits for the gemm"
        if drains_wgmma(node):
            return f"no gemm may be in flight across {named(node)}"
    return f"it would save under {1 - _WORTHWHILE:.0%} of an iteration's estimated cycles"


def _pinned(schedule: Schedule, place: Place) -> Block:
    """ptxas hoists the wait for a delayed gemm above the arithmetic that should overlap it. A fence stops that.

    It was measured to pay for two warpgroups and one reduction. With a second, ptxas's own order is faster.
    """
    order = schedule.order
    start = max(at for at, it in enumerate(order) if is_gemm(it) and it in schedule.delayed)
    end = next((at for at in range(start, len(order)) if order[start] not in schedule.in_flight[at]), len(order))
    reductions = sum(isinstance(it, Invoke) and it.intrinsic.reduces for it in order[start:end])
    return (*order[:end], Invoke("pin_order"), *order[end:]) if reductions == 1 and place.threads > WARPGROUP else order


def _drained_at_scans(order: Block) -> Block:
    """A scan's warps diverge. ptxas may serialize a gemm that reordering has left in flight there."""
    return tuple(it for stmt in order for it in ((Wait("wgmma", 0), stmt) if isinstance(stmt, Scan) else (stmt,)))


def _described(best: Schedule, written: Schedule) -> str:
    gemms = (it for it in best.order if isinstance(it, Gemm) and it.is_wgmma)
    names = (gemm.c.buffer.name + " (of the previous iteration)" * (gemm in best.delayed) for gemm in gemms)
    cycles = f"an estimated {best.interval:,.0f} cycles an iteration, for {written.interval:,.0f} as written"
    return f"the gemms into {', '.join(names)} start in that order: {cycles}"
