"""Optimization remarks: each pass says what it applied or declined, and why, where it decides."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pytile.errors import Location
from pytile.ir import statements as ir
from pytile.ir.remarks import Optimization, Remark
from pytile.ir.walk import jumps, statements

_COLLECTED: ContextVar[dict[Remark, None] | None] = ContextVar("remarks", default=None)
_NOUNS: dict[type[ir.Stmt], str] = {
    ir.Sync: "barrier", ir.NamedBarrier: "named barrier", ir.Arrive: "mbarrier arrival", ir.AwaitPhase: "mbarrier wait",
    ir.If: "branch", ir.For: "loop", ir.Loop: "while loop", ir.Split: "thread range", ir.Parallel: "parallel loop",
    ir.Break: "break", ir.Continue: "continue", ir.Assume: "T.assume", ir.Let: "assignment", ir.Store: "store",
    ir.Atomic: "atomic", ir.Gemm: "gemm", ir.Scan: "scan", ir.Reduce: "reduction", ir.Wait: "wait", ir.Copy: "copy",
    ir.TmaCopy: "TMA copy", ir.AsyncCopy: "cp.async",
}  # fmt: skip


@contextmanager
def collecting() -> Iterator[dict[Remark, None]]:
    """Gives the remarks made within, as a set in order."""
    collected: dict[Remark, None] = {}
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


def applied(optimization: Optimization, location: Location | None, reason: str) -> None:
    _add(Remark(optimization.value, True, reason, location))


def declined(optimization: Optimization, location: Location | None, reason: str) -> None:
    _add(Remark(optimization.value, False, reason, location))


def named(stmt: ir.Stmt) -> str:
    """How a reason refers to a statement, such as "the barrier at line 12"."""
    match stmt:
        case ir.Parallel(is_copy=True):
            noun = "copy"
        case ir.Wait("cp_async"):
            noun = "wait for cp.async"
        case ir.Invoke(name):
            noun = "reduction" if stmt.intrinsic.reduces else f"call of {name}"
        case _:
            noun = _NOUNS.get(type(stmt), "statement")
    return f"the {noun} at line {stmt.location.line}" if stmt.location else f"the {noun}"


def first_named(block: ir.Block, is_culprit: Callable[[ir.Stmt], object]) -> str | None:
    """The first statement, at any depth, that passes the test."""
    return next((named(it) for it in statements(block) if is_culprit(it)), None)


def against_jumps(loop: ir.For) -> str | None:
    def culprit(block: ir.Block) -> ir.Stmt:
        stmt = next(filter(jumps, block))
        return culprit((*stmt.then, *stmt.otherwise)) if isinstance(stmt, ir.If) else stmt

    return f"{named(culprit(loop.body))} may cut an iteration short" if jumps(*loop.body) else None


def against_crossing(*block: ir.Stmt) -> str | None:
    culprit = first_named(block, lambda it: it.ordering().crosses_blocks)
    return culprit and f"{culprit} may synchronize with other blocks"


def _add(remark: Remark) -> None:
    if (collected := _COLLECTED.get()) is not None:
        collected[remark] = None
