"""Which integer tensors may hold indices or lengths: those that reach an address, a loop bound or a condition."""

from collections import defaultdict
from collections.abc import Iterator

from pytile.analysis.coverage import views_of
from pytile.ir.expressions import Address, Binary, Buffer, Const, Expr, Load, Select, Var
from pytile.ir.function import PrimFunc
from pytile.ir.statements import Assume, For, Gemm, If, Parallel, Stmt
from pytile.ir.walk import bound_by, operands, statements, subexpressions

_WIDEST_CODE = 0xFF  # a field of a packed weight, which picks from a small table if from anything


def index_tensors(function: PrimFunc) -> set[Buffer]:
    everything = [stmt for kernel in function.kernels for stmt in statements(kernel.body)]
    made_from: dict[Buffer | Var, set[Buffer | Var]] = defaultdict(set)
    for stmt in (it for it in everything if not isinstance(it, Gemm)):
        sources = {source for operand in operands(stmt) for source in _sources(operand)}
        sources |= {it.buffer for it in stmt.accesses() if it.mode != "write"}
        results: list[Buffer | Var] = [*bound_by(stmt), *(it.buffer for it in stmt.accesses() if it.writes)]
        for result in results:
            made_from[result] |= sources
    found: set[Buffer | Var] = set()
    pending = [source for stmt in everything for expr in _steering(stmt) for source in _sources(expr)]
    while pending:
        if (holder := pending.pop()) not in found and not holder.dtype.is_float:
            found.add(holder)
            pending += made_from[holder]
    return {it for it in function.params if isinstance(it, Buffer) and it in found and _can_count(it)}


def _can_count(tensor: Buffer) -> bool:
    return tensor.dtype.is_integer and tensor.dtype.bits >= 8


def _steering(stmt: Stmt) -> Iterator[Expr]:
    for view in views_of(stmt):
        yield from (*view.origin, *view.extents)
    yield from (it.condition for it in subexpressions(stmt) if isinstance(it, Select))
    if isinstance(stmt, If | For | Parallel | Assume):
        yield from operands(stmt)


def _sources(expr: Expr) -> Iterator[Buffer | Var]:
    match expr:
        case Var():
            yield expr
        case Load(buffer) | Address(buffer):
            yield buffer.root
        case Binary("&", _, Const(mask)) | Binary("&", Const(mask), _) if 0 <= mask <= _WIDEST_CODE:
            pass
        case Binary(">>" | "//" | "%", packed, _) if any(it.dtype.bits <= 8 for it in _sources(packed)):
            pass
        case _:
            for operand in operands(expr):
                yield from _sources(operand)
