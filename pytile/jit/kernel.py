"""A compiled function: call it with tensors to launch it, or to simulate it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from pytile.emit.program import Program
from pytile.emit.sizes import aligning_multiples
from pytile.errors import ArgumentError, CompileError, ToolchainError
from pytile.ir.expressions import Buffer, Var
from pytile.ir.function import PrimFunc
from pytile.jit.graphs.hooks import constant_to_dynamo, known_to_dynamo, refused_by_dynamo
from pytile.jit.inspection import Inspectable
from pytile.jit.pass_configs import Flags, PassConfigs, allows_aliasing, read_flags, read_switches
from pytile.jit.pickling import SameRelease
from pytile.jit.programs import give_warnings
from pytile.jit.variants import Variant
from pytile.language.frontend.functions import TracedFunc
from pytile.runtime import devices, toolchains
from pytile.runtime._launcher import call_directly
from pytile.runtime.params import KernelParam
from pytile.targets import TARGETS

if TYPE_CHECKING:
    import torch

    from pytile.jit.graphs.launches import Recordable
    from pytile.profiler import Profiler, TensorSupplyType

OutIdx = int | Sequence[int] | None


class Settings(TypedDict, total=False):
    """The keywords of `jit` and `compile`."""

    target: devices.TargetLike
    pass_configs: PassConfigs | None
    compile_flags: Flags  # for the device compiler
    # Accepted for TileLang's sake, to no effect.
    target_host: object
    execution_backend: str | None
    verbose: bool | None
    debug_root_path: str | None


def check_settings(settings: Settings) -> None:
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise TypeError(
            f"unexpected keyword {min(unknown)!r}: choose from out_idx, {', '.join(Settings.__annotations__)}"
        )


@call_directly
class JITKernel(Inspectable):
    """Takes the function's parameters, in order, less those in `out_idx`, which it allocates and returns.

    By default those are an eager function's outputs. One comes back as a tensor, and any other number as a list.
    """

    # The tuner sets these on a winner. Times are in milliseconds.
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None

    @refused_by_dynamo
    def __init__(self, func: PrimFunc, out_idx: OutIdx = None, **settings: Unpack[Settings]) -> None:
        check_settings(settings)
        variant, self.pass_configs, self.compile_flags = apply_settings(func, settings)
        self.prim_func, self.target, self.settings = variant.function, variant.target, settings
        self.out_idx = output_positions(func, out_idx)
        self._variant = variant.with_padded_operands()
        program, self._slow_paths = self._variant.compile()
        give_warnings(self._slow_paths)
        self._adopt(program)

    @known_to_dynamo
    def __call__(self, *arguments: object) -> torch.Tensor | Any:
        """Launches it on GPU tensors, or simulates it on CPU tensors. Gives its one output, or a list of them."""
        return self._call(arguments)

    @constant_to_dynamo
    def __repr__(self) -> str:
        return f"<JITKernel {self.prim_func.name}({', '.join(param.name for param in self.params)}) for {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """It is compiled again from its IR, for the GPU of the process that loads it unless it names a target."""
        tuning = {name: getattr(self, name) for name in ("config", "latency", "ref_latency")}
        return _unpickled, (SameRelease(), self.prim_func, self.out_idx, self.settings), tuning

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __class_getitem__(cls, parameters: object) -> type[Self]:
        """TileLang's is generic, and annotations say so."""
        return cls

    @property
    @constant_to_dynamo
    def params(self) -> list[KernelParam]:
        """All of the function's, the outputs included."""
        return [KernelParam.of(param) for param in self.prim_func.params]

    @refused_by_dynamo
    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        """Checks and times the kernel on made-up inputs, which by default are `TensorSupplyType.Auto`."""
        from pytile.profiler import Profiler, TensorSupplyType  # it brings in torch

        return Profiler(self, tensor_supply_type or TensorSupplyType.Auto)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return self.get_profiler().run_once(func)

    def update_tuner_result(self, latency: float, config: dict[str, Any], ref_latency: float | None) -> Self:
        self.latency, self.config, self.ref_latency = latency, config, ref_latency
        return self

    def get_tuner_result(self) -> dict[str, Any]:
        if self.latency is None:
            raise ArgumentError(f"{self.prim_func.name} has not been tuned", "put @pytile.autotune above @pytile.jit")
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    @refused_by_dynamo
    def build(self, architecture: str | None = None) -> toolchains.DeviceBinary:
        """The binary for the target's own architecture, or another, with the compiler's report. It needs no GPU.

        If the compiler does better with a simpler schedule, that becomes the kernel's.
        """
        program, binary = self._variant.settle(self.program, architecture or self.target.name, self.compile_flags)
        if program is not self.program:
            self._adopt(program)
        return binary

    def program_for_all_sizes(self) -> Program:
        """`program`, or its 64-bit variant if large run-time sizes need one."""
        if not self.program.size_limits:
            return self.program
        variant = self._variant.without_size_limits(self.program)
        return variant.settle(variant.compile()[0], self.target.name, self.compile_flags)[0]

    @cached_property
    def recordable(self) -> Recordable:
        from pytile.jit.graphs.launches import Recordable

        return Recordable(self)

    @cached_property
    def name_in_graphs(self) -> str:
        return self.recordable.register()

    def taking_outputs(self) -> Self:
        """The same kernel, with an empty `out_idx`."""
        other = object.__new__(type(self))
        cached = ("recordable", "name_in_graphs")
        vars(other).update({name: value for name, value in vars(self).items() if name not in cached}, out_idx=[])
        other._adopt(self.program)
        return other

    def _adopt(self, program: Program) -> None:
        self.program, self._call = program, self.new_launcher(program)

    def new_launcher(
        self, program: Program, on_switch: Callable[[Program | JITKernel], None] = lambda _: None
    ) -> Callable[[tuple[object, ...]], Any]:
        """`on_switch` is told of each program or kernel that it makes for a call that `program` cannot take."""
        # These bring in torch, which `import pytile` does not.
        from pytile.jit.graphs.launches import record_if_tracing
        from pytile.runtime.launching import make_launcher

        fallbacks, relax = self._variant.fallbacks(self.compile_flags, self._slow_paths)
        widen = partial(self._variant.widened, flags=self.compile_flags)
        in_place = partial(_in_place, self._variant, self.out_idx, self.settings)
        kernel = weakref.proxy(self)  # the collector cannot see a cycle through the launcher
        record = partial(record_if_tracing, lambda: kernel.recordable)

        def told(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def make_and_tell(reason: Any) -> Any:
                if other := make(reason):
                    on_switch(other)
                return other

            return make_and_tell

        others = [*map(told, fallbacks)], told(relax), told(widen), told(in_place)
        return make_launcher(program, *others, record, self.out_idx, self.compile_flags).call


@refused_by_dynamo
def compile(func: PrimFunc, out_idx: OutIdx = None, **settings: Unpack[Settings]) -> JITKernel:
    """Compiles a `@T.prim_func`. If the GPU can run it, the binary is built now, on the calling thread."""
    kernel = JITKernel(func, out_idx, **settings)
    if architecture := devices.architecture(kernel.target, devices.current_capability()):
        try:
            kernel.build(architecture)
        except ToolchainError:
            typical = TARGETS[kernel.target.name]
            if kernel.target == typical or toolchains.find_device_compiler(architecture):
                raise
            # With no compiler, a prebuilt cache may still hold the plan that `pytile build` makes on any machine.
            return compile(func, out_idx, **(settings | {"target": typical}))
    return kernel


def apply_settings(function: PrimFunc, settings: Settings) -> tuple[Variant, dict[Any, Any], list[str]]:
    """What to compile, with the pass_configs and the device compiler's flags. A function may bring some of its own."""
    if not isinstance(function, PrimFunc):
        raise CompileError(f"expected a @T.prim_func, not {type(function).__name__}")
    configs, given_flags = dict(settings.get("pass_configs") or {}), [settings.get("compile_flags")]
    if isinstance(function, TracedFunc):
        configs, given_flags = {**function.pass_configs, **configs}, [*function.compile_flags, *given_flags]
    switches, flags = read_switches(configs), read_flags(configs, *given_flags)
    if isinstance(function, TracedFunc) and function.ignored_layouts and not switches.get("barriers", True):
        raise CompileError(
            "this T.Fragment is irregular and cannot be honoured, which matters when automatic barriers are off",
            "build its thread and register numbers from `//`, `%`, `*` and `+`, or leave the barriers on",
            function.ignored_layouts[0],
        )
    if allows_aliasing(configs):
        function = replace(function, may_overlap=frozenset(it for it in function.params if isinstance(it, Buffer)))
    if switches.get("fast_math"):
        flags.append("--use_fast_math")
    if os.environ.get("PYTILE_LINE_INFO"):
        flags.append("-lineinfo")
    target = devices.choose_target(settings.get("target"))
    return Variant(function, target, switches, aligning_multiples(function)), configs, flags


def _in_place(
    variant: Variant, out_idx: OutIdx, settings: Settings, pairs: Sequence[tuple[Buffer, Buffer]]
) -> JITKernel | None:
    if (function := variant.in_place(pairs)) is variant.function:
        return None
    try:
        return compile(function, out_idx, **settings)
    except CompileError:  # a copy of the input still works
        return None


def _unpickled(_: None, func: PrimFunc, out_idx: OutIdx, settings: Settings) -> JITKernel:
    return compile(func, out_idx, **settings)


def output_positions(function: PrimFunc, out_idx: OutIdx) -> list[int]:
    if out_idx is None and isinstance(function, TracedFunc):
        out_idx = function.out_idx
    params = function.params
    positions: list[int] = []
    for index in [out_idx] if isinstance(out_idx, int) else out_idx or ():
        if not -len(params) <= index < len(params):
            cause = f"out_idx holds {index}, but {function.name} has {len(params)} parameters"
        elif isinstance(params[index], Var):
            cause = f"out_idx names {params[index].name}, which is not a tensor"
        elif index % len(params) in positions:
            cause = f"out_idx names {params[index].name} twice"
        else:
            positions.append(index % len(params))
            continue
        raise CompileError(cause, location=function.location)
    return positions
