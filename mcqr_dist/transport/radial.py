"""The transport that only stretches radii. It is optimal for one response, and for round noise about the origin."""

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.quantiles import quantile


def radial_prices(residuals: Floats, weights: Floats, points: Floats) -> Floats:
    """The prices (m,) of the points (m, k), for residuals (k, n): each step outwards costs the residual there."""
    if len(residuals) == 1:
        radii, lengths = points[:, 0], residuals[0]
    else:
        radii, lengths = (
            np.sqrt(np.einsum("ij,ij->i", points, points)),
            np.sqrt(np.einsum("ij,ij->j", residuals, residuals)),
        )
    order, prices = radii.argsort(), np.zeros(len(points))
    edges = quantile(lengths, weights, np.arange(1, len(points)) / len(points))
    prices[order[1:]] = np.cumsum(edges * np.diff(radii[order]))
    return prices - prices.mean()
