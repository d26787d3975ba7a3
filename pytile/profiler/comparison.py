"""Compares all that a kernel writes with a reference's results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytile.profiler.inputs import expendable, input_params, scratch_positions, written_positions
from pytile.profiler.kernels import CompiledKernel
from pytile.profiler.rounding import coarsest_rounding
from pytile.profiler.tolerance import Tolerance


class Run(NamedTuple):
    """A call of a kernel, or of a function that stands for it."""

    returned: list[Any]
    arguments: list[Any]  # as it left them

    def results(self, kernel: CompiledKernel) -> list[Any]:
        """What it returned or, if there are no outputs, the arguments that the kernel writes."""
        if self.returned or kernel.out_idx:
            return self.returned
        return [self.arguments[position] for position in written_positions(kernel)]


def run_kernel(kernel: CompiledKernel, inputs: Sequence[Any]) -> Run:
    """`inputs` are left as they are."""
    arguments = expendable(kernel, inputs)
    with _PoisonedOutputs():  # type: ignore[no-untyped-call]
        return Run(listed(kernel(*arguments)), arguments)


def run_reference(reference: Callable[..., Any], inputs: Sequence[Any]) -> Run:
    arguments = copies(inputs)
    return Run(listed(reference(*arguments)), arguments)


def check_kernel(kernel: CompiledKernel, inputs: Sequence[Any], expected: Run, tolerance: Tolerance) -> None:
    """The reference returns the outputs. It writes in place what the kernel does, or returns those next."""
    actual, params = run_kernel(kernel, inputs), input_params(kernel)
    outputs, wanted = len(actual.returned), expected.returned
    written = [at for at in written_positions(kernel) if isinstance(inputs[at], torch.Tensor)]
    # The reference may leave out a workspace or, if tolerances are given, all but the outputs, as in TileLang.
    optional = written if tolerance.fixed and outputs else scratch_positions(kernel)
    needed = [at for at in written if at not in optional or not same_bits(expected.arguments[at], inputs[at])]
    if len(wanted) == outputs + len(written):
        needed = written
    elif len(wanted) == outputs:
        needed = needed if outputs else needed or written
        wanted = [*wanted, *(expected.arguments[at] for at in needed)]
    elif len(wanted) != outputs + len(needed):
        raise AssertionError(f"the kernel gives {outputs or len(written)} results, and the reference {len(wanted)}")
    names = [*(f"result {n}" for n in range(outputs)), *(f"{params[at].name}, written in place," for at in needed)]
    got = [*actual.returned, *(actual.arguments[at] for at in needed)]
    rounding = coarsest_rounding(kernel.prim_func)
    compared = [
        (ours, theirs, name) for ours, theirs, name in zip(got, wanted, names, strict=True) if theirs is not None
    ]
    for ours, theirs, name in compared:
        tolerance.check(ours, theirs, name, rounding)
    if not tolerance.fixed and compared and all(it.numel() and (it != it).all() for _, it, _ in compared):
        raise AssertionError("the reference gives only NaN, which proves nothing: pass inputs that suit it")


def copies(inputs: Sequence[Any]) -> list[Any]:
    return [one.clone() if isinstance(one, torch.Tensor) else one for one in inputs]


def listed(returned: Any) -> list[Any]:
    if returned is None:
        return []
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit, since a workspace may hold NaN."""
    return torch.equal(*(it.detach().contiguous().view(-1).view(torch.uint8) for it in (a, b)))


def poison_of(tensor: torch.Tensor) -> int:
    """The byte that fills an output before a check: NaN, or an unlikely integer."""
    return 0xFF if tensor.is_floating_point() else 0x7B


class _PoisonedOutputs(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Torch reuses memory, so an element that a kernel fails to write could hold an earlier run's right answer."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it, which takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.new_empty_strided.default:
            result.untyped_storage().fill_(poison_of(result))
        return result
