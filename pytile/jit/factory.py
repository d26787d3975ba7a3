"""The `jit` decorator, for a function that returns a `@T.prim_func`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Set
from typing import Generic, ParamSpec, Protocol, Unpack, overload

from pytile.errors import ArgumentError, CompileError, Location
from pytile.ir.function import PrimFunc
from pytile.jit.kernel import JITKernel, OutIdx, Settings, check_settings, compile
from pytile.runtime.devices import choose_target

P = ParamSpec("P")


class JITFunction(Generic[P]):
    """Calling it gives a kernel, compiled once for each target and set of argument values."""

    def __init__(self, factory: Callable[P, PrimFunc], out_idx: OutIdx, settings: Settings) -> None:
        functools.update_wrapper(self, factory)
        self.factory, self.out_idx, self.settings = factory, out_idx, settings
        self.signature = inspect.signature(factory)
        self._by_values: dict[object, JITKernel] = {}
        self._by_spelling: dict[object, JITKernel] = {}  # spares a repeated call the binding of its arguments

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> JITKernel:
        target = choose_target(self.settings.get("target"))
        spelling = (target.name, _frozen(args), _frozen(kwargs))
        if kernel := self._by_spelling.get(spelling):
            return kernel
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = (target.name, _frozen(bound.arguments))
        if values not in self._by_values:
            # Of threads that get here together, all return the first one's kernel.
            self._by_values.setdefault(values, compile(self.get_tir(*args, **kwargs), self.out_idx, **self.settings))
        return self._by_spelling.setdefault(spelling, self._by_values[values])

    @property
    def kernels(self) -> list[JITKernel]:
        """Those that it has compiled so far."""
        return list(self._by_values.values())

    def get_tir(self, *args: P.args, **kwargs: P.kwargs) -> PrimFunc:
        function: object = self.factory(*args, **kwargs)
        if not isinstance(function, PrimFunc):
            code = inspect.unwrap(self.factory).__code__
            raise CompileError(
                f"{code.co_name} must return a @T.prim_func, but returned {type(function).__name__}",
                "define the kernel inside it, and end with `return main`",
                Location(code.co_filename, code.co_firstlineno),
            )
        return function

    def get_kernel_source(self, *args: P.args, **kwargs: P.kwargs) -> str:
        return self(*args, **kwargs).get_kernel_source()


class _Decorator(Protocol):
    def __call__(self, func: Callable[P, PrimFunc], /) -> JITFunction[P]: ...


@overload
def jit(func: Callable[P, PrimFunc], *, out_idx: OutIdx = None, **settings: Unpack[Settings]) -> JITFunction[P]: ...
@overload
def jit(*, out_idx: OutIdx = None, **settings: Unpack[Settings]) -> _Decorator: ...
def jit(
    func: Callable[P, PrimFunc] | None = None, *, out_idx: OutIdx = None, **settings: Unpack[Settings]
) -> JITFunction[P] | _Decorator:
    """Decorates a function that returns a `@T.prim_func`, so that it returns that function compiled.

    `out_idx` gives the positions of the parameters that the kernel allocates, uninitialised, and returns.
    """
    check_settings(settings)
    decorate = functools.partial(JITFunction, out_idx=out_idx, settings=settings)
    return decorate if func is None else decorate(func)


def _frozen(value: object) -> object:
    """A key that keeps apart values that Python holds equal and a kernel does not, such as 1, 1.0 and True."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple | list):
        return kind, *map(_frozen, value)
    if isinstance(value, Mapping):
        return kind, *map(_frozen, value.items())
    if isinstance(value, Set):
        return kind, frozenset(map(_frozen, value))
    if dataclasses.is_dataclass(value) and kind.__eq__ is not object.__eq__:
        return kind, *(_frozen(getattr(value, field.name)) for field in dataclasses.fields(value))
    if not isinstance(value, Hashable):
        raise ArgumentError(
            f"a jit function is compiled once for each set of arguments, so it cannot take a {kind.__name__}",
            "pass numbers, strings, dataclasses, other hashable values, or tuples, lists, sets and dicts of them",
        )
    return kind, value
