"""Makes a space from what `autotune` was given, by tracing the function with trial values."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from random import Random
from typing import NamedTuple

from pytile.analysis.coverage import Axis, Coverage, Sizes, coverage
from pytile.analysis.spans import Path, Spans, cut_short, differing, spans
from pytile.autotuner.candidates import Call, Config
from pytile.autotuner.fingerprints import fingerprint
from pytile.autotuner.options import Options
from pytile.autotuner.roles import Ladder, Role, Traits, ladder, largest_tensor
from pytile.autotuner.space import Parameter, Point, Space
from pytile.autotuner.trials import TuningError, common_error
from pytile.autotuner.wanted import Wanted
from pytile.errors import ArgumentError
from pytile.ir.function import PrimFunc
from pytile.jit.workers import reason_of
from pytile.runtime.params import KernelParam
from pytile.targets import Target

_TRIAL_VALUES = 64, 128, 32, 2, 256, 16, 4, 1, 8, 1024
_MOST_TRIALS = 500
_ODD_SIZE = 2**20 - 3  # a prime

log = logging.getLogger("pytile")


def first_trace(call: Call, wanted: Wanted) -> tuple[Config, PrimFunc]:
    """Any values that the function accepts, starting with its defaults."""
    errors = []
    for config in islice(_trial_configs(call, wanted), _MOST_TRIALS):
        try:
            return config, call.candidate(config).trace()
        except Exception as error:
            errors.append((config, error))
    if mistake := common_error([error for _, error in errors]):
        raise mistake
    config, first = errors[0]
    raise TuningError(
        f"{call.name} accepts none of the values that were tried. For {config}:\n  {reason_of(first)}",
        "give the tuned parameters defaults that work, or give autotune their values",
    ) from first


def _trial_configs(call: Call, wanted: Wanted) -> Iterator[Config]:
    known = wanted.values
    defaults = {name: it for name, it in call.defaults.items() if name in known and it is not None}
    defaults = {name: it for name, it in defaults.items() if it in (known[name] or [it])}
    for value in _TRIAL_VALUES:
        yield {name: defaults.get(name, values[0] if values else value) for name, values in known.items()}
    random = Random(0)
    while True:
        yield {name: random.choice(values or _TRIAL_VALUES) for name, values in known.items()}


class Start(NamedTuple):
    """A point whose tiles cover as much as any do. No candidate may cover less."""

    point: Point
    coverage: Coverage
    spans: Spans  # nor take in less, if parameters set these


class Survey:
    def __init__(
        self, call: Call, wanted: Wanted, base: Config, sizes: Sizes, target: Target, options: Options
    ) -> None:
        self._call, self._wanted, self._base, self._sizes, self._target = call, wanted, base, sizes, target
        self._function, self._options = call.candidate(base).trace(), options
        self._must_span = False
        counts = (name for name, it in wanted.values.items() if not it)
        self._probes = {name: self._probed(name) for name in counts if type(base[name]) is int}
        self._traits = {
            name: {value: Traits.of(it, sizes) for value, it in traces.items()} for name, traces in self._probes.items()
        }
        self.space = Space([it for name in wanted.values if (it := self._parameter(name))])

    def _trace(self, config: Config) -> PrimFunc | None:
        with suppress(Exception):
            return self._call.candidate(config).trace()
        return None

    def _probed(self, name: str) -> dict[int, PrimFunc]:
        """The traces for a few positive values."""
        value = self._base[name]
        others = dict.fromkeys(it for it in (2 * value, value // 2, 3 * value, *_TRIAL_VALUES) if 0 < it != value)
        traces = ((it, trace) for it in others if (trace := self._trace(self._base | {name: it})))
        return dict(islice(traces, 3)) | ({value: self._function} if value > 0 else {})

    def _parameter(self, name: str) -> Parameter | None:
        """None for one that the author did not name, and that is better left at its default."""
        if given := self._wanted.values[name]:
            if all(type(it) is int for it in given):
                given = self._widest(name, sorted(given)) if self._options.compares_candidates else sorted(given)
            return Parameter(name, given, given)
        rungs = self._ladder(name) if self._probes.get(name) else None
        if self._wanted.is_inferred and self._is_no_tile(name, rungs):
            if name in self._call.defaults:
                return None
            raise ArgumentError(f"{self._call.name} needs {name}, which is no tile parameter", "pass it in the call")
        if not rungs:
            raise ArgumentError(f"no values can be made up for {name}", f"give them, as in autotune({name}=[...])")
        if rungs.role is Role.OTHER and len({*map(fingerprint, self._probes[name].values())}) == 1:
            choices = [it for it in (0, 1) if self._trace(self._base | {name: it})] or [self._base[name]]
            return Parameter(name, choices, choices)  # a flag, or of no effect
        self._check_run_time_sizes(name)
        divisors = self._divisors(name) if rungs.role in (Role.EXTENT, Role.GEMM_EXTENT, Role.SPLITS) else set()
        values = sorted(rungs.values | divisors | {self._base[name] or 1})
        if (paths := self._folded(name)) and (whole := self._spanning(name, values, paths)):
            self._must_span = True
            return Parameter(name, whole, whole, rungs.role)
        usual = {*rungs.usual, *divisors, self._call.defaults.get(name)}
        return Parameter(name, values, [it for it in values if it in usual], rungs.role)

    def _is_no_tile(self, name: str, rungs: Ladder | None) -> bool:
        if not rungs or rungs.role is Role.OTHER or self._changes_tensors(name):
            return True
        # A tile that steps along an axis covers no more for being doubled, unless it is all that is read of the axis.
        doubled = self._probes[name].get(2 * self._base[name], self._function)
        before, after = (coverage(it, self._sizes).tensors for it in (self._function, doubled))
        grown = [axis for axis, it in before.items() if after.get(axis, it).covered > it.covered]
        if (axes := [*self._folded(name), *grown]) and name in self._call.defaults:
            message = "pytile: %s keeps %s=%d, which sets how much of %s goes into each result. To tune it, name it"
            log.warning(message, self._call.name, name, self._base[name], axes[0])
        return bool(axes) and (name in self._call.defaults or not grown)

    def _folded(self, name: str) -> list[Path]:
        """The axes along which it sets how many elements go into one result."""
        small = filter(
            None, (self._trace(self._base | {name: it}) for it in (2, 4, 8, 16))
        )  # the probes may all be whole
        first, *others = map(spans, [*self._probes[name].values(), *islice(small, 1)])
        return sorted({path for it in others for path in differing(it, first)})

    def _spanning(self, name: str, values: list[int], paths: list[Path]) -> list[int]:
        """Only those that take in all of these axes are known to give one result. A reference may allow others."""
        found = spans(self._function)
        extents = {found[it].extent for it in paths if it in found}
        if math.inf not in extents:
            traces = {it: self._trace(self._base | {name: it}) for it in sorted({*values, *map(int, extents)})}
            reached = {value: spans(it) for value, it in traces.items() if it}
            whole = [value for value, it in reached.items() if all(at in it and it[at].is_whole for at in paths)]
            if whole or self._options.reference:
                return self._noting_the_default(name, [it for it in whole if it <= 2 * whole[0]], values)
        raise ArgumentError(
            f"{name} sets how much of {paths[0]} goes into each result, and no value is known to take in all of it",
            f"pass {name} in the call, or list the values that are right, as in autotune({name}=[...])",
            self._function.location,
        )

    def _widest(self, name: str, values: list[int]) -> list[int]:
        """Less those that take in only part of an axis that another takes in whole."""

        @cache
        def reached(value: int) -> Spans:
            return spans(it) if (it := self._trace(self._base | {name: value})) else {}

        ends = [next(filter(None, map(reached, it)), {}) for it in (values, values[::-1])]
        cut = {it for it in values if any(cut_short(reached(it), end) for end in ends)} if differing(*ends) else set()
        return self._noting_the_default(name, [it for it in values if it not in cut] or values, values)

    def _noting_the_default(self, name: str, kept: list[int], values: Sequence[int]) -> list[int]:
        if kept and (default := self._call.defaults.get(name, 0)) in values and default < kept[0]:
            message = "pytile: %s is tuned from %s=%d up. With its default of %d, each result has only part of an axis"
            log.warning(message, self._call.name, name, kept[0], default)
        return kept

    def _ladder(self, name: str) -> Ladder:
        setting_threads = [it for it, traits in self._traits.items() if len({t.threads for t in traits.values()}) > 1]
        largest = largest_tensor(self._function, self._sizes)
        return ladder(self._traits[name], largest, len(setting_threads) > 1, self._target)

    def _changes_tensors(self, name: str) -> bool:
        """One with no default may set the shape of an output, as a count of partial sums does."""

        def shapes(function: PrimFunc) -> str:
            inputs = self._call.candidate(self._base).inputs_of(function)
            return repr([*map(KernelParam.of, function.params if name in self._call.defaults else inputs)])

        return len({*map(shapes, self._probes[name].values())}) > 1

    def _check_run_time_sizes(self, name: str) -> None:
        """A winner serves every value of a run-time size, and is checked at only one."""
        sizes = dict.fromkeys(self._sizes, _ODD_SIZE)
        found = [coverage(it, sizes).tensors for it in self._probes[name].values()] if sizes else [{}]
        for axis, reach in found[0].items():
            reaches = [it[axis] for it in found if axis in it]
            if reach.extent == _ODD_SIZE and len({it.covered for it in reaches if it.extent == _ODD_SIZE}) > 1:
                raise ArgumentError(
                    f"whether {self._call.name} covers {axis} depends on {name} and on a run-time size",
                    f"handle every size, as with T.ceildiv, or list the safe values, as in autotune({name}=[...])",
                    self._function.location,
                )

    def _divisors(self, name: str) -> set[int]:
        """Of the extents that it tiles, where powers of two do not divide them."""
        found = [coverage(it, self._sizes).tensors for it in self._probes[name].values()]
        ends = {axis: {it[axis] for it in found if axis in it} for axis in found[0]}
        extents = {it.extent for reaches in ends.values() if len(reaches) > 1 for it in reaches if it.extent % 128}
        extents -= {it.extent for reaches in ends.values() if len({r.extent for r in reaches}) > 1 for it in reaches}
        ladder = self._ladder(name)
        largest, step = max(ladder.values), 8 if ladder.role is Role.GEMM_EXTENT else 1
        divisors = sorted({n for it in extents for n in range(step, min(it, largest) + 1, step) if it % n == 0})
        return set(divisors[:: -(len(divisors) // 8 + 1)])

    def start(self) -> Start:
        names = {it.name for it in self.space.parameters}
        base = {name: value for name, value in self._base.items() if name in names}
        first = {it.name: base[it.name] if base[it.name] in it.values else it.values[0] for it in self.space.parameters}
        traced = self._trace(first) or self._function
        best = Start(self.space.point(first), coverage(traced, self._sizes), spans(traced) if self._must_span else {})
        for axis, parameter in enumerate(self.space.parameters):
            for position in range(len(parameter.values)):
                point = best.point.moved({axis: position})
                if _flaws(best.coverage) and (function := self._trace(self.space.config(point))):
                    found = coverage(function, self._sizes)
                    # A huge tile also covers the part of a table that the kernel has no use for.
                    is_huge = found.ragged - best.coverage.ragged - best.coverage.short
                    best = (
                        Start(point, found, best.spans)
                        if _flaws(found) < _flaws(best.coverage) and not is_huge
                        else best
                    )
        return best


def _flaws(found: Coverage) -> frozenset[Axis]:
    return found.short | found.overrun
