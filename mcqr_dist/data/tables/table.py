"""What every kind of table offers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple
from unicodedata import normalize

from mcqr_dist.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

BATCH_ROWS = 2**16
GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "<na>")  # in a text file, in any letter case, unless quoted
GROUPED_OR_DECIMAL = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"

Run = dict[str, "pa.Array"]  # the same rows of several columns


class Notation(NamedTuple):
    """How a table writes its cells."""

    decimal: str | None = "."  # None if the start of the file does not show it
    thousands: str | None = None  # only if the file shows which of the two marks is the decimal one
    missing: tuple[str, ...] = ()  # the user's own marks
    bare: frozenset[str] = frozenset()  # columns that neither a type nor quotes declare to be text
    all_quoted: bool = False  # numbers are quoted too, so quotes declare nothing


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]  # what a full stop in a formula stands for
    read: Callable[[list[str]], Iterator[Run]]  # the named columns, a run of rows at a time
    indexes: list[str] = field(default_factory=list)  # stored row indexes, which are read only if they are named
    notation: Notation = Notation()
    costly: bool = False  # to read again
    # A faster `read`, which is also told the columns that are wanted only as numbers.
    read_numbers: Callable[[list[str], list[str]], Iterator[Run]] | None = None
    advice: str = ""  # for when a column is not found

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(self.columns + self.indexes)

    def find(self, wanted: str) -> str:
        """The table's own spelling of a column's name."""
        if self._counts[wanted] == 1:
            return wanted
        matches = matching(wanted, self.columns + self.indexes)
        if len(matches) > 1:
            raise InputError(f"{self.name} has {len(matches)} columns named {wanted!r}. Rename all but one.")
        if not matches:
            folded = {fold(name): name for name in self.columns}
            near = get_close_matches(fold(wanted), folded, 1) or [name for name in folded if fold(wanted) in name]
            shown = ", ".join(self.columns[:30]) + (", …" if len(self.columns) > 30 else "")
            hint = f"Did you mean {quoted(folded[near[0]])}?" if near else f"Its columns are {shown}."
            raise InputError(f"{self.name} has no column {wanted!r}. {hint}{self.advice}")
        return matches[0]


def fold(name: str) -> str:
    return " ".join(normalize("NFKC", name).replace("\ufeff", "").split()).casefold()


def matching(wanted: str, names: Sequence[str]) -> list[str]:
    """The names that equal `wanted`, or else those that do apart from letter case and spacing."""
    return [name for name in names if name == wanted] or [name for name in names if fold(name) == fold(wanted)]


def quoted(name: str) -> str:
    """A column's name as a formula spells it."""
    return name if name.isidentifier() else f"`{name}`"
