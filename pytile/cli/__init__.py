"""The `pytile` command. Each module adds its own commands."""

from pytile.cli import compiling, exporting, machine, running  # noqa: F401
from pytile.cli.application import app

__all__ = ["app"]
