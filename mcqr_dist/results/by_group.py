"""The fits of many groups, and their one table."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mcqr_dist.data.rows import label_of
from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike, guard_output, plain, write_text
from mcqr_dist.results import layout, tables
from mcqr_dist.results.fit import Fit
from mcqr_dist.text import listed

if TYPE_CHECKING:
    import pandas as pd

    from mcqr_dist.data.splitting import Key

_SUFFIXES = (".csv", ".parquet", ".json")
_COUNTS = ("n_rows", "n_dropped", "n_set_aside")
_LISTED = 10  # groups, in a sentence


class GroupFits(Mapping[object, Fit]):
    """Maps each group that could be fitted to its `Fit`. With several columns, a group is a tuple.

    Attributes
    ----------
    by : list of str
        The columns that make the groups.
    failed : dict
        Why each of the other groups could not be fitted.
    n_ungrouped : int
        The rows that were left out for a gap in those columns.
    converged : bool
        Whether every fit did.
    """

    def __init__(self, by: list[str], outcomes: "dict[Key, Fit | str]", n_ungrouped: int) -> None:
        self.by, self.n_ungrouped, self._outcomes = by, n_ungrouped, outcomes
        named = {key[0] if len(by) == 1 else key: outcome for key, outcome in outcomes.items()}
        self._fits = {group: fit for group, fit in named.items() if isinstance(fit, Fit)}
        self._by_labels = {_labels(group): fit for group, fit in self._fits.items()}
        self.failed = {group: why for group, why in named.items() if isinstance(why, str)}
        self.converged = all(fit.converged for fit in self._fits.values())

    def __getitem__(self, group: object) -> Fit:
        """A value that is written as the group's label, such as a date, finds it too."""
        if (fit := self._by_labels.get(_labels(group))) is None:
            raise KeyError(f"{group!r} could not be fitted: {self.failed[group]}" if group in self.failed else group)
        return fit

    def __iter__(self) -> Iterator[object]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    @property
    def notes(self) -> list[str]:
        """What changes how the table should be read."""
        notes = []
        if self.n_ungrouped:
            notes.append(f"{self.n_ungrouped:,} rows were left out, since {' or '.join(self.by)} is missing.")
        if self.failed:
            notes.append(
                f"{len(self.failed):,} of {len(self._outcomes):,} groups could not be fitted: "
                f"{_listed([*self.failed])}. The first: {next(iter(self.failed.values()))}"
            )
        if unfinished := [group for group, fit in self._fits.items() if not fit.converged]:
            notes.append(f"NOT CONVERGED, so do not rely on them: {_listed(unfinished)}.")
        if noted := {group: fit.notes[0] for group, fit in self._fits.items() if fit.notes}:
            notes.append(f"Some fits have notes: {_listed([*noted])}. The first: {next(iter(noted.values()))}")
        return notes

    def to_frame(self) -> "pd.DataFrame":
        """One row for each group, response and term. A group that could not be fitted has one row, with a `note`."""
        import pandas as pd

        return pd.DataFrame(self._columns())

    def to_json(self) -> str:
        """The rows of `to_frame`, as a list of objects."""
        columns = plain(self._columns())
        rows = (json.dumps(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
        return "[\n" + ",\n".join(rows) + "\n]\n"

    def save(self, path: PathLike) -> None:
        """Write the table to a .csv, .parquet or .json file, which replaces only another such table."""
        from mcqr_dist.data.outputs import write_table

        if guard_table(path).suffix.lower() == ".json":
            write_text(path, self.to_json())
        else:
            write_table(path, [self._columns()], kind="table of groups")

    def summary(self) -> str:
        """Each group's coefficients, for a terminal."""
        body: list[list[str]] = []
        for group, fit in self._fits.items():
            counts = f"{fit.n_rows:,} rows used, {fit.n_dropped:,} left out, {fit.n_set_aside:,} set aside"
            heading = f"{', '.join(self.by)} = {_named(group)}: {counts}" + ", NOT CONVERGED" * (not fit.converged)
            body += [[""]] * bool(body) + [[heading], *tables.by_response(tables.cells(fit)[1:], spaced=False)]
        failures = [f"Not fitted, {_named(group)}: {why}" for group, why in self.failed.items()]
        first = next(iter(self._fits.values()))
        ending = [
            f"Groups: {len(self):,} fitted, {len(self.failed):,} not. Rows in no group: {self.n_ungrouped:,}.",
            f"Standard errors, as in the first group: {first.errors['description']}.",
        ]
        return "\n".join(
            layout.terminal(tables.two_lines(tables.cells(first)[0]), body) + layout.wrapped(failures + ending)
        )

    def _columns(self) -> dict[str, np.ndarray]:
        parts = [_rows(outcome) for outcome in self._outcomes.values()]
        names, sizes = max(parts, key=len), [len(part["note"]) for part in parts]
        columns: dict[str, np.ndarray] = {
            name: np.array([cell for part in parts for cell in part.get(name, [None])], _type_of(name))
            for name in names
        }
        titles = [f"by_{name}" if name in columns else name for name in self.by]
        keys = (np.repeat(values, sizes) for values in zip(*self._outcomes, strict=True))
        return dict(zip(titles, keys, strict=True)) | columns

    def __repr__(self) -> str:
        return f"<GroupFits by {', '.join(self.by)}: {len(self):,} fitted, {len(self.failed):,} not>"


def guard_table(path: PathLike, *inputs: object) -> Path:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} must end in one of {', '.join(_SUFFIXES)}, to say which format to write.")
    guard_output(path, "table of groups", *inputs)
    return Path(path)


def _rows(outcome: Fit | str) -> Mapping[str, Sequence[object]]:
    if isinstance(outcome, str):
        return {"converged": [False], "note": [f"Not fitted: {outcome}"]}
    rows = tables.columns(outcome)
    size, shares = len(rows["term"]), np.full(len(outcome.responses), outcome.r_squared, float)
    rows["r_squared"] = shares.repeat(size // len(shares)).tolist()
    rows |= {name: [getattr(outcome, name)] * size for name in (*_COUNTS, "converged")}
    return rows | {"note": [" ".join(outcome.notes)] * size}


def _type_of(column: str) -> type:
    return object if column in ("response", "term", "note") else bool if column == "converged" else float


def _labels(group: object) -> tuple[str, ...]:
    return tuple(map(label_of, group if isinstance(group, tuple) else (group,)))


def _named(group: object) -> str:
    return "/".join(_labels(group))


def _listed(groups: Sequence[object]) -> str:
    return listed([*map(_named, groups)], _LISTED)
