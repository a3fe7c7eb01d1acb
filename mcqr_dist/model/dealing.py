"""Dealing rows into random blocks that depend on what the rows hold, not on their order, chunks or units."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import Rows
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.model.design import Moments
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.randomness import generic_direction, mix, rounded, uniform

_KEY_BITS = 18  # coarse enough that a change of units moves a key once in ten million rows


@dataclass(frozen=True)
class _Range:
    low: Floats
    high: Floats

    def __add__(self, other: _Range) -> _Range:
        return _Range(np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def keyed_by_content(rows: Partitions[Rows], moments: Moments, seed: int) -> Partitions[Rows]:
    """Replace each row's number by a hash of its rounded, unit-free values."""
    spread = np.sqrt(np.diag(moments.x_scatter) / moments.weight)
    direction = generic_direction(len(spread)) / np.where(spread > 0, spread, np.inf)
    return rows.map(partial(_keyed, rows.total(_range), moments.x_mean, direction, seed))


def deal(keyed: Partitions[Residuals], steps: Floats, count: int, folder: Path | None) -> Partitions[Residuals | None]:
    """Shuffle the rows into `count` partitions in random order. Column a of `steps` dithers response a.

    A block ignores its own mean, so blocks cut from a sorted file would lose every effect that varies between
    them. The first shuffle brings copies of a row together, to be numbered; the second spreads them out.
    """
    together = keyed.map(Residuals.with_weight).shuffled(partial(_cut, count), count, folder)
    apart = together.map(_number_copies).shuffled(partial(_cut, count), count, folder)
    return apart.map(partial(_finish, steps))


def _range(rows: Rows) -> _Range:
    return _Range(rows.y.min(axis=0, initial=np.inf), rows.y.max(axis=0, initial=-np.inf))


def _keyed(span: _Range, mean: Floats, direction: Floats, seed: int, rows: Rows) -> Rows:
    y = (rows.y / 2 - span.low / 2) / np.where(span.high > span.low, span.high / 2 - span.low / 2, 1.0)
    keys = (rounded(values, _KEY_BITS) for values in ((rows.x - mean) @ direction, *y.T))
    return replace(rows, index=mix(np.full(len(y), seed), *keys))


def _number_copies(rows: Residuals | None) -> Residuals | None:
    if rows is None:
        return None
    rows = rows[np.lexsort((rows.marks(), rows.weights, *rows.y, rows.index))]
    return replace(rows, index=mix(rows.index, np.arange(len(rows)) - np.searchsorted(rows.index, rows.index)))


def _cut(count: int, rows: Residuals | None) -> list[tuple[int, Residuals]]:
    return [] if rows is None else rows.dealt((rows.index % np.uint64(count)).astype(np.int64), count)


def _finish(steps: Floats, rows: Residuals | None) -> Residuals | None:
    if rows is None:
        return None
    residuals = rows[np.argsort(rows.index)]
    dither = steps @ np.array([uniform(residuals.index, a) - 0.5 for a in range(len(steps))])
    return replace(residuals, y=residuals.y + dither)
