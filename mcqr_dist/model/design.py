"""The covariates: their moments, the layout of rows for the passes, and samples that keep rare rows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import Rows
from mcqr_dist.errors import InputError, RankError
from mcqr_dist.kernels import kernel, line_of
from mcqr_dist.products import gram, inner
from mcqr_dist.quantiles import Quantiles
from mcqr_dist.randomness import generic_direction, mix, uniform

_RIDGE = 1e-11  # on a unit diagonal: enough to factor a singular matrix of 1,000 columns
_SINGULAR = 1e-14  # the share of a column's variance that is rounding error
_TILE = 128


@dataclass(frozen=True)
class Moments:
    """Weighted moments of the rows, which add without losing the digits of a column far from zero."""

    n_rows: int
    n_dropped: int
    reasons: Counter[tuple[str, str]]
    weight: float
    squared_weight: float
    x_mean: Floats
    x_scatter: Floats
    y_mean: Floats
    cross: Floats  # (d, p): the scatter of y with x
    digest: int  # of every used value and its row number, whatever the chunking
    y_quantiles: Quantiles

    def __add__(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        share = other.weight / weight if weight else 0.0
        gap = other.x_mean - self.x_mean
        with np.errstate(over="ignore", invalid="ignore"):
            scatter = self.x_scatter + other.x_scatter + np.outer(gap * (self.weight * share), gap)
            cross = self.cross + other.cross + np.outer((other.y_mean - self.y_mean) * (self.weight * share), gap)
        return Moments(
            self.n_rows + other.n_rows,
            self.n_dropped + other.n_dropped,
            self.reasons + other.reasons,
            weight,
            self.squared_weight + other.squared_weight,
            self.x_mean + share * gap,
            scatter,
            (1 - share) * self.y_mean + share * other.y_mean,
            cross,
            (self.digest + other.digest) % 2**64,
            self.y_quantiles + other.y_quantiles,
        )

    def least_squares(self, columns: list[int]) -> Floats:
        """The intercepts and then the slopes (d, 1 + p) on these covariates."""
        with np.errstate(over="ignore", invalid="ignore"):
            slopes = self.cross[:, columns] @ invert_gram(self.x_scatter[np.ix_(columns, columns)])
            return np.column_stack([self.y_mean - slopes @ self.x_mean[columns], slopes])

    def gram(self, columns: list[int], origin: Floats) -> Floats:
        """The mean of (1, z)·(1, z)ᵀ, where z is these covariates less `origin`."""
        mean = np.append(1.0, self.x_mean[columns] - origin)
        products = np.outer(mean, mean)
        products[1:, 1:] += self.x_scatter[np.ix_(columns, columns)] / self.weight
        return products

    def require_squares(self, names: list[str]) -> None:
        if huge := [name for name, ok in zip(names, np.isfinite(self.x_scatter.diagonal()), strict=True) if not ok]:
            raise InputError(f"The values of {', '.join(huge)} are too large to square. Rescale, or blank them out.")


def ridged_whitener(matrix: Floats) -> Floats:
    """A triangular W such that W·matrix·Wᵀ is the identity, but for directions in which the matrix is zero."""
    if len(matrix) == 0:  # LAPACK would print a complaint
        return matrix
    scaled, units = _on_unit_diagonal(matrix)
    factor, failed = lapack.dpotrf(scaled.T, lower=True, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("A Gram matrix is not positive semidefinite.")
    return lapack.dtrtri(factor, lower=True, overwrite_c=True)[0] / units


@kernel
def _on_unit_diagonal(matrix: Floats) -> tuple[Floats, Floats]:
    scaled, units = np.empty(matrix.shape), np.empty(len(matrix))
    for a in range(len(matrix)):
        units[a] = np.sqrt(matrix[a, a]) if matrix[a, a] != 0 else 1.0
    for a in range(len(matrix)):
        for b in range(len(matrix)):
            scaled[a, b] = matrix[a, b] / (units[a] * units[b]) + _RIDGE * (a == b)
    return scaled, units


def invert_gram(matrix: Floats) -> Floats:
    """The inverse of a positive semidefinite matrix whose columns may have any units, with a ridge for rounding."""
    whitener = ridged_whitener(matrix)
    return whitener.T.dot(whitener)


def design_gram(z: Floats, weights: Floats) -> Floats:
    """The weighted sum of (1, z)·(1, z)ᵀ, for z (p, n)."""
    return gram(_weighted_design(z, weights))


@kernel
def _weighted_design(z: Floats, weights: Floats) -> Floats:
    design = np.empty((1 + len(z), len(weights)))
    for i in range(len(weights)):
        design[0, i] = np.sqrt(weights[i])
    for c in range(len(z)):
        line = line_of(z, c, 0, len(weights))
        for i in range(len(line)):
            design[1 + c, i] = design[0, i] * line[i]
    return design


def moments(rows: Rows) -> Moments:
    (n, p), d = rows.x.shape, rows.y.shape[1]
    quantiles = Quantiles.of(rows.y.T, rows.weights)
    if n == 0:
        zeros = (np.zeros(p), np.zeros((p, p)), np.zeros(d), np.zeros((d, p)))
        return Moments(0, rows.n_dropped, rows.reasons, 0.0, 0.0, *zeros, 0, quantiles)
    weights = np.ones(n) if rows.weights is None else rows.weights
    weight = float(weights.sum())
    shares = weights / weight
    with np.errstate(over="ignore", invalid="ignore"):
        # Measured from the first row, a constant column has a scatter of exactly zero.
        x = centred(rows.x, rows.x[0])
        mean = inner(x, shares[None])[:, 0]
        x -= mean[:, None]
        y_mean = shares @ rows.y
        y = centred(rows.y, y_mean)
        cross = inner(y if rows.weights is None else y * weights, x)
        if rows.weights is not None:
            x *= np.sqrt(weights)
        scatter = gram(x)
    squares = float(weights @ weights)
    extras = rows.weights, rows.groups, rows.crossed, *(() if rows.levels is None else rows.levels.T.astype(np.int64))
    state = content_hashes(rows, rows.index, *(extra for extra in extras if extra is not None))
    means = (rows.x[0] + mean, scatter, y_mean, cross)
    return Moments(n, rows.n_dropped, rows.reasons, weight, squares, *means, int(state.sum()), quantiles)


def content_hashes(rows: Rows, keys: Integers, *extras: Floats | Integers) -> Integers:
    """A hash of each row's key, of the extras and of every bit of its x and y."""
    state = mix(keys, *(extra.view(np.uint64) for extra in extras))
    for values in (rows.x, rows.y):
        _absorb(state, np.ascontiguousarray(values).view(np.uint64))
    return state


@kernel
def centred(x: Floats, centre: Floats) -> Floats:
    """(x - centre)ᵀ for x (n, p)."""
    out = np.empty(x.shape[::-1])
    for start in range(0, len(x), _TILE):
        tile = x[start : start + _TILE]
        for c in range(x.shape[1]):
            line = out[c, start:]
            for i in range(len(tile)):
                line[i] = tile[i, c] - centre[c]
    return out


@kernel
def _absorb(state: Integers, bits: Integers) -> None:
    for i in range(len(state)):
        value = state[i]
        for column in range(bits.shape[1]):
            value = (value ^ bits[i, column]) * np.uint64(0x9E3779B97F4A7C15)
            value ^= value >> np.uint64(32)
        state[i] = value


class Basis(NamedTuple):
    """z = whitener · (x - mean) has mean zero and unit covariance."""

    mean: Floats
    whitener: Floats
    weight: float  # of all kept rows together

    @classmethod
    def of(cls, design: Floats, origin: Floats, weight: float) -> Basis:
        """From the Gram matrix of (1, x - origin), under weights that were divided by `weight`."""
        units = np.sqrt(np.diag(design))
        factor, failed = lapack.dpotrf(design / np.maximum(np.outer(units, units), 1e-300), lower=True)
        if failed or np.diag(factor).min() ** 2 < _SINGULAR:
            raise RankError("The covariates are too nearly collinear to be told apart. Leave some of them out.")
        whitener = lapack.dtrtri(factor, lower=True)[0][1:, 1:] * (units[0] / units[1:])
        return cls(origin + design[0, 1:] / design[0, 0], whitener, weight * design[0, 0])


@dataclass(frozen=True)
class Columns:
    """Rows laid out for the passes: the last axis of every array runs over rows."""

    z: Floats  # (p, n)
    y: Floats  # (d, n)
    weights: Floats  # sum to 1 over the whole data
    squares: Floats  # ‖z‖²
    index: Integers
    groups: Integers | None
    crossed: Integers | None = field(default=None, kw_only=True)  # the second grouping of two-way errors
    levels: Integers | None = field(default=None, kw_only=True)  # (factors, n), as model/panel.py numbers them
    kept: Floats | None = field(default=None, kw_only=True)  # the share of its weight that screening left each row
    fading: Floats | None = field(default=None, kw_only=True)  # the derivative of log(kept) in log ‖residual‖

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return self._each(lambda _, values: values[..., rows])

    def __add__(self, other: Self) -> Self:
        return self._each(lambda name, values: np.concatenate([values, getattr(other, name)], -1))

    def _each(self, change: Callable[[str, np.ndarray], np.ndarray]) -> Self:
        changed: dict[str, Any] = {name: None if a is None else change(name, a) for name, a in vars(self).items()}
        return type(self)(**changed)

    def where(self, chosen: np.ndarray) -> Self:
        """As indexing by a mask, but each line of the result is contiguous."""
        return self.take(np.flatnonzero(chosen))

    def take(self, at: Integers) -> Self:
        return self._each(lambda _, values: _taken(values, at))

    def dealt(self, targets: Integers, count: int) -> list[tuple[int, Self]]:
        """The rows that go to each of `count` partitions, as `Partitions.shuffled` takes them."""
        order = np.argsort(targets, kind="stable")
        runs = np.split(order, np.searchsorted(targets[order], np.arange(1, count)))
        return [(target, self.take(run)) for target, run in enumerate(runs) if len(run)]

    def with_weight(self) -> Self:
        return self if self.weights.all() else self.where(self.weights > 0)

    @property
    def leverage(self) -> Floats:
        return self.weights * (1 + self.squares)

    def marks(self) -> Floats:
        """One number for each row that tells rows with different covariates apart."""
        return generic_direction(len(self.z)) @ self.z

    def normalised(self) -> Self:
        """The same rows as a data set of their own."""
        return replace(self._each(lambda _, a: np.ascontiguousarray(a)), weights=self.weights / self.weights.sum())

    def sample(self, size: int, seed: int) -> Self:
        """About `size` rows of the whole data, reweighted. High leverage raises a row's chance, so no level is lost."""
        chance = np.minimum(1, size / 2 * (self.weights + self.leverage / (len(self.z) + 1)))
        chosen = self.where(drawn := uniform(self.index, seed, size) < chance)
        return replace(chosen, weights=chosen.weights / chance[drawn])

    def thinned(self, size: int, seed: int) -> Self:
        """A sample as a data set of its own, unless these rows are hardly more."""
        return self if len(self) <= 2 * size else self.sample(size, seed).normalised()


def _taken(values: np.ndarray, at: Integers) -> np.ndarray:
    """`take` is the faster, but it would first copy all of an array that has gaps."""
    return values.take(at, axis=-1) if values.flags.c_contiguous else np.ascontiguousarray(values[..., at])


def as_columns(origin: Floats, weight: float, rows: Rows) -> Columns:
    """The rows with z = x - origin, and their weights divided by `weight`. `squares` is left at zero."""
    view = viewed(weight, rows)
    return replace(view, z=centred(rows.x, origin), y=np.ascontiguousarray(view.y))


def viewed(weight: float, rows: Rows) -> Columns:
    """The same with z = x, and nothing copied."""
    n, levels = len(rows.index), None if rows.levels is None else rows.levels.T
    weights = np.full(n, 1 / weight) if rows.weights is None else rows.weights / weight
    return Columns(
        rows.x.T, rows.y.T, weights, np.zeros(n), rows.index, rows.groups, crossed=rows.crossed, levels=levels
    )
