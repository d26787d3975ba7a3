"""From a replay's logs and times to each kernel's figures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pytile.analysis.cost.demand import Unit
from pytile.analysis.cost.estimate import estimate
from pytile.analysis.cost.lines import FileLine
from pytile.emit.program import Launch, Program
from pytile.ir.expressions import Var
from pytile.passes import synchronized
from pytile.profiling.clocks import Clocked, Site
from pytile.profiling.log import Run, blocks_of, runs_of
from pytile.profiling.replay import Recording, Replay
from pytile.runtime import devices, toolchains
from pytile.runtime.usage import Usage
from pytile.targets.occupancy import resident_blocks

LATENCY = "latency"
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
    shapes: str  # of the call's tensors
    gpu: str
    seconds: float  # without the clock reads
    profiled_seconds: float  # with them
    rates: Rates | None
    costs: list[Cost]
    launches: int = 0
    changes: list[str] = field(default_factory=list)  # what the clock reads did to the registers
    replay: Replay = field(kw_only=True, repr=False)
    clocked: Clocked = field(kw_only=True, repr=False)
    runs: list[Run] = field(kw_only=True, repr=False)

    @property
    def overhead(self) -> float:
        return self.profiled_seconds / self.seconds - 1 if self.seconds else 0

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(track.group for track in self.clocked.tracks))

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
    program, target = replay.program, replay.program.target
    plain, clocked = (usage_of(replay, it) for it in (program, replay.clocked_program))
    for launch, recording in zip(program.launches, replay.recordings, strict=True):
        if not (blocks := blocks_of(recording.log)):
            continue
        runs, before, after = runs_of(recording.log), plain[launch.symbol], clocked[launch.symbol]
        waves = max(1, blocks / (_resident(program, launch, after) * target.sm_count))
        yield KernelProfile(
            launch.symbol,
            shapes,
            target.gpu.name,
            recording.seconds,
            recording.clocked_seconds,
            _rates(recording, program, before, sizes),
            list(_costs(recording.clocked, runs, waves)),
            changes=list(_changes(program, launch, before, after)),
            replay=replay,
            clocked=recording.clocked,
            runs=runs,
        )


def usage_of(replay: Replay, program: Program) -> Mapping[str, Usage]:
    flags, target = replay.kernel.compile_flags, program.target
    architecture = devices.architecture(target, devices.current_capability()) or target.name
    return toolchains.build_for_gpu(program.source_for(flags), architecture, flags).usage


def _resident(program: Program, launch: Launch, usage: Usage) -> int:
    return max(1, min(resident_blocks(program.target, launch.threads, launch.shared_bytes, usage.registers).values()))


def _changes(program: Program, launch: Launch, before: Usage, after: Usage) -> Iterator[str]:
    if after.spill_store_bytes > before.spill_store_bytes:
        yield f"spilled {after.spill_store_bytes - before.spill_store_bytes} bytes"
    if after.serialises_wgmma > before.serialises_wgmma:
        yield "made ptxas serialize WGMMA"
    if (fewer := _resident(program, launch, after)) < (usual := _resident(program, launch, before)):
        yield f"left registers for {fewer} of the {usual} blocks on each SM"


def seconds_per_cycle(runs: list[Run]) -> float:
    """Over all of them, since the timer is coarse and the clock's speed varies with the load."""
    return sum(it.nanoseconds for it in runs) * 1e-9 / max(1, sum(int(it.cycles.sum()) for it in runs))


def _costs(clocked: Clocked, runs: list[Run], waves: float) -> Iterator[Cost]:
    """A line's seconds are those of the average block, times the blocks that run one after another on an SM."""
    by_group: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_group[clocked.tracks[run.track].group].append(run)
    scale = seconds_per_cycle(runs) * waves
    means = {group: _mean_cycles(own, clocked.sites) for group, own in by_group.items()}
    effort: dict[FileLine, float] = defaultdict(lambda: 1.0)
    for site, mean in (item for own in means.values() for item in own.items() if len(item[0].lines) == 1):
        effort[site.lines[0]] += mean
    for group, own in means.items():
        cycles: dict[tuple[str, int, str], float] = defaultdict(float)
        for site, mean in own.items():
            # Lines that are awaited together share the wait by the time that each took to start its part.
            for line in site.lines:
                cycles[*line, site.awaited] += mean * effort[line] / sum(effort[it] for it in site.lines)
        for (file, number, awaited), count in sorted(cycles.items()):
            yield Cost(file, number, group, awaited, count / sum(own.values()), count * scale)


def _mean_cycles(runs: list[Run], sites: list[Site]) -> dict[Site, float]:
    means = np.mean([np.bincount(it.sites, it.cycles, len(sites)) for it in runs], axis=0).tolist()
    return {site: mean for site, mean in zip(sites, means, strict=True) if mean}


def _rates(recording: Recording, program: Program, usage: Usage, sizes: Mapping[Var, int]) -> Rates | None:
    found = estimate(synchronized(recording.history), program.target, registers=usage.registers, sizes=sizes)
    if not (found and (seconds := recording.seconds)):
        return None
    loads = {unit: least / seconds for unit, least in found.seconds_at_peak.items()}
    peak_flops = found.flops_per_cycle * program.target.sm_count * found.gpu.gigahertz * 1e9
    loads[Unit.TENSOR] = peak_flops and found.flops / seconds / peak_flops  # the model's is of the busiest SM
    busiest = max(loads, key=loads.__getitem__)
    return Rates(
        found.flops / seconds / 1e12,
        peak_flops / 1e12,
        found.dram_bytes / seconds / 1e12,
        found.gpu.terabytes_per_second,
        busiest,
        loads[busiest],
        found.assumptions,
    )
