"""Residuals of one or two responses as weights on a fixed grid, which stand in for any number of rows."""

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel
from mcqr_dist.transport.profiles import BINS, SPAN

# Nodes are spaced as a profile's knots are, and this many blur a residual by a tenth of the sharpest step. None lies on
# a knot, where a profile's slope jumps: the least turn of an axis would carry a whole line of them across.
_NODES = 3 * BINS


def binned(residuals: Floats, weights: Floats) -> Floats:
    """Split the weight of each of the residuals (k, n) among the nodes around it, which keeps their mean."""
    grid = np.zeros((_NODES, _NODES))
    _add_rows(residuals, weights, grid)
    return grid


def nodes(grid: Floats, k: int) -> tuple[Floats, Floats]:
    """The places (k, count) and weights of the nodes that have any."""
    levels = (2 * np.arange(_NODES) + 1) / _NODES - 1
    used = np.nonzero(grid)
    return (SPAN * levels / np.sqrt(1 - levels**2))[np.array(used[:k])], grid[used]


@kernel
def _add_rows(residuals: Floats, weights: Floats, grid: Floats) -> None:
    for i in range(len(weights)):
        first, second = residuals[0, i], residuals[1, i] if len(residuals) > 1 else 0.0
        down, across = _place(first), _place(second)
        a, b = min(int(down), _NODES - 2), min(int(across), _NODES - 2)
        lower, right = weights[i] * (down - a), across - b
        upper = weights[i] - lower
        grid[a, b] += upper * (1 - right)
        grid[a, b + 1] += upper * right
        grid[a + 1, b] += lower * (1 - right)
        grid[a + 1, b + 1] += lower * right


@kernel
def _place(value: float) -> float:
    return min(max((value / np.sqrt(value**2 + SPAN**2) + 1) * (_NODES / 2) - 0.5, 0.0), _NODES - 1.0)
