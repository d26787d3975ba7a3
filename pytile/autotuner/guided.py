"""The search with no list. The cost model ranks the space, and each round of timings corrects it for the next."""

import math
import os
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, as_completed
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain, islice
from threading import TIMEOUT_MAX

from torch import Tensor

from pytile.analysis.coverage import coverage
from pytile.autotuner import keys
from pytile.autotuner.agreement import NOT_THE_DEFAULT, Agreement, Evidence
from pytile.autotuner.candidates import Call, Config
from pytile.autotuner.fingerprints import fingerprint
from pytile.autotuner.options import Options
from pytile.autotuner.ranking import Ranking
from pytile.autotuner.roles import largest_tensor
from pytile.autotuner.sandbox import Sandbox, needs_sandbox
from pytile.autotuner.search import Search, log
from pytile.autotuner.space import SWITCHES, Point
from pytile.autotuner.surrogate import most_promising
from pytile.autotuner.survey import Survey, first_trace
from pytile.autotuner.trials import (
    Trials,
    TuningError,
    check_inputs_can_be_made_up,
    get_autotune_inputs,
    made_up_indices,
)
from pytile.autotuner.wanted import Wanted
from pytile.autotuner.winners import GuidedFile, Winner
from pytile.errors import ArgumentError
from pytile.jit.kernel import JITKernel
from pytile.jit.workers import Pool, WorkerError
from pytile.runtime import devices

_MOST_WORKERS = 16
_RATINGS = 32  # in each step on the model, if there are cores for them
_STEPS = 4  # on the model alone, before anything is built
_PATIENCE = 32  # candidates in a row that gain nothing
_GAIN = 0.99  # less is within the noise
_FINALISTS, _CLOSE, _REST = 16, 1.15, 0.01  # the rest is in seconds
_PLAYOFF_SHARE = 0.1  # of the budget, and beyond it
_MOST_SIMULATED = 2**17  # elements of a tensor
_MOST_SIMULATIONS = 12
_SHOWN = 3  # reasons, and configurations for each


class GuidedSearch(Search[Point]):
    def __init__(self, call: Call, options: Options, wanted: Wanted) -> None:
        agreement = Agreement[Point](call.defaults, is_listed=False, trusts_defaults=wanted.is_inferred)
        super().__init__(call, options, Trials(options, call.inputs, varies=not options.skip_check), agreement)
        self._wanted, self._workers = wanted, min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        self._budget = max(20, 120 / self._workers) if options.budget is None else min(options.budget, TIMEOUT_MAX)
        self._kernels: dict[Point, JITKernel] = {}
        self._sandbox = Sandbox()

    def run(self) -> Winner:
        """A call that reads nothing can tell no tile from another, so it gets the defaults, or any that work."""
        inputs = self.call.inputs or ()
        if any(isinstance(it, Tensor) and not it.numel() for it in inputs):
            base, function = first_trace(self.call, self._wanted)
            if not coverage(function, self.call.candidate(base).sizes_in(function, inputs)).reaches_any:
                if get_autotune_inputs() is not None:
                    raise ArgumentError(
                        f"{self.name} cannot be tuned on empty tensors", "give it inputs of a usual size"
                    )
                return Winner(base, math.nan, None, [])
        return super().run()

    @property
    def _tried(self) -> set[Point]:
        return {*self._kernels, *self.errors}

    def _config(self, key: Point) -> Config:
        return self._space.config(key)

    def _evidence(self, key: Point) -> Evidence:
        flaws, doubts = self._evidence_from(self._config(key), self._ranking.ratings[key].coverage)
        doubts |= {"an odd extent"} if self._space.odd_extents(key) else set()
        return Evidence(flaws, doubts)

    def _count_of_doubts(self, point: Point) -> int:
        """If the author named no parameter, the defaults say what the result is, and so come first."""
        flaws, doubts = self._evidence(point)
        is_trusted = self._wanted.is_inferred and not flaws and NOT_THE_DEFAULT not in doubts
        return -1 if is_trusted else len(doubts - {NOT_THE_DEFAULT})

    def _file(self, circumstances: tuple[object, ...], options: Options) -> GuidedFile:
        settings = [self.call.candidate({}).settings.get(name) for name in ("pass_configs", "compile_flags")]
        circumstances = self._wanted.values, self._wanted.is_inferred, settings, *circumstances

        def digest(config: Config) -> str | None:
            with suppress(Exception):
                return fingerprint([self.call.candidate(config).trace(), options, keys.described(circumstances)])
            return None

        choices = self._wanted.values
        return GuidedFile(self.name, keys.key(self.call.function, self.call.arguments, *circumstances), digest, choices)

    @contextmanager
    def _ranked(self, count: int, deadline: float) -> Iterator[None]:
        """Finds the space, and descends on the model by steps of `count` ratings."""
        base, function = first_trace(self.call, self._wanted)
        params = self.call.candidate(base).inputs_of(function)
        if self.call.inputs is None and not self.options.supply_prog:
            check_inputs_can_be_made_up(function)
        if error := made_up_indices(self.call, self.options, function, params):
            raise error
        sizes = self.call.candidate(base).sizes_in(function, self.trials.supplied(params))
        survey = Survey(self.call, self._wanted, base, sizes, self.target, self.options)
        self._space, start, self._elements = survey.space, survey.start(), largest_tensor(function, sizes)
        with closing(Pool(self._workers)) as pool, closing(self._sandbox):
            ranking = self._ranking = Ranking(self.call, self._space, start, sizes, self.target, pool)
            first = [self._space.point(base)] if self.call.is_default(base) and self._space.has(base) else []
            ranking.rate(chain(first, [start.point], self._space.sample(32 * count)), 2 * count)
            if not ranking.ratings:
                ranking.rate_around([start.point], count)
            if not ranking.ratings:
                ranking.rate_the_least_crowded(count)
            if not ranking.ratings:
                raise self._none_works(self._listing(ranking.dropped, _SHOWN))
            for _ in range(_STEPS):
                if time.monotonic() < deadline:
                    ranking.rate_around(islice(self._promising(), 4), count)
            yield

    def _promising(self, taken: Collection[Point] = ()) -> Iterator[Point]:
        points, standings = list(self._ranking.ratings), self._standings()
        tried = {points.index(it): standings.get(it, math.inf) for it in self._tried}
        places, estimates = [*map(self._space.coordinates, points)], [*map(self._ranking.seconds, points)]
        return (points[at] for at in most_promising(places, estimates, tried, [*map(points.index, taken)]))

    def _witnesses(self, present: Collection[Point]) -> list[Point]:
        """Those to check as well, so that each doubt is lifted by one, and each parameter has two values."""
        if not (self.options.compares_candidates and present):
            return []
        ratings, found = self._ranking.ratings, list[Point]()
        first = next(iter(present))
        doubts = self._evidence(first).doubts

        def shows(point: Point) -> set[object]:
            others = (axis for axis, it in enumerate(point.positions) if it != first.positions[axis])
            return {*others, *(doubts - self._evidence(point).doubts)}

        shown = {it: shows(it) for it in sorted(ratings, key=self._ranking.seconds) if it not in self.errors}
        missing = set().union(*shown.values()).difference(*(shown[it] for it in present))
        while missing:
            found.append(best := max(shown, key=lambda it: len(shown[it] & missing)))
            missing -= shown[best]
        return found

    def _fastest(self) -> Winner:
        began = time.monotonic()
        deadline, count = began + self._budget, _RATINGS if self._workers > 4 else _RATINGS // 2
        with self._progress() as progress:
            task = progress.add_task(f"{self.name}: ranking", total=self._budget)
            with self._ranked(count, began + self._budget / 3):
                for _ in self._rounds(count, deadline):
                    description = f"{self.name}: timed {len(self.latencies)} of {len(self._ranking.ratings)}"
                    progress.update(task, completed=time.monotonic() - began, description=description)
            self._require_a_winner(self._standings())
            best = self._playoff()
            progress.update(task, completed=self._budget)
        self.trials.prepare(kernel := self._kernels[best])
        return self._winner(best, kernel, self.trials.time(kernel, math.inf))

    def _rounds(self, count: int, deadline: float) -> Iterator[None]:
        """Yields after each candidate. Slow builds run on into the next round."""
        size, building = max(4, self._workers), dict[Future[None], Point]()
        best, tried_by_then = math.inf, 0
        while True:
            standings, tried = self._standings(), len(self._tried)
            if min(standings.values(), default=math.inf) < best * _GAIN:
                best, tried_by_then = min(standings.values()), tried
            is_late, is_stale = time.monotonic() > deadline, tried - tried_by_then >= _PATIENCE
            is_over = (
                (is_late or is_stale) if standings else (is_late and is_stale) or (tried >= size and self._mistake())
            )
            chosen = [] if is_over else self._next(size - len(building), count, list(building.values()))
            # Whatever the time, the leader must have been compared with its witnesses.
            present = [*standings, *(it for it in self.latencies if it not in standings)]
            witnesses = self._witnesses(present if is_over or not chosen else [*present, *building.values(), *chosen])
            chosen += [it for it in witnesses if it not in building.values()]
            if not (chosen or witnesses or (building and not is_over)):
                return
            building |= {self._build(it): it for it in chosen}
            with suppress(TimeoutError):
                has_limit = standings and not is_over
                for future in as_completed(list(building), max(0, deadline - time.monotonic()) if has_limit else None):
                    self._try(building.pop(future), future)
                    yield
                    if len(building) <= size // 4 or (has_limit and time.monotonic() > deadline):
                        break

    def _next(self, size: int, count: int, building: list[Point]) -> list[Point]:
        """The leader with each of the compiler's choices undone, and the most promising of the rest."""
        ranking, standings, taken = self._ranking, self._standings(), {*self._tried, *building}
        if ranked := sorted(standings, key=lambda it: _handicapped(it, standings[it])):
            leader = ranked[0]
            applied = (it for it in SWITCHES if it in ranking.ratings[leader].applied)
            first = [leader._replace(without=tuple(sorted({*leader.without, it}))) for it in applied]
            ranking.rate(first, len(first))
            ranking.rate_around(list(dict.fromkeys(Point(it.positions) for it in ranked))[:3], 2 * count)
        else:  # if all so far were wrong, the next fastest may well be too
            first = (
                sorted(ranking.ratings, key=lambda it: (self._count_of_doubts(it), ranking.seconds(it)))
                if taken
                else []
            )
        chosen = [it for it in first if it in ranking.ratings and it not in taken][: max(1, size // 3)]
        return chosen + list(islice(self._promising([*building, *chosen]), max(0, size - len(chosen))))

    def _build(self, point: Point) -> Future[None]:
        return self._ranking.build(point, devices.architecture(self.target, devices.current_capability()))

    def _try(self, point: Point, build: Future[None]) -> None:
        rating = self._ranking.ratings[point]
        if isinstance(failure := build.exception(), Exception):
            self.errors[point] = failure
        if failure or not (kernel := self._compiled(point)):
            return
        self.trials.prepare(kernel)
        if needs_sandbox(kernel, rating.coverage):
            try:
                self._sandbox.run(kernel, self.trials.inputs, min(self.options.most_seconds, 5 + 100 * rating.seconds))
            except WorkerError as error:
                self.errors[point] = error
                return
        self._kernels[point] = kernel
        expected = min(self._standings().values(), default=rating.seconds * 1000)
        self._measure(point, kernel, partial(self.trials.glimpse, expected=expected))

    def _playoff(self) -> Point:
        """The leaders are timed again in turns, and the slowest third drop out in each round.

        A GPU's clock sags under load, which only ever adds time. So each runs after a rest, and its best time counts.
        """
        standings, deadline = self._standings(), time.monotonic() + self._budget * _PLAYOFF_SHARE
        best = min(standings.values())
        times = {it: latency for it, latency in islice(standings.items(), _FINALISTS) if latency <= best * _CLOSE}
        left = sorted(times, key=lambda it: _handicapped(it, times[it]))
        while len(left) > 1 and time.monotonic() + 3 * len(left) * best / 1000 < deadline:  # a glimpse takes three runs
            for point in left:
                self.trials.prepare(self._kernels[point])
                time.sleep(_REST)
                times[point] = min(times[point], self.trials.glimpse(self._kernels[point], best))
            left = sorted(left, key=lambda it: _handicapped(it, times[it]))[: len(left) * 2 // 3]
        return left[0]

    def _require_a_winner(self, survivors: Collection[Point]) -> None:
        if dispute := self.agreement.dispute():
            raise TuningError(
                f"of the values that were tried, {dispute} give different results in {self.name}",
                "rule out the wrong ones with an `assert` in it, list the right ones, or give a ref_prog. "
                "If results may differ, pass rtol and atol, or skip_check",
            )
        if not survivors:
            raise self._none_works(self._listing(self._reasons(), _SHOWN))
        is_made_up = not (self._wanted.is_inferred or all(self._wanted.values.values()))  # with no default to keep
        if self.agreement.is_void or (is_made_up and self.agreement.is_worth_repeating):
            raise TuningError(
                f"{self.name} gives only NaN or zeros, or writes nothing, so its configurations cannot be compared",
                "call it inside `with set_autotune_inputs(...)`, with inputs that suit it, or pass skip_check",
            )
        if reasons := self._reasons():
            log.info("pytile: %s dropped %d configurations:\n%s", self.name, len(reasons), self._listing(reasons))

    def _without_timing(self) -> Config:
        with self._ranked(_RATINGS // 2, math.inf):
            order = sorted(self._ranking.ratings, key=self._ranking.seconds)
        is_unchecked = self.options.compares_candidates and self._elements > _MOST_SIMULATED
        order = sorted(order, key=self._count_of_doubts) if is_unchecked else order
        while len(self._tried) < _MOST_SIMULATIONS and (point := self._next_to_simulate(order, is_unchecked)):
            self._simulate(point, is_checked=not (is_unchecked or self.options.skip_check))
        self._require_a_winner(survivors := self._survivors(order))
        note, config = ", too large to check in the simulator" if is_unchecked else "", self._config(survivors[0])
        log.warning(
            "pytile: with no GPU to time it on, %s takes the model's first choice%s: %s", self.name, note, config
        )
        return config

    def _survivors(self, order: list[Point]) -> list[Point]:
        rejected = self.agreement.rejected()
        return [it for it in order if it in self._kernels and it not in rejected]

    def _next_to_simulate(self, order: list[Point], is_unchecked: bool) -> Point | None:
        untried, tried = [it for it in order if it not in self._tried], self._tried
        if not (survivors := self._survivors(order)):
            return min(untried, key=self._count_of_doubts if tried else order.index, default=None)
        if not is_unchecked and (witnesses := self._witnesses([*survivors, *self._kernels])):
            return witnesses[0]
        seen = {it for point in tried for it in enumerate(point.positions)}
        novel = (it for it in sorted(untried, key=self._count_of_doubts) if {*enumerate(it.positions)} - seen)
        return next(novel, None) if self.agreement.dispute() else None

    def _simulate(self, point: Point, is_checked: bool) -> None:
        if not (kernel := self._compiled(point)):
            return
        if is_checked:
            self.trials.prepare(kernel)
            try:
                self._check(point, kernel)
            except Exception as error:
                self.errors[point] = error
                return
        self._kernels[point] = kernel


def _handicapped(point: Point, latency: float) -> float:
    """The compiler's own choice stands, unless it is measurably worse."""
    return latency / _GAIN ** len(point.without)
