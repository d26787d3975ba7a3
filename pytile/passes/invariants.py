"""What each pass makes true, and which passes rely on it. This is why they stand in the order that they do."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NoReturn

from pytile.analysis.uniformity import Uniformity
from pytile.ir.effects import own_accesses
from pytile.ir.expressions import Const
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.statements import (
    AllReduce,
    Assume,
    Atomic,
    Block,
    Break,
    Comment,
    Continue,
    Copy,
    Declare,
    Fill,
    FinalizeReducer,
    For,
    Gemm,
    If,
    Invoke,
    Let,
    Loop,
    Parallel,
    Reduce,
    ReducerUpdate,
    Split,
    Stmt,
    Store,
)
from pytile.ir.verifier import Verifier
from pytile.ir.walk import map_blocks, statements
from pytile.passes.build import without_unused_lets
from pytile.passes.layout.conflicts import conflicts_in
from pytile.passes.normalize.convergence import needs_thread_group
from pytile.passes.place import Setting, find

_THREAD_LEVEL = Let | Assume | Declare | Comment | Store | Atomic | Invoke | If | For | Loop | Break | Continue

Rule = Callable[[Stmt, Kernel], object]  # whether a statement keeps it
Search = Callable[[Kernel, Setting], Iterator[Stmt]]  # for the statements that break it


class InvariantError(AssertionError):
    """A fault of the compiler: a pass ran too early, or broke what another had made true."""


@record()
class Invariant:
    text: str
    made_by: str
    needed_by: str = ""  # the first passes that rely on it
    rule: Rule | None = None  # which holds after every pass from then on
    search: Search | None = None  # too slow for that, so tried only at the end of its own phase


def _has_layouts(stmt: Stmt, kernel: Kernel) -> bool:
    if isinstance(stmt, Parallel):
        return stmt.layout is not None
    return not isinstance(stmt, Store) or stmt.buffer.scope != "fragment" or stmt.buffer in kernel.layouts


def _has_offsets(stmt: Stmt, kernel: Kernel) -> bool:
    return all(it.buffer in kernel.offsets for it in stmt.accesses() if it.buffer.scope in ("shared", "barrier"))


def _is_plain_loop(stmt: Stmt, kernel: Kernel) -> bool:
    extents = stmt.extents if isinstance(stmt, Parallel) else ()
    return not isinstance(stmt, Copy | Fill) and all(isinstance(extent, Const) for extent in extents)


def _divergent_operations(kernel: Kernel, setting: Setting) -> Iterator[Stmt]:
    return filter(needs_thread_group, statements(tuple(Uniformity(kernel).divergent)))


def _live(block: Block) -> Block:
    return without_unused_lets(tuple(map_blocks(it, _live) for it in block))


def _conflicting_loops(kernel: Kernel, setting: Setting) -> Iterator[Stmt]:
    uniformity = Uniformity(kernel)
    for loop, place in find(Parallel, kernel, setting):
        live = replace(loop, body=_live(loop.body))  # a load whose value goes nowhere conflicts with nothing
        if any(it.certain for it in conflicts_in(live, place, uniformity)):
            yield loop


def _fragment_accesses(kernel: Kernel, setting: Setting) -> Iterator[Stmt]:
    return (
        it for it in statements(kernel.body) if any(access.buffer.scope == "fragment" for access in own_accesses(it))
    )


INVARIANTS = (
    Invariant("the author's layouts fit the target's warps", "check_fixed_layouts", "expand_reducers"),
    Invariant(
        "reducers are expanded",
        "expand_reducers",
        "localise_fragments",
        lambda stmt, _: not isinstance(stmt, ReducerUpdate | FinalizeReducer),
    ),
    Invariant("each fragment is one array for the block", "localise_fragments", "expand_all_reduces"),
    Invariant(
        "all-reduces are expanded",
        "expand_all_reduces",
        "share_single_thread_stores add_threads settle_lanes",
        lambda stmt, _: not isinstance(stmt, AllReduce),
    ),
    Invariant("a single thread's store to a fragment reaches all", "share_single_thread_stores", "form_thread_groups"),
    Invariant("the block has all its threads", "add_threads", "form_thread_groups"),
    Invariant("warp operations fit the target's warps", "settle_lanes", "form_thread_groups"),
    Invariant("thread ranges are explicit", "form_thread_groups", "split_branches run_uniform_stores_once"),
    Invariant("no divergent branch needs a barrier", "split_branches", "require_agreement"),
    Invariant("the threads agree on what their operations depend on", "require_agreement", "check_convergence"),
    Invariant("all threads reach each tile operation", "check_convergence", "plan_gemms", search=_divergent_operations),
    Invariant("how often each statement runs is fixed", "run_uniform_stores_once", "forward_stores infer_layouts"),
    Invariant("the target has every operation", "check_target", "plan_gemms"),
    Invariant("operands are in the memory that they need", "place_operands", "resolve_reshapes make_loops"),
    Invariant("each operand has one shape, where it can", "resolve_reshapes", "plan_gemms"),
    Invariant("the bounds of integer variables are known", "bound_variables", "resolve_reshapes"),
    Invariant(
        "every gemm has an instruction",
        "plan_gemms",
        "complete_waits clear_by_first_gemm move_to_tmem",
        lambda stmt, _: not isinstance(stmt, Gemm) or stmt.plan,
    ),
    Invariant("the author's waits say what they complete", "complete_waits", "plan_schedule"),
    Invariant("tensor memory holds the accumulators of tcgen05", "move_to_tmem", "make_loops"),
    Invariant("copies are parallel loops of constant extents", "make_loops", "merge_row_loops", _is_plain_loop),
    Invariant("copies of single rows are merged", "merge_row_loops", "infer_layouts"),
    Invariant("the iterations of each parallel loop are independent", "make_loops", search=_conflicting_loops),
    Invariant("every fragment and parallel loop has a layout", "infer_layouts", "repair_layouts", _has_layouts),
    Invariant("each thread holds the elements that it uses", "repair_layouts", "defer_reductions expand_reductions"),
    Invariant(
        "reductions are expanded", "expand_reductions", "select_tma_stores", lambda it, _: not isinstance(it, Reduce)
    ),
    Invariant("every TMA copy has its descriptor", "select_tma_stores", "plan_schedule"),
    Invariant("the kernel has its plan", "plan_schedule", "rasterize"),
    Invariant("each block knows its tiles", "rasterize", "specialize_warps"),
    Invariant("the producer's loads have left the consumers' loops", "specialize_warps", "prefetch_loads"),
    Invariant("every shared buffer has its bytes", "prefetch_loads", "pipeline_loops", _has_offsets),
    Invariant("each mainloop has its order", "pipeline_loops", "expand_epilogues"),
    Invariant("every asynchronous operation is in its final place", "expand_epilogues", "widen_stores defer_waits"),
    Invariant("every asynchronous operation has its wait", "defer_waits", "plan_tmem"),
    Invariant("tensor memory has its barriers", "plan_tmem", "place_barriers"),
    Invariant("barriers order the accesses that conflict", "place_barriers", "place_fences"),
    Invariant("fences order the async proxy", "place_fences", "align_rows lower_calls"),
    Invariant("every copy stays inside its tensors", "guard_copies", "distribute_loops"),
    Invariant("comments head the parts of the kernel", "mark_sections", "lower_calls"),
    Invariant(
        "only loops and thread ranges are left to lower", "lower_calls", "add_final_cluster_barrier distribute_loops"
    ),
    Invariant(
        "each thread has its own loops",
        "distribute_loops",
        "hoist_loads name_loads lower_addresses",
        lambda stmt, _: isinstance(stmt, _THREAD_LEVEL | Split),
    ),
    Invariant("fragments are arrays of registers", "distribute_loops", search=_fragment_accesses),
    Invariant("each load is where it will run, so it can be given its guard", "hoist_loads", "name_loads"),
    Invariant("loaded indices have names", "name_loads", "lower_addresses"),
    Invariant(
        "every statement can be printed as C++",
        "lower_addresses",
        "choose_widths hide_counters",
        lambda stmt, _: isinstance(stmt, _THREAD_LEVEL),
    ),
    Invariant("no step of an index can overflow", "choose_widths", "hide_counters"),
    Invariant("nothing is left that no statement uses", "tidy", "declare_locals"),
    Invariant("the loops that pick registers are unrolled", "tidy", "select_registers"),
    Invariant("small local arrays have constant indices", "select_registers", "choose_widths"),
)


def check_needs(step: str, done: Collection[str]) -> None:
    for invariant in INVARIANTS:
        if invariant.made_by not in done and step in invariant.needed_by.split():
            raise InvariantError(
                f"{step} needs the invariant that {invariant.text}, but {invariant.made_by} has not run"
            )


class Watch:
    """Verifies one kernel after every pass."""

    def __init__(self, traced: Kernel, setting: Setting) -> None:
        self._verifier, self._setting, self._searched = Verifier(traced), setting, set[Invariant]()

    def check(self, kernel: Kernel, done: list[str], ends_phase: bool) -> None:
        def fail(stmt: Stmt, text: str) -> NoReturn:
            raise InvariantError(
                f"after {done[-1]}, {type(stmt).__name__} at {stmt.location} breaks the invariant that {text}"
            )

        if flaw := self._verifier.first_flaw(kernel):
            fail(*flaw)
        everything = list(statements(kernel.body))
        for invariant in (it for it in INVARIANTS if it.made_by in done):
            for stmt in everything if invariant.rule else ():
                if invariant.rule and not invariant.rule(stmt, kernel):
                    fail(stmt, invariant.text)
            if invariant.search and ends_phase and invariant not in self._searched:
                self._searched.add(invariant)
                for stmt in invariant.search(kernel, self._setting):
                    fail(stmt, invariant.text)
