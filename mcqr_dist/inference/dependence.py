"""Adding scores within units of dependent rows before squaring them, in bounded memory.

One pass adds up each unit's scores and finds whether it has real leverage. A second gathers the rows of those that do.
Groups may lie anywhere in the data, so when they are too many to hold, the rows are first dealt by group.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, cast

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.execution.partitions import Partitions, add
from mcqr_dist.execution.passes import Passes, Search, ask
from mcqr_dist.inference.jackknife import REAL_LEVERAGE, Light, heavy_sums, inverse_gap
from mcqr_dist.inference.scores import Scorer, Squares
from mcqr_dist.kernels import kernel
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.products import gram
from mcqr_dist.randomness import mix

_MOST_SHIFTS = 16  # a serial window starts at every row up to this length, and this often within a longer one
_ABSORBED_MARGIN = 1.5  # it is exactly that share in a balanced panel, and near it in others
_BATCH_CELLS = 2**21
_HELD_CELLS = 2**22  # the most sums of units, or values of their rows, that are gathered in one place
_LARGE_SHARE = 1 / 512  # of a partition. Dealing a larger group whole could fill another with far more than its share.


@dataclass(frozen=True)
class Grouping:
    """Gives each row a key. The unit numbered k holds the rows with the `copies` keys from k on."""

    ways: tuple[int, ...] = ()  # 0 for the groups, 1 for those that cross them, and both for their cells
    serial: int | None = None

    @property
    def copies(self) -> int:
        """Squaring overlapping windows of `serial` rows gives Bartlett's weights, as in the Newey-West estimator."""
        return min(self.serial or 1, _MOST_SHIFTS)

    def keys(self, rows: Residuals) -> Integers:
        if self.serial is not None:
            return rows.index.astype(np.int64) * self.copies // self.serial
        first, *second = (codes for way, codes in enumerate((rows.groups, rows.crossed)) if way in self.ways)
        assert first is not None
        return first if not second or second[0] is None else mix(first, second[0]).view(np.int64)


@dataclass(frozen=True)
class GroupCounts:
    cells: int  # the sums of the groups of all partitions together
    large: Integers  # the keys of those that make up much of some partition

    @classmethod
    def of(cls, grouping: Grouping, rows: Residuals) -> GroupCounts:
        if grouping.serial:
            return cls(0, np.empty(0, np.int64))
        keys, counts = np.unique(grouping.keys(rows), return_counts=True)
        return cls(len(keys) * _unit_width(len(rows.y), len(rows.z)), keys[counts > _LARGE_SHARE * len(rows)])

    def __add__(self, other: GroupCounts) -> GroupCounts:
        return GroupCounts(self.cells + other.cells, np.union1d(self.large, other.large))


class WhitenedTerms(NamedTuple):
    """The terms, in coordinates x = whitener·(1, z) in which Σ w·x·xᵀ is the identity."""

    whitener: Floats
    colour: Floats  # its inverse
    terms: Floats  # each one's direction
    apart: Floats  # the orthogonal directions nearest to those
    absorbed: bool  # whether effects that cross the groups were taken out of z

    @classmethod
    def of(cls, products: Floats, terms: Floats, absorbed: bool) -> WhitenedTerms:
        """From Σ w·(1, z)·(1, z)ᵀ, and the terms' directions in (1, z)."""
        colour = np.linalg.cholesky(products)
        terms = terms @ (whitener := np.linalg.inv(colour)).T
        terms /= np.linalg.norm(terms, axis=1, keepdims=True)
        left, _, right = np.linalg.svd(terms)
        return cls(whitener, colour, terms, left @ right, absorbed)


def squares_by(
    grouping: Grouping,
    scorer: Scorer,
    design: WhitenedTerms,
    rows: Passes[Residuals],
    counts: GroupCounts,
    jackknife: bool,
) -> Search[tuple[Squares, int]]:
    """The squares of the units' scores, and the number of units."""
    query, width = _UnitQuery(grouping, scorer, design, jackknife, grouping.serial is not None), len(design.terms)
    if isinstance(rows.rows, Partitions) and counts.cells > _HELD_CELLS:
        found = _after_dealing(query, rows.rows, counts.large)
    else:
        found = yield from ask(query)
    units = found.closed(np.ones(len(found.ids), bool))
    total, sizes = units.squares, np.minimum(units.sums[:, -1] / grouping.copies, 2 * width) * width
    for run in np.split(np.arange(len(sizes)), 1 + np.flatnonzero(np.diff(np.cumsum(sizes) // _HELD_CELLS))):
        if len(run):
            keys = np.unique(units.ids[run, None] + np.arange(grouping.copies))
            factors = yield from ask(_FactorQuery(grouping, scorer, design, keys))
            total = reduce(add, _heavy_squares(query, units.ids[run], units.sums[run], factors), total)
    assert total is not None
    return total._replace(meat=total.meat / grouping.copies), units.count + len(units.ids)


def _after_dealing(query: _UnitQuery, rows: Partitions[Residuals], large: Integers) -> _Units:
    """Each group but the large ones goes whole to one partition, and is squared there."""
    count = len(rows.recipes)
    with TemporaryDirectory(prefix="mcqr-groups-") as folder:
        dealt = rows.shuffled(partial(_cut, query.grouping, large, count), count, Path(folder))
        return cast(_Units, dealt.total(partial(_of_whole_groups, query, large)))


def _cut(grouping: Grouping, large: Integers, count: int, rows: Residuals | None) -> list[tuple[int, Residuals]]:
    if not rows:
        return []
    keys = grouping.keys(rows)
    marks = mix(np.where(np.isin(keys, large), rows.index, keys))
    return rows.dealt((marks % np.uint64(count)).astype(np.int64), count)


def _of_whole_groups(query: _UnitQuery, large: Integers, rows: Residuals | None) -> _Units | None:
    if rows is None:
        return None
    keys = query.grouping.keys(rows)
    order, found = np.lexsort((rows.index, keys)), None
    spread = np.isin(keys[order], large)
    if not spread.all():
        whole = replace(query, in_order=True)(rows.take(order[~spread]))
        found = replace(whole.closed(np.ones(len(whole.ids), bool)), query=query)
    return add(found, query(rows.take(order[spread]))) if spread.any() else found


def _unit_width(d: int, p: int) -> int:
    """How many numbers are held for each unit."""
    return (d + 2) * (1 + p) + 3


def _parts(sums: Floats, n_terms: int) -> list[Floats]:
    """The units' scores, their share of each term, their Σ w·(1, z), and the mean weight of their rows."""
    scores, shares, totals, (leverage, weighted, _) = np.split(sums.T, np.array([-2 * n_terms, -n_terms, 0]) - 3)
    return [scores.T, shares.T, totals.T, weighted / np.maximum(leverage, 1e-300)]


@dataclass(frozen=True)
class _UnitQuery:
    grouping: Grouping
    scorer: Scorer
    design: WhitenedTerms
    jackknife: bool
    in_order: bool  # whether the keys only rise

    def __call__(self, rows: Residuals) -> _Units:
        return self.scorer.in_slabs(self._units, rows)

    def _units(self, rows: Residuals) -> _Units:
        (d, n), terms, weights = rows.y.shape, self.design.terms @ self.design.whitener, rows.weights
        values = np.empty((_unit_width(d, len(rows.z)), n))
        scores, shares, totals, rest = np.split(values, np.cumsum([d, 1, 1]) * len(terms))
        self.scorer.fill(rows, weights, scores)
        shares[:] = (terms[:, :1] + terms[:, 1:] @ rows.z) ** 2 * weights
        totals[0], totals[1:] = weights, rows.z * weights
        rest[0], rest[1], rest[2] = rows.leverage, rows.leverage * weights, 1
        keys, sums = _sum_by(self.grouping.keys(rows), values.T)
        span, copies = (int(keys[0]), int(keys[-1])), self.grouping.copies
        if copies > 1:
            running = np.vstack([np.zeros(len(values)), np.cumsum(sums, axis=0)])
            ids = np.arange(span[0] - copies + 1, span[1] + 1)
            first, last = np.searchsorted(keys, ids), np.searchsorted(keys, ids + copies)
            keys, sums = ids[last > first], running[last[last > first]] - running[first[last > first]]
        return _Units(keys, sums, span, self).tidied()


@dataclass(frozen=True)
class _Units:
    """Sums for units that may go on in other rows or have real leverage, and the squares of the others."""

    ids: Integers
    sums: Floats  # (units, unit_width)
    span: tuple[int, int]  # the first and last key seen
    query: _UnitQuery
    squares: Squares | None = None
    count: int = 0  # of the units in `squares`

    def __add__(self, other: _Units) -> _Units:
        ids, sums = _sum_by(np.concatenate([self.ids, other.ids]), np.vstack([self.sums, other.sums]))
        span, squares = (self.span[0], other.span[1]), add(self.squares, other.squares)
        return _Units(ids, sums, span, self.query, squares, self.count + other.count).tidied()

    def tidied(self) -> _Units:
        """If keys come in order, a unit is complete once keys on both sides of it have been seen."""
        if not self.query.in_order:
            return self
        return self.closed((self.ids > self.span[0]) & (self.ids + self.query.grouping.copies <= self.span[1]))

    def closed(self, complete: np.ndarray) -> _Units:
        """Square the complete units of little leverage, going by that along each term and along the unit's mean."""
        scores, shares, totals, weights = _parts(self.sums, len(self.query.design.terms))
        along_mean = np.sum((totals @ self.query.design.whitener.T) ** 2, axis=1) / np.maximum(totals[:, 0], 1e-300)
        leverage = np.maximum(shares.max(axis=1), along_mean)
        light = complete & (leverage <= REAL_LEVERAGE)
        scores = scores[light] * (1 + self.query.jackknife * leverage[light, None] / 2)
        squares = add(self.squares, Squares(gram(scores.T), Light.of(shares[light], weights[light]), None))
        return replace(
            self, ids=self.ids[~light], sums=self.sums[~light], squares=squares, count=self.count + len(scores)
        )


@dataclass(frozen=True)
class _Factors:
    """For each key, lines that have the same products with x as its rows' √w·(x, u, s). They are in the keys' order."""

    keys: Integers
    lines: Floats
    n_terms: int

    def __add__(self, other: _Factors) -> _Factors:
        return self.of(np.concatenate([self.keys, other.keys]), np.vstack([self.lines, other.lines]), self.n_terms)

    @classmethod
    def of(cls, keys: Integers, lines: Floats, n_terms: int) -> _Factors:
        order = np.argsort(keys, kind="stable")
        whole = cls(keys[order], lines[order], n_terms)
        ids, counts = np.unique(keys, return_counts=True)
        long = counts > 2 * n_terms
        short = np.repeat(~long, counts)
        batches = whole.batches(ids[long], 1)
        parts = [(np.repeat(ids[long][at], n_terms), batch.reshape(-1, lines.shape[1])) for at, batch in batches]
        if not parts:
            return whole
        keys, lines = map(np.concatenate, zip((whole.keys[short], whole.lines[short]), *parts, strict=True))
        return cls.of(keys, lines, n_terms)

    def batches(self, ids: Integers, copies: int) -> Iterator[tuple[Integers, Floats]]:
        """Positions in `ids` of units of like size, and their lines (units, at most `n_terms`, width)."""
        starts, stops = np.searchsorted(self.keys, ids), np.searchsorted(self.keys, ids + copies)
        classes = np.ceil(np.log2(stops - starts))
        for size in np.unique(classes):
            members = np.flatnonzero(classes == size)
            length = int(np.max(stops[members] - starts[members]))
            step = max(1, _BATCH_CELLS // (max(length, min(self.n_terms, 32)) * self.lines.shape[1]))
            for at in np.split(members, np.arange(step, len(members), step)):
                places = starts[at, None] + np.arange(length)
                batch = self.lines.take(places, axis=0, mode="clip") * (places < stops[at, None])[:, :, None]
                if length > self.n_terms:
                    batch = np.asarray(np.linalg.qr(batch, mode="r"))[:, : self.n_terms]
                yield at, batch


@dataclass(frozen=True)
class _FactorQuery:
    grouping: Grouping
    scorer: Scorer
    design: WhitenedTerms
    keys: Integers

    def __call__(self, rows: Residuals) -> _Factors | None:
        rows = rows if (chosen := np.isin(self.grouping.keys(rows), self.keys)).all() else rows.where(chosen)
        return self.scorer.in_slabs(self._factors, rows) if len(rows) else None

    def _factors(self, rows: Residuals) -> _Factors:
        whitener = self.design.whitener
        parts = self.scorer.fill(rows, rows.weights, np.empty((len(rows.y) * len(whitener), len(rows))))
        lines = np.vstack([whitener[:, :1] + whitener[:, 1:] @ rows.z, *parts]) * np.sqrt(rows.weights)
        return _Factors.of(self.grouping.keys(rows), lines.T, len(whitener))


def _heavy_squares(query: _UnitQuery, ids: Integers, sums: Floats, factors: _Factors | None) -> Iterator[Squares]:
    """Multiply each unit's scores by (I - M)⁻¹, by adding their product with M·(I - M)⁻¹."""
    assert factors is not None
    design, n_terms = query.design, factors.n_terms
    for at, lines in factors.batches(ids, query.grouping.copies):
        scores, shares, totals, weights = _parts(sums[at], n_terms)
        x = lines[:, :, :n_terms]
        leverage, vectors = np.linalg.eigh(x @ x.transpose(0, 2, 1))
        axes, others = np.split(vectors.transpose(0, 2, 1) @ lines, [n_terms], axis=2)
        if design.absorbed:  # those effects take about the unit's share of the weight from its leverage
            share = np.minimum(totals[:, :1], 1 / 3)
            leverage = np.where(leverage > 1 - _ABSORBED_MARGIN * share, 1, leverage)
        if query.jackknife:
            gained = others * (leverage * inverse_gap(leverage))[:, :, None]
            coloured = (axes.reshape(-1, n_terms) @ design.colour.T).reshape(axes.shape)
            slopes, centre = np.split(gained.transpose(0, 2, 1) @ coloured, 2, axis=1)
            scores = scores + np.hstack([slopes[:, :, 1:].reshape(len(at), -1), centre[:, :, 0]])
        heavy = heavy_sums(axes, leverage, weights, design.terms, design.apart)
        yield Squares(gram(scores.T), Light.of(shares[:0], weights[:0]), heavy)


def _sum_by(keys: Integers, values: Floats) -> tuple[Integers, Floats]:
    ids, positions = np.unique(keys, return_inverse=True)
    return ids, _add_lines(values, positions, len(ids))


@kernel
def _add_lines(values: Floats, positions: Integers, count: int) -> Floats:
    """A sparse product would first copy values that lie column by column."""
    sums = np.zeros((count, values.shape[1]))
    for i in range(len(positions)):
        line = sums[positions[i]]
        for c in range(len(line)):
            line[c] += values[i, c]
    return sums
