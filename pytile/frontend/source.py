"""Finds a function's syntax tree, and turns its nodes into locations."""

from __future__ import annotations

import ast
import linecache
import threading
from functools import lru_cache
from types import FunctionType

from pytile.errors import CompileError, Location
from pytile.ir.records import record

_PARSING = threading.Lock()  # CPython 3.11 keeps the parser's recursion depth in state that threads share


@record()
class Source:
    file: str
    lines: list[str]
    definition: ast.FunctionDef

    def locate(self, node: ast.stmt | ast.expr | ast.arg, caller: Location | None) -> Location:
        """The node's span on its first line. The parser counts columns in UTF-8 bytes."""
        text = self.lines[node.lineno - 1].rstrip().encode()
        end = node.end_col_offset if node.end_lineno == node.lineno else len(text)
        return Location(self.file, node.lineno, len(text[: node.col_offset].decode()), len(text[:end].decode()), caller)


def read(function: object) -> Source:
    if not isinstance(function, FunctionType) or function.__code__.co_name == "<lambda>":
        raise CompileError(f"{function!r} cannot be traced", "decorate a function that is written with `def`")
    code = function.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    where = Location(code.co_filename, code.co_firstlineno)
    if not lines:
        raise CompileError(
            f"the source of `{code.co_name}` cannot be read, and pytile compiles from source",
            "define it in a file or a notebook cell, rather than with exec, `python -c` or the plain prompt",
            where,
        )
    definition = _definitions("".join(lines)).get((code.co_name, code.co_firstlineno))
    if definition is None:
        raise CompileError(
            f"no plain `def {code.co_name}` is at this line",
            "an `async def` cannot be traced; if the file has changed since it was imported, import it again",
            where,
        )
    return Source(code.co_filename, lines, definition)


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """By name and first line. The whole file is parsed, so indentation and columns need no repair."""
    try:
        with _PARSING:
            tree = ast.parse(text.removeprefix("\ufeff"))
    except SyntaxError:
        return {}
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {(node.name, min([node.lineno, *(d.lineno for d in node.decorator_list)])): node for node in functions}
