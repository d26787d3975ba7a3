"""Hoists the index loads of a short cp.async gather above its first copy, and above the mbarrier waits before it."""

from dataclasses import replace

from pytile.analysis.dependence import Dependences
from pytile.ir.effects import exposed
from pytile.ir.expressions import Const, Expr, Load
from pytile.ir.function import Kernel
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import AsyncCopy, AwaitPhase, Block, For, Let, Parallel, Stmt, Store
from pytile.ir.walk import jumps, loads, map_blocks, statements, substitute
from pytile.passes import remarks
from pytile.passes.build import temporary
from pytile.passes.place import Setting, contains
from pytile.passes.remarks import against_crossing

_MOST_ITERATIONS = 8  # each holds a register


def read_indices_early(kernel: Kernel, setting: Setting) -> Kernel:
    if not contains(AsyncCopy, kernel):
        return kernel
    changing = Dependences(kernel, setting.may_overlap).changed_by(*kernel.body) | exposed(*kernel.body)
    crossing = against_crossing(*kernel.body)

    def against_hoisting(index: Load, extent: Expr) -> str | None:
        if not setting.options.early_indices:
            return SWITCHED_OFF
        if crossing:
            return crossing
        for source in (it.buffer for it in loads(index)):
            if source.scope != "global":
                return f"the indices come from {source.name}, which is not a tensor"
            if source.root in changing:
                return f"the indices come from {source.name}, which may change while the kernel runs"
        if not isinstance(extent, Const):
            return "the loop's length is known only at run time"
        is_short = 1 < extent.value <= _MOST_ITERATIONS
        return None if is_short else f"the loop's length is {extent.value}, and must be 2 to {_MOST_ITERATIONS}"

    def hoist(block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            stmt = stmt if isinstance(stmt, Parallel) else map_blocks(stmt, hoist)
            match stmt:
                case For(_, extent, (Let(value=Load() as index) | Store(value=Load() as index), *_)) if _gathers(stmt):
                    if obstacle := against_hoisting(index, extent):
                        remarks.declined(Optimization.EARLY_INDICES, stmt.location, obstacle)
                    else:
                        remarks.applied(
                            Optimization.EARLY_INDICES, stmt.location, "all indices are read before the first copy"
                        )
                        reads, stmt = _with_held_indices(stmt, index)
                        result.insert(_before_waits(result), reads)
            result.append(stmt)
        return tuple(result)

    return replace(kernel, body=hoist(kernel.body))


def _with_held_indices(loop: For, index: Load) -> tuple[For, For]:
    """A loop that reads the indices into registers, and the gather that uses those."""
    first, *rest = loop.body
    assert isinstance(first, Let | Store)
    held, iteration = temporary(index.buffer, "local", [loop.extent]), replace(loop.var)
    read = Store(held, (iteration,), substitute(index, {loop.var: iteration}), location=first.location)
    gather = replace(loop, body=(replace(first, value=Load(held, (loop.var,))), *rest), unroll=0)
    return For(iteration, loop.extent, (read,), 0, location=loop.location), gather


def _gathers(loop: For) -> bool:
    starts_copies = any(isinstance(stmt, AsyncCopy) for stmt in statements(loop.body))
    return starts_copies and loop.unroll in (None, 0) and not jumps(*loop.body)


def _before_waits(block: list[Stmt]) -> int:
    position = len(block)
    while position and isinstance(block[position - 1], AwaitPhase):
        position -= 1
    return position
