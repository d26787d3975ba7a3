"""How many registers a thread needs, and how many it can have."""

from collections.abc import Iterable
from functools import cached_property

from pytile.ir.effects import own_accesses, touched
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.ir.liveness import Liveness
from pytile.ir.statements import Block, For, Gemm, Invoke, MoveRegisters, Reduce
from pytile.ir.walk import statements
from pytile.math import cdiv
from pytile.targets import Target
from pytile.targets.matrices import WARPGROUP

MOST_REGISTERS = 255
_STEP = 8  # they are given out in multiples of this
# Addresses, counters and temporaries take registers beside the fragments.
LEAST_OVERHEAD = 24  # with fewer, ptxas spills
USUAL_OVERHEAD = 40  # what it takes if it may, to interleave independent instructions
_PLAIN_OVERHEAD = 16  # what it takes in a kernel with no mainloop
_FREE_REGISTERS = 32  # an SM is full of threads at this count, so ptxas gains nothing by using fewer


def even_share(pool: int, threads: int) -> int:
    return pool // threads // _STEP * _STEP


def registers_at_entry(threads: int, target: Target) -> int:
    """The most that each thread of a block can start with."""
    return min(MOST_REGISTERS, even_share(target.registers, cdiv(threads, WARPGROUP) * WARPGROUP))


def most_registers(kernel: Kernel, target: Target) -> int:
    """For each thread of the warpgroups that get the most."""
    grown = (stmt.count for stmt in statements(kernel.body) if isinstance(stmt, MoveRegisters))
    return max([registers_at_entry(kernel.threads, target), *grown])


def reported_registers(kernel: Kernel, target: Target) -> int:
    """What the device compiler is likely to report. If warpgroups trade registers, that is the count at entry."""
    most = registers_at_entry(kernel.threads, target)
    if any(isinstance(stmt, MoveRegisters) for stmt in statements(kernel.body)):
        return most
    has_gemms = any(isinstance(stmt, Gemm) for stmt in statements(kernel.body))
    overhead = _PLAIN_OVERHEAD * (2 if has_gemms else 1)  # a mainloop also keeps stages, phases and descriptors
    return min(most, max(_FREE_REGISTERS, held_registers(kernel) + overhead))


def held_registers(kernel: Kernel) -> int:
    """The most that a thread's fragments take at once."""
    registers, fused = Registers(kernel), _only_reduced(kernel.body)
    return max((registers.of(live - fused) for live in set(registers.liveness.before.values())), default=0)


def _only_reduced(body: Block) -> set[Buffer]:
    """Such as the squares of a norm. Each element is folded as soon as it is computed, so they are never all held."""
    reduced, others = set[Buffer](), set[Buffer]()
    for stmt in statements(body):
        is_reduction = isinstance(stmt, Reduce) or (isinstance(stmt, Invoke) and stmt.intrinsic.reduces)
        used = (it.buffer for it in own_accesses(stmt) if not it.writes or isinstance(stmt, Gemm))
        (reduced if is_reduction else others).update(used)
    return reduced - others


class Registers:
    """The registers that hold a kernel's fragments and local arrays, in each thread."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._sizes: dict[Buffer, int] = {}

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self._kernel.body)

    def of(self, buffers: Iterable[Buffer]) -> int:
        return sum(map(self._size, buffers))

    def peak(self, block: Block) -> int:
        """The most that are live between two statements."""
        return max(map(self.of, {self.liveness.before[it] for it in statements(block)}), default=0)

    def peak_with_overlap(self, block: Block) -> int:
        """Software pipelining may keep all that a pipelined loop uses live at once."""
        loops = (it for it in statements(block) if isinstance(it, For) and it.stages)
        return max([self.peak(block), *(self.of(self.liveness.before[it].union(touched(it))) for it in loops)])

    def _size(self, buffer: Buffer) -> int:
        if buffer not in self._sizes:
            held = 0
            if layout := self._kernel.layouts.get(buffer):
                held = layout.register_count * buffer.dtype.bytes
            elif buffer.scope == "fragment":
                held = cdiv(buffer.bytes, self._kernel.threads)
            elif buffer.scope == "local" and buffer.shape:
                held = buffer.bytes
            self._sizes[buffer] = cdiv(held, 4)
        return self._sizes[buffer]
