"""The second stage of a fit with `reference="adaptive"`."""

from dataclasses import replace

import numpy as np

from mcqr_dist.errors import InputError
from mcqr_dist.files import plain
from mcqr_dist.inference.agreement import Agreement, agreement
from mcqr_dist.inference.calibration import deferred_transport
from mcqr_dist.inference.summary import summarise
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.problem import Problem
from mcqr_dist.model.terms import Term
from mcqr_dist.options import MAX_ADAPTIVE_COEFFICIENTS, FitOptions
from mcqr_dist.progress import Progress
from mcqr_dist.results.building import build_fit
from mcqr_dist.results.fit import Fit
from mcqr_dist.results.record import SavedReference
from mcqr_dist.solvers.adaptation import adapt
from mcqr_dist.solvers.solve import Solution
from mcqr_dist.solvers.stopping import worst
from mcqr_dist.transport.profiles import MIDDLE, PLACES

_NOTED_P_VALUE = 0.01  # the summary gives any


def require_room_to_adapt(d: int, p: int) -> None:
    if d * p > MAX_ADAPTIVE_COEFFICIENTS:
        raise InputError(
            f"The model has {d * p:,} coefficients (responses × covariates), and the limit with an adaptive reference "
            f"is {MAX_ADAPTIVE_COEFFICIENTS:,}. Fit fewer responses at a time, or drop --reference adaptive."
        )


def fit_adaptively(
    dataset: Dataset, first_problem: Problem, first: Solution, options: FitOptions
) -> tuple[Fit, Problem, Solution]:
    """From the solution under the Gaussian reference to the fit under a learnt one."""
    problem, solution, asymmetry = adapt(first_problem, first, dataset.report)
    if solution is not first:
        status, passes = worst(first.status, solution.status), first.passes + solution.passes
        solution = replace(solution, status=status, passes=passes, history=first.history + solution.history)
    dataset.report(Progress("standard errors"))
    found = agreement((first_problem, first), (problem, solution))
    [summary] = problem.rows.unrecorded().run([summarise(problem, solution)])
    fit = build_fit(dataset, problem, solution, found.errors, summary, options)
    adaptive = {
        "references": [_saved(term, share) for term, share in zip(problem.terms, asymmetry, strict=True)],
        "gaussian_coef": found.coef,
        "gaussian_std_error": found.std_error,
        "p_value": found.p_value,
    }
    # Ranks need a reference that grows outwards, which a learnt one need not, so they keep the Gaussian one.
    ranked = [
        end._replace(slopes=solution.slopes[term.columns])
        for term, end in zip(first_problem.terms, first.terms, strict=True)
    ]
    transport = deferred_transport(first_problem, replace(first, terms=ranked, centre=solution.centre))
    terms = [
        saved if term.profile is None else saved | {"points": 0, "smoothing": 0.0, "error_smoothing": 0.0}
        for saved, term in zip(fit.terms or [], problem.terms, strict=True)
    ]
    notes = fit.notes + _notes(fit, found, asymmetry)
    return replace(fit, adaptive=plain(adaptive), transport=transport, terms=terms, notes=notes), problem, solution


def _saved(term: Term, asymmetry: float | None) -> SavedReference:
    if term.profile is None:
        return {"points": term.points.tolist(), "profile": None, "asymmetry": asymmetry}
    profile = np.column_stack([PLACES * np.sqrt(term.dim), term.profile])[MIDDLE:-1]
    return {"points": None, "profile": profile.tolist(), "asymmetry": asymmetry}


def _notes(fit: Fit, found: Agreement, asymmetry: list[float | None]) -> list[str]:
    if all(share is None for share in asymmetry):
        return ["The responses are too coarse to learn a reference from, so this is the default fit."]
    if found.p_value >= _NOTED_P_VALUE:
        return []
    a, j = np.unravel_index(np.nanargmax(np.abs(found.gaps)), found.gaps.shape)
    return [
        f"The learnt and the Gaussian reference give different slopes (p = {found.p_value:.1g}): that of "
        f"{fit.responses[a]} on {fit.covariates[j]} is {fit.coef[a, j]:.4g} here and {found.coef[a, j]:.4g} there. So "
        "the covariates change the spread or shape of the responses, or not along a line. These slopes then follow "
        "the sharpest part of the distribution, such as its peak or its edge, and not the whole of it. For a shift "
        "of the whole, drop --reference adaptive."
    ]
