"""The commands that show what a file's kernels compile to."""

from pathlib import Path
from typing import Annotated

import typer

from pytile.cli.application import app, reporting_errors
from pytile.cli.kernel_files import Assignments, Chip, File, Name, kernels_of
from pytile.errors import PytileError

Output = Annotated[Path | None, typer.Option("--output", "-o", dir_okay=False, help="Where to write the binary.")]


@app.command()
def emit(file: File, kernel: Name = None, assignments: Assignments = None, target: Chip = None) -> None:
    """Print the CUDA or HIP C++ of a file's kernels."""
    with reporting_errors():
        for _, found in kernels_of(file, kernel, assignments or [], target):
            typer.echo(found.get_kernel_source())


@app.command()
def build(
    file: File, kernel: Name = None, assignments: Assignments = None, target: Chip = None, output: Output = None
) -> None:
    """Build a file's kernels, and print their registers, shared memory and spills."""
    with reporting_errors():
        kernels = kernels_of(file, kernel, assignments or [], target)
        if output and len(kernels) > 1:
            names = ", ".join(name for name, _ in kernels)
            raise PytileError(f"-o takes one binary, but {file} gives several: {names}", "pick one with --kernel")
        for name, found in kernels:
            binary = found.build()
            typer.echo(f"{name} for {binary.architecture}, by {binary.compiler}: {len(binary.image)} bytes")
            for launch in found.program.launches:
                usage = binary.usage[launch.symbol]
                typer.echo(
                    f"  {launch.symbol}: {launch.threads} threads, {usage.registers} registers,"
                    f" {launch.shared_bytes} bytes of shared memory, {usage.stack_bytes} bytes of stack,"
                    f" {usage.spill_store_bytes} bytes of spill stores, {usage.spill_load_bytes} of spill loads"
                )
                for notice in usage.notices:
                    typer.echo(f"    ptxas: {notice}")
            if output:
                output.write_bytes(binary.image)
