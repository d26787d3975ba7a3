"""Turns gemms, scans and the explicit level's operations into calls of tl:: templates."""

import itertools
import math
from dataclasses import replace

from pytile.errors import CompileError
from pytile.ir.dtypes import UINT32, UINT64
from pytile.ir.expressions import (
    TRUE,
    ZERO,
    Address,
    Buffer,
    Call,
    Const,
    Expr,
    Lambda,
    Patches,
    Var,
    View,
    all_of,
    as_index,
    binary,
    indices,
    product,
    static,
)
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    Arrive,
    AsyncCopy,
    AwaitPhase,
    Block,
    Gemm,
    If,
    Invoke,
    Let,
    MoveRegisters,
    NamedBarrier,
    ProxyFence,
    Scan,
    Stmt,
    Store,
    Sync,
    TensorMap,
    TmaCopy,
    TmemCopy,
    Wait,
)
from pytile.math import cdiv
from pytile.passes.alignment import alignment
from pytile.passes.build import bytes_of, flag, inside, unrolled, when, with_buffers, zero
from pytile.passes.explicit import NAMED_BARRIERS, free_barriers
from pytile.passes.im2col import im2col_coordinates
from pytile.passes.lower import tmem
from pytile.passes.lower.gemms import gemm_call
from pytile.passes.lower.runs import cp_async
from pytile.passes.place import Place, Setting, rewrite_kernel


def lower_calls(kernel: Kernel, setting: Setting) -> Kernel:
    lowering = _Lowering(kernel, setting)
    body = rewrite_kernel(kernel, setting, lowering.change).body
    kernel = replace(kernel, body=(Let(lowering.warpgroup, Call("warpgroup_index", ())), *body))
    return _with_counters(kernel, list(lowering.counters.values()), setting) if lowering.counters else kernel


def _with_counters(kernel: Kernel, counters: list[Buffer], setting: Setting) -> Kernel:
    """Those of the thread groups' barriers go after all else in shared memory."""

    def clear(counter: Buffer) -> Block:
        return unrolled("id", counter.static_shape[0], lambda number: (Store(counter, (number,), zero(UINT64)),))

    cleared = If(binary("==", kernel.thread, 0), sum(map(clear, counters), ()))
    return with_buffers(replace(kernel, body=(cleared, Invoke("sync_block"), *kernel.body)), counters, setting.target)


def _start(view: View) -> Address:
    return Address(view.buffer, view.origin)


class _Lowering:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self._kernel = kernel
        self._barrier_numbers: dict[range, int] = {}
        self._free_numbers = free_barriers(kernel, setting)
        self.warpgroup = Var("warpgroup")
        self.counters: dict[
            range | int, Buffer
        ] = {}  # AMD's barriers: a thread group's own, or the named ones of one count

    def change(self, stmt: Stmt, place: Place) -> Block | None:
        match stmt:
            case Gemm(is_tcgen05=True):
                return when(place.facts.simplify(place.is_first), tmem.gemm_call(stmt, self._kernel, place))
            case TmemCopy():
                return (tmem.copy_call(stmt, self._kernel, place),)
            case Invoke(by_leader=True):
                return when(place.facts.simplify(place.is_first), tmem.with_addresses(stmt, self._kernel))
            case Gemm():
                return (gemm_call(stmt, place, self._kernel.swizzles, self.warpgroup),)
            case Scan():
                return (self._scan(stmt, place),)
            case TmaCopy():
                return when(place.facts.simplify(place.leads(stmt.leader_step)), *_tma(stmt, place))
            case AsyncCopy(src, dst, wanted):
                ends = (src.origin, src.at(tuple(extent - 1 for extent in src.shape)))
                present = all_of(
                    wanted, *(place.facts.simplify(inside(src.buffer, end, place.options)) for end in ends)
                )
                size = static(product(src.extents)) * src.buffer.dtype.bytes
                return (cp_async(_start(dst), _start(src), size, present),)
            case Wait():
                return _wait(stmt)
            case Arrive(barrier, after_gemms=True):
                return (Invoke("barrier_arrive_by_warp_after_gemms", (_start(barrier), place.is_first)),)
            case Arrive():
                return (_arrive(stmt),)
            case AwaitPhase(barrier, parity):
                across = self._kernel.cluster != (1, 1, 1)
                return (Invoke("barrier_wait_in_cluster" if across else "barrier_wait", (_start(barrier), parity)),)
            case ProxyFence(covers_global):
                return (Invoke("proxy_fence_all" if covers_global else "proxy_fence"),)
            case MoveRegisters(count, grows):
                return (Invoke("grow_registers" if grows else "shrink_registers", template=(count,)),)
            case NamedBarrier(number, count, waits) if place.target.is_amd:
                counter = self._counter(count, number, NAMED_BARRIERS)
                return (Invoke("sync_group" if waits else "arrive_group", (counter,), (count,)),)
            case NamedBarrier(number, count, waits):
                return (Invoke("sync_threads" if waits else "arrive_threads", (number, as_index(count))),)
            case Sync():
                return self._sync(stmt, place)
        return None

    def _counter(self, owner: range | int, number: Expr, among: int) -> Address:
        return Address(self.counters.setdefault(owner, Buffer("arrivals", indices(among), UINT64, "shared")), (number,))

    def _sync(self, sync: Sync, place: Place) -> Block:
        warp, (first, last) = place.target.warp_size, (place.group[0], place.group[-1])
        if sync.reach == "warp":
            return (Invoke("sync_warp"),)
        if place.threads == self._kernel.threads or sync.reach == "block":
            return (Invoke("sync_block" if sync.reach == "group" else f"sync_{sync.reach}"),)
        if sync.reach != "group":
            raise CompileError(f"every thread of the {sync.reach} must reach this", "move it out of the thread range")
        if place.is_within_a_warp:
            mask = Const((1 << place.threads) - 1 << first % warp, UINT64 if warp == 64 else UINT32)
            return (Invoke("sync_warp", (mask,)),) if place.threads > 1 else ()
        if place.target.is_amd:
            return (Invoke("sync_group", (self._counter(place.group, ZERO, 1),), (place.threads,)),)
        if place.shares_warps:
            cause = f"threads {first} to {last} need a barrier here, which takes whole warps"
            raise CompileError(cause, f"bound the range by multiples of {warp}")
        if place.group not in self._barrier_numbers:
            if not self._free_numbers:
                raise CompileError("the block's 16 named barriers are all in use", "use fewer, or fewer thread ranges")
            self._barrier_numbers[place.group] = self._free_numbers.pop(0)
        return (Invoke("sync_threads", indices(self._barrier_numbers[place.group], cdiv(place.threads, warp) * warp)),)

    def _scan(self, scan: Scan, place: Place) -> Stmt:
        shape = tuple(map(static, scan.dst.shape))
        length = shape[scan.axis] if shape else 1
        line, step = Var("line"), Var("step")

        def position(along: Expr) -> tuple[Expr, ...]:
            return tuple(along if axis == scan.axis else line for axis in range(len(shape)))

        def run(view: View) -> int:
            """How many neighbours one access can take; 0 if the line runs across the rows."""
            if not shape or view.axes[scan.axis] != len(view.extents) - 1:
                return 0
            swizzled = view.buffer in self._kernel.swizzles
            widest = alignment(view.buffer, view.at(position(ZERO)), swizzled, place) // view.buffer.dtype.bytes
            return math.gcd(widest, length) if scan.reverse else widest  # a line's last vector may be short

        views = (scan.src, scan.dst)
        functions = (Lambda((line, step), Address(view.buffer, view.at(position(step)))) for view in views)
        template = (math.prod(shape) // length, length, flag(scan.reverse), min(map(run, views)), place.threads)
        member = "run_by_threads" if place.shares_warps else "run_auto"
        return Invoke("CumSum2D" if scan.op == "sum" else "CumMax2D", (*functions, place.member), template, member)


def _tma(copy: TmaCopy, place: Place) -> Block:
    tensor, tile = (copy.src, copy.dst) if copy.barrier else (copy.dst, copy.src)
    size = bytes_of(tile)
    barrier = (_start(copy.barrier),) if copy.barrier else ()
    mask = () if copy.multicast is None else (copy.multicast,)
    action = "add" if copy.adds else "multicast" if mask else "load" if barrier else "store"
    calls = [Invoke("barrier_expect", (*barrier, size))] if barrier and copy.by_hand and not copy.is_expected else []
    if copy.map:
        steps = copy.map.box[-len(tensor.extents) :]
        for corner in itertools.product(*(range(0, static(tensor.extents[it]), steps[it]) for it in tensor.axes)):
            box, at = Address(tile.buffer, tile.at(indices(*corner))), tensor.at(indices(*corner))
            sides: tuple[Expr | TensorMap, ...] = (box, copy.map, *barrier, *mask) if barrier else (copy.map, box)
            if isinstance(tensor, Patches):
                name, at = f"im2col_{action}", im2col_coordinates(tensor, at[0], at[1], place.facts)
            else:
                name, at = f"tma_{action}", at[::-1]
            calls.append(Invoke(name, (*sides, *(Call("saturate", (index,)) for index in at))))
    else:
        calls.append(Invoke(f"bulk_{action}", (_start(copy.dst), _start(copy.src), size, *barrier, *mask)))
    return tuple(calls) if barrier else (*calls, Invoke("tma_store_commit"))


def _arrive(arrive: Arrive) -> Stmt:
    barrier = _start(arrive.barrier)
    if arrive.block is not None:
        return Invoke("barrier_arrive_in", (barrier, arrive.block))
    if arrive.expected_bytes:
        return Invoke("barrier_arrive_expect", (barrier, as_index(arrive.expected_bytes)))
    if (both := arrive.in_cluster) is not None:
        return Invoke("barrier_arrive_by_warp_in_cluster", (barrier,) if both == TRUE else (barrier, both))
    manner = "_by_warp" if arrive.by_warp else "_after_copies" if arrive.after_copies else ""
    return Invoke(f"barrier_arrive{manner}", (barrier,))


def _wait(wait: Wait) -> Block:
    match wait.unit:
        case "wgmma":
            held = dict.fromkeys(access.buffer for access in wait.completes if access.buffer.scope == "fragment")
            return (Invoke("wgmma_await", tuple(Address(buffer, ()) for buffer in held), (wait.pending,)),)
        case "tma_store":
            return (Invoke("tma_store_wait", template=(wait.pending, flag(True)) if wait.written else (wait.pending,)),)
        case "tcgen05":
            return ()  # the mbarrier before it has done the waiting
        case "cp_async":
            return (Invoke("cp_async_wait", template=(wait.pending,)),)
