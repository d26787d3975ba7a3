"""Gathers what there is to say of a kernel, from its optimization remarks, its IR and the device compiler's report."""

import linecache
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Literal, NamedTuple

from pytile.analysis.cost.estimate import Estimate, estimate, rough_estimate
from pytile.analysis.cost.lines import FileLine, ranked
from pytile.analysis.cost.registers import reported_registers
from pytile.emit.program import Launch
from pytile.errors import Location, SlowPath
from pytile.explain import banks
from pytile.explain.instructions import became, own_moves
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.ir.printing import kernel_text
from pytile.ir.remarks import Remark
from pytile.ir.statements import For, Gemm, Parallel
from pytile.ir.walk import bound_by, is_collective, with_locations
from pytile.layout import Layout
from pytile.passes import synchronized
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.history import History
from pytile.passes.place import visit
from pytile.passes.tables import uses
from pytile.runtime.usage import Usage
from pytile.targets import Target
from pytile.targets.occupancy import resident_blocks

_LONGEST_GAP = 8  # of lines with nothing to say, that are shown all the same
_BYTES = ("B", "KB", "MB", "GB", "TB")
_MOST_RANKED, _LEAST_SHARE = 5, 0.02


class Note(NamedTuple):
    kind: Literal["became", "declined", "slow"]
    text: str


class SourceLine(NamedTuple):
    file: str
    number: int
    text: str
    notes: list[Note]


class Timing(NamedTuple):
    """A line's measured work, or one of its waits."""

    awaited: str  # empty for work
    shares: dict[str, float]  # of each thread group's time


class Tile(NamedTuple):
    buffer: Buffer
    offset: int
    swizzle: int  # bytes, or 0


@dataclass(frozen=True)
class Findings:
    symbol: str
    summary: dict[str, str]
    lines: list[SourceLine]
    tiles: list[Tile]
    shared_bytes: int
    layouts: dict[Buffer, Layout]
    timings: dict[FileLine, list[Timing]] = field(default_factory=dict)  # these two come from a profile
    costliest: Sequence[tuple[FileLine, float]] = ()


def changes(history: History) -> dict[str, str]:
    """The IR as traced, and after each pass that changed it."""
    texts = [(name, kernel_text(kernel)) for name, kernel in {"tracing": history.traced, **history.after}.items()]
    return dict([texts[0], *(later for earlier, later in pairwise(texts) if earlier[1] != later[1])])


def gather(
    history: History, launch: Launch, target: Target, usage: Usage | None, slow_paths: Sequence[SlowPath]
) -> Findings:
    distributed, final = history.after["distribute_loops"], next(reversed(history.after.values()))
    notes: dict[FileLine, list[Note]] = defaultdict(list)
    for location, note in _notes(history, distributed, target, launch.remarks):
        if location := location or distributed.location:
            notes[location.file, location.line] += [note] if note else []
    for path in (it for it in slow_paths if (it.file, it.line) in notes):
        notes[path.file, path.line].append(Note("slow", path.message))
    tiles = [
        Tile(it, at, swizzle.width if (swizzle := final.swizzles.get(it)) else 0) for it, at in final.offsets.items()
    ]
    return Findings(
        launch.symbol,
        _summary(history, launch, target, usage),
        list(_listing(notes)),
        sorted(tiles, key=lambda tile: tile.offset),
        launch.shared_bytes,
        dict(history.after["expand_reductions"].layouts),
    )


def _notes(
    history: History, distributed: Kernel, target: Target, remarks: Sequence[Remark]
) -> Iterator[tuple[Location | None, Note | None]]:
    """None marks a line that is worth showing."""
    yield from ((location, None) for _, location in with_locations(history.traced.body))
    yield distributed.location, None
    gemms = (it for it in with_locations(history.after["plan_gemms"].body) if isinstance(it[0], Gemm))
    locations = dict([*gemms, *with_locations(distributed.body)])
    walks = set(_row_walks(history))
    for stmt, location in locations.items():
        yield from ((location, Note("became", text)) for text in (became(stmt) if location else ()))
        for address, size, _ in own_moves(stmt):
            could_be_wider = size < WIDEST_ACCESS and (location, address.buffer) in walks
            if could_be_wider and (cause := _why_narrow(address.buffer, history)):
                yield location, Note("declined", f"no {WIDEST_ACCESS}-byte accesses: {cause}")
    for remark in remarks:
        text = f"{remark.optimization}: {remark.reason}"
        yield remark.location, Note("became", text) if remark.is_applied else Note("declined", f"no {text}")
    for stmt, buffer, ways in () if target.is_amd else banks.conflicts(distributed):
        yield locations[stmt], Note("slow", f"{ways}-way bank conflicts on {buffer.name}")


def _row_walks(history: History) -> Iterator[tuple[Location | None, Buffer]]:
    """The accesses that a loop takes along a row. No other has neighbours to be vectorized with."""
    kernel = history.after["expand_reductions"]
    for loop, place in visit(kernel.body, history.setting.enter(kernel)):
        if isinstance(loop, Parallel) or (isinstance(loop, For) and not loop.stages and not is_collective(loop)):
            found = uses(loop.body, place.inside(loop)[0])
            walked = {use.buffer for use in found if any(map(use.walks_last_axis, bound_by(loop)))}
            yield from product({location for _, location in with_locations((loop,))}, walked)


def _why_narrow(buffer: Buffer, history: History) -> str | None:
    """If it is the tensor's doing."""
    if buffer.scope != "global" or not buffer.shape:
        return None
    facts, (*pitches, step) = history.setting.facts, buffer.pitches
    if facts.constant(step) != 1:
        return f"the last axis of {buffer.name} is not contiguous"
    is_aligned = all(facts.multiple(pitch) * buffer.dtype.bytes % WIDEST_ACCESS == 0 for pitch in pitches)
    return None if is_aligned else f"the rows of {buffer.name} do not provably start on {WIDEST_ACCESS} bytes"


def _listing(notes: dict[FileLine, list[Note]]) -> Iterator[SourceLine]:
    for file in dict.fromkeys(file for file, _ in notes):
        marked = sorted(line for its_file, line in notes if its_file == file)
        between = (line for a, b in pairwise(marked) if b - a <= _LONGEST_GAP for line in range(a, b))
        for line in sorted({*marked, *between}):
            own = list(dict.fromkeys(notes.get((file, line), ())))
            yield SourceLine(file, line, linecache.getline(file, line).rstrip().expandtabs(4), own)


def _summary(history: History, launch: Launch, target: Target, usage: Usage | None) -> dict[str, str]:
    schedules = dict.fromkeys(remark.optimization for remark in launch.remarks if remark.is_applied)
    added = launch.threads - history.traced.threads
    summary = {
        "Schedule": "; ".join(schedules) or "as written",
        "Threads": f"{launch.threads}" + f", of which the compiler added {added}" * (added > 0),
        "Shared memory": f"{launch.shared_bytes:,} bytes of {target.shared_bytes:,}",
    }
    kernel = synchronized(history)
    if usage:
        registers = usage.registers
        spills = f"{usage.spill_store_bytes} bytes of spills" if usage.spill_store_bytes else "no spills"
        summary["Registers"] = "; ".join([f"{registers} for each thread at entry", spills, *usage.notices])
    else:
        registers = reported_registers(kernel, target)
        summary["Registers"] = f"about {registers} for each thread at entry; estimated, with no device compiler"
    if not target.is_amd:
        limits = resident_blocks(target, launch.threads, launch.shared_bytes, registers)
        count = min(limits.values())
        tightest = " and ".join(name for name, most in limits.items() if most == count)
        summary["Occupancy"] = f"{count} block{'s' * (count != 1)} on each SM, limited by {tightest}"
    found = estimate(kernel, target, registers=registers)
    rough = found or rough_estimate(kernel, target, history.setting.facts)
    costliest = [f"line {line} ({share:.0%})" for (_, line), share in ranked(rough) if share >= _LEAST_SHARE]
    summary["Estimate"] = _in_words(found)
    summary["Costliest"] = f"of {rough.bound}: {', '.join(costliest[:_MOST_RANKED]) or 'no line'}"
    summary["Costliest"] += "" if found else "; assumes sizes that fill the GPU"
    return summary


def _in_words(found: Estimate | None) -> str:
    if not found:
        return "the time is unknown, since it depends on run-time sizes"
    parts = [
        f"{scaled(found.seconds * 1e6, 'us', 'ms', 's')} on the {found.gpu.name}, bound by {found.bound}",
        *([scaled(found.flops / 1e6, "MFLOP", "GFLOP", "TFLOP")] if found.flops else []),
        f"{scaled(found.dram_bytes, *_BYTES)} of DRAM and {scaled(found.l2_bytes, *_BYTES)} of L2 traffic",
        f"{found.waves:.1f} waves",
        *(f"assumes that {it}" for it in found.assumptions),
    ]
    return "; ".join(parts)


def scaled(amount: float, unit: str, *larger: str, digits: int = 2) -> str:
    """Each unit is a thousand of the one before."""
    amount = float(f"{amount:.{digits}g}")
    return scaled(amount / 1000, *larger, digits=digits) if larger and amount >= 1000 else f"{amount:g} {unit}"
