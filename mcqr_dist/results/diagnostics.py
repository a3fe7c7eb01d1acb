"""What one pass of a fit over data finds: its worst rows, and a sample to draw."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.errors import InputError
from mcqr_dist.files import plain
from mcqr_dist.model.design import centred
from mcqr_dist.model.pilot import scales_of
from mcqr_dist.randomness import uniform
from mcqr_dist.results.applying import Application, Applied
from mcqr_dist.results.record import Outlier, Record

if TYPE_CHECKING:
    import pandas as pd

LEVELS = (0.5, 0.9, 0.99)

_SAMPLE_ROWS = 3000
_LEVERAGE_ROWS = 20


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
    frame = frame.join(residuals).join(pd.DataFrame([item["values"] for item in outliers]), rsuffix="_value")
    parts = data if isinstance(data, tuple | list) else [data]
    labelled = next((part for part in parts if isinstance(part, pd.DataFrame | pd.Series)), None)
    rows = frame["row"].to_numpy(int)
    return frame.set_axis(rows if labelled is None else labelled.index[rows])


@dataclass(frozen=True)
class Survey:
    n_rows: int
    inside: Floats  # the share of the rows within the region at each of LEVELS
    outliers: list[Outlier]
    index: Floats  # of a random sample of the rows and those of highest leverage
    leverage: Floats
    distance: Floats
    set_aside: np.ndarray
    residuals: Floats  # (d, rows)
    random: Integers  # marks the random sample


def survey(fit: Record, application: Application, top: int) -> Survey:
    mean, whitener = np.array(fit.design["mean"], float), np.array(fit.design["whitener"], float)
    radii = [application.region.radius(level) for level in LEVELS]

    def keep(keys: Floats, leverage: Floats) -> Integers:
        return np.union1d(_largest(keys, _SAMPLE_ROWS), _largest(leverage, _LEVERAGE_ROWS))

    def examine(applied: Applied) -> tuple[list[Outlier], Floats, Floats]:
        (radius, distance), index = applied.measures, applied.block.index
        with np.errstate(over="ignore", invalid="ignore"):
            z = whitener @ centred(applied.block.x, mean)
            keys, leverage = uniform(index) + 0 * radius, (1 + np.einsum("ij,ij->j", z, z)) / fit.n_rows + 0 * radius
        at = keep(keys, leverage)
        drawn = np.vstack(
            [keys[at], leverage[at], index[at], distance[at], applied.set_aside[at], applied.residuals[:, at]]
        )
        return _worst(fit, top, applied), np.array([np.sum(radius <= limit) for limit in (*radii, np.inf)]), drawn

    worst: list[Outlier] = []
    counts, sample = np.zeros(len(LEVELS) + 1), np.empty((5 + len(fit.responses), 0))
    for found, inside, drawn in application.map(examine, True):
        worst, counts, sample = _merged(worst, found, top), counts + inside, np.hstack([sample, drawn])
        sample = sample[:, keep(sample[0], sample[1])]
    if counts[-1] == 0:
        raise InputError("The data has no complete row.")
    random = _largest(sample[0], _SAMPLE_ROWS)
    outliers = plain(worst)
    return Survey(
        int(counts[-1]),
        counts[:-1] / counts[-1],
        outliers,
        sample[2],
        sample[1],
        sample[3],
        sample[4] > 0,
        sample[5:],
        random,
    )
