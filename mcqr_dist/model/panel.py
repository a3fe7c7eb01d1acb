"""Rows dealt by level, so that each level of the factor with most levels lies whole in one partition.

That factor is called local: a pass can solve for its effects by itself. The others are shared between partitions, and
their levels are numbered on from one factor to the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.factors import MAX_EFFECTS, MAX_LEVELS, Factor
from mcqr_dist.data.rows import Rows, row_ranges
from mcqr_dist.data.streams import NamedArrays
from mcqr_dist.errors import InputError
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.randomness import uniform

MAX_LEVEL_CELLS = 2**25  # rows of one local level times columns of X and Y: a task holds a few copies of them
_ONE_GROUP = 1e-10  # a variance of uniform numbers that is only rounding error


class LevelCounts(NamedTuple):
    """The levels, once rows that are alone in theirs have been left out."""

    factors: list[Factor]
    counts: list[Integers]  # of each factor's levels
    alone: list[int]  # the rows left out for each factor

    @property
    def order(self) -> list[int]:
        """The factors' positions, the local one first."""
        return sorted(range(len(self.counts)), key=lambda at: -np.count_nonzero(self.counts[at]))

    @property
    def n_local(self) -> int:
        return len(self.counts[self.order[0]])

    @property
    def edges(self) -> Integers:
        """Where each shared factor's numbers start, and the last one's end."""
        return np.cumsum([0, *(len(self.counts[at]) for at in self.order[1:])])

    @property
    def n_rows(self) -> int:
        return int(self.counts[0].sum())

    @property
    def n_effects(self) -> int:
        """How many are free, at most. Each factor after the first repeats the intercept."""
        return int(sum(np.count_nonzero(counts) - 1 for counts in self.counts)) + 1


def take_census(dataset: Dataset) -> LevelCounts:
    """Leaving out a row can leave another alone in its level of another factor, so the count is repeated."""
    factors = dataset.source.origin.factors
    sizes = [len(factor.labels) for factor in factors]
    if sum(sizes) > (limit := min(MAX_LEVELS, MAX_EFFECTS // dataset.width)):
        raise InputError(
            f"The absorbed factors have {sum(sizes):,} levels, and with {dataset.width:,} covariates and responses "
            f"the limit is {limit:,}. Merge levels, or leave out a factor."
        )
    levels = dataset.held(dataset.rows.map(partial(_checked_levels, sizes)), 4 * len(sizes))
    live, alone = [np.ones(size, bool) for size in sizes], [0] * len(sizes)
    while True:
        counts = levels.total(partial(_count, live))
        if (at := next((at for at, own in enumerate(counts) if (own == 1).any()), None)) is None:
            return LevelCounts(factors, counts, alone)
        alone[at] += int(np.sum(counts[at] == 1))
        live = [own > (1 if factor == at else 0) for factor, own in enumerate(counts)]


def _checked_levels(sizes: list[int], rows: Rows) -> Integers:
    """Compiled code will trust them, and a store may have been edited."""
    levels = rows.levels
    if levels is None or levels.shape[1:] != (len(sizes),) or ((levels < 0) | (levels >= sizes)).any():
        raise InputError("The store is damaged: its levels do not match its labels. Convert the table again.")
    return np.ascontiguousarray(levels.T)


def _staying(live: list[np.ndarray], levels: Integers) -> np.ndarray:
    return np.all([own[numbers] for own, numbers in zip(live, levels, strict=True)], axis=0)


def _count(live: list[np.ndarray], levels: Integers) -> list[Integers]:
    kept = levels[:, _staying(live, levels)]
    return [np.bincount(numbers, minlength=len(own)) for own, numbers in zip(live, kept, strict=True)]


@dataclass(frozen=True)
class Links:
    """All that a regression on the factors needs to know of rows that are sorted by their local level."""

    levels: Integers  # (factors, n)
    weights: Floats

    def __len__(self) -> int:
        return len(self.weights)


@dataclass(frozen=True)
class Valued(Links):
    values: Floats  # (n, q)

    def links(self) -> Links:
        return Links(self.levels, self.weights)


@dataclass(frozen=True)
class Panel(Valued):
    """Its values are the covariates and then the responses."""

    rows: Rows  # with no columns in `x` and `y`

    def as_rows(self, values: Floats, p: int) -> Rows:
        return replace(self.rows, x=values[:, :p], y=values[:, p:], levels=self.levels.T)


def starts_of(levels: Integers) -> Integers:
    """The first row of each local level, and then the number of rows."""
    first = np.ones(levels.shape[1] + 1, bool)
    np.not_equal(levels[0, 1:], levels[0, :-1], out=first[1:-1])
    return np.flatnonzero(first)


def whole_levels(starts: Integers, size: int) -> Iterator[slice]:
    """Runs of about `size` rows that split no level."""
    cuts = np.unique(starts[np.searchsorted(starts, [*range(0, starts[-1], size), starts[-1]])])
    return (slice(start, stop) for start, stop in pairwise(cuts.tolist()))


def deal_by_level(dataset: Dataset, census: LevelCounts) -> Partitions[Panel]:
    """Runs of local levels with about equally many rows. Without groups of their own, rows get the first factor's."""
    counts, width = census.counts[census.order[0]], dataset.width
    if counts.max() * width > MAX_LEVEL_CELLS:
        name = census.factors[census.order[0]].name
        raise InputError(
            f"A level of {name} has {counts.max():,} rows, and with {width:,} covariates and responses the limit is "
            f"{MAX_LEVEL_CELLS // width:,}. Levels so large are few: write C({name}) before the |."
        )
    size = census.n_rows if dataset.is_small else row_ranges(census.n_rows, width)[0][1]
    homes = np.zeros(len(counts), np.uint16)
    used, homes[counts > 0] = np.unique((np.cumsum(counts) - counts)[counts > 0] // size, return_inverse=True)
    cut = partial(_cut, [own > 0 for own in census.counts], census.order[0], homes)
    return dataset.dealt(cut, len(used), partial(_joined, census.order, census.edges))


@dataclass(frozen=True)
class _Parts:
    """Adds without copying any rows."""

    parts: list[NamedArrays]

    def __add__(self, other: _Parts) -> _Parts:
        return _Parts(self.parts + other.parts)


def _cut(live: list[np.ndarray], local: int, homes: Integers, rows: Rows) -> list[tuple[int, _Parts]]:
    assert rows.levels is not None
    kept = np.flatnonzero(_staying(live, rows.levels.T))
    arrays = {name: values for name, values in vars(rows).items() if isinstance(values, np.ndarray)}
    homes = homes[rows.levels[kept, local]]
    order, ends = kept[np.argsort(homes, kind="stable")], np.cumsum(np.bincount(homes))
    return [
        (home, _Parts([{name: values.take(at, axis=0) for name, values in arrays.items()}]))
        for home, at in enumerate(np.split(order, ends[:-1]))
        if len(at)
    ]


def _joined(factors: list[int], edges: Integers, dealt: _Parts) -> Panel:
    """The rows come in the order of their levels and then of their numbers, however the parts arrived."""
    parts = sorted(dealt.parts, key=lambda part: part["index"][0])
    whole = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.argsort((whole["levels"][:, factors[0]].astype(int) << 32) + np.arange(len(whole["index"])))
    whole = {name: values.take(order, axis=0) for name, values in whole.items()}
    values, levels, none = np.hstack([whole.pop("x"), whole.pop("y")]), whole.pop("levels").T, np.empty((len(order), 0))
    groups = whole.get("groups", levels[0].astype(np.int64))
    rows = Rows(none, none, whole["index"], whole.get("weights"), groups, crossed=whole.get("crossed"))
    numbers = np.ascontiguousarray(levels[factors] + np.r_[0, edges[:-1]][:, None], np.int32)
    return Panel(numbers, whole.get("weights", np.ones(len(order))), values, rows)


def count_nested(panels: Partitions[Panel], census: LevelCounts) -> int:
    """How many levels lie wholly within one group, of either grouping."""
    local, moments = panels.total(partial(_group_marks, int(census.edges[-1])))
    count, total, squares = moments.transpose(1, 0, 2)
    return int(local + np.sum(np.any(count * squares - total**2 < _ONE_GROUP * count**2, axis=0)))


def _group_marks(n_shared: int, panel: Panel) -> tuple[int, Floats]:
    """The local levels within one group, and the moments, by shared level, of a random number for each group."""
    groupings = [uniform(codes) for codes in (panel.rows.groups, panel.rows.crossed) if codes is not None]
    starts, moments = starts_of(panel.levels)[:-1], np.zeros((len(groupings), 3, n_shared))
    for own, marks in zip(moments, groupings, strict=True):
        for levels in panel.levels[1:]:
            own += [np.bincount(levels, values, n_shared) for values in (None, marks, marks**2)]
    nested = [np.maximum.reduceat(marks, starts) == np.minimum.reduceat(marks, starts) for marks in groupings]
    return int(np.any(nested, axis=0).sum()), moments
