"""What a program means when read in order. It shares no code with pytile."""

from .interpreter import interpret, lines_run
from .numbers import Invalid

__all__ = ["Invalid", "interpret", "lines_run"]
