"""Compares a kernel's results with a reference's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pytile.jit.kernel import JITKernel
from pytile.profiler.inputs import expendable, written_positions


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    max_mismatched_ratio: float

    def check(self, actual: torch.Tensor, expected: torch.Tensor, name: str, equal_nan: bool = True) -> None:
        if actual.shape != expected.shape:
            raise AssertionError(f"{name} has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
        actual, expected = _widened(actual), _widened(expected).to(actual.device)
        common = torch.promote_types(actual.dtype, expected.dtype)
        wrong = ~torch.isclose(actual.to(common), expected.to(common), self.rtol, self.atol, equal_nan)
        count, allowed = int(wrong.sum()), int(wrong.numel() * self.max_mismatched_ratio)
        if count > allowed:
            first = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{name} is wrong in {count} of {wrong.numel()} elements, and {allowed} may be"
                f" (rtol={self.rtol}, atol={self.atol}). At {first} it is {actual[first].item()},"
                f" not {expected[first].item()}"
            )

    def check_all(self, actual: Sequence[Any], expected: Sequence[Any]) -> None:
        """A None from the reference leaves that result unchecked."""
        if len(actual) != len(expected):
            raise AssertionError(f"the kernel gives {len(actual)} results, and the reference {len(expected)}")
        for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if theirs is not None:
                self.check(ours, theirs, f"result {position}")


def kernel_results(kernel: JITKernel, inputs: Sequence[Any]) -> list[Any]:
    """What it returns or, if it has no outputs, the arguments that it writes. `inputs` are left as they are."""
    arguments = expendable(kernel, inputs)
    return listed(kernel(*arguments)) or [arguments[position] for position in written_positions(kernel)]


def reference_results(reference: Callable[..., Any], kernel: JITKernel, inputs: Sequence[Any]) -> list[Any]:
    """As `kernel_results`, from a function that stands for the kernel."""
    arguments = copies(inputs)
    returned = listed(reference(*arguments))
    return returned if returned or kernel.out_idx else [arguments[position] for position in written_positions(kernel)]


def copies(inputs: Sequence[Any]) -> list[Any]:
    return [one.clone() if isinstance(one, torch.Tensor) else one for one in inputs]


def listed(returned: Any) -> list[Any]:
    if returned is None:
        return []
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """torch has little arithmetic on 8-bit floats and wide unsigned integers, and rounds a difference of halves."""
    if tensor.dtype == torch.float4_e2m1fn_x2:  # it converts to nothing, so its bytes are compared
        tensor = tensor.view(torch.uint8)
    if tensor.is_floating_point():
        return tensor.detach().to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)
    return tensor.to(torch.int64)
