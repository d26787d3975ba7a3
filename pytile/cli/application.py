"""What the commands share: the application, and how an error ends one."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from pytile.errors import PytileError

app = typer.Typer(
    help="Compile and run tile kernels. Only `profile` needs a GPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # typer ends quietly on it
        raise
    except (PytileError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error
