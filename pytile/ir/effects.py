"""What statements read and write. Barriers, pipelining, waits and shared-memory reuse all derive from this."""

from weakref import WeakKeyDictionary

from pytile.ir.expressions import Address, Buffer
from pytile.ir.statements import Access, Invoke, Stmt
from pytile.ir.walk import loads, named_buffers, statements, subexpressions

# A statement never changes, and nearly every pass asks about it.
_KNOWN: WeakKeyDictionary[Stmt, tuple[Access, ...]] = WeakKeyDictionary()


def own_accesses(stmt: Stmt) -> tuple[Access, ...]:
    """Those of the statement itself, not of its nested blocks. Reads come first."""
    if (found := _KNOWN.get(stmt)) is None:
        found = _KNOWN[stmt] = (*(Access(load.buffer, "read") for load in loads(stmt)), *stmt.accesses())
    return found


def accesses(*block: Stmt) -> list[Access]:
    return [access for stmt in statements(block) for access in own_accesses(stmt)]


def touched(*block: Stmt) -> dict[Buffer, None]:
    """The buffers used, as a set in order of first use."""
    return dict.fromkeys(access.buffer for access in accesses(*block))


def written(*block: Stmt) -> set[Buffer]:
    return {access.buffer for access in accesses(*block) if access.writes}


def read(*block: Stmt) -> set[Buffer]:
    return {access.buffer for access in accesses(*block) if access.mode != "write"}


def exposed(*block: Stmt) -> set[Buffer]:
    """The buffers whose bytes the author can see, by an alias or a pointer, so that they must lie as declared."""
    seeing = (it for it in statements(block) if not (isinstance(it, Invoke) and it.intrinsic.follows_layout))
    pointers = (part for stmt in seeing for part in subexpressions(stmt) if isinstance(part, Address))
    return {it.root for it in named_buffers(*block) if it.base} | {pointer.buffer.root for pointer in pointers}
