"""Values that pass between the lanes of a warp. Every lane in `mask` must make the same call.

Votes, and shuffles of width 64, span a warp of 64 lanes. The rest stay within a run of 32 on every target.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from pytile.errors import CompileError
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.dtypes import INT32, UINT32, UINT64, DType
from pytile.ir.expressions import TRUE, Call, Const, Expr
from pytile.ir.statements import Invoke
from pytile.ir.walk import loads, variables
from pytile.ir.warps import NARROWEST_WARP, WHOLE_WARP
from pytile.language.core.intrinsics import result_of
from pytile.language.core.keywords import tvm_keywords
from pytile.language.core.promotion import typed
from pytile.language.core.trace import Scope, current
from pytile.language.core.values import Index, Scalar, Value, condition, converted, index, term
from pytile.language.threads.warps import get_lane_idx

ALL_LANES = 0xFFFFFFFF  # however many the warp has
_WIDTHS = (1, 2, 4, 8, 16, 32, 64)


def shfl_sync(value: Scalar, srcLane: Index, width: Index = NARROWEST_WARP, mask: Index = ALL_LANES) -> Value:
    """The value of lane `srcLane` of this lane's group of `width`."""
    return _shuffle("shfl", value, srcLane, width, mask)


def shfl_xor(value: Scalar, delta: Index, width: Index = NARROWEST_WARP, mask: Index = ALL_LANES) -> Value:
    """The value of lane `lane ^ delta`, or this lane's own if that is in a later group of `width`."""
    return _shuffle("shfl_xor", value, delta, width, mask)


def shfl_up(value: Scalar, delta: Index, width: Index = NARROWEST_WARP, mask: Index = ALL_LANES) -> Value:
    """The value of lane `lane - delta`, or this lane's own if that is outside its group of `width`."""
    return _shuffle("shfl_up", value, delta, width, mask)


def shfl_down(value: Scalar, delta: Index, width: Index = NARROWEST_WARP, mask: Index = ALL_LANES) -> Value:
    """The value of lane `lane + delta`, or this lane's own if that is outside its group of `width`."""
    return _shuffle("shfl_down", value, delta, width, mask)


@tvm_keywords
def tvm_warp_shuffle(mask: Index, value: Scalar, warp_id: Index, width: Index, warp_size: Index) -> Value:
    """T.shfl_sync, with the mask first."""
    return shfl_sync(value, warp_id, width, mask)


@tvm_keywords
def tvm_warp_shuffle_xor(mask: Index, value: Scalar, lane_mask: Index, width: Index, warp_size: Index) -> Value:
    """T.shfl_xor, with the mask first."""
    return shfl_xor(value, lane_mask, width, mask)


@tvm_keywords
def tvm_warp_shuffle_up(mask: Index, value: Scalar, offset: Index, width: Index, warp_size: Index) -> Value:
    """T.shfl_up, with the mask first."""
    return shfl_up(value, offset, width, mask)


@tvm_keywords
def tvm_warp_shuffle_down(mask: Index, value: Scalar, offset: Index, width: Index, warp_size: Index) -> Value:
    """T.shfl_down, with the mask first."""
    return shfl_down(value, offset, width, mask)


def sync_warp(mask: Index | None = None) -> None:
    """Waits for the lanes in `mask`, by default all, and orders their accesses to shared memory."""
    current().emit(Invoke("sync_warp", () if mask is None else (_lanes(mask),)))


def ballot_sync(predicate: Scalar, mask: Index = ALL_LANES) -> Value:
    """A uint64 with a bit for each lane whose predicate is true."""
    return _exchange(Invoke("ballot", (condition(predicate), _lanes(mask))), UINT64, "ballot")


def ballot(predicate: Scalar) -> Value:
    """T.ballot_sync over the whole warp."""
    return ballot_sync(predicate)


def activemask() -> Value:
    """A uint64 with a bit for each lane that takes the branches around this call."""
    trace, draft = current(), current().require_kernel()
    here = trace.scope
    refusal = CompileError(
        "in a loop that some lanes may leave early, or after T.thread_return, it is not known which lanes are together",
        "call T.activemask() earlier, and narrow it with T.ballot_sync(condition, mask)",
        trace.location,
    )
    loops = [scope for scope in here.outwards() if scope.is_loop]
    uniform = trace.root.variables.union(draft.blocks, *(loop.counters for loop in loops))
    extents = [trace.facts.expand(extent) for loop in loops for extent in loop.counters.values()]
    are_counted = all(loop.kind != "parallel" and loop.counters for loop in loops)
    if draft.returns or not are_counted or any(loads(it) or not variables(it) <= uniform for it in extents):
        raise refusal

    def check_exits(loop: Scope) -> None:
        if loop.jumps or draft.returns:
            raise refusal

    for loop in loops:
        loop.at_end.append(partial(check_exits, loop))
    mask = Value(Call("present_lanes", (draft.thread,), UINT64, (draft.threads,)))
    voters: Index = mask if draft.threads % NARROWEST_WARP else ALL_LANES
    try:
        # The lanes vote just before each branch, while they are surely together.
        for branch in (scope for scope in reversed(here.outwards()) if scope.guard != TRUE):
            trace.scope = next(scope for scope in branch.outwards()[1:] if scope.condition is None)
            voters = mask = ballot_sync(Value(branch.guard), voters)
            trace.name(mask.expr, "lanes")
    finally:
        trace.scope = here
    return mask


@tvm_keywords
def tvm_warp_activemask() -> Value:
    """T.activemask as a uint32, for this lane's run of 32."""
    return (activemask() >> get_lane_idx() // NARROWEST_WARP * NARROWEST_WARP).astype(UINT32)


def any_sync(predicate: Scalar, mask: Index = ALL_LANES) -> Value:
    """1 if any lane has a true predicate, else 0."""
    return (ballot_sync(predicate, mask) != 0).astype(INT32)


def all_sync(predicate: Scalar, mask: Index = ALL_LANES) -> Value:
    """1 if every lane has a true predicate, else 0."""
    return (ballot_sync(~Value(condition(predicate)), mask) == 0).astype(INT32)


def match_any_sync(value: Scalar, mask: Index = ALL_LANES) -> Value:
    """A uint32 with a bit for each lane of this run of 32 whose value has the same bits as this lane's."""
    return _exchange(Invoke("match_any", (typed(term(value)), _lanes(mask))), UINT32, "peers")


def match_all_sync(value: Scalar, mask: Index = ALL_LANES) -> Value:
    """`mask` if the values of all its lanes in this run of 32 have the same bits, else 0."""
    return _exchange(Invoke("match_all", (typed(term(value)), _lanes(mask))), UINT32, "peers")


def warp_reduce_sum(value: Scalar) -> Value:
    """The sum over a run of 32 lanes, in each of them."""
    return _reduce("Sum", value)


def warp_reduce_max(value: Scalar) -> Value:
    """The largest value of a run of 32 lanes, in each of them."""
    return _reduce("Max", value)


def warp_reduce_min(value: Scalar) -> Value:
    """The smallest value of a run of 32 lanes, in each of them."""
    return _reduce("Min", value)


def warp_reduce_bitand(value: Scalar) -> Value:
    """The bits that all values of a run of 32 lanes have, in each of them."""
    return _reduce("BitAnd", value)


def warp_reduce_bitor(value: Scalar) -> Value:
    """The bits that any value of a run of 32 lanes has, in each of them."""
    return _reduce("BitOr", value)


def _lanes(mask: Index) -> Expr:
    """It keeps its 32 or 64 bits until the target is known."""
    index(mask, "a mask of lanes")
    lanes = typed(term(mask))
    if isinstance(lanes, Const):
        return (
            WHOLE_WARP
            if lanes.value in (ALL_LANES, -1)
            else converted(mask, UINT32 if -(2**31) <= lanes.value < 0 else UINT64)
        )
    return converted(mask, UINT64 if lanes.dtype.bits == 64 else UINT32)


def _exchange(call: Invoke, dtype: DType, default_name: str) -> Value:
    result = result_of(call, dtype, default_name)
    if call.name == "warp_reduce" or call.args[-1] == WHOLE_WARP:
        # It changes nothing and needs every lane, so it may run even in an operand that is skipped.
        current().effect_results -= {result.expr}
    return result


def _shuffle(name: str, value: Scalar, source: Index, width: Index, mask: Index) -> Value:
    moved, group = typed(term(value)), index(width, "`width`")
    if isinstance(group, Const) and group.value not in _WIDTHS:
        raise CompileError(
            f"a shuffle cannot have the width {group.value}",
            "use 1, 2, 4, 8, 16 or 32, or 64 where warps are that wide",
        )
    if _is_same_in_each_warp(moved, group):
        return Value(moved)  # so that a branch on it can make a thread range
    return _exchange(Invoke(name, (moved, index(source, "a lane"), group, _lanes(mask))), moved.dtype, "shuffled")


def _is_same_in_each_warp(value: Expr, width: Expr) -> bool:
    """Whether it follows from the thread index alone, as `tx // 32` does."""
    trace, draft = current(), current().require_kernel()
    if not isinstance(width, Const) or variables(value := trace.facts.expand(value)) != {draft.thread}:
        return False
    threads = np.arange(draft.threads)
    try:
        values = evaluate(value, {draft.thread: threads})
    except LookupError:
        return False
    return bool((values == values[threads - threads % max(int(width.value), NARROWEST_WARP)]).all())


def _reduce(operator: str, value: Scalar) -> Value:
    own = typed(term(value))
    if own.dtype.is_float and operator.startswith("Bit"):
        raise CompileError(f"this needs an integer, not {own.dtype}", "get at a float's bits with T.reinterpret")
    template = (f"tl::{operator}", current().require_kernel().threads)
    return _exchange(Invoke("warp_reduce", (own,), template), own.dtype, "reduced")
