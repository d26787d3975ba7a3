"""What every search does: look on disk, check each candidate, and report."""

import logging
import math
import textwrap
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Generic, TypeVar

import torch
from rich.console import Console
from rich.progress import Progress

from pytile.analysis.coverage import Coverage
from pytile.autotuner.agreement import NOT_THE_DEFAULT, Agreement, Evidence, depends_on_schedule
from pytile.autotuner.candidates import Call, Config
from pytile.autotuner.options import Options
from pytile.autotuner.results import Results
from pytile.autotuner.trials import Trials, TuningError, common_error
from pytile.autotuner.winners import Dropped, Winner, WinnerFile
from pytile.errors import ArgumentError, PerformanceWarning
from pytile.jit.kernel import JITKernel
from pytile.jit.watching import unwatched
from pytile.jit.workers import reason_of
from pytile.profiler.inputs import device_of
from pytile.runtime import devices

Key = TypeVar("Key", bound=Hashable)  # of a candidate

# A winner for one of these serves the other too, and format 1 stores both under the second name.
_SAME_INSTRUCTIONS = {"sm_86": "sm_80", "sm_87": "sm_80"}

log = logging.getLogger("pytile")


class Search(ABC, Generic[Key]):
    def __init__(self, call: Call, options: Options, trials: Trials, agreement: Agreement[Key]) -> None:
        self.call, self.options, self.trials, self.name = call, options, trials, call.name
        self.target = devices.choose_target(call.candidate({}).settings.get("target"))
        self.agreement = agreement
        self.errors: dict[Key, Exception] = {}
        self.latencies: dict[Key, float] = {}  # milliseconds

    @abstractmethod
    def _config(self, key: Key) -> Config: ...

    @abstractmethod
    def _evidence(self, key: Key) -> Evidence: ...

    @abstractmethod
    def _file(self, circumstances: tuple[object, ...], options: Options) -> WinnerFile:
        """Its key must cover `circumstances`, and its fingerprint `options` too."""

    @abstractmethod
    def _fastest(self) -> Winner: ...

    @abstractmethod
    def _without_timing(self) -> Config: ...

    def run(self) -> Winner:
        with self._aside() as device:
            if device.type == "cpu":
                config = self._without_timing()
                return Winner(config, math.nan, math.nan if self.options.ref_prog else None, self._dropped())
            # A supply_prog's inputs cannot be part of the key, so its winner is not stored.
            if self.options.supply_prog and self.call.inputs is None:
                return self._fastest()
            return self._kept_or_fastest(device)

    @contextmanager
    def _aside(self) -> Iterator[torch.device]:
        """Trials draw none of the program's random numbers. The winner is compiled again, and warns then."""
        device = device_of(self.target, self.call.inputs or ())
        gpus = [device] if device.type == "cuda" and devices.current_capability() else []
        with warnings.catch_warnings(), unwatched(), torch.random.fork_rng(gpus):
            warnings.simplefilter("ignore", PerformanceWarning)
            with nullcontext() if device.type == "cpu" else torch.cuda.device(device):
                yield device

    def _kept_or_fastest(self, device: torch.device) -> Winner:
        gpu = torch.cuda.get_device_properties(device)
        # The SM count tells a MIG slice from the whole GPU. AMD's name may be just "AMD Radeon Graphics", but there
        # the target names the exact GPU.
        machine = gpu.name, gpu.multi_processor_count, _SAME_INSTRUCTIONS.get(self.target.name, self.target.name)
        options = replace(self.options, ref_prog=None, manual_check_prog=None, supply_prog=None)
        file = self._file((self.call.inputs, self.options.ref_prog is not None, machine), options)
        if (kept := file.load()) and self.still_works(kept):
            return kept
        winner = self._fastest()
        if not self.agreement.is_worth_repeating:
            file.store(winner)
        return winner

    def still_works(self, winner: Winner) -> bool:
        """For a winner from another search, as the compilers, the reference or the arguments may have changed."""
        with self._aside():
            try:
                kernel = self.call.candidate(winner.config).compile()
            except Exception:
                return False
            if self.options.reference:
                self.trials.prepare(kernel)
            try:
                self.trials.check(kernel)
            except Exception:
                return False
        return True

    def _evidence_from(self, config: Config, covered: Coverage) -> Evidence:
        return Evidence(covered.short, covered.ragged | (set() if self.call.is_default(config) else {NOT_THE_DEFAULT}))

    def _compiled(self, key: Key) -> JITKernel | None:
        try:
            return self.call.candidate(self._config(key)).compile()
        except Exception as error:
            self.errors[key] = error
            return None

    def _check(self, key: Key, kernel: JITKernel) -> None:
        """Against the reference, or else the other candidates."""
        self.trials.check(kernel)
        if self.options.compares_candidates:
            results = Results(kernel, self.trials.inputs, self.options.tolerance)
            if not self.trials.is_settled:
                results = self.trials.settle(kernel, results)
            self.agreement.may_differ |= depends_on_schedule(kernel.prim_func) or results.are_hidden
            self.agreement.add(key, self._config(key), results, self.trials.version, self._evidence(key))

    def _measure(self, key: Key, kernel: JITKernel, time: Callable[[JITKernel], float]) -> None:
        self.trials.prepare(kernel)
        try:
            self.trials.run_first(kernel)
            self._check(key, kernel)
            self.latencies[key] = time(kernel)
        except Exception as error:
            if isinstance(error, TuningError) or not _gpu_survives():
                cause = f"tuning {self.name} cannot go on after {self._config(key)}: {error}"
                raise TuningError(cause, "call that configuration with CPU tensors, to simulate it") from error
            self.errors[key] = error.with_traceback(None)  # its frames hold tensors

    def _standings(self) -> dict[Key, float]:
        """The latencies of those that are not known to be wrong, fastest first."""
        rejected = self.agreement.rejected()
        return dict(sorted((it for it in self.latencies.items() if it[0] not in rejected), key=lambda it: it[1]))

    def _winner(self, key: Key, kernel: JITKernel, latency: float) -> Winner:
        self.trials.prepare(kernel)
        if log.isEnabledFor(logging.WARNING):
            summary = f"the fastest of {len(self._standings())} is {self._config(key)}, at {latency:.4g} ms"
            Console(stderr=True).out(f"pytile: tuned {self.name}: {summary}", highlight=False)
        return Winner(self._config(key), latency, self.trials.time_reference(), self._dropped())

    def _progress(self) -> Progress:
        return Progress(console=Console(stderr=True), disable=not log.isEnabledFor(logging.WARNING))

    def _reasons(self) -> dict[Key, str]:
        return {key: reason_of(error) for key, error in self.errors.items()} | self.agreement.rejected()

    def _dropped(self) -> Dropped:
        return [(self._config(key), reason) for key, reason in self._reasons().items()]

    def _listing(self, reasons: Mapping[Key, str], most: int | None = None) -> str:
        """With at most so many configurations for each reason, and so many reasons."""
        configs = defaultdict(list)
        for key, reason in reasons.items():
            configs[reason].append(f"  {self._config(key)}\n")
        parts = ["".join(alike[:most]) + textwrap.indent(reason, "    ") for reason, alike in configs.items()]
        return "\n".join(parts[:most])

    def _mistake(self) -> Exception | None:
        """In the call's arguments."""
        errors = [*self.errors.values()]
        mistake = common_error(errors) if len(errors) != 1 else errors[0]
        return mistake if isinstance(mistake, ArgumentError | TypeError) else None

    def _none_works(self, listing: str) -> Exception:
        if mistake := self._mistake():
            return mistake
        error = TuningError(f"no configuration of {self.name} works:\n{listing}")
        error.__cause__ = next(iter(self.errors.values()), None)
        return error


def _gpu_survives() -> bool:
    """After an illegal access, every later call in the process fails."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
