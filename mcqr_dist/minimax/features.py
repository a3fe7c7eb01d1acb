"""The features f(x), whose first is the constant 1. Φ(x, y) holds f(x) in the block of class y and zeros elsewhere.

A row's *pattern* is all that the features can tell about it. Patterns expand to a sparse *design* g(x) with
g = `steps`·f: for thresholds, g marks the one bin that each covariate falls in, where f marks every threshold above it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.tree import DecisionTreeClassifier

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.streams import ahead

Patterns = np.ndarray  # (columns, n): bins, standardised covariates or Gaussian features

_KERNEL_ROWS = 1024  # their kernels stay in cache
_LANDMARKS, _GAIN_ROWS = 256, 2048
_LEAST_EIGENVALUE = 1e-6  # of the largest; components below it are mostly rounding error
# Chosen by cross-validation on wine and breast cancer. With more components the error fell no
# further, and the upper bound sank towards it.
_COMPONENTS, _MOST_COMPONENTS = 2.5, 100  # the first is times the root of the number of rows
_SQUASH = 2.0  # standard deviations, the unit of the tanh
_DECAY = 3.0  # the kernel is exp(-this) at the mean squared distance between rows
# Large gains make the intervals narrow for the features. That suits classes that are well apart. Where they overlap,
# the rule would fit noise and its upper bound would fail, by 3 points on haberman. So the gain is the first number over
# the error rate of the nearest neighbour, up to the second.
_GAIN, _MOST_GAIN = 0.7, 16.0


@dataclass(frozen=True, eq=False)
class Thresholds:
    """1, and then [x_j ≤ t] for each covariate j and each of its thresholds t, in rising order."""

    thresholds: list[Floats]

    @cached_property
    def _starts(self) -> list[int]:
        return np.cumsum([1, *map(len, self.thresholds)]).tolist()

    @property
    def size(self) -> int:
        return self._starts[-1]

    def patterns(self, x: Floats) -> Patterns:
        """For each covariate with thresholds, the first feature that is 1, or `size` if none is."""
        used = [j for j, cuts in enumerate(self.thresholds) if len(cuts)]
        patterns = np.empty((len(used), len(x)), np.min_scalar_type(self.size))
        for row, j in zip(patterns, used, strict=True):
            positions = np.append(np.arange(self._starts[j], self._starts[j + 1]), self.size)
            row[:] = positions[np.searchsorted(self.thresholds[j], x[:, j])]
        return patterns

    def design(self, patterns: Patterns) -> sparse.csr_array:
        width, n = len(patterns) + 1, patterns.shape[1]
        columns = np.zeros((n, width), np.int32)
        columns[:, 1:] = patterns.T
        marks = sparse.csr_array((np.ones(n * width), columns.ravel(), np.arange(n + 1) * width), (n, self.size + 1))
        return marks[:, :-1]

    @cached_property
    def steps(self) -> sparse.csr_array:
        follows = np.isin(np.arange(1, self.size), self._starts, invert=True).astype(float)
        return sparse.csr_array(sparse.eye_array(self.size) - sparse.diags_array(follows, offsets=-1))

    def totals(self, patterns: Patterns) -> Floats:
        """The sum of f(x) over the rows."""
        counts = np.bincount(patterns.ravel(), minlength=self.size + 1)[:-1]
        counts[0] = patterns.shape[1]
        return np.concatenate([np.cumsum(run) for run in np.split(counts, self._starts[:-1])]).astype(float)

    def scores(self, patterns: Patterns, mu: Floats) -> Floats:
        """Φ(x, y)ᵀμ (n, classes), for μ (classes, size)."""
        runs = np.split(mu.T, self._starts[:-1])
        table = np.vstack([*(np.cumsum(run[::-1], axis=0)[::-1] for run in runs), np.zeros(len(mu))])
        scores = np.tile(table[0], (patterns.shape[1], 1))
        for bins in patterns:
            scores += table.take(bins, axis=0)
        return scores

    def spans(self, low: Floats, high: Floats) -> Floats:
        """The length of the range of each feature of Φ, for covariates between `low` and `high`."""
        return np.ones(self.size)


class _Dense(ABC):
    """Features that are 1 and then the patterns themselves."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    def design(self, patterns: Patterns) -> sparse.csr_array:
        return sparse.csr_array(np.column_stack([np.ones(patterns.shape[1]), patterns.T]))

    @property
    def steps(self) -> sparse.csr_array:
        return sparse.eye_array(self.size, format="csr")

    def totals(self, patterns: Patterns) -> Floats:
        return np.append(patterns.shape[1], patterns.sum(axis=1))

    def scores(self, patterns: Patterns, mu: Floats) -> Floats:
        return patterns.T @ mu[:, 1:].T + mu[:, 0]


@dataclass(frozen=True, eq=False)
class Linear(_Dense):
    """1, and then (x_j - centre_j) / scale_j for each covariate j."""

    centre: Floats
    scale: Floats

    @property
    def size(self) -> int:
        return 1 + len(self.centre)

    def patterns(self, x: Floats) -> Patterns:
        with np.errstate(over="ignore"):  # new rows can lie any distance from the training rows
            return np.ascontiguousarray(((x - self.centre) / self.scale).clip(-1e100, 1e100).T)

    def spans(self, low: Floats, high: Floats) -> Floats:
        # Φ is 0 in the other classes' blocks, and the centre lies between the ends.
        return np.append(1.0, (high - low) / self.scale)


@dataclass(frozen=True, eq=False)
class Gaussian(_Dense):
    """1, and then gains · u/‖u‖ for the Nyström features u = Σ_l exp(-‖z - landmark_l‖²/bandwidth²) · components_l.

    z = tanh((x - centre)/scale), so that no covariate's long tail decides the distances. The kernel's own features
    have length 1. Restoring that keeps rows far from every landmark from all looking alike.
    """

    centre: Floats
    scale: Floats
    landmarks: Floats  # (m, p)
    bandwidth: float
    components: Floats  # (m, k)
    gains: Floats  # (k,)

    @property
    def size(self) -> int:
        return 1 + len(self.gains)

    def patterns(self, x: Floats) -> Patterns:
        patterns, squares = np.empty((len(self.gains), len(x))), np.sum(self.landmarks**2, axis=1)[:, None]
        for start in range(0, len(x), _KERNEL_ROWS):
            z = np.tanh(Linear(self.centre, self.scale).patterns(x[start : start + _KERNEL_ROWS]))
            nearness = 2 * self.landmarks @ z - squares  # a factor that a row's kernels share cancels in u/‖u‖
            u = self.components.T @ np.exp((nearness - nearness.max(axis=0)) / self.bandwidth**2)
            patterns[:, start : start + _KERNEL_ROWS] = u / np.maximum(np.linalg.norm(u, axis=0), 1e-300)
        patterns *= self.gains[:, None]
        return patterns

    def spans(self, low: Floats, high: Floats) -> Floats:
        return np.append(1.0, 2 * self.gains)


Features = Thresholds | Linear | Gaussian


def choose_thresholds(x: Floats, y: Integers, count: int) -> Thresholds:
    """At most `count` thresholds, from one small tree for each covariate. The weakest splits give way."""
    per_covariate = -(-count // x.shape[1])
    trees = ahead(partial(_splits, y=y, count=per_covariate), x.T)
    splits = [(-gain, j, cut) for j, tree in enumerate(trees) for gain, cut in tree]
    chosen: list[list[float]] = [[] for _ in x.T]
    for _, j, cut in sorted(splits)[:count]:
        chosen[j].append(cut)
    return Thresholds([np.sort(np.array(cuts, float)) for cuts in chosen])


def _splits(values: Floats, y: Integers, count: int) -> list[tuple[float, float]]:
    """The fall in Gini impurity and the threshold of each split of a tree on one covariate."""
    # The tree works in float32, which would merge values such as timestamps. Their ranks are exact.
    levels, ranks = np.unique(values, return_inverse=True)
    classes = int(y.max()) + 1
    cells, weights = np.unique(ranks * classes + y, return_counts=True)
    grown = DecisionTreeClassifier(max_leaf_nodes=count + 1, random_state=0)
    tree = grown.fit((cells // classes).astype(np.float32)[:, None], cells % classes, weights, check_input=False).tree_
    nodes, impurity = np.flatnonzero(tree.children_left >= 0), tree.impurity * tree.weighted_n_node_samples
    gains = impurity[nodes] - impurity[tree.children_left[nodes]] - impurity[tree.children_right[nodes]]
    below = tree.threshold[nodes].astype(int)
    middle = levels[below] / 2 + levels[below + 1] / 2
    return list(zip(gains, np.where(middle < levels[below + 1], middle, levels[below]), strict=True))


def choose_scales(x: Floats, low: Floats, high: Floats, n_rows: int) -> Linear:
    """Standardise by a sample `x` of the `n_rows` rows, which lie between `low` and `high`."""
    span = np.where(high > low, high - low, 1.0)
    unit = (x - low) / span
    # No n values can have a smaller deviation than this floor, whatever the sample missed.
    return Linear(low + span * unit.mean(axis=0), span * np.maximum(unit.std(axis=0), (2 * n_rows) ** -0.5))


def choose_gaussian(x: Floats, y: Integers, low: Floats, high: Floats, n_rows: int, count: int) -> Gaussian:
    """At most `count` principal components of the kernel. The first rows of `x` become its landmarks."""
    scales = choose_scales(x, low, high, n_rows)
    scales = replace(scales, scale=_SQUASH * scales.scale)
    x, y = x[:_GAIN_ROWS], y[:_GAIN_ROWS]
    z = np.tanh(scales.patterns(x)).T
    distances = euclidean_distances(z, squared=True)
    landmarks, squares = z[:_LANDMARKS], distances[:_LANDMARKS, :_LANDMARKS].copy()
    bandwidth = float(np.sqrt(squares.mean() / _DECAY)) or 1.0
    values, vectors = np.linalg.eigh(np.exp(-squares / bandwidth**2))
    count = min(count, _MOST_COMPONENTS, math.ceil(_COMPONENTS * math.sqrt(n_rows)))
    kept = np.flatnonzero(values > _LEAST_EIGENVALUE * values[-1])[::-1][:count]
    components = vectors[:, kept] / np.sqrt(values[kept])
    plain = Gaussian(scales.centre, scales.scale, landmarks, bandwidth, components, np.ones(len(kept)))
    np.fill_diagonal(distances, np.inf)
    overlap = np.mean(y[distances.round(9).argmin(axis=1)] != y)  # rounded, so that units cannot decide a tie
    gain = _GAIN / max(overlap, _GAIN / _MOST_GAIN)
    # Halfway to equal mean squares, so that the intervals hold the weaker components back.
    return replace(plain, gains=gain * np.mean(plain.patterns(x) ** 2, axis=1) ** -0.25)


def imputed(x: Floats, medians: Floats) -> Floats:
    return np.where(missing, medians, x) if (missing := np.isnan(x)).any() else x
