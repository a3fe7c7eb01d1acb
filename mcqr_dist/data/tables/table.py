"""What every kind of table offers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple
from unicodedata import normalize

import pyarrow as pa

from mcqr_dist.errors import InputError

BATCH_ROWS = 2**16


class Notation(NamedTuple):
    """How a text file writes numbers."""

    decimal: str = "."
    thousands: str | None = None  # only if the file shows which of the two marks is the decimal one


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    read: Callable[[list[str]], Iterator[dict[str, pa.Array]]]  # the named columns, a run of rows at a time
    notation: Notation | None = None  # set for text files, whose cells have no types
    costly: bool = False  # to read again

    def find(self, wanted: str) -> str:
        """The table's own spelling of a column's name."""
        matches = matching(wanted, self.columns)
        if len(matches) > 1:
            raise InputError(f"{self.name} has {len(matches)} columns named {wanted!r}. Rename all but one.")
        if not matches:
            folded = {fold(name): name for name in self.columns}
            near = get_close_matches(fold(wanted), folded, 1) or [name for name in folded if fold(wanted) in name]
            shown = ", ".join(self.columns[:30]) + (", …" if len(self.columns) > 30 else "")
            hint = f"Did you mean {quoted(folded[near[0]])}?" if near else f"Its columns are {shown}."
            raise InputError(f"{self.name} has no column {wanted!r}. {hint}")
        return matches[0]


def fold(name: str) -> str:
    return " ".join(normalize("NFKC", name).replace("\ufeff", "").split()).casefold()


def matching(wanted: str, names: Sequence[str]) -> list[str]:
    """The names that equal `wanted`, or else those that do apart from letter case and spacing."""
    return [name for name in names if name == wanted] or [name for name in names if fold(name) == fold(wanted)]


def quoted(name: str) -> str:
    """A column's name as a formula spells it."""
    return name if name.isidentifier() else f"`{name}`"
