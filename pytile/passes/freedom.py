"""Which parallel loops mean the same whichever thread runs each iteration, and what needs no mask."""

from pytile.analysis.dependence import IN_MEMORY, is_plain
from pytile.analysis.uniformity import Uniformity
from pytile.ir.effects import touched, written
from pytile.ir.expressions import TRUE, Binary, Buffer, Expr, Load, is_memory
from pytile.ir.statements import Invoke, Parallel, Stmt
from pytile.ir.walk import bound_by, statements, subexpressions, variables
from pytile.passes.build import inside
from pytile.passes.place import Place


def depends_on_threads(loop: Parallel, place: Place, uniformity: Uniformity) -> bool:
    """Whether its author may count on which thread runs an iteration, and so on the usual layout."""
    body = list(statements(loop.body))
    own = {*loop.vars, *(var for stmt in body for var in bound_by(stmt))}
    return (
        not place.options.barriers
        or any(isinstance(stmt, Invoke) for stmt in body)
        or any(uniformity.varies(var) for stmt in body for var in variables(stmt) - own)
        or any(it.scope == "local" and it.shape for it in _private(loop, uniformity))
    )


def runs_in_any_thread(loop: Parallel, place: Place, uniformity: Uniformity) -> bool:
    """It uses memory, and besides only reads names and scalars that are the same in every thread."""
    only_uses_memory = all(map(is_plain, statements(loop.body))) and not _private(loop, uniformity)
    return only_uses_memory and not depends_on_threads(loop, place, uniformity)


def keeps_its_layout(loop: Parallel) -> bool:
    """Whether barriers may count on which thread runs an iteration. Other loops may still be fitted to their rows."""
    buffers = touched(loop)
    has_tiles = any(it.scope == "fragment" and it.bytes > it.dtype.bytes for it in buffers)
    return has_tiles or not any(it.scope == "global" for it in buffers)


def _private(loop: Parallel, uniformity: Uniformity) -> list[Buffer]:
    """The loop's buffers in registers that may differ between threads."""
    held, changed = (it for it in touched(loop) if it.scope not in IN_MEMORY), written(loop)
    return [it for it in held if it.bytes > it.dtype.bytes or it in changed or uniformity.varies(Load(it, ()))]


def cannot_fault(node: Expr | Stmt, place: Place) -> bool:
    """Whether it may be evaluated where a mask would have skipped it."""
    facts = place.facts

    def is_safe(part: Expr) -> bool:
        match part:
            case Load(buffer) if is_memory(buffer):
                return False
            case Load(buffer, at) if inside(buffer, at, place.options) == TRUE:  # it has no bounds check
                return all(facts.proves(i >= 0) and facts.proves(i < n) for i, n in zip(at, buffer.shape, strict=True))
            case Binary("//" | "%" | "truncdiv" | "truncmod", _, divisor) if divisor.dtype.is_integer:
                return facts.bounds(divisor).low > 0
        return True

    return all(map(is_safe, subexpressions(node)))
