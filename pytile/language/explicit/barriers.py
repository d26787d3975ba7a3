"""The barriers and fences that order one thread group's work before another's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir.dtypes import INT32, UINT64
from pytile.ir.expressions import Address, Buffer, Const, cast, indices
from pytile.ir.statements import Arrive, AwaitPhase, If, Invoke, NamedBarrier, ProxyFence, Stmt, Sync
from pytile.language.control.kernels import sync_threads
from pytile.language.core.arrays import Array
from pytile.language.core.intrinsics import thread_number
from pytile.language.core.mbarriers import Barrier, arrive_after_gemms, barrier_view, emit_per_thread
from pytile.language.core.trace import current
from pytile.language.core.values import Index, condition, converted, index, static_int
from pytile.language.core.views import Region
from pytile.language.explicit.clusters import checked_rank, get_cluster_size

_MOST_PENDING = (1 << 20) - 1  # arrivals, or bytes


def alloc_barrier(arrive_count: int | Sequence[int]) -> Array:
    """An mbarrier whose phases each end after this many arrivals, or for a list an array of them.

    They are set up once, when the kernel starts. A bare name means the first.
    """
    given = arrive_count if isinstance(arrive_count, Sequence) else [arrive_count]
    counts = [static_int(count, "`arrive_count`") for count in given]
    if not counts or not all(1 <= count <= _MOST_PENDING for count in counts):
        raise CompileError(
            f"a barrier cannot wait for {arrive_count} arrivals", f"give counts from 1 to {_MOST_PENDING:,}"
        )
    return new_barriers(counts)


def new_barriers(counts: Sequence[int], is_relaxed: bool = False) -> Array:
    """If `is_relaxed`, the cluster barrier after the set-up publishes only that, and so needs no memory fence."""
    trace = current()
    buffer = Buffer("barrier", indices(len(counts)), UINT64, "barrier", location=trace.location)
    trace.require_kernel().buffers.add(buffer)
    trace.unnamed.add(buffer)
    calls = (
        Invoke("barrier_init", (Address(buffer, indices(n)), Const(count)), location=trace.location)
        for n, count in enumerate(counts)
    )
    _initialise(calls, is_relaxed)
    return Array(Region.whole(buffer))


alloc_cluster_barrier = alloc_barrier  # any barrier of a cluster's block takes arrivals from the others


def _initialise(calls: Iterable[Stmt], is_relaxed: bool) -> None:
    """One thread sets up all of a kernel's barriers, before any other thread of the cluster goes on."""
    prologue, location = current().require_kernel().prologue, current().location
    for at, stmt in enumerate(prologue):
        match stmt:
            case If(then=(*earlier, Invoke("barrier_init_fence") as fence)):
                prologue[at] = replace(stmt, then=(*earlier, *calls, fence))
                return
    prologue += (
        If(condition(thread_number() == 0), (*calls, Invoke("barrier_init_fence")), location=location),
        Invoke("sync_cluster_relaxed", location=location)
        if is_relaxed
        else Sync("cluster" if get_cluster_size() > 1 else "group", location=location),
    )


def ptx_init_barrier_thread_count(barrier: Barrier, thread_count: int) -> None:
    """Sets up an mbarrier anew. One thread does it while none uses the barrier, and a block barrier follows."""
    view, count = barrier_view(barrier), cast(index(thread_count, "`thread_count`"), INT32)
    emit_per_thread(Invoke("barrier_init", (Address(view.buffer, view.origin), count)))
    emit_per_thread(Invoke("barrier_init_fence"))


def ptx_fence_barrier_init() -> None:
    """Changes nothing: setting up an mbarrier includes this fence."""


def mbarrier_arrive(mbarrier: Barrier, cta_id: Index | None = None) -> None:
    """One arrival for each thread that gets here: on this block's barrier, or on that of a block of its cluster."""
    block = None if cta_id is None else checked_rank(cta_id)
    emit_per_thread(Arrive(barrier_view(mbarrier), block=block if get_cluster_size() > 1 else None))


def mbarrier_wait_parity(mbarrier: Barrier, parity: Index) -> None:
    """Returns once the phase with this parity is over. On a new barrier, 1 passes at once and 0 waits."""
    phase = converted(parity, INT32)
    if isinstance(phase, Const) and phase.value not in (0, 1):
        raise CompileError(f"a parity is 0 or 1, not {phase.value}", "take the number of the phase modulo 2")
    emit_per_thread(AwaitPhase(barrier_view(mbarrier), phase))


barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity


def mbarrier_expect_tx(mbarrier: Barrier, tx: Index) -> None:
    """Each thread that gets here adds `tx` to the bytes that the phase waits for. T.tma_copy announces its own."""
    barrier, size = barrier_view(mbarrier), cast(index(tx, "`tx`"), INT32)
    if isinstance(size, Const) and not 0 <= size.value <= _MOST_PENDING:
        raise CompileError(f"a barrier cannot wait for {size.value} bytes", f"announce 0 to {_MOST_PENDING:,}")
    address = Address(barrier.buffer, barrier.origin)
    emit_per_thread(Invoke("barrier_expect", (address, size)))


def mbarrier_arrive_expect_tx(mbarrier: Barrier, tx: Index) -> None:
    """T.mbarrier_expect_tx, and then T.mbarrier_arrive."""
    mbarrier_expect_tx(mbarrier, tx)
    mbarrier_arrive(mbarrier)


def cp_async_barrier_noinc(barrier: Barrier) -> None:
    """Each thread arrives, not now but when the cp.async that it has started have landed."""
    emit_per_thread(Arrive(barrier_view(barrier), after_copies=True))


def tcgen05_mma_arrive(mbar: Barrier, arrive_2cta: bool = False) -> None:
    """One arrival, when the tcgen05 gemms and copies that this range of threads has started have ended."""
    refuse_two_cta(arrive_2cta)
    arrive_after_gemms(mbar)


def refuse_two_cta(is_asked_for: bool) -> None:
    if is_asked_for:
        raise CompileError("tcgen05 across two blocks is not supported", "give each block a whole gemm of its own")


def named_barrier_arrive(barrier_id: Index, thread_count: int) -> None:
    """Counts towards a T.sync_threads(barrier_id, thread_count) of other threads, without waiting for them."""
    sync_threads(barrier_id, static_int(thread_count, "`thread_count`"))
    body = current().scope.body
    assert isinstance(body[-1], NamedBarrier)
    body[-1] = replace(body[-1], waits=False)


def fence_proxy_async() -> None:
    """Orders this thread's ordinary accesses to shared memory before later ones by TMA and WGMMA."""
    current().emit(ProxyFence())
