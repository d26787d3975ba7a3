"""Whether a kernel can fit an SM, from its trace alone. These are lower bounds, which cost far less than the passes."""

import math

from pytile.analysis.cost.registers import MOST_REGISTERS, held_registers
from pytile.ir.effects import touched
from pytile.ir.expressions import Const
from pytile.ir.function import Kernel
from pytile.ir.statements import Copy, For, Gemm, Parallel
from pytile.ir.walk import statements
from pytile.targets import Target


def shared_bytes(kernel: Kernel) -> int:
    loops = (it for it in statements(kernel.body) if isinstance(it, For))
    tiles = (it.bytes for it in touched(*kernel.body) if it.scope == "shared")
    return max([0, *tiles, *map(_held_by, loops)])


def _held_by(loop: For) -> int:
    """The stages of the tiles that it loads, beside the largest other operand of its GEMMs."""
    copies = (it for it in loop.body if isinstance(it, Copy) and it.src.buffer.scope == "global")
    loaded = {it.dst.buffer for it in copies if it.dst.buffer.scope == "shared" and it.dst.is_whole}
    operands = {view.buffer for it in loop.body if isinstance(it, Gemm) for view in (it.a, it.b)}
    others = (it.bytes for it in operands - loaded if it.scope == "shared")
    return sum(it.bytes for it in loaded) * max(loop.stages, 1) + max(others, default=0)


def wants_more_threads(kernel: Kernel, target: Target) -> bool:
    """Its fragments would spill, and twice the threads would have as many registers each."""
    has_room = 2 * kernel.threads * MOST_REGISTERS <= target.registers and not target.has_tensor_memory
    return has_room and held_registers(kernel) > MOST_REGISTERS


def register_pressure(kernel: Kernel, target: Target) -> float:
    """Over 1 if its fragments would spill, or its parallel loops unroll without end, even with twice the threads."""
    held = held_registers(kernel) / (2 if target.has_tensor_memory else 1)
    loops = (it.extents for it in statements(kernel.body) if isinstance(it, Parallel))
    longest = max((math.prod(it.value for it in loop if isinstance(it, Const)) for loop in loops), default=0)
    return max(held * kernel.threads / target.registers, max(held, longest / kernel.threads) / (2 * MOST_REGISTERS))
