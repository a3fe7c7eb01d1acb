"""Learning a spread: quantile regressions of the residuals on ramps, which join one at a time.

As in MARS (Friedman 1991), the best candidate joins at each step. It must pass a score test that allows for the number
of candidates, so noise that does not depend on x almost always gets no ramp at all.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.inference.spread import LocationScale, Ramp, Spread, ramp

# These are set on benchmarks/regions.py.
_FALSE_ALARM = 0.005  # the most that a curve's chance of getting a ramp can be, if it needs none
_LATER_ALARM = 0.3  # the same once it has one, when leaving out a true ramp costs more than adding a false one
_FAVOURED_BAR = 2.0  # Akaike's, which is then enough for a ramp in the response's own fitted value
_TAIL, _TAIL_ROWS = 0.1, 50  # a scale leaves this share of its side's rows beyond it, or more to have this many
_SOFTENING = 0.1  # rounds the tip of the check loss: in typical residuals for the centre, in logarithms for the scales
_FLOOR = 0.05  # in typical residuals; keeps the logarithm of a tied residual finite
_ROUNDING = 1e-9  # of the fitted values' spread; smaller residuals are those of an exact fit
_MOST_RAMPS, _ROWS_PER_RAMP = 40, 25
_MOST_VARIABLES = 24  # bounds the time; beyond it, the most promising are chosen for each response
_STEPS, _LAST_STEPS = 2, 12  # of reweighting, after each ramp and at the end; each about halves the error
# The quantiles that ramps start and end at, and the pairs of them: the whole range first, and then its halves.
_KNOTS = np.array([0.002, 0.06, 0.25, 0.5, 0.75, 0.94, 0.998])
_SPANS = np.array([(0, 6), (0, 3), (3, 6), (0, 2), (2, 3), (3, 4), (4, 6), (0, 1), (1, 2), (4, 5), (5, 6)])


class _Candidates(NamedTuple):
    variables: Integers
    lows: Floats
    highs: Floats
    values: Floats  # (m, n)


class _Curve(NamedTuple):
    chosen: Integers
    coefficients: Floats  # of the fixed columns, and then of the chosen ones
    unseen: Floats  # (n,): the curve at each row, had that row been left out


def learn_spread(
    basis: RampBasis, residuals: Floats, shear: Floats, kept: np.ndarray
) -> tuple[Spread, LocationScale] | None:
    """The spread of shear·residuals (d, n), and its value at each row had that row been left out. None if it is flat.

    It describes all rows, but gross errors alone do not make a case for it: the `kept` rows must need a ramp too.
    """
    if not kept.all() and _learn(basis, residuals, shear, basis.weights * kept / (basis.weights @ kept), 1) is None:
        return None
    return _learn(basis, residuals, shear, basis.weights, _MOST_RAMPS)


def _learn(
    basis: RampBasis, residuals: Floats, shear: Floats, weights: Floats, most: int
) -> tuple[Spread, LocationScale] | None:
    (d, n), rows = residuals.shape, 1 / (weights @ weights)
    level, most = float(np.clip(1 - _TAIL_ROWS / rows, 0.5, 1 - _TAIL)), min(most, int(rows / _ROWS_PER_RAMP))
    if most == 0:
        return None
    start, ramps, curves = np.empty((d, 3)), [], np.empty((3, d, n))
    for response, values in enumerate(shear @ residuals):
        typical = float(np.quantile(np.abs(values - np.median(values)), 0.75)) or float(np.abs(values).max()) or 1.0
        values = values / typical
        own = len(basis.variables) - d + response
        found = basis.suited_to(values, own)
        favoured, allowed = found.variables == own, most * (typical > _ROUNDING * basis.units[own])
        centre = _pursue(values, weights, np.ones((1, n)), found.values, favoured, 0.5, allowed)
        offsets = values - centre.unseen
        side, sizes = np.where(offsets < 0, -1.0, 1.0), np.log(np.hypot(offsets, _FLOOR))
        scale = _pursue(sizes, weights, np.vstack([np.ones(n), side]), found.values, favoured, level, allowed)

        m = len(found.values)
        heights = np.zeros((m, 3))
        heights[centre.chosen, 0] = typical * centre.coefficients[1:]
        for at, height in zip(scale.chosen, scale.coefficients[2:], strict=True):
            heights[at % m, 1:] += (height if at < m else -height), height
        # Only changes of scale count, so standardised residuals keep their units and their skew.
        shifts = -heights[:, 1:].T @ (found.values @ weights)
        start[response] = typical * centre.coefficients[0], *shifts
        own_side = scale.unseen - scale.coefficients[0] - side * scale.coefficients[1]
        curves[:, response] = typical * centre.unseen, np.exp(own_side + shifts[0]), np.exp(own_side + shifts[1])
        ramps += [
            Ramp(response, int(found.variables[at]), found.lows[at], found.highs[at], heights[at])
            for at in np.flatnonzero(heights.any(axis=1))
        ]
    return (Spread(shear, start, ramps), LocationScale(curves[0], curves[1], curves[2], shear)) if ramps else None


class RampBasis:
    """The ramps between each variable's quantiles.

    `variables` holds the covariates and then the fitted values, and `units` their standard deviations.
    """

    def __init__(self, variables: Floats, units: Floats, weights: Floats) -> None:
        ordered = np.sort(variables, axis=1)
        self.knots = ordered[:, np.round(_KNOTS * (len(weights) - 1)).astype(int)]
        self.variables, self.units, self.weights = variables, units, weights / weights.sum()

    def suited_to(self, residuals: Floats, own: int) -> _Candidates:
        """The ramps in the variable `own`, and in those whose halves differ most in the residuals' sign or size."""
        if len(self.variables) <= _MOST_VARIABLES:
            return self._whole
        offsets, weights = residuals - np.median(residuals), self.weights
        marks = np.array([offsets > 0, np.abs(offsets) > np.quantile(np.abs(offsets), 0.75)], float)
        marks = (marks - marks @ weights[:, None]) * weights / (marks.std(axis=1, keepdims=True) + 1e-9)
        (halves, variances), promise = self._halves, np.zeros(len(self.variables))
        scores = np.sum((halves.values @ marks.T.astype(np.float32)) ** 2, axis=1) / (variances + 1e-9)
        np.maximum.at(promise, halves.variables, scores)
        promise[own] = np.inf
        return self._between(np.sort(np.argsort(-promise, kind="stable")[:_MOST_VARIABLES]), _SPANS)

    @cached_property
    def _whole(self) -> _Candidates:
        return self._between(np.arange(len(self.variables)), _SPANS)

    @cached_property
    def _halves(self) -> tuple[_Candidates, Floats]:
        halves = self._between(np.arange(len(self.variables)), _SPANS[:3])
        return halves, halves.values.var(axis=1)

    def _between(self, chosen: Integers, spans: Integers) -> _Candidates:
        found, values = [], [np.empty((0, len(self.weights)), np.float32)]
        for variable in chosen:
            # Values that were equal in the data differ by rounding error here.
            knots, least = self.knots[variable], 1e-6 * self.units[variable]
            distinct = np.r_[True, np.diff(knots) > least]
            ends = np.unique(np.cumsum(distinct)[spans] - 1, axis=0)
            lows, highs = knots[distinct][ends[ends[:, 0] < ends[:, 1]]].T
            found += [(variable, low, high) for low, high in zip(lows, highs, strict=True)]
            values.append(ramp(self.variables[variable], lows[:, None], highs[:, None]).astype(np.float32))
        variables, lows, highs = np.reshape(found, (-1, 3)).T
        return _Candidates(variables.astype(int), lows, highs, np.vstack(values))


def _pursue(
    target: Floats, weights: Floats, fixed: Floats, ramps: Floats, favoured: np.ndarray, level: float, most: int
) -> _Curve:
    """Regress the `level` quantile of `target` (n,) on the signs `fixed` (k, n), and on up to `most` candidates.

    Candidate number a·m + j is fixed[a] times ramps[j], for `ramps` (m, n).
    """
    design, chosen, m = fixed, list[int](), len(ramps)

    def candidate(at: int) -> Floats:
        return fixed[at // m] * ramps[at % m]

    def products(values: Floats) -> Floats:
        return np.concatenate([ramps @ line for line in (fixed * (values * weights)).astype(np.float32)], dtype=float)

    coefficients = np.r_[np.quantile(target[weights > 0], level), np.zeros(len(fixed) - 1)]
    coefficients = _reweighted(design, target, weights, level, coefficients, _LAST_STEPS // 2)
    # `axes` are the design's columns made orthonormal, and `left` is the variance that each candidate has beside them.
    axes, left = (
        np.empty((0, len(target))),
        np.tile(ramps**2 @ (weights**2).astype(np.float32), len(fixed)).astype(float),
    )
    least = 1e-3 * left
    while len(chosen) < most and m:
        for column in design[len(axes) :]:
            axis = _beside(axes, column * weights)
            axes = np.vstack([axes, axis / max(float(np.linalg.norm(axis)), 1e-300)])
            left -= products(axes[-1]) ** 2
        scores = _scores(target - coefficients @ design, level)[0]
        variance, scores = weights @ scores**2, _beside(axes, scores * (weights > 0))
        sums = products(scores)
        statistics = np.where(left > least, sums**2, 0) / np.maximum(left * variance, 1e-300)
        bars = np.full(len(left), chdtri(1, (_LATER_ALARM if chosen else _FALSE_ALARM) / len(left)))
        bars[:m][favoured & bool(chosen)] = _FAVOURED_BAR
        # A few rows in a rare level's tail can pass that test, so it is repeated with the scores' own variance.
        passed = (
            at
            for at in np.argsort(bars - statistics)[: np.count_nonzero(statistics > bars)]
            if sums[at] ** 2 > bars[at] * np.sum((_beside(axes, candidate(int(at)) * weights) * scores) ** 2)
        )
        if (best := next(passed, None)) is None:
            break
        design, chosen = np.vstack([design, candidate(int(best))]), [*chosen, int(best)]
        coefficients = _reweighted(design, target, weights, level, np.r_[coefficients, 0], _STEPS)
    coefficients = _reweighted(design, target, weights, level, coefficients, _LAST_STEPS if chosen else 0)
    curve = coefficients @ design
    scores, curvature = _scores(target - curve, level)
    # One Newton step takes each row out. The mean curvature is steadier than that of the few rows near the curve.
    leverage = weights * np.einsum("ij,ij->j", design, np.linalg.pinv((design * weights) @ design.T) @ design)
    return _Curve(np.array(chosen, int), coefficients, curve - leverage * scores / (weights @ curvature))


def _beside(axes: Floats, values: Floats) -> Floats:
    return values - (axes @ values) @ axes


def _scores(residuals: Floats, level: float) -> tuple[Floats, Floats]:
    """The first two derivatives of the softened check loss, √(r² + softening²) + (2·level - 1)·r."""
    inverse = 1 / np.sqrt(residuals**2 + _SOFTENING**2)
    return residuals * inverse + 2 * level - 1, _SOFTENING**2 * inverse * inverse * inverse


def _reweighted(design: Floats, target: Floats, weights: Floats, level: float, start: Floats, steps: int) -> Floats:
    """Steps that each lower the softened check loss (Hunter and Lange 2000)."""
    for _ in range(steps):
        residuals = target - start @ design
        lengths = np.sqrt(residuals**2 + _SOFTENING**2)
        weighted = design * (weights / lengths)
        start = start + np.linalg.lstsq(weighted @ design.T, weighted @ (residuals + (2 * level - 1) * lengths))[0]
    return start
