"""Runs one call again and again, with and without clock reads, and leaves its tensors as they were."""

import operator
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from pytile.emit.kernels import compile_program
from pytile.emit.program import Program
from pytile.errors import PytileError
from pytile.ir.dtypes import POINTER
from pytile.ir.effects import written
from pytile.ir.expressions import is_memory
from pytile.ir.function import Kernel
from pytile.jit import JITKernel
from pytile.passes import lower
from pytile.passes.history import History, recording
from pytile.passes.options import Options
from pytile.passes.place import Setting
from pytile.profiling.clocks import Clocked, with_clocks
from pytile.profiling.log import Log, empty_log, with_room
from pytile.runtime.signature import inputs_of

Arguments = tuple[Any, ...]

_RUNS = 7
_FLUSH_BYTES = 256 << 20


class Recording(NamedTuple):
    """Of one of a function's kernels."""

    history: History
    clocked: Clocked
    log: torch.Tensor
    seconds: float
    clocked_seconds: float


class Replay(NamedTuple):
    kernel: JITKernel
    program: Program  # the variant that the call runs
    clocked_program: Program
    recordings: list[Recording]


class NotReplayableError(PytileError):
    """Running the call again could change the program's results."""


def replay(kernel: JITKernel, arguments: Arguments, device: torch.device) -> Replay:
    with _restoring(kernel, arguments) as restore:
        kernel, program = _variant_for(kernel, arguments)
        clocked_program, parts = _instrumented(program)
        launch, logs = kernel.new_launcher(clocked_program), [empty_log(len(it.tracks), device) for _, it in parts]
        while True:
            restore()
            launch((*arguments, *logs))
            tried, logs = logs, [*map(with_room, logs)]
            if all(map(operator.is_, tried, logs)):
                break
        calls = _prefixes(kernel, program, arguments) + _prefixes(kernel, clocked_program, (*arguments, *logs))
        times = time_in_turns(calls, restore, device)
    plain, with_reads = _differences(times[: len(parts)]), _differences(times[len(parts) :])
    recordings = [Recording(*parts[at], logs[at], plain[at], with_reads[at]) for at in range(len(parts))]
    return Replay(kernel, program, clocked_program, recordings)


@contextmanager
def _restoring(kernel: JITKernel, arguments: Arguments) -> Iterator[Callable[[], None]]:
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
    last = first + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return storage[first * size : (last + 1) * size * bool(tensor.numel())]


def _variant_for(kernel: JITKernel, arguments: Arguments) -> tuple[JITKernel, Program]:
    """Only the launcher knows which takes these sizes and addresses, so this makes the call."""
    chosen: list[Program | JITKernel] = [kernel.program]
    kernel.new_launcher(kernel.program, chosen.append)(arguments)
    last = chosen[-1]
    return (last, last.program) if isinstance(last, JITKernel) else (kernel, last)


def _instrumented(program: Program) -> tuple[Program, list[tuple[History, Clocked]]]:
    """The function takes a log for each of its kernels, after its own parameters."""
    logs = [Log.new() for _ in program.function.kernels]
    parts: list[tuple[History, Clocked]] = []

    def lower_with_clocks(kernel: Kernel, setting: Setting) -> Kernel:
        with recording() as histories:
            clocked = with_clocks(lower(kernel, setting), histories[kernel], logs[len(parts)])
        parts.append((histories[kernel], clocked))
        return clocked.kernel

    buffers = [log.buffer for log in logs]
    function = replace(program.function, params=(*program.function.params, *buffers))
    result = compile_program(
        function, program.target, Options(**program.switches), program.multiples, lower_with_clocks
    )
    alignments = {**result.alignments, **dict.fromkeys(buffers, 8)}
    return replace(result, alignments=alignments, written=result.written.union(buffers)), parts


def _prefixes(kernel: JITKernel, program: Program, arguments: Arguments) -> list[Callable[[], object]]:
    """Calls that stop after each kernel, since one may need what those before it wrote."""
    programs = (replace(program, launches=program.launches[: at + 1]) for at in range(len(program.launches)))
    return [partial(kernel.new_launcher(it), arguments) for it in programs]


def _differences(totals: list[float]) -> list[float]:
    return [max(later - earlier, 0) for earlier, later in pairwise([0, *totals])]


def time_in_turns(
    calls: Sequence[Callable[[], object]], restore: Callable[[], None], device: torch.device
) -> list[float]:
    """Each one's median seconds on a cold L2. Taking turns gives them all the same clock speed."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    events = [[[_event(), _event()] for _ in calls] for _ in range(1 + _RUNS)]
    with torch.cuda.device(device):
        for turn in events:
            for call, (start, end) in zip(calls, turn, strict=True):
                restore()
                flush.zero_()  # it also keeps the GPU busy while the host queues the call
                start.record()
                call()
                end.record()
        torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in it) / 1e3 for it in zip(*events[1:], strict=True)
    ]


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
