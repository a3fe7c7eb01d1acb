"""Bootstrap draws. Each is a function of the seed and its replicate's number, and of nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.inference.sandwich import block_inflation
from mcqr_dist.options import ModelOptions
from mcqr_dist.passes.dataset import Dataset
from mcqr_dist.passes.design import Basis
from mcqr_dist.passes.frame import Frame, Residuals
from mcqr_dist.passes.reweighting import reweighted
from mcqr_dist.passes.sweeps import Search, Sweeps, together
from mcqr_dist.solver.certificate import Yardstick
from mcqr_dist.solver.intercept import find_centre
from mcqr_dist.solver.prices import Smooth, share_prices
from mcqr_dist.solver.solve import Solved, in_data_units

Draws = dict[int, Floats | None]  # by replicate: intercepts and slopes (d, 1 + p), or None if it did not converge

_TOL = 0.06  # for each coefficient
_BATCH = 8
_BATCH_BYTES = 2**26


def multiplier_draws(
    estimates: Floats, std_error: Floats, correlation: Floats, seed: int, numbers: Sequence[int]
) -> Draws:
    """Perturb each unit's score by a standard normal multiplier.

    The perturbed sum is exactly Gaussian with the sandwich covariance, so it is drawn from that, with no pass.
    """
    values, vectors = np.linalg.eigh(correlation)
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    moves = (root @ np.random.default_rng([seed, number]).standard_normal(len(root)) for number in numbers)
    return {
        number: estimates + std_error * move.reshape(estimates.shape)
        for number, move in zip(numbers, moves, strict=True)
    }


@dataclass(frozen=True)
class _Refit:
    """All that a worker needs to solve replicates, warm-started from the fit."""

    yardsticks: list[Yardstick]
    starts: list[Smooth]
    slopes: Floats
    block_inflation: list[float]
    inflation: float
    centre: Floats
    softening: float
    frame: Frame
    basis: Basis
    seed: int
    options: ModelOptions

    def solve(self, numbers: Sequence[int], rows: Sweeps[Residuals] | Residuals) -> Draws:
        sweeps = rows if isinstance(rows, Sweeps) else Sweeps(rows)
        searches = [reweighted(self._replicate(), self.seed, number, self.options["serial"]) for number in numbers]
        return dict(zip(numbers, sweeps.run(searches), strict=True))

    def _replicate(self) -> Search[Floats | None]:
        ends = yield from together(
            [
                share_prices(yardstick, start, start.band, self.options["max_passes"], _unwatched)
                for yardstick, start in zip(self.yardsticks, self.starts, strict=True)
            ]
        )
        moves = zip(ends, self.starts, self.block_inflation, strict=True)
        slopes = self.slopes + np.vstack(
            [(end.solution.slopes - start.solution.slopes) * by for end, start, by in moves]
        )
        n, tol = self.yardsticks[0].n, _TOL * np.sqrt(len(slopes))
        centre, centred = yield from find_centre(slopes, self.centre, self.softening, n, tol)
        converged = centred and all(end.solution.converged for end in ends)
        slopes, centre = (at + self.inflation * (to - at) for at, to in ((self.slopes, slopes), (self.centre, centre)))
        return in_data_units(self.frame, self.basis, slopes, centre) if converged else None


def refit_draws(
    dataset: Dataset, solved: Solved, options: ModelOptions, inflation: float, seed: int, numbers: Sequence[int]
) -> Iterator[Draws]:
    """Solve the replicates again under exponential weights, and yield them as they finish.

    They scatter as the fitted rows' scores do, which the fit has shrunk, so their moves get the same `inflation`.
    """
    p = solved.slopes.shape[1]
    searches = [
        _base(Yardstick(term, solved.n_distinct, _TOL), wide, options)
        for term, wide in zip(solved.terms, solved.wide, strict=True)
    ]
    refit = _Refit(
        [Yardstick(term, solved.n, _TOL * np.sqrt(term.dim * p)) for term in solved.terms],
        solved.residuals.run(searches),
        solved.slopes,
        block_inflation(solved, options),
        inflation,
        solved.centre,
        solved.softening,
        solved.standard.frame,
        solved.basis,
        seed,
        ModelOptions(serial=options["serial"], max_passes=options["max_passes"]),
    )
    size = int(np.clip(_BATCH_BYTES // (4 * sum(smooth.hessian.nbytes for smooth in solved.wide)), 1, _BATCH))
    batches = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    if dataset.is_small:
        yield from dataset.spread(solved.residuals, [partial(refit.solve, batch) for batch in batches])
    else:
        yield from (refit.solve(batch, Sweeps(solved.residuals.rows)) for batch in batches)


def _base(yardstick: Yardstick, wide: Smooth, options: ModelOptions) -> Search[Smooth]:
    """The point that moves are measured from. Under a narrower band than this, replicates would scatter too little."""
    if wide.tol <= _TOL:
        return wide
    return (yield from share_prices(yardstick, wide, wide.band, options["max_passes"], _unwatched))


def _unwatched(moment: float) -> None:
    pass
