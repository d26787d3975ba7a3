"""Joins a compiled program to the launcher. Binaries are built and loaded when a call first needs them."""

import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

from pytile.emit.program import Launch, Program
from pytile.errors import ArgumentError, located
from pytile.ir.expressions import Var
from pytile.ir.statements import TensorMap
from pytile.runtime import _launcher, devices, toolchains
from pytile.runtime.host_values import HostValues
from pytile.runtime.overlap import InPlace, Separator
from pytile.runtime.parameters import TMA_DATA_TYPES, TMA_SWIZZLES, max_blocks, tma_data_type, tma_swizzle
from pytile.runtime.signature import describe_buffer, describe_signature, inputs_of
from pytile.targets import Target

# A module is never unloaded, so a program that creates the same kernel at each call must find the first one's.
_LOADED: dict[object, _launcher.Module] = {}


def make_launcher(
    program: Program,
    fallbacks: Sequence[Callable[[str], Program]],
    relax: Callable[[Collection[Var]], Program],
    widen: Callable[[Program], Program],
    in_place: InPlace,
    record: Callable[[tuple[object, ...]], object],
    out_idx: Sequence[int],
    flags: Sequence[str],
) -> _launcher.Launcher:
    """Each fallback gives a program that assumes less than the one before, when told why that one cannot run.

    `relax` gives the first without its multiples of some sizes, and `widen` gives any of these without its size limits.
    """
    values, inputs = HostValues(program.function), inputs_of(program.function, out_idx)

    def make_plan(fallback: Callable[[str], Program], obstacle: str) -> _launcher.Plan:
        return _plan(fallback(obstacle), widen, values, flags)

    def relaxed_plan(numbers: Sequence[int]) -> _launcher.Plan:
        sizes = list(program.multiples)
        return _plan(relax([sizes[number] for number in numbers]), widen, values, flags)

    def simulate(arguments: tuple[object, ...]) -> object:
        from pytile.runtime.simulated_calls import SimulatedCall

        return SimulatedCall(program, inputs, values, arguments)

    with located(program.function.location):
        signature = describe_signature(program, out_idx, values)
        plan = _plan(program, widen, values, flags, relaxed_plan)
    plans = [partial(make_plan, fallback) for fallback in fallbacks]
    default_tensor, separator = partial(devices.default_tensor, program.target), Separator(program, inputs, in_place)
    return _launcher.Launcher(signature, plan, plans, default_tensor, separator, simulate, record)


def _plan(
    program: Program,
    widen: Callable[[Program], Program],
    values: HostValues,
    flags: Sequence[str],
    relax: Callable[[Sequence[int]], _launcher.Plan] | None = None,
) -> _launcher.Plan:
    def load(gpu: int | None) -> _launcher.Module:
        return _load_in_simulator(program, flags) if gpu is None else _load_on_gpu(program, flags, gpu)

    accessed = [buffer for buffer in program.alignments if buffer not in program.unreached]
    return _launcher.Plan(
        [_launch(launch, program, values) for launch in program.launches],
        [_launcher.Alignment(values.slots[it], it.name, program.alignments[it]) for it in accessed],
        [_launcher.Multiple(values.slots[size], step) for size, step in program.multiples.items()],
        load,
        [values.lower(limit) for limit in program.size_limits],
        lambda: _plan(widen(program), widen, values, flags),
        relax,
    )


def _launch(launch: Launch, program: Program, values: HostValues) -> _launcher.Launch:
    maps = [argument for argument in launch.arguments if isinstance(argument, TensorMap)]
    return _launcher.Launch(
        [values.lower(blocks) for blocks in launch.grid],
        launch.threads,
        launch.shared_bytes,
        [maps.index(one) if isinstance(one, TensorMap) else values.variable(one) for one in launch.arguments],
        [_tensor_map(one, program, values) for one in maps],
        launch.cluster,
        launch.is_cooperative,
        launch.is_dependent,
        max_blocks(launch, program.target),
    )


def _tensor_map(tensor_map: TensorMap, program: Program, values: HostValues) -> _launcher.TensorMap:
    buffer, dtype, mode = tensor_map.buffer, tensor_map.buffer.dtype, tensor_map.im2col
    return _launcher.TensorMap(
        describe_buffer(buffer, program, values),
        dtype.bytes,
        TMA_DATA_TYPES.index(tma_data_type(dtype)),
        tensor_map.box,
        TMA_SWIZZLES.index(tma_swizzle(tensor_map.swizzle)),
        _launcher.Im2col(mode.lower, mode.upper, mode.stride) if mode else None,
    )


def _load_on_gpu(program: Program, flags: Sequence[str], gpu: int) -> _launcher.Module:
    capability = devices.capability_of(gpu)
    architecture = devices.architecture(program.target, capability)
    if not architecture:
        found = f"{'a' if isinstance(capability, str) else 'an'} {devices.architecture_name(capability)}"
        raise ArgumentError(
            f"the kernel was compiled for {program.target}, which cuda:{gpu}, {found}, cannot run",
            devices.how_to_run_on(capability),
            program.function.location,
        )
    if program.target.is_amd:
        from pytile.runtime.hip_driver import load
    else:
        from pytile.runtime.cuda_driver import load
    image = toolchains.build_for_gpu(program.source_for(flags), architecture, flags).image
    needs = [
        (it.symbol, it.threads, it.shared_bytes, it.cluster, it.is_persistent, it.is_cooperative)
        for it in program.launches
    ]
    if (key := (hashlib.sha256(image).digest(), gpu, *needs)) not in _LOADED:
        _LOADED[key] = load(image, program.launches, gpu)
    return _LOADED[key]


def _load_in_simulator(program: Program, flags: Sequence[str]) -> _launcher.Module:
    from pytile.runtime import simulator

    _announce_simulation(program.target)
    binary = toolchains.build_for_simulator(program.source, flags)
    functions = _simulated_functions(binary, *(launch.symbol for launch in program.launches))
    offsets = {function: launch.offsets for function, launch in zip(functions, program.launches, strict=True)}
    sms = devices.simulated_sm_count(program.target)
    return _launcher.Module(
        functions,
        simulator.LAUNCH,
        simulator.ENCODE_TENSOR_MAP,
        simulator.ENCODE_IM2COL,
        lambda _: simulator.take_fault(program.lines, offsets),
        resident_blocks=[it.is_persistent * max(1, sms // it.cluster[0]) * it.cluster[0] for it in program.launches],
    )


@cache
def _simulated_functions(binary: bytes, *symbols: str) -> list[int]:
    from pytile.runtime import simulator

    return simulator.load(binary, symbols)


@cache
def _announce_simulation(target: Target) -> None:
    logging.getLogger("pytile").warning("pytile: the tensors are on the CPU, so %s is simulated", target)
