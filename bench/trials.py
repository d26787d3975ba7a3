"""Builds, checks and times the calls of one row. These functions run in worker processes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path

import torch
from catalogue import sections
from checks import as_tensors, check_and_poison, poisoning
from compilers import COMPILERS, Kernel, factory
from report import Row, describe
from sizes import PADDED
from timing import DEVICE, Call, device_seconds, host_seconds, synchronize
from workloads import WORKLOADS, Result, Values, Workload, randn

SCREENING_REST = 0.02
CLOSE_ENOUGH = 1.02  # a runner-up this near the best in screening is timed in full too


def _torch_add(_: Values, x: torch.Tensor, y: torch.Tensor, z: torch.Tensor) -> Call:
    def call() -> None:
        torch.add(x, y, out=z)

    return call


# Small enough that a call's time is the host's.
SMALL_CALLS = {
    "add": Workload(
        factory("kernels.py", "add"),
        lambda N: [randn(N, dtype=torch.float32) for _ in range(3)],
        lambda _, x, y, z: x + y,
        {"eager": _torch_add},
        lambda N: 12 * N,
        "TB/s",
        (1024,),
        [(256,)],
        (1024, 256),
        written=1,
    ),
    "small gemm": replace(WORKLOADS["gemm_4096"], shape=(128, 128, 128, "bfloat16"), tiles=[(64, 64, 64, 2, 128)]),
}


@dataclass(frozen=True)
class Settings:
    compilers: tuple[str, ...]
    libraries: bool
    examples: Path | None
    small: bool


@dataclass(frozen=True)
class Job:
    """One way to do a workload."""

    name: str
    who: str  # a compiler, "library" or "bare"
    choice: Values = ()  # the tiles, or the library's name

    @property
    def label(self) -> str:
        return " ".join(map(str, self.choice))

    def column(self, row: str) -> str:
        return self.who if self.name == row else "plain"


def workload(settings: Settings, name: str) -> Workload:
    load = next(found[name] for found in (*sections(settings.examples).values(), PADDED, SMALL_CALLS) if name in found)
    rank = len(load.shape)
    return replace(load, shape=load.small[:rank], tiles=[load.small[rank:]]) if settings.small else load


def jobs(settings: Settings, name: str) -> list[Job]:
    load = workload(settings, name)
    compilers = ("pytile",) if load.plain else settings.compilers
    found = [Job(name, compiler, tiles) for compiler in compilers for tiles in load.tiles]
    if load.plain:
        found += [Job(load.plain, "pytile", tiles) for tiles in workload(settings, load.plain).tiles]
    if settings.libraries:
        found += [Job(name, "library", (library,)) for library in load.libraries]
        found += [Job(name, "bare")] if load.bare else []
    return found


@cache
def kernel(settings: Settings, job: Job) -> Kernel:
    load = workload(settings, job.name)
    return load.kernel(job.who, *load.shape, *job.choice)


def build(settings: Settings, job: Job) -> str | None:
    """Leaves what the job compiles in the caches on disk. Gives the reason if it cannot."""
    sys.dont_write_bytecode = False  # imports are timed from bytecode, which an installed package has
    try:
        if job.who in COMPILERS:
            kernel(settings, job)
        else:  # torch compiles at the first call
            load = workload(settings, job.name)
            _library_call(load, job, _inputs(load))()
            synchronize()
    except Exception as fault:
        return _reason(fault)
    finally:
        torch.cuda.empty_cache()  # the workers share the GPU
    return None


class Trial:
    """A workload's tensors, and the calls on them."""

    def __init__(self, settings: Settings, name: str) -> None:
        self._settings, self.load = settings, workload(settings, name)
        self.inputs = _inputs(self.load)
        with torch.device(DEVICE):
            self._reference = as_tensors(self.load.reference(self.load.shape, *self.inputs))
        self._written = self.inputs[len(self.inputs) - self.load.written :]
        self._checked: dict[Job, Call] = {}

    def check(self, result: Result | None) -> None:
        check_and_poison([*as_tensors(result), *self._written], self._reference, self.load.tolerance)

    def checked_call(self, job: Job) -> Call:
        """What is timed for this job. It raises if the result is wrong."""
        if job not in self._checked:
            if job.who in COMPILERS:
                self._checked[job] = self.checked_kernel(kernel(self._settings, job))
            else:
                call = _library_call(self.load, job, self.inputs)
                self._poison_written()
                result = call()
                if job.who != "bare":
                    self.check(result)
                self._checked[job] = call
        return self._checked[job]

    def checked_kernel(self, built: Kernel) -> Call:
        if DEVICE == "cuda":  # the simulator poisons new outputs by itself
            self.bind(poisoning(built))()
        self._poison_written()
        self.check((call := self.bind(built))())
        return call

    def bind(self, built: Kernel) -> Call:
        return partial(self.load.call, built, *self.inputs) if self.load.call else partial(built, *self.inputs)

    def _poison_written(self) -> None:
        """A call may write just a part of these. The reference has zeros in the rest."""
        for tensor, expected in zip(reversed(self._written), reversed(self._reference), strict=False):
            tensor.zero_().masked_fill_(expected != 0, torch.nan)


@lru_cache(maxsize=4)  # a row needs two, and all would crowd the GPU's memory
def trial(settings: Settings, name: str) -> Trial:
    return Trial(settings, name)


def check(settings: Settings, job: Job) -> str | None:
    """Gives the reason if the job fails, or its result is wrong."""
    try:
        trial(settings, job.name).checked_call(job)
        synchronize()
    except Exception as fault:
        return _reason(fault)
    return None


def time_on_device(settings: Settings, section: str, name: str, entrants: Sequence[Job]) -> Row:
    load = workload(settings, name)
    row = Row(section, name, load.unit)
    calls = {job: trial(settings, job.name).checked_call(job) for job in entrants}

    def rates(timed: Sequence[Job], **options: float) -> dict[Job, float]:
        seconds = device_seconds([calls[job] for job in timed], clean_l2=load.clean_l2, **options)
        return {job: _rate(settings, job.name, time) for job, time in zip(timed, seconds, strict=True)}

    screened, finalists = rates(entrants, rounds=1, rest=SCREENING_REST), []
    for column in dict.fromkeys(job.column(name) for job in entrants):
        ranked = sorted((job for job in entrants if job.column(name) == column), key=lambda job: -screened[job])
        row.screened[column] = {job.label: screened[job] for job in ranked}
        finalists += [job for job in ranked[:2] if screened[job] * CLOSE_ENOUGH >= screened[ranked[0]]]
    for job, rate in rates(finalists).items():
        if rate > row.values.get(column := job.column(name), 0):
            row.values[column], row.tiles[column] = rate, job.label
    return row


def time_on_host(settings: Settings, section: str, name: str, entrants: Sequence[Job]) -> Row:
    seconds = host_seconds([trial(settings, name).checked_call(job) for job in entrants])
    values = {job.who: time * 1e6 for job, time in zip(entrants, seconds, strict=True)}
    return Row(section, f"a call of {name}", "us", values)


def _inputs(load: Workload) -> list[torch.Tensor]:
    torch.manual_seed(0)
    with torch.device(DEVICE):  # not for good, since it would slow the rivals' calls
        return load.inputs(*load.shape)


def _library_call(load: Workload, job: Job, inputs: Sequence[torch.Tensor]) -> Call:
    library = load.bare if load.bare and job.who == "bare" else load.libraries[job.label]
    return library(load.shape, *inputs)


def _reason(fault: Exception) -> str:
    """Raises if the fault has spoilt this process's CUDA context, so that the process is replaced."""
    if torch.cuda.is_initialized():
        synchronize()
    return describe(fault)


def _rate(settings: Settings, name: str, seconds: float) -> float:
    load = workload(settings, name)
    return load.work(*load.shape) / seconds / 1e12
