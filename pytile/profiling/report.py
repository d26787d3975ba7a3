"""A profile as text, as `explain`'s page, and as a timeline."""

import json
import linecache
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from pathlib import Path

from pytile.analysis.cost.lines import FileLine
from pytile.explain.explanation import Explanation, explain_variant
from pytile.explain.findings import Timing, scaled
from pytile.explain.page import page_of
from pytile.profiling.figures import LATENCY, KernelProfile, Rates

_MOST_RANKED, _LEAST_RANKED, _LEAST_SHOWN = 5, 0.02, 0.005
_NOTHING = "No kernel was profiled: none was launched, or none has the name asked for. Compiling one launches nothing."


@dataclass
class Profile:
    kernels: list[KernelProfile] = field(default_factory=list)  # in the order of their first launches
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)  # launches, by function and cause

    def __str__(self) -> str:
        parts = ["\n".join(_text(it)) for it in self._by_total_time()]
        parts += (f"{name}: {_launches(times)} not profiled: {why}" for (name, why), times in self.skipped.items())
        return "\n\n".join(parts) or _NOTHING

    __repr__ = __str__

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """The page of `pytile explain`, with the figures on it."""
        Path(path).write_text(page_of([*map(_explained, self._by_total_time())]), encoding="utf-8")

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """A timeline for Perfetto, in Chrome's trace format."""
        numbers = count(1)
        events = [event for it in self._by_total_time() for event in it.timeline.events(it.symbol, numbers)]
        trace = {"displayTimeUnit": "ns", "traceEvents": events}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")

    def _by_total_time(self) -> list[KernelProfile]:
        return sorted(self.kernels, key=lambda it: -it.seconds * it.launches)


def _launches(times: int) -> str:
    return f"{times:,} launch{'es' * (times != 1)}"


def _text(kernel: KernelProfile) -> Iterator[str]:
    yield f"{kernel.symbol}({kernel.shapes})"
    yield from (f"  {topic:11}{text}" for topic, text in _summary(kernel).items())
    widths = {group: len(group) + 2 for group in kernel.groups}
    for file, lines in groupby(_timings(kernel).items(), key=lambda item: item[0][0]):
        yield f"\n{''.join(map(str.rjust, widths, widths.values()))}  {file}"
        for (_, number), timings in lines:
            source = f"{number:4}  {linecache.getline(file, number).strip()}"
            for awaited, shares in timings if not timings[0].awaited else [Timing("", {}), *timings]:
                columns = (f"{shares[it]:{width}.1%}" if it in shares else " " * width for it, width in widths.items())
                yield f"{''.join(columns)}  {f'        waiting for {awaited}' if awaited else source}"


def _timings(kernel: KernelProfile) -> dict[FileLine, list[Timing]]:
    """A line's work comes before its waits."""
    found: dict[FileLine, list[Timing]] = {}
    in_order = sorted(kernel.costs, key=lambda it: (it.file, it.line, it.awaited))
    for (file, line, awaited), costs in groupby(in_order, key=lambda it: (it.file, it.line, it.awaited)):
        if max((shares := {it.group: it.share for it in costs}).values()) >= _LEAST_SHOWN:
            found.setdefault((file, line), []).append(Timing(awaited, shares))
    return found


def _ranked(kernel: KernelProfile) -> list[tuple[FileLine, float]]:
    return [(line, share) for line, share in kernel.costliest[:_MOST_RANKED] if share >= _LEAST_RANKED]


def _summary(kernel: KernelProfile) -> dict[str, str]:
    summary = {"Time": f"{_time(kernel.seconds)} on the {kernel.gpu}; {_launches(kernel.launches)}"}
    if rates := kernel.rates:
        summary["Achieved"] = "; ".join([*_achieved(rates), *(f"assumes that {it}" for it in rates.assumptions)])
        load = f"{rates.busiest}, at {rates.load:.0%} of peak"
        summary["Bound by"] = f"{LATENCY}: the busiest unit is {load}" if rates.bound == LATENCY else load
    ranked = _ranked(kernel)
    has_several_files = len({cost.file for cost in kernel.costs}) > 1
    places = (f"{Path(file).name}:{line}" if has_several_files else f"line {line}" for (file, line), _ in ranked)
    summary["Costliest"] = ", ".join(f"{place} ({share:.0%})" for place, (_, share) in zip(places, ranked, strict=True))
    summary["Profiling"] = "; ".join(
        [
            f"the clock reads add {kernel.overhead:.1%}" + "".join(f", and {it}" for it in kernel.changes),
            f"the lines add up to {_time(kernel.line_seconds)} of {_time(kernel.profiled_seconds)}",
        ]
    )
    return summary


def _achieved(rates: Rates) -> Iterator[str]:
    if peak := rates.peak_teraflops:
        yield f"{rates.teraflops:.1f} TFLOP/s, {rates.teraflops / peak:.0%} of {peak:.0f}"
    yield f"{rates.terabytes:.2f} TB/s, {rates.terabytes / rates.peak_terabytes:.0%} of {rates.peak_terabytes:.2f}"


def _time(seconds: float) -> str:
    return scaled(seconds * 1e6, "us", "ms", "s", digits=3)


def _explained(kernel: KernelProfile) -> Explanation:
    program, usage, _ = kernel.replay.builds.plain
    whole = explain_variant(f"{kernel.symbol}({kernel.shapes})", kernel.replay.kernel, program, usage)
    own = next(it for it in whole.kernels if it.symbol == kernel.symbol)
    summary = _summary(kernel)
    summary |= {topic: text for topic, text in own.summary.items() if topic != "Estimate"}
    del summary["Costliest"]  # the page has buttons for those
    return whole._replace(kernels=[replace(own, summary=summary, timings=_timings(kernel), costliest=_ranked(kernel))])
