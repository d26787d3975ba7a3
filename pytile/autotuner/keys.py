"""Names a search by what its author wrote and passed, so that every release gives it the same name.

Nothing here may depend on the IR or on how pytile prints its objects: a change of name strands the stored winners.
"""

import dis
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch


def key(function: Callable[..., object], *circumstances: object) -> str:
    subject = described([function, _captured(function), circumstances])
    return hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()


def described(value: Any) -> Any:
    """As JSON holds it."""
    match value:
        case Enum():
            return value.value if isinstance(value, str) else value.name
        case None | int() | str():
            return value
        case float():
            return str(value)  # a NaN would not equal itself
        case tuple() | list():
            return [described(item) for item in value]
        case Set():
            return sorted(map(described, value), key=str)
        case Mapping():
            return {str(described(name)): described(item) for name, item in value.items()}
        case torch.Tensor():
            return described([value.shape, value.stride(), value.dtype])
        case partial():
            return described([value.func, value.args, value.keywords])
        case ModuleType():
            return None
    if str(getattr(value, "__module__", "")).partition(".")[0] == "pytile":
        return getattr(value, "__name__", None)
    with suppress(OSError, TypeError):  # it is no function or class, or its source is not at hand
        return inspect.getsource(value)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _captured(function: Callable[..., object]) -> dict[str, object]:
    """The values of the outer names that it uses, though not of those that its helpers use."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return {}
    code, module = function.__code__, function.__globals__
    values = {name: module[name] for name in _global_names(code) if name in module}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not bound yet
            values[name] = cell.cell_contents
    return values


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
