"""What the operations on mbarriers share."""

from __future__ import annotations

from pytile.errors import CompileError
from pytile.ir.expressions import ONE, Address, View
from pytile.ir.statements import Invoke, Stmt
from pytile.language.core.arrays import Array, Element
from pytile.language.core.operands import as_place
from pytile.language.core.trace import current
from pytile.language.core.views import as_buffer

Barrier = Array | Element


def barrier_view(barrier: object) -> View:
    """The one mbarrier that an operand means."""
    barrier = as_place(barrier)
    if not isinstance(barrier, Array | Element) or barrier.storage.scope != "barrier":
        raise CompileError(
            f"a barrier from T.alloc_barrier is needed here, not {barrier!r}",
            "pass one, as in `T.barrier_wait(full[stage], parity)`",
        )
    (position,) = barrier.region.origin if isinstance(barrier, Array) else barrier.position
    return View(as_buffer(barrier.storage), (current().pin(position, "stage"),), (ONE,))


def emit_per_thread(stmt: Stmt) -> None:
    """For a statement that each thread must run exactly once."""
    if current().within("parallel"):
        raise CompileError(
            "each thread does this for itself, so it cannot be inside T.Parallel",
            "move it out of the loop, or make the loop T.serial",
        )
    current().emit(stmt)


def arrive_after_gemms(mbar: Barrier) -> None:
    barrier = barrier_view(mbar)
    emit_per_thread(Invoke("barrier_arrive_after_gemms", (Address(barrier.buffer, barrier.origin),), by_leader=True))
