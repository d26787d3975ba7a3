"""An explanation as text, in colour on a terminal."""

import textwrap
from collections.abc import Iterator
from itertools import groupby

from rich.text import Text

from pytile.explain.explanation import Explanation
from pytile.explain.findings import Findings
from pytile.explain.instructions import shape_of

_MARKS = {"became": ("->", "green"), "declined": ("--", "yellow"), "slow": ("!!", "red")}


def lines_of(explanation: Explanation) -> Iterator[Text]:
    for findings in explanation.kernels:
        yield Text(f"{explanation.name}: {findings.symbol} for {explanation.program.target}", "bold")
        yield from (Text(f"  {topic:15}{text}") for topic, text in findings.summary.items())
        yield from _source(findings)
        if findings.tiles:
            yield Text(f"\n{'Offset':>9}{'Bytes':>9}  In shared memory", "bold")
        for buffer, offset, swizzle in findings.tiles:
            swizzled = f", swizzled in {swizzle} bytes" if swizzle else ""
            yield Text(f"{offset:9,}{buffer.bytes:9,}  {buffer.name}: {shape_of(buffer)}{swizzled}")
        yield Text()


def _source(findings: Findings) -> Iterator[Text]:
    for file, of_file in groupby(findings.lines, key=lambda line: line.file):
        yield Text(f"\n{file}", "bold")
        lines = list(of_file)
        numbers = {line.number for line in lines}
        for line, text in zip(lines, textwrap.dedent("\n".join(it.text for it in lines)).split("\n"), strict=True):
            if line is not lines[0] and line.number - 1 not in numbers:
                yield Text("  ...", "dim")
            yield Text.assemble((f"{line.number:5}  ", "dim"), text)
            indent = " " * (9 + len(text) - len(text.lstrip()))
            for note in line.notes:
                mark, colour = _MARKS[note.kind]
                yield Text(f"{indent}{mark} {note.text}", colour)
