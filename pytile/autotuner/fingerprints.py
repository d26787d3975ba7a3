"""Digests of IR. They are the same in every process and wherever in a file a kernel stands, within one release."""

import dataclasses
import hashlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from pytile.errors import Location


def fingerprint(node: object) -> str:
    return _Fingerprints().of(node)


class _Fingerprints:
    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}  # holding the node keeps its id from being reused
        self._identities = 0

    def of(self, node: object) -> str:
        if id(node) not in self._known:
            self._known[id(node)] = node, hashlib.sha256(repr(self._content(node)).encode()).hexdigest()
        return self._known[id(node)][1]

    def _content(self, node: Any) -> object:
        kind = type(node)
        if isinstance(node, Location):
            return None
        if dataclasses.is_dataclass(kind):
            parts = [kind.__name__, *(self.of(getattr(node, field.name)) for field in dataclasses.fields(kind))]
            if kind.__eq__ is object.__eq__:  # two variables of one name are still two variables
                self._identities += 1
                parts.append(str(self._identities))
            return parts
        if isinstance(node, tuple | list):
            return [self.of(item) for item in node]
        if isinstance(node, Mapping):
            return [self.of(item) for item in node.items()]
        if isinstance(node, Set):
            return sorted(self.of(item) for item in node)
        if isinstance(node, np.ndarray):
            return node.shape, node.dtype, node.tobytes()
        return node
