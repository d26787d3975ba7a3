"""What a parameter is for, found by tracing the function with other values of it, and the values that suit that."""

import math
from collections.abc import Mapping
from enum import Enum, auto
from fractions import Fraction
from typing import NamedTuple, Self

from pytile.analysis.coverage import Sizes, facts_at
from pytile.ir.expressions import Buffer, Const
from pytile.ir.function import PrimFunc
from pytile.ir.statements import For, Gemm, Parallel
from pytile.ir.walk import named_buffers, statements
from pytile.targets import Target

_POWERS = tuple(2**n for n in range(17))


class Role(Enum):
    GEMM_EXTENT = auto()
    EXTENT = auto()  # of any other tile
    STAGES = auto()
    THREADS = auto()
    SPLITS = auto()  # or blocks: the grid grows with it
    OTHER = auto()  # such as an unroll factor


class Traits(NamedTuple):
    """The parts of a trace that show a role."""

    stages: tuple[int, ...]
    gemms: tuple[int, ...]
    threads: tuple[int, ...]
    tiles: tuple[object, ...]
    blocks: int

    @classmethod
    def of(cls, function: PrimFunc, sizes: Sizes) -> Self:
        body = tuple(stmt for kernel in function.kernels for stmt in kernel.body)
        everything, facts = list(statements(body)), facts_at(function, sizes)
        shapes = [it.shape for it in named_buffers(*body) if it.scope != "global"]
        shapes += [it.extents for it in everything if isinstance(it, Parallel)]
        return cls(
            tuple(it.stages for it in everything if isinstance(it, For) and it.stages),
            tuple(size for it in everything if isinstance(it, Gemm) for size in it.sizes),
            tuple(kernel.threads for kernel in function.kernels),
            tuple(it for shape in shapes for it in shape if isinstance(it, Const)),
            sum(math.prod(facts.bounds(it).high for it in kernel.grid) for kernel in function.kernels),
        )


class Ladder(NamedTuple):
    role: Role
    values: frozenset[int]
    usual: frozenset[int]  # where a search starts


def ladder(traits: Mapping[int, Traits], largest: int, shares_threads: bool, target: Target) -> Ladder:
    """From the traces for several values. `shares_threads` says that another parameter sets the threads too."""
    value = min(traits)
    low, high = traits[value], traits[max(traits)]

    def scaled(role: Role, sizes: tuple[int, ...], others: tuple[int, ...], *ladders: tuple[int, ...]) -> Ladder:
        """The parameter may count in another unit, as a number of warps does."""
        unit = next(Fraction(size, value) for size, other in zip(sizes, others, strict=False) if size != other)
        values, usual = (frozenset(it // unit for it in rungs if it % unit == 0) for rungs in ladders)
        return Ladder(role, values, usual) if len(usual) > 1 else extents

    thirds = tuple(3 * it for it in _POWERS[:-2])
    fitting = frozenset(it for it in (*_POWERS, *thirds) if it < 2 * largest)
    extents = Ladder(Role.EXTENT, fitting, fitting.intersection(_POWERS))
    if {*low.stages} != {*high.stages}:
        return Ladder(Role.STAGES, frozenset((1, 2, 3, 4, 5, 6, 8)), frozenset((1, 2, 3, 4)))
    if _differ(low.gemms, high.gemms):
        steps = (8, *range(16, 129, 16), 160, 192, 224, 256, 384, 512)
        return scaled(Role.GEMM_EXTENT, low.gemms, high.gemms, steps, (16, 32, 64, 128, 256))
    if _differ(low.threads, high.threads) and not shares_threads:
        counts = (32, 64, 128, 256, 384, 512, 768, 1024)
        return scaled(Role.THREADS, low.threads, high.threads, counts, (128, 256, 512))
    if high.blocks > low.blocks:
        waves = tuple(target.sm_count * it for it in (1, 2, 3, 4, 6, 8, 16))
        return Ladder(Role.SPLITS, frozenset((*_POWERS[:13], 3, 6, 12, *waves)), frozenset((1, 2, 4, 8, *waves[:4])))
    if high.blocks < low.blocks or (low.threads, {*low.tiles}) != (high.threads, {*high.tiles}):
        return extents
    return Ladder(Role.OTHER, frozenset(_POWERS[:5]), frozenset(_POWERS[:5]))


def _differ(some: tuple[int, ...], others: tuple[int, ...]) -> bool:
    """Not just in their number, as when Python unrolls a loop."""
    return any(a != b for a, b in zip(some, others, strict=False)) and (
        len(some) == len(others) or {*some} != {*others}
    )


def largest_tensor(function: PrimFunc, sizes: Sizes) -> int:
    """In elements. No tile needs more."""
    facts = facts_at(function, sizes)
    tensors = (it for it in function.params if isinstance(it, Buffer))
    return max((math.prod(facts.bounds(size).high for size in it.shape) for it in tensors), default=_POWERS[-1])
