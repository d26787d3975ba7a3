"""The thread groups of a block that are timed apart. The first thread of each stands for it."""

from itertools import pairwise
from typing import NamedTuple

from pytile.ir.function import Kernel
from pytile.passes.lower.sections import PRODUCER, specializations

_WARPGROUP = 128


class Track(NamedTuple):
    group: str  # tracks with the same name are averaged
    threads: range


def tracks_of(kernel: Kernel) -> list[Track]:
    """One for each producer, and for each other warpgroup."""
    roles = dict(specializations(kernel.body, range(kernel.threads)))
    if not roles:
        return [Track("threads", it) for it in _warpgroups(range(kernel.threads))]
    ends = sorted({0, kernel.threads, *(end for it in roles for end in (it.start, it.stop))})
    parts: list[tuple[str, range]] = []
    for threads in (range(*pair) for pair in pairwise(ends)):
        role = next((role for it, role in roles.items() if threads[0] in it), None)
        name = "producer" if role == PRODUCER else "consumer" if role else "others"
        parts += ((name, it) for it in ([threads] if role == PRODUCER else _warpgroups(threads)))
    names = [name for name, _ in parts]
    return [
        Track(f"{name} {names[:at].count(name)}" if names.count(name) > 1 else name, threads)
        for at, (name, threads) in enumerate(parts)
    ]


def _warpgroups(threads: range) -> list[range]:
    return [threads[at : at + _WARPGROUP] for at in range(0, len(threads), _WARPGROUP)]
