"""Turns static arguments into the keys that compiled kernels are kept under."""

import dataclasses
from collections.abc import Hashable, Mapping, Set

import numpy as np

from pytile.errors import ArgumentError


def frozen(value: object) -> object:
    """A key that keeps apart values that Python holds equal and a kernel does not, such as 1, 1.0 and True."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if kind is bool or value is None or isinstance(value, str):
        return kind, value
    if isinstance(value, (tuple, list)):
        return kind, *map(frozen, value)
    if isinstance(value, (float, np.floating)):
        return kind, float(value).hex()
    if isinstance(value, (dict, Mapping)):
        return kind, *map(frozen, value.items())
    if isinstance(value, Set):
        return kind, frozenset(map(frozen, value))
    if dataclasses.is_dataclass(value) and kind.__eq__ is not object.__eq__:
        return kind, *(frozen(getattr(value, field.name)) for field in dataclasses.fields(value))
    if not isinstance(value, Hashable):
        raise ArgumentError(
            f"a jit function is compiled once for each set of arguments, so it cannot take a {kind.__name__}",
            "pass numbers, strings, dataclasses, other hashable values, or tuples, lists, sets and dicts of them",
        )
    return kind, value
