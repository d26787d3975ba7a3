"""What the tuner's workers do with a traced candidate: rate it on the cost model, or build it into the cache.

Nothing here imports torch, so a worker starts in a fraction of a second.
"""

import linecache
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytile.analysis.cost.estimate import Estimate, rough_estimate
from pytile.analysis.cost.ranking import ranking_seconds
from pytile.analysis.coverage import Axis, Coverage, Sizes, bound_sizes, coverage
from pytile.emit.sizes import size_facts
from pytile.errors import CompileError, located
from pytile.ir.function import Kernel
from pytile.ir.walk import statements
from pytile.jit.variants import Variant
from pytile.passes import PHASES, remarks
from pytile.passes.options import Options
from pytile.passes.place import Setting
from pytile.runtime import devices

Texts = Mapping[str, list[str]]  # the lines of source files, by name


class Rating(NamedTuple):
    seconds: float
    coverage: Coverage
    applied: frozenset[str]  # optimizations
    schedule: tuple[object, ...]  # candidates that agree in this very likely compile to the same code


def rate(variant: Variant, sizes: Sizes, short: frozenset[Axis], overrun: frozenset[Axis]) -> Rating:
    """Runs the passes as far as the model needs. Only the given axes may be short or overrun."""
    covered = coverage(variant.function, sizes)
    if axes := covered.short - short:
        raise CompileError(f"its tiles leave out part of {min(axes)}")
    if axes := covered.overrun - overrun:
        raise CompileError(f"an index may overrun {min(axes)}")
    function, options = variant.with_padded_operands().function, Options(**variant.switches)
    facts = size_facts(function, variant.multiples)
    setting = Setting(variant.target, options.beside("\n".join(function.preludes)), facts, function.may_overlap)
    with remarks.collecting() as collected:
        kernels = [_synchronized(kernel, setting) for kernel in function.kernels]
    estimates = [
        rough_estimate(it, variant.target, facts, bound_sizes(function, sizes), is_interior=True) for it in kernels
    ]
    return Rating(
        sum(ranking_seconds(*pair, variant.target) for pair in zip(kernels, estimates, strict=True)),
        covered,
        frozenset(it.optimization for it in collected if it.is_applied),
        tuple(_schedule(*pair) for pair in zip(kernels, estimates, strict=True)),
    )


def _synchronized(kernel: Kernel, setting: Setting) -> Kernel:
    with located(kernel.location):
        for step in (step for phase, steps in PHASES.items() if phase != "lower" for step in steps):
            kernel = step(kernel, setting)
    return kernel


def _schedule(kernel: Kernel, found: Estimate) -> tuple[object, ...]:
    hints = tuple(getattr(it, "unroll", None) for it in statements(kernel.body))
    return kernel.threads, kernel.shared_bytes, kernel.rasterization, hints, *found.roofs.values()


def texts_of(variant: Variant) -> Texts:
    """The generated code quotes them, and a worker could not read those of a notebook."""
    files = set()
    for kernel in variant.function.kernels:
        for location in (kernel.location, *(it.location for it in statements(kernel.body))):
            while location:
                files.add(location.file)
                location = location.caller
    return {file: linecache.getlines(file) for file in files}


def build(
    variant: Variant, flags: Sequence[str], texts: Texts, architecture: str | None, driver: tuple[int, int] | None
) -> None:
    """Leaves the program and its binary in the cache, where `compile` finds them."""
    linecache.cache.update({file: (0, None, lines, file) for file, lines in texts.items()})
    devices.driver_release = lambda: driver  # type: ignore[assignment]  # finding it out would import torch
    padded = variant.with_padded_operands()
    program, _ = padded.compile()
    if architecture:
        padded.settle(program, architecture, flags)
