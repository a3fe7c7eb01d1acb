"""Cells and sentences laid out for a terminal, Markdown or LaTeX. Users' text stays text in all of them."""

import html
import re
import textwrap
from collections.abc import Iterable, Sequence

from mcqr_dist.text import printable

WIDTH = 80
_GAP = "  "
_LEAST_LABEL = 12  # columns that the figures leave for the labels

Grid = Sequence[Sequence[str]]


def wrapped(sentences: Iterable[str]) -> list[str]:
    return [line for sentence in sentences for line in _wrap(printable(sentence))]


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, subsequent_indent=_GAP, break_on_hyphens=False) or [""]


def terminal(head: Grid, body: Grid) -> list[str]:
    """Lines of at most 80 columns. Each row is a label and then figures, or a heading alone.

    A label that leaves no room goes on a line of its own, and figures that do not fit continue in another panel.
    """
    rows = [[printable(cell) for cell in row] for row in (*head, *body)]
    label, *widths = (max(map(len, column)) for column in zip(*(row for row in rows if len(row) > 1), strict=True))
    lines: list[str] = []
    for panel in _panels(widths, WIDTH - min(label, _LEAST_LABEL)):
        room = min(label, WIDTH - sum(widths[at] + len(_GAP) for at in panel))
        for name, *cells in rows:
            figures = "".join(_GAP + cells[at].rjust(widths[at]) for at in panel) if cells else ""
            if not cells or len(name) > room:
                lines += _wrap(name)
                name = ""
            if line := (name.ljust(room) + figures).rstrip():
                lines.append(line)
        lines.append("")
    return lines


def _panels(widths: list[int], room: int) -> list[list[int]]:
    panels: list[list[int]] = [[]]
    for at in range(len(widths)):
        if panels[-1] and sum(widths[other] + len(_GAP) for other in (*panels[-1], at)) > room:
            panels.append([])
        panels[-1].append(at)
    return panels


def markdown(rows: Grid, notes: Iterable[str]) -> str:
    """The first row is the header, and the first two columns are labels."""
    head, *body = ("| " + " | ".join(map(_markdown, row)) + " |" for row in rows)
    rule = "|:--|:--" + "|--:" * (len(rows[0]) - 2) + "|"
    return "\n".join([head, rule, *body, "", *(f"- {_markdown(note)}" for note in notes)])


def latex(rows: Grid, notes: Iterable[str]) -> str:
    """As `markdown`. The notes are comments."""
    # The braces keep a row that starts with [ or * from being read as an argument of the line break above.
    head, *body = (" & ".join([f"{{{_latex(first)}}}", *map(_latex, rest)]) + r" \\" for first, *rest in rows)
    begin = rf"\begin{{tabular}}{{ll{'r' * (len(rows[0]) - 2)}}}"
    lines = [begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*lines, *(f"% {printable(note)}" for note in notes)])


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", html.escape(printable(text), quote=False))


def _latex(text: str) -> str:
    words = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
    return "".join(
        rf"\text{words[c]}{{}}" if c in words else f"\\{c}" if c in "&%$#_{}" else c for c in printable(text)
    )
