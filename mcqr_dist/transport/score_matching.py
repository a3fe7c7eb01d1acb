"""The best convex score for some residuals, by score matching (Feng, Kao, Xu and Samworth do one response).

Of the gradients ψ of convex functions, the one that minimises Var ψ - 2·E div ψ is closest to the noise's own. Here

    ψ(r) = g₀(‖r‖)·r/‖r‖ + Σ_a g_a(e_a·r)·e_a

for a few directions e_a. Each g is a rising profile, so the criterion is a quadratic form in the profiles' tables, and
its coefficients are sums over the rows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel
from mcqr_dist.transport.profiles import BINS, KNOTS, MIDDLE, PLACES, SPAN, look_up

# These were set on benchmarks/adaptive.py.
_BENDS = np.array([0.1, 0.3, 0.6, 1.0, 1.5, 2.2, 3.5, 20.0])  # where a softened norm turns from quadratic to linear
_REACH = 4.0  # steps are placed this far out
_WIDTH_POWER, _WIDER = -0.3, 3.0  # steps have the width n to this power, and this multiple of it
_LEAST_WIDTH = 0.09  # sharper ones let the pilot's dependence on row order move a slope by 0.1 standard errors
# An atom's mean divergence is lowered by this many standard errors, so that chance clumps of rows earn none.
_NORM_CAUTION, _STEP_CAUTION = 1.0, 2.0
# Asymmetry is admitted from a gain in information of _LEAST_GAIN + _CHANCE_GAIN·n^(-3/4), and in full from twice that.
_LEAST_GAIN, _CHANCE_GAIN = 0.04, 8.0
_RIDGE = 1e-9  # on a unit diagonal, against rounding where atoms repeat others


class ScoreMoments(NamedTuple):
    """Weighted sums over the rows, for the entries of the tables laid end to end with the radial one first."""

    weight: float
    products: Floats  # (entries, entries): added to its transpose, the products of their scores
    means: Floats  # (entries, k)
    divergence: Floats  # (entries,)
    squares: Floats  # (entries, 2): each entry's divergence times its own, and times the next entry's


class Score(NamedTuple):
    directions: Floats  # (lines, k), of length 1
    profiles: Floats  # (1 + lines, knots)
    asymmetry: float  # the share of ψ that need not be odd
    information: float  # minus the criterion: the sum over the responses of 1/variance, roughly

    def __call__(self, residuals: Floats) -> Floats:
        """ψ (k, n) at residuals (k, n)."""
        lengths = np.sqrt(np.einsum("ij,ij->j", residuals, residuals)) + 1e-12
        values = residuals * (look_up(self.profiles[0], lengths) / lengths)
        for direction, profile in zip(self.directions, self.profiles[1:], strict=True):
            if profile.any():
                values += direction[:, None] * look_up(profile, direction @ residuals)
        return values


def score_moments(residuals: Floats, weights: Floats, directions: Floats) -> ScoreMoments:
    """For centred, whitened residuals (k, n)."""
    entries = (1 + len(directions)) * KNOTS
    sums = np.zeros((entries, entries)), np.zeros((entries, len(residuals))), np.zeros(entries), np.zeros((entries, 2))
    _add_rows(residuals, weights, directions, directions @ directions.T, *sums)
    return ScoreMoments(float(weights.sum()), *sums)


@kernel
def _add_rows(
    residuals: Floats,
    weights: Floats,
    directions: Floats,
    cosines: Floats,
    products: Floats,
    means: Floats,
    divergence: Floats,
    squares: Floats,
) -> None:
    """On each line a row lies between two knots, and touches only their entries."""
    (k, n), lines = residuals.shape, 1 + len(directions)
    along, shares, entries = np.empty(lines), np.empty(lines), np.empty(lines, np.uint32)
    for i in range(n):
        weight, length = weights[i], 1e-24
        for c in range(k):
            length += residuals[c, i] ** 2
        along[0] = length = np.sqrt(length)
        for a in range(1, lines):
            along[a] = 0.0
            for c in range(k):
                along[a] += directions[a - 1, c] * residuals[c, i]
        for a in range(lines):
            inverse = 1 / np.sqrt(along[a] ** 2 + SPAN**2)
            place = (along[a] * inverse + 1) * MIDDLE
            knot = min(int(place), BINS - 1)
            entries[a], shares[a] = a * KNOTS + knot, place - knot
            at, share = entries[a], shares[a]
            upper = MIDDLE * SPAN**2 * inverse**3
            lower = -upper
            if a == 0:  # the radial profile is 0 at the middle knot
                upper += (k - 1) * share / length
                lower += (k - 1) * (1 - share) / length * (knot > MIDDLE)
            divergence[at] += weight * lower
            divergence[at + 1] += weight * upper
            squares[at, 0] += weight * lower * lower
            squares[at, 1] += weight * lower * upper
            squares[at + 1, 0] += weight * upper * upper
            for c in range(k):
                part = weight * (directions[a - 1, c] if a else residuals[c, i] / length)
                means[at, c] += part * (1 - share)
                means[at + 1, c] += part * share
            for b in range(a + 1):
                cosine = 0.5 if a == b else cosines[a - 1, b - 1] if b else along[a] / length
                high = weight * cosine * shares[b]
                low, other = weight * cosine - high, entries[b]
                products[at, other] += low * (1 - share)
                products[at, other + 1] += high * (1 - share)
                products[at + 1, other] += low * share
                products[at + 1, other + 1] += high * share


class _Atoms(NamedTuple):
    """Rising profiles for one line."""

    tables: Floats  # (atoms, knots)
    caution: Floats  # (atoms,)
    odd: NDArray[np.bool]  # (atoms,)

    def mean_squares(self, squares: Floats) -> Floats:
        """Of each atom's divergence."""
        return self.tables**2 @ squares[:, 0] + 2 * (self.tables[:, :-1] * self.tables[:, 1:]) @ squares[:-1, 1]


def best_score(moments: ScoreMoments, directions: Floats, n: float, resolution: float) -> Score:
    """A non-negative sum of atoms, none sharper than `n` rows or the responses' `resolution` can show.

    A score that is not odd is biased where symmetric noise spreads with x, so it is used only as far as it gains.
    """
    width = max(n**_WIDTH_POWER, resolution, _LEAST_WIDTH)
    lines = [_atoms(width, radial=True), *[_atoms(width, radial=False)] * len(directions)]

    def by_line(entries: Floats) -> list[tuple[_Atoms, Floats]]:
        return list(zip(lines, np.split(entries, len(lines)), strict=True))

    def of_atoms(entries: Floats) -> Floats:
        return np.concatenate([atoms.tables @ part for atoms, part in by_line(entries)])

    half = of_atoms(of_atoms(moments.products).T) / moments.weight
    means, divergence = of_atoms(moments.means) / moments.weight, of_atoms(moments.divergence) / moments.weight
    covariance = half + half.T - means @ means.T
    covariance += np.eye(len(means)) / n  # as if one more row lay beyond each step
    squares = np.concatenate([atoms.mean_squares(part) for atoms, part in by_line(moments.squares)]) / moments.weight
    noise = np.sqrt(np.maximum(squares - divergence**2, 0) / n)
    assured = divergence - noise * np.concatenate([atoms.caution for atoms in lines])
    usable = assured > 0
    odd = _minimise(covariance, assured, usable & np.concatenate([atoms.odd for atoms in lines]))
    free = _minimise(covariance, assured, usable) if len(directions) else odd
    gain = (free - odd) @ assured / max(free @ assured, 1e-300)
    asymmetry = float(np.clip(gain / (_LEAST_GAIN + _CHANCE_GAIN * n**-0.75) - 1, 0, 1))
    amounts = odd + asymmetry * (free - odd)
    parts = np.split(amounts, np.cumsum([len(atoms.odd) for atoms in lines[:-1]], dtype=int))
    profiles = np.array([part @ atoms.tables for atoms, part in zip(lines, parts, strict=True)])
    return Score(directions, profiles, asymmetry, float(amounts @ assured))


def _minimise(covariance: Floats, divergence: Floats, chosen: NDArray[np.bool]) -> Floats:
    """The amounts θ ≥ 0 of the chosen atoms that minimise θᵀ·covariance·θ - 2·θᵀ·divergence."""
    from scipy.optimize import nnls  # slow to import, and most fits learn no reference

    amounts, units = np.zeros(len(chosen)), np.sqrt(np.diag(covariance)[chosen])
    if len(units):
        root = cholesky(covariance[np.ix_(chosen, chosen)] / np.outer(units, units) + _RIDGE * np.eye(len(units)))
        target = solve_triangular(root, divergence[chosen] / units, trans="T")
        amounts[chosen] = nnls(root, target, maxiter=30 * len(units))[0] / units
    return amounts


def softened_norm(bend: float) -> Floats:
    """The profile that is linear up to about `bend`, and flat beyond."""
    return max(bend, 1.0) * PLACES / (PLACES**4 + bend**4) ** 0.25


def _steps(width: float) -> tuple[Floats, Floats]:
    """Smooth steps of two widths, about a width apart, and those from the middle on paired with their mirror images.

    They widen outwards as the knots do. A step within one bin would hang on just where an edge falls in that bin.
    """
    knots = np.arange(KNOTS) - MIDDLE
    steps, mirrored = [], []
    for bins in np.array([1, _WIDER]) * width / PLACES[MIDDLE + 1]:
        centres = knots[(np.abs(PLACES) <= _REACH) & (knots % max(1, round(bins)) == 0)]
        steps.append(tables := np.tanh((knots - centres[:, None]) / bins))
        mirrored.append((tables - tables[:, ::-1])[centres >= 0] / 2)
    return np.vstack(steps), np.vstack(mirrored)


def _atoms(width: float, *, radial: bool) -> _Atoms:
    """Softened norms and mirrored steps, and along a direction one-sided steps too."""
    norms, (steps, mirrored) = [softened_norm(bend) for bend in _BENDS if bend >= width], _steps(width)
    tables = np.vstack([*norms, mirrored] if radial else [*norms, mirrored, steps])
    numbers = np.arange(len(tables))
    caution = np.where(numbers < len(norms), _NORM_CAUTION, _STEP_CAUTION)
    return _Atoms(tables, caution, numbers < len(norms) + len(mirrored))
