"""The pilot fit, and the residuals from it: whitened, and with absurd values drawn in."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.model.design import Columns
from mcqr_dist.products import less_product, whiten

CLIP = 1e4  # past this whitened norm, a residual keeps its direction and grows only as its logarithm
_LARGEST_LOG = 680  # a double ends at 709


class Whitened(NamedTuple):
    values: Floats  # (d, n)
    squares: Floats  # their squared norms
    stretch: Floats  # a row's true residual is (1 + stretch) times its value


def whitened(residuals: Floats, whitener: Floats) -> Whitened:
    """Whiten and clip residuals (d, n). `emd` mismatches other rows beside one that is 1e12 times as large."""
    (white, squares), stretch = whiten(whitener, residuals), np.zeros(residuals.shape[1])
    if not np.maximum.reduce(squares, initial=0.0) <= CLIP**2:
        far = np.flatnonzero(~(squares <= CLIP**2))
        size, gain = np.abs(residuals[:, far]).max(axis=0), np.abs(whitener).max()
        direction = whitener / gain @ (residuals[:, far] / size)
        length = np.linalg.norm(direction, axis=0)
        excess = np.log(size) + np.log(gain) + np.log(length / CLIP)
        white[:, far] = direction * (CLIP * (1 + excess) / length)
        squares[far] = (CLIP * (1 + excess)) ** 2
        stretch[far] = np.exp(np.minimum(excess, _LARGEST_LOG)) / (1 + excess) - 1
    return Whitened(white, squares, stretch)


class PilotFit(NamedTuple):
    """The whitened residual of a row is whitener · (y - centre - slopes · z)."""

    centre: Floats  # (d,)
    slopes: Floats  # (d, p)
    whitener: Floats  # (d, d)

    def colour(self) -> Floats:
        return colour_of(self.whitener)

    def residuals(self, z: Floats, y: Floats) -> Whitened:
        return whitened(less_product(y - self.centre[:, None], self.slopes, z), self.whitener)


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
    given: Floats | None = field(default=None, kw_only=True)  # the weights before screening, unless they were equal

    def clipped_gain(self, weighted: Floats, columns: slice) -> float:
        """The part of Σ w u·r that clipping hides, given each row's weighted reference point (k, n)."""
        if not self.stretch.any():
            return 0.0
        far = np.flatnonzero(self.stretch)
        return float(np.sum(weighted[:, far] * self.y[columns, far] * self.stretch[far]))


def turned(matrix: Floats, rows: Residuals) -> Residuals:
    """The residuals under another whitener, which is `matrix` times the one that they have."""
    return replace(rows, y=matrix @ rows.y)
