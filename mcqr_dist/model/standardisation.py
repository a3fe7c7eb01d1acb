"""Finding the pilot: a resistant fit, a scale in every direction, and the screen that sets gross errors aside.

They are the fixed point of equations that are sums over the rows. It is found on a sample, and then corrected to that
of all the rows, which their order cannot move. Covariates are centred here but not whitened, since gross errors would
bend the whitening.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.execution.passes import Passes, in_slabs
from mcqr_dist.model.design import Columns, design_gram, invert_gram
from mcqr_dist.model.pilot import PilotFit, scales_of
from mcqr_dist.model.pilot_steps import LEVEL, SOFTENING, Equations, PilotSums, change
from mcqr_dist.model.resolution import Marginals, Resolution
from mcqr_dist.model.screening import Counts, Screen, ScreenSums, Verdict
from mcqr_dist.model.terms import COARSE_STEP
from mcqr_dist.randomness import generic_direction

_ROWS_FOR_SHAPE = 5  # for each parameter of a response; with fewer, the responses are only scaled
_ROWS_FOR_SCREEN = 1.5  # for each coefficient of a response, beyond the first ten
# Rows that are set aside can be subtracted from a Gram matrix if the others hold this share of it in every direction.
_SAFE_SHARE = 1e-4

# These set how fast the fixed point is reached, and how closely.
_ROUGH, _CORRECTED, _FINE = 0.02, 1e-3, 5e-4  # changes of the pilot in a step, in whitened units
_SETTLED_SLOPE, _SETTLED_ROW = 0.01, 0.2  # the most that any one slope, or share of a row's weight, may still change
_SLOW = 0.6  # after a correction that leaves more than this share of the last, the next is damped
_NEW_GRAM = 0.05  # after a smaller change, the last step's matrix still serves
_MAX_STEPS, _MAX_ROUNDS, _MAX_CORRECTIONS = 150, 30, 12
# With these, row order moves a slope by up to about 0.1 standard errors (tests/test_invariance.py). A correction leaves
# 3/√(the sample's rows) of the scatter's error, and the slopes move by under a third of that. It leaves under half of
# the error in the weights, whose rows have the outermost reference points.
_SAMPLE_NOISE, _SHAPE_LEFT, _WEIGHTS_MOVED, _OUTERMOST = 3.0, 0.3, 0.08, 2.5


class Standardisation(NamedTuple):
    pilot: PilotFit
    screen: Screen | None
    resolution: Resolution
    atom_shares: Floats  # (d,): of the kept rows
    coarse: np.ndarray  # (d,) booleans: responses too coarse, or too noiseless, to be mixed with others
    gram: Floats  # (1 + p, 1 + p): of (1, z) over the kept rows
    n_kept: float  # how many equally weighted rows would be as informative as those

    @property
    def noiseless(self) -> bool:
        return bool(np.any(np.abs(self.pilot.whitener) * self.resolution.rounding_error > 0.02))

    @property
    def widths(self) -> Floats:
        """The distance below which each response is not resolved, in its own units."""
        return self.resolution.widths(scales_of(self.pilot.whitener), self.atom_shares)


def standardise(
    samples: tuple[Columns, Columns],
    marginals: Marginals,
    everything: Passes[Columns] | None,
    gram: Floats,
    n: float,
    least_step: Floats | float,
    *,
    whiten: bool,
    screened: bool,
    precision: float = 1.0,
) -> Standardisation:
    """`samples` have the first two `SampleSizes`, and `marginals` describes the covariates of the first.

    `everything` is None if they are all the rows. Of those, `gram` is the Gram matrix of (1, z) and `n` the effective
    number. `precision` is how many times smaller than usual the slopes' variance may be.
    """
    (sample, larger), (d, p) = samples, (len(samples[0].y), len(samples[0].z))
    marks = generic_direction(p) / marginals.spread @ sample.z
    resolution = Resolution.of(sample.y, marks, sample.weights, least_step)
    pilot = PilotFit(resolution.median, np.zeros((d, p)), np.diag(1 / resolution.spread))
    screen = Screen.first(pilot, marginals, n) if screened and n - 10 >= _ROWS_FOR_SCREEN * (p + 1) else None
    # The pilot fits p + 1 rows almost exactly, which must not pass for a small scale or a flat shape.
    level = LEVEL * min(1.0, max(n - p - 1, 1) / (0.8 * n))

    # Scaling each response alone comes first: it shows the shape which rows are far.
    search = _Search(
        sample, marginals.spread, Equations(np.zeros(d, bool), resolution.atom, level, resolution.least_scale)
    )
    state = search.start(pilot, screen)
    if state.screen is not None and (lost := state.screen.judge(sample.z, sample.y).kept == 0).any():
        resolution = Resolution.of(sample.y[:, ~lost], marks[~lost], sample.weights[~lost], least_step)  # no codes
        search = search.under(atoms=resolution.atom, least_scale=resolution.least_scale)
        state = search.settle(state, _ROUGH)
    scales = scales_of(state.pilot.whitener)
    coarse = (
        np.maximum(resolution.widths(scales, state.atom_shares), 20 * resolution.rounding_error) > COARSE_STEP * scales
    )
    if whiten and n >= _ROWS_FOR_SHAPE * (p + 1 + d):
        search = search.under(joint=~coarse)

    if everything is None:
        state = search.settle(state, _FINE)
        kept = _Kept.of(sample, sample.weights * _verdict(state, sample).kept)
    else:
        state, search = search.settle(state, _ROUGH / 2), replace(search, sample=larger)
        if len(larger) > 2 * len(sample):
            state = search.settle(state, 0.3 / np.sqrt(len(larger)))
        state, kept = search.correct(state, everything, gram, n * precision)
    return Standardisation(
        state.pilot, state.screen, resolution, state.atom_shares, coarse, kept.gram, kept.gram[0, 0] ** 2 / kept.squares
    )


class _State(NamedTuple):
    pilot: PilotFit
    screen: Screen | None
    atom_shares: Floats = np.empty(0)
    design: Floats = np.empty(0)  # the Gram matrix of (1, z) in the last step, under weights that sum to 1
    inverse: Floats | None = None


class _Shift(NamedTuple):
    """How far the sample's equations stand from those of all the rows, and the sample's say when they did."""

    sums: PilotSums
    say: Floats


def _verdict(state: _State, rows: Columns) -> Verdict:
    if state.screen is None:
        return Verdict(np.ones(len(rows)), np.zeros(len(rows)), np.ones(len(rows)))
    return state.screen.judge(rows.z, rows.y)


class _Kept(NamedTuple):
    """Sums under the weights that screening leaves."""

    gram: Floats  # of (1, z)
    squares: float  # of the weights

    @classmethod
    def of(cls, rows: Columns, kept: Floats, *, less_all: bool = False) -> _Kept:
        """With `less_all`, the Gram matrix is less that of all the rows, and so takes only those that lose weight."""
        if less_all:
            at = np.flatnonzero(kept != rows.weights)
            return cls(-design_gram(rows.z[:, at], rows.weights[at] - kept[at]), kept.dot(kept))
        return cls(design_gram(rows.z, kept), kept.dot(kept))


def _all_sums(
    pilot: PilotFit, screen: Screen | None, equations: Equations, less_all: bool | None, rows: Columns
) -> tuple[PilotSums, ScreenSums | None, _Kept | None]:
    """The query of a correction. It leaves out the kept rows' sums if `less_all` is None."""
    residuals, screened, kept, say = pilot.residuals(rows.z, rows.y), None, rows.weights, rows.weights
    if screen is not None:
        measures = screen.measure(rows.z, residuals.squares)
        verdict = screen.weigh(rows.z, measures)
        screened, kept, say = screen.sums(rows, measures, verdict), kept * verdict.kept, say * verdict.say
    design = None if less_all is None else _Kept.of(rows, kept, less_all=less_all)
    return equations.sums(residuals, rows, say)[0], screened, design


@dataclass(frozen=True)
class _Search:
    """Finds the fixed point on a sample."""

    sample: Columns
    spread: Floats  # of the covariates
    equations: Equations

    def under(self, **changes: Any) -> _Search:
        return replace(self, equations=self.equations._replace(**changes))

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

    def correct(self, state: _State, everything: Passes[Columns], gram: Floats, n: float) -> tuple[_State, _Kept]:
        """Solve the sample's equations again, shifted by how far they stand from those of all the rows.

        The sums over the kept rows come from the first pass: whitening the covariates moves no estimate.
        """
        rows, root, kept, verdict = self.sample, np.sqrt(n), None, _verdict(state, self.sample)
        shifts, moves = list[PilotSums](), [np.inf, np.inf]
        less_all = not lapack.dpotrf(state.design - _SAFE_SHARE * np.diag(np.diag(gram)))[1]
        for _ in range(_MAX_CORRECTIONS):
            query = partial(_all_sums, state.pilot, state.screen, self.equations, less_all if kept is None else None)
            whole, screened, design = everything.total(partial(in_slabs, query, width=32 * len(rows.z)))
            kept, part = design if kept is None else kept, self._sums(state.pilot, rows.weights * verdict.say)[0]
            shift = PilotSums(*(of_all - of_sample for of_all, of_sample in zip(whole, part, strict=True)))
            if moves[-1] > _SLOW * moves[-2]:  # a level with few rows in the sample can overshoot to and fro
                shift = PilotSums(*((new + old) / 2 for new, old in zip(shift, shifts[-1], strict=True)))
            shifts.append(shift)
            before, screen, shares = state.pilot, state.screen, verdict.kept
            if screen and screened:
                screen = screen.recentred(screened.equations, self.spread).recalibrated(screened.counts)
            state = state._replace(screen=screen)
            if len(shifts) == 1:
                state = self.settle(state, _ROUGH / 10, _Shift(shift, verdict.say))
                shift = add_all(shift, self._overfit(before, state.pilot, rows.weights * verdict.say, part))
            state = self.settle(state, min(_CORRECTED, 0.1 / root), _Shift(shift, verdict.say))
            verdict = _verdict(state, rows)
            turned = change(before, before.colour(), state.pilot, state.design, self.spread).scatter
            moves.append(root * self._moved_by(verdict.kept - shares, state))
            if root * turned * _SAMPLE_NOISE / np.sqrt(len(rows)) < _SHAPE_LEFT and moves[-1] < _WEIGHTS_MOVED:
                break
        assert kept is not None
        return state, kept._replace(gram=gram + kept.gram) if less_all else kept

    def _overfit(self, own: PilotFit, moved: PilotFit, weights: Floats, sums: PilotSums) -> PilotSums:
        """What a shift misses, given the `sums` at the sample's `own` fit.

        Leaving that fit widens the sample's residuals, by about as much as it narrows those of all the rows. The gap
        is the second difference along the move.
        """
        ahead = own._replace(centre=moved.centre, slopes=moved.slopes)
        behind = own._replace(centre=2 * own.centre - moved.centre, slopes=2 * own.slopes - moved.slopes)
        both = add_all(*(self._sums(pilot, weights)[0] for pilot in (ahead, behind)))
        return PilotSums(0 * sums.signs, 2 * sums.shape - both.shape, 2 * sums.level - both.level)

    def _moved_by(self, gains: Floats, state: _State) -> float:
        """About how far this change in the rows' shares moves the slope that it moves most, in whitened units."""
        assert state.inverse is not None
        rows = self.sample.where(gains != 0)
        white = state.pilot.residuals(rows.z, rows.y)
        signs = white.values * (rows.weights * gains[gains != 0] / np.sqrt(white.squares + SOFTENING))
        moves = np.column_stack([signs.sum(axis=1), signs @ rows.z.T]) @ state.inverse / np.sqrt(np.diag(state.inverse))
        return _OUTERMOST * float(np.abs(moves[:, 1:]).max(initial=0.0))

    def _fit(self, state: _State, weights: Floats, tolerance: float, shift: PilotSums | None = None) -> _State:
        """Iterate the pilot under fixed weights, and move the screen with it."""
        (pilot, screen, _, design, inverse), moved, colour = state, 0.0, state.pilot.colour()
        for _ in range(_MAX_STEPS):
            sums, steps = self._sums(pilot, weights)
            total = steps.sum()
            if moved > _NEW_GRAM or inverse is None:
                inverse = invert_gram(design := design_gram(self.sample.z, steps) / total)
            sums, before = sums if shift is None else add_all(sums, shift), (pilot, colour)
            pilot, colour = self.equations.step(pilot, colour, sums, inverse / total)
            fit, scatter, slope = change(*before, pilot, design, self.spread)
            if (moved := max(fit, scatter)) < tolerance and slope < max(tolerance, _SETTLED_SLOPE):
                break
        off, at = np.maximum(sums.level[:, :, 1].T, 0)
        return _State(pilot, screen and screen._replace(pilot=pilot), at / (off + at), design, inverse)

    def _sums(self, pilot: PilotFit, weights: Floats) -> tuple[PilotSums, Floats]:
        return self.equations.sums(pilot.residuals(self.sample.z, self.sample.y), self.sample, weights)
