"""The sandwich as fields of a saved fit, and the notes that go with it."""

from itertools import compress
from typing import Any

from mcqr_dist.arrays import Floats
from mcqr_dist.inference.intervals import normal_interval
from mcqr_dist.inference.sandwich import Sandwich
from mcqr_dist.model.problem import Problem
from mcqr_dist.results.record import SavedErrors
from mcqr_dist.results.uncertainty import uncertainty_fields
from mcqr_dist.text import listed

_NAMED = 3  # of the terms that one note is about
_FEW_DEGREES = 20
_NOTED_CORRELATION = 0.03  # between neighbours' scores, which makes the standard errors about as much too small


def error_fields(problem: Problem, errors: Sandwich, estimates: Floats, groups: str | None) -> dict[str, Any]:
    """The record's fields for estimates (d, 1 + p). `groups` is what the rows were grouped by."""
    dependence, noise = _dependence(problem, errors, groups), errors.noise
    saved: SavedErrors = {
        "method": "sandwich",
        "description": f"sandwich, for {dependence}",
        "dependence": dependence,
        "degrees_of_freedom": errors.degrees_of_freedom,
        "shape_noise": noise.shape,
        "n_groups": errors.n_groups,
        "interval": "normal",
        "term_degrees_of_freedom": noise.degrees.tolist(),
        "withheld": [f"a single {_unit(problem, errors)} decides it" if gone else None for gone in errors.withheld],
        "curvature_noise": noise.curvature,
    }
    if noise.overlap.ndim:
        saved["overlap"] = noise.overlap.tolist()
    ends = normal_interval(estimates, errors.std_error, noise.degrees, problem.options["level"])
    return uncertainty_fields(errors.std_error, *ends) | {"correlation": errors.correlation, "errors": saved}


def _dependence(problem: Problem, errors: Sandwich, groups: str | None) -> str:
    """What was taken to be independent."""
    by = "" if groups in (None, "(array)") else f" ({groups})"
    if len(errors.group_counts) == 2:
        first, second = errors.group_counts
        return f"{first:,} by {second:,} two-way groups{by}, with rows independent if they share neither"
    if errors.n_groups is not None:
        return f"{errors.n_groups:,} independent groups{by}"
    if (serial := problem.options["serial"]) is not None:
        return f"rows that are independent when {serial:,} or more apart"
    return "independent rows"


def _unit(problem: Problem, errors: Sandwich) -> str:
    return "group" if errors.group_counts else "row" if problem.options["serial"] is None else "run of rows"


def _withheld_note(problem: Problem, errors: Sandwich) -> str:
    terms = [*compress(["the intercept", *problem.covariates.names], errors.withheld)]
    it = "it" if len(terms) == 1 else "each"
    return (
        f"No standard error is given for {listed(terms, _NAMED)}: a single {_unit(problem, errors)} decides {it}, "
        "so the data cannot say how uncertain it is."
    )


def error_notes(problem: Problem, errors: Sandwich) -> list[str]:
    notes, options = [_withheld_note(problem, errors)] if errors.withheld.any() else [], problem.options
    typical = (1 + len(problem.covariates.names)) / problem.n_effective
    if typical > 0.25:
        notes.append("There are fewer than four rows for each term, so the intervals are only rough.")
    elif errors.leverage.value > min(0.99, max(0.1, 10 * typical)):
        notes.append(
            f"Row {errors.leverage.row:,} has leverage {errors.leverage.value:.2f}, against {typical:.2g} on average. "
            "The fit leans on it: check that row."
        )
    if (
        errors.serial_correlation > _NOTED_CORRELATION
        and options["serial"] is None
        and errors.n_groups is None
        and not problem.standardisation.noiseless
    ):
        notes.append(
            f"The scores of neighbouring rows are correlated (up to {errors.serial_correlation:.2f}), so the standard "
            "errors are probably too small. If rows are dependent, use --groups or --serial."
        )
    dependent = errors.n_groups or options["serial"]
    if dependent and errors.degrees_of_freedom < min(_FEW_DEGREES, problem.n_effective / 10):
        notes.append(
            f"The standard errors rest on only {errors.degrees_of_freedom + 1:.0f} independent runs or groups of rows."
        )
    return notes
