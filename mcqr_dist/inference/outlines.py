"""The outline of a region: that of the transport where it is the smaller, and otherwise an ellipsoid."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.randomness import generic_direction
from mcqr_dist.transport.exact import match_block
from mcqr_dist.transport.ranks import TransportMap, cell_of, fit_cells

# These are set on benchmarks/regions.py.
_ROWS_FOR_A_SHAPE = 100  # with fewer, chance would decide which outline is the smaller
_ROWS_PER_CELL, _FOLDS = 20, 5  # with fewer, a map fits its own rows too well to be calibrated on them
_MATCHED_ROWS, _OUTERMOST = 2048, 0.02  # on flights, these give regions as small as four times the rows do
_COMPARED_LEVEL, _PROBES, _PROBED_RADII = 0.9, 2**14, 3


class Outline(NamedTuple):
    """One term's map, and the squared norms of its residuals' images."""

    cells: TransportMap
    squares: Floats


def outlines(
    white: Floats, weights: Floats, terms: Sequence[tuple[Floats, Floats]], shaped: Sequence[bool]
) -> list[Outline]:
    """For whitened residuals (d, n), and each term's points and prices. A term that is not `shaped` is a ball."""
    parts = [part for part, _ in by_term(white, [points for points, _ in terms])]
    balls = [_ball(part, *term) for part, term in zip(parts, terms, strict=True)]
    maps = {at: _mapped(parts[at], *terms[at]) for at in range(len(terms)) if shaped[at]}

    def are_smaller() -> bool:
        return sum(_log_volume_ratio(outline, balls[at], weights) for at, outline in maps.items()) < 0

    if not are_smaller():  # even on their own rows, which spares the folds
        return balls
    maps = {at: _cross_fitted(outline, parts[at], weights) for at, outline in maps.items()}
    return [maps.get(at, ball) for at, ball in enumerate(balls)] if are_smaller() else balls


def by_term(white: Floats, references: Sequence[Floats]) -> Iterator[tuple[Floats, Floats]]:
    """Each reference (m, k), after its run (k, n) of the whitened residuals."""
    edges = np.cumsum([points.shape[1] for points in references])
    return zip(np.split(white, edges[:-1]), references, strict=True)


def can_be_shaped(white: Floats, points: Floats) -> bool:
    """Whether a term's residuals (k, n) are many enough, and untied enough, for the transport to outline them.

    A value that is more common than a cell lies on the edge between cells, where its image would be arbitrary.
    """
    n, marks = white.shape[1], generic_direction(len(white)) @ white
    counts = np.unique(marks.round(7), return_counts=True)[1]
    return bool(n >= _ROWS_FOR_A_SHAPE and counts.max() <= max(2, n / len(points)))


def matched_prices(white: Floats, weights: Floats, references: Sequence[Floats]) -> list[tuple[Floats, Floats]]:
    """Each reference, with prices that share its run of the whitened residuals (d, n) about evenly among its points."""
    terms = []
    for part, points in by_term(white, references):
        at, chance = _stand_ins(part, weights)
        terms.append((points, match_block(part[:, at], weights[at] / chance, points).prices))
    return terms


def _stand_ins(white: Floats, weights: Floats) -> tuple[Integers, Floats]:
    """A systematic sample to match, and each row's chance. The outer cells shape a region, so far rows are likelier."""
    if len(weights) <= _MATCHED_ROWS:
        return np.arange(len(weights)), np.ones(len(weights))
    further = np.argsort(np.argsort(-np.sum(white**2, axis=0))) / len(weights)
    appeal, order = weights / (further + _OUTERMOST), np.argsort(white[0])
    chance = np.minimum(1, _MATCHED_ROWS * appeal / appeal.sum())
    at = order[np.diff(np.round(np.cumsum(chance[order])), prepend=0) > 0]
    return at, chance[at]


def _ball(white: Floats, points: Floats, prices: Floats) -> Outline:
    slopes = np.tile(np.eye(len(white)), (len(points), 1, 1))
    return Outline(TransportMap(points, prices, points, slopes), np.sum(white**2, axis=0))


def _mapped(white: Floats, points: Floats, prices: Floats) -> Outline:
    cell = cell_of(white, points, prices)
    cells = fit_cells(white, cell, points, prices)
    return Outline(cells, cells.squared_norms(white, cell))


def _cross_fitted(outline: Outline, white: Floats, weights: Floats) -> Outline:
    """The map of a few residuals, with each of them measured by one that was made in the same way without it."""
    n, points = len(weights), outline.cells.points
    if n >= _ROWS_PER_CELL * len(points):
        return outline

    def without(held: Integers) -> TransportMap:
        rest = np.delete(white, held, axis=1)
        prices = match_block(rest, np.delete(weights, held), points, outline.cells.prices).prices
        return _mapped(rest, points, prices).cells

    # The folds are random, but do not depend on the order of the rows.
    order, squares = np.argsort(white[0])[np.random.default_rng(0).permutation(n)], np.empty(n)
    for held in np.array_split(order, _FOLDS):
        squares[held] = without(held).squared_norms(white[:, held])
    return Outline(without(order[:0]), squares)


def _log_volume_ratio(outline: Outline, ball: Outline, weights: Floats) -> float:
    """Compares their regions at one level, by the random points that fall in each."""
    limit, round_limit = (
        np.quantile(one.squares, _COMPARED_LEVEL, weights=weights, method="inverted_cdf") for one in (outline, ball)
    )
    k, radii = outline.cells.points.shape[1], np.linspace(0, _PROBED_RADII, _PROBES)
    probes = np.random.default_rng(0).standard_normal((k, _PROBES))
    probes *= np.sqrt(round_limit) * radii / np.linalg.norm(probes, axis=0)
    shells = radii ** (k - 1)
    return float(np.log((shells @ (outline.cells.squared_norms(probes) <= limit) + 1) / (shells @ (radii <= 1))))
