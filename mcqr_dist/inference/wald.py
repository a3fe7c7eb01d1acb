"""Wald tests of linear hypotheses."""

from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError

# Noise in the curvature inflates F by the number of restrictions times its variance: once through the covariance, and
# again through the estimates. The factor is set so that tests of all slopes (benchmarks/coverage.py) reject 5%.
_CURVATURE_FACTOR = 5.0
_BETWEEN = 0.25  # of their noise; set so that tests of a spline, and of a factor with a rare reference, reject about 5%


class CovarianceNoise(NamedTuple):
    """How uncertain the estimates' covariance itself is."""

    degrees: Floats  # (d, 1 + p): the degrees of freedom of each variance
    overlap: Floats  # (1 + p, 1 + p), or one number for all: the variance of two terms' estimated correlation
    curvature: float  # the relative variance of an entry of the bread's curvature
    shape: float  # is added to `overlap`, for scores whose tails are heavier than Gaussian

    def joint_degrees(self, shares: Floats, copies: Floats, rank: int) -> float:
        """Those of the Wishart matrix with the same total variance (Pustejovsky and Tipton).

        `shares` (d, 1 + p) is how much of the tested directions each estimate makes up, and adds up to `rank`.
        Estimates that move as one, such as contrasts with a rare reference level, have their noise in one direction.
        So an estimate with several such `copies` counts in part, and the directions between them are less noisy.
        """
        if rank == 1:
            return float(1 / np.sum(shares / self.degrees))
        noise = 1 / self.degrees
        between = np.clip(self.overlap.min(), noise * _BETWEEN, noise)
        noise = noise / copies + between * (1 - 1 / copies)
        by_term, own = shares.sum(axis=0), np.sum(shares * noise, axis=0)
        pairs = np.outer(by_term, by_term) * self.overlap
        np.fill_diagonal(pairs, by_term * own)
        return float(1 / ((pairs.sum() + own.sum()) / (rank * (rank + 1)) + (1 - 1 / rank) * self.shape))


def wald(
    matrix: Floats, values: Floats, estimates: Floats, std_error: Floats, correlation: Floats, noise: CovarianceNoise
) -> tuple[float, int, float, float]:
    """Test matrix·estimates = values. Returns F, its two degrees of freedom and the p-value.

    The covariance is itself estimated, so the reference is Hotelling's. One restriction on one estimate is the t test
    of its interval. Estimates that the matrix does not use may have no error.
    """
    used = np.flatnonzero(matrix.any(axis=0))
    scaled = matrix[:, used] * std_error[used]
    sizes = np.abs(scaled).max(axis=1, initial=0.0)
    if not sizes.all():
        raise InputError("An equation of the hypothesis says nothing about the coefficients.")
    gaps = (matrix[:, used] @ estimates[used] - values) / sizes
    left, singular, right = np.linalg.svd(scaled / sizes[:, None], full_matrices=False)
    rank = int(np.sum(singular > 1e-10 * singular[0]))  # an equation that follows from the others does not count
    left, singular, right = left[:, :rank], singular[:rank], right[:rank]
    if not np.allclose(left @ (left.T @ gaps), gaps, atol=1e-6 * (1 + np.abs(gaps).max())):
        raise InputError("The equations of the hypothesis contradict each other.")
    shares = np.zeros(noise.degrees.shape)
    shares.flat[used] = np.sum(right**2, axis=0)
    copies, response, tested = np.ones(shares.shape), used // len(shares.T), correlation[np.ix_(used, used)]
    copies.flat[used] = np.sum(tested**2 * (response == response[:, None]), axis=1)
    degrees, covariance = noise.joint_degrees(shares, copies, rank), right @ tested @ right.T
    if degrees - rank + 1 < 0.5 or np.linalg.eigvalsh(covariance)[0] < 1e-13:
        raise InputError(
            f"{rank} restrictions cannot be tested together: their covariance is singular, or rests on too few "
            f"rows, groups or replicates ({degrees:.0f} degrees of freedom)."
        )
    gaps = left.T @ gaps / singular
    statistic = float(gaps @ np.linalg.solve(covariance, gaps)) * (degrees - rank + 1) / (degrees * rank)
    statistic /= 1 + _CURVATURE_FACTOR * (rank - 1) * noise.curvature
    return statistic, rank, degrees - rank + 1, float(fdtrc(rank, degrees - rank + 1, statistic))
