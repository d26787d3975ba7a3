"""Says what a statement became: a gemm once it is planned, and any other once it is dealt out to threads."""

from collections.abc import Iterator

from pytile.ir.expressions import Address, Buffer
from pytile.ir.matrix import GemmPlan, MatrixInstruction
from pytile.ir.statements import Atomic, Gemm, Invoke, Stmt, Store, TensorMap
from pytile.ir.walk import loads

IN_MEMORY = ("global", "shared")

_FAMILIES = {"mma": "mma.sync", "wgmma": "WGMMA", "tcgen05": "tcgen05", "mfma": "MFMA", "wmma": "WMMA"}
_CALLS = {
    "tma_load": "TMA load", "tma_multicast": "TMA load for several blocks", "tma_store": "TMA store",
    "tma_add": "TMA atomic add", "bulk_load": "bulk TMA load", "bulk_multicast": "bulk TMA load for several blocks",
    "im2col_load": "TMA im2col load", "im2col_multicast": "TMA im2col load for several blocks",
    "bulk_store": "bulk TMA store", "bulk_add": "bulk TMA atomic add", "store_matrices": "stmatrix",
    "store_subtile": "staging in shared memory", "TmemCopy": "a copy between registers and tensor memory",
    "Reduce": "a reduction in registers and across lanes", "CumSum2D": "a scan", "CumMax2D": "a scan",
    "sync_block": "a barrier for the block", "sync_threads": "a named barrier", "sync_group": "a named barrier",
    "sync_cluster": "a barrier for the cluster", "sync_grid": "a barrier for the grid",
    "sync_cluster_relaxed": "a barrier for the cluster", "send_to_block": "a store to a block of the cluster",
    "barrier_wait": "a wait on an mbarrier", "barrier_wait_in_cluster": "a wait on an mbarrier",
    "wgmma_await": "a wait for WGMMA", "cp_async_wait": "a wait for cp.async", "tma_store_wait": "a wait for TMA",
}  # fmt: skip


def became(stmt: Stmt) -> Iterator[str]:
    """Arithmetic and bookkeeping go unsaid."""
    match stmt:
        case Invoke(imported=True):
            yield f"a call of {stmt.name}"
        case Gemm(plan=GemmPlan(instruction)):
            yield _mma(instruction)
        case Invoke("cp_async", (Address(tile), Address(tensor), *_), (size,)):
            yield f"{size}-byte cp.async from {tensor.name} to {tile.name}"
        case Invoke(name, args) if name in _CALLS:
            boxes = (f", in boxes of {' x '.join(map(str, it.box))}" for it in args if isinstance(it, TensorMap))
            yield _CALLS[name] + next(boxes, "")
        case Invoke("atomic_add_vector", (Address(tensor), _), (int(count),)):
            yield f"{count * tensor.dtype.bytes}-byte atomic adds on {tensor.name}"
        case Atomic(op, buffer):
            yield f"atomic {op} on {buffer.name}"
    for address, size, writes in own_moves(stmt):
        yield f"{size}-byte {'stores to' if writes else 'loads from'} {address.buffer.name}"


def own_moves(stmt: Stmt) -> Iterator[tuple[Address, int, bool]]:
    """A thread's plain accesses to memory: where, how many bytes, and whether it writes."""
    found = [(load.buffer, load.indices, 1, False) for load in loads(stmt)]
    match stmt:
        case Store(buffer, at):
            found.append((buffer, at, 1, True))
        case Invoke("copy" | "copy_or_zero", (Address() as to, Address() as source, *_), (int(count),), imported=False):
            found += [(source.buffer, source.indices, count, False), (to.buffer, to.indices, count, True)]
    for buffer, at, count, writes in found:
        if buffer.scope in IN_MEMORY:
            yield Address(buffer, at), count * buffer.dtype.bytes, writes


def shape_of(buffer: Buffer) -> str:
    return f"{' x '.join(map(str, buffer.static_shape)) or 1} of {buffer.dtype}"


def _mma(it: MatrixInstruction) -> str:
    """Its depth is in A's stored elements."""
    traits = {
        "2:4 sparse": it.is_sparse,
        "with block scales": it.scale_block,
        f"A in {'tensor memory' if it.family == 'tcgen05' else 'registers'}": it.a_in_registers,
    }
    named = (name for name, holds in traits.items() if holds)
    return ", ".join([f"{_FAMILIES[it.family]} {it.m} x {it.n} x {it.k}", f"{it.a} by {it.b} into {it.c}", *named])
