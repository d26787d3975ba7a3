"""Which candidates to time next: the cost model's times, corrected by a Gaussian process over its measured errors."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

# All of the logarithm of a time.
_ERROR, _NOISE = 0.2, 0.015  # the standard deviations of the model, and of a measurement
_HOPELESS = 0.5  # over the best. A candidate that spills says no more about its neighbours for being ten times slower
_REACH = 6  # the distance over which the model's error changes, in doublings of a parameter
_OPTIMISM = 1  # standard deviations


def most_promising(
    coordinates: Sequence[Sequence[float]],
    estimates: Sequence[float],
    measured: Mapping[int, float],
    taken: Collection[int],
) -> Iterator[int]:
    """The positions of the candidates that may beat the best, in order. Each makes those like it less worth a try.

    A measured time is infinite if the candidate failed. Those `taken` are about to be measured.
    """
    places, mean = np.array(coordinates), np.log(estimates)
    covariance = _ERROR**2 * np.exp(-sum(np.abs(it[:, None] - it) for it in places.T if it.any()) / _REACH)
    covariance = covariance * np.ones((len(mean), len(mean)))

    def observe(position: int, value: float) -> None:
        nonlocal mean, covariance
        gain = covariance[position] / (covariance[position, position] + _NOISE**2)
        mean = mean + gain * (value - mean[position])
        covariance = covariance - np.outer(gain, covariance[position])

    best = np.log(min(measured.values(), default=np.inf))
    if np.isfinite(best):
        values = {at: min(np.log(time), best + _HOPELESS) for at, time in measured.items()}
        mean += np.median([value - mean[at] for at, value in values.items() if np.isfinite(measured[at])])
        for at, value in values.items():
            observe(at, value if np.isfinite(measured[at]) else max(mean[at], best + _ERROR))
    for at in taken:
        observe(at, mean[at])
    left = [at for at in range(len(mean)) if at not in measured and at not in taken]
    while left:
        deviation = np.sqrt(np.maximum(covariance.diagonal(), 0))
        left.remove(at := left[np.argmin((mean - _OPTIMISM * deviation)[left])])
        if mean[at] - 3 * deviation[at] < best:
            yield at
            observe(at, mean[at])
