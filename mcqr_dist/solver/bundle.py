"""The block stage: exact matchings alternate with a least-squares step taken from their best mixture.

The loss is piecewise linear, so a plain step stalls at a kink. Every pass leaves a cut (a loss and its
UᵀπZ), and this proximal bundle method steps along the mixture of cuts that promises most. The same mixture
of the passes' couplings is the coupling of the certificate.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from mcqr_dist.arrays import Floats
from mcqr_dist.passes.blocks import BlockQuery, BlockSums
from mcqr_dist.passes.sweeps import Search
from mcqr_dist.solver.certificate import Certificate, Solution, Yardstick
from mcqr_dist.solver.stages import Watch


class _Cut(NamedTuple):
    """A coupling's value at slopes b is height - moment·b."""

    height: float
    moment: Floats
    mass: Floats


def match_blocks(
    yardstick: Yardstick, start: Solution, curvature: Floats, size: int, max_passes: int, watch: Watch
) -> Search[Solution]:
    """Minimise the sum of exact block losses. `curvature` (k·p, k·p) estimates its Hessian and sets the metric."""
    term, shape = yardstick.term, start.slopes.shape
    values, vectors = np.linalg.eigh(curvature)
    root = vectors / np.sqrt(np.maximum(values, 1e-6 * values[-1]))
    # A gap g puts the slopes within √(2·n·g·curvature) standard errors of the optimum, over all coefficients.
    stiffness = float(np.mean(values))
    gap_limit = yardstick.tol**2 * len(values) / (2 * yardstick.n * stiffness)
    cuts: list[_Cut] = []
    centre = trial = start.slopes.ravel()
    warm = start.prices
    best: BlockSums | None = None
    stride, promised = 1.0, 0.0
    for _ in range(max_passes):
        sums: BlockSums = yield BlockQuery(term, trial.reshape(shape), warm, size)
        warm = sums.prices
        cuts.append(_Cut(sums.value + float(sums.moment.ravel() @ trial), sums.moment.ravel(), sums.mass))
        if best is None:
            best, promised = sums, float(np.sum((cuts[0].moment @ root) ** 2))
        elif (fall := best.value - sums.value) > 0.05 * promised:
            stride *= 2.0 if fall > 0.8 * promised else 1.0
            centre, best = trial, sums
        elif fall < -promised:
            stride = max(stride / 1.2, 0.05)
        heights, moments, masses = (np.array(part) for part in zip(*cuts, strict=True))
        errors = np.maximum(best.value - heights + moments @ centre, 0)
        mixture, reach = _mix(moments @ root, errors, stride, promised)
        moment, gap = mixture @ moments, float(mixture @ errors)
        residual = yardstick.moment(moment.reshape(shape))
        watch(residual)
        converged = residual <= yardstick.tol and gap <= max(gap_limit, 1e-13 * abs(best.value))
        certificate = Certificate(residual, yardstick.marginal(mixture @ masses), gap)
        if converged:
            break
        step = reach * root @ (moment @ root)
        trial, promised = centre + step, float(moment @ step) + gap
        recent = len(cuts) - 2 * len(values) - 20
        cuts = [cut for number, cut in enumerate(cuts) if mixture[number] > 0 or number >= recent]
    assert best is not None
    return Solution(centre.reshape(shape), best.prices, best.gain, certificate, converged)


def _mix(moments: Floats, errors: Floats, stride: float, promised: float) -> tuple[Floats, float]:
    """The mixture λ that minimises t/2·‖λᵀmoments‖² + λᵀerrors, and its t, which is close to `stride`.

    Squaring the linear part about a large constant makes this a nearest-point problem, which non-negative
    least squares solves to rounding error. The only effect is to shorten t a little.
    """
    unit = max(promised, 1e-300)
    lift = 4.0
    columns = np.vstack(
        [moments.T * np.sqrt(stride / unit), (errors / unit + lift) / np.sqrt(lift), np.ones(len(errors))]
    )
    norms = np.linalg.norm(columns, axis=0)
    target = np.zeros(len(columns))
    target[-1] = 1
    mixture = nnls(columns / norms, target, maxiter=100 * len(errors))[0] / norms
    mixture /= mixture.sum()
    return mixture, stride / (1 + float(mixture @ errors) / unit / lift)
