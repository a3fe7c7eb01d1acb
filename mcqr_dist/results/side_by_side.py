"""Several fits in one table, with a column for each."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike
from mcqr_dist.options import FORMATS, TableFormat, require_choice
from mcqr_dist.results import layout, tables
from mcqr_dist.results.record import Record
from mcqr_dist.text import csv_line

_FIGURES = ("estimate", "std_error", "ci_lower", "ci_upper", "p_value")
_R_SQUARED = "(robust R-squared)"
_NAME_WIDTH = 24  # in a terminal, a longer name gives way to its number

_Label = tuple[str, str]  # a response and a term


def table(
    *fits: Record | PathLike,
    names: Sequence[str] | None = None,
    format: TableFormat = "table",
    intervals: bool = False,
) -> str:
    """Models side by side: their coefficients, robust R² and counts of rows.

    Parameters
    ----------
    *fits : Fit, or the path of a saved one
    names : sequence of str, optional
        The columns' titles. By default they are the files' names, or (1), (2) and so on.
    format : {"table", "csv", "markdown", "latex"}
    intervals : bool
        Put each fit's confidence intervals beneath its estimates, in place of standard errors. CSV has both.
    """
    require_choice("format", format, FORMATS)
    if not fits or not all(isinstance(fit, Record | str | os.PathLike) for fit in fits):
        raise InputError(
            "table takes fits or the paths of saved fits, one to an argument: table(a, b), or table(*fits)."
        )
    listed = isinstance(names, Iterable) and not isinstance(names, str)
    titles = titles_of(fits) if names is None else [*map(str, names if listed else ())]
    if not len(titles) == len({*titles}) == len(fits):
        raise InputError(f"names must list {len(fits)} different titles, one for each fit, not {names!r}.")
    loaded = [fit if isinstance(fit, Record) else Record.read(fit) for fit in fits]
    key = []
    if format == "table" and max(map(len, titles)) > _NAME_WIDTH:
        key, titles = [f"({at}) is {title}." for at, title in enumerate(titles, 1)], titles_of(loaded)
    models = dict(zip(titles, loaded, strict=True))
    if format == "csv":
        return _csv(models)
    head, body, notes = ["response", "term", *titles], _cells(loaded, intervals), key + _notes(models, intervals)
    if format == "table":
        return "\n".join(layout.terminal([head[1:]], tables.by_response(body)) + layout.wrapped(notes))
    return (layout.markdown if format == "markdown" else layout.latex)([head, *body], notes)


def titles_of(fits: Sequence[Record | PathLike]) -> list[str]:
    """The shortest way of naming the fits that tells them apart."""
    numbers = [f"({at + 1})" for at in range(len(fits))]
    paths = [Path(number if isinstance(fit, Record) else fit) for fit, number in zip(fits, numbers, strict=True)]
    choices = ([path.stem for path in paths], [*map(str, paths)], numbers)
    return next(titles for titles in choices if len({*titles}) == len(fits))


def _figures(fits: list[Record]) -> dict[_Label, list[list[float] | None]]:
    """For each response and term, each fit's `_FIGURES` or None. A response ends with its R²."""
    found: dict[str, dict[str, list[list[float] | None]]] = {}
    for at, fit in enumerate(fits):
        columns = tables.columns(fit)
        for response, term, *figures in zip(*(columns[name] for name in ("response", "term", *_FIGURES)), strict=True):
            terms = found.setdefault(response, {})
            if tables.is_listed(fit, term):
                terms.setdefault(term, [None] * len(fits))[at] = figures
    for at, fit in enumerate(fits):
        for response, share in zip(fit.responses, () if fit.r_squared is None else fit.r_squared, strict=False):
            if np.isfinite(share):
                found[response].setdefault(_R_SQUARED, [None] * len(fits))[at] = [float(share)]
    return {(response, term): row for response, terms in found.items() for term, row in terms.items()}


def _counts(fits: list[Record]) -> dict[str, list[int]]:
    return {
        "rows used": [fit.n_rows for fit in fits],
        "rows left out": [fit.n_dropped for fit in fits],
        "rows set aside": [fit.n_set_aside for fit in fits],
    }


def _cells(fits: list[Record], intervals: bool) -> list[list[str]]:
    def pair(figures: list[float] | None) -> tuple[str, str]:
        if figures is None or len(figures) == 1:
            return f"{figures[0]:.3f}" if figures else "", ""
        estimate, error, lower, upper, _ = tables.shown(figures[1], *figures)
        return estimate, error and (f"[{lower}, {upper}]" if intervals else f"({error})")

    rows = []
    for (response, term), row in _figures(fits).items():
        above, beneath = zip(*map(pair, row), strict=True)
        rows += [[response, term, *above]] + [[response, "", *beneath]] * any(beneath)
    rows += [["", label, *(f"{count:,}" for count in counts)] for label, counts in _counts(fits).items()]
    if not all(fit.converged for fit in fits):  # in the table itself, since LaTeX does not print the notes
        rows.append(["", "converged", *("yes" if fit.converged else "NOT CONVERGED" for fit in fits)])
    return rows


def _notes(models: dict[str, Record], intervals: bool) -> list[str]:
    """Each sentence once, with the models that it is true of unless that is all of them."""
    said: dict[str, list[str]] = {}
    for title, fit in models.items():
        beneath = f"Brackets hold {100 * fit.level:g}% intervals." if intervals else "Parentheses hold standard errors."
        for sentence in (beneath, *tables.basis(fit)):
            said.setdefault(sentence, []).append(title)
    notes = [
        text if len(titles) == len(models) else f"For {', '.join(titles)}: {text}" for text, titles in said.items()
    ]
    samples = {str((fit.n_rows, fit.options.get("weights"), _absorbed(fit))) for fit in models.values()}
    if len(samples) > 1:
        notes.append("The models differ in their rows, weights or absorbed effects, so do not compare their R-squared.")
    return notes


def _absorbed(fit: Record) -> list[str]:
    return sorted(factor["name"] for factor in fit.absorbed or ())


def _csv(models: dict[str, Record]) -> str:
    """Five columns for each model. R² and the counts stand in its first."""
    fits = list(models.values())
    rows = _figures(fits)
    for what, counts in (_counts(fits) | {"converged": [int(fit.converged) for fit in fits]}).items():
        rows["", what] = [[count] for count in counts]
    lines: list[list[object]] = [["response", "term", *(f"{title}_{name}" for title in models for name in _FIGURES)]]
    for label, row in rows.items():
        padded = ([*(figures or ()), *[None] * len(_FIGURES)][: len(_FIGURES)] for figures in row)
        lines.append([*label, *(cell for cells in padded for cell in cells)])
    return "\n".join(map(csv_line, lines))
