"""Turns whatever goes wrong while tracing into an error that points at the user's line."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from pytile.errors import CompileError, Location, PytileError
from pytile.language.core.values import BaseTile, Value
from pytile.language.frontend.foreign_names import CALLS, SPELLINGS

_NOT_THE_USERS = (f"{Path(__file__).parents[2]}{os.sep}", contextlib.__file__)


class FailedAssertion(CompileError, AssertionError):
    """An `assert` in a kernel is false."""


def placed(error: Exception, location: Location) -> PytileError:
    if isinstance(error, PytileError):
        error.location = error.location or _inside_helper(error, location)
        return error
    if isinstance(error, RecursionError):
        location = replace(location, caller=None)  # the chain of calls would fill the screen
    kind = FailedAssertion if isinstance(error, AssertionError) else CompileError
    wrapped = kind(f"{type(error).__name__}: {error}", _hint(error), location)
    wrapped.__cause__ = error
    vars(wrapped)["is_wrapper"] = True
    return wrapped


def as_raised(error: Exception) -> BaseException | None:
    """The Python exception behind an error, which the kernel's own `except` may catch. A refusal has none."""
    if not isinstance(error, PytileError) or (isinstance(error, FailedAssertion) and not error.__cause__):
        return error
    return error.__cause__ if getattr(error, "is_wrapper", False) else None


def _inside_helper(error: Exception, call: Location) -> Location:
    """The line of an undecorated function that misused the language, if that is where the error came from."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.lineno and frame.line and not frame.filename.startswith(_NOT_THE_USERS):
            whole = Location(frame.filename, frame.lineno)
            text = whole.text.encode()
            end = frame.end_colno if frame.end_lineno == frame.lineno else None
            start, stop = (len(text[:column].decode(errors="ignore")) for column in (frame.colno or 0, end))
            return Location(frame.filename, frame.lineno, start, stop, call)
    return call


def _hint(error: Exception) -> str:
    if isinstance(error, AttributeError) and error.name:
        language, has_methods = sys.modules["pytile.language"], isinstance(error.obj, BaseTile | Value)
        if (has_methods or error.obj is language) and error.name in SPELLINGS:
            return f"in pytile, use {SPELLINGS[error.name]}"
        if has_methods and error.name in language.__all__:
            return f"in pytile, it is the function T.{error.name}"
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType) and error.name:
        names = getattr(error.obj, "__all__", None) or dir(error.obj)
        if close := difflib.get_close_matches(error.name, names, n=1, cutoff=0.8):
            return f"did you mean `{close[0]}`?"
        if error.obj.__name__ == "pytile.language":
            return "pytile does not have this name; docs/language.md lists those that it has"
    if isinstance(error, TypeError) and (hints := [it for text, it in CALLS.items() if re.search(text, str(error))]):
        return hints[0]
    if isinstance(error, RecursionError):
        return "end a macro's recursion on a static condition, and break a very long expression up with names"
    return "this line runs as Python while the kernel is traced; the exception above has the details"
