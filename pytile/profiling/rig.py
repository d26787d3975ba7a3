"""Repeats a call from the same state each time: its tensors as they were, and a cold L2."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from pytile.errors import PytileError
from pytile.ir.dtypes import POINTER
from pytile.ir.effects import written
from pytile.ir.expressions import is_memory
from pytile.jit import JITKernel
from pytile.profiler.timing import timing_event
from pytile.runtime.overlap import elements_spanned
from pytile.runtime.signature import inputs_of

_RUNS = 7
_FLUSH_BYTES = 256 << 20


class NotReplayableError(PytileError):
    """The call cannot be profiled, for example since running it again could change the program's results."""


class Rig:
    def __init__(self, restore: Callable[[], None], device: torch.device) -> None:
        self._restore, self.device = restore, device
        self._flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)

    def run(self, *steps: Callable[[], object]) -> None:
        self._restore()
        self._flush.zero_()  # it also keeps the GPU busy while the host queues the steps
        for step in steps:
            step()

    def time(self, calls: Sequence[Callable[[], object]]) -> list[list[float]]:
        """The seconds of each one's runs, after one to warm up. Taking turns gives them all the same clock speed."""
        events = [[(timing_event(), timing_event()) for _ in calls] for _ in range(1 + _RUNS)]
        with torch.cuda.device(self.device):
            for turn in events:
                for call, (start, end) in zip(calls, turn, strict=True):
                    self.run(start.record, call, end.record)
            torch.cuda.synchronize()
        return [[start.elapsed_time(end) / 1e3 for start, end in it] for it in zip(*events[1:], strict=True)]


@contextmanager
def restoring(kernel: JITKernel, arguments: Sequence[Any]) -> Iterator[Callable[[], None]]:
    function = kernel.prim_func
    inputs = inputs_of(function, kernel.out_idx)
    passes_pointers = bool(function.preludes) and any(it.dtype == POINTER for it in inputs)
    if passes_pointers or any(is_memory(it) for one in function.kernels for it in written(*one.body)):
        raise NotReplayableError("it may store through a raw pointer, so running it again could change the results")
    changed = [it for param, it in zip(inputs, arguments, strict=False) if param in kernel.program.written]
    spans = [_bytes_spanned(it) for it in changed if hasattr(it, "__dlpack__")]
    copies = [span.clone() for span in spans]

    def restore() -> None:
        for span, copy in zip(spans, copies, strict=True):
            span.copy_(copy)

    try:
        yield restore
    finally:
        restore()


def _bytes_spanned(array: Any) -> torch.Tensor:
    """A tensor of its own, so that neither autograd nor inference mode minds the writes."""
    tensor = array if isinstance(array, torch.Tensor) else from_dlpack(array)
    first, size = tensor.storage_offset(), tensor.element_size()
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return storage[first * size : (first + elements_spanned(tensor)) * size]
