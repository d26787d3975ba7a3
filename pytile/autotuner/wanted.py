"""The parameters that `autotune` is to tune with no list of configurations."""

import inspect
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any, Self, cast

from pytile.autotuner.options import OPTIONS
from pytile.errors import ArgumentError
from pytile.jit import JITFunction

_MOST_VALUES = 1024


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
                values |= part
            else:
                raise ArgumentError(f"autotune takes names, not {part!r}", "pass a list of dicts as configs=")
        return cls(values, is_inferred=not values)

    def checked(self, function: JITFunction[...]) -> "Wanted":
        """With each parameter's values in a list."""
        parameters = function.signature.parameters
        takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
        if not takes_any and (unknown := self.values.keys() - {*parameters, "pass_configs"}):
            raise ArgumentError(
                f"{min(unknown)!r} is neither a parameter of {function.__qualname__} nor an option of autotune",
                f"its parameters are {', '.join(parameters)}. The options are {', '.join(OPTIONS)}",
            )
        if run_time := self.values.keys() & parameters.keys() - function.static_signature.parameters.keys():
            raise ArgumentError(
                f"{min(run_time)} is passed at run time, so it cannot be tuned", "name a tile parameter"
            )
        if self.values.get("pass_configs", ()) is None:
            raise ArgumentError(
                "no values can be made up for pass_configs", "give them, as in pass_configs=[{}, {...}]"
            )
        return Wanted(
            {name: None if it is None else _listed(name, it) for name, it in self.values.items()}, self.is_inferred
        )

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
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    found = list(islice(cast(Iterable[Any], values), _MOST_VALUES + 1)) if is_list else []
    if not 0 < len(found) <= _MOST_VALUES:
        raise ArgumentError(
            f"{name} needs a list of 1 to {_MOST_VALUES} values, not {reprlib.repr(values)}",
            f"write {name}=[...], or autotune({name!r}) to have them made up. To fix its value, pass it in the call",
        )
    return [it for position, it in enumerate(found) if it not in found[:position]]


def _by_type(parameter: inspect.Parameter | None) -> Sequence[Any] | None:
    if parameter and (isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")):
        return False, True
    return list(type(parameter.default)) if parameter and isinstance(parameter.default, Enum) else None
