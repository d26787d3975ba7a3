"""What a compiled kernel shows of itself: its source, PTX, machine code and registers. The names are TileLang's."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from pytile.emit.program import Program
from pytile.errors import ArgumentError, PytileError
from pytile.jit.graphs.hooks import constant_to_dynamo
from pytile.runtime import toolchains
from pytile.runtime.disassembly import disassemble
from pytile.targets import Target

File = str | os.PathLike[str]

_NO_HOST_CODE = "// pytile compiles no host code. `pytile export` writes this kernel's launch as C++.\n"


class ResourceUsage(NamedTuple):
    """Of one thread."""

    n_regs: int
    n_spills: int  # 32-bit words that it stores to spill registers
    scratch_bytes: int  # of local memory
    n_max_threads: int  # the block size that the kernel is compiled for


class Inspectable:
    program: Program
    target: Target
    compile_flags: list[str]

    def build(self) -> toolchains.DeviceBinary:
        raise NotImplementedError

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The CUDA or HIP C++. There is no host code, whatever `kernel_only` is."""
        return self.program.source

    def get_host_source(self) -> str:
        return _NO_HOST_CODE

    def get_ptx(self) -> str:
        if self.target.is_amd:
            raise PytileError(f"{self.target} has no PTX", "ask for its machine code, by show_sass() or --as sass")
        architecture = self.build().architecture  # which may change the program
        source, flags = self.program.source_for(self.compile_flags), [*self.compile_flags, toolchains.AS_PTX]
        return toolchains.build_for_gpu(source, architecture, flags).image.rstrip(b"\0").decode()

    def get_sass(self) -> str:
        """The machine code, AMD's included."""
        return disassemble(self.build())

    def show_source(self, which: Literal["kernel", "host", "both"] = "kernel") -> None:
        kernel, host = self.get_kernel_source(), self.get_host_source()
        sources = {"kernel": kernel, "host": host, "both": kernel + host}
        if which not in sources:
            raise ArgumentError(f"there is no source called {which!r}", f"choose from {', '.join(sources)}")
        print(sources[which])

    def show_ptx(self) -> None:
        print(self.get_ptx())

    def show_sass(self) -> None:
        print(self.get_sass())

    def export_sources(self, kernel_path: File | None = None, host_path: File | None = None) -> None:
        if not (kernel_path or host_path):
            raise ArgumentError("export_sources needs a file to write", "pass kernel_path")
        for path, text in ((kernel_path, self.get_kernel_source()), (host_path, self.get_host_source())):
            if path:
                _write(path, text)

    def export_ptx(self, path: File) -> None:
        _write(path, self.get_ptx())

    def export_sass(self, path: File) -> None:
        _write(path, self.get_sass())

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    @property
    @constant_to_dynamo
    def resource_usage(self) -> dict[str, ResourceUsage]:
        """By symbol, in the order of launch. It builds the kernel."""
        report, found = self.build().usage, {}
        for launch in self.program.launches:
            it = report[launch.symbol]
            found[launch.symbol] = ResourceUsage(
                it.registers, it.spill_store_bytes // 4, it.stack_bytes, launch.threads
            )
        return found

    @property
    @constant_to_dynamo
    def _first_usage(self) -> ResourceUsage:
        """Of the author's first kernel."""
        pairs = zip(self.program.function.kernels, self.resource_usage.values(), strict=True)
        return next(usage for kernel, usage in pairs if not kernel.internal)

    @property
    def n_regs(self) -> int:
        return self._first_usage.n_regs

    @property
    def n_spills(self) -> int:
        return self._first_usage.n_spills

    @property
    def n_max_threads(self) -> int:
        return self._first_usage.n_max_threads


def _write(path: File, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
