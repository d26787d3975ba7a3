"""From a replay's logs and times to each kernel's figures."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pytile.analysis.cost.demand import Unit
from pytile.analysis.cost.estimate import estimate
from pytile.analysis.cost.lines import FileLine
from pytile.ir.expressions import Var
from pytile.passes import synchronized
from pytile.passes.history import History
from pytile.profiling.replay import Replay, Summed
from pytile.profiling.timeline import Timeline
from pytile.runtime.usage import Usage

LATENCY = "latency or L2 bandwidth"
_BUSY = 0.5  # of its peak: a unit that does less bounds nothing


class Cost(NamedTuple):
    """The time that a thread group spends on a line, in work or in one kind of wait."""

    file: str
    line: int
    group: str  # such as "consumer 0" or "producer"
    awaited: str  # empty for work
    share: float  # of the group's time
    seconds: float  # of the kernel's time


class Rates(NamedTuple):
    """The cost model's counts of work, over the measured time."""

    teraflops: float
    peak_teraflops: float  # of the instructions that it uses; 0 if it uses no tensor cores
    terabytes: float  # each second, to and from DRAM
    peak_terabytes: float
    busiest: str  # unit
    load: float  # of that unit, as a part of its peak
    assumptions: tuple[str, ...]

    @property
    def bound(self) -> str:
        return self.busiest if self.load >= _BUSY else LATENCY


@dataclass
class KernelProfile:
    symbol: str
    shapes: str  # the distinct ones of the call's tensors
    gpu: str
    seconds: float  # without the clock reads
    profiled_seconds: float  # with them
    rates: Rates | None
    costs: list[Cost]
    launches: int = 0
    changes: list[str] = field(default_factory=list)  # what the clock reads did to the registers
    replay: Replay = field(kw_only=True, repr=False)
    timeline: Timeline = field(kw_only=True, repr=False)

    @property
    def overhead(self) -> float:
        return self.profiled_seconds / self.seconds - 1 if self.seconds else 0

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(it.group for it in self.costs))

    @property
    def line_seconds(self) -> float:
        """The sum over the lines, for the group that takes longest. The rest is the launch, and idle SMs."""
        return max(sum(it.seconds for it in self.costs if it.group == group) for group in self.groups)

    @property
    def costliest(self) -> list[tuple[FileLine, float]]:
        """Each line's share, largest first. A producer counts only as far as its consumers wait for it."""
        groups = [it for it in self.groups if it.startswith("consumer")] or self.groups
        shares: dict[FileLine, float] = defaultdict(float)
        for cost in (it for it in self.costs if it.group in groups):
            shares[cost.file, cost.line] += cost.share / len(groups)
        return sorted(shares.items(), key=lambda pair: -pair[1])


def profiles_of(replay: Replay, sizes: Mapping[Var, int], shapes: str) -> Iterator[KernelProfile]:
    """For each kernel whose grid was not empty."""
    (histories, plain, summing, _), target = replay.builds, replay.builds.plain.program.target
    for launch, history, summed, timeline in zip(
        plain.program.launches, histories, replay.summed, replay.timelines, strict=True
    ):
        before, after = plain.usage[launch.symbol], summing.usage[launch.symbol]
        waves = max(1, summed.blocks / (summing.resident(launch) * target.sm_count))
        if summed.blocks:
            yield KernelProfile(
                launch.symbol,
                shapes,
                target.gpu.name,
                summed.plain_seconds,
                summed.seconds,
                _rates(history, summed.plain_seconds, before, sizes),
                list(_costs(summed, timeline.cycles_by_line(), waves)),
                changes=list(_changes(before, after)),
                replay=replay,
                timeline=timeline,
            )


def _changes(before: Usage, after: Usage) -> Iterator[str]:
    if after.spill_store_bytes > before.spill_store_bytes:
        yield f"spilled {after.spill_store_bytes - before.spill_store_bytes} bytes"
    if after.serialises_wgmma > before.serialises_wgmma:
        yield "made ptxas serialize WGMMA"


def _costs(summed: Summed, effort: Counter[FileLine], waves: float) -> Iterator[Cost]:
    """A line's seconds are those of the average block, times the blocks that run one after another on an SM.

    The lines of one site share it by their `effort`. For a wait, that is the time that each took to start its part.
    """
    groups = np.array([track.group for track in summed.clocked.tracks])
    for group in dict.fromkeys(groups.tolist()):
        shares: dict[tuple[str, int, str], float] = defaultdict(float)
        for site, share in zip(summed.clocked.sites, summed.shares[:, groups == group].mean(1).tolist(), strict=False):
            weights = {line: 1 + effort[line] for line in site.lines}
            for line, weight in weights.items() if share else ():
                shares[*line, site.awaited] += share * weight / sum(weights.values())
        seconds = float(summed.block_seconds[groups == group].mean()) * waves
        for (file, number, awaited), share in sorted(shares.items()):
            yield Cost(file, number, group, awaited, share / sum(shares.values()), share * seconds)


def _rates(history: History, seconds: float, usage: Usage, sizes: Mapping[Var, int]) -> Rates | None:
    target = history.setting.target
    found = estimate(synchronized(history), target, registers=usage.registers, sizes=sizes)
    if not (found and seconds):
        return None
    # L2 has no published peak, and GEMMs pass the model's.
    loads = {unit: least / seconds for unit, least in found.seconds_at_peak.items() if unit != Unit.L2}
    peak_flops = found.flops_per_cycle * target.sm_count * found.gpu.gigahertz * 1e9
    loads[Unit.TENSOR] = peak_flops and found.flops / seconds / peak_flops  # the model's is of the busiest SM
    busiest = max(loads, key=loads.__getitem__)
    return Rates(
        found.flops / seconds / 1e12,
        peak_flops / 1e12,
        found.dram_bytes / seconds / 1e12,
        found.gpu.terabytes_per_second,
        busiest,
        min(loads[busiest], 1),
        found.assumptions,
    )
