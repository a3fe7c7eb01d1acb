"""Numbering the levels of a formula's absorbed factors, in the one pass that encodes a table."""

from collections import defaultdict
from itertools import count, filterfalse

import numpy as np

from mcqr_dist.arrays import Integers
from mcqr_dist.data.factors import JOINER, MAX_LEVELS, Factor
from mcqr_dist.data.formulas.encoding import Variable
from mcqr_dist.data.formulas.syntax import FormulaTerm
from mcqr_dist.data.tables.batches import Batch, Use
from mcqr_dist.data.tables.cells import Labels
from mcqr_dist.data.tables.table import quoted
from mcqr_dist.errors import InputError


class AbsorbedTerm:
    """One factor after the |: a column, or a combination of columns. Levels are numbered as they appear."""

    def __init__(self, term: FormulaTerm) -> None:
        self.name = ":".join(name.text for name in term)
        self.variables = [Variable(name.text, "labels" if name.is_column else "expression") for name in term]
        self._numbers: dict[str, int] = defaultdict(count().__next__)
        self._integers = np.array([[0], [-1]])  # those seen, sorted, above their numbers; the last column is padding

    def uses(self) -> list[Use]:
        return [use for variable in self.variables for use in variable.expression.root.uses()]

    def labels(self, batch: Batch) -> Labels:
        joined, *others = (variable.expression.root.value(batch) for variable in self.variables)
        for other in others:
            present, size = (joined.codes >= 0) & (other.codes >= 0), len(other.names)
            pairs, found = np.unique((joined.codes.astype(int) * size + other.codes)[present], return_inverse=True)
            codes = np.full(batch.size, -1)
            codes[present] = found
            joined = Labels(
                codes, [joined.names[at // size] + JOINER + other.names[at % size] for at in pairs.tolist()]
            )
        return joined

    def numbers(self, batch: Batch) -> Integers:
        """Of each row's level, or -1."""
        labels = self.labels(batch)
        used = np.flatnonzero(np.bincount(labels.codes + 1)[1:])
        numbers = np.full(len(labels.names) + 1, -1, np.int32)
        if labels.integers is None or not np.can_cast(labels.integers.dtype, np.int64):
            numbers[used] = self._by_name(labels, used)
        else:
            numbers[used] = self._by_integer(labels, labels.integers[used], used)
        if len(self._numbers) > MAX_LEVELS:
            raise InputError(f"{self.name} has more than {MAX_LEVELS:,} levels, which is the limit. Merge some.")
        return numbers[labels.codes]

    def _by_name(self, labels: Labels, used: Integers) -> Integers:
        names = map(labels.names.__getitem__, used.tolist())
        return np.fromiter(map(self._numbers.__getitem__, names), np.int32, len(used))

    def _by_integer(self, labels: Labels, integers: Integers, used: Integers) -> Integers:
        """The same numbers, but only a new integer is looked up by its name, which takes ten times as long."""
        order, numbers = np.argsort(integers), np.empty(len(used), np.int32)
        places = np.searchsorted(self._integers[0, :-1], integers[order])
        found, numbers[order] = self._integers[:, places]
        new = (found != integers[order]) | (numbers[order] < 0)
        fresh = np.sort(order[new])
        numbers[fresh] = self._by_name(labels, used[fresh])
        if len(fresh):
            self._integers = np.insert(self._integers, places[new], [integers[order[new]], numbers[order[new]]], axis=1)
        return numbers

    def factor(self) -> Factor:
        """The levels seen so far."""
        labels, spellings = list(self._numbers), dict[str, str]()
        if not any(variable.expression.match_case for variable in self.variables):
            for label in filterfalse(str.isdigit, labels):
                if (other := spellings.setdefault(label.casefold(), label)) != label:
                    pairs = zip(self.variables, other.split(JOINER), label.split(JOINER), strict=True)
                    raise two_spellings(*next(pair for pair in pairs if pair[1] != pair[2]))
        return Factor(self.name, labels)


def two_spellings(variable: Variable, one: str, other: str) -> InputError:
    name = quoted(variable.expression.root.uses()[0][0])
    return InputError(
        f"{variable.text} has both {one!r} and {other!r}. Write C(lower({name})) if they are one level, "
        f"or C({name}, match_case=True) if they are two."
    )
