"""The `autotune` decorator, which goes above `jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast, overload
from weakref import WeakSet

import torch
from torch._subclasses.fake_tensor import is_fake

from pytile.analysis.coverage import coverage
from pytile.analysis.spans import spans
from pytile.autotuner.candidates import (
    Call,
    Candidate,
    Config,
    Configs,
    checked,
    keywords,
    overridden,
    settings_for,
    tunables,
)
from pytile.autotuner.listed import ListedSearch
from pytile.autotuner.options import OPTIONS, Options
from pytile.autotuner.trials import check_inputs_can_be_made_up, get_autotune_inputs
from pytile.autotuner.wanted import Wanted
from pytile.autotuner.winners import Winner
from pytile.errors import ArgumentError
from pytile.ir.function import PrimFunc
from pytile.jit import JITFunction, JITKernel, KernelParam
from pytile.jit.graphs.hooks import known_to_dynamo
from pytile.jit.graphs.tracers import example, is_tracing, outside_the_trace
from pytile.jit.keys import frozen
from pytile.jit.pickling import is_found_by_name, portable
from pytile.jit.symbols import renumbered
from pytile.runtime import devices

if TYPE_CHECKING:
    from pytile.autotuner.guided import GuidedSearch
    from pytile.jit.decorator import Jitted

Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class _Choice:
    function: JITFunction[...]  # with the configuration's pass_configs
    config: Config
    winner: Winner | None  # None if the caller left nothing to tune
    tuned_on: PrimFunc | None = None  # if it may serve other sizes than it was checked at
    fitting: WeakSet[JITKernel] = field(default_factory=WeakSet)


class TunedFunction(Generic[Result]):
    """Called like the jit function, less the tuned parameters. One that the caller does pass is fixed."""

    __qualname__: str

    def __init__(
        self,
        function: JITFunction[...],
        configs: Configs | Callable[..., Configs] | Wanted,
        do_not_specialize: Collection[str],
        options: Options,
    ) -> None:
        if not isinstance(function, JITFunction):
            raise ArgumentError("autotune takes a jit function", "write @pytile.autotune(...) above @pytile.jit")
        do_not_specialize = [do_not_specialize] if isinstance(do_not_specialize, str) else do_not_specialize
        if unknown := set(do_not_specialize) - function.signature.parameters.keys():
            raise ArgumentError(f"do_not_specialize names {min(unknown)!r}, which is not a parameter")
        functools.update_wrapper(self, function, updated=())
        self.function, self.options, self.do_not_specialize = function, options, do_not_specialize
        configs = configs.checked(function) if isinstance(configs, Wanted) else configs
        self.configs = configs if isinstance(configs, Wanted) or callable(configs) else list(configs)
        parameters = function.signature.parameters.values()
        self._positional = [it.name for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
        self._tuner_cache: dict[object, _Choice] = {}  # programs clear it by this name, which is TileLang's
        self._misfits: dict[object, _Choice] = {}
        self._run_time_params: dict[str, KernelParam] = {}  # of an eager function, once it has been compiled

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it has one, as a function is. Its winners are left behind, to be found on disk."""
        if is_found_by_name(self):
            return self.__qualname__
        state = self.function, self.configs, self.do_not_specialize, vars(self.options)
        return object.__new__, (type(self),), portable(state)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, configs, do_not_specialize, options = state
        TunedFunction.__init__(self, function, configs, do_not_specialize, Options(**options))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @known_to_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        is_launch = not kwargs.pop("__return_kernel", False) and self.function.is_eager  # TileLang's `.compile`
        kernel = self.compile(*args, **kwargs)
        return cast(Result, kernel(*self.function.run_time_arguments(*args, **kwargs)) if is_launch else kernel)

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        return self.compile(*args, **kwargs).prim_func

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    @known_to_dynamo
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The fastest kernel, with its `config`, `latency` and `ref_latency`."""
        if not is_tracing():
            return self._tune(args, kwargs)[1]
        function, args, kwargs = self.tuned_call(*args, **kwargs)
        return function.compile(*args, **kwargs)

    def tuned_call(self, *args: Any, **kwargs: Any) -> tuple[JITFunction[...], tuple[Any, ...], dict[str, Any]]:
        """The winner's call of the jit function, while torch traces. A search makes up data for fake tensors."""
        are_real = not any(map(is_fake, (*args, *kwargs.values())))
        with outside_the_trace():
            choice, _ = self._tune(example(args), {name: example(value) for name, value in kwargs.items()}, are_real)
        fixed = self._fixed(self._given(args, kwargs))
        return choice.function, *self._completed(args, kwargs, keywords(choice.config, fixed))

    def _given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) <= len(self._positional):
            return dict(zip(self._positional, args, strict=False)) | kwargs
        return self.function.signature.bind_partial(*args).arguments | kwargs

    def _tune(self, args: tuple[Any, ...], kwargs: dict[str, Any], are_real: bool = True) -> tuple[_Choice, JITKernel]:
        given = self._given(args, kwargs)
        has_inputs = self.function.is_eager and any(isinstance(value, torch.Tensor) for value in given.values())
        # A call that the shared winner does not fit has a winner of its own.
        table, free = self._tuner_cache, self.do_not_specialize
        choice = (self._misfits and self._misfits.get(self._key(given, ()))) or table.get(self._key(given, free))
        kernel = None
        if choice:
            try:
                kernel = self._compile(choice, args, kwargs, given)
            except Exception as error:
                if isinstance(error, ArgumentError) or not choice.winner:
                    raise
            if kernel and choice.tuned_on and kernel not in choice.fitting:
                call = self._call(args, kwargs, has_inputs, are_real)
                kernel = kernel if self._fits(choice, kernel.prim_func, call) else None
            if not kernel:
                table, free, kernel = self._misfits, (), None
        if not (choice and kernel):
            choice = self._choose(args, kwargs, self._call(args, kwargs, has_inputs, are_real))
            kernel = self._compile(choice, args, kwargs, given)
            if self.function.is_eager:
                self._run_time_params = {param.name: param for param in kernel.params}
            table[self._key(given, free)] = choice
        if choice.tuned_on:
            choice.fitting.add(kernel)
        if winner := choice.winner:
            if not (self.options.supply_prog or has_inputs or get_autotune_inputs() is not None):
                check_inputs_can_be_made_up(kernel.prim_func)  # so that an earlier call cannot hide the mistake
            kernel.update_tuner_result(winner.latency, choice.config, winner.ref_latency)
        return choice, kernel

    def _compile(
        self, choice: _Choice, args: tuple[Any, ...], kwargs: dict[str, Any], given: Mapping[str, Any]
    ) -> JITKernel:
        args, kwargs = self._completed(args, kwargs, keywords(choice.config, self._fixed(given)))
        return choice.function.compile(*args, **kwargs)

    def _fixed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A value for a parameter in `do_not_specialize` only completes the call: a configuration replaces it."""
        return {name: value for name, value in given.items() if name not in self.do_not_specialize}

    def _completed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], values: Config
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call with `values` added, or in place of the caller's."""
        named = [values.pop(name, value) for name, value in zip(self._positional, args, strict=False)]
        return (*named, *args[len(named) :]), kwargs | values

    def _key(self, given: Mapping[str, Any], free: Collection[str]) -> object:
        """Calls that agree in this share a winner."""
        target = devices.choose_target(self.function.settings.get("target"))
        gpu = devices.current_capability() and torch.cuda.current_device()
        names = sorted(given.keys() - free)
        return target.name, gpu, *((name, _static_part(given[name], self._run_time_params.get(name))) for name in names)

    def _variant(self, config: Config) -> JITFunction[...]:
        return self.function.with_settings(**settings_for(config, self.function.settings))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], has_inputs: bool, are_real: bool) -> Call:
        given = self._given(args, kwargs)

        def candidate(config: Config) -> Candidate:
            # A function of its own, so that the losers' kernels are not kept.
            own = self._variant(config)
            positional, named = self._completed(args, kwargs, keywords(config, self._fixed(given)))
            trace = functools.partial(own.get_tir, *positional, **named)
            build = functools.partial(own.compile, *positional, **named)
            return Candidate(config, own.settings, own.out_idx, trace, build)

        call = Call(self.function.factory, given, candidate, get_autotune_inputs())
        if call.inputs is None and not self.options.supply_prog and has_inputs:
            return replace(call, inputs=self.function.run_time_arguments(*args, **kwargs), has_real_inputs=are_real)
        return call

    def _guided(self, call: Call, wanted: Wanted) -> GuidedSearch:
        from pytile.autotuner.guided import GuidedSearch  # it brings in every pass

        return GuidedSearch(call, self.options, wanted)

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any], call: Call) -> _Choice:
        function, fixed = self.function, self._fixed(call.arguments)
        if isinstance(self.configs, Wanted):
            wanted = self.configs.for_call(function, fixed, call.arguments)
            winner = self._guided(call, wanted).run() if wanted.values else None
        else:
            configs = self.configs(*args, **kwargs) if callable(self.configs) else self.configs
            names = tunables(configs := checked(configs, function.signature))
            is_fixed = names and names <= fixed.keys()
            winner = None if is_fixed else ListedSearch(call, self.options, overridden(configs, fixed)).run()
        if not winner:
            return _Choice(function, {}, None)
        tuned_on = call.candidate(winner.config).trace() if self.do_not_specialize else None
        return _Choice(self._variant(winner.config), winner.config, winner, tuned_on)

    def _fits(self, choice: _Choice, function: PrimFunc, call: Call) -> bool:
        """Whether a winner's tiles still span, cover and divide all that they did, and it matches any reference."""
        assert choice.tuned_on and choice.winner
        found = spans(function)
        if any(it.is_whole and not found.get(path, it).is_whole for path, it in spans(choice.tuned_on).items()):
            return False
        if not isinstance(self.configs, Wanted):
            return True
        now, then = coverage(function, {}), coverage(choice.tuned_on, {})
        is_covered = now.short <= then.short and now.ragged <= then.ragged and now.overrun <= then.overrun
        return is_covered and (
            not self.options.reference or self._guided(call, self.configs).still_works(choice.winner)
        )


@overload
def autotune(function: Jitted[..., Result], /) -> TunedFunction[Result]: ...
@overload
def autotune(
    *names: str | Mapping[str, Iterable[Any]],
    configs: Configs | Callable[..., Configs] | None = None,
    do_not_specialize: Collection[str] | None = None,
    **values_and_options: Any,
) -> Callable[[Jitted[..., Result]], TunedFunction[Result]]: ...
def autotune(
    *names: Any,
    configs: Configs | Callable[..., Configs] | None = None,
    do_not_specialize: Collection[str] | None = None,
    **values_and_options: Any,
) -> Any:
    """Decorates a jit function, so that it uses the fastest values of some parameters.

    Give their names, or their values as keywords, as in `autotune("bm", "bn", threads=[128, 256])`. With neither, it
    tunes the tile parameters that a call leaves out. Or give `configs`: a list of dicts of keyword arguments, or a
    function of the call's arguments that returns one. A change in a parameter named in `do_not_specialize` starts no
    new search, unless the winner no longer fits. The other keywords are the fields of `Options`.
    """
    if names and callable(function := names[0]):
        return autotune(*names[1:], configs=configs, do_not_specialize=do_not_specialize, **values_and_options)(
            function
        )
    options = {name: values_and_options.pop(name) for name in OPTIONS if name in values_and_options}
    wanted = Wanted.given(names, values_and_options)
    if configs is not None and wanted.values:
        raise ArgumentError(
            f"{min(wanted.values)!r} is no option of autotune, and cannot be tuned beside configs",
            f"put it in each configuration, or choose from {', '.join(OPTIONS)}",
        )
    space = wanted if configs is None else configs
    return functools.partial(
        TunedFunction, configs=space, do_not_specialize=do_not_specialize or (), options=Options(**options)
    )


def _static_part(value: object, param: KernelParam | None) -> object:
    """What a kernel is compiled for: no run-time scalar's value or size. But an empty call's winner serves no other."""
    if param and param.is_scalar():
        return None
    if not isinstance(value, torch.Tensor):
        return renumbered(frozen(value))[0] if type(value) is not int else value
    dynamic = [axis for axis, extent in enumerate(param.shape if param else ()) if not isinstance(extent, int)]
    return (
        value.dtype,
        value.device,
        *(None if axis in dynamic and size else size for axis, size in enumerate(value.shape)),
    )
