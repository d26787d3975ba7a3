"""What a call does when the launcher finds that its tensors share memory, which the passes assume they do not."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from pytile.emit.program import Program
from pytile.errors import ArgumentError, warn_slow
from pytile.ir.effects import accesses
from pytile.ir.expressions import Buffer, Var
from pytile.ir.function import PrimFunc

Kernel = Callable[..., Any]
# Takes pairs of an input and an output that are one tensor. Gives a kernel that needs no copy of some of those inputs.
InPlace = Callable[[tuple[tuple[Buffer, Buffer], ...]], Kernel | None]


class Separator:
    """Sees that each input that shares memory with a written tensor is read as it was before the call."""

    def __init__(self, program: Program, inputs: Sequence[Buffer | Var], in_place: InPlace) -> None:
        self._function, self._written, self._inputs = program.function, program.written, inputs
        self._in_place = cache(in_place)
        self._warned: set[int] = set()

    def __call__(self, arguments: tuple[Any, ...], pairs: Sequence[tuple[int, int]]) -> tuple[Any, ...] | Kernel:
        """Takes the positions of tensors that overlap.

        Gives another kernel to call, or the arguments with copies, or `arguments` itself if nothing needs a copy.
        """
        copied: dict[int, int] = {}
        for first, second in pairs:
            a, b = self._inputs[first], self._inputs[second]
            if first == second:
                self._refuse_unless_atomic(a, arguments[first])
                continue
            if {a, b} <= self._written:
                raise ArgumentError(
                    f"{a.name} and {b.name} overlap in memory, and the kernel may write both",
                    f"pass separate tensors, or {_annotation(a, b)}",
                    self._function.location,
                )
            copied |= {second: first} if a in self._written else {first: second}
        same = (pair for pair in copied.items() if _is_same_memory(*(arguments[at] for at in pair)))
        tensors = tuple((self._inputs[read], self._inputs[written]) for read, written in same)
        if tensors and (kernel := self._in_place(tensors)):
            return kernel
        for position in copied.keys() - self._warned:
            self._warned.add(position)
            read, written = self._inputs[position], self._inputs[copied[position]]
            warn_slow(
                f"{read.name} overlaps {written.name}, which may be written, so the call copies {read.name} first. "
                f"To skip that, {_annotation(read, written)}",
                self._function.location,
            )
        return (
            tuple(copied_with_strides(it) if at in copied else it for at, it in enumerate(arguments))
            if copied
            else arguments
        )

    def _refuse_unless_atomic(self, param: Buffer | Var, tensor: torch.Tensor) -> None:
        if needs_elements_apart(param, self._function):
            raise ArgumentError(
                f"the kernel writes {param.name}, whose elements share memory: its strides are {tensor.stride()}",
                f"pass {param.name}.contiguous(), or update it only by atomics",
                self._function.location,
            )


def _is_same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (a.data_ptr(), a.dtype, a.shape, a.stride()) == (b.data_ptr(), b.dtype, b.shape, b.stride())


@lru_cache(maxsize=64)
def needs_elements_apart(tensor: Buffer | Var, function: PrimFunc) -> bool:
    """Loads and atomics are right even where elements share memory."""
    stores = (it for kernel in function.kernels for it in accesses(*kernel.body) if it.mode == "write")
    return tensor not in function.may_overlap and any(it.buffer is tensor for it in stores)


def _annotation(a: Buffer | Var, b: Buffer | Var) -> str:
    return f"write T.annotate_restrict_buffers({a.name}, {b.name}) if the kernel is right in place"


def copied_with_strides(
    tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone
) -> torch.Tensor:
    """The kernel may have fixed the strides. `change` makes the copy of all that the tensor spans."""
    return change(tensor.detach().as_strided((elements_spanned(tensor),), (1,))).as_strided(
        tensor.shape, tensor.stride()
    )


def elements_spanned(tensor: torch.Tensor) -> int:
    """From its first to its last in memory."""
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return span if tensor.numel() else 0
