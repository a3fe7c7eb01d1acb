"""What one pass of a fit over data finds: its worst rows, and a sample to draw."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.streams import NamedArrays
from mcqr_dist.errors import InputError
from mcqr_dist.files import plain
from mcqr_dist.model.design import centred
from mcqr_dist.model.pilot import scales_of
from mcqr_dist.randomness import uniform
from mcqr_dist.results.applying import Application, Applied
from mcqr_dist.results.record import Outlier, Record

if TYPE_CHECKING:
    import pandas as pd

LEVELS, CHECKED_LEVEL = (0.5, 0.9, 0.99), 0.9

_SAMPLE_ROWS, _SAMPLE_CELLS = 20_000, 2**21  # a fifth of so many rows fixes a share to half a point
SHOWN_ROWS, _ASIDE_ROWS, _NOTABLE_ROWS = 3000, 50, 20


def _largest(values: Floats, count: int) -> Integers:
    """The positions of the largest values, never of NaN."""
    chosen = np.argpartition(-values, count)[:count] if count < len(values) else np.arange(len(values))
    return chosen[~np.isnan(values[chosen])]


def _worst(fit: Record, top: int, applied: Applied) -> list[Outlier]:
    (radius, distance), region, aside = applied.measures, applied.region, applied.set_aside
    chosen = np.concatenate([_largest(np.where(among, distance, np.nan), top) for among in (aside, ~aside)])[:top]
    scales, culprits = scales_of(region.whitener), np.full(len(chosen), -1)
    if applied.screen is not None:
        culprits = applied.screen.culprits(np.ascontiguousarray(applied.block.x[chosen].T))
    return [
        {
            "row": int(applied.block.index[at]),
            "rank": float(region.rank(radius[at])),
            "distance": float(distance[at]),
            "set_aside": bool(aside[at]),
            "response": fit.responses[int(np.argmax(np.abs(applied.standardised[:, at]) / scales))],
            "covariate": None if culprit < 0 else fit.covariates[culprit],
            "residuals": dict(zip(fit.responses, applied.residuals[:, at].tolist(), strict=True)),
            "values": applied.block.values(at),
        }
        for at, culprit in zip(chosen, culprits, strict=True)
    ]


def _merged(earlier: list[Outlier], later: list[Outlier], top: int) -> list[Outlier]:
    return sorted(earlier + later, key=lambda item: (not item["set_aside"], -item["distance"], item["row"]))[:top]


def find_outliers(fit: Record, application: Application, top: int) -> list[Outlier]:
    worst: list[Outlier] = []
    for found in application.map(lambda applied: _worst(fit, top, applied), True):
        worst = _merged(worst, found, top)
    return plain(worst)


def outlier_frame(outliers: list[Outlier], responses: list[str], data: object) -> "pd.DataFrame":
    """A column of the data that is named like one of the table's own gets the suffix `_value`."""
    import pandas as pd

    frame = pd.DataFrame(outliers, columns=["row", "rank", "distance", "set_aside", "response", "covariate"])
    residuals = pd.DataFrame([item["residuals"] for item in outliers], columns=responses).add_suffix("_residual")
    values, taken = pd.DataFrame([item["values"] for item in outliers]), {*frame, *residuals}
    frame = pd.concat([frame, residuals, values.rename(columns={name: f"{name}_value" for name in taken})], axis=1)
    parts = data if isinstance(data, tuple | list) else [data]
    labelled = next((part for part in parts if isinstance(part, pd.DataFrame | pd.Series)), None)
    rows = frame["row"].to_numpy(int)
    return frame.set_axis(rows if labelled is None else labelled.index[rows])


@dataclass(frozen=True)
class Drawn:
    """Complete rows to draw. The last axis of every array runs over them."""

    index: Integers
    leverage: Floats
    distance: Floats
    radius: Floats
    set_aside: np.ndarray
    fitted: Floats  # (d, rows), as are the next two
    residuals: Floats
    standardised: Floats
    ends: Floats  # (2, d, rows): of the residuals' intervals at CHECKED_LEVEL, or NaN if the fit has none
    variables: NamedArrays

    def __getitem__(self, at: np.ndarray) -> Drawn:
        return _combined(lambda parts: parts[0][..., at], self)


def _combined(function: Callable[[list[np.ndarray]], np.ndarray], *parts: Drawn) -> Drawn:
    arrays = {name: function([vars(part)[name] for part in parts]) for name in vars(parts[0]) if name != "variables"}
    variables = {name: function([part.variables[name] for part in parts]) for name in parts[0].variables}
    return Drawn(**arrays, variables=variables)


@dataclass(frozen=True)
class Survey:
    n_rows: int
    inside: Floats  # the share of the rows within the region at each of LEVELS
    outliers: list[Outlier]
    random: Drawn  # a random sample, for shares and medians
    shown: Drawn  # a part of it, and the rows that stand out


def _random(index: Integers, distance: Floats, count: int) -> Integers:
    return _largest(np.where(np.isnan(distance), np.nan, uniform(index)), count)


def _worth_drawing(index: Integers, leverage: Floats, distance: Floats, aside: np.ndarray, count: int) -> Integers:
    """A random `count` of the complete rows, and those of most leverage, the farthest, and some that are set aside."""
    chosen = [_random(index, distance, count), _random(index, np.where(aside, distance, np.nan), _ASIDE_ROWS)]
    for values in (np.where(np.isnan(distance), np.nan, leverage), distance, np.where(aside, distance, np.nan)):
        chosen.append(_largest(values, _NOTABLE_ROWS))
    return np.unique(np.concatenate(chosen))


def survey(fit: Record, application: Application, top: int) -> Survey:
    p, region = len(fit.covariates), application.region()
    mean, whitener = np.array(fit.design["mean"], float), np.array(fit.design["whitener"], float).reshape(p, p)
    radii = [*map(region.radius, LEVELS), np.inf]
    ends = np.full((2, len(fit.responses)), np.nan) if region.ends is None else region.interval(CHECKED_LEVEL)
    count = max(SHOWN_ROWS, min(_SAMPLE_ROWS, _SAMPLE_CELLS // (p + 5 * len(fit.responses))))

    def examine(applied: Applied) -> tuple[list[Outlier], Integers, Drawn]:
        (radius, distance), index, aside = applied.measures, applied.block.index, applied.set_aside
        with np.errstate(over="ignore", invalid="ignore"):
            z = whitener @ centred(applied.block.x, mean)
            leverage = (1 + np.einsum("ij,ij->j", z, z)) / fit.n_rows
        fitted, at = applied.predictions, _worth_drawing(index, leverage, distance, aside, count)
        columns = (index, leverage, distance, radius, aside, fitted, applied.residuals, applied.standardised)
        drawn = Drawn(*columns, applied.intervals(ends) - fitted, {})[at]
        inside = np.array([np.sum(radius <= limit) for limit in radii], int)
        return _worst(fit, top, applied), inside, replace(drawn, variables=applied.block.variables(at))

    def thinned(rows: Drawn, count: int) -> Drawn:
        return rows[_worth_drawing(rows.index, rows.leverage, rows.distance, rows.set_aside, count)]

    worst: list[Outlier] = []
    counts, sample = np.zeros(len(radii), int), None
    for found, inside, drawn in application.map(examine, True):
        worst, counts = _merged(worst, found, top), counts + inside
        sample = drawn if sample is None else thinned(_combined(partial(np.concatenate, axis=-1), sample, drawn), count)
    if sample is None or counts[-1] == 0:
        raise InputError("The data has no complete row.")
    random = sample[np.sort(_random(sample.index, sample.distance, count))]
    return Survey(int(counts[-1]), counts[:-1] / counts[-1], plain(worst), random, thinned(sample, SHOWN_ROWS))
