"""Drops what nothing uses and branches that are empty, and unrolls the loops that gain by it."""

import math
from dataclasses import replace
from functools import partial

from pytile.ir.effects import own_accesses, read, touched
from pytile.ir.expressions import Address, Buffer, Const, Load, Unary, Var
from pytile.ir.function import Kernel
from pytile.ir.intrinsics import UNORDERED
from pytile.ir.statements import Block, Comment, For, If, Invoke, Let, Loop, Stmt, Store
from pytile.ir.walk import blocks, map_blocks, statements, subexpressions, variables
from pytile.passes.place import Setting

_LONGEST_UNROLLED = 128
_FEW_THREADS, _DEEP = 256, 16  # on each SM; iterations
_MOST_IN_FLIGHT, _LARGEST_UNROLLED = 48, 4096


def tidy(kernel: Kernel, setting: Setting) -> Kernel:
    body = _tidy(kernel.body, set(), set())
    # A load may have been hoisted out of code that is gone now, and a call may pass None for its tensor.
    while unread := _unread_temporaries(body):
        body = _tidy(_without_stores(body, unread), set(), set())
    grid = math.prod(setting.facts.bounds(extent).high for extent in kernel.grid)
    is_sparse = grid * kernel.threads <= setting.target.sm_count * _FEW_THREADS
    return replace(kernel, body=_with_deep_unrolling(body) if is_sparse else body)


def _with_deep_unrolling(block: Block) -> Block:
    """With few threads on an SM, only the later iterations of the same thread can hide a load's latency."""
    unrolled = (replace(it, unroll=_DEEP) if isinstance(it, For) and _is_long_run_of_loads(it) else it for it in block)
    return tuple(map_blocks(it, _with_deep_unrolling) for it in unrolled)


def _is_long_run_of_loads(loop: For) -> bool:
    if loop.unroll is not None or not isinstance(loop.extent, Const) or not _loads_into_registers(loop):
        return False
    count, size = (_DEEP * it for it in _work(loop.body))
    return loop.extent.value >= 2 * _DEEP and 0 < count <= 2 * _MOST_IN_FLIGHT and size <= _LARGEST_UNROLLED


def _unread_temporaries(body: Block) -> set[Buffer]:
    temporaries = {it.root for it in map(_stored, statements(body)) if it and it.scope == "local" and it.internal}
    return temporaries - read(*body) if temporaries else temporaries


def _stored(stmt: Stmt) -> Buffer | None:
    """The buffer that it stores an element or a vector to, if it does nothing else."""
    match stmt:
        case Store(buffer) | Invoke("copy" | "copy_or_zero", [Address(buffer), *_], imported=False):
            return buffer
    return None


def _without_stores(block: Block, buffers: set[Buffer]) -> Block:
    kept = (it for it in block if not ((buffer := _stored(it)) and buffer.root in buffers))
    return tuple(map_blocks(it, partial(_without_stores, buffers=buffers)) for it in kept)


def _tidy(block: Block, used: set[Var], selectors: set[Var]) -> Block:
    """Works backwards, gathering the variables that are used, and those in an index of a local array."""
    result: list[Stmt] = []
    for stmt in reversed(block):
        if (isinstance(stmt, Let) and stmt.var not in used) or (isinstance(stmt, Comment) and not result):
            continue
        inner: set[Var] = set()
        stmt = map_blocks(stmt, partial(_tidy, used=inner, selectors=selectors))
        if isinstance(stmt, If | For) and not any(blocks(stmt)):
            continue
        if isinstance(stmt, If) and not stmt.then:
            stmt = replace(stmt, condition=Unary("not", stmt.condition), then=stmt.otherwise, otherwise=())
        if isinstance(stmt, For):
            stmt = _tidy_loop(stmt, stmt.var in selectors)
        if isinstance(stmt, Let):
            used.remove(stmt.var)
            selectors |= variables(stmt) if stmt.var in selectors else set()
        for part in (stmt, *subexpressions(stmt)):
            if isinstance(part, Load | Store | Address) and part.buffer.scope == "local":
                selectors.update(*map(variables, part.indices))
        used |= inner | variables(stmt)
        result.append(stmt)
    return tuple(reversed(result))


def _tidy_loop(loop: For, picks_registers: bool) -> For:
    is_short = isinstance(loop.extent, Const) and loop.extent.value <= _LONGEST_UNROLLED
    if loop.unroll is None and picks_registers and is_short:
        loop = replace(loop, unroll=0)
    if loop.unroll is None and _is_short_run_of_loads(loop):
        loop = replace(loop, unroll=0)
    if loop.unroll is None and loop.stages > 1 and _loads_into_registers(loop):
        loop = replace(loop, unroll=2 * loop.stages)  # so that the device compiler starts the next loads early
    # An unrolled loop around one line of Python is shown under that line, which spares a mark inside it.
    lines = {(it.location.file, it.location.line): it.location for it in statements(loop.body) if it.location}
    return replace(loop, location=lines.popitem()[1]) if loop.unroll == 0 and len(lines) == 1 else loop


def _is_short_run_of_loads(loop: For) -> bool:
    """Whether all its loads from tensors can be in flight at once, if it is unrolled."""
    if not isinstance(loop.extent, Const) or any(it.ordering() != UNORDERED for it in statements(loop.body)):
        return False
    count, size = _work((loop,))
    return 0 < count <= _MOST_IN_FLIGHT and size <= _LARGEST_UNROLLED


def _work(block: Block) -> tuple[float, float]:
    """How many loads from tensors it makes, and roughly how many operations."""
    count = size = 0.0
    for stmt in block:
        count += sum(it.buffer.scope == "global" and it.mode == "read" for it in own_accesses(stmt))
        size += sum(not isinstance(it, Const | Var) for it in subexpressions(stmt))
        times = stmt.extent.value if isinstance(stmt, For) and isinstance(stmt.extent, Const) else 1
        if isinstance(stmt, Loop) or (isinstance(stmt, For) and not isinstance(stmt.extent, Const)):
            return math.inf, math.inf
        for inner_count, inner_size in map(_work, blocks(stmt)):
            count, size = count + inner_count * times, size + inner_size * times
    return count, size


def _loads_into_registers(loop: For) -> bool:
    """Whether it loads from tensors, with no barrier that would keep those loads from overlapping."""
    scopes = {buffer.scope for buffer in touched(*loop.body)}
    return scopes == {"global", "local"} and all(it.ordering() == UNORDERED for it in statements(loop.body))
