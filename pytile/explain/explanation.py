"""Explains a compiled function."""

from collections.abc import Mapping
from typing import NamedTuple

from pytile.emit.program import Program
from pytile.explain.findings import Findings, changes, gather
from pytile.jit import JITKernel
from pytile.runtime import toolchains
from pytile.runtime.usage import Usage


class Explanation(NamedTuple):
    name: str
    program: Program
    kernels: list[Findings]


def explain(name: str, kernel: JITKernel) -> Explanation:
    """With a device compiler it is built first, since that may change its schedule."""
    usage = kernel.build().usage if toolchains.find_device_compiler(kernel.target.name) else {}
    return explain_variant(name, kernel, kernel.program, usage)


def explain_variant(name: str, kernel: JITKernel, program: Program, usage: Mapping[str, Usage]) -> Explanation:
    histories, slow_paths = kernel._variant.retrace(program)
    kernels = [
        gather(histories[traced], launch, kernel.target, usage.get(launch.symbol), slow_paths)
        for traced, launch in zip(kernel._variant.function.kernels, program.launches, strict=True)
    ]
    return Explanation(name, program, kernels)


def ir_by_pass(kernel: JITKernel) -> str:
    histories, _ = kernel._variant.retrace(kernel.program)
    return "\n\n".join(
        f"# After {name}\n{text}" for history in histories.values() for name, text in changes(history).items()
    )
