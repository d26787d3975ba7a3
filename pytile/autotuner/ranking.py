"""Rates points of a space on the cost model, in worker processes. What cannot fit is dropped before any pass runs."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import chain, zip_longest

from pytile.analysis.cost import capacity
from pytile.analysis.coverage import Sizes
from pytile.analysis.spans import cut_short, spans
from pytile.autotuner.candidates import Call
from pytile.autotuner.space import Point, Space
from pytile.autotuner.survey import Start
from pytile.errors import CompileError
from pytile.ir.function import PrimFunc
from pytile.jit import ratings
from pytile.jit.kernel import apply_settings
from pytile.jit.ratings import Rating
from pytile.jit.variants import Variant
from pytile.jit.workers import Pool, WorkerError, reason_of
from pytile.runtime import devices
from pytile.targets import Target

_ODD_EXTENT = 1.04  # the model sees only part of what it costs in narrower vectors and idle lanes
_TRACES_PER_RATING = 4
_RATING_SECONDS, _BUILD_SECONDS = 30, 120  # for one candidate


class Ranking:
    def __init__(self, call: Call, space: Space, start: Start, sizes: Sizes, target: Target, pool: Pool) -> None:
        self._call, self._space, self._start, self._sizes = call, space, start, sizes
        self._target, self._pool = target, pool
        self.ratings: dict[Point, Rating] = {}  # one point for each distinct schedule
        self.dropped: dict[Point, str] = {}
        self._variants: dict[Point, tuple[Variant, list[str]]] = {}
        self._schedules: set[object] = set()
        self._too_large: list[Point] = []
        self._crowded: dict[Point, float] = {}  # with the register pressure

    def seconds(self, point: Point) -> float:
        return self.ratings[point].seconds * _ODD_EXTENT ** self._space.odd_extents(point)

    def rate(self, points: Iterable[Point], count: int, most_pressure: float = 1.1) -> None:
        """Up to `count` that are new and may fit."""
        pending: dict[Point, Future[Rating]] = {}
        traces, known = count * _TRACES_PER_RATING, self._start.coverage
        queue = deque(points)
        while queue and traces and len(pending) < count:
            if (point := queue.popleft()) in self._variants or point in self.dropped:
                continue
            if any(self._space.holds_more(point, it) for it in self._too_large):
                continue
            traces -= 1
            try:
                candidate = self._call.candidate(self._space.config(point))
                self._check_fit(point, function := candidate.trace(), most_pressure)
                variant, _, flags = apply_settings(function, candidate.settings)
            except Exception as error:
                self.dropped[point] = reason_of(error)
                continue
            self._variants[point] = variant, flags
            larger = self._space.with_more_threads(point)
            if larger and any(capacity.wants_more_threads(it, self._target) for it in function.kernels):
                queue.appendleft(larger)  # as the compiler would make it
                continue
            arguments = variant, self._sizes, known.short, known.overrun
            pending[point] = self._pool.submit(ratings.rate, *arguments, timeout=_RATING_SECONDS)
        for point, future in pending.items():
            try:
                self._add(point, future.result())
            except WorkerError as error:
                self.dropped[point] = error.cause

    def _add(self, point: Point, rating: Rating) -> None:
        """Flags and the like may change what the model does not see."""
        parameters = zip(self._space.parameters, point.positions, strict=True)
        schedule = rating.schedule, point.without, *(position for it, position in parameters if not it.is_count)
        if schedule not in self._schedules:
            self._schedules.add(schedule)
            self.ratings[point] = rating

    def _check_fit(self, point: Point, function: PrimFunc, most_pressure: float) -> None:
        target = self._target
        if self._start.spans and (paths := cut_short(spans(function), self._start.spans)):
            raise CompileError(f"each result has only part of {paths[0]}")
        for kernel in function.kernels:
            if capacity.shared_bytes(kernel) > target.shared_bytes:
                self._too_large.append(point)
                raise CompileError(f"its tiles need more than the {target.shared_bytes:,} bytes of shared memory")
            if (pressure := capacity.register_pressure(kernel, target)) > most_pressure:
                self._crowded[point] = pressure
                raise CompileError("its tiles need more registers than there are")

    def rate_the_least_crowded(self, count: int) -> None:
        """For a kernel that spills, whatever its parameters."""
        points = sorted(self._crowded, key=self._crowded.__getitem__)[:count]
        for point in points:
            del self.dropped[point]
        self.rate(points, count, float("inf"))

    def rate_around(self, leaders: Iterable[Point], count: int) -> None:
        in_turn = chain.from_iterable(zip_longest(*map(self._space.neighbours, leaders)))
        self.rate(filter(None, in_turn), count)

    def build(self, point: Point, architecture: str | None) -> Future[None]:
        variant, flags = self._variants[point]
        arguments = variant, flags, ratings.texts_of(variant), architecture, devices.driver_release()
        return self._pool.submit(ratings.build, *arguments, timeout=_BUILD_SECONDS)
