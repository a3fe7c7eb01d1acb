"""The constraints of the linear programs, and the search of a partition for the most violated ones.

Every constraint reads Σ_{y ∈ C} (Φ(x, y)ᵀμ + ν) ≤ limit, for one pattern x and one set C of classes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.minimax.features import Features, Patterns
from mcqr_dist.randomness import mix


class Point(NamedTuple):
    mu: Floats  # (classes, features in a block)
    nu: float


class Support(NamedTuple):
    """A partition's distinct patterns, in the order of their keys."""

    patterns: Patterns
    keys: Integers  # a hash of each pattern: it breaks ties whatever the order or the partitions of the rows
    rule: Floats | None = None  # h(y|x) (n, classes), once there is a rule to bound

    @classmethod
    def of(cls, patterns: Patterns, rule: Floats | None = None) -> Support:
        columns = [*patterns, *(() if rule is None else rule.T)]
        words = (column.view(np.uint64) if column.dtype.kind == "f" else column for column in columns)
        keys, first = np.unique(mix(np.zeros(patterns.shape[1], np.uint64), *words), return_index=True)
        return cls(patterns.take(first, axis=1), keys, None if rule is None else rule[first])


@dataclass(frozen=True)
class Cuts:
    """The most violated constraints, worst first. Adding two keeps the `room` worst of both."""

    patterns: Patterns
    keys: Integers
    classes: NDArray[np.bool_]  # (cuts, classes): the set C
    limits: Floats
    excess: Floats  # how far ν must fall for each to hold
    room: int

    def __len__(self) -> int:
        return len(self.keys)

    def __add__(self, other: Cuts) -> Cuts:
        keys, excess = np.append(self.keys, other.keys), np.append(self.excess, other.excess)
        distinct = np.unique(keys, return_index=True)[1]
        kept = distinct[_worst(excess[distinct], self.room)]
        return Cuts(
            np.hstack([self.patterns, other.patterns])[:, kept],
            keys[kept],
            np.vstack([self.classes, other.classes])[kept],
            np.append(self.limits, other.limits)[kept],
            excess[kept],
            self.room,
        )


def learning_cuts(features: Features, room: int, point: Point, support: Support) -> Cuts:
    """Violations of Σ_y (Φᵀμ + ν + 1)₊ ≤ 1. The worst set of classes is that of the positive terms."""
    terms = features.scores(support.patterns, point.mu)
    terms += point.nu + 1
    excess = np.einsum("ij->i", np.maximum(terms, 0, out=terms)) - 1
    rows = _worst(excess, room)
    classes = terms[rows] > 0
    return Cuts(support.patterns[:, rows], support.keys[rows], classes, 1.0 - classes.sum(axis=1), excess[rows], room)


def bounding_cuts(features: Features, room: int, sign: int, point: Point, support: Support) -> Cuts:
    """Violations of Φᵀμ + ν ≤ sign·(1 - h), at most one for each pattern."""
    assert support.rule is not None
    limits = sign * (1 - support.rule)
    terms = features.scores(support.patterns, point.mu) - limits
    excess = terms.T.copy().max(axis=0) + point.nu
    rows = _worst(excess, room)
    worst = terms[rows].argmax(axis=1)
    classes = np.eye(len(point.mu), dtype=bool)[worst]
    return Cuts(support.patterns[:, rows], support.keys[rows], classes, limits[rows, worst], excess[rows], room)


def _worst(excess: Floats, room: int) -> Integers:
    """The positions of the largest positive values, largest first, and earliest first among equals."""
    rows = np.flatnonzero(excess > 0)
    if len(rows) > room:
        rows = rows[excess[rows] >= np.partition(excess[rows], -room)[-room]]
    return rows[np.argsort(-excess[rows], kind="stable")[:room]]
