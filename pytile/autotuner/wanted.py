"""The parameters that `autotune` is to tune with no list of configurations."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

from pytile.autotuner.options import Options
from pytile.errors import ArgumentError
from pytile.jit import JITFunction


@dataclass(frozen=True)
class Wanted:
    values: Mapping[str, Sequence[Any] | None]  # None where they are to be made up
    is_inferred: bool = False  # the author named none

    @classmethod
    def given(cls, positional: Iterable[object], keywords: Mapping[str, Any]) -> Self:
        values: dict[str, Sequence[Any] | None] = {}
        for part in (*positional, keywords):
            if isinstance(part, str):
                values[part] = None
            elif isinstance(part, Mapping):
                values |= {name: _listed(name, it) for name, it in part.items()}
            else:
                raise ArgumentError(f"autotune takes names, not {part!r}", "pass a list of dicts as configs=")
        return cls(values, is_inferred=not values)

    def check(self, function: JITFunction[...], options: Options) -> None:
        parameters = function.signature.parameters
        takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
        if not takes_any and (unknown := self.values.keys() - {*parameters, "pass_configs"}):
            raise ArgumentError(
                f"{min(unknown)!r} is neither a parameter of {function.__qualname__} nor an option of autotune",
                f"choose from {', '.join(parameters)}",
            )
        for name in (name for name, it in vars(options).items() if isinstance(it, list | tuple | range)):
            raise ArgumentError(f"{name} is an option of autotune", f"to tune it, write autotune({{{name!r}: [...]}})")

    def for_call(self, function: JITFunction[...], fixed: Collection[str], given: Collection[str]) -> "Wanted":
        """Less those that the caller has fixed, and with all the values of each flag and enum."""
        parameters = function.signature.parameters
        if not self.is_inferred:
            values = {name: it or _by_type(parameters.get(name)) for name, it in self.values.items()}
            return Wanted({name: it for name, it in values.items() if name not in fixed})
        static = (parameters[name] for name in function.static_signature.parameters if name in parameters)
        left_out = (it for it in static if it.name not in given and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD))
        return Wanted({it.name: None for it in left_out if it.default is it.empty or type(it.default) is int}, True)


def _listed(name: str, values: object) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (found := list(values)):
        raise ArgumentError(
            f"{name} is no option of autotune, and {values!r} is no list of values", f"to tune it, write {name}=[...]"
        )
    return [it for position, it in enumerate(found) if it not in found[:position]]


def _by_type(parameter: inspect.Parameter | None) -> Sequence[Any] | None:
    if parameter and (isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")):
        return False, True
    return list(type(parameter.default)) if parameter and isinstance(parameter.default, Enum) else None
