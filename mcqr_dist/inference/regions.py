"""Ranks of residuals, calibrated so that the rows with rank up to a level make up that share of new rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.model.pilot import whitened
from mcqr_dist.transport.exact import match_block
from mcqr_dist.transport.ranks import TransportMap, cell_of, fit_cells
from mcqr_dist.transport.references import make_reference

_LEVELS = 200
_ROWS_PER_CELL = 20  # with fewer, a cell fits its own rows too well to be calibrated on them


@dataclass(frozen=True)
class Region:
    whitener: Floats
    terms: list[TransportMap]  # for consecutive runs of the whitened responses
    levels: Floats
    radii: Floats  # the quantiles, at those levels, of the norm of a residual's image

    @classmethod
    def fit(cls, whitener: Floats, white: Floats, weights: Floats, terms: Sequence[tuple[Floats, Floats]]) -> "Region":
        """From whitened residuals (d, n), and each term's points and prices."""
        fitted, squares, start = [], np.zeros(len(weights)), 0
        for points, prices in terms:
            part = white[start : (start := start + points.shape[1])]
            cell = cell_of(part, points, prices)
            fitted.append(fit_cells(part, cell, points, prices))
            if len(cell) >= _ROWS_PER_CELL * len(points):
                squares += fitted[-1].squared_norms(part, cell)
                continue
            order = np.lexsort((part[0], cell))
            for held, rest in ((order[::2], order[1::2]), (order[1::2], order[::2])):
                squares[held] += fit_cells(part[:, rest], cell[rest], points, prices).squared_norms(
                    part[:, held], cell[held]
                )
        order = np.argsort(squares)
        n = 1 / np.sum((weights / weights.sum()) ** 2)
        # A new row falls below the i-th of n others with probability i / (n + 1).
        shares = np.cumsum(weights[order]) / weights.sum() * n / (n + 1)
        levels = shares[-1] / 2 * (1 - np.cos(np.linspace(0, np.pi, _LEVELS + 1)))
        return cls(whitener, fitted, levels, np.sqrt(np.interp(levels, np.r_[0, shares], np.r_[0, squares[order]])))

    @classmethod
    def around(cls, residuals: Floats) -> "Region":
        """A region of its own for a small sample of residuals (k, n), such as two of many responses."""
        spread = np.subtract(*np.quantile(residuals, [0.9, 0.1], axis=1))
        whitener = np.diag(1 / np.where(spread > 0, spread, 1.0))
        white, points = whitened(residuals, whitener)[0], make_reference("gaussian", 64, len(residuals), 0).copy()
        weights = np.ones(white.shape[1])
        return cls.fit(whitener, white, weights, [(points, match_block(white, weights, points).prices)])

    def measure(self, residuals: Floats) -> tuple[Floats, Floats]:
        """For residuals (d, n), the norm of each one's image and its whitened length. Both are NaN if it is missing."""
        known = np.isfinite(residuals).all(axis=0)
        white, lengths, stretch = whitened(residuals if known.all() else np.where(known, residuals, 0), self.whitener)
        squares, start = np.where(known, 0.0, np.nan), 0
        for cells in self.terms:
            squares += cells.squared_norms(white[start : (start := start + cells.points.shape[1])])
        return np.sqrt(squares) * (1 + stretch), np.where(known, np.sqrt(lengths) * (1 + stretch), np.nan)

    def rank(self, radius: Floats) -> Floats:
        """The share of rows that lie further in: 1 beyond all that were used for calibration."""
        return np.interp(radius, self.radii, self.levels, right=1.0)

    def radius(self, level: float) -> float:
        return float(np.interp(level, self.levels, self.radii))

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"terms": [cells._asdict() for cells in self.terms]}

    @classmethod
    def from_dict(cls, saved: dict[str, Any], d: int) -> "Region":
        """The shapes are checked because compiled code will trust them."""
        try:
            terms = [
                TransportMap(*(np.array(term[name], float) for name in TransportMap._fields)) for term in saved["terms"]
            ]
            whitener, levels, radii = (np.array(saved[name], float) for name in ("whitener", "levels", "radii"))
            for cells in terms:
                m, k = cells.points.shape
                if (
                    m < 2
                    or [a.shape for a in cells[1:]] != [(m,), (m, k), (m, k, k)]
                    or not all(np.isfinite(a).all() for a in cells)
                ):
                    raise ValueError("a term's arrays do not match")
            if (
                whitener.shape != (d, d)
                or sum(cells.points.shape[1] for cells in terms) != d
                or levels.shape != radii.shape
            ):
                raise ValueError("its sizes do not match the responses")
            if not np.isfinite(whitener).all() or not whitener.any(axis=0).all():
                raise ValueError("its whitener is singular")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The saved transport is damaged: {error!r}.") from error
        return cls(whitener, terms, levels, radii)
