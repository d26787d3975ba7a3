"""What statements read and write. Barriers, pipelining, waits and shared-memory reuse all derive from this."""

from collections.abc import Iterable, Iterator

from pytile.ir.expressions import Buffer
from pytile.ir.statements import Access, Stmt
from pytile.ir.walk import loads, statements


def own_accesses(stmt: Stmt) -> Iterator[Access]:
    """Those of the statement itself, not of its nested blocks. Reads come first."""
    yield from (Access(load.buffer, "read") for load in loads(stmt))
    yield from stmt.accesses()


def accesses(*block: Stmt) -> list[Access]:
    return [access for stmt in statements(block) for access in own_accesses(stmt)]


def touched(*block: Stmt) -> dict[Buffer, None]:
    """The buffers used, as a set in order of first use."""
    return dict.fromkeys(access.buffer for access in accesses(*block))


def written(*block: Stmt) -> set[Buffer]:
    return {access.buffer for access in accesses(*block) if access.writes}


def read(*block: Stmt) -> set[Buffer]:
    return {access.buffer for access in accesses(*block) if access.mode != "write"}


def conflict(first: Iterable[Access], second: Iterable[Access]) -> bool:
    """Whether the order of two sets of accesses matters."""
    later = list(second)
    return any(a.buffer is b.buffer and (a.writes or b.writes) for a in first for b in later)
