"""From configurations to the kernels that they stand for."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pytile.analysis.coverage import Sizes
from pytile.autotuner.keys import described
from pytile.errors import ArgumentError
from pytile.ir.expressions import Buffer, Var
from pytile.ir.function import PrimFunc
from pytile.jit.graphs.outputs import sizes_of_call
from pytile.jit.kernel import JITKernel, OutIdx, Settings, output_positions
from pytile.runtime.signature import inputs_of

Config = dict[str, Any]
Configs = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Candidate:
    config: Config
    settings: Settings
    out_idx: OutIdx
    trace: Callable[[], PrimFunc]
    compile: Callable[[], JITKernel]

    def inputs_of(self, function: PrimFunc) -> list[Buffer | Var]:
        return inputs_of(function, output_positions(function, self.out_idx))

    def sizes_in(self, function: PrimFunc, inputs: Sequence[Any]) -> Sizes:
        """None are known of inputs that do not suit it. The launch will say what is wrong with those."""
        with suppress(ValueError, IndexError, AttributeError):
            found = sizes_of_call(function, output_positions(function, self.out_idx), inputs)
            return {var.name: size for var, size in found.items()}
        return {}


@dataclass(frozen=True)
class Call:
    """What is to be tuned."""

    function: Callable[..., object]
    arguments: Mapping[str, Any]
    candidate: Callable[[Config], Candidate]
    inputs: Sequence[Any] | None  # the kernels' own arguments. Without any, they come from the options
    has_real_inputs: bool = True  # they do not stand for fake tensors

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "the kernel")

    @property
    def defaults(self) -> Config:
        parameters = inspect.signature(self.function).parameters.values()
        return {it.name: it.default for it in parameters if it.default is not it.empty}

    def is_default(self, config: Config) -> bool:
        """Whether the author's own call, with nothing tuned, gives this kernel."""
        defaults, values = self.defaults, keywords(config, self.arguments)
        return all(name in defaults and described(defaults[name]) == described(it) for name, it in values.items())


def checked(configs: Configs, signature: inspect.Signature) -> list[Config]:
    result = list(configs)
    if not result or not all(isinstance(config, Mapping) for config in result):
        raise ArgumentError("configs must be a list of one or more dicts", 'as in [{"block": 64}, {"block": 128}]')
    parameters = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_any and (unknown := tunables(result) - parameters.keys()):
        raise ArgumentError(
            f"a configuration sets {min(unknown)!r}, which is not a parameter",
            f"choose from {', '.join([*parameters, 'pass_configs'])}",
        )
    return [dict(config) for config in result]


def tunables(configs: Configs) -> set[str]:
    return {name for config in configs for name in keywords(config)}


def keywords(config: Mapping[str, Any], fixed: Collection[str] = ()) -> Config:
    """What a configuration passes to the function, beside the arguments that the caller has fixed."""
    return {name: value for name, value in config.items() if name != "pass_configs" and name not in fixed}


def overridden(configs: list[Config], fixed: Mapping[str, Any]) -> list[Config]:
    """The distinct configurations that remain once the caller's values override each one's."""
    chosen = {name: fixed[name] for name in sorted(tunables(configs) & fixed.keys())}
    distinct: list[Config] = []
    for config in configs:
        if config | chosen not in distinct:
            distinct.append(config | chosen)
    return distinct


def settings_for(config: Config, settings: Settings) -> Settings:
    pass_configs = {**(settings.get("pass_configs") or {}), **(config.get("pass_configs") or {})}
    return {**settings, "pass_configs": pass_configs}
