"""Giving the residuals what ranks need: a centre, a scale in every direction, and a measure of their rounding."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.passes import Passes
from mcqr_dist.model.design import Columns
from mcqr_dist.model.pilot import PilotFit, PilotSums, Residuals, pilot_sums, residuals_under, scales_of
from mcqr_dist.model.terms import COARSE_STEP
from mcqr_dist.options import ModelOptions

_LEVEL = 0.6  # puts the median norm near √d, and holds while fewer than this share of the rows are far
_MAX_STEPS = 150
_MAX_CORRECTIONS = 6


class Resolution(NamedTuple):
    """What each response's own values say about its scale."""

    median: Floats
    spread: Floats  # the median distance from the median, among the rows that differ from it
    step: Floats  # the spacing of a rounded response, or 0
    atom: Floats  # the share of the rows that hold the most common value

    @property
    def least_scale(self) -> Floats:
        """Below this, a residual scale would reflect ties or rounding error and not noise."""
        return np.hypot(self.tiny_scale, self.step / np.sqrt(12))

    @property
    def tiny_scale(self) -> Floats:
        """The scale given to a response whose residuals are mostly zero."""
        return np.where(self.atom > 0.25, 1e-3, 1e-9) * self.spread + 1e-13 * np.abs(self.median)


class Standardisation(NamedTuple):
    pilot: PilotFit
    resolution: Resolution
    codes: list[tuple[float, float]]  # each response's most common far value, and its share of the rows
    separate: bool = False  # some response is coarse or has no noise, so it must not be mixed with the others

    @property
    def noiseless(self) -> bool:
        return bool(np.any(np.abs(self.pilot.whitener) * self.resolution.tiny_scale > 0.02))

    @property
    def steps(self) -> Floats:
        """Column a is the whitened distance below which response a cannot be resolved.

        Rounded responses, exact fits and constant responses all leave tied residuals, and this is their one measure.
        """
        return self.pilot.whitener * np.hypot(self.resolution.step, self.resolution.tiny_scale)


def pilot_rows(n_rows: int, p: int, width: int) -> tuple[int, int]:
    """The rows on which to find the pilot, and those on which to refine it so that one correction is enough."""
    few = max(4096, 30 * p)
    return few, max(few, min(n_rows // 150, int(30 * np.sqrt(n_rows)), 2**22 // width))


def standardise(
    drawn: Columns, everything: Passes[Columns], n_rows: int, n: float, options: ModelOptions
) -> Standardisation:
    """Settle the pilot on a sample, then correct it to the solution on all rows, which row order cannot move."""
    d, p, whiten = len(drawn.y), len(drawn.z), options["standardize"]
    sample, larger = (drawn.thinned(size, options["seed"]) for size in pilot_rows(n_rows, p, p + d))
    resolution = Resolution(*np.transpose([_resolution(values, sample) for values in sample.y]))
    # The pilot fits p + 1 rows almost exactly, which must not pass for a small scale or a flat shape.
    level = _LEVEL * min(1.0, max(n - p - 1, 1) / (0.8 * n))
    search = _Search(sample, resolution, level, separately=True)
    pilot = PilotFit(resolution.median, np.zeros((d, p)), np.diag(1 / resolution.spread))
    # Scaling each response alone comes first: it shows the shape which rows are far, and is all that few rows support.
    pilot = search.iterate(pilot, 0.01)
    separate = bool(
        np.any(np.diag(pilot.whitener) * np.maximum(20 * resolution.tiny_scale, resolution.step) > COARSE_STEP)
    )
    codes = [
        _code(*columns, sample.weights) for columns in zip(sample.y, residuals_under(pilot, sample).y, strict=True)
    ]

    def settled(search: _Search) -> PilotFit:
        if d == 1 and not resolution.step.any() and not separate:  # a lone continuous response's scale changes no slope
            return pilot
        if whiten and len(sample) < n_rows:
            start, refiner = search.iterate(pilot, 0.01), replace(search, sample=larger)
            if len(larger) > 2 * len(sample):
                start = refiner.iterate(start, 0.3 / np.sqrt(len(larger)))
            return refiner.correct(start, everything, n)
        return search.iterate(pilot, 5e-4)

    shaped = settled(replace(search, separately=False)) if whiten and not separate and n >= 5 * (p + 1 + d) else None
    # Correlation stretches no axis beyond √d. More means that a near-majority of outliers has broken the shape.
    sound = shaped is not None and np.linalg.norm(pilot.whitener @ shaped.colour(), 2) < 2 * np.sqrt(d)
    pilot = shaped if sound and shaped is not None else settled(search)
    if not whiten:
        scale = np.linalg.norm(pilot.colour(), 2)
        return Standardisation(pilot._replace(whitener=np.eye(d) / scale), resolution._replace(step=np.zeros(d)), codes)
    return Standardisation(pilot, resolution, codes, separate)


def spans_two_clusters(pilot: PilotFit, sample: Residuals, slopes: Floats) -> bool:
    """Whether the pilot took the gap between two clusters for correlation, going by the residuals under `slopes`.

    The pilot breaks down with about two fifths of the rows far away. Whitening then flattens both clusters along
    the gap, and their ranks say little about that direction.
    """
    _, lengths, axes = np.linalg.svd(pilot.colour() / scales_of(pilot.whitener)[:, None])
    if lengths[0] < 3 * lengths[-1] or len(sample) < 50:
        return False
    along = axes[0] @ sample.y - axes[0] @ slopes @ sample.z
    low, high = _quantiles(along, sample.weights, np.array([0.15, 0.85]))
    middle = sample.weights @ (np.abs(along - (low + high) / 2) < (high - low) / 4)  # 0.4 for Gaussian noise
    return bool(high - low < 6 and middle < 0.08)


def _resolution(values: Floats, rows: Columns) -> tuple[float, float, float, float]:
    order = np.argsort(values)
    levels, firsts = np.unique(values[order], return_index=True)
    mass = np.add.reduceat(rows.weights[order], firsts)
    median = _quantiles(levels, mass, 0.5)
    if len(levels) == 1:
        return float(median), abs(float(median)) or 1.0, 0.0, 1.0
    others = levels != median
    spread = _quantiles(np.abs(levels[others] / 2 - median / 2), mass[others], 0.5) * 2
    # A value is rounded if rows with different covariates share it. Mere copies of a row say nothing.
    marks = rows.marks()[order]
    tied = np.maximum.reduceat(marks, firsts) - np.minimum.reduceat(marks, firsts) > 1e-9
    gaps = np.diff(levels / 2) * 2
    nearest = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
    counted = mass * (others if mass.max() > 0.5 else 1)  # one dominant value is an atom, not a lattice
    step = _quantiles(nearest * tied, counted, np.linspace(0.25, 0.75, 51)).mean()
    return float(median), float(spread), float(step), float(np.max(mass * tied))


def _code(values: Floats, residuals: Floats, weights: Floats) -> tuple[float, float]:
    """The value that most rows far from the fit hold, whatever their covariates, and its share of all rows."""
    far = np.abs(residuals) > 50
    levels, which = np.unique(values[far], return_inverse=True)
    mass = np.bincount(which, weights[far], minlength=1)
    if len(np.unique(residuals[far][which == mass.argmax()])) < 5:
        return 0.0, 0.0
    return float(levels[mass.argmax()]), float(mass.max())


def _quantiles(values: Floats, mass: Floats, levels: float | Floats) -> Floats:
    return np.asarray(np.quantile(values, levels, weights=mass, method="inverted_cdf"))


@dataclass(frozen=True)
class _Search:
    """A softened spatial-median regression with a scatter that a minority of far rows cannot bend."""

    sample: Columns
    resolution: Resolution
    level: float
    separately: bool

    def correct(self, pilot: PilotFit, everything: Passes[Columns], n: float) -> PilotFit:
        """Solve the sample's equations again, shifted by how far they stand from those of all the rows."""
        for _ in range(_MAX_CORRECTIONS):
            query = partial(pilot_sums, pilot, self.separately, False)
            whole, part = everything.total(query), query(self.sample)
            shift = PilotSums(whole.pull - part.pull, whole.shape - part.shape, whole.level - part.level, None)
            previous, pilot = pilot, self.iterate(pilot, min(1e-3, 0.1 / np.sqrt(n)), shift)
            # A correction leaves about 3/√(the sample's rows) of the error that it removes.
            if _distance(previous, pilot) < 0.1 * np.sqrt(len(self.sample) / n):
                break
        return pilot

    def iterate(self, pilot: PilotFit, tolerance: float, shift: PilotSums | None = None) -> PilotFit:
        change = np.inf
        for _ in range(_MAX_STEPS):
            sums = pilot_sums(pilot, self.separately, change > 0.05, self.sample)
            if sums.gram is not None:
                inverse_gram = np.linalg.pinv(sums.gram, 1e-14, hermitian=True)
            if shift is not None:
                sums = PilotSums(sums.pull + shift.pull, sums.shape + shift.shape, sums.level + shift.level, None)
            previous, pilot = pilot, self._step(pilot, sums, inverse_gram)
            if (change := _distance(previous, pilot)) < tolerance:
                break
        return pilot

    def _step(self, pilot: PilotFit, sums: PilotSums, inverse_gram: Floats) -> PilotFit:
        colour, d = pilot.colour(), len(pilot.centre)
        move = 1.3 * colour @ sums.pull @ inverse_gram  # reweighted least squares always falls short
        level = np.clip(sums.level, 1e-4, 1 - 1e-4)
        growth = level / (1 - level) * (1 - self.level) / self.level
        growth **= 1.3
        near = sums.shape[1:, 1:] - np.outer(sums.shape[0, 1:], sums.shape[0, 1:]) / sums.shape[0, 0]
        shape = np.eye(d) if self.separately else near + 1e-12 * sums.shape[0, 0] * np.eye(d)
        shape *= d * growth / np.trace(shape)
        # Work in units of the current scales: their squares may not fit in a float.
        units = np.abs(colour).max(axis=1)
        colour = colour / units[:, None]
        scatter = colour @ shape @ colour.T
        scatter[np.diag_indices(d)] = np.abs(np.diag(scatter)) + (self.resolution.least_scale / units) ** 2
        scales = np.sqrt(np.diag(scatter))
        values, vectors = np.linalg.eigh(scatter / np.outer(scales, scales))
        whitener = (vectors / np.sqrt(np.maximum(values, 1e-10))) @ vectors.T / (scales * units)
        return PilotFit(pilot.centre + move[:, 0], pilot.slopes + move[:, 1:], whitener)


def _distance(old: PilotFit, new: PilotFit) -> float:
    """The root-mean-square change of a pilot's numbers, in whitened units."""
    moved = new.whitener @ np.column_stack([new.centre - old.centre, new.slopes - old.slopes])
    turned = new.whitener @ old.colour()
    return float(np.sqrt(max(np.mean(moved**2), np.mean((turned.T @ turned - np.eye(len(turned))) ** 2) / 4)))
