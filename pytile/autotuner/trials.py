"""Runs candidates: finds their inputs, checks their results and times them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from pytile.analysis.indexing import index_tensors
from pytile.autotuner.candidates import Call
from pytile.autotuner.options import Options
from pytile.autotuner.results import Results, is_wide_float
from pytile.errors import ArgumentError, PytileError
from pytile.ir.expressions import Buffer, Var
from pytile.ir.function import PrimFunc
from pytile.ir.walk import variables
from pytile.jit.kernel import JITKernel
from pytile.profiler.comparison import Run, check_kernel, copies, listed, run_kernel, run_reference
from pytile.profiler.inputs import device_of, expendable, generate, input_params, scratch_positions, varied
from pytile.profiler.timing import Work, do_bench
from pytile.runtime.overlap import copied_with_strides
from pytile.runtime.params import KernelParam
from pytile.runtime.signature import inputs_of

_GLIMPSE = 8  # milliseconds
_SHRINK = 16
_INPUTS: ContextVar[list[Any] | None] = ContextVar("autotune inputs", default=None)


class TuningError(PytileError, RuntimeError):
    """No configuration works, or one has left the GPU unusable."""


def common_error(errors: Sequence[Exception]) -> Exception | None:
    """One that several configurations all have alike is a mistake in the call or the function, and not in them."""
    is_common = len(errors) > 1 and len({*map(str, errors)}) == 1
    return errors[0] if is_common and isinstance(errors[0], PytileError | TypeError) else None


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Tuning inside the block uses these arguments, given one by one or as a list. They are not written to."""
    is_list = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
    token = _INPUTS.set(list(inputs[0] if is_list else inputs))
    try:
        yield
    finally:
        _INPUTS.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    return _INPUTS.get()


def check_inputs_can_be_made_up(function: PrimFunc) -> None:
    for param in function.params:
        if isinstance(param, Var):
            obstacle = f"the scalar input {param.name}"
        elif sizes := [size.name for extent in param.shape for size in variables(extent)]:
            obstacle = f"the run-time size {min(sizes)}"
        else:
            continue
        raise ArgumentError(
            f"{function.name} has {obstacle}, so it cannot be tuned on made-up data",
            "call it inside `with set_autotune_inputs(...)`, give a supply_prog, or pass every tuned parameter",
            function.location,
        )


def made_up_indices(
    call: Call, options: Options, function: PrimFunc, params: list[Buffer | Var]
) -> ArgumentError | None:
    """The error to give, if inputs that may be indices or lengths would be made up."""
    is_real = call.has_real_inputs if call.inputs is not None else options.supply_prog
    if is_real or not (found := [it for it in params if it in index_tensors(function)]):
        return None
    return ArgumentError(
        f"{found[0].name} may hold indices or lengths, for which made-up data would not do",
        "tune inside `with set_autotune_inputs(...)`, or give a supply_prog",
        function.location,
    )


class Trials:
    """Candidates whose parameters agree, as most do, share their inputs and the reference's results."""

    def __init__(self, options: Options, given: Sequence[Any] | None, varies: bool = False) -> None:
        self.options, self.given, self._varies = options, given, varies
        self.inputs: Sequence[Any] = given or ()
        self.version = 0  # it changes with the data that candidates read
        self.is_settled = given is not None or bool(options.supply_prog)
        self._expected = Run([], [])
        self._prepared_for: list[str] | None = None

    def supplied(self, params: list[Buffer | Var]) -> Sequence[Any]:
        """The user's arguments for these parameters, if there are any."""
        if self.given is None and self.options.supply_prog:
            return listed(self.options.supply_prog([KernelParam.of(it) for it in params]))
        return self.given or ()

    def prepare(self, kernel: JITKernel) -> None:
        """An error here lies in the user's supply or reference, and is no fault of the candidate's."""
        signature, options = [repr(it) for it in input_params(kernel)], self.options
        if signature == self._prepared_for:
            return
        if self.given is None and not options.supply_prog:
            self._make_up(kernel, signature)
        elif self.given is None or self._prepared_for is None:
            self.inputs = self.supplied(inputs_of(kernel.prim_func, kernel.out_idx))
            self.inputs = varied(kernel, self.inputs) if self._varies else self.inputs
            self.version += 1
        if options.reference:
            self._expected = run_reference(options.reference, self.inputs)
        self._prepared_for = signature

    def _make_up(self, kernel: JITKernel, signature: list[str]) -> None:
        """Only the tensors that have changed, so that a workspace's shape does not prevent a comparison."""
        kept = dict(zip(self._prepared_for or (), self.inputs, strict=True))
        supply = self.options.supply_type, device_of(kernel.target), dict[str, int]()
        params = zip(signature, input_params(kernel), strict=True)
        self.inputs = [kept[text] if text in kept else generate(param, *supply) for text, param in params]
        changed = {at for at, text in enumerate(signature) if text not in kept}
        self.version += bool(changed - {*scratch_positions(kernel)})

    def settle(self, kernel: JITKernel, results: Results) -> Results:
        """A recurrence may overflow on made-up data, and NaN would show nothing. Then smaller values are used."""
        self.is_settled = True
        if not results.is_whole:
            smaller = [
                copied_with_strides(it, lambda x: x / _SHRINK) if is_wide_float(it) else it for it in self.inputs
            ]
            if (others := Results(kernel, smaller, self.options.tolerance)).is_whole:
                self.inputs, results = smaller, others
        return results

    def run_first(self, kernel: JITKernel) -> None:
        """Runs it on the GPU, and waits no longer than the timeout."""
        kernel(*expendable(kernel, self.inputs))
        stream, deadline = torch.cuda.current_stream(), time.monotonic() + self.options.most_seconds
        while not stream.query():
            if time.monotonic() > deadline:
                raise TuningError(f"it is still running after {self.options.timeout} s, and cannot be stopped")
            time.sleep(0.001)

    def check(self, kernel: JITKernel) -> None:
        if not self.options.reference:
            return
        if compare := self.options.manual_check_prog:
            compare(run_kernel(kernel, self.inputs).results(kernel), self._expected.results(kernel))
        else:
            check_kernel(kernel, self.inputs, self._expected, self.options.tolerance)

    def time(self, kernel: JITKernel, best: float) -> float:
        run = partial(kernel, *expendable(kernel, self.inputs))
        if self.options.early_stop:
            glimpse: float = do_bench(run, n_warmup=1, n_repeat=3, backend=self.options.backend, return_mode="min")
            if glimpse > best * self.options.early_stop_factor:
                return glimpse
        return self._time(run)

    def glimpse(self, kernel: JITKernel, expected: float) -> float:
        """A brief timing, of a kernel that should take about `expected` milliseconds."""
        run, count = partial(kernel, *expendable(kernel, self.inputs)), min(max(int(_GLIMPSE / expected), 1), 15)
        return float(do_bench(run, n_warmup=1, n_repeat=count, backend=self.options.backend, return_mode="median"))

    def time_reference(self) -> float | None:
        reference = self.options.ref_prog
        return self._time(partial(reference, *copies(self.inputs))) if reference else None

    def _time(self, run: Work) -> float:
        return float(do_bench(run, self.options.warmup, self.options.rep, backend=self.options.backend))
