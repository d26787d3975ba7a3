"""Builds a kernel from the text of its body, for tables of cases."""

import itertools
import linecache
import re
import textwrap
from pathlib import Path

import pytile.language as T

HEADER = """\
@T.prim_func
def main(X: T.Tensor((8,), "int32"), M: T.Tensor((4, 8), "float32"), Y: T.Tensor((8,), "int32")):
    with T.Kernel(1, threads=1) as bx:
"""
X = [3, -1, 4, 1, -5, 9, 2, 6]
_numbers = itertools.count()


def execute(text, **names):
    """Runs source text the way a notebook runs a cell: under a made-up file name that only linecache knows."""
    name = f"<cell-{next(_numbers)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    names = {"T": T, **names}
    exec(compile(text, name, "exec"), names)
    return names


def manual_samples(page):
    text = (Path(__file__).parents[2] / page).read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def manual_examples(page):
    """Runs a page's Python samples in order, and gives the names that they leave."""
    return execute("\n".join(manual_samples(page)))


def indented(body, depth):
    return textwrap.indent(textwrap.dedent(body).strip("\n"), "    " * depth) + "\n"


def kernel(body, **names):
    return execute(HEADER + indented(body, 2), **names)["main"]
