"""Explanations as one HTML page that needs nothing else."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from pytile.emit.templates import render
from pytile.explain.explanation import Explanation
from pytile.explain.instructions import shape_of
from pytile.layout import Layout

_CORNER = (24, 32)  # the rows and columns of a fragment that its picture shows


class Holder(NamedTuple):
    thread: int
    register: int


def page_of(explanations: Sequence[Explanation]) -> str:
    styles = HtmlFormatter(style="xcode").get_token_style_defs(".code")
    return render(
        "explain.html.j2",
        explanations=explanations,
        styles=styles,
        coloured=_coloured,
        corner=corner,
        shape_of=shape_of,
    )


def corner(layout: Layout) -> list[list[Holder]]:
    """The first holder of each of a fragment's first elements. Leading axes count as more rows."""
    width = layout.shape[-1] if layout.shape else 1
    threads, registers = np.nonzero(layout.live)
    _, first = np.unique(layout.elements[threads, registers], return_index=True)
    shown = first.reshape(-1, width)[: _CORNER[0], : _CORNER[1]]
    return [[Holder(int(threads[at]), int(registers[at])) for at in row] for row in shown]


def _coloured(line: str, language: str) -> Markup:
    return Markup(highlight(line, get_lexer_by_name(language), HtmlFormatter(nowrap=True)).rstrip("\n"))
