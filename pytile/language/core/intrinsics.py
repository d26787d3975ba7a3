"""What the intrinsics share: calls with effects, and notes that last as long as the kernel being traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from pytile.ir.dtypes import DType
from pytile.ir.statements import Invoke
from pytile.language.core.trace import KernelDraft, current
from pytile.language.core.values import Value

Notes = TypeVar("Notes")


class PerKernel(Generic[Notes]):
    """Calling one gives the notes of the kernel being traced, which are made on first use."""

    def __init__(self, make: Callable[[], Notes]) -> None:
        self._make = make
        self._notes: WeakKeyDictionary[KernelDraft, Notes] = WeakKeyDictionary()

    def __call__(self) -> Notes:
        draft = current().require_kernel()
        if draft not in self._notes:
            self._notes[draft] = self._make()
        return self._notes[draft]


def result_of(call: Invoke, dtype: DType, default_name: str) -> Value:
    """Makes the call here, once."""
    result = current().variable(default_name, dtype)
    current().emit(replace(call, result=result))
    return Value(result)


def thread_number() -> Value:
    """This thread's place in its block, with x fastest."""
    return Value(current().require_kernel().thread)
