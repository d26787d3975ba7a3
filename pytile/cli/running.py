"""The commands that run a program."""

from pathlib import Path
from typing import Annotated

import typer

from pytile.cli.application import app, reporting_errors

Script = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python program.")]
Arguments = Annotated[list[str] | None, typer.Argument(help="For the program.")]
Part = Annotated[str, typer.Option("--kernel", metavar="NAME", help="Take only kernels whose names contain this.")]
Page = Annotated[Path | None, typer.Option("--html", dir_okay=False, help="Also write explain's page, with the times.")]
Trace = Annotated[Path | None, typer.Option("--trace", dir_okay=False, help="Also write a timeline for Perfetto.")]


@app.command(context_settings={"allow_interspersed_args": False})
def run(script: Script, arguments: Arguments = None) -> None:
    """Run a TileLang program unchanged: in it, `import tilelang` gives pytile."""
    from pytile.compat import scripts

    scripts.run(script, arguments or [])


@app.command(context_settings={"allow_interspersed_args": False})
def profile(
    script: Script, arguments: Arguments = None, kernel: Part = "", html: Page = None, trace: Trace = None
) -> None:
    """Run a program on a GPU, and say where each of its kernels spends its time. Options go before the program."""
    from pytile.compat import scripts
    from pytile.profiling import Profile, profiling

    with reporting_errors(), profiling(kernel) as found:
        outputs = [(it.absolute(), save) for it, save in ((html, Profile.save_html), (trace, Profile.save_trace)) if it]
        for path, _ in outputs:
            path.touch()  # a path that cannot be written fails now, and not after a long run
        try:
            scripts.run(script, arguments or [])
        finally:  # what ran before an exit or an error still counts
            typer.echo(found)
            for path, save in outputs:
                save(found, path)
