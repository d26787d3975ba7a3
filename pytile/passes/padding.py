"""Copies a GEMM's operand whose rows are not aligned to a workspace with padded rows, from which TMA can load it.

The padding holds zeros, which is what a load outside the operand gives. So only the buffer that is read changes.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from pytile.analysis.dependence import Dependences
from pytile.ir.effects import read
from pytile.ir.expressions import (
    ONE,
    ZERO,
    Buffer,
    Expr,
    Select,
    Var,
    View,
    as_index,
    cast,
    has_unaligned_rows,
    product,
    static,
)
from pytile.ir.function import Kernel, PrimFunc
from pytile.ir.statements import Block, Copy, For, Gemm, Stmt
from pytile.ir.walk import statements, variables
from pytile.math import cdiv
from pytile.passes.place import Place, Setting, rewrite_kernel
from pytile.passes.tma import GLOBAL_ALIGNMENT

_LEAST_REUSE = 4  # loads of each element, which repay reading and writing it once more
_LEAST_LOADED = 1 << 16  # bytes for each SM, which repay a launch
_USUAL_SIZE = 4096  # stands in for a run-time size, as far as its assumptions allow
_LINE, _SECTOR = 128, 32
_THREADS, _TILE_ELEMENTS = 256, 4096


def pad_operands(function: PrimFunc, setting: Setting) -> PrimFunc:
    kernels: list[Kernel] = []
    workspaces = list(function.workspaces)
    for kernel in function.kernels:
        padded = {it: _padded(it) for it in _worth_padding(kernel, setting)}
        kernels += (_copying(tensor, workspace, kernel, setting) for tensor, workspace in padded.items())
        kernels.append(_loading_from(padded, kernel, setting) if padded else kernel)
        workspaces += padded.values()
    is_changed = len(kernels) > len(function.kernels)
    return replace(function, kernels=tuple(kernels), workspaces=tuple(workspaces)) if is_changed else function


def _worth_padding(kernel: Kernel, setting: Setting) -> list[Buffer]:
    read_only, facts = Dependences(kernel, setting.may_overlap).read_only, setting.facts
    for size in {var for tensor in read_only for extent in tensor.shape for var in variables(extent)}:
        low, high = facts.bounds(size)
        usual = min(max(_USUAL_SIZE, low), high)
        facts = facts.ranging(size, usual, usual)

    def least(*extents: Expr) -> int:
        return math.prod(max(facts.bounds(facts.simplify(it)).low, 0) for it in extents)

    loaded = Counter[Buffer]()
    for copy, loops in _operand_loads(kernel.body, setting.enter(kernel), ()):
        loaded[copy.src.buffer] += least(*kernel.grid, *loops, *copy.src.extents)
    return [
        tensor
        for tensor, count in loaded.items()
        if tensor in read_only
        and count >= _LEAST_REUSE * math.prod(facts.bounds(it).high for it in tensor.shape)
        and count * tensor.dtype.bytes >= _LEAST_LOADED * setting.target.sm_count
    ]


def _operand_loads(block: Block, place: Place, loops: tuple[Expr, ...]) -> Iterator[tuple[Copy, tuple[Expr, ...]]]:
    """Those under no branch, each with the extents of the loops around it."""
    for stmt in block:
        if isinstance(stmt, For):
            yield from _operand_loads(stmt.body, place.inside(stmt)[0], (*loops, place.facts.expand(stmt.extent)))
        elif isinstance(stmt, Copy) and loops and _would_be_aligned(stmt, place):
            operands = read(*(it for it in statements(block) if isinstance(it, Gemm)))
            yield from [(stmt, loops)] if stmt.dst.buffer in operands else ()
        place = place.after(stmt)


def _would_be_aligned(copy: Copy, place: Place) -> bool:
    tensor = copy.src.buffer
    if tensor.scope != "global" or copy.dst.buffer.scope != "shared" or not has_unaligned_rows(tensor):
        return False
    is_along_rows = copy.src.axes[-1:] == (len(tensor.shape) - 1,)
    return is_along_rows and place.facts.multiple(copy.src.origin[-1]) * tensor.dtype.bytes % GLOBAL_ALIGNMENT == 0


def _padded(tensor: Buffer) -> Buffer:
    length, size = static(tensor.shape[-1]), tensor.dtype.bytes
    step = (_LINE if length * size > 4 * _LINE else _SECTOR) // size
    shape = (*tensor.shape[:-1], as_index(cdiv(length, step) * step))
    return replace(tensor, name=f"{tensor.name}_padded", shape=shape)


def _copying(tensor: Buffer, workspace: Buffer, user: Kernel, setting: Setting) -> Kernel:
    """Each block copies a tile of the last two axes. None does if a call skips the kernel that would use the copy."""
    *outer, rows, columns = workspace.shape
    width = min(static(columns) & -static(columns), _THREADS * 4)
    extents = (*(ONE for _ in outer), as_index(_TILE_ELEMENTS // width), as_index(width))
    counts = (*outer, (rows + extents[-2] - 1) // extents[-2], as_index(static(columns) // width))
    block, origin = Var("tile"), list[Expr]()
    rest: Expr = block
    for axis in reversed(range(len(counts))):
        origin.insert(0, (rest % counts[axis] if axis else rest) * extents[axis])
        rest //= counts[axis]
    copy = Copy(View(tensor, tuple(origin), extents), View(workspace, tuple(origin), extents), location=user.location)
    count = product(counts)
    if not setting.facts.proves(user.has_blocks):
        count = Select(user.has_blocks, count, cast(ZERO, count.dtype))
    grid, blocks = (count, ONE, ONE), (block, Var("y"), Var("z"))
    name = f"pad_{tensor.name}"
    return Kernel(grid, blocks, _THREADS, Var("tx"), (copy,), location=user.location, name=name, internal=True)


def _loading_from(padded: dict[Buffer, Buffer], kernel: Kernel, setting: Setting) -> Kernel:
    def change(stmt: Stmt, _: Place) -> Block | None:
        if isinstance(stmt, Copy) and stmt.src.buffer in padded:
            return (replace(stmt, src=replace(stmt.src, buffer=padded[stmt.src.buffer])),)
        return None

    return rewrite_kernel(kernel, setting, change)
