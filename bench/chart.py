"""Draws the speed ratios in the JSON of run.py as an SVG bar chart."""

import argparse
import json
from html import escape
from pathlib import Path

from report import TITLES, Row

COLOURS = {"tilelang": "#2a6fb0", "library": "#e08a1e"}
LEFT, TOP, WIDTH, BAR, GAP = 160, 60, 520, 11, 9
LONGEST = 2.0  # a larger ratio is cut off, and keeps its label


def draw(machine: str, rows: list[Row]) -> str:
    shapes = [_text(12, 20, f"pytile's speed as a multiple of each rival's. {machine}")]
    for position, (rival, colour) in enumerate(COLOURS.items()):
        x = LEFT + 120 * position
        shapes += [_bar(x, 32, BAR, colour), _text(x + BAR + 5, 32 + BAR - 1, TITLES[rival])]
    y = TOP
    for row in rows:
        ratios = {rival: ratio for rival in COLOURS if (ratio := row.ratio(rival))}
        if not ratios or not row.unit.endswith("/s"):
            continue
        shapes.append(_text(LEFT - 8, y + BAR * len(ratios) / 2 + 4, row.name, "end"))
        for rival, ratio in ratios.items():
            length = WIDTH * min(ratio / LONGEST, 1)
            shapes += [_bar(LEFT, y, length, COLOURS[rival]), _text(LEFT + length + 5, y + BAR - 1, f"{ratio:.2f}")]
            y += BAR
        y += GAP
    par = LEFT + WIDTH / LONGEST
    shapes += [
        f'<path d="M{par} {TOP - 6}V{y}" stroke="#222" stroke-dasharray="3"/>',
        _text(par, y + 14, "1", "middle"),
    ]
    size = f'width="{LEFT + WIDTH + 50}" height="{y + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 1}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    arguments.chart.write_text(draw(results["machine"], [Row(**row) for row in results["rows"]]))


if __name__ == "__main__":
    main()
