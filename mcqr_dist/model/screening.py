"""Row weights that set gross errors aside before the convex fit (Chang, McKean, Naranjo and Sheather 1999).

The loss bounds the pull of a residual but not that of a covariate. So each row gets a `size`, its residual from a
resistant pilot, and a `remoteness`, that of its covariates; both are about 1 for a typical row. A row loses its weight
if its size is absurd, or if its harm, (size - 2)·(1 + remoteness), is large and also far more common than it would be
were size and remoteness independent. Heavy tails and skewed covariates do not meet the second condition.
"""

from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.errors import InputError
from mcqr_dist.files import plain
from mcqr_dist.kernels import kernel, line_of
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
_HALF, _MAJORITY = 0.5, 0.7  # a level that would lose more than half its rows begins to keep them

_STEP, _LEAST_LOG, _BINS = 0.25, -4.0, 64  # the grid of log(size - 2), and from 0 that of log(1 + remoteness)
_LAST = _BINS - 1.001
_LOG_HARMS = _LEAST_LOG + _STEP * np.arange(2 * _BINS - 1)
_WINDOW = np.bartlett(9)  # harms within a factor of about 2 are counted together
_KNEE = 0.37  # makes a covariate's scale, at which z²/(z² + knee) averages 1/2, the standard deviation of a Gaussian
_LEAST_SCALE = 0.2  # times the median deviation
_NUDGE = 1.1  # of a row's size, for the derivative of its weight
_RUN = 1024


class Verdict(NamedTuple):
    """What a screen makes of each row."""

    kept: Floats  # the share of its weight
    fading: Floats  # the derivative of that in the logarithm of its residual
    say: Floats  # the share of its weight in the pilot, which a remote row gets only by agreeing with it


class Measures(NamedTuple):
    distance: Floats  # the root-mean-square whitened residual
    size: Floats  # the same, allowing for the pilot's own error at a remote row
    remoteness: Floats
    typical: Floats  # from 1 for a row that is not remote, to nearly 0


class Counts(NamedTuple):
    """The rows' weight on grids of logarithms."""

    harms: Floats
    sizes: Floats  # of the typical rows, by size - 2
    typical: float  # all such rows, whatever their size
    remoteness: Floats  # by 1 + remoteness

    @classmethod
    def of(cls, measures: Measures, weights: Floats) -> Counts:
        logs = np.log(1 + np.minimum(measures.remoteness, 1e30).astype(np.float32))  # log1p seldom uses vectors
        return cls(*_histograms(measures.size, logs, weights, measures.typical))


class ScreenSums(NamedTuple):
    """What moves a screen towards its fixed point."""

    equations: Floats  # (4, p): for each covariate's centre and log scale, a value and a derivative
    counts: Counts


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
    def first(cls, pilot: PilotFit, marginals: Marginals, n: float) -> Screen:
        """A screen that measures remoteness from medians, and knows no harm yet."""
        scales = np.where(marginals.distinct > 2, 1.5 * marginals.spread, np.inf)
        atoms = np.where(marginals.share > np.maximum(2 * marginals.runner_up, 0.1), marginals.mode, np.nan)
        return cls(pilot, marginals.median, scales, atoms, n, np.ones(len(_LOG_HARMS)), np.zeros(1 + len(scales)))

    @classmethod
    def from_dict(cls, saved: SavedScreen, d: int, p: int) -> Screen:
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

    def judge(self, z: Floats, y: Floats) -> Verdict:
        """For covariates (p, n) and responses (d, n)."""
        return self.weigh(z, self.measure(z, self.pilot.residuals(z, y).squares))

    def suspects(self, z: Floats, squares: Floats) -> tuple[Integers, Verdict]:
        """The rows whose residuals are large enough to lose any weight, and the verdict on those alone."""
        at = np.flatnonzero(squares > _USUAL_SIZE**2 * len(self.pilot.centre))
        z = z.take(at, axis=1)
        return at, self.weigh(z, self.measure(z, squares[at]))

    def measure(self, z: Floats, squares: Floats) -> Measures:
        """`squares` holds the squared norms of the whitened residuals from the pilot."""
        return Measures(*_measure(z, squares, len(self.pilot.centre), self.centres, 1 / self.scales, self.n))

    def weigh(self, z: Floats, measures: Measures) -> Verdict:
        return Verdict(*_weigh(z, *measures, self.by_harm, self.lost))

    def equations(self, rows: Columns, verdict: Verdict) -> Floats:
        return _equations(rows.z, rows.weights * verdict.kept, self.centres, 1 / self.scales, self.atoms)

    def sums(self, rows: Columns, measures: Measures, verdict: Verdict) -> ScreenSums:
        return ScreenSums(self.equations(rows, verdict), Counts.of(measures, rows.weights))

    def recentred(self, equations: Floats, spread: Floats) -> Screen:
        """One Newton step for each covariate's centre and scale."""
        shift, growth = np.clip(equations[::2] / np.maximum(equations[1::2], 1e-12), -1, 1)
        centres = self.centres + np.where(np.isfinite(self.scales), self.scales, 0) * shift
        return self._replace(centres=centres, scales=np.maximum(self.scales * np.exp(growth), _LEAST_SCALE * spread))

    def recalibrated(self, counts: Counts) -> Screen:
        """Compare the rows of each harm with those that independence would give, by adding the two logarithms."""
        expected = np.convolve(np.convolve(counts.sizes / counts.typical, counts.remoteness), _WINDOW, "same")
        found = np.convolve(counts.harms, _WINDOW, "same")
        excess = (found + 1e-11) / (expected + 1e-12)  # a harm that is neither found nor expected would be in excess
        return self._replace(by_harm=1 - (1 - _fall(np.exp(_LOG_HARMS) / _HARM)) * (1 - _fall(excess / _EXCESS)))

    def sparing_levels(self, rows: Columns) -> Screen:
        """Most of a level cannot be in error: its rows are few and split, or merely noisier than the others."""
        if len(levels := np.flatnonzero(np.isinf(self.scales))) == 0:
            return self
        measures = self.measure(rows.z, self.pilot.residuals(rows.z, rows.y).squares)
        if (kept := self.weigh(rows.z, measures).kept).min() > SET_ASIDE:
            return self
        design = np.vstack([np.ones(len(rows)), rows.z[levels]])
        weighted = design * (rows.weights * measures.typical)
        lost = np.zeros(len(self.lost))
        lost[np.r_[0, 1 + levels]] = invert_gram(weighted @ design.T) @ (weighted @ (1 - kept))
        return self._replace(lost=lost)

    def culprits(self, z: Floats) -> np.ndarray:
        """The covariate that makes each of the rows (p, n) remote, or -1 if the row is not."""
        remote = self.measure(z, np.zeros(z.shape[1])).remoteness > 2 * _REMOTE
        if not remote.any():
            return np.full(len(remote), -1)
        return np.where(remote, np.argmax(np.abs(z.T - self.centres) / self.scales, axis=1), -1)

    def about(self, origin: Floats) -> Screen:
        """The same screen for covariates from which `origin` is subtracted."""
        lost = np.r_[self.lost[0] + self.lost[1:] @ origin, self.lost[1:]]
        pilot = self.pilot._replace(centre=self.pilot.centre + self.pilot.slopes @ origin)
        return self._replace(pilot=pilot, centres=self.centres - origin, atoms=self.atoms - origin, lost=lost)


@kernel
def _fall[Share: (float, Floats)](value: Share) -> Share:
    """From 1 at 1 smoothly to 0 at 2."""
    way = np.minimum(np.maximum(value - 1.0, 0.0), 1.0)
    return 1 - way * way * (3 - 2 * way)


@kernel
def _measure(z: Floats, squares: Floats, d: int, centres: Floats, inverse_scales: Floats, n: float) -> Floats:
    """Remoteness is the larger of a row's mean and its largest squared standardised covariate, over what is usual."""
    out, count = np.empty((4, len(squares))), 0
    for j in range(len(z)):
        count += inverse_scales[j] > 0
    count = max(count, 1)
    usual_largest = 1 + 1.3 * np.log(count)  # the mean of the largest of so many squared Gaussians, within 5%
    for start in range(0, len(squares), _RUN):
        largest, total, own = np.zeros(_RUN), np.zeros(_RUN), np.ascontiguousarray(squares[start : start + _RUN])
        for j in range(len(z)):
            line, centre, inverse = line_of(z, j, start, _RUN), centres[j], inverse_scales[j]
            for i in range(len(line) if inverse > 0 else 0):
                square = min(((line[i] - centre) * inverse) ** 2, 1e280)
                total[i] += square
                largest[i] = max(largest[i], square)
        distance, size, remoteness, typical = out[0, start:], out[1, start:], out[2, start:], out[3, start:]
        for i in range(len(own)):
            # A remote row that follows the model is only as far from the pilot as the pilot is uncertain there.
            doubt = 1 + min(_PILOT_VARIANCE / n * total[i], _MOST_DOUBT)
            distance[i], size[i] = np.sqrt(own[i] / d), np.sqrt(own[i] / (d * doubt))
        for i in range(len(own)):
            remoteness[i] = far = max(largest[i] / usual_largest, total[i] / count)
            typical[i] = max(_fall(far / _REMOTE), _LEAST_SAY / max(far, 1.0))
    return out


@kernel
def _weigh(
    z: Floats, distance: Floats, size: Floats, remoteness: Floats, typical: Floats, by_harm: Floats, lost: Floats
) -> Floats:
    out = np.empty((3, len(size)))
    kept, fading, say = out[0], out[1], out[2]
    for i in range(len(size)):
        kept[i], fading[i], say[i] = 1.0, 0.0, max(typical[i], _fall(distance[i] / _AGREEING))
    for i in range(len(size)):
        if (size[i] - _USUAL_SIZE) * (1 + remoteness[i]) > _HARM / 2:
            share = lost[0]
            for j in range(len(z)):
                share += lost[1 + j] * z[j, i]
            liable = 1 - (1 - _fall(1 + (share - _HALF) / (_MAJORITY - _HALF))) * _fall(remoteness[i] / _HARM)
            kept[i] = 1 - liable * (1 - _kept(size[i], remoteness[i], by_harm))
            change = _kept(size[i] * _NUDGE, remoteness[i], by_harm) - _kept(size[i] / _NUDGE, remoteness[i], by_harm)
            fading[i] = liable * change / (2 * np.log(_NUDGE))
            say[i] *= kept[i]
    return out


@kernel
def _kept(size: float, remoteness: float, by_harm: Floats) -> float:
    if size >= 2 * _ABSURD_SIZE:
        return 0.0
    place = _size_place(size) + min(np.log1p(remoteness) / _STEP, _LAST)
    below = int(place)
    return _fall(size / _ABSURD_SIZE) * (by_harm[below] + (place - below) * (by_harm[below + 1] - by_harm[below]))


@kernel
def _size_place(size: float) -> float:
    return min(max((np.log(max(size - _USUAL_SIZE, 1e-9)) - _LEAST_LOG) / _STEP, 0.0), _LAST)


@kernel
def _equations(z: Floats, weights: Floats, centres: Floats, inverse_scales: Floats, atoms: Floats) -> Floats:
    """A smooth median and median deviation of each covariate: with s = z/√(z² + knee), s averages 0 and s² 1/2."""
    out, one, far = np.zeros((4, len(z))), np.float32(1), np.float32(1e6)
    light = (weights * len(weights)).astype(np.float32)
    for j in range(len(z)):
        if inverse_scales[j] > 0:
            line, centre, inverse_scale, atom = np.ascontiguousarray(z[j]), centres[j], inverse_scales[j], atoms[j]
            sign = slope = excess = growth = np.float32(0)
            for i in range(len(line)):
                value = min(max(np.float32((line[i] - centre) * inverse_scale), -far), far)
                inverse = one / np.sqrt(value * value + np.float32(_KNEE))
                square, off = (value * inverse) * (value * inverse), light[i] * np.float32(line[i] != atom)
                sign += light[i] * value * inverse
                slope += light[i] * (one - square) * inverse
                excess += off * (square + square - one)
                growth += off * square * (one - square)
            out[0, j], out[1, j], out[2, j], out[3, j] = sign, slope, excess / 2, 2 * growth
    return out / len(weights)


@kernel
def _histograms(size: Floats, logs: Floats, weights: Floats, typical: Floats) -> tuple[Floats, Floats, float, Floats]:
    """Each row's weight is split between the two nearest points of a grid, so the counts change smoothly."""
    harms, sizes, remote, total = np.zeros(2 * _BINS - 1), np.zeros(_BINS), np.zeros(_BINS), 0.0
    for i in range(len(size)):
        across = min(logs[i] / _STEP, _LAST)
        _split(remote, across, weights[i])
        total += weights[i] * typical[i]
        if size[i] > _USUAL_SIZE:
            along = _size_place(size[i])
            _split(sizes, along, weights[i] * typical[i])
            _split(harms, along + across, weights[i])
    return harms, sizes, total, remote


@kernel
def _split(counts: Floats, place: float, weight: float) -> None:
    below = np.uint32(place)
    counts[below] += weight * (1 + below - place)
    counts[below + np.uint32(1)] += weight * (place - below)
