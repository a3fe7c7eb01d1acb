"""Row weights that set gross errors aside before the convex fit (Chang, McKean, Naranjo and Sheather 1999).

The loss bounds the pull of a residual but not that of a covariate. So each row gets a `size`, its residual from a
resistant pilot, and a `remoteness`, that of its covariates; both are about 1 for a typical row. A row loses its weight
if its size is absurd, or if its harm, (size - 2)·(1 + remoteness), is large and also far more common than it would be
were size and remoteness independent. Heavy tails and skewed covariates do not meet the second condition.
"""

from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.files import plain
from mcqr_dist.kernels import kernel
from mcqr_dist.model.design import Columns, invert_gram
from mcqr_dist.model.pilot import PilotFit
from mcqr_dist.model.resolution import Marginals
from mcqr_dist.saved import SavedScreen

SET_ASIDE = 0.5  # a row that keeps less of its weight counts as set aside

# Each weight falls smoothly from 1 at its threshold to 0 at twice that. They are set on benchmarks/gross_errors.py.
_ABSURD_SIZE = 30.0  # t2 noise gets there once in a thousand rows
_HARM = 50.0
_EXCESS = 2.0  # rows of some harm, over those that independence would give
_REMOTE = 3.5  # for the pilot alone; Gaussian covariates lose 3% of their weight to it
_USUAL_SIZE = 2.0  # up to here a residual does no harm, wherever its row lies
_AGREEING = 3.0  # a remote row this close to the pilot joins it, so the pilot grows out along good leverage rows
_LEAST_SAY = 1e-4  # over its remoteness, so that the pilot still fits a level that has only remote rows
_PILOT_VARIANCE = 2.0  # the pilot's, over that of least squares, allowing for the rows that it leaves out
_MOST_DOUBT = 100.0  # caps the pilot's variance at a remote row, in units of the noise's
_MAJORITY = (0.5, 0.7)  # a level that would lose this share of its rows keeps them

_STEP, _LEAST_LOG, _BINS = 0.25, -4.0, 64  # the grid of log(size - 2), and from 0 that of log(1 + remoteness)
_LOG_HARMS = _LEAST_LOG + _STEP * np.arange(2 * _BINS - 1)
_WINDOW = np.bartlett(9)  # harms within a factor of about 2 are counted together
_KNEE = 0.37  # makes a covariate's scale, at which z²/(z² + knee) averages 1/2, the standard deviation of a Gaussian
_LEAST_SCALE = 0.2  # times the median deviation
_NUDGE = 1.1  # of a row's size, for the derivative of its weight


def _fall(values: Floats) -> Floats:
    """From 1 at 1 smoothly to 0 at 2."""
    way = np.clip(values - 1, 0, 1)
    return 1 - way * way * (3 - 2 * way)


class Verdict(NamedTuple):
    """What a screen makes of each row."""

    kept: Floats  # the share of its weight
    fading: Floats  # the derivative of that in the logarithm of its residual
    size: Floats
    remoteness: Floats
    say: Floats  # the share of its weight in the pilot, which a remote row gets only by agreeing with it


def _typical(remoteness: Floats) -> Floats:
    typical, far = np.ones(len(remoteness)), np.flatnonzero(remoteness > _REMOTE)
    typical[far] = np.maximum(_fall(remoteness[far] / _REMOTE), _LEAST_SAY / remoteness[far])
    return typical


class Counts(NamedTuple):
    """The rows' weight on grids of logarithms."""

    harms: Floats
    sizes: Floats  # of the rows that are not remote, by size - 2
    typical: float  # all such rows, whatever their size
    remoteness: Floats  # by 1 + remoteness


class ScreenSums(NamedTuple):
    """What moves a screen towards its fixed point."""

    equations: Floats  # (4, p): for each covariate's centre and log scale, a value and a derivative
    counts: Counts
    fading: float  # the weight on the slope between kept and set aside


def newton_steps(equations: Floats) -> Floats:
    """For each covariate, the step (2, p) of its centre, in scales, and of the logarithm of its scale."""
    return np.clip(equations[::2] / np.maximum(equations[1::2], 1e-12), -1, 1)


def _count(size: Floats, remoteness: Floats, weights: Floats) -> Counts:
    typical = weights * _typical(remoteness)
    harms, sizes, remote = _histograms(size, remoteness, weights, typical)
    return Counts(harms, sizes, typical.sum(), remote)


class Screen(NamedTuple):
    """The rule that weighs rows. It is frozen before the fit, and saved with it."""

    pilot: PilotFit
    centres: Floats  # (p,)
    scales: Floats  # (p,): infinite for a covariate with two values, so that a rare level is never remote
    atoms: Floats  # (p,): a value so common that it must stay out of the scale, or NaN
    n: float  # the rows behind the pilot
    by_harm: Floats  # the share of its weight that a row keeps, on the grid of log harms
    lost: Floats  # (1 + p,): a linear model, in the two-valued covariates, of the share that would be set aside

    @classmethod
    def first(cls, pilot: PilotFit, marginals: Marginals, n: float) -> "Screen":
        """A screen that measures remoteness from medians, and knows no harm yet."""
        scales = np.where(marginals.distinct > 2, 1.5 * marginals.spread, np.inf)
        atoms = np.where(marginals.share > np.maximum(2 * marginals.runner_up, 0.1), marginals.mode, np.nan)
        return cls(pilot, marginals.median, scales, atoms, n, np.ones(len(_LOG_HARMS)), np.zeros(1 + len(scales)))

    @classmethod
    def from_dict(cls, saved: SavedScreen, d: int, p: int) -> "Screen":
        """The shapes are checked because compiled code will trust them."""
        try:
            pilot = PilotFit(**{name: np.array(values, float) for name, values in saved["pilot"].items()})
        except ValueError as error:
            raise InputError("The saved screen is damaged: its pilot is ragged.") from error
        centres, scales, atoms, by_harm, lost = (
            np.array(values, float)
            for values in (saved["centres"], saved["scales"], saved["atoms"], saved["by_harm"], saved["lost"])
        )
        shapes = [(d,), (d, p), (d, d), (p,), (p,), (p,), _LOG_HARMS.shape, (1 + p,)]
        if [values.shape for values in (*pilot, centres, scales, atoms, by_harm, lost)] != shapes:
            raise InputError("The saved screen is damaged: its sizes do not match the model.")
        return cls(pilot, centres, np.where(scales > 0, scales, np.inf), atoms, saved["n"], by_harm, lost)

    def to_dict(self) -> SavedScreen:
        saved: SavedScreen = plain(self._asdict() | {"pilot": self.pilot._asdict()})
        return saved

    def typical(self, z: Floats) -> Floats:
        """From 1 for the rows (p, n) that are not remote, to nearly 0."""
        return _typical(_remoteness(z, self.centres, 1 / self.scales)[0])

    def judge(self, z: Floats, y: Floats) -> Verdict:
        """For covariates (p, n) and responses (d, n)."""
        return self._weigh(z, *self._measure(z, y))

    def calibrated_on(self, rows: Columns) -> tuple["Screen", Verdict]:
        """The screen recalibrated on these rows, and its verdict on them."""
        distance, size, remoteness = self._measure(rows.z, rows.y)
        screen = self.recalibrated(_count(size, remoteness, rows.weights))
        return screen, screen._weigh(rows.z, distance, size, remoteness)

    def _measure(self, z: Floats, y: Floats) -> tuple[Floats, Floats, Floats]:
        """Each row's root-mean-square whitened residual, its size and its remoteness."""
        remoteness, squares = _remoteness(z, self.centres, 1 / self.scales)
        distance = np.sqrt(self.pilot.residuals(z, y).squares / len(y))
        # A remote row that follows the model is only as far from the pilot as the pilot is uncertain there.
        doubt = 1 + np.minimum(_PILOT_VARIANCE / self.n * squares, _MOST_DOUBT)
        return distance, distance / np.sqrt(doubt), remoteness

    def _weigh(self, z: Floats, distance: Floats, size: Floats, remoteness: Floats) -> Verdict:
        kept, fading = np.ones(len(size)), np.zeros(len(size))
        at = np.flatnonzero((size - _USUAL_SIZE) * (1 + remoteness) > _HARM / 2)
        if len(at):
            lower, kept[at], higher = (self._kept(size[at] * by, remoteness[at]) for by in (1 / _NUDGE, 1, _NUDGE))
            lost, (low, high) = self.lost[0] + self.lost[1:] @ z[:, at], _MAJORITY
            liable = 1 - (1 - _fall(1 + (lost - low) / (high - low))) * _fall(remoteness[at] / _HARM)
            kept[at], fading[at] = 1 - liable * (1 - kept[at]), liable * (higher - lower) / (2 * np.log(_NUDGE))
        say, far = kept.copy(), np.flatnonzero(remoteness > _REMOTE)
        say[far] *= np.maximum(_typical(remoteness[far]), _fall(distance[far] / _AGREEING))
        return Verdict(kept, fading, size, remoteness, say)

    def _kept(self, size: Floats, remoteness: Floats) -> Floats:
        log_size = np.log(np.maximum(size - _USUAL_SIZE, 1e-9))
        log_harm = log_size + np.minimum(np.log1p(remoteness), _STEP * (_BINS - 1))
        return _fall(size / _ABSURD_SIZE) * np.interp(log_harm, _LOG_HARMS, self.by_harm)

    def equations(self, rows: Columns, verdict: Verdict) -> Floats:
        return _equations(rows.z, rows.weights * verdict.kept, self.centres, 1 / self.scales, self.atoms)

    def sums(self, rows: Columns, verdict: Verdict) -> ScreenSums:
        counts = _count(verdict.size, verdict.remoteness, rows.weights)
        return ScreenSums(self.equations(rows, verdict), counts, -float(rows.weights @ verdict.fading))

    def recentred(self, equations: Floats, spread: Floats) -> "Screen":
        """One Newton step for each covariate's centre and scale."""
        shift, growth = newton_steps(equations)
        centres = self.centres + np.where(np.isfinite(self.scales), self.scales, 0) * shift
        return self._replace(centres=centres, scales=np.maximum(self.scales * np.exp(growth), _LEAST_SCALE * spread))

    def recalibrated(self, counts: Counts) -> "Screen":
        """Compare the rows of each harm with those that independence would give, by adding the two logarithms."""
        expected = np.convolve(np.convolve(counts.sizes / counts.typical, counts.remoteness), _WINDOW, "same")
        found = np.convolve(counts.harms, _WINDOW, "same")
        excess = (found + 1e-11) / (expected + 1e-12)  # a harm that is neither found nor expected would be in excess
        return self._replace(by_harm=1 - (1 - _fall(np.exp(_LOG_HARMS) / _HARM)) * (1 - _fall(excess / _EXCESS)))

    def sparing_levels(self, rows: Columns) -> "Screen":
        """Most of a level cannot be in error: its rows are few and split, or merely noisier than the others."""
        verdict, levels = self.judge(rows.z, rows.y), np.flatnonzero(np.isinf(self.scales))
        if len(levels) == 0 or verdict.kept.min() > SET_ASIDE:
            return self
        design = np.vstack([np.ones(len(rows)), rows.z[levels]])
        weighted = design * (rows.weights * _typical(verdict.remoteness))
        lost = np.zeros(len(self.lost))
        lost[np.r_[0, 1 + levels]] = invert_gram(weighted @ design.T) @ weighted @ (1 - verdict.kept)
        return self._replace(lost=lost)

    def culprits(self, z: Floats) -> np.ndarray:
        """The covariate that makes each of the rows (p, n) remote, or -1 if the row is not."""
        remote = _remoteness(z, self.centres, 1 / self.scales)[0] > 2 * _REMOTE
        return np.where(remote, np.argmax(np.abs(z.T - self.centres) / self.scales, axis=1), -1)

    def about(self, origin: Floats) -> "Screen":
        """The same screen for covariates from which `origin` is subtracted."""
        lost = np.r_[self.lost[0] + self.lost[1:] @ origin, self.lost[1:]]
        pilot = self.pilot._replace(centre=self.pilot.centre + self.pilot.slopes @ origin)
        return self._replace(pilot=pilot, centres=self.centres - origin, atoms=self.atoms - origin, lost=lost)


@kernel
def _remoteness(z: Floats, centres: Floats, inverse_scales: Floats) -> tuple[Floats, Floats]:
    """The larger of a row's mean and its largest squared standardised covariate, each over its typical value.

    Also returns the sum of those squares.
    """
    total, largest, count = np.zeros(z.shape[1]), np.zeros(z.shape[1]), 0
    for j in range(len(z)):
        if inverse_scales[j] > 0:
            count += 1
            for i in range(z.shape[1]):
                square = min(((z[j, i] - centres[j]) * inverse_scales[j]) ** 2, 1e280)
                total[i] += square
                largest[i] = max(largest[i], square)
    count = max(count, 1)
    typical_largest = 1 + 1.3 * np.log(count)  # the mean of the largest of so many squared Gaussians, within 5%
    for i in range(len(total)):
        largest[i] = max(largest[i] / typical_largest, total[i] / count)
    return largest, total


@kernel
def _equations(z: Floats, weights: Floats, centres: Floats, inverse_scales: Floats, atoms: Floats) -> Floats:
    """A smooth median and median deviation of each covariate: with s = z/√(z² + knee), s averages 0 and s² 1/2."""
    out = np.zeros((4, len(z)))
    for j in range(len(z)):
        if inverse_scales[j] > 0:
            sign = slope = excess = growth = 0.0
            for i in range(z.shape[1]):
                value = np.float32(min(max((z[j, i] - centres[j]) * inverse_scales[j], -1e6), 1e6))
                inverse = np.float32(1) / np.sqrt(value * value + np.float32(_KNEE))
                square, off = (value * inverse) ** 2, weights[i] * (z[j, i] != atoms[j])
                sign += weights[i] * value * inverse
                slope += weights[i] * (1 - square) * inverse
                excess += off * (square - 0.5)
                growth += off * 2 * square * (1 - square)
            out[0, j], out[1, j], out[2, j], out[3, j] = sign, slope, excess, growth
    return out


@kernel
def _histograms(size: Floats, remoteness: Floats, weights: Floats, typical: Floats) -> tuple[Floats, Floats, Floats]:
    """Each row's weight is split between the two nearest points of a grid, so the counts change smoothly."""
    harms, sizes, remote, last = np.zeros(2 * _BINS - 1), np.zeros(_BINS), np.zeros(_BINS), _BINS - 1.001
    for i in range(len(size)):
        across = min(np.log(np.float32(1 + min(remoteness[i], 1e30))) / _STEP, last)
        _split(remote, across, weights[i])
        if size[i] > _USUAL_SIZE:
            along = min(max((np.log(size[i] - _USUAL_SIZE) - _LEAST_LOG) / _STEP, 0.0), last)
            _split(sizes, along, typical[i])
            _split(harms, along + across, weights[i])
    return harms, sizes, remote


@kernel
def _split(counts: Floats, place: float, weight: float) -> None:
    below = int(place)
    counts[below] += weight * (1 + below - place)
    counts[below + 1] += weight * (place - below)
