"""The fit of a formula with absorbed effects."""

from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.factors import Factor
from mcqr_dist.inference.sandwich import Sandwich
from mcqr_dist.inference.summary import Inspection
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.design import invert_gram
from mcqr_dist.model.effects import Absorption, absorb
from mcqr_dist.model.panel import LevelCounts, Panel, starts_of
from mcqr_dist.model.problem import Problem, prepare
from mcqr_dist.model.screening import Screen
from mcqr_dist.model.terms import MAX_JOINT
from mcqr_dist.options import FitOptions, has_own_reference
from mcqr_dist.progress import Progress
from mcqr_dist.results.building import build_fit
from mcqr_dist.results.effects import saved_factor
from mcqr_dist.results.fit import Fit
from mcqr_dist.saved import SavedFactor, SavedScreen
from mcqr_dist.solvers.panels import solve_with_effects
from mcqr_dist.solvers.semidual import Effects
from mcqr_dist.solvers.solve import Solution

# Under so wide a smoothing, more points than these no longer lower the error (benchmarks/panels.py).
_POINTS, _POINTS_ABOVE_TWO = 32, 128
_NO_INTERCEPT = "it depends on how the absorbed effects are normalised"


def fit_with_effects(dataset: Dataset, options: FitOptions) -> tuple[Fit, Problem, Solution]:
    absorption = absorb(dataset, options)
    problem = prepare(
        absorption.dataset, _with_few_points(options, len(dataset.source.responses)), floors=absorption.floors
    )
    problem, solution, effects = solve_with_effects(absorption, problem)
    dataset.report(Progress("standard errors"))
    errors, summary = Inspection(problem).finish(solution)
    fit = build_fit(absorption.dataset, problem, solution, _without_intercept(errors), summary, options)

    centre, absorbed = _normalised(absorption.census, _in_data_units(absorption, problem, fit.coef, effects))
    intercept = fit.intercept + centre
    fit = replace(
        fit,
        intercept=intercept,
        absorbed=absorbed,
        least_squares=_within_least_squares(absorption, problem.covariates.columns),
        screen=_screen_for_new_rows(absorption, problem, intercept, fit.coef),
        digest=dataset.digest,
        options=fit.options | {"groups": dataset.source.origin.groups},
        errors=fit.errors | {"withheld": [_NO_INTERCEPT, *fit.errors["withheld"][1:]]},
    )
    return fit, problem, solution


def _without_intercept(errors: Sandwich) -> Sandwich:
    first = np.arange(len(errors.withheld)) == 0
    each = np.tile(first, len(errors.std_error))
    return errors._replace(
        std_error=np.where(first, np.nan, errors.std_error),
        correlation=np.where(each | each[:, None], np.nan, errors.correlation),
        withheld=errors.withheld & ~first,
    )


def _with_few_points(options: FitOptions, d: int) -> FitOptions:
    if options["reference_size"] or has_own_reference(options):
        return options
    joint = d > 2 and (options["coupling"] == "joint" or (options["coupling"] == "auto" and d <= MAX_JOINT))
    return options | {"reference_size": max(_POINTS_ABOVE_TWO, 4 * d) if joint else _POINTS}


def _in_data_units(absorption: Absorption, problem: Problem, coef: Floats, effects: Effects) -> list[Floats]:
    """Each factor's effects (levels, d): what the sweep took from the residuals, and what the solver added."""
    census, colour = absorption.census, problem.pilot.colour()
    width, d = absorption.dataset.width, len(coef)
    residual = np.eye(width, d, d - width)  # takes a row's x and y to its residual
    residual[problem.covariates.columns] = -coef.T
    shared = absorption.shared @ residual
    local = absorption.panels.total(partial(_local_means, residual, shared, census.n_local))
    parts = [local + effects.local @ colour.T, *np.split(shared + effects.shared @ colour.T, census.edges[1:-1])]
    return [parts[at] for at in np.argsort(census.order)]


def _normalised(census: LevelCounts, effects: list[Floats]) -> tuple[Floats, list[SavedFactor]]:
    """The sum of the factors' median effects, and the effects less those medians, of the levels that have rows."""
    centres, saved = [], []
    for factor, counts, values in zip(census.factors, census.counts, effects, strict=True):
        used = values[counts > 0]
        centres.append(np.median(used, axis=0))
        saved.append(saved_factor(Factor(factor.name, [*compress(factor.labels, counts)]), used - centres[-1]))
    return np.sum(centres, axis=0), saved


def _local_means(residual: Floats, shared: Floats, n_local: int, panel: Panel) -> Floats:
    starts, means = starts_of(panel.levels)[:-1], np.zeros((n_local, shared.shape[1]))
    values = panel.values @ residual - shared[panel.levels[1:]].sum(axis=0)
    sums, weights = (np.add.reduceat(part, starts) for part in (values * panel.weights[:, None], panel.weights))
    means[panel.levels[0, starts]] = np.divide(sums, weights[:, None], out=values[starts], where=weights[:, None] > 0)
    return means


def _within_least_squares(absorption: Absorption, columns: list[int]) -> Floats:
    """With no intercept, which would depend on how the effects are normalised."""
    scatter, p = absorption.within, len(absorption.dataset.source.covariates)
    with np.errstate(over="ignore", invalid="ignore"):
        slopes = scatter[p:, columns] @ invert_gram(scatter[np.ix_(columns, columns)])
    return np.column_stack([np.full(len(slopes), np.nan), slopes])


def _screen_for_new_rows(
    absorption: Absorption, problem: Problem, intercept: Floats, coef: Floats
) -> SavedScreen | None:
    """The fit's own screen takes swept covariates. This one takes them as they are read, and y net of the effects."""
    if (screen := problem.screen) is None:
        return None
    columns = problem.covariates.columns
    marginals = absorption.marginals.about(columns, np.zeros(len(columns)))
    pilot = screen.pilot._replace(centre=intercept, slopes=coef)
    return Screen.first(pilot, marginals, screen.n)._replace(by_harm=screen.by_harm).to_dict()
