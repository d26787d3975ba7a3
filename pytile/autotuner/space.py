"""The configurations that a search with no list moves among."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from random import Random
from typing import Any, NamedTuple

from pytile.autotuner.candidates import Config
from pytile.autotuner.roles import Role
from pytile.ir.remarks import Optimization
from pytile.jit.pass_configs import PassConfigKey

# The compiler's choices that usually pay, but not always.
SWITCHES = {
    Optimization.PERSISTENT: PassConfigKey.PYTILE_DISABLE_PERSISTENT,
    Optimization.MULTICAST: PassConfigKey.PYTILE_DISABLE_MULTICAST,
    Optimization.OVERLAP: PassConfigKey.PYTILE_DISABLE_OVERLAP,
    Optimization.WARP_SPECIALIZATION: PassConfigKey.TL_DISABLE_WARP_SPECIALIZED,
    Optimization.LATE_STORES: PassConfigKey.PYTILE_DISABLE_LATE_STORES,
    Optimization.BLOCK_ORDER: PassConfigKey.PYTILE_DISABLE_BLOCK_ORDER,
    Optimization.MORE_STAGES: PassConfigKey.PYTILE_DISABLE_DEEPER_RINGS,
    Optimization.STORE_STAGING: PassConfigKey.PYTILE_DISABLE_STORE_STAGING,
}


@dataclass(frozen=True)
class Parameter:
    name: str
    values: Sequence[Any]  # in ascending order, if they are counts
    usual: Sequence[Any]  # where a search starts
    role: Role | None = None  # only if the values are made-up counts

    @cached_property
    def is_count(self) -> bool:
        return all(type(it) is int and it >= 0 for it in self.values)

    def scaled(self, position: int, factor: float) -> int | None:
        """The position of the value that is so many times another, or for stages the next."""
        value = self.values[position]
        wanted = value + (1 if factor > 1 else -1) if self.role is Role.STAGES else value * factor
        return self.values.index(wanted) if wanted in self.values else None

    def near(self, position: int) -> set[int]:
        if not self.is_count:
            return set(range(len(self.values)))
        scaled = (self.scaled(position, factor) for factor in (0.5, 2, 0.75, 1.5))
        return {it for it in (position - 1, position + 1, *scaled) if it is not None and 0 <= it < len(self.values)}


class Point(NamedTuple):
    positions: tuple[int, ...]  # among each parameter's values
    without: tuple[Optimization, ...] = ()

    def moved(self, changes: dict[int, int]) -> Point:
        return Point(tuple(changes.get(axis, it) for axis, it in enumerate(self.positions)), self.without)


class Space:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters, self._random = parameters, Random(0)

    def config(self, point: Point) -> Config:
        config = {it.name: value for it, value in self._values(point)}
        if switches := {SWITCHES[it].value: True for it in point.without}:
            config["pass_configs"] = {**config.get("pass_configs", {}), **switches}
        return config

    def has(self, config: Config) -> bool:
        return all(config[it.name] in it.values for it in self.parameters)

    def point(self, config: Config) -> Point:
        return Point(tuple(it.values.index(config[it.name]) for it in self.parameters))

    def _values(self, point: Point) -> Iterator[tuple[Parameter, Any]]:
        return ((it, it.values[position]) for it, position in zip(self.parameters, point.positions, strict=True))

    def sample(self, count: int) -> Iterator[Point]:
        """Distinct combinations of the usual values."""
        total = math.prod(len(it.usual) for it in self.parameters)
        for number in self._random.sample(range(min(total, 2**62)), min(total, count)):
            config = {}
            for it in self.parameters:
                number, position = divmod(number, len(it.usual))
                config[it.name] = it.usual[position]
            yield self.point(config)

    def neighbours(self, point: Point) -> list[Point]:
        """The likeliest first. Two values may change, as a larger tile may need more threads or fewer stages."""
        axes = list(enumerate(zip(self.parameters, point.positions, strict=True)))
        singles = [{axis: other} for axis, (it, position) in axes for other in it.near(position) - {position}]
        pairs = []
        for (a, (first, at_a)), (b, (second, at_b)) in combinations((it for it in axes if it[1][0].is_count), 2):
            for factor_a, factor_b in (*product((0.5, 2), repeat=2), (1.5, 1.5)):
                to_a, to_b = first.scaled(at_a, factor_a), second.scaled(at_b, factor_b)
                pairs += [] if to_a is None or to_b is None else [{a: to_a, b: to_b}]
        found = [(point.moved(changes), len(changes) / 2 + self._random.random()) for changes in (*singles, *pairs)]
        return [it for it, _ in sorted(found, key=lambda pair: pair[1] + self.odd_extents(pair[0]) / 2)]

    def with_more_threads(self, point: Point) -> Point | None:
        for axis, it in enumerate(self.parameters):
            if it.role is Role.THREADS and (doubled := it.scaled(point.positions[axis], 2)):
                return point.moved({axis: doubled})
        return None

    def holds_more(self, point: Point, other: Point) -> bool:
        """Whether its tiles and stages are at least as large as the other's, all else but the threads being equal."""
        return all(
            ours >= theirs if it.role in _GROWING else ours == theirs or it.role is Role.THREADS
            for it, ours, theirs in zip(self.parameters, point.positions, other.positions, strict=True)
        )

    def odd_extents(self, point: Point) -> int:
        """How many made-up ones are no power of two, which an author may well have assumed."""
        extents = (value for it, value in self._values(point) if it.role in (Role.EXTENT, Role.GEMM_EXTENT))
        return sum(value.bit_count() != 1 for value in extents)

    def coordinates(self, point: Point) -> list[float]:
        """Points are the more alike, the smaller the sum of the differences. A doubling counts 1."""
        found = [0.5 * (it in point.without) for it in SWITCHES]
        for (it, value), position in zip(self._values(point), point.positions, strict=True):
            if not it.is_count:
                found += [0.5 * (other == position) for other in range(len(it.values))]
            elif it.role is Role.STAGES:
                found += [math.log2(value) / 2, value == 1]
            else:
                found += [math.log2(value or 0.5), 0.5 * (value.bit_count() == 1)]
        return found


_GROWING = Role.EXTENT, Role.GEMM_EXTENT, Role.STAGES
