"""From a solution to its regions. Most fits are never asked for them, so the work waits until one is."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
from scipy.linalg import solve_triangular

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.execution.threads import single_blas_thread
from mcqr_dist.inference.outlines import by_term, can_be_shaped, matched_prices
from mcqr_dist.inference.pursuit import RampBasis, learn_spread
from mcqr_dist.inference.regions import Region
from mcqr_dist.inference.spread import Spread
from mcqr_dist.model.design import Basis
from mcqr_dist.model.pilot import PilotFit, Residuals, whitened
from mcqr_dist.model.problem import Problem
from mcqr_dist.randomness import uniform
from mcqr_dist.saved import SavedTransport
from mcqr_dist.solvers.solve import Solution

_HELD_CELLS, _LEAST_ROWS = 2**20, 4096  # bound the sample that a fit holds; so many rows fix a level to half a point
_LEARNING_ROWS = 8192  # bounds the time; on flights it keeps each fifth within two points (benchmarks/regions.py)
_MOST_LEVERAGE = 0.95  # a row that decides its own fitted value has no residual to enlarge
_SHEAR_REACH = 0.95  # the share of the rows that count in full
# Past this mean leverage, a new residual is largely the fit's own error, which is symmetric.
_CROWDED = 0.15


def deferred_transport(problem: Problem, solution: Solution) -> SavedTransport:
    """The `transport` of a fit, which is worked out when it is first read."""
    sample = problem.unscreened
    terms = [
        (term.points, end.prices - term.points @ solution.centre[term.columns])
        for term, end in zip(problem.terms, solution.terms, strict=True)
    ]
    calibration = _Calibration(
        sample.thinned(max(_LEAST_ROWS, _HELD_CELLS // (len(sample.z) + len(sample.y))), problem.options["seed"]),
        problem.sample.index,
        problem.covariates.names,
        problem.basis,
        problem.pilot,
        solution.slopes,
        solution.centre,
        terms,
        problem.moments.n_rows,
        problem.n_effective,
        follows_x=len(sample.z) > 0 and sample.levels is None,
    )
    return cast(SavedTransport, _Deferred(calibration))


class _Standardised(NamedTuple):
    spread: Spread | None
    residuals: Floats  # (d, n), in the data's units


@dataclass(frozen=True)
class _Calibration:
    sample: Residuals  # of all rows
    kept: Integers  # the numbers of those that have weight in the fit
    covariates: list[str]
    basis: Basis
    pilot: PilotFit
    slopes: Floats
    centre: Floats
    terms: Sequence[tuple[Floats, Floats]]  # each one's points and prices
    n_rows: int
    n_effective: float
    follows_x: bool  # whether to learn a spread; with absorbed effects, z no longer gives a row's x

    def region(self) -> Region:
        """Learn the spread, and calibrate on each residual as it would be had its row been left out."""
        sample, whitener = self.sample, self.pilot.whitener
        kept = np.isin(sample.index, self.kept)
        white: Floats = sample.y - self.centre[:, None] - self.slopes @ sample.z
        shares = sample.weights if len(sample) == self.n_rows else 1 / self.n_effective
        leverage = np.where(kept, np.minimum(shares * (1 + sample.squares), _MOST_LEVERAGE), 0)
        weights, references = sample.weights, [points for points, _ in self.terms]
        crowded = weights @ leverage > _CROWDED
        shaped = [not crowded and can_be_shaped(part, points) for part, points in by_term(white, references)]
        white /= 1 - leverage
        (own_spread, alone), (spread, together) = self._standardised(white, kept)
        terms = self.terms
        if spread is not None:
            white = whitened(together, whitener).values
            terms = matched_prices(white, weights, references)
        region = Region.fit(whitener, white, weights, terms, shaped)
        if crowded:
            alone, weights = np.hstack([alone, -alone]), np.tile(weights, 2)
        return replace(region.with_intervals(alone, weights), spread=spread, interval_spread=own_spread)

    def _standardised(self, white: Floats, kept: np.ndarray) -> tuple[_Standardised, _Standardised]:
        """For the intervals, which take each response alone, and for the regions."""
        sample, colour = self.sample, self.pilot.colour()
        flat = _Standardised(None, residuals := colour @ white)
        if not self.follows_x:
            return flat, flat
        learning = np.flatnonzero(uniform(sample.index) < _LEARNING_ROWS / len(sample))
        x, fitted, units = self._variables(sample.z[:, learning])
        ramps = RampBasis(np.vstack([x, fitted]), units, sample.weights[learning])

        def under(shear: Floats) -> _Standardised:
            if (learnt := learn_spread(ramps, residuals[:, learning], shear, kept[learning])) is None:
                return flat
            spread, unseen = learnt
            standardised = spread.at(*self._variables(sample.z)[:2]).standardised(residuals)
            standardised[:, learning] = unseen.standardised(residuals[:, learning])
            return _Standardised(spread, standardised)

        alone = under(np.eye(len(white)))
        return alone, alone if len(white) == 1 else under(_shear(white[:, learning], ramps.weights, colour))

    def _variables(self, z: Floats) -> tuple[Floats, Floats, Floats]:
        """The covariates and the fitted values in the data's units, and the standard deviations of both."""
        colour = self.pilot.colour()
        to_x = solve_triangular(self.basis.whitener, np.eye(len(z)), lower=True)
        to_fitted = self.pilot.slopes @ to_x + colour @ self.slopes
        fitted = to_fitted @ z + (self.pilot.centre + colour @ self.centre)[:, None]
        units = np.hypot.reduce(np.vstack([to_x, to_fitted]), axis=1, initial=0.0)
        return to_x @ z + self.basis.mean[:, None], fitted, units


def _shear(white: Floats, weights: Floats, colour: Floats) -> Floats:
    """What takes from each residual its regression on the earlier ones, so that rescaling keeps a thin region thin.

    Rows count in full out to the edge of the usual regions, where the correlation may differ from that at the centre.
    """
    squares = np.sum(white**2, axis=0)
    reach = np.quantile(squares, _SHEAR_REACH) + 1e-12
    scatter = (white * (weights * reach / np.maximum(squares, reach))) @ white.T
    root = colour @ np.linalg.cholesky(scatter + 1e-9 * (1 + np.trace(scatter)) * np.eye(len(white)))
    factor = np.linalg.qr(root.T).R.T
    return solve_triangular(factor / np.diag(factor), np.eye(len(white)), lower=True, unit_diagonal=True)


class _Deferred(Mapping[str, object]):
    """Holds the sample until it is first read, and only the result from then on."""

    def __init__(self, calibration: _Calibration) -> None:
        self._held: _Calibration | dict[str, object] = calibration

    def _saved(self) -> dict[str, object]:
        if isinstance(held := self._held, dict):
            return held
        with single_blas_thread():
            saved: dict[str, object] = dict(held.region().to_dict(held.covariates))
        self._held = saved
        return saved

    def __getitem__(self, key: str) -> object:
        return self._saved()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved())

    def __len__(self) -> int:
        return len(self._saved())

    def __repr__(self) -> str:
        return repr(self._saved())
