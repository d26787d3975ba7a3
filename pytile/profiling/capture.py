"""Profiles the kernels that a piece of a program launches."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec

import torch

from pytile.errors import PerformanceWarning, PytileError
from pytile.jit import JITKernel
from pytile.jit.graphs.outputs import sizes_of_call
from pytile.jit.graphs.tracers import is_tracing
from pytile.jit.watching import watching
from pytile.profiling.figures import KernelProfile, profiles_of
from pytile.profiling.replay import Arguments, replay
from pytile.profiling.report import Profile
from pytile.profiling.rig import NotReplayableError
from pytile.runtime import devices

P = ParamSpec("P")

_MOST_SHAPES = 4  # of one kernel: generating text has new ones for each token


def profile(function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Profile:
    """Makes the call, and profiles each kernel that it launches. `function` may be a kernel, or call some."""
    with profiling() as found:
        function(*args, **kwargs)
    return found


@contextmanager
def profiling(name: str = "") -> Iterator[Profile]:
    """Fills the profile as kernels launch. It takes only calls with a kernel whose name contains `name`."""
    _require_gpu()
    capture = _Capture(name)
    with watching(capture.add):
        yield capture.profile


class _Capture:
    def __init__(self, name: str) -> None:
        self.profile, self._name, self._lock = Profile(), name, threading.Lock()
        self._seen: defaultdict[object, dict[tuple[str, ...], list[KernelProfile]]] = defaultdict(dict)

    def add(self, kernel: JITKernel, arguments: Arguments) -> None:
        symbols = [launch.symbol for launch in kernel.program.launches]
        if not any(self._name in it for it in symbols) or is_tracing():
            return
        shapes = tuple(" x ".join(map(str, it.shape)) or "1" for it in arguments if hasattr(it, "shape"))
        with self._lock:
            seen = self._seen[kernel.program.source]
            try:
                if shapes not in seen:
                    if len(seen) == _MOST_SHAPES:
                        raise NotReplayableError(f"only its first {_MOST_SHAPES} sets of shapes are profiled")
                    seen[shapes] = _profiled(kernel, arguments, ", ".join(dict.fromkeys(shapes)))
                    self.profile.kernels += seen[shapes]
            except NotReplayableError as error:
                self.profile.skipped[symbols[-1], error.cause] += 1
                return
            for it in seen[shapes]:
                it.launches += 1


def _profiled(kernel: JITKernel, arguments: Arguments, shapes: str) -> list[KernelProfile]:
    with warnings.catch_warnings(action="ignore", category=PerformanceWarning):  # the call itself gives them
        found = replay(kernel, arguments, _gpu_of(kernel, arguments))
    return list(profiles_of(found, sizes_of_call(kernel.prim_func, kernel.out_idx, arguments), shapes))


def _require_gpu() -> None:
    if not isinstance(devices.current_capability(), tuple):
        raise PytileError("profiling needs an NVIDIA GPU", "`pytile explain` estimates each line's cost with none")


def _gpu_of(kernel: JITKernel, arguments: Arguments) -> torch.device:
    tensors: list[Any] = [it for it in arguments if isinstance(it, torch.Tensor)]
    device: torch.device = (tensors or [devices.default_tensor(kernel.target)])[0].device
    if device.type != "cuda":
        raise NotReplayableError("its tensors are on the CPU, so it was simulated")
    if torch.cuda.is_current_stream_capturing():
        raise NotReplayableError("it was captured in a CUDA graph")
    return device
