"""Absorbed factors. A row carries only the numbers of its levels, and the labels are held once."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.errors import MCQRWarning

MAX_FACTORS = 3
MAX_LEVELS = 10_000_000  # of all factors together
MAX_EFFECTS = 100_000_000  # levels times columns of X and Y
JOINER = "\x1f"  # between the labels of a combination; a label never holds it, since it counts as a space

_MISSING, _UNKNOWN = -1, -2  # in place of a level's number


class Factor(NamedTuple):
    name: str
    labels: list[str]  # by the levels' numbers


class FactorEffects:
    """What a fit found for one factor, to be looked up by label."""

    def __init__(self, factor: Factor, values: Floats) -> None:
        self.name, self.labels = factor
        self.values = values  # (levels, d)
        self._warned = False

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    def finder(self, labels: Sequence[str]) -> Callable[[Integers, Integers], Floats]:
        """From rows' positions among `labels`, or -1 for a gap, and their row numbers, to their effects (n, d)."""
        numbers = np.array([self._numbers.get(label, _UNKNOWN) for label in labels] + [_MISSING])

        def find(codes: Integers, index: Integers) -> Floats:
            found = numbers[codes]
            if len(unknown := np.flatnonzero(found == _UNKNOWN)) and not self._warned:
                self._warned, label = True, labels[codes[unknown[0]]].replace(JOINER, ":")
                warnings.warn(
                    f"Row {index[unknown[0]]:,} has the level {label!r} of {self.name}, which the fit never saw or "
                    "left out. It has no effect for that level, so such rows get no prediction.",
                    MCQRWarning,
                    stacklevel=1,
                )
            return np.where(found[:, None] >= 0, self.values[np.maximum(found, 0)], np.nan)

        return find
