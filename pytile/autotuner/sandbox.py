"""Gives a made-up configuration its first run in another process, if it might hang or break the CUDA context."""

from collections.abc import Sequence
from typing import Any

import torch

from pytile.analysis.coverage import Coverage
from pytile.autotuner.trials import TuningError
from pytile.ir.dtypes import POINTER
from pytile.ir.expressions import is_memory
from pytile.ir.intrinsics import UNORDERED
from pytile.ir.statements import Assume, AsyncCopy, Invoke, Loop, Split, Stmt, Sync, TmaCopy
from pytile.ir.walk import named_buffers, statements
from pytile.jit.kernel import JITKernel
from pytile.jit.pass_configs import read_switches
from pytile.jit.workers import Worker, WorkerError
from pytile.profiler.inputs import expendable
from pytile.runtime import devices

_held: list[Any] = []  # the inputs, in the other process


def needs_sandbox(kernel: JITKernel, covered: Coverage) -> bool:
    """Tensors have bounds checks, so a plain kernel is safe. Addresses would mean nothing in another process."""
    body = tuple(stmt for launch in kernel.prim_func.kernels for stmt in launch.body)
    if any(it.dtype == POINTER for it in kernel.prim_func.params) or any(map(is_memory, named_buffers(*body))):
        return False
    is_checked = read_switches(kernel.pass_configs).get("bounds_checks", True)
    return not is_checked or bool(covered.overrun) or any(map(_is_risky, statements(body)))


def _is_risky(stmt: Stmt) -> bool:
    if isinstance(stmt, Invoke):
        return stmt.imported or stmt.intrinsic.prints or bool(stmt.intrinsic.pointers)
    if isinstance(stmt, Sync):
        return stmt.ordering().crosses_blocks
    return isinstance(stmt, Loop | Assume | Split | TmaCopy | AsyncCopy) or stmt.ordering() != UNORDERED


class Sandbox:
    def __init__(self) -> None:
        self._worker = Worker()
        self._inputs: Sequence[Any] | None = None

    def run(self, kernel: JITKernel, inputs: Sequence[Any], timeout: float) -> None:
        """Raises WorkerError if the kernel fails."""
        if inputs is not self._inputs:
            try:
                self._worker.call(_hold, [it.detach() if isinstance(it, torch.Tensor) else it for it in inputs])
            except WorkerError as error:
                cause = f"a second process, for the first runs of {kernel.prim_func.name}, failed: {error.cause}"
                raise TuningError(cause, "list the configurations with configs=, which runs them here") from None
            self._inputs = inputs
        try:
            self._worker.call(_run, kernel, timeout=timeout)
        except WorkerError:
            self.close()
            raise

    def close(self) -> None:
        self._worker.stop()
        self._inputs = None


def _hold(inputs: list[Any]) -> None:
    _held[:] = inputs
    for gpu in {it.device for it in inputs if isinstance(it, torch.Tensor) and it.is_cuda}:
        torch.cuda.set_device(gpu)


def _run(kernel: JITKernel) -> None:
    kernel(*expendable(kernel, _held))
    if devices.current_capability():
        torch.cuda.synchronize()
