"""The command that runs TileLang's programs."""

from pathlib import Path
from typing import Annotated

import typer

from pytile.cli.application import app


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python program.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="For the program.")] = None,
) -> None:
    """Run a TileLang program unchanged: in it, `import tilelang` gives pytile."""
    from pytile.compat import scripts

    scripts.run(script, arguments or [])
