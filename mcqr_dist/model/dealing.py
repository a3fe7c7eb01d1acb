"""Dealing rows into random blocks that depend on what the rows hold, not on their order, chunks or units."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.model.design import Columns
from mcqr_dist.model.pilot import PilotFit, Residuals, residuals_under
from mcqr_dist.randomness import mix, uniform


@dataclass(frozen=True)
class _Range:
    low: Floats
    high: Floats

    def __add__(self, other: "_Range") -> "_Range":
        return _Range(np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def deal(
    columns: Partitions[Columns], pilot: PilotFit, steps: Floats, count: int, seed: int, on_disk: bool
) -> Partitions[Residuals | None]:
    """Shuffle the rows into `count` partitions in random order. Column a of `steps` dithers response a.

    A block ignores its own mean, so blocks cut from a sorted file would lose every effect that varies between
    them. The first shuffle brings copies of a row together, to be numbered; the second spreads them out.
    """
    span = columns.total(_range)
    together = columns.map(partial(_key_by_content, span, seed)).shuffled(partial(_cut, count), count, on_disk)
    apart = together.map(_number_copies).shuffled(partial(_cut, count), count, on_disk)
    return apart.map(partial(_finish, pilot, steps))


def _range(rows: Columns) -> _Range:
    return _Range(rows.y.min(axis=1, initial=np.inf), rows.y.max(axis=1, initial=-np.inf))


def _key_by_content(span: _Range, seed: int, rows: Columns) -> Columns:
    """Replace each row's number by a hash of its rounded, unit-free values."""
    width = np.where(span.high > span.low, span.high / 2 - span.low / 2, 1.0)
    y = (rows.y / 2 - span.low[:, None] / 2) / width[:, None]
    rounded = (np.floor(marks * 2**18 + 0.37).astype(np.int64) for marks in (rows.marks(), *y))
    return replace(rows, index=mix(np.full(len(rows), seed), *rounded))


def _number_copies(rows: Columns | None) -> Columns | None:
    if rows is None:
        return None
    rows = rows[np.lexsort((rows.marks(), rows.weights, *rows.y, rows.index))]
    return replace(rows, index=mix(rows.index, np.arange(len(rows)) - np.searchsorted(rows.index, rows.index)))


def _cut(count: int, rows: Columns | None) -> list[tuple[int, Columns]]:
    if rows is None:
        return []
    targets: Integers = (rows.index % np.uint64(count)).astype(np.int64)
    order = np.argsort(targets, kind="stable")
    runs = np.split(order, np.searchsorted(targets[order], np.arange(1, count)))
    return [(target, rows[run]) for target, run in enumerate(runs) if len(run)]


def _finish(pilot: PilotFit, steps: Floats, rows: Columns | None) -> Residuals | None:
    if rows is None:
        return None
    residuals = residuals_under(pilot, rows[np.argsort(rows.index)])
    dither = steps @ np.array([uniform(residuals.index, a) - 0.5 for a in range(len(steps))])
    return replace(residuals, y=residuals.y + dither)
