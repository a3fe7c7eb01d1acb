"""The sandwich as fields of a saved fit, and the notes that go with it."""

from typing import Any

from mcqr_dist.arrays import Floats
from mcqr_dist.inference.intervals import normal_interval
from mcqr_dist.inference.sandwich import Sandwich
from mcqr_dist.model.problem import Problem
from mcqr_dist.results.uncertainty import uncertainty_fields


def error_fields(problem: Problem, errors: Sandwich, estimates: Floats, groups: str | None) -> dict[str, Any]:
    """The record's fields for estimates (d, 1 + p). `groups` is what the rows were grouped by."""
    options, dependence = problem.options, "independent rows"
    if errors.n_groups is not None:
        dependence = f"{errors.n_groups:,} independent groups"
    elif options["serial"] is not None:
        dependence = f"rows dependent within {options['serial']:,} of each other"
    ends = normal_interval(estimates, errors.std_error, errors.degrees_of_freedom, options["level"])
    return uncertainty_fields(errors.std_error, *ends) | {
        "correlation": errors.correlation,
        "errors": {
            "method": "sandwich",
            "description": f"sandwich, for {dependence}",
            "dependence": dependence,
            "degrees_of_freedom": float(errors.degrees_of_freedom),
            "shape_noise": errors.shape_noise,
            "n_groups": errors.n_groups,
            "inflation": errors.inflation,
            "interval": "normal",
        },
    }


def error_notes(problem: Problem, errors: Sandwich) -> list[str]:
    notes, options = [], problem.options
    typical = (1 + len(problem.covariates.names)) / problem.n_effective
    if typical > 0.25:
        notes.append("There are fewer than four rows for each term, so the intervals are only rough.")
    elif errors.leverage.value > min(0.99, max(0.1, 10 * typical)):
        notes.append(
            f"Row {errors.leverage.row:,} has leverage {errors.leverage.value:.2f}, against {typical:.2g} on average. "
            "The fit leans on it: check that row."
        )
    if (
        errors.serial_correlation > 0.03
        and options["serial"] is None
        and errors.n_groups is None
        and not problem.standardisation.noiseless
    ):
        notes.append(
            f"The scores of neighbouring rows are correlated (up to {errors.serial_correlation:.2f}), so the standard "
            "errors are probably too small. If rows are dependent, use --groups or --serial."
        )
    if errors.degrees_of_freedom < min(20, problem.n_effective / 10) and (errors.n_groups or options["serial"]):
        notes.append(
            f"The standard errors rest on only {errors.degrees_of_freedom + 1:.0f} independent runs or groups of rows."
        )
    return notes
