"""Times work on the GPU, from a cold L2 cache."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]

from pytile.errors import ArgumentError, ToolchainError
from pytile.runtime import devices

Work = Callable[[], object]
Backend = Literal["event", "cupti", "cudagraph", "wall"]
Device = int | str | torch.device | None  # None is the current GPU
Summary = Literal["mean", "median", "min", "max"]

_TRIAL_RUNS = 5
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean, "median": statistics.median, "min": min, "max": max,
}  # fmt: skip


def do_bench(
    fn: Work,
    warmup: float = 25,
    rep: float = 100,
    *,
    n_warmup: int = 0,
    n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    backend: Backend = "event",
    return_mode: Summary = "mean",
    device: Device = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
) -> Any:
    """The milliseconds that `fn` takes on a GPU, or a list for several quantiles. With no GPU, NaN.

    `warmup` and `rep` are budgets in milliseconds, which `n_warmup` and `n_repeat` replace with counts of runs.
    `cache_size` megabytes are written before each run. A first estimate over `early_stop_baseline` is the result.
    """
    for name, value, choices in (("backend", backend, _TIMERS), ("return_mode", return_mode, _SUMMARIES)):
        if value not in choices:
            raise ArgumentError(f"unknown {name} {value!r}", f"choose from {', '.join(choices)}")
    is_on_cpu = isinstance(device, str | torch.device) and torch.device(device).type == "cpu"
    if is_on_cpu or not devices.current_capability():
        fn()
        return untimed(quantiles)
    with torch.cuda.device(-1 if device is None else device):
        fn()
        # No other work fills complex tensors, so a trace can tell the flush by its name.
        scratch = torch.empty(max(1, cache_size * 2**20 // 8), dtype=torch.complex64, device="cuda")

        def flush() -> None:
            scratch.fill_(1)

        flush()
        needs_estimate = not (n_warmup and n_repeat) or early_stop_baseline is not None
        each = _cost_with_flush(fn, flush) if needs_estimate else math.nan
        if early_stop_baseline is not None and each > early_stop_baseline:
            times = [each]
        else:
            for _ in range(n_warmup or math.ceil(warmup / each)):
                fn()
            times = _TIMERS[backend](fn, flush, n_repeat or max(1, int(rep / each)))
    return _one_or_list(np.quantile(times, quantiles).tolist()) if quantiles else _SUMMARIES[return_mode](times)


def untimed(quantiles: Sequence[float] | None = None) -> Any:
    """What stands for a time where kernels are simulated."""
    _announce_untimed()
    return _one_or_list([math.nan for _ in quantiles or [0.5]])


@cache
def _announce_untimed() -> None:
    logging.getLogger("pytile").warning("pytile: only work on a GPU can be timed, so times are NaN")


def _one_or_list(times: list[float]) -> float | list[float]:
    return times[0] if len(times) == 1 else times


def _cost_with_flush(fn: Work, flush: Work) -> float:
    def trial() -> None:
        for _ in range(_TRIAL_RUNS):
            flush()
            fn()

    return _between_events(trial, flush, 1)[0] / _TRIAL_RUNS


def _between_events(fn: Work, flush: Work, runs: int) -> list[float]:
    pairs = [(timing_event(), timing_event()) for _ in range(runs)]
    for start, end in pairs:
        flush()  # it also keeps the GPU busy while the host queues the run
        start.record()
        fn()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairs]


def timing_event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def _on_the_host(fn: Work, flush: Work, runs: int) -> list[float]:
    """From the call until the GPU is idle. As in TileLang, the L2 is not flushed."""
    times = []
    torch.cuda.synchronize()
    for _ in range(runs):
        start = time.perf_counter()
        fn()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000)
    return times


def _in_graph(fn: Work, flush: Work, runs: int) -> list[float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn()
    graph.replay()  # the first replay uploads it
    return _between_events(graph.replay, flush, runs)


def _from_trace(fn: Work, flush: Work, runs: int) -> list[float]:
    """The sum of each run's kernels and copies, without the gaps between them."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(runs):
            flush()
            fn()
        torch.cuda.synchronize()
    events = [one for one in trace.events() or () if one.device_type == DeviceType.CUDA and not one.is_user_annotation]
    times: list[float] = []
    for event in sorted(events, key=lambda one: one.time_range.start):
        if "FillFunctor" in event.name and "complex" in event.name:
            times.append(0)
        elif times:
            times[-1] += event.time_range.elapsed_us() / 1000
    if not times:
        raise ToolchainError("torch's profiler recorded nothing on this GPU", 'use backend="event"')
    return times


_TIMERS = {"event": _between_events, "cupti": _from_trace, "cudagraph": _in_graph, "wall": _on_the_host}
