"""The block stage: exact matchings alternate with a least-squares step taken from their best mixture.

The loss is piecewise linear, so a plain step stalls at a kink. Every pass leaves a cut (a loss and its
UᵀπZ), and this proximal bundle method steps along the mixture of cuts that promises most. The same mixture
of the passes' couplings is the coupling of the certificate.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.journal import journalled
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.execution.passes import Search, ask
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.terms import Term
from mcqr_dist.solvers.semidual import SmoothedSolution
from mcqr_dist.solvers.stopping import Certificate, StoppingRule, TermSolution
from mcqr_dist.transport.exact import match_block

# The descent test and step control of Kiwiel, "Proximity control in bundle methods" (1990). They change the number of
# passes and never the solution.
_SERIOUS_FALL = 0.05  # of what was promised, for the centre to move
_GOOD_FALL, _LENGTHENING = 0.8, 2.0
_SHORTENING, _LEAST_STRIDE = 1.2, 0.05  # after a rise larger than the promised fall
_SPARE_CUTS = 20  # recent cuts kept beyond two for each coefficient
_CONDITION = 1e6  # the most that the metric may have
_ROUNDING = 1e-13  # relative error in the loss
_LIFT = 4.0  # in promised falls: shortens a step by a fifth at most


@journalled
class BlockSums(NamedTuple):
    value: float  # the blocks' losses, each times its mass
    gain: float  # the same with far residuals at their true size
    moment: Floats  # (k, p): UᵀπZ
    mass: Floats  # (m,)
    prices: Floats  # (m,): the blocks' mean prices


@dataclass(frozen=True)
class BlockQuery:
    """Match each run of about `size` rows exactly, under these slopes (k, p).

    The warm start is an argument, never worker state, because it decides how `emd` breaks ties.
    """

    term: Term
    slopes: Floats
    warm: Floats | None
    size: int

    def __call__(self, rows: Residuals) -> BlockSums:
        edges = np.linspace(0, len(rows), -(-len(rows) // self.size) + 1).astype(int)
        return add_all(*(self._block(rows[start:stop]) for start, stop in pairwise(edges)))

    def _block(self, rows: Residuals) -> BlockSums:
        residuals = rows.y[self.term.columns] - self.slopes @ rows.z
        matching = match_block(residuals, rows.weights, self.term.points, self.warm)
        weighted, share = matching.matched * rows.weights, rows.weights.sum()
        value = float(np.vdot(weighted, residuals))
        gain = value + rows.clipped_gain(weighted, self.term.columns)
        return BlockSums(value, gain, weighted @ rows.z.T, share * matching.mass, share * matching.prices)


class _Cut(NamedTuple):
    """A coupling's value at slopes b is height - moment·b."""

    height: float
    moment: Floats
    mass: Floats


def match_blocks(size: int, rule: StoppingRule, smoothed: SmoothedSolution) -> Search[TermSolution]:
    """Minimise the sum of the exact losses of blocks of `size` rows. The smoothed loss's curvature sets the metric."""
    term, start, shape = rule.term, smoothed.solution, smoothed.solution.slopes.shape
    values, vectors = np.linalg.eigh(smoothed.schur_complement[1])
    root = vectors / np.sqrt(np.maximum(values, values[-1] / _CONDITION))
    # A gap g puts the slopes within √(2·n·g·curvature) standard errors of the optimum, over all coefficients.
    stiffness = float(np.mean(values))
    gap_limit = rule.tol**2 * len(values) / (2 * rule.n * stiffness)
    cuts: list[_Cut] = []
    centre = trial = start.slopes.ravel()
    warm = start.prices
    best: BlockSums | None = None
    stride, promised = 1.0, 0.0
    for _ in range(rule.max_passes):
        sums = yield from ask(BlockQuery(term, trial.reshape(shape), warm, size))
        warm = sums.prices
        cuts.append(_Cut(sums.value + float(sums.moment.ravel() @ trial), sums.moment.ravel(), sums.mass))
        if best is None:
            best, promised = sums, float(np.sum((cuts[0].moment @ root) ** 2))
        elif (fall := best.value - sums.value) > _SERIOUS_FALL * promised:
            stride *= _LENGTHENING if fall > _GOOD_FALL * promised else 1.0
            centre, best = trial, sums
        elif fall < -promised:
            stride = max(stride / _SHORTENING, _LEAST_STRIDE)
        heights, moments, masses = (np.array(part) for part in zip(*cuts, strict=True))
        errors = np.maximum(best.value - heights + moments @ centre, 0)
        mixture, reach = _mix(moments @ root, errors, stride, promised)
        moment, gap = mixture @ moments, float(mixture @ errors)
        residual = rule.moment(moment.reshape(shape))
        rule.callback(residual)
        converged = residual <= rule.tol and gap <= max(gap_limit, _ROUNDING * abs(best.value))
        certificate = Certificate(residual, rule.marginal(mixture @ masses), gap)
        if converged:
            break
        step = reach * root @ (moment @ root)
        trial, promised = centre + step, float(moment @ step) + gap
        recent = len(cuts) - 2 * len(values) - _SPARE_CUTS
        cuts = [cut for number, cut in enumerate(cuts) if mixture[number] > 0 or number >= recent]
    assert best is not None
    return TermSolution(
        centre.reshape(shape), best.prices, best.gain, certificate, "converged" if converged else "out of passes"
    )


def _mix(moments: Floats, errors: Floats, stride: float, promised: float) -> tuple[Floats, float]:
    """The mixture λ that minimises t/2·‖λᵀmoments‖² + λᵀerrors, and its t, which is close to `stride`.

    Squaring the linear part about a large constant makes this a nearest-point problem, which non-negative
    least squares solves to rounding error. The only effect is to shorten t a little.
    """
    from scipy.optimize import nnls  # slow to import, and most fits match no block

    unit = max(promised, 1e-300)
    columns = np.vstack(
        [moments.T * np.sqrt(stride / unit), (errors / unit + _LIFT) / np.sqrt(_LIFT), np.ones(len(errors))]
    )
    norms = np.linalg.norm(columns, axis=0)
    target = np.zeros(len(columns))
    target[-1] = 1
    mixture = nnls(columns / norms, target, maxiter=100 * len(errors))[0] / norms
    mixture /= mixture.sum()
    return mixture, stride / (1 + float(mixture @ errors) / unit / _LIFT)
