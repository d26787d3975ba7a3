"""Turns gemms, scans and the explicit level's operations into calls of tl:: templates."""

import itertools
import math
from dataclasses import replace

from pytile.ir.dtypes import INT32
from pytile.ir.expressions import (
    ZERO,
    Address,
    Call,
    Expr,
    Lambda,
    Var,
    View,
    as_index,
    cast,
    static,
)
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    Arrive,
    AwaitPhase,
    Block,
    Gemm,
    Invoke,
    Let,
    ProxyFence,
    Scan,
    Stmt,
    Sync,
    TmaCopy,
    Wait,
)
from pytile.passes.alignment import WIDEST_ACCESS, alignment
from pytile.passes.build import when
from pytile.passes.place import Place, Setting, rewrite_kernel
from pytile.targets.matrices import ATOM_COLUMNS, WARP, WARP_ROWS, WARPGROUP


def lower_calls(kernel: Kernel, setting: Setting) -> Kernel:
    lowering = _Lowering(kernel)
    body = rewrite_kernel(kernel, setting, lowering.change).body
    return replace(kernel, body=(Let(lowering.warpgroup, Call("warpgroup_index", ())), *body))


def _start(view: View) -> Address:
    return Address(view.buffer, view.origin)


class _Lowering:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._barrier_numbers: dict[tuple[int, int], int] = {}
        self.warpgroup = Var("warpgroup")

    def change(self, stmt: Stmt, place: Place) -> Block | None:
        match stmt:
            case Gemm():
                return (self._wgmma(stmt, place) if stmt.is_wgmma else self._mma(stmt, place),)
            case Scan():
                return (self._scan(stmt, place),)
            case TmaCopy():
                return when(place.facts.simplify(place.is_first), *self._tma(stmt))
            case Wait():
                return _wait(stmt)
            case Arrive(barrier, expected_bytes=0):
                return (Invoke("barrier_arrive_by_warp" if stmt.by_warp else "barrier_arrive", (_start(barrier),)),)
            case Arrive(barrier):
                return (Invoke("barrier_arrive_expect", (_start(barrier), as_index(stmt.expected_bytes))),)
            case AwaitPhase(barrier, parity):
                return (Invoke("barrier_wait", (_start(barrier), parity)),)
            case ProxyFence():
                return (Invoke("proxy_fence"),)
            case Sync() if place.threads == self._kernel.threads:
                return (Invoke("sync_block"),)
            case Sync():
                number = self._barrier_numbers.setdefault((place.first, place.threads), len(self._barrier_numbers) + 1)
                return (Invoke("sync_threads", (as_index(number), as_index(place.threads))),)
        return None

    def _wgmma(self, gemm: Gemm, place: Place) -> Stmt:
        assert gemm.plan
        instruction, (m, n, k) = gemm.plan.instruction, gemm.sizes
        row_groups, column_groups = gemm.plan.row_warps * WARP // WARPGROUP, gemm.plan.column_warps
        first = place.first // WARPGROUP
        facts = place.facts.ranging(self.warpgroup, first, first + place.threads // WARPGROUP - 1)
        group, columns = self.warpgroup - first, n // column_groups

        def described(view: View, transposed: bool, start: Expr, step: int) -> Expr:
            start = facts.simplify(start)
            origin = _entry(view, ZERO, start) if transposed else _entry(view, start, ZERO)
            template = (self._kernel.swizzles[view.buffer].width, view.buffer.static_shape[-2], _flag(transposed), step)
            return Call("described", (origin,), template=template)

        a: Expr = Address(gemm.a.buffer, ())
        if not instruction.a_in_registers:
            a = described(gemm.a, instruction.transposed_a, group % row_groups * 64, row_groups * 64)
        args = (
            Address(gemm.c.buffer, ()),
            a,
            described(gemm.b, instruction.transposed_b, group // row_groups % column_groups * columns, instruction.n),
            gemm.accumulate,
        )
        template = (m // (64 * row_groups), columns // instruction.n, k // instruction.k, instruction.n)
        return Invoke("WarpgroupGemm", args, template, "start", matrices=(instruction,))

    def _mma(self, gemm: Gemm, place: Place) -> Stmt:
        assert gemm.plan
        plan, (m, n, k) = gemm.plan, gemm.sizes
        warp, columns = place.member // WARP, n // plan.column_warps
        tile, line, depth = Var("tile"), Var("line"), Var("k")

        def operand(view: View, transposed: bool, across: Expr) -> Expr:
            if view.buffer.scope == "fragment":
                return Address(view.buffer, ())
            size = view.buffer.dtype.bytes
            swizzled = view.buffer in self._kernel.swizzles
            aligned = alignment(view.buffer, _entry(view, line, ZERO).indices, swizzled, place) == WIDEST_ACCESS
            name = "gathered" if not aligned or (transposed and size != 2) else "transposed" if transposed else "direct"
            entry = _entry(view, depth, across) if transposed else _entry(view, across, depth)
            return Call(name, (Lambda((tile, line, depth), entry),))

        args = (
            Address(gemm.c.buffer, ()),
            operand(gemm.a, gemm.transpose_a, (tile * plan.row_warps + warp % plan.row_warps) * WARP_ROWS + line),
            operand(
                gemm.b, not gemm.transpose_b, warp // plan.row_warps % plan.column_warps * columns + tile * 8 + line
            ),
            gemm.accumulate,
        )
        template = (m // (WARP_ROWS * plan.row_warps), columns // ATOM_COLUMNS, k // plan.instruction.k)
        return Invoke("WarpGemm", args, template, "run", matrices=(plan.instruction,))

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
            return math.gcd(
                alignment(view.buffer, view.at(position(ZERO)), swizzled, place) // view.buffer.dtype.bytes, length
            )

        views = (scan.src, scan.dst)
        functions = (Lambda((line, step), Address(view.buffer, view.at(position(step)))) for view in views)
        template = (math.prod(shape) // length, length, _flag(scan.reverse), min(map(run, views)), place.threads)
        return Invoke("CumSum2D" if scan.op == "sum" else "CumMax2D", (*functions, place.member), template, "run_auto")

    def _tma(self, copy: TmaCopy) -> Block:
        tensor, tile = (copy.src, copy.dst) if copy.barrier else (copy.dst, copy.src)
        starts = (range(0, static(tensor.extents[axis]), copy.map.box[axis]) for axis in tensor.axes)
        calls = []
        for corner in itertools.product(*starts):
            position = tuple(map(as_index, corner))
            at = tuple(cast(index, INT32) for index in reversed(tensor.at(position)))
            box = Address(tile.buffer, tile.at(position))
            if copy.barrier:
                calls.append(Invoke("tma_load", (box, copy.map, _start(copy.barrier), *at)))
            else:
                calls.append(Invoke("tma_store", (copy.map, box, *at)))
        return tuple(calls) if copy.barrier else (*calls, Invoke("tma_store_commit"))


def _entry(view: View, row: Expr, column: Expr) -> Address:
    rank = len(view.extents)
    return Address(view.buffer, view.at((row, column), (rank - 2, rank - 1)))


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _wait(wait: Wait) -> Block:
    match wait.unit:
        case "wgmma":
            held = dict.fromkeys(access.buffer for access in wait.completes if access.buffer.scope == "fragment")
            return (Invoke("wgmma_await", tuple(Address(buffer, ()) for buffer in held), (wait.pending,)),)
        case "tma_store":
            written = any(access.writes for access in wait.completes)
            return (Invoke("tma_store_wait", template=(wait.pending, _flag(written))),)
        case "cp_async":
            return (Invoke("cp_async_wait", template=(wait.pending,)),)
