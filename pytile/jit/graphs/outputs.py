"""A kernel's outputs, allocated as the launcher would, but from sizes that may be torch's symbols."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytile.errors import ArgumentError, located
from pytile.ir.expressions import Buffer, Expr, Var
from pytile.ir.function import PrimFunc
from pytile.ir.walk import variables
from pytile.language.core.dtypes import torch_dtype
from pytile.runtime.host_arithmetic import translate
from pytile.runtime.packing import as_stored
from pytile.runtime.signature import inputs_of, size_equations

_FLOATS = (float, torch.SymFloat)


def _divide(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) == (b >= 0) else -(-a // b)


def _on_values(function: Callable[[int, int], int]) -> Callable[[Any, Any], int]:
    """The graph is then valid only for these values of its symbols."""
    return lambda a, b: function(int(a), int(b))


def _to_integer(value: Any, bits: int) -> Any:
    if isinstance(value, _FLOATS):
        return math.trunc(value)
    return int(value) if isinstance(value, torch.SymBool) else value


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne,
    "floor_divide": operator.floordiv, "floor_modulo": operator.mod,
    "divide": _divide, "modulo": lambda a, b: a - b * _divide(a, b),
    "least": torch.sym_min, "greatest": torch.sym_max, "shift_left": operator.lshift, "shift_right": operator.rshift,
    "bit_and": _on_values(operator.and_), "bit_or": _on_values(operator.or_), "bit_xor": _on_values(operator.xor),
    "to_int": _to_integer, "to_uint": _to_integer, "to_float": lambda value, bits: torch.sym_float(value),
}  # fmt: skip


def allocate_outputs(
    function: PrimFunc, out_idx: Sequence[int], arguments: Sequence[Any], device: torch.device
) -> list[torch.Tensor]:
    sizes = _Sizes(inputs_of(function, out_idx), arguments)

    def allocate(output: Buffer) -> torch.Tensor:
        with located(output.location):
            shape, strides = [*map(sizes.of, output.shape)], [*map(sizes.of, output.pitches)]
        return torch.empty_strided(shape, strides, dtype=torch_dtype(output.dtype), device=device)

    return [allocate(as_stored(it)) for position in out_idx if isinstance(it := function.params[position], Buffer)]


def sizes_of_call(function: PrimFunc, out_idx: Sequence[int], arguments: Sequence[Any]) -> dict[Var, int]:
    """Its run-time sizes and integer scalars."""
    known = _Sizes(inputs_of(function, out_idx), arguments).known
    return {var: value for var, value in known.items() if isinstance(value, int)}


class _Sizes:
    """A call's scalars and run-time sizes. The launch checks that all the tensors agree with them."""

    def __init__(self, inputs: Sequence[Buffer | Var], arguments: Sequence[Any]) -> None:
        self.known = {param: value for param, value in zip(inputs, arguments, strict=True) if isinstance(param, Var)}
        given = (it for it in size_equations(inputs) if arguments[it.input] is not None)
        equations = sorted(given, key=lambda equation: equation.of_stride)
        while solvable := [
            it for it in equations if it.size not in self.known and variables(it.rest) <= self.known.keys()
        ]:
            first = solvable[0]
            tensor = arguments[first.input]
            actual = tensor.stride(first.axis) if first.of_stride else tensor.size(first.axis)
            self.known[first.size] = (actual * first.scale - self.of(first.rest)) // first.coefficient

    def of(self, expr: Expr) -> Any:
        return translate(expr, self)

    def constant(self, value: int | float) -> Any:
        return value

    def variable(self, var: Var) -> Any:
        if var not in self.known:
            raise ArgumentError(f"each tensor that gives the size {var.name} is None")
        return self.known[var]

    def apply(self, name: str, left: Any, right: Any) -> Any:
        return _OPERATORS[name](left, right)

    def select(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return then if condition else otherwise
