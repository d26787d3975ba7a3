"""Roughly how many cycles of an SM's units a statement takes, when one thread group runs it."""

import math
import operator

from pytile.analysis.cost.accesses import WAVEFRONT, WIDEST_VECTOR
from pytile.ir.expressions import Binary, Call, Cast, Const, Expr, Load, Select, Unary
from pytile.ir.records import record
from pytile.ir.statements import Atomic, Block, For, Gemm, If, Invoke, Parallel, Stmt, Store
from pytile.ir.walk import blocks, operands
from pytile.targets import Target

GEMM_LATENCY = 128  # from the end of an asynchronous gemm's work until a waiting warp can start the next
LOAD_LATENCY = 500  # from global memory, by way of L2
SCHEDULERS = 4  # of an SM; each issues one instruction for one warp in a cycle
_SPECIAL_LANES = 16  # of an SM's special function units
_SPECIAL = frozenset(
    ["exp", "exp2", "exp10", "log", "log2", "log10", "sin", "cos", "tanh", "sqrt", "rsqrt", "erf", "pow", "sigmoid"]
)
_ISSUE_GAP = 4  # between the dependent instructions of one warp
SHUFFLE_LATENCY = 24
GLOBAL_ACCESS = 4  # instructions, with its address and its guard
USUAL_ITERATIONS = 8  # stands in for a run-time extent


@record()
class Work:
    """What one thread executes, and the cycles for which the whole group holds the tensor cores."""

    instructions: float = 0
    special: float = 0  # those that need a special function unit
    shared_bytes: float = 0  # that it stores to shared memory
    tensor_cycles: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, vars(self).values(), vars(other).values()))

    def __mul__(self, count: float) -> "Work":
        return Work(*(part * count for part in vars(self).values()))

    def issue_cycles(self, threads: int, target: Target) -> float:
        """For all the threads, on the busiest of the schedulers, the special function units and shared memory."""
        shared = self.shared_bytes * threads / WAVEFRONT
        return max(self.scheduler_cycles(threads, target), self.special_cycles(threads), shared)

    def scheduler_cycles(self, threads: int, target: Target) -> float:
        return self.instructions * max(1, threads / target.warp_size / SCHEDULERS)

    def special_cycles(self, threads: int) -> float:
        return self.special * threads / _SPECIAL_LANES

    @property
    def serial_cycles(self) -> float:
        """For a warp whose instructions each need the one before, as those that make an address do."""
        return self.instructions * _ISSUE_GAP


def work_of(block: Block, target: Target, vector: int = 1) -> Work:
    """`vector` neighbouring iterations share each access to memory, and the integer arithmetic that leads to it."""
    return sum((_work(stmt, target, vector) for stmt in block), Work())


def _work(stmt: Stmt, target: Target, vector: int) -> Work:
    match stmt:
        case Gemm():
            return Work(tensor_cycles=gemm_cycles(stmt, target))
        case Parallel(layout=layout) if layout:
            run = layout.registers[0].extent if layout.registers and layout.registers[0].stride == 1 else 1
            return work_of(stmt.body, target, math.gcd(run, WIDEST_VECTOR)) * layout.register_count
        case For(extent=extent):
            count = extent.value if isinstance(extent, Const) else USUAL_ITERATIONS
            return work_of(stmt.body, target, vector) * count
        case If():
            arms = (work_of(arm, target, vector) for arm in blocks(stmt))
            return max(arms, key=lambda it: it.instructions + it.tensor_cycles)
        case Invoke(template=(_, int(registers), int(results), str(lanes))) if stmt.intrinsic.reduces:
            return Work(registers + int(lanes, 0).bit_count() * (results + SHUFFLE_LATENCY))
        case Store(buffer, at, value) | Atomic(_, buffer, at, Expr() as value):
            stored = Work(shared_bytes=buffer.dtype.bytes * (buffer.scope == "shared"))  # loads are often broadcast
            return _arithmetic(value, vector) + _arithmetic(Load(buffer, at), vector) + stored
    own = sum((_arithmetic(it, vector) for it in operands(stmt)), Work())
    return sum((work_of(inner, target, vector) for inner in blocks(stmt)), own)


def gemm_cycles(gemm: Gemm, target: Target) -> float:
    """K counts stored elements, so a sparse gemm takes half the time of the dense one that it stands for."""
    rows, columns, depth = gemm.sizes
    return rows * columns * depth * gemm.a.buffer.dtype.bytes / target.tensor_flops


def _arithmetic(expr: Expr, vector: int) -> Work:
    match expr:
        case Load(buffer) if buffer.scope != "global":  # its indices are constants, once their loop is unrolled
            return Work((buffer.scope == "shared") / vector)
        case Load():
            own = Work(GLOBAL_ACCESS / vector)
        case Binary() | Unary() | Select() | Cast() | Call():
            own = operation(expr, vector)
        case _:
            return Work()
    return sum((_arithmetic(operand, vector) for operand in operands(expr)), own)


def operation(expr: Expr, vector: int = 1) -> Work:
    """The arithmetic at the top of an expression, without its operands."""
    match expr:
        case Call(name) if name in _SPECIAL:
            return Work(1, 1)
        case Binary("/"):
            return Work(4, 1)
        case Binary() | Unary() | Select() | Cast() | Call():
            return Work(1 if expr.dtype.is_float else 1 / vector)
    return Work()
