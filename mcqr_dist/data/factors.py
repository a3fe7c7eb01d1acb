"""Absorbed factors. A row carries only the numbers of its levels, and the labels are held once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers

MAX_FACTORS = 3
MAX_LEVELS = 10_000_000  # of all factors together
MAX_EFFECTS = 100_000_000  # levels times columns of X and Y
JOINER = "\x1f"  # between the labels of a combination; a label never holds it, since it counts as a space

MISSING, UNKNOWN = -1, -2  # in place of a level's number


class Factor(NamedTuple):
    name: str
    labels: list[str]  # by the levels' numbers


class FactorEffects:
    """What a fit found for one factor, ready to be looked up."""

    def __init__(self, factor: Factor, values: Floats) -> None:
        self.name, self.labels = factor
        self.values = values  # (levels, d)
        self._numbers = {label: number for number, label in enumerate(self.labels)}

    def numbers(self, labels: Sequence[str]) -> Integers:
        """Of the levels with these labels. A last entry is added, so that the code -1 of a gap finds MISSING."""
        return np.array([self._numbers.get(label, UNKNOWN) for label in labels] + [MISSING])

    def of(self, numbers: Integers) -> Floats:
        """Each row's effects (n, d), or NaN."""
        return np.where(numbers[:, None] >= 0, self.values[np.maximum(numbers, 0)], np.nan)
