"""Which thread, or at least which warp, makes a parallel loop's accesses to each element of a buffer."""

from functools import lru_cache

import numpy as np

from pytile.analysis.dependence import IN_MEMORY, only_computes
from pytile.ir.dtypes import EXACT
from pytile.ir.effects import written
from pytile.ir.expressions import Buffer, Var, is_memory
from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.ir.statements import Parallel, Stmt
from pytile.layout import Digit, Digits, Layout
from pytile.layout.fragment import merged, places
from pytile.math import cdiv
from pytile.passes.freedom import keeps_its_layout
from pytile.passes.place import Place, Setting, find
from pytile.passes.tables import Use, uses
from pytile.targets.matrices import is_in_subtiles


@record()
class Owner:
    """The digits of a thread's and a warp's number, if an element's indices give them.

    Each is `index[axis] // stride % extent`. So loops with equal digits reach an element from the same thread or warp.
    """

    thread: Digits | None = None
    warp: Digits | None = None
    threads: int = 0  # so many of the first take part, in whole warps

    def common(self, other: "Owner") -> "Owner":
        thread = self.thread if self.thread == other.thread else None
        warp = self.warp if self.warp == other.warp else None
        return ANYONE if thread is warp is None else Owner(thread, warp, max(self.threads, other.threads))


ANYONE = Owner()
Owners = dict[tuple[Stmt, Buffer, bool], Owner]  # by loop, buffer, and whether it is the writes


def find_owners(kernel: Kernel, setting: Setting) -> Owners:
    changed = {it for it in written(*kernel.body) if it.scope in IN_MEMORY}
    found: Owners = {}
    for loop, place in find(Parallel, kernel, setting):
        used = [it for it in uses(loop.body, place.inside(loop)[0]) if it.buffer.root in changed]
        is_known = only_computes(*loop.body) and not loop.deferred and keeps_its_layout(loop)
        for use in used:
            owner, key = _owner(loop, use, place) if is_known else ANYONE, (loop, use.buffer.root, use.writes)
            found[key] = owner.common(found.get(key, owner))
    return found


def _owner(loop: Parallel, use: Use, place: Place) -> Owner:
    assert loop.layout
    buffer, warp_size = use.buffer, place.target.warp_size
    if buffer.base or is_memory(buffer) or not _is_positional(loop.layout):
        return ANYONE

    def in_buffer(digits: Digits) -> Digits | None:
        found = [_index_digit(digit, loop.vars[digit.axis], use) for digit in digits if digit.stride]
        return merged(filter(None, found)) if len(found) == len(digits) and all(found) else None

    # With stmatrix, lanes store each other's elements.
    is_half_tile = buffer.scope == "shared" and buffer.dtype.bits == 16
    by_matrices = use.writes and is_half_tile and is_in_subtiles(loop.layout, 16)
    is_in_warps = not place.shares_warps and place.threads % warp_size == 0
    warps = _above(loop.layout.threads, warp_size) if is_in_warps else None
    threads = cdiv(loop.layout.threads_in_use(with_replicas=True), warp_size) * warp_size
    thread = None if by_matrices else in_buffer(loop.layout.threads)
    return Owner(thread, None if warps is None else in_buffer(warps), threads)


def _index_digit(digit: Digit, var: Var, use: Use) -> Digit | None:
    """A digit of a loop's variable is also that of an index which differs from it only in higher digits."""
    for axis, index in enumerate(use.plain_indices):
        if index.dtype in EXACT and use.facts.multiple(index - var) % (digit.stride * digit.extent) == 0:
            return digit._replace(axis=axis)
    return None


@lru_cache(maxsize=256)
def _is_positional(layout: Layout) -> bool:
    """Whether each digit of a thread's number is that digit of its coordinates."""
    threads = np.arange(len(layout.live))[:, None]
    return all(
        ((layout.coordinates[..., it.axis] // it.stride - threads // place) % it.extent == 0)[layout.live].all()
        for place, it in places(layout.threads)
        if it.stride
    )


def _above(digits: Digits, divisor: int) -> Digits | None:
    """The digits of the number's quotient."""
    if divisor == 1:
        return digits
    low, *rest = digits
    if low.extent > divisor and low.extent % divisor == 0:
        return Digit(low.extent // divisor, low.axis, low.stride * divisor), *rest
    return _above(tuple(rest), divisor // low.extent) if divisor % low.extent == 0 else None
