"""What the passes may take for granted about a function's run-time sizes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.expressions import Buffer, Const, Expr, Var
from pytile.ir.function import PrimFunc
from pytile.ir.walk import named_buffers, variables

_CHUNK_BITS = 128  # of the widest vectorized access, and of TMA's unit
_STEPS = [2**power for power in range(8)]


def size_facts(function: PrimFunc, multiples: Mapping[Var, int]) -> Facts:
    """A variable that is by itself an extent or a stride of a tensor is never negative, and launch checks hold."""
    facts = Facts(multiples=multiples)
    for tensor in function.params:
        for size in (*tensor.shape, *(tensor.strides or ())) if isinstance(tensor, Buffer) else ():
            if isinstance(size, Var) and size not in function.params:
                facts = facts.ranging(size, 0, int(size.dtype.largest))
    for check in function.checks:
        facts = facts.assuming(check.condition)
    return facts


def aligning_multiples(function: PrimFunc) -> dict[Var, int]:
    """For each run-time size that decides whether rows are whole chunks, a power of two that makes them so."""
    multiples: dict[Var, int] = {}
    for length, chunk in _row_lengths(function):
        facts = size_facts(function, multiples)
        sizes = sorted(variables(length), key=lambda var: var.name)
        for step in _STEPS:
            wanted = {var: step for var in sizes if facts.multiple(var) % step}
            known = {var: math.lcm(step, facts.multiple(var)) for var in wanted}
            if replace(facts, multiples={**facts.multiples, **known}).multiple(length) % chunk == 0:
                multiples |= wanted
                break
    return multiples


def _row_lengths(function: PrimFunc) -> Iterator[tuple[Expr, int]]:
    """The run-time lengths of contiguous rows, and distances between them, each with the elements in a chunk."""
    tensors = [it for it in (*function.params, *function.workspaces) if isinstance(it, Buffer) and it.shape]
    lengths = [
        (tensor, length)
        for tensor in tensors
        if tensor.strides is None or Facts().constant(tensor.strides[-1]) == 1
        for length in (tensor.shape[-1], *(tensor.strides or ())[:-1])
        if not isinstance(length, Const)
    ]
    if lengths:
        used = {buffer.root for kernel in function.kernels for buffer in named_buffers(*kernel.body)}
        yield from ((length, max(1, _CHUNK_BITS // it.dtype.width)) for it, length in lengths if it in used)
