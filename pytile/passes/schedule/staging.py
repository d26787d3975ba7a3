"""Loads that may run ahead of their loop, into a ring of copies of their tile."""

from dataclasses import dataclass, replace

from pytile.ir.effects import exposed, own_accesses, touched
from pytile.ir.expressions import ONE, Buffer, Expr, Var, View, as_index
from pytile.ir.liveness import Liveness
from pytile.ir.statements import Block, Copy, Let, Stmt
from pytile.ir.walk import bound_by, variables


@dataclass(frozen=True)
class StagedLoad:
    """A copy that fills a shared tile. Only its block's statements from `first_use` to `last_use` see the result."""

    copy: Copy
    first_use: int
    last_use: int
    ring: Buffer

    @property
    def tile(self) -> Buffer:
        return self.copy.dst.buffer

    def slot(self, stage: Expr) -> View:
        return View(self.ring, (stage, *self.copy.dst.origin), (ONE, *self.copy.dst.extents))


class Staging:
    def __init__(self, body: Block) -> None:
        self._liveness, self._exposed = Liveness(body), exposed(*body)

    def find(self, block: Block, index: int, stages: int) -> StagedLoad | None:
        copy = block[index]
        if not isinstance(copy, Copy) or (copy.src.buffer.scope, copy.dst.buffer.scope) != ("global", "shared"):
            return None
        tile = copy.dst.buffer
        last = next((at for at in range(index, len(block)) if tile not in self._liveness.after[block[at]]), index)
        first = next((at for at in range(index + 1, last + 1) if tile in touched(block[at])), None)
        if not copy.dst.is_whole or first is None or copy.deferred or tile.root in self._exposed:
            return None
        return StagedLoad(copy, first, last, replace(tile, shape=(as_index(stages), *tile.shape), internal=True))


class Foresight:
    """Tells which values can be worked out early: those that need no unknown variable and no memory that changes."""

    def __init__(self, unknown: set[Var], changing: set[Buffer]) -> None:
        self._unknown, self._changing = unknown, changing

    def knows(self, stmt: Stmt) -> bool:
        sources = {access.buffer for access in own_accesses(stmt) if not access.writes}
        return not (variables(stmt) & self._unknown or sources & self._changing)

    def follows(self, stmt: Stmt) -> bool:
        """Whether this is a Let that can be repeated early. Anything else that it binds is unknown from here on."""
        if isinstance(stmt, Let) and self.knows(stmt):
            return True
        self._unknown.update(bound_by(stmt))
        return False
