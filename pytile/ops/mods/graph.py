"""The traced functions, as one graph of scalar operations. As JSON, it is an argument of the operators."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

INPUTS = ("score", "batch", "head", "query", "key")  # the first nodes


class Node(NamedTuple):
    op: str  # an input, "constant", "load", "cast", or the name of an ATen operation
    dtype: str
    operands: tuple[int, ...] = ()  # earlier nodes; those of a load are its indices
    value: Any = None  # a constant's, or the number of the tensor that a load reads


class Captured(NamedTuple):
    rank: int
    dtype: str
    has_gradient: bool


class Mods(NamedTuple):
    """Its integers are positions in `nodes`."""

    nodes: tuple[Node, ...] = ()
    tensors: tuple[Captured, ...] = ()
    score: int | None = None
    mask: int | None = None
    slope: int | None = None  # the new score's derivative by the old, unless that is 1
    load_slopes: tuple[tuple[int, int], ...] = ()  # each load that gets a gradient, and the derivative by it

    @property
    def text(self) -> str:
        return json.dumps(self)


@lru_cache(maxsize=256)
def parsed(text: str | None) -> Mods:
    if text is None:
        return Mods()
    nodes, tensors, score, mask, slope, load_slopes = json.loads(text)
    nodes = (Node(op, dtype, tuple(operands), value) for op, dtype, operands, value in nodes)
    return Mods(
        tuple(nodes), tuple(Captured(*it) for it in tensors), score, mask, slope, tuple(map(tuple, load_slopes))
    )
