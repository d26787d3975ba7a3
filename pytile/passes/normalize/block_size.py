"""Gives a block more threads, if its fragments would spill and the results cannot depend on its size."""

from dataclasses import replace

from pytile.analysis.cost.registers import LEAST_OVERHEAD, MOST_REGISTERS, Registers
from pytile.ir.effects import touched, written
from pytile.ir.function import Kernel
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import (
    Assume,
    Atomic,
    Break,
    Continue,
    Copy,
    Fill,
    For,
    Gemm,
    If,
    Let,
    Loop,
    Parallel,
    Reduce,
    Scan,
    Stmt,
    Store,
)
from pytile.ir.walk import statements, variables
from pytile.passes import remarks
from pytile.passes.place import Setting
from pytile.passes.remarks import first_named
from pytile.targets.matrices import WARP_ROWS

_SHARED_OUT = Copy | Fill | Gemm | Reduce | Scan
_SAME_IN_ALL = Let | Assume | If | For | Loop | Break | Continue


def add_threads(kernel: Kernel, setting: Setting) -> Kernel:
    registers, room = Registers(kernel), MOST_REGISTERS - LEAST_OVERHEAD
    if registers.of(touched(*kernel.body)) <= room or (held := registers.peak(kernel.body)) <= room:
        return kernel
    heights = [stmt.sizes[0] for stmt in statements(kernel.body) if isinstance(stmt, Gemm)]

    def has_work_for(threads: int) -> bool:
        """Each thread keeps all the registers that it can name, and each warp has rows of its own."""
        has_rows = all(rows * setting.target.warp_size % (threads * WARP_ROWS) == 0 for rows in heights)
        return threads * MOST_REGISTERS <= setting.target.registers and has_rows

    threads = kernel.threads
    while held * kernel.threads // threads > room and has_work_for(2 * threads):
        threads *= 2
    if not setting.options.more_threads:
        obstacle = SWITCHED_OFF
    elif culprit := _what_sees_threads(kernel):
        obstacle = f"{culprit} could make the results depend on the size of the block"
    elif threads == kernel.threads and 2 * threads * MOST_REGISTERS > setting.target.registers:
        obstacle = "twice the threads would have fewer registers each"
    elif threads == kernel.threads:
        obstacle = "more warps would have no rows of a gemm to themselves"
    else:
        gain = f"the fragments would take {held} registers of each of {kernel.threads} threads, so it has {threads}"
        remarks.applied(Optimization.MORE_THREADS, kernel.location, gain)
        return replace(kernel, threads=threads)
    remarks.declined(Optimization.MORE_THREADS, kernel.location, obstacle)
    return kernel


def _what_sees_threads(kernel: Kernel) -> str | None:
    if kernel.layouts:
        return f"the layout given to {next(iter(kernel.layouts)).name}"
    loops = tuple(stmt for stmt in statements(kernel.body) if isinstance(stmt, Parallel))
    shared_out = set(statements(loops))

    def is_blind(stmt: Stmt) -> bool:
        if kernel.thread in variables(stmt) or stmt.ordering().crosses_blocks:
            return False
        if isinstance(stmt, Parallel):  # what it leaves in a variable depends on which iterations each thread took
            return not stmt.layout and all(it.scope != "local" for it in written(stmt))
        if isinstance(stmt, Atomic | Store):  # outside a parallel loop, every thread makes it
            return stmt in shared_out or stmt.buffer.scope in ("local", "fragment")
        return isinstance(stmt, _SHARED_OUT | _SAME_IN_ALL)

    return first_named(kernel.body, lambda stmt: not is_blind(stmt))
