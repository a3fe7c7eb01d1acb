"""From the solver's units to the result that users read."""

import os
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from mcqr_dist.files import plain
from mcqr_dist.inference.calibration import deferred_transport
from mcqr_dist.inference.sandwich import Sandwich
from mcqr_dist.inference.summary import Summary
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.problem import Problem
from mcqr_dist.model.terms import splits_coarse_responses
from mcqr_dist.options import FitOptions, WhereOptions, column_list, declared, has_own_reference
from mcqr_dist.results.fit import Fit
from mcqr_dist.results.record import SavedTerm
from mcqr_dist.results.reporting_errors import error_fields, error_notes
from mcqr_dist.solvers.solve import Solution
from mcqr_dist.solvers.stopping import Status

_ADVICE: dict[Status, str] = {
    "out of passes": "It ran out of passes: raise --max-passes, or --tol.",
    "stalled": "No step lowers the loss beyond rounding error, so more passes will not help: raise --tol.",
    "far from the pilot": "Gross errors have carried it far from most rows: drop --keep-all-rows and --no-standardize.",
}
_NOTED_SET_ASIDE = 0.01  # of the rows; the summary gives any count
_NOTED_ATOM = 0.2  # of the rows; from about here the smoothing is wider than the errors' own


def build_fit(
    dataset: Dataset, problem: Problem, solution: Solution, errors: Sandwich, summary: Summary, options: FitOptions
) -> Fit:
    source, origin, moments = dataset.source, dataset.source.origin, problem.moments
    estimates = problem.in_data_units(solution.slopes, solution.centre)
    certificates = np.array([term.certificate for term in solution.terms])
    losses, gaps = _in_loss_units(problem, solution, options)
    return Fit(
        responses=source.responses,
        covariates=problem.covariates.names,
        intercept=estimates[:, 0],
        coef=estimates[:, 1:],
        **error_fields(problem, errors, estimates, origin.groups),
        level=float(options["level"]),
        n_rows=moments.n_rows,
        n_dropped=moments.n_dropped,
        dropped=replace(origin, reasons=moments.reasons).to_dict()["dropped"],
        converged=solution.status == "converged",
        passes=solution.passes,
        loss=losses,
        r_squared=summary.r_squared,
        certificate={
            "moment_residual": float(np.linalg.norm(certificates[:, 0])),
            "marginal_residual": float(certificates[:, 1].max()),
            "duality_gap": gaps,
        },
        stage="blocks" if any(map(problem.is_exact, problem.terms)) else "prices",
        notes=_notes(dataset, problem, solution, summary.n_set_aside, options) + error_notes(problem, errors),
        least_squares=moments.least_squares(problem.covariates.columns),
        transport=deferred_transport(problem, solution),
        design=plain({"mean": problem.basis.mean, "whitener": problem.basis.whitener}),
        history=[{"stage": step.stage, "moment_residual": step.moment} for step in solution.history],
        options=plain(saved_options(options) | {"weights": origin.weights, "groups": origin.groups}),
        digest=dataset.digest,
        encoding=problem.covariates.encoding,
        status=solution.status,
        n_set_aside=summary.n_set_aside,
        kept_weight=summary.kept_weight,
        screen=problem.screen and problem.screen.to_dict(),
        terms=_terms(source.responses, problem, solution),
        versions=dict(_versions()),
    )


def _in_loss_units(problem: Problem, solution: Solution, options: FitOptions) -> tuple[float, float]:
    """The loss and its gap for the reference as given; without standardising, in the responses' own units too."""
    unit = 1.0 if options["standardize"] else 1 / problem.pilot.whitener[0, 0]
    loss = gap = 0.0
    for term, end in zip(problem.terms, solution.terms, strict=True):
        loss += unit * term.scale * end.loss
        gap += unit * term.scale * end.certificate.duality_gap
        if not options["standardize"]:  # a reference that is not centred also sees the mean residual
            loss += np.sum(term.offset * problem.moments.y_mean[term.columns])
    return float(loss), float(gap)


def _terms(responses: list[str], problem: Problem, solution: Solution) -> list[SavedTerm]:
    """The decisions behind each term of the loss."""
    order = np.argsort(problem.standardisation.coarse & splits_coarse_responses(problem.options), kind="stable")
    return [
        {
            "responses": [responses[at] for at in order[term.columns]],
            "points": term.size,
            "resolution": term.step,
            "smoothing": smoothing.width + smoothing.floor,
            "error_smoothing": wide.smoothing.width + wide.smoothing.floor,
        }
        for term, smoothing, wide in zip(problem.terms, solution.smoothings, solution.wide, strict=True)
    ]


def saved_options(options: FitOptions) -> dict[str, Any]:
    saved: dict[str, Any] = {name: value for name, value in options.items() if name not in declared(WhereOptions)}
    for name in ("weights", "groups"):
        if (value := saved[name]) is not None:
            named = isinstance(value, str) or (
                isinstance(value, list | tuple) and len(value) < 100 and isinstance(value[0], str)
            )
            saved[name] = ",".join(column_list(name, value)) if named else "(array)"
    if has_own_reference(options):
        given: Any = options["reference"]
        saved["reference"] = np.asarray(given) if np.ndim(given) else np.load(os.fspath(given))
    return saved


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("mcqr-dist", "numpy", "scipy", "numba", "pot")}


def _notes(dataset: Dataset, problem: Problem, solution: Solution, n_set_aside: int, options: FitOptions) -> list[str]:
    notes, found = [*dataset.source.origin.notes, *problem.covariates.notes], problem.standardisation
    if solution.status != "converged":
        notes.append(f"The fit did not converge, so do not rely on it. {_ADVICE[solution.status]}")
    if (share := n_set_aside / problem.moments.n_rows) >= _NOTED_SET_ASIDE:
        notes.append(
            f"{n_set_aside:,} of the rows ({share:.0%}) lie so far from the rest that they were set aside. "
            "`outliers` lists them, and --keep-all-rows keeps them."
        )
    _, spreads, steps, atoms = found.resolution
    for name, atom, share, step, spread in zip(
        dataset.source.responses, atoms, found.atom_shares, steps, spreads, strict=True
    ):
        if options["standardize"] and share > _NOTED_ATOM and step < spread / 4:
            notes.append(
                f"About {share:.0%} of {name} is one value, {atom:.12g}. Its slopes are shifts of all its values, "
                "between a median's and a mean's. They are not a censored (Tobit) model's."
            )
    return notes
