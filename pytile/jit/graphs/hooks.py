"""Has Dynamo trace a stand-in for a method. That costs eager launches nothing, and imports no torch."""

import importlib
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from pytile.errors import ArgumentError

Method = TypeVar("Method", bound=Callable[..., Any])


def _prepare() -> bool:
    importlib.import_module("pytile.jit.graphs.dynamo").leave_alone(_HOOKED)
    return True


def _is_traced() -> bool:
    """True only where Dynamo traces it, since that traces the stand-in below."""
    return False


vars(_prepare)["_dynamo_marked_constant"] = True  # Dynamo runs it, as under torch.compiler.assume_constant_result
vars(_is_traced)["_torchdynamo_inline"] = lambda: _prepare()


def _call(*args: Any, **kwargs: Any) -> Any:
    if not _is_traced():  # after a graph break, Dynamo takes this for the method, and drops its `self`
        raise ArgumentError("torch.compile has lost the object of this `.__call__(...)`", "call the object itself")
    from pytile.jit.graphs import dynamo

    return dynamo.call(args[0], True, args[1:], kwargs)


_HOOKED: list[Callable[..., Any]] = [_call]


def known_to_dynamo(method: Method) -> Method:
    """For `__call__` or `compile`."""
    if method.__name__ == "compile":
        return _wrapped(method, "kernel_of")
    _HOOKED.append(method)
    vars(method)["_torchdynamo_inline"] = _call  # a wrapper would slow each launch
    return method


def constant_to_dynamo(method: Method) -> Method:
    """It runs once, while Dynamo traces. Its result must depend only on which object it is, and on its arguments."""
    return _wrapped(method, "constant")


def refused_by_dynamo(function: Method) -> Method:
    """It is a graph break that says so, where Dynamo would fail somewhere inside the compiler."""
    return _wrapped(function, "refuse")


def _wrapped(function: Method, stand_in: str) -> Method:
    """`stand_in` names a function of dynamo.py."""
    name = function.__qualname__

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _is_traced():
            return function(*args, **kwargs)
        from pytile.jit.graphs import dynamo

        return getattr(dynamo, stand_in)(name, args, kwargs)

    _HOOKED.append(wrapper)
    return cast(Method, wrapper)
