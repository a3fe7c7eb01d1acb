"""Residuals of one or two responses as weights on a fixed grid, which stand in for any number of rows."""

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel
from mcqr_dist.transport.profiles import BINS, SPAN

_BINS = 3 * BINS  # spaced as a profile's knots are; this many blur a residual by a tenth of the sharpest step


def binned(residuals: Floats, weights: Floats) -> Floats:
    """Split the weight of each of the residuals (k, n) among the nodes around it, which keeps their mean."""
    grid = np.zeros((_BINS + 1, _BINS + 1))
    _add_rows(residuals, weights, grid)
    return grid


def nodes(grid: Floats, k: int) -> tuple[Floats, Floats]:
    """The places (k, count) and weights of the nodes that have any."""
    levels = np.clip(np.linspace(-1, 1, _BINS + 1), 0.5 / _BINS - 1, 1 - 0.5 / _BINS)
    used = np.nonzero(grid)
    return (SPAN * levels / np.sqrt(1 - levels**2))[np.array(used[:k])], grid[used]


@kernel
def _add_rows(residuals: Floats, weights: Floats, grid: Floats) -> None:
    for i in range(len(weights)):
        first, second = residuals[0, i], residuals[1, i] if len(residuals) > 1 else 0.0
        down = (first / np.sqrt(first**2 + SPAN**2) + 1) * (_BINS / 2)
        across = (second / np.sqrt(second**2 + SPAN**2) + 1) * (_BINS / 2)
        a, b = min(int(down), _BINS - 1), min(int(across), _BINS - 1)
        lower, right = weights[i] * (down - a), across - b
        upper = weights[i] - lower
        grid[a, b] += upper * (1 - right)
        grid[a, b + 1] += upper * right
        grid[a + 1, b] += lower * (1 - right)
        grid[a + 1, b + 1] += lower * right
