"""Restating a fit's uncertainty: from bootstrap draws, at another level, or by another kind of interval."""

from dataclasses import replace
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.inference.intervals import normal_interval, percentile_interval, simultaneous_interval, spread_of
from mcqr_dist.options import INTERVALS, require_level
from mcqr_dist.results.record import Record

_PERCENTILE_TAIL = 5  # by default, percentile intervals need this many draws beyond each end
_SIMULATED = 4000
_FAILED_NOTE = "bootstrap replicates did not converge"


def uncertainty_fields(std_error: Floats, lower: Floats, upper: Floats) -> dict[str, Any]:
    """The record's fields for arrays (d, 1 + p) that hold the intercept's figures first."""
    arrays = {"std_error": std_error, "ci_lower": lower, "ci_upper": upper}
    return {name: a[:, 1:] for name, a in arrays.items()} | {f"intercept_{name}": a[:, 0] for name, a in arrays.items()}


def all_draws(fit: Record) -> Floats:
    """The draws (B, d, 1 + p), intercepts first."""
    assert fit.draws is not None
    assert fit.intercept_draws is not None
    return np.dstack([fit.intercept_draws, fit.draws])


def with_intervals[F: Record](fit: F, level: float | None, kind: str | None) -> F:
    level, kind = fit.level if level is None else level, kind or fit.errors["interval"]
    require_level(level)
    estimates, errors, degrees = fit.estimates, fit.all_std_errors, fit.all_degrees_of_freedom
    if kind == "normal":
        ends = normal_interval(estimates, errors, degrees, level)
    elif kind == "simultaneous":
        from mcqr_dist.inference.bootstrap import multiplier_draws

        if fit.draws is None or len(fit.draws) * (1 - level) < _PERCENTILE_TAIL:
            draws = np.array([*multiplier_draws(estimates, errors, fit.correlation, 0, range(_SIMULATED)).values()])
        else:
            draws = all_draws(fit)
        ends = simultaneous_interval(estimates, errors, draws, degrees, level)
    elif kind != "percentile":
        raise InputError(f"The kind of interval must be one of {', '.join(INTERVALS)}, not {kind!r}.")
    elif fit.draws is None or (len(fit.draws) + 1) * (1 - level) < 2 - 1e-9:
        needed = int(np.ceil(2 / (1 - level) - 1 - 1e-9))
        raise InputError(f"Percentile intervals at level {level:g} need a bootstrap of {needed:,} replicates or more.")
    else:
        degrees = replace(fit, replicates=None).all_degrees_of_freedom  # quantiles allow for their own noise
        ends = percentile_interval(estimates, all_draws(fit), degrees, level)
    return replace(fit, level=float(level), errors=fit.errors | {"interval": kind}, **uncertainty_fields(errors, *ends))


def with_draws[F: Record](fit: F, kind: str, seed: int, draws: dict[int, Floats | None], interval: str | None) -> F:
    """The fit with errors and intervals from these draws, by replicate number. None marks a failed one."""
    numbers = [number for number in sorted(draws) if draws[number] is not None]
    failed = sorted(draws.keys() - set(numbers))
    if len(numbers) < 2:
        raise InputError(f"{len(failed):,} of {len(draws):,} {_FAILED_NOTE}, which leaves too few. Raise --max-passes.")
    stacked = np.array([draws[number] for number in numbers])
    stacked[:, np.isnan(fit.all_std_errors)] = np.nan
    errors, correlation = spread_of(stacked)
    notes = [note for note in fit.notes if _FAILED_NOTE not in note]
    notes += [f"{len(failed):,} of {len(draws):,} {_FAILED_NOTE} and were left out."] if failed else []
    description = f"{kind} bootstrap of {len(numbers):,} replicates, for {fit.errors['dependence']}"
    fit = replace(
        fit,
        replicates=len(numbers),
        draws=stacked[:, :, 1:],
        intercept_draws=stacked[:, :, 0],
        bootstrap={"kind": kind, "seed": int(seed), "numbers": numbers, "failed": failed, "interval": interval},
        std_error=errors[:, 1:],
        intercept_std_error=errors[:, 0],
        correlation=correlation,
        errors=fit.errors | {"method": kind, "description": description},
        notes=notes,
    )
    enough = (len(numbers) + 1) * (1 - fit.level) / 2 >= _PERCENTILE_TAIL - 1e-9
    return with_intervals(fit, None, interval or ("percentile" if enough else "normal"))
