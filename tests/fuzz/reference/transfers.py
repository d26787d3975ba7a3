"""Copies by cp.async. Until the wait that ends one, its destination counts as never written."""

import ast
from typing import NamedTuple

import numpy as np

from .expressions import Evaluator, uniform
from .memory import Buffer, Mode
from .numbers import Invalid, require


class _Copy(NamedTuple):
    buffer: Buffer
    elements: np.ndarray
    values: np.ndarray
    line: int


class Transfers:
    """Those of one block, whose threads commit and wait together."""

    def __init__(self, machine: Evaluator) -> None:
        self._machine = machine
        self._groups: list[list[_Copy]] = [[]]  # the last is not yet committed

    def run(self, name: str, call: ast.Call) -> None:
        machine = self._machine
        require(machine.outer_locals is None, "it matters which thread runs an iteration")
        if name == "ptx_cp_async":
            self._start(*call.args)
            return
        require(len(machine.active) == machine.lanes, "the threads disagree on their groups")
        if name == "ptx_commit_group":
            self._groups.append([])
            return
        left = uniform(machine.value(call.args[0]))
        while len(self._groups) > left + 1:
            for buffer, elements, values, _ in self._groups.pop(0):
                require(np.isnan(buffer.data[elements]), "a race with a copy in flight")
                buffer.data[elements] = values

    def finish(self) -> None:
        for copy in (copy for group in self._groups for copy in group):
            raise Invalid("a copy is never awaited", copy.line)

    def _start(self, dst: ast.Call, src: ast.Call, count: ast.Constant, predicate: ast.expr | None = None) -> None:
        machine = self._machine
        is_wanted = machine.holds(predicate or ast.Constant(True))
        for target, source in zip(*(self._run_at(it.args[0], count.value) for it in (dst, src)), strict=True):
            values = np.zeros(len(is_wanted))
            with machine.only(machine.active[is_wanted]):
                values[is_wanted] = machine.load(source).data
            buffer, elements, _ = machine.locate(target, Mode.WRITE)
            buffer.data[elements] = np.nan
            self._groups[-1].append(_Copy(buffer, elements, values, dst.lineno))

    def _run_at(self, first: ast.Subscript, count: int) -> list[ast.Subscript]:
        buffer, (*outer, last) = self._machine.buffer(first)
        require(buffer.shape[-1] % count == 0 and self._machine.value(last).data % count == 0, "a copy is unaligned")
        keys = (ast.copy_location(ast.BinOp(last, ast.Add(), ast.Constant(step)), last) for step in range(count))
        return [ast.Subscript(first.value, ast.Tuple([*outer, key])) for key in keys]
