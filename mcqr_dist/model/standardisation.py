"""Finding the pilot: a resistant fit, a scale in every direction, and the screen that sets gross errors aside.

They are the fixed point of equations that are sums over the rows. It is found on a sample, and then corrected to that
of all the rows, which their order cannot move. Covariates are centred here but not whitened, since gross errors would
bend the whitening.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.execution.passes import Passes, slabs
from mcqr_dist.kernels import kernel
from mcqr_dist.model.design import Columns, design_gram, invert_gram
from mcqr_dist.model.pilot import PilotFit, Whitened, scales_of
from mcqr_dist.model.resolution import Marginals, Resolution
from mcqr_dist.model.screening import Counts, Screen, ScreenSums, Verdict
from mcqr_dist.model.terms import COARSE_STEP
from mcqr_dist.products import gram, inner

R = TypeVar("R")

# The scale is an M-estimate: s/(s + knee) averages `level`, for s = ‖r‖²/d. These put the median norm near √d, and
# hold while fewer than `level` of the rows are far.
_LEVEL, SCALE_KNEE = 0.6, 0.65
_MOST_ATOM = 0.25  # a point mass counts for no more in the scale, which would collapse at 1 - `level`
_FAR = 3.0  # rows much beyond this ‖r‖²/d drop out of the shape, or a cluster of outliers would flatten it
_SOFTENING = 0.02  # rounds the tip of the spatial median's cone, so that the pilot cannot cling to single rows
_ROWS_FOR_SHAPE = 5  # for each parameter of a response; with fewer, the responses are only scaled
_ROWS_FOR_SCREEN = 1.5  # for each coefficient of a response, beyond the first ten

# These set how fast the fixed point is reached, and how closely.
_RELAXATION = 1.3  # reweighted least squares always falls short
_ROUGH, _CORRECTED, _FINE = 0.02, 1e-3, 5e-4  # changes of the pilot in a step, in whitened units
_SETTLED_SLOPE, _SETTLED_ROW = 0.01, 0.2  # the most that any one slope, or share of a row's weight, may still change
_SLOW = 0.6  # after a correction that leaves more than this share of the last, the next is damped
_NEW_GRAM = 0.05  # after a smaller change, the last step's matrix still serves
_MAX_STEPS, _MAX_ROUNDS, _MAX_CORRECTIONS = 150, 30, 12
# These keep row order from moving a slope by 0.1 standard errors (tests/test_invariance.py). A correction leaves
# 3/√(the sample's rows) of the scatter's error, and the slopes move by under a third of that. It leaves under half of
# the error in the weights, whose rows have the outermost reference points.
_SAMPLE_NOISE, _SHAPE_LEFT, _WEIGHTS_MOVED, _OUTERMOST = 3.0, 0.3, 0.08, 2.5
_SAMPLE_ROWS, _ROWS_PER_COVARIATE = 4096, 30
_ROWS_PER_ROOT, _SAMPLE_CELLS = 16, 2**22  # with 16·√n rows in the sample, one correction usually leaves little enough


class Standardisation(NamedTuple):
    pilot: PilotFit
    screen: Screen | None
    resolution: Resolution
    atom_shares: Floats  # (d,): of the kept rows
    coarse: np.ndarray  # (d,) booleans: responses too coarse, or too noiseless, to be mixed with others
    gram: Floats  # (1 + p, 1 + p): of (1, z) over the kept rows

    @property
    def noiseless(self) -> bool:
        return bool(np.any(np.abs(self.pilot.whitener) * self.resolution.rounding_error > 0.02))

    @property
    def widths(self) -> Floats:
        """The distance below which each response is not resolved, in its own units."""
        return self.resolution.widths(scales_of(self.pilot.whitener), self.atom_shares)


def pilot_rows(n_rows: int, p: int, width: int) -> tuple[int, int]:
    """The rows on which to find the pilot, and those on which to refine it so that one correction is enough."""
    few = max(_SAMPLE_ROWS, _ROWS_PER_COVARIATE * p)
    return few, max(few, min(int(_ROWS_PER_ROOT * np.sqrt(n_rows)), _SAMPLE_CELLS // width))


def standardise(
    samples: tuple[Columns, Columns],
    marginals: Marginals,
    everything: Passes[Columns] | None,
    n: float,
    least_step: Floats | float,
    *,
    whiten: bool,
    screened: bool,
    precision: float = 1.0,
) -> Standardisation:
    """`samples` have the sizes of `pilot_rows`, and `marginals` describes the covariates of the first.

    `everything` is None if they are all the rows. `n` is the effective number of those. `precision` is how many
    times smaller than usual the slopes' variance may be.
    """
    (sample, larger), (d, p) = samples, (len(samples[0].y), len(samples[0].z))
    marks = np.sin(np.arange(1.0, p + 1)) / marginals.spread @ sample.z
    resolution = Resolution.of(sample.y, marks, sample.weights, least_step)
    pilot = PilotFit(resolution.median, np.zeros((d, p)), np.diag(1 / resolution.spread))
    screen = Screen.first(pilot, marginals, n) if screened and n - 10 >= _ROWS_FOR_SCREEN * (p + 1) else None
    # The pilot fits p + 1 rows almost exactly, which must not pass for a small scale or a flat shape.
    level = _LEVEL * min(1.0, max(n - p - 1, 1) / (0.8 * n))

    # Scaling each response alone comes first: it shows the shape which rows are far.
    search = _Search(sample, marginals.spread, resolution, level, np.zeros(d, bool))
    state = search.start(pilot, screen)
    if state.screen is not None and (lost := state.screen.judge(sample.z, sample.y).kept == 0).any():
        resolution = Resolution.of(sample.y[:, ~lost], marks[~lost], sample.weights[~lost], least_step)  # no codes
        search = replace(search, resolution=resolution)
        state = search.settle(state, _ROUGH)
    scales = scales_of(state.pilot.whitener)
    coarse = (
        np.maximum(resolution.widths(scales, state.atom_shares), 20 * resolution.rounding_error) > COARSE_STEP * scales
    )
    if whiten and n >= _ROWS_FOR_SHAPE * (p + 1 + d):
        search = replace(search, joint=~coarse)

    if everything is None:
        state = search.settle(state, _FINE)
        kept = design_gram(sample.z, sample.weights * _verdict(state, sample).kept)
    else:
        state, search = search.settle(state, _ROUGH / 2), replace(search, sample=larger)
        if len(larger) > 2 * len(sample):
            state = search.settle(state, 0.3 / np.sqrt(len(larger)))
        state, kept = search.correct(state, everything, n * precision)
    return Standardisation(state.pilot, state.screen, resolution, state.atom_shares, coarse, kept)


class _State(NamedTuple):
    pilot: PilotFit
    screen: Screen | None
    atom_shares: Floats = np.empty(0)
    design: Floats = np.empty(
        0
    )  # the Gram matrix of (1, z) in the last least-squares step, under weights that sum to 1
    inverse: Floats | None = None


class _Shift(NamedTuple):
    """How far the sample's equations stand from those of all the rows, and the sample's say when they did."""

    sums: "_PilotSums"
    say: Floats


class _PilotSums(NamedTuple):
    """The estimating equations of a spatial-median regression, a shape and a scale."""

    signs: Floats  # (d, 1 + p): spatial signs times (1, z)
    shape: Floats  # (1 + d, 1 + d): (1, r) times (1, r), without the far rows
    level: Floats  # (d, 2, 2): off and at a response's atom, the sums of w·s/(s + knee) and of w


def _verdict(state: _State, rows: Columns) -> Verdict:
    if state.screen is None:
        return Verdict(np.ones(len(rows)), np.zeros(len(rows)), np.ones(len(rows)))
    return state.screen.judge(rows.z, rows.y)


def _pilot_sums(
    residuals: Whitened, joint: np.ndarray, atoms: Floats, rows: Columns, weights: Floats
) -> tuple[_PilotSums, Floats]:
    """Also returns the rows' weights in the least-squares step. The residuals are used up."""
    white, (d, n) = residuals.values, residuals.values.shape
    steps, near, level = np.empty(n), np.empty((1 + d, n)), np.zeros((d, 2, 2))
    totals = _weigh(white, residuals.squares, weights, joint, rows.y, atoms, steps, near, level)
    return _PilotSums(np.concatenate([totals, inner(white, rows.z)], axis=1), gram(near), level), steps


def _in_slabs(query: Callable[[Columns], R], rows: Columns) -> R:
    return add_all(*map(query, slabs(rows, 32 * len(rows.z))))


def _all_sums(
    pilot: PilotFit, screen: Screen | None, joint: np.ndarray, atoms: Floats, with_gram: bool, rows: Columns
) -> tuple[_PilotSums, ScreenSums | None, Floats | None]:
    """The query of a correction. Its last result is the design's Gram matrix under the kept weights."""
    residuals, screened, kept, say = pilot.residuals(rows.z, rows.y), None, rows.weights, rows.weights
    if screen is not None:
        measures = screen.measure(rows.z, residuals.squares)
        verdict = screen.weigh(rows.z, measures)
        screened, kept, say = screen.sums(rows, measures, verdict), kept * verdict.kept, say * verdict.say
    return (
        _pilot_sums(residuals, joint, atoms, rows, say)[0],
        screened,
        design_gram(rows.z, kept) if with_gram else None,
    )


@kernel
def _weigh(
    white: Floats,
    squares: Floats,
    weights: Floats,
    joint: np.ndarray,
    y: Floats,
    atoms: Floats,
    steps: Floats,
    near: Floats,
    level: Floats,
) -> Floats:
    """Fill `near` with (1, r), faded for far rows, turn `white` into the weighted spatial signs, and sum those."""
    (d, n), count = white.shape, joint.sum()
    shared, totals = np.zeros(n), np.zeros((d, 1))
    for a in range(d):
        if joint[a]:
            for i in range(n):
                shared[i] += white[a, i] ** 2 / count
    for i in range(n):
        steps[i] = weights[i] / np.sqrt(squares[i] + _SOFTENING * d)
        near[0, i] = np.sqrt(weights[i]) / (1 + shared[i] / _FAR) ** 2
    for a in range(d):
        total = mass = tied_total = tied_mass = 0.0
        line, atom, is_joint, signs = np.ascontiguousarray(y[a]), atoms[a], joint[a], 0.0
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
    return totals


@dataclass(frozen=True)
class _Search:
    """Finds the fixed point on a sample. `joint` marks the responses that share one scatter matrix."""

    sample: Columns
    spread: Floats  # of the covariates
    resolution: Resolution
    level: float
    joint: np.ndarray

    def start(self, pilot: PilotFit, screen: Screen | None) -> _State:
        """Fit the rows that are not remote, whatever their residuals, and screen from there."""
        if screen is None:
            return self._fit(_State(pilot, None), self.sample.weights, _ROUGH)
        typical = screen.measure(self.sample.z, np.zeros(len(self.sample))).typical
        state = self._fit(_State(pilot, screen), self.sample.weights * typical, _ROUGH)
        state = self.settle(state, _ROUGH)
        return state._replace(screen=state.screen and state.screen.sparing_levels(self.sample))

    def settle(self, state: _State, tolerance: float, shift: _Shift | None = None) -> _State:
        """Alternate the weights and the pilot until they stand still. With a `shift`, only the pilot is learnt."""
        rows, before = self.sample, None
        for _ in range(_MAX_ROUNDS):
            if (screen := state.screen) is None or shift is not None:
                kept, _, say = _verdict(state, rows)
            else:
                measures = screen.measure(rows.z, state.pilot.residuals(rows.z, rows.y).squares)
                screen = screen.recalibrated(Counts.of(measures, rows.weights))
                state, verdict = state._replace(screen=screen), screen.weigh(rows.z, measures)
                screen, kept, say = (
                    screen.recentred(screen.equations(rows, verdict), self.spread),
                    verdict.kept,
                    verdict.say,
                )
            # A shift would push a level without end if its rows in the sample could all fall silent.
            shares = np.array([kept, say if shift is None else np.maximum(say, shift.say / 2)])
            changes = np.abs(shares - before) if before is not None else np.ones_like(shares)
            if np.sum(changes @ rows.weights) < tolerance / 4 and changes.max() < _SETTLED_ROW:
                break
            state = state._replace(screen=screen, inverse=state.inverse if changes.max() < _SETTLED_ROW else None)
            state, before = self._fit(state, rows.weights * shares[1], tolerance, shift and shift.sums), shares
        return state

    def correct(self, state: _State, everything: Passes[Columns], n: float) -> tuple[_State, Floats]:
        """Solve the sample's equations again, shifted by how far they stand from those of all the rows.

        Also returns the design's Gram matrix, from the first pass: whitening the covariates moves no estimate.
        """
        rows, root, kept, verdict = self.sample, np.sqrt(n), None, _verdict(state, self.sample)
        shifts, moves = list[_PilotSums](), [np.inf, np.inf]
        for _ in range(_MAX_CORRECTIONS):
            query = partial(_all_sums, state.pilot, state.screen, self.joint, self.resolution.atom, kept is None)
            whole, screened, design = everything.total(partial(_in_slabs, query))
            kept, part = design if kept is None else kept, self._sums(state.pilot, rows.weights * verdict.say)[0]
            shift = _PilotSums(*(of_all - of_sample for of_all, of_sample in zip(whole, part, strict=True)))
            if moves[-1] > _SLOW * moves[-2]:  # a level with few rows in the sample can overshoot to and fro
                shift = _PilotSums(*((new + old) / 2 for new, old in zip(shift, shifts[-1], strict=True)))
            shifts.append(shift)
            before, screen, shares = state.pilot, state.screen, verdict.kept
            if screen and screened:
                screen = screen.recentred(screened.equations, self.spread).recalibrated(screened.counts)
            state = self.settle(state._replace(screen=screen), min(_CORRECTED, 0.1 / root), _Shift(shift, verdict.say))
            verdict = _verdict(state, rows)
            turned = _distance(before, state.pilot, state.design)[1] * _SAMPLE_NOISE / np.sqrt(len(rows))
            moves.append(root * self._moved_by(verdict.kept - shares, state))
            if root * turned < _SHAPE_LEFT and moves[-1] < _WEIGHTS_MOVED:
                break
        assert kept is not None
        return state, kept

    def _moved_by(self, change: Floats, state: _State) -> float:
        """About how far this change in the rows' shares moves the slope that it moves most, in whitened units."""
        assert state.inverse is not None
        rows = self.sample.where(change != 0)
        white = state.pilot.residuals(rows.z, rows.y)
        signs = white.values * (rows.weights * change[change != 0] / np.sqrt(white.squares + _SOFTENING))
        moves = np.column_stack([signs.sum(axis=1), signs @ rows.z.T]) @ state.inverse / np.sqrt(np.diag(state.inverse))
        return _OUTERMOST * float(np.abs(moves[:, 1:]).max(initial=0.0))

    def _fit(self, state: _State, weights: Floats, tolerance: float, shift: _PilotSums | None = None) -> _State:
        """Iterate the pilot under fixed weights, and move the screen with it."""
        (pilot, screen, _, design, inverse), change = state, 0.0
        for _ in range(_MAX_STEPS):
            sums, steps = self._sums(pilot, weights)
            if change > _NEW_GRAM or inverse is None:
                inverse = invert_gram(design := design_gram(self.sample.z, steps / steps.sum()))
            sums = sums if shift is None else add_all(sums, shift)
            before, pilot = pilot, self._step(pilot, sums, inverse / steps.sum())
            change = max(_distance(before, pilot, design))
            each = np.abs(pilot.whitener @ (pilot.slopes - before.slopes)) * self.spread  # a rare level's too
            if change < tolerance and each.max(initial=0.0) < max(tolerance, _SETTLED_SLOPE):
                break
        masses = sums.level[:, :, 1]
        shares = np.clip(masses[:, 1] / masses.sum(axis=1), 0, 1)
        return _State(pilot, screen and screen._replace(pilot=pilot), shares, design, inverse)

    def _sums(self, pilot: PilotFit, weights: Floats) -> tuple[_PilotSums, Floats]:
        residuals = pilot.residuals(self.sample.z, self.sample.y)
        return _pilot_sums(residuals, self.joint, self.resolution.atom, self.sample, weights)

    def _step(self, pilot: PilotFit, sums: _PilotSums, inverse_gram: Floats) -> PilotFit:
        colour, d, joint = pilot.colour(), len(pilot.centre), np.ix_(self.joint, self.joint)
        move = _RELAXATION * colour @ sums.signs @ inverse_gram
        off, at = sums.level[:, 0], sums.level[:, 1]
        counted = np.minimum(1, _MOST_ATOM / (1 - _MOST_ATOM) * (off[:, 1] + 1e-12) / np.maximum(at[:, 1], 1e-300))
        total, mass = (off + counted[:, None] * at).T
        level = np.clip(total / mass, 1e-4, 1 - 1e-4)
        growth = (level / (1 - level) * (1 - self.level) / self.level) ** _RELAXATION
        shape = np.diag(growth)
        if self.joint.sum() > 1:
            near = sums.shape[1:, 1:] - np.outer(sums.shape[0, 1:], sums.shape[0, 1:]) / sums.shape[0, 0]
            near = (near + 1e-12 * sums.shape[0, 0] * np.eye(d))[joint]
            shape[joint] = near * growth[self.joint].sum() / np.trace(near)
        # Work in units of the current scales: their squares may not fit in a float.
        units = np.abs(colour).max(axis=1)
        colour = colour / units[:, None]
        scatter = colour @ shape @ colour.T
        scatter[np.diag_indices(d)] = np.abs(np.diag(scatter)) + (self.resolution.least_scale / units) ** 2
        scales, root = np.sqrt(np.diag(scatter)), np.eye(d)
        if self.joint.sum() > 1:
            values, vectors = np.linalg.eigh((scatter / np.outer(scales, scales))[joint])
            root[joint] = (vectors / np.sqrt(np.maximum(values, 1e-10))) @ vectors.T
        return PilotFit(pilot.centre + move[:, 0], pilot.slopes + move[:, 1:], root / (scales * units))


def _distance(old: PilotFit, new: PilotFit, design: Floats) -> tuple[float, float]:
    """The root-mean-square changes of a pilot's fit and of its scatter, in whitened units."""
    moved = new.whitener @ np.column_stack([new.centre - old.centre, new.slopes - old.slopes])
    turned = new.whitener @ old.colour()
    shifted = np.vdot(moved @ design, moved) / moved.size
    return math.sqrt(max(shifted, 0.0)), float(np.linalg.norm(turned.T @ turned - np.eye(len(turned)))) / (
        2 * len(turned)
    )
