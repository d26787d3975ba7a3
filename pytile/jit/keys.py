"""Static arguments: the keys that compiled kernels are kept under, and the copies that they are traced with."""

import copy
import threading
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Set
from decimal import Decimal
from types import FunctionType
from typing import Any

import numpy as np

from pytile.errors import ArgumentError
from pytile.jit.torch_symbols import is_symbol, specialized
from pytile.language.core.values import Value
from pytile.language.frontend.objects import fields_of, is_library_class
from pytile.language.storage.parameters import Tensor


class _Inside(threading.local):
    def __init__(self) -> None:
        self.owners: list[int] = []  # whose fields are being frozen, since one may lead back to its owner


_INSIDE = _Inside()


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
    if _is_record(value):
        return kind, *_frozen_fields(value)
    if isinstance(value, (dict, Mapping)):
        return kind, *map(frozen, value), *map(frozen, value.values())
    if isinstance(value, Set):
        return kind, frozenset(map(frozen, value))
    if isinstance(value, Value):
        return Value, value.spelled
    if isinstance(value, Tensor):
        return kind, frozen([value.shape, value.strides, value.dtype])
    if isinstance(value, (complex, np.complexfloating, Decimal, range)):
        return kind, repr(value)
    if is_symbol(value):
        return frozen(copied(value))
    if not isinstance(value, Hashable):
        raise ArgumentError(
            f"a jit function is compiled once for each set of arguments, so it cannot take a {kind.__name__}",
            "pass numbers, strings, dataclasses, other hashable values, or tuples, lists, sets and dicts of them",
        )
    if type(kind.__eq__) is FunctionType and not is_library_class(kind):  # which may overlook what a kernel reads
        return kind, value, *_frozen_fields(value)
    return kind, value


def _is_record(value: object) -> bool:
    """Whether it is a dataclass that compares by value."""
    kind = type(value)
    return hasattr(kind, "__dataclass_fields__") and kind.__eq__ is not object.__eq__


def _frozen_fields(owner: object) -> list[object]:
    """One that is not declared need not be hashable."""
    if id(owner) in (owners := _INSIDE.owners):
        return [owners.index(id(owner))]
    key: list[object] = []
    owners.append(id(owner))
    try:
        for name, value in fields_of(owner).items():
            try:
                key += name, frozen(value)
            except ArgumentError:
                if name in getattr(owner, "__dataclass_fields__", ()):
                    raise
                key += name, id(value)
    finally:
        owners.pop()
    return key


def copied(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """Shares nothing that its key holds by value and that can change. Other objects are the caller's own."""
    if is_symbol(value):
        return specialized(value)
    if isinstance(value, tuple):
        items = [copied(item, inside) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else _tuple_of(type(value), items)
    if isinstance(value, list | set | deque | dict):
        result: Any = copy.copy(value)
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            result[key] = copied(result[key], inside)
        return result
    if _is_record(value) and id(value) not in inside:
        inside += (id(value),)
        changes = {name: new for name, old in fields_of(value).items() if (new := copied(old, inside)) is not old}
        if changes or not value.__dataclass_params__.frozen:
            value = copy.copy(value)
            for name, new in changes.items():
                object.__setattr__(value, name, new)
    return value


def _tuple_of(kind: type[tuple[Any, ...]], items: list[Any]) -> tuple[Any, ...]:
    try:
        return tuple.__new__(kind, items)  # its own constructor may take anything
    except TypeError:  # a class written in C, such as torch.Size
        return kind(items)


def shared(value: Any, inside: tuple[int, ...] = ()) -> Iterator[object]:
    """The objects in it whose state its key does not hold, and its classes."""
    if isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, tuple | list | set | frozenset):
        parts = list(value)
    elif _is_record(value):
        parts = [] if id(value) in inside else list(fields_of(value).values())
    else:
        if not isinstance(value, int | float | str | bytes | None) or not is_library_class(type(value)):
            yield value
        return
    if not is_library_class(type(value)):
        yield type(value)
    for part in parts:
        yield from shared(part, (*inside, id(value)))
