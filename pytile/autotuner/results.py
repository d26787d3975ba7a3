"""What a candidate writes, and whether two candidates write the same."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytile.ir.effects import accesses, read
from pytile.ir.expressions import Buffer
from pytile.jit.kernel import JITKernel
from pytile.profiler.comparison import poison_of, run_kernel
from pytile.profiler.inputs import as_bits
from pytile.profiler.rounding import coarsest_rounding
from pytile.profiler.tolerance import Tolerance, comparable
from pytile.runtime.overlap import copied_with_strides
from pytile.runtime.signature import inputs_of

_CHUNK = 2**24  # elements, to bound the memory that a comparison takes


class Difference(NamedTuple):
    outliers: float = 0
    squares: float = 0  # of the errors
    drift: float = 0  # the sum of each error times the expected value
    drift_squares: float = 0
    scale: float = 0  # the sum of the expected values' squares

    def has_bias(self, rounding: float) -> bool:
        """Rounding errors cancel. Those of a softmax that counts its padding are as small, but all of one sign."""
        return abs(self.drift) > rounding / 4 * self.scale + 6 * math.sqrt(self.drift_squares)


class Results:
    """Of one run on poisoned outputs. Workspaces are left out."""

    def __init__(self, kernel: JITKernel, inputs: Sequence[Any], tolerance: Tolerance) -> None:
        self._kernel, self._inputs, self._tolerance = kernel, inputs, tolerance
        self._rounding = coarsest_rounding(kernel.prim_func)
        self._tensors = _written_by(kernel, inputs)
        self._noise: dict[str, Difference] | None = None

    @property
    def are_hidden(self) -> bool:
        """As when it writes only through pointers."""
        return not self._tensors

    @cached_property
    def are_blank(self) -> bool:
        """Only zeros, as any tile would give for a length of 0."""
        return not (self.are_hidden or any(as_bits(it).any() for it in self._tensors.values()))

    @property
    def is_whole(self) -> bool:
        return not any(bool(_is_poison(it).any()) for it in self._tensors.values())

    @property
    def is_void(self) -> bool:
        return not self.are_hidden and all(it.numel() and _is_poison(it).all() for it in self._tensors.values())

    def match(self, other: "Results", checks_bias: bool) -> bool:
        rounding = max(self._rounding, other._rounding)
        for name, found in self._differences(other._tensors, rounding).items():
            if checks_bias and found.has_bias(rounding):
                return False
            if found.outliers:
                noise = self._sensitivity()[name]
                if found.outliers > 2 * noise.outliers or found.squares > 4 * noise.squares:
                    return False
        return not (self.are_hidden or self.are_blank)

    def _sensitivity(self) -> dict[str, Difference]:
        """How far its own results move if its inputs are off by a rounding error, as at a tie or on unstable data."""
        if self._noise is None:
            nudged = [_nudged(it, self._rounding) for it in self._inputs]
            self._noise = self._differences(_written_by(self._kernel, nudged), self._rounding)
        return self._noise

    def _differences(self, others: dict[str, Tensor], rounding: float) -> dict[str, Difference]:
        """A result whose shape depends on the configuration, as partial sums do, cannot be compared."""
        alike = (name for name, it in self._tensors.items() if name in others and others[name].shape == it.shape)
        return {name: self._difference(others[name], self._tensors[name], rounding) for name in alike}

    def _difference(self, actual: Tensor, expected: Tensor, rounding: float) -> Difference:
        if actual.dtype == expected.dtype and torch.equal(as_bits(actual), as_bits(expected)):
            return Difference()
        sums = torch.zeros(len(Difference._fields), dtype=torch.float64, device=actual.device)
        for chunks in zip(_chunks(actual), _chunks(expected), strict=True):
            ours, theirs = (it.double() for it in comparable(*chunks))
            errors, theirs = (ours - theirs).nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)
            drift = errors * theirs
            parts = self._tolerance.outliers(*chunks, rounding), errors.square(), drift, drift.square(), theirs.square()
            sums += torch.stack([it.sum().double() for it in parts])
        return Difference(*sums.tolist())


def _written_by(kernel: JITKernel, inputs: Sequence[Any]) -> dict[str, Tensor]:
    function = kernel.prim_func
    body = [stmt for launch in function.kernels for stmt in launch.body]
    params, loaded = inputs_of(function, kernel.out_idx), read(*body)
    only_stored = kernel.program.written - loaded
    run = run_kernel(
        kernel, [_poisoned(one) if it in only_stored else one for it, one in zip(params, inputs, strict=False)]
    )
    found = dict(zip((function.params[at] for at in kernel.out_idx), run.returned, strict=True))
    found |= {it: one for it, one in zip(params, run.arguments, strict=True) if it in kernel.program.written}
    first = {it.buffer: it.mode for it in reversed(accesses(*body))}
    scratch = {it.buffer for it in accesses(*body) if it.mode == "read" and first[it.buffer] == "write"}
    tensors = {it: one for it, one in found.items() if isinstance(it, Buffer) and isinstance(one, Tensor)}
    return {it.name: one for it, one in tensors.items() if it not in scratch or tensors.keys() <= scratch}


def _poisoned(value: Any) -> Any:
    def poison(span: Tensor) -> Tensor:
        return torch.full_like(span.view(torch.uint8), poison_of(span)).view(span.dtype)

    return copied_with_strides(value, poison) if isinstance(value, Tensor) else value


def _is_poison(tensor: Tensor) -> Tensor:
    if is_wide_float(tensor):
        return tensor.isnan()
    return as_bits(tensor) == int.from_bytes([poison_of(tensor)] * tensor.itemsize)


def _nudged(value: Any, rounding: float) -> Any:
    def nudge(span: Tensor) -> Tensor:
        generator = torch.Generator(span.device)  # the default one is the user's
        return torch.addcmul(span, span, torch.empty_like(span).uniform_(-2, 2, generator=generator), value=rounding)

    return copied_with_strides(value, nudge) if is_wide_float(value) else value


def is_wide_float(value: object) -> bool:
    """torch has little arithmetic on floats of 8 bits."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= _CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in torch.split(tensor, max(1, _CHUNK * len(tensor) // tensor.numel())):
            yield from _chunks(part)
