"""Which thread holds which element of a tile, in which register.

A layout is stored as mixed-radix digits, and every question about it is answered on its enumerated table.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Digit(NamedTuple):
    """One digit of a thread or register index. Each step of it moves `stride` along `axis`; stride 0 replicates."""

    extent: int
    axis: int = 0
    stride: int = 0


Digits = tuple[Digit, ...]


def size(digits: Iterable[Digit]) -> int:
    return math.prod(digit.extent for digit in digits)


def places(digits: Sequence[Digit]) -> list[tuple[int, Digit]]:
    """Each digit with its place value in the number."""
    return [(size(digits[:index]), digit) for index, digit in enumerate(digits)]


def span(digits: Digits, rank: int) -> Table:
    """The [number, axis] coordinates that the digits add."""
    numbers = np.arange(size(digits))
    coordinates = np.zeros((len(numbers), rank), np.int64)
    for place, digit in places(digits):
        if digit.stride:
            coordinates[:, digit.axis] += numbers // place % digit.extent * digit.stride
    return coordinates


def merged(digits: Iterable[Digit]) -> Digits:
    """The fewest digits with the same meaning, so that equal layouts compare equal."""
    result: list[Digit] = []
    for digit in digits:
        digit = digit if digit.stride else Digit(digit.extent)
        if digit.extent == 1:
            continue
        if result and (last := result[-1]).axis == digit.axis and last.extent * last.stride == digit.stride:
            result[-1] = last._replace(extent=last.extent * digit.extent)
        else:
            result.append(digit)
    return tuple(result)


def fit_digits(steps: Table) -> Digits | None:
    """The digits whose span is `steps`, if there are any."""
    digits: list[Digit] = []
    place = 1
    while place < len(steps):
        along = steps[::place]
        linear = (along == np.arange(len(along))[:, None] * along[1]).all(axis=1)
        run = len(along) if linear.all() else int(linear.argmin())
        extent = max((n for n in range(2, run + 1) if len(along) % n == 0), default=0)
        axes = np.flatnonzero(along[1])
        if not extent or len(axes) > 1 or along[1].sum() < 0:
            return None
        digits.append(Digit(extent, int(axes[0]), int(along[1].sum())) if len(axes) else Digit(extent))
        place *= extent
    return tuple(digits) if (span(tuple(digits), steps.shape[1]) == steps).all() else None


@dataclass(frozen=True)
class Layout:
    """Register r of thread t holds the element at span(threads)[t] + span(registers)[r]. Digits come fastest first.

    A register whose coordinates fall outside `shape` is padding, and holds nothing.
    """

    shape: tuple[int, ...]
    threads: Digits
    registers: Digits

    def __post_init__(self) -> None:
        object.__setattr__(self, "threads", merged(self.threads))
        object.__setattr__(self, "registers", merged(self.registers))

    @property
    def register_count(self) -> int:
        """How many elements each thread holds, padding included. A narrow element counts as a whole register."""
        return size(self.registers)

    @property
    def replicas(self) -> int:
        """How many threads hold each element."""
        return size(digit for digit in self.threads if not digit.stride)

    @property
    def spread_axes(self) -> list[int]:
        """Those along which threads hold different elements."""
        return sorted({digit.axis for digit in self.threads if digit.stride})

    @cached_property
    def coordinates(self) -> Table:
        """Indexed by [thread, register, axis]."""
        rank = len(self.shape)
        return span(self.threads, rank)[:, None] + span(self.registers, rank)[None]

    @cached_property
    def live(self) -> Mask:
        return in_every_axis(self.coordinates < self.shape)

    @cached_property
    def elements(self) -> Table:
        return numbered(self.coordinates, self.shape)

    def threads_in_use(self, with_replicas: bool) -> int:
        """How many threads there are up to the last that holds an element, or the first copy of one."""
        threads = np.flatnonzero(self.live[:, 0])
        for place, digit in () if with_replicas else places(self.threads):
            threads = threads if digit.stride else threads[threads // place % digit.extent == 0]
        return int(threads.max(initial=0)) + 1

    def with_replicas_for_padding(self) -> Layout:
        """Where the highest digit runs past its axis, the threads beyond get copies. So fewer lie along that axis."""
        *low, top = self.threads or (Digit(1),)
        needed = -(-self.shape[top.axis] // top.stride) if top.stride else top.extent
        extent = next((it for it in range(needed, top.extent) if top.extent % it == 0), top.extent)
        return replace(self, threads=(*low, top._replace(extent=extent), Digit(top.extent // extent)))

    def without_axis(self, axis: int) -> Layout:
        """The layout of a reduction's result: threads along `axis` become replicas, and registers along it fold."""

        def moved(digit: Digit) -> Digit:
            return Digit(digit.extent) if digit.axis == axis else digit._replace(axis=digit.axis - (digit.axis > axis))

        registers = tuple(moved(digit) for digit in self.registers if digit.axis != axis)
        return Layout(self.shape[:axis] + self.shape[axis + 1 :], tuple(map(moved, self.threads)), registers)

    def renumbered(self, axes: Mapping[int, int], shape: tuple[int, ...]) -> Layout:
        """With each axis under a new number, and no more registers than `shape` needs. Other axes are dropped."""

        def moved(digits: Digits) -> Digits:
            kept = (digit for digit in digits if digit.axis in axes or not digit.stride)
            return tuple(digit._replace(axis=axes.get(digit.axis, 0)) for digit in kept)

        registers = (d._replace(extent=min(d.extent, -(-shape[d.axis] // d.stride))) for d in moved(self.registers))
        return Layout(shape, moved(self.threads), tuple(registers))

    def with_axis(self, axis: int) -> Layout:
        """The same, with a new axis of extent 1."""

        def moved(digits: Digits) -> Digits:
            return tuple(digit._replace(axis=digit.axis + (digit.axis >= axis)) for digit in digits)

        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return replace(self, shape=shape, threads=moved(self.threads), registers=moved(self.registers))


def in_every_axis(tests: Mask) -> Mask:
    """As `all(axis=-1)`, which is ten times slower over so short an axis."""
    found = np.ones(tests.shape[:-1], np.bool_)
    for axis in range(tests.shape[-1]):
        found &= tests[..., axis]
    return found


def numbered(coordinates: Table, shape: tuple[int, ...]) -> Table:
    """Row-major element numbers, with -1 outside the shape."""
    pitches = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    inside = in_every_axis((coordinates >= 0) & (coordinates < shape))
    return np.where(inside, coordinates @ pitches, -1)


def fit(coordinates: Table, shape: tuple[int, ...]) -> Layout | None:
    """The layout that gives each thread the [thread, use, axis] elements it needs, if one exists."""
    _, first_uses = np.unique(coordinates[0], axis=0, return_index=True)
    threads, registers = fit_digits(coordinates[:, 0]), fit_digits(coordinates[0, np.sort(first_uses)])
    if threads is None or registers is None or (coordinates != coordinates[:, :1] + coordinates[:1]).any():
        return None
    layout = Layout(shape, threads, registers)
    # Every element must be held, and only digits of stride 0 may repeat one.
    held = np.bincount(layout.elements[layout.live], minlength=math.prod(shape))
    return layout if (held == layout.replicas).all() else None


def replicated(shape: tuple[int, ...], threads: int) -> Layout:
    """Every thread holds every element."""
    registers = tuple(Digit(extent, axis, 1) for axis, extent in reversed(list(enumerate(shape))))
    return Layout(shape, (Digit(threads),), registers)


def coalesced(shape: tuple[int, ...], threads: int, widest: int, most: tuple[int, ...] = (), least: int = 1) -> Layout:
    """Adjacent threads hold adjacent vectors of up to `widest` elements. Any shape and thread count has one.

    `most` limits the threads along each axis, but for the first, which takes the rest. Vectors have at `least` so many
    elements, if those divide the rows.
    """
    most = most or (threads,) * len(shape)
    walked = [axis for axis, extent in enumerate(shape) if extent > 1]
    if not walked:
        return replicated(shape, threads)
    if len(walked) < len(shape):
        squeezed, most = (tuple(sizes[it] for it in walked) for sizes in (shape, most))
        return coalesced(squeezed, threads, widest, most, least).renumbered(dict(enumerate(walked)), shape)
    last = len(shape) - 1
    runs = [1 << bits for bits in range(widest.bit_length()) if shape[last] % (1 << bits) == 0]
    candidates = [_distribute(shape, threads, run, most) for run in reversed(runs) if run >= min(least, runs[-1])]
    # Longer vectors win until a third of the registers would be padding.
    fewest = min(layout.register_count for layout in candidates)
    return next(layout for layout in candidates if layout.register_count * 2 <= fewest * 3)


def _distribute(shape: tuple[int, ...], threads: int, run: int, most: tuple[int, ...]) -> Layout:
    last = len(shape) - 1
    counts = [*shape[:last], shape[last] // run]
    shares = _thread_shares(counts, threads, most)
    thread_digits, register_digits = [], [Digit(run, last, 1)]
    for axis in reversed(range(len(shape))):
        step = run if axis == last else 1
        thread_digits.append(Digit(shares[axis], axis, step))
        register_digits.append(Digit(-(-counts[axis] // shares[axis]), axis, step * shares[axis]))
    return Layout(shape, tuple(thread_digits), tuple(register_digits))


def _thread_shares(counts: list[int], threads: int, most: tuple[int, ...]) -> list[int]:
    """How many threads go along each axis: the least padding, and among equals the most along the later axes."""
    if len(counts) == 1:
        return [threads]

    def cost(shares: list[int]) -> tuple[int, bool]:
        padded = math.prod(-(-count // share) for count, share in zip(counts, shares, strict=True))
        return padded, shares[-1] >= counts[-1] * 2

    divisors = [share for share in range(min(threads, most[-1]), 0, -1) if threads % share == 0]
    # A row is given at least four threads where it has the work, since that fills a 32-byte sector or two.
    least = max(share for share in divisors if share <= min(4, counts[-1]))
    options = ([*_thread_shares(counts[:-1], threads // it, most[:-1]), it] for it in divisors if it >= least)
    return min(options, key=cost)
