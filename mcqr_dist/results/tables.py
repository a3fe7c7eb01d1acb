"""A fit as a table of text."""

import numpy as np
from scipy.special import stdtr

from mcqr_dist.results.record import Record
from mcqr_dist.text import aligned, printable, rows_used

INTERCEPT = "(intercept)"


def columns(fit: Record) -> dict[str, list]:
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
    numbers["p_value"] = 2 * stdtr(
        fit.errors["degrees_of_freedom"], -np.abs(numbers["estimate"] / numbers["std_error"])
    )
    numbers["least_squares"] = fit.least_squares.ravel()
    terms = [INTERCEPT, *fit.covariates]
    labels = {"response": [name for name in fit.responses for _ in terms], "term": terms * len(fit.responses)}
    return labels | {name: values.tolist() for name, values in numbers.items()}


def cells(fit: Record) -> list[list[str]]:
    """The header and the rows, with each estimate shown to the digits that its standard error warrants."""
    percent = f"{100 * fit.level:g}%"
    rows = [
        [
            "response",
            "term",
            "estimate",
            "std error",
            f"{percent} lower",
            f"{percent} upper",
            "p",
            "least squares",
        ]
    ]
    for response, term, estimate, error, lower, upper, p, linear in zip(*columns(fit).values(), strict=True):
        places = 2 - int(np.floor(np.log10(error))) if 0 < error < np.inf else 99
        shown = [
            f"{value:.{max(places, 0)}f}" if places <= 8 and abs(value) < 1e12 else f"{value:.6g}"
            for value in (estimate, error, lower, upper, linear)
        ]
        rows.append([response, term, *shown[:4], "<0.001" if p < 0.001 else f"{p:.3f}", shown[4]])
    return rows


def facts(fit: Record) -> list[str]:
    """What a reader needs beside the coefficients, a sentence to a line."""
    stage = {"blocks": "exact blocks", "prices": "shared prices"}[fit.stage]
    check = fit.certificate
    return [
        rows_used(fit.n_rows, fit.n_dropped, fit.dropped),
        f"{'Converged' if fit.converged else 'NOT CONVERGED'} after {fit.passes} passes, by {stage}: "
        f"UᵀπX is {check['moment_residual']:.2g} standard errors, marginal error {check['marginal_residual']:.2g}, "
        f"duality gap {check['duality_gap']:.2g}.",
        f"Standard errors: {fit.errors['description']}. Intervals: {fit.errors['interval']}.",
        "A slope is the shift of the whole distribution of the responses per unit of its term; "
        "the intercept is the spatial median of what remains, not its mean.",
    ]


def as_text(fit: Record) -> str:
    return aligned(cells(fit), 2) + "\n\n" + "\n".join(map(printable, facts(fit)))
