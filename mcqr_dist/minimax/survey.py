"""The first pass over the data: its classes, its ranges, and a sample to choose the features from."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import Rows, Source, noting_checksum, require_few_classes, require_unchanged
from mcqr_dist.errors import InputError
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.randomness import uniform

_SAMPLE_ROWS = 2**16
_SAMPLE_CELLS = 2**24


@dataclass(frozen=True)
class Overview:
    labels: np.ndarray  # the different ones, in order
    low: Floats  # for each covariate; NaN if it has no values
    high: Floats
    missing: Integers
    x: Floats  # the sample, which is every row of small data
    y: np.ndarray

    def __add__(self, other: Overview) -> Overview:
        return Overview(
            np.union1d(self.labels, other.labels),
            np.fmin(self.low, other.low),
            np.fmax(self.high, other.high),
            self.missing + other.missing,
            np.vstack([self.x, other.x]),
            np.append(self.y, other.y),
        )

    def medians(self) -> Floats:
        """Of the sample. A covariate too rare to be in it takes the middle of its range."""
        present = (values[~np.isnan(values)] for values in self.x.T)
        middles = (self.low + self.high) / 2
        return np.array([np.median(v) if len(v) else middle for v, middle in zip(present, middles, strict=True)])


def survey(source: Source, rows: Partitions[Rows], seed: int) -> tuple[Overview, Partitions[Rows]]:
    """What the rows hold, and the rows for later passes, which refuse to be read differently."""
    [label], share = source.responses, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(source.covariates)) / source.n_rows
    found, seen = rows.total(partial(noting_checksum, partial(_survey, label, share, seed)))
    require_few_classes(len(found.labels), label)
    if len(found.labels) < 2:
        [only] = (found.labels if source.classes is None else source.classes).tolist()
        raise InputError(f"{label} has only one class, {only!r}. A classifier needs at least two.")
    if np.isnan(found.low).any():
        raise InputError(f"{source.covariates[np.isnan(found.low).argmax()]} is missing in every row. Leave it out.")
    return found, rows.map(partial(require_unchanged, source.name, seen))


def _survey(label: str, share: float, seed: int, rows: Rows) -> Overview:
    require_few_classes(len(labels := np.unique(rows.y)), label)
    chosen = uniform(rows.index, seed) < share
    low, high, missing = np.fmin.reduce(rows.x), np.fmax.reduce(rows.x), np.isnan(rows.x).sum(axis=0)
    return Overview(labels, low, high, missing, rows.x[chosen], rows.y[chosen, 0])
