"""Preparing a model with absorbed effects: a data set of its rows with the factors swept out.

The sweep is one weighted regression on the factors, the same for every column, so a swept row's residual from any
slopes is its residual net of effects. Rows far from their level's medians get little weight in it, or a gross error
would spread over its level. The pilot, the scales and the screen come from the swept rows. The sweep is only the
solver's start: solvers/absorbed.py minimises over the effects.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import Rows, Source
from mcqr_dist.errors import InputError, RankError
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.passes import Passes
from mcqr_dist.kernels import kernel
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.design import invert_gram
from mcqr_dist.model.panel import LevelCounts, Panel, Valued, count_nested, deal_by_level, starts_of, take_census
from mcqr_dist.model.resolution import SCALES_PER_ATOM, Floors, Marginals, Resolution
from mcqr_dist.model.sweeping import LevelWeights, level_sums, shared_effects, swept
from mcqr_dist.options import ModelOptions, is_adaptive
from mcqr_dist.progress import Progress
from mcqr_dist.randomness import generic_direction, uniform
from mcqr_dist.text import listed

# Tolerances of the sweeps. The last is so tight that covariates which are collinear within levels still look it.
_ROUGH, _LEAST_SQUARES, _EXACT = 1e-3, 1e-10, 1e-15
_ABSORBED = 1e-11  # of a covariate's sum of squares within local levels; with less left, the effects absorb it
_ROUNDING = 1e-24  # the same, of its whole sum of squares
_FAR = 4.0  # scales from the level's median; beyond, a row's weight in the sweep falls as the inverse square
_SCALE_PER_MEDIAN = 1.48  # of Gaussian deviations
_MOSTLY_TIED, _FEW_SIZES = 0.4, 4  # a covariate this often at its level's median, or off it by so few amounts, jumps
_JUMP = 3.5  # times the scale of a covariate's jumps: under this spread, the screen never takes one jump for remote
_DROPPED_BITS = 50  # of a double, which leaves four bins to each power of two
_SAMPLE_ROWS = 4096
_SHORT_LEVEL = 40  # up to this many rows, counting ranks finds a median faster than sorting


@dataclass(frozen=True)
class Absorption:
    dataset: Dataset  # of the swept rows, without the covariates that the effects absorb
    floors: Floors
    census: LevelCounts
    panels: Passes[Panel]  # under the sweep's weights
    shared: Floats  # (shared levels, p + d): what the sweep took out
    within: Floats  # (p + d, p + d): the scatter that least squares on the factors leaves
    marginals: Marginals  # of the covariates as they were read
    crossing_share: float  # of the residuals' degrees of freedom, taken by levels that reach into several groups


def absorb(dataset: Dataset, options: ModelOptions) -> Absorption:
    _refuse_unusable(options)
    dataset.report(Progress("absorbing the effects"))
    census, p = take_census(dataset), len(dataset.source.covariates)
    if census.n_rows <= census.n_effects + 1:
        raise _too_few_rows(census)
    panels, n_shared = deal_by_level(dataset, census), int(census.edges[-1])
    columns, within = _varying_columns(dataset, panels, n_shared)
    if census.n_rows - census.n_effects <= len(columns):
        raise _too_few_rows(census)
    if len(columns) < p:
        chosen = [*columns, *range(p, dataset.width)]
        panels, within, p = panels.map(partial(_select, chosen)), within[np.ix_(chosen, chosen)], len(columns)
    sample = np.vstack(panels.map(partial(_drawn, _SAMPLE_ROWS / census.n_rows)).collect())
    weighed, shared, least = _resistant_sweep(dataset, panels, np.zeros((n_shared, len(within))), _steps(sample, p))
    source = _swept_source(dataset, census, columns)
    rows = dataset.held(weighed.map(partial(_swept_rows, shared, p)))
    marginals = Marginals.of(sample[:, :p].T, np.ones(len(sample)))
    n_nested = int(np.clip(count_nested(panels, census), 1, census.n_effects))
    crossing = (census.n_effects - n_nested) / (census.n_rows - n_nested)
    floors = Floors(*least, free_share=1 - (census.n_effects - 1) / census.n_rows)
    return Absorption(
        dataset.derived(source, rows), floors, census, Passes[Panel](weighed), shared, within, marginals, crossing
    )


def _refuse_unusable(options: ModelOptions) -> None:
    for used, option, cause in (
        (options["method"] == "blocks", "--method blocks", "a level's rows would fall in different blocks"),
        (not options["standardize"], "--no-standardize", "they need a smoothing on the scale of the noise"),
        (options["serial"] is not None, "--serial", "errors are grouped, which allows any dependence within a group"),
        (is_adaptive(options), "--reference adaptive", "it would learn from shrunken residuals"),
    ):
        if used:
            raise InputError(f"{option} cannot be used with absorbed effects: {cause}. Leave it out.")


def _too_few_rows(census: LevelCounts) -> RankError:
    names = listed([factor.name for factor in census.factors])
    return RankError(
        f"Too few rows for the effects of {names}: {sum(census.alone):,} are alone in their level, and the other "
        f"{census.n_rows:,} are no more than the effects and covariates. Absorb a factor with fewer levels."
    )


def regress[V: Valued](dataset: Dataset, panels: Passes[V], start: Floats, tolerance: float) -> Floats:
    """The shared effects of each column of the panels' values, from a first guess."""
    if len(start) == 0:
        return start
    sums, weights = panels.total(partial(_normal_sums, start))
    links = dataset.held_passes(panels.map(Valued.links), row_bytes=20)
    return start + links.run([shared_effects(*sums, weights, tolerance)])[0]


def _normal_sums(shared: Floats, panel: Valued) -> tuple[tuple[Floats, Floats], Floats]:
    return level_sums(panel, panel.values, shared), LevelWeights(len(shared))(panel)


def _scatter(shared: Floats, panel: Panel) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        values = swept(panel, panel.values, shared)
        values *= np.sqrt(panel.weights)[:, None]
        return np.dot(values.T, values)


def _varying_columns(dataset: Dataset, panels: Partitions[Panel], n_shared: int) -> tuple[list[int], Floats]:
    """The covariates that the effects do not absorb, and the scatter that least squares on the factors leaves."""
    names, none = dataset.source.covariates, np.zeros((n_shared, dataset.width))
    dataset.moments.require_squares(names)
    within = panels.total(partial(_scatter, regress(dataset, Passes[Panel](panels), none, _LEAST_SQUARES)))
    left, whole = np.diag(within)[: len(names)], np.diag(dataset.moments.x_scatter)
    least = _ROUNDING * whole
    if n_shared and np.any(left <= _ABSORBED * whole):
        least += _ABSORBED * np.diag(panels.total(partial(_scatter, none)))[: len(names)]
    if not (columns := np.flatnonzero(left > least).tolist()):
        cause = f"The effects absorb every covariate ({listed(names)})" if names else "The model has only effects"
        raise RankError(f"{cause}. Add a covariate that varies within their levels.")
    return columns, within


def _select(columns: list[int], panel: Panel) -> Panel:
    return replace(panel, values=panel.values.take(columns, axis=1))


def _drawn(chance: float, panel: Panel) -> Floats:
    return panel.values[uniform(panel.rows.index) < chance]


def _steps(sample: Floats, p: int) -> Floats:
    """The spacing of each rounded response, which the sweep will hide."""
    spread = np.ptp(sample[:, :p], axis=0)
    marks = sample[:, :p] @ (generic_direction(p) / np.where(spread > 0, spread, np.inf))
    return Resolution.of(sample[:, p:].T, marks, np.full(len(sample), 1 / len(sample))).step


def _swept_source(dataset: Dataset, census: LevelCounts, columns: list[int]) -> Source:
    source, moments, origin = dataset.source, dataset.moments, dataset.source.origin
    assert origin.encoding is not None
    covariates, notes = origin.encoding["covariates"], origin.notes
    terms = {covariates[column]["term"] for column in columns}
    gone = [
        covariate["name" if covariate["term"] in terms else "term"]
        for column, covariate in enumerate(covariates)
        if column not in columns
    ]
    if gone := list(dict.fromkeys(gone)):
        factors, them = listed([factor.name for factor in census.factors]), "it" if len(gone) == 1 else "them"
        notes = [*notes, f"Dropped from the model: {listed(gone)}. The effects of {factors} absorb {them}."]
    alone = {(factor.name, "alone in its level"): n for factor, n in zip(census.factors, census.alone, strict=True)}
    origin = replace(
        origin,
        groups=origin.groups or f"{census.factors[0].name}, the first absorbed factor",
        encoding=origin.encoding | {"covariates": [covariates[column] for column in columns]},
        n_dropped=moments.n_dropped + sum(census.alone),
        reasons=moments.reasons + Counter(alone),
        notes=notes,
    )
    names = [source.covariates[column] for column in columns]
    return replace(source, covariates=names, n_rows=census.n_rows, probe=None, origin=origin)


def _swept_rows(shared: Floats, p: int, panel: Panel) -> Rows:
    return panel.as_rows(swept(panel, panel.values, shared), p)


def _resistant_sweep(
    dataset: Dataset, panels: Partitions[Panel], shared: Floats, steps: Floats
) -> tuple[Partitions[Panel], Floats, tuple[Floats, Floats]]:
    """Weigh rows by their distance from their local levels' medians, and again net of shared effects and slopes."""
    q, p = shared.shape[1], shared.shape[1] - len(steps)
    measured = dataset.kept(panels.map(partial(_measured, shared, np.zeros((len(steps), p)))))
    sizes = measured.total(_sizes)
    scales, tied = sizes.scales(), sizes.tied_shares()
    jumps = (tied > _MOSTLY_TIED) | (np.count_nonzero(sizes.counts, axis=1) <= _FEW_SIZES)
    least = np.r_[(scales * jumps)[:p], np.maximum(steps, SCALES_PER_ATOM * (tied * scales)[p:])]

    weighed = dataset.kept(measured.map(partial(_weighed, scales)))
    shared = regress(dataset, Passes[Panel](weighed), shared, _ROUGH)
    scatter = weighed.total(partial(_scatter, shared))
    with np.errstate(over="ignore", invalid="ignore"):
        slopes = np.nan_to_num(scatter[p:q, :p] @ invert_gram(scatter[:p, :p]), posinf=0, neginf=0)

    measured = dataset.kept(panels.map(partial(_measured, shared, slopes)))
    weighed = dataset.kept(measured.map(partial(_weighed, np.maximum(measured.total(_sizes).scales(), least))))
    return weighed, regress(dataset, Passes[Panel](weighed), shared, _EXACT), (_JUMP * least[:p], least[p:])


class _Measured(NamedTuple):
    panel: Panel
    distances: Floats  # (p + d, n): of each covariate and residual from its local level's median
    n_medians: int  # rows that are their level's median, whatever the ties


def _measured(shared: Floats, slopes: Floats, panel: Panel) -> _Measured:
    values, starts = _less_shared(panel.values, panel.levels, shared), starts_of(panel.levels)
    if slopes.any():
        values[-len(slopes) :] -= slopes @ values[: -len(slopes)]
    _from_medians(values, starts)
    return _Measured(panel, values, int(np.sum(np.diff(starts) % 2)))


class _Sizes(NamedTuple):
    """Histograms of distances, which unlike a sample do not depend on the order of the rows."""

    counts: Integers  # (p + d, bins): of those that are not zero, by their leading bits
    others: int  # rows that are not their level's median

    def scales(self) -> Floats:
        """From the median of the distances that are not zero, or 0 if all are."""
        below, columns = np.cumsum(self.counts, axis=1), np.arange(len(self.counts))
        at = np.argmax(2 * below >= below[:, -1:], axis=1)
        beyond = (below[columns, at] - below[:, -1] / 2) / np.maximum(self.counts[columns, at], 1)
        low, high = ((edge << _DROPPED_BITS).view(float) for edge in (at, at + 1))
        return np.where(below[:, -1] > 0, _SCALE_PER_MEDIAN * (high - beyond * (high - low)), 0)

    def tied_shares(self) -> Floats:
        return 1 - self.counts.sum(axis=1) / self.others


def _sizes(measured: _Measured) -> _Sizes:
    bins = 2 ** (63 - _DROPPED_BITS)
    counts = np.array([np.bincount(own.view(int) >> _DROPPED_BITS, minlength=bins) for own in measured.distances])
    counts[:, 0] = 0
    return _Sizes(counts, len(measured.panel) - measured.n_medians)


def _weighed(scales: Floats, measured: _Measured) -> Panel:
    far = np.ones(len(measured.panel))
    with np.errstate(over="ignore"):
        for distances, scale in zip(measured.distances, scales, strict=True):
            np.maximum(far, distances / (_FAR * scale if scale else np.inf), out=far)
        return replace(measured.panel, weights=measured.panel.weights / far**2)


@kernel
def _less_shared(values: Floats, levels: Integers, shared: Floats) -> Floats:
    """The values (n, q) less their shared effects, as (q, n)."""
    n, q = values.shape
    out = np.empty((q, n))
    for i in range(n):
        for c in range(q):
            value = values[i, c]
            for factor in range(1, len(levels)):
                value -= shared[levels[factor, i], c]
            out[c, i] = value
    return out


@kernel
def _from_medians(values: Floats, starts: Integers) -> None:
    """Turn each value (q, n) into its distance from its level's median."""
    for line in values:
        for level in range(len(starts) - 1):
            own = line[starts[level] : starts[level + 1]]
            size = len(own)
            if size > _SHORT_LEVEL:
                ordered = np.sort(own)
                low, high = ordered[(size - 1) // 2], ordered[size // 2]
            else:
                low = high = -np.inf  # the largest values with no more rows below them than the middle ones have
                for i in range(size):
                    below = 0
                    for j in range(size):
                        below += own[j] < own[i]
                    low = max(low, own[i] if below <= (size - 1) // 2 else -np.inf)
                    high = max(high, own[i] if below <= size // 2 else -np.inf)
            for i in range(size):
                own[i] = abs(own[i] - (low / 2 + high / 2))
