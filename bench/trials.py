"""Builds, checks and times the kernels of one row. These functions run in worker processes."""

import sys
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import torch
from catalogue import sections
from compilers import Kernel, factory
from report import Row, describe
from timing import DEVICE, Call, device_seconds, host_seconds, synchronize
from workloads import WORKLOADS, Values, Workload, check_and_poison, randn

SCREENING_REST = 0.02
CLOSE_ENOUGH = 1.02  # a runner-up this near the best in screening is timed in full too

# Small enough that a call's time is the host's.
SMALL_CALLS = {
    "add": Workload(
        factory("kernels.py", "add"),
        lambda N: [randn(N, dtype=torch.float32) for _ in range(3)],
        lambda _, x, y, z: x + y,
        lambda _, x, y, z: torch.add(x, y, out=z),
        lambda N: 12 * N,
        "TB/s",
        (1024,),
        [(256,)],
        (1024, 256),
    ),
    "small gemm": replace(WORKLOADS["gemm_4096"], shape=(128, 128, 128, "bfloat16"), tiles=[(64, 64, 64, 2, 128)]),
}


@dataclass(frozen=True)
class Settings:
    compilers: tuple[str, ...]
    examples: Path | None
    small: bool


@dataclass(frozen=True)
class Job:
    name: str
    compiler: str
    tiles: Values


@dataclass
class Entrant:
    """One compiler's kernels for a workload, or the library's call."""

    calls: dict[str, Call] = field(default_factory=dict)  # those that gave the right result, by tile choice
    notes: list[str] = field(default_factory=list)
    was_wrong: bool = False


def workload(settings: Settings, name: str) -> Workload:
    load = next(found[name] for found in (*sections(settings.examples).values(), SMALL_CALLS) if name in found)
    rank = len(load.shape)
    return replace(load, shape=load.small[:rank], tiles=[load.small[rank:]]) if settings.small else load


def jobs(settings: Settings, name: str) -> list[Job]:
    load = workload(settings, name)
    compilers = ("pytile",) if load.plain else settings.compilers
    own = [Job(name, compiler, tiles) for compiler in compilers for tiles in load.tiles]
    return own + (jobs(replace(settings, compilers=compilers), load.plain) if load.plain else [])


@cache
def kernel(settings: Settings, job: Job) -> Kernel:
    load = workload(settings, job.name)
    return load.kernel(job.compiler, *load.shape, *job.tiles)


def build(settings: Settings, job: Job) -> str | None:
    """Leaves the kernel in its compiler's caches. Gives the reason if it cannot."""
    sys.dont_write_bytecode = False  # imports are timed from bytecode, which an installed package has
    try:
        kernel(settings, job)
    except Exception as fault:
        return describe(fault)
    return None


@cache
def inputs(settings: Settings, name: str) -> list[torch.Tensor]:
    load = workload(settings, name)
    torch.manual_seed(0)
    with torch.device(DEVICE):  # not for good, since it would slow the rivals' calls
        return load.inputs(*load.shape)


@cache
def reference(settings: Settings, name: str) -> torch.Tensor:
    load = workload(settings, name)
    return load.reference(load.shape, *inputs(settings, name))


def prepare(settings: Settings, name: str) -> None:
    """Does what needs no kernel, while those are being compiled."""
    reference(settings, name)
    _entrant(settings, name, "library", frozenset())


def time_on_device(settings: Settings, section: str, name: str, unbuilt: frozenset[Job]) -> Row:
    load = workload(settings, name)
    row = Row(section, name, load.unit)
    entries = {who: (name, who) for who in (("pytile",) if load.plain else settings.compilers)}
    entries |= {"library": (name, "library")} | ({"plain": (load.plain, "pytile")} if load.plain else {})
    finalists: dict[tuple[str, str], Call] = {}
    for who, (subject, maker) in entries.items():
        entrant = _enter(row, who, _entrant(settings, subject, maker, unbuilt))
        seconds = _screen(settings, subject, maker, unbuilt)
        row.screened[who] = {tiles: _rate(settings, subject, time) for tiles, time in seconds.items()}
        for tiles in sorted(seconds, key=seconds.__getitem__)[:2]:
            if seconds[tiles] <= CLOSE_ENOUGH * min(seconds.values()):
                finalists[who, tiles] = entrant.calls[tiles]
    for (who, tiles), time in zip(finalists, device_seconds(list(finalists.values())), strict=True):
        if (rate := _rate(settings, entries[who][0], time)) > row.values.get(who, 0):
            row.values[who], row.tiles[who] = rate, tiles
    return row


def time_on_host(settings: Settings, section: str, name: str, unbuilt: frozenset[Job]) -> Row:
    row = Row(section, f"a call of {name}", "us")
    entrants = {
        who: _enter(row, who, _entrant(settings, name, who, unbuilt)) for who in (*settings.compilers, "library")
    }
    calls = {who: call for who, entrant in entrants.items() for call in entrant.calls.values()}
    row.values = {who: time * 1e6 for who, time in zip(calls, host_seconds(list(calls.values())), strict=True)}
    return row


def check(settings: Settings, name: str, result: torch.Tensor | list[torch.Tensor] | None) -> None:
    """A kernel that returns nothing has written into its last argument."""
    output = result if isinstance(result, torch.Tensor) else inputs(settings, name)[-1]
    check_and_poison(output, reference(settings, name), workload(settings, name).tolerance)


def _enter(row: Row, who: str, entrant: Entrant) -> Entrant:
    row.notes += [f"{who} {note}" for note in entrant.notes]
    row.failed |= who == "pytile" and (entrant.was_wrong or not entrant.calls)
    return entrant


@cache
def _entrant(settings: Settings, name: str, who: str, unbuilt: frozenset[Job]) -> Entrant:
    load, tensors, entrant = workload(settings, name), inputs(settings, name), Entrant()
    if who == "library":
        calls = {"": partial(load.library, load.shape, *tensors)} if load.library and DEVICE == "cuda" else {}
    else:
        built = [job for tiles in load.tiles if (job := Job(name, who, tiles)) not in unbuilt]
        calls = {" ".join(map(str, job.tiles)): partial(kernel(settings, job), *tensors) for job in built}
    for tiles, call in calls.items():
        try:
            check(settings, name, call())
            entrant.calls[tiles] = call
        except Exception as fault:
            entrant.notes.append(f"({tiles}): {describe(fault)}")
            entrant.was_wrong = True
            try:
                synchronize()
            except RuntimeError:  # the fault has spoilt this process's context
                raise RuntimeError(f"{who} {entrant.notes[-1]}") from None
    return entrant


@cache
def _screen(settings: Settings, name: str, who: str, unbuilt: frozenset[Job]) -> dict[str, float]:
    calls = _entrant(settings, name, who, unbuilt).calls
    return dict(zip(calls, device_seconds(list(calls.values()), rounds=1, rest=SCREENING_REST), strict=True))


def _rate(settings: Settings, name: str, seconds: float) -> float:
    load = workload(settings, name)
    return load.work(*load.shape) / seconds / 1e12
