"""A fit as a table of text, in each format. Names stay text in all of them."""

import html
import re

import numpy as np
from scipy.special import stdtr

from mcqr_dist.errors import InputError
from mcqr_dist.options import FORMATS, TableFormat
from mcqr_dist.results.record import Record
from mcqr_dist.text import aligned, csv_line, printable, rows_used

INTERCEPT = "(intercept)"


def columns(fit: Record) -> dict[str, list[str] | list[float]]:
    """One row for each response and term, intercept first."""
    numbers = {
        name: np.column_stack([getattr(fit, first), getattr(fit, rest)]).ravel()
        for name, first, rest in (
            ("estimate", "intercept", "coef"),
            ("std_error", "intercept_std_error", "std_error"),
            ("ci_lower", "intercept_ci_lower", "ci_lower"),
            ("ci_upper", "intercept_ci_upper", "ci_upper"),
        )
    }
    numbers["p_value"] = 2 * stdtr(fit.degrees_of_freedom, -np.abs(numbers["estimate"] / numbers["std_error"]))
    numbers["least_squares"] = fit.least_squares.ravel()
    terms = [INTERCEPT, *fit.covariates]
    labels = {"response": [name for name in fit.responses for _ in terms], "term": terms * len(fit.responses)}
    return labels | {name: values.tolist() for name, values in numbers.items()}


def shown(error: float, *values: float) -> list[str]:
    """Values to the digits that their standard error warrants."""
    places = 2 - int(np.floor(np.log10(error))) if 0 < error < np.inf else 99
    return [f"{value:.{max(places, 0)}f}" if places <= 8 and abs(value) < 1e12 else f"{value:.6g}" for value in values]


def cells(fit: Record) -> list[list[str]]:
    """The header and the rows."""
    percent = f"{100 * fit.level:g}%"
    rows = [["response", "term", "estimate", "std error", f"{percent} lower", f"{percent} upper", "p", "least squares"]]
    for response, term, estimate, error, lower, upper, p, linear in zip(*columns(fit).values(), strict=True):
        *figures, beside = shown(error, estimate, error, lower, upper, linear)
        rows.append([response, term, *figures, "<0.001" if p < 0.001 else f"{p:.3f}", beside])
    return rows


def facts(fit: Record) -> list[str]:
    """What a reader needs beside the coefficients, a sentence to a line."""
    stage = {"blocks": "exact blocks", "prices": "shared prices"}.get(fit.stage, fit.stage)
    check = fit.certificate
    return [
        rows_used(fit.n_rows, fit.n_dropped, fit.dropped),
        f"Set aside as gross errors: {fit.n_set_aside:,} of those rows."
        if fit.screen
        else "Set aside as gross errors: none, since rows were not screened.",
        f"{'Converged' if fit.converged else 'NOT CONVERGED'} after {fit.passes} passes, by {stage}: "
        f"moment residual {check['moment_residual']:.2g} standard errors, "
        f"marginal error {check['marginal_residual']:.2g}, duality gap {check['duality_gap']:.2g}.",
        f"Standard errors: {fit.errors['description']}. Intervals: {fit.errors['interval']}.",
        "A slope is the shift of the whole distribution of the responses per unit of its term; "
        "the intercept is the spatial median of what remains, not its mean.",
    ]


def render(fit: Record, style: TableFormat) -> str:
    match style:
        case "table":
            return aligned(cells(fit), 2) + "\n\n" + "\n".join(map(printable, facts(fit)))
        case "csv":
            table = columns(fit)
            return "\n".join(map(csv_line, [list(table), *zip(*table.values(), strict=True)]))
        case "markdown":
            head, *body = ("| " + " | ".join(map(_markdown, row)) + " |" for row in cells(fit))
            return "\n".join(
                [head, "|:--|:--" + "|--:" * 6 + "|", *body, "", *(f"- {_markdown(line)}" for line in facts(fit))]
            )
        case "latex":
            # The braces keep a row that starts with [ or * from being read as an argument of the line break above.
            head, *body = (
                " & ".join(f"{{{_latex(c)}}}" if j == 0 else _latex(c) for j, c in enumerate(row)) + r" \\"
                for row in cells(fit)
            )
            lines = [r"\begin{tabular}{llrrrrrr}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
            return "\n".join([*lines, *(f"% {printable(line)}" for line in facts(fit))])
    raise InputError(f"format must be one of {', '.join(FORMATS)}, not {style!r}.")


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", html.escape(printable(text), quote=False))


def _latex(text: str) -> str:
    words = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
    return "".join(
        rf"\text{words[c]}{{}}" if c in words else f"\\{c}" if c in "&%$#_{}" else c for c in printable(text)
    )
