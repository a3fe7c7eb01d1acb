"""A fit as a table of text, in each format. Names stay text in all of them."""

from itertools import groupby
from operator import itemgetter

import numpy as np
from scipy.special import stdtr

from mcqr_dist.options import FORMATS, TableFormat, require_choice
from mcqr_dist.results import layout
from mcqr_dist.results.record import Record
from mcqr_dist.text import csv_line, rows_used

INTERCEPT = "(intercept)"


def columns(fit: Record) -> dict[str, list[str] | list[float]]:
    """One row for each response and term, intercept first."""
    fit = fit.narrowed()
    numbers = {
        "estimate": fit.estimates,
        "std_error": fit.all_std_errors,
        "ci_lower": np.column_stack([fit.intercept_ci_lower, fit.ci_lower]),
        "ci_upper": np.column_stack([fit.intercept_ci_upper, fit.ci_upper]),
        "p_value": 2 * stdtr(fit.all_degrees_of_freedom, -np.abs(fit.estimates / fit.all_std_errors)),
        "least_squares": fit.least_squares,
    }
    terms = [INTERCEPT, *fit.covariates]
    labels = {"response": [name for name in fit.responses for _ in terms], "term": terms * len(fit.responses)}
    return labels | {name: values.ravel().tolist() for name, values in numbers.items()}


def is_listed(fit: Record, term: str) -> bool:
    """Beside absorbed effects the intercept only centres them, so tables for reading leave it out."""
    return not (fit.absorbed and term == INTERCEPT)


def shown(error: float, *values: float) -> list[str]:
    """Values to the digits that their standard error warrants. One that is missing is blank."""
    places = 2 - int(np.floor(np.log10(error))) if 0 < error < np.inf else 99

    def text(value: float) -> str:
        return f"{value:.{max(places, 0)}f}" if places <= 8 and abs(value) < 1e12 else f"{value:.6g}"

    return ["" if np.isnan(value) else text(value) for value in values]


def cells(fit: Record) -> list[list[str]]:
    """The header and the rows."""
    percent = f"{100 * fit.level:g}%"
    rows = [["response", "term", "estimate", "std error", f"{percent} lower", f"{percent} upper", "p", "least squares"]]
    for response, term, estimate, error, lower, upper, p, linear in zip(*columns(fit).values(), strict=True):
        if not is_listed(fit, term):
            continue
        *figures, beside = shown(error, estimate, error, lower, upper, linear)
        rows.append([response, term, *figures, "" if np.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}", beside])
    return rows


def _r_squared(fit: Record) -> dict[str, str]:
    """Each response's R², if the fit has one."""
    values = [] if fit.r_squared is None else zip(fit.responses, fit.r_squared, strict=True)
    return {response: f"{value:.3f}" for response, value in values if np.isfinite(value)}


def basis(fit: Record) -> list[str]:
    """What the estimates and their errors rest on, a sentence to a line."""
    lines = [] if fit.converged else ["NOT CONVERGED: do not rely on these figures."]
    if fit.selected is not None:
        lines.append(
            f"Chosen: {len(fit.selected):,} of {len(fit.covariates):,} covariates. Only terms named with --always "
            "have errors and intervals, since selection spoils the others."
        )
    if fit.absorbed:
        factors = (f"{factor['name']} ({factor['n_levels']:,} levels)" for factor in fit.absorbed)
        lines.append(f"Absorbed effects: {', '.join(factors)}. R-squared is within their levels.")
    if fit.adaptive is not None:
        p = fit.adaptive["p_value"]
        lines.append(f"Reference: learnt. Test that the Gaussian one gives the same slopes: p = {p:.2g}.")
    return [*lines, f"Standard errors: {fit.errors['description']}. Intervals: {fit.errors['interval']}."]


def facts(fit: Record, verbose: bool = False) -> list[str]:
    """What a reader needs beside the coefficients, a sentence to a line. `verbose` adds the solver's account."""
    lines = [
        rows_used(fit.n_rows, fit.n_dropped, fit.dropped),
        f"Set aside as gross errors: {fit.n_set_aside:,} of those rows."
        if fit.screen
        else "Set aside as gross errors: none, since rows were not screened.",
        *basis(fit),
    ]
    if shares := _r_squared(fit):
        lines.append(f"Robust R-squared: {', '.join(f'{share} for {name}' for name, share in shares.items())}.")
    lines.append("A slope is how far the responses shift for one unit of its term.")
    if not fit.absorbed:
        lines.append("The intercept is a median of what remains, not a mean.")
    return lines + _solver_facts(fit) * verbose


def _solver_facts(fit: Record) -> list[str]:
    stage, check = {"blocks": "exact blocks", "prices": "shared prices"}.get(fit.stage, fit.stage), fit.certificate
    return [
        f"{'Converged' if fit.converged else 'Stopped'} after {fit.passes} passes, by {stage}: "
        f"loss {fit.loss:.6g}, moment residual {check['moment_residual']:.2g} standard errors, "
        f"marginal error {check['marginal_residual']:.2g}, duality gap {check['duality_gap']:.2g}.",
        *(
            f"Loss term for {', '.join(term['responses'])}: "
            + (f"{term['points']:,} reference points, " if term["points"] else "a round reference, ")
            + f"resolution {term['resolution']:.2g}, smoothing {term['smoothing']:.2g}."
            for term in fit.terms or ()
        ),
    ]


def by_response(rows: layout.Grid, spaced: bool = True) -> list[list[str]]:
    """For a terminal: each response as a heading above its rows, in place of a column."""
    lines: list[list[str]] = []
    for response, run in groupby(rows, itemgetter(0)):
        lines += [[""]] * bool(spaced and lines) + [[f"{response}:"]] * bool(response) + [list(row[1:]) for row in run]
    return lines


def two_lines(header: list[str]) -> layout.Grid:
    """The header that goes with `by_response`. Its columns are narrow, to leave room for the terms."""
    upper, _, lower = zip(*(title.rpartition(" ") for title in header[1:]), strict=True)
    return [upper, lower]


def render(fit: Record, style: TableFormat, verbose: bool = False) -> str:
    require_choice("format", style, FORMATS)
    if style == "csv":
        table = columns(fit)
        return "\n".join(map(csv_line, [list(table), *zip(*table.values(), strict=True)]))
    rows, notes = cells(fit), facts(fit, verbose)
    if style != "table":
        return (layout.markdown if style == "markdown" else layout.latex)(rows, notes)
    return "\n".join(layout.terminal(two_lines(rows[0]), by_response(rows[1:])) + layout.wrapped(notes))
