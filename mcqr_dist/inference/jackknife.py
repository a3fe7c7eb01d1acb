"""The one small-sample correction: Hansen's jackknife, linearised, with his scale and degrees of freedom.

A unit is a row, a group or a serial window. With x = (1, z) whitened, its leverage is the matrix M = Σ w·x·xᵀ over its
rows, and to first order leaving it out moves the fit as its score times (I - M)⁻¹ does. The sum of the squared moves is
too large, and is itself noisy. Were the noise independent and Gaussian, both would follow from the design alone. That
gives each term a scale that removes the excess, and Satterthwaite's degrees of freedom.
"""

from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats

# Under this leverage a unit's score is only divided by √(1 - leverage), which is the same to first order. Each term
# then rests on 50 units or more, where t's quantile is within 2.5% of the normal's.
REAL_LEVERAGE = 0.02
_WHOLE = 0.999  # a unit with this leverage fits a direction by itself, and its score there says nothing
_DECIDED = 0.01  # the share of a term that may lie in such directions; rounding leaves far less
_FEW_TERMS = 24  # up to here the degrees of freedom are exact, at a cost that grows as the fourth power


class Light(NamedTuple):
    """Sums over the units of little leverage. l is a unit's share of a term, and ω the mean weight of its rows."""

    shares: Floats  # Σ l, for each term or for all alike
    variance: Floats  # Σ ω·l
    squares: Floats  # Σ (ω·l)²
    overlap: float  # the same for the mean of l over the terms

    @classmethod
    def of(cls, shares: Floats, weights: Floats) -> Light:
        """From shares (units, terms)."""
        parts = shares * weights[:, None]
        return cls(shares.sum(axis=0), parts.sum(axis=0), np.sum(parts**2, axis=0), np.sum(parts.mean(axis=1) ** 2))


class Heavy(NamedTuple):
    """Sums for each term over the units of real leverage.

    The variance of a unit's move is ω·l from its own noise, and `spill` times the others' mean ω from theirs.
    """

    shares: Floats  # Σ l
    decided: Floats  # the part of that in directions that a unit fits by itself
    variance: Floats  # Σ ω·l
    spill: Floats  # Σ spill / (1 - l)
    own_spill: Floats  # the same times ω·l
    moves: Floats  # Σ ω·(l + spill)
    squares: Floats  # of those, less what `products` counts of them
    products: Floats  # Σ ω·u·uᵀ, where -u·u' is the covariance of two units' moves
    overlap: Floats | None  # (terms, terms): Σ ω²·l·l', for orthogonal directions
    apart: Floats | None  # Σ ω·l for those directions


class Correction(NamedTuple):
    """For each of the 1 + p terms."""

    scale: Floats  # of its standard error; NaN where a single unit decides it
    degrees: Floats
    overlap: Floats | None  # (terms, terms): the reciprocal of the number of units that two terms' covariance rests on
    excess: float  # the most by which a variance was too large


def inverse_gap(leverage: Floats) -> Floats:
    """1 / (1 - leverage), or zero in a direction that a unit fits by itself."""
    return (leverage < _WHOLE) / (1 - np.minimum(leverage, _WHOLE))


def heavy_sums(axes: Floats, leverage: Floats, weights: Floats, terms: Floats, apart: Floats | None = None) -> Heavy:
    """For units whose M have the eigenvalues `leverage` (units, r), and the eigenvectors times their roots `axes`.

    Each line of `terms` is a term's direction, of length 1. `apart` holds the orthogonal directions nearest to those.
    """
    along, gap = _along(axes, terms), inverse_gap(leverage)[:, :, None]
    squares = along**2
    shares, moves, decided = squares.sum(axis=1), np.sum(squares * gap, axis=1), np.sum(squares * (gap == 0), axis=1)
    spill = (moves - shares + decided) / np.maximum(1 - shares, 1 - _WHOLE)
    # With many terms, only the part of u along the term's own direction counts.
    u = (along * gap).transpose(0, 2, 1) @ axes if len(terms) <= _FEW_TERMS else moves[:, :, None]
    u = (u * np.sqrt(weights)[:, None, None]).transpose(1, 0, 2)
    parts = None if apart is None else np.sum(_along(axes, apart) ** 2 * gap, axis=1) * weights[:, None]
    return Heavy(
        shares.sum(axis=0),
        decided.sum(axis=0),
        weights @ shares,
        spill.sum(axis=0),
        weights @ (spill * shares),
        weights @ moves,
        weights**2 @ moves**2 - np.sum(np.sum(u**2, axis=2) ** 2, axis=1),
        u.transpose(0, 2, 1) @ u,
        None if parts is None else parts.T @ parts,
        None if parts is None else parts.sum(axis=0),
    )


def _along(axes: Floats, directions: Floats) -> Floats:
    return (axes.reshape(-1, axes.shape[2]) @ directions.T).reshape(axes.shape)


def correction(light: Light, heavy: Heavy | None, n_terms: int, copies: int = 1) -> Correction:
    """Each row lies in `copies` units, which are that many partitions of the rows laid over each other."""
    rest = np.ones(n_terms) if heavy is None else np.maximum(1 - heavy.shares / copies, 0)
    unit = rest / np.maximum(light.shares / copies, 1e-9)  # light rows' shares are known only on average
    variance, squares = unit * light.variance / copies, unit**2 * light.squares / copies
    if heavy is None:
        return Correction(rest, np.maximum(variance**2 / squares, 1), None, 0.0)
    true = variance + heavy.variance / copies
    excess = np.maximum(true * heavy.spill - heavy.own_spill, 0) / copies / true
    squares += heavy.squares / copies + np.sum((heavy.products / copies) ** 2, axis=(1, 2))
    degrees = np.maximum((variance + heavy.moves / copies) ** 2 / np.maximum(squares, 1e-300), 1)
    known, overlap = heavy.decided / copies < _DECIDED, None
    if heavy.overlap is not None and heavy.apart is not None:
        totals = np.where(known, variance + heavy.apart / copies, np.inf)
        overlap = (heavy.overlap + light.overlap) / copies / np.maximum(np.outer(totals, totals), 1e-300)
    scale = np.where(known, 1 / np.sqrt(1 + excess), np.nan)
    return Correction(scale, degrees, overlap, float(excess[known].max(initial=0.0)))
