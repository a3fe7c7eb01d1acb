"""Centring and whitening the covariates, and drawing samples that keep rare rows."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack, solve_triangular

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import Rows
from mcqr_dist.errors import InputError, RankError
from mcqr_dist.kernels import kernel
from mcqr_dist.products import gram, inner
from mcqr_dist.randomness import mix, uniform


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
    digest: int  # of every used value and its row number, whatever the chunking

    def __add__(self, other: "Moments") -> "Moments":
        weight = self.weight + other.weight
        share = other.weight / weight if weight else 0.0
        gap = other.x_mean - self.x_mean
        with np.errstate(over="ignore", invalid="ignore"):
            scatter = self.x_scatter + other.x_scatter + np.outer(gap * (self.weight * share), gap)
        return Moments(
            self.n_rows + other.n_rows,
            self.n_dropped + other.n_dropped,
            self.reasons + other.reasons,
            weight,
            self.squared_weight + other.squared_weight,
            self.x_mean + share * gap,
            scatter,
            (1 - share) * self.y_mean + share * other.y_mean,
            (self.digest + other.digest) % 2**64,
        )


def moments(rows: Rows) -> Moments:
    (n, p), d = rows.x.shape, rows.y.shape[1]
    if n == 0:
        return Moments(0, rows.n_dropped, rows.reasons, 0.0, 0.0, np.zeros(p), np.zeros((p, p)), np.zeros(d), 0)
    weights = np.ones(n) if rows.weights is None else rows.weights
    weight = float(weights.sum())
    shares = weights / weight
    with np.errstate(over="ignore", invalid="ignore"):
        # Measured from the first row, a constant column has a scatter of exactly zero.
        x = centred(rows.x, rows.x[0])
        mean = inner(x, shares[None])[:, 0]
        x -= mean[:, None]
        if rows.weights is not None:
            x *= np.sqrt(weights)
        scatter = gram(x)
    squares = float(weights @ weights)
    state = mix(rows.index, *(extra.view(np.uint64) for extra in (rows.weights, rows.groups) if extra is not None))
    for values in (rows.x, rows.y):
        _absorb(state, np.ascontiguousarray(values).view(np.uint64))
    means = (rows.x[0] + mean, scatter, shares @ rows.y)
    return Moments(n, rows.n_dropped, rows.reasons, weight, squares, *means, int(state.sum()))


def centred(x: Floats, centre: Floats) -> Floats:
    """(x - centre)ᵀ for x (n, p)."""
    out = np.empty(x.shape[::-1])
    for run in _runs(*x.shape):
        np.subtract(x[run].T, centre[:, None], out=out[:, run])
    return out


def _runs(n: int, p: int) -> list[slice]:
    """Runs of rows that stay in cache."""
    size = max(256, 2**16 // p)
    return [slice(start, start + size) for start in range(0, n, size)]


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
    weight: float  # of all rows together


@dataclass(frozen=True)
class Columns:
    """Rows laid out for the passes: the last axis of every array runs over rows."""

    z: Floats  # (p, n)
    y: Floats  # (d, n)
    weights: Floats  # sum to 1 over the whole data
    squares: Floats  # ‖z‖²
    index: Integers
    groups: Integers | None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, **{name: values[..., rows] for name, values in self.arrays().items()})

    def __add__(self, other: Self) -> Self:
        theirs = other.arrays()
        return replace(self, **{name: np.concatenate([a, theirs[name]], -1) for name, a in self.arrays().items()})

    def whole(self) -> Self:
        """The query that gathers all rows."""
        return self

    def arrays(self) -> dict[str, Any]:
        return {item.name: values for item in fields(self) if (values := getattr(self, item.name)) is not None}

    @property
    def leverage(self) -> Floats:
        return self.weights * (1 + self.squares)

    def marks(self) -> Floats:
        """One number for each row that tells rows with different covariates apart."""
        return np.sin(np.arange(1.0, len(self.z) + 1)) @ self.z

    def normalised(self) -> Self:
        """The same rows as a data set of their own."""
        compact = {name: np.ascontiguousarray(values) for name, values in self.arrays().items()}
        return replace(self, **compact | {"weights": self.weights / self.weights.sum()})

    def sample(self, size: int, seed: int) -> Self:
        """About `size` rows of the whole data, reweighted. High leverage raises a row's chance, so no level is lost."""
        chance = np.minimum(1, size / 2 * (self.weights + self.leverage / (len(self.z) + 1)))
        chosen = np.flatnonzero(uniform(self.index, seed, size) < chance)
        return replace(self[chosen], weights=self.weights[chosen] / chance[chosen])

    def thinned(self, size: int, seed: int) -> Self:
        """A sample as a data set of its own, unless these rows are hardly more."""
        return self if len(self) <= 2 * size else self.sample(size, seed).normalised()


def whiten(basis: Basis, rows: Rows) -> Columns:
    z, squares = np.empty(rows.x.shape[::-1]), np.empty(len(rows.x))
    for run in _runs(*rows.x.shape):
        part = np.matmul(basis.whitener, centred(rows.x[run], basis.mean), out=z[:, run])
        np.einsum("ij,ij->j", part, part, out=squares[run])
    weights = np.full(len(rows.index), 1 / basis.weight) if rows.weights is None else rows.weights / basis.weight
    return Columns(z, np.ascontiguousarray(rows.y.T), weights, squares, rows.index, rows.groups)


def least_squares(y_mean: Floats, rows: Columns) -> Floats:
    """The rows' part of the least-squares slopes on z (d, p)."""
    with np.errstate(over="ignore", invalid="ignore"):
        return inner((rows.y - y_mean[:, None]) * rows.weights, rows.z)


_COLLINEAR = 1e-12  # the share of a covariate's variance that the earlier ones must leave unexplained


def make_basis(moments: Moments, covariates: list[str]) -> Basis:
    p = len(covariates)
    spread = np.sqrt(np.diag(moments.x_scatter) / moments.weight)
    if huge := [name for name, ok in zip(covariates, np.isfinite(spread), strict=True) if not ok]:
        raise InputError(f"The values of {', '.join(huge)} are too large to square. Rescale, or look for a sentinel.")
    flat = spread <= 4 * np.finfo(float).eps * np.abs(moments.x_mean)
    if constant := [name for name, is_flat in zip(covariates, flat, strict=True) if is_flat]:
        raise RankError(
            f"Constant covariates: {', '.join(constant)}. The intercept is always fitted, so leave them out."
        )
    correlation = moments.x_scatter / moments.weight / np.outer(spread, spread)
    factor, failed = lapack.dpotrf(correlation, lower=True)
    weak = np.flatnonzero(np.diag(factor)[: failed - 1 if failed else p] ** 2 < _COLLINEAR)
    if failed or len(weak):
        last = weak[0] if len(weak) else failed - 1
        mixture = np.abs(np.linalg.solve(correlation[:last, :last], correlation[:last, last]))
        others = ", ".join(covariates[j] for j in np.flatnonzero(mixture > 1e-5 * mixture.max()))
        raise RankError(
            f"Collinear covariates: {covariates[last]} is a linear function of {others} and the intercept. "
            "Leave one of them out."
        )
    return Basis(moments.x_mean, solve_triangular(factor, np.diag(1 / spread), lower=True), moments.weight)
