"""One round of selection: with the chosen terms unpenalised, the penalty and the group lasso on all the others."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import SolverError
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.design import invert_gram
from mcqr_dist.model.problem import Problem
from mcqr_dist.options import covariate_limit
from mcqr_dist.selection.candidates import Candidates
from mcqr_dist.selection.scores import DRAWS, Geometry, Signs, View, WideQuery, WideSums, WorkingSet
from mcqr_dist.solvers.lasso import GroupPenalty, Part, PenalisedSolution, solve_penalised
from mcqr_dist.solvers.solve import solve

_MARGIN = 1.01  # on the simulated quantile, as in Wang, Peng, Bradic, Li and Wu (2020)
_DRAWN_CELLS = 2**23  # in one pass's sums; wider data takes more passes for its draws
_FIRST_WORKING_SET = 16  # terms; it then doubles, which sets the time and not the solution
_LEAST_LEFT = 0.05  # of the signed scores' square; it bounds the penalty when the chosen columns explain them all
_PRECISION = 0.05  # of the lasso, in standard errors; the refit decides the slopes
_RUN, _FEWEST_RUNS = 4, 8  # runs of so many times `serial` rows are nearly independent, and fewer runs hide any signal
_LEAST_VARIANCE = 0.01  # of a term's scores, below which it has nothing left to explain


class Round:
    """Scores are measured in penalties, so that a term enters above 1."""

    def __init__(
        self,
        candidates: Candidates,
        dataset: Dataset,
        problem: Problem,
        view: View,
        closed: list[int],
        level: float,
    ) -> None:
        """`problem` is that of `dataset`, which holds the chosen columns. Chance lets a term in at rate `level`."""
        self.candidates, self.problem, self.view = candidates, problem, view
        self._signs = Signs(candidates.keys, _run_length(problem), problem.options["seed"])
        rows = dataset.passes(dataset.kept(dataset.rows.map(problem.covariates.select).map(view.of_chosen)))
        sample = view.tamed(problem.unscreened).with_weight().normalised()
        self.solution = solve(replace(problem, rows=rows, sample=sample, blocks=None))
        self.parts, squares = [], 0.0
        for term, end in zip(problem.terms, self.solution.wide, strict=True):
            variance = rows.total(end.query(term)).variance
            gain = max(variance, _LEAST_VARIANCE) ** -0.5  # smoothing over ties shrinks a response's scores
            squares += term.dim * variance * gain**2
            metric = end.hessian + end.metric
            self.parts.append(Part(term, end.smoothing, gain, end.solution.slopes, end.solution.prices, metric))
        self.geometry, sizes, quantile = self._simulate(closed, level, squares)
        self.penalty = max(problem.options["penalty"] * _MARGIN * quantile, 1e-300)
        self.scores = sizes / self.penalty

    def _simulate(self, closed: list[int], level: float, squares: float) -> tuple[Geometry, Floats, float]:
        """Each term's score, and the largest under random signs at `level`. `squares` is the mean of ‖u‖²."""
        candidates, d = self.candidates, len(self.problem.pilot.centre)
        step = max(_DRAWN_CELLS // (d * len(candidates.source.covariates)), 1)
        batches = [range(start, min(start + step, DRAWS)) for start in range(0, DRAWS, step)]
        blocks = [term.columns for term in candidates.terms if len(term.columns) > 1]
        largest, explained = list[float](), 0.0
        for draws in batches:
            sums = self._wide(self.view, self.parts, draws, blocks if draws.start == 0 else None)
            if draws.start == 0:
                geometry = Geometry(sums, candidates.terms, closed, d)
            sizes = geometry.sizes(sums.scores)
            largest.extend(sizes[1:].max(axis=1, initial=0.0))
            explained += np.sum((sums.scores.free[d:] @ geometry.root.T) ** 2) / DRAWS
        # Signs turn a part of the scores towards the chosen columns, where the fitted scores have none.
        left = max(1 - explained / max(squares, 1e-300), _LEAST_LEFT)
        return geometry, sizes[0], float(np.quantile(largest, 1 - level, method="weibull") / np.sqrt(left))

    @property
    def far_rows(self) -> float:
        """About how many rows the view leaves out."""
        whole = self.problem.moments.weight / self.problem.basis.weight
        return float(self.problem.n_effective * (whole - self.geometry.gram[0, 0]))

    def entering(self) -> list[int]:
        """The terms that the lasso makes nonzero, strongest first. Its optimality is checked on all columns."""
        working, scores, solution = list[int](), self.scores, None
        room = covariate_limit(self.geometry.d)
        while len(self.candidates.columns(working)) < room:
            scores = np.where(np.isin(np.arange(len(scores)), working), 0, scores)
            strongest = np.argsort(-scores, kind="stable")[: max(_FIRST_WORKING_SET, len(working))]
            if not (violating := strongest[scores[strongest] > 1].tolist()):
                break
            widths = np.cumsum([len(self.candidates.terms[at].columns) for at in violating])
            working += violating[: 1 + np.searchsorted(widths, room)]
            residuals, solution = self._lasso(working, self.parts if solution is None else solution.parts)
            scores = self.geometry.sizes(self._wide(residuals, solution.parts).scores)[0] / self.penalty
        if solution is None:
            return []
        # The strongest term is nonzero in any case, if perhaps within the penalty's rounded tip.
        return [at for at, nonzero in zip(working, solution.nonzero[1:], strict=True) if nonzero] or working[:1]

    def weak(self, chosen: list[int], kept: list[int], share: float) -> list[int]:
        """Those of the `chosen` that would score under `share` if they were left out, dropping the weakest first.

        The scores follow from the slopes, taking the loss to be quadratic.
        """
        problem, terms = self.problem, self.candidates.terms
        fitted = {column: place for place, column in enumerate(self.view.chosen)}
        places = {at: [fitted[j] for j in terms[at].columns if j in fitted] for at in chosen if at not in kept}
        units = np.abs(problem.basis.whitener).max(axis=0, initial=0.0)
        whitener, moves = problem.basis.whitener / units, np.vstack([part.slopes for part in self.parts])
        slopes = self._stiffness[:, None] * (problem.pilot.whitener @ problem.pilot.slopes / units + moves @ whitener)
        precision = whitener.T @ invert_gram(self.geometry.gram)[1:, 1:] @ whitener
        allowances = dict(zip(places, self.geometry.allowance(np.array([*map(len, places.values())])), strict=True))

        def score(at: int) -> float:
            own = slopes[:, places[at]]
            square = np.vdot(own @ invert_gram(precision[np.ix_(places[at], places[at])]), own)
            return float(np.sqrt(square)) / allowances[at]

        weak = []
        while places and score(weakest := min(places, key=score)) <= share * self.penalty:
            weak.append(weakest)
            gone = places.pop(weakest)
            sweep = invert_gram(precision[np.ix_(gone, gone)]) @ precision[gone]
            slopes, precision = slopes - slopes[:, gone] @ sweep, precision - precision[:, gone] @ sweep
        return weak

    @cached_property
    def _stiffness(self) -> Floats:
        """How fast each whitened response's score changes with its slope on an orthonormal column."""
        variance = max(np.trace(self.geometry.gram[1:, 1:]), 1e-300)
        curvatures = (np.diag(end.schur_complement[1]) for end in self.solution.wide)
        return np.concatenate(
            [
                part.gain * curvature.reshape(part.slopes.shape).sum(axis=1) / variance
                for part, curvature in zip(self.parts, curvatures, strict=True)
            ]
        )

    def _lasso(self, working: list[int], start: list[Part]) -> tuple[WorkingSet, PenalisedSolution]:
        candidates, options = self.candidates, self.problem.options
        free, own = zip(*map(self.geometry.mixing, working), strict=True)
        columns, mixing = candidates.columns(working), np.hstack([np.vstack(free), block_diag(*own)])
        residuals = WorkingSet(self.view, columns, candidates.scaling.of(columns), mixing)
        groups = np.repeat(np.arange(1 + len(working)), [len(self.view.chosen), *map(len, own)])
        penalty = GroupPenalty(groups, np.r_[0, self.penalty * self.geometry.allowances[working]])
        rows = candidates.passes(residuals, len(groups) + self.geometry.d)
        parts, precision = [_grown(part, len(groups)) for part in start], _PRECISION / np.sqrt(self.problem.n_effective)
        [solution] = rows.run([solve_penalised(parts, penalty, precision, options["max_passes"])])
        if solution.status != "converged":
            raise SolverError(
                f"The lasso that selects covariates stopped early ({solution.status}). Raise --max-passes."
            )
        return residuals, solution

    def _wide(
        self,
        residuals: View | WorkingSet,
        parts: list[Part],
        draws: range = range(0),
        blocks: list[range] | None = None,
    ) -> WideSums:
        sums = self.candidates.rows.total(
            WideQuery(residuals, parts, self.candidates.scaling, self._signs, draws, blocks)
        )
        assert sums is not None
        return sums


def _grown(part: Part, p: int) -> Part:
    """A start on `p` covariates, with zeros on the new ones."""
    k, known = part.slopes.shape
    metric = block_diag(np.eye(k * p), part.metric[k * known :, k * known :])
    return part._replace(slopes=np.pad(part.slopes, ((0, 0), (0, p - known))), metric=metric)


def _run_length(problem: Problem) -> int | None:
    """How many neighbouring rows share a sign."""
    if (serial := problem.options["serial"]) is None:
        return None
    return int(np.clip(problem.moments.n_rows // _FEWEST_RUNS, serial, _RUN * serial))
