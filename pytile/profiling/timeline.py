"""The logged blocks of a few SMs, as events of Chrome's trace format, which Perfetto opens."""

import linecache
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import Any

from pytile.profiling.clocks import Site
from pytile.profiling.figures import KernelProfile, seconds_per_cycle
from pytile.profiling.log import Run

Event = dict[str, Any]

_ENOUGH_EVENTS = 20_000  # of each kernel: no further SM is added


def events_of(kernels: Sequence[KernelProfile]) -> Iterator[Event]:
    """Each SM of each kernel is a process, and each kernel starts at 0."""
    numbers = count(1)
    for kernel in kernels:
        shown = 0
        for sm, runs in groupby(sorted(_timed(kernel.runs), key=lambda it: (it.sm, it.start)), key=lambda it: it.sm):
            process = next(numbers)
            yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{kernel.symbol}, SM {sm}"}}
            events = [event | {"pid": process} for event in _on_one_sm(kernel, list(runs), numbers)]
            yield from events
            if (shown := shown + len(events)) >= _ENOUGH_EVENTS:
                break


def _timed(runs: list[Run]) -> list[Run]:
    """With starts that count from the first, though the timer may have wrapped around."""
    starts = [(it.start - runs[0].start + 2**31) % 2**32 for it in runs]
    earliest = min(starts, default=0)
    return [it._replace(start=start - earliest) for it, start in zip(runs, starts, strict=True)]


def _on_one_sm(kernel: KernelProfile, runs: list[Run], numbers: Iterator[int]) -> Iterator[Event]:
    """Blocks that overlap in time get rows of their own."""
    tick, sites = seconds_per_cycle(kernel.runs) * 1e6, [*map(_described, kernel.clocked.sites)]
    ends: dict[tuple[int, int], float] = {}  # by track and row
    for run in runs:
        now, track = run.start / 1e3, kernel.clocked.tracks[run.track]
        row = next((row for (own, row), end in ends.items() if own == run.track and end <= now), None)
        if row is None:
            name = f"{track.group}: threads {track.threads[0]} to {track.threads[-1]}"
            yield {"ph": "M", "tid": (row := next(numbers)), "name": "thread_name", "args": {"name": name}}
        for site, cycles in zip(run.sites.tolist(), run.cycles.tolist(), strict=True):
            start, now = round(now, 3), now + cycles * tick
            yield {"ph": "X", "tid": row, "ts": start, "dur": round(round(now, 3) - start, 3), **sites[site]}
        ends[run.track, row] = now + 1e-3


def _described(site: Site) -> Event:
    numbers, (file, line) = " and ".join(str(line) for _, line in site.lines), site.lines[0]
    text = f"waiting for {site.awaited}" if site.awaited else linecache.getline(file, line).strip()
    return {"name": f"{numbers}: {text}", "cat": "wait" if site.awaited else "work", "args": {"file": file}}
