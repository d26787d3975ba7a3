"""The search of a list of configurations, which compiles, checks and times every one."""

import math
from collections.abc import Iterable

from pytile.analysis.coverage import Coverage, coverage
from pytile.analysis.spans import cut_short, spans
from pytile.autotuner import keys
from pytile.autotuner.agreement import Agreement, Evidence
from pytile.autotuner.candidates import Call, Config
from pytile.autotuner.fingerprints import fingerprint
from pytile.autotuner.options import Options
from pytile.autotuner.search import Search, log
from pytile.autotuner.trials import Trials, check_inputs_can_be_made_up, made_up_indices
from pytile.autotuner.winners import ListedFile, Winner
from pytile.errors import CompileError
from pytile.ir.function import PrimFunc
from pytile.jit.kernel import JITKernel
from pytile.jit.parallel import outcomes
from pytile.profiler.inputs import input_params


class ListedSearch(Search[int]):
    """A candidate goes by its position."""

    def __init__(self, call: Call, options: Options, configs: list[Config]) -> None:
        super().__init__(call, options, Trials(options, call.inputs), Agreement(call.defaults, is_listed=True))
        self.configs, self.candidates = configs, [call.candidate(config) for config in configs]
        self.traces: dict[int, PrimFunc] = {}
        for position, candidate in enumerate(self.candidates):
            try:
                self.traces[position] = candidate.trace()
            except Exception as error:
                self.errors[position] = error
                continue
            if call.inputs is None and not options.supply_prog:
                check_inputs_can_be_made_up(self.traces[position])

    def _config(self, key: int) -> Config:
        return self.configs[key]

    def _coverage(self, position: int) -> Coverage:
        function = self.traces[position]
        return coverage(function, self.candidates[position].sizes_in(function, self.trials.inputs))

    def _evidence(self, key: int) -> Evidence:
        return self._evidence_from(self.configs[key], self._coverage(key))

    def _file(self, circumstances: tuple[object, ...], options: Options) -> ListedFile:
        settings = [[one.settings.get(name) for name in ("pass_configs", "compile_flags")] for one in self.candidates]
        circumstances = self.configs, settings, *circumstances
        key = keys.key(self.call.function, self.call.arguments, *circumstances)
        return ListedFile(
            self.name, key, fingerprint([self.traces, options, keys.described(circumstances)]), self.configs
        )

    def _cutting(self, positions: Iterable[int]) -> dict[int, CompileError]:
        """Those that reduce part of an axis that another reduces whole. No tolerance could be trusted to show that."""
        found = {at: spans(self.traces[at]) for at in positions if self.options.compares_candidates}
        distinct = {repr(it): at for at, it in found.items()}.values()
        return {
            at: CompileError(f"each result has only part of {path}, where {self.configs[other]} takes in more")
            for at, ours in found.items()
            for other in distinct
            for path in cut_short(ours, found[other])
        }

    def _without_timing(self) -> Config:
        """The first that works. With nothing to check it, one that leaves out part of a tensor comes last."""
        short = {at: len(self._coverage(at).short) * self.options.compares_candidates for at in self.traces}
        cutting = self._cutting(self.traces)
        for position in sorted(self.traces, key=lambda at: (short[at], at in cutting)):
            if not (kernel := self._compiled(position)):
                continue
            if self.options.reference:
                self.trials.prepare(kernel)
            try:
                self.trials.check(kernel)
            except Exception as error:
                self.errors[position] = error
                continue
            self._report_dropped()
            config = self.configs[position]
            log.warning("pytile: with no GPU to time it on, %s takes the first that works: %s", self.name, config)
            return config
        raise self._none_works(self._listing(self._reasons()))

    def _fastest(self) -> Winner:
        self._note_made_up_indices()
        with self._progress() as progress:
            # All are compiled before any is timed, as a busy host would launch late.
            kernels, results = (
                {},
                zip(self.traces, outcomes([self.candidates[at].compile for at in self.traces]), strict=True),
            )
            for position, result in progress.track(results, len(self.traces), description=f"{self.name}: compiling"):
                if isinstance(result, JITKernel):
                    kernels[position] = result
                else:
                    self.errors[position] = result
            self.errors |= self._cutting(kernels)
            # Those that take the same inputs run together, and so can be compared.
            signatures = {at: repr(input_params(kernel)) for at, kernel in kernels.items() if at not in self.errors}
            order = sorted(signatures, key=lambda at: [*signatures.values()].index(signatures[at]))
            for position in progress.track(order, description=f"{self.name}: timing"):
                self._measure(position, kernels[position], self._time)
        if dispute := self.agreement.dispute():
            message = (
                "pytile: %s gives different results for %s. If only one is right, give a ref_prog or drop the other"
            )
            log.warning(message, self.name, dispute)
        if not (standings := self._standings()):
            raise self._none_works(self._listing(self._reasons()))
        self._report_dropped()
        best = next(iter(standings))
        return self._winner(best, kernels[best], standings[best])

    def _time(self, kernel: JITKernel) -> float:
        return self.trials.time(kernel, min(self._standings().values(), default=math.inf))

    def _note_made_up_indices(self) -> None:
        """TileLang's programs count on them being made up. Repeated ones may make a scatter race."""
        for position, function in list(self.traces.items())[:1]:
            if error := made_up_indices(
                self.call, self.options, function, self.candidates[position].inputs_of(function)
            ):
                log.warning("pytile: %s, so the times may mislead: %s", error.cause, error.hint)
                self.agreement.may_differ = True

    def _reasons(self) -> dict[int, str]:
        return dict(sorted(super()._reasons().items()))

    def _report_dropped(self) -> None:
        if reasons := self._reasons():
            counts = len(reasons), len(self.configs)
            log.warning("pytile: %s dropped %d of %d configurations:\n%s", self.name, *counts, self._listing(reasons))
