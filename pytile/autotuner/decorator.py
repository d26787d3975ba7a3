"""The `autotune` decorator, which goes above `jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pytile.autotuner.candidates import (
    Candidate,
    Config,
    Configs,
    checked,
    keywords,
    overridden,
    settings_for,
    tunables,
)
from pytile.autotuner.options import Options
from pytile.autotuner.search import Search
from pytile.autotuner.trials import check_inputs_can_be_made_up, get_autotune_inputs
from pytile.autotuner.winners import Winner
from pytile.errors import ArgumentError
from pytile.ir.function import PrimFunc
from pytile.jit import JITFunction, JITKernel, KernelParam
from pytile.jit.keys import frozen
from pytile.runtime import devices


@dataclass(frozen=True)
class _Choice:
    function: JITFunction[...]  # with the configuration's pass_configs
    config: Config
    winner: Winner | None  # None if the caller left nothing to tune


class TunedFunction:
    """Called like the jit function, less the tuned parameters. One that the caller does pass is fixed."""

    def __init__(
        self,
        function: JITFunction[...],
        configs: Configs | Callable[..., Configs],
        do_not_specialize: Collection[str],
        options: Options,
    ) -> None:
        if not isinstance(function, JITFunction):
            raise ArgumentError("autotune takes a jit function", "write @pytile.autotune(...) above @pytile.jit")
        if unknown := set(do_not_specialize) - function.signature.parameters.keys():
            raise ArgumentError(f"do_not_specialize names {min(unknown)!r}, which is not a parameter")
        functools.update_wrapper(self, function, updated=())
        self.function, self.options, self.do_not_specialize = function, options, do_not_specialize
        self.configs = configs if callable(configs) else list(configs)
        self._choices: dict[object, _Choice] = {}
        self._run_time_params: dict[str, KernelParam] = {}  # of an eager function, once it has been compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kernel = self.compile(*args, **kwargs)
        return kernel(*self.function.run_time_arguments(*args, **kwargs)) if self.function.is_eager else kernel

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        return self.compile(*args, **kwargs).prim_func

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The fastest kernel, with its `config`, `latency` and `ref_latency`."""
        given = self.function.signature.bind_partial(*args).arguments | kwargs
        has_inputs = self.function.is_eager and any(isinstance(value, torch.Tensor) for value in given.values())
        known = self._choices.get(self._key(given))
        choice = known or self._choose(args, kwargs, given, has_inputs)
        kernel = choice.function.compile(*args, **kwargs, **keywords(choice.config, given))
        if not known:
            if self.function.is_eager:
                self._run_time_params = {param.name: param for param in kernel.params}
            self._choices[self._key(given)] = choice
        if winner := choice.winner:
            if not (self.options.supply_prog or has_inputs or get_autotune_inputs() is not None):
                check_inputs_can_be_made_up(kernel.prim_func)  # so that an earlier call cannot hide the mistake
            kernel.config, kernel.latency, kernel.ref_latency = choice.config, winner.latency, winner.ref_latency
        return kernel

    def _key(self, given: Mapping[str, Any]) -> object:
        """Calls that agree in this share a winner."""
        target = devices.choose_target(self.function.settings.get("target"))
        gpu = devices.current_capability() and torch.cuda.current_device()
        names = sorted(given.keys() - self.do_not_specialize)
        return target.name, gpu, *((name, _static_part(given[name], self._run_time_params.get(name))) for name in names)

    def _choose(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], given: Mapping[str, Any], has_inputs: bool
    ) -> _Choice:
        function = self.function
        configs = checked(self.configs(*args, **kwargs) if callable(self.configs) else self.configs, function.signature)
        if (names := tunables(configs)) and names <= given.keys():
            return _Choice(function, {}, None)

        def variant(config: Config) -> JITFunction[...]:
            return function.with_settings(**settings_for(config, function.settings))

        def candidate(config: Config) -> Candidate:
            # A function of its own, so that the losers' kernels are not kept.
            own, completed = variant(config), kwargs | keywords(config, given)
            return Candidate(
                config, own.settings, lambda: own.get_tir(*args, **completed), lambda: own.compile(*args, **completed)
            )

        configs = overridden(configs, given)
        inputs = get_autotune_inputs()
        if inputs is None and not self.options.supply_prog and has_inputs:
            inputs = function.run_time_arguments(*args, **kwargs)
        winner = Search(function.factory, given, [candidate(config) for config in configs], self.options, inputs).run()
        return _Choice(variant(configs[winner.position]), configs[winner.position], winner)


def autotune(
    *, configs: Configs | Callable[..., Configs], do_not_specialize: Collection[str] | None = None, **options: Any
) -> Callable[[JITFunction[...]], TunedFunction]:
    """Decorates a jit function, so that it tries each configuration and uses the fastest.

    `configs` is a list of dicts of keyword arguments, or a function of the call's arguments that returns one. A change
    in a parameter named in `do_not_specialize` starts no new search. The other keywords are the fields of `Options`.
    """
    return functools.partial(
        TunedFunction, configs=configs, do_not_specialize=do_not_specialize or (), options=Options(**options)
    )


def _static_part(value: object, param: KernelParam | None) -> object:
    """What a kernel is compiled for: neither a run-time scalar's value, nor a run-time size."""
    if param and param.is_scalar():
        return None
    if not isinstance(value, torch.Tensor):
        return frozen(value)
    dynamic = [axis for axis, extent in enumerate(param.shape if param else ()) if not isinstance(extent, int)]
    return value.dtype, value.device, *(None if axis in dynamic else size for axis, size in enumerate(value.shape))
