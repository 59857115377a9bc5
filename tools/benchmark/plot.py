"""Draws the share of copy bandwidth against the row width, as SVG: one panel for each program."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_COLOURS = ("#1b6ca8", "#d95f02", "#1b9e77")
_PANEL_WIDTH, _PANEL_HEIGHT, _MARGIN = 400, 210, 40
_TOP_PERCENT = 110


class Point(NamedTuple):
    program: str
    dtype: str
    width: int
    percent: int


def draw(points: Sequence[Point]) -> str:
    programs = list(dict.fromkeys(point.program for point in points))
    width, height = 2 * _PANEL_WIDTH, -(-len(programs) // 2) * _PANEL_HEIGHT
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for number, program in enumerate(programs):
        corner = number % 2 * _PANEL_WIDTH, number // 2 * _PANEL_HEIGHT
        own = [point for point in points if point.program == program]
        lines += [f'<g transform="translate{corner}">', *_panel(program, own), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def _panel(title: str, points: Sequence[Point]) -> Iterator[str]:
    low, high = (math.log2(pick(point.width for point in points)) for pick in (min, max))

    def x(width: int) -> int:
        share = (math.log2(width) - low) / (high - low)
        return round(_MARGIN + share * (_PANEL_WIDTH - _MARGIN - 24))

    def y(percent: int) -> int:
        return round(_PANEL_HEIGHT - 28 - percent / _TOP_PERCENT * (_PANEL_HEIGHT - 52))

    yield f'<text x="{_MARGIN}" y="16" font-weight="bold">{title}</text>'
    for percent in range(0, 101, 25):
        yield f'<path d="M{_MARGIN} {y(percent)}H{_PANEL_WIDTH - 24}" stroke="#ddd"/>'
        yield f'<text x="{_MARGIN - 4}" y="{y(percent) + 4}" text-anchor="end">{percent}%</text>'
    for width in (1 << power for power in range(math.ceil(low), int(high) + 1, 2)):
        yield f'<text x="{x(width)}" y="{y(0) + 15}" text-anchor="middle">{width}</text>'
    for number, dtype in enumerate(dict.fromkeys(point.dtype for point in points)):
        colour = _COLOURS[number % len(_COLOURS)]
        line = " ".join(f"{x(p.width)},{y(p.percent)}" for p in points if p.dtype == dtype)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        yield f'<text x="{200 + 60 * number}" y="16" fill="{colour}">{dtype}</text>'
