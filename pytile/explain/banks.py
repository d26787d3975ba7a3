"""Conflicts on the banks of NVIDIA's shared memory, in the first iteration of every loop of the first block."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pytile.analysis.cost.accesses import WIDEST_VECTOR, bank_conflicts, shared_offsets
from pytile.explain.instructions import own_moves
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.expressions import Address, Buffer, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import Block, For, If, Invoke, Let, Split, Stmt
from pytile.ir.walk import blocks
from pytile.layout import Swizzle
from pytile.layout.fragment import Mask


def conflicts(kernel: Kernel) -> Iterator[tuple[Stmt, Buffer, int]]:
    """Each access with an n-way conflict, and n. Those whose row or column depends on data are left out."""
    threads = np.arange(kernel.threads)

    def walk(block: Block, known: dict[Var, Any], active: Mask) -> Iterator[tuple[Stmt, Buffer, int]]:
        for stmt in block:
            for address, size in _shared_accesses(stmt):
                with suppress(LookupError):
                    starts = np.broadcast_to(
                        _offsets(address, known, kernel.swizzles.get(address.buffer)), threads.shape
                    )
                    if (count := bank_conflicts(starts, size, active)) > 1:
                        yield stmt, address.buffer, count
            masks = [active] * len(blocks(stmt))
            with suppress(LookupError):
                match stmt:
                    case Let(var, value):
                        known[var] = evaluate(value, known)
                    case For(var):
                        known[var] = 0
                    case If(condition):
                        holds = np.asarray(evaluate(condition, known), bool)
                        masks = [active & holds, active & ~holds]
                    case Split(boundary):
                        masks = [active & (threads >= boundary), active & (threads < boundary)]
            for inner, mask in zip(blocks(stmt), masks, strict=True):
                yield from walk(inner, known, mask if mask.any() else active)

    return walk(kernel.body, {kernel.thread: threads, **dict.fromkeys(kernel.blocks, 0)}, threads >= 0)


def _shared_accesses(stmt: Stmt) -> list[tuple[Address, int]]:
    found = [(address, size) for address, size, _ in own_moves(stmt)]
    match stmt:
        case Invoke("cp_async", (Address() as tile, *_), (int(size),)):
            found.append((tile, size))
        case Invoke("store_matrices", (Address() as row, *_)):
            found.append((row, WIDEST_VECTOR))
    return [(address, size) for address, size in found if address.buffer.scope == "shared"]


def _offsets(address: Address, known: Mapping[Var, Any], swizzle: Swizzle | None) -> Any:
    """In bytes, within one matrix if the leading axes, such as a stage, are not known."""
    leading = [0] * len(address.indices[:-2])
    for axis, index in enumerate(address.indices[:-2]):
        with suppress(LookupError):
            leading[axis] = evaluate(index, known)
    return shared_offsets(address.buffer, [*leading, *(evaluate(it, known) for it in address.indices[-2:])], swizzle)
