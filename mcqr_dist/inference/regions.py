"""Ranks of residuals, calibrated so that the rows with rank up to a level make up that share of new rows."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError, MCQRWarning
from mcqr_dist.files import plain
from mcqr_dist.inference.outlines import by_term, can_be_shaped, matched_prices, outlines
from mcqr_dist.inference.spread import Spread
from mcqr_dist.model.pilot import whitened
from mcqr_dist.saved import SavedTransport
from mcqr_dist.transport.ranks import TransportMap
from mcqr_dist.transport.references import make_reference

_LEVELS = 200
_DOUBTED = 2  # the farthest rows, which may stretch a region only as far as a Cauchy tail would


@dataclass(frozen=True)
class Region:
    """The regions and the intervals, at every level, of residuals that `spread` has standardised."""

    whitener: Floats
    terms: list[TransportMap]  # for consecutive runs of the whitened responses
    levels: Floats
    radii: Floats  # the quantiles, at those levels, of the norm of a residual's image
    ends: Floats | None = None  # (2, d, levels): of each response's interval. Fits of format 1 have none.
    spread: Spread | None = None  # None if the residuals do not depend on x
    interval_spread: Spread | None = None  # the same for each response on its own

    @classmethod
    def fit(
        cls,
        whitener: Floats,
        white: Floats,
        weights: Floats,
        terms: Sequence[tuple[Floats, Floats]],
        shaped: Sequence[bool],
    ) -> Region:
        """From whitened residuals (d, n), and each term's points and prices. A term that is not `shaped` is a ball."""
        fitted, squares = zip(*outlines(white, weights, terms, shaped), strict=True)
        radii, shares = _ordered(np.sqrt(sum(squares)), weights)
        if len(radii) > 2 * _DOUBTED:
            last = -1 - _DOUBTED
            radii[last:] = np.minimum(radii[last:], radii[last] * (1 - shares[last]) / (1 - shares[last:]))
        levels = shares[-1] / 2 * (1 - np.cos(np.linspace(0, np.pi, _LEVELS + 1)))
        return cls(whitener, list(fitted), levels, np.interp(levels, np.r_[0, shares], np.r_[0, radii]))

    @classmethod
    def around(cls, residuals: Floats) -> Region:
        """A region of its own for a small sample of residuals (k, n), such as two of many responses."""
        spread = np.subtract(*np.quantile(residuals, [0.9, 0.1], axis=1))
        whitener = np.diag(1 / np.where(spread > 0, spread, 1.0))
        white, points = whitened(residuals, whitener)[0], make_reference("gaussian", 64, len(residuals), 0).copy()
        weights = np.ones(white.shape[1])
        return cls.fit(
            whitener, white, weights, matched_prices(white, weights, [points]), [can_be_shaped(white, points)]
        )

    def with_intervals(self, residuals: Floats, weights: Floats) -> Region:
        """Add intervals with equal tails for each of the residuals (d, n)."""
        ends = np.empty((2, len(residuals), len(self.levels)))
        chances = np.minimum((1 + self.levels) / 2, self.levels[-1])
        for response, values in enumerate(residuals):
            for end, sign in zip(ends, (-1, 1), strict=True):
                ordered, shares = _ordered(sign * values, weights)
                end[response] = sign * np.interp(chances, shares, ordered)
        return replace(self, ends=ends)

    def measure(self, residuals: Floats) -> tuple[Floats, Floats]:
        """For residuals (d, n), the norm of each one's image and its whitened length. Both are NaN if it is missing."""
        known = np.isfinite(residuals).all(axis=0)
        white, lengths, stretch = whitened(residuals if known.all() else np.where(known, residuals, 0), self.whitener)
        squares = np.where(known, 0.0, np.nan)
        for cells, (part, _) in zip(self.terms, by_term(white, [cells.points for cells in self.terms]), strict=True):
            squares += cells.squared_norms(part)
        return np.sqrt(squares) * (1 + stretch), np.where(known, np.sqrt(lengths) * (1 + stretch), np.nan)

    def rank(self, radius: Floats) -> Floats:
        """The share of rows that lie further in: 1 beyond all that were used for calibration."""
        return np.interp(radius, self.radii, self.levels, right=1.0)

    def radius(self, level: float) -> float:
        return float(np.interp(level, self.levels, self.radii))

    def interval(self, level: float) -> Floats:
        """The lower and the upper ends (2, d) of each response's standardised residual."""
        if self.ends is None:
            raise InputError("This fit was saved in format 1, which holds no prediction intervals. Fit it again.")
        return np.array([[np.interp(level, self.levels, values) for values in end] for end in self.ends])

    def warn_if_too_few(self, level: float, tails: int) -> None:
        """A new row falls beyond all of n others with chance 1/(n + 1), at each of the `tails` ends."""
        beyond, what = 1 - self.levels[-1], "region" if tails == 1 else "interval"
        if level > 1 - tails * beyond + 1e-9:
            warnings.warn(
                f"There are too few rows for a {100 * level:.12g}% {what}: it takes "
                f"{math.ceil(tails / (1 - level) - 1 - 1e-6):,}, and the fit was calibrated on {1 / beyond - 1:,.0f}. "
                f"This is the widest {what} that they give, and it holds about {100 * (1 - tails * beyond):.4g}% of "
                "new rows.",
                MCQRWarning,
                stacklevel=4,
            )

    def to_dict(self, covariates: list[str]) -> SavedTransport:
        terms = [cells._asdict() for cells in self.terms]
        saved: SavedTransport = plain(
            {"whitener": self.whitener, "terms": terms, "levels": self.levels, "radii": self.radii}
        )
        if self.ends is not None:
            saved["lower"], saved["upper"] = plain(self.ends)
        if self.spread is not None:
            saved["spread"] = self.spread.to_dict(covariates)
        if self.interval_spread is not None:
            saved["interval_spread"] = self.interval_spread.to_dict(covariates)
        return saved

    @classmethod
    def from_dict(cls, saved: SavedTransport, d: int, covariates: list[str]) -> Region:
        """The shapes are checked because compiled code will trust them."""
        try:
            terms = [
                TransportMap(**{name: np.array(values, float) for name, values in term.items()})
                for term in saved["terms"]
            ]
            whitener, levels, radii = (np.array(saved[name], float) for name in ("whitener", "levels", "radii"))
            ends = np.array([saved["lower"], saved["upper"]], float) if "lower" in saved else None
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
                or (ends is not None and ends.shape != (2, d, len(levels)))
            ):
                raise ValueError("its sizes do not match the responses")
            if not 0 < levels[-1] < 1:
                raise ValueError("its levels are not shares")
            if not np.isfinite(whitener).all() or not whitener.any(axis=0).all():
                raise ValueError("its whitener is singular")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The saved transport is damaged: {error!r}.") from error
        spreads = (
            given and Spread.from_dict(given, d, covariates)
            for given in (saved.get("spread"), saved.get("interval_spread"))
        )
        return cls(whitener, terms, levels, radii, ends, *spreads)


def _ordered(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The values in order, and the chance that a new one falls below each: i / (n + 1) for the i-th of n."""
    order, n = np.argsort(values), weights.sum() ** 2 / (weights @ weights)
    return values[order], np.cumsum(weights[order]) / weights.sum() * n / (n + 1)
