"""Inlines a score_mod and a mask_mod where a kernel holds its scores."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import pytile.language as T
from pytile.ops.kernels.tensors import elements
from pytile.ops.mods.graph import INPUTS, Mods
from pytile.ops.mods.operations import OPERATIONS


def captured_tensors(mods: Mods, with_gradients: bool = False) -> list[Any]:
    """Their annotations. The gradients follow them, as float32 sums."""
    shapes = [[T.dynamic(f"captured_{n}_size_{axis}") for axis in range(it.rank)] for n, it in enumerate(mods.tensors)]
    pairs = list(zip(shapes, mods.tensors, strict=True))
    values = [elements(f"captured_{n}", shape or (1,), it.dtype) for n, (shape, it) in enumerate(pairs)]
    sums = [
        elements(f"gradient_{n}", shape or (1,), "float32") for n, (shape, it) in enumerate(pairs) if it.has_gradient
    ]
    return values + sums * with_gradients


@T.macro
def _named(expression: Any) -> Any:
    shared = expression
    return shared


class Scoring:
    """For one head of one sequence. The functions see a query at its position plus `past`."""

    def __init__(self, mods: Mods, Tensors: Sequence[Any], scale: Any, batch: Any, head: Any, past: Any = 0) -> None:
        self.mods, self.Tensors, self.scale, self.batch, self.head, self.past = mods, Tensors, scale, batch, head, past
        self._users = Counter(operand for node in mods.nodes for operand in node.operands)

    @staticmethod
    def softmax_scale(mods: Mods, scale: Any) -> Any:
        """A score_mod takes scaled scores, which leaves no scale to the softmax."""
        return scale if mods.score is None else 1.0

    def modified(self, score: Any, query: Any, key: Any) -> Any:
        return self.at(score, query, key)(self.mods.score)

    def slope(self, score: Any, query: Any, key: Any) -> Any:
        return 1.0 if self.mods.slope is None else self.at(score, query, key)(self.mods.slope)

    def sees(self, query: Any, key: Any) -> Any:
        return self.at(0.0, query, key)(self.mods.mask)

    def at(self, score: Any, query: Any, key: Any) -> Callable[[Any], Any]:
        """Gives the value of a node for one score, and computes each once."""
        inputs = dict(zip(INPUTS, (score * self.scale, self.batch, self.head, query + self.past, key), strict=True))

        @cache
        def value(number: int) -> Any:
            op, dtype, operands, constant = self.mods.nodes[number]
            values = [value(it) for it in operands]
            if op == "pow":
                values += [
                    it.value if it.op == "constant" else None for it in map(self.mods.nodes.__getitem__, operands)
                ]
            if op == "load":
                result = self.Tensors[constant][self._element(constant, values)]
            elif op in OPERATIONS:
                result = OPERATIONS[op](*values)
            else:
                result = constant if op == "constant" else values[0] if op == "cast" else inputs[op]
            is_shared = operands and (self._users[number] > 1 or op == "load")
            return _named(T.cast(result, dtype)) if is_shared else T.cast(result, dtype)

        return value

    def add_gradients(self, value: Callable[[Any], Any], gradient: Any) -> None:
        """To the captured elements, from the gradient of one modified score."""
        tensors = self.mods.tensors
        for load, slope in self.mods.load_slopes:
            _, _, indices, tensor = self.mods.nodes[load]
            Sum = self.Tensors[len(tensors) + sum(it.has_gradient for it in tensors[:tensor])]
            T.atomic_add(Sum[self._element(tensor, list(map(value, indices)))], gradient * value(slope))

    def _element(self, tensor: int, indices: Sequence[Any]) -> tuple[Any, ...]:
        """As in torch, a negative index counts from the end."""
        pairs = zip(indices, self.Tensors[tensor].shape, strict=False)
        return tuple(T.if_then_else(index < 0, index + size, index) for index, size in pairs) or (0,)
