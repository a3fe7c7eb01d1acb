"""Centre-outward ranks that go on past the last reference point.

A residual's reference point says only which cell it lies in, and the outer cells are unbounded. So each cell
gets a centre and a local slope of the transport map, and a residual's image is its point plus that slope
times its offset from the centre. The image's norm grows without limit in every direction.
"""

from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.transport.shared import assign

_ROWS_PER_SLOPE = 25  # for each dimension
_RIDGE = 1e-3  # of a neighbourhood's squared radius, for points that lie near a line
_LEAST_STRETCH = 0.02  # of a cell's largest and of the typical one; tied residuals would make a slope infinite
_PRIOR_ROWS = 5  # a cell with this many rows is centred midway between its own median and its neighbours' fit


class TransportMap(NamedTuple):
    points: Floats  # (m, k)
    prices: Floats  # (m,)
    centres: Floats  # (m, k)
    slopes: Floats  # (m, k, k)

    def squared_norms(self, residuals: Floats, cell: Integers | None = None) -> Floats:
        """‖image‖² for residuals (k, n)."""
        cell = cell_of(residuals, self.points, self.prices) if cell is None else cell
        offsets = self.points - np.einsum("jab,jb->ja", self.slopes, self.centres)
        total = np.zeros(len(cell))
        for a in range(len(residuals)):
            image = offsets[:, a].take(cell)
            for b, values in enumerate(residuals):
                image += self.slopes[:, a, b].take(cell) * values
            total += image * image
        return total


def cell_of(residuals: Floats, points: Floats, prices: Floats) -> Integers:
    """The best point for each of the residuals (k, n)."""
    cells, size = np.empty(residuals.shape[1], np.intp), 2**22 // len(points)
    for start in range(0, len(cells), size):
        run = np.ascontiguousarray(residuals[:, start : start + size])
        coupling = assign(run, np.full(run.shape[1], 1e-12), points, prices)
        cells[start : start + size] = coupling.targets[coupling.starts[:-1]]
        edge = np.flatnonzero(np.diff(coupling.starts) == 2)
        cells[start + edge] = _side_of_edge(run[:, edge], points, prices)
    return cells


def _side_of_edge(residuals: Floats, points: Floats, prices: Floats) -> Integers:
    """Exact prices leave some rows on the edge of two cells. Saved fits' ranks rest on this way of choosing one.

    The scores are added in single precision, as integers of up to 30 bits whose last ones number the points.
    """
    gain = 2.0**30 / (np.abs(prices).max() + np.abs(points).max() * np.abs(residuals).sum(axis=0))
    scores = np.zeros((len(points), len(gain)), np.float32)
    for left, right in zip((-prices, *points.T), (gain, *residuals * gain), strict=True):
        scores += np.outer(left.astype(np.float32).astype(float), right.astype(np.float32))
    bits = (len(points) - 1).bit_length()
    return np.argmax(scores.astype(np.int64) >> bits << bits | np.arange(len(points))[:, None], axis=0)


def fit_cells(residuals: Floats, cell: Integers, points: Floats, prices: Floats) -> TransportMap:
    """Regress the cells' medians on their points, around each point in turn."""
    (m, k), counts = points.shape, np.bincount(cell, minlength=len(points))
    starts, medians = np.cumsum(counts) - counts, np.empty((m, k))
    for a, values in enumerate(residuals):
        order = np.argsort(values)
        ordered = np.append(values[order[np.argsort(cell[order].astype(np.int16), kind="stable")]], 0.0)
        medians[:, a] = (ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2
    squares = np.sum(points**2, axis=1)
    distances = np.maximum(squares[:, None] + squares - 2 * points @ points.T, 0)
    neighbours = min(m - 1, max(2 * k + 2, _ROWS_PER_SLOPE * k * m // max(len(cell), 1)))
    reach = np.partition(distances, neighbours, axis=1)[:, [neighbours]] + 1e-12
    weights = np.maximum(1 - distances / (2 * reach), 0) ** 2 * (counts + 1e-9)
    weights /= weights.sum(axis=1, keepdims=True)

    def local_covariance(left: Floats, right: Floats) -> Floats:
        products = weights @ (left[:, :, None] * right[:, None, :]).reshape(m, k * k)
        return products.reshape(m, k, k) - (weights @ left)[:, :, None] * (weights @ right)[:, None, :]

    spread = local_covariance(points, points) + _RIDGE * reach[:, :, None] * np.eye(k)
    stretch = np.linalg.solve(spread, local_covariance(points, medians))
    # The transport map is a gradient of a convex function, so its slope is symmetric and positive.
    values, vectors = np.linalg.eigh((stretch + stretch.transpose(0, 2, 1)) / 2)
    values = np.maximum(values, _LEAST_STRETCH * np.maximum(values[:, -1:], max(np.median(values), 1e-6)))
    smoothed = weights @ medians + np.einsum("ja,jab->jb", points - weights @ points, stretch)
    trust = (counts / (counts + _PRIOR_ROWS))[:, None]
    slopes = (vectors / values[:, None, :]) @ vectors.transpose(0, 2, 1)
    return TransportMap(points, prices, trust * medians + (1 - trust) * smoothed, slopes)
