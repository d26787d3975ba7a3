"""Places proxy fences. TMA, WGMMA and tcgen05 use the async proxy, which barriers do not order with ordinary accesses.

A thread fences its own accesses before it tells others that they are done: writes that the proxy will read, and both
reads and writes of bytes that it will overwrite.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import islice

from pytile.analysis.dependence import Dependences
from pytile.analysis.handwritten import signals_by_hand
from pytile.ir.effects import accesses, own_accesses
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.ir.statements import (
    Access,
    Arrive,
    AsyncCopy,
    Atomic,
    AwaitPhase,
    Block,
    For,
    If,
    Loop,
    NamedBarrier,
    Parallel,
    ProxyFence,
    Split,
    Stmt,
    Sync,
    TmaCopy,
)
from pytile.ir.walk import blocks, jumps, map_blocks, statements
from pytile.passes.place import Setting

Unfenced = frozenset[Access]


def place_fences(kernel: Kernel, setting: Setting) -> Kernel:
    everything = accesses(*kernel.body)
    if not any(access.by_proxy for access in everything):
        return kernel
    return replace(kernel, body=_Fencer(kernel, setting, everything).place(kernel.body, frozenset())[0])


class _Fencer:
    def __init__(self, kernel: Kernel, setting: Setting, everything: list[Access]) -> None:
        self._dependences = Dependences(kernel, setting.may_overlap)
        # The tiles that the proxy reads, and those on whose bytes it writes.
        self._read = {it.buffer for it in everything if it.by_proxy and not it.writes and it.buffer.scope == "shared"}
        loaded = {it.buffer for it in everything if it.by_proxy and it.writes and it.buffer.scope == "shared"}
        self._overwritten = {it for it in kernel.offsets if any(self._dependences.share_bytes(it, b) for b in loaded)}
        self._stores = {
            _plain(it) for it in everything if it.buffer.scope == "global" and it.writes and not it.by_proxy
        }
        # With automatic barriers off, the writes of a hand-made schedule are the author's to fence.
        self._is_automatic = setting.options.barriers or not signals_by_hand(kernel.body)
        self._copied = _copied_by_barrier(kernel.body)
        self._left: dict[Stmt, Unfenced] = {}

    def place(self, block: Block, unfenced: Unfenced) -> tuple[Block, Unfenced]:
        result: list[Stmt] = []
        for at, stmt in enumerate(block):
            due = {it for it in unfenced if self._is_due(it, stmt) and not self._can_wait(it, stmt, block, at)}
            covers_global = self._may_load_ordinary_stores(stmt) or any(it.buffer.scope == "global" for it in due)
            result += [ProxyFence(covers_global, location=stmt.location)] if due or covers_global else []
            # A fence is credited only with what it was put there for, so that each access can be followed by itself.
            unfenced -= due | {access for access in unfenced if _completes(stmt, access)}
            stmt, unfenced = self._place_inside(stmt, unfenced | self._made_by(stmt))
            result.append(stmt)
        return tuple(result), unfenced

    def _place_inside(self, stmt: Stmt, unfenced: Unfenced) -> tuple[Stmt, Unfenced]:
        if not isinstance(stmt, If | Split | For | Loop):
            return stmt, unfenced
        if isinstance(stmt, For | Loop):
            unfenced |= self._left_by_iteration(stmt)
        arms = [self.place(arm, unfenced) for arm in blocks(stmt)]
        bodies = (body for body, _ in arms)
        left = unfenced if isinstance(stmt, For | Loop) else frozenset()
        return map_blocks(stmt, lambda _: next(bodies)), left.union(*(arm[1] for arm in arms))

    def _left_by_iteration(self, loop: For | Loop) -> Unfenced:
        """All that may be unfenced where the body ends or jumps, whatever was before it."""
        if loop not in self._left:
            made = frozenset().union(*map(self._made_by, statements(loop.body))) if jumps(*loop.body) else None
            self._left[loop] = self.place(loop.body, frozenset())[1] if made is None else made
        return self._left[loop]

    def _made_by(self, stmt: Stmt) -> Unfenced:
        """What has only been started is left to the wait that ends it."""
        if isinstance(stmt, AwaitPhase) and stmt.barrier.buffer in self._copied:
            tiles = self._copied[stmt.barrier.buffer] & self._read
            return frozenset(Access(it, "write", deferred=True) for it in tiles)
        if isinstance(stmt, Atomic) and stmt.buffer.scope == "global" and stmt.ordering().acquires:
            return frozenset([Access(stmt.buffer, "write")])  # stands for all that another kernel or GPU has stored
        if isinstance(stmt, Parallel):
            found = [it for it in accesses(*stmt.body) if not (stmt.deferred and it.writes)]
        else:
            found = list(own_accesses(stmt))
        return frozenset(_plain(it) for it in found if not (it.by_proxy or it.deferred) and self._matters(it))

    def _matters(self, access: Access) -> bool:
        return access.buffer in self._overwritten or (access.writes and self._is_fenced_for_reads(access.buffer))

    def _is_fenced_for_reads(self, tile: Buffer) -> bool:
        return tile in self._read and (self._is_automatic or tile.internal)

    def _is_due(self, access: Access, stmt: Stmt) -> bool:
        if access.buffer.scope == "global":
            return isinstance(stmt, TmaCopy) and stmt.barrier is not None
        if isinstance(stmt, For | Loop):  # once before it, and not in every iteration
            return any(self._is_due(access, it) for it in statements(stmt.body) if not blocks(it))
        if isinstance(stmt, Arrive) and stmt.releases:
            return access.buffer in stmt.releases
        if isinstance(stmt, Sync | NamedBarrier):
            is_read = access.writes and (access.deferred or self._is_fenced_for_reads(access.buffer))
            return is_read and _is_group_barrier(stmt)
        if stmt.ordering().releases:
            return True
        return any(it.by_proxy and self._dependences.conflict(access, it) for it in stmt.accesses())

    def _can_wait(self, access: Access, barrier: Stmt, block: Block, at: int) -> bool:
        """Whether a later barrier of the same threads comes before anything else that needs the fence."""
        if not _is_own_barrier(barrier) or access.deferred:
            return False
        for later in islice(block, at + 1, None):
            if jumps(later) or any(self._is_due(access, it) for it in statements((later,))):
                return _is_own_barrier(later)
        return False

    def _may_load_ordinary_stores(self, stmt: Stmt) -> bool:
        """Or store over them. Any block may have made those, so the thread that starts the copy fences."""
        own = (it for it in stmt.accesses() if it.buffer.scope == "global") if isinstance(stmt, TmaCopy) else ()
        return any(self._dependences.conflict(access, store) for access in own for store in self._stores)


def _copied_by_barrier(body: Block) -> dict[Buffer, set[Buffer]]:
    """The tiles whose cp.async may be known to have landed, after a wait on each mbarrier that counts such copies.

    The author's own may stand for all. The compiler's stands for the copies that were started since it last arrived.
    """
    found: dict[Buffer, set[Buffer]] = defaultdict(set)
    every, latest = set[Buffer](), set[Buffer]()
    for stmt in statements(body):
        if isinstance(stmt, AsyncCopy) or getattr(stmt, "deferred", False):
            latest |= {it.buffer for it in accesses(stmt) if it.writes and not it.by_proxy}
            every |= latest
        elif isinstance(stmt, Arrive) and stmt.after_copies:
            found[stmt.barrier.buffer] |= latest
            latest = set()
    return {barrier: tiles if barrier.internal else every for barrier, tiles in found.items()}


def _is_own_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Sync) and stmt.reach == "group"


def _plain(access: Access) -> Access:
    return Access(access.buffer, "write" if access.writes else "read")


def _completes(stmt: Stmt, access: Access) -> bool:
    """A barrier waits for the thread's loads. An arrival on an mbarrier does not."""
    if isinstance(stmt, ProxyFence):
        return access.buffer.scope == "shared"
    return _is_group_barrier(stmt) and not access.writes


def _is_group_barrier(stmt: Stmt) -> bool:
    """A warp's barrier orders only parallel loops, and never the proxy's work."""
    return isinstance(stmt, NamedBarrier) or (isinstance(stmt, Sync) and stmt.reach != "warp")
