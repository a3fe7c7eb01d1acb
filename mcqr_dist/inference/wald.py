"""Wald tests of linear hypotheses."""

import numpy as np
from scipy.special import fdtrc

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError


def wald(
    matrix: Floats,
    values: Floats,
    estimates: Floats,
    std_error: Floats,
    correlation: Floats,
    freedom: float,
    noise: float,
) -> tuple[float, int, float, float]:
    """Test matrix·estimates = values. Returns F, its two degrees of freedom and the p-value.

    The covariance is itself estimated, with `freedom` degrees of freedom, so the reference is Hotelling's.
    Its shape is noisier still, by `noise`, and that counts for more the more restrictions there are.
    One restriction stays the t test, as in the intervals.
    """
    scaled = matrix * std_error
    sizes = np.abs(scaled).max(axis=1)
    if not sizes.all():
        raise InputError("An equation of the hypothesis says nothing about the coefficients.")
    gaps = (matrix @ estimates - values) / sizes
    left, singular, right = np.linalg.svd(scaled / sizes[:, None], full_matrices=False)
    rank = int(np.sum(singular > 1e-10 * singular[0]))  # an equation that follows from the others does not count
    left, singular, right = left[:, :rank], singular[:rank], right[:rank]
    if not np.allclose(left @ (left.T @ gaps), gaps, atol=1e-6 * (1 + np.abs(gaps).max())):
        raise InputError("The equations of the hypothesis contradict each other.")
    freedom /= 1 + (1 - 1 / rank) * freedom * noise
    covariance = right @ correlation @ right.T
    if rank > freedom or np.linalg.eigvalsh(covariance)[0] < 1e-13:
        raise InputError(
            f"{rank} restrictions cannot be tested together: their covariance is singular, or rests on too few "
            f"rows, groups or replicates ({freedom:.0f} degrees of freedom)."
        )
    gaps = left.T @ gaps / singular
    statistic = float(gaps @ np.linalg.solve(covariance, gaps)) * (freedom - rank + 1) / (freedom * rank)
    return statistic, rank, freedom - rank + 1, float(fdtrc(rank, freedom - rank + 1, statistic))
