"""Residuals in a pilot: centred on a pilot fit, whitened, and with absurd values drawn in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel
from mcqr_dist.model.design import Columns
from mcqr_dist.products import gram, gram_precision, inner

CLIP = 1e4  # past this whitened norm, a residual keeps its direction and grows only as its logarithm
_FAR = 3.0  # rows much beyond this ‖r‖²/d drop out of the shape, or a cluster of outliers would flatten it
_SOFTENING = 0.02  # rounds the tip of the spatial median's cone, so that the pilot cannot cling to single rows


class PilotFit(NamedTuple):
    """The whitened residual of a row is whitener · (y - centre - slopes · z)."""

    centre: Floats  # (d,)
    slopes: Floats  # (d, p)
    whitener: Floats  # (d, d)

    def colour(self) -> Floats:
        return colour_of(self.whitener)


def colour_of(whitener: Floats) -> Floats:
    """A whitener's inverse, accurate however different the responses' units are."""
    units = np.abs(whitener).max(axis=0)
    return np.linalg.inv(whitener / units) / units[:, None]


def scales_of(whitener: Floats) -> Floats:
    """Each response's own scale under a whitener."""
    return np.hypot.reduce(colour_of(whitener), axis=1, initial=0.0)


@dataclass(frozen=True)
class Residuals(Columns):
    """Columns whose `y` is the whitened pilot residual."""

    stretch: Floats  # a row's true residual is (1 + stretch) times `y`

    def clipped_gain(self, weighted: Floats, columns: slice) -> float:
        """The part of Σ w u·r that clipping hides, given each row's weighted reference point (k, n)."""
        if not self.stretch.any():
            return 0.0
        far = np.flatnonzero(self.stretch)
        return float(np.sum(weighted[:, far] * self.y[columns, far] * self.stretch[far]))


def whitened(residuals: Floats, whitener: Floats) -> tuple[Floats, Floats, Floats]:
    """Whiten and clip residuals (d, n). Returns them, their squared norms and the stretch that undoes the clip."""
    with np.errstate(over="ignore", invalid="ignore"):
        white = whitener @ residuals
        squares = np.einsum("ij,ij->j", white, white)
    stretch = np.broadcast_to(0.0, len(squares))
    if not squares.max(initial=0.0) <= CLIP**2:
        far = np.flatnonzero(~(squares <= CLIP**2))
        size, gain = np.abs(residuals[:, far]).max(axis=0), np.abs(whitener).max()
        direction = whitener / gain @ (residuals[:, far] / size)
        length = np.linalg.norm(direction, axis=0)
        excess = np.log(size) + np.log(gain) + np.log(length / CLIP)
        white[:, far] = direction * (CLIP * (1 + excess) / length)
        squares[far] = (CLIP * (1 + excess)) ** 2
        stretch = stretch.copy()
        stretch[far] = np.exp(np.minimum(excess, 680)) / (1 + excess) - 1
    return white, squares, stretch


def _pilot_residuals(pilot: PilotFit, rows: Columns) -> tuple[Floats, Floats, Floats]:
    residuals = rows.y - pilot.centre[:, None]
    residuals -= pilot.slopes @ rows.z
    return whitened(residuals, pilot.whitener)


def residuals_under(pilot: PilotFit, rows: Columns) -> Residuals:
    white, _, stretch = _pilot_residuals(pilot, rows)
    return Residuals(rows.z, white, rows.weights, rows.squares, rows.index, rows.groups, stretch)


def rescaled(pilot: PilotFit, scales: Floats) -> tuple[PilotFit, Callable[[Residuals], Residuals]]:
    """The pilot that only divides each response by its scale, and the function that moves residuals into it."""
    return pilot._replace(whitener=np.diag(1 / scales)), partial(_turned, pilot.colour() / scales[:, None])


def _turned(matrix: Floats, rows: Residuals) -> Residuals:
    return replace(rows, y=matrix @ rows.y)


class PilotSums(NamedTuple):
    """The estimating equations of a spatial-median regression, a shape and a scale."""

    pull: Floats  # (d, 1 + p): spatial signs times (1, z)
    shape: Floats  # (1 + d, 1 + d): (1, r) times (1, r), without the far rows
    level: Floats  # (d,): the mean of ‖r‖² / (‖r‖² + 0.65·d), or the same for each response alone
    gram: Floats | None  # (1 + p, 1 + p): the matrix of the reweighted least-squares step


def pilot_sums(pilot: PilotFit, separately: bool, with_gram: bool, rows: Columns) -> PilotSums:
    white, squares, _ = _pilot_residuals(pilot, rows)
    d, n = white.shape
    pulls, near, level = np.empty(n), np.empty((1 + d, n)), np.zeros(d)
    _weigh(white, squares, rows.weights, separately, pulls, near, level)
    pull, step = np.column_stack([white.sum(axis=1), inner(white, rows.z)]), None
    if with_gram:
        design = np.empty((1 + len(rows.z), n), gram_precision(*rows.z.shape))
        design[0] = np.sqrt(pulls)
        np.multiply(rows.z, design[0], out=design[1:])
        step = gram(design)
    return PilotSums(pull, gram(near), level, step)


@kernel
def _weigh(
    white: Floats, squares: Floats, weights: Floats, separately: bool, pulls: Floats, near: Floats, level: Floats
) -> None:
    """Fill `near` with (1, r), faded for far rows, and then turn `white` into the weighted spatial signs."""
    d, n = white.shape
    total = 0.0
    for i in range(n):
        pulls[i] = weights[i] / np.sqrt(squares[i] + _SOFTENING * d)
        near[0, i] = np.sqrt(weights[i]) / (1 + squares[i] / (_FAR * d)) ** 2
    for a in range(d):
        if separately or a == 0:
            total = 0.0
            for i in range(n):
                size = white[a, i] ** 2 if separately else squares[i] / d
                total += weights[i] * size / (0.65 + size)
        level[a] = total
        for i in range(n):
            near[1 + a, i] = near[0, i] * white[a, i]
            white[a, i] *= pulls[i]
