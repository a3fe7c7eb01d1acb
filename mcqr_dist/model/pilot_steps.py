"""The pilot's estimating equations, those of a spatial-median regression, a shape and a scale, and one step on them."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel, line_of
from mcqr_dist.model.design import Columns
from mcqr_dist.model.pilot import PilotFit, Whitened
from mcqr_dist.products import gram, inner

# The scale is an M-estimate: s/(s + knee) averages `LEVEL`, for s = ‖r‖²/d. These put the median norm near √d, and
# hold while fewer than `LEVEL` of the rows are far.
LEVEL, SCALE_KNEE = 0.6, 0.65
SOFTENING = 0.02  # rounds the tip of the spatial median's cone, so that the pilot cannot cling to single rows
_MOST_ATOM = 0.25  # a point mass counts for no more in the scale, which would collapse at 1 - `LEVEL`
_FAR = 3.0  # rows much beyond this ‖r‖²/d drop out of the shape, or a cluster of outliers would flatten it
_RELAXATION = 1.3  # reweighted least squares always falls short


class PilotSums(NamedTuple):
    signs: Floats  # (d, 1 + p): spatial signs times (1, z)
    shape: Floats  # (1 + d, 1 + d): (1, r) times (1, r), without the far rows
    level: Floats  # (d, 2, 2): off and at a response's atom, the sums of w·s/(s + knee) and of w


class Change(NamedTuple):
    """Between two pilots, in whitened units."""

    fit: float  # root-mean-square
    scatter: float  # the same
    slope: float  # the largest for any one covariate, over its spread, so that a rare level counts too


class Equations(NamedTuple):
    joint: np.ndarray  # marks the responses that share one scatter matrix
    atoms: Floats  # (d,)
    level: float
    least_scale: Floats  # (d,)

    def sums(self, residuals: Whitened, rows: Columns, weights: Floats) -> tuple[PilotSums, Floats]:
        """Also returns the rows' weights in the least-squares step. The residuals are used up."""
        white, squares, _ = residuals
        totals, steps, near, level = _weigh(white, squares, weights, self.joint, rows.y, self.atoms)
        return PilotSums(np.concatenate([totals, inner(white, rows.z)], axis=1), gram(near), level), steps

    def step(self, pilot: PilotFit, colour: Floats, sums: PilotSums, inverse_gram: Floats) -> tuple[PilotFit, Floats]:
        """The next pilot and its colour."""
        move = colour.dot(sums.signs).dot(inverse_gram)
        correlation, scales = _scatter(colour, sums.shape, sums.level, self.joint, self.level, self.least_scale)
        values, vectors, _ = lapack.dsyev(correlation)
        centre, slopes, whitener, colour = _moved(pilot.centre, pilot.slopes, move, values, vectors, scales)
        return PilotFit(centre, slopes, whitener), colour


def change(old: PilotFit, old_colour: Floats, new: PilotFit, design: Floats, spread: Floats) -> Change:
    """`design` is the Gram matrix of (1, z), and `spread` that of each covariate."""
    return Change(*_change(new.whitener, new.centre - old.centre, new.slopes - old.slopes, old_colour, design, spread))


@kernel
def _weigh(
    white: Floats, squares: Floats, weights: Floats, joint: np.ndarray, y: Floats, atoms: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Turn `white` into the weighted spatial signs.

    Returns their sums, the rows' weights in the step, (1, r) faded for far rows, and the level's sums.
    """
    (d, n), count = white.shape, 0
    shared, totals = np.zeros(n), np.zeros((d, 1))
    steps, near, level = np.empty(n), np.empty((1 + d, n)), np.zeros((d, 2, 2))
    for a in range(d):
        count += joint[a]
    for a in range(d):
        if joint[a]:
            for i in range(n):
                shared[i] += white[a, i] ** 2 / count
    for i in range(n):
        steps[i] = weights[i] / np.sqrt(squares[i] + SOFTENING * d)
        near[0, i] = np.sqrt(weights[i]) / (1 + shared[i] / _FAR) ** 2
    for a in range(d):
        total = mass = tied_total = tied_mass = 0.0
        line, atom, is_joint, signs = line_of(y, a, 0, n), atoms[a], joint[a], 0.0
        for i in range(n):
            size = shared[i] if is_joint else white[a, i] ** 2
            part, tied = weights[i] * size / (SCALE_KNEE + size), line[i] == atom
            total, mass = total + part, mass + weights[i]
            tied_total, tied_mass = tied_total + tied * part, tied_mass + tied * weights[i]
        level[a, 0, 0], level[a, 0, 1] = total - tied_total, mass - tied_mass
        level[a, 1, 0], level[a, 1, 1] = tied_total, tied_mass
        for i in range(n):
            near[1 + a, i] = near[0, i] * white[a, i]
            white[a, i] *= steps[i]
            signs += white[a, i]
        totals[a, 0] = signs
    return totals, steps, near, level


@kernel
def _scatter(
    colour: Floats, shape: Floats, levels: Floats, joint: np.ndarray, level: float, least_scale: Floats
) -> tuple[Floats, Floats]:
    """The next correlations and scales. It works in units of the current scales, whose squares may not fit a float."""
    d = len(colour)
    growth, units, near, trace, joint_growth = np.zeros((d, d)), np.zeros(d), np.zeros((d, d)), 0.0, 0.0
    for a in range(d):
        counted = min(1.0, _MOST_ATOM / (1 - _MOST_ATOM) * (levels[a, 0, 1] + 1e-12) / max(levels[a, 1, 1], 1e-300))
        found = (levels[a, 0, 0] + counted * levels[a, 1, 0]) / (levels[a, 0, 1] + counted * levels[a, 1, 1])
        found = min(max(found, 1e-4), 1 - 1e-4)
        growth[a, a] = (found / (1 - found) * (1 - level) / level) ** _RELAXATION
        for b in range(d):
            units[a] = max(units[a], abs(colour[a, b]))
            near[a, b] = shape[1 + a, 1 + b] - shape[0, 1 + a] * shape[0, 1 + b] / shape[0, 0]
        near[a, a] += 1e-12 * shape[0, 0]
        trace, joint_growth = trace + joint[a] * near[a, a], joint_growth + joint[a] * growth[a, a]
    scaled = np.empty((d, d))
    for a in range(d):
        for b in range(d):
            scaled[a, b] = colour[a, b] / units[a]
            if joint[a] and joint[b]:
                growth[a, b] = near[a, b] * joint_growth / trace
    scatter, scales = _times_transposed(scaled, _times_transposed(scaled, growth)), np.empty(d)
    for a in range(d):
        scales[a] = np.sqrt(abs(scatter[a, a]) + (least_scale[a] / units[a]) ** 2)
    for a in range(d):
        for b in range(d):
            scatter[a, b] = 1.0 if a == b else joint[a] * joint[b] * scatter[a, b] / (scales[a] * scales[b])
        units[a] *= scales[a]
    return scatter, units


@kernel
def _moved(
    centre: Floats, slopes: Floats, move: Floats, values: Floats, vectors: Floats, scales: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """The centre, slopes, whitener and colour, given the eigenvalues and eigenvectors of the correlations."""
    d, centre, slopes = len(centre), centre.copy(), slopes.copy()
    whitener, colour = np.zeros((d, d)), np.zeros((d, d))
    for c in range(d):
        root = np.sqrt(max(values[c], 1e-10))
        for a in range(d):
            for b in range(d):
                whitener[a, b] += vectors[a, c] * vectors[b, c] / root
                colour[a, b] += vectors[a, c] * vectors[b, c] * root
    for a in range(d):
        centre[a] += _RELAXATION * move[a, 0]
        for c in range(slopes.shape[1]):
            slopes[a, c] += _RELAXATION * move[a, 1 + c]
        for b in range(d):
            whitener[a, b] /= scales[b]
            colour[a, b] *= scales[a]
    return centre, slopes, whitener, colour


@kernel
def _change(
    whitener: Floats, centre: Floats, slopes: Floats, old_colour: Floats, design: Floats, spread: Floats
) -> tuple[float, float, float]:
    d, p = slopes.shape
    moved, turned, shifted, bent, largest = np.zeros((d, 1 + p)), np.zeros((d, d)), 0.0, 0.0, 0.0
    for a in range(d):
        for b in range(d):
            moved[a, 0] += whitener[a, b] * centre[b]
            for c in range(p):
                moved[a, 1 + c] += whitener[a, b] * slopes[b, c]
            for c in range(d):
                turned[c, a] += whitener[a, b] * old_colour[b, c]
    fitted, stretched = _times_transposed(moved, design), _times_transposed(turned, turned)
    for a in range(d):
        for c in range(1 + p):
            shifted += fitted[a, c] * moved[a, c]
            largest = max(largest, abs(moved[a, c]) * spread[c - 1] if c else 0.0)
        for b in range(d):
            bent += (stretched[a, b] - (a == b)) ** 2
    return np.sqrt(max(shifted, 0.0) / moved.size), np.sqrt(bent) / (2 * d), largest


@kernel
def _times_transposed(left: Floats, right: Floats) -> Floats:
    """Numba takes seconds to compile `@`."""
    out = np.empty((len(left), len(right)))
    for a in range(len(left)):
        for b in range(len(right)):
            total = 0.0
            for c in range(left.shape[1]):
                total += left[a, c] * right[b, c]
            out[a, b] = total
    return out
