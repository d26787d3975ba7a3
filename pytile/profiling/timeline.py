"""Every clock read of some blocks, and those of a few SMs as events of Chrome's trace format, which Perfetto opens."""

import linecache
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pytile.analysis.cost.lines import FileLine
from pytile.profiling.clocks import Clocked, Site
from pytile.profiling.log import Run

Event = dict[str, Any]

_ENOUGH_EVENTS = 20_000  # of each kernel: no further SM is added


class Timeline(NamedTuple):
    clocked: Clocked
    runs: list[Run]

    def cycles_by_line(self) -> Counter[FileLine]:
        """Of work."""
        sites, found = self.clocked.sites, Counter[FileLine]()
        totals = sum((np.bincount(it.sites, it.cycles, len(sites)) for it in self.runs), np.zeros(len(sites)))
        for site, cycles in zip(sites, totals.tolist(), strict=True):
            found.update(dict.fromkeys(() if site.awaited else site.lines, int(cycles)))
        return found

    def events(self, name: str, numbers: Iterator[int]) -> Iterator[Event]:
        """Each SM is a process. `numbers` gives out the ids of processes and threads."""
        shown = 0
        for sm, runs in groupby(sorted(_timed(self.runs), key=lambda it: (it.sm, it.start)), key=lambda it: it.sm):
            process = next(numbers)
            yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{name}, SM {sm}"}}
            events = [event | {"pid": process} for event in _on_one_sm(self, list(runs), numbers)]
            yield from events
            if (shown := shown + len(events)) >= _ENOUGH_EVENTS:
                break


def _timed(runs: list[Run]) -> list[Run]:
    """With starts that count from the first, though the timer may have wrapped around."""
    starts = [(it.start - runs[0].start + 2**31) % 2**32 for it in runs]
    earliest = min(starts, default=0)
    return [it._replace(start=start - earliest) for it, start in zip(runs, starts, strict=True)]


def _on_one_sm(timeline: Timeline, runs: list[Run], numbers: Iterator[int]) -> Iterator[Event]:
    """Blocks that overlap in time get rows of their own."""
    # Over all the runs, since the timer is coarse.
    tick = sum(it.nanoseconds for it in timeline.runs) / 1e3 / sum(int(it.cycles.sum()) for it in timeline.runs)
    sites = [*map(_described, timeline.clocked.sites)]
    ends: dict[tuple[int, int], float] = {}  # by track and row
    for run in runs:
        now, track = run.start / 1e3, timeline.clocked.tracks[run.track]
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
