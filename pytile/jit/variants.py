"""The programs that one function compiles to, and the choice of schedule for each by the device compiler's report."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pytile.emit.program import Launch, Program
from pytile.emit.sizes import size_facts
from pytile.errors import SlowPath, warn_slow
from pytile.ir.expressions import Buffer, Var, has_unaligned_rows
from pytile.ir.function import Kernel, PrimFunc
from pytile.ir.remarks import SWITCHED_OFF, Optimization, Remark
from pytile.ir.statements import Gemm
from pytile.ir.walk import statements
from pytile.jit import programs
from pytile.runtime import devices, toolchains
from pytile.targets import Target
from pytile.targets.occupancy import resident_blocks

if TYPE_CHECKING:
    from pytile.passes.history import History
    from pytile.passes.place import Setting

# These cost registers. The least valuable come first.
_DEMANDING = (
    Optimization.INTERIOR_TILES,
    Optimization.LOAD_HOISTING,
    Optimization.PREFETCH,
    Optimization.LATE_STORES,
    Optimization.PERSISTENT,
    Optimization.OVERLAP,
    Optimization.LATE_WAITS,
)
# The switches to try against spills, each with the optimization that it needs. It may be the producer that spills.
_REMEDIES = ((Optimization.WARP_SPECIALIZATION, "lean_producer"), *((it, it.name.lower()) for it in _DEMANDING))


@dataclass(frozen=True)
class Variant:
    """A function, with what it may assume of a call."""

    function: PrimFunc
    target: Target
    switches: programs.Switches
    multiples: Mapping[Var, int]

    def compile(self, *without: str) -> tuple[Program, list[SlowPath]]:
        switches = {**self.switches, **dict.fromkeys(without, False)}
        return programs.find_program(self.function, self.target, switches, self.multiples)

    def retrace(self, program: Program) -> tuple[dict[Kernel, History], list[SlowPath]]:
        """Runs the passes that gave `program` again, and keeps the IR after each."""
        from pytile.passes.history import recording

        with recording() as histories:
            _, slow_paths = programs.run_passes(self.function, self.target, program.switches, program.multiples)
        return histories, slow_paths

    def fallbacks(
        self, flags: Sequence[str], warned: Sequence[SlowPath]
    ) -> tuple[list[Callable[[str], Program]], Callable[[Collection[Var]], Program]]:
        """For calls that break its assumptions: one that takes any sizes, then one that takes any addresses too.

        Also gives those that take any value of just some sizes, so that one odd size costs the others nothing.
        """
        given = list(warned)

        def prepare(variant: Variant) -> Program:
            program, slow_paths = variant.compile()
            programs.give_warnings(slow_paths, given)
            given.extend(slow_paths)
            return variant._settled_here(program, flags)

        def for_any_values(sizes: Collection[Var]) -> Program:
            kept = {size: step for size, step in self.multiples.items() if size not in sizes}
            return prepare(replace(self, multiples=kept))

        def for_any_sizes(_: str) -> Program:
            return for_any_values(self.multiples)

        def for_any_addresses(obstacle: str) -> Program:
            warn_slow(f"{obstacle}, so a slower variant of the kernel runs", self.function.location)
            return prepare(replace(self, switches={**self.switches, "aligned": False}, multiples={}))

        return [for_any_sizes, for_any_addresses] if self.multiples else [for_any_addresses], for_any_values

    def without_size_limits(self, program: Program) -> Variant:
        """One that assumes the rest of what `program` does, and computes in 64 bits wherever large sizes need it."""
        switches = {**self.switches, "aligned": program.is_aligned, "small_sizes": False}
        return replace(self, switches=switches, multiples=program.multiples)

    def widened(self, program: Program, flags: Sequence[str]) -> Program:
        """For calls that pass the size limits of `program`, which is its own or a fallback's."""
        variant = self.without_size_limits(program)
        return variant._settled_here(variant.compile()[0], flags)

    def with_padded_operands(self) -> Variant:
        """All the variants of a function share its workspaces, so this comes before any is compiled."""
        function = self.function
        tensors = (it for it in (*function.params, *function.workspaces) if isinstance(it, Buffer))
        # The passes take long to import, and a cached program needs none.
        if not (self.target.has_tma and any(map(has_unaligned_rows, tensors)) and self.switches.get("padding", True)):
            return self
        if not any(isinstance(it, Gemm) for kernel in function.kernels for it in statements(kernel.body)):
            return self
        from pytile.passes.padding import pad_operands

        return replace(self, function=pad_operands(function, self._setting()))

    def _setting(self) -> Setting:
        from pytile.passes.options import Options
        from pytile.passes.place import Setting

        function = self.function
        return Setting(self.target, Options(**self.switches), size_facts(function, {}), function.may_overlap)

    def in_place(self, pairs: Sequence[tuple[Buffer, Buffer]]) -> PrimFunc:
        """The function for calls that pass one tensor as each of these inputs and its output, where that is safe."""
        from pytile.passes.in_place import is_right_in_place, merged

        function, setting = self.function, self._setting()
        for source, result in pairs:
            if is_right_in_place(self.function, source, result, setting):
                function = merged(function, source, result)
        return function

    def _settled_here(self, program: Program, flags: Sequence[str]) -> Program:
        architecture = devices.architecture(self.target, devices.current_capability())
        return self.settle(program, architecture, flags)[0] if architecture else program

    def settle(
        self, program: Program, architecture: str, flags: Sequence[str]
    ) -> tuple[Program, toolchains.DeviceBinary]:
        """`program`, unless it spills or has its WGMMA serialized, and a simpler schedule does less of that."""
        binary = toolchains.build_for_gpu(program.source_for(flags), architecture, flags)
        if program.given_up:
            return program, binary
        if not any(_losses(binary)):
            return self._with_planned_blocks(program, binary, architecture, flags)
        cause = (
            "ptxas serialized WGMMA with it" if _losses(binary)[0] else "the device compiler spilled registers with it"
        )
        for optimization, switch in _REMEDIES:
            if any(_losses(binary)) and self._can_give_up(optimization, program):
                simpler = self._without((*program.given_up, switch), cause)
                rival = toolchains.build_for_gpu(simpler.source_for(flags), architecture, flags)
                if _losses(rival) < _losses(binary):
                    program, binary = simpler, rival
        return program, binary

    def _with_planned_blocks(
        self, program: Program, binary: toolchains.DeviceBinary, architecture: str, flags: Sequence[str]
    ) -> tuple[Program, toolchains.DeviceBinary]:
        """ptxas may spend registers on hoisted addresses until a third of the blocks are lost.

        A limit is kept if nothing spills.
        """

        def is_short(launch: Launch) -> bool:
            usage = binary.usage.get(launch.symbol)
            room = resident_blocks(self.target, launch.threads, 0, usage.registers if usage else 1)
            return room["registers"] * 3 <= launch.planned_blocks * 2

        if not self.target.has_tma or not any(map(is_short, program.launches)):
            return program, binary
        bounded = replace(self.compile("free_registers")[0], given_up=("free_registers",))
        rival = toolchains.build_for_gpu(bounded.source_for(flags), architecture, flags)
        return (program, binary) if any(_losses(rival)) else (bounded, rival)

    def _can_give_up(self, optimization: Optimization, program: Program) -> bool:
        """A prefetch is held in registers only where there is no cp.async."""
        remarks = (remark for launch in program.launches for remark in launch.remarks)
        is_applied = any(it.is_applied and it.optimization == optimization for it in remarks)
        return is_applied and (not self.target.has_cp_async or optimization != Optimization.PREFETCH)

    def _without(self, switches: tuple[str, ...], cause: str) -> Program:
        program, _ = self.compile(*switches)

        def explained(remark: Remark) -> Remark:
            return (
                replace(remark, reason=cause)
                if Optimization(remark.optimization).name.lower() in switches and remark.reason == SWITCHED_OFF
                else remark
            )

        launches = tuple(replace(it, remarks=tuple(map(explained, it.remarks))) for it in program.launches)
        return replace(program, launches=launches, given_up=switches)


def _losses(binary: toolchains.DeviceBinary) -> tuple[int, int]:
    """The worse kind first."""
    kernels = binary.usage.values()
    return sum(it.serialises_wgmma for it in kernels), sum(it.spill_store_bytes + it.spill_load_bytes for it in kernels)
