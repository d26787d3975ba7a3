"""The values of a kernel's indices, in a sample of its blocks and of its loops' iterations."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.expressions import Buffer, Expr, Var
from pytile.ir.records import record
from pytile.ir.walk import map_operands, operands
from pytile.layout.fragment import Table

MANY, FEW = 2**15, 2**6  # samples, for how often a statement runs
_UNTRACED = 2**12  # samples for each one in which every thread's addresses are worked out
USUAL_SIZE = 1 << 12  # stands in for a run-time size
_SCATTER = 2_654_435_761  # Knuth's multiplicative hash
_LARGEST_GUESS = 2**20
UNKNOWN = (LookupError, OverflowError)  # what `evaluate` raises for data, and for constants beyond int64


@record()
class Samples:
    """The executions of a statement by one block."""

    generator: np.random.Generator
    runs: Any  # how many executions each sample stands for
    uniform: Mapping[Var, Any]  # what all threads agree on and no data decides, by sample
    traced: Mapping[Var, Any]  # by [sample, thread, register, iteration of an unrolled loop]
    threads: Table  # those that take part
    guessed: frozenset[Var] = frozenset()  # these depend on data
    is_interior: bool = False  # every access to a tensor is taken to be in bounds

    @staticmethod
    def of_threads(thread: Var, numbers: Table, values: Mapping[Var, int], count: int = FEW) -> Samples:
        traced = {**values, thread: numbers.reshape(1, -1, 1, 1)}
        return Samples(np.random.default_rng(0), np.ones(count), values, traced, numbers)

    @property
    def count(self) -> float:
        return float(self.runs.mean())

    def times(self, factor: Any) -> Samples:
        return replace(self, runs=self.runs * factor)

    def drawing(self, var: Var, extent: Any) -> Samples:
        """With `var` spread evenly from 0 up to `extent`."""
        values = ((self.generator.permutation(len(self.runs)) + 0.5) / len(self.runs) * extent).astype(np.int64)
        traced = values[: max(1, len(values) // _UNTRACED)].reshape(-1, 1, 1, 1)
        return replace(self.tracing(var, traced), uniform={**self.uniform, var: values})

    def tracing(self, var: Var, values: Any) -> Samples:
        return replace(self, traced={**self.traced, var: values})

    def binding(self, var: Var, value: Expr) -> Samples:
        bound = self.tracing(var, self.guess(value))
        with suppress(*UNKNOWN):
            return replace(bound, uniform={**self.uniform, var: evaluate(value, self.uniform)})
        return bound if self.by_thread(value) is not None else replace(bound, guessed=self.guessed | {var})

    def by_thread(self, expr: Expr) -> Any | None:
        """Its traced values, unless data decides them."""
        with suppress(*UNKNOWN):
            return evaluate(expr, {var: it for var, it in self.traced.items() if var not in self.guessed})
        return None

    def is_scattered(self, index: Expr) -> bool:
        """Whether data makes it differ between threads."""
        return self.by_thread(index) is None and np.ndim(values := self.guess(index)) > 1 and values.shape[1] > 1

    def guess(self, expr: Expr) -> Any:
        """Its traced values, if what is read from different places is unrelated, as a gather's indices may be."""
        with suppress(*UNKNOWN):
            return evaluate(expr, self.traced)
        stand_ins = {operand: Var("operand", operand.dtype) for operand in operands(expr)}
        values = {var: self.guess(operand) for operand, var in stand_ins.items()}
        with suppress(*UNKNOWN):
            return evaluate(map_operands(expr, stand_ins.__getitem__), values)
        mixed: Any = 0
        for value in values.values():
            mixed = (mixed + value % _LARGEST_GUESS) * _SCATTER % _LARGEST_GUESS
        return mixed

    def only(self, mask: Any) -> Samples:
        """For the threads in which a traced condition ever holds."""
        kept = (mask & np.ones((1, len(self.threads), 1, 1), bool)).any(axis=(0, 2, 3))
        traced = {var: it[:, kept] if np.ndim(it) and it.shape[1] > 1 else it for var, it in self.traced.items()}
        return replace(self, traced=traced, threads=self.threads[kept])


def unit_steps(buffers: Iterable[Buffer]) -> dict[Var, int]:
    """A run-time stride of a last axis is most often 1."""
    return {step: 1 for it in buffers for step in (it.strides or ())[-1:] if isinstance(step, Var)}
